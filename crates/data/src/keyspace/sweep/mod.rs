//! Deleting what no client will ask for again: expired keys, and garbage.
//!
//! Both are listed in queues ordered by time. A [`Sweeper`] finds work in a read-only transaction,
//! and the [`SweepStep`] that it returns is run in a writing one, which checks each item again.
//! All progress is stored, so a sweep resumes after a restart and two sweepers do no harm.
//!
//! The queues at the root are few, and the front end that runs the jobs polls them. Those in the slots
//! of spread keyspaces are shared among all front ends, as `slots` describes.
//!
//! The clock can jump. When it has gone back, entries may lie behind the sweeper's cursors, so it
//! reads the queues from their start. Garbage, placeholders and an import's lease may then be dated
//! in the future, and it does not wait for that time to come round again. When the clock has
//! leapt ahead, keys expire by it, but placeholders and the lease are given their time anew.

mod slots;

use std::ops::Range;

use foldhash::HashMap;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

pub use self::slots::Duty;
use self::slots::SlotQueues;
use crate::encoding::catalog::FIRST_STAGED;
use crate::encoding::layout::{self, Keyspace, Layout, NameHash};
use crate::keyspace::caches::Queued;
use crate::keyspace::garbage::{delete_garbage_page, remaining_range};
use crate::keyspace::txn::Txn;
use crate::keyspace::{expiry, staging};

/// Entries taken from each shard of an expiry index in one step.
const EXPIRIES_PER_SHARD: usize = 256;
/// Garbage entries taken in one step, and the records deleted for all of them.
const GARBAGE_PER_STEP: usize = 512;
const RECORDS_PER_STEP: usize = 4096;
/// Most garbage is small, so the first records of this many entries are fetched together.
const GARBAGE_PER_FETCH: usize = 64;
const RECORDS_PER_FIRST_PAGE: usize = 32;
/// Garbage is read in pages of this many records, so that a step can stop at a size as well.
const RECORDS_PER_PAGE: usize = 256;
const WORK_PER_STEP: u64 = 20_000;
/// Sweeping is behind when a whole step's worth of entries has been due this long.
const BEHIND_MS: u64 = 2_000;

/// A queue is read from where the last look ended, since a scan pays for every deleted entry. But
/// an entry can be committed with a time that is already behind that point, so now and then the
/// look starts earlier. Each pair is how often, and how far back, in milliseconds.
const REWINDS: [(u64, u64); 3] = [(0, 1_000), (10_000, 20_000), (600_000, u64::MAX)];
/// Looks are under a second apart, so a longer gap than this is taken for a jump of the clock.
const LEAP_MS: u64 = 60_000;

#[derive(Clone, Default)]
pub struct Sweeper {
    slots: SlotQueues,
    /// Where to look next in each queue that is in use, by its prefix.
    cursors: HashMap<Key, Key>,
    /// The same for the searches for entries that are dated in the future. They begin with each
    /// full rewind, and end when they find nothing.
    future_cursors: HashMap<Key, Key>,
    rewound_at: [u64; REWINDS.len()],
    looked_at: Option<u64>,
    /// The times that the clock skipped in its last leap.
    skipped: Range<u64>,
}

/// One bounded step of sweeping.
#[derive(Default)]
pub struct SweepStep {
    /// Entries of the expiry index, each with the meta record that it is for.
    expiries: Vec<(Key, Key)>,
    garbage: Vec<Key>,
    /// A keyspace that has grown large. Spreading it conflicts with every writer, so it is a step
    /// by itself.
    to_spread: Option<Keyspace>,
    has_abandoned_import: bool,
    /// The token of an import that gets a new lease, as the clock has jumped under its old one.
    mistimed_import: Option<u64>,
    /// The times that the clock has leapt over. A placeholder that is due at one of them is renewed.
    skipped: Range<u64>,
    /// More is due than it takes.
    is_full: bool,
    /// Clients may be making work faster than it is done.
    pub is_behind: bool,
    /// The same for the expiry index alone.
    pub is_expiry_behind: bool,
    /// The search for queues in slots is not over, so the next look may find work if this has not.
    pub is_searching: bool,
    /// How long the oldest entry has been due.
    pub backlog_ms: u64,
}

impl Sweeper {
    pub fn duty(&self) -> &Duty {
        self.slots.duty()
    }

    /// Tells it what this front end's commits have queued in slots, and whose queues it is to sweep.
    pub fn update(&mut self, queued: Queued, duty: Duty) {
        self.slots.update(queued, duty);
    }

