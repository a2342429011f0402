//! What clients see of a cluster's conditions: PD's clock, frozen stores, full disks, shared keys.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rutile_kv::{Key, Store, WriteBatch};
use rutile_kv_tikv::ReadCheck;
use rutiledb::Clock;
use tikv_sim::{Config, Health};

use super::{Test, expect, serve};
use crate::support::client::{Client, words};
use crate::support::free_port;
use crate::support::tikv::Cluster;
use crate::support::{in_parallel, wait_for};

pub const TESTS: &[Test] = &[
    ("conditions::lifetimes_hold_when_pds_leader_changes", lifetimes_hold),
    ("conditions::a_frozen_stores_hibernating_regions_are_served", a_store_freezes),
    ("conditions::a_full_cluster_still_deletes", a_full_cluster_still_deletes),
    ("conditions::a_full_cluster_takes_what_is_meant_for_its_reserve", the_reserve_can_be_used),
    ("conditions::api_version_2_is_named_at_the_start", api_version_2_is_named),
    ("conditions::the_clients_counters_are_shown", the_clients_counters_are_shown),
    ("conditions::writers_that_read_one_key_stop_conflicting", writers_share_a_read),
    ("conditions::front_ends_take_turns_at_keys_that_both_write", front_ends_take_turns),
];

fn lifetimes_hold() -> Result<()> {
    let cluster = Cluster::simulated(Config { pd_members: 3, ..Config::default() })?;
    let simulator = cluster.simulator()?;
    let (_first, mut first) = serve(&cluster, &[])?;
    let fast_clock = Clock::system();
    fast_clock.advance(Duration::from_secs(3600));
    let server = cluster.front_end(&fast_clock, &[])?;
    let mut second = Client::connect(server.address())?;

    let began = Clock::system().now_ms();
    expect(&mut first, "SET lock a NX PX 600000", "OK")?;
    simulator.set_pd_member(1, Health::Down);
    simulator.move_pd_leader();
    let left = second.run("PTTL lock")?.integer()?;
    let passed = (Clock::system().now_ms() - began) as i64;
    // A front end's time is late by the delays of PD's replies, and is never early.
    ensure!(left >= 600_000 - passed - 500, "{left} ms are left after {passed}");

    // Time goes on even if PD's clock never catches up.
    simulator.stop_clock();
    expect(&mut first, "SET brief 1 PX 100", "OK")?;
    wait_for(
        "the key to expire",
        || Ok((second.run("EXISTS brief")?.integer()? == 0).then_some(())),
    )
}

fn a_store_freezes() -> Result<()> {
    let config = Config { hibernate: true, election_delay: Duration::MAX, ..Config::default() };
    let cluster = Cluster::simulated(config)?;
    let simulator = cluster.simulator()?;
    let (_server, mut client) = serve(&cluster, &[])?;
    expect(&mut client, "INCR count", "(integer) 1")?;
    simulator.freeze_store(simulator.leader_of(cluster.key("")).context("there is no leader")?);
    client.send(&[words("INCR count")])?;
    wait_for("the reply", || {
        simulator.finish_elections();
        Ok(client.has_input()?.then_some(()))
    })?;
    (1..=3).for_each(|store| simulator.revive_store(store));
    ensure!(client.read()?.integer()? == 2);
    Ok(())
}

fn a_full_cluster_still_deletes() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (_server, mut client) = serve(&cluster, &[])?;
    let fields: String = (0..2000).map(|n| format!(" field:{n} value")).collect();
    client.run(&format!("HSET large{fields}"))?;
    client.run("SET small 1")?;
    client.run("SET flushed 1")?;
    cluster.simulator()?.set_disks_full(true);
    let reply = client.call(words("SET other 1"))?;
    ensure!(reply.is_error() && reply.to_string().contains("disk full"), "SET gave {reply}");
    expect(&mut client, "DEL small", "(integer) 1")?;
    // Another front end can take a lease.
    let (_second, mut client) = serve(&cluster, &[])?;
    expect(&mut client, "DEL large", "(integer) 1")?;
    expect(&mut client, "FLUSHALL", "OK")?;
    cluster.simulator()?.set_disks_full(false);
    expect(&mut client, "DBSIZE", "(integer) 0")
}

