//! What a stream remembers of idempotent producers, so that a message that is sent twice is added once.
//!
//! It shares the tree of groups, behind a byte with which no group's element starts.
//!
//! ```text
//! key                         value
//! 0                           limits and counts
//! 1 time producer             nothing: the time in the id of this producer's newest message
//! 2 producer 0 message        the id of the message's entry
//! 2 producer 1 id message     nothing: the producer's messages by age
//! ```
//!
//! A message expires by the time in its id, and is ignored from then on. It is deleted when it makes
//! room for a newer one, or with its producer once all of that one's messages have expired.

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::groups::named;
use super::id::{put_name, put_ordered, read_name, read_ordered};
use super::logging::Change;
use super::{IdempotenceCounts, IdempotenceLimits, Stream, StreamId, between, read_some, span};
use crate::encoding::codec::{Put, Reader};
use crate::keyspace::check::{Fingerprint, ensure};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction::{self, Backward, Forward};

pub(super) const TAG: u8 = 0x80;
const STATE: &[u8] = &[TAG, 0];
const BY_ACTIVITY: &[u8] = &[TAG, 1];
const MESSAGES: &[u8] = &[TAG, 2];
const BY_NAME: u8 = 0;
const BY_AGE: u8 = 1;

/// Each new message deletes up to this many expired producers, so they go faster than they come.
const PRODUCERS_DELETED_PER_MESSAGE: u64 = 2;
const PRODUCERS_PER_PAGE: u64 = 256;

/// A copy of a stream's state. Changes to it count once it is given to [`Stream::put_idempotence`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Idempotence {
    pub limits: IdempotenceLimits,
    pub counts: IdempotenceCounts,
}

impl Idempotence {
    fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self {
            limits: IdempotenceLimits { seconds: reader.number()?, messages: reader.number()? },
            counts: IdempotenceCounts { added: reader.number()?, duplicates: reader.number()? },
        })
    }
}

/// The lowest id of a message that has not expired.
fn oldest_live(limits: IdempotenceLimits, txn: &Txn) -> StreamId {
    let ms = txn.now_ms().saturating_sub(limits.seconds.saturating_mul(1000)) + 1;
    StreamId { ms, sequence: 0 }
}

/// A producer, by its name. It need not be known to the stream.
#[derive(Clone, Debug)]
pub struct Producer(pub Bytes);

impl Producer {
    fn part(&self, part: u8) -> Key {
        let mut key = named(MESSAGES, &self.0);
        key.byte(part);
        key
    }

    fn by_age(&self, id: StreamId, message: &[u8]) -> Key {
        named(&id.key(&self.part(BY_AGE)), message)
    }

    fn by_activity(&self, ms: u64) -> Key {
        let mut key = active_at(ms);
        put_name(&mut key, &self.0);
        key
    }
}

fn active_at(ms: u64) -> Key {
    let mut key = Key::from_slice(BY_ACTIVITY);
    put_ordered(&mut key, ms);
    key
}

impl Stream {
    pub fn idempotence(&mut self, txn: &mut Txn) -> Result<Idempotence> {
        let value = self.groups.read(txn)?.value_of(txn, STATE)?;
        value.map_or(Ok(Idempotence::default()), |value| Idempotence::decode(&mut Reader(&value)))
    }

    /// The default state is not stored, so that most streams have none.
    pub fn put_idempotence(&mut self, txn: &mut Txn, state: Idempotence) -> Result<()> {
        if txn.is_logged() && self.idempotence(txn)?.limits != state.limits {
            self.unlogged.note(txn, || Change::ProducerLimits(state.limits));
        }
        if state == Idempotence::default() {
            return self.groups.edit(txn)?.remove_key(txn, STATE).map(drop);
        }
        let (Idempotence { limits, counts }, mut value) = (state, Key::new());
        let numbers = [limits.seconds, limits.messages, counts.added, counts.duplicates];
        numbers.into_iter().for_each(|number| value.number(number));
        self.groups.edit(txn)?.put_key(txn, STATE, &value)
    }

    pub fn forget_producers(&mut self, txn: &mut Txn) -> Result<()> {
        self.remove_all(txn, BY_ACTIVITY)?;
        self.remove_all(txn, MESSAGES)
    }

