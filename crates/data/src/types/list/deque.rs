//! A list's elements: a counted tree, with a small buffer at each end.
//!
//! The buffers are in the meta record, so most pushes and pops touch no page. A full buffer is emptied
//! into the tree, and an empty one takes the tree's outermost leaf. Each buffer is a tree too, which
//! always stays inline.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::End;
use crate::encoding::codec::Reader;
use crate::encoding::meta::Object;
use crate::keyspace::check::{UsedRecords, ensure};
use crate::keyspace::txn::Txn;
use crate::types::tree::{self, Direction, Shape, Tree};

const LEFT: usize = 0;
const MIDDLE: usize = 1;
const RIGHT: usize = 2;

/// From left to right.
pub struct Deque([Tree; 3]);

/// It must not be used after the elements have changed. The part that comes next is last.
pub struct Cursor(Vec<tree::Cursor>);

impl End {
    fn buffer(self) -> usize {
        if self == Self::Left { LEFT } else { RIGHT }
    }

    /// The indexes of the `count` elements, out of `len`, that are nearest to this end.
    pub(super) fn nearest(self, count: u64, len: u64) -> Range<u64> {
        match self {
            Self::Left => 0..count.min(len),
            Self::Right => len.saturating_sub(count)..len,
        }
    }

    /// The direction that leads away from this end.
    fn inwards(self) -> Direction {
        match self {
            Self::Left => Direction::Forward,
            Self::Right => Direction::Backward,
        }
    }
}

fn empty_tree() -> Tree {
    Tree::new(Shape::SEQUENCE, None)
}

fn push(txn: &mut Txn, tree: &mut Tree, end: End, elements: &[Bytes]) -> Result<()> {
    match end {
        End::Left => tree.insert_at(txn, 0, elements.iter().rev()),
        End::Right => tree.insert_at(txn, tree.len(), elements),
    }
}

impl Deque {
    pub fn new() -> Self {
        Self([empty_tree(), empty_tree(), empty_tree()])
    }

    /// Reads the rest of a meta record's `body`, which must be what `reader` reads.
    pub fn decode(object: Option<Object>, body: &Bytes, reader: &mut Reader) -> Result<Self> {
        let middle = Tree::decode(Shape::SEQUENCE, object.map(|it| it.id), body, reader)?;
        if reader.is_empty() {
            return Ok(Self([empty_tree(), middle, empty_tree()]));
        }
        let mut buffer = || Tree::decode(Shape::SEQUENCE, None, body, reader);
        let (left, right) = (buffer()?, buffer()?);
        ensure(left.is_inline() && right.is_inline(), "a list's buffer has pages")?;
        Ok(Self([left, middle, right]))
    }

    /// Decodes only what it takes to tell the size of the tree's elements.
    pub fn tree_bytes(body: &Bytes, reader: &mut Reader) -> Result<u64> {
        Ok(Tree::decode(Shape::SEQUENCE, None, body, reader)?.bytes())
    }

    /// The tree between the buffers.
    pub fn middle(&mut self) -> &mut Tree {
        &mut self.0[MIDDLE]
    }

    /// Also gives the object to store with it.
    pub fn encode(&mut self, body: &mut Vec<u8>) -> Option<Object> {
        let object = self.0[MIDDLE].object().map(|object| Object { len: self.len(), ..object });
        let is_buffered = self.0[MIDDLE].len() < self.len();
        let parts = if is_buffered { &[MIDDLE, LEFT, RIGHT][..] } else { &[MIDDLE] };
        body.reserve(parts.iter().map(|part| self.0[*part].encoded_bytes_guess()).sum());
        parts.iter().for_each(|part| self.0[*part].encode(body));
        object
    }

    pub fn len(&self) -> u64 {
        self.0.iter().map(Tree::len).sum()
    }

    pub fn get(&self, txn: &mut Txn, mut index: u64) -> Result<Option<Bytes>> {
        for part in &self.0 {
            match index.checked_sub(part.len()) {
                Some(rest) => index = rest,
                None => return part.get(txn, index),
            }
        }
        Ok(None)
    }

