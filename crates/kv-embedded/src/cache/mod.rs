//! Recently used records as the tables have them, absent ones included. A read asks the memtables
//! first, so commits need not come here.
//!
//! Every change to the tables passes through here at its checkpoint, before its memtable is given up. An entry
//! carries a sequence number since which it has not changed in the tables, and serves any view at least
//! that new. A reader may add what it found on disk only if no change that it cannot see has been
//! left out of the shard.
//!
//! A shard that has an entry for every record that exists is *complete*: what it lacks is absent,
//! and the disk need not be asked. That lasts from the start for as long as the data fits.

mod log;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;

use bytes::Bytes;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::Mutex;

use self::log::{Entry, Log, Place, Value};
use crate::Sequence;
use crate::memtable::widened;
use rutile_kv::{Record, Result};

const SHARDS: u64 = 32;
/// Larger values are pieces of large strings, which would crowd out many small records.
pub const MAX_CACHED_VALUE_BYTES: usize = 8 << 10;

pub struct Cache {
    shards: Vec<Mutex<Shard>>,
    hasher: RandomState,
}

struct Slot {
    hash: u32,
    place: Place,
}

struct Shard {
    index: HashTable<Slot>,
    log: Log,
    hasher: RandomState,
    capacity_bytes: usize,
    /// The size of the entries whose records exist.
    live_bytes: usize,
    /// No record that the shard lacks has changed in the tables after this.
    floor: Sequence,
    is_complete: bool,
}

impl Cache {
    pub fn new(capacity_bytes: u64) -> Self {
        let (hasher, capacity_bytes) = (RandomState::default(), (capacity_bytes / SHARDS) as usize);
        let shard = |_| {
            let (index, log, hasher) = (HashTable::new(), Log::new(capacity_bytes), hasher.clone());
            Mutex::new(Shard {
                index,
                log,
                hasher,
                capacity_bytes,
                live_bytes: 0,
                floor: 0,
                is_complete: false,
            })
        };
        Self { shards: (0..SHARDS).map(shard).collect(), hasher }
    }

    pub fn resize(&self, capacity_bytes: u64) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.capacity_bytes = (capacity_bytes / SHARDS) as usize;
            // The index counts towards the capacity, and does not shrink by itself.
            while shard.log.bytes() + shard.index.allocation_size() > shard.capacity_bytes
                && shard.log.segments() > 1
            {
                shard.evict(false);
                shard.index.shrink_to_fit(|slot| widened(slot.hash));
            }
        }
    }

    /// Takes in every record of a store that nobody is using yet.
    pub fn load(&self, mut all: impl Iterator<Item = Result<Record>>) {
        self.shards.iter().for_each(|shard| shard.lock().is_complete = true);
        let fits = all.all(|record| {
            let Ok((key, value)) = record else { return false };
            let (mut shard, hash) = self.locate(&key);
            shard.put(hash, &key, cacheable(Some(&value)), 0);
            shard.is_complete
        });
        self.shards.iter().for_each(|shard| shard.lock().is_complete = fits);
    }

    /// Looks at one shard only, since they fill evenly.
    pub fn seems_complete(&self) -> bool {
        self.shards[0].lock().is_complete
    }

    /// The record as of `sequence`, if that is known.
    pub fn get(&self, key: &[u8], sequence: Sequence) -> Option<Option<Bytes>> {
        let (mut shard, hash) = self.locate(key);
        let Some(place) = shard.find(hash, key) else {
            return (shard.is_complete && shard.floor <= sequence).then_some(None);
        };
        shard.log.mark_used(place);
        let entry = shard.log.entry(place);
        match entry.value {
            _ if entry.since > sequence => None,
            Value::Absent => Some(None),
            Value::Bytes(bytes) => Some(Some(Bytes::copy_from_slice(bytes))),
            Value::OnDisk => None,
        }
    }

    /// Offers what a view at `sequence` read from disk.
    pub fn fill(&self, key: &[u8], value: &Option<Bytes>, sequence: Sequence) {
        let ((mut shard, hash), value) = (self.locate(key), cacheable(value.as_deref()));
        let since = shard.floor;
        if since <= sequence && !matches!(value, Value::OnDisk) && shard.find(hash, key).is_none() {
            shard.put(hash, key, value, since);
        }
    }

    /// Whether the latest tables are known to lack the record.
    pub fn knows_absent(&self, key: &[u8]) -> bool {
        let (shard, hash) = self.locate(key);
        let is_absent = |place| matches!(shard.log.entry(place).value, Value::Absent);
        shard.find(hash, key).map_or(shard.is_complete, is_absent)
    }

    /// Hears of a change from the checkpoint at `since`. Once the data has outgrown the cache, only
    /// records that are here already are kept, or each checkpoint would push out what readers use.
    pub fn write(&self, key: &[u8], value: Option<&[u8]>, since: Sequence) {
        let (mut shard, hash) = self.locate(key);
        match shard.is_complete || shard.find(hash, key).is_some() {
            true => shard.put(hash, key, cacheable(value), since),
            false => shard.floor = shard.floor.max(since),
        }
    }

    fn locate(&self, key: &[u8]) -> (parking_lot::MutexGuard<'_, Shard>, u32) {
        let hash = self.hasher.hash_one(key);
        (self.shards[((hash >> 32) % SHARDS) as usize].lock(), hash as u32)
    }
}

