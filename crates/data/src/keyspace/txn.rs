//! The transaction that commands run in: a write buffer, the time, the catalog and a source of ids.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_kv::{Key, Snapshot, WriteBatch};
use rutile_txn::{Buffer, MemoryLimits, MemoryPool, Result};

use crate::encoding::catalog::{Catalog, CountersRecord, Counts, Db, KeyspaceCounts, Origin};
use crate::encoding::codec::Reader;
use crate::encoding::layout::{self, Id, KeyId, Keyspace, Layout};
use crate::keyspace::caches::{Caches, StoredCatalog};
use crate::keyspace::entry::Entry;
use crate::keyspace::events::{Class, Events};
use crate::keyspace::hooks::Registry;

/// A new object with this many records, or this many bytes, is worth writing ahead of its commit.
const LARGE_OBJECT_RECORDS: usize = 1024;
const LARGE_OBJECT_BYTES: usize = 1 << 20;

/// What a transaction has changed and will write only when it finishes.
#[derive(Clone, Default)]
struct Changes {
    key_counts: KeyspaceCounts,
    catalog: Option<Arc<Catalog>>,
}

/// What blocked clients may have been waiting for. A rollback takes nothing off it.
#[derive(Default)]
pub struct ReadyKeys {
    /// Keys that have become something to pop from, and streams that have grown, come or gone.
    pub keys: Vec<KeyId>,
    /// Databases have been swapped or flushed.
    pub databases_changed: bool,
}

pub struct Txn<'a> {
    pub(crate) records: Buffer<'a>,
    pub(crate) layout: Layout,
    pub(crate) registry: &'static Registry,
    caches: Option<Arc<Caches>>,
    now_ms: u64,
    stored: Guard<Arc<StoredCatalog>>,
    /// The last id issued through this transaction's counters record. Zero if it only reads.
    last_id: Id,
    /// The serial number of `last_id` when the transaction began.
    stored_serial: u64,
    changes: Changes,
    saved_changes: Changes,
    /// The meta records in which something was found expired since the last savepoint.
    pub(crate) expired: Vec<Key>,
    pub(crate) ready_keys: ReadyKeys,
    /// Keyspace events of triggers, which wait until the running command has raised its own.
    deferred_events: Vec<(Class, &'static str, Db, Bytes)>,
    pub events: Events,
    rng: Option<SmallRng>,
    is_verbatim: bool,
}

impl<'a> Txn<'a> {
    /// What `Txn::new` and `Txn::with_caches` do, with the given data types and triggers.
    pub(crate) fn begin<'k>(
        registry: &'static Registry,
        snapshot: &'a dyn Snapshot,
        layout: Layout,
        counters: Option<u32>,
        caches: Option<&Arc<Caches>>,
        expected: impl Iterator<Item = (Db, &'k Bytes)>,
    ) -> Result<Self> {
        let mut records = Buffer::new(snapshot, counters.is_some());
        let own_counters = counters.map(layout::counters);
        let stored = match caches {
            Some(caches) => caches.read_catalog(&mut records, |last| {
                let metas = expected.map(|(db, name)| layout.meta_key(last, db, name));
                metas.chain(own_counters).collect()
            })?,
            None => {
                records.prefetch(own_counters.into_iter().chain([layout::CATALOG.into()]))?;
                Guard::from_inner(Arc::new(StoredCatalog::decode(records.get(layout::CATALOG)?)?))
            }
        };
        let last_id = match counters {
            Some(issuer) => Id { issuer, serial: read_counters(&mut records, issuer)?.last_serial },
            None => Id::default(),
        };
        Ok(Self {
            records,
            layout,
            registry,
            // Only triggers need them from here on, so readers do not contend for the reference
            // count.
            caches: counters.and(caches).cloned(),
            now_ms: snapshot.now_ms(),
            stored,
            last_id,
            stored_serial: last_id.serial,
            changes: Changes::default(),
            saved_changes: Changes::default(),
            expired: Vec::new(),
            ready_keys: ReadyKeys::default(),
            deferred_events: Vec::new(),
            events: Events::default(),
            rng: None,
            is_verbatim: false,
        })
    }

    /// The present time, as finely as all front ends agree on it. It does not stand still.
    pub fn shared_time(&self) -> Duration {
        self.records.snapshot().shared_time()
    }

