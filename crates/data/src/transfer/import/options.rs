//! What an import may do, and what a user has asked of it.

use std::collections::BTreeMap;

use crate::encoding::catalog::Db;
use crate::keyspace;
use crate::keyspace::txn::Txn;
use crate::transfer::{Result, TransferError};

#[derive(Clone, Copy)]
pub struct ImportOptions {
    /// A key in a database beyond these is refused.
    pub databases: u32,
    /// The file replaces what the database holds. Otherwise a database that has keys is refused.
    pub replaces: bool,
    /// Commands follow the file, from a master or an append-only file, and will say when keys expire.
    pub is_from_master: bool,
}

impl ImportOptions {
    /// Fails if the database is not one to load into.
    pub fn admit(self, txn: &mut Txn, merges: bool) -> Result<()> {
        let cause = if txn.follows_master() && !self.is_from_master {
            "the database follows a master; end that with REPLICAOF NO ONE"
        } else if !self.replaces && !merges && !keyspace::counts(txn)?.is_empty() {
            "the database is not empty; `--replace` discards what it holds, and `rutile import --merge` adds to it"
        } else {
            return Ok(());
        };
        Err(TransferError::Refused(cause.into()))
    }
}

/// What a user may ask of an import besides. The default asks for nothing.
#[derive(Clone, Default)]
pub struct ImportChoices {
    /// The keys are added to those that the database has.
    pub merges: bool,
    /// Where the keys of a file's database go, if not to the same number.
    pub database_map: BTreeMap<u64, Db>,
    /// A key that cannot be loaded is left out.
    pub skips_bad_keys: bool,
    /// So is one whose name is taken.
    pub skips_clashes: bool,
}

impl ImportChoices {
    pub(super) fn map_db(&self, db: u64) -> u64 {
        self.database_map.get(&db).map_or(db, |db| (*db).into())
    }

    /// Refuses the file for the sake of a key that cannot be loaded, unless such keys are skipped.
    pub(super) fn permit_skip(&self, cause: String, terms: ImportOptions) -> Result<String> {
        const HINT: &str = "`rutile import --skip-bad-keys` leaves out such keys of an RDB file";
        match (self.skips_bad_keys, terms.is_from_master) {
            (true, _) => Ok(cause),
            (false, true) => Err(TransferError::Refused(cause)),
            (false, false) => Err(TransferError::Refused(format!("{cause}. {HINT}"))),
        }
    }
}
