//! Scripted cases, and a seeded simulation of clients and workers that act in any order.

use std::collections::BTreeMap;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const SEEDS: u64 = 150;
const STEPS: usize = 3000;
const CLIENTS: usize = 30;
const KEYS: NameHash = 16;
/// A task counts as starved once this many that arrived after it have finished.
const MAX_OVERTAKERS: usize = 150;

fn limits(eager: usize, quick: usize) -> Limits {
    Limits { eager, quick, slow: 2, jobs: 1, yielded: 2, group_cost: 100 }
}

/// A task's arrival, and its keys.
type Payload = (usize, Vec<NameHash>);

struct Simulation {
    scheduler: Scheduler<Payload>,
    rng: SmallRng,
    woken: Vec<WorkerId>,
    running: BTreeMap<WorkerId, Vec<Payload>>,
    /// For each task that has not finished, how many later ones have.
    overtakers: BTreeMap<usize, usize>,
    arrivals: usize,
    regions: RegionId,
}

impl Simulation {
    fn submit(&mut self) {
        let classes = [TaskClass::Separate, TaskClass::Slow, TaskClass::Job];
        let class = *classes.get(self.rng.random_range(0..12)).unwrap_or(&TaskClass::Shared);
        // A few tasks want all keys, and those are the ones that would starve.
        let keys = match self.rng.random_range(0..40) {
            0 => Vec::from_iter(0..KEYS),
            n => Vec::from_iter((0..n % 3).map(|_| self.rng.random_range(0..KEYS))),
        };
        self.arrivals += 1;
        self.overtakers.insert(self.arrivals, 0);
        let (cost, payload) = (self.rng.random_range(1..60), (self.arrivals, keys.clone()));
        let region = (self.regions > 0 && self.rng.random_bool(0.8))
            .then(|| self.rng.random_range(0..self.regions));
        self.woken.extend(self.scheduler.submit(Task { class, keys, region, cost, payload }));
    }

    fn take(&mut self, worker: WorkerId, Poll { group, wake }: Poll<Payload>) {
        self.woken.extend(wake);
        if !group.is_empty() {
            self.running.entry(worker).or_default().extend(group);
        }
    }

