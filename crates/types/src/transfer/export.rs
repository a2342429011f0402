//! Writes all that one transaction sees as an RDB file.

use std::io::Write;

use bytes::Bytes;
use rutile_rdb::{Head, Writer};
use rutile_store::Record;

use super::{Out, Result, shelves, write_value};
use crate::blob::Blob;
use crate::keyspace::{self, Live};
use crate::meta::{Kind, Meta};
use crate::{Db, Entry, List, Str, Txn, layout, positions};

const KEYS_PER_PAGE: usize = 1024;
/// How much of a long string is read at a time.
const STRING_PIECE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub keys: u64,
    /// It includes keys that have expired, which are left out.
    pub total_keys: u64,
}

/// `libraries` are the sources of the functions. Without `report`, they are all that is written.
pub fn export(
    txn: &mut Txn,
    libraries: &[Bytes],
    out: &mut dyn Write,
    report: Option<&mut dyn FnMut(Progress)>,
) -> Result<Progress> {
    let (mut out, mut progress) = (Writer::file(out)?, Progress::default());
    out.aux(b"rutile-ver", env!("CARGO_PKG_VERSION").as_bytes())?;
    out.aux(b"ctime", (txn.now_ms() / 1000).to_string().as_bytes())?;
    libraries.iter().try_for_each(|source| out.library(source))?;
    if let Some(report) = report {
        shelves::write(txn, &mut out)?;
        let databases = keyspace::counts(txn)?;
        progress.total_keys = databases.iter().map(|(_, counts)| counts.keys as u64).sum();
        // A master may yet prolong a key that has expired by this clock.
        let horizon = if txn.is_read_only() { 0 } else { txn.now_ms() };
        for (db, counts) in databases {
            out.database(db.into(), counts.keys as u64, counts.expiring as u64)?;
            let mut cursor = Some(0);
            while let Some(start) = cursor {
                let (keys, next) =
                    txn.verbatim(|txn| write_page(txn, db, start, horizon, &mut out))?;
                progress.keys += keys;
                report(progress);
                cursor = (next != 0).then_some(next);
            }
        }
    }
    out.finish()?.flush()?;
    Ok(progress)
}

/// Returns how many keys it wrote, and the next cursor.
fn write_page(
    txn: &mut Txn,
    db: Db,
    cursor: u64,
    horizon: u64,
    out: &mut Out,
) -> Result<(u64, u64)> {
    let prefix = layout::metas(txn.catalog().binding(db).keyspace);
    let (records, next) = positions::page(txn, &prefix, cursor, KEYS_PER_PAGE)?;
    txn.records.prefetch(records.iter().filter_map(first_chunk))?;
    let mut keys = 0;
    for record in records {
        let entry = Entry::as_stored(record.0.clone(), Some(&record.1))?;
        let Some(key) = Live::of(record, horizon)? else { continue };
        let name = key.name(txn)?;
        entry.expires_at().map(|at| out.expiry(at)).transpose()?;
        write_value(txn, entry, &name, out)?;
        keys += 1;
    }
    Ok((keys, next))
}

/// Most long strings have one chunk, so a page of them can share a round trip.
fn first_chunk((_, record): &Record) -> Option<rutile_store::Key> {
    let value = Meta::decode(record).ok()?.value.filter(|value| value.kind == Kind::String)?;
    Some(Blob::of_object(value.object?).first_key())
}

pub fn write_string(txn: &mut Txn, string: &Str, name: &[u8], out: &mut Out) -> Result<()> {
    let len = string.len();
    if len <= STRING_PIECE_BYTES {
        return Ok(out.begin(name, Head::WholeString(&string.read(txn, 0..len)?))?);
    }
    out.begin(name, Head::String { bytes: len as u64 })?;
    for start in (0..len).step_by(STRING_PIECE_BYTES) {
        out.chunk(&string.read(txn, start..start + STRING_PIECE_BYTES)?)?;
    }
    Ok(())
}

pub fn write_list(txn: &mut Txn, list: &List, name: &[u8], out: &mut Out) -> Result<()> {
    out.begin(name, Head::List { len: list.len() })?;
    let mut cursor = list.cursor();
    while let Some(element) = cursor.next(txn)? {
        out.member(&element)?;
    }
    Ok(())
}
