//! Checking that a stream's three trees agree with each other and with its meta record.

use rutile_txn::{Error, Result};

use super::groups::Part;
use super::id::{read_name, read_ordered};
use super::{Stream, StreamEntry, StreamId};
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
}

impl Groups {
    /// Elements come in order, so groups and consumers are met before what they own.
    fn add(&mut self, element: &mut Reader, last_number: u64) -> Result<()> {
        let mut issue = |number| {
            ensure(
                number <= last_number && self.numbers.insert(number),
                "a group's number is not its own",
            )
        };
        let group = read_ordered(element)?;
        if group == 0 {
            read_name(element)?;
            return issue(element.number()?);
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
                self.pending.add((
                    group,
                    u128::from(StreamId::decode(element)?),
                    element.number()?,
                ));
            }
            _ => return Err(Error::Corrupt("a group has something of no known kind")),
        }
        let is_owned = self.numbers.contains(&group) && self.numbers.contains(&owner);
        ensure(is_owned, "something is left of a group or consumer that is gone")
    }
}
