//! Unions, intersections and differences of sorted sets and plain sets.
//!
//! Inputs are walked a batch at a time and looked up by name, so only the result is held in memory.
//! Scores are combined from the smallest input to the largest, as in Redis, because the order of
//! additions shows in their last digits.

use std::collections::hash_map::Entry as MapEntry;
use std::ops::ControlFlow;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use rutile_txn::Result;

use super::read::BATCH;
use super::{Scored, SortedSet};
use crate::encoding::catalog::Db;
use crate::encoding::meta::Kind;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::types::set::Set;
use crate::types::tree::Direction;

/// The score of a plain set's members.
const PLAIN_SCORE: f64 = 1.0;
/// A subtracted input is read whole, rather than asked about each member, if it is this many times
/// smaller than the input that it is subtracted from.
const READ_WHOLE_RATIO: u64 = 2;

#[derive(Clone, Copy)]
pub enum Aggregate {
    Sum,
    Min,
    Max,
    /// The sum of the weights of the inputs that have the member.
    Count,
}

impl Aggregate {
    /// What one input gives to a member's score.
    fn share(self, score: f64, weight: f64) -> f64 {
        if matches!(self, Self::Count) { weight } else { score * weight }
    }

    /// `next` is NaN where an infinite score met a weight of zero.
    fn of(self, so_far: f64, next: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => zero_if_nan(so_far + next),
            Self::Min if next < so_far => next,
            Self::Max if next > so_far => next,
            Self::Min | Self::Max => so_far,
        }
    }
}

