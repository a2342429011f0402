//! The account of how Redis would divide the entries into nodes.
//!
//! Approximate trimming removes whole nodes, so their bounds decide its result. They say nothing of
//! where entries are stored here. The oldest and the newest node are in the meta record, so a queue
//! touches the tree of the others only as a node fills or goes.

use bytes::Bytes;
use rutile_txn::{Error, Result};
use smallvec::SmallVec;

use super::detached::DetachedTree;
use super::id::StreamId;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Id};
use crate::keyspace::check::UsedRecords;
use crate::keyspace::txn::Txn;
use crate::types::listpack::packed_size;
use crate::types::tree::Direction;

const TREE: u8 = 1;
/// Redis's bound on a node, and so on the fields and values of an entry.
pub const MAX_ENTRY_BYTES: u64 = 1 << 30;
/// A listpack's header and end mark.
const LISTPACK_BYTES: u64 = 7;
const DAMAGED: Error = Error::Corrupt("a stream's nodes do not match its entries");

/// When a node is full. Zero is no limit.
#[derive(Clone, Copy, Debug)]
pub struct NodeLimits {
    pub entries: u64,
    pub bytes: u64,
}

impl NodeLimits {
    /// The entry starts a node.
    pub(super) const NEW_NODE: Self = Self { entries: 1, bytes: 0 };
    /// The entry joins the newest node.
    pub(super) const SAME_NODE: Self = Self { entries: 0, bytes: 0 };
}

impl Default for NodeLimits {
    fn default() -> Self {
        Self { entries: 100, bytes: 4096 }
    }
}

#[derive(Clone, Copy)]
pub struct Node {
    first: StreamId,
    /// Like `first`, it may have been deleted.
    pub last: StreamId,
    pub live: u64,
    /// Deleted entries keep their room until the whole node goes.
    deleted: u64,
    /// What its listpack would take for all but the frame and the two counts.
    bytes: u64,
    /// A hash of the first entry's field names, which entries that have the same do not repeat.
    names: u32,
}

impl Node {
    fn starting_with(id: StreamId, fields: &[Bytes], names: u32) -> Self {
        let bytes =
            packed_number(fields.len() as u64 / 2) + packed_names(fields) + packed_number(0);
        Self { first: id, last: id, live: 0, deleted: 0, bytes, names }
    }

    fn takes(&self, fields: &[Bytes], limits: NodeLimits) -> bool {
        let limit = |limit| if limit == 0 { u64::MAX } else { limit };
        let frame = LISTPACK_BYTES + packed_number(self.live) + packed_number(self.deleted);
        let more: u64 = fields.iter().map(|field| field.len() as u64).sum();
        self.bytes.saturating_add(frame + more) < limit(limits.bytes).min(MAX_ENTRY_BYTES)
            && self.live.saturating_add(self.deleted) < limit(limits.entries)
    }

    fn add(&mut self, id: StreamId, fields: &[Bytes], names: u32) {
        // Flags and the two parts of the id come first, and the number of items last.
        let pairs = fields.len() as u64 / 2;
        let values: u64 = fields.iter().skip(1).step_by(2).map(|value| packed_size(value)).sum();
        let rest = match names == self.names {
            true => packed_number(3 + pairs),
            false => packed_number(pairs) + packed_names(fields) + packed_number(4 + 2 * pairs),
        };
        let head = packed_number(0)
            + packed_number(id.ms.wrapping_sub(self.first.ms))
            + packed_number(id.sequence.wrapping_sub(self.first.sequence));
        self.bytes = self.bytes.saturating_add(head + values + rest);
        (self.last, self.live) = (id, self.live.saturating_add(1));
    }

    fn lose(&mut self, entries: u64) -> Result<()> {
        self.live = self.live.checked_sub(entries).ok_or(DAMAGED)?;
        self.deleted = self.deleted.saturating_add(entries);
        Ok(())
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        [self.first, self.last].into_iter().for_each(|id| id.encode(&mut out));
        [self.live, self.deleted, self.bytes].into_iter().for_each(|number| out.number(number));
        out.raw(&self.names.to_be_bytes());
        out
    }

    fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self {
            first: StreamId::decode(reader)?,
            last: StreamId::decode(reader)?,
            live: reader.number()?,
            deleted: reader.number()?,
            bytes: reader.number()?,
            names: u32::from_be_bytes(reader.array()?),
        })
    }
}

/// Redis packs these numbers as signed ones.
fn packed_number(number: u64) -> u64 {
    packed_size(itoa::Buffer::new().format(number as i64).as_bytes())
}

fn packed_names(fields: &[Bytes]) -> u64 {
    fields.iter().step_by(2).map(|name| packed_size(name)).sum()
}

pub struct Nodes {
    /// The oldest and the newest, as far as there are that many.
    ends: SmallVec<[Node; 2]>,
    between: DetachedTree,
}

impl Nodes {
    pub fn new(owner: Id) -> Self {
        Self { ends: SmallVec::new(), between: DetachedTree::new(TREE, owner, 0) }
    }

    pub fn decode(owner: Id, reader: &mut Reader) -> Result<Self> {
        let len = reader.count()?;
        let ends = (0..len.min(2)).map(|_| Node::decode(reader)).collect::<Result<_>>()?;
        Ok(Self { ends, between: DetachedTree::new(TREE, owner, len.saturating_sub(2)) })
    }

    pub fn encode(&self, body: &mut Vec<u8>) {
        body.number(self.len());
        self.ends.iter().for_each(|node| body.raw(&node.encode()));
    }

    pub fn save(&self, txn: &mut Txn) -> Result<()> {
        self.between.save(txn)
    }

    pub fn len(&self) -> u64 {
        self.between.len() + self.ends.len() as u64
    }

    pub fn audit(&mut self, txn: &mut Txn, used: &mut UsedRecords, entries: u64) -> Result<()> {
        let mut live: u128 = self.ends.iter().map(|node| u128::from(node.live)).sum();
        self.between.audit(txn, used, &mut |element| {
            Node::decode(&mut Reader(element)).map(|node| live += u128::from(node.live))
        })?;
        (live == entries.into()).then_some(()).ok_or(DAMAGED)
    }

    /// Counts an entry that is above all that exist. `names` is a hash of its field names.
    pub fn add(
        &mut self,
        txn: &mut Txn,
        id: StreamId,
        (fields, names): (&[Bytes], u32),
        limits: NodeLimits,
    ) -> Result<()> {
        // XSETID can lower the last id to below deleted entries, and nodes must not overlap.
        while self.ends.last().is_some_and(|node| id <= node.first) {
            self.remove_newest(txn)?;
        }
        if !self.ends.last().is_some_and(|node| node.takes(fields, limits)) {
            if let Some(full) = self.ends.last_mut() {
                full.last = full.last.min(id.previous().unwrap_or(id));
            }
            if self.ends.len() == 2 {
                let (full, between) = (self.ends.remove(1), self.between.edit(txn)?);
                between.insert_at(txn, between.len(), [full.encode()])?;
            }
            self.ends.push(Node::starting_with(id, fields, names));
        }
        self.ends.last_mut().ok_or(DAMAGED)?.add(id, fields, names);
        Ok(())
    }

    /// Counts the deletion of an entry that existed. A node goes with its last entry.
    pub fn delete(&mut self, txn: &mut Txn, id: StreamId) -> Result<()> {
        if let Some(newest) = self.ends.last_mut().filter(|node| id >= node.first) {
            newest.lose(1)?;
            return if newest.live == 0 { self.remove_newest(txn) } else { Ok(()) };
        }
        if let Some(oldest) = self.ends.first_mut().filter(|node| id <= node.last) {
            oldest.lose(1)?;
            return if oldest.live == 0 { self.remove_oldest(txn, 1) } else { Ok(()) };
        }
        let between = self.between.edit(txn)?;
        let (after, _) = between.rank(txn, &layout::end_of(&id.key(&[])))?;
        let index = after.checked_sub(1).ok_or(DAMAGED)?;
        let mut node = Node::decode(&mut Reader(&between.get(txn, index)?.ok_or(DAMAGED)?))?;
        node.lose(1)?;
        match node.live {
            0 => between.remove_range(txn, index..after),
            _ => between.set(txn, index, &node.encode()).map(drop),
        }
    }

