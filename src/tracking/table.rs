//! Which clients may have cached which keys.

use std::hash::BuildHasher;

use bytes::Bytes;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use smallvec::SmallVec;

/// A bound beside `tracking-table-max-keys`, since names can be long and clients many.
const MAX_BYTES: usize = 512 << 20;
/// What a key costs beyond its name and its clients.
const ENTRY_BYTES: usize = 80;
/// The time of each key's latest invalidation is kept in this many buckets. When two keys share a
/// bucket, a read of one may be invalidated needlessly.
const BUCKETS: usize = 1 << 16;

/// The ids of the clients that have read a key, in order.
pub type Readers = SmallVec<[u64; 2]>;

#[derive(Default)]
pub struct Table {
    /// As in Redis, a name stands for that key in all databases.
    keys: IndexMap<Bytes, Readers, RandomState>,
    items: usize,
    name_bytes: usize,
    /// When each bucket, and when the whole table, was last invalidated. Time is the count of
    /// invalidations.
    changed_at: Vec<u64>,
    cleared_at: u64,
}

impl Table {
    /// The keys, and the pairs of a key and a client.
    pub fn counts(&self) -> (usize, usize) {
        (self.keys.len(), self.items)
    }

    fn bucket(&self, key: &[u8]) -> usize {
        self.keys.hasher().hash_one(key) as usize % BUCKETS
    }

    /// Whether the key may have been invalidated after the count was `since`.
    pub fn has_changed(&self, key: &[u8], since: u64) -> bool {
        let changed_at = self.changed_at.get(self.bucket(key));
        self.cleared_at > since || changed_at.is_some_and(|at| *at > since)
    }

    /// Clients that have gone are dropped only when a key's list would grow.
    pub fn add(&mut self, key: &[u8], client: u64, is_tracking: impl Fn(u64) -> bool) {
        let index = self.keys.get_index_of(key).unwrap_or_else(|| {
            self.name_bytes += key.len();
            // Copied, since a word shares the memory of all that arrived with it.
            self.keys.insert_full(Bytes::copy_from_slice(key), Readers::new()).0
        });
        let readers = &mut self.keys[index];
        self.items -= readers.len();
        if readers.binary_search(&client).is_err() {
            if readers.len() == readers.capacity() {
                readers.retain(|reader| is_tracking(*reader));
            }
            readers.insert(readers.partition_point(|reader| *reader < client), client);
        }
        self.items += readers.len();
    }

    /// Notes that a key has changed at the count `now`, and returns those who have to be told.
    pub fn invalidate(&mut self, key: &[u8], now: u64) -> Readers {
        let bucket = self.bucket(key);
        self.changed_at.resize(BUCKETS, 0);
        self.changed_at[bucket] = now;
        let index = self.keys.get_index_of(key);
        index.and_then(|index| self.remove(index)).unwrap_or_default().1
    }

    /// Removes a key at random, if the table is too large. With `max_keys` 0 only its bytes count.
    pub fn evict(&mut self, max_keys: usize) -> Option<(Bytes, Readers)> {
        let (keys, items) = self.counts();
        let bytes = self.name_bytes + keys * ENTRY_BYTES + items * size_of::<u64>();
        let is_too_large = bytes > MAX_BYTES || (1..keys).contains(&max_keys);
        is_too_large.then(|| self.remove(rand::random_range(0..keys)))?
    }

    pub fn clear(&mut self, now: u64) {
        *self = Self { cleared_at: now, ..Self::default() };
    }

    fn remove(&mut self, index: usize) -> Option<(Bytes, Readers)> {
        let (key, readers) = self.keys.swap_remove_index(index)?;
        self.items -= readers.len();
        self.name_bytes -= key.len();
        Some((key, readers))
    }
}
