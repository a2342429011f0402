//! The transaction that commands run in: a write buffer, the time, the catalog and a source of ids.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_kv::{Key, Snapshot, WriteBatch};
use rutile_txn::{Buffer, MemoryAccounts, MemoryLimits, Result};

use crate::encoding::catalog::{Catalog, Db, Origin};
use crate::encoding::counters::KeyspaceCounts;
use crate::encoding::layout::{self, Home, Id, Keyspace, Layout, NameHash};
use crate::keyspace::caches::{Caches, Footprint, StoredCatalog};
use crate::keyspace::counters::CountersWriter;
use crate::keyspace::effects::Effects;
use crate::keyspace::entry::Entry;
use crate::keyspace::events::{EventClass, Events};
use crate::keyspace::hooks::HookRegistry;

/// A new object with this many records, or this many bytes, is worth writing ahead of its commit.
const LARGE_OBJECT_RECORDS: usize = 1024;
const LARGE_OBJECT_BYTES: usize = 1 << 20;

/// What a transaction has changed and will write only when it finishes.
#[derive(Clone, Default)]
pub(super) struct PendingChanges {
    pub key_counts: KeyspaceCounts,
    pub catalog: Option<Arc<Catalog>>,
}

/// What blocked clients may have been waiting for. A rollback takes nothing off it.
#[derive(Default)]
pub struct ReadyKeys {
    /// Keys that have become something to pop from, and streams that have grown, come or gone.
    pub keys: Vec<NameHash>,
    /// Databases have been swapped or flushed.
    pub databases_changed: bool,
}

pub struct Txn<'a> {
    pub(crate) records: Buffer<'a>,
    pub(crate) layout: Layout,
    pub(crate) registry: &'static HookRegistry,
    caches: Option<Arc<Caches>>,
    now_ms: u64,
    pub(super) stored: Guard<Arc<StoredCatalog>>,
    /// The slot whose counters record has vouched for a cached catalog, until the real one is read.
    /// The cached one may be wrong about other databases, and about the counters records.
    pub(super) vouched_by: Option<Home>,
    pub(super) writer: CountersWriter,
    /// The home of the key that was last looked up. New objects and garbage are put next to it.
    pub(crate) home: Home,
    pub(super) footprint: Footprint,
    /// The keyspaces whose counters records are in the read set. `None` stands for all.
    pub(super) dependencies: Vec<Option<Keyspace>>,
    pub(super) changes: PendingChanges,
    saved_changes: PendingChanges,
    /// The meta records in which something was found expired since the last savepoint.
    pub(crate) expired: Vec<Key>,
    pub(crate) ready_keys: ReadyKeys,
    /// Keyspace events of triggers, which wait until the running command has raised its own.
    deferred_events: Vec<(EventClass, &'static str, Db, Bytes)>,
    pub events: Events,
    /// Only while the change log is on, and the transaction may write.
    pub(super) effects: Option<Box<Effects>>,
    /// The random numbers after a savepoint follow from the seed and the number of savepoints. So
    /// work that starts over picks the same members, whose records have been fetched by then.
    rng: Option<SmallRng>,
    seed: Option<u64>,
    savepoints: u64,
    is_verbatim: bool,
    /// It has written the format record, even if that has been rolled back since.
    pub(super) has_added_feature: bool,
}

