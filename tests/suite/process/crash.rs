//! `kill -9` under load loses nothing acknowledged and tears no transaction.
//!
//! That holds in every `appendfsync` mode, as in Redis: the modes differ in what a loss of power
//! may take, which killing a process cannot show.

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use rustix::process::Signal;
use tempfile::TempDir;

use super::Rutile;
use super::ledger::Ledger;
use crate::support::tikv::Cluster;
use crate::support::trial;

/// How many transactions each writer commits before each kill.
const ROUNDS: [i64; 4] = [30, 1, 60, 10];

pub fn trials() -> Vec<Trial> {
    let cases: [(&str, &[&str]); 4] = [
        ("appendfsync_always", &["--appendfsync", "always"]),
        ("appendfsync_everysec", &["--appendfsync", "everysec"]),
        ("appendfsync_no", &["--appendfsync", "no"]),
        // So that kills land in flushes and compactions too.
        ("tiny_memtable", &["--memtable-size", "64kb"]),
    ];
    let test =
        |(name, options)| trial(format!("process::kill_9::{name}"), move || survives(options));
    let on_tikv = trial("process::kill_9::tikv", || survives(&Cluster::any()?.options()));
    cases.map(test).into_iter().chain([on_tikv]).collect()
}

fn survives(options: &[&str]) -> Result<()> {
    let (folder, ledger) = (TempDir::new()?, Ledger::default());
    let mut server = Rutile::start(folder.path(), options)?;
    for (commits, round) in ROUNDS.into_iter().zip(1..) {
        ledger.write_until(&server, commits, || server.child.signal(Signal::KILL))?;
        server.child.wait_for_exit()?;
        server = Rutile::start(folder.path(), options)?;
        ledger.verify(&server, 1).with_context(|| format!("after kill {round}"))?;
    }
    Ok(())
}