    /// Over the elements in `range`, as far as there are any, starting with the one nearest to `from`.
    pub fn cursor(&self, range: Range<u64>, from: End) -> Cursor {
        let (mut before, mut cursors) = (0, Vec::new());
        for part in &self.0 {
            let own = range.start.saturating_sub(before)..range.end.saturating_sub(before);
            if own.start < own.end.min(part.len()) {
                cursors.push(part.cursor(own, from.inwards()));
            }
            before += part.len();
        }
        if from == End::Left {
            cursors.reverse();
        }
        Cursor(cursors)
    }

    /// Pushes elements one after another, so that the last ends up outermost.
    pub fn push(&mut self, txn: &mut Txn, end: End, elements: &[Bytes]) -> Result<()> {
        let buffer = end.buffer();
        if !self.0[buffer].has_inline_room(elements) {
            self.flush(txn, end)?;
        }
        let is_small = self.0[buffer].len() == 0 && self.0[MIDDLE].is_inline();
        let part =
            if is_small || !self.0[buffer].has_inline_room(elements) { MIDDLE } else { buffer };
        push(txn, &mut self.0[part], end, elements)
    }

    /// Removes up to `count` elements, and returns them, the outermost first.
    pub fn pop(&mut self, txn: &mut Txn, end: End, count: u64) -> Result<Vec<Bytes>> {
        if count == 1 && self.0[end.buffer()].len() == 0 {
            self.refill(txn, end)?;
        }
        let mut popped = Vec::new();
        for part in [end.buffer(), MIDDLE, RIGHT - end.buffer()] {
            let tree = &mut self.0[part];
            let range = end.nearest(count - popped.len() as u64, tree.len());
            match range.end - range.start {
                0 => {}
                1 => popped.push(tree.take(txn, range.start)?),
                _ => {
                    popped.extend(tree.cursor(range.clone(), end.inwards()).collect(txn)?);
                    tree.remove_range(txn, range)?;
                }
            }
        }
        Ok(popped)
    }

    /// All elements as one tree, for a change that is not at an end.
    pub fn as_tree(&mut self, txn: &mut Txn) -> Result<&mut Tree> {
        self.flush(txn, End::Left)?;
        self.flush(txn, End::Right)?;
        Ok(&mut self.0[MIDDLE])
    }

    pub fn audit(&self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        self.0.iter().try_for_each(|part| part.audit(txn, used, &mut |_| Ok(())))
    }

    fn flush(&mut self, txn: &mut Txn, end: End) -> Result<()> {
        let buffer = std::mem::replace(&mut self.0[end.buffer()], empty_tree());
        let elements: Vec<_> = buffer.inline_elements().collect::<Result<_>>()?;
        let middle = &mut self.0[MIDDLE];
        middle.insert_at(txn, if end == End::Left { 0 } else { middle.len() }, elements)
    }

    fn refill(&mut self, txn: &mut Txn, end: End) -> Result<()> {
        let middle = &mut self.0[MIDDLE];
        if middle.is_inline() {
            return Ok(());
        }
        let outermost = end.nearest(1, middle.len()).start;
        let Some(count) = middle.short_leaf_len(txn, outermost)? else { return Ok(()) };
        let range = end.nearest(count, middle.len());
        let elements = middle.cursor(range.clone(), Direction::Forward).collect(txn)?;
        if self.0[end.buffer()].has_inline_room(&elements) {
            self.0[MIDDLE].remove_range(txn, range)?;
            self.0[end.buffer()].insert_at(txn, 0, elements)?;
        }
        Ok(())
    }
}

impl Cursor {
    pub fn next(&mut self, txn: &mut Txn) -> Result<Option<Bytes>> {
        while let Some(part) = self.0.last_mut() {
            if let Some(element) = part.next(txn)? {
                return Ok(Some(element));
            }
            self.0.pop();
        }
        Ok(None)
    }
}
