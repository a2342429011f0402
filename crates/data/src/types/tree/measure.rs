//! Finding the sizes of a tree whose header lacks them, as those of format 1 do. The pages may come in
//! any order and over many transactions.

use bytes::Bytes;
use rutile_kv::Key;

use super::Tree;
use super::page::Page;
use crate::encoding::layout;

/// The sums over some of a tree's leaves.
#[derive(Clone, Copy, Default)]
pub struct Sizes {
    pub cell_bytes: u64,
    pub blob_bytes: u64,
}

impl Tree {
    /// What the keys of the pages below the root start with, if there are any.
    pub fn pages_prefix(&self) -> Option<Key> {
        let owner = self.owner.filter(|_| !self.root.is_leaf())?;
        Some(layout::pages(owner, self.shape.number))
    }

    /// Adds a stored page to `sizes`. What is damaged adds nothing, and is for the check to report.
    pub fn measure_page(&self, record: Bytes, sizes: &mut Sizes) {
        if let Ok(page) = Page::decode(record) {
            self.measure(&page, sizes);
        }
    }

    /// Takes the sizes of all pages below the root.
    pub fn set_sizes(&mut self, mut sizes: Sizes) {
        self.measure(&self.root, &mut sizes);
        (self.cell_bytes, self.blob_bytes) = (sizes.cell_bytes, sizes.blob_bytes);
    }

    fn measure(&self, page: &Page, sizes: &mut Sizes) {
        if !page.is_leaf() {
            return;
        }
        let blobs = (0..page.cells).filter_map(|index| self.element(page, index).ok()?.blob);
        sizes.blob_bytes = blobs.fold(sizes.blob_bytes, |sum, blob| sum.saturating_add(blob.len));
        sizes.cell_bytes = sizes.cell_bytes.saturating_add(page.content_bytes() as u64);
    }
}
