//! Ordered records with snapshots and atomic commits. Nothing here knows Redis.
//!
//! Every store keeps one contract, which [`conformance`] checks:
//!
//! - A snapshot is a consistent view that holds every commit that was durable when it was taken,
//!   and nothing that a crash could take back.
//! - A commit applies whole or not at all. It fails with [`CommitError::Conflict`] if a record
//!   that it writes or guards, present or not, was written after its transaction began. It may
//!   fail when two transactions merely guard the same record. Scanned ranges are not checked.
//! - A transaction may read commits that are not durable yet, so nothing learned from it may leave
//!   the process before [`Store::when_durable`] says so.

mod clock;
pub mod conformance;
pub mod embedded;
mod overlay;
pub mod tikv;

use std::time::Duration;

use bytes::Bytes;
pub use clock::Clock;
pub use overlay::overlay;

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

/// What a transaction commits.
#[derive(Debug, Default)]
pub struct Batch {
    /// In key order, each key once. `None` deletes; values are never empty.
    pub writes: Vec<(Key, Option<Bytes>)>,
    /// Records that are not written but must not have changed, each once.
    pub guards: Vec<Key>,
    /// Records whose keys start with this byte need no check for conflicts, since whoever writes one
    /// also writes a record that covers it.
    pub covered: Option<u8>,
    /// Roughly how much stored data the deletions remove. It tells a store when to tidy up.
    pub freed_bytes: u64,
}

impl Batch {
    /// Every record that the commit depends on.
    fn footprint(&self) -> impl Iterator<Item = &Key> {
        self.writes.iter().map(|(key, _)| key).chain(&self.guards)
    }

    /// The records on which a conflict would show.
    pub fn meeting_points(&self) -> impl Iterator<Item = &Key> {
        self.footprint().filter(|key| key.first() != self.covered.as_ref())
    }

    fn check_sizes(&self) -> Result<()> {
        let key_fits = |key: &Key| (1..=MAX_KEY_BYTES).contains(&key.len()) && key[0] != 0;
        let mut values = self.writes.iter().filter_map(|(_, value)| value.as_ref());
        let fits = self.footprint().all(key_fits)
            && values.all(|value| (1..=MAX_VALUE_BYTES).contains(&value.len()));
        fits.then_some(()).ok_or_else(|| Error::Failed("a record's size is out of range".into()))
    }
}

pub trait Snapshot {
    /// The snapshot's time in Unix milliseconds. It follows a clock that can be set, so it may be
    /// before that of a commit that the snapshot holds.
    fn now_ms(&self) -> u64;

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
    fn commit(self: Box<Self>, batch: Batch) -> std::result::Result<(), CommitError>;
}

pub trait Store: Send + Sync {
    /// How long an operation waits for the store before it fails as [`Error::Unavailable`].
    fn timeout(&self) -> Duration {
        Duration::MAX
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        self.snapshot_within(self.timeout())
    }

    /// For a caller that has done some of its waiting already: each read waits only `patience`.
    fn snapshot_within(&self, patience: Duration) -> Result<Box<dyn Snapshot + '_>>;

    /// A snapshot that stays good for as long as it is being read, at the cost of keeping old data.
    fn lasting_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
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

    /// Begins a transaction, first waiting for the sole right to write the records in `hold`,
    /// which are in key order. One that commits only held records does not lose to other writers.
    fn begin(&self, hold: &[Key]) -> Result<Box<dyn Transaction + '_>> {
        self.begin_within(hold, self.timeout())
    }

    fn begin_within(&self, hold: &[Key], patience: Duration) -> Result<Box<dyn Transaction + '_>>;

    /// Calls `then`, perhaps on another thread, once all that this process has committed is durable.
    fn when_durable(&self, then: Box<dyn FnOnce() + Send>) {
        then();
    }

    /// Whether a read costs a round trip, which makes it worth batching and remembering reads.
    fn is_remote(&self) -> bool;

    /// Whether space has run so low that only deletions should be let through.
    fn is_full(&self) -> bool {
        false
    }
}
