//! Operations on whole databases.
//!
//! Walks skip expired keys without deleting them: a walk that wrote would conflict with every
//! other writer.

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_kv::Record;
use rutile_resp::int_bytes;
use rutile_txn::{Error, Result};

use crate::encoding::catalog::{Db, FIRST_STAGED};
use crate::encoding::counters::Counts;
use crate::encoding::layout::{self, META_TAG};
use crate::encoding::meta::{Kind, Meta, Value};
use crate::encoding::slot::{SLOTS, Slot};
use crate::keyspace::blob::Blob;
use crate::keyspace::positions::{self, Named};
use crate::keyspace::txn::Txn;
use crate::keyspace::walk::MetaRecords;

/// How old [`RecentCounts`] may be.
const RECENT_MS: u64 = 5_000;

/// The databases that hold keys, in order. This reads the counters records and scans nothing.
pub fn counts(txn: &mut Txn) -> Result<Vec<(Db, Counts)>> {
    counts_of(txn, None)
}

/// The keys of one database, with those that have expired and are still stored.
pub fn count(txn: &mut Txn, db: Db) -> Result<i64> {
    Ok(counts_of(txn, Some(db))?.first().map_or(0, |(_, counts)| counts.keys))
}

fn counts_of(txn: &mut Txn, only: Option<Db>) -> Result<Vec<(Db, Counts)>> {
    txn.read_whole_catalog()?;
    let key_counts = txn.read_key_counts(only.map(|db| txn.catalog().binding(db).keyspace))?;
    let in_use =
        key_counts.iter().filter_map(|(keyspace, n)| Some((txn.catalog().db_of(keyspace)?, n)));
    let mut counts: Vec<_> = in_use.filter(|(db, _)| *db < FIRST_STAGED).collect();
    counts.sort_unstable_by_key(|(db, _)| *db);
    Ok(counts)
}

/// Counts for monitoring. They are exact unless a keyspace is spread, which makes counting dear:
/// then a reading serves for a few seconds, or until the catalog changes.
#[derive(Default)]
pub struct RecentCounts(Mutex<Option<Reading>>);

struct Reading {
    at_ms: u64,
    catalog_version: u64,
    counts: Vec<(Db, Counts)>,
}

impl RecentCounts {
    /// Whether a count costs only a few records.
    pub fn are_cheap(txn: &mut Txn) -> Result<bool> {
        txn.read_whole_catalog()?;
        Ok(txn.catalog().spread.is_empty())
    }

    /// Counts now, and has that serve later calls of [`Self::get`]. The transaction must only read.
    pub fn refresh(&self, txn: &mut Txn) -> Result<Vec<(Db, Counts)>> {
        let counts = counts(txn)?;
        let (at_ms, catalog_version) = (txn.now_ms(), txn.catalog().version);
        *self.0.lock() = Some(Reading { at_ms, catalog_version, counts: counts.clone() });
        Ok(counts)
    }

    pub fn get(&self, txn: &mut Txn) -> Result<Vec<(Db, Counts)>> {
        txn.read_whole_catalog()?;
        // What a writer sees may never be committed.
        if txn.catalog().spread.is_empty() || txn.records.require_writable().is_ok() {
            return counts(txn);
        }
        let (at_ms, catalog_version) = (txn.now_ms(), txn.catalog().version);
        if let Some(last) = &*self.0.lock()
            && last.catalog_version == catalog_version
            && last.at_ms.abs_diff(at_ms) < RECENT_MS
        {
            return Ok(last.counts.clone());
        }
        self.refresh(txn)
    }
}

/// The keys of all databases, with those that have expired and are still stored.
pub fn total_keys(txn: &mut Txn) -> Result<u64> {
    Ok(counts(txn)?.iter().map(|(_, counts)| counts.keys.max(0) as u64).sum())
}

/// A reading that moves with every change to the database, through any front end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeReading {
    /// It only grows. A flush counts as one change.
    pub changes: u64,
    pub keys: u64,
}

impl ChangeReading {
    pub fn read(txn: &mut Txn) -> Result<Self> {
        let changes = txn.issued_ids()?.wrapping_add(txn.catalog().rebindings());
        Ok(Self { changes, keys: total_keys(txn)? })
    }

    /// About how many changes there have been since `earlier`. It is 0 only if there were none.
    pub fn since(self, earlier: Self) -> u64 {
        self.changes.abs_diff(earlier.changes).max(earlier.keys.saturating_sub(self.keys))
    }
}

