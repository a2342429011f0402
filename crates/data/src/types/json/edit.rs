//! Changes to a document. Each goes down to one container, and on its way back rewrites only the
//! values whose bytes have changed. That ends at the first paged container.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::Document;
use super::container::{Container, Member, Storage};
use super::node::{Collection, DAMAGED, MAX_DEPTH, Node, View};
use super::number::{Number, Packing};
use super::paged::member_bytes;
use super::pieces::MAX_ROOT_BYTES;
use super::walk::Wanted;
use crate::encoding::meta::Object;
use crate::keyspace::txn::Txn;

/// From a container to one of its members. A list of steps from the root is a *location*.
///
/// As in Redis, an index also stands for the name with those digits, and the other way round. That
/// shows only when a command has replaced a container on the way since it found the location.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Name(Bytes),
    Index(u64),
}

impl Step {
    pub fn as_name(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Name(name) => Cow::Borrowed(name),
            Self::Index(index) => Cow::Owned(index.to_string().into()),
        }
    }

    pub fn as_index(&self) -> Option<u64> {
        match self {
            Self::Name(name) => str::from_utf8(name).ok()?.parse().ok(),
            Self::Index(index) => Some(*index),
        }
    }
}

/// A value, and how the container that holds it is packed.
#[derive(Clone)]
pub struct Found {
    pub value: Node,
    pub packing: Packing,
}

impl Container {
    fn follow(&self, txn: &mut Txn, step: &Step) -> Result<Option<(u64, Node)>> {
        if self.is_object() {
            return self.find(txn, &step.as_name());
        }
        let Some(index) = step.as_index() else { return Ok(None) };
        Ok(self.get(txn, index)?.map(|member| (index, member.value)))
    }

    /// Accounts for a value that joins `others` elements.
    fn repack(&mut self, others: u64, value: &Node) {
        if let Collection::Array(packing) = &mut self.collection {
            *packing = packing.with(others, value.view().number());
        }
    }

    /// Does nothing to a paged container.
    fn splice_inline(&mut self, positions: Range<u64>, new: &[Bytes]) -> Result<()> {
        let Storage::Inline { len, members } = &self.storage else { return Ok(()) };
        let len = len - (positions.end - positions.start) + new.len() as u64;
        let Range { start, end } = self.span(members, positions)?;
        let added: usize = new.iter().map(Bytes::len).sum();
        let mut spliced = Vec::with_capacity(members.len() - (end - start) + added);
        spliced.extend_from_slice(&members[..start]);
        new.iter().for_each(|member| spliced.extend_from_slice(member));
        spliced.extend_from_slice(&members[end..]);
        self.storage = Storage::Inline { len, members: spliced.into() };
        Ok(())
    }
}

/// New values must have been parsed or built, and must [fit](Node::fits_at) at their depth. A change
/// whose location does not exist does nothing, and returns false.
impl Document {
    pub fn get(&self, txn: &mut Txn, location: &[Step]) -> Result<Option<Found>> {
        let Some(value) = self.root.clone() else { return Ok(None) };
        let mut found = Found { value, packing: Packing::Mixed };
        for step in location {
            let Some(container) = self.container(txn, &found.value)? else { return Ok(None) };
            let Some((_, value)) = container.follow(txn, step)? else { return Ok(None) };
            found = Found { value, packing: container.packing() };
        }
        Ok(Some(found))
    }

    /// Replaces a value. With an empty location it also creates the document.
    pub fn set(&mut self, txn: &mut Txn, location: &[Step], value: &Node) -> Result<bool> {
        if location.is_empty() {
            self.abandon_object(txn)?;
        }
        self.replace(txn, location, |document, txn, parent, old| {
            if let Some(parent) = parent {
                document.free(txn, old)?;
                if parent.packing() != Packing::Mixed {
                    parent.repack(parent.len() - 1, value);
                }
            }
            Ok(value.clone())
        })
    }

    /// Replaces a number by the result of arithmetic on it. An array that holds it keeps its packing.
    pub fn set_number(&mut self, txn: &mut Txn, location: &[Step], number: Number) -> Result<bool> {
        let value = Node::of_number(number);
        self.replace(txn, location, |document, txn, parent, old| {
            document.free(txn, old)?;
            if let Some(parent) = parent.filter(|parent| !parent.packing().holds(Some(number))) {
                parent.repack(parent.len() - 1, &value);
            }
            Ok(value)
        })
    }

