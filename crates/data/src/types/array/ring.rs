//! An array as a ring buffer.
//!
//! No size is stored. The ring is taken to be as long as the array, and its newest element is the
//! one before the next index, or the last one if that index is zero.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::{Array, Elements, Occupancy};
use crate::keyspace::txn::Txn;
use crate::types::tree::{Direction, Shape, Tree};

/// A ring that is resized is copied in batches that hold about this much memory.
const BATCH_BYTES: usize = 256 << 10;

impl Array {
    /// Inserts values into a ring of `size` indexes, which is at least one.
    pub fn insert_in_ring(&mut self, txn: &mut Txn, size: u64, values: &[Bytes]) -> Result<()> {
        let has_wrapped = (1..self.len).contains(&self.next_index);
        if size < self.len || (size > self.len && has_wrapped) {
            self.unwrap_ring(txn, size.min(self.len))?;
        }
        let mut elements = Vec::with_capacity(values.len());
        for value in values {
            let index = self.next_index % size;
            elements.push((index, value.clone()));
            self.next_index = index + 1;
        }
        self.set(txn, &elements).map(drop)
    }

    /// What the `count` indexes up to the newest hold, the oldest first. As in Redis, it looks at no
    /// more indexes than the array has elements.
    pub fn latest(&self, txn: &mut Txn, count: u64) -> Result<Vec<Option<Bytes>>> {
        let count = count.min(self.count());
        if count == 0 {
            return Ok(Vec::new());
        }
        let end = if self.next_index == 0 { self.len } else { self.next_index };
        let mut values = match count.saturating_sub(end) {
            0 => Vec::new(),
            wrapped => self.values(txn, self.len - wrapped..=self.len - 1)?,
        };
        values.append(&mut self.values(txn, end.saturating_sub(count)..=end - 1)?);
        Ok(values)
    }

    /// Keeps the newest elements, at most `most` and none before a gap, and moves them to the
    /// indexes from zero on, the oldest first.
    fn unwrap_ring(&mut self, txn: &mut Txn, most: u64) -> Result<()> {
        let end = self.next_index.checked_sub(1).map_or(self.len, |newest| newest % self.len + 1);
        let newer = self.run_before(txn, end, most)?;
        let older = match newer.end - newer.start {
            kept if kept == end => self.run_before(txn, self.len, most - kept)?,
            _ => 0..0,
        };
        // The copy gets an object of its own, and saving it frees the old one.
        let old = std::mem::replace(&mut self.tree, Tree::new(Shape::SORTED, None));
        self.len = 0;
        self.occupancy = Occupancy::default();
        for ranks in [older, newer] {
            self.append_all(txn, Elements(old.cursor(ranks, Direction::Forward)))?;
        }
        self.next_index = self.len;
        Ok(())
    }

    /// The ranks of the elements, at most `most`, that lead up to the index `end` without a gap.
    fn run_before(&self, txn: &mut Txn, end: u64, most: u64) -> Result<Range<u64>> {
        let end_rank = self.rank(txn, end)?;
        // A binary search for the run's length: it is at least `low`, and at most `high`.
        let mut low = 0;
        let mut high = most.min(end_rank).min(end);
        while low < high {
            let length = (low + high).div_ceil(2);
            match self.index_at(txn, end_rank - length)? == end - length {
                true => low = length,
                false => high = length - 1,
            }
        }
        Ok(end_rank - low..end_rank)
    }

    /// Appends the values of `elements` without gaps.
    fn append_all(&mut self, txn: &mut Txn, mut elements: Elements) -> Result<()> {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while let Some((_, value)) = elements.next(txn)? {
            bytes += size_of::<(u64, Bytes)>() + value.len();
            batch.push((self.len + batch.len() as u64, value));
            if bytes >= BATCH_BYTES {
                self.append(txn, &std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        self.append(txn, &batch)
    }
}
