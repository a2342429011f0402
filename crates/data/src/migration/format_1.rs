//! Where format 1 differs from the current one.
//!
//! ```text
//! record               key                                value
//! catalog              C                                  flushes, revision, a byte that is 1 while a
//!                                                         master is followed, the counters records,
//!                                                         the bindings, and flags unless they are 0
//! counters             S number                           last serial; then keyspace, keys, expiring,
//!                                                         indexed, repeated
//! meta                 M keyspace name                    as now, with everything at the root
//! expiry index entry   E keyspace shard time meta-key     as now
//! ```
//!
//! All objects and all garbage entries are at the root, and are as they would be there now. The
//! garbage entry of a flushed keyspace has the prefix `M keyspace`. A tree's header has no sizes.

use rutile_kv::Key;
use rutile_txn::Result;

use crate::encoding::catalog::{Binding, Catalog, Origin};
use crate::encoding::codec::Reader;
use crate::encoding::counters::{CountersRecord, Counts};
use crate::encoding::layout::{self, Keyspace};
use crate::encoding::meta::Meta;

/// What the keys of all meta records start with.
pub const METAS: &[u8] = b"M";

pub fn catalog(record: Option<&[u8]>) -> Result<Catalog> {
    let Some(mut reader) = record.map(Reader) else { return Ok(Catalog::default()) };
    let mut catalog = Catalog {
        keyspaces_issued: reader.count()?,
        revision: reader.number()?,
        ..Catalog::default()
    };
    catalog.is_following = reader.byte()? != 0;
    for _ in 0..reader.number()? {
        catalog.counters.push(reader.small_number()?);
    }
    for _ in 0..reader.number()? {
        let db = reader.small_number()?;
        catalog.bindings.push((db, Binding { keyspace: reader.number()?, epoch: reader.count()? }));
    }
    let flags = if reader.is_empty() { 0 } else { reader.byte()? };
    catalog.origin = match flags & 3 {
        1 => Origin::Copy,
        2 => Origin::New,
        _ => Origin::Own,
    };
    catalog.is_stopped = flags & 4 != 0;
    Ok(catalog)
}

/// It has only the first three counts.
pub fn counters(record: Option<&[u8]>) -> Result<CountersRecord> {
    let Some(mut reader) = record.map(Reader) else { return Ok(CountersRecord::default()) };
    let mut counters = CountersRecord { last_serial: reader.count()?, ..Default::default() };
    while !reader.is_empty() {
        let (keyspace, keys) = (reader.number()?, reader.signed()?);
        let (expiring, in_expiry_index) = (reader.signed()?, reader.signed()?);
        counters
            .key_counts
            .add(keyspace, Counts { keys, expiring, in_expiry_index, ..Counts::default() });
    }
    Ok(counters)
}

/// A meta record's keyspace and stored name.
pub fn split_meta(record: &[u8]) -> Result<(Keyspace, &[u8])> {
    let mut reader = Reader(record);
    reader.raw(METAS.len())?;
    Ok((reader.number()?, reader.0))
}

/// The entry in the expiry index of the meta record with this key, if it has one.
pub fn expiry_entry(record: &[u8], meta: &Meta) -> Result<Option<Key>> {
    let (keyspace, name) = split_meta(record)?;
    let keyspace = if meta.value.is_some() { keyspace } else { layout::PLACEHOLDER_INDEX };
    let queue = layout::expiry_shard(keyspace, (layout::position(name)? / 2 % 4) as u8);
    Ok(meta.sweep_due_at.map(|time| layout::timed(&queue, time, record)))
}

/// The first trimming cursor in the same database as `cursor`.
pub fn start_of_database(cursor: u64) -> u64 {
    cursor >> u32::BITS << u32::BITS
}