    /// Appends to a string, at the cost of what is appended. Any other value stays as it is.
    pub fn append_text(&mut self, txn: &mut Txn, location: &[Step], text: &[u8]) -> Result<bool> {
        self.replace(txn, location, |document, txn, _, old| match old.view() {
            View::String(start) => Ok(Node::of(View::String(&[start, text].concat()))),
            View::LongString(reference) => {
                let mut blob = document.blob(reference)?;
                blob.write(txn, reference.len as usize, text)?;
                document.object_bytes += text.len() as u64;
                Ok(Node::of(View::LongString(Object { len: blob.len, ..reference })))
            }
            _ => Ok(old.clone()),
        })
    }

    /// Adds a member to the end of an object, unless it has that name already.
    pub fn add(
        &mut self,
        txn: &mut Txn,
        object: &[Step],
        name: &Bytes,
        value: &Node,
    ) -> Result<bool> {
        self.edit(txn, object, |document, txn, object| {
            if !object.is_object() || object.find(txn, name)?.is_some() {
                return Ok(false);
            }
            let member = Member { name: name.clone(), value: value.clone() };
            document.put_in(txn, object, object.len(), [member]).map(|()| true)
        })
    }

    /// Inserts elements into an array, so that the first has `index`.
    pub fn insert(
        &mut self,
        txn: &mut Txn,
        array: &[Step],
        index: u64,
        values: &[Node],
    ) -> Result<bool> {
        self.edit(txn, array, |document, txn, array| {
            if array.is_object() || index > array.len() {
                return Ok(false);
            }
            (array.len()..).zip(values).for_each(|(others, value)| array.repack(others, value));
            let members =
                values.iter().map(|value| Member { name: Bytes::new(), value: value.clone() });
            document.put_in(txn, array, index, members).map(|()| true)
        })
    }

    /// Removes a member. In an object the last member takes its place, as in Redis.
    pub fn remove(&mut self, txn: &mut Txn, location: &[Step]) -> Result<bool> {
        let Some((step, parent)) = location.split_last() else { return Ok(false) };
        self.edit(txn, parent, |document, txn, parent| {
            let Some((position, value)) = parent.follow(txn, step)? else { return Ok(false) };
            let last = parent.len() - 1;
            document.free(txn, &value)?;
            if !parent.is_object() || position == last {
                return document.take_out(txn, parent, position..position + 1).map(|()| true);
            }
            let moved = parent.get(txn, last)?.ok_or(DAMAGED)?;
            document.take_out(txn, parent, last..last + 1)?;
            document.take_out(txn, parent, position..position + 1)?;
            document.put_in(txn, parent, position, [moved]).map(|()| true)
        })
    }

    /// Removes all of an array's elements but those at `kept`.
    pub fn trim(&mut self, txn: &mut Txn, array: &[Step], kept: Range<u64>) -> Result<bool> {
        self.edit(txn, array, |document, txn, array| {
            if array.is_object() || kept.start > kept.end || kept.end > array.len() {
                return Ok(false);
            }
            for positions in [kept.end..array.len(), 0..kept.start] {
                let mut members = array.members(positions.clone())?;
                while let Some(member) =
                    document.next_member(txn, &mut members, Wanted::Containers)?
                {
                    document.free(txn, &member.value)?;
                }
                document.take_out(txn, array, positions)?;
            }
            Ok(true)
        })
    }

    /// Puts what `change` makes of a value in its place. `change` is also given the value's container.
    fn replace(
        &mut self,
        txn: &mut Txn,
        location: &[Step],
        change: impl FnOnce(&mut Self, &mut Txn, Option<&mut Container>, &Node) -> Result<Node>,
    ) -> Result<bool> {
        let Some((step, parent)) = location.split_last() else {
            let old = self.root.clone().unwrap_or(Node::NULL);
            let new = change(self, txn, None, &old)?;
            return self.set_root(txn, new).map(|()| true);
        };
        self.edit(txn, parent, |document, txn, parent| {
            let Some((position, old)) = parent.follow(txn, step)? else { return Ok(false) };
            let new = change(document, txn, Some(parent), &old)?;
            document.overwrite(txn, parent, (step, position), &old, new).map(|()| true)
        })
    }

