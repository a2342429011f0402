//! A write buffer over a snapshot, with an undo log and an account of the work done.
//!
//! However often a record changes, it is committed once. Where a read is a round trip, reads are remembered,
//! and can be *deferred*: a read that would cost a round trip fails instead and is noted, so that
//! the reads of many commands can be fetched together before they run again. A read that is likely
//! to find nothing can go on with that guess instead, and so note the reads that depend on it too.

use std::collections::BTreeSet;
use std::ops::Bound;

use bytes::Bytes;
use foldhash::HashMap;
use rutile_kv::{Key, Record, Snapshot, WriteBatch};

use crate::meter::Meter;
use crate::{Error, Result};

/// The most that one transaction writes. It leaves room for the longest key with the longest value.
pub const MAX_TRANSACTION_BYTES: usize = 2 << 30;
/// Remembered reads are dropped when they outgrow this.
const MAX_REMEMBERED_BYTES: usize = 64 << 20;
/// The most records asked of the store in one scan.
const MAX_SCAN_RECORDS: usize = 1024;
/// Bounds on the deferred scans that are fetched together, and on the records of each.
const MAX_DEFERRED_SCANS: usize = 128;
const MAX_DEFERRED_SCAN_RECORDS: usize = 64;
/// What a buffered record costs beyond its bytes.
const RECORD_OVERHEAD_BYTES: usize = 100;
/// A unit of work is one record touched, or this many bytes moved: about a microsecond.
const BYTES_PER_WORK: usize = 1024;

/// From this many keys in the read set on, repeats are dropped before the list grows.
const LARGE_READ_SET: usize = 1 << 14;

type Value = Option<Bytes>;

fn size(key: &[u8], value: &Value) -> usize {
    RECORD_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len)
}

fn value_bytes(value: &Value) -> usize {
    value.as_ref().map_or(0, Bytes::len)
}

#[allow(clippy::ptr_arg, reason = "the capacity counts")]
fn page_bytes(page: &Vec<Record>) -> usize {
    let spilled = |key: &Key| if key.spilled() { key.len() } else { 0 };
    let contents: usize = page.iter().map(|(key, value)| spilled(key) + value.len()).sum();
    contents + page.capacity() * size_of::<Record>()
}

/// The least key after `key`.
fn after(key: &[u8]) -> Key {
    key.iter().copied().chain([0]).collect()
}

struct Write {
    value: Value,
    /// The savepoint under which the record was last written.
    savepoint: u64,
}

#[derive(Clone, Copy, Default)]
struct Sizes {
    written_bytes: usize,
    freed_bytes: u64,
}

/// What has been read, where reading it again would cost a round trip.
#[derive(Default)]
struct ReadCache {
    values: HashMap<Key, Value>,
    scans: HashMap<(Key, Key, usize), Vec<Record>>,
    bytes: usize,
}

impl ReadCache {
    fn reserve_bytes(&mut self, bytes: usize) {
        if self.bytes > MAX_REMEMBERED_BYTES {
            *self = Self::default();
        }
        self.bytes += bytes;
    }

    fn remember(&mut self, key: Key, value: Value) {
        self.reserve_bytes(size(&key, &value));
        self.values.insert(key, value);
    }

    fn remember_scan(&mut self, query: (Key, Key, usize), page: Vec<Record>) {
        self.reserve_bytes(page.iter().map(|(key, value)| size(key, &None) + value.len()).sum());
        for (key, value) in &page {
            self.remember(key.clone(), Some(value.clone()));
        }
        self.scans.insert(query, page);
    }
}

/// The reads that have been put off.
#[derive(Default)]
pub struct Deferred {
    keys: Vec<Key>,
    /// The starts and ends of scans.
    ranges: Vec<(Key, Key)>,
}

impl Deferred {
    fn len(&self) -> usize {
        self.keys.len() + self.ranges.len()
    }
}

pub struct Buffer<'a> {
    snapshot: &'a dyn Snapshot,
    /// What a call to the store counts as, in units of work.
    round_trip: u64,
    writable: bool,
    writes: HashMap<Key, Write>,
    /// The written keys in order, kept from the first scan on.
    order: Option<BTreeSet<Key>>,
    /// How many savepoints have been set.
    savepoint: u64,
    /// For each record written since the savepoint, its entry in `writes` before that.
    undo: Vec<(Key, Option<Write>)>,
    read_set: Vec<Key>,
    sizes: Sizes,
    saved_sizes: Sizes,
    read_cache: Option<ReadCache>,
    deferred: Option<Deferred>,
    pub meter: Meter,
}

