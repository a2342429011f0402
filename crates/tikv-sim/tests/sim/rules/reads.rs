//! Snapshots, and which locks stand in their way.

use rutile_tikv_proto::kvrpcpb::*;

use crate::raw::Raw;

#[tokio::test]
async fn a_read_sees_the_newest_commit_at_or_before_it() {
    let db = Raw::any_cluster().await;
    let first = db.write(&["k=1"]).await;
    let emptied = db.write(&["k="]).await;
    let locked = db.write(&["k"]).await;
    let deleted = db.write(&["-k"]).await;
    assert_eq!(db.read_at("k", first - 1).await, "(none)");
    assert_eq!(db.read_at("k", first).await, "1");
    assert_eq!(db.read_at("k", emptied).await, "");
    assert_eq!(db.read_at("k", locked).await, "");
    assert_eq!(db.read_at("k", deleted).await, "(none)");
}

#[tokio::test]
async fn only_an_older_lock_that_changes_the_key_blocks_a_read() {
    let db = Raw::any_cluster().await;
    db.write(&["a=1", "b=1", "c=1", "d=1"]).await;
    let start = db.begin(&["a=2", "-b", "c"]).await;
    db.must_lock(db.lock(start, "d")).await;
    assert_eq!(db.read_at("a", start - 1).await, "1");
    let keys = db.keys(&["a", "b", "c", "d", "missing"]);
    let reply = db.send(BatchGetRequest { keys, version: start, context: None }).await;
    assert_eq!(reply.error, None);
    assert_eq!(db.rows(reply.pairs), ["a locked", "b locked", "c=1", "d=1"]);
}

#[tokio::test]
async fn a_read_of_the_latest_passes_only_a_primary_lock() {
    let db = Raw::any_cluster().await;
    db.write(&["a=1", "b=1"]).await;
    db.begin(&["a=2", "b=2"]).await;
    assert_eq!(db.read_at("a", u64::MAX).await, "1");
    assert_eq!(db.read_at("b", u64::MAX).await, "(locked)");
}

#[tokio::test]
async fn a_reader_can_pass_over_or_through_named_locks() {
    let db = Raw::any_cluster().await;
    db.write(&["a=1", "b=1"]).await;
    let start = db.begin(&["a=2", "-b", "c=2"]).await;
    let now = db.ts().await;
    let over = Some(Context { resolved_locks: vec![start], ..Default::default() });
    let through = Some(Context { committed_locks: vec![start], ..Default::default() });
    for (context, a, rows) in [(over, "1", ["a=1", "b=1"]), (through, "2", ["a=2", "c=2"])] {
        assert_eq!(db.shown(GetRequest { context: context.clone(), ..db.get("a", now) }).await, a);
        let older = GetRequest { context: context.clone(), ..db.get("a", start - 1) };
        assert_eq!(db.shown(older).await, "1");
        let reply = db.send(ScanRequest { context, ..db.scan("a", "z", now) }).await;
        assert_eq!(db.rows(reply.pairs), rows);
    }
}

#[tokio::test]
async fn scans_go_both_ways_and_count_locks_as_rows() {
    let db = Raw::any_cluster().await;
    db.write(&["a=1", "b=1", "c=1", "e=1", "f=1"]).await;
    db.write(&["-b"]).await;
    db.begin(&["d=2", "e=2"]).await;
    let now = db.ts().await;
    let rows = async |request| db.rows(db.send::<ScanRequest>(request).await.pairs);
    let forward = db.scan("a", "f", now);
    let reverse = ScanRequest { reverse: true, ..db.scan("f", "a", now) };
    assert_eq!(rows(forward.clone()).await, ["a=1", "c=1", "d locked", "e locked"]);
    assert_eq!(rows(reverse.clone()).await, ["e locked", "d locked", "c=1", "a=1"]);
    assert_eq!(rows(ScanRequest { limit: 2, key_only: true, ..forward }).await, ["a=", "c="]);
    assert_eq!(rows(ScanRequest { limit: 2, ..reverse }).await, ["e locked", "d locked"]);
}

#[tokio::test]
async fn a_lock_scan_honours_its_timestamp_range_and_limit() {
    let db = Raw::any_cluster().await;
    let old = db.begin(&["a=1", "c=1", "d=1", "e=1"]).await;
    db.begin(&["b=1"]).await;
    let (start_key, end_key) = (db.key("b"), db.key("e"));
    let request = ScanLockRequest { start_key, end_key, max_version: old, ..Default::default() };
    for (limit, names) in [(0, &["c", "d"][..]), (1, &["c"])] {
        let locks = db.send(ScanLockRequest { limit, ..request.clone() }).await.locks;
        assert_eq!(locks.into_iter().map(|lock| lock.key).collect::<Vec<_>>(), db.keys(names));
    }
}

#[tokio::test]
async fn a_checking_read_fails_on_any_newer_record_and_on_any_prewritten_change() {
    let db = Raw::any_cluster().await;
    db.write(&["same=1", "rewritten=1"]).await;
    let read_ts = db.ts().await;
    for edit in ["rewritten=1", "brief=1", "-brief", "marked"] {
        db.write(&[edit]).await;
    }
    db.begin(&["prewritten=1", "locked"]).await;
    db.must_lock(db.lock(db.ts().await, "held")).await;
    let isolation_level = IsolationLevel::RcCheckTs.into();
    for (names, has_changed) in [
        (["same", "missing", "locked", "held"], false),
        (["rewritten", "brief", "marked", "prewritten"], true),
    ] {
        for name in names {
            let context = Some(Context { isolation_level, ..Default::default() });
            let reply = db.send(GetRequest { context, ..db.get(name, read_ts) }).await;
            assert_eq!(
                reply.error.map(|it| it.conflict.is_some()),
                has_changed.then_some(true),
                "{name}"
            );
        }
    }
}

#[tokio::test]
async fn a_read_that_ignores_locks_still_keeps_later_commits_above_it() {
    let db = Raw::any_cluster().await;
    db.begin(&["locked=1"]).await;
    let (start_ts, read_ts) = (db.ts().await, db.ts().await);
    let context =
        Some(Context { isolation_level: IsolationLevel::Rc.into(), ..Default::default() });
    assert!(db.send(GetRequest { context, ..db.get("locked", read_ts) }).await.not_found);
    assert!(db.must_prewrite(db.one_pc(start_ts, &["other=1"])).await.one_pc_commit_ts > read_ts);
}