    /// Runs `change` on the container at `location`, and stores the result if it returns true.
    fn edit(
        &mut self,
        txn: &mut Txn,
        location: &[Step],
        change: impl FnOnce(&mut Self, &mut Txn, &mut Container) -> Result<bool>,
    ) -> Result<bool> {
        // A document that is all in its meta record costs no reads or writes, which are what is charged.
        txn.charge(1 + location.len() as u64)?;
        let Some(mut node) = self.root.clone().filter(|_| location.len() < MAX_DEPTH) else {
            return Ok(false);
        };
        let mut parents = Vec::with_capacity(location.len());
        for step in location {
            let Some(parent) = self.container(txn, &node)? else { return Ok(false) };
            let Some((position, child)) = parent.follow(txn, step)? else { return Ok(false) };
            parents.push((parent, (step, position), std::mem::replace(&mut node, child)));
        }
        let Some(mut container) = self.container(txn, &node)? else { return Ok(false) };
        if !change(self, txn, &mut container)? {
            return Ok(false);
        }
        self.is_changed = true;
        let mut new = self.close(txn, container)?;
        while new != node {
            let Some((mut parent, place, parent_node)) = parents.pop() else {
                return self.set_root(txn, new).map(|()| true);
            };
            self.overwrite(txn, &mut parent, place, &node, new)?;
            (node, new) = (parent_node, self.close(txn, parent)?);
        }
        Ok(true)
    }

    fn set_root(&mut self, txn: &mut Txn, root: Node) -> Result<()> {
        self.root = Some(self.fit_root(txn, root)?);
        self.is_changed = true;
        Ok(())
    }

    /// A large value is moved out at once, so that inline containers do not copy it level by level.
    fn fit_into(&mut self, txn: &mut Txn, container: &Container, value: Node) -> Result<Node> {
        match container.storage {
            Storage::Inline { .. } if value.0.len() <= MAX_ROOT_BYTES => Ok(value),
            _ => self.fit_member(txn, value),
        }
    }

    fn overwrite(
        &mut self,
        txn: &mut Txn,
        container: &mut Container,
        (step, position): (&Step, u64),
        old: &Node,
        new: Node,
    ) -> Result<()> {
        let new = self.fit_into(txn, container, new)?;
        let name = if container.is_object() { step.as_name() } else { Cow::default() };
        let mut member = Vec::with_capacity(name.len() + new.0.len() + 2);
        container.collection.write_member(&name, &new.0, &mut member);
        let Storage::Paged(paged) = &mut container.storage else {
            return container.splice_inline(position..position + 1, &[member.into()]);
        };
        self.object_bytes += new.0.len() as u64;
        self.shrink(old.0.len() as u64);
        paged.members.set(txn, position, &member).map(drop)
    }

    /// An object's later members are not given new positions in its index, so it takes members only at
    /// its end or in the place of one that was just taken out.
    fn put_in(
        &mut self,
        txn: &mut Txn,
        container: &mut Container,
        position: u64,
        members: impl IntoIterator<Item = Member>,
    ) -> Result<()> {
        let (collection, mut encoded) = (container.collection, Vec::new());
        for (at, Member { name, value }) in (position..).zip(members) {
            let member = Member { name, value: self.fit_into(txn, container, value)? };
            if let Storage::Paged(paged) = &mut container.storage {
                self.object_bytes += member_bytes(collection, &member.name, &member.value.0);
                paged.note_position(txn, &member.name, Some(at))?;
            }
            encoded.push(member.encode(collection));
        }
        match &mut container.storage {
            Storage::Inline { .. } => container.splice_inline(position..position, &encoded),
            Storage::Paged(paged) => paged.members.insert_at(txn, position, encoded),
        }
    }

    /// Leaves alone what the members refer to.
    fn take_out(
        &mut self,
        txn: &mut Txn,
        container: &mut Container,
        positions: Range<u64>,
    ) -> Result<()> {
        let (collection, mut members) =
            (container.collection, container.members(positions.clone())?);
        match &mut container.storage {
            Storage::Inline { .. } => container.splice_inline(positions, &[])?,
            Storage::Paged(paged) => {
                while let Some(Member { name, value }) = members.next(txn)? {
                    self.shrink(member_bytes(collection, &name, &value.0));
                    paged.note_position(txn, &name, None)?;
                }
                paged.members.remove_range(txn, positions)?;
            }
        }
        if container.is_empty() && !container.is_object() {
            container.collection = Collection::Array(Packing::Mixed);
        }
        Ok(())
    }
}
