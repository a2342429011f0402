//! The garbage queue. Deleting a large value or a whole database only queues the prefix of its
//! records, and the sweeper deletes them later, a page at a time. The largest garbage on TiKV is
//! [purged](super::purge) instead.

use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::layout::{self, GARBAGE_TAG, Home, Keyspace, META_TAG, OBJECT_TAG, SlotQueue};
use crate::encoding::meta::{Meta, Object, Value};
use crate::keyspace::blob::Blob;
use crate::keyspace::txn::Txn;

/// What a flush claims to free, so that a cluster whose disks are nearly full lets it through. It is
/// more than the catalog and the counters records that the flush rewrites.
const FLUSH_FREES_BYTES: u64 = 1 << 20;

impl Txn<'_> {
    /// Leaves all records that start with `prefix` to the sweeper.
    pub(crate) fn queue_as_garbage(&mut self, prefix: &[u8]) -> Result<()> {
        // An entry must not be purged with one keyspace while its records are in another.
        let is_near = layout::split_home(prefix)
            .is_ok_and(|(home, _)| home.keyspace() == self.home.keyspace());
        let home = if is_near { self.home } else { Home::ROOT };
        let queue = self.reserve_queue_in(home, GARBAGE_TAG, self.now_ms());
        let queue = queue.map_or_else(|| layout::GARBAGE.into(), SlotQueue::prefix);
        self.records.put(layout::timed(&queue, self.now_ms(), prefix), prefix.to_vec())
    }

    /// Leaves a keyspace that no database is on any more to the sweeper.
    pub(crate) fn discard_keyspace(&mut self, keyspace: Keyspace) -> Result<()> {
        let was_spread = self.catalog().is_spread(keyspace);
        self.edit_catalog()?.spread.retain(|(spread, _)| *spread != keyspace);
        self.home = Home::ROOT;
        if self.can_purge() {
            self.records.note_freed(FLUSH_FREES_BYTES);
        }
        if !self.purge_keyspace(keyspace, was_spread)? {
            self.queue_as_garbage(&layout::keyspace(keyspace))?;
        }
        self.queue_as_garbage(&layout::expiry_index(keyspace))
    }
}

/// Leaves an object to the sweeper. That works for any type, even one that this release lacks.
pub fn discard_object(txn: &mut Txn, object: Object) -> Result<()> {
    txn.queue_as_garbage(&layout::object(object.id))
}

/// Frees the object, if any, of a value that is gone.
pub fn free_object(txn: &mut Txn, value: &Value) -> Result<()> {
    let Some(object) = value.object else { return Ok(()) };
    if txn.purge_object(value)? {
        return Ok(());
    }
    match txn.registry.data_type(value.kind) {
        Some(data_type) => (data_type.free)(txn, object),
        None => discard_object(txn, object),
    }
}

/// The range of records that a garbage entry still stands for, unless the entry is gone.
pub fn remaining_range(txn: &mut Txn, garbage: &Key) -> Result<Option<(Key, Key)>> {
    let end = layout::end_of(layout::split_entry(garbage)?.2);
    Ok(txn.records.get(garbage)?.map(|start| (Key::from_slice(&start), end)))
}

/// Deletes up to `page_len` of a garbage entry's records, and returns how many it met.
pub fn delete_garbage_page(txn: &mut Txn, garbage: &Key, page_len: usize) -> Result<usize> {
    let Some((start, end)) = remaining_range(txn, garbage)? else { return Ok(0) };
    if txn.is_left_to_purge(garbage)? {
        return Ok(0);
    }
    if txn.is_left_to_purge(layout::split_entry(garbage)?.2)? {
        return txn.records.delete(garbage.clone(), start.len()).map(|()| 0);
    }
    let records = txn.records.scan(&start, &end, page_len)?;
    // Objects in a flushed keyspace are passed over here, and freed when their keys are met. That
    // spares an object whose key has been moved to another database.
    let is_object = layout::object_of(layout::split_entry(garbage)?.2).is_some();
    let stays = |key: &Key| layout::object_of(key).filter(|_| !is_object);
    match records.get(page_len - 1) {
        Some((last, _)) => {
            let past_objects = stays(last).map(|it| layout::end_of(&it.home.key(OBJECT_TAG)));
            let next = past_objects.unwrap_or_else(|| layout::after(last));
            txn.records.put(garbage.clone(), next.to_vec())?;
        }
        None => txn.records.delete(garbage.clone(), start.len())?,
    }
    let count = records.len();
    txn.home = Home::ROOT;
    for (key, record) in records.into_iter().filter(|(key, _)| stays(key).is_none()) {
        let tag = layout::tag_of(&key);
        if tag == Some(GARBAGE_TAG)
            && let Ok((_, _, prefix)) = layout::split_entry(&key)
        {
            // Nobody sweeps the queues of a flushed keyspace, so their entries move to the root.
            txn.records
                .put(layout::timed(layout::GARBAGE, txn.now_ms(), prefix), record.clone())?;
        }
        if tag == Some(META_TAG)
            && let Ok(meta) = Meta::decode(&record)
            && !has_damaged_type(txn, &meta)?
        {
            // A placeholder may still serve a watcher. It stays until its entry in the expiry index is due.
            let Some(value) = &meta.value else { continue };
            free_object(txn, value)?;
            meta.long_name.map(|name| Blob::of_object(name).free(txn)).transpose()?;
        }
        txn.records.delete(key, record.len())?;
    }
    Ok(count)
}

/// The object that a damaged record names may be another key's, and must be left alone.
fn has_damaged_type(txn: &mut Txn, meta: &Meta) -> Result<bool> {
    match meta.value.as_ref().map(|value| txn.data_type_if_known(value.kind)) {
        Some(Err(Error::Corrupt(_))) => Ok(true),
        other => other.transpose().map(|_| false),
    }
}
