//! Histories of front ends that validate their read sets, which others would mostly lock.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use libtest_mimic::Trial;
use rutile_kv_tikv::ReadCheck;
use rutiledb::{Clock, Config, Server};
use tikv_sim::Faults;

use super::checker::{self, Anomaly, Kind};
use super::lists;
use super::workload::{self, Workload};
use crate::support::tikv::Cluster;
use crate::support::{scaled, seeds, trial, wait_for, with_workers};

pub fn trials() -> Result<Vec<Trial>> {
    let mut trials = vec![trial("isolation::finds::a_skipped_check_of_a_read_key", finds_a_skip)];
    for seed in seeds(1)? {
        for (name, third) in [("all", ReadCheck::Validate), ("beside_locks", ReadCheck::Lock)] {
            let name = format!("isolation::tikv::validating::{name}::seed_{seed}");
            trials.push(trial(name, move || holds(seed, third)));
        }
    }
    Ok(trials)
}

fn holds(seed: u64, third: ReadCheck) -> Result<()> {
    let config = tikv_sim::Config { seed, faults: Faults::all(0.005), ..Default::default() };
    let cluster = Cluster::real().map_or_else(|| Cluster::simulated(config), Ok)?;
    let checks = [ReadCheck::Validate, ReadCheck::Validate, third];
    match run(&cluster, Workload::new(seed), &checks, scaled(500, 5000))? {
        None => Ok(()),
        Some(found) => Err(anyhow!("{:?}: {}", found.kind, found.evidence)),
    }
}

fn finds_a_skip() -> Result<()> {
    let mut seeds = 1..;
    wait_for("a history that shows a cycle", || {
        let latency = Duration::from_millis(1);
        let cluster = Cluster::simulated(tikv_sim::Config { latency, ..Default::default() })?;
        cluster.simulator()?.skip_read_checks();
        // Lists that are databases would show the fault first, as a duplicate.
        let mut workload = Workload::new(seeds.next().unwrap_or(0));
        workload.database_chance = 0.0;
        let found = run(&cluster, workload, &[ReadCheck::Validate; 2], 500)?;
        Ok(found.filter(|anomaly| anomaly.kind == Kind::Cycle).map(drop))
    })
}

/// Runs the workload through one front end for each of `checks`.
fn run(
    cluster: &Cluster,
    workload: Workload,
    checks: &[ReadCheck],
    commits: usize,
) -> Result<Option<Anomaly>> {
    let (mut servers, mut counters) = (Vec::new(), Vec::new());
    for &check in checks {
        let store = Arc::new(cluster.store(check)?);
        counters.push(store.counters());
        let config = Config::from_args(with_workers(
            &[&["--port", "0"], &cluster.options()[..], &lists::OPTIONS].concat(),
        ))?;
        servers.push(Server::start_through(config, Clock::system(), |_| store)?);
    }
    let addresses = || servers.iter().map(Server::address).collect();
    let history = workload.run(&addresses, || workload.advance(commits as u64))?;
    if let Ok(simulator) = cluster.simulator() {
        simulator.set_faults(Faults::default());
    }
    let validated: u64 = counters.iter().map(|read| read().validated_keys).sum();
    ensure!(validated > 10, "only {validated} keys were validated");
    if scaled(0, 1) == 1 {
        println!("{} transactions, {validated} validated keys", history.len());
    }
    Ok(checker::check(&history, &workload::finals(servers[0].address(), &history)?).err())
}
