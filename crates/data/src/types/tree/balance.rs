//! Storing changed pages, and keeping them between a quarter full and full.
//!
//! A change makes a new page in memory, of any size. Its parent *adopts* it, which stores it,
//! split if need be, and makes a new parent in turn.

use std::ops::Range;

use rutile_txn::Result;

use super::cell::{Cell, Child, Element};
use super::page::{DAMAGED, END_BYTES, Page};
use super::path::Path;
use super::{Shape, Tree};
use crate::keyspace::txn::Txn;

/// How an overfull page is split.
#[derive(Clone, Copy)]
pub enum Fill {
    Even,
    /// Full pages and then the rest, for a tree that grows at its end.
    FromStart,
    FromEnd,
}

impl Shape {
    /// What a page holds and what it may hold: bytes for a leaf, and children otherwise.
    fn load_of(&self, page: &Page) -> (usize, usize) {
        match page.is_leaf() {
            true => (page.content_bytes(), self.leaf_bytes),
            false => (page.cells, self.max_children),
        }
    }

    pub(super) fn is_overfull(&self, page: &Page) -> bool {
        let (load, limit) = self.load_of(page);
        load > limit
    }

    pub(super) fn is_underfull(&self, page: &Page) -> bool {
        let (load, limit) = self.load_of(page);
        load < limit / 4
    }

    /// The runs of cells that an overfull page is split into.
    fn pieces(&self, page: &Page, cells: &[&[u8]], fill: Fill) -> Vec<Range<usize>> {
        // The load of the cells before each cell index.
        let mut loads = vec![0];
        for (cell_index, cell) in cells.iter().enumerate() {
            loads.push(loads[cell_index] + if page.is_leaf() { cell.len() + END_BYTES } else { 1 });
        }
        let limit = self.load_of(page).1;
        let (mut pending, mut pieces) = (Vec::new(), Vec::new());
        pending.push(0..cells.len());
        while let Some(Range { start, end }) = pending.pop() {
            let (low, high) = (loads[start], loads[end]);
            let cuts = start + 1..end;
            let cut = match fill {
                _ if high - low <= limit => None,
                Fill::Even => cuts.min_by_key(|cut| loads[*cut].abs_diff(low.midpoint(high))),
                Fill::FromStart => cuts.take_while(|cut| loads[*cut] - low <= limit).last(),
                Fill::FromEnd => cuts.rev().take_while(|cut| high - loads[*cut] <= limit).last(),
            };
            match cut {
                Some(cut) => pending.extend([cut..end, start..cut]),
                None => pieces.push(start..end),
            }
        }
        pieces
    }
}

impl Tree {
    /// Puts `new` in place of `removed` cells at the end of a path, and rewrites the path.
    pub(super) fn edit_leaf(
        &mut self,
        txn: &mut Txn,
        path: Path,
        removed: usize,
        new: &[Cell],
    ) -> Result<()> {
        let fill = match removed {
            0 if path.is_at_end() => Fill::FromStart,
            0 if path.is_at_start() => Fill::FromEnd,
            _ => Fill::Even,
        };
        let recount =
            |count: u64| count.checked_add_signed(new.len() as i64 - removed as i64).ok_or(DAMAGED);
        let cell_indexes = path.cell_index..path.cell_index + removed;
        self.free_elements(txn, &path.leaf, cell_indexes.clone())?;
        let mut page = path.leaf.splice(cell_indexes, new)?;
        let growth = page.content_bytes() as i64 - path.leaf.content_bytes() as i64;
        self.cell_bytes = self.cell_bytes.saturating_add_signed(growth);
        let mut shrank = growth < 0;
        for (parent, cell_index) in path.parents.into_iter().rev() {
            let is_sparse = shrank && page.cells > 0 && self.shape.is_underfull(&page);
            let count = recount(parent.child(cell_index)?.count)?;
            page = self.adopt(txn, &parent, cell_index, page, count, fill)?;
            if is_sparse {
                page = self.refill(txn, page, cell_index)?;
            }
            shrank = page.cells < parent.cells;
        }
        self.len = recount(self.len)?;
        self.set_root(txn, page, fill)
    }

