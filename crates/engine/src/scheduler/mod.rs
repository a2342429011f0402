//! Which tasks run together, on which worker, and when. Events go in and actions come out; there is
//! no thread and no clock, so seeded tests can explore the interleavings.
//!
//! Running groups have disjoint keys. Tasks start in order of arrival, and one that has to wait
//! *reserves* its keys, so that later tasks cannot take them in turn for ever. There is one exception:
//! while a task waits for older work that may take long, quick tasks may pass it. Otherwise a slow
//! script would hold up keys that it does not use. Older work runs out, so nothing starves.
//!
//! A store with regions commits most cheaply what stays in one of them. So while there are workers
//! enough, each region's tasks form a group of their own, and gather while its last group runs.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use crate::NameHash;

/// The lowest idle worker is woken first, so few numbers are in use unless the load needs more.
pub type WorkerId = usize;
pub type RegionId = u64;

/// A group may grow to this many times the usual cost with tasks that share its keys, since those
/// could not run beside it anyway.
const MAX_GROUP_GROWTH: u64 = 16;
/// Another worker is woken only for work that costs at least the usual cost divided by this.
const PARALLEL_SHARE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskClass {
    /// Quick. It shares a group, and so a commit, with others.
    Shared,
    /// Quick, but in a group of its own, since it may have to wait for a lock.
    Separate,
    /// It may take long, so it gets a worker that quick tasks do not count on.
    Slow,
    /// Background work, which has workers of its own too.
    Job,
}

pub struct Task<T> {
    pub class: TaskClass,
    pub keys: Vec<NameHash>,
    /// The one region that it is expected to touch, if there is one.
    pub region: Option<RegionId>,
    /// A guess at its work, in microseconds.
    pub cost: u64,
    pub payload: T,
}

/// How many groups of each kind may run at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Up to this many quick groups start as soon as there is work.
    pub eager: usize,
    /// Up to this many start if there is enough work to share out.
    pub quick: usize,
    pub slow: usize,
    pub jobs: usize,
    /// Quick groups that have yielded their places, as they wait for a lock or for the store.
    pub yielded: usize,
    /// The cost at which a group is large enough to leave the rest to other workers.
    pub group_cost: u64,
}

impl Limits {
    pub fn workers(&self) -> usize {
        self.quick + self.slow + self.jobs + self.yielded
    }
}

/// What a running group counts as.
#[derive(Clone, Copy, PartialEq, Eq)]
enum GroupKind {
    Quick,
    Slow,
    Job,
    Yielded,
}

struct Running {
    pool: GroupKind,
    takes_more: bool,
    /// The region that it was formed for.
    region: Option<RegionId>,
    keys: Vec<NameHash>,
    cost: u64,
    /// The arrival number of its first task.
    arrival: u64,
}

enum Status {
    Asleep,
    /// It has been woken, and will poll.
    Awake,
    Running(Running),
}

/// What the caller is to do after a poll.
pub struct Poll<T> {
    /// The tasks that the worker is to run. If there are none, it is to sleep until it is woken.
    pub group: Vec<T>,
    pub wake: Option<WorkerId>,
}

/// Mistakes that the tests plant, to show that they would be caught.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    NoWakeAfterPoll,
    NoReservations,
}

pub struct Scheduler<T> {
    limits: Limits,
    /// The tasks that wait, with their arrival numbers. Each has a client or a job waiting for it, which bounds them.
    waiting: VecDeque<(u64, Task<T>)>,
    arrivals: u64,
    /// The total cost of the waiting tasks that are quick.
    waiting_cost: u64,
    /// How many of the waiting tasks have a region.
    waiting_in_regions: usize,
    /// The status of each worker that has ever been woken.
    workers: Vec<Status>,
    owners: HashMap<NameHash, WorkerId>,
    #[cfg(test)]
    fault: Option<Fault>,
}

impl TaskClass {
    fn pool(self) -> GroupKind {
        match self {
            Self::Shared | Self::Separate => GroupKind::Quick,
            Self::Slow => GroupKind::Slow,
            Self::Job => GroupKind::Job,
        }
    }
}

