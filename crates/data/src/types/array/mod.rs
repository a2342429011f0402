//! Arrays: strings at any of 2⁶⁴ − 1 indexes.
//!
//! An array is a sorted tree of its elements, each led by its index, so gaps take no room and no
//! time. Two words are kept apart here: an element's *index* is the one that clients gave it, and its
//! *rank* is the number of elements before it.

mod registration;
mod ring;
mod slices;
#[cfg(test)]
mod tests;
mod transfer;

use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

pub(crate) use self::registration::TYPE;
use self::slices::Occupancy;
pub use self::slices::{SLICE_LEN, SliceStats};
use crate::encoding::catalog::Db;
use crate::encoding::codec::{Put, Reader, put_ordered, read_ordered};
use crate::encoding::meta::{Kind, RedisEncoding, Value};
use crate::keyspace::check::{UsedRecords, ensure};
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::types::tree::{Cursor, Direction, Shape, Tree};

/// One less than the greatest number, so that a length always fits.
pub const MAX_INDEX: u64 = u64::MAX - 1;

const INCONSISTENT: Error = Error::Corrupt("an array's elements do not match its header");

/// A key that holds an array or is missing. Changes count only once [`Array::save`] is called.
pub struct Array {
    entry: Entry,
    tree: Tree,
    /// The highest index in use, plus one.
    len: u64,
    /// Where the next insertion goes. It is above [`MAX_INDEX`] once the indexes are used up.
    next_index: u64,
    occupancy: Occupancy,
    changed: bool,
}

/// Elements with their indexes. It must not be used after its array has changed.
pub struct Elements(Cursor);

impl Elements {
    pub fn next(&mut self, txn: &mut Txn) -> Result<Option<(u64, Bytes)>> {
        let Some(element) = self.0.next(txn)? else { return Ok(None) };
        let mut reader = Reader(&element);
        Ok(Some((read_index(&mut reader)?, reader.rest_of(&element))))
    }
}

/// What an element starts with in the tree. Keys sort as their indexes do.
fn key(index: u64) -> Key {
    let mut key = Key::new();
    put_ordered(&mut key, index);
    key
}

fn read_index(reader: &mut Reader) -> Result<u64> {
    Some(read_ordered(reader)?).filter(|index| *index <= MAX_INDEX).ok_or(INCONSISTENT)
}

