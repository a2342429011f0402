//! Sweeping the queues in the slots of spread keyspaces.
//!
//! There are too many to poll. But each front end has its own, and knows what it has added to them,
//! so it keeps in memory when each is next due. A *search* of every slot finds the queues that it
//! has not heard of: those of an earlier run, of an import, or of a front end that is gone.

use foldhash::HashMap;
use rutile_kv::Key;
use rutile_txn::Result;

use super::{BEHIND_MS, SweepStep, has_expiry};
use crate::encoding::layout::{
    self, EXPIRY_TAG, GARBAGE_TAG, Home, Keyspace, QueueOwner, SlotQueue,
};
use crate::encoding::slot::{SLOTS, Slot};
use crate::keyspace::caches::Queued;
use crate::keyspace::txn::Txn;

/// How many queues one look reads, all in one round trip, and how many entries of all of them.
const QUEUES_PER_LOOK: usize = 256;
const ENTRIES_PER_LOOK: usize = 2048;
/// How many slots one look searches, and how many entries it reads of each at a time.
const SLOTS_PER_LOOK: Slot = 256;
const ENTRIES_PER_PROBE: usize = 8;
/// A commit whose outcome was unknown may land after its queue was read. A search this often finds it.
const SEARCH_INTERVAL_MS: u64 = 3_600_000;

/// What a front end is to sweep. By default it is the only one.
#[derive(Clone)]
pub struct Duty {
    pub node_id: u32,
    /// It sweeps the root too, and the queues of front ends that are gone.
    pub runs_jobs: bool,
    /// The node ids of the other live front ends.
    pub others: Vec<u32>,
}

impl Default for Duty {
    fn default() -> Self {
        Self { node_id: 0, runs_jobs: true, others: Vec::new() }
    }
}

impl Duty {
    fn includes(&self, owner: QueueOwner) -> bool {
        let is_of = |node_id: &u32| *node_id as QueueOwner == owner;
        is_of(&self.node_id) || self.runs_jobs && !self.others.iter().any(is_of)
    }
}

#[derive(Clone, Copy)]
struct Visit {
    /// No entry is earlier. Reading from here steps over none that have been deleted.
    from: u64,
    /// When the queue is to be read.
    at: u64,
}

#[derive(Clone, Default)]
pub(super) struct SlotQueues {
    duty: Duty,
    /// The queues that may have entries: at most two for each owner in each slot.
    visits: HashMap<SlotQueue, Visit>,
    /// The keyspaces that remain to be searched, each with its next slot.
    unsearched: Vec<(Keyspace, Slot)>,
    /// When the last search began, and the catalog's count of imports then.
    searched: Option<(u64, u64)>,
}

impl SlotQueues {
    pub fn duty(&self) -> &Duty {
        &self.duty
    }

    pub fn update(&mut self, queued: Queued, duty: Duty) {
        queued.0.into_iter().for_each(|(queue, time)| self.note(queue, time));
        if (0..=QueueOwner::MAX).any(|owner| duty.includes(owner) && !self.duty.includes(owner)) {
            self.searched = None;
        }
        self.duty = duty;
    }

    fn note(&mut self, queue: SlotQueue, time: u64) {
        // Garbage is due at once, even if the clock has since been set back.
        let at = if queue.tag == GARBAGE_TAG { 0 } else { time };
        let visit = self.visits.entry(queue).or_insert(Visit { from: time, at });
        *visit = Visit { from: visit.from.min(time), at: visit.at.min(at) };
    }

