//! Runs a group's batches in order over one transaction.
//!
//! A request that cannot finish is undone, and the rest of the group goes on without it. If it only
//! needs another route, its batch stops there and comes back with the requests before it done.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rutile_data::{Error, NameHash, Txn};
use rutile_kv::Error::{NotCached, Unavailable};

use super::batch::ClientBatch;
use super::blocked::Blocking;
use super::listener::Wanted;
use super::request::Runner;
use crate::scripting::history::Forecast;
use crate::{Context, Handler, Request};

/// A batch goes back to its connection once it has this much to send.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
/// How often a group starts over to fetch its reads together: enough to walk down a deep tree.
const FETCH_ROUNDS: usize = 10;
/// A group keeps starting over up to this many times while that pays, as it does for many scripts with chains of reads.
const MAX_FETCH_ROUNDS: usize = 100;

/// Limits on work, in units of about a microsecond.
#[derive(Clone, Copy)]
pub struct Budget {
    /// A request that needs more is slow.
    request: Option<u64>,
    /// No further request starts after this much.
    group: u64,
}

impl Budget {
    /// The most that a request may do on a connection's task, which other connections wait for.
    pub const IN_PLACE_WORK: u64 = 200;
    /// A request that needs more is slow.
    pub const SLOW_WORK: u64 = 10_000;
    /// Reads between two writes leave the writing group once they need more.
    const READS_AMONG_WRITES: u64 = 1000;

    pub const IN_PLACE: Self = Self { request: Some(Self::IN_PLACE_WORK), group: 2_000 };
    pub const SHARED: Self = Self { request: Some(Self::SLOW_WORK), group: 100_000 };
    pub const UNLIMITED: Self = Self { request: None, group: u64::MAX };
}

/// One attempt at a group.
pub struct Attempt<'a> {
    pub context: Context<'a>,
    pub budget: Budget,
    pub wanted: Wanted,
    /// Blocked clients are served only where the transaction can write.
    pub wait_queues: Option<Blocking<'a>>,
}

impl Attempt<'_> {
    fn is_writer(&self) -> bool {
        self.wait_queues.is_some()
    }

    /// Runs the group so that, where reads are round trips, those of all its commands share them.
    pub fn run_batching_reads(
        &mut self,
        txn: &mut Txn,
        batches: &mut [Box<ClientBatch>],
    ) -> rutile_data::Result<()> {
        let mut defers = batches.iter().all(|batch| batch.job.is_none());
        for next_round in 2.. {
            txn.defer_reads(defers);
            self.run(txn, batches)?;
            if !txn.has_deferred_reads() {
                break;
            }
            defers =
                next_round < FETCH_ROUNDS || next_round < MAX_FETCH_ROUNDS && txn.restart_pays();
            txn.fetch_and_restart()?;
        }
        Ok(())
    }

    /// An error means that the store is unavailable, and fails the whole group.
    pub fn run(
        &mut self,
        txn: &mut Txn,
        batches: &mut [Box<ClientBatch>],
    ) -> rutile_data::Result<()> {
        self.wait_queues
            .iter_mut()
            .for_each(|wait_queues| wait_queues.changes.undo_attempt(wait_queues.waiters));
        let work_limit = txn.work().saturating_add(self.budget.group);
        for batch in batches {
            batch.rewind();
            batch.events.want(self.wanted.classes);
            batch.events.want_changed_keys(self.wanted.changed_keys);
            std::mem::swap(&mut txn.events, &mut batch.events);
            let result = self.run_batch(txn, batch, work_limit);
            std::mem::swap(&mut txn.events, &mut batch.events);
            result?;
        }
        Ok(())
    }

    fn run_batch(
        &mut self,
        txn: &mut Txn,
        batch: &mut ClientBatch,
        work_limit: u64,
    ) -> rutile_data::Result<()> {
        if let Some(job) = &mut batch.job {
            job.failure = undoing_on_failure(txn, |txn| (job.run)(txn))
                .err()
                .map(|failure| failure.to_string());
            self.serve(txn, job.serves.clone())?;
        }
        while batch.can_go_on()
            && batch.added_output() < MAX_OUTPUT_BYTES
            && txn.work() < work_limit
        {
            if !self.step(txn, batch)? {
                break;
            }
        }
        Ok(())
    }

    /// Runs the batch's next request, and returns whether the batch may go on in this group.
    fn step(&mut self, txn: &mut Txn, batch: &mut ClientBatch) -> rutile_data::Result<bool> {
        // A client that may block goes behind those that are waiting for the same keys.
        if let (Some(wait_queues), Request::Call(call)) =
            (&self.wait_queues, &batch.requests[batch.progress.requests])
            && call.may_block()
            && matches!(call.command.handler, Handler::Write(_))
        {
            self.serve(txn, call.keys().map(|key| wait_queues.layout.name_hash(key)).collect())?;
        }
        let history = &self.context.shared.scripting.history;
        let is_read_among_writes = self.is_writer()
            && self.budget.request.is_some()
            && !batch.escalation.write
            && batch.span > 1
            && !batch.requests[batch.progress.requests].forecast(history).writes;
        match self.budget.request {
            None => txn.limit_memory(&self.context.shared.memory, self.context.settings.memory),
            Some(_) if is_read_among_writes => txn.set_budget(Some(
                Budget::READS_AMONG_WRITES.saturating_sub(batch.progress.read_work),
            )),
            budget => txn.set_budget(budget),
        }
        let (work_before, changes_before) = (txn.work(), txn.events.stats.keys.changes);
        let ran = run_request(txn, batch, self.context);
        txn.set_budget(None);
        let work = txn.work() - work_before;
        batch.progress.read_work =
            if is_read_among_writes { batch.progress.read_work + work } else { 0 };
        let request = &batch.requests[batch.progress.requests];
        if ran.is_ok() {
            // What the scripts of one MULTI have done cannot be told apart.
            let writes = txn.events.stats.keys.changes > changes_before;
            let work = work / request.invocations().len().max(1) as u64;
            let scripts = request.invocations().iter().filter(|call| call.runs_script());
            scripts.for_each(|script| history.record(script, Forecast { writes, work }));
        }
        match ran {
            // Only a writer can put a client in the queue, although it need write nothing.
            Ok(()) if !self.is_writer() && batch.progress.blocks.take().is_some() => {
                batch.progress.escalation.write = true;
                return Ok(false);
            }
            Ok(()) => {}
            Err(Error::Store(NotCached)) if txn.is_deferring() => {}
            Err(error @ Error::Store(Unavailable(_))) => return Err(error),
            Err(Error::OverBudget) if is_read_among_writes => {
                batch.progress.escalation.leaves_writers = true;
                return Ok(false);
            }
            Err(error) => {
                batch.progress.escalation.write = matches!(error, Error::NeedsWrite);
                batch.progress.escalation.alone = matches!(error, Error::OverBudget);
                return Ok(false);
            }
        }
        batch.progress.end_request(&mut batch.session, request);
        if let (Some(wait_queues), Some(blocked)) =
            (&mut self.wait_queues, batch.progress.blocks.take())
        {
            batch.progress.waiter = Some(wait_queues.enqueue(batch, blocked));
        }
        self.serve(txn, Vec::new()).map(|()| true)
    }

    /// Serves the clients that wait for `keys`, or for keys that have just been given data.
    fn serve(&mut self, txn: &mut Txn, keys: Vec<NameHash>) -> rutile_data::Result<()> {
        let Some(wait_queues) =
            self.wait_queues.as_mut().filter(|_| !keys.is_empty() || txn.has_ready_keys())
        else {
            return Ok(());
        };
        txn.savepoint();
        txn.events.stats.is_resuming = true;
        let served = wait_queues.serve(txn, keys);
        txn.events.stats.is_resuming = false;
        match served.inspect_err(|_| txn.roll_back()) {
            Err(Error::Store(NotCached)) => Ok(()),
            served => served,
        }
    }
}

