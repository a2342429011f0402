//! A counted B+tree of byte strings, which lists, sorted sets, streams and arrays are built on.
//!
//! Any tree can be read and changed by index. A *sorted* one keeps its elements in bytewise order
//! and can be searched by content too. The root is part of its owner's meta record, the other pages
//! are records of the owner's object, and every access is a point get: a scan would pay for each
//! page that was ever deleted.
//!
//! - All leaves are equally deep, and an inner page holds the number of elements under each child.
//! - No page is overfull, though a root leaf may have a higher limit. None but an empty tree's root is
//!   empty. A page is at least a quarter
//!   full unless it is the first or last of its level.
//! - A long element is a blob that belongs to one leaf cell. Separators own nothing: where one is
//!   too short to decide, the first element to its right does.
//!
//! Changes to pages are stored at once. Those to the root count once the owner has stored
//! [`Tree::encode`]. `docs/format.md` gives the bytes.

mod audit;
mod balance;
mod cell;
mod cursor;
mod keyed;
mod page;
mod path;
mod removal;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use self::cell::TAG_BYTES;
pub use self::cursor::{Cursor, Direction};
use self::page::{DAMAGED, END_BYTES, Page};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Id};
use crate::encoding::meta::Object;
use crate::keyspace::txn::Txn;
use crate::types::size::USUAL_MEMBER_BYTES;

/// A run of new elements goes in this many leaves at a time, which bounds the page to be split.
const LEAVES_PER_INSERT: usize = 16;
/// Announces the sizes in a header. The root's length, which would otherwise come next, is never 0.
const HAS_SIZES: u8 = 0;
/// Only a damaged length leads to more, and the header must stay readable.
const MAX_STORED_SIZE: u64 = 1 << 59;

/// What kind of tree this is. Its owner gives the same shape every time.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Tells the trees of one object apart.
    pub number: u64,
    /// Every change rewrites a leaf and all pages above it, so they are kept small.
    leaf_bytes: usize,
    /// What a root may hold while it is a leaf.
    root_bytes: usize,
    max_children: usize,
    /// Under half a leaf, so that an even split leaves both halves a quarter full.
    max_short_bytes: usize,
    /// How much of a long element its leaf holds, and the longest separator. Part of the format.
    head_bytes: usize,
}

impl Shape {
    /// Elements stay where they are put.
    pub const SEQUENCE: Self = Self {
        number: 0,
        leaf_bytes: 1024,
        root_bytes: 1024,
        max_children: 64,
        max_short_bytes: 500,
        head_bytes: 0,
    };
    /// Elements are distinct and in bytewise order, which a change by index must keep.
    pub const SORTED: Self = Self { head_bytes: 128, ..Self::SEQUENCE };

    pub const fn numbered(self, number: u64) -> Self {
        Self { number, ..self }
    }

    /// Pages of twice the size, for larger elements and fewer levels.
    pub const fn wide(self) -> Self {
        Self {
            leaf_bytes: 2048,
            root_bytes: 2048,
            max_children: 128,
            max_short_bytes: 1000,
            ..self
        }
    }

    pub const fn with_root_bytes(self, root_bytes: usize) -> Self {
        Self { root_bytes, ..self }
    }
}

#[derive(Clone)]
pub struct Tree {
    shape: Shape,
    /// The object that holds the pages and blobs. If there is none, the first of them makes one.
    owner: Option<Id>,
    root: Page,
    len: u64,
    /// The last page number issued.
    last_page: u64,
    /// How many elements are long.
    blobs: u64,
    /// The bytes of all leaves' cells. It is an estimate once a range has been removed, since most of
    /// that is not read.
    cell_bytes: u64,
    blob_bytes: u64,
}

impl Tree {
    pub fn new(shape: Shape, owner: Option<Id>) -> Self {
        let root = Page::empty_leaf();
        Self { shape, owner, root, len: 0, last_page: 0, blobs: 0, cell_bytes: 0, blob_bytes: 0 }
    }

