//! Locks that another client left, planted one by one so that a real cluster can confirm the rules.

use std::time::Duration;

use rutile_tikv::timestamp::physical_ms;
use rutile_tikv_proto::kvrpcpb::PrewriteRequest;

use crate::harness::*;
use crate::raw::{async_commit, two_phase};

#[tokio::test]
async fn a_secondary_whose_primary_was_never_written_is_rolled_back_for_good() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let keys = cluster.keys(&["a", "b"]);
    let dead = two_phase(now(&client).await, &keys[0]);
    raw.prewrite(&keys[1], 1, &dead).await;
    assert_eq!(numbers(&client, &keys).await, [0, 0]);
    assert!(raw.prewrite(&keys[0], 1, &dead).await.errors[0].conflict.is_some());
    client.drain(eventually()).await.unwrap();
    assert_eq!(client.stats().resolved_locks, 1);
}

#[tokio::test]
async fn secondaries_follow_a_committed_primary_after_one_question() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let keys = Protocol::Async.keys(&cluster);
    let dead = two_phase(now(&client).await, &keys[0]);
    for key in &keys {
        raw.prewrite(key, 1, &dead).await;
    }
    let commit_ts = now(&client).await;
    raw.commit(&keys[0], dead.start_version, commit_ts).await;
    assert_written_at(&client, &keys[1..2], 1, commit_ts).await;
    set(&client, &keys[2..], 2).await;
    assert_written_at(&client, &keys, 1, commit_ts).await;
    assert_eq!(client.stats().status_checks, 1);
}

#[tokio::test]
async fn a_reader_pushes_past_a_live_two_phase_commit() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let keys = cluster.keys(&["a", "b"]);
    let hour = 3_600_000;
    let live = PrewriteRequest { lock_ttl: hour, ..two_phase(now(&client).await, &keys[0]) };
    for key in &keys {
        raw.prewrite(key, 1, &live).await;
    }
    // Nobody asks about a lock that is only moments old.
    while physical_ms(now(&client).await) < physical_ms(live.start_version) + 200 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let reader = snapshot(&client).await;
    let range = cluster.key("a")..cluster.key("c");
    assert_eq!(reader.scan(range, 9, eventually()).await.unwrap(), []);
    assert_eq!(client.stats().lock_waits, 0);
    raw.commit(&keys[0], live.start_version, now(&client).await).await;
    assert_eq!(numbers_at(&reader, &keys).await, [0, 0]);
    assert_eq!(numbers(&client, &keys).await, [1, 1]);
}

#[tokio::test]
async fn a_complete_async_prewrite_commits_at_its_latest_lock() {
    for (count, latest) in [(1, 0), (3, 0), (3, 2)] {
        let cluster = Cluster::any(SPLITS).await;
        let (client, raw) = (cluster.client("one").await, cluster.raw().await);
        let keys = &Protocol::Async.keys(&cluster)[..count];
        let mut dead = async_commit(now(&client).await, keys);
        for key in keys.iter().filter(|key| **key != keys[latest]) {
            raw.prewrite(key, 1, &dead).await;
        }
        dead.min_commit_ts = now(&client).await + 1;
        let commit_ts = raw.prewrite(&keys[latest], 1, &dead).await.min_commit_ts;
        assert_written_at(&client, keys, 1, commit_ts).await;
    }
}

#[tokio::test]
async fn an_incomplete_async_prewrite_is_rolled_back_for_good() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let keys = Protocol::Async.keys(&cluster);
    let dead = async_commit(now(&client).await, &keys);
    raw.prewrite(&keys[0], 1, &dead).await;
    raw.prewrite(&keys[1], 1, &dead).await;
    assert_eq!(numbers(&client, &keys).await, [0; 3]);
    assert!(raw.prewrite(&keys[2], 1, &dead).await.errors[0].conflict.is_some());
}

#[tokio::test]
async fn an_async_prewrite_that_fell_back_is_not_committed_by_recovery() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    let keys = cluster.keys(&["a", "b"]);
    let mut dead = async_commit(now(&client).await, &keys);
    raw.prewrite(&keys[0], 1, &dead).await;
    dead.max_commit_ts = dead.start_version;
    assert_eq!(raw.prewrite(&keys[1], 1, &dead).await.min_commit_ts, 0);
    assert_eq!(numbers(&client, &keys).await, [0, 0]);
}
