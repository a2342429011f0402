//! Whatever goes wrong in the cluster, each reply is true.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;
use tikv_sim::{Config, Faults, Gate, Health, Method, Verdict};

use super::{Test, expect, serve};
use crate::process::Rutile;
use crate::support::client::{Client, words};
use crate::support::tikv::Cluster;
use crate::support::{in_parallel, seeds, wait_for};

pub const TESTS: &[Test] = &[
    ("faults::random_faults_lose_and_repeat_nothing", random_faults),
    ("faults::the_leader_store_dies", the_leader_store_dies),
    ("faults::a_front_end_is_killed_at_each_step_of_a_commit", killed_mid_commit),
    ("faults::an_outage_gives_true_errors_and_passes", an_outage_passes),
    ("faults::an_unknown_outcome_closes_the_connection", an_unknown_outcome),
    ("faults::an_unreachable_pd_is_named", an_unreachable_pd_is_named),
];

/// Clients of two front ends count and make transfers while `disturb` runs. Faults that are
/// shorter than the timeout must not show at all.
fn survives(cluster: &Cluster, disturb: impl Fn(&mut Client) -> Result<()> + Sync) -> Result<()> {
    const CLIENTS: usize = 10;
    const EACH: i64 = 25;
    let ends = [serve(cluster, &[])?, serve(cluster, &[])?];
    let numbers = in_parallel(CLIENTS + 1, |n| {
        let mut client = Client::connect(ends[n % 2].0.address())?;
        if n == CLIENTS {
            return disturb(&mut client).map(|()| Vec::new());
        }
        let transfer = [
            "INCR count".into(),
            format!("DECRBY account:{} 7", n % 3),
            format!("HINCRBY savings f{n} 7"),
        ];
        (0..EACH)
            .map(|_| {
                client.transaction(&transfer.each_ref().map(|line| words(line)))?.items()?[0]
                    .integer()
            })
            .collect()
    })?;
    let mut numbers = numbers.concat();
    numbers.sort_unstable();
    ensure!(numbers.iter().copied().eq(1..=CLIENTS as i64 * EACH), "the counter gave {numbers:?}");
    let mut client = Client::connect(ends[0].0.address())?;
    for (line, sign) in [("MGET account:0 account:1 account:2", -1), ("HVALS savings", 1)] {
        let total =
            client.run(line)?.items()?.iter().map(|item| item.integer()).sum::<Result<i64>>()?;
        ensure!(total == sign * 7 * CLIENTS as i64 * EACH, "{line} adds up to {total}");
    }
    expect(&mut client, "DBSIZE", "(integer) 5")
}

fn random_faults() -> Result<()> {
    for seed in seeds(2)? {
        let election_delay = Duration::from_millis(100);
        let cluster = Cluster::simulated(Config {
            seed,
            faults: Faults::all(0.01),
            election_delay,
            ..Config::default()
        })?;
        survives(&cluster, |_| Ok(())).with_context(|| format!("SEED={seed}"))?;
        ensure!(cluster.simulator()?.counts().faults > 10, "there were hardly any faults");
    }
    Ok(())
}

fn the_leader_store_dies() -> Result<()> {
    let cluster =
        Cluster::simulated(Config { election_delay: Duration::from_secs(2), ..Config::default() })?;
    survives(&cluster, |client| {
        wait_for("the first commits", || {
            Ok(client.run("GET count")?.integer().ok().filter(|count| *count > 20))
        })?;
        let simulator = cluster.simulator()?;
        simulator.kill_store(simulator.leader_of(cluster.key("K")).context("there is no leader")?);
        Ok(())
    })
}

