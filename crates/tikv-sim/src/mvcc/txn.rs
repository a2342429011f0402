//! One command's view of its region, and the edits it has staged.
//!
//! Everything staged is copied out of the request, whose buffer would otherwise stay allocated for
//! as long as any of its keys is stored.

use bytes::Bytes;
use rutile_tikv_proto::key::{MAX_ENCODED_BYTES, encoded_len};
use rutile_tikv_proto::kvrpcpb::{KeyError, LockInfo, Mutation};

use super::engine::{Engine, Span};
use super::failure::{Result, abort};
use super::record::{History, Intent, Kind, Lock, Record, shared_info};

/// TiKV keeps values up to this size inside locks and records, and longer ones on their own.
const SHORT_VALUE_BYTES: usize = 255;

/// Roughly what framing and timestamps add to each edit in a Raft entry.
const EDIT_OVERHEAD_BYTES: usize = 32;

pub enum Edit {
    Lock(Bytes, Lock),
    /// `commit_ts` is zero unless the lock's owner committed.
    Unlock {
        key: Bytes,
        commit_ts: u64,
    },
    /// Takes the transaction with this start timestamp off a shared lock.
    Unshare(Bytes, u64),
    Record(Bytes, Record),
    Forget(Bytes, u64),
}

pub struct Txn<'a> {
    pub(super) engine: &'a Engine,
    pub(super) span: &'a Span,
    /// The region's bounds among the keys as they are stored.
    pub(super) bounds: &'a Span,
    /// The highest timestamp at which this store has served a read.
    pub max_ts: u64,
    pub(super) max_ts_synced: bool,
    /// A timestamp that the store takes only if it has had one as late from PD, and else asks PD.
    pub untrusted_ts: u64,
    /// Whether a nearly full disk is a reason to refuse the edits.
    pub needs_space: bool,
    pub skips_read_checks: bool,
    pub edits: Vec<Edit>,
    /// The estimated size of the Raft entry that carries the edits.
    pub entry_bytes: usize,
}

pub fn detach(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(bytes)
}

/// Only the commands that create locks check the size of keys.
pub fn check_key_sizes(mutations: &[Mutation]) -> Result<()> {
    match mutations.iter().map(|each| encoded_len(each.key.len())).max() {
        Some(size) if size > MAX_ENCODED_BYTES => {
            let abort =
                format!("Error(KeyTooLarge {{ size: {size}, limit: {MAX_ENCODED_BYTES} }})");
            Err(KeyError { abort, ..Default::default() }.into())
        }
        _ => Ok(()),
    }
}

fn inline_bytes(value: &Bytes) -> usize {
    if value.len() <= SHORT_VALUE_BYTES { value.len() } else { 0 }
}

impl<'a> Txn<'a> {
    pub fn new(
        engine: &'a Engine,
        span: &'a Span,
        bounds: &'a Span,
        max_ts: u64,
        max_ts_synced: bool,
    ) -> Self {
        Self {
            engine,
            span,
            bounds,
            max_ts,
            max_ts_synced,
            untrusted_ts: 0,
            needs_space: false,
            skips_read_checks: false,
            edits: Vec::new(),
            entry_bytes: 0,
        }
    }

    /// Keeps commit timestamps that this store chooses above a read at `ts`.
    pub(super) fn observe(&mut self, ts: u64) {
        if ts != u64::MAX {
            self.max_ts = self.max_ts.max(ts);
        }
    }

    /// The same for the commands in which TiKV 8.5.7 and later distrust any client but TiDB.
    pub(super) fn observe_untrusted(&mut self, ts: u64) {
        self.observe(ts);
        if ts != u64::MAX {
            self.untrusted_ts = self.untrusted_ts.max(ts);
        }
    }

