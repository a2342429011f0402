//! Commits whose timestamp the store chooses: one-phase and async.

use rutile_tikv_proto::kvrpcpb::*;

use crate::raw::Raw;
use crate::requests::sole;

/// A prewrite of `edits`, in a transaction over the primary `a` and the secondaries `b` and `c`.
fn async_prewrite(db: &Raw, start_ts: u64, edits: &[&str]) -> PrewriteRequest {
    PrewriteRequest {
        use_async_commit: true,
        primary_lock: db.key("a"),
        secondaries: db.keys(&["b", "c"]),
        ..db.prewrite(start_ts, edits)
    }
}

async fn secondaries(db: &Raw, start_version: u64) -> CheckSecondaryLocksResponse {
    let keys = db.keys(&["b", "c"]);
    db.send(CheckSecondaryLocksRequest { keys, start_version, context: None }).await
}

#[tokio::test]
async fn one_phase_commits_above_every_read_and_leaves_no_lock() {
    let db = Raw::any_cluster().await;
    let (start, reader) = (db.ts().await, db.ts().await);
    db.read_at("unrelated", reader).await;
    let request = db.one_pc(start, &["a=1", "b=1"]);
    let commit = db.must_prewrite(request.clone()).await.one_pc_commit_ts;
    assert!(commit > reader);
    assert_eq!(db.locks().await, []);
    assert_eq!([db.read_at("b", commit - 1).await, db.read_at("b", commit).await], ["(none)", "1"]);

    db.write(&["a=2"]).await;
    assert_eq!(db.must_prewrite(request).await.one_pc_commit_ts, commit);
    assert_eq!(db.read("a").await, "2");
}

#[tokio::test]
async fn one_phase_honours_the_lowest_commit_timestamp() {
    let db = Raw::any_cluster().await;
    let (start, min_commit_ts) = (db.ts().await, db.ts().await + 1000);
    let request = PrewriteRequest { min_commit_ts, ..db.one_pc(start, &["k=1"]) };
    assert!(db.must_prewrite(request).await.one_pc_commit_ts >= min_commit_ts);
}

#[tokio::test]
async fn a_timestamp_above_the_highest_falls_back_to_two_phases() {
    let db = Raw::any_cluster().await;
    let (start, max_commit_ts) = (db.ts().await, db.ts().await);
    db.read("unrelated").await;
    let request = async_prewrite(&db, start, &["a=1", "b=1"]);
    let request = PrewriteRequest { max_commit_ts, try_one_pc: true, ..request };
    // A repeat must not undo the fallback, even with the limit lifted.
    for request in [request.clone(), PrewriteRequest { max_commit_ts: 0, ..request }] {
        let reply = db.must_prewrite(request).await;
        assert_eq!((reply.min_commit_ts, reply.one_pc_commit_ts), (0, 0));
        let locks = db.locks().await;
        assert_eq!(locks.iter().map(|it| it.use_async_commit).collect::<Vec<_>>(), [false, false]);
    }
}

#[tokio::test]
async fn an_async_primary_lists_its_secondaries_and_expires_only_by_force() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    let request = async_prewrite(&db, start, &["a=1", "b=1"]);
    let lowest = db.must_prewrite(request.clone()).await.min_commit_ts;
    assert!(lowest > start);
    assert_eq!(db.read_at("a", start).await, "(none)");
    assert_eq!(db.read_at("a", lowest).await, "(locked)");
    assert_eq!(db.must_prewrite(request).await.min_commit_ts, lowest);

    let status = CheckTxnStatusRequest { current_ts: u64::MAX, ..db.status("a", start) };
    let lock = db.send(status.clone()).await.lock_info.unwrap();
    assert_eq!((lock.use_async_commit, lock.secondaries), (true, db.keys(&["b", "c"])));
    let forced = CheckTxnStatusRequest { force_sync_commit: true, ..status };
    assert_eq!(db.send(forced).await.action(), Action::TtlExpireRollback);
}

#[tokio::test]
async fn secondaries_show_their_locks_or_their_commit() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    let request = async_prewrite(&db, start, &["a=1", "b=1", "c=1"]);
    let lowest = db.must_prewrite(request).await.min_commit_ts;
    let locks = secondaries(&db, start).await.locks;
    assert_eq!(locks.len(), 2);
    assert!(locks.iter().all(|lock| lock.use_async_commit && lock.secondaries.is_empty()));
    assert_eq!(db.commit(start, lowest, &["c"]).await, None);
    let reply = secondaries(&db, start).await;
    assert_eq!((reply.locks, reply.commit_ts), (vec![], lowest));
}

#[tokio::test]
async fn a_missing_secondary_dooms_the_transaction() {
    let db = Raw::any_cluster().await;
    let start = db.ts().await;
    db.must_prewrite(async_prewrite(&db, start, &["a=1", "b=1"])).await;
    assert_eq!(secondaries(&db, start).await, CheckSecondaryLocksResponse::default());
    let late = db.send(async_prewrite(&db, start, &["c=1"])).await;
    assert!(sole(late.errors).conflict.is_some());
}

#[tokio::test]
async fn a_commit_and_a_rollback_can_share_a_timestamp() {
    for rollback_first in [true, false] {
        let db = Raw::any_cluster().await;
        let start = db.ts().await;
        let shared = db.must_prewrite(async_prewrite(&db, start, &["a=1"])).await.min_commit_ts;
        let bar = CheckTxnStatusRequest { rollback_if_not_exist: true, ..db.status("a", shared) };
        if rollback_first {
            assert_eq!(db.send(bar.clone()).await.action(), Action::LockNotExistRollback);
        }
        assert_eq!(db.commit(start, shared, &["a"]).await, None);
        let action = if rollback_first { Action::NoAction } else { Action::LockNotExistRollback };
        assert_eq!(db.send(bar).await.action(), action);

        assert_eq!(db.read_at("a", shared).await, "1");
        let error = sole(db.send(db.prewrite(shared, &["a=2"])).await.errors);
        assert_eq!(error.conflict.unwrap().reason(), write_conflict::Reason::SelfRolledBack);
    }
}
