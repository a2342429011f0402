//! How Redis would lay an array out, which is what ARINFO tells. It decides nothing about storage.
//!
//! Redis divides the indexes into *slices*, and keeps a directory of those in use. For high indexes
//! the directory has a second level, with an entry for each *block* of slices in use. ARINFO gives
//! both counts in constant time, so an array keeps them in its meta record.

use std::ops::Range;

use rutile_txn::Result;

use super::{Array, read_index};
use crate::encoding::codec::{Put, Reader};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

/// Redis's default for `array-slice-size`.
pub const SLICE_LEN: u64 = 4096;
const BLOCK_LEN: u64 = 2048 * SLICE_LEN;
/// Redis's default for `array-sparse-kmax`. A slice with more elements is dense.
const MAX_SPARSE_ELEMENTS: u64 = 10;
/// The least room that Redis allocates for a sparse slice's elements, or for blocks.
const MIN_CAPACITY: u64 = 4;

/// How many slices and blocks have an element.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Occupancy {
    slices: u64,
    blocks: u64,
}

impl Occupancy {
    pub fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self { slices: reader.count()?, blocks: reader.count()? })
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        out.number(self.slices);
        out.number(self.blocks);
    }

    /// Counts an index that is above all others, of which `previous` is the highest.
    pub fn add(&mut self, previous: Option<u64>, index: u64) {
        self.add_beside(&[previous], index);
    }

    /// Counts an index that lies between two others, or before the first.
    pub fn add_between(&mut self, previous: Option<u64>, index: u64, next: u64) {
        self.add_beside(&[previous, Some(next)], index);
    }

    fn add_beside(&mut self, neighbours: &[Option<u64>], index: u64) {
        let is_alone_in = |len| neighbours.iter().flatten().all(|other| other / len != index / len);
        self.slices += u64::from(is_alone_in(SLICE_LEN));
        self.blocks += u64::from(is_alone_in(BLOCK_LEN));
    }

    /// Applies a change, given the counts before and after it for the changed elements together
    /// with their two neighbours.
    pub fn adjust(&mut self, before: Self, after: Self) {
        self.slices = (self.slices + after.slices).saturating_sub(before.slices);
        self.blocks = (self.blocks + after.blocks).saturating_sub(before.blocks);
    }
}

/// Totals over an array's slices. A capacity is the number of elements that there is room for.
#[derive(Default)]
pub struct SliceStats {
    pub dense: u64,
    pub dense_elements: u64,
    pub dense_capacity: u64,
    pub sparse: u64,
    pub sparse_capacity: u64,
}

impl Array {
    pub fn slices(&self) -> u64 {
        self.occupancy.slices
    }

    /// The blocks in use, or zero while the directory has one level.
    pub fn blocks(&self) -> u64 {
        if self.len > BLOCK_LEN { self.occupancy.blocks } else { 0 }
    }

    /// The entries that the top level of the directory has room for.
    pub fn directory_size(&self) -> u64 {
        match self.blocks() {
            0 => self.len.div_ceil(SLICE_LEN).next_power_of_two(),
            blocks => blocks.next_power_of_two().max(MIN_CAPACITY),
        }
    }

    /// Looks up only the first and the last element of each slice.
    pub fn slice_stats(&self, txn: &mut Txn) -> Result<SliceStats> {
        let mut stats = SliceStats::default();
        let mut start = 0;
        while start < self.count() {
            let first = self.index_at(txn, start)?;
            let next_slice = (first | (SLICE_LEN - 1)).saturating_add(1);
            let end = self.rank(txn, next_slice)?.max(start + 1);
            let count = end - start;
            if count <= MAX_SPARSE_ELEMENTS {
                stats.sparse += 1;
                stats.sparse_capacity +=
                    count.next_power_of_two().clamp(MIN_CAPACITY, MAX_SPARSE_ELEMENTS);
            } else {
                let span = self.index_at(txn, end - 1)?.wrapping_sub(first) % SLICE_LEN + 1;
                stats.dense += 1;
                stats.dense_elements += count;
                stats.dense_capacity += span.next_power_of_two();
            }
            start = end;
        }
        Ok(stats)
    }

    /// Counts afresh for the elements at `ranks`, as far as there are any.
    pub(super) fn occupancy_of(&self, txn: &mut Txn, ranks: Range<u64>) -> Result<Occupancy> {
        let mut cursor = self.tree.cursor(ranks, Direction::Forward);
        let (mut last, mut occupancy) = (None, Occupancy::default());
        while let Some(head) = cursor.next_head(txn)? {
            let index = read_index(&mut Reader(head))?;
            occupancy.add(last.replace(index), index);
        }
        Ok(occupancy)
    }
}
