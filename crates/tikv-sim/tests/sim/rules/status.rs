//! Asking a primary for its transaction's state.

use std::time::Duration;

use rutile_tikv_proto::kvrpcpb::*;
use rutile_tikv_proto::timestamp::physical_ms;

use crate::raw::Raw;
use crate::requests::{TTL_MS, sole};

/// Waits for PD's next millisecond. A made-up future timestamp would disturb a shared store.
async fn later_millisecond(db: &Raw, ts: u64) -> u64 {
    loop {
        let now = db.ts().await;
        if physical_ms(now) > physical_ms(ts) {
            return now;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

#[tokio::test]
async fn the_answer_is_locked_or_committed() {
    let db = Raw::any_cluster().await;
    let start = db.begin(&["k=1"]).await;
    let reply = db.send(db.status("k", start)).await;
    assert_eq!((reply.lock_ttl, reply.commit_version), (TTL_MS, 0));
    assert_eq!(reply.lock_info.unwrap().lock_version, start);
    let commit_version = db.ts().await;
    db.commit(start, commit_version, &["k"]).await;
    db.write(&["k=2"]).await;
    let committed = CheckTxnStatusResponse { commit_version, ..Default::default() };
    assert_eq!(db.send(db.status("k", start)).await, committed);
}

#[tokio::test]
async fn a_lock_expires_unless_a_heartbeat_extends_it() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    for edit in ["dead=1", "alive=1"] {
        db.must_prewrite(PrewriteRequest { lock_ttl: 0, ..db.prewrite(start, &[edit]) }).await;
    }
    let heartbeat = async |name, advise_lock_ttl| {
        let (primary_lock, start_version) = (db.key(name), start);
        db.send(TxnHeartBeatRequest { primary_lock, start_version, advise_lock_ttl, context: None })
            .await
    };
    assert_eq!(heartbeat("alive", 600_000).await.lock_ttl, 600_000);
    assert_eq!(heartbeat("alive", 1).await.lock_ttl, 600_000);
    assert!(db.send(db.status("dead", start)).await.lock_info.is_some());

    let current_ts = later_millisecond(&db, start).await;
    let status =
        async |name| db.send(CheckTxnStatusRequest { current_ts, ..db.status(name, start) }).await;
    assert_eq!(status("alive").await.lock_ttl, 600_000);
    assert_eq!(status("dead").await.action(), Action::TtlExpireRollback);
    assert_eq!(status("dead").await, CheckTxnStatusResponse::default());
    assert!(heartbeat("dead", 1).await.error.unwrap().txn_not_found.is_some());
}

#[tokio::test]
async fn a_missing_primary_is_rolled_back_only_on_request() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    assert!(db.send(db.status("k", start)).await.error.unwrap().txn_not_found.is_some());
    let insist = CheckTxnStatusRequest { rollback_if_not_exist: true, ..db.status("k", start) };
    let gently = CheckTxnStatusRequest { resolving_pessimistic_lock: true, ..insist.clone() };
    assert_eq!(db.send(gently).await.action(), Action::LockNotExistDoNothing);
    assert_eq!(db.send(insist).await.action(), Action::LockNotExistRollback);
    assert!(sole(db.send(db.prewrite(start, &["k=1"])).await.errors).conflict.is_some());
}

#[tokio::test]
async fn a_reader_pushes_the_commit_past_itself() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    let pushable = PrewriteRequest { min_commit_ts: start + 1, ..db.prewrite(start, &["k=1"]) };
    db.must_prewrite(pushable).await;
    db.must_prewrite(db.prewrite(start, &["fixed=1"])).await;
    let (early, reader) = (db.ts().await, db.ts().await);
    let push = async |name| {
        let request = CheckTxnStatusRequest { caller_start_ts: reader, ..db.status(name, start) };
        db.send(request).await.action()
    };
    assert_eq!(push("fixed").await, Action::NoAction);
    assert_eq!(push("k").await, Action::MinCommitTsPushed);
    assert_eq!(db.read_at("k", reader).await, "(none)");
    let expired = db.commit(start, early, &["k"]).await.unwrap().commit_ts_expired.unwrap();
    assert_eq!(expired.min_commit_ts, reader + 1);
    assert_eq!(db.commit(start, db.ts().await, &["k"]).await, None);
}

#[tokio::test]
async fn a_secondary_does_not_answer_for_the_primary() {
    let db = Raw::any_cluster().await;
    let start = db.begin(&["a=1", "b=1"]).await;
    let mismatch = db.send(db.status("b", start)).await.error.unwrap().primary_mismatch.unwrap();
    assert_eq!(mismatch.lock_info.unwrap().primary_lock, db.key("a"));
}

#[tokio::test]
async fn an_expired_pessimistic_primary_can_go_without_a_record() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    db.must_lock(db.lock(start, "k")).await;
    let request = CheckTxnStatusRequest {
        current_ts: u64::MAX,
        resolving_pessimistic_lock: true,
        ..db.status("k", start)
    };
    assert_eq!(db.send(request).await.action(), Action::TtlExpirePessimisticRollback);
    assert_eq!(db.locks().await, []);
    db.must_lock(db.lock(start, "k")).await;
}
