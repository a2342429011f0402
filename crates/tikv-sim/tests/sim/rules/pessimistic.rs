//! Pessimistic locks, and waiting for them.

use std::time::Duration;

use rutile_tikv_proto::kvrpcpb::prewrite_request::PessimisticAction;
use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::*;

use crate::raw::Raw;
use crate::requests::sole;

async fn release(db: &Raw, start_version: u64, for_update_ts: u64, name: &str) {
    let keys = db.keys(&[name]);
    let request = PessimisticRollbackRequest { start_version, for_update_ts, keys, context: None };
    assert_eq!(db.send(request).await.errors, []);
}

#[tokio::test]
async fn a_conflict_is_overcome_with_a_newer_timestamp() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    db.write(&["k=1"]).await;
    let error = sole(db.send(db.lock(start, "k")).await.errors);
    assert_eq!(error.conflict.unwrap().reason(), Reason::PessimisticRetry);

    let for_update_ts = db.ts().await;
    let again =
        PessimisticLockRequest { for_update_ts, return_values: true, ..db.lock(start, "k") };
    let reply = db.must_lock(again).await;
    assert_eq!((reply.values, reply.not_founds), (vec!["1".into()], vec![false]));
    let request = db.pessimistic_prewrite(start, &["k=2"]);
    db.must_prewrite(PrewriteRequest { for_update_ts, try_one_pc: true, ..request }).await;
    assert_eq!((db.read("k").await.as_str(), db.locks().await), ("2", vec![]));
}

#[tokio::test]
async fn a_lock_stops_writers_until_released_at_its_own_timestamp() {
    let db = Raw::any_cluster().await;
    let (start, for_update_ts, other) = (db.ts().await, db.ts().await, db.ts().await);
    db.must_lock(PessimisticLockRequest { for_update_ts, ..db.lock(start, "k") }).await;
    release(&db, start, start, "k").await;
    let lock = sole(db.send(db.prewrite(other, &["k=1"])).await.errors).locked.unwrap();
    assert_eq!((lock.lock_type(), lock.lock_for_update_ts), (Op::PessimisticLock, for_update_ts));
    assert_eq!(sole(db.send(db.lock(other, "k")).await.errors).locked, Some(lock));
    release(&db, start, for_update_ts, "k").await;
    db.must_lock(db.lock(other, "k")).await;
}

#[tokio::test]
async fn the_two_kinds_of_lock_do_not_mix() {
    let db = Raw::any_cluster().await;
    let start = db.begin(&["prewritten=1"]).await;
    db.must_lock(db.lock(start, "locked")).await;
    let optimistic = db.send(db.prewrite(start, &["locked=1"])).await;
    assert!(sole(optimistic.errors).abort.contains("LockTypeNotMatch"));
    let late = db.send(db.lock(start, "prewritten")).await;
    assert!(sole(late.errors).abort.contains("LockTypeNotMatch"));
    release(&db, start, start, "prewritten").await;
    assert_eq!(db.read("prewritten").await, "(locked)");
}

#[tokio::test]
async fn a_rollback_stops_a_late_lock() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    db.must_lock(db.lock(start, "k")).await;
    assert_eq!(db.rollback(start, &["k"]).await, None);
    let error = sole(db.send(db.lock(start, "k")).await.errors);
    assert!(error.abort.contains("PessimisticLockRolledBack"));
}

#[tokio::test]
async fn a_lost_lock_is_forgiven_only_on_an_untouched_key() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    db.write(&["written=1"]).await;
    db.begin(&["taken=1"]).await;
    db.must_prewrite(db.pessimistic_prewrite(start, &["untouched=2"])).await;
    for edit in ["written=2", "taken=2"] {
        let error = sole(db.send(db.pessimistic_prewrite(start, &[edit])).await.errors);
        assert!(error.abort.contains("PessimisticLockNotFound"));
    }
}

#[tokio::test]
async fn an_unlocked_key_is_checked_on_request_or_on_a_retry() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    db.write(&["k=1"]).await;
    let with = |action: PessimisticAction, is_retry_request| PrewriteRequest {
        pessimistic_actions: vec![action.into()],
        context: Some(Context { is_retry_request, ..Default::default() }),
        ..db.pessimistic_prewrite(start, &["k=2"])
    };
    let checked = db.send(with(PessimisticAction::DoConstraintCheck, false)).await;
    assert_eq!(sole(checked.errors).conflict.unwrap().reason(), Reason::LazyUniquenessCheck);
    let retried = db.send(with(PessimisticAction::SkipPessimisticCheck, true)).await;
    assert!(sole(retried.errors).abort.contains("PessimisticLockNotFound"));
    db.must_prewrite(with(PessimisticAction::SkipPessimisticCheck, false)).await;
}

#[tokio::test]
async fn a_wait_that_times_out_reports_the_lock() {
    let db = Raw::any_cluster().await;
    let holder = db.begin(&["k=1"]).await;
    let request = PessimisticLockRequest { wait_timeout: 10, ..db.lock(db.ts().await, "k") };
    assert_eq!(sole(db.send(request).await.errors).locked.unwrap().lock_version, holder);
}

#[tokio::test]
async fn one_side_of_a_deadlock_is_told_and_its_release_wakes_the_other() {
    let db = Raw::any_cluster().await;
    let (first, second) = (db.ts().await, db.ts().await);
    db.must_lock(db.lock(first, "a")).await;
    db.must_lock(db.lock(second, "b")).await;
    let reach = async |start, held, wanted| loop {
        let request = PessimisticLockRequest { wait_timeout: 0, ..db.lock(start, wanted) };
        let error = sole(db.send(request).await.errors);
        if let Some(deadlock) = error.deadlock {
            assert_eq!(deadlock.lock_key, db.key(wanted));
            release(&db, start, start, held).await;
            return "deadlock";
        }
        if let Some(conflict) = error.conflict {
            assert_eq!(conflict.reason(), Reason::PessimisticRetry);
            return "woken";
        }
    };
    let both = async { tokio::join!(reach(first, "a", "b"), reach(second, "b", "a")) };
    let (a, b) = tokio::time::timeout(Duration::from_secs(60), both).await.unwrap();
    assert_eq!((a.min(b), a.max(b)), ("deadlock", "woken"));
}
