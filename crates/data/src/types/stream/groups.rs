//! Consumer groups and their consumers.
//!
//! All groups share one tree. Groups and consumers have numbers, so that a pending entry is short
//! whatever their names, and all that belongs to a group is one run of elements.
//!
//! ```text
//! key                       value
//! 0     name                group: number, last delivered id, entries read, queue's reach
//! group 1 name              consumer: number, times
//! group 2 consumer          the consumer's name
//! group 3 consumer id       nothing: the consumer has this pending entry
//! group 4 id                pending entry: consumer, time, deliveries, turn
//! group 5 time turn id      nothing: this pending entry's place in the queue for claims
//! ```

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::id::{put_name, put_ordered, read_name};
use super::logging::Change;
use super::{Stream, StreamId, read_some, span};
use crate::encoding::codec::{Put, Reader};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

/// Stands for an unknown number of entries read, where another field follows.
const UNKNOWN: u64 = u64::MAX;
/// No group has the number zero.
const GROUPS: &[u8] = &[0];

#[derive(Clone, Copy)]
pub(super) enum Part {
    Consumers = 1,
    Names = 2,
    Owned = 3,
    Pending = 4,
    Queue = 5,
}

/// A copy of a group's state. Changes to it count once it is given to [`Stream::put_group`].
#[derive(Clone, Debug)]
pub struct Group {
    name: Bytes,
    pub(super) number: u64,
    pub last_delivered: StreamId,
    /// How many entries had been added up to the last delivered, if that is known.
    pub entries_read: Option<u64>,
    /// The delivered entries up to this id are in the group's queue. `None` until it is first used.
    pub(super) queued_through: Option<StreamId>,
}

impl Group {
    pub fn name(&self) -> &Bytes {
        &self.name
    }

    pub(super) fn decode(name: Bytes, reader: &mut Reader) -> Result<Self> {
        let (number, last_delivered) = (reader.number()?, StreamId::decode(reader)?);
        let entries_read = reader.when(!reader.is_empty(), Reader::number)?;
        let entries_read = entries_read.filter(|count| *count != UNKNOWN);
        let queued_through = reader.when(!reader.is_empty(), StreamId::decode)?;
        Ok(Self { name, number, last_delivered, entries_read, queued_through })
    }

    fn prefix(&self) -> Key {
        let mut key = Key::new();
        put_ordered(&mut key, self.number);
        key
    }

    pub(super) fn part(&self, part: Part) -> Key {
        let mut key = self.prefix();
        key.byte(part as u8);
        key
    }

    pub(super) fn part_of(&self, part: Part, consumer: ConsumerId) -> Key {
        let mut key = self.part(part);
        put_ordered(&mut key, consumer.0);
        key
    }
}

/// Stands for a consumer within its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConsumerId(pub(super) u64);

impl ConsumerId {
    /// Owns the pending entries that have been released.
    pub const NOBODY: Self = Self(0);
    /// Owns the pending entries of a group that is being rebuilt, until their consumers are known.
    pub const UNKNOWN: Self = Self(u64::MAX);
}

/// A copy of a consumer's state. Changes to it count once it is given to [`Stream::put_consumer`].
#[derive(Clone, Debug)]
pub struct Consumer {
    name: Bytes,
    id: ConsumerId,
    /// When it last tried to read or claim.
    pub seen_at: u64,
    /// When that last gave it a pending entry.
    pub active_at: Option<u64>,
}

impl Consumer {
    pub fn name(&self) -> &Bytes {
        &self.name
    }

    pub fn id(&self) -> ConsumerId {
        self.id
    }

    fn decode(name: Bytes, reader: &mut Reader) -> Result<Self> {
        let (id, seen_at) = (ConsumerId(reader.number()?), reader.number()?);
        Ok(Self { name, id, seen_at, active_at: reader.when(!reader.is_empty(), Reader::number)? })
    }
}

type Decode<T> = fn(Bytes, &mut Reader) -> Result<T>;

pub(super) fn named(prefix: &[u8], name: &[u8]) -> Key {
    let mut key = Key::from_slice(prefix);
    put_name(&mut key, name);
    key
}

impl Stream {
    pub fn group(&mut self, txn: &mut Txn, name: &Bytes) -> Result<Option<Group>> {
        self.find_named(txn, GROUPS, name, Group::decode)
    }

    /// The groups with these indexes in the order of their names, as far as there are any.
    pub fn groups(&mut self, txn: &mut Txn, indexes: Range<u64>) -> Result<Vec<Group>> {
        self.list_named(txn, GROUPS, indexes, Group::decode)
    }

    pub fn group_count(&mut self, txn: &mut Txn) -> Result<u64> {
        self.count(txn, GROUPS)
    }

    /// Returns the new group, or nothing if the name is taken.
    pub fn add_group(
        &mut self,
        txn: &mut Txn,
        name: &Bytes,
        last_delivered: StreamId,
        entries_read: Option<u64>,
    ) -> Result<Option<Group>> {
        if self.group(txn, name)?.is_some() {
            return Ok(None);
        }
        let number = self.new_number()?;
        let group = Group {
            name: name.clone(),
            number,
            last_delivered,
            entries_read,
            queued_through: None,
        };
        self.unlogged.note(txn, || Change::GroupAdded(group.clone()));
        self.store_group(txn, &group).map(|()| Some(group))
    }

    pub fn put_group(&mut self, txn: &mut Txn, group: &Group) -> Result<()> {
        self.unlogged.note(txn, || Change::GroupMoved(group.clone()));
        self.store_group(txn, group)
    }

