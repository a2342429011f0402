//! Sampling keys for eviction, and evicting them. Which of a sample go is the caller's choice.
//!
//! Keys are stored in the order of a hash of their names, so neighbours are as good as a random sample
//! and cost one scan. A few *hands* go round each database, as in the CLOCK algorithm, so every key has
//! its turn. There are several because the keys of one hash tag are neighbours, and may all be in use.

use foldhash::HashMap;
use rutile_kv::{Key, Record};
use rutile_txn::Result;

use crate::encoding::catalog::Db;
use crate::encoding::counters::Counts;
use crate::encoding::layout::{self, Home, Id, Keyspace, Layout, META_TAG, NameHash};
use crate::encoding::meta::Meta;
use crate::encoding::slot::{SLOTS, Slot};
use crate::keyspace::entry::Entry;
use crate::keyspace::events::EventClass;
use crate::keyspace::touches::KeyId;
use crate::keyspace::txn::Txn;
use crate::keyspace::walk::scan_tagged;

const HANDS: u8 = 4;
/// The most keys that one hand passes for one sample.
const MAX_PASSED_KEYS: u64 = 1024;
/// Where fewer than one key in this many expires, those are looked for in the expiry index.
const RARE_EXPIRY: u64 = 16;

/// A key that could be evicted, as a sample found it.
#[derive(Clone)]
pub struct Candidate {
    record: Key,
    stamp: Id,
    pub id: KeyId,
    pub name_hash: NameHash,
    pub expires_at: Option<u64>,
    pub bytes: u64,
}

impl Candidate {
    /// `None` for a placeholder, for a key that the sweeper is about to delete, and for damage.
    fn of(txn: &Txn, (record, stored): Record) -> Option<Self> {
        let meta = Meta::decode(&stored).ok()?;
        let expires_at = meta.value.as_ref()?.expires_at;
        let candidate = Self {
            stamp: meta.stamp,
            id: KeyId::of(&record),
            name_hash: Layout::name_hash_of_record(&record)?,
            expires_at,
            bytes: meta.counts(&record, txn.registry.object_bytes).bytes as u64,
            record,
        };
        expires_at.is_none_or(|at| at >= txn.now_ms()).then_some(candidate)
    }
}

/// Which keys may be evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    AllKeys,
    /// Those that expire.
    Volatile,
}

impl Scope {
    pub fn count(self, counts: &Counts) -> u64 {
        match self {
            Self::AllKeys => counts.keys.max(0) as u64,
            Self::Volatile => counts.expiring.max(0) as u64,
        }
    }
}

/// Where each hand of each database is.
#[derive(Clone, Default)]
pub struct Sampler {
    hands: HashMap<(Db, u8), Key>,
}

impl Sampler {
    /// About `wanted` different keys, from the databases in proportion to their `counts`.
    pub fn sample(
        &mut self,
        txn: &mut Txn,
        counts: &[(Db, Counts)],
        scope: Scope,
        wanted: u64,
    ) -> Result<Vec<Candidate>> {
        let total: u64 = counts.iter().map(|(_, counts)| scope.count(counts)).sum();
        let mut records = Vec::new();
        if total <= wanted {
            for (db, counts) in counts.iter().filter(|(_, counts)| scope.count(counts) > 0) {
                records.extend(self.advance(txn, (*db, 0), counts, scope, wanted)?);
            }
        } else {
            for hand in 0..HANDS {
                let mut rest = txn.random_below(total);
                let is_picked = |(_, counts): &&(Db, Counts)| {
                    rest.checked_sub(scope.count(counts)).map(|left| rest = left).is_none()
                };
                let Some((db, counts)) = counts.iter().find(is_picked) else { continue };
                let share = wanted.div_ceil(HANDS.into());
                records.extend(self.advance(txn, (*db, hand), counts, scope, share)?);
            }
        }
        let mut found: Vec<_> =
            records.into_iter().filter_map(|it| Candidate::of(txn, it)).collect();
        found.retain(|key| scope == Scope::AllKeys || key.expires_at.is_some());
        found.sort_unstable_by(|one, other| one.record.cmp(&other.record));
        found.dedup_by(|one, other| one.record == other.record);
        Ok(found)
    }