fn cacheable(value: Option<&[u8]>) -> Value<'_> {
    match value {
        None => Value::Absent,
        Some(bytes) if bytes.len() > MAX_CACHED_VALUE_BYTES => Value::OnDisk,
        Some(bytes) => Value::Bytes(bytes),
    }
}

impl Shard {
    fn find(&self, hash: u32, key: &[u8]) -> Option<Place> {
        let is_it = |slot: &Slot| slot.hash == hash && self.log.entry(slot.place).key == key;
        self.index.find(widened(hash), is_it).map(|slot| slot.place)
    }

    fn put(&mut self, hash: u32, key: &[u8], value: Value, since: Sequence) {
        let Self { index, log, .. } = self;
        let entry = Entry { key, value, since };
        self.live_bytes += entry.live_bytes();
        match index
            .find_mut(widened(hash), |slot| slot.hash == hash && log.entry(slot.place).key == key)
        {
            Some(slot) => {
                self.live_bytes -= log.entry(slot.place).live_bytes();
                slot.place = log.replace(slot.place, entry);
            }
            None => {
                let slot = Slot { hash, place: log.append(entry) };
                index.insert_unique(widened(hash), slot, |slot| widened(slot.hash));
            }
        }
        let mut second_chances = self.log.segments();
        while self.log.bytes() + self.index.allocation_size() > self.capacity_bytes
            && self.log.segments() > 1
        {
            self.evict(second_chances > 0);
            second_chances = second_chances.saturating_sub(1);
        }
    }

    /// Empties the oldest segment. If `may_keep`, entries that were read since they were put there
    /// are copied to the newest. So are all existing records, while the shard is complete and under
    /// half full.
    fn evict(&mut self, may_keep: bool) {
        let is_roomy = self.is_complete && self.live_bytes < self.capacity_bytes / 2;
        let segment = self.log.take_oldest();
        for (place, entry, was_used) in segment.entries() {
            let hash = widened(self.hasher.hash_one(entry.key) as u32);
            let Ok(mut slot) = self.index.find_entry(hash, |slot| slot.place == place) else {
                continue;
            };
            let exists = !matches!(entry.value, Value::Absent);
            if may_keep && (was_used || is_roomy && exists) {
                slot.get_mut().place = self.log.append(entry);
                continue;
            }
            slot.remove();
            self.floor = self.floor.max(entry.since);
            self.live_bytes -= entry.live_bytes();
            self.is_complete &= !exists;
        }
        self.log.recycle(segment);
    }
}
