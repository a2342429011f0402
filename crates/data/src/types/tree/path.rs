//! Descending from the root to a place in a leaf, by index or by content.

use std::cmp::Ordering;

use rutile_txn::Result;
use smallvec::SmallVec;

use super::Tree;
use super::cell::Child;
use super::page::{DAMAGED, Page};
use crate::keyspace::txn::Txn;

/// Enough for hundreds of millions of elements. A longer path allocates.
const USUAL_HEIGHT: usize = 5;

pub struct Path {
    /// From the root down: each inner page, and the cell index of the child taken.
    pub parents: SmallVec<[(Page, usize); USUAL_HEIGHT]>,
    pub leaf: Page,
    /// May be one past the leaf's last cell.
    pub cell_index: usize,
}

impl Path {
    pub fn index(&self) -> Result<u64> {
        self.parents.iter().try_fold(self.cell_index as u64, |sum, (page, cell_index)| {
            sum.checked_add(page.count_before(*cell_index)?).ok_or(DAMAGED)
        })
    }

    pub fn is_at_start(&self) -> bool {
        self.cell_index == 0 && self.parents.iter().all(|(_, cell_index)| *cell_index == 0)
    }

    pub fn is_at_end(&self) -> bool {
        self.cell_index == self.leaf.cells
            && self.parents.iter().all(|(page, cell_index)| cell_index + 1 == page.cells)
    }
}

impl Tree {
    /// The path to the element at `index`, or to the end if that is the length.
    pub(super) fn path_to_index(&self, txn: &mut Txn, index: u64) -> Result<Path> {
        let past_end = index >= self.len && self.len > 0;
        let (mut index, mut count) = (index.min(self.len.saturating_sub(1)), self.len);
        let (mut parents, mut page) = (SmallVec::new(), self.root.clone());
        while !page.is_leaf() {
            let (cell_index, within) = page.locate(index, count)?;
            (index, count) = (within, page.child(cell_index)?.count);
            let child = self.load(txn, &page, cell_index)?;
            parents.push((std::mem::replace(&mut page, child), cell_index));
        }
        Ok(Path { parents, leaf: page, cell_index: index as usize + usize::from(past_end) })
    }

    /// The path to where `probe` is or would go, and whether it is there.
    pub(super) fn path_to(&self, txn: &mut Txn, probe: &[u8]) -> Result<(Path, bool)> {
        let (mut parents, mut page) = (SmallVec::new(), self.root.clone());
        while !page.is_leaf() {
            let cell_index = self.child_for(txn, &page, probe)?;
            let child = self.load(txn, &page, cell_index)?;
            parents.push((std::mem::replace(&mut page, child), cell_index));
        }
        let (mut low, mut high) = (0, page.cells);
        while low < high {
            let middle = low.midpoint(high);
            match self.element(&page, middle)?.compare(txn, probe)? {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => {
                    return Ok((Path { parents, leaf: page, cell_index: middle }, true));
                }
            }
        }
        Ok((Path { parents, leaf: page, cell_index: low }, false))
    }

    /// Fetches the pages that searches for `probes` will read, in one round trip for each level.
    pub fn prefetch_probes(&self, txn: &mut Txn, probes: &[impl AsRef<[u8]>]) -> Result<()> {
        self.prefetch_paths(txn, probes.iter(), |txn, page, probe| {
            self.child_for(txn, page, probe.as_ref())
        })
    }

    /// The same for elements by their indexes, which must exist.
    pub fn prefetch_indexes(&self, txn: &mut Txn, indexes: &[u64]) -> Result<()> {
        let places = indexes.iter().map(|index| (*index, self.len));
        self.prefetch_paths(txn, places, |_, page, (index, count)| {
            let (cell_index, within) = page.locate(*index, *count)?;
            (*index, *count) = (within, page.child(cell_index)?.count);
            Ok(cell_index)
        })
    }

    /// Descends towards all targets together. `choose` picks the child that leads to one.
    fn prefetch_paths<T>(
        &self,
        txn: &mut Txn,
        targets: impl Iterator<Item = T>,
        choose: impl Fn(&mut Txn, &Page, &mut T) -> Result<usize>,
    ) -> Result<()> {
        if !txn.records.batches_reads() {
            return Ok(());
        }
        let mut descents: Vec<_> = targets.map(|target| (self.root.clone(), 0, target)).collect();
        for _ in 0..self.root.height {
            let mut keys = Vec::with_capacity(descents.len());
            for (page, cell_index, target) in &mut descents {
                *cell_index = choose(txn, page, target)?;
                keys.push(self.key(page.child(*cell_index)?.page)?);
            }
            txn.records.prefetch(keys)?;
            for (page, cell_index, _) in &mut descents {
                *page = self.load(txn, page, *cell_index)?;
            }
        }
        Ok(())
    }

    fn child_for(&self, txn: &mut Txn, parent: &Page, probe: &[u8]) -> Result<usize> {
        let (mut low, mut high) = (1, parent.cells);
        while low < high {
            let middle = low.midpoint(high);
            match self.starts_after(txn, parent, middle, probe)? {
                true => high = middle,
                false => low = middle + 1,
            }
        }
        Ok(low - 1)
    }

    /// Whether `probe` belongs to the left of a child.
    fn starts_after(
        &self,
        txn: &mut Txn,
        parent: &Page,
        cell_index: usize,
        probe: &[u8],
    ) -> Result<bool> {
        let Child { separator, .. } = parent.child(cell_index)?;
        if separator.len() < self.shape.head_bytes || !probe.starts_with(separator) {
            return Ok(separator > probe);
        }
        // The separator may have been cut short, so the child's first element decides.
        let mut page = self.load(txn, parent, cell_index)?;
        while !page.is_leaf() {
            page = self.load(txn, &page, 0)?;
        }
        Ok(self.element(&page, 0)?.compare(txn, probe)?.is_gt())
    }
}
