//! The threads that carry out the scheduler's decisions. Each starts when it is first needed.

use std::io;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use foldhash::HashSet;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::KeyId;
use crate::scheduler::{Limits, Poll, Scheduler, Task, WorkerId};

type Run<T> = Box<dyn Fn(&Worker<T>, Vec<T>) + Send + Sync>;

struct State<T> {
    scheduler: Scheduler<T>,
    /// By worker.
    threads: Vec<JoinHandle<()>>,
    is_closed: bool,
}

struct Pool<T> {
    state: Mutex<State<T>>,
    /// By worker.
    wakes: Vec<Condvar>,
    name: &'static str,
    stack_bytes: usize,
    run: Run<T>,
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
        let state =
            State { scheduler: Scheduler::new(limits), threads: Vec::new(), is_closed: false };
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
        let worker = state.scheduler.submit(task);
        self.0.wake(state, worker);
    }

    /// The keys of the slow tasks that are running.
    pub fn slow_keys(&self) -> HashSet<KeyId> {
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
        } else if worker < state.threads.len() {
            drop(state);
            self.wakes[worker].notify_one();
        } else if let Err(error) = self.spawn(&mut state) {
            tracing::warn!("cannot start another worker: {error}");
            state.scheduler.cancel_wake(worker);
        }
    }
}

impl<T: Send + 'static> Worker<T> {
    /// See [`Scheduler::top_up`].
    pub fn top_up(&self) -> Vec<T> {
        self.obey(|scheduler| scheduler.top_up(self.id))
    }

    /// See [`Scheduler::await_locks`].
    pub fn await_locks(&self, keys: &[KeyId]) {
        self.obey(|scheduler| Poll {
            group: Vec::new(),
            wake: scheduler.await_locks(self.id, keys),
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
            while let group = self.obey(|scheduler| scheduler.poll(self.id))
                && !group.is_empty()
            {
                (self.pool.run)(self, group);
            }
        }
    }

    /// Returns whether it has been woken for work, and not to end.
    fn sleep(&self) -> bool {
        let mut state = self.pool.state.lock();
        let sleeps = |state: &mut State<T>| !state.scheduler.is_awake(self.id) && !state.is_closed;
        self.pool.wakes[self.id].wait_while(&mut state, sleeps);
        state.scheduler.is_awake(self.id)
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
