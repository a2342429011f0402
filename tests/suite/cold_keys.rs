//! Keys that the embedded store's cache no longer holds.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::support::client::{Client, words};
use crate::support::planted::{self, Bug, Gate};
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![trial("cold_keys::reading_them_holds_up_no_other_writer", others_write_meanwhile)]
}

fn others_write_meanwhile() -> Result<()> {
    let (folder, gate) = (TempDir::new()?, Arc::new(Gate::default()));
    let dir = folder.path().to_str().context("not UTF-8")?;
    let options = ["--cache-size", "1mb", "--memtable-size", "1mb", "--dir", dir];
    let server = planted::start_gated(Bug::SlowDisk, gate.clone(), &options)?;
    let (mut slow, mut other) =
        (Client::connect(server.address())?, Client::connect(server.address())?);
    let cold: String = (0..200).map(|n| format!(" {n}:cold")).collect();
    slow.run(&format!("MSET{}", cold.replace("cold", "cold 1")))?;
    for round in 0..20 {
        let pairs = (0..500).map(|n| format!(" {round}:{n} {}", "x".repeat(500)));
        other.run(&format!("MSET{}", String::from_iter(pairs)))?;
    }

    let closed = gate.lock.lock().map_err(|_| anyhow!("a reader panicked"))?;
    gate.was_reached.store(false, Ordering::SeqCst);
    slow.send(&[words(&format!("DEL{cold}"))])?;
    wait_for("a cold read", || Ok(gate.was_reached.load(Ordering::SeqCst).then_some(())))?;
    ensure!(other.run("DEL 199:cold")? == Reply::Integer(1));
    drop(closed);
    // What it had read ahead is out of date.
    ensure!(slow.read()? == Reply::Integer(199));
    Ok(())
}