/// Locks expire by PD's clock, which stands still here but for 5 seconds after the kill.
fn killed_mid_commit() -> Result<()> {
    // A small transaction is decided by its prewrites, and a large one by its first commit request.
    type Hold = fn(Gate) -> Verdict;
    let steps: [(usize, Method, Hold); 6] = [
        (2, Method::Prewrite, Verdict::Hold),
        (2, Method::Prewrite, Verdict::HoldReply),
        (2, Method::Commit, Verdict::Hold),
        (600, Method::Prewrite, Verdict::HoldReply),
        (600, Method::Commit, Verdict::Hold),
        (600, Method::Commit, Verdict::HoldReply),
    ];
    for (step, (keys, method, verdict)) in steps.into_iter().enumerate() {
        let cluster = Cluster::simulated(Config::default())?;
        let (simulator, folder) = (cluster.simulator()?, TempDir::new()?);
        let (_survivor, mut survivor) = serve(&cluster, &[])?;
        let mut victim = Rutile::start(folder.path(), &cluster.options())?;
        simulator.stop_clock();

        let (gate, name, seats) =
            (Gate::new(), format!("rutile-{}", victim.address.port()), cluster.key("R"));
        // The region with the keys, and not the one with the counters and leases.
        let is_due = move |call: &tikv_sim::Call| {
            call.method == method
                && call.client == name
                && call.keys.iter().any(|key| key[..] < *seats.as_bytes())
        };
        simulator.once(is_due, verdict(gate.clone()));
        let names: Vec<_> = (0..keys).map(|n| format!("key:{n}")).collect();
        let mut client = victim.connect()?;
        client.send(&[words(&format!("MSET {} 1", names.join(" 1 ")))])?;
        gate.blocking_reached();
        let is_decided_by_prewrites = keys == 2 && method == Method::Commit;
        if is_decided_by_prewrites {
            wait_for("the reply", || Ok(client.has_input()?.then_some(())))?;
        }
        // The server gets a turn at its sockets, in which it would send a reply that came too early.
        victim.connect()?.run("PING")?;
        victim.child.signal(Signal::KILL)?;
        victim.child.wait_for_exit()?;
        let is_acknowledged = client.read_or_close()?.is_some();
        simulator.advance_clock(Duration::from_secs(5));

        let found = survivor.run(&format!("EXISTS {}", names.join(" ")))?.integer()?;
        ensure!(
            found == keys as i64 || (found == 0 && !is_acknowledged),
            "step {step}: {found} of {keys} keys"
        );
        ensure!(survivor.run("DBSIZE")?.integer()? == found, "step {step}: the count is torn");
        // The request that was held arrives late, and changes nothing.
        gate.open();
        gate.blocking_drain();
        let replies = survivor.transaction(&[words("INCR key:0"), words("INCR key:1")])?;
        ensure!(
            replies.items()?.iter().all(|reply| reply.integer().ok() == Some(1 + found.min(1))),
            "step {step}"
        );
    }
    Ok(())
}

fn an_outage_passes() -> Result<()> {
    let cluster =
        Cluster::simulated(Config { election_delay: Duration::ZERO, ..Config::default() })?;
    let simulator = cluster.simulator()?;
    let (_server, mut client) = serve(&cluster, &["--tikv-timeout", "1"])?;
    type Change<'a> = &'a dyn Fn();
    let outages: [(Change, Change); 3] = [
        (&|| simulator.set_pd(Health::Down), &|| simulator.set_pd(Health::Up)),
        (&|| simulator.set_pd(Health::Frozen), &|| simulator.set_pd(Health::Up)),
        (&|| (1..=3).for_each(|id| simulator.kill_store(id)), &|| {
            (1..=3).for_each(|id| simulator.revive_store(id))
        }),
    ];
    let recovered = |client: &mut Client| {
        wait_for("recovery", || Ok(client.call(words("EXISTS count"))?.integer().ok()))
    };
    for (begin, end) in outages {
        begin();
        expect(&mut client, "INCR count", "(error) ERR TiKV is unavailable")?;
        expect(&mut client, "GET count", "(error) ERR TiKV is unavailable")?;
        expect(&mut client, "PING", "PONG")?;
        end();
        ensure!(recovered(&mut client)? == 0, "a command that failed was applied");
    }
    Ok(())
}

fn an_unknown_outcome() -> Result<()> {
    let cluster = Cluster::simulated(Config::default())?;
    let (simulator, metas) = (cluster.simulator()?, cluster.key("K"));
    let (server, mut client) = serve(&cluster, &["--tikv-timeout", "2"])?;
    // From the first prewrite of a key on, requests are served and no reply comes back.
    let mut is_deaf = false;
    simulator.set_hook(move |call| {
        is_deaf |= call.method == Method::Prewrite
            && call.keys.iter().any(|key| key.starts_with(metas.as_bytes()));
        if is_deaf && call.store.is_some() { Verdict::DropReply } else { Verdict::Pass }
    });
    client.send(&[words("INCR count")])?;
    let reply = client.read_or_close()?;
    ensure!(reply.is_none(), "nothing true could be said, but the reply was {reply:?}");
    simulator.clear_hook();
    let mut client = Client::connect(server.address())?;
    let count = wait_for("recovery", || Ok(client.call(words("INCRBY count 0"))?.integer().ok()))?;
    ensure!(count <= 1, "one increment was applied {count} times");
    Ok(())
}

fn an_unreachable_pd_is_named() -> Result<()> {
    // Held open, so that nothing else can be listening there. It never answers.
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let address = silent.local_addr()?.to_string();
    let args = ["--port", "0", "--tikv-timeout", "1", "--pd", &address];
    let output = Command::new(env!("CARGO_BIN_EXE_rutile")).args(args).output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(
        !output.status.success() && message.contains(&address) && message.contains("PD"),
        "{message}"
    );
    Ok(())
}
