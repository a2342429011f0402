//! The embedded store, on fjall.
//!
//! A commit goes through three stages:
//!
//! 1. It passes its conflict check and is *numbered*. It then updates the cache, side by side with
//!    other commits.
//! 2. It is *accepted*, in the order of the numbers. From then on new transactions see it.
//! 3. One thread at a time writes all that has been accepted, syncs it, and *publishes* the fjall
//!    snapshot that all readers use.
//!
//! So the next transaction runs while the last one is being synced. Readers never see unsynced data,
//! nor the half-applied batches that a fjall snapshot taken at any other moment can show.

mod cache;
mod commit_state;
#[cfg(test)]
mod commit_tests;
mod committer;
#[cfg(test)]
mod damage_tests;
mod disk;
mod journal;
mod large_commit;
mod maintenance;
mod manifest;
mod pinned;
#[cfg(test)]
mod tests;
mod transaction;
mod view;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};
use rutile_kv::{
    Callback, Clock, Concurrency, Key, MAX_KEY_BYTES, Result, Snapshot, Store, Transaction,
};

use self::cache::Cache;
use self::commit_state::{CommitState, Published};
use self::disk::Disk;
pub use self::disk::OpenError;
use self::transaction::Writer;
use self::view::View;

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
    /// The store counts as full while the disk has less room than this, beyond what a compaction
    /// may need.
    pub min_free_bytes: u64,
    /// How many tables are kept open.
    pub open_tables: usize,
    /// Whether a commit is written and synced by a thread of its own while the next one runs. `None`
    /// decides for each commit: it is if the transaction ran for half as long as a write takes.
    pub commit_thread: Option<bool>,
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
            commit_thread: None,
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
    cores: usize,
    commit_thread: Option<bool>,
    /// Hashes conflict keys.
    hasher: foldhash::quality::RandomState,
    /// Outside the mutex, so that readers take no lock. It is never behind `state.last_published`.
    published: ArcSwap<Published>,
    state: Mutex<CommitState>,
    /// Signalled when locks have been released.
    unlocked: Condvar,
    /// Signalled when a commit has been accepted.
    accepted: Condvar,
    /// Wakes the committer thread.
    committer_wanted: Condvar,
    /// Signalled when commits have been picked up for writing, or published.
    progress: Condvar,
    /// Wakes the maintenance threads, to stop.
    closing: Condvar,
    full: AtomicBool,
    /// A full compaction has been asked for.
    reclaim_wanted: AtomicBool,
}

impl Embedded {
    pub fn open(options: &Options, clock: Clock) -> std::result::Result<Self, OpenError> {
        let (disk, count) = Disk::open(options)?;
        let cache = Cache::new(options.cache_bytes / 2);
        if disk.table_bytes() < (options.cache_bytes / 2).min(MAX_LOADED_BYTES) {
            cache.load(disk.range(&disk.snapshot(), &[1], &[u8::MAX; MAX_KEY_BYTES + 1]));
        }
        let shared = Arc::new(Shared {
            published: ArcSwap::from_pointee(Published { sequence: 0, snapshot: disk.snapshot() }),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            hasher: Default::default(),
            state: Mutex::new(CommitState::new(count, options.fsync)),
            full: disk.is_full(options.min_free_bytes).into(),
            disk,
            cache,
            clock,
            commit_thread: options.commit_thread,
            unlocked: Condvar::new(),
            accepted: Condvar::new(),
            committer_wanted: Condvar::new(),
            progress: Condvar::new(),
            closing: Condvar::new(),
            reclaim_wanted: AtomicBool::new(false),
        });
        let mut store = Self { shared, threads: Vec::new() };
        let floor = options.min_free_bytes;
        store.spawn("committer", committer::run)?;
        store.spawn("watchdog", move |shared| maintenance::watch(shared, floor))?;
        store.spawn("reclaimer", maintenance::reclaim)?;
        Ok(store)
    }

    /// The bytes in tables, and those that are free on the disk.
    pub fn space(&self) -> (u64, u64) {
        (self.shared.disk.table_bytes(), self.shared.disk.room().unwrap_or(0))
    }

    pub fn set_fsync(&self, fsync: Fsync) {
        self.shared.state.lock().fsync = fsync;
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
    fn concurrency(&self) -> Concurrency {
        let cores = self.shared.cores;
        // Readers mostly wait for the disk, so more of them than cores are useful.
        Concurrency {
            eager_readers: cores.max(16),
            eager_writers: 1,
            max_writers: cores,
            group_micros: 1000,
        }
    }

    fn snapshot_within(&self, _: Duration) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(View::published(&self.shared, true)))
    }

    fn pinned_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(pinned::Pinned::new(&self.shared)))
    }

    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot + '_>> {
        Some(Box::new(View::published(&self.shared, false)))
    }

    fn has_outgrown_cache(&self) -> bool {
        !self.shared.cache.seems_complete()
    }

    fn begin_within(
        &self,
        locks: &[Key],
        lock_wait: Duration,
        _: Duration,
    ) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(Writer::begin(&self.shared, locks, lock_wait)?))
    }

    fn when_durable(&self, then: Callback) {
        let ready = self.shared.state.lock().defer(then);
        if let Some(then) = ready {
            then();
        }
    }

    fn is_full(&self) -> bool {
        self.shared.full.load(Ordering::Relaxed)
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.committer_wanted.notify_all();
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