    /// The time, which stands still for the whole transaction.
    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    /// Runs `work` on the data exactly as it is stored: nothing has expired, no cap applies, and
    /// following a master does not keep it from writing. That is how data is copied, and a master
    /// is obeyed.
    pub fn verbatim<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        // The transaction outlives a panic in one request, so the flag is restored on unwinding too.
        struct Restore<'t, 'a>(&'t mut Txn<'a>, bool);
        impl Drop for Restore<'_, '_> {
            fn drop(&mut self) {
                self.0.is_verbatim = self.1;
            }
        }
        let before = std::mem::replace(&mut self.is_verbatim, true);
        let restore = Restore(self, before);
        work(&mut *restore.0)
    }

    pub fn is_verbatim(&self) -> bool {
        self.is_verbatim
    }

    /// What expires before this time is gone.
    pub fn expiry_horizon(&self) -> u64 {
        if self.is_verbatim { 0 } else { self.now_ms }
    }

    /// Whether keys are a master's to change. What has expired is then hidden and not deleted,
    /// since the master may have prolonged it in a command that has yet to arrive.
    pub fn follows_master(&self) -> bool {
        self.catalog().is_following && !self.is_verbatim
    }

    pub fn origin(&self) -> Origin {
        self.catalog().origin
    }

    /// Like a flush, a change of origin conflicts with every writer under way.
    pub fn set_origin(&mut self, origin: Origin) -> Result<()> {
        if self.origin() != origin {
            self.edit_catalog()?.origin = origin;
        }
        Ok(())
    }

    /// A uniformly random number below `bound`, which must not be zero.
    pub fn random_below(&mut self, bound: u64) -> u64 {
        self.rng().random_range(0..bound)
    }

    pub(crate) fn rng(&mut self) -> &mut SmallRng {
        self.rng.get_or_insert_with(|| SmallRng::from_rng(&mut rand::rng()))
    }

    /// Fetches the meta records of keys that are about to be looked up, in one round trip.
    pub fn prefetch<'k>(
        &mut self,
        db: Db,
        names: impl IntoIterator<Item = &'k [u8]>,
    ) -> Result<()> {
        let (layout, keyspace) = (self.layout, self.catalog().binding(db).keyspace);
        self.records
            .prefetch(names.into_iter().map(|name| layout.named(layout::metas(keyspace), name)))
    }

    /// Accounts for work that touches no record, in units of about a microsecond.
    pub fn charge(&mut self, work: u64) -> Result<()> {
        self.records.charge(work)
    }

    /// The work done so far.
    pub fn work(&self) -> u64 {
        self.records.meter.work
    }

    /// The most work that can still be charged, if there is a budget.
    pub fn budget_left(&self) -> Option<u64> {
        self.records.meter.budget_left()
    }

    /// Makes operations fail with `OverBudget` after this much further work.
    pub fn set_budget(&mut self, budget: Option<u64>) {
        self.records.meter.set_budget(budget);
    }

    /// In place of a budget, stops operations once they hold more memory than `limits` allow.
    pub fn limit_memory(&mut self, pool: &Arc<MemoryPool>, limits: MemoryLimits) {
        self.records.meter.limit_memory(pool, limits);
    }

    /// While this is on, a point read that needs a round trip fails with `NotCached` instead.
    pub fn defer_reads(&mut self, on: bool) {
        self.records.set_deferring(on);
    }

    pub fn is_deferring(&self) -> bool {
        self.records.is_deferring()
    }

    /// Whether a read has failed for being deferred. All that has been done must then be done again.
    pub fn has_deferred_reads(&self) -> bool {
        self.records.has_deferred()
    }

    /// Whether fetching the deferred reads together is worth doing all the work again.
    pub fn restart_pays(&self) -> bool {
        self.records.restart_pays()
    }

    /// Fetches the reads deferred so far, stops deferring, and starts over with nothing written.
    pub fn fetch_and_restart(&mut self) -> Result<()> {
        let deferred = self.records.set_deferring(false);
        self.records.restart();
        self.changes = Changes::default();
        self.deferred_events.clear();
        self.events.clear();
        self.savepoint();
        self.records.prefetch(deferred)
    }

    pub fn has_ready_keys(&self) -> bool {
        self.ready_keys.databases_changed || !self.ready_keys.keys.is_empty()
    }

    pub fn take_ready_keys(&mut self) -> ReadyKeys {
        std::mem::take(&mut self.ready_keys)
    }

    /// Keeps the changes so far: the next rollback comes back to here.
    pub fn savepoint(&mut self) {
        self.records.savepoint();
        self.events.savepoint();
        self.saved_changes.clone_from(&self.changes);
        self.expired.clear();
    }

    pub fn roll_back(&mut self) {
        self.records.roll_back();
        self.deferred_events.clear();
        self.events.roll_back();
        self.changes.clone_from(&self.saved_changes);
    }

    /// After a rollback, deletes again what was found expired. If a reply has shown it gone, a
    /// concurrent writer must not be able to bring it back.
    pub fn delete_expired_again(&mut self) -> Result<()> {
        std::mem::take(&mut self.expired)
            .into_iter()
            .try_for_each(|key| Entry::at(self, key).map(drop))
    }

    /// Raises the events of what triggers have done, so that they follow the command's own.
    pub fn raise_deferred_events(&mut self) {
        for (class, name, db, key) in self.deferred_events.drain(..) {
            self.events.raise(class, name, db, &key);
        }
    }

    pub(crate) fn defer_event(&mut self, class: Class, name: &'static str, db: Db, key: Bytes) {
        if self.events.wants(class) {
            self.deferred_events.push((class, name, db, key));
        }
    }

    /// What to commit, or `None` if nothing has changed.
    pub fn finish(mut self) -> Result<Option<WriteBatch>> {
        if !self.records.has_writes() && self.changes.catalog.is_none() {
            return Ok(None);
        }
        self.set_budget(None);
        self.defer_reads(false);
        self.write_catalog_and_counters()?;
        let mut batch = self.records.into_batch();
        // An object is covered by its meta record, or once discarded by its garbage entry.
        batch.covered = Some(layout::OBJECT_TAG);
        batch.unreachable = large_objects(&batch, |id| {
            id.issuer == self.last_id.issuer && id.serial > self.stored_serial
        });
        Ok(Some(batch))
    }

    fn write_catalog_and_counters(&mut self) -> Result<()> {
        let own = self.last_id.issuer;
        // A changed catalog rewrites all counters records, and so conflicts with every other writer.
        let conflicts_with_all = self.changes.catalog.is_some();
        if !self.catalog().counters.contains(&own) {
            self.edit_catalog()?.counters.push(own);
        }
        if let Some(catalog) = &self.changes.catalog {
            self.records.put(layout::CATALOG.into(), catalog.encode())?;
        }
        let catalog = self.changes.catalog.as_deref().unwrap_or(&self.stored.catalog);
        let numbers = if conflicts_with_all { &catalog.counters[..] } else { &[own] };
        self.records.prefetch(numbers.iter().copied().map(layout::counters))?;
        for &number in numbers {
            let mut counters = read_counters(&mut self.records, number)?;
            if number == own {
                counters.last_serial = self.last_id.serial;
                counters.key_counts.add_all(&self.changes.key_counts);
            }
            if conflicts_with_all {
                counters.key_counts.drop_flushed(catalog);
            }
            self.records.put(layout::counters(number), counters.encode())?;
        }
        Ok(())
    }

    /// The key of a key's meta record, which every change to it writes.
    pub fn meta_key(&self, db: Db, name: &[u8]) -> Key {
        self.layout.meta_key(self.catalog(), db, name)
    }

    /// The caches that writers share, or else ones that last for this transaction.
    pub(crate) fn caches(&mut self) -> &Caches {
        self.caches.get_or_insert_default()
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        self.changes.catalog.as_deref().unwrap_or(&self.stored.catalog)
    }

    pub(crate) fn edit_catalog(&mut self) -> Result<&mut Catalog> {
        self.records.require_writable()?;
        let catalog =
            self.changes.catalog.get_or_insert_with(|| Arc::new(self.stored.catalog.clone()));
        Ok(Arc::make_mut(catalog))
    }

    pub(crate) fn new_id(&mut self) -> Result<Id> {
        self.records.require_writable()?;
        self.last_id.serial += 1;
        Ok(self.last_id)
    }

    pub(crate) fn count(&mut self, keyspace: Keyspace, change: Counts) {
        if change != Counts::default() {
            self.changes.key_counts.add(keyspace, change);
        }
    }

    /// Makes the commit fail if anyone else commits first, which a read of all keys needs.
    pub(crate) fn depend_on_everything(&mut self) {
        self.records.add_to_read_set(layout::CATALOG);
        for &number in &self.stored.catalog.counters {
            self.records.add_to_read_set(&layout::counters(number));
        }
    }

    /// The counts of every keyspace that is in use and holds keys.
    pub(crate) fn key_counts(&mut self) -> Result<KeyspaceCounts> {
        self.depend_on_everything();
        let mut total = self.changes.key_counts.clone();
        self.all_counters()?.iter().for_each(|counters| total.add_all(&counters.key_counts));
        total.drop_flushed(self.catalog());
        Ok(total)
    }

    /// How many ids had been issued when the transaction began. Every change to a key takes one.
    pub(crate) fn issued_ids(&mut self) -> Result<u64> {
        Ok(self.all_counters()?.iter().fold(0, |sum, one| sum.wrapping_add(one.last_serial)))
    }

    fn all_counters(&mut self) -> Result<Vec<CountersRecord>> {
        let numbers = self.stored.catalog.counters.iter().copied();
        self.records.prefetch(numbers.clone().map(layout::counters))?;
        numbers.map(|number| read_counters(&mut self.records, number)).collect()
    }
}

fn read_counters(records: &mut Buffer, number: u32) -> Result<CountersRecord> {
    CountersRecord::decode(records.get(&layout::counters(number))?.as_deref())
}

/// The prefixes, in order, of the large objects in a batch whose ids `is_new` accepts.
fn large_objects(batch: &WriteBatch, is_new: impl Fn(Id) -> bool) -> Vec<Key> {
    type Write = (Key, Option<Bytes>);
    let is_large = |writes: &[Write]| {
        let sizes =
            writes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len));
        writes.len() >= LARGE_OBJECT_RECORDS || sizes.sum::<usize>() >= LARGE_OBJECT_BYTES
    };
    if !is_large(&batch.writes) {
        return Vec::new();
    }
    let owner = |(key, _): &Write| {
        Id::decode(&mut Reader(key.strip_prefix(&[layout::OBJECT_TAG])?))
            .ok()
            .filter(|id| is_new(*id))
    };
    let objects = batch.writes.chunk_by(|one, next| owner(one) == owner(next));
    objects
        .filter(|writes| is_large(writes))
        .filter_map(|writes| owner(&writes[0]))
        .map(layout::object)
        .collect()
}