impl<T> Task<T> {
    fn quick_cost(&self) -> u64 {
        if self.class.pool() == GroupKind::Quick { self.cost } else { 0 }
    }
}

impl<T> Scheduler<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            waiting: VecDeque::new(),
            arrivals: 0,
            waiting_cost: 0,
            waiting_in_regions: 0,
            workers: Vec::new(),
            owners: HashMap::default(),
            #[cfg(test)]
            fault: None,
        }
    }

    /// A task has arrived. Returns the worker to wake.
    #[must_use]
    pub fn submit(&mut self, mut task: Task<T>) -> Option<WorkerId> {
        task.region = task.region.filter(|_| task.class == TaskClass::Shared);
        self.waiting_in_regions += usize::from(task.region.is_some());
        self.arrivals += 1;
        self.waiting_cost += task.quick_cost();
        // Whoever is in its way polls when done, so a task that cannot start wakes nobody.
        let has_room = task.region.is_some_and(|region| self.has_room_for(region))
            || self.room(task.class.pool()) > 0;
        let may_start = has_room && task.keys.iter().all(|key| !self.owners.contains_key(key));
        self.waiting.push_back((self.arrivals, task));
        if may_start { self.wake() } else { None }
    }

    /// A worker has finished its group, and will poll. Returns whether the group was small.
    pub fn finish(&mut self, worker: WorkerId) -> bool {
        let before = std::mem::replace(&mut self.workers[worker], Status::Awake);
        let Status::Running(finished) = before else { return false };
        finished.keys.iter().for_each(|key| _ = self.owners.remove(key));
        finished.cost < self.small_cost()
    }

    /// A worker has woken up, or has finished its group.
    pub fn poll(&mut self, worker: WorkerId) -> Poll<T> {
        self.finish(worker);
        self.workers[worker] = Status::Asleep;
        let chosen = self.choose_group();
        let Some(&first) = chosen.first() else { return Poll { group: Vec::new(), wake: None } };
        let (arrival, Task { class, region, .. }) = self.waiting[first];
        let region = region.filter(|_| self.groups_by_region());
        self.workers[worker] = Status::Running(Running {
            pool: class.pool(),
            takes_more: class == TaskClass::Shared,
            region,
            keys: Vec::new(),
            cost: 0,
            arrival,
        });
        let group = self.start(worker, &chosen);
        let wake = if self.has(Fault::NoWakeAfterPoll) { None } else { self.wake_if_useful() };
        Poll { group, wake }
    }

    /// A group has to run again. It takes in the tasks that wait only for its keys, so that front
    /// ends which take turns at a hot key make the most of each turn.
    pub fn top_up(&mut self, worker: WorkerId) -> Poll<T> {
        let Status::Running(Running { takes_more: true, mut cost, .. }) = self.workers[worker]
        else {
            return Poll { group: Vec::new(), wake: None };
        };
        let (mut chosen, mut reserved) = (Vec::new(), HashSet::<NameHash>::default());
        for (index, (_, task)) in self.waiting.iter().enumerate() {
            let is_ours = |key| self.owners.get(key) == Some(&worker) && !reserved.contains(key);
            let fits = task.class == TaskClass::Shared && cost < self.max_group_cost();
            if fits && !task.keys.is_empty() && task.keys.iter().all(is_ours) {
                chosen.push(index);
                cost += task.cost;
            } else {
                reserved.extend(&task.keys);
            }
        }
        Poll { group: self.start(worker, &chosen), wake: self.wake_if_useful() }
    }

    /// A group is about to wait, for the store or for locks on `keys`. It takes those keys, and lets
    /// another group have its place among the quick ones meanwhile.
    #[must_use]
    pub fn yield_place(&mut self, worker: WorkerId, keys: &[NameHash]) -> Option<WorkerId> {
        let has_room = self.room(GroupKind::Yielded) > 0;
        self.take_keys(worker, keys);
        if let Status::Running(running) = &mut self.workers[worker]
            && running.pool == GroupKind::Quick
            && has_room
        {
            running.pool = GroupKind::Yielded;
        }
        self.wake_if_useful()
    }

    /// An awake worker will not poll: its thread could not be started, or there is nothing to do.
    pub fn cancel_wake(&mut self, worker: WorkerId) {
        self.workers[worker] = Status::Asleep;
    }

    pub fn has_backlog(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The cost of the waiting tasks, if there are some and they would all go into one small group.
    pub fn small_backlog_cost(&self) -> Option<u64> {
        let is_small = !self.waiting.is_empty()
            && self.waiting_cost < self.small_cost()
            && self.waiting.iter().all(|(_, task)| task.class == TaskClass::Shared);
        is_small.then_some(self.waiting_cost)
    }

    /// The keys of the slow tasks that are running.
    pub fn slow_keys(&self) -> HashSet<NameHash> {
        self.running(GroupKind::Slow).flat_map(|running| &running.keys).copied().collect()
    }

    #[cfg(test)]
    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    #[cfg(not(test))]
    fn has(&self, _: Fault) -> bool {
        false
    }

    /// Work that costs less is not worth another thread.
    fn small_cost(&self) -> u64 {
        self.limits.group_cost / PARALLEL_SHARE
    }

    fn max_group_cost(&self) -> u64 {
        self.limits.group_cost * MAX_GROUP_GROWTH
    }

    fn running(&self, pool: GroupKind) -> impl Iterator<Item = &Running> {
        self.workers.iter().filter_map(move |status| match status {
            Status::Running(running) if running.pool == pool => Some(running),
            _ => None,
        })
    }

    /// How many more groups of a kind may start now, other than for one region.
    fn room(&self, pool: GroupKind) -> usize {
        let limit = match pool {
            GroupKind::Slow => self.limits.slow,
            GroupKind::Job => self.limits.jobs,
            GroupKind::Yielded => self.limits.yielded,
            GroupKind::Quick => self.limits.quick,
        };
        let room = limit.saturating_sub(self.running(pool).count());
        let mixed = || self.running(pool).filter(|running| running.region.is_none());
        // A little work is better off waiting for a small group to end, and gathering meanwhile.
        let should_gather = pool == GroupKind::Quick
            && self.waiting_cost < self.small_cost()
            && mixed().any(|running| running.cost < self.small_cost());
        if should_gather {
            room.min(self.limits.eager.saturating_sub(mixed().count()))
        } else {
            room
        }
    }

    /// Whether a group for this region may start now. Beyond the eager ones, a region has one at a time.
    fn has_room_for(&self, region: RegionId) -> bool {
        let running = self.running(GroupKind::Quick).count();
        running < self.limits.quick && (running < self.limits.eager || !self.is_busy(region))
    }

    fn is_busy(&self, region: RegionId) -> bool {
        self.running(GroupKind::Quick).any(|running| running.region == Some(region))
    }

    /// Whether one round of all workers would serve each region that has tasks waiting and no group
    /// running. With more regions than that, groups for single regions would be tiny and wait long.
    fn groups_by_region(&self) -> bool {
        if self.waiting_in_regions == 0 {
            return false;
        }
        let mut regions: HashSet<_> = self.waiting.iter().filter_map(|(_, it)| it.region).collect();
        for region in self.running(GroupKind::Quick).filter_map(|running| running.region) {
            regions.remove(&region);
        }
        regions.len() <= self.limits.quick
    }

    /// One worker is woken at a time. If it leaves work behind, it wakes the next.
    fn wake(&mut self) -> Option<WorkerId> {
        if self.workers.iter().any(|status| matches!(status, Status::Awake)) {
            return None;
        }
        let asleep = self.workers.iter().position(|status| matches!(status, Status::Asleep));
        let worker = asleep.unwrap_or_else(|| {
            self.workers.push(Status::Asleep);
            self.workers.len() - 1
        });
        debug_assert!(worker < self.limits.workers());
        self.workers[worker] = Status::Awake;
        Some(worker)
    }

    fn wake_if_useful(&mut self) -> Option<WorkerId> {
        if self.choose_group().is_empty() { None } else { self.wake() }
    }

    /// Whether a task waits for a group that is older than it, and may take long.
    fn is_behind_long_work(&self, arrival: u64, task: &Task<T>) -> bool {
        let mut owners = task.keys.iter().filter_map(|key| self.owners.get(key));
        owners.any(|owner| {
            matches!(&self.workers[*owner], Status::Running(running)
                if matches!(running.pool, GroupKind::Slow | GroupKind::Yielded) && running.arrival < arrival)
        })
    }

    /// The places in the queue of the tasks that a free worker would run now.
    fn choose_group(&self) -> Vec<usize> {
        let mut room =
            [GroupKind::Quick, GroupKind::Slow, GroupKind::Job].map(|pool| self.room(pool));
        let fair_share = self.waiting_cost / self.limits.quick as u64;
        let enough = fair_share.clamp(self.limits.group_cost, self.max_group_cost());
        let (mut chosen, mut cost) = (Vec::new(), 0);
        let (by_region, mut own_region) = (self.groups_by_region(), None);
        let mut own_keys = HashSet::<NameHash>::default();
        let mut reserved = HashSet::<NameHash>::default();
        // Slow tasks never pass, since they could hold these keys for long in their turn.
        let mut reserved_against_slow = HashSet::<NameHash>::default();
        for (index, (arrival, task)) in self.waiting.iter().enumerate() {
            let Task { class, keys, .. } = task;
            let room = &mut room[class.pool() as usize];
            let is_free =
                keys.iter().all(|key| !self.owners.contains_key(key) && !reserved.contains(key));
            let waits_for_slow = *class == TaskClass::Slow
                && (*room == 0 || keys.iter().any(|key| reserved_against_slow.contains(key)));
            if waits_for_slow || (!is_free && self.is_behind_long_work(*arrival, task)) {
                reserved_against_slow.extend(keys);
                continue;
            }
            if cost >= enough && own_keys.is_empty() {
                let members = chosen.iter().map(|index: &usize| &self.waiting[*index].1);
                own_keys.extend(members.flat_map(|member| &member.keys));
            }
            let region = task.region.filter(|_| by_region);
            let fits = match (chosen.is_empty(), class) {
                (true, _) => region.map_or(*room > 0, |region| self.has_room_for(region)),
                (false, _) if region != own_region => false,
                (false, TaskClass::Shared) if cost < enough => true,
                (false, TaskClass::Shared) => {
                    cost < self.max_group_cost() && keys.iter().any(|key| own_keys.contains(key))
                }
                (false, _) => false,
            };
            if is_free && fits {
                chosen.push(index);
                (cost, own_region) = (cost + task.cost, region);
                if *class != TaskClass::Shared {
                    break;
                }
            } else if !self.has(Fault::NoReservations) {
                reserved.extend(keys);
                // A slow task also reserves a worker, or younger ones could take them all in turn.
                *room -= usize::from(*class == TaskClass::Slow);
            }
        }
        chosen
    }

    /// Moves tasks from the queue into a worker's group.
    fn start(&mut self, worker: WorkerId, chosen: &[usize]) -> Vec<T> {
        let mut group = Vec::with_capacity(chosen.len());
        for index in chosen {
            let Some((_, task)) = self.waiting.remove(index - group.len()) else { continue };
            self.waiting_cost -= task.quick_cost();
            self.waiting_in_regions -= usize::from(task.region.is_some());
            self.take_keys(worker, &task.keys);
            if let Status::Running(running) = &mut self.workers[worker] {
                running.cost += task.cost;
            }
            group.push(task.payload);
        }
        group
    }

    /// A key that another group has stays that group's.
    fn take_keys(&mut self, worker: WorkerId, keys: &[NameHash]) {
        let Status::Running(running) = &mut self.workers[worker] else { return };
        for key in keys {
            self.owners.entry(*key).or_insert_with(|| {
                running.keys.push(*key);
                worker
            });
        }
    }
}
