//! A node of the tree, searched and edited in the form in which it is stored.
//!
//! ```text
//! height  cells  end of each cell  the cells
//! u8      u16    u16 ...
//! ```
//!
//! Opening a page checks only its header. Each access checks what it uses, so a lookup does not pay
//! for the cells that it skips.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::{Error, Result};

use crate::encoding::codec::Put;

const HEADER_BYTES: usize = 3;
pub const END_BYTES: usize = 2;
pub const DAMAGED: Error = Error::Corrupt("a page of a tree is inconsistent");

#[derive(Clone)]
pub struct Page {
    bytes: Bytes,
    /// Zero for a leaf.
    pub height: u8,
    pub cells: usize,
}

impl Page {
    pub const fn empty_leaf() -> Self {
        Self { bytes: Bytes::from_static(&[0; HEADER_BYTES]), height: 0, cells: 0 }
    }

    pub fn decode(bytes: Bytes) -> Result<Self> {
        let &[height, low, high, ref rest @ ..] = &bytes[..] else { return Err(DAMAGED) };
        let cells = usize::from(u16::from_le_bytes([low, high]));
        if rest.len() < cells * END_BYTES {
            return Err(DAMAGED);
        }
        Ok(Self { bytes, height, cells })
    }

    pub fn of(height: u8, cells: &[impl AsRef<[u8]>]) -> Result<Self> {
        Self { height, ..Self::empty_leaf() }.splice(0..0, cells)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    pub fn is_leaf(&self) -> bool {
        self.height == 0
    }

    /// The bytes of the cells and their ends.
    pub fn content_bytes(&self) -> usize {
        self.bytes.len() - HEADER_BYTES
    }

    pub fn cell(&self, cell_index: usize) -> Result<&[u8]> {
        self.run(cell_index..cell_index + 1)
    }

    pub fn all_cells(&self) -> Result<Vec<&[u8]>> {
        (0..self.cells).map(|cell_index| self.cell(cell_index)).collect()
    }

    /// A copy in which `new` takes the place of the cells in `cell_indexes`.
    pub fn splice(&self, cell_indexes: Range<usize>, new: &[impl AsRef<[u8]>]) -> Result<Self> {
        let (before, after) =
            (self.run(0..cell_indexes.start)?, self.run(cell_indexes.end..self.cells)?);
        let cells = self.cells - cell_indexes.len() + new.len();
        let new_bytes: usize = new.iter().map(|cell| cell.as_ref().len()).sum();
        let size = HEADER_BYTES + cells * END_BYTES + before.len() + new_bytes + after.len();
        if size > usize::from(u16::MAX) {
            return Err(DAMAGED);
        }
        let mut out = Vec::with_capacity(size);
        out.byte(self.height);
        out.raw(&(cells as u16).to_le_bytes());
        out.raw(self.ends()[..cell_indexes.start].as_flattened());
        let mut end = before.len() as u16;
        for cell in new {
            end += cell.as_ref().len() as u16;
            out.raw(&end.to_le_bytes());
        }
        let (shift, moved) = (end.wrapping_sub(self.start(cell_indexes.end)? as u16), out.len());
        out.raw(self.ends()[cell_indexes.end..].as_flattened());
        if shift != 0 {
            for end in out[moved..].as_chunks_mut().0 {
                *end = u16::from_le_bytes(*end).wrapping_add(shift).to_le_bytes();
            }
        }
        out.raw(before);
        new.iter().for_each(|cell| out.raw(cell.as_ref()));
        out.raw(after);
        Ok(Self { bytes: out.into(), height: self.height, cells })
    }

    pub fn without(&self, cell_indexes: Range<usize>) -> Result<Self> {
        self.splice(cell_indexes, &[[0; 0]; 0])
    }

    fn ends(&self) -> &[[u8; END_BYTES]] {
        self.bytes[HEADER_BYTES..][..self.cells * END_BYTES].as_chunks().0
    }

    fn start(&self, cell_index: usize) -> Result<usize> {
        let Some(previous) = cell_index.checked_sub(1) else { return Ok(0) };
        let Some(end) = self.ends().get(previous) else { return Err(DAMAGED) };
        Ok(u16::from_le_bytes(*end).into())
    }

    /// The bytes of neighbouring cells.
    fn run(&self, cell_indexes: Range<usize>) -> Result<&[u8]> {
        let all = &self.bytes[HEADER_BYTES + self.cells * END_BYTES..];
        all.get(self.start(cell_indexes.start)?..self.start(cell_indexes.end)?).ok_or(DAMAGED)
    }
}
