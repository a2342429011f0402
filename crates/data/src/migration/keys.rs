//! Moving keys into their slots, each with its entry in the expiry index. Where the store has
//! regions, a key's object moves too, and the key stays where it is until all of that has.
//! Lists and streams are measured on the way, since format 1 has not kept their sizes.

use bytes::Bytes;
use rutile_kv::{Key, Record};
use rutile_txn::{Error, Result};

use super::progress::{Progress, Stage};
use super::{WORK_PER_STEP, format_1};
use crate::encoding::counters::Counts;
use crate::encoding::layout::{self, Home, Id, META_TAG};
use crate::encoding::meta::{Kind, Meta, Object, Value};
use crate::encoding::slot::slot_of;
use crate::keyspace::blob::Blob;
use crate::keyspace::entry::MARKER;
use crate::keyspace::garbage;
use crate::keyspace::txn::Txn;
use crate::types::tree::Tree;
use crate::types::{list, stream};

const KEYS_PER_STEP: usize = 2048;
/// Most objects are small, so the first records of this many keys' are fetched together.
const KEYS_PER_FETCH: usize = 64;
const RECORDS_PER_FIRST_PAGE: usize = 32;
const RECORDS_PER_PAGE: usize = 256;

/// Converts a step's worth of keys, from the cursor on.
pub fn convert(txn: &mut Txn, progress: &mut Progress) -> Result<()> {
    let end = layout::end_of(format_1::METAS);
    let records = txn.records.scan(&progress.cursor, &end, KEYS_PER_STEP)?;
    if records.is_empty() {
        progress.enter(Stage::Finishing, b"");
    }
    let limit = txn.work() + WORK_PER_STEP;
    for records in records.chunks(KEYS_PER_FETCH) {
        prefetch_objects(txn, records)?;
        for record in records {
            if !convert_one(txn, record, progress, limit)? {
                return Ok(());
            }
            (progress.cursor, progress.object_cursor) = (layout::after(&record.0), Key::new());
            if txn.work() >= limit {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn prefetch_objects(txn: &mut Txn, records: &[Record]) -> Result<()> {
    if !txn.records.snapshot().is_partitioned() {
        return Ok(());
    }
    let objects = records.iter().filter_map(|(_, meta)| Meta::decode(meta).ok()?.value?.object);
    let ranges =
        objects.map(|it| layout::object(it.id)).map(|it| (it.clone(), layout::end_of(&it)));
    txn.records.prefetch_scans(ranges.collect(), RECORDS_PER_FIRST_PAGE)
}

/// Returns false if the work reached `limit` before the key's object was converted.
fn convert_one(
    txn: &mut Txn,
    (key, stored): &Record,
    progress: &mut Progress,
    limit: u64,
) -> Result<bool> {
    // Damage is kept as it is, for `rutile check` to report.
    let parts = format_1::split_meta(key).ok().filter(|(_, name)| layout::position(name).is_ok());
    let Some((keyspace, stored_name)) = parts else { return Ok(true) };
    let (meta, is_flushed) = (Meta::decode(stored).ok(), txn.catalog().db_of(keyspace).is_none());
    // A placeholder serves a connection to a front end that can commit nothing any more.
    if is_flushed || meta.as_ref().is_some_and(|meta| meta.value.is_none()) {
        let objects =
            meta.iter().flat_map(|it| [it.long_name, it.value.as_ref().and_then(|it| it.object)]);
        objects.flatten().try_for_each(|object| garbage::discard_object(txn, object))?;
        return delete_old(txn, (key, stored), meta.as_ref()).map(|()| true);
    }
    let name = match (layout::plain_name(stored_name)?, meta.as_ref().and_then(|it| it.long_name)) {
        (None, Some(object)) => match Blob::of_object(object).read_all(txn) {
            Err(Error::Corrupt(_)) => Bytes::new(),
            name => name?,
        },
        (plain, _) => Bytes::copy_from_slice(plain.unwrap_or_default()),
    };
    let home = Home::new(keyspace, slot_of(&name));
    let new_key = layout::joined(&home.key(META_TAG), stored_name);
    let Some(mut meta) = meta else {
        txn.records.put(new_key, stored.clone())?;
        return delete_old(txn, (key, stored), None).map(|()| true);
    };
    if let Some(value) = &mut meta.value
        && !convert_object(txn, value, home, progress, limit)?
    {
        return Ok(false);
    }
    delete_old(txn, (key, stored), Some(&meta))?;
    // The first front end to join gets node id 0, and searches for its queues.
    meta.expiry_queue_owner =
        (meta.sweep_due_at.is_some() && txn.catalog().is_spread(keyspace)).then_some(0);
    if let Some((index, time)) = meta.index_entry() {
        txn.records.put(layout::expiry_entry(index, time, &new_key)?, MARKER)?;
    }
    // A long name stays at the root.
    txn.mark_foreign_objects(keyspace, &meta)?;
    let counts = meta.counts(&new_key, txn.registry.object_bytes);
    txn.records.put(new_key, meta.encode())?;
    // Format 1 has kept these three counts, and lacks the others.
    txn.note_key_change(keyspace, Counts { keys: 0, expiring: 0, in_expiry_index: 0, ..counts });
    progress.keys += 1;
    Ok(true)
}

fn delete_old(txn: &mut Txn, (key, stored): (&Key, &Bytes), meta: Option<&Meta>) -> Result<()> {
    if let Some(entry) = meta.map(|meta| format_1::expiry_entry(key, meta)).transpose()?.flatten() {
        txn.records.delete(entry, MARKER.len())?;
    }
    txn.records.delete(key.clone(), stored.len())
}

/// Shows `edit` the tree of a list or a stream, and returns the value's body after that. `None` for
/// other types, and for a damaged value.
pub(super) fn edit_tree(value: &Value, edit: impl FnOnce(&mut Tree)) -> Option<Bytes> {
    match value.kind {
        Kind::LIST => list::edit_tree(value, edit).ok(),
        Kind::STREAM => stream::edit_tree(value, edit).ok(),
        _ => None,
    }
}

/// Measures a value's object, and moves it from the root to `home` if the store has regions. Returns
/// whether that is finished.
fn convert_object(
    txn: &mut Txn,
    value: &mut Value,
    home: Home,
    progress: &mut Progress,
    limit: u64,
) -> Result<bool> {
    let Some(Object { id, len }) = value.object else { return Ok(true) };
    let mut tree = None;
    edit_tree(value, |found| tree = Some(found.clone()));
    let pages = tree.as_ref().and_then(Tree::pages_prefix);
    let moves = txn.records.snapshot().is_partitioned();
    let (from, to) = (layout::object(id), layout::object(Id { home, ..id }));

    if let Some(prefix) = if moves { Some(&from) } else { pages.as_ref() } {
        let visit = |txn: &mut Txn, (key, record): Record| {
            if let Some((tree, pages)) = tree.as_ref().zip(pages.as_ref())
                && key.starts_with(pages)
            {
                tree.measure_page(record.clone(), &mut progress.object_sizes);
            }
            if moves {
                txn.records.put(layout::joined(&to, &key[from.len()..]), record.clone())?;
                txn.records.delete(key, record.len())?;
            }
            Ok(())
        };
        if !walk(txn, prefix, &mut progress.object_cursor, limit, visit)? {
            return Ok(false);
        }
    }
    let sizes = std::mem::take(&mut progress.object_sizes);
    if let Some(body) = edit_tree(value, |tree| tree.set_sizes(sizes)) {
        value.body = body;
    }
    if moves {
        value.object = Some(Object { id: Id { home, ..id }, len });
    }
    Ok(true)
}

/// Visits the records under `prefix` from the cursor on, until the work reaches `limit`. Returns whether
/// none is left.
fn walk(
    txn: &mut Txn,
    prefix: &Key,
    cursor: &mut Key,
    limit: u64,
    mut visit: impl FnMut(&mut Txn, Record) -> Result<()>,
) -> Result<bool> {
    if !cursor.starts_with(prefix) {
        cursor.clone_from(prefix);
    }
    let mut page_len = RECORDS_PER_FIRST_PAGE;
    loop {
        let page = txn.records.scan(cursor, &layout::end_of(prefix), page_len)?;
        let next = page.get(page_len - 1).map(|(last, _)| layout::after(last));
        page.into_iter().try_for_each(|record| visit(txn, record))?;
        let Some(next) = next else { return Ok(true) };
        (*cursor, page_len) = (next, RECORDS_PER_PAGE);
        if txn.work() >= limit {
            return Ok(false);
        }
    }
}
