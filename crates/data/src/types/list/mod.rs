//! Lists, each a [`Deque`] whose root and ends are in the meta record.
//!
//! Redis keeps a list in one listpack up to 8 KiB, and goes back to one at half of that. To name
//! the same encoding, a list carries the size that its listpack would have. After a large trim that
//! is only a lower bound, since adding up what was dropped would mean reading it.

mod deque;
mod registration;

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use self::deque::{Cursor, Deque};
pub(crate) use self::registration::TYPE;
use crate::encoding::catalog::Db;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::meta::{Kind, RedisEncoding, Value};
use crate::keyspace::check::UsedRecords;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::types::listpack::packed_size;
use crate::types::tree::Tree;

/// Redis's default for `list-max-listpack-size`, less a listpack's header and end mark.
const MAX_PACKED_BYTES: u64 = 8192 - 7;
const MAX_REPACKED_BYTES: u64 = 4096 - 7;
/// What the shortest element takes in a listpack.
const MIN_PACKED_ELEMENT_BYTES: u64 = 2;
/// A trim that removes more elements than this does not read them.
const MAX_MEASURED_REMOVALS: u64 = 16;
/// Matches that are found before they are removed, which bounds the memory of a removal by value.
const REMOVALS_PER_PASS: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Left,
    Right,
}

/// A key that holds a list or is missing. Changes count only once [`List::save`] is called.
pub struct List {
    entry: Entry,
    expires_at: Option<u64>,
    encoding: RedisEncoding,
    /// The elements take at least this much in a listpack.
    packed_bytes: u64,
    elements: Deque,
    changed: bool,
    shrunk: bool,
}