    /// Stores a child that now holds `count` elements, and returns the new parent.
    pub(super) fn adopt(
        &mut self,
        txn: &mut Txn,
        parent: &Page,
        cell_index: usize,
        page: Page,
        count: u64,
        fill: Fill,
    ) -> Result<Page> {
        let old = parent.child(cell_index)?;
        if page.cells == 0 {
            self.delete_page(txn, old.page)?;
            return parent.without(cell_index..cell_index + 1);
        }
        if !self.shape.is_overfull(&page) {
            txn.records.put(self.key(old.page)?, page.into_bytes())?;
            return parent.splice(cell_index..cell_index + 1, &[Child { count, ..old }.encode()]);
        }
        let (cells, mut children) = (page.all_cells()?, Vec::new());
        for cell_indexes in self.shape.pieces(&page, &cells, fill) {
            let (number, separator) = match cell_indexes.start {
                0 => (old.page, old.separator),
                cut if page.is_leaf() => {
                    let head = |cell_index: usize| Element::decode(self.owner, cells[cell_index]);
                    let separator = self.shape.separator(head(cut - 1)?.head, head(cut)?.head);
                    (self.new_page()?, separator)
                }
                cut => (self.new_page()?, page.child(cut)?.separator),
            };
            let piece = Page::of(page.height, &cells[cell_indexes])?;
            children.push(Child { count: piece.count()?, page: number, separator }.encode());
            txn.records.put(self.key(number)?, piece.into_bytes())?;
        }
        parent.splice(cell_index..cell_index + 1, &children)
    }

    /// Refills the children on both sides of the gap before the parent's element `index`.
    pub(super) fn mend(&mut self, txn: &mut Txn, mut parent: Page, index: u64) -> Result<Page> {
        let count = parent.count()?;
        for index in [Some(index), index.checked_sub(1)].into_iter().flatten() {
            if index < count {
                let (cell_index, _) = parent.locate(index, count)?;
                parent = self.refill(txn, parent, cell_index)?;
            }
        }
        Ok(parent)
    }

    /// Joins an underfull child with its neighbours until it is full enough or has none left.
    fn refill(&mut self, txn: &mut Txn, mut parent: Page, mut cell_index: usize) -> Result<Page> {
        while parent.cells > 1 && self.shape.is_underfull(&self.load(txn, &parent, cell_index)?) {
            cell_index = cell_index.min(parent.cells - 2);
            let (left, right) =
                (self.load(txn, &parent, cell_index)?, self.load(txn, &parent, cell_index + 1)?);
            let (absorbed, mut cells) = (parent.child(cell_index + 1)?, right.all_cells()?);
            let first;
            if !right.is_leaf() {
                first = Child { separator: absorbed.separator, ..right.child(0)? }.encode();
                cells[0] = &first;
            }
            let mut joined = left.splice(left.cells..left.cells, &cells)?;
            if !joined.is_leaf() && left.cells.min(right.cells) == 1 {
                // An only child has had no neighbour to join until now.
                joined = self.mend(txn, joined, left.count()?)?;
            }
            self.delete_page(txn, absorbed.page)?;
            let (count, splits) = (joined.count()?, self.shape.is_overfull(&joined));
            let rest = parent.without(cell_index + 1..cell_index + 2)?;
            parent = self.adopt(txn, &rest, cell_index, joined, count, Fill::Even)?;
            if splits {
                break;
            }
        }
        Ok(parent)
    }

    /// Adds levels above a root that is overfull, and removes those that have only one child.
    pub(super) fn set_root(&mut self, txn: &mut Txn, mut root: Page, fill: Fill) -> Result<()> {
        let fits = root.is_leaf() && root.content_bytes() <= self.shape.root_bytes;
        while !fits && self.shape.is_overfull(&root) {
            self.own(txn)?;
            let child = Child { count: self.len, page: self.new_page()?, separator: &[] };
            let parent = Page::of(root.height.checked_add(1).ok_or(DAMAGED)?, &[child.encode()])?;
            root = self.adopt(txn, &parent, 0, root, self.len, fill)?;
        }
        while !root.is_leaf() && root.cells == 1 {
            let child = self.load(txn, &root, 0)?;
            // A tree that hovers around one page must not gain and lose its object each time.
            if child.is_leaf() && child.content_bytes() > self.shape.leaf_bytes / 2 {
                break;
            }
            self.delete_page(txn, root.child(0)?.page)?;
            root = child;
        }
        self.root = if root.cells == 0 { Page::empty_leaf() } else { root };
        if self.root.is_leaf() {
            self.cell_bytes = self.root.content_bytes() as u64;
        }
        Ok(())
    }
}
