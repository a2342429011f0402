//! Walks over records that are ordered by the position of their names: a keyspace's keys, or a
//! collection's fields. A cursor is just a position, so it needs no state and never goes stale.

use rutile_kv::{Key, Record};
use rutile_txn::Result;

use crate::encoding::layout;
use crate::keyspace::txn::Txn;

/// A random pick chooses among this many neighbours, which evens out the gaps between positions.
pub const NEIGHBOURS: usize = 16;

fn key_at(prefix: &[u8], position: u64) -> Key {
    match u32::try_from(position) {
        Ok(position) => layout::joined(prefix, &position.to_be_bytes()),
        Err(_) => layout::end_of(prefix),
    }
}

/// About `count` records from `cursor` on, and the next cursor, which is 0 after the last.
pub fn page(txn: &mut Txn, prefix: &[u8], cursor: u64, count: usize) -> Result<(Vec<Record>, u64)> {
    let position = |(key, _): &Record| layout::position(&key[prefix.len()..]).map(u64::from);
    let (start, end) = (key_at(prefix, cursor), layout::end_of(prefix));
    let mut records = txn.records.scan(&start, &end, count.saturating_add(1))?;
    let Some(next) = records.get(count).map(position).transpose()? else { return Ok((records, 0)) };
    // Names that share a position go in one page.
    let boundary = key_at(prefix, next);
    records.retain(|(key, _)| *key < boundary);
    if !records.is_empty() {
        return Ok((records, next));
    }
    let records = txn.records.scan(&boundary, &key_at(prefix, next + 1), usize::MAX)?;
    Ok((records, (next + 1) % (1 << u32::BITS)))
}

/// A random one of the records that `accept` takes, or `None` if it takes none.
pub fn pick<T>(
    txn: &mut Txn,
    prefix: &[u8],
    mut accept: impl FnMut(Record) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let middle = key_at(prefix, txn.random_below(1 << u32::BITS));
    let mut candidates = Vec::new();
    for (mut start, end) in [(middle.clone(), layout::end_of(prefix)), (prefix.into(), middle)] {
        let mut limit = NEIGHBOURS - candidates.len().min(NEIGHBOURS);
        while candidates.len() < NEIGHBOURS {
            let records = txn.records.scan(&start, &end, limit)?;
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
