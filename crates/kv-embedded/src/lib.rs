//! The embedded store: a log, a memtable that is written back at checkpoints, and sorted tables.
//!
//! A commit goes through three stages:
//!
//! 1. It passes its conflict check and is *numbered*. It then updates the memtable, side by side with
//!    other commits.
//! 2. It is *accepted*, in the order of the numbers. From then on new transactions see it.
//! 3. One thread at a time appends all that has been accepted to the log, syncs it, and *publishes*
//!    it to readers.
//!
//! So the next transaction runs while the last one is being synced, and readers never see unsynced
//! data. `docs/storage.md` has the whole picture.

mod cache;
mod checkpoint;
mod commit_state;
mod committer;
mod compaction;
mod damage;
mod error;
mod file_lock;
mod files;
mod format1;
mod large_commit;
mod layers;
mod log;
mod maintenance;
mod memtable;
mod merge;
mod recovery;
mod salvage;
mod tables;
#[cfg(test)]
mod tests;
mod transaction;
mod view;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};
use rutile_kv::{
    Callback, Clock, Concurrency, Key, MAX_KEY_BYTES, Result, Snapshot, Store, Transaction,
};
use tempfile::TempDir;

use self::cache::Cache;
use self::commit_state::CommitState;
use self::compaction::DeadRanges;
pub use self::error::OpenError;
use self::file_lock::FileLock;
use self::files::{Files, RealFiles};
use self::layers::{Layers, ReadPoint};
use self::log::Log;
#[doc(hidden)]
pub use self::log::fuzzing;
pub use self::log::mark::FILE as MARK_FILE;
use self::recovery::Recovered;
use self::salvage::Losses;
use self::tables::{Manifest, TableFolder};
use self::transaction::EmbeddedTransaction;
use self::view::{Kind, View};

/// The folder, within [`Options::dir`], of all the store's files but [`MARK_FILE`].
pub const STORE_FOLDER: &str = "store";
/// The prefix of the temporary files and folders that a kill can leave in [`Options::dir`].
pub const TEMP_PREFIX: &str = "rutile-temp-";
/// It sorts after every record's key.
const LAST_KEY: [u8; MAX_KEY_BYTES + 1] = [u8::MAX; MAX_KEY_BYTES + 1];
/// Records that are read into the cache at a time. They may all have the largest size.
const LOADED_AT_ONCE: usize = 256;
/// A larger store would take over a second to read into the cache at the start.
const MAX_LOADED_BYTES: u64 = 128 << 20;

/// Numbers the commits since the store was created.
type Sequence = u64;

/// The first key after `key`.
fn successor(key: &[u8]) -> Key {
    key.iter().copied().chain([0]).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    ReadWrite,
    /// No byte of the store's files changes, and commits are refused.
    ReadOnly,
    /// The same, but it does without damaged commits and missing tables, and scans leave out the
    /// records that cannot be read. [`Embedded::losses`] tells what that came to.
    Salvage,
}

/// When commits are synced to disk. All three survive the death of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fsync {
    /// Before they count as durable.
    Always,
    /// About once a second.
    EverySecond,
    /// When the operating system or a checkpoint does it.
    No,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub dir: PathBuf,
    pub mode: OpenMode,
    pub fsync: Fsync,
    /// Shared evenly between the record cache and the cache of the tables' blocks.
    pub cache_bytes: u64,
    /// The memory that changed records may take before a checkpoint starts. While it runs, as
    /// much again may be written.
    pub memtable_bytes: u64,
    /// The store counts as full while the disk has less room than this, beyond what checkpoints and
    /// compactions may need.
    pub min_free_bytes: u64,
    /// How many tables are kept open.
    pub open_tables: usize,
    /// Whether a commit is written and synced by a thread of its own while the next one runs. `None`
    /// decides for each commit: it is if it is large, ran long, or has other work waiting behind it.
    pub commit_thread: Option<bool>,
}

impl Options {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            mode: OpenMode::ReadWrite,
            fsync: Fsync::Always,
            cache_bytes: 256 << 20,
            memtable_bytes: 64 << 20,
            min_free_bytes: 256 << 20,
            open_tables: 128,
            commit_thread: None,
        }
    }

    /// The data at which a merge starts a new table.
    fn merged_table_bytes(&self) -> u64 {
        self.memtable_bytes / 4
    }
}

/// Dropping the store syncs and closes it.
pub struct Embedded {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// They keep other processes out.
    _locks: Vec<FileLock>,
    /// Where the store is, if it is a converted copy of the one that was asked for.
    copy: Option<TempDir>,
}

