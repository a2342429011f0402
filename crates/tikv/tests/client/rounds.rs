//! Rounds of collection on clusters that are large, faulty or shared, under either kind of PD.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv::timestamp::compose;
use rutile_tikv::{Error, Walk};
use tikv_sim::{Config, Gate, LockKind, Method, PdVersion, PlantedLock, Verdict};

use crate::harness::*;

fn walk() -> Walk {
    Walk { until: eventually(), patience: Duration::from_secs(60), own_prefix: Bytes::new() }
}

/// Leaves a lock that is its own primary.
fn abandon(cluster: &Cluster, key: &str) {
    let (sim, key) = (cluster.sim(), key.as_bytes());
    sim.plant_lock(PlantedLock {
        kind: LockKind::Put,
        key,
        primary: key,
        start_ts: sim.timestamp(),
    });
}

async fn holds_are_respected_and_refused_when_late(cluster: &Cluster) {
    let (client, minute) = (cluster.client("one").await, Duration::from_secs(60));
    let before = client.safe_points(eventually()).await.unwrap();
    let held = before.granted.max(now(&client).await - compose(24 * 3_600_000, 0)) + 1;
    assert!(client.hold("a-backup", held, minute, eventually()).await.unwrap());

    let round = client.begin_round(held + 2, eventually()).await.unwrap();
    assert_eq!(round.safe_point(), held);
    assert!(round.held_by().unwrap().contains("a-backup"));
    assert!(!client.hold("too-late", held - 1, minute, eventually()).await.unwrap());

    client.hold("a-backup", 0, Duration::ZERO, eventually()).await.unwrap();
    let round = client.begin_round(held + 2, eventually()).await.unwrap();
    assert_eq!((round.safe_point(), round.held_by()), (held + 2, None));
    let points = client.safe_points(eventually()).await.unwrap();
    assert_eq!((points.granted, points.published), (held + 2, before.published));
    // A slower collector gets what it asks for, and moves nothing back.
    assert_eq!(client.begin_round(held, eventually()).await.unwrap().safe_point(), held);
    assert_eq!(client.safe_points(eventually()).await.unwrap(), points);
}

#[tokio::test]
async fn each_kind_of_pd_is_asked_in_its_own_way() {
    let older =
        [Method::GetGcSafePoint, Method::UpdateGcSafePoint, Method::UpdateServiceGcSafePoint];
    for pd_version in [PdVersion::V8, PdVersion::V9] {
        let cluster = Cluster::simulated_with(Config { pd_version, ..Config::default() }, &[]);
        cluster.sim().reset_trace();
        holds_are_respected_and_refused_when_late(&cluster).await;
        let client = cluster.client("two").await;
        let (early, late) = (now(&client).await, now(&client).await);
        let mut slow = client.begin_round(early, eventually()).await.unwrap();
        assert_eq!(collect_garbage(&client, late).await.unwrap(), late);
        assert_eq!(slow.advance(&walk()).await.unwrap(), Some(late));

        let calls = cluster.sim().trace().calls;
        let count = |methods: &[Method]| {
            calls.iter().filter(|traced| methods.contains(&traced.call.method)).count()
        };
        assert_eq!(count(&older) > 0, pd_version == PdVersion::V8);
        // A call that PD lacks is no reason to look for its leader again.
        assert_eq!(count(&[Method::GetMembers]), 2);
    }
}

#[tokio::test]
async fn a_slow_region_holds_up_no_other_and_the_safe_point_waits_for_it() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, sim, gate) = (cluster.client("one").await, cluster.sim(), Gate::new());
    ["a", "b", "c"].into_iter().for_each(|key| abandon(&cluster, key));
    let held = gate.clone();
    sim.set_hook(move |call| match is(call, Method::ScanLock, "") {
        true => Verdict::Hold(held.clone()),
        false => Verdict::Pass,
    });
    let target = now(&client).await;
    let others = async {
        until(|| sim.contents().locks == 1).await;
        assert_eq!(sim.gc_safe_point(), 0);
        gate.open();
    };
    let (collected, ()) = tokio::join!(collect_garbage(&client, target), others);
    assert_eq!((collected.unwrap(), sim.contents().locks), (target, 0));
}

#[tokio::test]
async fn a_round_goes_on_with_only_the_region_that_failed() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    ["a", "b2", "c"].into_iter().for_each(|key| abandon(&cluster, key));
    let start_ts = sim.timestamp();
    sim.plant_lock(PlantedLock { kind: LockKind::Unknown(99), key: b"b", primary: b"b", start_ts });
    let mut round = client.begin_round(now(&client).await, eventually()).await.unwrap();
    let no_time = Walk { until: Instant::now(), ..walk() };
    assert_eq!(round.advance(&no_time).await.unwrap(), None);
    assert!(matches!(round.advance(&walk()).await, Err(Error::Rejected(_))));
    assert_eq!((round.ranges_left(), sim.contents().locks, sim.gc_safe_point()), (1, 2, 0));

    sim.remove_lock("b");
    sim.split_at("b1");
    sim.reset_trace();
    assert_eq!(round.advance(&walk()).await.unwrap(), Some(round.safe_point()));
    assert_eq!(sim.contents().locks, 0);
    let scans = sim.trace().filter(|call| call.method == Method::ScanLock).calls;
    assert!(scans.iter().all(|scan| scan.call.keys[0].starts_with(b"b")));
}

#[tokio::test]
async fn regions_with_raw_bounds_are_read_written_and_collected() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    // No key of a transaction lies between the first two.
    for bound in ["b", "b\0", "c-and-a-long-tail", "d"] {
        sim.split_at_raw_key(bound);
    }
    let keys = cluster.keys(&["a", "b", "c", "c-and-a-m", "d"]);
    set(&client, &keys, 1).await;
    assert_eq!(numbers(&client, &keys).await, [1; 5]);
    ["a", "b", "c", "c-and-a-m", "d"].into_iter().for_each(|key| abandon(&cluster, key));
    collect_garbage(&client, now(&client).await).await.unwrap();
    assert_eq!((sim.region_count(), sim.contents().locks), (5, 0));
}

#[tokio::test]
async fn a_walk_that_is_kept_to_a_prefix_leaves_other_locks_alone() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    ["a", "b"].into_iter().for_each(|key| abandon(&cluster, key));
    let mut round = client.begin_round(now(&client).await, eventually()).await.unwrap();
    assert!(round.advance(&Walk { own_prefix: "b".into(), ..walk() }).await.is_err());
    assert_eq!((cluster.sim().contents().locks, cluster.sim().gc_safe_point()), (1, 0));
}

#[tokio::test]
async fn keys_on_either_side_of_a_prefix_are_foreign() {
    let plants: [fn(&Cluster, &str); 3] = [
        |cluster, key| cluster.sim().plant_commit(key, 5),
        |cluster, key| cluster.sim().plant_raw_key(key),
        abandon,
    ];
    for plant in plants {
        for key in ["\0", "B", "own", "own.~", "own0", "x", "~~~"] {
            let cluster = Cluster::simulated(&["A", "C", "own/", "own/m", "p", "y"]);
            let client = cluster.client("one").await;
            ["own/", "own/a", "own/~"].into_iter().for_each(|key| plant(&cluster, key));
            assert_eq!(client.foreign_key(b"own/", eventually()).await.unwrap(), None);
            plant(&cluster, key);
            let found = client.foreign_key(b"own/", eventually()).await.unwrap();
            assert!(found.is_some_and(|found| found.starts_with(key.as_bytes())), "{key}");
        }
    }
}
