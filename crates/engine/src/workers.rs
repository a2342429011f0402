//! The threads that carry out the scheduler's decisions. Each starts when it is first needed.
//!
//! Waking a thread can cost more than a small group's work. So such a wake-up may be *deferred*: the
//! caller is asked to lend a thread of its own, which then plays that worker for one group.

use std::io;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use foldhash::HashSet;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::NameHash;
use crate::scheduler::{Limits, Poll, Scheduler, Task, WorkerId};

type RunGroup<T> = Box<dyn Fn(&Worker<T>, Vec<T>) + Send + Sync>;

struct State<T> {
    scheduler: Scheduler<T>,
    /// By worker.
    threads: Vec<JoinHandle<()>>,
    /// By worker: its thread is to wake up.
    is_woken: Vec<bool>,
    /// A worker that the scheduler has woken, and that a lent thread is to play.
    deferred: Option<WorkerId>,
    /// How to ask for a thread, while one is on offer.
    ask_for_thread: Option<AskForThread>,
    is_closed: bool,
}

/// It is called with the scheduler locked, so it must do no more than signal.
pub type AskForThread = Arc<dyn Fn() + Send + Sync>;

impl<T> State<T> {
    /// Leaves an awake worker's next group to a lent thread, if that is on offer and worth it.
    fn try_defer(&mut self, worker: WorkerId) -> bool {
        let ask = self.ask_for_thread.as_ref().filter(|_| self.deferred.is_none());
        let Some(ask) = ask.filter(|_| self.scheduler.small_backlog_cost().is_some()) else {
            return false;
        };
        self.deferred = Some(worker);
        ask();
        true
    }
}

struct Pool<T> {
    state: Mutex<State<T>>,
    /// By worker.
    wakes: Vec<Condvar>,
    name: &'static str,
    stack_bytes: usize,
    run: RunGroup<T>,
}

/// Dropping them finishes the tasks that are waiting.
pub struct Workers<T>(Arc<Pool<T>>);

/// What a running group can tell the scheduler.
pub struct Worker<T> {
    pool: Arc<Pool<T>>,
    pub id: WorkerId,
}

impl<T: Send + 'static> Workers<T> {
    /// `run` is given each group, and must not panic.
    pub fn start(
        name: &'static str,
        stack_bytes: usize,
        limits: Limits,
        run: impl Fn(&Worker<T>, Vec<T>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let state = State {
            scheduler: Scheduler::new(limits),
            threads: Vec::new(),
            is_woken: vec![false; limits.workers()],
            deferred: None,
            ask_for_thread: None,
            is_closed: false,
        };
        let wakes = (0..limits.workers()).map(|_| Condvar::new()).collect();
        let pool = Arc::new(Pool {
            state: Mutex::new(state),
            wakes,
            name,
            stack_bytes,
            run: Box::new(run),
        });
        // With one thread for certain, tasks finish even if no other can be started.
        pool.spawn(&mut pool.state.lock())?;
        Ok(Self(pool))
    }

    pub fn submit(&self, task: Task<T>) {
        let mut state = self.0.state.lock();
        let worker = match state.scheduler.submit(task) {
            Some(worker) => Some(worker).filter(|worker| !state.try_defer(*worker)),
            None if state.deferred.is_some() && state.scheduler.small_backlog_cost().is_none() => {
                state.deferred.take()
            }
            None => None,
        };
        self.0.wake(state, worker);
    }

    /// Offers a thread for small groups, or with `None` takes the offer back. Whoever is asked must
    /// soon call [`Self::run_deferred`] or [`Self::wake_deferred`].
    pub fn offer_thread(&self, ask: Option<AskForThread>) {
        self.0.state.lock().ask_for_thread = ask;
        self.wake_deferred();
    }

    /// The cost of the work that waits for a lent thread.
    pub fn deferred_cost(&self) -> Option<u64> {
        let state = self.0.state.lock();
        state.deferred.and(state.scheduler.small_backlog_cost())
    }

    /// Runs the deferred group on this thread. It may block for as long as a worker may.
    pub fn run_deferred(&self) {
        let mut state = self.0.state.lock();
        let Some(id) = state.deferred.take() else { return };
        // Meanwhile nobody would answer a request for a thread.
        let offer = state.ask_for_thread.take();
        let Poll { group, wake } = state.scheduler.poll(id);
        if group.is_empty() {
            state.ask_for_thread = offer;
            return self.0.wake(state, wake);
        }
        self.0.wake(state, wake);
        (self.0.run)(&Worker { pool: Arc::clone(&self.0), id }, group);

        let mut state = self.0.state.lock();
        state.ask_for_thread = offer;
        state.scheduler.finish(id);
        if !state.scheduler.has_backlog() {
            state.scheduler.cancel_wake(id);
        } else if !state.try_defer(id) {
            self.0.wake(state, Some(id));
        }
    }

    /// Leaves the deferred group to a worker's own thread.
    pub fn wake_deferred(&self) {
        let mut state = self.0.state.lock();
        let worker = state.deferred.take();
        self.0.wake(state, worker);
    }

    /// The keys of the slow tasks that are running.
    pub fn slow_keys(&self) -> HashSet<NameHash> {
        self.0.state.lock().scheduler.slow_keys()
    }
}

