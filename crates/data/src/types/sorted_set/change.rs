//! Adding and removing members, in the tree and the table alike.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::element::{self, Scored};
use super::read::BATCH;
use super::{MISMATCH, SortedSet};
use crate::keyspace::txn::Txn;
use crate::types::table::Table;
use crate::types::tree::Direction;

/// Each removed member costs a deletion. When there are this many times more of them than stay,
/// plus the slack, what stays is copied instead and the rest is left to the sweeper.
const COPY_RATIO: u64 = 2;
const COPY_SLACK: u64 = 128;
/// What stays is not copied if that would move more than this for each removed member, or more than
/// the limit in all.
const COPIED_BYTES_PER_REMOVAL: u64 = 1024;
const MAX_COPIED_BYTES: u64 = 256 << 20;

impl SortedSet {
    /// Offers each member a score. `decide` gets the present score and the offer, and gives the
    /// score to store, if any, which must not be NaN.
    pub fn update(
        &mut self,
        txn: &mut Txn,
        offers: &[(f64, &Bytes)],
        mut decide: impl FnMut(Option<f64>, f64) -> Option<f64>,
    ) -> Result<()> {
        self.prefetch_changes(txn, offers.iter().map(|&(score, member)| (Some(score), member)))?;
        for &(offer, member) in offers {
            let old = self.score(txn, member)?;
            if let Some(new) = decide(old, offer).filter(|new| Some(*new) != old) {
                self.put(txn, member, old, new)?;
            }
        }
        Ok(())
    }

    /// Returns how many of `members` were in the set.
    pub fn remove(&mut self, txn: &mut Txn, members: &[Bytes]) -> Result<u64> {
        self.prefetch_changes(txn, members.iter().map(|member| (None, member)))?;
        let before = self.len();
        for member in members {
            if let Some(score) = self.score(txn, member)? {
                self.unlist(txn, score, member)?;
                self.remove_row(txn, score, member)?;
            }
        }
        Ok(before - self.len())
    }

    /// Removes the members with these ranks, which must exist.
    pub fn remove_ranks(&mut self, txn: &mut Txn, ranks: Range<u64>) -> Result<()> {
        if ranks.is_empty() {
            return Ok(());
        }
        self.changed = true;
        if self.table.is_some() {
            if self.is_cheaper_to_copy(txn, &ranks)? {
                return self.rebuild_without(txn, ranks);
            }
            let mut cursor = self.tree.cursor(ranks.clone(), Direction::Forward);
            while let Some(element) = cursor.next(txn)? {
                let (score, member) = element::split(&element)?;
                self.remove_row(txn, score, member)?;
            }
        }
        self.tree.remove_range(txn, ranks)
    }

    /// Removes the first `count` members in a direction, and returns them.
    pub fn pop(&mut self, txn: &mut Txn, direction: Direction, count: u64) -> Result<Vec<Scored>> {
        let ranks = match direction {
            Direction::Forward => 0..count.min(self.len()),
            Direction::Backward => self.len().saturating_sub(count)..self.len(),
        };
        if ranks.end - ranks.start == 1 && !self.has_negative_zero {
            let popped = Scored::decode(self.tree.take(txn, ranks.start)?)?;
            self.changed = true;
            self.remove_row(txn, popped.score, &popped.member)?;
            return Ok(vec![popped]);
        }
        let popped = self.range(txn, ranks.clone(), direction)?;
        self.remove_ranks(txn, ranks)?;
        Ok(popped)
    }

    /// Fills an empty set with distinct members that are in order.
    pub fn fill(&mut self, txn: &mut Txn, members: &[Scored]) -> Result<()> {
        let longest = members.iter().map(|scored| scored.member.len()).max();
        self.expect(members.len() as u64, longest.unwrap_or(0));
        self.has_negative_zero = !self.is_compact()
            && members.iter().any(|scored| element::is_negative_zero(scored.score));
        let elements = members.iter().map(|scored| element::encode(scored.score, &scored.member));
        self.tree.insert_at(txn, 0, elements)?;
        self.changed = true;
        if self.needs_table() { self.create_table(txn, members) } else { Ok(()) }
    }

