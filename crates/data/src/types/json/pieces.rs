//! Moving values out of a record that they overfill, and back.
//!
//! An inline value may grow freely inside whatever holds it. Only the meta record and the elements of
//! trees have limits. A value that passes one has its large members moved out first, and is itself paged
//! only if it is still too large. A paged container that has become small is inlined again. So a record
//! holds several levels of a narrow tree, in whatever order the tree has grown.

use bytes::Bytes;
use rutile_txn::Result;

use super::Document;
use super::container::{Container, Member, Storage};
use super::node::{Collection, DAMAGED, MAX_DEPTH, Node, View};
use super::paged::{self, Paged};
use super::walk::Wanted;
use crate::encoding::codec::Reader;
use crate::encoding::layout::Id;
use crate::encoding::meta::Object;
use crate::keyspace::blob::{self, Blob};
use crate::keyspace::txn::Txn;

/// The most that a document keeps in its meta record.
pub const MAX_ROOT_BYTES: usize = blob::MAX_INLINE_BYTES;
/// The most that a value takes in a page. It leaves room for a name within the tree's short elements.
const MAX_MEMBER_BYTES: usize = 900;
/// Half of that, so that a container does not go back and forth.
const INLINED_BYTES: u64 = MAX_MEMBER_BYTES as u64 / 2;
/// The number of the paged container that is the whole document. Its head is in the meta record.
pub const ROOT: u64 = 0;
/// More than the header of an inline container within these limits takes.
const HEADER_BYTES: usize = 8;
/// Moving this many members counts as one unit of work.
const MEMBERS_PER_WORK: u64 = 16;

impl Document {
    /// Opens an array or an object of this document, or one that has been parsed.
    pub fn container(&self, txn: &mut Txn, node: &Node) -> Result<Option<Container>> {
        Ok(match node.view() {
            View::Inline { collection, len, members } => {
                let members = node.0.slice_ref(members);
                Some(Container { collection, storage: Storage::Inline { len, members } })
            }
            View::Paged { is_object, number } => Some(self.open_paged(txn, is_object, number)?),
            _ => None,
        })
    }

    pub(super) fn open_paged(
        &self,
        txn: &mut Txn,
        is_object: bool,
        number: u64,
    ) -> Result<Container> {
        let owner = self.owner.ok_or(DAMAGED)?;
        let head = match number {
            ROOT => self.root_head.clone(),
            _ => txn.records.get(&paged::head_key(owner, number))?.ok_or(DAMAGED)?,
        };
        let (collection, paged) = Paged::decode(owner, number, &head)?;
        let container = Container { collection, storage: Storage::Paged(Box::new(paged)) };
        (container.is_object() == is_object).then_some(container).ok_or(DAMAGED)
    }

    /// The whole of a string.
    pub fn string(&self, txn: &mut Txn, node: &Node) -> Result<Option<Bytes>> {
        match node.view() {
            View::String(text) => Ok(Some(node.0.slice_ref(text))),
            View::LongString(reference) => self.blob(reference)?.read_all(txn).map(Some),
            _ => Ok(None),
        }
    }

    pub(super) fn blob(&self, reference: Object) -> Result<Blob> {
        Ok(Blob::within(self.owner.ok_or(DAMAGED)?, reference))
    }

    fn own(&mut self, txn: &mut Txn) -> Result<Id> {
        let id = self.owner.map_or_else(|| txn.new_object_id(), Ok)?;
        Ok(*self.owner.insert(id))
    }

    /// Makes a value fit into the meta record.
    pub(super) fn fit_root(&mut self, txn: &mut Txn, node: Node) -> Result<Node> {
        self.fit(txn, node, 0)
    }

    /// Makes a value fit into a page.
    pub(super) fn fit_member(&mut self, txn: &mut Txn, node: Node) -> Result<Node> {
        self.fit(txn, node, 1)
    }

    /// `depth` is 0 only for the root. Beyond that it only bounds the recursion.
    fn fit(&mut self, txn: &mut Txn, node: Node, depth: usize) -> Result<Node> {
        let limit = if depth == 0 { MAX_ROOT_BYTES } else { MAX_MEMBER_BYTES };
        if node.0.len() <= limit {
            return Ok(node);
        }
        if let View::String(text) = node.view() {
            let owner = self.own(txn)?;
            let Blob { id, len, .. } = Blob::create(txn, owner, text)?;
            self.object_bytes += len;
            return Ok(Node::of(View::LongString(Object { id, len })));
        }
        let container =
            self.container(txn, &node)?.filter(|_| depth <= MAX_DEPTH).ok_or(DAMAGED)?;
        let (collection, mut unread) = (container.collection, container.members(0..u64::MAX)?);
        let (mut members, mut len, mut stored_bytes) = (Vec::with_capacity(limit), 0u64, 0);
        while let Some(Member { name, value }) = unread.next(txn)? {
            let value = self.fit(txn, value, depth + 1)?;
            stored_bytes += paged::member_bytes(collection, &name, &value.0);
            collection.write_member(&name, &value.0, &mut members);
            len += 1;
            txn.charge(len.is_multiple_of(MEMBERS_PER_WORK).into())?;
        }
        if HEADER_BYTES + members.len() <= limit {
            return Ok(Node::of(View::Inline { collection, len, members: &members }));
        }
        self.last_number += u64::from(depth > 0);
        let (owner, number) = (self.own(txn)?, if depth == 0 { ROOT } else { self.last_number });
        let paged = Paged::create(txn, (owner, number), collection, &members)?;
        self.object_bytes += stored_bytes;
        self.store_head(txn, number, Some(paged.encode(collection)))?;
        Ok(Node::of(View::Paged { is_object: container.is_object(), number }))
    }

