//! Walking and counting a part of a database, for clients that ask each of several servers for its
//! own keys. The answers for all shares together cover each key once.

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::Result;

use crate::encoding::catalog::Db;
use crate::encoding::counters::Counts;
use crate::encoding::layout;
use crate::encoding::meta::{Kind, Meta};
use crate::encoding::slot::{SLOTS, Slot};
use crate::keyspace::txn::Txn;
use crate::keyspace::walk::{CURSOR_BITS, MetaRecords};
use crate::keyspace::{databases, positions};

/// A share's keys are counted one by one while shares average at most this many. That reads about
/// as many records as counting a spread database does.
const MAX_COUNTED_KEYS: i64 = SLOTS as i64;
/// Counting reads this many records at a time.
const COUNT_PAGE_LEN: usize = 1000;
/// Well within what a replica may fall behind.
const MAX_MOVED_BYTES: i64 = 4 << 20;

/// One of `count` runs of slots, which are equally long give or take a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// The one of `count` shares that has this slot.
    pub fn containing(slot: Slot, count: usize) -> Self {
        Self { index: ((usize::from(slot) + 1) * count - 1) / usize::from(SLOTS), count }
    }

    pub fn slots(self) -> Range<Slot> {
        let start = |index| (index * usize::from(SLOTS) / self.count) as Slot;
        start(self.index)..start(self.index + 1)
    }

    /// Its even part of a database's counts. The parts of all shares add up to the whole.
    pub fn apportion(self, whole: Counts) -> Counts {
        Counts { keys: self.part_of(whole.keys), expiring: self.part_of(whole.expiring), ..whole }
    }

    fn part_of(self, total: i64) -> i64 {
        let before = |index: usize| i128::from(total) * index as i128 / self.count as i128;
        (before(self.index + 1) - before(self.index)) as i64
    }

    /// Its keys, with those that have expired and are still stored. No record counts the keys of a
    /// slot, so in a large database this is only an even part of the total.
    pub fn count_keys(self, txn: &mut Txn, db: Db) -> Result<i64> {
        let total = databases::count(txn, db)?;
        if self == Self::WHOLE || total == 0 || total > MAX_COUNTED_KEYS * self.count as i64 {
            return Ok(self.part_of(total));
        }
        count_in_slots(txn, db, self.slots())
    }

    /// A page of its keys, and the next cursor.
    ///
    /// A cursor also says how many shares there were when its walk began, and the walk ends where
    /// its share ended then. So a walk is not disturbed by a server that joins or leaves.
    pub fn scan(
        self,
        txn: &mut Txn,
        db: Db,
        cursor: u64,
        count: usize,
    ) -> Result<(Vec<(Bytes, Kind)>, u64)> {
        let (other_shares, position) = match cursor {
            0 => (self.count as u64 - 1, first_cursor(self.slots().start)),
            _ => (cursor >> CURSOR_BITS, cursor % (1 << CURSOR_BITS)),
        };
        let share = Self::containing((position >> u32::BITS) as Slot, other_shares as usize + 1);
        let (keys, next) = databases::scan_until(txn, db, position, share.slots().end, count)?;
        Ok((keys, if next == 0 { 0 } else { other_shares << CURSOR_BITS | next }))
    }
}

pub(crate) fn first_cursor(slot: Slot) -> u64 {
    u64::from(slot) << u32::BITS
}

pub(crate) fn slot_at(cursor: u64) -> Slot {
    (cursor >> u32::BITS) as Slot
}

/// The names among about `count` records from `cursor` on and before the slot `end`, with those that
/// have expired and are still stored, and the next cursor. It puts nothing into the read set.
pub(crate) fn stored_names(
    txn: &mut Txn,
    db: Db,
    cursor: u64,
    end: Slot,
    count: usize,
) -> Result<(Vec<Bytes>, u64)> {
    let all = MetaRecords::of(txn.resolve_binding(db)?.keyspace).until(end);
    let (records, next) = positions::page(txn, &all, cursor, count)?;
    Ok((names_in(txn, records)?, next))
}

fn names_in(txn: &mut Txn, records: Vec<(Key, Bytes)>) -> Result<Vec<Bytes>> {
    let mut names = Vec::with_capacity(records.len());
    for record in records {
        if let Some(key) = databases::Live::of(record, 0)? {
            names.push(key.name(txn)?);
        }
    }
    Ok(names)
}

/// [`stored_names`], for keys that are to be moved to a database that clients see. The change log then
/// gets their whole values, so while that is on the page is also bounded by their size.
pub(crate) fn names_to_move(
    txn: &mut Txn,
    db: Db,
    cursor: u64,
    end: Slot,
    mut count: usize,
) -> Result<(Vec<Bytes>, u64)> {
    let all = MetaRecords::of(txn.resolve_binding(db)?.keyspace).until(end);
    loop {
        let (records, next) = positions::page(txn, &all, cursor, count)?;
        let mut bytes = 0;
        for (record, stored) in records.iter().filter(|_| txn.is_logged()) {
            bytes += Meta::decode(stored)?.counts(record, txn.registry.object_bytes).bytes;
        }
        if bytes <= MAX_MOVED_BYTES || count <= 1 {
            return Ok((names_in(txn, records)?, next));
        }
        count /= 2;
    }
}

/// Counts the keys in some slots by reading them, with those that have expired and are still stored.
pub fn count_in_slots(txn: &mut Txn, db: Db, slots: Range<Slot>) -> Result<i64> {
    Ok(count_by_slot(txn, db, slots)?.into_iter().sum())
}

/// The same, with a count for each of the slots in turn.
pub fn count_by_slot(txn: &mut Txn, db: Db, slots: Range<Slot>) -> Result<Vec<i64>> {
    let keyspace = txn.resolve_binding(db)?.keyspace;
    txn.depend_on(Some(keyspace))?;
    let records = MetaRecords::of(keyspace).until(slots.end);
    let (mut counts, mut cursor) = (vec![0; slots.len()], first_cursor(slots.start));
    loop {
        let (page, next) = positions::page(txn, &records, cursor, COUNT_PAGE_LEN)?;
        for (key, _) in &page {
            let slot = layout::split_meta(key)?.0.slot();
            counts[usize::from(slot - slots.start)] += 1;
        }
        if next == 0 {
            return Ok(counts);
        }
        cursor = next;
    }
}

/// Up to `limit` of a slot's live keys.
pub fn keys_in_slot(txn: &mut Txn, db: Db, slot: Slot, limit: usize) -> Result<Vec<Bytes>> {
    let (mut names, mut cursor) = (Vec::new(), first_cursor(slot));
    while names.len() < limit {
        let count = COUNT_PAGE_LEN.min(limit);
        let (page, next) = databases::scan_until(txn, db, cursor, slot + 1, count)?;
        names.extend(page.into_iter().map(|(name, _)| name));
        if next == 0 {
            break;
        }
        cursor = next;
    }
    names.truncate(limit);
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_each_slot_and_each_key_once() {
        for count in [1, 2, 3, 7, 100, 1024] {
            let shares = || (0..count).map(|index| Share { index, count });
            assert!(shares().flat_map(Share::slots).eq(0..SLOTS));
            for share in shares() {
                assert!(share.slots().all(|slot| Share::containing(slot, count) == share));
            }
            for total in [0, 1, 1_000_003, i64::MAX] {
                assert_eq!(shares().map(|share| share.part_of(total)).sum::<i64>(), total);
            }
        }
    }
}
