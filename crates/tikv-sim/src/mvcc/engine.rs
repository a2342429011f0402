//! The data of the whole cluster, held once: regions and replicas are only views of it.
//!
//! No operation walks more than the range it is given, and collection visits only keys that have
//! something to drop.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use bytes::Bytes;

use super::record::{History, Lock, Record};
use super::txn::Edit;

/// What a record weighs besides its key and value, for deciding on splits.
const RECORD_OVERHEAD_BYTES: usize = 24;

/// The keys from `start` up to but not including `end`. An empty `end` is open.
#[derive(Clone, Default)]
pub struct Span {
    pub start: Bytes,
    pub end: Bytes,
}

impl Span {
    pub fn contains(&self, key: &[u8]) -> bool {
        *key >= *self.start && (self.end.is_empty() || *key < *self.end)
    }

    /// The part of this span that lies in `[start, end)`, which may be nothing.
    pub fn narrow(&self, start: &Bytes, end: &Bytes) -> Self {
        let start = start.max(&self.start).clone();
        let end = [end, &self.end].into_iter().filter(|end| !end.is_empty()).min();
        Self { end: end.map(|end| end.max(&start).clone()).unwrap_or_default(), start }
    }

    fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        let end = if self.end.is_empty() { Bound::Unbounded } else { Bound::Excluded(&*self.end) };
        (Bound::Included(&self.start), end)
    }
}

/// How much the cluster holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    /// Keys with any record, deleted ones included until they are collected.
    pub keys: usize,
    /// Records of all kinds: values, deletions, committed locks and rollbacks.
    pub versions: usize,
    /// Locks not yet committed or rolled back.
    pub locks: usize,
}

#[derive(Default)]
pub struct Engine {
    locks: BTreeMap<Bytes, Lock>,
    /// The holders of each shared lock. Such a key is not in `locks`.
    shared: BTreeMap<Bytes, Vec<Lock>>,
    /// What clients of the raw API have stored.
    raw_keys: BTreeSet<Bytes>,
    histories: BTreeMap<Bytes, History>,
    versions: usize,
    /// Keys that will have garbage once the safe point reaches the timestamp.
    collectable: BTreeMap<u64, Vec<Bytes>>,
}

impl Engine {
    pub fn contents(&self) -> Contents {
        let locks = self.locks.len() + self.shared.values().map(Vec::len).sum::<usize>();
        Contents { keys: self.histories.len(), versions: self.versions, locks }
    }

    pub(super) fn lock(&self, key: &[u8]) -> Option<&Lock> {
        self.locks.get(key)
    }

    pub(super) fn holders(&self, key: &[u8]) -> &[Lock] {
        self.shared.get(key).map_or(&[], Vec::as_slice)
    }

    pub(super) fn shared_locks(&self, span: &Span) -> impl Iterator<Item = (&Bytes, &Vec<Lock>)> {
        self.shared.range::<[u8], _>(span.bounds())
    }

    /// Every transaction's lock in `span`, shared or not, in no particular order.
    pub(super) fn all_locks(&self, span: &Span) -> impl Iterator<Item = (&Bytes, &Lock)> {
        let shared = self.shared_locks(span);
        let shared = shared.flat_map(|(key, holders)| holders.iter().map(move |lock| (key, lock)));
        self.locks(span).chain(shared)
    }

    pub(super) fn raw_keys(&self, span: &Span) -> impl Iterator<Item = &Bytes> {
        self.raw_keys.range::<[u8], _>(span.bounds())
    }

    pub fn put_raw(&mut self, key: Bytes) {
        self.raw_keys.insert(key);
    }

    pub(super) fn history(&self, key: &[u8]) -> &History {
        self.histories.get(key).unwrap_or(History::EMPTY)
    }

    pub(super) fn locks(&self, span: &Span) -> impl DoubleEndedIterator<Item = (&Bytes, &Lock)> {
        self.locks.range::<[u8], _>(span.bounds())
    }

    pub(super) fn histories(
        &self,
        span: &Span,
    ) -> impl DoubleEndedIterator<Item = (&Bytes, &History)> {
        self.histories.range::<[u8], _>(span.bounds())
    }

    pub fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::Lock(key, lock) if lock.is_shared => {
                let holders = self.shared.entry(key).or_default();
                holders.retain(|holder| holder.start_ts != lock.start_ts);
                holders.push(lock);
            }
            Edit::Unshare(key, start_ts) => {
                let holders = self.shared.entry(key.clone()).or_default();
                holders.retain(|holder| holder.start_ts != start_ts);
                if holders.is_empty() {
                    self.shared.remove(&key);
                }
            }
            Edit::Lock(key, lock) => {
                self.locks.insert(key, lock);
            }
            Edit::Unlock { key, .. } => {
                self.locks.remove(&key);
            }
            Edit::Record(key, record) => self.insert(key, record),
            Edit::Forget(key, commit_ts) => self.shrink(&key, |history| history.remove(commit_ts)),
        }
    }

    fn insert(&mut self, key: Bytes, record: Record) {
        let history = self.histories.entry(key.clone()).or_default();
        let before = history.len();
        if before > 0 || record.value().is_none() {
            self.collectable.entry(record.commit_ts).or_default().push(key);
        }
        history.insert(record);
        self.versions += history.len() - before;
    }

    fn shrink(&mut self, key: &[u8], drop_records: impl FnOnce(&mut History)) {
        let Some(history) = self.histories.get_mut(key) else { return };
        let before = history.len();
        drop_records(history);
        self.versions -= before - history.len();
        if history.len() == 0 {
            self.histories.remove(key);
        }
    }

    /// Drops old versions at once. TiKV takes its time, but may be this quick.
    pub fn collect(&mut self, safe_point: u64) {
        while let Some(due) = self.collectable.first_entry().filter(|due| *due.key() <= safe_point)
        {
            for key in due.remove() {
                self.shrink(&key, |history| history.collect(safe_point));
            }
        }
    }

    pub fn destroy(&mut self, span: &Span) {
        self.locks.retain(|key, _| !span.contains(key));
        self.shared.retain(|key, _| !span.contains(key));
        let keys: Vec<_> = self.histories(span).map(|(key, _)| key.clone()).collect();
        for key in keys {
            self.shrink(&key, |history| *history = History::default());
        }
    }

    /// Pessimistic locks live only in the leader's memory, and go with it.
    pub fn lose_pessimistic_locks(&mut self, span: &Span) {
        let lost: Vec<_> = self
            .locks(span)
            .filter(|(_, lock)| lock.is_pessimistic())
            .map(|(key, _)| key.clone())
            .collect();
        for key in lost {
            self.locks.remove(&key);
        }
    }

    /// The keys that cut `span` into pieces of about `piece_bytes`.
    pub fn split_keys(&self, span: &Span, piece_bytes: usize) -> Vec<Bytes> {
        let mut keys = Vec::new();
        let mut bytes = 0;
        for (key, history) in self.histories(span) {
            if bytes >= piece_bytes {
                keys.push(key.clone());
                bytes = 0;
            }
            bytes += history.len() * (key.len() + RECORD_OVERHEAD_BYTES) + history.value_bytes();
        }
        keys
    }
}