fn zero_if_nan(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

enum Members {
    Sorted(SortedSet),
    Plain(Set),
}

/// An input: a sorted set, a plain set or a missing key.
pub struct Operand {
    members: Members,
    pub weight: f64,
}

impl Operand {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        let entry = Entry::open(txn, db, name)?;
        let members = match entry.kind() {
            Some(Kind::SET) => Members::Plain(Set::of(entry)?),
            _ => Members::Sorted(SortedSet::of(entry)?),
        };
        Ok(Self { members, weight: 1.0 })
    }

    /// The members of any input, in order.
    pub fn union(txn: &mut Txn, mut inputs: Vec<Self>, how: Aggregate) -> Result<Vec<Scored>> {
        inputs.sort_by_key(Self::len);
        let mut scores = HashMap::default();
        for input in &inputs {
            input.walk(txn, BATCH, |_, batch| {
                for Scored { member, score } in batch {
                    let score = zero_if_nan(how.share(score, input.weight));
                    match scores.entry(member) {
                        MapEntry::Vacant(entry) => drop(entry.insert(score)),
                        MapEntry::Occupied(mut entry) => {
                            entry.insert(how.of(*entry.get(), score));
                        }
                    }
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        in_order(txn, scores.into_iter().map(|(member, score)| Scored { member, score }).collect())
    }

    /// The members of all inputs, in order.
    pub fn intersection(txn: &mut Txn, inputs: Vec<Self>, how: Aggregate) -> Result<Vec<Scored>> {
        let mut common = Vec::new();
        Self::intersect(txn, inputs, how, BATCH, |batch| {
            common.extend(batch);
            ControlFlow::Continue(())
        })?;
        in_order(txn, common)
    }

    /// The size of the intersection, or `limit` as soon as it is known to be that large.
    pub fn count_common(txn: &mut Txn, inputs: Vec<Self>, limit: u64) -> Result<u64> {
        let (mut count, first_batch) = (0, limit.clamp(1, BATCH as u64) as usize);
        Self::intersect(txn, inputs, Aggregate::Sum, first_batch, |batch| {
            count += batch.len() as u64;
            if count < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(count.min(limit))
    }

    /// The members of the first input that are in no other, in order.
    pub fn difference(txn: &mut Txn, inputs: Vec<Self>) -> Result<Vec<Scored>> {
        let Some((first, others)) = inputs.split_first() else { return Ok(Vec::new()) };
        let (small, large): (Vec<_>, Vec<_>) =
            others.iter().partition(|other| other.len() <= first.len() / READ_WHOLE_RATIO);
        let (mut excluded, mut left) = (HashSet::default(), Vec::new());
        for other in small {
            other.walk(txn, BATCH, |_, batch| {
                excluded.extend(batch.into_iter().map(|scored| scored.member));
                Ok(ControlFlow::Continue(()))
            })?;
        }
        first.walk(txn, BATCH, |txn, mut batch| {
            batch.retain(|scored| !excluded.contains(&scored.member));
            for other in &large {
                let mut scores = other.scores(txn, &batch)?.into_iter();
                batch.retain(|_| scores.next().flatten().is_none());
            }
            left.extend(batch);
            Ok(ControlFlow::Continue(()))
        })?;
        in_order(txn, left)
    }

    fn intersect(
        txn: &mut Txn,
        mut inputs: Vec<Self>,
        how: Aggregate,
        first_batch: usize,
        mut found: impl FnMut(Vec<Scored>) -> ControlFlow<()>,
    ) -> Result<()> {
        inputs.sort_by_key(Self::len);
        let Some((smallest, others)) = inputs.split_first() else { return Ok(()) };
        smallest.walk(txn, first_batch, |txn, mut batch| {
            batch
                .iter_mut()
                .for_each(|one| one.score = zero_if_nan(how.share(one.score, smallest.weight)));
            for other in others {
                let mut scores = other.scores(txn, &batch)?.into_iter();
                batch.retain_mut(|one| {
                    let Some(score) = scores.next().flatten() else { return false };
                    one.score = how.of(one.score, how.share(score, other.weight));
                    true
                });
            }
            Ok(found(batch))
        })
    }

    fn len(&self) -> u64 {
        match &self.members {
            Members::Sorted(set) => set.len(),
            Members::Plain(set) => set.len(),
        }
    }

    /// The score here of each member of a batch, in one round trip.
    fn scores(&self, txn: &mut Txn, batch: &[Scored]) -> Result<Vec<Option<f64>>> {
        let members = batch.iter().map(|scored| &scored.member);
        match &self.members {
            Members::Sorted(set) => {
                set.prefetch(txn, members.clone())?;
                members.map(|member| set.score(txn, member)).collect()
            }
            Members::Plain(set) => {
                let found = set.contains_each(txn, &members.cloned().collect::<Vec<_>>())?;
                Ok(found.into_iter().map(|found| found.then_some(PLAIN_SCORE)).collect())
            }
        }
    }

    /// Visits every member once, in batches that start at about `size` and double up to a limit.
    fn walk(
        &self,
        txn: &mut Txn,
        mut size: usize,
        mut visit: impl FnMut(&mut Txn, Vec<Scored>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        // A rank in a sorted set, and a cursor in a plain one.
        let mut place = 0;
        loop {
            let batch: Vec<_> = match &self.members {
                Members::Sorted(set) => {
                    let ranks = place..place + size as u64;
                    place = if ranks.end < set.len() { ranks.end } else { 0 };
                    set.range(txn, ranks, Direction::Forward)?
                }
                Members::Plain(set) => {
                    let members;
                    (members, place) = set.scan(txn, place, size)?;
                    members
                        .into_iter()
                        .map(|member| Scored { member, score: PLAIN_SCORE })
                        .collect()
                }
            };
            txn.charge(batch.len() as u64 / 8)?;
            if visit(txn, batch)?.is_break() || place == 0 {
                return Ok(());
            }
            size = (size * 2).min(BATCH);
        }
    }
}

fn in_order(txn: &mut Txn, mut members: Vec<Scored>) -> Result<Vec<Scored>> {
    txn.charge(members.len() as u64 / 4)?;
    members.sort_unstable_by(Scored::order);
    Ok(members)
}
