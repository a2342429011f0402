//! Front ends and namespaces on one cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rutiledb::Clock;
use tikv_sim::Config;

use super::{Test, expect, serve};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::wait_for;

pub const TESTS: &[Test] = &[
    ("sharing::large_values_keys_and_transactions", large_values_keys_and_transactions),
    ("sharing::namespaces_do_not_meet", namespaces_do_not_meet),
    ("sharing::cursors_work_on_any_front_end", cursors_work_on_any_front_end),
    ("sharing::time_is_the_clusters", time_is_the_clusters),
    ("sharing::jobs_pass_to_a_survivor", jobs_pass_to_a_survivor),
    ("sharing::old_versions_are_collected_unless_turned_off", old_versions_are_collected),
];

fn large_values_keys_and_transactions() -> Result<()> {
    let cluster = Cluster::any()?;
    let ((_one, mut writer), (_other, mut reader)) = (serve(&cluster, &[])?, serve(&cluster, &[])?);
    let key = vec![b'k'; 100_000];
    let value: Vec<u8> = (0..5_000_000u32).flat_map(u32::to_le_bytes).collect();
    ensure!(writer.call(vec![b"SET".into(), key.clone(), value.clone()])?.is_status("OK"));
    ensure!(reader.call(vec![b"GET".into(), key.clone()])?.bytes()? == value, "the value differs");
    ensure!(reader.run("KEYS *")? == Reply::Array(vec![Reply::bulk(key)]), "the key differs");

    const COMMANDS: usize = 100_000;
    let commands: Vec<_> = (0..COMMANDS).map(|n| words(&format!("SET key:{n} {n}"))).collect();
    writer.allow(Duration::from_secs(600))?;
    let replies = writer.transaction(&commands)?;
    ensure!(replies.items()?.iter().filter(|reply| reply.is_status("OK")).count() == COMMANDS);
    expect(&mut reader, "DBSIZE", "(integer) 100001")?;
    expect(&mut reader, "MGET key:0 key:99999", "1) \"0\"\n2) \"99999\"")
}

fn namespaces_do_not_meet() -> Result<()> {
    let cluster = Cluster::any()?;
    // One name is a prefix of the other, followed by the tag of a key's record.
    let longer = format!("{}K", cluster.namespace);
    let (_one, mut one) = serve(&cluster, &[])?;
    let (_other, mut other) = serve(&cluster, &["--namespace", &longer])?;
    one.run("MSET shared 1 own 1")?;
    expect(&mut other, "KEYS *", "(empty array)")?;
    other.run("SET shared 2")?;
    expect(&mut one, "GET shared", "\"1\"")?;
    one.run("FLUSHALL")?;
    expect(&mut one, "KEYS *", "(empty array)")?;
    expect(&mut other, "GET shared", "\"2\"")?;
    ensure!(one.info("front_ends")? == 1 && other.info("runs_background_jobs")? == 1);
    Ok(())
}

fn cursors_work_on_any_front_end() -> Result<()> {
    let cluster = Cluster::any()?;
    let mut ends = [serve(&cluster, &[])?, serve(&cluster, &[])?];
    let keys: Vec<_> = (0..300).map(|n| format!("key:{n}")).collect();
    ends[0].1.run(&format!("MSET {} v", keys.join(" v ")))?;
    let (mut cursor, mut seen) = (0, Vec::new());
    for turn in 0.. {
        let page = ends[turn % 2].1.run(&format!("SCAN {cursor} COUNT 20"))?;
        cursor = page.items()?[0].integer()?;
        seen.extend_from_slice(page.items()?[1].items()?);
        if cursor == 0 {
            break;
        }
    }
    ensure!(
        Reply::Array(seen).sorted()
            == Reply::Array(keys.iter().map(Reply::bulk).collect()).sorted()
    );
    Ok(())
}

fn time_is_the_clusters() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (_right, mut right) = serve(&cluster, &[])?;
    let fast_clock = Clock::system();
    fast_clock.advance(Duration::from_secs(86_400));
    let server = cluster.front_end(&fast_clock, &[])?;
    let mut fast = Client::connect(server.address())?;
    right.run("SET lease 1 EX 3600")?;
    expect(&mut fast, "GET lease", "\"1\"")?;
    cluster.simulator()?.advance_clock(Duration::from_secs(3601));
    expect(&mut right, "GET lease", "(nil)")
}

fn jobs_pass_to_a_survivor() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (first_server, mut first) = serve(&cluster, &["--tikv-timeout", "1"])?;
    let (_second_server, mut second) = serve(&cluster, &[])?;
    ensure!((first.info("runs_background_jobs")?, second.info("runs_background_jobs")?) == (1, 0));
    wait_for("the first to see the second", || Ok((first.info("front_ends")? == 2).then_some(())))?;

    let (simulator, name) =
        (cluster.simulator()?, format!("rutile-{}", first_server.address().port()));
    second.run("SET brief 1 EX 30")?;
    simulator.cut_off(&name);
    simulator.advance_clock(Duration::from_secs(31));
    wait_for(
        "the survivor to sweep",
        || Ok((second.run("DBSIZE")?.integer()? == 0).then_some(())),
    )?;
    ensure!((second.info("runs_background_jobs")?, second.info("front_ends")?) == (1, 1));

    // The first comes back as the newer of the two.
    simulator.reconnect(&name);
    wait_for("it to rejoin", || Ok((second.info("front_ends")? == 2).then_some(())))?;
    ensure!((first.info("runs_background_jobs")?, second.info("runs_background_jobs")?) == (0, 1));
    Ok(())
}

fn old_versions_are_collected() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (simulator, clock) = (cluster.simulator()?, Clock::system());
    let server = cluster.front_end(&clock, &["--tikv-gc", "no"])?;
    let mut client = Client::connect(server.address())?;
    (0..100).try_for_each(|_| client.run("INCR counter").map(drop))?;
    let pass = |minutes: u64| {
        simulator.advance_clock(Duration::from_secs(60 * minutes));
        clock.advance(Duration::from_secs(60 * minutes));
    };
    pass(9);
    wait_for("it to look at the cluster", || {
        let info = client.run("INFO storage")?;
        Ok(str::from_utf8(info.bytes()?)?.contains("tikv_gc_status:off").then_some(()))
    })?;
    ensure!(simulator.gc_safe_point() == 0, "it collects although it is turned off");

    client.run("CONFIG SET tikv-gc yes")?;
    wait_for("a first round", || Ok((simulator.gc_safe_point() > 0).then_some(())))?;
    let versions = simulator.contents().versions;
    ensure!(versions > 200, "only {versions} versions are left after nine minutes");
    pass(6);
    wait_for("old versions to go", || Ok((simulator.contents().versions < 50).then_some(())))?;
    expect(&mut client, "GET counter", "\"100\"").context("after collection")
}