    fn store_group(&mut self, txn: &mut Txn, group: &Group) -> Result<()> {
        let mut value = Key::new();
        value.number(group.number);
        group.last_delivered.encode(&mut value);
        value.optional(group.entries_read.or(group.queued_through.map(|_| UNKNOWN)));
        group.queued_through.into_iter().for_each(|id| id.encode(&mut value));
        self.groups.edit(txn)?.put_key(txn, &named(GROUPS, &group.name), &value)
    }

    /// Removes a group with its consumers and pending entries.
    pub fn remove_group(&mut self, txn: &mut Txn, group: &Group) -> Result<()> {
        self.wake_readers();
        self.unlogged.note(txn, || Change::GroupRemoved(group.clone()));
        self.groups.edit(txn)?.remove_key(txn, &named(GROUPS, &group.name))?;
        self.remove_all(txn, &group.prefix())
    }

    pub fn consumer(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        name: &Bytes,
    ) -> Result<Option<Consumer>> {
        self.find_named(txn, &group.part(Part::Consumers), name, Consumer::decode)
    }

    /// The consumers with these indexes in the order of their names, as far as there are any.
    pub fn consumers(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        indexes: Range<u64>,
    ) -> Result<Vec<Consumer>> {
        self.list_named(txn, &group.part(Part::Consumers), indexes, Consumer::decode)
    }

    pub fn consumer_count(&mut self, txn: &mut Txn, group: &Group) -> Result<u64> {
        self.count(txn, &group.part(Part::Consumers))
    }

    /// Empty for [`ConsumerId::NOBODY`].
    pub fn consumer_name(&mut self, txn: &mut Txn, group: &Group, id: ConsumerId) -> Result<Bytes> {
        if id == ConsumerId::NOBODY {
            return Ok(Bytes::new());
        }
        let name = self.groups.read(txn)?.value_of(txn, &group.part_of(Part::Names, id))?;
        name.ok_or(Error::Corrupt("a pending entry has no consumer"))
    }

    /// Returns the consumer of this name, and whether it has been added, as one seen now.
    pub fn add_consumer(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        name: &Bytes,
    ) -> Result<(Consumer, bool)> {
        if let Some(consumer) = self.consumer(txn, group, name)? {
            return Ok((consumer, false));
        }
        self.unlogged.note(txn, || Change::ConsumerAdded(group.clone(), name.clone()));
        let id = ConsumerId(self.new_number()?);
        let consumer = Consumer { name: name.clone(), id, seen_at: txn.now_ms(), active_at: None };
        self.groups.edit(txn)?.put_key(txn, &group.part_of(Part::Names, id), name)?;
        self.put_consumer(txn, group, &consumer).map(|()| (consumer, true))
    }

    pub fn put_consumer(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        consumer: &Consumer,
    ) -> Result<()> {
        let mut value = Key::new();
        value.number(consumer.id.0);
        value.number(consumer.seen_at);
        value.optional(consumer.active_at);
        let key = named(&group.part(Part::Consumers), &consumer.name);
        self.groups.edit(txn)?.put_key(txn, &key, &value)
    }

    /// Removes a consumer with its pending entries, and returns how many those were.
    pub fn remove_consumer(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        consumer: &Consumer,
    ) -> Result<u64> {
        self.unlogged.note(txn, || Change::ConsumerRemoved(group.clone(), consumer.name.clone()));
        let tree = self.groups.edit(txn)?;
        tree.remove_key(txn, &named(&group.part(Part::Consumers), &consumer.name))?;
        tree.remove_key(txn, &group.part_of(Part::Names, consumer.id))?;
        self.remove_owned(txn, group, consumer.id)
    }

    /// The number of the group tree's elements that start with `prefix`.
    pub(super) fn count(&mut self, txn: &mut Txn, prefix: &[u8]) -> Result<u64> {
        let tree = self.groups.read(txn)?;
        span(txn, tree, prefix).map(|indexes| indexes.end - indexes.start)
    }

    pub(super) fn remove_all(&mut self, txn: &mut Txn, prefix: &[u8]) -> Result<()> {
        let tree = self.groups.edit(txn)?;
        let indexes = span(txn, tree, prefix)?;
        tree.remove_range(txn, indexes)
    }

    pub(super) fn new_number(&mut self) -> Result<u64> {
        let next = self.last_number.checked_add(1);
        self.last_number = next.ok_or(Error::Corrupt("a number is too large"))?;
        Ok(self.last_number)
    }

    fn find_named<T>(
        &mut self,
        txn: &mut Txn,
        prefix: &[u8],
        name: &Bytes,
        decode: Decode<T>,
    ) -> Result<Option<T>> {
        let value = self.groups.read(txn)?.value_of(txn, &named(prefix, name))?;
        value.map(|value| decode(name.clone(), &mut Reader(&value))).transpose()
    }

    fn list_named<T>(
        &mut self,
        txn: &mut Txn,
        prefix: &[u8],
        indexes: Range<u64>,
        decode: Decode<T>,
    ) -> Result<Vec<T>> {
        let tree = self.groups.read(txn)?;
        let all = span(txn, tree, prefix)?;
        let rest = all.start.saturating_add(indexes.start).min(all.end)..all.end;
        let limit = indexes.end.saturating_sub(indexes.start);
        let decode = |element: &Bytes| {
            let mut reader = Reader(element);
            reader.raw(prefix.len())?;
            decode(read_name(&mut reader)?.into(), &mut reader)
        };
        read_some(txn, tree, rest, Direction::Forward, limit)?.iter().map(decode).collect()
    }
}
