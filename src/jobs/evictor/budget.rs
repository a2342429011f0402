//! How much one front end has to evict, and when its writes wait or are refused. It has no clock and
//! reads nothing.
//!
//! Each front end evicts as much as its own clients add, so eviction keeps pace with any number of them
//! and they need not talk. What a measurement finds beyond the limit is shared out evenly.

use rutile_commands::limit::Bounds;

/// Eviction goes this share below the limit, within a bound, so that not every write needs a commit of
/// the evictor's too.
const MARGIN_PARTS: i64 = 200;
const MAX_MARGIN_BYTES: i64 = 1 << 20;
/// Writes wait once they are this share of the limit ahead of the evictor.
const SLACK_PARTS: i64 = 50;
/// A higher limit counts as this, which no data reaches and to which sizes can be added.
const MAX_LIMIT: u64 = 1 << 60;

/// What a measurement has found.
#[derive(Clone, Copy)]
pub struct Measurement {
    pub limit: u64,
    pub bytes: i64,
    /// This front end's growth at that moment.
    pub growth: i64,
    pub front_ends: usize,
    pub evicts: bool,
    pub has_evictable_keys: bool,
}

#[derive(Clone, Copy)]
pub struct Budget {
    limit: i64,
    /// The size that was measured, less the growth.
    base: i64,
    /// The growth at which the data is at its limit, if no other front end has changed it.
    full_at: i64,
    /// The growth beyond which this front end evicts.
    evicts_from: i64,
    /// The growth at which other front ends, if they grow alike, may have used up much of the room.
    doubtful_from: i64,
    /// The excess that this front end's clients have not caused, as after the limit was lowered. They do
    /// not wait for it.
    backlog: i64,
    evicts: bool,
    refuses: bool,
}

impl Budget {
    pub fn new(found: Measurement, earlier: Option<Self>) -> Self {
        let (limit, front_ends) = (found.limit.min(MAX_LIMIT) as i64, found.front_ends as i64);
        let base = found.bytes.min(MAX_LIMIT as i64) - found.growth;
        // A commit that is in the snapshot and not yet in the growth counts twice. So where no other
        // front end can explain a rise, no key is evicted for it until a second measurement agrees.
        let doubted = earlier.filter(|_| found.evicts && front_ends == 1);
        let room = limit - doubted.map_or(base, |old| old.base.min(base)) - found.growth;
        let share = if room < 0 { room.div_euclid(front_ends) } else { room };
        let own_excess = earlier.map_or(0, |old| (old.excess(found.growth) - old.backlog).max(0));
        Self {
            limit,
            base,
            full_at: found.growth + room,
            evicts_from: found.growth + share,
            doubtful_from: match front_ends {
                1 => i64::MAX,
                _ => found.growth + (room / (2 * front_ends)).max(limit / SLACK_PARTS),
            },
            backlog: (-share - own_excess).max(0),
            evicts: found.evicts,
            // An empty database is no reason to refuse: what fills it may well be evictable.
            refuses: !found.evicts || (room < 0 && !found.has_evictable_keys),
        }
    }

    fn excess(&self, growth: i64) -> i64 {
        if self.evicts { (growth - self.evicts_from).max(0) } else { 0 }
    }

    pub fn is_over_limit(&self, growth: i64) -> bool {
        growth > self.full_at
    }

    pub fn needs_measuring(&self, growth: i64) -> bool {
        growth > self.doubtful_from
    }

    /// The bytes to evict now.
    pub fn goal(&self, growth: i64) -> u64 {
        match self.excess(growth) {
            0 => 0,
            excess => (excess + (self.limit / MARGIN_PARTS).min(MAX_MARGIN_BYTES)) as u64,
        }
    }

    /// Hears that keys have been evicted, which has brought the growth down to this.
    pub fn note_eviction(&mut self, growth: i64) {
        self.backlog = self.backlog.min(self.excess(growth));
        self.refuses = !self.evicts;
    }

    pub fn bounds(&self) -> Bounds {
        let when = |holds: bool, growth: i64| if holds { growth } else { i64::MAX };
        let slack = self.backlog + self.limit / SLACK_PARTS;
        Bounds {
            wakes_evictor: when(self.evicts, self.evicts_from).min(self.doubtful_from),
            delays_writes: when(!self.refuses, self.evicts_from.min(self.doubtful_from) + slack),
            refuses_writes: when(self.refuses, self.full_at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: i64 = 10_000;

    fn found(bytes: i64, growth: i64, front_ends: usize) -> Measurement {
        Measurement {
            limit: LIMIT as u64,
            bytes,
            growth,
            front_ends,
            evicts: true,
            has_evictable_keys: true,
        }
    }

    #[test]
    fn a_front_end_evicts_its_share_of_an_excess_and_all_that_it_adds() {
        let budget = Budget::new(found(LIMIT + 3000, 0, 3), None);
        assert_eq!([0, 500, -1000].map(|growth| budget.goal(growth)), [1050, 1550, 0]);
    }

    #[test]
    fn writes_wait_only_for_what_they_have_added() {
        let mut budget = Budget::new(found(3 * LIMIT, 0, 1), None);
        assert_eq!(budget.bounds().delays_writes, 200);
        budget.note_eviction(-5000);
        assert_eq!(budget.bounds().delays_writes, -4800);
        // Measuring again does not forgive what clients have added since.
        let budget = Budget::new(found(3 * LIMIT - 4000, -4000, 1), Some(budget));
        assert_eq!(budget.bounds().delays_writes, -4800);
    }

    #[test]
    fn beside_other_front_ends_writes_wait_for_an_overdue_measurement() {
        let delays_from =
            |front_ends| Budget::new(found(2000, 0, front_ends), None).bounds().delays_writes;
        assert_eq!([1, 2].map(delays_from), [8200, 2200]);
    }

    #[test]
    fn a_commit_that_overlaps_a_measurement_is_not_evicted_for_twice() {
        let overlapped = Budget::new(found(8000, 0, 1), Some(Budget::new(found(4000, 0, 1), None)));
        assert_eq!(overlapped.goal(4000), 0);
        // A rise that lasts, as after an import, is believed.
        assert_eq!(Budget::new(found(12_000, 4000, 1), Some(overlapped)).goal(4000), 2050);
    }

    #[test]
    fn writes_are_refused_only_when_nothing_can_be_evicted() {
        let refuses_from = |found| Budget::new(found, None).bounds().refuses_writes;
        assert_eq!(refuses_from(Measurement { evicts: false, ..found(4000, 7, 2) }), 6007);
        let nothing = |bytes| Measurement { has_evictable_keys: false, ..found(bytes, 0, 1) };
        assert_eq!([0, LIMIT + 1].map(nothing).map(refuses_from), [i64::MAX, -1]);
    }
}
