//! The records that have changed since a checkpoint began.
//!
//! They are in a sharded hash table, so commits update it side by side, and a record takes the same
//! room however often it is overwritten. A replaced version moves to its shard's *history*, and stays
//! only while some view may read it. For scans there is a sorted index of the keys, into which new
//! ones are put in batches.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::{Mutex, RwLock};
use rutile_kv::Key;

use crate::Sequence;

const SHARDS: usize = 32;
/// About what a record takes beyond its bytes, in the hash table and the index.
const RECORD_OVERHEAD_BYTES: u64 = 160;
/// Sorting this many new keys into the index takes about 0.1 ms, for which scans wait.
const SORTED_AT_ONCE: usize = 256;
const MAX_KEYS_FETCHED: usize = 512;

pub struct Memtable {
    /// It holds the commits after this one.
    pub start: Sequence,
    shards: [LockedShard; SHARDS],
    hasher: RandomState,
    /// Keys that are not in `sorted` yet.
    unsorted: Mutex<Vec<SortKey>>,
    sorted: RwLock<BTreeSet<SortKey>>,
    pub totals: Totals,
}

/// Aligned, so that the locks of two shards share no cache line.
#[derive(Default)]
#[repr(align(64))]
struct LockedShard(Mutex<Shard>);

#[derive(Default)]
pub struct Totals {
    pub records: AtomicU64,
    pub memory_bytes: AtomicU64,
    /// The length of its commits in the log, plus an allowance for the work of replaying them.
    pub log_bytes: AtomicU64,
    /// An estimate of the data in the tables that its deletions remove.
    pub freed_bytes: AtomicU64,
    /// Its deletions, each time that a scan has stepped over one.
    pub skipped: AtomicU64,
}

#[derive(Default)]
struct Shard {
    records: HashTable<Record>,
    /// In about the order in which they were replaced.
    history: VecDeque<Replaced>,
    /// How many versions have left the history.
    forgotten: u64,
}

struct Record {
    hash: u32,
    key_len: u16,
    /// No older layer has a value for it, so its deletion need not be written down.
    is_new: bool,
    latest: Version,
}

struct Version {
    sequence: Sequence,
    /// The position in the history, counted from 1, of the version before. It is 0 if there is none.
    previous: u64,
    /// The key and then the value. A deletion has no value.
    bytes: Box<[u8]>,
}

struct Replaced {
    by: Sequence,
    version: Version,
}

/// Most comparisons end with the first 16 bytes, which are kept as numbers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    head: [u64; 2],
    key: Key,
}

impl SortKey {
    fn new(key: &[u8]) -> Self {
        let (mut head, len) = ([0; 16], key.len().min(16));
        head[..len].copy_from_slice(&key[..len]);
        let head = u128::from_be_bytes(head);
        Self { head: [(head >> 64) as u64, head as u64], key: Key::from_slice(key) }
    }
}

impl Record {
    fn key(&self) -> &[u8] {
        &self.latest.bytes[..self.key_len.into()]
    }
}

impl Version {
    fn value(&self, key: &[u8]) -> Option<&[u8]> {
        Some(&self.bytes[key.len()..]).filter(|value| !value.is_empty())
    }

    fn memory_bytes(&self) -> u64 {
        (self.bytes.len() + size_of::<Replaced>()) as u64
    }
}

