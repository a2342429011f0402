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
use tokio::time::timeout_at;

use super::commit::SubmittedBatch;
use super::{Executor, Route};

/// The standby takes over from a loan that it sees twice, this far apart.
const WATCH_INTERVAL: Duration = Duration::from_millis(2);
/// It goes back to the runtime after this many intervals without a loan.
const IDLE_INTERVALS: u32 = 5;
/// It also goes back after this many, loans or not. Tokio keeps a task that has yielded on the thread
/// where it did, so one may be waiting for the thread that the standby holds.
const MAX_INTERVALS: u32 = 20;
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
        if !self.reads_in_place {
            return;
        }
        let (wanted, standby) = (Arc::new(Notify::new()), Arc::new(Standby::default()));
        let signal = Arc::clone(&wanted);
        let ask: AskForThread = Arc::new(move || signal.notify_one());
        let mut writers = Borrower::new(&self.writers, WRITE_MICROS);
        let mut readers = Borrower::new(&self.readers, READ_MICROS);
        let count = || [Route::InPlace, Route::Shared].map(|route| self.core.stats.requests(route));
        let mut counted = count();
        loop {
            let now = Instant::now();
            [&mut writers, &mut readers].into_iter().for_each(|borrower| borrower.offer(&ask, now));
            match writers.break_end.into_iter().chain(readers.break_end).min() {
                Some(end) => _ = timeout_at(end.into(), wanted.notified()).await,
                None => wanted.notified().await,
            }
            run_dry([&self.writers, &self.readers]).await;

            let before = std::mem::replace(&mut counted, count());
            let [in_place, shared] =
                [0, 1].map(|route| counted[route].saturating_sub(before[route]));
            if in_place > MAX_IN_PLACE_RATIO * (shared + 1) {
                writers.take_break(IN_PLACE_BREAK);
                readers.take_break(IN_PLACE_BREAK);
                continue;
            }
            let (borrower, other) = match self.writers.deferred_cost() {
                Some(_) => (&mut writers, &mut readers),
                None => (&mut readers, &mut writers),
            };
            // Nobody would answer its request for a thread during the loan.
            other.withdraw();
            borrower.lend(&standby);
        }
    }
}

/// Lets the connections read until they bring no more work.
async fn run_dry(pools: [&Workers<SubmittedBatch>; 2]) {
    let deferred = || pools.iter().filter_map(|workers| workers.deferred_cost()).sum::<u64>();
    let mut before = 0;
    while let cost = deferred()
        && cost > before
    {
        before = cost;
        yield_now().await;
    }
}

/// The readers or the writers. Dropping it leaves all their work to their own threads.
struct Borrower<'a> {
    workers: &'a Workers<SubmittedBatch>,
    fixed_micros: u64,
    has_offer: bool,
    /// A moving average of its loans' times, as shares of their allowances.
    share: f64,
    break_end: Option<Instant>,
}

impl<'a> Borrower<'a> {
    fn new(workers: &'a Workers<SubmittedBatch>, fixed_micros: u64) -> Self {
        Self { workers, fixed_micros, has_offer: false, share: 0.0, break_end: None }
    }

    fn offer(&mut self, ask: &AskForThread, now: Instant) {
        self.break_end.take_if(|end| *end <= now);
        if !self.has_offer && self.break_end.is_none() {
            self.workers.offer_thread(Some(Arc::clone(ask)));
            self.has_offer = true;
        }
    }

    fn withdraw(&mut self) {
        self.workers.offer_thread(None);
        self.has_offer = false;
    }

    fn take_break(&mut self, time: Duration) {
        self.withdraw();
        self.break_end = self.break_end.max(Some(Instant::now() + time));
    }

    fn lend(&mut self, standby: &Arc<Standby>) {
        let Some(cost) = self.workers.deferred_cost().filter(|_| standby.begin_loan()) else {
            return self.workers.wake_deferred();
        };
        let start = Instant::now();
        self.workers.run_deferred();
        standby.end_loan();
        let allowance = Duration::from_micros(self.fixed_micros + COST_FACTOR * cost);
        let sample = start.elapsed().div_duration_f64(allowance).min(MAX_SAMPLE);
        self.share += (sample - self.share) / AVERAGED_LOANS;
        if self.share >= 1.0 {
            self.share = 0.0;
            self.take_break(SLOW_BREAK);
        }
    }
}

impl Drop for Borrower<'_> {
    fn drop(&mut self) {
        self.withdraw();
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
    /// Returns whether a thread may be lent: only under watch.
    fn begin_loan(self: &Arc<Self>) -> bool {
        let mut loans = self.state.lock();
        if loans.duty == Duty::Off {
            loans.duty = Duty::Called;
            let standby = Arc::clone(self);
            tokio::spawn(async move {
                // Tasks that have yielded on this thread can be woken only by it, so that comes first.
                yield_now().await;
                standby.watch();
            });
        }
        loans.count += 1;
        loans.is_out = loans.duty == Duty::Watching;
        loans.is_out
    }

    fn end_loan(&self) {
        self.state.lock().is_out = false;
    }

    fn watch(&self) {
        // Another thread must take over this one's queue, and the sockets. Tokio wakes one for a new
        // task unless that goes into this thread's LIFO slot, so the second of these does it.
        (0..2).for_each(|_| drop(tokio::spawn(async {})));
        let (mut loans, mut idle) = (self.state.lock(), 0);
        loans.duty = Duty::Watching;
        for _ in 0..MAX_INTERVALS {
            let before = *loans;
            self.sleep.wait_for(&mut loans, WATCH_INTERVAL);
            match (*loans == before, loans.is_out) {
                (true, true) => break,
                (true, false) if idle == IDLE_INTERVALS => break,
                (true, false) => idle += 1,
                (false, _) => idle = 0,
            }
        }
        loans.duty = Duty::Off;
    }
}