    /// Every command looks at a key's lock first, so this is where a misrouted key is caught. With
    /// a current epoch that is the client's mistake, and not a region error.
    pub(super) fn lock(&self, key: &Bytes) -> Result<Option<&'a Lock>> {
        if !self.span.contains(key) {
            return Err(abort("NotInRange", 0, key).into());
        }
        Ok(self.engine.lock(key))
    }

    pub(super) fn own_lock(&self, key: &Bytes, start_ts: u64) -> Result<Option<&'a Lock>> {
        let mut locks = self.lock(key)?.into_iter().chain(self.engine.holders(key));
        Ok(locks.find(|lock| lock.start_ts == start_ts))
    }

    /// The shared lock on `key`, as it is reported to those whom it stops.
    pub(super) fn shared_lock(&self, key: &Bytes) -> Option<LockInfo> {
        let holders = self.engine.holders(key);
        (!holders.is_empty()).then(|| shared_info(key, holders))
    }

    pub(super) fn history(&self, key: &[u8]) -> &'a History {
        self.engine.history(key)
    }

    pub(super) fn put_lock(&mut self, key: &[u8], lock: Lock) {
        let value = if let Intent::Put(value) = &lock.intent { inline_bytes(value) } else { 0 };
        let secondaries: usize = lock.secondaries.iter().map(Bytes::len).sum();
        self.weigh(key, value + lock.primary.len() + secondaries);
        self.edits.push(Edit::Lock(detach(key), lock));
    }

    pub(super) fn unlock(&mut self, key: &Bytes, commit_ts: u64) {
        self.weigh(key, 0);
        self.edits.push(Edit::Unlock { key: key.clone(), commit_ts });
    }

    /// Removes `lock`, which may be one of several that share the key.
    pub(super) fn release(&mut self, key: &Bytes, lock: &Lock, commit_ts: u64) {
        if !lock.is_shared {
            return self.unlock(key, commit_ts);
        }
        self.weigh(key, 0);
        self.edits.push(Edit::Unshare(key.clone(), lock.start_ts));
    }

    pub(super) fn put_record(&mut self, key: &[u8], record: Record) {
        self.weigh(key, record.value().map_or(0, inline_bytes));
        self.edits.push(Edit::Record(detach(key), record));
    }

    /// A long value goes through Raft once, at prewrite.
    pub(super) fn weigh_value(&mut self, key: &[u8], value: &[u8]) {
        if value.len() > SHORT_VALUE_BYTES {
            self.weigh(key, value.len());
        }
    }

    fn weigh(&mut self, key: &[u8], payload_bytes: usize) {
        self.entry_bytes += encoded_len(key.len()) + payload_bytes + EDIT_OVERHEAD_BYTES;
    }

    /// Bars the transaction from `key`, without disturbing a commit that has the same timestamp.
    pub(super) fn put_rollback(&mut self, key: &[u8], start_ts: u64, protected: bool) {
        let record = match self.history(key).at(start_ts) {
            Some(_) if !protected => return,
            Some(commit) => Record { covers_rollback: true, ..commit.clone() },
            None => {
                let kind = Kind::Rollback { protected };
                Record { kind, start_ts, commit_ts: start_ts, covers_rollback: false }
            }
        };
        self.put_record(key, record);
    }

    /// Drops the unprotected rollback just below `start_ts`, whose work the newer one now does.
    pub(super) fn collapse_rollback(&mut self, key: &Bytes, start_ts: u64) {
        if let Some(record) = self.history(key).newest_until(start_ts)
            && matches!(record.kind, Kind::Rollback { protected: false })
        {
            self.weigh(key, 0);
            self.edits.push(Edit::Forget(key.clone(), record.commit_ts));
        }
    }

    /// Writes a protected rollback where the transaction has no lock. If another's async commit
    /// could still land on that timestamp, its lock is told to carry the rollback along.
    pub(super) fn bar(&mut self, key: &[u8], start_ts: u64) {
        if let Some(other) = self.engine.lock(key)
            && other.start_ts != start_ts
            && other.async_commit
            && other.min_commit_ts <= start_ts
        {
            let mut other = other.clone();
            other.rollbacks.push(start_ts);
            self.put_lock(key, other);
        }
        self.put_rollback(key, start_ts, true);
    }

    /// Undoes a lock. Only a primary's rollback is protected, as only it decides the outcome.
    pub(super) fn roll_back_lock(&mut self, key: &Bytes, lock: &Lock) {
        if self.history(key).fate(lock.start_ts).is_none() {
            self.put_rollback(key, lock.start_ts, lock.primary == key);
            self.collapse_rollback(key, lock.start_ts);
        }
        self.release(key, lock, 0);
    }
}
