//! Ordered records with snapshots and atomic commits. Nothing here knows Redis.
//!
//! Every store keeps one contract, which [`conformance`] checks:
//!
//! - A snapshot is a consistent view that holds every commit that was durable when it was taken,
//!   and nothing that a crash could take back.
//! - A commit applies whole or not at all. It fails with [`CommitError::Conflict`] if a record
//!   that it writes or has in its read set, present or not, was written after its transaction began.
//!   It may fail when two transactions have merely read the same record. Scanned ranges are not
//!   checked.
//! - A transaction may read commits that are not durable yet, so nothing learned from it may leave
//!   the process before [`Store::when_durable`] says so.

mod clock;
pub mod conformance;
mod locks;
pub mod memory;
mod overlay;

use std::time::Duration;

use bytes::Bytes;
pub use clock::Clock;
pub use locks::LockTable;
pub use overlay::overlay;

/// Why work that adds data stops while [`Store::is_full`].
pub const DISK_IS_FULL: &str = "free disk space is below `min-free-space`";

/// A record's key: 1 to [`MAX_KEY_BYTES`] bytes. Keys that start with a zero byte are the store's.
pub type Key = smallvec::SmallVec<[u8; 40]>;
pub type Record = (Key, Bytes);
pub type Result<T> = std::result::Result<T, Error>;

/// Both limits are well within TiKV's, and hold on every store so that data can move between them.
pub const MAX_KEY_BYTES: usize = 1 << 10;
pub const MAX_VALUE_BYTES: usize = 256 << 10;

/// Why a read failed, or a commit that was certainly not applied.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The read would have to wait, and its snapshot is one that never does.
    #[error("the record is not in memory")]
    NotCached,
    /// Trying again later may work.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    /// Not applied. Run the transaction again.
    #[error("a record changed after the transaction began")]
    Conflict,
    /// Not applied.
    #[error(transparent)]
    Refused(#[from] Error),
    /// Perhaps applied. It must be neither repeated nor reported as failed.
    #[error("the outcome of the commit is unknown: {0}")]
    Unknown(String),
}

pub type Callback = Box<dyn FnOnce() + Send>;

/// What a transaction commits.
#[derive(Default)]
pub struct WriteBatch {
    /// In key order, each key once. `None` deletes; values are never empty.
    pub writes: Vec<(Key, Option<Bytes>)>,
    /// Records that are not written but must not have changed, each once.
    pub read_set: Vec<Key>,
    /// The read set counts as written: the commit also fails if another has locked one of those
    /// records, and makes a transaction that overlaps it fail if that writes one. Of two such commits
    /// that conflict, the later then has the higher [timestamp](Snapshot::timestamp).
    pub locks_read_set: bool,
    /// Records whose keys start with this byte need no check for conflicts, since whoever writes one
    /// also writes a record that covers it.
    pub conflict_exempt_tag: Option<u8>,
    /// Roughly how much stored data the deletions remove. It tells a store when to tidy up.
    pub freed_bytes: u64,
    /// How much of what it stores is deleted again before long, such as a log of the commit. A store
    /// that is nearly full does not hold that against it.
    pub transient_bytes: u64,
    /// Prefixes, in order, under which the snapshot has no record, and under which nobody looks until
    /// the rest of this batch is visible. A store may write these records ahead, a piece at a time.
    pub unreachable: Vec<Key>,
    /// Called once the commit is durable, and after those of the commits that it has read from.
    pub on_durable: Option<Callback>,
    /// A hint that the caller has other work to go on with while this becomes durable.
    pub has_more_work: bool,
}

impl WriteBatch {
    /// Every record that the commit depends on.
    fn all_keys(&self) -> impl Iterator<Item = &Key> {
        self.writes.iter().map(|(key, _)| key).chain(&self.read_set)
    }

    /// The records on which a conflict would show.
    pub fn conflict_keys(&self) -> impl Iterator<Item = &Key> {
        self.all_keys().filter(|key| key.first() != self.conflict_exempt_tag.as_ref())
    }

    /// The records that it writes, or has count as written.
    pub fn claimed_keys(&self) -> impl Iterator<Item = &Key> {
        let locked = if self.locks_read_set { &self.read_set[..] } else { &[] };
        self.writes.iter().map(|(key, _)| key).chain(locked)
    }

    pub fn check_sizes(&self) -> Result<()> {
        let key_fits = |key: &Key| (1..=MAX_KEY_BYTES).contains(&key.len()) && key[0] != 0;
        let mut values = self.writes.iter().filter_map(|(_, value)| value.as_ref());
        let fits = self.all_keys().all(key_fits)
            && values.all(|value| (1..=MAX_VALUE_BYTES).contains(&value.len()));
        fits.then_some(()).ok_or_else(|| Error::Failed("a record's size is out of range".into()))
    }
}

pub trait Snapshot {
    /// The snapshot's time in Unix milliseconds. It follows a clock that can be set, so it may be
    /// before that of a commit that the snapshot holds.
    fn now_ms(&self) -> u64;