/// Repeats a hash in both halves, since the table takes bits from both ends.
pub fn widened(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Shard {
    fn find(&self, hash: u32, key: &[u8]) -> Option<&Record> {
        self.records.find(widened(hash), |record| record.hash == hash && record.key() == key)
    }
}

impl Memtable {
    pub fn new(start: Sequence) -> Self {
        Self {
            start,
            shards: Default::default(),
            hasher: RandomState::default(),
            unsorted: Mutex::default(),
            sorted: RwLock::default(),
            totals: Totals::default(),
        }
    }

    /// Starts to apply commit `sequence`. No view older than `oldest_view` may read this memtable.
    pub fn begin_update(&self, sequence: Sequence, oldest_view: Sequence) -> Update<'_> {
        let new_keys = Vec::new();
        Update { memtable: self, sequence, oldest_view, new_keys, added: 0, removed: 0 }
    }

    /// The record as of `sequence`, if it had changed by then.
    pub fn get(&self, key: &[u8], sequence: Sequence) -> Option<Option<Bytes>> {
        self.read(key, sequence, |_, value| value.map(Bytes::copy_from_slice))
    }

    /// Shows `look` the record as of `sequence`, and the commit that wrote it.
    pub fn read<T>(
        &self,
        key: &[u8],
        sequence: Sequence,
        look: impl FnOnce(Sequence, Option<&[u8]>) -> T,
    ) -> Option<T> {
        // The history keeps nothing for such a view.
        if sequence <= self.start {
            return None;
        }
        let (shard, hash) = self.locate(key);
        let mut version = &shard.find(hash, key)?.latest;
        while version.sequence > sequence {
            let position = version.previous.checked_sub(1)?;
            version = &shard.history[(position - shard.forgotten) as usize].version;
        }
        Some(look(version.sequence, version.value(key)))
    }

    /// The records in a range that had changed by `sequence`, deletions included.
    pub fn range<'a>(
        &'a self,
        start: &[u8],
        end: &[u8],
        sequence: Sequence,
    ) -> impl Iterator<Item = (Key, Option<Bytes>)> + use<'a> {
        self.keys(start, end).filter_map(move |key| {
            let value = self.get(&key, sequence)?;
            Some((key, value))
        })
    }

    /// Shows `write` the latest version of each record, in key order, but for deletions of records
    /// that no older layer has.
    pub fn for_each_change<E>(
        &self,
        mut write: impl FnMut(&[u8], Option<&[u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut value = Vec::new();
        for key in self.keys(&[], &crate::LAST_KEY) {
            let (shard, hash) = self.locate(&key);
            let Some(record) = shard.find(hash, &key) else { continue };
            let is_new = record.is_new;
            // Copied, so that readers of the shard do not wait for the disk.
            value.clear();
            value.extend_from_slice(record.latest.value(&key).unwrap_or_default());
            drop(shard);
            if !(is_new && value.is_empty()) {
                write(&key, Some(&value[..]).filter(|value| !value.is_empty()))?;
            }
        }
        Ok(())
    }

    /// Keeps down the number of keys that the next scan has to sort first.
    pub fn sort_if_due(&self) {
        if self.unsorted.lock().len() >= SORTED_AT_ONCE {
            self.sort();
        }
    }

    fn sort(&self) {
        // The index is locked first, so that whoever finds no unsorted keys finds them all in it.
        let mut sorted = self.sorted.write();
        let mut keys = std::mem::take(&mut *self.unsorted.lock());
        keys.sort_unstable();
        sorted.extend(keys);
    }

    /// Fetches keys in ever larger batches, since most scans want only a few.
    fn keys<'a>(&'a self, start: &[u8], end: &[u8]) -> impl Iterator<Item = Key> + use<'a> {
        if !self.unsorted.lock().is_empty() {
            self.sort();
        }
        let end = SortKey::new(end);
        let mut from = Some(Bound::Included(SortKey::new(start)));
        let mut wanted = 4;
        let fetch = move || {
            let sorted = self.sorted.read();
            let after = sorted.range((from.take()?, Bound::Unbounded));
            let keys = after.take_while(|key| **key < end).take(wanted);
            let keys = Vec::from_iter(keys.map(|key| Key::from_slice(&key.key)));
            from = keys.get(wanted - 1).map(|last| Bound::Excluded(SortKey::new(last)));
            wanted = (wanted * 4).min(MAX_KEYS_FETCHED);
            Some(keys)
        };
        std::iter::from_fn(fetch).flatten()
    }

    fn locate(&self, key: &[u8]) -> (parking_lot::MutexGuard<'_, Shard>, u32) {
        let hash = self.hasher.hash_one(key);
        (self.shards[(hash >> 32) as usize % SHARDS].0.lock(), hash as u32)
    }
}

/// One commit's changes. Scans see its new keys once it has been dropped.
pub struct Update<'a> {
    memtable: &'a Memtable,
    sequence: Sequence,
    oldest_view: Sequence,
    new_keys: Vec<SortKey>,
    added: u64,
    removed: u64,
}

impl Update<'_> {
    /// `was_absent` says that the record is known not to have existed just before. `look` is shown
    /// the version that is replaced, if this memtable has one. Returns whether an older layer may
    /// have the record.
    pub fn put(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        was_absent: bool,
        look: impl FnOnce(Option<(Sequence, &[u8])>),
    ) -> bool {
        let bytes = [key, value.unwrap_or_default()].concat().into_boxed_slice();
        let mut new = Version { sequence: self.sequence, previous: 0, bytes };
        self.added += new.memory_bytes();
        let (mut shard, hash) = self.memtable.locate(key);
        let Shard { records, history, forgotten } = &mut *shard;
        while let Some(old) = history.front().filter(|old| old.by <= self.oldest_view) {
            self.removed += old.version.memory_bytes();
            history.pop_front();
            *forgotten += 1;
        }
        let is_it = |record: &Record| record.hash == hash && record.key() == key;
        let Some(record) = records.find_mut(widened(hash), is_it) else {
            let record =
                Record { hash, key_len: key.len() as u16, is_new: was_absent, latest: new };
            records.insert_unique(widened(hash), record, |record| widened(record.hash));
            drop(shard);
            self.new_keys.push(SortKey::new(key));
            self.added += RECORD_OVERHEAD_BYTES - size_of::<Replaced>() as u64;
            self.added += if key.len() > Key::new().inline_size() { key.len() as u64 } else { 0 };
            look(None);
            return !was_absent;
        };
        look(record.latest.value(key).map(|value| (record.latest.sequence, value)));
        new.previous = *forgotten + history.len() as u64 + 1;
        let version = std::mem::replace(&mut record.latest, new);
        history.push_back(Replaced { by: self.sequence, version });
        !record.is_new
    }
}

impl Drop for Update<'_> {
    fn drop(&mut self) {
        let totals = &self.memtable.totals;
        totals.memory_bytes.fetch_add(self.added.wrapping_sub(self.removed), Relaxed);
        if !self.new_keys.is_empty() {
            totals.records.fetch_add(self.new_keys.len() as u64, Relaxed);
            self.memtable.unsorted.lock().append(&mut self.new_keys);
        }
    }
}
