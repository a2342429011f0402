//! The latest values of recently used records, absent ones included.
//!
//! Every accepted write passes through here, so an entry is always its record's newest version.
//! It carries a sequence number since which it has not changed, and serves any view at least that
//! new. A reader may add what it found on disk only if no write that it cannot see has been
//! evicted from the shard.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::ledger::Sequence;
use crate::Key;

const SHARDS: u64 = 32;
/// Larger values are pieces of large strings, which would crowd out many small records.
const MAX_CACHED_VALUE_BYTES: usize = 8 << 10;
/// What an entry costs beyond its key and value: its slots in the cache's tables, and allocations.
const ENTRY_OVERHEAD_BYTES: usize = 176;

struct Entry {
    value: Option<Bytes>,
    since: Sequence,
}

#[derive(Clone)]
struct ByMemory;

impl quick_cache::Weighter<Key, Entry> for ByMemory {
    fn weight(&self, key: &Key, entry: &Entry) -> u64 {
        (ENTRY_OVERHEAD_BYTES + key.len() + entry.value.as_ref().map_or(0, Bytes::len)) as u64
    }
}

/// No record that the shard lacks has been written after this sequence number.
#[derive(Clone, Default)]
struct Floor(Arc<AtomicU64>);

impl Floor {
    fn raise(&self, to: Sequence) {
        self.0.fetch_max(to, Ordering::Relaxed);
    }
}

impl quick_cache::Lifecycle<Key, Entry> for Floor {
    type RequestState = ();

    fn begin_request(&self) {}

    fn on_evict(&self, (): &mut (), _: Key, entry: Entry) {
        self.raise(entry.since);
    }
}

struct Shard {
    entries: quick_cache::unsync::Cache<Key, Entry, ByMemory, RandomState, Floor>,
    floor: Floor,
}

pub struct Cache {
    shards: Vec<Mutex<Shard>>,
    hasher: RandomState,
}

impl Cache {
    pub fn new(capacity_bytes: u64) -> Self {
        let bytes = (capacity_bytes / SHARDS).max(1);
        let items = bytes as usize / (2 * ENTRY_OVERHEAD_BYTES) + 1;
        let shard = |_| {
            let (floor, hasher) = (Floor::default(), RandomState::default());
            let entries =
                quick_cache::unsync::Cache::with(items, bytes, ByMemory, hasher, floor.clone());
            Mutex::new(Shard { entries, floor })
        };
        Self { shards: (0..SHARDS).map(shard).collect(), hasher: RandomState::default() }
    }

    /// The record as of `sequence`, if that is known.
    pub fn get(&self, key: &[u8], sequence: Sequence) -> Option<Option<Bytes>> {
        let shard = self.shard(key).lock();
        let entry = shard.entries.get(key)?;
        (entry.since <= sequence).then(|| entry.value.clone())
    }

    /// Offers what a view at `sequence` read from disk.
    pub fn fill(&self, key: &[u8], value: &Option<Bytes>, sequence: Sequence) {
        let mut shard = self.shard(key).lock();
        let since = shard.floor.0.load(Ordering::Relaxed);
        if since <= sequence && is_cacheable(value) && !shard.entries.contains_key(key) {
            shard.entries.insert(Key::from_slice(key), Entry { value: value.clone(), since });
        }
    }

    pub fn write(&self, key: &[u8], value: &Option<Bytes>, since: Sequence) {
        let mut shard = self.shard(key).lock();
        if is_cacheable(value) {
            shard.entries.insert(Key::from_slice(key), Entry { value: value.clone(), since });
        } else {
            shard.entries.remove(key);
            shard.floor.raise(since);
        }
    }

    fn shard(&self, key: &[u8]) -> &Mutex<Shard> {
        &self.shards[((self.hasher.hash_one(key) >> 32) % SHARDS) as usize]
    }
}

fn is_cacheable(value: &Option<Bytes>) -> bool {
    value.as_ref().is_none_or(|value| value.len() <= MAX_CACHED_VALUE_BYTES)
}
