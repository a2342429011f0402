//! Optimistic prewrite, commit and rollback.

use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::*;

use crate::raw::Raw;
use crate::requests::{TTL_MS, sole};

#[tokio::test]
async fn any_newer_record_is_a_conflict() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    let put = db.write(&["put=1"]).await;
    let locked = db.write(&["locked"]).await;
    let undone = db.begin(&["undone=1"]).await;
    assert_eq!(db.rollback(undone, &["undone"]).await, None);
    for (name, commit_ts) in [("put", put), ("locked", locked), ("undone", undone)] {
        let error = sole(db.send(db.prewrite(start, &["free=1", name])).await.errors);
        assert!(error.retryable.contains("WriteConflict"));
        let conflict = error.conflict.unwrap();
        assert_eq!(conflict.reason(), Reason::Optimistic);
        assert_eq!((conflict.key, conflict.conflict_commit_ts), (db.key(name), commit_ts));
    }
    assert_eq!(db.locks().await, []);
}

#[tokio::test]
async fn a_blocked_prewrite_reports_every_lock_and_takes_none() {
    let db = Raw::any_cluster().await;
    let holder = db.begin(&["a=1", "c"]).await;
    let errors = db.send(db.prewrite(db.ts().await, &["a=2", "b=2", "c=2"])).await.errors;
    let reported: Vec<_> = errors.into_iter().map(|error| error.locked.unwrap()).collect();
    let lock = |name, op: Op| LockInfo {
        key: db.key(name),
        lock_type: op.into(),
        primary_lock: db.key("a"),
        lock_version: holder,
        lock_ttl: TTL_MS,
        ..Default::default()
    };
    assert_eq!(reported, [lock("a", Op::Put), lock("c", Op::Lock)]);
    assert_eq!(db.locks().await, reported);
}

#[tokio::test]
async fn every_step_may_be_repeated() {
    let db = Raw::any_cluster().await;
    let start = db.begin(&["k=1"]).await;
    db.must_prewrite(db.prewrite(start, &["k=ignored"])).await;
    let commit = db.ts().await;
    assert_eq!(db.commit(start, commit, &["k"]).await, None);
    assert_eq!(db.commit(start, commit, &["k"]).await, None);
    db.must_prewrite(db.prewrite(start, &["k=1"])).await;
    assert_eq!(db.read("k").await, "1");
    db.begin(&["k=2"]).await;
    db.must_prewrite(db.prewrite(start, &["k=1"])).await;
}

#[tokio::test]
async fn commit_and_rollback_exclude_each_other() {
    let db = Raw::any_cluster().await;
    let start = db.begin(&["a=1", "b=1"]).await;
    let commit = db.ts().await;
    assert_eq!(db.commit(start, commit, &["a"]).await, None);
    assert!(db.rollback(start, &["b", "a"]).await.unwrap().abort.contains("Committed"));
    assert_eq!(db.read("b").await, "(locked)");

    // Nothing asks the primary, so this tears the transaction.
    assert_eq!(db.rollback(start, &["b"]).await, None);
    let error = db.commit(start, commit, &["b"]).await.unwrap();
    assert!(error.retryable.contains("TxnLockNotFound"));
    assert_eq!([db.read("a").await, db.read("b").await], ["1", "(none)"]);
}

#[tokio::test]
async fn a_commit_must_follow_its_start() {
    let db = Raw::any_cluster().await;
    let start = db.begin(&["k=1"]).await;
    assert!(db.commit(start, start, &["k"]).await.unwrap().abort.contains("InvalidTxnTso"));
}

#[tokio::test]
async fn a_rollback_stops_a_late_prewrite() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    assert_eq!(db.rollback(start, &["k"]).await, None);
    let error = sole(db.send(db.prewrite(start, &["k=1"])).await.errors);
    assert_eq!(error.conflict.unwrap().reason(), Reason::SelfRolledBack);
}

#[tokio::test]
async fn only_a_protected_rollback_outlives_the_next_one() {
    let db = Raw::any_cluster().await;
    let first = db.begin(&["primary=1", "secondary=1"]).await;
    for start in [first, db.ts().await] {
        assert_eq!(db.rollback(start, &["primary", "secondary"]).await, None);
    }
    assert_eq!(db.send(db.status("primary", first)).await, CheckTxnStatusResponse::default());
    assert!(db.send(db.status("secondary", first)).await.error.unwrap().txn_not_found.is_some());
}

#[tokio::test]
async fn an_insert_needs_an_absent_key() {
    let db = Raw::any_cluster().await;
    db.write(&["+k"]).await;
    db.write(&["k"]).await;
    let error = sole(db.send(db.prewrite(db.ts().await, &["+k"])).await.errors);
    assert_eq!(error.already_exist.unwrap().key, db.key("k"));
    db.write(&["-k"]).await;
    db.write(&["+k"]).await;
}

#[tokio::test]
async fn locks_are_resolved_by_key_or_by_region() {
    let db = Raw::any_cluster().await;
    let kept = db.begin(&["a=1", "b=1"]).await;
    let undone = db.begin(&["c=1"]).await;
    db.begin(&["d=1"]).await;
    let commit_version = db.ts().await;
    let keys = db.keys(&["a"]);
    let named =
        ResolveLockRequest { start_version: kept, commit_version, keys, ..Default::default() };
    assert_eq!(db.send(named).await.error, None);
    assert_eq!([db.read("a").await, db.read("b").await], ["1", "(locked)"]);

    let txn_infos =
        vec![TxnInfo { txn: kept, status: commit_version }, TxnInfo { txn: undone, status: 0 }];
    let all = ResolveLockRequest { txn_infos, ..Default::default() };
    assert_eq!(db.send_at(&db.key("a"), all).await.error, None);
    let values = [db.read("b").await, db.read("c").await, db.read("d").await];
    assert_eq!(values, ["1", "(none)", "(locked)"]);
}
