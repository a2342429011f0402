//! Commits with a bound on their timestamp, and the destruction of ranges.

use rutile_tikv::timestamp::compose;
use rutile_tikv::{CommitError, CommitOptions, Error, Timestamp};
use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;

fn by(max_commit_ts: Timestamp) -> CommitOptions {
    CommitOptions { max_commit_ts: Some(max_commit_ts), ..Default::default() }
}

#[tokio::test]
async fn a_commit_keeps_to_its_bound_or_is_not_applied() {
    for protocol in Protocol::ALL {
        let cluster = Cluster::any(SPLITS).await;
        let client = cluster.client("one").await;
        let keys = protocol.keys(&cluster);
        let start_ts = now(&client).await;
        let late = commit_with(&client, start_ts, puts(&keys, 1), by(start_ts + 1)).await;
        assert!(matches!(late, Err(CommitError::TooLate)), "{late:?}");

        let start_ts = now(&client).await;
        let bound = start_ts + compose(60_000, 0);
        let commit_ts = commit_with(&client, start_ts, puts(&keys, 2), by(bound)).await.unwrap();
        assert!(commit_ts <= bound);
        assert_written_at(&client, &keys, 2, commit_ts).await;
    }
}

#[tokio::test]
async fn a_prewrite_that_arrives_after_the_bound_does_not_commit() {
    for protocol in Protocol::ALL {
        let config = tikv_sim::Config::default().with_clock(|| 1_700_000_000_000);
        let cluster = Cluster::simulated_with(config, SPLITS);
        let (client, other) = (cluster.client("one").await, cluster.client("other").await);
        let (keys, gate) = (protocol.keys(&cluster), Gate::new());
        cluster.sim().once(|call| is(call, Method::Prewrite, "a"), Verdict::Hold(gate.clone()));
        let start_ts = now(&client).await;
        let commit = commit_with(&client, start_ts, puts(&keys, 1), by(start_ts + compose(100, 0)));
        let (late, ()) = tokio::join!(commit, async {
            gate.reached().await;
            // The store now has to commit above this read.
            cluster.sim().advance_clock(std::time::Duration::from_millis(200));
            numbers(&other, &cluster.keys(&["a0"])).await;
            gate.open();
        });
        assert!(matches!(late, Err(CommitError::TooLate)), "{protocol:?}: {late:?}");
        client.drain(eventually()).await.unwrap();
        assert_eq!(cluster.sim().contents().locks, 0);
        assert_eq!(numbers(&other, &keys).await, vec![0; keys.len()]);
    }
}

#[tokio::test]
async fn a_destroyed_range_is_gone_from_every_snapshot() {
    let cluster = Cluster::any(SPLITS).await;
    let client = cluster.client("one").await;
    let keys = cluster.keys(&["a", "a2", "b", "c"]);
    set(&client, &keys, 1).await;
    let before = snapshot(&client).await;
    client.destroy_range(cluster.key("a2")..cluster.key("c"), eventually()).await.unwrap();
    assert_eq!(numbers_at(&before, &keys).await, [1, 0, 0, 1]);
}

#[tokio::test]
async fn every_store_is_asked_to_destroy_and_none_an_open_range() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    sim.reset_trace();
    for (start, end) in [("", "b"), ("a", ""), ("b", "a")] {
        let refused = client.destroy_range(start.into()..end.into(), eventually()).await;
        assert!(matches!(refused, Err(Error::Rejected(_))), "{refused:?}");
    }
    sim.once(|call| call.store == Some(2), Verdict::DropRequest);
    client.destroy_range("a".into().."b".into(), eventually()).await.unwrap();
    let calls = sim.trace().filter(|call| call.method == Method::UnsafeDestroyRange).calls;
    let mut stores = Vec::from_iter(calls.iter().filter_map(|traced| traced.call.store));
    stores.sort_unstable();
    assert_eq!(stores, [1, 2, 2, 3]);
}