    /// Reads a tree from a meta record's `body`, which must be what `reader` reads.
    pub fn decode(
        shape: Shape,
        owner: Option<Id>,
        body: &Bytes,
        reader: &mut Reader,
    ) -> Result<Self> {
        let (len, last_page, blobs) = (reader.count()?, reader.count()?, reader.count()?);
        let sizes = reader.when(reader.0.first() == Some(&HAS_SIZES), |reader| {
            reader.byte()?;
            Ok((reader.count()?, reader.count()?))
        })?;
        let root = Page::decode(body.slice_ref(reader.sized()?))?;
        let (cell_bytes, blob_bytes) = sizes.unwrap_or_else(|| match root.is_leaf() {
            true => (root.content_bytes() as u64, 0),
            false => (len.saturating_mul(USUAL_MEMBER_BYTES), 0),
        });
        let is_sound = match root.is_leaf() {
            true => len == root.cells as u64,
            false => root.cells > 0 && len > 0,
        };
        let tree = Self { shape, owner, root, len, last_page, blobs, cell_bytes, blob_bytes };
        is_sound.then_some(tree).ok_or(DAMAGED)
    }

    /// Nearly always enough for [`Self::encode`].
    pub fn encoded_bytes_guess(&self) -> usize {
        const NUMBERS_BYTES: usize = 24;
        NUMBERS_BYTES + self.root.bytes().len()
    }

    pub fn encode(&self, body: &mut Vec<u8>) {
        body.reserve(self.encoded_bytes_guess());
        [self.len, self.last_page, self.blobs].into_iter().for_each(|number| body.number(number));
        if !self.is_inline() {
            body.byte(HAS_SIZES);
            body.number(self.cell_bytes.min(MAX_STORED_SIZE));
            body.number(self.blob_bytes.min(MAX_STORED_SIZE));
        }
        body.sized(self.root.bytes());
    }

    /// About the bytes of the elements, as they are stored.
    pub fn bytes(&self) -> u64 {
        self.cell_bytes.saturating_add(self.blob_bytes)
    }

    /// Whether the root is all there is.
    pub fn is_inline(&self) -> bool {
        self.root.is_leaf() && self.blobs == 0
    }

    /// The elements of an inline tree, without the cost of a cursor.
    pub fn inline_elements(&self) -> impl Iterator<Item = Result<&[u8]>> {
        (0..self.root.cells).map(|cell_index| Ok(self.element(&self.root, cell_index)?.head))
    }

    /// Whether an inline tree would stay so with these elements added.
    pub fn has_inline_room(&self, elements: &[Bytes]) -> bool {
        let cells: usize = elements.iter().map(|it| TAG_BYTES + it.len() + END_BYTES).sum();
        elements.iter().all(|element| element.len() <= self.shape.max_short_bytes)
            && self.root.content_bytes() + cells <= self.shape.root_bytes
    }

    /// How many elements share a leaf with the one at `index`. `None` if any of them may be long.
    pub fn short_leaf_len(&self, txn: &mut Txn, index: u64) -> Result<Option<u64>> {
        let path = (self.blobs == 0).then(|| self.path_to_index(txn, index)).transpose()?;
        Ok(path.map(|path| path.leaf.cells as u64))
    }

    /// The object to store with a tree that has it to itself. An inline tree gives its object up.
    pub fn object(&mut self) -> Option<Object> {
        if self.is_inline() {
            (self.owner, self.last_page) = (None, 0);
        }
        self.owner.map(|id| Object { id, len: self.len })
    }

