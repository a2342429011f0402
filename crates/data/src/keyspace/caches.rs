//! What transactions on one store share, so that each need not read and decode it again. Nothing
//! here takes a lock.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::{ArcSwap, Guard};
use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Buffer, Result};

use crate::encoding::catalog::{Catalog, Db};
use crate::encoding::layout::{self, Layout};
use crate::keyspace::txn::Txn;

const NO_VERSION: u64 = u64::MAX;

/// A catalog record, decoded.
pub(crate) struct StoredCatalog {
    pub catalog: Catalog,
    record: Option<Bytes>,
    /// The version of a snapshot that holds this record. Most commits leave the catalog alone, so
    /// this moves on while the rest stays.
    version: AtomicU64,
}

impl StoredCatalog {
    pub fn decode(record: Option<Bytes>) -> Result<Self> {
        Ok(Self { catalog: Catalog::decode(record.as_deref())?, record, ..Self::default() })
    }
}

impl Default for StoredCatalog {
    fn default() -> Self {
        Self { catalog: Catalog::default(), record: None, version: NO_VERSION.into() }
    }
}

/// The last catalog that a transaction has read, and what triggers compute from system tables, such
/// as the rules of caps. It must serve only one store.
#[derive(Default)]
pub struct Caches {
    catalog: ArcSwap<StoredCatalog>,
    /// At most one [`Cached<T>`] for each `T`.
    by_type: ArcSwap<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Caches {
    /// The key's meta record, unless its database has been flushed or swapped since the last catalog.
    pub fn meta_key(&self, layout: &Layout, db: Db, name: &[u8]) -> Key {
        layout.meta_key(&self.catalog.load().catalog, db, name)
    }

    /// What the writer with this counters record has to lock whenever it locks anything.
    ///
    /// A store may take locks one by one, in key order, and this one sorts first. So while someone has
    /// the [locks of all writers](Self::locks_against_all_writers), waiting writers hold no key that it needs.
    pub fn writer_lock(counters: u32) -> Key {
        layout::writer_lock(counters)
    }

    /// The catalog and the counters records that the last catalog lists. Every writer writes one of
    /// them, so locking them all shuts other writers out.
    pub fn locks_against_all_writers(&self) -> Vec<Key> {
        let last = self.catalog.load();
        let of_writer = |number: &u32| [layout::writer_lock(*number), layout::counters(*number)];
        let counters = last.catalog.counters.iter().flat_map(of_writer);
        let mut locks: Vec<Key> = counters.chain([layout::CATALOG.into()]).collect();
        locks.sort_unstable();
        locks
    }

    /// The catalog of the buffer's snapshot. It also prefetches the records that `along` names, which
    /// it asks for only where that pays, and with the last catalog to guess by.
    pub(crate) fn read_catalog(
        &self,
        records: &mut Buffer,
        along: impl FnOnce(&Catalog) -> Vec<Key>,
    ) -> Result<Guard<Arc<StoredCatalog>>> {
        let last = self.catalog.load();
        let version = records.snapshot().version().unwrap_or(NO_VERSION);
        let is_current = version != NO_VERSION && last.version.load(Ordering::Relaxed) == version;
        if records.batches_reads() {
            let catalog = (!is_current).then(|| layout::CATALOG.into());
            records.prefetch(along(&last.catalog).into_iter().chain(catalog))?;
        }
        if is_current {
            return Ok(last);
        }
        let record = records.get(layout::CATALOG)?;
        if record == last.record {
            last.version.store(version, Ordering::Relaxed);
            return Ok(last);
        }
        // A copy, because a slice could pin a whole block or response of the store's.
        let record = record.as_deref().map(Bytes::copy_from_slice);
        let new =
            Arc::new(StoredCatalog { version: version.into(), ..StoredCatalog::decode(record)? });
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
