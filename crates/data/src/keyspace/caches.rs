//! What transactions on one store share, so that each need not read and decode it again. Reads
//! take no lock here.

use std::any::Any;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, Guard};
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use rutile_kv::Key;
use rutile_txn::{Buffer, Result};

use crate::encoding::catalog::{Catalog, Db};
use crate::encoding::layout::{self, COUNTERS_TAG, Home, Layout, SlotQueue};
use crate::encoding::meta::Kind;
use crate::encoding::slot::SLOTS;
use crate::keyspace::counters;
use crate::keyspace::txn::Txn;

const NO_VERSION: u64 = u64::MAX;
/// A slot vouches only for a catalog that was current this recently. While a flushed keyspace is being
/// purged, its counters records can reappear. That is 10 minutes after the flush at the earliest, and
/// a transaction reads for 5.
const MAX_VOUCHED_AGE_MS: u64 = 4 * 60 * 1000;
/// After a conflict, this many writers pass over the slot's counters record for their own at the
/// root. So writers of different keys under one hash tag seldom conflict.
const DETOURS_PER_CONFLICT: u8 = 32;

/// Queues in slots, each with the earliest time of the entries that have been added to it.
#[derive(Default)]
pub struct Queued(pub(super) HashMap<SlotQueue, u64>);

impl Queued {
    pub(super) fn note(&mut self, queue: SlotQueue, time: u64) {
        let earliest = self.0.entry(queue).or_insert(time);
        *earliest = time.min(*earliest);
    }
}

/// What a writing transaction has done that concerns other writers, the sweeper and listeners.
#[derive(Default)]
pub struct Footprint {
    /// It has written a key or the catalog, which a step that only deletes garbage has not.
    pub changes_keys_or_catalog: bool,
    /// How many more keys the expiry index lists.
    pub expiry_entries_added: u64,
    /// The slot whose counters record it writes through.
    pub(super) slot: Option<Home>,
    pub(super) queued: Queued,
}

/// A catalog record, decoded.
pub(crate) struct StoredCatalog {
    pub catalog: Catalog,
    record: Option<Bytes>,
    /// The version of a snapshot that holds this record. Most commits leave the catalog alone, so
    /// this moves on while the rest stays.
    version: AtomicU64,
    /// The time of the latest snapshot from which this record was read, if a keyspace is spread.
    seen_at_ms: AtomicU64,
}

impl StoredCatalog {
    pub fn read(records: &mut Buffer) -> Result<Guard<Arc<Self>>> {
        Ok(Guard::from_inner(Arc::new(Self::decode(records.get(layout::CATALOG)?)?)))
    }

    fn is_recent(&self, now_ms: u64) -> bool {
        now_ms.abs_diff(self.seen_at_ms.load(Ordering::Relaxed)) < MAX_VOUCHED_AGE_MS
    }

    /// Notes that the buffer's snapshot holds this record.
    fn note_seen(&self, records: &Buffer) {
        if !self.catalog.spread.is_empty() {
            self.seen_at_ms.store(records.snapshot().now_ms(), Ordering::Relaxed);
        }
    }

    fn decode(record: Option<Bytes>) -> Result<Self> {
        Ok(Self { catalog: Catalog::decode(record.as_deref())?, record, ..Self::default() })
    }
}

impl Default for StoredCatalog {
    fn default() -> Self {
        let (version, seen_at_ms) = (NO_VERSION.into(), 0.into());
        Self { catalog: Catalog::default(), record: None, version, seen_at_ms }
    }
}

/// The last catalog that a transaction has read, and what triggers compute from system tables, such
/// as the rules of caps. It must serve only one store.
#[derive(Default)]
pub struct Caches {
    catalog: ArcSwap<StoredCatalog>,
    /// At most one [`Cached<T>`] for each `T`.
    by_type: ArcSwap<Vec<Arc<dyn Any + Send + Sync>>>,
    /// A bit for each data type whose feature is known to be in the format record. It spares a new key
    /// a read outside its slot.
    recorded_kinds: AtomicU16,
    /// For each slot, how many more writers are to pass over its counters records.
    detours: OnceLock<Box<[AtomicU8]>>,
    /// What the sweeper has yet to hear of. It is bounded by the number of queues.
    queued: Mutex<Queued>,
}

impl Caches {
    pub(super) fn has_feature_of(&self, kind: Kind) -> bool {
        self.recorded_kinds.load(Ordering::Relaxed) & (1 << kind.0) != 0
    }

    pub(super) fn note_feature_of(&self, kind: Kind) {
        self.recorded_kinds.fetch_or(1 << kind.0, Ordering::Relaxed);
    }

    /// The key's meta record, unless its database has been flushed or swapped since the last catalog.
    pub fn meta_key(&self, layout: &Layout, db: Db, name: &[u8]) -> Key {
        layout.meta_key(&self.catalog.load().catalog, db, name)
    }

    /// The same, if the key's database is spread, so that a change to the key stays in its slot.
    pub fn spread_meta_key(&self, layout: &Layout, db: Db, name: &[u8]) -> Option<Key> {
        let catalog = &self.catalog.load().catalog;
        catalog.is_spread(catalog.binding(db).keyspace).then(|| layout.meta_key(catalog, db, name))
    }

    /// What the writer with this counters record has to lock whenever it locks anything.
    ///
    /// A store may take locks one by one, in key order, and this one sorts first. So while someone has
    /// the [locks of all writers](Self::locks_against_all_writers), waiting writers hold no key that it needs.
    pub fn writer_lock(writer_id: u32) -> Key {
        layout::writer_lock(writer_id)
    }

