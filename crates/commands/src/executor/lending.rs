//! A shortcut for light loads: a socket thread that has run out of input plays a worker for one small
//! group, its sync included. That saves two thread switches for each group, which on a fast disk cost
//! more than the group. The group runs exactly as it would on a worker's own thread.
//!
//! Such a group can still stall, on the disk or on a lock. So while threads are being lent, one of the
//! runtime's threads is the [`Standby`], and takes over the sockets if a loan lasts too long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rutile_engine::{AskForThread, Workers};
use tokio::sync::Notify;
use tokio::task::yield_now;

use super::commit::Member;
use super::{Executor, Route};

/// The standby takes over from a loan that it sees twice, this far apart.
const WATCH_INTERVAL: Duration = Duration::from_millis(2);
/// It goes back to the runtime after this many intervals without a loan.
const IDLE_INTERVALS: u32 = 5;
/// What a loan may take on average: a fixed time, and this many times the guess at its work. Work that
/// takes longer is waiting for a disk, and better spread over the workers.
const COST_FACTOR: u64 = 8;
const READ_MICROS: u64 = 50;
const WRITE_MICROS: u64 = 1000;
/// One stall counts as no more than this many times the allowance.
const MAX_SAMPLE: f64 = 4.0;
/// How many loans the average is over.
const AVERAGED_LOANS: f64 = 32.0;
/// How long no thread is lent after loans have taken too long.
const SLOW_BREAK: Duration = Duration::from_secs(1);
/// Reads that are answered in place would wait for a loan. So no thread is lent while there are more
/// than this many of them for each request in a group.
const MAX_IN_PLACE_RATIO: u64 = 2;
const IN_PLACE_BREAK: Duration = Duration::from_millis(10);

impl Executor {
    /// Lends the runtime's threads for as long as it is polled. The runtime needs at least two.
    pub async fn lend_threads(self: Arc<Self>) {
        // A store that answers nothing from memory always waits for a network.
        if self.reads_in_place {
            let (standby, executor) = (Arc::new(Standby::default()), Arc::clone(&self));
            let for_reads = Arc::clone(&standby);
            let mut tasks = tokio::task::JoinSet::new();
            tasks.spawn(
                async move { executor.lend(&executor.readers, READ_MICROS, &for_reads).await },
            );
            self.lend(&self.writers, WRITE_MICROS, &standby).await;
        }
    }

    async fn lend(&self, workers: &Workers<Member>, fixed_micros: u64, standby: &Arc<Standby>) {
        let wanted = Arc::new(Notify::new());
        let signal = Arc::clone(&wanted);
        let ask: AskForThread = Arc::new(move || signal.notify_one());
        let count = || [Route::InPlace, Route::Shared].map(|route| self.core.stats.requests(route));
        let mut counted = count();
        loop {
            let offer = Offer::new(workers, &ask);
            // A moving average of the loans' times, as shares of their allowances.
            let mut share = 0.0;
            let rest = loop {
                wanted.notified().await;
                let cost = run_dry(workers).await;
                let before = std::mem::replace(&mut counted, count());
                let [in_place, shared] = [0, 1].map(|n| counted[n].saturating_sub(before[n]));
                if in_place > MAX_IN_PLACE_RATIO * (shared + 1) {
                    break IN_PLACE_BREAK;
                }
                let Some(cost) = cost.filter(|_| standby.begin_loan()) else {
                    workers.wake_deferred();
                    continue;
                };
                let start = Instant::now();
                workers.run_deferred();
                standby.end_loan();
                let allowance = Duration::from_micros(fixed_micros + COST_FACTOR * cost);
                let sample = start.elapsed().div_duration_f64(allowance).min(MAX_SAMPLE);
                share += (sample - share) / AVERAGED_LOANS;
                if share >= 1.0 {
                    break SLOW_BREAK;
                }
            };
            drop(offer);
            tokio::time::sleep(rest).await;
        }
    }
}

/// Lets the connections read until they bring no more work, and returns the cost of all of it.
async fn run_dry(workers: &Workers<Member>) -> Option<u64> {
    loop {
        let before = workers.deferred_cost()?;
        yield_now().await;
        if workers.deferred_cost()? <= before {
            return Some(before);
        }
    }
}

/// Dropping it leaves all work to the workers' own threads.
struct Offer<'a>(&'a Workers<Member>);

impl<'a> Offer<'a> {
    fn new(workers: &'a Workers<Member>, ask: &AskForThread) -> Self {
        workers.offer_thread(Some(Arc::clone(ask)));
        Self(workers)
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        self.0.offer_thread(None);
    }
}

/// A task that keeps one of the runtime's threads asleep. That also stops the runtime from spreading a
/// light load over that thread, which would bring the thread switches back.
#[derive(Default)]
struct Standby {
    state: Mutex<Loans>,
    /// Never signalled: it only lets the standby sleep without the lock.
    sleep: Condvar,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
struct Loans {
    count: u64,
    is_out: bool,
    duty: Duty,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Duty {
    #[default]
    Off,
    Called,
    Watching,
}

impl Standby {
    /// Returns whether a thread may be lent: only one at a time, and only under watch.
    fn begin_loan(self: &Arc<Self>) -> bool {
        let mut loans = self.state.lock();
        if loans.is_out {
            return false;
        }
        if loans.duty == Duty::Off {
            loans.duty = Duty::Called;
            let standby = Arc::clone(self);
            tokio::spawn(async move { standby.watch() });
        }
        loans.count += 1;
        loans.is_out = loans.duty == Duty::Watching;
        loans.is_out
    }

    fn end_loan(&self) {
        self.state.lock().is_out = false;
    }

    fn watch(&self) {
        // Another thread must see to this one's other tasks, and to the sockets. The runtime wakes one
        // only for a task that is not the next to run here, so it takes two.
        (0..2).for_each(|_| drop(tokio::spawn(async {})));
        let (mut loans, mut idle) = (self.state.lock(), 0);
        loans.duty = Duty::Watching;
        while idle < IDLE_INTERVALS {
            let before = *loans;
            self.sleep.wait_for(&mut loans, WATCH_INTERVAL);
            match (*loans == before, loans.is_out) {
                (true, true) => break,
                (true, false) => idle += 1,
                (false, _) => idle = 0,
            }
        }
        loans.duty = Duty::Off;
    }
}
