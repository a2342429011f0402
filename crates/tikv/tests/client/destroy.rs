//! The destruction of ranges.

use rutile_tikv::Error;
use tikv_sim::{Method, Verdict};

use crate::harness::*;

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
