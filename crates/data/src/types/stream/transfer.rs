//! A stream in Redis's serialization.

use std::sync::Arc;

use rutile_rdb::{self as rdb, Head, NodeCounter, Part, Version};
use rutile_txn::{Error, Result};

use super::{ConsumerId, Counters, Group, NodeLimits, Pending, Stream, StreamEntry, StreamId};
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{Out, Piece, TransferResult};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

const PENDING_PER_PAGE: u64 = 1024;
const CONSUMERS_PER_PAGE: u64 = 1024;

/// The group and the consumer that the next parts belong to.
#[derive(Clone, Default)]
struct Reading {
    group: Option<Group>,
    consumer: Option<ConsumerId>,
}

fn outward(StreamId { ms, sequence }: StreamId) -> rdb::StreamId {
    rdb::StreamId { ms, seq: sequence }
}

fn inward(rdb::StreamId { ms, seq }: rdb::StreamId) -> StreamId {
    StreamId { ms, sequence: seq }
}

impl Stream {
    /// The oldest version that holds it. What a version lacks, a reader works out from the rest.
    pub(crate) fn oldest_version(&mut self, txn: &mut Txn) -> Result<Version> {
        let groups = self.group_count(txn)?;
        for index in 0..groups {
            for group in self.groups(txn, index..index + 1)? {
                let count = self.consumer_count(txn, &group)?;
                for first in (0..count).step_by(CONSUMERS_PER_PAGE as usize) {
                    let page = first..count.min(first + CONSUMERS_PER_PAGE);
                    let consumers = self.consumers(txn, &group, page)?;
                    if consumers.iter().any(|own| own.active_at != Some(own.seen_at)) {
                        return Ok(Version::Redis72);
                    }
                }
            }
        }
        let is_only_added_to = self.counters.entries_added == self.len()
            && self.counters.max_deleted_id == StreamId::ZERO;
        Ok(if groups == 0 && is_only_added_to { Version::Redis5 } else { Version::Redis7 })
    }

    pub(crate) fn write_out(
        mut self,
        txn: &mut Txn,
        name: &[u8],
        out: &mut Out,
    ) -> TransferResult<()> {
        let mut counter = NodeCounter::default();
        self.each_entry(txn, |entry| {
            counter.add(&entry.fields);
            Ok(())
        })?;
        let version = self.oldest_version(txn)?;
        out.begin(name, Head::Stream { nodes: counter.nodes, version })?;
        self.each_entry(txn, |entry| out.entry(outward(entry.id), entry.fields))?;
        let info = rdb::StreamInfo {
            len: self.len(),
            last_id: outward(self.counters.last_id),
            first_id: outward(self.first_id),
            max_deleted_id: outward(self.counters.max_deleted_id),
            entries_added: self.counters.entries_added,
        };
        let groups = self.group_count(txn)?;
        out.info(&info, groups)?;
        for index in 0..groups {
            for group in self.groups(txn, index..index + 1)? {
                self.write_group(txn, &group, out)?;
            }
        }
        Ok(())
    }

    fn write_group(&mut self, txn: &mut Txn, group: &Group, out: &mut Out) -> TransferResult<()> {
        let (name, last_id) = (group.name().clone(), outward(group.last_delivered));
        let head = rdb::Group { name, last_id, entries_read: group.entries_read };
        out.group(&head, self.pending_count(txn, group, None)?)?;
        self.each_pending(txn, group, None, |Pending { id, delivered_at, deliveries, .. }| {
            out.pending(&rdb::Pending { id: outward(id), delivered_at, deliveries })
        })?;
        let consumers = self.consumer_count(txn, group)?;
        out.count(consumers)?;
        for index in 0..consumers {
            for consumer in self.consumers(txn, group, index..index + 1)? {
                let (name, owner) = (consumer.name().clone(), Some(consumer.id()));
                let (seen_at, active_at) = (consumer.seen_at, consumer.active_at);
                let claimed = self.pending_count(txn, group, owner)?;
                out.consumer(&rdb::Consumer { name, seen_at, active_at }, claimed)?;
                self.each_pending(txn, group, owner, |pending| out.claimed(outward(pending.id)))?;
            }
        }
        Ok(())
    }

