//! Spares an import the reads of records that cannot exist.
//!
//! An import looks only at keys and objects that it has made itself, and nearly always to find that
//! a name is new. A Bloom filter of what it has written answers that from memory, and a repeated
//! name is still found. As the filter fills, more reads reach the store.

use std::hash::BuildHasher;
use std::time::Duration;

use bytes::Bytes;
use foldhash::quality::RandomState;
use rutile_kv::{Key, Record, Result, Snapshot, WriteBatch};

use crate::encoding::layout::{self, META_TAG, OBJECT_TAG};

/// 64 MiB. At 50 million records, 2 reads in 100 get through.
const WORDS: usize = 8 << 20;
const BITS_PER_KEY: u32 = 4;

/// All of a key's bits are in one word, so that it costs one miss of the processor's cache.
pub struct WrittenKeys {
    words: Vec<u64>,
    hasher: RandomState,
}

fn belongs_to_a_key(record: &[u8]) -> bool {
    matches!(layout::tag_of(record), Some(META_TAG | OBJECT_TAG))
}

impl WrittenKeys {
    pub fn new() -> Self {
        Self { words: vec![0; WORDS], hasher: RandomState::default() }
    }

    pub fn note(&mut self, batch: &WriteBatch) {
        for (key, _) in batch.writes.iter().filter(|(key, _)| belongs_to_a_key(key)) {
            let (index, bits) = self.place_of(key);
            self.words[index] |= bits;
        }
    }

    fn passes(&self, key: &[u8]) -> bool {
        let (index, bits) = self.place_of(key);
        !belongs_to_a_key(key) || self.words[index] & bits == bits
    }

    fn place_of(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        let bits = (0..BITS_PER_KEY).fold(0, |bits, n| bits | 1 << (hash >> (6 * n) & 63));
        ((hash >> 32) as usize % WORDS, bits)
    }
}

/// A snapshot behind a Bloom filter, if there is one.
pub struct FilteredSnapshot<'a>(pub &'a dyn Snapshot, pub Option<&'a WrittenKeys>);

impl FilteredSnapshot<'_> {
    fn passes(&self, key: &[u8]) -> bool {
        self.1.is_none_or(|filter| filter.passes(key))
    }
}

impl Snapshot for FilteredSnapshot<'_> {
    fn now_ms(&self) -> u64 {
        self.0.now_ms()
    }

    fn shared_time(&self) -> Duration {
        self.0.shared_time()
    }

    fn timestamp(&self) -> Option<u64> {
        self.0.timestamp()
    }

    fn round_trip_micros(&self) -> u64 {
        self.0.round_trip_micros()
    }

    fn is_partitioned(&self) -> bool {
        self.0.is_partitioned()
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if self.passes(key) { self.0.get(key) } else { Ok(None) }
    }

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        let (indexes, asked): (Vec<_>, Vec<_>) =
            keys.iter().cloned().enumerate().filter(|(_, key)| self.passes(key)).unzip();
        let mut values = vec![None; keys.len()];
        if !asked.is_empty() {
            for (index, value) in indexes.into_iter().zip(self.0.get_many(&asked)?) {
                values[index] = value;
            }
        }
        Ok(values)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        self.0.scan(start, end, limit)
    }
}
