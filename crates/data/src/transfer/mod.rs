//! Values and whole databases in Redis's serialization, in both directions.
//!
//! Each type writes itself out a member at a time, and takes itself back in pieces that may be in
//! different transactions. Both happen [verbatim](Txn::verbatim): nothing expires on the way.

mod bloom;
mod export;
mod header;
mod import;
mod merge;
mod pieces;
mod restore;
mod salvage;
mod shard_snapshot;
mod system_tables;

use bytes::Bytes;
pub use rutile_rdb::Dialect;
use rutile_rdb::Part;
use rutile_rdb::payload::Payload;

pub use self::export::{FileFormat, Progress, Scope, export};
pub use self::header::Header;
pub use self::import::{Import, ImportChoices, ImportOptions, last_import};
use self::restore::{Restorer, Target};
pub use self::salvage::LostKey;
pub use self::shard_snapshot::{ShardBatch, ShardSnapshot, StoredBatch};
use crate::encoding::catalog::Db;
use crate::keyspace::entry::Entry;
pub use crate::keyspace::serialization::TransferError;
use crate::keyspace::serialization::{Out, payload, write_value};
use crate::keyspace::txn::Txn;

pub type Result<T> = std::result::Result<T, TransferError>;

/// Twice the longest argument, so that the longest string fits.
const MAX_PAYLOAD_BYTES: usize = 1 << 30;
/// How much of a payload is unpacked before it is stored.
const PIECE_BYTES: usize = 1 << 20;

/// The payload of DUMP, for a key that exists.
pub fn dump(txn: &mut Txn, entry: Entry) -> Result<Vec<u8>> {
    txn.verbatim(|txn| payload(txn, entry, MAX_PAYLOAD_BYTES))
}

/// Reads a payload through, and returns whether it holds a value.
pub fn is_sound(txn: &mut Txn, payload: Payload) -> rutile_txn::Result<bool> {
    let mut has_parts = false;
    let read = payload.value(|_, part| {
        has_parts = true;
        Result::Ok(txn.records.charge_bytes(part.weight())?)
    });
    match read {
        Err(TransferError::Txn(error)) => Err(error),
        read => Ok(read.is_ok() && has_parts),
    }
}

/// Gives a missing key the value in a payload that [is sound](is_sound).
pub fn restore(txn: &mut Txn, db: Db, name: &Bytes, payload: Payload) -> Result<()> {
    let (mut restorer, mut parts, mut weight) = (Restorer::default(), Vec::<Part>::new(), 0);
    let (mut target, mut is_first) = (None, true);
    let mut store = |target: &Target, parts: Vec<Part>| {
        txn.verbatim(|txn| restorer.add(txn, target, std::mem::take(&mut is_first), &parts))
    };
    payload.value(|kind, part| {
        let target =
            target.get_or_insert_with(|| Target { db, name: name.clone(), kind, expires_at: None });
        if weight >= PIECE_BYTES {
            store(target, std::mem::take(&mut parts))?;
            weight = 0;
        }
        weight += part.weight();
        parts.push(part);
        Result::Ok(())
    })?;
    Ok(target.map_or(Ok(()), |target| store(&target, parts))?)
}
