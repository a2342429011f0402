//! Checking a whole tree: its counts, its order and its separators.

use bytes::Bytes;
use foldhash::HashSet;
use rutile_txn::Result;

use super::Tree;
use super::page::Page;
use crate::keyspace::check::{UsedRecords, ensure};
use crate::keyspace::txn::Txn;

type Visit<'a> = &'a mut dyn FnMut(&Bytes) -> Result<()>;

struct Walk<'a> {
    tree: &'a Tree,
    used: &'a mut UsedRecords,
    visit: Visit<'a>,
    pages: HashSet<u64>,
    blobs: u64,
    previous: Option<Bytes>,
    /// The separator that lies between that element and the next.
    separator: Option<Vec<u8>>,
}

impl Tree {
    /// Gives each element to `visit`, in order.
    pub fn audit(&self, txn: &mut Txn, used: &mut UsedRecords, visit: Visit) -> Result<()> {
        let (pages, previous, separator) = Default::default();
        let mut walk = Walk { tree: self, used, visit, pages, blobs: 0, previous, separator };
        walk.page(txn, &self.root, self.len)?;
        ensure(walk.blobs == self.blobs, "a tree's count of long elements is wrong")
    }
}

impl Walk<'_> {
    fn page(&mut self, txn: &mut Txn, page: &Page, count: u64) -> Result<()> {
        ensure(page.count()? == count, "a tree's counts do not add up")?;
        if page.is_leaf() {
            return (0..page.cells).try_for_each(|cell_index| self.element(txn, page, cell_index));
        }
        self.tree.prefetch(txn, page, 0..page.cells)?;
        for cell_index in 0..page.cells {
            let child = page.child(cell_index)?;
            let is_own = child.page <= self.tree.last_page && self.pages.insert(child.page);
            ensure(is_own, "a tree uses a page twice, or one that is yet to be issued")?;
            self.used.add_record(&self.tree.key(child.page)?);
            if cell_index > 0 {
                self.separator = Some(child.separator.into());
            }
            let below = self.tree.load(txn, page, cell_index)?;
            self.page(txn, &below, child.count)?;
        }
        Ok(())
    }

    fn element(&mut self, txn: &mut Txn, leaf: &Page, cell_index: usize) -> Result<()> {
        let cell = self.tree.element(leaf, cell_index)?;
        if let Some(blob) = cell.blob {
            self.blobs += 1;
            self.used.add_blob(blob)?;
        }
        let element = cell.read(txn, leaf)?;
        ensure(element.starts_with(cell.head), "a long element differs from its start")?;
        let head_bytes = self.tree.shape.head_bytes;
        let previous = self.previous.replace(element.clone()).filter(|_| head_bytes > 0);
        if let Some(previous) = previous {
            let separates = |separator: Vec<u8>| {
                let is_cut_short =
                    separator.len() == head_bytes && previous.starts_with(&separator);
                (previous < separator || is_cut_short) && separator <= element
            };
            let is_in_order = previous < element && self.separator.take().is_none_or(separates);
            ensure(is_in_order, "a tree is out of order")?;
        }
        (self.visit)(&element)
    }
}
