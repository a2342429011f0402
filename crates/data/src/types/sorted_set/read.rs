//! Finding members by name, rank, score or bytes. Every range becomes a range of ranks first.

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::element::{self, Scored};
use super::{MISMATCH, SortedSet};
use crate::keyspace::txn::Txn;
use crate::types::sample::Picks;
use crate::types::tree::{Cursor, Direction};

/// Members that a walk over a set handles at a time, and so looks up in one round trip.
pub const BATCH: usize = 1024;
/// Reading this many members in a row costs about as much as finding one by its rank.
const MEMBERS_PER_SEEK: u64 = 8;

/// A place in the order of scores, just to one side of a score.
#[derive(Clone, Copy)]
pub enum ScoreEdge {
    Before(f64),
    After(f64),
}

impl ScoreEdge {
    fn probe(self) -> [u8; element::SCORE_BYTES] {
        match self {
            Self::Before(score) => element::ordinal(score).to_be_bytes(),
            Self::After(score) => (element::ordinal(score) + 1).to_be_bytes(),
        }
    }
}

/// A place in the order of members.
#[derive(Clone, Copy)]
pub enum LexEdge<'m> {
    Start,
    Before(&'m [u8]),
    After(&'m [u8]),
    End,
}

impl SortedSet {
    /// Fetches the scores of members that are about to be looked up, in one round trip.
    pub fn prefetch<'m>(
        &self,
        txn: &mut Txn,
        members: impl IntoIterator<Item = &'m Bytes>,
    ) -> Result<()> {
        let Some(table) = &self.table else { return Ok(()) };
        table.prefetch(txn, members.into_iter().map(|member| &member[..]))
    }

    pub fn score(&self, txn: &mut Txn, member: &[u8]) -> Result<Option<f64>> {
        if let Some(table) = &self.table {
            return table.row(txn, member)?.payload.as_deref().map(element::score_in).transpose();
        }
        txn.charge(1)?;
        for element in self.tree.inline_elements() {
            let (score, candidate) = element::split(element?)?;
            if candidate == member {
                return Ok(Some(score));
            }
        }
        Ok(None)
    }

    /// A member's rank and score.
    pub fn rank(&self, txn: &mut Txn, member: &[u8]) -> Result<Option<(u64, f64)>> {
        let Some(score) = self.score(txn, member)? else { return Ok(None) };
        match self.tree.rank(txn, &element::encode(score, member))? {
            (rank, true) => Ok(Some((rank, score))),
            (_, false) => Err(MISMATCH),
        }
    }

    /// Fetches the pages that lead to the edges of several ranges, in one round trip for each level.
    pub fn prefetch_edges(&self, txn: &mut Txn, edges: &[ScoreEdge]) -> Result<()> {
        self.tree.prefetch_probes(txn, &edges.iter().map(|edge| edge.probe()).collect::<Vec<_>>())
    }

    pub fn count_below(&self, txn: &mut Txn, edge: ScoreEdge) -> Result<u64> {
        Ok(self.tree.rank(txn, &edge.probe())?.0)
    }

    pub fn ranks_by_score(&self, txn: &mut Txn, edges: [ScoreEdge; 2]) -> Result<Range<u64>> {
        let probes = edges.map(ScoreEdge::probe);
        self.tree.prefetch_probes(txn, &probes)?;
        let (start, end) = (self.tree.rank(txn, &probes[0])?.0, self.tree.rank(txn, &probes[1])?.0);
        Ok(start..end.max(start))
    }

    /// The result is unspecified unless the members are in bytewise order.
    pub fn ranks_by_member(&self, txn: &mut Txn, edges: [LexEdge; 2]) -> Result<Range<u64>> {
        let Some(last) = self.len().checked_sub(1) else { return Ok(0..0) };
        self.tree.prefetch_indexes(txn, &[0, last])?;
        let (lowest, highest) = (self.at(txn, 0)?.score, self.at(txn, last)?.score);
        let mut rank = |edge| {
            let (member, is_after) = match edge {
                LexEdge::Start => return Ok(0),
                LexEdge::End => return Ok(self.len()),
                LexEdge::Before(member) => (member, false),
                LexEdge::After(member) => (member, true),
            };
            if lowest != highest {
                return self.bisect(txn, |other| other < member || (is_after && other == member));
            }
            let (rank, found) = self.tree.rank(txn, &element::encode(lowest, member))?;
            Ok(rank + u64::from(found && is_after))
        };
        let (start, end) = (rank(edges[0])?, rank(edges[1])?);
        Ok(start..end.max(start))
    }

    pub fn range(
        &self,
        txn: &mut Txn,
        ranks: Range<u64>,
        direction: Direction,
    ) -> Result<Vec<Scored>> {
        self.next_batch(txn, &mut self.tree.cursor(ranks, direction), usize::MAX)
    }

    /// About `count` members from `cursor` on, and the next cursor, which is 0 after the last. A
    /// small or compact set is returned whole.
    pub fn scan(&self, txn: &mut Txn, cursor: u64, count: usize) -> Result<(Vec<Scored>, u64)> {
        let Some(table) = self.table.as_ref().filter(|_| !self.is_compact()) else {
            return Ok((self.range(txn, 0..self.len(), Direction::Forward)?, 0));
        };
        let (rows, next) = table.scan(txn, cursor, count)?;
        let members = rows.iter().map(|row| {
            let score = element::score_in(row.payload.as_deref().unwrap_or_default())?;
            Ok(Scored { member: table.name(txn, row)?, score })
        });
        Ok((members.collect::<Result<_>>()?, next))
    }

    /// Chooses uniformly.
    pub fn sample(&self, txn: &mut Txn, picks: Picks) -> Result<Vec<Scored>> {
        let (Picks::Distinct(count) | Picks::Repeating(count), len) = (picks, self.len());
        if len <= (count as u64).saturating_mul(MEMBERS_PER_SEEK) {
            // Asked for all members, Redis gives them from the highest down.
            let all = self.range(txn, 0..len, Direction::Backward)?;
            return picks.among(txn, all);
        }
        txn.charge(count as u64 / 8)?;
        let ranks: Vec<u64> = match picks {
            Picks::Repeating(_) => (0..count).map(|_| txn.random_below(len)).collect(),
            Picks::Distinct(_) => {
                let ranks = rand::seq::index::sample(txn.rng(), len as usize, count);
                ranks.into_iter().map(|rank| rank as u64).collect()
            }
        };
        let mut picked = Vec::with_capacity(count);
        for batch in ranks.chunks(BATCH) {
            self.tree.prefetch_indexes(txn, batch)?;
            for &rank in batch {
                picked.push(self.at(txn, rank)?);
            }
        }
        self.sign_zeros(txn, picked)
    }

    /// Up to `limit` more members from a cursor over this set's tree.
    pub(super) fn next_batch(
        &self,
        txn: &mut Txn,
        cursor: &mut Cursor,
        limit: usize,
    ) -> Result<Vec<Scored>> {
        let mut members = Vec::with_capacity(cursor.remaining().min(BATCH as u64) as usize);
        while members.len() < limit
            && let Some(element) = cursor.next(txn)?
        {
            members.push(Scored::decode(element)?);
        }
        self.sign_zeros(txn, members)
    }

    /// The member at a rank that exists. A zero comes without its sign.
    fn at(&self, txn: &mut Txn, rank: u64) -> Result<Scored> {
        Scored::decode(self.tree.get(txn, rank)?.ok_or(MISMATCH)?)
    }

    fn sign_zeros(&self, txn: &mut Txn, mut members: Vec<Scored>) -> Result<Vec<Scored>> {
        if self.has_negative_zero && self.table.is_some() {
            let zeros = members.iter().filter(|scored| scored.score == 0.0);
            self.prefetch(txn, zeros.map(|scored| &scored.member))?;
            for zero in members.iter_mut().filter(|scored| scored.score == 0.0) {
                zero.score = self.score(txn, &zero.member)?.ok_or(MISMATCH)?;
            }
        }
        Ok(members)
    }

    /// The first rank whose member is not `is_below`. The tree cannot search by member alone when
    /// scores differ, but Redis answers sensibly if members rise with their scores.
    fn bisect(&self, txn: &mut Txn, is_below: impl Fn(&[u8]) -> bool) -> Result<u64> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            match is_below(&self.at(txn, middle)?.member) {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        Ok(low)
    }
}