impl List {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        let Some(value) = entry.value_of(Kind::LIST)? else { return Ok(Self::empty(entry)) };
        let mut body = Reader(&value.body);
        let packed_bytes = body.count()?;
        let elements = Deque::decode(value.object, &value.body, &mut body)?;
        let (encoding, expires_at) = (value.encoding, value.expires_at);
        Ok(Self {
            entry,
            expires_at,
            encoding,
            packed_bytes,
            elements,
            changed: false,
            shrunk: false,
        })
    }

    /// Makes a key a list with no expiry, whatever it held. Without elements it is deleted.
    pub fn replace(txn: &mut Txn, entry: Entry, elements: &[Bytes]) -> Result<()> {
        let mut list = Self::empty(entry);
        list.push(txn, End::Right, elements)?;
        list.expect(0);
        list.save(txn)
    }

    fn empty(entry: Entry) -> Self {
        Self {
            entry,
            expires_at: None,
            encoding: RedisEncoding::Listpack,
            packed_bytes: 0,
            elements: Deque::new(),
            changed: false,
            shrunk: false,
        }
    }

    pub fn len(&self) -> u64 {
        self.elements.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, txn: &mut Txn, index: u64) -> Result<Option<Bytes>> {
        self.elements.get(txn, index)
    }

    /// The elements in `range`, starting with the one nearest to `from`.
    pub fn range(&self, txn: &mut Txn, range: Range<u64>, from: End) -> Result<Vec<Bytes>> {
        let mut cursor = self.elements.cursor(range, from);
        std::iter::from_fn(|| cursor.next(txn).transpose()).collect()
    }

    pub(crate) fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        self.elements.audit(txn, used)?;
        self.entry.audit_len(self.len())
    }

    /// Over all elements, from the left.
    pub(crate) fn cursor(&self) -> Cursor {
        self.elements.cursor(0..self.len(), End::Left)
    }

    /// The indexes of the `count` elements nearest to an end, as far as there are any.
    pub fn near(&self, end: End, count: u64) -> Range<u64> {
        end.nearest(count, self.len())
    }

    /// The indexes in `within` that hold `element`, walking away from `from`. `matches` says which
    /// of them to return, counted from zero, and the walk stops after the last of those.
    pub fn find(
        &self,
        txn: &mut Txn,
        element: &[u8],
        mut within: Range<u64>,
        from: End,
        matches: Range<u64>,
    ) -> Result<Vec<u64>> {
        let mut cursor = self.elements.cursor(within.clone(), from);
        let (mut found, mut seen) = (Vec::new(), 0);
        while seen < matches.end
            && let Some(other) = cursor.next(txn)?
        {
            let index = if from == End::Left { within.next() } else { within.next_back() };
            if other == element {
                found.extend(index.filter(|_| seen >= matches.start));
                seen += 1;
            }
        }
        Ok(found)
    }

    /// Pushes elements one after another, so that the last ends up outermost.
    pub fn push(&mut self, txn: &mut Txn, end: End, elements: &[Bytes]) -> Result<()> {
        self.account_for(elements);
        self.elements.push(txn, end, elements)
    }

    pub fn insert(&mut self, txn: &mut Txn, index: u64, element: &Bytes) -> Result<()> {
        self.account_for(std::slice::from_ref(element));
        self.elements.as_tree(txn)?.insert_at(txn, index, [element])
    }

    /// Replaces an element, and returns whether there is one at `index`.
    pub fn set(&mut self, txn: &mut Txn, index: u64, element: &Bytes) -> Result<bool> {
        let Some(old) = self.get(txn, index)? else { return Ok(false) };
        self.account_for(std::slice::from_ref(element));
        self.release(packed_size(&old));
        self.elements.as_tree(txn)?.set(txn, index, element)
    }

    /// Removes up to `count` elements, and returns them, the outermost first.
    pub fn pop(&mut self, txn: &mut Txn, end: End, count: u64) -> Result<Vec<Bytes>> {
        let popped = self.elements.pop(txn, end, count)?;
        if !popped.is_empty() {
            self.release(total_packed_size(&popped));
        }
        Ok(popped)
    }

    /// Removes the first `limit` copies of `element` as seen from an end, and returns how many.
    pub fn remove(&mut self, txn: &mut Txn, element: &[u8], from: End, limit: u64) -> Result<u64> {
        let (mut unseen, mut removed) = (self.len(), 0);
        let far_end = if from == End::Left { End::Right } else { End::Left };
        while removed < limit {
            let (within, wanted) = (self.near(far_end, unseen), limit - removed);
            let mut found =
                self.find(txn, element, within, from, 0..wanted.min(REMOVALS_PER_PASS))?;
            let Some(&last) = found.last() else { break };
            unseen = match from {
                _ if (found.len() as u64) < REMOVALS_PER_PASS => 0,
                End::Left => self.len() - last - 1,
                End::Right => last,
            };
            // From right to left, so that the indexes still to come do not move.
            found.sort_unstable();
            for run in found.chunk_by(|index, next| index + 1 == *next).rev() {
                self.elements.as_tree(txn)?.remove_range(txn, run[0]..run[0] + run.len() as u64)?;
            }
            self.release(packed_size(element) * found.len() as u64);
            removed += found.len() as u64;
        }
        Ok(removed)
    }

    /// Removes everything outside `range`, which must lie within the list. As in Redis, this is a
    /// change to the key even if nothing goes.
    pub fn trim(&mut self, txn: &mut Txn, range: Range<u64>) -> Result<()> {
        if self.len() - (range.end - range.start) > MAX_MEASURED_REMOVALS {
            self.elements.as_tree(txn)?.keep_range(txn, range)?;
            self.release(0);
            return self.measure(txn);
        }
        self.pop(txn, End::Right, self.len() - range.end)?;
        self.pop(txn, End::Left, range.start)?;
        self.release(0);
        Ok(())
    }

    /// Stores the changes, if there are any. A list with no elements left is deleted.
    pub fn save(mut self, txn: &mut Txn) -> Result<()> {
        if !self.changed {
            return Ok(());
        }
        if self.is_empty() {
            return self.entry.delete(txn).map(drop);
        }
        if self.shrunk
            && self.encoding == RedisEncoding::Quicklist
            && self.packed_bytes <= MAX_REPACKED_BYTES
        {
            self.measure(txn)?;
            if self.packed_bytes <= MAX_REPACKED_BYTES {
                self.encoding = RedisEncoding::Listpack;
            }
        }
        let mut body = Vec::new();
        body.number(self.packed_bytes);
        let object = self.elements.encode(&mut body);
        let (encoding, expires_at, body) = (self.encoding, self.expires_at, body.into());
        self.entry.put(
            txn,
            Value { kind: Kind::LIST, encoding, expires_at, fields_expire_at: None, object, body },
        )
    }

    /// Redis decides on the encoding before it adds elements, by their plain lengths.
    fn account_for(&mut self, elements: &[Bytes]) {
        self.expect(elements.iter().map(|element| element.len() as u64).sum());
        self.packed_bytes = self.packed_bytes.saturating_add(total_packed_size(elements));
        self.changed = true;
    }

    fn expect(&mut self, more_bytes: u64) {
        if self.packed_bytes.saturating_add(more_bytes) > MAX_PACKED_BYTES {
            self.encoding = RedisEncoding::Quicklist;
        }
    }

    fn release(&mut self, packed_bytes: u64) {
        self.packed_bytes = self.packed_bytes.saturating_sub(packed_bytes);
        (self.changed, self.shrunk) = (true, true);
    }

    /// Finds the size afresh, reading no further than shows that it is too much for a listpack.
    fn measure(&mut self, txn: &mut Txn) -> Result<()> {
        self.packed_bytes = self.len().saturating_mul(MIN_PACKED_ELEMENT_BYTES);
        let mut cursor = self.cursor();
        while self.packed_bytes <= MAX_PACKED_BYTES
            && let Some(element) = cursor.next(txn)?
        {
            self.packed_bytes += packed_size(&element) - MIN_PACKED_ELEMENT_BYTES;
        }
        Ok(())
    }
}

/// About the bytes of the elements that are in the list's object, from its meta record alone.
pub(crate) fn object_bytes(value: &Value) -> Result<u64> {
    let mut body = Reader(&value.body);
    let _packed_bytes = body.count()?;
    Deque::tree_bytes(&value.body, &mut body)
}

/// Shows `edit` the tree that has the list's object, and returns the value's body after that.
pub(crate) fn edit_tree(value: &Value, edit: impl FnOnce(&mut Tree)) -> Result<Bytes> {
    let mut list = List::of(Entry::detached(value))?;
    edit(list.elements.middle());
    let mut body = Vec::new();
    body.number(list.packed_bytes);
    list.elements.encode(&mut body);
    Ok(body.into())
}

fn total_packed_size(elements: &[Bytes]) -> u64 {
    elements.iter().map(|element| packed_size(element)).sum()
}
