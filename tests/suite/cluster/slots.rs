//! A large database on many regions: a command needs only the regions of its keys.

use std::time::Duration;

use anyhow::{Result, ensure};
use rutile_data::slot_of;
use rutiledb::Clock;
use tikv_sim::{Call, Config, Gate, Method, Verdict};

use super::{Test, expect, serve};
use crate::support::backend::{MANUAL_CLOCK_START_MS, check};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::tikv::{Cluster, SLOTS_PER_REGION};
use crate::support::{in_parallel, wait_for};

pub const TESTS: &[Test] = &[
    ("slots::a_request_in_one_slot_is_one_raft_write", one_raft_write),
    ("slots::clients_that_write_at_once_commit_region_by_region", groups_keep_to_regions),
    ("slots::a_silent_region_holds_up_only_its_keys", a_silent_region),
    ("slots::front_ends_share_the_sweeping_and_take_it_over", sweeping_is_shared),
];

fn one_raft_write() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (simulator, (_server, mut client)) = (cluster.simulator()?, serve(&cluster, &[])?);
    cluster.spread(&mut client, &[0])?;
    // The front end learns of the new catalog, and of the regions.
    client.run("DBSIZE")?;
    let large = format!("HSET {{t}}hash a {0} b {0}", "v".repeat(2000));
    let requests: [&[&str]; 6] = [
        &["SET {t}new 1"],
        &["SET {t}timed 1 EX 3600"],
        &["MULTI", "INCR {t}count", "LPUSH {t}list 1", "EXEC"],
        &[&large],
        &["RENAME {t}hash {t}renamed"],
        &["DEL {t}timed {t}renamed"],
    ];
    let slot = cluster.slot_key(0, slot_of(b"t"));
    let is_in_slot = |key: &bytes::Bytes| key.starts_with(&slot);
    for lines in requests {
        simulator.reset_trace();
        let replies = client.pipeline(&Vec::from_iter(lines.iter().map(|line| words(line))))?;
        ensure!(!replies.iter().any(Reply::is_error), "{replies:?}");
        // Background jobs make calls too, in transactions of their own.
        let trace = simulator.trace();
        let mut calls = trace.calls.iter().map(|traced| &traced.call);
        let first =
            calls.find(|it| it.method == Method::Prewrite && it.keys.iter().any(is_in_slot));
        let start_ts = first.map(|call| call.start_ts);
        let own = trace.filter(|call| Some(call.start_ts) == start_ts);
        ensure!(own.raft_writes() == 1, "{lines:.40?} made the calls {:?}", own.methods());
        let mut keys = own.calls.iter().flat_map(|traced| &traced.call.keys);
        ensure!(keys.all(is_in_slot), "{lines:.40?} has left its slot");
    }
    Ok(())
}

fn groups_keep_to_regions() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (server, mut client) = serve(&cluster, &[])?;
    cluster.spread(&mut client, &[0])?;
    client.run("DBSIZE")?;
    cluster.simulator()?.set_latency(Duration::from_millis(5));
    let before = [client.info("tikv_one_phase_commits")?, client.info("total_commits")?];
    in_parallel(100, |n| {
        let mut client = Client::connect(server.address())?;
        (0..10).try_for_each(|round| client.run(&format!("SET {n}:{round} 1")).map(drop))
    })?;
    let one_phase = client.info("tikv_one_phase_commits")? - before[0];
    let commits = client.info("total_commits")? - before[1];
    ensure!(commits < 1000 && one_phase * 10 >= commits * 9, "{one_phase} of {commits} commits");
    Ok(())
}

/// Neither the root nor the first slots answer, and far more clients wait for them than there are
/// workers.
fn a_silent_region() -> Result<()> {
    const WAITING_CLIENTS: usize = 120;
    let cluster = Cluster::simulated(Config::default())?;
    let (server, mut client) = serve(&cluster, &["--tikv-timeout", "120"])?;
    cluster.spread(&mut client, &[0])?;
    client.run("DBSIZE")?;
    let (gate, simulator) = (Gate::new(), cluster.simulator()?);
    let answering = cluster.slot_key(0, SLOTS_PER_REGION)..cluster.key("L").into_bytes();
    let (held, is_silent) = (gate.clone(), move |call: &Call| {
        call.store.is_some() && call.keys.iter().any(|key| !answering.contains(&key.to_vec()))
    });
    simulator.split_at(cluster.key("L"));
    simulator.set_hook(
        move |call| if is_silent(call) { Verdict::Hold(held.clone()) } else { Verdict::Pass },
    );

    let names = (0..).map(|n| format!("key:{n}"));
    let is_stuck = |name: &String| slot_of(name.as_bytes()) < SLOTS_PER_REGION;
    let mut waiting = Vec::new();
    for (name, n) in names.clone().filter(is_stuck).zip(0..WAITING_CLIENTS) {
        let mut stuck = Client::connect(server.address())?;
        stuck.send(&[words(&format!("{} {name}", ["INCR", "EXISTS"][n % 2]))])?;
        waiting.push(stuck);
    }
    for name in names.filter(|name| !is_stuck(name)).take(20) {
        expect(&mut client, &format!("SET {name} 1 EX 100"), "OK")?;
        expect(&mut client, &format!("GET {name}"), "\"1\"")?;
    }
    for stuck in &mut waiting {
        ensure!(!stuck.has_input()?, "got {}", stuck.read()?);
    }
    simulator.clear_hook();
    gate.open();
    for (n, stuck) in waiting.iter_mut().enumerate() {
        let reply = stuck.read()?;
        ensure!(reply == Reply::Integer([1, 0][n % 2]), "client {n} got {reply}");
    }
    Ok(())
}

fn sweeping_is_shared() -> Result<()> {
    const KEYS: u64 = 200;
    let (cluster, clock) =
        (Cluster::simulated(Config::default())?, Clock::manual(MANUAL_CLOCK_START_MS));
    let [first, second] = [cluster.front_end(&clock, &[])?, cluster.front_end(&clock, &[])?];
    let mut clients = [Client::connect(first.address())?, Client::connect(second.address())?];
    cluster.spread(&mut clients[0], &[0])?;
    let fill = |client: &mut Client, prefix: &str| {
        let commands = (0..KEYS).map(|n| words(&format!("SET {prefix}:{n} v PX 10")));
        client.pipeline(&Vec::from_iter(commands)).map(drop)
    };
    let await_expiries = |client: &mut Client, count: u64| {
        wait_for("the sweeper", || {
            Ok((client.info_in("stats", "expired_keys")? >= count).then_some(()))
        })
    };
    fill(&mut clients[0], "first")?;
    fill(&mut clients[1], "second")?;
    clock.advance(Duration::from_millis(11));
    clients.iter_mut().try_for_each(|client| await_expiries(client, KEYS))?;

    fill(&mut clients[1], "orphan")?;
    drop(second);
    clock.advance(Duration::from_millis(11));
    await_expiries(&mut clients[0], 2 * KEYS)?;
    expect(&mut clients[0], "DBSIZE", "(integer) 1")?;
    drop(first);
    check(rutiledb::Config::from_args(cluster.options())?)
}