impl<T: Send + 'static> Pool<T> {
    fn spawn(self: &Arc<Self>, state: &mut State<T>) -> io::Result<()> {
        let worker = Worker { pool: Arc::clone(self), id: state.threads.len() };
        let thread = Builder::new().name(self.name.into()).stack_size(self.stack_bytes);
        state.threads.push(thread.spawn(move || worker.serve())?);
        Ok(())
    }

    fn wake(self: &Arc<Self>, mut state: MutexGuard<State<T>>, worker: Option<WorkerId>) {
        let Some(worker) = worker else { return };
        if state.is_closed {
            // Its thread may have ended. The caller is a worker, and will get to the work itself.
            state.scheduler.cancel_wake(worker);
            return;
        }
        while worker >= state.threads.len() {
            if let Err(error) = self.spawn(&mut state) {
                tracing::warn!("cannot start another worker: {error}");
                state.scheduler.cancel_wake(worker);
                return;
            }
        }
        state.is_woken[worker] = true;
        drop(state);
        self.wakes[worker].notify_one();
    }
}

impl<T: Send + 'static> Worker<T> {
    /// See [`Scheduler::top_up`].
    pub fn top_up(&self) -> Vec<T> {
        self.obey(|scheduler| scheduler.top_up(self.id))
    }

    /// Whether more than a small group's work is waiting for a worker.
    pub fn has_large_backlog(&self) -> bool {
        let scheduler = &self.pool.state.lock().scheduler;
        scheduler.has_backlog() && scheduler.small_backlog_cost().is_none()
    }

    /// See [`Scheduler::yield_place`].
    pub fn yield_place(&self, keys: &[NameHash]) {
        self.obey(|scheduler| Poll {
            group: Vec::new(),
            wake: scheduler.yield_place(self.id, keys),
        });
    }

    fn obey(&self, event: impl FnOnce(&mut Scheduler<T>) -> Poll<T>) -> Vec<T> {
        let mut state = self.pool.state.lock();
        let Poll { group, wake } = event(&mut state.scheduler);
        self.pool.wake(state, wake);
        group
    }

    fn serve(&self) {
        while self.sleep() {
            while let group = self.next_group()
                && !group.is_empty()
            {
                (self.pool.run)(self, group);
            }
        }
    }

    /// After one small group, the next goes back to a lent thread.
    fn next_group(&self) -> Vec<T> {
        let mut state = self.pool.state.lock();
        if state.scheduler.finish(self.id) && state.try_defer(self.id) {
            return Vec::new();
        }
        let Poll { group, wake } = state.scheduler.poll(self.id);
        self.pool.wake(state, wake);
        group
    }

    /// Returns whether it has been woken for work, and not to end.
    fn sleep(&self) -> bool {
        let mut state = self.pool.state.lock();
        let sleeps = |state: &mut State<T>| !state.is_woken[self.id] && !state.is_closed;
        self.pool.wakes[self.id].wait_while(&mut state, sleeps);
        std::mem::take(&mut state.is_woken[self.id])
    }
}

impl<T> Drop for Workers<T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_closed = true;
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.0.wakes.iter().for_each(|wake| _ = wake.notify_one());
        for thread in threads {
            // A panic has been logged where it happened.
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
    use std::sync::mpsc::{Sender, channel};
    use std::time::Duration;

    use super::*;
    use crate::scheduler::TaskClass;

    /// The lender runs, declines and withdraws in turn, while tasks of every size and class arrive.
    #[test]
    fn every_task_runs_with_its_key_to_itself_whatever_the_lender_does() {
        let limits = Limits { eager: 1, quick: 3, slow: 1, jobs: 1, yielded: 0, group_cost: 100 };
        let (is_taken, lent_groups) = (<[AtomicBool; 4]>::default(), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&lent_groups);
        let run = move |_: &Worker<_>, group: Vec<(usize, Sender<bool>)>| {
            let keys = HashSet::from_iter(group.iter().map(|(key, _)| *key));
            let clashes = keys.iter().filter(|key| is_taken[**key].swap(true, SeqCst)).count();
            std::thread::yield_now();
            keys.iter().for_each(|key| is_taken[*key].store(false, SeqCst));
            counted.fetch_add(usize::from(std::thread::current().name() != Some("own")), SeqCst);
            group.iter().for_each(|(_, done)| done.send(clashes == 0).unwrap());
        };
        let workers = &Workers::start("own", 1 << 20, limits, run).unwrap();
        let (requests, asked) = channel();
        let signal = requests.clone();
        let ask: AskForThread = Arc::new(move || _ = signal.send(true));
        std::thread::scope(|scope| {
            scope.spawn(move || {
                workers.offer_thread(Some(Arc::clone(&ask)));
                for (turn, _) in asked.iter().take_while(|goes_on| *goes_on).enumerate() {
                    match turn % 7 {
                        0 => workers.wake_deferred(),
                        1 => [None, Some(Arc::clone(&ask))]
                            .into_iter()
                            .for_each(|ask| workers.offer_thread(ask)),
                        _ => workers.run_deferred(),
                    }
                }
            });
            let client = |client: usize| {
                let (done, wait) = channel();
                (0..3000).all(|n| {
                    let class =
                        [TaskClass::Job, TaskClass::Slow].get(n % 50).unwrap_or(&TaskClass::Shared);
                    let (key, cost) = ((client + n) % 4, if n % 23 == 0 { 90 } else { 4 });
                    let payload = (key, done.clone());
                    workers.submit(Task {
                        region: None,
                        class: *class,
                        keys: vec![key as NameHash],
                        cost,
                        payload,
                    });
                    wait.recv_timeout(Duration::from_secs(60)) == Ok(true)
                })
            };
            let clients = [0, 1, 2].map(|n| scope.spawn(move || client(n)));
            let outcomes = clients.map(|client| client.join().unwrap());
            requests.send(false).unwrap();
            assert_eq!(outcomes, [true; 3]);
        });
        assert!(lent_groups.load(SeqCst) > 0);
    }
}
