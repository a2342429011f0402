//! A sorted set in Redis's serialization.

use foldhash::HashSet;
use rutile_rdb::{Head, Part};
use rutile_txn::Result;

use super::SortedSet;
use super::element::{self, Scored};
use crate::keyspace::serialization::{Out, REPEATED, TransferResult};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

impl SortedSet {
    /// From the highest down, as Redis writes it and loads it fastest.
    pub(crate) fn write_out(
        &self,
        txn: &mut Txn,
        name: &[u8],
        out: &mut Out,
    ) -> TransferResult<()> {
        out.begin(name, Head::SortedSet { len: self.len() })?;
        let mut cursor = self.tree.cursor(0..self.len(), Direction::Backward);
        while let Some(Scored { member, score }) = self.next_batch(txn, &mut cursor, 1)?.pop() {
            out.scored(&member, score)?;
        }
        Ok(())
    }

    /// Adds new members, and saves.
    pub(crate) fn read_in(mut self, txn: &mut Txn, parts: &[Part]) -> Result<()> {
        let members = parts.iter().filter_map(|part| match part {
            Part::Scored(member, score) => Some(Scored { member: member.clone(), score: *score }),
            _ => None,
        });
        let mut members: Vec<Scored> = members.collect();
        members.sort_unstable_by(Scored::order);
        let expected = self.len() + members.len() as u64;
        if members.iter().map(|new| &new.member).collect::<HashSet<_>>().len() < members.len() {
            return Err(REPEATED);
        }
        if self.is_empty() {
            self.fill(txn, &members)?;
        } else if let Some(end) = self.end_for(txn, &members)? {
            self.extend(txn, end, &members)?;
        } else {
            let offers: Vec<_> = members.iter().map(|new| (new.score, &new.member)).collect();
            self.update(txn, &offers, |old, offer| old.is_none().then_some(offer))?;
        }
        if self.len() == expected { self.save(txn) } else { Err(REPEATED) }
    }

    /// The end of a large set that all of `members` lie beyond, as they do in what Redis writes.
    fn end_for(&self, txn: &mut Txn, members: &[Scored]) -> Result<Option<u64>> {
        if self.table.is_none() || self.is_compact() {
            return Ok(None);
        }
        let lowest = self.range(txn, 0..1, Direction::Forward)?;
        let highest = self.range(txn, self.len() - 1..self.len(), Direction::Forward)?;
        let precedes = |low: &[Scored], high: &[Scored]| {
            low.last().zip(high.first()).is_some_and(|(low, high)| low.order(high).is_lt())
        };
        let at_start = precedes(members, &lowest).then_some(0);
        Ok(at_start.or(precedes(&highest, members).then_some(self.len())))
    }

    /// Adds whole pages at an end, where one member at a time would rewrite a path for each.
    fn extend(&mut self, txn: &mut Txn, end: u64, members: &[Scored]) -> Result<()> {
        self.prefetch(txn, members.iter().map(|new| &new.member))?;
        let Some(table) = &mut self.table else { return Ok(()) };
        for Scored { member, score } in members {
            let row = table.row(txn, member)?;
            if row.payload.is_some() {
                return Err(REPEATED);
            }
            table.put(txn, row, member, element::payload(*score).to_vec())?;
            self.has_negative_zero |= element::is_negative_zero(*score);
        }
        self.changed = true;
        self.tree.insert_at(
            txn,
            end,
            members.iter().map(|new| element::encode(new.score, &new.member)),
        )
    }
}