/// Empties one database, or all of them, by pointing it at a new keyspace.
pub fn flush(txn: &mut Txn, only: Option<Db>) -> Result<()> {
    let counts = counts_of(txn, only)?;
    if !counts.is_empty() {
        txn.log(only, &[if only.is_some() { "FLUSHDB" } else { "FLUSHALL" }]);
    }
    for (db, n) in counts {
        txn.events.stats.keys.changes += n.keys.unsigned_abs();
        txn.events.stats.keys.grown_bytes -= n.bytes;
        let catalog = txn.edit_catalog()?;
        let (old, new) = (catalog.binding(db).keyspace, catalog.new_keyspace());
        catalog.bind(db, new);
        txn.discard_keyspace(old)?;
        txn.ready_keys.databases_changed = true;
    }
    txn.events.note_flush();
    Ok(())
}

pub fn swap(txn: &mut Txn, first: Db, second: Db) -> Result<()> {
    if first != second {
        txn.log(None, &["SWAPDB".into(), int_bytes(first), int_bytes(second)]);
        let catalog = txn.edit_catalog()?;
        let keyspaces = [second, first].map(|db| catalog.binding(db).keyspace);
        catalog.bind(first, keyspaces[0]);
        catalog.bind(second, keyspaces[1]);
        txn.ready_keys.databases_changed = true;
        txn.events.note_flush();
        for trigger in txn.registry.triggers {
            (trigger.on_swap)(txn, first, second)?;
        }
    }
    Ok(())
}

/// The live keys among about `count` records from `cursor` on, and the next cursor.
pub fn scan(txn: &mut Txn, db: Db, cursor: u64, count: usize) -> Result<(Vec<(Bytes, Kind)>, u64)> {
    scan_until(txn, db, cursor, SLOTS, count)
}

/// The same for a walk that ends before the slot `end`.
pub(super) fn scan_until(
    txn: &mut Txn,
    db: Db,
    cursor: u64,
    end: Slot,
    count: usize,
) -> Result<(Vec<(Bytes, Kind)>, u64)> {
    let keyspace = txn.resolve_binding(db)?.keyspace;
    txn.depend_on(Some(keyspace))?;
    let (records, next) =
        positions::page(txn, &MetaRecords::of(keyspace).until(end), cursor, count)?;
    let mut keys = Vec::with_capacity(records.len());
    for record in records {
        if let Some(key) = Live::of(record, txn.now_ms())? {
            txn.data_type_if_known(key.value.kind)?;
            keys.push((key.name(txn)?, key.value.kind));
        }
    }
    Ok((keys, next))
}

pub fn random_key(txn: &mut Txn, db: Db) -> Result<Option<Bytes>> {
    let (keyspace, now) = (txn.resolve_binding(db)?.keyspace, txn.now_ms());
    txn.depend_on(Some(keyspace))?;
    let live = |record| Live::of(record, now);
    let Some(key) = positions::pick(txn, &MetaRecords::of(keyspace), live)? else {
        return Ok(None);
    };
    // A random position nearly always falls between two slots, so that pick favours a slot's first
    // keys. A second pick, within the slot, gives its other keys their chance.
    let in_slot = layout::split_meta(&key.record)?.0.key(META_TAG);
    positions::pick(txn, &Named(&in_slot), live)?.unwrap_or(key).name(txn).map(Some)
}

/// A key that a walk has met, and that has not expired.
pub(crate) struct Live {
    pub record: rutile_kv::Key,
    long_name: Option<Blob>,
    pub value: Value,
}

impl Live {
    pub fn of((record, value): Record, now_ms: u64) -> Result<Option<Self>> {
        let meta = Meta::decode(&value)?;
        let value = meta.value.filter(|value| value.expires_at.is_none_or(|at| at >= now_ms));
        let long_name = meta.long_name.map(Blob::of_object);
        Ok(value.map(|value| Self { record, long_name, value }))
    }

    pub fn name(&self, txn: &mut Txn) -> Result<Bytes> {
        match (layout::plain_name(layout::split_meta(&self.record)?.1)?, self.long_name) {
            (Some(name), _) => Ok(Bytes::copy_from_slice(name)),
            (None, Some(blob)) => blob.read_all(txn),
            (None, None) => Err(Error::Corrupt("a key's long name is missing")),
        }
    }
}