    /// Moves a hand past about `wanted` keys of the scope, and returns the meta records on its way.
    fn advance(
        &mut self,
        txn: &mut Txn,
        hand @ (db, _): (Db, u8),
        counts: &Counts,
        scope: Scope,
        wanted: u64,
    ) -> Result<Vec<Record>> {
        let keyspace = txn.resolve_binding(db)?.keyspace;
        let keys_per_find = Scope::AllKeys.count(counts).div_ceil(scope.count(counts).max(1));
        // A spread keyspace has most of its expiry index in its slots, where it is no quicker to find.
        if keys_per_find > RARE_EXPIRY && !txn.catalog().is_spread(keyspace) {
            let index = layout::expiry_index(keyspace);
            let scan = |txn: &mut Txn, start: &[u8], end: &[u8], limit| {
                txn.records.scan(start, end, limit)
            };
            let entries = self.go_round(txn, hand, (&index, index.clone()), wanted, scan)?;
            return listed_keys(txn, &entries);
        }
        let (prefix, first) = (layout::keyspace(keyspace), random_slot(txn, keyspace));
        let scan = |txn: &mut Txn, start: &[u8], end: &[u8], limit| {
            scan_tagged(txn, META_TAG, start, end, limit)
        };
        self.go_round(txn, hand, (&prefix, first), wanted.saturating_mul(keys_per_find), scan)
    }

    /// The next `count` records with `prefix`, going on from the first after the last. A hand that is not
    /// among them yet starts at `first`.
    fn go_round(
        &mut self,
        txn: &mut Txn,
        hand: (Db, u8),
        (prefix, first): (&[u8], Key),
        count: u64,
        scan: impl Fn(&mut Txn, &[u8], &[u8], usize) -> Result<Vec<Record>>,
    ) -> Result<Vec<Record>> {
        let count = count.clamp(1, MAX_PASSED_KEYS) as usize;
        let start = self.hands.remove(&hand).filter(|at| at.starts_with(prefix)).unwrap_or(first);
        let mut records = scan(txn, &start, &layout::end_of(prefix), count)?;
        if records.len() < count {
            records.extend(scan(txn, prefix, &start, count - records.len())?);
        }
        self.hands.extend(records.last().map(|(last, _)| (hand, layout::after(last))));
        Ok(records)
    }
}

fn random_slot(txn: &mut Txn, keyspace: Keyspace) -> Key {
    Home::new(keyspace, txn.random_below(SLOTS.into()) as Slot).key(META_TAG)
}

/// The meta records that entries of the expiry index stand for.
fn listed_keys(txn: &mut Txn, entries: &[Record]) -> Result<Vec<Record>> {
    let keys = entries.iter().filter_map(|(entry, _)| Some(layout::split_entry(entry).ok()?.2));
    txn.records.prefetch(keys.clone().map(Key::from_slice))?;
    let record =
        |key: &[u8]| Ok(txn.records.get(key)?.map(|stored| (Key::from_slice(key), stored)));
    keys.map(record).filter_map(Result::transpose).collect()
}

/// Deletes those of the keys that have not changed since they were sampled, and returns which.
pub fn evict(txn: &mut Txn, victims: &[Candidate]) -> Result<Vec<KeyId>> {
    let mut evicted = Vec::new();
    // A follower's keys are its master's to evict.
    if txn.follows_master() {
        return Ok(evicted);
    }
    txn.read_whole_catalog()?;
    txn.records.prefetch(victims.iter().map(|victim| victim.record.clone()))?;
    for Candidate { record, stamp, id, .. } in victims {
        let is_flushed = txn.catalog().db_of(layout::split_meta(record)?.0.keyspace()).is_none();
        if is_flushed {
            continue;
        }
        let mut entry = Entry::open_at(txn, record.clone())?;
        if entry.exists() && entry.stamp() == Some(*stamp) {
            entry.raise(txn, EventClass::EVICTED, "evicted")?;
            txn.as_expiry(|txn| entry.delete(txn))?;
            txn.events.stats.keys.evicted_keys += 1;
            evicted.push(*id);
        }
    }
    Ok(evicted)
}