    /// The present time, as finely as everyone who uses the store agrees on it.
    fn shared_time(&self) -> Duration {
        Duration::from_millis(self.now_ms())
    }

    /// Two snapshots of one store that give the same version hold the same records.
    fn version(&self) -> Option<u64> {
        None
    }

    /// Orders snapshots, across restarts and processes: one that holds a commit has a higher number
    /// than the snapshot from which that commit was made. `None` if the store cannot tell.
    fn timestamp(&self) -> Option<u64> {
        None
    }

    /// What a call costs whatever its size, in microseconds. Unless that is nothing, it pays to
    /// fetch records together and to remember them.
    fn round_trip_micros(&self) -> u64 {
        0
    }

    /// Whether the records are divided by key into regions that commit and fail separately. It then
    /// pays to keep the records of one transaction next to each other, and to leave large ranges of
    /// garbage to [`Store::purge`].
    fn is_partitioned(&self) -> bool {
        false
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    /// The values of `keys`, in the same order.
    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// The first `limit` records from `start` up to, and not including, `end`.
    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>>;

    /// A scan of each of `ranges`, in the same order.
    fn scan_many(&self, ranges: &[(Key, Key)], limit: usize) -> Result<Vec<Vec<Record>>> {
        ranges.iter().map(|(start, end)| self.scan(start, end, limit)).collect()
    }
}

/// A snapshot that can commit. Dropping it changes nothing.
pub trait Transaction: Snapshot {
    /// On success, transactions that begin afterwards see the batch.
    fn commit(self: Box<Self>, batch: WriteBatch) -> std::result::Result<(), CommitError>;
}

/// How many transactions a store serves well side by side.
#[derive(Clone, Copy, Debug)]
pub struct Concurrency {
    /// Up to this many are worth starting however little each has to do.
    pub eager_readers: usize,
    pub eager_writers: usize,
    /// More than the eager ones pay only when there is enough work to share out.
    pub max_writers: usize,
    /// The work, in microseconds, beside which the fixed cost of a transaction no longer matters.
    pub group_micros: u64,
}

pub trait Store: Send + Sync {
    fn concurrency(&self) -> Concurrency;

    /// How long an operation waits for the store before it fails as [`Error::Unavailable`].
    fn timeout(&self) -> Duration {
        Duration::MAX
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        self.snapshot_within(self.timeout())
    }

    /// For a caller that has done some of its waiting already: each read waits only `timeout`.
    fn snapshot_within(&self, timeout: Duration) -> Result<Box<dyn Snapshot + '_>>;

    /// A snapshot that stays good for as long as it is being read, at the cost of keeping old data.
    fn pinned_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        self.snapshot()
    }

    /// A snapshot that answers from memory or with [`Error::NotCached`], and so never blocks.
    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot + '_>> {
        None
    }

    /// Whether the [cached snapshot](Self::cached_snapshot) is likely to lack some records.
    fn has_outgrown_cache(&self) -> bool {
        false
    }

    /// Begins a transaction, first waiting for the sole right to write the records in `locks`, which
    /// are in key order. One that commits only locked records does not lose to other writers.
    fn begin(&self, locks: &[Key]) -> Result<Box<dyn Transaction + '_>> {
        self.begin_within(locks, self.timeout(), self.timeout())
    }

    /// Fails as [`Error::Unavailable`] if the locks take longer than `lock_wait`. Waiters for a lock
    /// are served in turn. Each read waits only `timeout`.
    fn begin_within(
        &self,
        locks: &[Key],
        lock_wait: Duration,
        timeout: Duration,
    ) -> Result<Box<dyn Transaction + '_>>;

    /// Calls `then`, perhaps on another thread, once all that this process has committed is durable.
    fn when_durable(&self, then: Callback) {
        then();
    }

    /// Returns once all that this process has committed is durable.
    fn wait_until_durable(&self) {
        let (done, wait) = std::sync::mpsc::channel::<()>();
        self.when_durable(Box::new(move || drop(done)));
        // Nothing is sent: the wait ends when the sender has gone.
        let _ = wait.recv();
    }

    /// The region that a record was last known to be in, if the store has regions. It never blocks.
    fn region_of(&self, _key: &[u8]) -> Option<u64> {
        None
    }

    /// For each of `keys`, whether even the oldest snapshot that may still be read has that record.
    /// A store that cannot tell says no.
    fn are_in_oldest_snapshot(&self, keys: &[Key]) -> Result<Vec<bool>> {
        Ok(vec![false; keys.len()])
    }

    /// Removes the records from `start` up to `end` outside any transaction, and frees their space.
    /// Snapshots lose them too, and may meanwhile see deleted ones again. So it is only for a range
    /// that not even the [oldest snapshot](Self::are_in_oldest_snapshot) has a use for, and that is
    /// never written again. After a failure, call it again.
    fn purge(&self, _start: &[u8], _end: &[u8]) -> Result<()> {
        Err(Error::Failed("this store cannot purge a range".into()))
    }

    /// Whether space has run so low that only deletions should be let through.
    fn is_full(&self) -> bool {
        false
    }
}