fn the_reserve_can_be_used() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let store = cluster.store(ReadCheck::Adaptive)?;
    cluster.simulator()?.set_disks_full(true);
    let commit = |store: &dyn Store, writes: &[(&str, usize)]| {
        let write = |&(key, bytes): &(&str, usize)| {
            (Key::from_slice(key.as_bytes()), (bytes > 0).then(|| vec![1; bytes].into()))
        };
        let batch = WriteBatch { writes: writes.iter().map(write).collect(), ..Default::default() };
        anyhow::Ok(store.begin(&[])?.commit(batch).is_ok())
    };
    ensure!(!commit(&store, &[("lease", 1)])? && commit(&store.using_reserve(), &[("lease", 1)])?);
    ensure!(commit(&store, &[("a", 0), ("b", 256)])? && !commit(&store, &[("a", 0), ("b", 257)])?);
    Ok(())
}

fn api_version_2_is_named() -> Result<()> {
    let cluster = Cluster::simulated(Config { api_v2: true, ..Config::default() })?;
    let error = serve(&cluster, &[]).err().context("it has started")?;
    ensure!(format!("{error:#}").contains("API version 2"), "{error:#}");
    Ok(())
}

fn the_clients_counters_are_shown() -> Result<()> {
    let cluster = Cluster::any()?;
    let port = free_port()?;
    let (_server, mut client) = serve(&cluster, &["--metrics-port", &port.to_string()])?;
    let before = client.info("tikv_store_requests")?;
    client.run("SET key 1")?;
    let after = client.info("tikv_store_requests")?;
    ensure!(after > before);
    let (mut stream, mut page) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    stream.read_to_string(&mut page)?;
    let shown =
        page.lines().find_map(|line| line.strip_prefix("rutile_tikv_store_requests_total "));
    ensure!(shown.context("the metric is missing")?.parse::<u64>()? >= after);
    Ok(())
}

fn writers_share_a_read() -> Result<()> {
    const EACH: u64 = 60;
    let cluster =
        Cluster::simulated(Config { latency: Duration::from_millis(2), ..Config::default() })?;
    let servers = (0..3).map(|_| serve(&cluster, &[])).collect::<Result<Vec<_>>>()?;
    let addresses = Vec::from_iter(servers.iter().map(|(server, _)| server.address()));
    let counts = in_parallel(addresses.len(), |n| {
        let mut client = Client::connect(addresses[n])?;
        for _ in 0..EACH {
            client.transaction(&[words("GET paused"), words(&format!("INCR own:{n}"))])?;
        }
        Ok((client.info("total_commit_conflicts")?, client.info("tikv_validated_keys")?))
    })?;
    let (conflicts, validated): (Vec<u64>, Vec<u64>) = counts.into_iter().unzip();
    ensure!(validated.iter().sum::<u64>() > EACH, "few keys were validated: {validated:?}");
    ensure!(conflicts.iter().sum::<u64>() < EACH / 2, "there were many conflicts: {conflicts:?}");
    Ok(())
}

fn front_ends_take_turns() -> Result<()> {
    const EACH: u64 = 100;
    let cluster =
        Cluster::simulated(Config { latency: Duration::from_millis(2), ..Config::default() })?;
    let mut servers = (0..2).map(|_| serve(&cluster, &[])).collect::<Result<Vec<_>>>()?;
    let addresses = Vec::from_iter(servers.iter().map(|(server, _)| server.address()));
    in_parallel(4 * addresses.len(), |n| {
        let mut client = Client::connect(addresses[n % addresses.len()])?;
        (0..EACH).try_for_each(|round| {
            let lines = ["INCR hot".into(), "RPUSH queue job".into(), format!("SET {n}:{round} 1")];
            client.transaction(&lines.map(|line: String| words(&line))).map(drop)
        })
    })?;
    for (_, client) in &mut servers {
        ensure!(client.run("GET hot")?.integer()? == 8 * EACH as i64);
        let (commits, conflicts) =
            (client.info("total_commits")?, client.info("total_commit_conflicts")?);
        ensure!(conflicts * 4 < commits, "{commits} commits took {conflicts} conflicts");
    }
    Ok(())
}