impl Array {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        let Some(value) = entry.value_of(Kind::ARRAY)? else {
            let (tree, occupancy) = (Tree::new(Shape::SORTED, None), Occupancy::default());
            return Ok(Self { entry, tree, len: 0, next_index: 0, occupancy, changed: false });
        };
        let mut body = Reader(&value.body);
        let (len, next_index) = (body.number()?, body.number()?);
        let occupancy = Occupancy::decode(&mut body)?;
        let owner = value.object.map(|object| object.id);
        let tree = Tree::decode(Shape::SORTED, owner, &value.body, &mut body)?;
        if tree.len() > len {
            return Err(INCONSISTENT);
        }
        Ok(Self { entry, tree, len, next_index, occupancy, changed: false })
    }

    /// The highest index in use, plus one.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The number of elements.
    pub fn count(&self) -> u64 {
        self.tree.len()
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// Where the next insertion goes. It is above [`MAX_INDEX`] once the indexes are used up.
    pub fn next_index(&self) -> u64 {
        self.next_index
    }

    pub fn set_next_index(&mut self, index: u64) {
        self.next_index = index;
        self.changed = true;
    }

    /// Fetches the pages of indexes that are about to be used, in one round trip for each level.
    pub fn prefetch(&self, txn: &mut Txn, indexes: impl IntoIterator<Item = u64>) -> Result<()> {
        if !txn.records.batches_reads() {
            return Ok(());
        }
        let keys: Vec<_> = indexes.into_iter().filter(|index| *index < self.len).map(key).collect();
        self.tree.prefetch_probes(txn, &keys)
    }

    pub fn get(&self, txn: &mut Txn, index: u64) -> Result<Option<Bytes>> {
        if index < self.len { self.tree.value_of(txn, &key(index)) } else { Ok(None) }
    }

    /// The number of elements at `indexes`, which are not read.
    pub fn count_in(&self, txn: &mut Txn, indexes: RangeInclusive<u64>) -> Result<u64> {
        self.ranks(txn, indexes).map(|ranks| ranks.end - ranks.start)
    }

    /// The first `limit` elements at `indexes`, going in `direction`.
    pub fn elements(
        &self,
        txn: &mut Txn,
        indexes: RangeInclusive<u64>,
        direction: Direction,
        limit: u64,
    ) -> Result<Elements> {
        let Range { start, end } = self.ranks(txn, indexes)?;
        let count = limit.min(end - start);
        let ranks = match direction {
            Direction::Forward => start..start + count,
            Direction::Backward => end - count..end,
        };
        Ok(Elements(self.tree.cursor(ranks, direction)))
    }

    /// What each of `indexes` holds, in rising order. The caller bounds their number.
    pub fn values(
        &self,
        txn: &mut Txn,
        indexes: RangeInclusive<u64>,
    ) -> Result<Vec<Option<Bytes>>> {
        /// Filling in this many gaps counts as one unit of work.
        const INDEXES_PER_WORK: u64 = 16;
        let (first, last) = (*indexes.start(), *indexes.end());
        txn.charge((last - first) / INDEXES_PER_WORK)?;
        let mut values = vec![None; (last - first) as usize + 1];
        let mut elements = self.elements(txn, indexes, Direction::Forward, u64::MAX)?;
        while let Some((index, value)) = elements.next(txn)? {
            *values.get_mut(index.wrapping_sub(first) as usize).ok_or(INCONSISTENT)? = Some(value);
        }
        Ok(values)
    }

    /// Stores elements one after another, and returns how many of their indexes were free. No index
    /// may be above [`MAX_INDEX`].
    pub fn set(&mut self, txn: &mut Txn, mut elements: &[(u64, Bytes)]) -> Result<u64> {
        self.prefetch(txn, elements.iter().map(|(index, _)| *index))?;
        self.changed = true;
        let old_count = self.count();
        while let [(index, value), rest @ ..] = elements {
            if *index < self.len {
                self.put(txn, *index, value)?;
                elements = rest;
                continue;
            }
            let rising = 1 + elements.windows(2).take_while(|pair| pair[0].0 < pair[1].0).count();
            self.append(txn, &elements[..rising])?;
            elements = &elements[rising..];
        }
        Ok(self.count() - old_count)
    }

    /// Removes the elements at `indexes`, and returns how many there were.
    pub fn remove(&mut self, txn: &mut Txn, indexes: RangeInclusive<u64>) -> Result<u64> {
        let (Range { start, end }, old_count) = (self.ranks(txn, indexes)?, self.count());
        let removed = end - start;
        if removed == 0 {
            return Ok(0);
        }
        self.changed = true;
        // The slices are counted among the elements that go, or among those that stay if they are fewer.
        let neighbour = start.saturating_sub(1);
        let before = (removed <= old_count / 2).then(|| self.occupancy_of(txn, neighbour..end + 1));
        let before = before.transpose()?;
        match (start, end) {
            (0, _) => self.tree.keep_range(txn, end..old_count)?,
            _ if end == old_count => self.tree.keep_range(txn, 0..start)?,
            _ => self.tree.remove_range(txn, start..end)?,
        }
        match before {
            Some(before) => {
                self.occupancy.adjust(before, self.occupancy_of(txn, neighbour..start + 1)?)
            }
            None => self.occupancy = self.occupancy_of(txn, 0..self.count())?,
        }
        if end == old_count {
            self.len = if start == 0 { 0 } else { self.index_at(txn, neighbour)? + 1 };
        }
        Ok(removed)
    }

    /// Stores the changes, if there are any. An array with no elements left is deleted.
    pub fn save(mut self, txn: &mut Txn) -> Result<()> {
        if !self.changed {
            return Ok(());
        }
        if self.is_empty() {
            return self.entry.delete(txn).map(drop);
        }
        let (object, mut body) = (self.tree.object(), Vec::new());
        body.number(self.len);
        body.number(self.next_index);
        self.occupancy.encode(&mut body);
        self.tree.encode(&mut body);
        let value = Value {
            kind: Kind::ARRAY,
            encoding: RedisEncoding::Hashtable,
            expires_at: self.entry.expires_at(),
            fields_expire_at: None,
            object,
            body: body.into(),
        };
        self.entry.put(txn, value)
    }

    fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        let (mut last, mut occupancy) = (None, Occupancy::default());
        self.tree.audit(txn, used, &mut |element| {
            let index = read_index(&mut Reader(element))?;
            ensure(element.starts_with(&key(index)), "an index is malformed")?;
            ensure(last < Some(index), "an index is repeated")?;
            occupancy.add(last.replace(index), index);
            Ok(())
        })?;
        ensure(last == self.len.checked_sub(1), "its length does not match its last index")?;
        ensure(occupancy == self.occupancy, "its count of slices is wrong")?;
        self.entry.audit_len(self.count())
    }

    /// Stores an element whose index is below the length.
    fn put(&mut self, txn: &mut Txn, index: u64, value: &[u8]) -> Result<()> {
        let (key, old_count) = (key(index), self.count());
        // A tree that is all in its meta record costs no reads or writes, which are what is charged.
        txn.charge(1)?;
        self.tree.put_key(txn, &key, value)?;
        if self.count() > old_count {
            let (rank, _) = self.tree.rank(txn, &key)?;
            let previous = rank.checked_sub(1).map(|rank| self.index_at(txn, rank)).transpose()?;
            self.occupancy.add_between(previous, index, self.index_at(txn, rank + 1)?);
        }
        Ok(())
    }

    /// Stores elements whose indexes rise from the length or above. This leaves full pages behind.
    fn append(&mut self, txn: &mut Txn, elements: &[(u64, Bytes)]) -> Result<()> {
        for (index, _) in elements {
            self.occupancy.add(self.len.checked_sub(1), *index);
            self.len = index + 1;
        }
        let keyed = elements.iter().map(|(index, value)| [&key(*index)[..], value].concat());
        self.tree.insert_at(txn, self.count(), keyed)
    }

    /// The number of elements below `index`.
    fn rank(&self, txn: &mut Txn, index: u64) -> Result<u64> {
        let has_no_gaps = self.count() == self.len;
        if index == 0 || index >= self.len || has_no_gaps {
            return Ok(index.min(self.count()));
        }
        self.tree.rank(txn, &key(index)).map(|(rank, _)| rank)
    }

    fn ranks(&self, txn: &mut Txn, indexes: RangeInclusive<u64>) -> Result<Range<u64>> {
        let start = self.rank(txn, *indexes.start())?;
        Ok(start..self.rank(txn, indexes.end().saturating_add(1))?.max(start))
    }

    /// The index of an element that exists.
    fn index_at(&self, txn: &mut Txn, rank: u64) -> Result<u64> {
        read_index(&mut Reader(&self.tree.head(txn, rank)?.ok_or(INCONSISTENT)?))
    }

    fn all_elements(&self) -> Elements {
        Elements(self.tree.cursor(0..self.count(), Direction::Forward))
    }
}
