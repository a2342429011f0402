//! A filter's bits: in its meta record while they are few, and otherwise in small pages.
//!
//! An item's bits lie far apart, so an insert rewrites a page for each. A page of nothing but zeros is
//! not stored, which makes an empty filter of any size one record.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::layout::{self, Id};
use crate::encoding::meta::Object;
use crate::keyspace::check::{UsedRecords, ensure, for_each_page};
use crate::keyspace::txn::Txn;

/// Part of the format. TiKV finds a value of up to 255 bytes with one lookup, and a longer one with two.
pub const PAGE_BYTES: u64 = 248;
/// Limits count an object as 64 bytes for each unit of its length, so a page is this many units.
const UNITS_PER_PAGE: u64 = 4;
/// Up to here, rewriting all the bits costs no more than rewriting an item's pages.
const MAX_INLINE_BYTES: u64 = 2 << 10;
/// How many pages a long read or write holds at a time.
const PAGES_PER_RUN: u64 = 4096;
/// Up to this many pages that only the transaction can have written are looked up one by one.
const MAX_UNSCANNED_PAGES: u64 = 1024;

const ZEROS: [u8; PAGE_BYTES as usize] = [0; PAGE_BYTES as usize];
const MISFIT: Error = Error::Corrupt("a Bloom filter's bits do not match its layers");

/// Offsets and bit numbers must lie within the filter.
pub enum Bits {
    Inline(Vec<u8>),
    Paged(Pages),
}

pub struct Pages {
    object: Id,
    /// How many pages are stored.
    count: u64,
    /// The store has no page from this one on, so it need not be asked.
    first_new: u64,
}

impl Bits {
    /// `inline` is what the meta record holds after the shape.
    pub fn open(txn: &Txn, object: Option<Object>, inline: &[u8], bytes: u64) -> Result<Self> {
        match object {
            None if inline.len() as u64 == bytes => Ok(Self::Inline(inline.to_vec())),
            Some(Object { id, len }) if inline.is_empty() => {
                let first_new = if txn.has_made(id) { 0 } else { bytes.div_ceil(PAGE_BYTES) };
                Ok(Self::Paged(Pages { object: id, count: len / UNITS_PER_PAGE, first_new }))
            }
            _ => Err(MISFIT),
        }
    }

    /// Appends what belongs in the meta record, and returns the object that has the rest.
    pub fn encode(&self, body: &mut Vec<u8>) -> Option<Object> {
        match self {
            Self::Inline(bytes) => {
                body.extend_from_slice(bytes);
                None
            }
            Self::Paged(pages) => {
                Some(Object { id: pages.object, len: pages.count * UNITS_PER_PAGE })
            }
        }
    }

    /// Adds zeros, so that there are `bytes` in all.
    pub fn grow(&mut self, txn: &mut Txn, bytes: u64) -> Result<()> {
        match self {
            Self::Inline(inline) if bytes <= MAX_INLINE_BYTES => inline.resize(bytes as usize, 0),
            Self::Inline(inline) => {
                let mut pages = Pages { object: txn.new_object_id()?, count: 0, first_new: 0 };
                pages.write(txn, 0, inline)?;
                *self = Self::Paged(pages);
            }
            Self::Paged(_) => {}
        }
        Ok(())
    }

    /// Fetches the pages of bits that are about to be used, in one round trip.
    pub fn prefetch(&self, txn: &mut Txn, bits: impl Iterator<Item = u64>) -> Result<()> {
        let Self::Paged(pages) = self else { return Ok(()) };
        let indexes = bits.map(|bit| bit / 8 / PAGE_BYTES).filter(|index| *index < pages.first_new);
        txn.records.prefetch(indexes.map(|index| pages.key(index)))
    }

    pub fn is_set(&self, txn: &mut Txn, bit: u64) -> Result<bool> {
        let (offset, mask) = place_of(bit);
        let byte = match self {
            Self::Inline(bytes) => bytes[offset as usize],
            Self::Paged(pages) => {
                let page = pages.get(txn, offset / PAGE_BYTES)?;
                page.map_or(0, |page| page[(offset % PAGE_BYTES) as usize])
            }
        };
        Ok(byte & mask != 0)
    }

    pub fn set(&mut self, txn: &mut Txn, bit: u64) -> Result<()> {
        let (offset, mask) = place_of(bit);
        match self {
            Self::Inline(bytes) => bytes[offset as usize] |= mask,
            Self::Paged(pages) => {
                let (index, at) = (offset / PAGE_BYTES, (offset % PAGE_BYTES) as usize);
                let old = pages.get(txn, index)?;
                let byte = old.as_ref().map_or(0, |page| page[at]);
                pages.patch(txn, index, old.as_ref(), at, &[byte | mask])?;
            }
        }
        Ok(())
    }