struct Shared {
    folder: Arc<TableFolder>,
    /// `None` if the store is open only for reading.
    log: Option<Log>,
    cache: Cache,
    clock: Clock,
    cores: usize,
    commit_thread: Option<bool>,
    memtable_bytes: AtomicU64,
    merged_table_bytes: u64,
    /// Hashes conflict keys.
    hasher: foldhash::quality::RandomState,
    /// Outside the mutex, so that readers take no lock.
    published: ArcSwap<ReadPoint>,
    /// What is on disk. It is locked before `state`.
    manifest: Mutex<Manifest>,
    state: Mutex<CommitState>,
    /// Signalled when locks have been released.
    unlocked: Condvar,
    /// Signalled when a commit has been accepted.
    accepted: Condvar,
    /// Signalled when commits have been picked up for writing, or published.
    progress: Condvar,
    /// Signalled when there may be a new memtable, or no hope of one.
    memtable_changed: Condvar,
    committer_wanted: Condvar,
    checkpoint_wanted: Condvar,
    compaction_wanted: Condvar,
    closing: Condvar,
    dead_ranges: Mutex<DeadRanges>,
    /// The ids of the tables in which a read has met damage.
    damaged_tables: Mutex<BTreeSet<u64>>,
    /// `None` unless the store is being salvaged.
    losses: Option<Mutex<Losses>>,
    /// The length of the tables' files, and of the keys and values in them.
    table_bytes: AtomicU64,
    data_bytes: AtomicU64,
    full: AtomicBool,
}

/// What an operator watches.
#[derive(Clone, Copy, Debug)]
pub struct DiskStats {
    pub table_bytes: u64,
    pub free_bytes: u64,
    /// How many runs a lookup may have to ask.
    pub runs: u64,
    pub is_compacting: bool,
    /// The tables in which damage has been met since the start.
    pub damaged_tables: u64,
}

impl Shared {
    fn new(options: &Options, clock: Clock, recovered: Recovered) -> Self {
        let Recovered { folder, manifest, memtable, replayed, log, losses } = recovered;
        let layers = Layers { active: memtable.into(), frozen: None, runs: manifest.runs.clone() };
        let point = ReadPoint { sequence: replayed.last, layers: layers.into() };
        let mut state = CommitState::new(replayed.last, Arc::clone(&point.layers), options.fsync);
        state.checkpoint_is_wanted = replayed.segments.len() > checkpoint::MAX_SEGMENTS;
        let shared = Self {
            folder,
            commit_thread: if log.is_some() { options.commit_thread } else { Some(false) },
            log,
            cache: Cache::new(options.cache_bytes / 2),
            clock,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memtable_bytes: options.memtable_bytes.into(),
            merged_table_bytes: options.merged_table_bytes(),
            hasher: Default::default(),
            published: ArcSwap::from_pointee(point),
            manifest: Mutex::new(manifest),
            state: Mutex::new(state),
            unlocked: Condvar::new(),
            accepted: Condvar::new(),
            progress: Condvar::new(),
            memtable_changed: Condvar::new(),
            committer_wanted: Condvar::new(),
            checkpoint_wanted: Condvar::new(),
            compaction_wanted: Condvar::new(),
            closing: Condvar::new(),
            dead_ranges: Mutex::default(),
            damaged_tables: Mutex::default(),
            losses: losses.map(Mutex::new),
            table_bytes: AtomicU64::new(0),
            data_bytes: AtomicU64::new(0),
            full: AtomicBool::new(false),
        };
        shared.note_size(&shared.manifest.lock());
        shared.full.store(maintenance::is_full(&shared, options.min_free_bytes), Relaxed);
        shared
    }

    fn note_size(&self, manifest: &Manifest) {
        let tables = manifest.tables();
        self.table_bytes.store(tables.values().map(|table| table.info.file_bytes).sum(), Relaxed);
        self.data_bytes.store(tables.values().map(|table| table.info.data_bytes).sum(), Relaxed);
    }

    fn free_disk_bytes(&self) -> std::io::Result<u64> {
        self.folder.files.free_disk_bytes(&self.folder.path)
    }

    /// Reads a small store into the cache, which then knows that all else is absent.
    fn load_cache(&self) {
        let view = View::published(self, Kind::Pinned);
        // The store's own records, whose keys start with a zero byte, are loaded too. The cache would
        // otherwise take them to be absent.
        let mut from = Some(Key::new());
        let pages = std::iter::from_fn(|| {
            let page = view.scan(&from.take()?, &LAST_KEY, LOADED_AT_ONCE);
            from = page.as_ref().ok().and_then(|page| Some(successor(&page.last()?.0)));
            Some(match page {
                Ok(page) => page.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            })
        });
        self.cache.load(pages.flatten());
    }
}

impl Embedded {
    pub fn open(options: &Options, clock: Clock) -> std::result::Result<Self, OpenError> {
        let files: Arc<dyn Files> = Arc::new(RealFiles);
        let mut losses = (options.mode == OpenMode::Salvage).then(Losses::default);
        if options.mode != OpenMode::ReadWrite
            && let Some((copy, lock)) =
                recovery::copy_if_format_1(options, &files, losses.as_mut())?
        {
            let (dir, mode, fsync) = (copy.path().into(), OpenMode::ReadWrite, Fsync::No);
            let options = Options { dir, mode, fsync, ..options.clone() };
            let (recovered, mut locks) = recovery::recover(&options, &files)?;
            locks.extend(lock);
            let mut store = Self::start(&options, clock, Recovered { losses, ..recovered }, locks)?;
            store.copy = Some(copy);
            return Ok(store);
        }
        Self::open_on(options, clock, &files)
    }

