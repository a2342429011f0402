//! Garbage that is too large to delete record by record, in a store that has regions.
//!
//! There each deletion is a replicated write, and frees no space until a compaction happens to meet
//! it. So a spread keyspace or a very large object gets a *purge order* instead of an entry in the
//! garbage queue. Once the oldest snapshot holds the order, the store drops the whole range at once.
//!
//! That bypasses transactions, so nothing may write in the range after the order: not even the sweeper.
//! Keyspaces and the ids of objects are never used twice.
//!
//! A key that has moved to another database leaves its object where it was. Both keyspaces are then
//! marked as having *foreign objects*, and a flush sweeps them key by key.

use rutile_kv::{Key, Store};
use rutile_txn::Result;

use crate::encoding::layout::{self, Home, Keyspace, PURGE_TAG};
use crate::encoding::meta::{Meta, RedisEncoding, Value};
use crate::keyspace::entry::MARKER;
use crate::keyspace::txn::Txn;

/// An object is purged from this many members on. A purge is a request to every store, so it must stay
/// rare. A string never is: it has few records, and its length says nothing of how many.
const MIN_PURGED_MEMBERS: u64 = 1 << 17;
pub const ORDERS_PER_PAGE: usize = 256;

/// The records with one prefix, which are to be purged.
#[derive(Clone)]
pub struct PurgeOrder(Key);

impl PurgeOrder {
    /// The next [`ORDERS_PER_PAGE`] orders.
    pub fn page(txn: &mut Txn, after: Option<&Self>) -> Result<Vec<Self>> {
        let start = after.map_or_else(|| layout::purge_order(b""), |it| layout::after(&it.0));
        let records = txn.records.scan(&start, &[PURGE_TAG + 1], ORDERS_PER_PAGE)?;
        Ok(records.into_iter().map(|(key, _)| Self(key)).collect())
    }

    /// Those whose ranges no snapshot can need any more. It blocks.
    pub fn ripe(orders: &[Self], store: &dyn Store) -> Result<Vec<Self>> {
        // `rutile check` reports an order that is malformed.
        let sound: Vec<_> = orders.iter().filter(|it| prefix_of(&it.0).is_some()).collect();
        let keys: Vec<_> = sound.iter().map(|order| order.0.clone()).collect();
        let are_ripe = store.are_in_oldest_snapshot(&keys)?;
        Ok(sound.into_iter().zip(are_ripe).filter(|it| it.1).map(|it| it.0.clone()).collect())
    }

    /// Has the store drop the records of an order that is [ripe](Self::ripe). It blocks.
    pub fn carry_out(&self, store: &dyn Store) -> Result<()> {
        let Some(prefix) = prefix_of(&self.0) else { return Ok(()) };
        Ok(store.purge(prefix, &layout::end_of(prefix))?)
    }

    /// Deletes an order that has been carried out.
    pub fn close(&self, txn: &mut Txn) -> Result<()> {
        txn.records.delete(self.0.clone(), MARKER.len())
    }
}

/// What an order is for, provided that this is exactly one keyspace or one object.
pub(crate) fn prefix_of(order: &[u8]) -> Option<&[u8]> {
    let prefix = order.strip_prefix(&[PURGE_TAG])?;
    let is_object = layout::object_of(prefix).is_some_and(|id| layout::object(id)[..] == *prefix);
    let in_first_slot = layout::joined(prefix, &[0, 0]);
    let is_keyspace =
        matches!(layout::split_home(&in_first_slot), Ok((home, [])) if home != Home::ROOT);
    (is_object || is_keyspace).then_some(prefix)
}

impl Txn<'_> {
    pub(crate) fn can_purge(&self) -> bool {
        self.records.snapshot().is_partitioned()
    }

    /// Orders the purge of a keyspace that no database is on any more, if that is better than sweeping
    /// it. Returns whether it has.
    pub(super) fn purge_keyspace(&mut self, keyspace: Keyspace, is_large: bool) -> Result<bool> {
        if !self.can_purge() || self.remove_mark(keyspace)? {
            return Ok(false);
        }
        if is_large {
            self.records.put(layout::purge_order(&layout::keyspace(keyspace)), MARKER)?;
        }
        Ok(is_large)
    }

    /// Returns whether the keyspace was marked as having foreign objects.
    pub(super) fn remove_mark(&mut self, keyspace: Keyspace) -> Result<bool> {
        let mark = layout::foreign_objects_mark(keyspace);
        let is_marked = self.can_purge() && self.records.get(&mark)?.is_some();
        if is_marked {
            self.records.delete(mark, MARKER.len())?;
        }
        Ok(is_marked)
    }

    /// [`Self::purge_keyspace`] for the object of a value that is gone.
    pub(super) fn purge_object(&mut self, value: &Value) -> Result<bool> {
        let may_be_purged = self.can_purge() && value.encoding != RedisEncoding::Raw;
        let large = value.object.filter(|it| may_be_purged && it.len >= MIN_PURGED_MEMBERS);
        let Some(object) = large else { return Ok(false) };
        self.records.put(layout::purge_order(&layout::object(object.id)), MARKER).map(|()| true)
    }

    /// The orders that could cover a record or a prefix. A key in use has none.
    pub(super) fn orders_around(&self, record: &[u8]) -> impl Iterator<Item = Key> + use<> {
        let home = layout::split_home(record).map_or(Home::ROOT, |(home, _)| home);
        let is_flushed = home != Home::ROOT && self.catalog().db_of(home.keyspace()).is_none();
        let keyspace = is_flushed.then(|| layout::keyspace(home.keyspace()));
        let object = layout::object_of(record).map(layout::object);
        let (prefixes, can_purge) = ([keyspace, object].into_iter().flatten(), self.can_purge());
        prefixes.filter(move |_| can_purge).map(|prefix| layout::purge_order(&prefix))
    }

    /// Whether a record, or all with a prefix, must be left alone since a purge is to come.
    pub(super) fn is_left_to_purge(&mut self, record: &[u8]) -> Result<bool> {
        for order in self.orders_around(record) {
            if self.records.get(&order)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The marks that must exist while `meta` is a key's record in `keyspace`.
    pub(crate) fn marks_for(&self, keyspace: Keyspace, meta: &Meta) -> Vec<Key> {
        let homes = meta.object_ids().into_iter().flatten().map(|id| id.home.keyspace());
        let foreign = homes.filter(|home| *home != keyspace && self.can_purge());
        let in_use =
            |it: &Keyspace| *it != Home::ROOT.keyspace() && self.catalog().db_of(*it).is_some();
        foreign
            .flat_map(|home| [keyspace, home])
            .filter(in_use)
            .map(layout::foreign_objects_mark)
            .collect()
    }

    /// Sets the marks for a key's new record.
    pub(crate) fn mark_foreign_objects(&mut self, keyspace: Keyspace, meta: &Meta) -> Result<()> {
        if self.marks_for(keyspace, meta).is_empty() {
            return Ok(());
        }
        // The commit then goes through the root, and so conflicts with a flush of either keyspace.
        // The whole catalog may call for other marks than the cached one did.
        self.read_whole_catalog()?;
        for mark in self.marks_for(keyspace, meta) {
            if self.records.get(&mark)?.is_none() {
                self.records.put(mark, MARKER)?;
            }
        }
        Ok(())
    }
}