    /// Adds what is due to `step`.
    pub fn look(&mut self, txn: &mut Txn, step: &mut SweepStep) -> Result<()> {
        self.search(txn)?;
        step.is_searching = !self.unsearched.is_empty();
        self.visits.retain(|queue, _| txn.catalog().is_spread(queue.home.keyspace()));
        let now = txn.now_ms();
        let due = self.visits.iter().filter(|(queue, visit)| {
            queue.tag == GARBAGE_TAG || visit.from < now && has_expiry(txn, queue.home.keyspace())
        });
        let mut due: Vec<_> = due.map(|(queue, visit)| (visit.at, *queue, visit.from)).collect();
        if due.len() > QUEUES_PER_LOOK {
            due.select_nth_unstable(QUEUES_PER_LOOK);
            due.truncate(QUEUES_PER_LOOK);
            step.is_full = true;
        }
        let limit = ENTRIES_PER_LOOK / due.len().max(2);
        let range = |queue: SlotQueue, from| {
            let prefix = queue.prefix();
            (layout::timed(&prefix, from, b""), layout::end_of(&prefix))
        };
        let ranges = due.iter().map(|(_, queue, from)| range(*queue, *from)).collect();
        txn.records.prefetch_scans(ranges, limit)?;
        for (_, queue, from) in due {
            let (start, end) = range(queue, from);
            let entries = txn.records.scan(&start, &end, limit)?;
            self.take_due(queue, entries.into_iter().map(|(key, _)| key), (now, limit), step);
        }
        Ok(())
    }

    /// Adds the due ones among a queue's first `limit` entries to `step`, and plans the next visit.
    fn take_due(
        &mut self,
        queue: SlotQueue,
        entries: impl Iterator<Item = Key>,
        (now, limit): (u64, usize),
        step: &mut SweepStep,
    ) {
        self.visits.remove(&queue);
        for (index, entry) in entries.enumerate() {
            // `rutile check` reports an entry that is malformed.
            let Ok((_, time, subject)) = layout::split_entry(&entry) else { continue };
            // The step may leave some entries undone, so the queue is read again, after the others.
            let visit = self.visits.entry(queue).or_insert(Visit { from: time, at: time.max(now) });
            match queue.tag {
                GARBAGE_TAG => step.garbage.push(entry),
                _ if time < now => step.expiries.push((entry.clone(), subject.into())),
                _ => return,
            }
            step.backlog_ms = step.backlog_ms.max(now.saturating_sub(time));
            if index + 1 == limit {
                // It has more that is due, and keeps its place.
                (visit.at, step.is_full) = (time, true);
            }
            let is_late = step.is_full && time.saturating_add(BEHIND_MS) < now;
            step.is_behind |= is_late;
            step.is_expiry_behind |= is_late && queue.tag == EXPIRY_TAG;
        }
    }

    /// Searches the next few slots, if a search is under way or due.
    fn search(&mut self, txn: &mut Txn) -> Result<()> {
        let (catalog, now) = (txn.catalog(), txn.now_ms());
        let is_recent = |(at, imports): (u64, u64)| {
            imports == catalog.imports && at.abs_diff(now) < SEARCH_INTERVAL_MS
        };
        if !self.searched.is_some_and(is_recent) {
            self.searched = Some((now, catalog.imports));
            self.unsearched = catalog.spread_keyspaces().map(|keyspace| (keyspace, 0)).collect();
        }
        self.unsearched.retain(|(keyspace, _)| catalog.is_spread(*keyspace));
        let Some((keyspace, first)) = self.unsearched.pop() else { return Ok(()) };
        let slots = first..SLOTS.min(first + SLOTS_PER_LOOK);
        self.unsearched.extend((slots.end < SLOTS).then_some((keyspace, slots.end)));
        let homes = slots.map(|slot| Home::new(keyspace, slot));
        let ranges = homes.map(|home| (home.key(EXPIRY_TAG), home.key(GARBAGE_TAG + 1)));
        txn.records.prefetch_scans(ranges.clone().collect(), ENTRIES_PER_PROBE)?;
        for (start, end) in ranges {
            let mut next = Some(start);
            while let Some(start) = next.take() {
                let entries = txn.records.scan(&start, &end, ENTRIES_PER_PROBE)?;
                for (entry, _) in &entries {
                    let Ok((Some(queue), time, _)) = layout::split_entry(entry) else { continue };
                    if self.duty.includes(queue.owner) {
                        self.note(queue, time);
                    }
                    next = (entries.len() == ENTRIES_PER_PROBE)
                        .then(|| layout::end_of(&queue.prefix()));
                }
            }
        }
        Ok(())
    }
}