impl<'a> Txn<'a> {
    /// What `Txn::new` and `Txn::with_caches` do, with the given data types and triggers.
    pub(crate) fn begin<'k>(
        registry: &'static HookRegistry,
        snapshot: &'a dyn Snapshot,
        layout: Layout,
        writer_id: Option<u32>,
        caches: Option<&Arc<Caches>>,
        expected: impl Iterator<Item = (Db, &'k Bytes)>,
    ) -> Result<Self> {
        let mut records = Buffer::new(snapshot, writer_id.is_some());
        let (stored, slot) = match caches {
            Some(caches) => caches.read_catalog(&mut records, writer_id, |last| {
                expected.map(|(db, name)| layout.meta_key(last, db, name)).collect()
            })?,
            None => {
                let own_counters = writer_id.map(layout::counters);
                records.prefetch(own_counters.into_iter().chain([layout::CATALOG.into()]))?;
                (StoredCatalog::read(&mut records)?, None)
            }
        };
        let writer = CountersWriter::begin(&mut records, writer_id, slot)?;
        Ok(Self {
            effects: (writer_id.is_some() && stored.catalog.is_logged).then(Box::default),
            records,
            layout,
            registry,
            // From here on only triggers need the caches, and a reader runs none. So readers take no
            // reference, and do not contend for its count.
            caches: writer_id.and(caches).cloned(),
            now_ms: snapshot.now_ms(),
            stored,
            vouched_by: slot,
            writer,
            home: Home::ROOT,
            footprint: Footprint { slot, ..Footprint::default() },
            dependencies: Vec::new(),
            changes: PendingChanges::default(),
            saved_changes: PendingChanges::default(),
            expired: Vec::new(),
            ready_keys: ReadyKeys::default(),
            deferred_events: Vec::new(),
            events: Events::default(),
            rng: None,
            seed: None,
            savepoints: 0,
            is_verbatim: false,
            has_added_feature: false,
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
        let seed = self.seed.get_or_insert_with(rand::random).wrapping_add(self.savepoints);
        self.rng.get_or_insert_with(|| SmallRng::seed_from_u64(seed))
    }

    /// Fetches the meta records of keys that are about to be looked up, in one round trip.
    pub fn prefetch<'k>(
        &mut self,
        db: Db,
        names: impl IntoIterator<Item = &'k [u8]>,
    ) -> Result<()> {
        let (layout, keyspace) = (self.layout, self.resolve_binding(db)?.keyspace);
        self.records.prefetch(names.into_iter().map(|name| layout.meta_key_in(keyspace, name)))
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
    pub fn limit_memory(&mut self, pool: &Arc<MemoryAccounts>, limits: MemoryLimits) {
        self.records.meter.limit_memory(pool, limits);
    }

    /// While this is on, a read that needs a round trip fails with `NotCached` instead. Work that
    /// has a budget goes on instead as if a client's key were missing, to learn what else it will read.
    /// Without a budget, such a wrong guess could send a script into an endless loop.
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
        self.dependencies.clear();
        self.changes = PendingChanges::default();
        self.deferred_events.clear();
        self.events.clear();
        self.effects = self.effects.is_some().then(Box::default);
        self.savepoint();
        self.savepoints = 0;
        self.records.fetch(deferred)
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
        (self.rng, self.savepoints) = (None, self.savepoints + 1);
        self.events.savepoint();
        self.effects.iter_mut().for_each(|effects| effects.savepoint());
        self.saved_changes.clone_from(&self.changes);
        self.expired.clear();
    }

    pub fn roll_back(&mut self) {
        self.records.roll_back();
        self.deferred_events.clear();
        self.events.roll_back();
        self.effects.iter_mut().for_each(|effects| effects.roll_back());
        self.changes.clone_from(&self.saved_changes);
    }

    /// After a rollback, deletes again what was found expired. If a reply has shown it gone, a
    /// concurrent writer must not be able to bring it back.
    pub fn delete_expired_again(&mut self) -> Result<()> {
        std::mem::take(&mut self.expired)
            .into_iter()
            .try_for_each(|key| Entry::open_at(self, key).map(drop))
    }

    /// Raises the events of what triggers have done, so that they follow the command's own.
    pub fn raise_deferred_events(&mut self) {
        for (class, name, db, key) in self.deferred_events.drain(..) {
            self.events.raise(class, name, db, &key);
        }
    }

    pub(crate) fn defer_event(
        &mut self,
        class: EventClass,
        name: &'static str,
        db: Db,
        key: Bytes,
    ) {
        if self.events.wants(class) {
            self.deferred_events.push((class, name, db, key));
        }
    }

    /// What the caches are to hear of, once the commit's outcome is known.
    pub fn take_footprint(&mut self) -> Footprint {
        let indexed =
            self.changes.key_counts.iter().map(|(_, counts)| counts.in_expiry_index.max(0) as u64);
        self.footprint.changes_keys_or_catalog |= self.changes.catalog.is_some();
        Footprint { expiry_entries_added: indexed.sum(), ..std::mem::take(&mut self.footprint) }
    }

    /// What to commit, or `None` if nothing has changed.
    pub fn finish(mut self) -> Result<Option<WriteBatch>> {
        if !self.records.has_writes() && self.changes.catalog.is_none() {
            return Ok(None);
        }
        self.set_budget(None);
        self.defer_reads(false);
        let logged_bytes = self.write_log_entry(self.writer.number)?;
        self.write_counters_and_catalog()?;
        let mut batch = self.records.into_batch();
        (batch.locks_read_set, batch.transient_bytes) = (logged_bytes > 0, logged_bytes);
        // An object is covered by its meta record, or once discarded by its garbage entry.
        batch.conflict_exempt_tag = Some(layout::OBJECT_TAG);
        batch.unreachable = large_objects(&batch, |id| self.writer.has_issued(id));
        Ok(Some(batch))
    }

    /// The key of a key's meta record, which every change to it writes.
    pub fn meta_key(&mut self, db: Db, name: &[u8]) -> Result<Key> {
        let keyspace = self.resolve_binding(db)?.keyspace;
        Ok(self.layout.meta_key_in(keyspace, name))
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
        self.read_whole_catalog()?;
        let catalog =
            self.changes.catalog.get_or_insert_with(|| Arc::new(self.stored.catalog.clone()));
        Ok(Arc::make_mut(catalog))
    }

    /// Makes sure that all of the catalog is the snapshot's.
    pub(super) fn read_whole_catalog(&mut self) -> Result<()> {
        if self.vouched_by.is_some() {
            self.stored = StoredCatalog::read(&mut self.records)?;
            self.vouched_by = None;
        }
        Ok(())
    }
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
    let owner = |(key, _): &Write| layout::object_of(key).filter(|id| is_new(*id));
    let objects = batch.writes.chunk_by(|one, next| owner(one) == owner(next));
    objects
        .filter(|writes| is_large(writes))
        .filter_map(|writes| owner(&writes[0]))
        .map(layout::object)
        .collect()
}
