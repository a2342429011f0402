//! Strict serializability, judged from the outside while servers are killed and the cluster fails.

mod checker;
mod history;
mod leases;
mod lists;
mod self_test;
mod validation;
mod workload;

use std::sync::RwLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::Trial;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutiledb::Clock;
use tempfile::TempDir;
use tikv_sim::Faults;

use self::history::Outcome;
use self::workload::Workload;
use crate::process::{self, Rutile};
use crate::support::client::Client;
use crate::support::tikv::Cluster;
use crate::support::{number_in, scaled, seeds, trial, wait_for, workers};

/// In a history whose length `TRANSACTIONS` gives, clients pipeline up to this many.
const LONG_RUN_DEPTH: usize = 100;
const LONG_RUN_KILLS: usize = 2;

pub fn trials() -> Result<Vec<Trial>> {
    let mut trials = self_test::trials();
    trials.extend(validation::trials()?);
    let counts = workers().map_or(vec!["1", "8"], |count| vec![count]);
    for seed in seeds(1)? {
        for &count in &counts {
            let run = format!("workers_{count}::seed_{seed}");
            for thread in ["no", "yes"] {
                let name = format!("isolation::embedded::commit_thread_{thread}::{run}");
                trials.push(trial(name, move || embedded(seed, count, thread)));
            }
            trials.push(trial(format!("isolation::tikv::{run}"), move || {
                on_tikv(seed, count, false)
            }));
        }
        let (name, count) =
            (format!("isolation::tikv::spread::seed_{seed}"), counts[counts.len() - 1]);
        trials.push(trial(name, move || on_tikv(seed, count, true)));
    }
    Ok(trials)
}

fn embedded(seed: u64, workers: &str, commit_thread: &str) -> Result<()> {
    let sizes = ["--memtable-size", "256kb", "--cache-size", "1mb"];
    let options = [sizes, ["--workers", workers, "--commit-thread", commit_thread]].concat();
    holds(Workload::new(seed), 1, &options, (scaled(3, 40), 1000), || ())
}

/// With `is_spread`, databases 0 and 1 are large enough to have counters records in their slots.
fn on_tikv(seed: u64, workers: &str, is_spread: bool) -> Result<()> {
    let election_delay = Duration::from_millis(100);
    let config = tikv_sim::Config { seed, election_delay, ..Default::default() };
    let cluster = Cluster::real().map_or_else(|| Cluster::simulated(config), Ok)?;
    let simulator = cluster.simulator().ok();
    let mut workload = Workload::new(seed);
    if is_spread {
        let server = cluster.front_end(&Clock::system(), &[])?;
        cluster.spread(&mut Client::connect(server.address())?, &[0, 1])?;
        // A swap now rewrites a record in every slot of both.
        workload.swap_interval = 256;
    }
    let set_faults = |faults| simulator.inspect(|simulator| simulator.set_faults(faults));
    let mut faults = Faults::all(0.005);
    let heal = || _ = set_faults(Faults::default());
    let options = [&cluster.options()[..], &["--workers", workers][..]].concat();
    let mut length = (scaled(2, 15), 200);
    let transactions = number_in("TRANSACTIONS")?;
    if let Some(transactions) = transactions {
        // What concerns whole databases costs far more than the rest, and is made rarer.
        (workload.depth, workload.swap_interval) = (LONG_RUN_DEPTH, 4096);
        workload.database_chance = 0.2;
        length = (LONG_RUN_KILLS, transactions.div_ceil(LONG_RUN_KILLS as u64 + 1).max(1));
        // Otherwise the cluster is down for most of the time.
        (faults.outage, faults.max_delay) = (Duration::from_millis(30), Duration::from_millis(10));
    }
    set_faults(faults);
    holds(workload, 3, &options, length, heal)?;
    if let Some(simulator) = simulator {
        let (faults, regions) = (simulator.counts().faults, simulator.region_count());
        ensure!(faults > 10, "there were hardly any faults");
        if transactions.is_some() {
            println!("{faults} faults, {regions} regions");
        }
    }
    Ok(())
}

/// Kills and restarts one of the `servers` about every `commits` transactions.
fn holds(
    workload: Workload,
    servers: usize,
    options: &[&str],
    (kills, commits): (usize, u64),
    heal: impl Fn(),
) -> Result<()> {
    let (folder, options) = (TempDir::new()?, &[options, &lists::OPTIONS].concat());
    let start = || Rutile::start(folder.path(), options);
    let servers = RwLock::new((0..servers).map(|_| start()).collect::<Result<Vec<_>>>()?);
    let addresses =
        || Vec::from_iter(servers.read().iter().flat_map(|all| all.iter().map(|it| it.address)));
    let history = workload.run(&addresses, || {
        let mut rng = SmallRng::seed_from_u64(workload.seed);
        for _ in 0..kills {
            workload.advance(rng.random_range(1..2 * commits))?;
            let mut servers = servers.write().map_err(|_| anyhow!("a client panicked"))?;
            let victim = rng.random_range(0..servers.len());
            servers[victim].kill()?;
            servers[victim] = start()?;
        }
        let missing =
            (commits * (kills as u64 + 1)).saturating_sub(workload.committed.load(SeqCst));
        workload.advance(missing.max(commits))?;
        wait_for("leases to be both kept and lost", || {
            Ok(workload.leases.have_raced().then_some(()))
        })
    })?;
    heal();
    let finals = workload::finals(addresses()[0], &history)?;
    checker::check(&history, &finals)
        .map_err(|found| anyhow!("{:?}: {}", found.kind, found.evidence))?;
    workload.leases.check()?;

    let [committed, aborted, unknown] = [Outcome::Committed, Outcome::Aborted, Outcome::Unknown]
        .map(|outcome| history.iter().filter(|it| it.outcome == outcome).count());
    ensure!(aborted > 0 && unknown > 0, "no WATCH failed, or no kill met a transaction");
    if scaled(0, 1) == 1 || workload.depth == LONG_RUN_DEPTH {
        println!("{committed} committed, {aborted} aborted, {unknown} unknown, {kills} kills");
    }
    servers
        .into_inner()
        .map_err(|_| anyhow!("a client panicked"))?
        .iter_mut()
        .try_for_each(Rutile::kill)?;
    process::check(folder.path(), options).context("after the last kill")
}
