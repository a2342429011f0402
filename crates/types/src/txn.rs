//! The transaction that commands run in: records, the time, the catalog and a slot.

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_store::{Batch, Key, Snapshot};

use crate::caps::Enforcement;
use crate::catalog::{Catalog, Census, Counts, Db, Origin, Slot};
use crate::layout::{self, Id, KeyId, Keyspace, Layout};
use crate::records::Records;
use crate::{Entry, Events, Result};

/// What a transaction has changed outside its records.
#[derive(Clone, Default)]
struct Changes {
    census: Census,
    catalog: Option<Arc<Catalog>>,
}

/// What blocked clients may have been waiting for. A rollback takes nothing off it.
#[derive(Default)]
pub struct Arrivals {
    /// Keys that have become something to pop from, and streams that have grown, come or gone.
    pub keys: Vec<KeyId>,
    /// Databases have been swapped or flushed.
    pub swapped: bool,
}

pub struct Txn<'a> {
    pub(crate) records: Records<'a>,
    pub(crate) layout: Layout,
    now_ms: u64,
    stored_catalog: Catalog,
    /// The slot's number, and the last id issued from it. A read-only transaction has none.
    last_id: Id,
    changes: Changes,
    marked_changes: Changes,
    /// The meta records in which something was found expired since the last mark.
    pub(crate) expired: Vec<Key>,
    pub(crate) arrivals: Arrivals,
    pub(crate) caps: Enforcement,
    pub events: Events,
    rng: Option<SmallRng>,
    is_verbatim: bool,
}

impl<'a> Txn<'a> {
    /// Starts a transaction that writes through `slot`, or only reads if that is `None`.
    ///
    /// For a remote store, `expected` holds the records to fetch along with the catalog: see
    /// [`Directory::meta_key`].
    pub fn new(
        snapshot: &'a dyn Snapshot,
        layout: Layout,
        slot: Option<u32>,
        expected: Option<Vec<Key>>,
    ) -> Result<Self> {
        let mut records = Records::new(snapshot, slot.is_some(), expected.is_some());
        if let Some(mut keys) = expected {
            keys.extend(slot.map(layout::slot).into_iter().chain([layout::CATALOG.into()]));
            records.prefetch(keys)?;
        }
        let stored_catalog = Catalog::decode(records.get(layout::CATALOG)?.as_deref())?;
        let last_id = match slot {
            Some(slot) => Id { slot, counter: read_slot(&mut records, slot)?.counter },
            None => Id::default(),
        };
        Ok(Self {
            records,
            layout,
            now_ms: snapshot.now_ms(),
            stored_catalog,
            last_id,
            changes: Changes::default(),
            marked_changes: Changes::default(),
            expired: Vec::new(),
            arrivals: Arrivals::default(),
            caps: Enforcement::default(),
            events: Events::default(),
            rng: None,
            is_verbatim: false,
        })
    }

    /// The time, which stands still for the whole transaction.
    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    /// Runs `work` on the data as it is stored: nothing has expired, no cap applies, and following a
    /// master does not keep it from writing. That is how data is copied, and a master is obeyed.
    pub fn verbatim<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        // The rest of a group goes on after a unit's panic.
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
    pub fn is_read_only(&self) -> bool {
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

    /// In place of a budget, stops operations once the process has grown by this much.
    pub fn limit_growth(&mut self, bytes: u64) {
        self.records.meter.limit_growth(bytes);
    }

    /// While this is on, a point read that needs a round trip fails with `NotCached` instead.
    pub fn defer_reads(&mut self, on: bool) {
        self.records.set_deferring(on);
    }

    pub fn is_remote(&self) -> bool {
        self.records.is_remote()
    }

    pub fn is_deferring(&self) -> bool {
        self.records.is_deferring()
    }

    /// Whether a read has failed for being deferred, which voids all that has been done.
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
        self.events.clear();
        self.mark();
        self.records.prefetch(deferred)
    }

    pub fn has_arrivals(&self) -> bool {
        self.arrivals.swapped || !self.arrivals.keys.is_empty()
    }

    pub fn take_arrivals(&mut self) -> Arrivals {
        std::mem::take(&mut self.arrivals)
    }

    /// Keeps the changes so far: the next rollback comes back to here.
    pub fn mark(&mut self) {
        self.records.mark();
        self.events.mark();
        self.marked_changes.clone_from(&self.changes);
        self.expired.clear();
    }

    pub fn roll_back(&mut self) {
        self.records.roll_back();
        self.caps.trimmed.clear();
        self.events.roll_back();
        self.changes.clone_from(&self.marked_changes);
    }