    /// Stores a container that has changed, and returns the value that now stands for it.
    pub(super) fn close(&mut self, txn: &mut Txn, container: Container) -> Result<Node> {
        let (collection, is_object, len) =
            (container.collection, container.is_object(), container.len());
        let mut paged = match container.storage {
            Storage::Inline { members, .. } => {
                return Ok(Node::of(View::Inline { collection, len, members: &members }));
            }
            Storage::Paged(paged) => paged,
        };
        if !paged.members.is_inline() || paged.members.bytes() > INLINED_BYTES {
            self.store_head(txn, paged.number, Some(paged.encode(collection)))?;
            return Ok(Node::of(View::Paged { is_object, number: paged.number }));
        }
        let members = paged.read(txn, 0..len)?;
        for bytes in &members {
            let (name, value) = collection.read_member(&mut Reader(bytes))?;
            self.shrink(paged::member_bytes(collection, name, value));
        }
        paged.delete_pages(txn)?;
        self.store_head(txn, paged.number, None)?;
        Ok(Node::of(View::Inline { collection, len, members: &members.concat() }))
    }

    fn store_head(&mut self, txn: &mut Txn, number: u64, head: Option<Vec<u8>>) -> Result<()> {
        let key = paged::head_key(self.owner.ok_or(DAMAGED)?, number);
        match head {
            _ if number == ROOT => self.root_head = head.unwrap_or_default().into(),
            Some(head) => txn.records.put(key, head)?,
            None => txn.records.delete(key, MAX_MEMBER_BYTES)?,
        }
        Ok(())
    }

    pub(super) fn shrink(&mut self, bytes: u64) {
        self.object_bytes = self.object_bytes.saturating_sub(bytes);
    }

    /// Deletes the records of a value that is leaving the document.
    pub(super) fn free(&mut self, txn: &mut Txn, node: &Node) -> Result<()> {
        if self.owner.is_none() {
            return Ok(());
        }
        let bytes = self.for_each_piece(txn, node, &mut |txn, piece| match piece {
            Piece::LongString(blob) => blob.free(txn),
            Piece::Paged(_, paged) => {
                paged.clone().delete_pages(txn)?;
                let head = paged::head_key(self.owner.ok_or(DAMAGED)?, paged.number);
                txn.records.delete(head, MAX_MEMBER_BYTES)
            }
        })?;
        self.shrink(bytes);
        Ok(())
    }

    /// About the bytes that a value takes in the store.
    pub fn stored_bytes(&self, txn: &mut Txn, node: &Node) -> Result<u64> {
        match self.root.as_ref() == Some(node) {
            true => Ok(self.bytes()),
            false => Ok(node.0.len() as u64 + self.for_each_piece(txn, node, &mut |_, _| Ok(()))?),
        }
    }

    /// Visits all that a value keeps in records of its own, each container after its members. Returns
    /// what that adds to the document's size.
    pub(super) fn for_each_piece(&self, txn: &mut Txn, node: &Node, visit: Visit) -> Result<u64> {
        self.pieces_at(txn, node, 0, visit)
    }

    fn pieces_at(&self, txn: &mut Txn, node: &Node, depth: usize, visit: Visit) -> Result<u64> {
        if let View::LongString(reference) = node.view() {
            return visit(txn, Piece::LongString(self.blob(reference)?)).map(|()| reference.len);
        }
        let Some(container) = self.container(txn, node)? else { return Ok(0) };
        if depth >= MAX_DEPTH {
            return Err(DAMAGED);
        }
        let (mut bytes, is_paged) = (0u64, matches!(container.storage, Storage::Paged(_)));
        let mut members = container.members(0..u64::MAX)?;
        while let Some(Member { name, value }) =
            self.next_member(txn, &mut members, Wanted::Containers)?
        {
            let own = is_paged.then(|| paged::member_bytes(container.collection, &name, &value.0));
            let below = self.pieces_at(txn, &value, depth + 1, visit)?;
            bytes = bytes.saturating_add(own.unwrap_or(0)).saturating_add(below);
        }
        if let Storage::Paged(paged) = &container.storage {
            visit(txn, Piece::Paged(container.collection, paged))?;
        }
        Ok(bytes)
    }
}

/// Something that has records of its own.
pub enum Piece<'a> {
    LongString(Blob),
    Paged(Collection, &'a Paged),
}

type Visit<'a> = &'a mut dyn FnMut(&mut Txn, Piece) -> Result<()>;
