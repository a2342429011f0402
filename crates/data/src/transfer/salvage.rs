//! Telling the keys of a damaged database that can be exported from those that cannot.

use bytes::Bytes;
use rutile_kv::Record;
use rutile_rdb::Writer;

use super::{Result, write_value};
use crate::encoding::catalog::Db;
use crate::keyspace::check::UsedRecords;
use crate::keyspace::databases::Live;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;

/// A key that is left out of an export.
pub struct LostKey {
    pub db: Db,
    /// `None` if not even that can be read.
    pub name: Option<Bytes>,
    pub cause: String,
}

/// Checks the key and serializes it to nowhere, since a file cannot take back half a value.
pub fn examine(txn: &mut Txn, db: Db, record: &Record, horizon: u64) -> Option<LostKey> {
    let mut name = None;
    let mut try_out = || -> Result<()> {
        let entry = || Entry::as_stored(record.0.clone(), Some(&record.1));
        let (Some(key), Some(kind)) = (Live::of(record.clone(), horizon)?, entry()?.kind()) else {
            return Ok(());
        };
        let name = name.insert(key.name(txn)?);
        (txn.data_type(kind)?.check)(txn, entry()?, &mut UsedRecords::default())?;
        write_value(txn, entry()?, name, &mut Writer::payload(&mut std::io::sink()))
    };
    let cause = try_out().err()?.to_string();
    Some(LostKey { db, name, cause })
}
