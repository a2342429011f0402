//! Locks that only other programs write: shared ones, and those of types that we do not know.

use std::time::Duration;

use rutile_tikv::{CommitError, Error, Timestamp};
use tikv_sim::{LockKind, Method, PlantedLock};

use crate::harness::*;

fn plant(cluster: &Cluster, kind: LockKind, key: &str, primary: &str, start_ts: Timestamp) {
    let (key, primary) = (key.as_bytes(), primary.as_bytes());
    cluster.sim().plant_lock(PlantedLock { kind, key, primary, start_ts });
}

/// Leaves three holders on the key `b`: one that committed, one that did not, and a pessimistic one.
fn share(cluster: &Cluster) {
    let sim = cluster.sim();
    let [committed, _, dead, pessimistic] = [(); 4].map(|()| sim.timestamp());
    sim.plant_commit("a", committed);
    plant(cluster, LockKind::Shared, "b", "a", committed);
    plant(cluster, LockKind::Shared, "b", "a2", dead);
    plant(cluster, LockKind::SharedPessimistic, "b", "a3", pessimistic);
}

#[tokio::test]
async fn collection_resolves_each_holder_of_a_shared_lock_and_spares_a_young_one() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    share(&cluster);
    let target = now(&client).await;
    plant(&cluster, LockKind::Shared, "b", "a4", sim.timestamp());
    assert_eq!(collect_garbage(&client, target).await.unwrap(), target);
    assert_eq!(sim.contents().locks, 1);
}

#[tokio::test]
async fn a_page_that_ends_among_the_holders_of_a_key_misses_none() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let start_ts = sim.timestamp();
    (0..1023).for_each(|n| plant(&cluster, LockKind::Put, &format!("a{n:04}9"), "a", start_ts));
    share(&cluster);
    collect_garbage(&client, now(&client).await).await.unwrap();
    assert_eq!(sim.contents().locks, 0);
}

#[tokio::test]
async fn a_reader_passes_a_shared_lock_and_writers_clear_it_once_it_has_expired() {
    for is_pessimistic in [false, true] {
        let cluster = Cluster::simulated(SPLITS);
        let (client, sim) = (cluster.client("one").await, cluster.sim());
        let keys = cluster.keys(&["b", "b2"]);
        share(&cluster);
        assert_eq!(numbers(&client, &keys).await, [0, 0]);
        sim.advance_clock(Duration::from_secs(60));
        if is_pessimistic {
            let locks = client.lock(keys.clone(), eventually()).await.unwrap();
            locks.commit(puts(&keys, 1), eventually()).await.unwrap();
        } else {
            set(&client, &keys, 1).await;
        }
        assert_eq!(numbers(&client, &keys).await, [1, 1]);
        client.drain(eventually()).await.unwrap();
        assert_eq!(sim.contents().locks, 0);
    }
}

#[tokio::test]
async fn a_writer_yields_to_a_live_holder() {
    let cluster = Cluster::simulated(SPLITS);
    let client = cluster.client("one").await;
    let start_ts = cluster.sim().timestamp();
    plant(&cluster, LockKind::Pessimistic, "a", "a", start_ts);
    plant(&cluster, LockKind::SharedPessimistic, "b", "a", start_ts);
    assert_conflict(try_write(&client, puts(&cluster.keys(&["a2", "b"]), 1)).await);
    client.drain(eventually()).await.unwrap();
    assert_eq!(cluster.sim().contents().locks, 2);
}

#[tokio::test]
async fn a_shared_lock_on_a_primary_hides_the_outcome_and_does_not_change_it() {
    let cluster = Cluster::simulated(SPLITS);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let [committed, _, target, sharer] = [(); 4].map(|()| sim.timestamp());
    sim.plant_commit("a", committed);
    plant(&cluster, LockKind::Put, "b", "a", committed);
    plant(&cluster, LockKind::SharedPessimistic, "a", "c", sharer);
    let result = collect_garbage(&client, target).await;
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
    assert_eq!(sim.gc_safe_point(), 0);

    sim.advance_clock(Duration::from_secs(60));
    set(&client, &cluster.keys(&["a"]), 1).await;
    collect_garbage(&client, target).await.unwrap();
    let value = snapshot(&client).await.get("b".into(), eventually()).await.unwrap();
    assert_eq!(value.unwrap(), "planted");
}

#[tokio::test]
async fn a_lock_that_is_not_understood_is_refused_wherever_it_is_met() {
    // The second is a shared lock's wrapper without holders.
    for (kind, start_ts) in
        [(LockKind::Unknown(99), 5), (LockKind::Unknown(7), 5), (LockKind::Put, 0)]
    {
        let cluster = Cluster::simulated(&[]);
        let (client, sim) = (cluster.client("one").await, cluster.sim());
        let keys = cluster.keys(&["b"]);
        plant(&cluster, kind, "b", "a", start_ts);
        sim.reset_trace();
        let reader = snapshot(&client).await;
        let Err(CommitError::NotApplied(write)) = try_write(&client, puts(&keys, 1)).await else {
            panic!("a write got past {kind:?}");
        };
        let errors = [
            Some(write),
            reader.get(keys[0].clone(), eventually()).await.err(),
            reader.batch_get(&keys, eventually()).await.err(),
            reader.scan("a".into().."c".into(), 10, eventually()).await.err(),
            client.lock(keys.clone(), eventually()).await.err(),
            collect_garbage(&client, reader.timestamp()).await.err(),
        ];
        for error in errors {
            assert!(matches!(&error, Some(Error::Rejected(why)) if why.contains("not understand")));
        }
        assert_eq!((sim.contents().locks, sim.gc_safe_point()), (1, 0));
        assert!(sim.trace().calls.iter().all(|it| it.call.method != Method::ResolveLock));
    }
}
