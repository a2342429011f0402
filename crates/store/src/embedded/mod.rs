//! The embedded store, on fjall.
//!
//! A commit has two stages. It is *accepted* in memory, where it is checked for conflicts and
//! numbered; from then on new transactions see it. One thread at a time then writes what has been
//! accepted, syncs it, and *publishes* the fjall snapshot that all readers use. So the next
//! transaction runs while the last one is being synced, and readers never see unsynced data, nor
//! the half-applied batches that a fjall snapshot taken at any other moment can show.

mod cache;
mod committer;
#[cfg(test)]
mod damage_tests;
mod disk;
mod journal;
mod keeper;
mod lasting;
mod ledger;
mod manifest;
#[cfg(test)]
mod tests;
mod view;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use self::cache::Cache;
use self::disk::Disk;
pub use self::disk::OpenError;
use self::ledger::Ledger;
use self::view::{View, Writer};
use crate::{Clock, Key, MAX_KEY_BYTES, Result, Snapshot, Store, Transaction};

/// A larger store would take over a second to read into the cache at the start.
const MAX_LOADED_BYTES: u64 = 128 << 20;

/// When commits are synced to disk. All three survive the death of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fsync {
    /// Before they count as durable.
    Always,
    /// About once a second.
    EverySecond,
    /// When the operating system or a memtable flush does it.
    No,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub dir: PathBuf,
    pub fsync: Fsync,
    /// Shared evenly between the record cache and fjall's block cache.
    pub cache_bytes: u64,
    /// Fixed when the folder is created.
    pub memtable_bytes: u64,
    /// The store counts as full while the disk has less room than this, beyond what a compaction may need.
    pub min_free_bytes: u64,
    /// How many tables are kept open.
    pub open_tables: usize,
    /// Whether a large commit is written by another thread while the next one runs.
    pub hands_off: bool,
}

impl Options {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            fsync: Fsync::Always,
            cache_bytes: 256 << 20,
            memtable_bytes: 32 << 20,
            min_free_bytes: 256 << 20,
            open_tables: 128,
            // On two cores, sockets and compactions leave none for that thread.
            hands_off: std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 2),
        }
    }
}

/// Dropping the store syncs and closes it.
pub struct Embedded {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    disk: Disk,
    cache: Cache,
    clock: Clock,
    hands_off: bool,
    ledger: Mutex<Ledger>,
    /// Wakes the committer.
    accepted: Condvar,
    /// Wakes writers: their batches have been taken or published, or held records were let go.
    progress: Condvar,
    /// Wakes the keeper's threads, to stop.
    closing: Condvar,
    full: AtomicBool,
    /// A full compaction has been asked for.
    reclaim_wanted: AtomicBool,
}

impl Embedded {
    pub fn open(options: &Options, clock: Clock) -> std::result::Result<Self, OpenError> {
        let (disk, tally) = Disk::open(options)?;
        let cache = Cache::new(options.cache_bytes / 2);
        if disk.table_bytes() < (options.cache_bytes / 2).min(MAX_LOADED_BYTES) {
            cache.load(disk.range(&disk.snapshot(), &[1], &[u8::MAX; MAX_KEY_BYTES + 1]));
        }
        let shared = Arc::new(Shared {
            ledger: Mutex::new(Ledger::new(disk.snapshot(), tally, options.fsync)),
            full: disk.is_full(options.min_free_bytes).into(),
            disk,
            cache,
            clock,
            hands_off: options.hands_off,
            accepted: Condvar::new(),
            progress: Condvar::new(),
            closing: Condvar::new(),
            reclaim_wanted: AtomicBool::new(false),
        });
        let mut store = Self { shared, threads: Vec::new() };
        let floor = options.min_free_bytes;
        store.spawn("committer", committer::run)?;
        store.spawn("watchdog", move |shared| keeper::watch(shared, floor))?;
        store.spawn("reclaimer", keeper::reclaim)?;
        Ok(store)
    }

    /// The bytes in tables, and those that are free on the disk.
    pub fn space(&self) -> (u64, u64) {
        (self.shared.disk.table_bytes(), self.shared.disk.room().unwrap_or(0))
    }

    pub fn set_fsync(&self, fsync: Fsync) {
        self.shared.ledger.lock().fsync = fsync;
    }

    /// Has a full compaction start in the background, as soon as the disk has room for one.
    pub fn reclaim_space(&self) {
        self.shared.reclaim_wanted.store(true, Ordering::Relaxed);
    }

    fn spawn(
        &mut self,
        name: &str,
        run: impl FnOnce(&Shared) + Send + 'static,
    ) -> std::io::Result<()> {
        let shared = Arc::clone(&self.shared);
        self.threads.push(Builder::new().name(name.into()).spawn(move || run(&shared))?);
        Ok(())
    }
}

impl Store for Embedded {
    fn snapshot_within(&self, _: Duration) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(View::published(&self.shared, true)))
    }

    fn lasting_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(lasting::Lasting::new(&self.shared)))
    }

    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot + '_>> {
        Some(Box::new(View::published(&self.shared, false)))
    }

    fn has_outgrown_cache(&self) -> bool {
        !self.shared.cache.seems_complete()
    }

    fn begin_within(&self, hold: &[Key], _: Duration) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(Writer::begin(&self.shared, hold)))
    }

    fn when_durable(&self, then: Box<dyn FnOnce() + Send>) {
        let ready = self.shared.ledger.lock().defer(then);
        if let Some(then) = ready {
            then();
        }
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn is_full(&self) -> bool {
        self.shared.full.load(Ordering::Relaxed)
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.shared.ledger.lock().closed = true;
        self.shared.accepted.notify_all();
        self.shared.closing.notify_all();
        for thread in self.threads.drain(..) {
            // A panic has been logged where it happened.
            let _ = thread.join();
        }
    }
}

/// After a failed write or sync, what is on disk is unknown and fjall may hang. Stopping closes
/// every connection, so no client is told an outcome, and the next start recovers from the journal.
fn stop_process(cause: impl std::fmt::Display) -> ! {
    tracing::error!("stopping, as the store can no longer be trusted: {cause}");
    std::process::exit(1)
}
