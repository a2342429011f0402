//! Reading a range of elements in order, in either direction.
//!
//! On entering a page, a cursor fetches all that it will need from the level below in one round
//! trip. It reads nothing until it is asked for an element, and may be dropped at any point.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::Tree;
use super::cell::Element;
use super::page::{DAMAGED, Page};
use crate::keyspace::blob::Blob;
use crate::keyspace::txn::Txn;

/// Handing out this many elements counts as one unit of work.
const ELEMENTS_PER_WORK: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

/// It must not be used after its tree has changed.
pub struct Cursor {
    tree: Tree,
    direction: Direction,
    /// The indexes still to come.
    range: Range<u64>,
    /// The elements to pass over in the next page entered.
    skip: u64,
    /// The pages entered, from the root down.
    frames: Vec<Frame>,
}

struct Frame {
    page: Page,
    /// The cells still to visit.
    cell_indexes: Range<usize>,
}

impl Tree {
    /// A cursor over the elements in `range`, as far as there are any.
    pub fn cursor(&self, range: Range<u64>, direction: Direction) -> Cursor {
        Cursor {
            tree: self.clone(),
            direction,
            range: self.clamp(range),
            skip: 0,
            frames: Vec::new(),
        }
    }
}

impl Cursor {
    pub fn remaining(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn next(&mut self, txn: &mut Txn) -> Result<Option<Bytes>> {
        let owner = self.tree.owner;
        let Some((leaf, cell_index)) = self.advance(txn)? else { return Ok(None) };
        Element::decode(owner, leaf.cell(cell_index)?)?.read(txn, leaf).map(Some)
    }

    /// As much of the next element as its leaf holds, which is enough for a short key.
    pub fn next_head(&mut self, txn: &mut Txn) -> Result<Option<&[u8]>> {
        let owner = self.tree.owner;
        let Some((leaf, cell_index)) = self.advance(txn)? else { return Ok(None) };
        Ok(Some(Element::decode(owner, leaf.cell(cell_index)?)?.head))
    }

    pub fn collect(mut self, txn: &mut Txn) -> Result<Vec<Bytes>> {
        std::iter::from_fn(|| self.next(txn).transpose()).collect()
    }

    /// Steps to the next element without reading it, and gives its leaf and cell index.
    pub(super) fn advance(&mut self, txn: &mut Txn) -> Result<Option<(&Page, usize)>> {
        if self.range.is_empty() {
            return Ok(None);
        }
        if self.frames.is_empty() {
            self.enter(txn, self.tree.root.clone(), self.tree.len, self.range.clone())?;
        }
        let cell_index = loop {
            let frame = self.frames.last_mut().ok_or(DAMAGED)?;
            let cell_index = match self.direction {
                Direction::Forward => frame.cell_indexes.next(),
                Direction::Backward => frame.cell_indexes.next_back(),
            };
            match cell_index {
                None => drop(self.frames.pop()),
                Some(cell_index) if frame.page.is_leaf() => break cell_index,
                Some(cell_index) => self.descend(txn, cell_index)?,
            }
        };
        match self.direction {
            Direction::Forward => self.range.start += 1,
            Direction::Backward => self.range.end -= 1,
        }
        Ok(self.frames.last().map(|frame| (&frame.page, cell_index)))
    }

    fn descend(&mut self, txn: &mut Txn, cell_index: usize) -> Result<()> {
        let parent = &self.frames.last().ok_or(DAMAGED)?.page;
        let (page, count) =
            (self.tree.load(txn, parent, cell_index)?, parent.child(cell_index)?.count);
        let (wanted, skipped) = (self.range.end - self.range.start, std::mem::take(&mut self.skip));
        let near = skipped..skipped.saturating_add(wanted).min(count);
        if near.is_empty() {
            return Err(DAMAGED);
        }
        let range = match self.direction {
            Direction::Forward => near,
            Direction::Backward => count - near.end..count - near.start,
        };
        self.enter(txn, page, count, range)
    }

    /// Starts on `range` of a page that has `count` elements.
    fn enter(&mut self, txn: &mut Txn, page: Page, count: u64, range: Range<u64>) -> Result<()> {
        let cell_indexes = if page.is_leaf() {
            let cell_indexes = range.start as usize..range.end as usize;
            txn.charge(cell_indexes.len() as u64 / ELEMENTS_PER_WORK)?;
            if self.tree.blobs > 0 {
                let blob = |cell_index| self.tree.element(&page, cell_index).ok()?.blob;
                txn.records.prefetch(cell_indexes.clone().filter_map(blob).map(Blob::first_key))?;
            }
            cell_indexes
        } else {
            let (first, start) = page.locate(range.start, count)?;
            let (last, end) = page.locate(range.end - 1, count)?;
            self.skip = match self.direction {
                Direction::Forward => start,
                Direction::Backward => page.child(last)?.count - 1 - end,
            };
            self.tree.prefetch(txn, &page, first..last + 1)?;
            first..last + 1
        };
        self.frames.push(Frame { page, cell_indexes });
        Ok(())
    }
}