    /// The catalog and the counters records that the last catalog lists. Every writer writes one of
    /// them, so locking them all shuts other writers out.
    pub fn locks_against_all_writers(&self) -> Vec<Key> {
        let last = self.catalog.load();
        let mut locks = counters::covering(&last.catalog, None);
        locks.extend(last.catalog.counters.iter().copied().map(layout::writer_lock));
        locks.push(layout::CATALOG.into());
        locks.sort_unstable();
        locks
    }

    /// Hears that a transaction has lost a conflict.
    pub fn note_conflict(&self, footprint: &Footprint) {
        if let Some(home) = footprint.slot {
            let detours = self.detours.get_or_init(|| (0..SLOTS).map(|_| 0.into()).collect());
            detours[usize::from(home.slot())].store(DETOURS_PER_CONFLICT, Ordering::Relaxed);
        }
    }

    /// Hears that a transaction has committed, or may have.
    pub fn note_commit(&self, footprint: Footprint) {
        if !footprint.queued.0.is_empty() {
            let mut queued = self.queued.lock();
            footprint.queued.0.into_iter().for_each(|(queue, time)| queued.note(queue, time));
        }
    }

    /// What commits have queued in slots since the last call. A snapshot taken afterwards holds it.
    pub fn take_queued(&self) -> Queued {
        std::mem::take(&mut self.queued.lock())
    }

    fn try_take_detour(&self, home: Home) -> bool {
        let left = self.detours.get().map(|detours| &detours[usize::from(home.slot())]);
        let take = |left: u8| left.checked_sub(1);
        left.is_some_and(|it| it.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok())
    }

    /// The catalog of the buffer's snapshot. `writer_id` is the number of the writer's counters record
    /// at the root.
    ///
    /// Where that pays, it also fetches the meta records that `expected` names by the last catalog.
    /// If the first is in a spread keyspace, the counters record in its slot says whether that
    /// catalog is still right about it, and nothing at the root is read. The slot is then returned too.
    pub(crate) fn read_catalog(
        &self,
        records: &mut Buffer,
        writer_id: Option<u32>,
        expected: impl FnOnce(&Catalog) -> Vec<Key>,
    ) -> Result<(Guard<Arc<StoredCatalog>>, Option<Home>)> {
        let last = self.catalog.load();
        let mut metas = if records.batches_reads() { expected(&last.catalog) } else { Vec::new() };
        let first = metas.first().and_then(|meta| layout::split_meta(meta).ok());
        let slot = first.map(|(home, _)| home).filter(|home| {
            last.catalog.is_spread(home.keyspace())
                && last.is_recent(records.snapshot().now_ms())
                && (writer_id.is_none() || !self.try_take_detour(*home))
        });
        if let Some(home) = slot {
            let key = home.key(COUNTERS_TAG);
            records.prefetch(metas.drain(..).chain([key.clone()]))?;
            let version = counters::read(records, &key)?.catalog_version;
            if Some(version) == last.catalog.version_of(home.keyspace()) {
                return Ok((last, slot));
            }
        }
        let along = metas.into_iter().chain(writer_id.into_iter().map(layout::counters));
        Ok((self.read_at_root(records, last, along)?, None))
    }

    fn read_at_root(
        &self,
        records: &mut Buffer,
        last: Guard<Arc<StoredCatalog>>,
        along: impl Iterator<Item = Key>,
    ) -> Result<Guard<Arc<StoredCatalog>>> {
        let version = records.snapshot().version().unwrap_or(NO_VERSION);
        let is_current = version != NO_VERSION && last.version.load(Ordering::Relaxed) == version;
        if records.batches_reads() {
            records.prefetch(along.chain((!is_current).then(|| layout::CATALOG.into())))?;
        }
        if is_current {
            last.note_seen(records);
            return Ok(last);
        }
        let record = records.get(layout::CATALOG)?;
        if record == last.record {
            last.version.store(version, Ordering::Relaxed);
            last.note_seen(records);
            return Ok(last);
        }
        // A copy, because a slice could pin a whole block or response of the store's.
        let record = record.as_deref().map(Bytes::copy_from_slice);
        let new =
            Arc::new(StoredCatalog { version: version.into(), ..StoredCatalog::decode(record)? });
        new.note_seen(records);
        self.catalog.store(Arc::clone(&new));
        Ok(Guard::from_inner(new))
    }

    /// The one cache for values of type `T`.
    pub(crate) fn of_type<T: Default + Send + Sync + 'static>(&self) -> Arc<Cached<T>> {
        loop {
            let all = self.by_type.load();
            let found = all.iter().find(|cached| cached.is::<Cached<T>>());
            if let Some(Ok(cached)) = found.cloned().map(Arc::downcast) {
                return cached;
            }
            let mut more = Vec::clone(&all);
            more.push(Arc::new(Cached::<T>::default()));
            self.by_type.compare_and_swap(&*all, Arc::new(more));
        }
    }
}

/// Something computed from system tables, kept for as long as none of them is revised.
#[derive(Default)]
pub struct Cached<T> {
    /// A revision and its value. At revision 0 the tables are empty, and the value is the default.
    latest: ArcSwap<(u64, Arc<T>)>,
}

impl<T> Cached<T> {
    /// The value as this transaction sees the system tables.
    pub fn get<E>(
        &self,
        txn: &mut Txn,
        load: impl FnOnce(&mut Txn) -> std::result::Result<T, E>,
    ) -> std::result::Result<Arc<T>, E> {
        let revision = txn.catalog().revision;
        if let (cached, value) = &**self.latest.load()
            && *cached == revision
        {
            return Ok(Arc::clone(value));
        }
        let value = Arc::new(load(txn)?);
        self.latest.store(Arc::new((revision, Arc::clone(&value))));
        Ok(value)
    }
}