    fn open_on(
        options: &Options,
        clock: Clock,
        files: &Arc<dyn Files>,
    ) -> std::result::Result<Self, OpenError> {
        let (recovered, locks) = recovery::recover(options, files)?;
        Self::start(options, clock, recovered, locks)
    }

    fn start(
        options: &Options,
        clock: Clock,
        recovered: Recovered,
        locks: Vec<FileLock>,
    ) -> std::result::Result<Self, OpenError> {
        let shared = Arc::new(Shared::new(options, clock, recovered));
        let mut store = Self { shared, threads: Vec::new(), _locks: locks, copy: None };
        if store.shared.log.is_some() {
            if store.shared.data_bytes.load(Relaxed)
                < (options.cache_bytes / 2).min(MAX_LOADED_BYTES)
            {
                store.shared.load_cache();
            }
            let floor = options.min_free_bytes;
            store.spawn("committer", |shared, _| committer::run(shared))?;
            store.spawn("checkpointer", move |shared, log| checkpoint::run(shared, log, floor))?;
            store.spawn("compactor", |shared, _| compaction::run(shared))?;
            store.spawn("maintenance", move |shared, log| maintenance::run(shared, log, floor))?;
        }
        // A crash in a large commit leaves records under a prefix that a later commit may use again.
        // So nothing may be written until they have gone.
        if let Err(error) = large_commit::delete_unfinished(&store.shared)
            && store.shared.log.is_some()
        {
            return Err(OpenError::UnfinishedCommit(error));
        }
        store.wait_until_durable();
        if store.shared.state.lock().has_failed {
            return Err(std::io::Error::other("the log cannot be written").into());
        }
        Ok(store)
    }

    /// Whether this is a temporary copy of a folder in format 1, which may be written to although the
    /// folder was opened only for reading.
    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    pub fn disk_stats(&self) -> DiskStats {
        let shared = &*self.shared;
        DiskStats {
            table_bytes: shared.table_bytes.load(Relaxed),
            free_bytes: shared.free_disk_bytes().unwrap_or(0),
            runs: shared.published.load().layers.runs.len() as u64,
            is_compacting: shared.state.lock().is_compacting,
            damaged_tables: shared.damaged_tables.lock().len() as u64,
        }
    }

    /// Reads every table, for as long as `goes_on` says so, and describes what is wrong.
    pub fn verify_tables(&self, goes_on: &mut dyn FnMut() -> bool) -> Vec<String> {
        self.shared.verify_tables(goes_on)
    }

    /// What a salvage has had to do without so far.
    pub fn losses(&self) -> Vec<String> {
        self.shared.losses.as_ref().map_or_else(Vec::new, |losses| losses.lock().describe())
    }

    pub fn set_fsync(&self, fsync: Fsync) {
        self.shared.state.lock().fsync = fsync;
    }

    /// Changes [`Options::cache_bytes`] and [`Options::memtable_bytes`].
    pub fn set_memory(&self, cache_bytes: u64, memtable_bytes: u64) {
        self.shared.memtable_bytes.store(memtable_bytes, Relaxed);
        if self.shared.folder.resize_cache(cache_bytes / 2) {
            self.shared.manifest.lock().tables().values().for_each(|table| table.close());
            self.shared.cache.resize(cache_bytes / 2);
        }
    }

    /// Has a checkpoint and a merge of all runs start in the background.
    pub fn reclaim_space(&self) {
        self.shared.state.lock().reclaim_wanted = true;
        self.shared.checkpoint_wanted.notify_one();
    }

    fn spawn(
        &mut self,
        name: &str,
        run: impl FnOnce(&Shared, &Log) + Send + 'static,
    ) -> std::io::Result<()> {
        let shared = Arc::clone(&self.shared);
        let work = move || _ = shared.log.as_ref().map(|log| run(&shared, log));
        self.threads.push(Builder::new().name(name.into()).spawn(work)?);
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
        Ok(Box::new(View::published(&self.shared, Kind::Ordinary)))
    }

    fn pinned_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(View::published(&self.shared, Kind::Pinned)))
    }

    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot + '_>> {
        Some(Box::new(View::published(&self.shared, Kind::MemoryOnly)))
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
        Ok(Box::new(EmbeddedTransaction::begin(&self.shared, locks, lock_wait)?))
    }

    fn when_durable(&self, then: Callback) {
        let ready = self.shared.state.lock().defer(then);
        if let Some(then) = ready {
            then();
        }
    }

    fn is_full(&self) -> bool {
        self.shared.full.load(Relaxed)
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        let shared = &*self.shared;
        shared.state.lock().closed = true;
        for sleeper in [
            &shared.committer_wanted,
            &shared.checkpoint_wanted,
            &shared.compaction_wanted,
            &shared.closing,
        ] {
            sleeper.notify_all();
        }
        for thread in self.threads.drain(..) {
            // A panic has been logged where it happened.
            let _ = thread.join();
        }
        if let Some(log) = &shared.log {
            // A failure has been reported.
            let _ = shared.sync_log(log);
            let _ = log.remove_spare();
        }
    }
}
