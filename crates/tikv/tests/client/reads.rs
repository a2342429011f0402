//! Timestamps, gets and scans.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rutile_tikv::{Client, Mutation};

use crate::harness::*;

#[tokio::test]
async fn concurrent_timestamps_are_distinct_batched_and_never_fetched_ahead() {
    let cluster = Cluster::any(&[]).await;
    let (client, other) = (cluster.client("one").await, cluster.client("other").await);
    now(&client).await;
    let before = now(&other).await;
    let timestamps = BTreeSet::from_iter(join_all((0..1000).map(|_| now(&client))).await);
    assert_eq!(timestamps.len(), 1000);
    assert!(*timestamps.first().unwrap() > before);
    assert!(*timestamps.last().unwrap() < now(&other).await);
    assert!(client.stats().timestamp_requests < 100, "{:?}", client.stats());
}

#[tokio::test]
async fn a_snapshot_tells_empty_from_missing_and_ignores_later_commits() {
    let cluster = Cluster::any(&[]).await;
    let client = cluster.client("one").await;
    let key = cluster.key("a");
    let missing = snapshot(&client).await;
    try_write(&client, vec![Mutation::Put(key.clone(), Bytes::new())]).await.unwrap();
    let empty = snapshot(&client).await;
    try_write(&client, vec![Mutation::Delete(key.clone())]).await.unwrap();
    let deleted = snapshot(&client).await;
    for (snapshot, expected) in [(missing, None), (empty, Some(Bytes::new())), (deleted, None)] {
        assert_eq!(snapshot.get(key.clone(), eventually()).await.unwrap(), expected);
        let twice = [key.clone(), key.clone()];
        assert_eq!(snapshot.batch_get(&twice, eventually()).await.unwrap(), vec![expected; 2]);
    }
}

#[tokio::test]
async fn a_batch_get_answers_in_the_order_asked() {
    let cluster = Cluster::any(&["0300", "0301"]).await;
    let client = cluster.client("one").await;
    let key = |n: i64| cluster.key(&format!("{n:04}"));
    let even = (0..1000).step_by(2).flat_map(|n| puts(&[key(n)], n));
    try_write(&client, even.collect()).await.unwrap();
    let asked: Vec<i64> = (0..1500).map(|n| n * 7 % 1000).collect();
    let keys: Vec<_> = asked.iter().map(|&n| key(n)).collect();
    let expected: Vec<_> = asked.iter().map(|&n| if n % 2 == 0 { n } else { 0 }).collect();
    assert_eq!(numbers(&client, &keys).await, expected);
    assert!(numbers(&client, &[]).await.is_empty());
}

#[tokio::test]
async fn scans_agree_with_a_sorted_map() {
    let cluster = Cluster::any(&["0100", "0100\0", "0700", "5", "6"]).await;
    let client = cluster.client("one").await;
    let mut names: Vec<_> = (0..800).map(|n| format!("{n:04}")).collect();
    names.extend(["0100\0", "0100\0\0", "7"].map(String::from));
    let model: BTreeMap<_, _> = cluster.keys(&names).into_iter().map(|k| (k.clone(), k)).collect();
    let writes = model.iter().map(|(key, value)| Mutation::Put(key.clone(), value.clone()));
    try_write(&client, writes.collect()).await.unwrap();

    let bounds = cluster.keys(&["", "0050", "0100", "0100\0", "0101", "0700", "5", "55", "7", "8"]);
    let mut rng = SmallRng::seed_from_u64(1);
    let snapshot = snapshot(&client).await;
    for (start, end) in bounds.iter().flat_map(|start| bounds.iter().map(move |end| (start, end))) {
        let limit =
            *[0, 1, 256, 257, rng.random_range(2..700), usize::MAX].choose(&mut rng).unwrap();
        let range = start.clone()..end.clone();
        let rows = model.clone().into_iter().filter(|(key, _)| range.contains(key));
        let found = snapshot.scan(range.clone(), limit, eventually()).await.unwrap();
        assert_eq!(found, Vec::from_iter(rows.take(limit)), "{range:?} {limit}");
    }
}

#[tokio::test]
async fn the_official_client_reads_what_each_protocol_wrote() {
    for protocol in Protocol::ALL {
        let cluster = Cluster::any(SPLITS).await;
        let keys = protocol.keys(&cluster);
        set(&cluster.client("one").await, &keys, 7).await;

        let official = tikv_client::TransactionClient::new(vec![&cluster.pd]).await.unwrap();
        let options = tikv_client::TransactionOptions::new_optimistic().read_only();
        let mut snapshot = official.snapshot(official.current_timestamp().await.unwrap(), options);
        let range = cluster.key("a").to_vec()..cluster.key("d").to_vec();
        let rows = snapshot.scan(range, 1000).await.unwrap();
        let rows: Vec<_> = rows.map(|row| (Vec::from(row.0), row.1)).collect();
        assert_eq!(rows, Vec::from_iter(keys.iter().map(|key| (key.to_vec(), b"7".to_vec()))));
    }
}

#[test]
fn threads_outside_the_runtime_can_drive_a_client_and_drop_its_locks() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let cluster = runtime.block_on(Cluster::any(&[]));
    let client: Client = runtime.block_on(cluster.client("one"));
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let (client, runtime, keys) = (&client, runtime.handle(), cluster.keys(&[name]));
            scope.spawn(move || {
                drop(runtime.block_on(client.lock(keys.clone(), eventually())).unwrap());
                runtime.block_on(client.drain(eventually())).unwrap();
                runtime.block_on(set(client, &keys, 1));
                assert_eq!(runtime.block_on(numbers(client, &keys)), [1]);
            });
        }
    });
}
