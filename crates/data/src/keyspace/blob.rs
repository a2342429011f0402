//! Bytes too many for one record, kept in chunks inside an object.
//!
//! A chunk that is missing or short reads as zeros, so a write far beyond the end costs one chunk.

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, MAX_TRANSACTION_BYTES, Result};

use crate::encoding::codec::Reader;
use crate::encoding::layout::{self, Id};
use crate::encoding::meta::Object;
use crate::keyspace::txn::Txn;

/// Part of the format.
pub const CHUNK_BYTES: usize = 16 << 10;
/// Values up to this long stay in the record that owns them.
pub const MAX_INLINE_BYTES: usize = 4 << 10;
/// Nothing longer is ever stored, so a longer length is damage.
const MAX_BLOB_BYTES: u64 = MAX_TRANSACTION_BYTES as u64;
/// A blob of this many chunks is deleted at once, which is cheaper than a visit by the sweeper.
const MAX_CHUNKS_FREED_AT_ONCE: usize = 16;
/// Chunks fetched in one round trip.
const PREFETCH_CHUNKS: usize = 512;
/// A blob that is made piece by piece asks for this much at a time.
const PIECE_BYTES: usize = 32 * CHUNK_BYTES;

static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];

#[derive(Clone, Copy)]
pub struct Blob {
    owner: Id,
    /// Zero for a blob that is its whole object.
    pub id: Id,
    pub len: u64,
}

impl Blob {
    /// The blob that a string's or a long key name's object consists of.
    pub fn of_object(object: Object) -> Self {
        Self { owner: object.id, id: Id::default(), len: object.len }
    }

    /// One of the blobs inside a collection's object.
    pub fn within(owner: Id, Object { id, len }: Object) -> Self {
        Self { owner, id, len }
    }

    pub fn create_object(txn: &mut Txn, bytes: &[u8]) -> Result<Object> {
        let object = Object { id: txn.new_object_id()?, len: 0 };
        Self::of_object(object).write(txn, 0, bytes)?;
        Ok(Object { len: bytes.len() as u64, ..object })
    }

