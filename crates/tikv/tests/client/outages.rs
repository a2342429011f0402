//! A cluster that changes shape, or partly stops answering.

use std::time::Duration;

use rutile_tikv::{Client, CommitError, Config, Error};
use tikv_sim::{Gate, Health, Method, Verdict};

use crate::harness::*;
use crate::proxy::{Proxy, Renames};

#[tokio::test]
async fn an_unreachable_pd_is_named_and_one_live_address_is_enough() {
    let clusters = [(); 3].map(|()| Cluster::simulated(&[]));
    clusters[0].sim().set_pd(Health::Down);
    clusters[1].sim().set_pd(Health::Frozen);
    let config = |count| Config::new(clusters[..count].iter().map(|cluster| &cluster.pd));
    let error = Client::connect(&config(2), briefly()).await.unwrap_err();
    assert!(matches!(error, Error::Unavailable(_)));
    for cluster in &clusters[..2] {
        assert!(error.to_string().contains(&cluster.pd), "{error}");
    }
    now(&Client::connect(&config(3), eventually()).await.unwrap()).await;
}

#[tokio::test]
async fn unusable_settings_are_refused() {
    let cluster = Cluster::simulated(&[]);
    let good = || cluster.config("one");
    for config in [
        Config { pd: Vec::new(), ..good() },
        Config { pd: vec!["not an address".into()], ..good() },
        Config { name: Some("line\nbreak".into()), ..good() },
        Config { request_timeout: Duration::ZERO, ..good() },
    ] {
        let result = Client::connect(&config, eventually()).await;
        assert!(matches!(result, Err(Error::Config(_))), "{config:?}");
    }
}

#[tokio::test]
async fn the_client_follows_pds_leader() {
    let cluster = Cluster::simulated(&[]);
    // Two doors to one PD play its members, and its replies name whichever leads.
    let renames = Renames::default();
    let first = Proxy::start(&cluster.pd, None, renames.clone()).await;
    let second = Proxy::start(&cluster.pd, None, renames.clone()).await;
    renames.lock().insert(cluster.pd.clone(), second.address.clone());
    let client = Client::connect(&Config::new([&first.address]), eventually()).await.unwrap();
    let before = now(&client).await;
    assert_eq!(second.connections(), 1);

    renames.lock().insert(cluster.pd.clone(), first.address.clone());
    second.fail();
    assert!(now(&client).await > before);
}

#[tokio::test]
async fn a_pd_outage_fails_calls_truthfully_and_then_passes() {
    for outage in [Health::Down, Health::Frozen] {
        let cluster = Cluster::simulated(SPLITS);
        let client = cluster.impatient_client("one").await;
        let keys = Protocol::Async.keys(&cluster);
        let start_ts = now(&client).await;
        cluster.sim().set_pd(outage);
        let error = client.timestamp(briefly()).await.unwrap_err();
        assert!(error.to_string().contains(&cluster.pd), "{error}");
        let result = client.commit(start_ts, puts(&keys, 1), briefly()).await;
        assert!(
            matches!(result, Err(CommitError::NotApplied(Error::Unavailable(_)))),
            "{result:?}"
        );

        let retries = client.stats().retries;
        tokio::join!(set(&client, &keys, 2), async {
            until(|| client.stats().retries > retries + 1).await;
            cluster.sim().set_pd(Health::Up);
        });
        assert_eq!(numbers(&client, &keys).await, [2; 3]);
    }
}

#[tokio::test]
async fn splits_merges_and_new_leaders_are_followed() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let keys = Protocol::Async.keys(&cluster);
    set(&client, &keys, 1).await;
    sim.split_at("b");
    sim.split_at("c");
    set(&client, &keys, 2).await;

    let lookups = sim.counts().of(Method::ScanRegions);
    sim.move_leader("b").unwrap();
    set(&client, &keys, 3).await;
    assert_eq!(sim.counts().of(Method::ScanRegions), lookups, "the store names the new leader");

    sim.merge_at("c");
    sim.merge_at("b");
    assert_eq!(numbers(&client, &keys).await, [3; 3]);
    set(&client, &keys, 4).await;
    assert_eq!(client.stats().one_phase_commits, 2);
}

#[tokio::test]
async fn a_commit_outlasts_an_election() {
    let config =
        tikv_sim::Config { election_delay: Duration::from_secs(600), ..Default::default() };
    let cluster = Cluster::simulated_with(config, SPLITS);
    let (client, sim) = (cluster.client("one").await, cluster.sim());
    let keys = Protocol::Async.keys(&cluster);
    set(&client, &keys, 1).await;
    sim.kill_store(sim.leader_of("b").unwrap());
    let read = snapshot(&client).await.get("b".into(), briefly()).await;
    assert!(matches!(read, Err(Error::Unavailable(_))), "{read:?}");

    let retries = client.stats().retries;
    tokio::join!(set(&client, &keys, 2), async {
        until(|| client.stats().retries > retries + 10).await;
        sim.finish_elections();
    });
    assert_eq!(numbers(&client, &keys).await, [2; 3]);
}

#[tokio::test]
async fn a_frozen_store_is_left_for_the_new_leader() {
    let cluster = Cluster::simulated(&[]);
    let (client, sim) = (cluster.impatient_client("one").await, cluster.sim());
    let keys = cluster.keys(&["a"]);
    set(&client, &keys, 1).await;
    let (frozen, gate) = (sim.leader_of("a"), Gate::new());
    let held = gate.clone();
    sim.set_hook(move |call| match call.store == frozen {
        true => Verdict::Hold(held.clone()),
        false => Verdict::Pass,
    });
    tokio::join!(set(&client, &keys, 2), async {
        gate.reached().await;
        sim.move_leader("a").unwrap();
    });
    assert_eq!(numbers(&client, &keys).await, [2]);
}

#[tokio::test]
async fn a_region_error_of_an_unknown_kind_is_retried() {
    let cluster = Cluster::simulated(&[]);
    let client = cluster.client("one").await;
    cluster.sim().once(|call| call.method == Method::Prewrite, Verdict::Refuse(Box::default()));
    set(&client, &cluster.keys(&["a"]), 1).await;
    assert_eq!(cluster.sim().counts().of(Method::Prewrite), 2);
}