    /// After a rollback, deletes again what was found expired. If a reply has shown it gone, a
    /// concurrent writer must not be able to bring it back.
    pub fn keep_expiries(&mut self) -> Result<()> {
        std::mem::take(&mut self.expired)
            .into_iter()
            .try_for_each(|key| Entry::at(self, key).map(drop))
    }

    /// What to commit, or `None` if nothing has changed.
    pub fn finish(mut self) -> Result<Option<Batch>> {
        if !self.records.has_writes() && self.changes.catalog.is_none() {
            return Ok(None);
        }
        self.set_budget(None);
        self.defer_reads(false);
        let Id { slot: own, counter } = self.last_id;
        let rebound = self.changes.catalog.is_some();
        let mut catalog = self.changes.catalog.map_or(self.stored_catalog, Arc::unwrap_or_clone);
        let is_new = !catalog.slots.contains(&own);
        if is_new {
            catalog.slots.push(own);
        }
        if is_new || rebound {
            self.records.put(layout::CATALOG.into(), catalog.encode())?;
        }
        let slots = if rebound { &catalog.slots[..] } else { &[own] };
        self.records.prefetch(slots.iter().copied().map(layout::slot))?;
        for &number in slots {
            let mut slot = read_slot(&mut self.records, number)?;
            if number == own {
                slot.counter = counter;
                slot.census.add_all(&self.changes.census);
            }
            if rebound {
                slot.census.drop_flushed(&catalog);
            }
            self.records.put(layout::slot(number), slot.encode())?;
        }
        Ok(Some(self.records.into_batch()))
    }

    /// Where keys were last seen to live, for guessing the next transaction's `expected` records.
    pub fn directory(&self) -> Directory {
        Directory(self.stored_catalog.clone())
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        self.changes.catalog.as_deref().unwrap_or(&self.stored_catalog)
    }

    pub(crate) fn edit_catalog(&mut self) -> Result<&mut Catalog> {
        self.records.require_writable()?;
        let catalog =
            self.changes.catalog.get_or_insert_with(|| Arc::new(self.stored_catalog.clone()));
        Ok(Arc::make_mut(catalog))
    }

    pub(crate) fn new_id(&mut self) -> Result<Id> {
        self.records.require_writable()?;
        self.last_id.counter += 1;
        Ok(self.last_id)
    }

    pub(crate) fn count(&mut self, keyspace: Keyspace, change: Counts) {
        if change != Counts::default() {
            self.changes.census.add(keyspace, change);
        }
    }

    /// Makes the commit fail if anyone else commits first, which a read of all keys needs.
    pub(crate) fn guard_everything(&mut self) {
        self.records.guard(layout::CATALOG);
        self.stored_catalog.slots.iter().for_each(|slot| self.records.guard(&layout::slot(*slot)));
    }

    /// The counts of every keyspace that is in use and holds keys.
    pub(crate) fn census(&mut self) -> Result<Census> {
        self.guard_everything();
        self.records.prefetch(self.stored_catalog.slots.iter().copied().map(layout::slot))?;
        let mut census = self.changes.census.clone();
        for &slot in &self.stored_catalog.slots {
            census.add_all(&read_slot(&mut self.records, slot)?.census);
        }
        census.drop_flushed(self.catalog());
        Ok(census)
    }

    /// The ids that had been issued when the transaction began. Every change to a key takes one.
    pub(crate) fn issued_ids(&mut self) -> Result<u64> {
        self.records.prefetch(self.stored_catalog.slots.iter().copied().map(layout::slot))?;
        self.stored_catalog.slots.iter().try_fold(0, |sum: u64, slot| {
            Ok(sum.wrapping_add(read_slot(&mut self.records, *slot)?.counter))
        })
    }

    /// Leaves all records that start with `prefix` to the sweeper.
    pub(crate) fn discard(&mut self, prefix: &[u8]) -> Result<()> {
        self.records.put(layout::timed(layout::GARBAGE, self.now_ms, prefix), prefix.to_vec())
    }
}

fn read_slot(records: &mut Records, slot: u32) -> Result<Slot> {
    Slot::decode(records.get(&layout::slot(slot))?.as_deref())
}

/// A past transaction's view of which keyspace serves each database.
#[derive(Clone, Default)]
pub struct Directory(Catalog);

impl Directory {
    /// The key's meta record, unless its database has been flushed or swapped since.
    pub fn meta_key(&self, layout: &Layout, db: Db, name: &[u8]) -> Key {
        layout.named(layout::metas(self.0.binding(db).keyspace), name)
    }
}