    /// The entry that a message became, if the stream still remembers that.
    pub fn find_message(
        &mut self,
        txn: &mut Txn,
        limits: IdempotenceLimits,
        producer: &Producer,
        message: &[u8],
    ) -> Result<Option<StreamId>> {
        Ok(self.stored_id(txn, producer, message)?.filter(|id| *id >= oldest_live(limits, txn)))
    }

    /// Remembers the entry that a message became, in place of any other.
    pub fn put_message(
        &mut self,
        txn: &mut Txn,
        limits: IdempotenceLimits,
        producer: &Producer,
        (message, id): (&[u8], StreamId),
    ) -> Result<()> {
        self.unlogged.note(txn, || Change::Message {
            producer: producer.0.clone(),
            name: Bytes::copy_from_slice(message),
            id,
        });
        let newest = self.outermost(txn, producer, Backward)?;
        if let Some(old) = self.stored_id(txn, producer, message)? {
            self.remove_message(txn, producer, (message, old))?;
        }
        let tree = self.groups.edit(txn)?;
        if let Some((_, newest)) = newest {
            tree.remove_key(txn, &producer.by_activity(newest.ms))?;
        }
        tree.put_key(txn, &named(&producer.part(BY_NAME), message), &id.key(&[]))?;
        tree.put_key(txn, &producer.by_age(id, message), &[])?;
        if self.count(txn, &producer.part(BY_AGE))? > limits.messages
            && let Some((oldest, id)) = self.outermost(txn, producer, Forward)?
        {
            self.remove_message(txn, producer, (&oldest, id))?;
        }
        if let Some((_, newest)) = self.outermost(txn, producer, Backward)? {
            self.groups.edit(txn)?.put_key(txn, &producer.by_activity(newest.ms), &[])?;
        }
        self.delete_expired_producers(txn, limits)
    }

    /// How many producers have messages that have not expired.
    pub fn producer_count(&mut self, txn: &mut Txn, limits: IdempotenceLimits) -> Result<u64> {
        self.live_producers(txn, limits).map(|indexes| indexes.end - indexes.start)
    }

    /// Visits those producers.
    pub fn each_producer<E: From<Error>>(
        &mut self,
        txn: &mut Txn,
        limits: IdempotenceLimits,
        mut visit: impl FnMut(&mut Self, &mut Txn, Producer) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let live = self.live_producers(txn, limits)?;
        for first in live.clone().step_by(PRODUCERS_PER_PAGE as usize) {
            for (producer, _) in self.producers(txn, first..live.end, PRODUCERS_PER_PAGE)? {
                visit(self, txn, producer)?;
            }
        }
        Ok(())
    }

    /// How many of a producer's messages have not expired.
    pub fn message_count(
        &mut self,
        txn: &mut Txn,
        limits: IdempotenceLimits,
        producer: &Producer,
    ) -> Result<u64> {
        self.live_messages(txn, limits, producer).map(|indexes| indexes.end - indexes.start)
    }

    /// Those messages and their entries' ids, the oldest first.
    pub(super) fn messages(
        &mut self,
        txn: &mut Txn,
        limits: IdempotenceLimits,
        producer: &Producer,
    ) -> Result<Vec<(Bytes, StreamId)>> {
        let live = self.live_messages(txn, limits, producer)?;
        self.read_messages(txn, producer, live, (Forward, u64::MAX))
    }

    fn stored_id(
        &mut self,
        txn: &mut Txn,
        producer: &Producer,
        message: &[u8],
    ) -> Result<Option<StreamId>> {
        let value =
            self.groups.read(txn)?.value_of(txn, &named(&producer.part(BY_NAME), message))?;
        value.map(|value| StreamId::decode(&mut Reader(&value))).transpose()
    }

    fn remove_message(
        &mut self,
        txn: &mut Txn,
        producer: &Producer,
        (message, id): (&[u8], StreamId),
    ) -> Result<()> {
        let tree = self.groups.edit(txn)?;
        tree.remove_key(txn, &named(&producer.part(BY_NAME), message))?;
        tree.remove_key(txn, &producer.by_age(id, message)).map(drop)
    }

    /// The first stored message that a walk by age meets.
    fn outermost(
        &mut self,
        txn: &mut Txn,
        producer: &Producer,
        direction: Direction,
    ) -> Result<Option<(Bytes, StreamId)>> {
        let tree = self.groups.read(txn)?;
        let all = span(txn, tree, &producer.part(BY_AGE))?;
        Ok(self.read_messages(txn, producer, all, (direction, 1))?.pop())
    }

