//! Passes over all databases that trim the sorted sets which have grown too large, or hold members that
//! are too old.
//!
//! Finding such sets only reads, since a walk that wrote would conflict with every writer. Trimming
//! one is an ordinary write that looks at its size again. When a pass runs, and how fast, is the
//! server's business.

mod preview;
mod status;

use bytes::Bytes;
use rutile_txn::Result;

pub use self::preview::{Preview, preview};
pub use self::status::{Finished, Pass, SPEED_FACTORS, ScanPosition, Status};
use crate::encoding::catalog::{Db, MAX_DATABASES};
use crate::encoding::layout::NameHash;
use crate::encoding::meta::Kind;
use crate::keyspace;
use crate::keyspace::databases::Live;
use crate::keyspace::entry::Entry;
use crate::keyspace::positions::{self, Ordered};
use crate::keyspace::txn::Txn;
use crate::keyspace::walk::MetaRecords;
use crate::system::caps::{self, MaxAge, Rule, Side};
use crate::types::sorted_set::{self, SortedSet};

/// A cursor is a database's number, followed by the top this many bits of a SCAN cursor in it.
const POSITION_BITS: u32 = 32;
/// No key is at this cursor or beyond.
pub const END_CURSOR: u64 = (MAX_DATABASES as u64) << POSITION_BITS;
/// The most members that one step removes, but for a threshold's headroom.
const STEP_MEMBERS: u64 = 512;

/// The limit on the sets that no rule governs.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    /// At least 1.
    pub members: u64,
    /// How far below that a trim goes, so that the set need not be trimmed again at once.
    pub headroom: u64,
    pub side: Side,
}

impl Threshold {
    /// How many members a set of `len` loses in all.
    fn removal(self, len: u64) -> u64 {
        let headroom = self.headroom.min(self.members);
        match len.saturating_sub(self.members) {
            0 => 0,
            excess if excess > headroom => (excess + headroom).min(len - 1),
            _ => headroom,
        }
    }

    /// How many it loses in the next step. Steps before the last leave an excess greater than the
    /// headroom, so the last ends where a single one would have, and nothing need be remembered.
    fn step(self, len: u64) -> u64 {
        let (all, headroom) = (self.removal(len), self.headroom.min(self.members));
        match len.saturating_sub(self.members).saturating_sub(headroom + 1) {
            spare @ 1.. if all > STEP_MEMBERS => spare.min(STEP_MEMBERS),
            _ => all,
        }
    }
}

/// What a pass enforces on one key.
#[derive(Clone, Copy)]
struct Limit {
    size: Option<Threshold>,
    max_age: Option<MaxAge>,
}

impl Limit {
    /// A rule has no headroom, and keeps the general threshold from its keys.
    fn of_key(txn: &mut Txn, db: Db, name: &[u8], general: Option<Threshold>) -> Result<Self> {
        let rules = caps::rules(txn)?;
        Ok(match rules.governing(txn, db, name)? {
            Some(&Rule { max, side, max_age, .. }) => {
                Self { size: max.map(|members| Threshold { members, headroom: 0, side }), max_age }
            }
            None => Self { size: general, max_age: None },
        })
    }

    /// How many members a set of `len` loses in all, if `aged` of them are too old.
    fn removal(self, len: u64, aged: u64) -> u64 {
        aged + self.size.map_or(0, |size| size.removal(len - aged))
    }

    /// How many it loses in the next step: for their age, which comes first, and for their number.
    fn step(self, len: u64, aged: u64) -> (u64, u64) {
        match self.size {
            Some(size) if aged == 0 || self.removal(len, aged) <= STEP_MEMBERS => {
                (aged, size.step(len - aged))
            }
            _ => (aged.min(STEP_MEMBERS), 0),
        }
    }
}

/// Whether a pass could trim anything. A follower never does, since its master's commands count on
/// the members that the master has.
pub fn has_something_to_enforce(txn: &mut Txn, threshold: Option<Threshold>) -> Result<bool> {
    let has_limits = threshold.is_some() || !caps::rules(txn)?.all().iter().all(Rule::is_exemption);
    Ok(has_limits && !txn.follows_master())
}

/// A set that was too large when the walk came by.
#[derive(Clone)]
pub struct Oversized {
    db: Db,
    name: Bytes,
    pub name_hash: NameHash,
    /// Where the walk was just before it.
    pub mark: ScanPosition,
    /// How many steps before the last its size calls for. It gets no more, or a busy writer could
    /// keep the pass from ever moving on.
    pub spare_steps: u64,
}

/// What a walk over some keys has found.
pub struct Survey {
    pub oversized: Vec<Oversized>,
    pub keys: u64,
    /// Its cursor is [`END_CURSOR`] after the last key of the last database.
    pub end: ScanPosition,
}

