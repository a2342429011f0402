//! Adds staged keys to databases that have keys of their own, a page at a time.

use bytes::Bytes;

use super::{Result, TransferError};
use crate::encoding::catalog::{Db, FIRST_STAGED};
use crate::encoding::slot::SLOTS;
use crate::keyspace::entry::Entry;
use crate::keyspace::share::{names_to_move, stored_names};
use crate::keyspace::txn::Txn;

const PAGE_LEN: usize = 2000;

pub struct Page {
    /// The names that the database has already.
    pub clashes: Vec<Bytes>,
    pub next: Option<u64>,
}

/// Looks at the staged keys of `db` from `cursor` on. With `moves`, those that do not clash go to `db`.
pub fn page(txn: &mut Txn, db: Db, cursor: u64, moves: bool) -> Result<Page> {
    let staged = FIRST_STAGED + db;
    let list = if moves { names_to_move } else { stored_names };
    let (names, next) = list(txn, staged, cursor, SLOTS, PAGE_LEN)?;
    for db in moves.then_some(staged).into_iter().chain([db]) {
        txn.prefetch(db, names.iter().map(|name| &name[..]))?;
    }
    let mut clashes = Vec::new();
    for name in names {
        let mut target = Entry::open(txn, db, &name)?;
        if target.exists() {
            clashes.push(name);
        } else if moves {
            txn.verbatim(|txn| Entry::open(txn, staged, &name)?.move_to(txn, &mut target))?;
        }
    }
    Ok(Page { clashes, next: Some(next).filter(|next| *next != 0) })
}

/// The message about a key that is there already.
pub fn clash(db: Db, name: &[u8]) -> String {
    format!("key \"{}\" is in database {db} already", rutile_rdb::excerpt(name))
}

pub fn refusal(cause: String) -> TransferError {
    TransferError::Refused(format!(
        "{cause}. `rutile import --skip-clashes` keeps the key that was first"
    ))
}