    /// Adds a range of another set to one that has none of its members.
    pub fn copy_range(
        &mut self,
        txn: &mut Txn,
        source: &Self,
        ranks: Range<u64>,
        direction: Direction,
    ) -> Result<()> {
        let mut cursor = source.tree.cursor(ranks, direction);
        while let batch @ [_, ..] = &source.next_batch(txn, &mut cursor, BATCH)?[..] {
            batch.iter().try_for_each(|new| self.put(txn, &new.member, None, new.score))?;
        }
        Ok(())
    }

    /// Moves all members but those with `ranks` to a new object, or into the meta record.
    pub(super) fn rebuild_without(&mut self, txn: &mut Txn, ranks: Range<u64>) -> Result<()> {
        let mut kept = self.range(txn, 0..ranks.start, Direction::Forward)?;
        kept.extend(self.range(txn, ranks.end..self.len(), Direction::Forward)?);
        self.clear(txn)?;
        self.fill(txn, &kept)
    }

    fn is_cheaper_to_copy(&self, txn: &mut Txn, ranks: &Range<u64>) -> Result<bool> {
        let removed = ranks.end - ranks.start;
        if removed < (self.len() - removed).saturating_mul(COPY_RATIO).saturating_add(COPY_SLACK) {
            return Ok(false);
        }
        let allowance = removed.saturating_mul(COPIED_BYTES_PER_REMOVAL).min(MAX_COPIED_BYTES);
        self.tree.weighs_at_most(txn, [0..ranks.start, ranks.end..self.len()], allowance)
    }

    fn put(&mut self, txn: &mut Txn, member: &[u8], old: Option<f64>, score: f64) -> Result<()> {
        match old {
            Some(old) => self.unlist(txn, old, member)?,
            None => self.expect(self.len() + 1, member.len()),
        }
        let score = self.as_stored(score);
        self.has_negative_zero |= element::is_negative_zero(score);
        self.changed = true;
        if !self.tree.insert(txn, &element::encode(score, member))? {
            return Err(MISMATCH);
        }
        let mut old = old;
        if self.table.is_none() && self.needs_table() {
            let mut cursor = self.tree.cursor(0..self.len(), Direction::Forward);
            let members = self.next_batch(txn, &mut cursor, usize::MAX)?;
            self.create_table(txn, &members)?;
            old = Some(score);
        }
        self.put_row(txn, member, old, score)
    }

    /// A listpack holds whole scores as integers, which loses the sign of a zero.
    fn as_stored(&self, score: f64) -> f64 {
        if self.is_compact() && score == 0.0 { 0.0 } else { score }
    }

    fn unlist(&mut self, txn: &mut Txn, score: f64, member: &[u8]) -> Result<()> {
        self.changed = true;
        self.tree.remove(txn, &element::encode(score, member))?.then_some(()).ok_or(MISMATCH)
    }

    fn create_table(&mut self, txn: &mut Txn, members: &[Scored]) -> Result<()> {
        self.table = Some(Table::within(self.tree.own(txn)?));
        members
            .iter()
            .try_for_each(|new| self.put_row(txn, &new.member, None, self.as_stored(new.score)))
    }

    fn put_row(&mut self, txn: &mut Txn, member: &[u8], old: Option<f64>, new: f64) -> Result<()> {
        let Some(table) = &mut self.table else { return Ok(()) };
        let row = table.known_row(txn, member, old.map(payload))?;
        table.put(txn, row, member, element::payload(new).to_vec())
    }

    fn remove_row(&mut self, txn: &mut Txn, score: f64, member: &[u8]) -> Result<()> {
        let Some(table) = &mut self.table else { return Ok(()) };
        let row = table.known_row(txn, member, Some(payload(score)))?;
        table.remove(txn, row)
    }

    /// Fetches the rows of members that are about to change, and the pages that they leave and are
    /// likely to enter, in one round trip for each level.
    fn prefetch_changes<'m>(
        &self,
        txn: &mut Txn,
        changes: impl Iterator<Item = (Option<f64>, &'m Bytes)> + Clone,
    ) -> Result<()> {
        if !txn.records.batches_reads() || self.table.is_none() {
            return Ok(());
        }
        self.prefetch(txn, changes.clone().map(|(_, member)| member))?;
        let mut probes = Vec::new();
        for (new, member) in changes {
            let scores = self.score(txn, member)?.into_iter().chain(new);
            probes.extend(scores.map(|score| element::encode(score, member)));
        }
        self.tree.prefetch_probes(txn, &probes)
    }
}

fn payload(score: f64) -> Bytes {
    Bytes::copy_from_slice(&element::payload(score))
}
