//! The time of day. The simulator's PD follows the system's clock, which is thus the truth here.

use std::time::{Duration, SystemTime};

use rutile_tikv::timestamp::physical_ms;
use rutile_tikv::{Client, Config};
use tikv_sim::Health;

use crate::harness::*;

/// A busy machine delays replies, which can only make a client's time late. It is far less than a jump.
const MAX_LATENESS: Duration = Duration::from_millis(500);

fn system_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

async fn time(client: &Client) -> Duration {
    now(client).await;
    client.time(Duration::from_secs(90)).await.unwrap()
}

/// Checks that the client's time is the system's plus `ahead`, and not a millisecond more.
async fn assert_true_time(client: &Client, ahead: Duration) {
    let (before, told, after) = (system_time(), time(client).await - ahead, system_time());
    assert!(told <= after + Duration::from_millis(1), "it is {:?} early", told - after);
    assert!(told + MAX_LATENESS >= before, "it is {:?} late", before - told);
}

#[tokio::test]
async fn time_runs_evenly_through_a_change_of_pds_leader() {
    let config = tikv_sim::Config { pd_members: 3, ..Default::default() };
    let cluster = Cluster::simulated_with(config, &[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    assert_true_time(&client, Duration::ZERO).await;
    sim.set_pd_member(1, Health::Down);
    sim.move_pd_leader();
    let jumped_to = physical_ms(now(&client).await);
    assert!(Duration::from_millis(jumped_to) > system_time() + Duration::from_secs(1));

    // A client that starts now has no time to go on from, and waits until PD's clock runs again.
    let newcomer = async {
        let config = Config::new(sim.pd_addresses());
        let newcomer = Client::connect(&config, eventually()).await.unwrap();
        assert_true_time(&newcomer, Duration::ZERO).await;
    };
    let veteran = async {
        while physical_ms(now(&client).await) < jumped_to + 200 {
            assert_true_time(&client, Duration::ZERO).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::join!(newcomer, veteran);
}

#[tokio::test]
async fn jumps_in_quick_succession_and_small_ones_are_ignored_too() {
    let cluster = Cluster::simulated(&[]);
    let client = cluster.client("one").await;
    time(&client).await;
    for jump_ms in [120, 3000, 3000, 3000] {
        cluster.sim().jump_clock(Duration::from_millis(jump_ms));
        for _ in 0..20 {
            assert_true_time(&client, Duration::ZERO).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

#[tokio::test]
async fn time_is_finer_than_pds_steps() {
    let cluster = Cluster::simulated(&[]);
    let client = cluster.client("one").await;
    let first = time(&client).await;
    cluster.sim().jump_clock(Duration::from_secs(5));
    time(&client).await;
    let (earlier, pause) = (time(&client).await, Duration::from_millis(3));
    tokio::time::sleep(pause).await;
    assert!(first <= earlier && earlier + pause.mul_f64(0.99) <= time(&client).await);
}

#[tokio::test]
async fn a_clock_that_was_set_is_followed_at_once() {
    let cluster = Cluster::simulated(&[]);
    let client = cluster.client("one").await;
    time(&client).await;
    let mut ahead = Duration::ZERO;
    for step in [2, 3600].map(Duration::from_secs) {
        cluster.sim().advance_clock(step);
        ahead += step;
        assert_true_time(&client, ahead).await;
    }
}

#[tokio::test]
async fn time_does_not_run_away_from_a_clock_that_has_stopped() {
    let cluster = Cluster::simulated(&[]);
    let client = cluster.client("one").await;
    time(&client).await;
    cluster.sim().stop_clock();
    let stopped_at = Duration::from_millis(physical_ms(now(&client).await));
    until(|| system_time() > stopped_at + 3 * MAX_LATENESS).await;
    assert!(time(&client).await < stopped_at + 2 * MAX_LATENESS);
}
