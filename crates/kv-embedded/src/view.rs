//! Reading a snapshot: from the memtables, from the cache, or from the tables.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use lsm_tree::Slice;
use parking_lot::Mutex;
use rutile_kv::{Error, Key, Record, Result, Snapshot};

use crate::layers::ReadPoint;
use crate::merge::{Entry, Merge};
use crate::salvage::Losses;
use crate::tables::{self, Caching, Damage};
use crate::{Shared, salvage, successor};

/// A scan that steps over fewer deletions than this is not worth a compaction's notice.
const MIN_SKIPPED: u64 = 32;
/// A view that must not block looks into the tables this often, which takes about a millisecond.
const MAX_QUICK_LOOKUPS: u32 = 256;
/// A value of this length is most of its block, so it may as well keep that alive.
const MIN_UNCOPIED_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ordinary,
    /// Fails with [`Error::NotCached`] where it would wait for the disk.
    MemoryOnly,
    /// For a pass over all data, which would empty the record cache of what clients use.
    Pinned,
}

pub struct View<'a> {
    shared: &'a Shared,
    point: Guard<Arc<ReadPoint>>,
    now_ms: u64,
    kind: Kind,
    quick_lookups: Cell<u32>,
}

type Entries<'a> =
    Box<dyn Iterator<Item = std::result::Result<Entry<Key, Bytes>, Box<Damage>>> + 'a>;

impl<'a> View<'a> {
    pub fn new(shared: &'a Shared, point: Guard<Arc<ReadPoint>>, kind: Kind) -> Self {
        Self { shared, point, now_ms: shared.clock.now_ms(), kind, quick_lookups: Cell::new(0) }
    }

    pub fn published(shared: &'a Shared, kind: Kind) -> Self {
        Self::new(shared, shared.published.load(), kind)
    }

    fn read_tables(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let runs = &self.point.layers.runs;
        let value = if self.kind == Kind::MemoryOnly {
            self.quick_lookups.update(|count| count.saturating_add(1));
            let may_look = self.quick_lookups.get() <= MAX_QUICK_LOOKUPS;
            may_look.then(|| tables::get_at_once(runs, key)).flatten().ok_or(Error::NotCached)?
        } else {
            tables::get(runs, key).map_err(|damage| self.shared.report_read_failure(&damage))?
        };
        // An export must not take a lost piece of a value for one that was never written.
        let is_lost = |losses: &Mutex<Losses>| losses.lock().is_in_gap(key);
        if value.is_none() && self.kind == Kind::Pinned && self.shared.losses.iter().any(is_lost) {
            return Err(Error::Failed("a record was in a bad block".into()));
        }
        Ok(value.map(|value| match value.len() >= MIN_UNCOPIED_BYTES {
            true => Bytes::from_owner(value),
            false => Bytes::copy_from_slice(&value),
        }))
    }

    /// The records in a range. Deletions that it steps over are noted in `skipped`.
    fn records<'s>(
        &'s self,
        start: &'s [u8],
        end: &'s [u8],
        skipped: &'s mut Skipped,
    ) -> impl Iterator<Item = Result<Record>> + 's {
        let ReadPoint { sequence, layers } = &**self.point;
        let Skipped { in_memory, in_tables, between } = skipped;
        let read = |part: &tables::Part| part.range(start, end, Caching::Cached);
        let stored: tables::Entries = match &self.shared.losses {
            None => Box::new(tables::range(&layers.runs, (start, end), read)),
            Some(losses) => Box::new(salvage::range(&layers.runs, (start, end), losses)),
        };
        let stored = stored.filter_map(|entry| {
            Some(match entry {
                // Copied, since a slice would pin its whole block.
                Ok((key, Some(value))) => {
                    Ok((key[..].into(), Some(Bytes::copy_from_slice(&value))))
                }
                Ok((key, None)) => {
                    *in_tables += 1;
                    between.get_or_insert_with(|| (key.clone(), key.clone())).1 = key.clone();
                    return None;
                }
                Err(damage) => Err(damage),
            })
        });
        let changed = layers
            .memtables()
            .map(|memtable| -> Entries { Box::new(memtable.range(start, end, *sequence).map(Ok)) });
        let stored = (!layers.runs.is_empty()).then(|| -> Entries { Box::new(stored) });
        Merge::new(changed.chain(stored)).filter_map(|entry| match entry {
            Ok((key, value)) => {
                *in_memory += u64::from(value.is_none());
                value.map(|value| Ok((key, value)))
            }
            Err(damage) => Some(Err(self.shared.report_read_failure(&damage))),
        })
    }
}

/// The deletions that a scan has stepped over.
#[derive(Default)]
struct Skipped {
    in_memory: u64,
    in_tables: u64,
    /// The first and the last of those in the tables.
    between: Option<(Slice, Slice)>,
}

impl Snapshot for View<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn shared_time(&self) -> Duration {
        self.shared.clock.now()
    }

    fn timestamp(&self) -> Option<u64> {
        Some(self.point.sequence)
    }

    fn version(&self) -> Option<u64> {
        Some(self.point.sequence)
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let ReadPoint { sequence, layers } = &**self.point;
        if let Some(value) = layers.memtables().find_map(|memtable| memtable.get(key, *sequence)) {
            return Ok(value);
        }
        let cache = (self.kind != Kind::Pinned).then_some(&self.shared.cache);
        if let Some(value) = cache.and_then(|cache| cache.get(key, *sequence)) {
            return Ok(value);
        }
        let value = self.read_tables(key)?;
        cache.inspect(|cache| cache.fill(key, &value, *sequence));
        Ok(value)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        if self.kind == Kind::MemoryOnly {
            return Err(Error::NotCached);
        }
        let mut skipped = Skipped::default();
        let records: Vec<_> =
            self.records(start, end, &mut skipped).take(limit).collect::<Result<_>>()?;
        let is_wasteful = |count: u64| count >= MIN_SKIPPED.max(records.len() as u64);
        if is_wasteful(skipped.in_memory) {
            self.point.layers.active.totals.skipped.fetch_add(skipped.in_memory, Relaxed);
        }
        if let Some((first, last)) = skipped.between.filter(|_| is_wasteful(skipped.in_tables)) {
            self.shared.dead_ranges.lock().note(&first, &successor(&last), skipped.in_tables);
        }
        Ok(records)
    }
}
