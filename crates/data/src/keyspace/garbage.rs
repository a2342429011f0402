//! The garbage queue. Deleting a large value or a whole database only queues the prefix of its
//! records, and the sweeper deletes them later, a page at a time.

use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::layout;
use crate::encoding::meta::{Meta, Object, Value};
use crate::keyspace::blob::Blob;
use crate::keyspace::txn::Txn;

impl Txn<'_> {
    /// Leaves all records that start with `prefix` to the sweeper.
    pub(crate) fn discard(&mut self, prefix: &[u8]) -> Result<()> {
        self.records.put(layout::timed(layout::GARBAGE, self.now_ms(), prefix), prefix.to_vec())
    }
}

/// Leaves an object to the sweeper. That works for any type, even one that this release lacks.
pub fn discard_object(txn: &mut Txn, object: Object) -> Result<()> {
    txn.discard(&layout::object(object.id))
}

/// Frees the object, if any, of a value that is gone.
pub fn free_object(txn: &mut Txn, value: &Value) -> Result<()> {
    let Some(object) = value.object else { return Ok(()) };
    match txn.registry.data_type(value.kind) {
        Some(data_type) => (data_type.free)(txn, object),
        None => discard_object(txn, object),
    }
}

/// The range of records that a garbage entry still stands for, unless the entry is gone.
pub fn rest_of(txn: &mut Txn, garbage: &Key) -> Result<Option<(Key, Key)>> {
    let end = layout::end_of(layout::split_timed(layout::GARBAGE, garbage)?.1);
    Ok(txn.records.get(garbage)?.map(|start| (Key::from_slice(&start), end)))
}

/// Deletes up to `page_len` of a garbage entry's records, and returns how many it met.
pub fn collect_page(txn: &mut Txn, garbage: &Key, page_len: usize) -> Result<usize> {
    let Some((start, end)) = rest_of(txn, garbage)? else { return Ok(0) };
    let records = txn.records.scan(&start, &end, page_len)?;
    match records.get(page_len - 1) {
        Some((last, _)) => txn.records.put(garbage.clone(), layout::after(last).to_vec())?,
        None => txn.records.delete(garbage.clone(), start.len())?,
    }
    let count = records.len();
    for (key, record) in records {
        if key.first() == Some(&layout::META_TAG)
            && let Ok(meta) = Meta::decode(&record)
            && !has_damaged_type(txn, &meta)?
        {
            // A placeholder may still serve a watcher, and is deleted through its own expiry index.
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