    /// The bytes in `range`, or `None` if no page holds any of them, so that they are all zero.
    pub fn read(&self, txn: &mut Txn, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Inline(bytes) => Ok(Some(bytes[range.start as usize..range.end as usize].into())),
            Self::Paged(pages) => pages.read(txn, range),
        }
    }

    pub fn write(&mut self, txn: &mut Txn, offset: u64, new: &[u8]) -> Result<()> {
        match self {
            Self::Inline(bytes) => bytes[offset as usize..][..new.len()].copy_from_slice(new),
            Self::Paged(pages) => pages.write(txn, offset, new)?,
        }
        Ok(())
    }

    /// Checks the pages of a filter that has `bytes` in all.
    pub fn audit(&self, txn: &mut Txn, used: &mut UsedRecords, bytes: u64) -> Result<()> {
        let Self::Paged(pages) = self else { return Ok(()) };
        let (prefix, mut count) = (layout::bit_pages(pages.object), 0);
        for_each_page(txn, (&prefix, &layout::end_of(&prefix)), |_, records| {
            for (key, page) in records {
                let room = bytes.saturating_sub(index_in(&key, prefix.len())? * PAGE_BYTES);
                let last_in_use = checked(page)?.iter().rposition(|byte| *byte != 0);
                ensure(last_in_use.is_some(), "it stores a page of zeros")?;
                ensure(last_in_use < Some(room as usize), "it has bits beyond its last layer")?;
                used.add_record(&key);
                count += 1;
            }
            Ok(())
        })?;
        ensure(count == pages.count, "its count of pages is wrong")
    }
}

impl Pages {
    fn key(&self, index: u64) -> Key {
        layout::joined(&layout::bit_pages(self.object), &(index as u32).to_be_bytes())
    }

    fn get(&self, txn: &mut Txn, index: u64) -> Result<Option<Bytes>> {
        let page = match index < self.first_new {
            true => txn.records.get(&self.key(index))?,
            false => txn.records.written(&self.key(index))?,
        };
        page.map(checked).transpose()
    }

    /// Those of the pages at `indexes` that are stored.
    fn stored(&self, txn: &mut Txn, indexes: Range<u64>) -> Result<BTreeMap<u64, Bytes>> {
        let mut found = BTreeMap::new();
        if indexes.start >= self.first_new && indexes.end - indexes.start <= MAX_UNSCANNED_PAGES {
            for index in indexes {
                found.extend(self.get(txn, index)?.map(|page| (index, page)));
            }
            return Ok(found);
        }
        let prefix_len = layout::bit_pages(self.object).len();
        let (start, end) = (self.key(indexes.start), self.key(indexes.end));
        for (key, page) in txn.records.scan(&start, &end, usize::MAX)? {
            found.insert(index_in(&key, prefix_len)?, checked(page)?);
        }
        Ok(found)
    }

    /// Puts `new` at `at` in a page that now holds `old`, unless that changes nothing.
    fn patch(
        &mut self,
        txn: &mut Txn,
        index: u64,
        old: Option<&Bytes>,
        at: usize,
        new: &[u8],
    ) -> Result<()> {
        let content = old.map_or(&ZEROS[..], |old| &old[..]);
        if content[at..][..new.len()] == *new {
            return Ok(());
        }
        let mut page = content.to_vec();
        page[at..][..new.len()].copy_from_slice(new);
        if page == ZEROS {
            self.count = self.count.checked_sub(1).ok_or(MISFIT)?;
            return txn.records.delete(self.key(index), page.len());
        }
        self.count += u64::from(old.is_none());
        txn.records.put(self.key(index), page)
    }

    fn read(&self, txn: &mut Txn, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let (len, mut bytes) = ((range.end - range.start) as usize, None);
        txn.records.charge_bytes(len)?;
        for run in runs_of(&range) {
            for (index, page) in self.stored(txn, run)? {
                let (in_page, in_range) = overlap(index, &range);
                bytes.get_or_insert_with(|| vec![0; len])[in_range].copy_from_slice(&page[in_page]);
            }
        }
        Ok(bytes)
    }

    fn write(&mut self, txn: &mut Txn, offset: u64, bytes: &[u8]) -> Result<()> {
        txn.records.charge_bytes(bytes.len())?;
        let range = offset..offset + bytes.len() as u64;
        for run in runs_of(&range) {
            let stored = self.stored(txn, run.clone())?;
            for index in run {
                let (in_page, in_range) = overlap(index, &range);
                self.patch(txn, index, stored.get(&index), in_page.start, &bytes[in_range])?;
            }
        }
        Ok(())
    }
}

/// The offset of a bit's byte, and its mask there.
fn place_of(bit: u64) -> (u64, u8) {
    (bit / 8, 1 << (bit % 8))
}

fn checked(page: Bytes) -> Result<Bytes> {
    Some(page).filter(|page| page.len() as u64 == PAGE_BYTES).ok_or(MISFIT)
}

fn index_in(key: &[u8], prefix_len: usize) -> Result<u64> {
    let index = key.get(prefix_len..).and_then(|index| index.try_into().ok()).ok_or(MISFIT)?;
    Ok(u32::from_be_bytes(index).into())
}

/// The pages that a range of bytes touches, in runs of a bounded length.
fn runs_of(range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let end = if range.is_empty() { 0 } else { range.end.div_ceil(PAGE_BYTES) };
    let starts = (range.start / PAGE_BYTES..end).step_by(PAGES_PER_RUN as usize);
    starts.map(move |start| start..end.min(start + PAGES_PER_RUN))
}

/// The bytes that a page and a range have in common, counted from the start of each.
fn overlap(index: u64, range: &Range<u64>) -> (Range<usize>, Range<usize>) {
    let page_start = index * PAGE_BYTES;
    let (start, end) = (range.start.max(page_start), range.end.min(page_start + PAGE_BYTES));
    let from = |base: u64| (start - base) as usize..(end - base) as usize;
    (from(page_start), from(range.start))
}
