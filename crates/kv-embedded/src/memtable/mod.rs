//! The records that have changed since a checkpoint began.
//!
//! They are in a sharded hash table, so commits update it side by side, and a record takes the same
//! room however often it is overwritten. A replaced version moves to its shard's *history*, and stays
//! only while some view may read it. For scans there is an [`Index`] of the keys.

mod index;

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::RwLock;
use rutile_kv::Key;

use self::index::{Index, SortKey};
use crate::Sequence;

const SHARDS: usize = 32;
/// About what a record takes beyond its bytes, in the hash table and the index.
const RECORD_OVERHEAD_BYTES: u64 = 160;
/// From this length on a value is shared with its writer and its readers, and not copied.
const MIN_SHARED_BYTES: usize = 256;
/// About what such a value takes beyond its bytes.
const SHARING_BYTES: usize = 112;

pub struct Memtable {
    /// It holds the commits after this one.
    pub start: Sequence,
    shards: [LockedShard; SHARDS],
    hasher: RandomState,
    pub index: Index,
    pub totals: Totals,
}

/// Aligned, so that the locks of two shards share no cache line.
#[derive(Default)]
#[repr(align(64))]
struct LockedShard(RwLock<Shard>);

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
    content: Content,
}

enum Content {
    /// The key and then the value. A deletion has no value.
    Packed(Box<[u8]>),
    Shared(Box<(Key, Bytes)>),
}

struct Replaced {
    by: Sequence,
    version: Version,
}

impl Record {
    fn key(&self) -> &[u8] {
        match &self.latest.content {
            Content::Packed(bytes) => &bytes[..self.key_len.into()],
            Content::Shared(record) => &record.0,
        }
    }
}

impl Content {
    fn new(key: &[u8], value: Option<Bytes>) -> Self {
        match value {
            Some(value) if value.len() >= MIN_SHARED_BYTES => {
                // A slice must not keep a larger buffer alive. This copies only if it would.
                let value = Vec::from(value).into_boxed_slice().into();
                Self::Shared(Box::new((Key::from_slice(key), value)))
            }
            value => Self::Packed([key, value.as_deref().unwrap_or_default()].concat().into()),
        }
    }

    fn value(&self, key: &[u8]) -> Option<&[u8]> {
        match self {
            Self::Packed(bytes) => Some(&bytes[key.len()..]).filter(|value| !value.is_empty()),
            Self::Shared(record) => Some(&record.1),
        }
    }

    fn owned_value(&self, key: &[u8]) -> Option<Bytes> {
        match self {
            Self::Packed(_) => self.value(key).map(Bytes::copy_from_slice),
            Self::Shared(record) => Some(record.1.clone()),
        }
    }
}

impl Version {
    fn memory_bytes(&self) -> u64 {
        let content = match &self.content {
            Content::Packed(bytes) => bytes.len(),
            Content::Shared(record) => record.0.len() + record.1.len() + SHARING_BYTES,
        };
        (content + size_of::<Replaced>()) as u64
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
            index: Index::default(),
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
        self.with_version(key, sequence, |version| version.content.owned_value(key))
    }

    /// Shows `look` the record as of `sequence`, and the commit that wrote it.
    pub fn read<T>(
        &self,
        key: &[u8],
        sequence: Sequence,
        look: impl FnOnce(Sequence, Option<&[u8]>) -> T,
    ) -> Option<T> {
        self.with_version(key, sequence, |it| look(it.sequence, it.content.value(key)))
    }

    fn with_version<T>(
        &self,
        key: &[u8],
        sequence: Sequence,
        look: impl FnOnce(&Version) -> T,
    ) -> Option<T> {
        // The history keeps nothing for such a view.
        if sequence <= self.start {
            return None;
        }
        let (shard, hash) = self.locate(key);
        let shard = shard.read();
        let mut version = &shard.find(hash, key)?.latest;
        while version.sequence > sequence {
            let position = version.previous.checked_sub(1)?;
            version = &shard.history[(position - shard.forgotten) as usize].version;
        }
        Some(look(version))
    }

    /// The records in a range that had changed by `sequence`, deletions included.
    pub fn range<'a>(
        &'a self,
        start: &[u8],
        end: &[u8],
        sequence: Sequence,
    ) -> impl Iterator<Item = (Key, Option<Bytes>)> + use<'a> {
        self.index.keys(start, end).filter_map(move |key| {
            let value = self.get(&key, sequence)?;
            Some((key, value))
        })
    }

    /// Shows `write` the latest version of each record, in key order, but for deletions of records
    /// that no older layer has. It is for a frozen memtable, since it keeps writers out.
    pub fn for_each_change<E>(
        &self,
        mut write: impl FnMut(&[u8], Option<&[u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        // Sorting the records afresh misses the processor's cache less than looking each key up.
        let shards = Vec::from_iter(self.shards.iter().map(|shard| shard.0.read()));
        let mut changes = Vec::with_capacity(self.totals.records.load(Relaxed) as usize);
        for record in shards.iter().flat_map(|shard| &shard.records) {
            let key = record.key();
            let value = record.latest.content.value(key);
            if !(record.is_new && value.is_none()) {
                changes.push((index::head_of(key), key, value));
            }
        }
        changes.sort_unstable();
        changes.into_iter().try_for_each(|(_, key, value)| write(key, value))
    }

    fn locate(&self, key: &[u8]) -> (&RwLock<Shard>, u32) {
        let hash = self.hasher.hash_one(key);
        (&self.shards[(hash >> 32) as usize % SHARDS].0, hash as u32)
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
    /// `is_absent_below` is asked, of a record that this memtable lacks, whether the older layers are
    /// known to lack it too. `look` is shown the new value, and the version that it replaces if this
    /// memtable has one. Returns whether an older layer may have the record.
    pub fn put(
        &mut self,
        key: &[u8],
        value: Option<Bytes>,
        is_absent_below: impl FnOnce() -> bool,
        look: impl FnOnce(Option<&[u8]>, Option<(Sequence, &[u8])>),
    ) -> bool {
        let mut new =
            Version { sequence: self.sequence, previous: 0, content: Content::new(key, value) };
        self.added += new.memory_bytes();
        let (shard, hash) = self.memtable.locate(key);
        let mut shard = shard.write();
        let Shard { records, history, forgotten } = &mut *shard;
        while let Some(old) = history.front().filter(|old| old.by <= self.oldest_view) {
            self.removed += old.version.memory_bytes();
            history.pop_front();
            *forgotten += 1;
        }
        let is_it = |record: &Record| record.hash == hash && record.key() == key;
        let Some(record) = records.find_mut(widened(hash), is_it) else {
            look(new.content.value(key), None);
            let is_new = is_absent_below();
            let record = Record { hash, key_len: key.len() as u16, is_new, latest: new };
            records.insert_unique(widened(hash), record, |record| widened(record.hash));
            drop(shard);
            self.new_keys.push(SortKey::new(key));
            self.added += RECORD_OVERHEAD_BYTES - size_of::<Replaced>() as u64;
            self.added += if key.len() > Key::new().inline_size() { key.len() as u64 } else { 0 };
            return !is_new;
        };
        let old = record.latest.content.value(key);
        look(new.content.value(key), old.map(|value| (record.latest.sequence, value)));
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
            self.memtable.index.add(std::mem::take(&mut self.new_keys));
        }
    }
}