    fn each_entry(
        &self,
        txn: &mut Txn,
        mut visit: impl FnMut(StreamEntry) -> std::io::Result<()>,
    ) -> TransferResult<()> {
        let mut cursor = self.entries.cursor(0..self.len(), Direction::Forward);
        while let Some(element) = cursor.next(txn)? {
            visit(StreamEntry::decode(&element)?)?;
        }
        Ok(())
    }

    fn each_pending(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        owner: Option<ConsumerId>,
        mut visit: impl FnMut(Pending) -> std::io::Result<()>,
    ) -> TransferResult<()> {
        let (mut next, walk) = (Some(StreamId::ZERO), (Direction::Forward, PENDING_PER_PAGE));
        while let Some(start) = next {
            let page = self.pending(txn, group, owner, start..=StreamId::MAX, walk)?;
            next = page.last().and_then(|last| last.id.next());
            page.into_iter().try_for_each(&mut visit)?;
        }
        Ok(())
    }

    /// Adds parts to a key that is a stream or is missing, and saves.
    pub(crate) fn read_in(txn: &mut Txn, entry: Entry, piece: Piece) -> Result<()> {
        let carried =
            piece.carried.as_deref().and_then(|carried| carried.downcast_ref::<Reading>());
        let mut reading = carried.filter(|_| entry.exists()).cloned().unwrap_or_default();
        let stream =
            if entry.exists() { Self::of(entry)? } else { Some(Self::create(txn, entry)?) };
        let mut stream = stream.ok_or(Error::WrongType)?;
        for part in piece.parts {
            stream.read_part(txn, &mut reading, part)?.map_err(Error::Malformed)?;
        }
        *piece.carried = Some(Arc::new(reading));
        stream.save(txn)
    }

    /// The inner error says why the part does not fit.
    fn read_part(
        &mut self,
        txn: &mut Txn,
        reading: &mut Reading,
        part: &Part,
    ) -> Result<std::result::Result<(), &'static str>> {
        let fits = |fits: bool, otherwise| Ok(if fits { Ok(()) } else { Err(otherwise) });
        match (part, &reading.group) {
            (Part::Entry(id, words), _) => fits(
                self.append(txn, inward(*id), words, NodeLimits::default())?,
                "an entry's id is too low",
            ),
            (Part::Info(info), _) => {
                let (last_id, max_deleted_id) = (inward(info.last_id), inward(info.max_deleted_id));
                let counters =
                    Counters { last_id, max_deleted_id, entries_added: info.entries_added };
                fits(self.set_counters(counters), "the last id is too low")
            }
            (Part::Group(new), _) => {
                let group =
                    self.add_group(txn, &new.name, inward(new.last_id), new.entries_read)?;
                *reading = Reading { group, consumer: None };
                fits(reading.group.is_some(), "a group is repeated")
            }
            (&Part::Pending(rdb::Pending { id, delivered_at, deliveries }), Some(group)) => {
                let (id, owner) = (inward(id), ConsumerId::NOBODY);
                self.put_pending(txn, group, Pending { id, owner, delivered_at, deliveries })
                    .map(Ok)
            }
            (Part::Consumer(new), Some(group)) => {
                let (mut consumer, is_new) = self.add_consumer(txn, group, &new.name)?;
                (consumer.seen_at, consumer.active_at) = (new.seen_at, new.active_at);
                self.put_consumer(txn, group, &consumer)?;
                reading.consumer = Some(consumer.id());
                fits(is_new, "a consumer is repeated")
            }
            (Part::Claimed(id), Some(group)) => {
                let pending = self.find_pending(txn, group, inward(*id))?;
                match pending.filter(|old| old.owner == ConsumerId::NOBODY).zip(reading.consumer) {
                    Some((old, owner)) => {
                        self.put_pending(txn, group, Pending { owner, ..old }).map(Ok)
                    }
                    None => {
                        Ok(Err("a consumer claims an entry that is not pending, or is another's"))
                    }
                }
            }
            _ => Ok(Err("a stream's parts are out of order")),
        }
    }
}