    /// Stores `len` bytes that `piece` gives range by range, each padded with zeros. Chunks of
    /// nothing but zeros are left out.
    pub fn create_object_in_pieces(
        txn: &mut Txn,
        len: usize,
        mut piece: impl FnMut(&mut Txn, Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<Object> {
        let object = Object { id: txn.new_object_id()?, len: len as u64 };
        for start in (0..len).step_by(PIECE_BYTES) {
            let bytes = piece(txn, start..len.min(start + PIECE_BYTES))?;
            for (index, chunk) in (start / CHUNK_BYTES..).zip(bytes.chunks(CHUNK_BYTES)) {
                if chunk != &ZEROS[..chunk.len()] {
                    txn.records.put(Self::of_object(object).key(index), chunk.to_vec())?;
                }
            }
        }
        Ok(object)
    }

    /// Fetches parts of several blobs, as far as one round trip goes.
    pub fn prefetch(
        txn: &mut Txn,
        parts: impl Iterator<Item = (Self, Range<usize>)>,
    ) -> Result<()> {
        let keys = parts.flat_map(|(blob, range)| {
            chunks_of(&(range.start..range.end.min(blob.len as usize))).map(move |i| blob.key(i))
        });
        txn.records.prefetch(keys.take(PREFETCH_CHUNKS))
    }

    /// Stores one of many blobs inside a collection's object.
    pub fn create(txn: &mut Txn, owner: Id, bytes: &[u8]) -> Result<Self> {
        let mut blob = Self { owner, id: txn.new_id()?, len: 0 };
        blob.write(txn, 0, bytes)?;
        Ok(blob)
    }

    /// Writes a reference, which leaves the owner out.
    pub fn encode(self, out: &mut Vec<u8>) {
        Object { id: self.id, len: self.len }.encode(out);
    }

    pub fn decode(owner: Id, reader: &mut Reader) -> Result<Self> {
        Object::decode(reader).map(|reference| Self::within(owner, reference))
    }

    pub fn read_all(self, txn: &mut Txn) -> Result<Bytes> {
        self.read(txn, 0..self.len as usize)
    }

    /// `range` must lie within the blob.
    pub fn read(self, txn: &mut Txn, range: Range<usize>) -> Result<Bytes> {
        if self.len > MAX_BLOB_BYTES {
            return Err(Error::Corrupt("a value is too long"));
        }
        txn.records.charge_bytes(range.len())?;
        let (indexes, mut out) = (chunks_of(&range), Vec::new());
        for index in indexes.clone() {
            if (index - indexes.start).is_multiple_of(PREFETCH_CHUNKS) {
                txn.records
                    .prefetch((index..indexes.end).take(PREFETCH_CHUNKS).map(|i| self.key(i)))?;
            }
            let chunk = txn.records.get(&self.key(index))?.unwrap_or_default();
            let (part, filled) = (part_of(&range, index), out.len());
            if indexes.len() == 1 && part.end <= chunk.len() && part.len() > chunk.len() / 2 {
                return Ok(chunk.slice(part));
            }
            out.reserve_exact(range.len() - filled);
            out.extend_from_slice(&chunk[part.start.min(chunk.len())..part.end.min(chunk.len())]);
            out.resize(filled + part.len(), 0);
        }
        Ok(out.into())
    }

    /// Overwrites from `offset` on, growing the blob if need be.
    pub fn write(&mut self, txn: &mut Txn, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = offset..offset + bytes.len();
        for index in chunks_of(&range) {
            let (part, base) = (part_of(&range, index), index * CHUNK_BYTES);
            let new = &bytes[base + part.start - offset..][..part.len()];
            let old_len = (self.len as usize).saturating_sub(base).min(CHUNK_BYTES);
            let survives = old_len > 0 && (part.start > 0 || part.end < old_len);
            let old = if survives { txn.records.get(&self.key(index))? } else { None };
            let mut chunk = old.map(Vec::from).unwrap_or_default();
            if chunk.len() <= part.end {
                chunk.reserve_exact(part.end - chunk.len());
                chunk.resize(part.start, 0);
                chunk.extend_from_slice(new);
            } else {
                chunk[part].copy_from_slice(new);
            }
            txn.records.put(self.key(index), chunk)?;
        }
        self.len = self.len.max(range.end as u64);
        Ok(())
    }

    pub fn free(self, txn: &mut Txn) -> Result<()> {
        let whole = 0..self.len as usize;
        if chunks_of(&whole).len() > MAX_CHUNKS_FREED_AT_ONCE {
            // The object may live on, and be copied before the sweeper comes.
            txn.records.delete(self.first_key(), CHUNK_BYTES)?;
            return txn.queue_as_garbage(&layout::chunks(self.owner, self.id));
        }
        chunks_of(&whole)
            .try_for_each(|index| txn.records.delete(self.key(index), part_of(&whole, index).len()))
    }

    /// The record that a read of the whole blob starts with.
    pub fn first_key(self) -> Key {
        self.key(0)
    }

    fn key(self, index: usize) -> Key {
        layout::joined(&layout::chunks(self.owner, self.id), &(index as u32).to_be_bytes())
    }
}

/// Says of each of an object's records in turn, by what follows the object in its key, whether it is
/// in use. A member's blob that lacks its first chunk has been freed.
pub fn in_use_filter() -> impl FnMut(&[u8]) -> bool {
    let mut whole = Id::default();
    move |suffix| {
        let [layout::CHUNK_PART, rest @ ..] = suffix else { return true };
        let mut reader = Reader(rest);
        let Ok(id) = Id::decode(&mut reader) else { return true };
        if reader.0 == [0; 4] {
            whole = id;
        }
        id == whole
    }
}

/// The chunks that a range of bytes touches.
fn chunks_of(range: &Range<usize>) -> Range<usize> {
    if range.is_empty() { 0..0 } else { range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES) }
}

/// The part of a chunk that `range` covers, counted from the chunk's start.
fn part_of(range: &Range<usize>, index: usize) -> Range<usize> {
    let base = index * CHUNK_BYTES;
    range.start.saturating_sub(base)..(range.end - base).min(CHUNK_BYTES)
}
