//! Writes all that one transaction sees as an RDB file.

use std::io::Write;

use bytes::Bytes;
use rutile_rdb::{Head, Version, Writer};
use rutile_store::Record;

use super::{Out, Result, header, shelves, write_value};
use crate::blob::Blob;
use crate::keyspace::{self, Live};
use crate::meta::{Kind, Meta};
use crate::stream::Stream;
use crate::{Db, Entry, Hash, List, Str, Txn, layout, positions};

const KEYS_PER_PAGE: usize = 1024;
/// How much of a long string is read at a time.
const STRING_PIECE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub keys: u64,
    /// It includes keys that have expired, which are left out.
    pub total_keys: u64,
}

/// What a file is to hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Functions,
    /// The hashes of passwords are not for everyone who may take a snapshot.
    AllButUsers,
    All,
}

/// `libraries` are the sources of the functions.
pub fn export(
    txn: &mut Txn,
    scope: Scope,
    libraries: &[Bytes],
    out: &mut dyn Write,
    report: &mut dyn FnMut(Progress),
) -> Result<Progress> {
    let databases = if scope == Scope::Functions { Vec::new() } else { keyspace::counts(txn)? };
    let total_keys = databases.iter().map(|(_, counts)| counts.keys as u64).sum();
    let mut progress = Progress { keys: 0, total_keys };
    // A master may yet prolong a key that has expired by this clock.
    let horizon = if txn.is_read_only() { 0 } else { txn.now_ms() };

    let mut version = if libraries.is_empty() { Version::Redis5 } else { Version::Redis7 };
    for (db, _) in &databases {
        each_page(txn, *db, |txn, records| {
            version = version.max(oldest_version(txn, records, horizon)?);
            // Nothing is written for a while, and this lets the receiver end the export.
            out.flush()?;
            Ok(version < Version::Redis74)
        })?;
    }

    let mut out = Writer::file_in(version, out)?;
    header::write(txn, &mut out)?;
    libraries.iter().try_for_each(|source| out.library(source))?;
    if scope != Scope::Functions {
        shelves::write(txn, scope == Scope::All, &mut out)?;
    }
    for (db, counts) in databases {
        out.database(db.into(), counts.keys as u64, counts.expiring as u64)?;
        each_page(txn, db, |txn, records| {
            progress.keys += write_page(txn, records, horizon, &mut out)?;
            report(progress);
            Ok(true)
        })?;
    }
    out.finish()?.flush()?;
    Ok(progress)
}

/// Gives a database's meta records to `visit`, for as long as it returns true.
fn each_page(
    txn: &mut Txn,
    db: Db,
    mut visit: impl FnMut(&mut Txn, Vec<Record>) -> Result<bool>,
) -> Result<()> {
    let prefix = layout::metas(txn.catalog().binding(db).keyspace);
    let mut cursor = 0;
    loop {
        let (records, next) = positions::page(txn, &prefix, cursor, KEYS_PER_PAGE)?;
        if !txn.verbatim(|txn| visit(txn, records))? || next == 0 {
            return Ok(());
        }
        cursor = next;
    }
}

/// The oldest version that holds all of these keys.
fn oldest_version(txn: &mut Txn, records: Vec<Record>, horizon: u64) -> Result<Version> {
    let mut version = Version::default();
    for (key, record) in records {
        let entry = Entry::as_stored(key, Some(&record))?;
        let Some(value) =
            entry.value().filter(|value| value.expires_at.is_none_or(|at| at >= horizon))
        else {
            continue;
        };
        if value.fields_expire_at.is_some() {
            if Hash::of(entry)?.first_expiry(txn)?.is_some() {
                return Ok(Version::Redis74);
            }
        } else if value.kind == Kind::Stream
            && let Some(mut stream) = Stream::of(entry)?
        {
            version = version.max(stream.oldest_version(txn)?);
        }
    }
    Ok(version)
}

/// Returns how many keys it wrote.
fn write_page(txn: &mut Txn, records: Vec<Record>, horizon: u64, out: &mut Out) -> Result<u64> {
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
    Ok(keys)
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
