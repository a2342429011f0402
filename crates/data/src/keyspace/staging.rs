//! Where an import builds its databases: under numbers that no client can select.
//!
//! Only one import can have staged databases, and the import record says which. A new import takes
//! over, and the sweeper clears up after one whose lease has run out. Either way the old import
//! fails at its next commit.

use rutile_txn::Result;

use crate::encoding::catalog::{Catalog, Db, FIRST_ASIDE, FIRST_STAGED};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Keyspace};
use crate::keyspace::databases;
use crate::keyspace::txn::Txn;

/// Each of an import's commits renews its lease for this long.
const LEASE_MS: u64 = 5 * 60 * 1000;

/// The import's token, and the end of its lease.
fn holder(txn: &mut Txn) -> Result<Option<(u64, u64)>> {
    let Some(record) = txn.records.get(layout::IMPORT)? else { return Ok(None) };
    let mut reader = Reader(&record);
    Ok(Some((reader.number()?, reader.number()?)))
}

fn staged(catalog: &Catalog) -> Vec<(Db, Keyspace)> {
    catalog.moved().filter(|(db, _)| (FIRST_STAGED..FIRST_ASIDE).contains(db)).collect()
}

pub fn is_held_by(txn: &mut Txn, token: u64) -> Result<bool> {
    Ok(holder(txn)?.is_some_and(|(holder, _)| holder == token))
}

pub fn renew_lease(txn: &mut Txn, token: u64) -> Result<()> {
    let mut record = Vec::new();
    record.number(token);
    record.number(txn.now_ms() + LEASE_MS);
    txn.records.put(layout::IMPORT.into(), record)
}

/// The number under which `db` is staged.
pub fn ensure_staged(txn: &mut Txn, db: Db) -> Result<Db> {
    let place = FIRST_STAGED + db;
    if txn.catalog().binding(place).epoch == 0 {
        let catalog = txn.edit_catalog()?;
        let keyspace = catalog.new_keyspace();
        catalog.bind(place, keyspace);
    }
    Ok(place)
}

/// Leaves all that is staged to the sweeper.
pub fn clear(txn: &mut Txn) -> Result<()> {
    for (place, keyspace) in staged(txn.catalog()) {
        txn.edit_catalog()?.unbind(place);
        txn.discard_keyspace(keyspace)?;
    }
    txn.records.delete(layout::IMPORT.into(), 0)
}

/// Puts what is staged in the place of all databases.
pub fn switch(txn: &mut Txn) -> Result<()> {
    txn.break_log();
    databases::flush(txn, None)?;
    fill_empty_databases(txn)?;
    txn.records.delete(layout::IMPORT.into(), 0)
}

/// Puts what is staged in the place of each database that has no keys. Returns the other databases
/// for which something is staged.
pub fn fill_empty_databases(txn: &mut Txn) -> Result<Vec<Db>> {
    let in_use = databases::counts(txn)?;
    let mut others = Vec::new();
    note_import(txn)?;
    for (place, keyspace) in staged(txn.catalog()) {
        let db = place - FIRST_STAGED;
        if in_use.iter().any(|(used, _)| *used == db) {
            others.push(db);
            continue;
        }
        txn.break_log();
        let catalog = txn.edit_catalog()?;
        let old = catalog.binding(db).keyspace;
        catalog.unbind(place);
        catalog.bind(db, keyspace);
        // A database without keys may still have records in its slots.
        if catalog.spread_keyspaces().any(|spread| spread == old) {
            txn.discard_keyspace(old)?;
        } else {
            txn.remove_mark(old)?;
        }
    }
    Ok(others)
}

/// Has the sweeper search all slots, since it does not know the queues that an import has written to.
pub fn note_import(txn: &mut Txn) -> Result<()> {
    txn.edit_catalog()?.imports += 1;
    Ok(())
}

/// The token of an import whose lease cannot be trusted, because the clock has been set back since
/// or `has_leapt` ahead. It costs no read while nothing is staged.
pub fn mistimed(txn: &mut Txn, has_leapt: bool) -> Result<Option<u64>> {
    let holder = if staged(txn.catalog()).is_empty() { None } else { holder(txn)? };
    let is_mistimed = |until| has_leapt || until > txn.now_ms() + LEASE_MS;
    Ok(holder.filter(|(_, until)| is_mistimed(*until)).map(|(token, _)| token))
}

/// Whether there are staged databases whose import has lost its lease. It costs no read while
/// nothing is staged.
pub fn is_abandoned(txn: &mut Txn) -> Result<bool> {
    Ok(!staged(txn.catalog()).is_empty()
        && holder(txn)?.is_none_or(|(_, until)| until < txn.now_ms()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Bench;

    /// The databases in `tests/formats` have no import under way.
    #[test]
    fn a_stored_import_is_read() {
        let found = Bench::new().run(|txn| {
            txn.records.put(b"I"[..].into(), b"\xac\x02\x07".to_vec())?;
            holder(txn)
        });
        assert_eq!(found, Some((300, 7)));
    }
}
