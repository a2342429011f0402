//! Commits on a healthy cluster: the protocols, conflicts and sizes.

use bytes::Bytes;
use rutile_tikv::{CommitError, Error, MAX_KEY_BYTES, Mutation};

use crate::harness::*;

#[tokio::test]
async fn each_protocol_commits_at_the_timestamp_that_it_reports() {
    for protocol in Protocol::ALL {
        let cluster = Cluster::any(SPLITS).await;
        let (client, other) = (cluster.client("one").await, cluster.client("other").await);
        let keys = protocol.keys(&cluster);
        let start_ts = now(&client).await;
        let earlier = snapshot(&other).await;
        let commit_ts = client.commit(start_ts, puts(&keys, 1), eventually()).await.unwrap();
        assert!(commit_ts > earlier.timestamp(), "{protocol:?}");
        assert!(commit_ts <= now(&other).await, "{protocol:?}");
        assert_written_at(&other, &keys, 1, commit_ts).await;

        let stats = client.stats();
        let used = [stats.one_phase_commits, stats.async_commits, stats.two_phase_commits];
        assert_eq!(used, Protocol::ALL.map(|each| u64::from(each == protocol)));
    }
}

#[tokio::test]
async fn a_conflict_names_its_key_and_leaves_no_lock() {
    for protocol in Protocol::ALL {
        let cluster = Cluster::any(SPLITS).await;
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        let start_ts = now(&client).await;
        set(&client, &keys[1..2], 1).await;
        let result = client.commit(start_ts, puts(&keys, 2), eventually()).await;
        assert!(
            matches!(&result, Err(CommitError::Conflict { key: Some(key) }) if *key == keys[1])
        );

        client.drain(eventually()).await.unwrap();
        let raw = cluster.raw().await;
        for key in [&keys[0], &keys[keys.len() - 1]] {
            assert_eq!(raw.holder(key, now(&client).await).await, None, "{protocol:?}");
        }
        assert_eq!(numbers(&client, &keys).await.iter().sum::<i64>(), 1);
    }
}

#[tokio::test]
async fn locking_a_missing_key_that_was_read_stops_write_skew() {
    for splits in [&[], SPLITS] {
        let cluster = Cluster::any(splits).await;
        let client = cluster.client("one").await;
        let (a, b) = (cluster.key("a"), cluster.key("b"));
        let claim = |mine: &Bytes, theirs: &Bytes| {
            vec![Mutation::Put(mine.clone(), "1".into()), Mutation::Lock(theirs.clone())]
        };
        let (first, second) = (now(&client).await, now(&client).await);
        client.commit(first, claim(&a, &b), eventually()).await.unwrap();
        assert_conflict(client.commit(second, claim(&b, &a), eventually()).await);
        assert_eq!(numbers(&client, &[a, b]).await, [1, 0]);
    }
}

#[tokio::test]
async fn the_last_write_to_a_key_counts_and_a_lock_does_not_undo_it() {
    let cluster = Cluster::any(&[]).await;
    let client = cluster.client("one").await;
    let keys = cluster.keys(&["a", "b"]);
    let locks = || keys.iter().cloned().map(Mutation::Lock).collect();
    let delete = vec![Mutation::Delete(keys[1].clone())];
    let mutations = [locks(), puts(&keys, 1), puts(&keys, 2), delete, locks()].concat();
    try_write(&client, mutations).await.unwrap();
    assert_eq!(numbers(&client, &keys).await, [2, 0]);
}

#[tokio::test]
async fn what_cannot_be_committed_is_reported_as_not_applied() {
    let cluster = Cluster::any(SPLITS).await;
    let client = cluster.client("one").await;
    let sized = |len| {
        let mut key = cluster.key("b").to_vec();
        key.resize(len, b'x');
        Bytes::from(key)
    };
    let small = cluster.keys(&["a"]);
    let refused = |result| matches!(result, Err(CommitError::NotApplied(Error::Rejected(_))));
    let long_key = Mutation::Put(sized(MAX_KEY_BYTES + 1), "1".into());
    let huge_value = Mutation::Put(cluster.key("b"), vec![0; 9 << 20].into());
    for mutation in [long_key, huge_value] {
        assert!(refused(try_write(&client, [puts(&small, 1), vec![mutation]].concat()).await));
    }
    for start_ts in [0, u64::MAX] {
        assert!(refused(client.commit(start_ts, puts(&small, 1), eventually()).await));
    }
    assert_eq!(numbers(&client, &small).await, [0]);
    set(&client, &[sized(MAX_KEY_BYTES)], 1).await;
}

#[tokio::test]
async fn a_store_recognises_a_prewrite_that_it_has_committed() {
    for protocol in [Protocol::OnePhase, Protocol::Async] {
        let cluster = Cluster::any(SPLITS).await;
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        let start_ts = now(&client).await;
        let commit_ts = client.commit(start_ts, puts(&keys, 1), eventually()).await.unwrap();
        client.drain(eventually()).await.unwrap();
        set(&client, &keys, 2).await;
        assert_eq!(client.commit(start_ts, puts(&keys, 1), eventually()).await.unwrap(), commit_ts);
        assert_eq!(numbers(&client, &keys).await, vec![2; keys.len()]);
    }
}

#[tokio::test]
async fn a_hundred_thousand_keys_commit_in_few_requests() {
    let cluster = Cluster::any(&["050000"]).await;
    let client = cluster.client("one").await;
    let keys: Vec<_> = (0..100_000).map(|n| cluster.key(&format!("{n:06}"))).collect();
    let commit_ts = set(&client, &keys, 1).await;
    assert!(client.stats().store_requests < 300, "{:?}", client.stats());
    let sample: Vec<_> = keys.iter().step_by(97).cloned().collect();
    let other = cluster.client("other").await;
    assert_written_at(&other, &sample, 1, commit_ts).await;
    assert_eq!(other.stats().status_checks, 0);
}

#[tokio::test]
async fn values_that_far_exceed_one_request_commit_and_read_back() {
    let cluster = Cluster::any(&[]).await;
    let client = cluster.client("one").await;
    let keys: Vec<_> = (0..260).map(|n| cluster.key(&format!("{n:03}"))).collect();
    let value = |n: usize| Bytes::from(vec![n as u8; 256 << 10]);
    let writes = keys.iter().enumerate().map(|(n, key)| Mutation::Put(key.clone(), value(n)));
    try_write(&client, writes.collect()).await.unwrap();
    let values = snapshot(&client).await.batch_get(&keys, eventually()).await.unwrap();
    assert!(values.into_iter().eq((0..260).map(|n| Some(value(n)))));
}
