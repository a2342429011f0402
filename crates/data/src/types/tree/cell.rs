//! What a page's cells hold: elements in a leaf, and children in an inner page.

use std::cmp::Ordering;

use bytes::Bytes;
use rutile_txn::Result;

use super::page::{DAMAGED, Page};
use super::{Shape, Tree};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::Id;
use crate::keyspace::blob::Blob;
use crate::keyspace::txn::Txn;

/// A leaf's cell starts with one of the next two.
pub const TAG_BYTES: usize = 1;
const SHORT: u8 = 0;
const LONG: u8 = 1;
/// A comparison reads this much of a long element first, and twice as much each further time.
const FIRST_COMPARED_BYTES: usize = 16 << 10;

/// An encoded cell. Most are short enough to need no allocation.
pub type Cell = rutile_kv::Key;

#[derive(Clone, Copy)]
pub struct Element<'p> {
    /// The whole of a short element, or the start of a long one.
    pub head: &'p [u8],
    /// The whole of a long element.
    pub blob: Option<Blob>,
}

impl<'p> Element<'p> {
    pub fn decode(owner: Option<Id>, cell: &'p [u8]) -> Result<Self> {
        match (cell, owner) {
            ([SHORT, head @ ..], _) => Ok(Self { head, blob: None }),
            ([LONG, rest @ ..], Some(owner)) => {
                let mut reader = Reader(rest);
                let blob = Some(Blob::decode(owner, &mut reader)?);
                Ok(Self { head: reader.0, blob })
            }
            _ => Err(DAMAGED),
        }
    }

    pub fn len(self) -> u64 {
        self.blob.map_or(self.head.len() as u64, |blob| blob.len)
    }

    /// `page` is the one that the element is in.
    pub fn read(self, txn: &mut Txn, page: &Page) -> Result<Bytes> {
        match self.blob {
            Some(blob) => blob.read_all(txn),
            None => Ok(page.bytes().slice_ref(self.head)),
        }
    }

    /// Reads little more of a long element than it shares with `probe`.
    pub fn compare(self, txn: &mut Txn, probe: &[u8]) -> Result<Ordering> {
        let Some(blob) = self.blob.filter(|_| probe.starts_with(self.head)) else {
            return Ok(self.head.cmp(probe));
        };
        let shared = probe.len().min(blob.len as usize);
        let (mut start, mut end) = (self.head.len(), FIRST_COMPARED_BYTES.max(self.head.len()));
        while start < shared {
            end = end.min(shared);
            match blob.read(txn, start..end)?[..].cmp(&probe[start..end]) {
                Ordering::Equal => (start, end) = (end, end * 2),
                unequal => return Ok(unequal),
            }
        }
        Ok(blob.len.cmp(&(probe.len() as u64)))
    }
}

#[derive(Clone, Copy)]
pub struct Child<'p> {
    /// The elements in its subtree.
    pub count: u64,
    pub page: u64,
    /// In a sorted tree, above all that is to its left and not above anything in it. That of a
    /// page's first child means nothing.
    pub separator: &'p [u8],
}

impl<'p> Child<'p> {
    pub fn decode(cell: &'p [u8]) -> Result<Self> {
        let mut reader = Reader(cell);
        Ok(Self { count: reader.number()?, page: reader.number()?, separator: reader.0 })
    }

    pub fn encode(self) -> Cell {
        let mut cell = Cell::new();
        cell.number(self.count);
        cell.number(self.page);
        cell.raw(self.separator);
        cell
    }
}

impl Page {
    pub fn child(&self, cell_index: usize) -> Result<Child<'_>> {
        Child::decode(self.cell(cell_index)?)
    }

    /// The elements in or under the cells before `cell_index`.
    pub fn count_before(&self, cell_index: usize) -> Result<u64> {
        if self.is_leaf() {
            return Ok(cell_index as u64);
        }
        (0..cell_index).try_fold(0u64, |sum, cell_index| {
            sum.checked_add(self.count_at(cell_index)?).ok_or(DAMAGED)
        })
    }

    pub fn count(&self) -> Result<u64> {
        self.count_before(self.cells)
    }

    /// The child that holds element `index` of this inner page's `count`, and the index within it.
    /// The search starts from the nearer end, since that is where queues work.
    pub fn locate(&self, index: u64, count: u64) -> Result<(usize, u64)> {
        let forwards = index < count / 2;
        let behind = count.checked_sub(index).and_then(|rest| rest.checked_sub(1));
        let mut distance = if forwards { index } else { behind.ok_or(DAMAGED)? };
        for step in 0..self.cells {
            let cell_index = if forwards { step } else { self.cells - 1 - step };
            let held = self.count_at(cell_index)?;
            if distance < held {
                return Ok((cell_index, if forwards { distance } else { held - 1 - distance }));
            }
            distance -= held;
        }
        Err(DAMAGED)
    }

    fn count_at(&self, cell_index: usize) -> Result<u64> {
        Reader(self.cell(cell_index)?).number()
    }
}

impl Shape {
    /// The shortest start of `right` that is above `left`, cut to the length of a long head.
    pub(super) fn separator<'r>(&self, left: &[u8], right: &'r [u8]) -> &'r [u8] {
        let shared = left.iter().zip(right).take_while(|(left, right)| left == right).count();
        &right[..(shared + 1).min(right.len()).min(self.head_bytes)]
    }
}

impl Tree {
    pub(super) fn element<'p>(&self, leaf: &'p Page, cell_index: usize) -> Result<Element<'p>> {
        Element::decode(self.owner, leaf.cell(cell_index)?)
    }

    /// Makes a leaf's cell, and a blob if the element needs one.
    pub(super) fn new_element(&mut self, txn: &mut Txn, element: &[u8]) -> Result<Cell> {
        let mut cell = Cell::new();
        if element.len() <= self.shape.max_short_bytes {
            cell.byte(SHORT);
            cell.raw(element);
            return Ok(cell);
        }
        let (owner, mut reference) = (self.own(txn)?, vec![LONG]);
        Blob::create(txn, owner, element)?.encode(&mut reference);
        self.blobs = self.blobs.saturating_add(1);
        self.blob_bytes = self.blob_bytes.saturating_add(element.len() as u64);
        cell.raw(&reference);
        cell.raw(&element[..self.shape.head_bytes]);
        Ok(cell)
    }

    /// Frees the blobs of elements that are leaving the tree.
    pub(super) fn free_elements(
        &mut self,
        txn: &mut Txn,
        leaf: &Page,
        cell_indexes: std::ops::Range<usize>,
    ) -> Result<()> {
        for cell_index in cell_indexes {
            if self.blobs == 0 {
                break;
            }
            if let Some(blob) = self.element(leaf, cell_index)?.blob {
                self.blobs -= 1;
                self.blob_bytes = self.blob_bytes.saturating_sub(blob.len);
                blob.free(txn)?;
            }
        }
        Ok(())
    }
}
