//! Finding the records of one kind across slots.
//!
//! A slot's meta records lie between its queues and its objects. One scan covers many slots that are
//! empty or small, and the next begins past whatever else the last has run into.

use std::cmp::Ordering;

use rutile_kv::{Key, Record};
use rutile_txn::Result;

use crate::encoding::layout::{self, COUNTERS_TAG, Home, Keyspace, META_TAG};
use crate::encoding::slot::{SLOT_BITS, SLOTS, Slot};
use crate::keyspace::positions::Ordered;
use crate::keyspace::txn::Txn;

/// Bounds on the records in one scan. Scans grow while they find what is wanted, and else shrink.
const MIN_PAGE_LEN: usize = 32;
const MAX_FIRST_PAGE_LEN: usize = 256;
const MAX_PAGE_LEN: usize = 1024;
/// A scan has paid if one in this many of its records is wanted, or is a counters record and tiny.
const USEFUL_SHARE: usize = 8;

/// A key's cursor is its slot, and then its position.
pub const CURSOR_BITS: u32 = SLOT_BITS + u32::BITS;

/// The first `limit` records with this tag from `start` up to `end`, which lie within keyspaces.
pub fn scan_tagged(
    txn: &mut Txn,
    tag: u8,
    start: &[u8],
    end: &[u8],
    limit: usize,
) -> Result<Vec<Record>> {
    let (mut found, mut next) = (Vec::new(), Some(Key::from_slice(start)));
    let mut page_len = limit.min(MAX_FIRST_PAGE_LEN);
    while let Some(start) = next.filter(|_| found.len() < limit) {
        let page = txn.records.scan(&start, end, page_len)?;
        next = page.get(page_len - 1).map(|(last, _)| next_after(last, tag));
        let (before, mut useful) = (found.len(), 0);
        for record in page {
            let own = layout::tag_of(&record.0);
            useful += usize::from(own == Some(tag) || own == Some(COUNTERS_TAG));
            found.extend((own == Some(tag)).then_some(record));
        }
        page_len = if found.len() - before == page_len {
            limit.saturating_sub(found.len()).min(MAX_PAGE_LEN)
        } else if useful * USEFUL_SHARE >= page_len {
            (page_len * 2).clamp(MIN_PAGE_LEN, MAX_PAGE_LEN)
        } else {
            (page_len / 2).max(MIN_PAGE_LEN)
        };
    }
    found.truncate(limit);
    Ok(found)
}

/// The least key after `record` at which there can be one with `tag`.
fn next_after(record: &[u8], tag: u8) -> Key {
    let Ok((home, [own, ..])) = layout::split_home(record) else { return layout::after(record) };
    match own.cmp(&tag) {
        Ordering::Less => home.key(tag),
        Ordering::Equal => layout::after(record),
        Ordering::Greater if home.slot() + 1 < SLOTS => Home(home.0 + 1).key(tag),
        Ordering::Greater => layout::end_of(&layout::keyspace(home.keyspace())),
    }
}

/// The meta records of a keyspace, in the order of their slots and then of their positions.
pub struct MetaRecords {
    keyspace: Keyspace,
    /// How many of a cursor's lowest bits are left out.
    dropped_bits: u32,
    /// The first slot that is left out.
    end: Slot,
}

impl MetaRecords {
    pub fn of(keyspace: Keyspace) -> Self {
        Self { keyspace, dropped_bits: 0, end: SLOTS }
    }

    /// Only those in the slots before `end`.
    pub fn until(self, end: Slot) -> Self {
        Self { end, ..self }
    }

    /// The same under shorter cursors, which more keys share.
    pub fn with_cursor_bits(self, bits: u32) -> Self {
        Self { dropped_bits: CURSOR_BITS - bits, ..self }
    }
}

impl Ordered for MetaRecords {
    fn cursor_count(&self) -> u64 {
        u64::from(self.end) << u32::BITS >> self.dropped_bits
    }

    fn key_at(&self, cursor: u64) -> Key {
        let cursor = cursor.min(self.cursor_count());
        if cursor == self.cursor_count() && self.end == SLOTS {
            return layout::end_of(&layout::keyspace(self.keyspace));
        }
        let cursor = cursor << self.dropped_bits;
        let home = Home::new(self.keyspace, (cursor >> u32::BITS) as Slot);
        layout::joined(&home.key(META_TAG), &(cursor as u32).to_be_bytes())
    }

    fn cursor_of(&self, key: &[u8]) -> Result<u64> {
        let (home, name) = layout::split_meta(key)?;
        let cursor = u64::from(home.slot()) << u32::BITS | u64::from(layout::position(name)?);
        Ok(cursor >> self.dropped_bits)
    }

    fn scan(&self, txn: &mut Txn, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        scan_tagged(txn, META_TAG, start, end, limit)
    }
}
