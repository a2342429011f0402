//! Walks over records that are ordered by the position of their names: a keyspace's keys, or a
//! collection's fields. A cursor is just a position, so it needs no state and never goes stale.

use rutile_kv::{Key, Record};
use rutile_txn::Result;

use crate::encoding::layout;
use crate::keyspace::txn::Txn;

/// A random pick chooses among this many neighbours, which evens out the gaps between positions.
pub const NEIGHBOURS: usize = 16;

/// Records in the order of a number, their cursor.
pub trait Ordered {
    /// How many cursors there are.
    fn cursor_count(&self) -> u64;

    /// The least key with this cursor. Beyond the last cursor, it is the end of all the records.
    fn key_at(&self, cursor: u64) -> Key;

    fn cursor_of(&self, key: &[u8]) -> Result<u64>;

    fn scan(&self, txn: &mut Txn, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>>;
}

/// The records whose keys are this prefix and a name.
pub struct Named<'a>(pub &'a [u8]);

impl Ordered for Named<'_> {
    fn cursor_count(&self) -> u64 {
        1 << u32::BITS
    }

    fn key_at(&self, cursor: u64) -> Key {
        match u32::try_from(cursor) {
            Ok(position) => layout::joined(self.0, &position.to_be_bytes()),
            Err(_) => layout::end_of(self.0),
        }
    }

    fn cursor_of(&self, key: &[u8]) -> Result<u64> {
        layout::position(&key[self.0.len()..]).map(u64::from)
    }

    fn scan(&self, txn: &mut Txn, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        txn.records.scan(start, end, limit)
    }
}

/// About `count` records from `cursor` on, and the next cursor, which is 0 after the last.
pub fn page(
    txn: &mut Txn,
    all: &impl Ordered,
    cursor: u64,
    count: usize,
) -> Result<(Vec<Record>, u64)> {
    let (start, end) = (all.key_at(cursor), all.key_at(all.cursor_count()));
    let mut records = all.scan(txn, &start, &end, count.saturating_add(1))?;
    let next = records.get(count).map(|(key, _)| all.cursor_of(key)).transpose()?;
    let Some(next) = next else { return Ok((records, 0)) };
    // Names that share a cursor go in one page.
    let boundary = all.key_at(next);
    records.retain(|(key, _)| *key < boundary);
    if !records.is_empty() {
        return Ok((records, next));
    }
    let records = all.scan(txn, &boundary, &all.key_at(next + 1), usize::MAX)?;
    Ok((records, (next + 1) % all.cursor_count()))
}

/// A random one of the records that `accept` takes, or `None` if it takes none.
pub fn pick<T>(
    txn: &mut Txn,
    all: &impl Ordered,
    mut accept: impl FnMut(Record) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let middle = all.key_at(txn.random_below(all.cursor_count()));
    let mut candidates = Vec::new();
    for (mut start, end) in
        [(middle.clone(), all.key_at(all.cursor_count())), (all.key_at(0), middle)]
    {
        let mut limit = NEIGHBOURS - candidates.len().min(NEIGHBOURS);
        while candidates.len() < NEIGHBOURS {
            let records = all.scan(txn, &start, &end, limit)?;
            let next = records.get(limit - 1).map(|(last, _)| layout::after(last));
            for record in records {
                candidates.extend(accept(record)?);
            }
            let Some(next) = next else { break };
            (start, limit) = (next, (limit * 2).min(1024));
        }
    }
    if candidates.is_empty() {
        return Ok(None);
    }
    let index = txn.random_below(candidates.len() as u64);
    Ok(Some(candidates.swap_remove(index as usize)))
}