    /// Returns the next step, and the sweeper to ask once that has run.
    pub fn look(&self, txn: &mut Txn) -> Result<(SweepStep, Self)> {
        let (mut step, mut next) = match self.duty().runs_jobs {
            true => self.look_at_root(txn)?,
            false => (SweepStep::default(), self.clone()),
        };
        if step.to_spread.is_none() {
            next.slots.look(txn, &mut step)?;
        }
        Ok((step, next))
    }

    fn look_at_root(&self, txn: &mut Txn) -> Result<(SweepStep, Self)> {
        let key_counts = txn.counts_at_root()?;
        if let to_spread @ Some(_) = txn.keyspace_to_spread(&key_counts) {
            return Ok((SweepStep { to_spread, ..SweepStep::default() }, self.clone()));
        }
        // A spread keyspace may still have entries from before.
        let indexed =
            key_counts.iter().filter(|(_, n)| n.in_expiry_index > 0).map(|(keyspace, _)| keyspace);
        let indexed = indexed.chain(txn.catalog().spread_keyspaces());
        let indexed: Vec<_> = indexed.filter(|keyspace| has_expiry(txn, *keyspace)).collect();
        let (now, mut rewind_ms) = (txn.now_ms(), 0);
        let mut next = Self { looked_at: Some(now), ..self.clone() };
        let has_gone_back = self.looked_at.is_some_and(|then| now < then);
        let has_leapt = self.looked_at.is_some_and(|then| now > then + LEAP_MS);
        if has_leapt || has_gone_back {
            // After a step back the range is empty.
            next.skipped = self.looked_at.unwrap_or(now)..now;
        }
        for ((every_ms, back_ms), last) in REWINDS.into_iter().zip(&mut next.rewound_at) {
            if has_gone_back || now.abs_diff(*last) >= every_ms {
                (*last, rewind_ms) = (now, back_ms);
            }
        }
        if rewind_ms == u64::MAX {
            next.cursors.clear();
        }
        let (mut is_behind, mut is_expiry_behind, mut backlog_ms) = (false, false, 0);
        let mut due = |txn: &mut Txn, queue: &[u8], until: u64, limit: usize| {
            let start = self.cursors.get(queue).map_or(queue, |cursor| cursor);
            let entries = txn.records.scan(start, &layout::timed(queue, until, b""), limit)?;
            let keys: Vec<Key> = entries.into_iter().map(|(key, _)| key).collect();
            if let Some(first) = keys.first() {
                backlog_ms =
                    now.saturating_sub(layout::split_timed(queue, first)?.0).max(backlog_ms);
            }
            if let Some(last) = keys.get(limit - 1) {
                let is_late = layout::split_timed(queue, last)?.0.saturating_add(BEHIND_MS) < now;
                is_behind |= is_late;
                is_expiry_behind |= is_late && queue != layout::GARBAGE;
            }
            // While there is work the cursor stays on it, as some may be left unfinished.
            let rewound = layout::timed(queue, now.saturating_sub(rewind_ms), b"");
            let cursor = match keys.first() {
                Some(first) if rewind_ms <= REWINDS[0].1 || *first < rewound => first.clone(),
                _ => rewound,
            };
            next.cursors.insert(queue.into(), cursor);
            Result::Ok(keys)
        };

        let mut step = SweepStep {
            garbage: due(txn, layout::GARBAGE, now + 1, GARBAGE_PER_STEP)?,
            has_abandoned_import: staging::is_abandoned(txn)?,
            mistimed_import: staging::mistimed(txn, has_leapt)?,
            skipped: next.skipped.clone(),
            ..SweepStep::default()
        };
        for keyspace in indexed.into_iter().chain([layout::PLACEHOLDER_INDEX]) {
            for queue in
                (0..layout::EXPIRY_SHARDS).map(|shard| layout::expiry_shard(keyspace, shard))
            {
                for index_entry in due(txn, &queue, now, EXPIRIES_PER_SHARD)? {
                    let meta = layout::split_timed(&queue, &index_entry)?.1.into();
                    step.expiries.push((index_entry, meta));
                }
            }
        }
        next.look_ahead(txn, rewind_ms == u64::MAX, &mut step)?;
        Ok((SweepStep { is_behind, is_expiry_behind, backlog_ms, ..step }, next))
    }

