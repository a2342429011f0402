//! Removing a range of elements. Only the pages on the paths to its two ends are rewritten.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::balance::Fill;
use super::page::{DAMAGED, Page};
use super::{Direction, Tree};
use crate::encoding::layout;
use crate::keyspace::txn::Txn;

/// A large removal may instead copy the remaining elements to a new object. That is considered when
/// they are this many times fewer than those removed, and at least the minimum is removed.
const MOVE_RATIO: u64 = 16;
const MIN_ABANDONED_ELEMENTS: u64 = 4096;
/// Such a move may copy this many bytes for each element removed, and no more than the limit in all.
const MOVED_BYTES_PER_REMOVAL: u64 = 16;
const MAX_MOVED_BYTES: u64 = 64 << 20;

impl Tree {
    /// Removes and returns the element at `index`, which must exist.
    pub fn take(&mut self, txn: &mut Txn, index: u64) -> Result<Bytes> {
        let path = self.path_to_index(txn, index)?;
        let element = self.element(&path.leaf, path.cell_index)?.read(txn, &path.leaf)?;
        self.edit_leaf(txn, path, 1, &[]).map(|()| element)
    }

    /// Removes the elements in `range`, as far as there are any.
    pub fn remove_range(&mut self, txn: &mut Txn, range: Range<u64>) -> Result<()> {
        let range = self.clamp(range);
        let removed = range.end - range.start;
        if removed == 0 {
            return Ok(());
        }
        if removed == 1 {
            let path = self.path_to_index(txn, range.start)?;
            return self.edit_leaf(txn, path, 1, &[]);
        }
        let root = self.cut(txn, self.root.clone(), self.len, range)?;
        let removed_bytes =
            u128::from(self.cell_bytes) * u128::from(removed) / u128::from(self.len);
        self.cell_bytes -= removed_bytes as u64;
        self.len -= removed;
        self.set_root(txn, root, Fill::Even)
    }

    /// Removes everything outside `range`, from a tree that has its object to itself. If little
    /// stays, that moves to a new object, and the old one is left to the sweeper.
    pub fn keep_range(&mut self, txn: &mut Txn, range: Range<u64>) -> Result<()> {
        let range = self.clamp(range);
        let Some(old) = self.owner else {
            return self.remove_around(txn, range);
        };
        if !self.is_cheaper_to_move(txn, range.clone())? {
            return self.remove_around(txn, range);
        }
        let kept = self.cursor(range, Direction::Forward).collect(txn)?;
        txn.queue_as_garbage(&layout::object(old))?;
        *self = Self::new(self.shape, None);
        self.insert_at(txn, 0, kept)
    }

    fn remove_around(&mut self, txn: &mut Txn, range: Range<u64>) -> Result<()> {
        self.remove_range(txn, range.end..self.len)?;
        self.remove_range(txn, 0..range.start)
    }

    fn is_cheaper_to_move(&self, txn: &mut Txn, range: Range<u64>) -> Result<bool> {
        let kept = range.end - range.start;
        let removed = self.len - kept;
        if removed < MIN_ABANDONED_ELEMENTS.max(kept.saturating_mul(MOVE_RATIO)) {
            return Ok(false);
        }
        let allowance = removed.saturating_mul(MOVED_BYTES_PER_REMOVAL).min(MAX_MOVED_BYTES);
        self.weighs_at_most(txn, [range], allowance)
    }

    /// Whether the elements in `ranges` add up to at most `allowance` bytes.
    pub fn weighs_at_most(
        &self,
        txn: &mut Txn,
        ranges: impl IntoIterator<Item = Range<u64>>,
        mut allowance: u64,
    ) -> Result<bool> {
        for range in ranges {
            let mut cursor = self.cursor(range, Direction::Forward);
            while let Some((leaf, cell_index)) = cursor.advance(txn)? {
                match allowance.checked_sub(self.element(leaf, cell_index)?.len()) {
                    Some(rest) => allowance = rest,
                    None => return Ok(false),
                }
            }
        }
        Ok(true)
    }

    /// What is left of a page of `count` elements without `range`, which is not empty.
    fn cut(
        &mut self,
        txn: &mut Txn,
        mut page: Page,
        count: u64,
        range: Range<u64>,
    ) -> Result<Page> {
        if page.is_leaf() {
            let cell_indexes = range.start as usize..range.end as usize;
            self.free_elements(txn, &page, cell_indexes.clone())?;
            return page.without(cell_indexes);
        }
        let (first, start) = page.locate(range.start, count)?;
        let (last, end) = page.locate(range.end - 1, count)?;
        if first > last || (first == last && start > end) {
            return Err(DAMAGED);
        }
        self.prefetch(txn, &page, [first, last])?;
        // From right to left, so that the cell indexes still to come do not move.
        page = self.cut_child(txn, &page, last, if first == last { start } else { 0 }..end + 1)?;
        if first < last {
            self.drop_children(txn, &page, first + 1..last)?;
            page = page.without(first + 1..last)?;
            page = self.cut_child(txn, &page, first, start..page.child(first)?.count)?;
        }
        self.mend(txn, page, range.start)
    }

    fn cut_child(
        &mut self,
        txn: &mut Txn,
        parent: &Page,
        cell_index: usize,
        range: Range<u64>,
    ) -> Result<Page> {
        let (count, child) = (parent.child(cell_index)?.count, self.load(txn, parent, cell_index)?);
        let left = count - (range.end - range.start);
        let child = self.cut(txn, child, count, range)?;
        self.adopt(txn, parent, cell_index, child, left, Fill::Even)
    }

    /// Deletes whole subtrees. Their leaves are read only while the tree has blobs to free.
    fn drop_children(
        &mut self,
        txn: &mut Txn,
        parent: &Page,
        cell_indexes: Range<usize>,
    ) -> Result<()> {
        let must_read = |tree: &Self| parent.height > 1 || tree.blobs > 0;
        if must_read(self) {
            self.prefetch(txn, parent, cell_indexes.clone())?;
        }
        for cell_index in cell_indexes {
            if must_read(self) {
                let child = self.load(txn, parent, cell_index)?;
                match child.is_leaf() {
                    true => self.free_elements(txn, &child, 0..child.cells)?,
                    false => self.drop_children(txn, &child, 0..child.cells)?,
                }
            }
            self.delete_page(txn, parent.child(cell_index)?.page)?;
        }
        Ok(())
    }
}
