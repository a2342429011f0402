//! Checking that a stream's three trees agree with each other and with its meta record.

use rutile_txn::{Error, Result};

use super::groups::{Group, Part};
use super::id::{read_name, read_ordered};
use super::pending::StoredPending;
use super::{ConsumerId, Stream, StreamEntry, StreamId, producers};
use crate::encoding::codec::Reader;
use crate::keyspace::check::{Fingerprint, UsedRecords, ensure};
use crate::keyspace::txn::Txn;

impl Stream {
    pub(crate) fn audit(mut self, txn: &mut Txn, used: &mut UsedRecords) -> Result<()> {
        let (mut first, mut top) = (None, StreamId::ZERO);
        self.entries.audit(txn, used, &mut |element| {
            top = StreamEntry::decode(element)?.id;
            first.get_or_insert(top);
            Ok(())
        })?;
        let ends = (first.unwrap_or(StreamId::ZERO), top);
        let is_sound = ends == (self.first_id, self.top_id) && top <= self.counters.last_id;
        ensure(is_sound, "a stream's ids do not match its entries")?;
        self.entry.audit_stored_len(self.len())?;
        self.nodes.audit(txn, used, self.entries.len())?;

        let (mut groups, last_number) = (Groups::default(), self.last_number);
        self.groups
            .audit(txn, used, &mut |element| groups.add(&mut Reader(element), last_number))?;
        groups.producers.finish()?;
        ensure(
            groups.queued == groups.queue,
            "a group's queue does not match its pending entries",
        )?;
        ensure(groups.consumers == groups.names, "a group's consumers do not match their names")?;
        ensure(
            groups.pending == groups.owned,
            "a group's pending entries differ from its consumers'",
        )
    }
}

/// Consumers and pending entries are each in the tree twice.
#[derive(Default)]
struct Groups {
    numbers: foldhash::HashSet<u64>,
    consumers: Fingerprint,
    names: Fingerprint,
    pending: Fingerprint,
    owned: Fingerprint,
    /// How far the queue of each group reaches.
    queued_through: foldhash::HashMap<u64, StreamId>,
    /// The places that pending entries should have in the queues, and those that are taken.
    queued: Fingerprint,
    queue: Fingerprint,
    producers: producers::Audit,
}

impl Groups {
    /// Elements come in order, so groups and consumers are met before what they own.
    fn add(&mut self, element: &mut Reader, last_number: u64) -> Result<()> {
        if element.0.first() == Some(&producers::TAG) {
            return self.producers.add(element);
        }
        let mut issue = |number| {
            ensure(
                number <= last_number && self.numbers.insert(number),
                "a group's number is not its own",
            )
        };
        let group = read_ordered(element)?;
        if group == 0 {
            let own = Group::decode(read_name(element)?.into(), element)?;
            self.queued_through.extend(own.queued_through.map(|id| (own.number, id)));
            return issue(own.number);
        }
        let mut owner = group;
        match element.byte()? {
            part if part == Part::Consumers as u8 => {
                let (name, number) = (read_name(element)?, element.number()?);
                issue(number)?;
                self.consumers.add((group, number, &name[..]));
            }
            part if part == Part::Names as u8 => {
                self.names.add((group, read_ordered(element)?, element.0))
            }
            part if part == Part::Owned as u8 => {
                owner = read_ordered(element)?;
                self.owned.add((group, u128::from(StreamId::decode(element)?), owner));
            }
            part if part == Part::Pending as u8 => {
                let stored = StoredPending::decode(StreamId::decode(element)?, element.0)?;
                self.pending.add((group, u128::from(stored.pending.id), stored.pending.owner.0));
                if let Some(place) = stored.place(self.queued_through.get(&group).copied()) {
                    self.queued.add((group, &place[..]));
                }
            }
            part if part == Part::Queue as u8 => self.queue.add((group, element.0)),
            _ => return Err(Error::Corrupt("a group has something of no known kind")),
        }
        let is_owned = self.numbers.contains(&group)
            && (owner == ConsumerId::NOBODY.0 || self.numbers.contains(&owner));
        ensure(is_owned, "something is left of a group or consumer that is gone")
    }
}