/// Runs the batch's next request. An error means that it has to run again, elsewhere or later.
fn run_request(
    txn: &mut Txn,
    batch: &mut ClientBatch,
    context: Context,
) -> rutile_data::Result<()> {
    let ClientBatch { session, output, progress, requests, .. } = batch;
    let (request, start) = (&requests[progress.requests], (output.len(), progress.effects.len()));
    // A transaction that is undone takes back what it has selected or set, too.
    let session_before = matches!(request, Request::Exec(_)).then(|| session.clone());
    let mut runner = Runner {
        session,
        output,
        progress,
        context,
        in_exec: matches!(request, Request::Exec(_)),
        reply_bytes: 0,
    };
    let Err(failure) = undoing_on_failure(txn, |txn| runner.run(txn, request)) else {
        return Ok(());
    };
    if let Some(before) = session_before {
        *runner.session = before;
    }
    runner.output.truncate(start.0);
    runner.progress.effects.truncate(start.1);
    match failure {
        RequestFailure::Txn(
            error @ (Error::NeedsWrite
            | Error::OverBudget
            | Error::Store(NotCached | Unavailable(_))),
        ) => Err(error),
        failure => {
            if matches!(failure, RequestFailure::Txn(Error::Corrupt(_))) {
                tracing::error!("{failure}");
            }
            runner.fail(request, &failure.to_string(), &mut txn.events);
            Ok(())
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum RequestFailure {
    #[error(transparent)]
    Txn(Error),
    #[error("internal error: nothing was changed, and the server's log has the cause")]
    Panic,
}

/// Runs `work` so that it changes nothing unless it succeeds.
fn undoing_on_failure(
    txn: &mut Txn,
    work: impl FnOnce(&mut Txn) -> rutile_data::Result<()>,
) -> Result<(), RequestFailure> {
    txn.savepoint();
    let result = catch_unwind(AssertUnwindSafe(|| work(txn)));
    result
        .map_or(Err(RequestFailure::Panic), |result| result.map_err(RequestFailure::Txn))
        .inspect_err(|_| txn.roll_back())
}

/// Runs the planned requests that need no data. With a `failure`, the others are answered with it.
pub fn run_without_data(batch: &mut ClientBatch, context: Context, failure: Option<&str>) {
    batch.rewind();
    let ClientBatch { session, output, progress, requests, span, job, events, .. } = batch;
    job.iter_mut().for_each(|job| job.failure = failure.map(str::to_owned));
    let start = output.len();
    let mut runner = Runner { session, output, progress, context, in_exec: false, reply_bytes: 0 };
    for request in requests.range(..*span) {
        match failure.filter(|_| request.needs_data()) {
            Some(message) => runner.fail(request, message, events),
            None => runner.run_without_data(request, events),
        }
        runner.progress.end_request(runner.session, request);
        let is_full = failure.is_none() && runner.output.len() - start >= MAX_OUTPUT_BYTES;
        if runner.progress.closes || is_full {
            break;
        }
    }
}