    /// Adds the garbage and the placeholders that were dated by a clock which was ahead of this.
    fn look_ahead(&mut self, txn: &mut Txn, begins: bool, step: &mut SweepStep) -> Result<()> {
        if !begins && self.future_cursors.is_empty() {
            return Ok(());
        }
        let mut after = |txn: &mut Txn, queue: &[u8], time: u64, limit: usize| {
            let first = layout::timed(queue, time + 1, b"");
            let start = match self.future_cursors.remove(queue) {
                _ if begins => first,
                Some(cursor) => cursor.max(first),
                None => return Ok(Vec::new()),
            };
            let entries = txn.records.scan(&start, &layout::end_of(queue), limit)?;
            self.future_cursors.extend(entries.first().map(|(key, _)| (queue.into(), key.clone())));
            Result::Ok(entries.into_iter().map(|(key, _)| key).collect())
        };
        let now = txn.now_ms();
        step.garbage.extend(after(txn, layout::GARBAGE, now, GARBAGE_PER_STEP)?);
        for shard in 0..layout::EXPIRY_SHARDS {
            let queue = layout::expiry_shard(layout::PLACEHOLDER_INDEX, shard);
            for index_entry in
                after(txn, &queue, expiry::latest_placeholder_end(now), EXPIRIES_PER_SHARD)?
            {
                let meta = layout::split_timed(&queue, &index_entry)?.1.into();
                step.expiries.push((index_entry, meta));
            }
        }
        Ok(())
    }
}

impl SweepStep {
    pub fn is_empty(&self) -> bool {
        let has_import = self.has_abandoned_import || self.mistimed_import.is_some();
        self.expiries.is_empty()
            && self.garbage.is_empty()
            && !has_import
            && self.to_spread.is_none()
    }

    /// How many entries of the expiry index it deals with.
    pub fn expiry_count(&self) -> usize {
        self.expiries.len()
    }

    /// The keys that the step may change.
    pub fn name_hashes(&self) -> Vec<NameHash> {
        self.expiries.iter().filter_map(|(_, meta)| Layout::name_hash_of_record(meta)).collect()
    }

    pub fn leave_out(&mut self, is_left: impl Fn(NameHash) -> bool) {
        self.expiries.retain(|(_, meta)| !Layout::name_hash_of_record(meta).is_some_and(&is_left));
    }

    /// Does as much as fits in a step. The next look finds the rest again.
    pub fn run(&self, txn: &mut Txn) -> Result<()> {
        if let Some(keyspace) = self.to_spread {
            return txn.spread(keyspace);
        }
        if let Some(token) = self.mistimed_import
            && staging::is_held_by(txn, token)?
        {
            staging::renew_lease(txn, token)?;
        }
        if self.has_abandoned_import && staging::is_abandoned(txn)? {
            staging::clear(txn)?;
        }
        let metas = self.expiries.iter().map(|(_, meta)| meta);
        let prefixes = self.garbage.iter().filter_map(|entry| layout::split_entry(entry).ok());
        let orders: Vec<_> =
            prefixes.flat_map(|(_, _, prefix)| txn.orders_around(prefix)).collect();
        txn.records.prefetch(metas.chain(&self.garbage).cloned().chain(orders))?;
        let limit = txn.work() + WORK_PER_STEP;
        for (index_entry, meta) in &self.expiries {
            if txn.work() > limit {
                break;
            }
            drop_if_damaged(txn, index_entry, |txn| {
                expiry::visit(txn, index_entry, meta, &self.skipped)
            })?;
        }
        let (limit, mut records) = (txn.work() + WORK_PER_STEP, 0);
        for entries in self.garbage.chunks(GARBAGE_PER_FETCH) {
            let ranges =
                entries.iter().filter_map(|garbage| remaining_range(txn, garbage).ok()?).collect();
            txn.records.prefetch_scans(ranges, RECORDS_PER_FIRST_PAGE)?;
            for garbage in entries {
                let mut page_len = RECORDS_PER_FIRST_PAGE;
                loop {
                    let deleted = drop_if_damaged(txn, garbage, |txn| {
                        delete_garbage_page(txn, garbage, page_len)
                    })?;
                    records += deleted;
                    if records >= RECORDS_PER_STEP || txn.work() > limit {
                        return Ok(());
                    }
                    if deleted < std::mem::replace(&mut page_len, RECORDS_PER_PAGE) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Nothing expires in a staged database, and a follower's keys are its master's to delete.
fn has_expiry(txn: &Txn, keyspace: Keyspace) -> bool {
    !txn.follows_master() && txn.catalog().db_of(keyspace).is_some_and(|db| db < FIRST_STAGED)
}

/// Gives up on a queue's entry that leads to damage, so that it does not stop all sweeping.
fn drop_if_damaged<T: Default>(
    txn: &mut Txn,
    entry: &Key,
    work: impl FnOnce(&mut Txn) -> Result<T>,
) -> Result<T> {
    txn.savepoint();
    match work(txn) {
        Err(error @ Error::Corrupt(_)) => {
            tracing::error!("not sweeping \"{}\": {error}", entry.escape_ascii());
            txn.roll_back();
            txn.records.delete(entry.clone(), 0).map(|()| T::default())
        }
        result => result,
    }
}

#[cfg(test)]
mod tests;
