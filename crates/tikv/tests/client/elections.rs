//! Finding a region's new leader, and saying what is known meanwhile.

use std::time::Duration;

use rutile_tikv::{Client, Config};
use tikv_sim::{Controls, Gate, Health, Method, Verdict};

use crate::harness::*;

const OUTAGES: [fn(&Controls, u64); 2] = [Controls::kill_store, Controls::freeze_store];

/// Elections end only when the test says so.
fn cluster_of(stores: u64, hibernate: bool) -> Cluster {
    let election_delay = Duration::MAX;
    let config = tikv_sim::Config { stores, hibernate, election_delay, ..Default::default() };
    Cluster::simulated_with(config, SPLITS)
}

#[tokio::test]
async fn a_request_leaves_a_frozen_store_without_waiting_for_its_timeout() {
    let cluster = cluster_of(3, false);
    let config = Config { request_timeout: Duration::from_secs(3600), ..cluster.config("one") };
    let (client, sim) = (Client::connect(&config, eventually()).await.unwrap(), cluster.sim());
    let keys = Protocol::Async.keys(&cluster);
    set(&client, &keys, 1).await;
    sim.freeze_store(1);
    tokio::join!(set(&client, &keys, 2), async {
        until(|| client.stats().leader_searches > 6).await;
        sim.finish_elections();
    });
    sim.revive_store(1);
    assert_eq!(numbers(&client, &keys).await, [2; 3]);
}

#[tokio::test]
async fn a_follower_that_times_out_is_not_taken_for_the_leader() {
    let cluster = cluster_of(3, false);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let keys = cluster.keys(&["a"]);
    set(&client, &keys, 1).await;
    let (leader, gate) = (sim.leader_of("a"), Gate::new());
    let held = gate.clone();
    sim.set_hook(move |call| match call.store {
        None => Verdict::Pass,
        store if store == leader => Verdict::Hold(held.clone()),
        Some(_) => Verdict::TimeOut,
    });
    sim.reset_trace();
    tokio::join!(set(&client, &keys, 2), async {
        until(|| client.stats().leader_searches > 3).await;
        gate.open();
    });
    // The search's own reads are at timestamp zero.
    let strays = sim.trace().filter(|call| call.store != leader && call.start_ts != 0);
    assert_eq!(strays.methods(), []);
}

#[tokio::test]
async fn a_hibernating_region_is_woken_through_its_voters() {
    for outage in OUTAGES {
        let cluster = cluster_of(4, true);
        let (client, sim) = (cluster.client("one").await, cluster.sim());
        sim.make_learner(2);
        let keys = cluster.keys(&["a"]);
        set(&client, &keys, 1).await;
        sim.reset_trace();
        outage(sim, 1);
        tokio::join!(set(&client, &keys, 2), async {
            until(|| {
                sim.finish_elections();
                sim.leader_of("a").is_some()
            })
            .await;
        });
        assert_eq!(sim.leader_of("b"), None, "nobody has asked for this region");
        assert_eq!(sim.trace().filter(|call| call.store == Some(2)).methods(), []);
    }
}

#[tokio::test]
async fn pds_new_leader_is_found_whatever_became_of_the_old_one() {
    for health in [Health::Up, Health::Down, Health::Frozen] {
        let config = tikv_sim::Config { pd_members: 3, ..Default::default() };
        let cluster = Cluster::simulated_with(config, &[]);
        let (client, sim) = (cluster.impatient_client("one").await, cluster.sim());
        let before = now(&client).await;
        sim.set_pd_member(1, health);
        sim.move_pd_leader();
        sim.reset_counts();
        assert!(set(&client, &cluster.keys(&["a"]), 1).await > before);
        assert!(sim.counts().of(Method::GetMembers) > 0);
    }
}
