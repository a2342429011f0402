//! Keys that the embedded store's cache no longer holds.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use libtest_mimic::Trial;
use rutile_store::{Key, Record, Snapshot, Store, Transaction};
use rutiledb::{Clock, Config, Server};
use tempfile::TempDir;

use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![trial("cold_keys::reading_them_holds_up_no_other_writer", others_write_meanwhile)]
}

fn others_write_meanwhile() -> Result<()> {
    let (folder, gate) = (TempDir::new()?, Arc::new(Gate::default()));
    let dir = folder.path().to_str().context("not UTF-8")?;
    let config = Config::from_args(["--port", "0", "--cache-size", "1mb", "--dir", dir])?;
    let server = Server::start_through(config, Clock::system(), |store| {
        Arc::new(SlowDisk { store, gate: gate.clone() })
    })?;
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

#[derive(Default)]
struct Gate {
    lock: Mutex<()>,
    was_reached: AtomicBool,
}

/// Outside transactions, reading a key whose name ends in `0:cold` has to pass the gate.
struct SlowDisk {
    store: Arc<dyn Store>,
    gate: Arc<Gate>,
}

impl Store for SlowDisk {
    fn snapshot_within(&self, patience: Duration) -> rutile_store::Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(Gated { inner: self.store.snapshot_within(patience)?, gate: &self.gate }))
    }

    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot + '_>> {
        self.store.cached_snapshot()
    }

    fn has_outgrown_cache(&self) -> bool {
        self.store.has_outgrown_cache()
    }

    fn begin_within(
        &self,
        hold: &[Key],
        patience: Duration,
    ) -> rutile_store::Result<Box<dyn Transaction + '_>> {
        self.store.begin_within(hold, patience)
    }

    fn when_durable(&self, then: Box<dyn FnOnce() + Send>) {
        self.store.when_durable(then);
    }

    fn is_remote(&self) -> bool {
        false
    }
}

struct Gated<'a> {
    inner: Box<dyn Snapshot + 'a>,
    gate: &'a Gate,
}

impl Snapshot for Gated<'_> {
    fn now_ms(&self) -> u64 {
        self.inner.now_ms()
    }

    fn get(&self, key: &[u8]) -> rutile_store::Result<Option<Bytes>> {
        if key.ends_with(b"0:cold") {
            self.gate.was_reached.store(true, Ordering::SeqCst);
            drop(self.gate.lock.lock());
        }
        self.inner.get(key)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_store::Result<Vec<Record>> {
        self.inner.scan(start, end, limit)
    }
}