    fn step(&mut self, takes_arrivals: bool) {
        let running = self.running.keys().nth(self.rng.random_range(0..6)).copied();
        match (self.rng.random_range(0..10), running) {
            (0..4, _) if takes_arrivals && self.overtakers.len() < CLIENTS => self.submit(),
            (4..6, _) => {
                let Some(worker) = self.woken.pop() else { return };
                let poll = self.scheduler.poll(worker);
                self.take(worker, poll);
            }
            (6..9, Some(worker)) => {
                for (finished, _) in self.running.remove(&worker).unwrap() {
                    self.overtakers.remove(&finished);
                    self.overtakers.range_mut(..finished).for_each(|(_, count)| *count += 1);
                }
                let poll = self.scheduler.poll(worker);
                self.take(worker, poll);
            }
            (9, Some(worker)) if self.rng.random() => {
                self.woken.extend(self.scheduler.yield_place(worker, &[]));
            }
            (9, Some(worker)) => {
                let poll = self.scheduler.top_up(worker);
                self.take(worker, poll);
            }
            _ => {}
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        let mut owners = BTreeMap::new();
        for (worker, group) in &self.running {
            let mut keys = group.iter().flat_map(|(_, keys)| keys);
            if keys.any(|key| *owners.entry(key).or_insert(worker) != worker) {
                return Err("two groups share a key");
            }
        }
        // Work may wait for a quick group, which ends soon, but not for one that may take long.
        let will_poll =
            !self.woken.is_empty() || self.scheduler.running(GroupKind::Quick).count() > 0;
        if !will_poll && !self.scheduler.choose_group().is_empty() {
            return Err("a wake-up was lost");
        }
        if self.woken.is_empty() && self.running.is_empty() && !self.overtakers.is_empty() {
            return Err("tasks wait, and nothing runs");
        }
        match self.overtakers.values().any(|count| *count > MAX_OVERTAKERS) {
            true => Err("a task starves"),
            false => Ok(()),
        }
    }
}

/// The first seed that goes wrong, and how.
fn explore(fault: Option<Fault>) -> Option<(u64, &'static str)> {
    (0..SEEDS).find_map(|seed| {
        let (eager, quick) = [(1, 1), (1, 2), (1, 8), (8, 8)][seed as usize % 4];
        let mut simulation = Simulation {
            scheduler: Scheduler { fault, ..Scheduler::new(limits(eager, quick)) },
            rng: SmallRng::seed_from_u64(seed),
            woken: Vec::new(),
            running: BTreeMap::new(),
            overtakers: BTreeMap::new(),
            arrivals: 0,
            regions: [0, 3, 20][seed as usize % 3],
        };
        let mut steps = 0;
        while steps < STEPS || !simulation.overtakers.is_empty() {
            simulation.step(steps < STEPS);
            if let Err(problem) = simulation.check() {
                return Some((seed, problem));
            }
            steps += 1;
        }
        None
    })
}

#[test]
fn every_task_finishes_in_its_turn() {
    assert_eq!(explore(None), None);
}

#[test]
fn a_planted_lost_wake_up_is_caught() {
    assert_eq!(explore(Some(Fault::NoWakeAfterPoll)).unwrap().1, "a wake-up was lost");
}

#[test]
fn a_planted_starvation_is_caught() {
    assert_eq!(explore(Some(Fault::NoReservations)).unwrap().1, "a task starves");
}

fn task(name: &'static str, class: TaskClass, keys: &[NameHash], cost: u64) -> Task<&'static str> {
    Task { class, keys: keys.into(), region: None, cost, payload: name }
}

/// Submits a task, and returns the group of the worker that this wakes.
fn run(scheduler: &mut Scheduler<&'static str>, task: Task<&'static str>) -> Vec<&'static str> {
    scheduler.submit(task).map(|worker| scheduler.poll(worker).group).unwrap_or_default()
}

#[test]
fn a_slow_task_holds_up_only_its_own_keys() {
    let scheduler = &mut Scheduler::new(limits(1, 1));
    assert_eq!(run(scheduler, task("slow", TaskClass::Slow, &[1], 1)), ["slow"]);
    assert_eq!(run(scheduler, task("both", TaskClass::Shared, &[1, 2], 1)), [""; 0]);
    assert_eq!(run(scheduler, task("second slow", TaskClass::Slow, &[2], 1)), [""; 0]);
    assert_eq!(run(scheduler, task("quick", TaskClass::Shared, &[2, 3], 1)), ["quick"]);
}

#[test]
fn small_work_gathers_and_large_work_is_shared_out() {
    let scheduler = &mut Scheduler::new(limits(1, 2));
    assert_eq!(run(scheduler, task("a", TaskClass::Shared, &[1], 1)), ["a"]);
    assert_eq!(run(scheduler, task("b", TaskClass::Shared, &[2], 1)), [""; 0]);
    assert_eq!(run(scheduler, task("c", TaskClass::Shared, &[3], 50)), ["b", "c"]);
    for (name, key) in [("d", 4), ("e", 5), ("f", 6), ("g", 7), ("h", 4)] {
        assert_eq!(run(scheduler, task(name, TaskClass::Shared, &[key], 100)), [""; 0]);
    }
    assert_eq!(scheduler.poll(0).group, ["d", "e", "f", "h"]);
    assert_eq!(scheduler.poll(1).group, ["g"]);
}

#[test]
fn a_group_is_topped_up_without_passing_anyone() {
    let scheduler = &mut Scheduler::new(limits(1, 1));
    run(scheduler, task("first", TaskClass::Shared, &[1, 2], 1));
    for (name, keys) in [("a", &[1][..]), ("b", &[]), ("c", &[2, 3]), ("d", &[2]), ("e", &[1])] {
        run(scheduler, task(name, TaskClass::Shared, keys, 1));
    }
    assert_eq!(scheduler.top_up(0).group, ["a", "e"]);
}

#[test]
fn each_region_gets_a_group_unless_too_many_wait() {
    let scheduler = &mut Scheduler::new(limits(1, 2));
    let mut keys = 0..;
    let mut submit = |scheduler: &mut Scheduler<_>, name, region| {
        let task = task(name, TaskClass::Shared, &[keys.next().unwrap()], 1);
        run(scheduler, Task { region: Some(region), ..task })
    };
    assert_eq!(submit(scheduler, "a1", 1), ["a1"]);
    assert_eq!(submit(scheduler, "a2", 1), [""; 0]);
    assert_eq!(submit(scheduler, "b1", 2), ["b1"]);
    for (name, region) in [("c1", 3), ("a3", 1)] {
        assert_eq!(submit(scheduler, name, region), [""; 0]);
    }
    assert_eq!(scheduler.poll(0).group, ["a2", "a3"]);
    for (name, region) in [("d1", 4), ("e1", 5)] {
        assert_eq!(submit(scheduler, name, region), [""; 0]);
    }
    assert_eq!(scheduler.poll(1).group, ["c1", "d1", "e1"]);
}
