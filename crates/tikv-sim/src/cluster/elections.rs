//! Who leads each region, as stores go and come.
//!
//! An election has no timer. It has a time at which it is due, and is ended by whoever looks at the
//! cluster next.

use std::time::{Duration, Instant};

use super::Cluster;

/// Longer than any test, and short enough to add to a time.
pub const MAX_ELECTION_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

/// The state of a region that has lost its leader.
#[derive(Clone, Copy)]
pub enum Election {
    /// It does not begin until a follower is asked for something.
    Hibernating,
    /// It ends at this time, if most stores are alive then.
    Due(Instant),
}

impl Cluster {
    /// The stores that could lead, which is none without a majority.
    fn candidates(&self) -> Vec<u64> {
        let voters = (1..).zip(&self.stores).filter(|(id, _)| !self.regions.learners.contains(id));
        let alive: Vec<_> = voters.clone().filter(|(_, it)| it.alive).map(|(id, _)| id).collect();
        if alive.len() * 2 > voters.count() { alive } else { Vec::new() }
    }

    fn install_leader(&mut self, region_id: u64, store: u64) {
        let region = self.regions.get_mut(region_id);
        region.leader = store;
        region.election = None;
        region.max_ts_synced = false;
        self.engine.lose_pessimistic_locks(&region.span);
    }

    /// Hands a region to the next live store in turn, and returns that store.
    pub fn move_leader(&mut self, region_id: u64) -> Option<u64> {
        let (candidates, leader) = (self.candidates(), self.regions.get(region_id).leader);
        let next = *candidates.iter().find(|&&store| store > leader).or(candidates.first())?;
        self.install_leader(region_id, next);
        Some(next)
    }

    /// Hands a region to the live store that leads the fewest, as PD does in time.
    pub(super) fn balance(&mut self, region_id: u64) {
        let counts = self.regions.leader_counts();
        let count = |store: &u64| counts.get(store).copied().unwrap_or(0);
        if let Some(store) = self.candidates().into_iter().min_by_key(count)
            && count(&store) + 1 < count(&self.regions.get(region_id).leader)
        {
            self.install_leader(region_id, store);
        }
    }

    pub fn make_learner(&mut self, store: u64) {
        self.regions.learners.insert(store);
        for id in self.regions.ids() {
            if self.regions.get(id).leader == store {
                self.move_leader(id);
            }
        }
    }

    /// Marks a store dead or alive. One that comes back leads the regions that still wait for it.
    pub fn set_alive(&mut self, store: u64, alive: bool) {
        let had_majority = !self.candidates().is_empty();
        self.store(store).alive = alive;
        let candidates = self.candidates();
        for id in self.regions.ids() {
            let region = self.regions.get_mut(id);
            match (candidates.contains(&region.leader), region.election) {
                (true, None) => {}
                (true, Some(_)) if region.leader == store => self.install_leader(id, store),
                (false, None) if self.hibernate => region.election = Some(Election::Hibernating),
                (false, None) => self.begin_election(id),
                (_, Some(Election::Due(_))) if !had_majority => self.begin_election(id),
                (_, Some(_)) => {}
            }
        }
    }

    /// A request for the region has reached `store`, which does not lead it.
    pub(super) fn wake(&mut self, region_id: u64, store: u64) {
        let is_hibernating =
            matches!(self.regions.get(region_id).election, Some(Election::Hibernating));
        if is_hibernating && !self.regions.learners.contains(&store) {
            self.begin_election(region_id);
        }
    }

    fn begin_election(&mut self, region_id: u64) {
        let due = Instant::now() + self.election_delay;
        self.regions.get_mut(region_id).election = Some(Election::Due(due));
        self.next_election.get_or_insert(due);
    }

    /// Ends all elections that have begun.
    pub fn end_elections(&mut self) {
        self.end_elections_due_by(Instant::now() + self.election_delay);
    }

    pub fn end_due_elections(&mut self) {
        if self.next_election.is_some_and(|due| due <= Instant::now()) {
            self.end_elections_due_by(Instant::now());
        }
    }

    fn end_elections_due_by(&mut self, time: Instant) {
        self.next_election = None;
        for id in self.regions.ids() {
            let Some(Election::Due(due)) = self.regions.get(id).election else { continue };
            if due <= time {
                self.move_leader(id);
            } else if self.next_election.is_none_or(|next| due < next) {
                self.next_election = Some(due);
            }
        }
    }
}