impl<'a> Buffer<'a> {
    pub fn new(snapshot: &'a dyn Snapshot, writable: bool) -> Self {
        let round_trip = snapshot.round_trip_micros();
        Self {
            snapshot,
            round_trip,
            writable,
            writes: HashMap::default(),
            order: None,
            undo: Vec::new(),
            read_set: Vec::new(),
            savepoint: 0,
            sizes: Sizes::default(),
            saved_sizes: Sizes::default(),
            read_cache: (round_trip > 0).then(ReadCache::default),
            deferred: None,
            meter: Meter::default(),
        }
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Value> {
        let value = match (self.known(key), &mut self.deferred) {
            (Some(value), _) => value,
            (None, Some(deferred)) => {
                deferred.keys.push(Key::from_slice(key));
                return Err(rutile_kv::Error::NotCached.into());
            }
            (None, None) => {
                let value = self.meter.fetch(|| self.snapshot.get(key), value_bytes)?;
                if let Some(read_cache) = &mut self.read_cache {
                    read_cache.remember(Key::from_slice(key), value.clone());
                    self.meter.work += self.round_trip;
                }
                value
            }
        };
        self.charge_record(&value)?;
        Ok(value)
    }

    /// Like [`Self::get`], but a read that is deferred is answered with `None` and does not fail.
    /// Either way all the work has to be done again.
    pub fn get_or_guess(&mut self, key: &[u8]) -> Result<Value> {
        match self.get(key) {
            Err(Error::Store(rutile_kv::Error::NotCached)) if self.is_deferring() => {
                self.charge_record(&None).map(|()| None)
            }
            value => value,
        }
    }

    /// Reads a record that cannot be in the snapshot, which saves asking the store.
    pub fn written(&mut self, key: &[u8]) -> Result<Value> {
        let value = self.writes.get(key).and_then(|write| write.value.clone());
        self.charge_record(&value)?;
        Ok(value)
    }

    /// Fetches records that are about to be read, in one round trip. Free where there are none.
    pub fn prefetch(&mut self, keys: impl IntoIterator<Item = Key>) -> Result<()> {
        if self.read_cache.is_none() {
            return Ok(());
        }
        let mut keys: Vec<Key> = keys.into_iter().filter(|key| self.known(key).is_none()).collect();
        if keys.is_empty() {
            return Ok(());
        }
        if let Some(deferred) = &mut self.deferred {
            deferred.keys.append(&mut keys);
            return Err(rutile_kv::Error::NotCached.into());
        }
        keys.sort_unstable();
        keys.dedup();
        let held = |values: &Vec<Value>| values.iter().map(value_bytes).sum();
        let values = self.meter.fetch(|| self.snapshot.get_many(&keys), held)?;
        let read_cache = self.read_cache.get_or_insert_default();
        read_cache
            .reserve_bytes(keys.iter().zip(&values).map(|(key, value)| size(key, value)).sum());
        read_cache.values.extend(keys.into_iter().zip(values));
        self.charge(self.round_trip)
    }

    /// Turns deferring on or off, and returns the reads deferred so far.
    pub fn set_deferring(&mut self, on: bool) -> Deferred {
        let next = (on && self.read_cache.is_some()).then(Deferred::default);
        std::mem::replace(&mut self.deferred, next).unwrap_or_default()
    }

    /// Fetches reads that were deferred: the records in one round trip, and the scans in another.
    pub fn fetch(&mut self, deferred: Deferred) -> Result<()> {
        let Deferred { keys, mut ranges } = deferred;
        ranges.sort_unstable();
        ranges.dedup();
        self.prefetch(keys)?;
        self.prefetch_scans(ranges, MAX_DEFERRED_SCAN_RECORDS)
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred.as_ref().is_some_and(|deferred| deferred.len() > 0)
    }

    /// Whether starting over costs less than the round trips that it would save.
    pub fn restart_pays(&self) -> bool {
        let saved = self.deferred.as_ref().map_or(0, Deferred::len).saturating_sub(1);
        saved as u64 * self.round_trip > self.meter.work
    }

    /// Whether prefetching does anything, and so is worth preparing for.
    pub fn batches_reads(&self) -> bool {
        self.read_cache.is_some()
    }

    pub fn is_deferring(&self) -> bool {
        self.deferred.is_some()
    }

    fn known(&self, key: &[u8]) -> Option<Value> {
        let written = self.writes.get(key).map(|write| &write.value);
        written.or_else(|| self.read_cache.as_ref()?.values.get(key)).cloned()
    }

    /// The first `limit` records from `start` up to, and not including, `end`.
    pub fn scan(&mut self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        let (mut found, mut start) = (Vec::new(), Key::from_slice(start));
        let mut page_len = limit.min(MAX_SCAN_RECORDS);
        let mut fetched = self.fetched_page_or_defer(&start, end, page_len)?;
        while found.len() < limit && start[..] < *end {
            let page = match fetched.take() {
                Some(page) => {
                    page_len = MAX_DEFERRED_SCAN_RECORDS;
                    page
                }
                None => self.scan_snapshot(&start, end, page_len)?,
            };
            self.charge(page.len() as u64)?;
            let stop = match page.last() {
                Some((last, _)) if page.len() == page_len => after(last),
                _ => Key::from_slice(end),
            };
            let order = self.order.get_or_insert_with(|| self.writes.keys().cloned().collect());
            let range = (Bound::Included(&start[..]), Bound::Excluded(&stop[..]));
            let newer = order
                .range::<[u8], _>(range)
                .filter_map(|key| Some((key, &self.writes.get(key)?.value)));
            let merged = rutile_kv::overlay(page.into_iter().map(Ok), newer);
            let merged: Vec<Record> = merged.take(limit - found.len()).collect::<Result<_>>()?;
            self.charge_bytes(merged.iter().map(|(_, value)| value.len()).sum())?;
            found.extend(merged);
            // A short result means that this transaction has deleted part of the page.
            (start, page_len) =
                (stop, (page_len * 2).max(limit - found.len()).min(MAX_SCAN_RECORDS));
        }
        Ok(found)
    }

    /// A scan's first page, if it was deferred and has been fetched. This is where it is deferred.
    fn fetched_page_or_defer(
        &mut self,
        start: &[u8],
        end: &[u8],
        limit: usize,
    ) -> Result<Option<Vec<Record>>> {
        let Some(read_cache) = self.read_cache.as_ref().filter(|_| start < end && limit > 0) else {
            return Ok(None);
        };
        let mut query = (Key::from_slice(start), Key::from_slice(end), limit);
        if read_cache.scans.contains_key(&query) {
            return Ok(None);
        }
        query.2 = MAX_DEFERRED_SCAN_RECORDS;
        match (read_cache.scans.get(&query), &mut self.deferred) {
            (None, Some(deferred)) => {
                if deferred.ranges.len() < MAX_DEFERRED_SCANS {
                    deferred.ranges.push((query.0, query.1));
                }
                Err(rutile_kv::Error::NotCached.into())
            }
            (page, _) => Ok(page.cloned()),
        }
    }

    fn scan_snapshot(&mut self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        let Some(read_cache) = &mut self.read_cache else {
            return self.meter.fetch(|| self.snapshot.scan(start, end, limit), page_bytes);
        };
        let query = (Key::from_slice(start), Key::from_slice(end), limit);
        if let Some(page) = read_cache.scans.get(&query) {
            return Ok(page.clone());
        }
        let page = self.meter.fetch(|| self.snapshot.scan(start, end, limit), page_bytes)?;
        read_cache.remember_scan(query, page.clone());
        self.meter.work += self.round_trip;
        Ok(page)
    }

    /// Fetches what scans with this limit are about to read, in one round trip. It is never deferred.
    pub fn prefetch_scans(&mut self, ranges: Vec<(Key, Key)>, limit: usize) -> Result<()> {
        let Some(read_cache) = self.read_cache.as_mut().filter(|_| !ranges.is_empty()) else {
            return Ok(());
        };
        let pages = self.snapshot.scan_many(&ranges, limit)?;
        for ((start, end), page) in ranges.into_iter().zip(pages) {
            read_cache.remember_scan((start, end, limit), page);
        }
        self.charge(self.round_trip)
    }

    pub fn put(&mut self, key: Key, value: impl Into<Bytes>) -> Result<()> {
        self.write(key, Some(value.into()))
    }

    /// `value_bytes` is the size of the record's value as far as the caller knows it.
    pub fn delete(&mut self, key: Key, value_bytes: usize) -> Result<()> {
        self.sizes.freed_bytes += (key.len() + value_bytes) as u64;
        self.write(key, None)
    }

    /// Counts data that the transaction has made garbage, but does not delete itself.
    pub fn note_freed(&mut self, bytes: u64) {
        self.sizes.freed_bytes = self.sizes.freed_bytes.saturating_add(bytes);
    }

    fn write(&mut self, key: Key, value: Value) -> Result<()> {
        self.require_writable()?;
        self.charge_record(&value)?;
        self.sizes.written_bytes += size(&key, &value);
        let replaced =
            self.writes.insert(Key::from_slice(&key), Write { value, savepoint: self.savepoint });
        match (&replaced, &mut self.order) {
            (Some(old), _) => self.sizes.written_bytes -= size(&key, &old.value),
            (None, Some(order)) => drop(order.insert(Key::from_slice(&key))),
            (None, None) => {}
        }
        if replaced.as_ref().is_none_or(|old| old.savepoint != self.savepoint) {
            self.undo.push((key, replaced));
        }
        if self.sizes.written_bytes > MAX_TRANSACTION_BYTES { Err(Error::TooLarge) } else { Ok(()) }
    }

    pub fn require_writable(&self) -> Result<()> {
        if self.writable { Ok(()) } else { Err(Error::NeedsWrite) }
    }

    /// Makes the commit fail if someone else writes `key` first.
    pub fn add_to_read_set(&mut self, key: &[u8]) {
        if self.writable && !self.writes.contains_key(key) {
            // A script that polls a key must not grow the list for ever.
            if self.read_set.len() == self.read_set.capacity()
                && self.read_set.len() >= LARGE_READ_SET
            {
                self.read_set.sort_unstable();
                self.read_set.dedup();
                self.read_set.reserve(self.read_set.len());
            }
            self.read_set.push(Key::from_slice(key));
        }
    }

    /// Keeps the writes so far: the next rollback comes back to here.
    pub fn savepoint(&mut self) {
        self.savepoint += 1;
        self.undo.clear();
        self.saved_sizes = self.sizes;
    }

    /// The read set stays, since what was read may have decided a reply.
    pub fn roll_back(&mut self) {
        for (key, replaced) in self.undo.drain(..) {
            if let Some(write) = replaced {
                self.writes.insert(key, write);
                continue;
            }
            self.writes.remove(&key);
            if let Some(order) = &mut self.order {
                order.remove(&key);
            }
        }
        self.sizes = self.saved_sizes;
    }

    /// Forgets the writes, the read set and the work, but keeps what has been fetched.
    pub fn restart(&mut self) {
        let (read_cache, deferred) = (self.read_cache.take(), self.deferred.take());
        *self = Self { read_cache, deferred, ..Self::new(self.snapshot, self.writable) };
    }

    pub fn snapshot(&self) -> &'a dyn Snapshot {
        self.snapshot
    }

    pub fn is_written(&self, key: &[u8]) -> bool {
        self.writes.contains_key(key)
    }

    pub fn has_writes(&self) -> bool {
        !self.writes.is_empty()
    }

    pub fn into_batch(mut self) -> WriteBatch {
        self.read_set.retain(|key| !self.writes.contains_key(key));
        self.read_set.sort_unstable();
        self.read_set.dedup();
        let mut writes: Vec<_> =
            self.writes.into_iter().map(|(key, write)| (key, write.value)).collect();
        writes.sort_unstable_by(|(a, _), (b, _)| a[..].cmp(&b[..]));
        let freed_bytes = self.sizes.freed_bytes;
        WriteBatch { writes, read_set: self.read_set, freed_bytes, ..WriteBatch::default() }
    }

    pub fn charge(&mut self, work: u64) -> Result<()> {
        self.meter.charge(work)
    }

    pub fn charge_bytes(&mut self, bytes: usize) -> Result<()> {
        self.charge(1 + (bytes / BYTES_PER_WORK) as u64)
    }

    fn charge_record(&mut self, value: &Value) -> Result<()> {
        self.charge_bytes(value.as_ref().map_or(0, Bytes::len))
    }
}
