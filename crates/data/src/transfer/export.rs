//! Writes all that one transaction sees as an RDB file.

use std::io::Write;

use bytes::Bytes;
use rutile_kv::{Key, Record};
use rutile_rdb::{Dialect, Version, Writer};

use super::salvage::{LostKey, examine};
use super::{Out, Result, header, system_tables, write_value};
use crate::encoding::catalog::Db;
use crate::encoding::meta::Meta;
use crate::keyspace::databases::Live;
use crate::keyspace::entry::Entry;
use crate::keyspace::hooks::HookRegistry;
use crate::keyspace::txn::Txn;
use crate::keyspace::walk::MetaRecords;
use crate::keyspace::{self, positions};

const KEYS_PER_PAGE: usize = 1024;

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

/// How a file is written.
#[derive(Clone, Copy)]
pub struct FileFormat {
    pub dialect: Dialect,
    /// Whether the keys' long strings are compressed.
    pub compresses: bool,
}

impl Default for FileFormat {
    fn default() -> Self {
        Self { dialect: Dialect::Redis, compresses: true }
    }
}

/// `libraries` are the sources of the functions. With `on_loss`, a key that cannot be read is given to
/// that and left out, and does not end the export. Valkey's `dialect` is used only where Valkey could
/// not read Redis's, and can hold the data.
pub fn export(
    txn: &mut Txn,
    scope: Scope,
    FileFormat { dialect, compresses }: FileFormat,
    libraries: &[Bytes],
    out: &mut dyn Write,
    report: &mut dyn FnMut(Progress),
    mut on_loss: Option<&mut dyn FnMut(LostKey)>,
) -> Result<Progress> {
    let databases = if scope == Scope::Functions { Vec::new() } else { keyspace::counts(txn)? };
    let total_keys = databases.iter().map(|(_, counts)| counts.keys as u64).sum();
    let mut progress = Progress { keys: 0, total_keys };
    // A master may yet prolong a key that has expired by this clock.
    let horizon = if txn.follows_master() { 0 } else { txn.expiry_horizon() };

    let mut version = if libraries.is_empty() { Version::Redis5 } else { Version::Redis7 };
    for (db, _) in &databases {
        each_page(txn, *db, |txn, mut records| {
            if on_loss.is_some() {
                records.retain(|record| examine(txn, *db, record, horizon).is_none());
            }
            version = version.max(oldest_version(txn, records, horizon)?);
            // Nothing is written for a while, and this lets the receiver end the export.
            out.flush()?;
            Ok(version < Version::LATEST)
        })?;
    }

    let mut out = match (dialect, version) {
        (Dialect::Valkey, Version::Redis74) => Writer::file_for_valkey(out)?,
        _ => Writer::file_in(version, out)?,
    };
    header::write(txn, &mut out)?;
    libraries.iter().try_for_each(|source| out.library(source))?;
    if scope != Scope::Functions {
        system_tables::write(txn, scope == Scope::All, &mut out)?;
    }
    if compresses {
        out.start_compressing();
    }
    for (db, counts) in databases {
        out.database(db.into(), counts.keys as u64, counts.expiring as u64)?;
        each_page(txn, db, |txn, mut records| {
            if let Some(on_loss) = &mut on_loss {
                records.retain(|record| {
                    examine(txn, db, record, horizon).map(&mut *on_loss).is_none()
                });
            }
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
    let keys = MetaRecords::of(txn.resolve_binding(db)?.keyspace);
    let mut cursor = 0;
    loop {
        let (records, next) = positions::page(txn, &keys, cursor, KEYS_PER_PAGE)?;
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
        if let Some(rdb_version) = txn.data_type(value.kind)?.rdb_version {
            version = version.max(rdb_version(txn, entry)?);
        }
    }
    Ok(version)
}

/// Returns how many keys it wrote.
fn write_page(txn: &mut Txn, records: Vec<Record>, horizon: u64, out: &mut Out) -> Result<u64> {
    let registry = txn.registry;
    txn.records.prefetch(records.iter().filter_map(|(_, meta)| first_record(registry, meta)))?;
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

fn first_record(registry: &HookRegistry, meta: &Bytes) -> Option<Key> {
    let value = Meta::decode(meta).ok()?.value?;
    Some(registry.data_type(value.kind)?.first_record?(value.object?))
}