    fn read_messages(
        &mut self,
        txn: &mut Txn,
        producer: &Producer,
        indexes: Range<u64>,
        (direction, limit): (Direction, u64),
    ) -> Result<Vec<(Bytes, StreamId)>> {
        let (tree, prefix_len) = (self.groups.read(txn)?, producer.part(BY_AGE).len());
        let decode = |element: &Bytes| {
            let mut reader = Reader(element);
            reader.raw(prefix_len)?;
            let id = StreamId::decode(&mut reader)?;
            Ok((read_name(&mut reader)?.into(), id))
        };
        read_some(txn, tree, indexes, direction, limit)?.iter().map(decode).collect()
    }

    fn live_messages(
        &mut self,
        txn: &mut Txn,
        limits: IdempotenceLimits,
        producer: &Producer,
    ) -> Result<Range<u64>> {
        let (tree, all) = (self.groups.read(txn)?, producer.part(BY_AGE));
        between(txn, tree, &oldest_live(limits, txn).key(&all), &all)
    }

    fn live_producers(&mut self, txn: &mut Txn, limits: IdempotenceLimits) -> Result<Range<u64>> {
        let tree = self.groups.read(txn)?;
        between(txn, tree, &active_at(oldest_live(limits, txn).ms), BY_ACTIVITY)
    }

    /// The first `limit` producers at these indexes of the tree, with the times of their newest messages.
    fn producers(
        &mut self,
        txn: &mut Txn,
        indexes: Range<u64>,
        limit: u64,
    ) -> Result<Vec<(Producer, u64)>> {
        let decode = |element: &Bytes| {
            let mut reader = Reader(element);
            reader.raw(BY_ACTIVITY.len())?;
            let ms = read_ordered(&mut reader)?;
            Ok((Producer(read_name(&mut reader)?.into()), ms))
        };
        let tree = self.groups.read(txn)?;
        read_some(txn, tree, indexes, Forward, limit)?.iter().map(decode).collect()
    }

    fn delete_expired_producers(&mut self, txn: &mut Txn, limits: IdempotenceLimits) -> Result<()> {
        let tree = self.groups.read(txn)?;
        let expired = between(txn, tree, BY_ACTIVITY, &active_at(oldest_live(limits, txn).ms - 1))?;
        for (producer, ms) in self.producers(txn, expired, PRODUCERS_DELETED_PER_MESSAGE)? {
            self.groups.edit(txn)?.remove_key(txn, &producer.by_activity(ms))?;
            self.remove_all(txn, &named(MESSAGES, &producer.0))?;
        }
        Ok(())
    }
}

/// Checks that the elements about producers agree with each other.
#[derive(Default)]
pub(super) struct Audit {
    by_name: Fingerprint,
    by_age: Fingerprint,
    by_activity: Fingerprint,
    newest: Fingerprint,
    /// The producer whose messages are being met, and the time of its latest so far.
    current: Option<(Vec<u8>, u64)>,
}

impl Audit {
    /// Elements come in order.
    pub fn add(&mut self, element: &mut Reader) -> Result<()> {
        match element.raw(STATE.len())? {
            STATE => Idempotence::decode(element).map(drop),
            BY_ACTIVITY => {
                let ms = read_ordered(element)?;
                self.by_activity.add((read_name(element)?, ms));
                Ok(())
            }
            MESSAGES => self.add_message(read_name(element)?, element),
            _ => Err(Error::Corrupt("a stream has something of no known kind")),
        }
    }

    fn add_message(&mut self, producer: Vec<u8>, element: &mut Reader) -> Result<()> {
        if element.byte()? == BY_NAME {
            let (message, id) = (read_name(element)?, StreamId::decode(element)?);
            self.by_name.add((producer, message, u128::from(id)));
            return Ok(());
        }
        let (id, message) = (StreamId::decode(element)?, read_name(element)?);
        self.by_age.add((producer.clone(), message, u128::from(id)));
        if let Some(finished) = self.current.take().filter(|(name, _)| *name != producer) {
            self.newest.add(finished);
        }
        self.current = Some((producer, id.ms));
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.current.into_iter().for_each(|finished| self.newest.add(finished));
        let agree = self.by_name == self.by_age && self.by_activity == self.newest;
        ensure(agree, "a stream's producers do not match their messages")
    }
}
