//! Builds a key from the parts of its value, a piece at a time.

use bytes::Bytes;
use rutile_rdb::{Kind, Part};
use rutile_txn::{Error, Result};

use crate::encoding::catalog::Db;
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{Carried, Piece};
use crate::keyspace::txn::Txn;

pub const REPEATED_KEY: &str = "the key is repeated";

#[derive(Clone)]
pub struct Target {
    pub db: Db,
    pub name: Bytes,
    pub kind: Kind,
    pub expires_at: Option<u64>,
}

/// What one piece leaves for the next, which may be in another transaction.
#[derive(Clone, Default)]
pub struct Restorer {
    carried: Carried,
}

impl Restorer {
    /// The transaction must be verbatim, and `parts` not empty.
    pub fn add(
        &mut self,
        txn: &mut Txn,
        target: &Target,
        is_first: bool,
        parts: &[Part],
    ) -> Result<()> {
        let entry = Entry::open(txn, target.db, &target.name)?;
        if is_first && entry.exists() {
            return Err(Error::Malformed(REPEATED_KEY));
        }
        // What a type logs as it is changed does not tell all that it is rebuilt with.
        entry.note_for_log(txn)?;
        let data_type =
            txn.registry.types.iter().find(|data_type| data_type.rdb_kind == target.kind);
        let data_type = data_type.ok_or(Error::Malformed("the value's type is not supported"))?;
        let expires_at = target.expires_at;
        (data_type.restore)(txn, entry, Piece { parts, expires_at, carried: &mut self.carried })?;
        if is_first && expires_at.is_some() {
            let mut entry = Entry::open(txn, target.db, &target.name)?;
            if entry.expires_at() != expires_at {
                entry.set_expiry(txn, expires_at)?;
            }
        }
        Ok(())
    }
}