    /// Removes the oldest nodes for as long as `goes` agrees, given each and the entries removed
    /// before it. Returns the entries removed.
    pub fn remove_while(
        &mut self,
        txn: &mut Txn,
        goes: impl Fn(&Node, u64) -> bool,
    ) -> Result<u64> {
        let (mut nodes, mut entries) = (0, 0u64);
        let mut take = |node: &Node| {
            let is_taken = goes(node, entries);
            if is_taken {
                (nodes, entries) = (nodes + 1, entries.saturating_add(node.live));
            }
            is_taken
        };
        let mut goes_on = self.ends.first().is_some_and(&mut take);
        if goes_on {
            let mut cursor = self.between.read(txn)?.cursor(0..u64::MAX, Direction::Forward);
            while goes_on && let Some(element) = cursor.next(txn)? {
                goes_on = take(&Node::decode(&mut Reader(&element))?);
            }
        }
        if let Some(newest) = self.ends.get(1).filter(|_| goes_on) {
            take(newest);
        }
        self.remove_oldest(txn, nodes).map(|()| entries)
    }

    /// The node at an index, counted from the oldest.
    pub fn get(&mut self, txn: &mut Txn, index: u64) -> Result<Option<Node>> {
        if let Some(end) = self.end_mut(index) {
            return Ok(Some(*end));
        }
        if index >= self.len() {
            return Ok(None);
        }
        let element = self.between.read(txn)?.get(txn, index - 1)?.ok_or(DAMAGED)?;
        Node::decode(&mut Reader(&element)).map(Some)
    }

    /// Counts the deletion of entries of a node, which stays even if it has none left.
    pub fn thin(&mut self, txn: &mut Txn, index: u64, entries: u64) -> Result<()> {
        if let Some(end) = self.end_mut(index) {
            return end.lose(entries);
        }
        if entries > 0 {
            let mut node = self.get(txn, index)?.ok_or(DAMAGED)?;
            node.lose(entries)?;
            self.between.edit(txn)?.set(txn, index - 1, &node.encode())?;
        }
        Ok(())
    }

    /// Removes a node that exists.
    pub fn remove(&mut self, txn: &mut Txn, index: u64) -> Result<()> {
        match index {
            0 => self.remove_oldest(txn, 1),
            _ if index + 1 == self.len() => self.remove_newest(txn),
            _ => self.between.edit(txn)?.remove_range(txn, index - 1..index),
        }
    }

    /// The node at an index, if it is the oldest or the newest.
    fn end_mut(&mut self, index: u64) -> Option<&mut Node> {
        match index {
            0 => self.ends.first_mut(),
            _ if index + 1 == self.len() => self.ends.last_mut(),
            _ => None,
        }
    }

    fn remove_oldest(&mut self, txn: &mut Txn, count: u64) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        if count == self.len() {
            self.ends.clear();
        } else {
            self.ends.remove(0);
        }
        if self.between.len() > 0 {
            let between = self.between.edit(txn)?;
            if let Some(element) = between.get(txn, count - 1)? {
                self.ends.insert(0, Node::decode(&mut Reader(&element))?);
            }
            between.remove_range(txn, 0..count)?;
        }
        Ok(())
    }

    fn remove_newest(&mut self, txn: &mut Txn) -> Result<()> {
        self.ends.pop();
        let Some(index) = self.between.len().checked_sub(1) else { return Ok(()) };
        let between = self.between.edit(txn)?;
        self.ends.push(Node::decode(&mut Reader(&between.get(txn, index)?.ok_or(DAMAGED)?))?);
        between.remove_range(txn, index..index + 1)
    }
}
