//! Garbage collection.

use std::time::Duration;

use rutile_tikv::Error;
use rutile_tikv::timestamp::compose;
use tikv_sim::{Gate, Method, Verdict};

use crate::harness::*;
use crate::raw::{async_commit, two_phase};

const DAY_MS: u64 = 24 * 3_600_000;

#[tokio::test]
async fn old_locks_of_every_kind_are_resolved_before_the_safe_point_moves() {
    let cluster = Cluster::any(SPLITS).await;
    let (client, raw) = (cluster.client("one").await, cluster.raw().await);
    // A day back, so that nothing else on a shared cluster is disturbed.
    let target = now(&client).await - compose(DAY_MS, 0);
    let current = client.safe_point(eventually()).await.unwrap();
    if current + 10 > target {
        assert_eq!(collect_garbage(&client, current).await.unwrap(), current);
        return;
    }
    let keys = cluster.keys(&["a1", "b1", "a2", "b2", "a3", "b3", "a4", "b4", "c"]);
    let mut plans = [
        (two_phase(target - 9, &keys[0]), &keys[0..2]),
        (two_phase(target - 7, &keys[2]), &keys[2..4]),
        (async_commit(target - 5, &keys[4..6]), &keys[4..6]),
        (async_commit(target - 3, &keys[6..8]), &keys[6..7]),
        (two_phase(target + 1, &keys[8]), &keys[8..]),
    ];
    for (request, keys) in &mut plans {
        request.lock_ttl = 2 * DAY_MS;
        for key in *keys {
            assert_eq!(raw.prewrite(key, 1, request).await.errors, []);
        }
    }
    raw.commit(&keys[0], target - 9, target - 8).await;

    assert_eq!(collect_garbage(&client, target).await.unwrap(), target);
    assert_eq!(client.safe_point(eventually()).await.unwrap(), target);
    for key in &keys {
        let spared = (*key == keys[8]).then_some(target + 1);
        assert_eq!(raw.holder(key, now(&client).await).await, spared);
    }
    assert_eq!(numbers(&client, &keys).await, [1, 1, 0, 0, 1, 1, 0, 0, 0]);
}

#[tokio::test]
async fn a_dead_clients_many_locks_are_resolved_before_its_commit_record_goes() {
    let cluster = Cluster::simulated(SPLITS);
    let (victim, collector) = (cluster.client("victim").await, cluster.client("gc").await);
    let keys = cluster.keys(&Vec::from_iter((0..2500).map(|n| format!("b{n}"))));
    let (primary, never) = (cluster.keys(&["a"]), Gate::new());
    cluster.sim().set_hook(move |call| match call.method {
        Method::Commit if !call.has_key("a") => Verdict::Hold(never.clone()),
        _ => Verdict::Pass,
    });
    let _held = victim.lock(cluster.keys(&["c", "c2"]), eventually()).await.unwrap();
    try_write(&victim, puts(&[&primary[..], &keys].concat(), 1)).await.unwrap();
    cluster.sim().cut_off("victim");
    set(&collector, &primary, 2).await;

    collect_garbage(&collector, now(&collector).await).await.unwrap();
    let contents = cluster.sim().contents();
    assert_eq!((contents.locks, contents.versions), (0, 2501));
    assert_eq!(numbers(&cluster.client("other").await, &keys).await, [1; 2500]);
}

#[tokio::test]
async fn the_safe_point_waits_for_services_and_never_goes_back_or_beyond_the_present() {
    let cluster = Cluster::simulated(&[]);
    let client = cluster.client("one").await;
    let collect = async |target| collect_garbage(&client, target).await;
    let keys = cluster.keys(&["a"]);
    let first = set(&client, &keys, 1).await;
    let backup = snapshot(&client).await;
    cluster.raw().await.hold_safe_point(backup.timestamp(), 600).await;
    set(&client, &keys, 2).await;

    let target = now(&client).await;
    assert_eq!(collect(target).await.unwrap(), backup.timestamp());
    assert_eq!(numbers_at(&backup, &keys).await, [1]);
    cluster.sim().advance_clock(Duration::from_secs(700));
    assert_eq!(collect(target).await.unwrap(), target);
    assert_eq!(cluster.sim().contents().versions, 1);
    assert_eq!(collect(first).await.unwrap(), target);
    let tomorrow = target + compose(DAY_MS, 0);
    assert!(matches!(collect(tomorrow).await, Err(Error::Rejected(_))));
    assert_eq!(cluster.sim().gc_safe_point(), target);
}