    /// The tree's object, which is made if there is none.
    pub fn own(&mut self, txn: &mut Txn) -> Result<Id> {
        let id = self.owner.map_or_else(|| txn.new_object_id(), Ok)?;
        Ok(*self.owner.insert(id))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn get(&self, txn: &mut Txn, index: u64) -> Result<Option<Bytes>> {
        if index >= self.len {
            return Ok(None);
        }
        let path = self.path_to_index(txn, index)?;
        self.element(&path.leaf, path.cell_index)?.read(txn, &path.leaf).map(Some)
    }

    /// Replaces an element, and returns whether there is one at `index`.
    pub fn set(&mut self, txn: &mut Txn, index: u64, element: &[u8]) -> Result<bool> {
        if index >= self.len {
            return Ok(false);
        }
        let (path, cell) = (self.path_to_index(txn, index)?, self.new_element(txn, element)?);
        self.edit_leaf(txn, path, 1, &[cell]).map(|()| true)
    }

    /// Inserts elements so that the first has `index`, or at the end if that is beyond it. At
    /// either end this leaves full pages behind, and a sorted tree takes them only at an end.
    pub fn insert_at(
        &mut self,
        txn: &mut Txn,
        index: u64,
        elements: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<()> {
        let (mut runs, mut run, mut run_bytes) =
            (Vec::new(), smallvec::SmallVec::<[_; 1]>::new(), 0);
        for element in elements {
            let cell = self.new_element(txn, element.as_ref())?;
            run_bytes += cell.len() + END_BYTES;
            run.push(cell);
            if run_bytes >= LEAVES_PER_INSERT * self.shape.leaf_bytes {
                runs.push(std::mem::take(&mut run));
                run_bytes = 0;
            }
        }
        let mut index = index.min(self.len);
        // At the start the last run goes in first, so that each of them extends that end.
        let (prepends, mut runs) = (index == 0 && self.len > 0, runs.into_iter().chain([run]));
        while let Some(run) = if prepends { runs.next_back() } else { runs.next() } {
            if !run.is_empty() {
                let path = self.path_to_index(txn, index)?;
                self.edit_leaf(txn, path, 0, &run)?;
                index += if prepends { 0 } else { run.len() as u64 };
            }
        }
        Ok(())
    }

    /// The number of elements below `probe` in a sorted tree, and whether it is an element.
    pub fn rank(&self, txn: &mut Txn, probe: &[u8]) -> Result<(u64, bool)> {
        let (path, found) = self.path_to(txn, probe)?;
        let rank = path.index()?;
        (rank <= self.len.saturating_sub(found.into())).then_some((rank, found)).ok_or(DAMAGED)
    }

    /// Adds an element to a sorted tree, and returns whether it is new.
    pub fn insert(&mut self, txn: &mut Txn, element: &[u8]) -> Result<bool> {
        let (path, found) = self.path_to(txn, element)?;
        if !found {
            let cell = self.new_element(txn, element)?;
            self.edit_leaf(txn, path, 0, &[cell])?;
        }
        Ok(!found)
    }

    /// Removes an element from a sorted tree, and returns whether it was there.
    pub fn remove(&mut self, txn: &mut Txn, element: &[u8]) -> Result<bool> {
        let (path, found) = self.path_to(txn, element)?;
        if found {
            self.edit_leaf(txn, path, 1, &[])?;
        }
        Ok(found)
    }

    fn clamp(&self, range: Range<u64>) -> Range<u64> {
        let end = range.end.min(self.len);
        range.start.min(end)..end
    }

    fn key(&self, page: u64) -> Result<Key> {
        Ok(layout::page(self.owner.ok_or(DAMAGED)?, self.shape.number, page))
    }

    /// Reads a child. Heights must fall by one, so even a damaged tree has no cycle.
    fn load(&self, txn: &mut Txn, parent: &Page, cell_index: usize) -> Result<Page> {
        let child = parent.child(cell_index)?;
        let record = txn.records.get(&self.key(child.page)?)?;
        let page = Page::decode(record.ok_or(Error::Corrupt("a page of a tree is missing"))?)?;
        let is_sound = parent.height.checked_sub(1) == Some(page.height)
            && page.cells > 0
            && (!page.is_leaf() || page.cells as u64 == child.count);
        is_sound.then_some(page).ok_or(DAMAGED)
    }

    /// Fetches children in one round trip. Damage is left for `load` to report.
    fn prefetch(
        &self,
        txn: &mut Txn,
        parent: &Page,
        cell_indexes: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        let key = |cell_index| self.key(parent.child(cell_index).ok()?.page).ok();
        txn.records.prefetch(cell_indexes.into_iter().filter_map(key))
    }

    fn new_page(&mut self) -> Result<u64> {
        self.last_page = self.last_page.checked_add(1).ok_or(DAMAGED)?;
        Ok(self.last_page)
    }

    fn delete_page(&self, txn: &mut Txn, page: u64) -> Result<()> {
        txn.records.delete(self.key(page)?, self.shape.leaf_bytes / 2)
    }
}