/// Looks at about `count` keys of one database, from a mark on.
pub fn survey(
    txn: &mut Txn,
    from: ScanPosition,
    count: usize,
    threshold: Option<Threshold>,
) -> Result<Survey> {
    let cursor = |db: Db, position: u64| u64::from(db) << POSITION_BITS | position;
    let (db, position) = ((from.cursor >> POSITION_BITS) as Db, from.cursor % (1 << POSITION_BITS));
    let keys = MetaRecords::of(txn.resolve_binding(db)?.keyspace).with_cursor_bits(POSITION_BITS);
    let (records, next) = positions::page(txn, &keys, position, count)?;
    let mut survey = Survey { oversized: Vec::new(), keys: records.len() as u64, end: from };
    for record in records {
        let key = Live::of(record, txn.now_ms())?;
        let Some(key) = key.filter(|key| key.value.kind == Kind::SORTED_SET) else { continue };
        let (name, len) = (key.name(txn)?, sorted_set::len_of(&key.value)?);
        let limit = Limit::of_key(txn, db, &name, threshold)?;
        let aged = match limit.max_age {
            Some(age) => age.aged_members(txn, &SortedSet::of(Entry::detached(&key.value))?)?,
            None => 0,
        };
        if let removal @ 1.. = limit.removal(len, aged) {
            let name_hash = txn.layout.name_hash(&name);
            let mark =
                ScanPosition { cursor: cursor(db, keys.cursor_of(&key.record)?), ..survey.end };
            let spare_steps = removal / STEP_MEMBERS + 1 + u64::from(aged > 0);
            survey.oversized.push(Oversized { db, name, name_hash, mark, spare_steps });
        }
        survey.end.examined += 1;
    }
    survey.end.cursor = match next {
        0 => {
            let later = keyspace::counts(txn)?.into_iter().find(|(other, _)| *other > db);
            later.map_or(END_CURSOR, |(db, _)| cursor(db, 0))
        }
        next => cursor(db, next),
    };
    Ok(survey)
}

/// Does one step's worth of trimming on the first of `sets`, and counts it in `pass`. Returns how
/// many of them are done with, which is 0 only if the first needs further steps.
pub fn trim(
    txn: &mut Txn,
    sets: &[Oversized],
    threshold: Option<Threshold>,
    pass: &mut Pass,
) -> Result<usize> {
    for same_db in sets.chunk_by(|one, other| one.db == other.db) {
        txn.prefetch(same_db[0].db, same_db.iter().map(|set| &set.name[..]))?;
    }
    let mut allowance = STEP_MEMBERS;
    for (done, Oversized { db, name, spare_steps, .. }) in sets.iter().enumerate() {
        let entry = Entry::open(txn, *db, name)?;
        if entry.kind() != Some(Kind::SORTED_SET) {
            continue;
        }
        let limit = Limit::of_key(txn, *db, name, threshold)?;
        let set = SortedSet::of(entry)?;
        let aged = limit.max_age.map_or(Ok(0), |age| age.aged_members(txn, &set))?;
        let (all, (aged, surplus)) = (limit.removal(set.len(), aged), limit.step(set.len(), aged));
        let now = aged + surplus;
        if all == 0 {
            continue;
        }
        if done > 0 && all > allowance {
            return Ok(done);
        }
        let over_cap = limit.size.map_or(0..0, |size| size.side.ranks(set.len() - aged, surplus));
        let events = caps::events(aged, surplus, set.len() == now);
        set.trim(txn, [0..aged, over_cap])?;
        events.for_each(|(class, event)| txn.events.raise(class, event, *db, name));
        pass.removed += now;
        if now < all && *spare_steps > 0 {
            return Ok(done);
        }
        pass.trimmed += 1;
        allowance = allowance.saturating_sub(now);
    }
    Ok(sets.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_bounded_and_end_where_one_removal_would() {
        for (members, headroom) in [(1, 1), (100, 0), (100, 1), (100, 500), (3000, 700)] {
            let limit = Threshold { members, headroom, side: Side::Head };
            for len in 1..6000 {
                let (mut left, mut spare_steps) = (len, limit.removal(len) / STEP_MEMBERS + 1);
                while limit.step(left) < limit.removal(left) {
                    assert!((1..=STEP_MEMBERS).contains(&limit.step(left)) && spare_steps > 0);
                    (left, spare_steps) = (left - limit.step(left), spare_steps - 1);
                }
                assert!(limit.step(left) <= STEP_MEMBERS.max(2 * headroom + 1));
                assert_eq!(left - limit.step(left), len - limit.removal(len), "{limit:?} {len}");
                assert!((1..=members).contains(&(len - limit.removal(len))));
            }
        }
    }
}
