//! A stream in Redis's serialization.

use std::sync::Arc;

use rutile_rdb::{self as rdb, Head, NodeCounter, Part, Version};
use rutile_txn::{Error, Result};

use super::pending::StoredPending;
use super::{
    ConsumerId, Counters, Group, Idempotence, NodeLimits, Pending, Producer, Stream, StreamEntry,
    StreamId,
};
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{Out, Piece, TransferResult, check_count};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

const PENDING_PER_PAGE: u64 = 1024;
const CONSUMERS_PER_PAGE: u64 = 1024;
const OUT_OF_ORDER: &str = "a stream's parts are out of order";

/// What the next parts belong to.
#[derive(Clone, Default)]
struct Reading {
    group: Option<Group>,
    consumer: Option<ConsumerId>,
    producer: Option<Producer>,
    /// Nodes are kept as they come, so that a master's trims remove the same entries here.
    starts_node: bool,
}

impl Reading {
    fn node_limits(&mut self) -> NodeLimits {
        if std::mem::take(&mut self.starts_node) {
            NodeLimits::NEW_NODE
        } else {
            NodeLimits::SAME_NODE
        }
    }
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
                if self.pending_count(txn, &group, Some(ConsumerId::NOBODY))? > 0 {
                    return Ok(Version::Redis88);
                }
            }
        }
        let idempotence = self.idempotence(txn)?;
        if idempotence != Idempotence::default()
            || self.producer_count(txn, idempotence.limits)? > 0
        {
            return Ok(Version::Redis86);
        }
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
                if version >= Version::Redis88 {
                    self.write_released(txn, &group, out)?;
                }
            }
        }
        if version >= Version::Redis86 { self.write_producers(txn, out) } else { Ok(()) }
    }

    /// Released entries are the first in their group's queue.
    fn write_released(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        out: &mut Out,
    ) -> TransferResult<()> {
        let (count, mut written) = (self.pending_count(txn, group, Some(ConsumerId::NOBODY))?, 0);
        out.count(count)?;
        for first in (0..count).step_by(PENDING_PER_PAGE as usize) {
            for id in self.queued_ids(txn, group, first, PENDING_PER_PAGE.min(count - first))? {
                out.claimed(outward(id))?;
                written += 1;
            }
        }
        check_count(written, count)
    }

    fn write_producers(&mut self, txn: &mut Txn, out: &mut Out) -> TransferResult<()> {
        let Idempotence { limits, counts } = self.idempotence(txn)?;
        out.idempotence_limits(limits, self.producer_count(txn, limits)?)?;
        self.each_producer(txn, limits, |stream, txn, producer| {
            let messages = stream.messages(txn, limits, &producer)?.into_iter();
            let messages = messages.map(|(name, id)| rdb::Produced { name, id: outward(id) });
            TransferResult::Ok(out.producer(&producer.0, &Vec::from_iter(messages))?)
        })?;
        Ok(out.idempotence_counts(counts)?)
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
        match (part, &reading.group.clone()) {
            (Part::Entry(id, words), _) => fits(
                self.append(txn, inward(*id), words, reading.node_limits())?,
                "an entry's id is too low",
            ),
            (Part::DeletedEntry(id, words), _) => {
                self.append_deleted(txn, inward(*id), words, reading.node_limits()).map(Ok)
            }
            (Part::Node, _) => {
                reading.starts_node = true;
                Ok(Ok(()))
            }
            (Part::Info(info), _) => {
                let (last_id, max_deleted_id) = (inward(info.last_id), inward(info.max_deleted_id));
                let counters =
                    Counters { last_id, max_deleted_id, entries_added: info.entries_added };
                fits(self.set_counters(counters), "the last id is too low")
            }
            (Part::Group(new), _) => {
                let group =
                    self.add_group(txn, &new.name, inward(new.last_id), new.entries_read)?;
                *reading = Reading { group, ..Reading::default() };
                fits(reading.group.is_some(), "a group is repeated")
            }
            (&Part::Pending(rdb::Pending { id, delivered_at, deliveries }), Some(group)) => {
                let (id, owner) = (inward(id), ConsumerId::UNKNOWN);
                let pending = Pending { id, owner, delivered_at, deliveries };
                self.put_stored(txn, group, StoredPending { pending, turn: 0 }).map(Ok)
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
                match pending.filter(|old| old.owner == ConsumerId::UNKNOWN).zip(reading.consumer) {
                    Some((old, owner)) => {
                        let pending = Pending { owner, ..old };
                        self.put_stored(txn, group, StoredPending { pending, turn: 0 }).map(Ok)
                    }
                    None => {
                        Ok(Err("a consumer claims an entry that is not pending, or is another's"))
                    }
                }
            }
            (Part::Released(id), Some(group)) => {
                match self.find_pending(txn, group, inward(*id))? {
                    Some(old) if old.owner == ConsumerId::UNKNOWN => self
                        .put_pending(txn, group, Pending::released(old.id, old.deliveries))
                        .map(Ok),
                    _ => Ok(Err("a released entry is not pending, or is a consumer's")),
                }
            }
            (&Part::IdempotenceLimits(limits), _) => {
                self.put_idempotence(txn, Idempotence { limits, ..Idempotence::default() }).map(Ok)
            }
            (Part::Producer(name), _) => {
                reading.producer = Some(Producer(name.clone()));
                Ok(Ok(()))
            }
            (Part::Produced(message), _) => {
                let Some(producer) = &reading.producer else { return Ok(Err(OUT_OF_ORDER)) };
                let limits = self.idempotence(txn)?.limits;
                self.put_message(txn, limits, producer, (&message.name, inward(message.id))).map(Ok)
            }
            (&Part::IdempotenceCounts(counts), _) => {
                let limits = self.idempotence(txn)?.limits;
                self.put_idempotence(txn, Idempotence { limits, counts }).map(Ok)
            }
            _ => Ok(Err(OUT_OF_ORDER)),
        }
    }
}
