//! Runs a group's slices in order over one transaction.
//!
//! A unit that cannot finish is undone, and the rest of the group goes on without it. If it only
//! needs another kind of lane, its slice stops there and comes back with the units before it done.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rutile_commands::{Handler, Host, Unit};
use rutile_store::Error::{NotCached, Unavailable};
use rutile_types::{Class, Error, KeyId, Txn};

use crate::serving::Server;
use crate::slice::{Slice, needs_data};
use crate::unit::Runner;

/// A slice goes back to its connection once it has this much to send.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
/// How often a group starts over to fetch its reads together: enough to walk down a deep tree.
const FETCH_ROUNDS: usize = 10;
/// It goes on up to here while that pays, as it does for many scripts with chains of reads.
const MAX_FETCH_ROUNDS: usize = 100;

/// Limits on work, in units of about a microsecond.
#[derive(Clone, Copy)]
pub struct Budget {
    /// A unit that needs more is slow.
    unit: Option<u64>,
    /// No further unit starts after this much.
    group: u64,
}

impl Budget {
    pub const SOCKET_THREAD: Self = Self { unit: Some(200), group: 2_000 };
    pub const SOCKET_THREAD_COLD: Self = Self { unit: Some(100), group: 100 };
    pub const SHARED: Self = Self { unit: Some(10_000), group: 100_000 };
    pub const UNLIMITED: Self = Self { unit: None, group: u64::MAX };
}

/// One attempt at a group.
pub struct Attempt<'a> {
    pub host: &'a dyn Host,
    pub budget: Budget,
    /// The keyspace events to raise.
    pub wanted: Class,
    /// Blocked clients are served only where the transaction can write.
    pub server: Option<Server<'a>>,
}

impl Attempt<'_> {
    /// Runs the group on a remote store, where the reads of all its commands share round trips.
    pub fn run_batching_reads(
        &mut self,
        txn: &mut Txn,
        slices: &mut [Box<Slice>],
    ) -> rutile_types::Result<()> {
        let mut defers = slices.iter().all(|slice| slice.job.is_none());
        for next_round in 2.. {
            txn.defer_reads(defers);
            self.run(txn, slices)?;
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
    pub fn run(&mut self, txn: &mut Txn, slices: &mut [Box<Slice>]) -> rutile_types::Result<()> {
        self.server.iter_mut().for_each(|server| server.dealings.undo(server.waiters));
        let work_limit = txn.work().saturating_add(self.budget.group);
        for slice in slices {
            slice.rewind();
            slice.events.want(self.wanted);
            std::mem::swap(&mut txn.events, &mut slice.events);
            let result = self.run_slice(txn, slice, work_limit);
            std::mem::swap(&mut txn.events, &mut slice.events);
            result?;
        }
        Ok(())
    }

    fn run_slice(
        &mut self,
        txn: &mut Txn,
        slice: &mut Slice,
        work_limit: u64,
    ) -> rutile_types::Result<()> {
        if let Some(job) = &mut slice.job {
            job.failure =
                isolated(txn, |txn| (job.run)(txn)).err().map(|failure| failure.to_string());
            self.serve(txn, job.serves.clone())?;
        }
        while slice.can_go_on()
            && slice.added_output() < MAX_OUTPUT_BYTES
            && txn.work() < work_limit
        {
            if !self.step(txn, slice)? {
                break;
            }
        }
        Ok(())
    }

    /// Runs the slice's next unit, and returns whether the slice may go on in this group.
    fn step(&mut self, txn: &mut Txn, slice: &mut Slice) -> rutile_types::Result<bool> {
        // A client that may block goes behind those that are waiting for the same keys.
        if let (Some(server), Unit::Call(call)) = (&self.server, &slice.units[slice.progress.units])
            && call.may_block()
            && matches!(call.command.handler, Handler::Write(_))
        {
            self.serve(txn, call.keys().map(|key| server.layout.key_id(key)).collect())?;
        }
        match self.budget.unit {
            None => txn.limit_growth(self.host.command_memory_limit()),
            budget => txn.set_budget(budget),
        }
        let ran = run_unit(txn, slice, self.host);
        if self.budget.unit.is_none() {
            txn.set_budget(None);
        }
        match ran {
            // Only a write lane can put a client in line, although it need write nothing.
            Ok(()) if self.server.is_none() && slice.progress.blocks.take().is_some() => {
                slice.progress.escalation.write = true;
                return Ok(false);
            }
            Ok(()) => {}
            Err(Error::Store(NotCached)) if txn.is_deferring() => {}
            Err(error @ Error::Store(Unavailable(_))) => return Err(error),
            Err(error) => {
                slice.progress.escalation.write = matches!(error, Error::NeedsWrite);
                slice.progress.escalation.alone = matches!(error, Error::OverBudget);
                return Ok(false);
            }
        }
        slice.progress.end_unit(&mut slice.session);
        if let (Some(server), Some(blocked)) = (&mut self.server, slice.progress.blocks.take()) {
            slice.progress.waiter = Some(server.enlist(slice, blocked));
        }
        self.serve(txn, Vec::new()).map(|()| true)
    }

    /// Serves the clients that wait for `keys`, or for keys that have just been given data.
    fn serve(&mut self, txn: &mut Txn, keys: Vec<KeyId>) -> rutile_types::Result<()> {
        let Some(server) = self.server.as_mut().filter(|_| !keys.is_empty() || txn.has_arrivals())
        else {
            return Ok(());
        };
        txn.mark();
        txn.events.tally.is_resuming = true;
        let served = server.serve(txn, keys);
        txn.events.tally.is_resuming = false;
        match served.inspect_err(|_| txn.roll_back()) {
            Err(error @ Error::Store(Unavailable(_))) => return Err(error),
            Ok(()) | Err(Error::Store(NotCached)) => {}
            // The client that pushed is not to blame, and the waiter stays in line.
            Err(error) => tracing::error!("cannot serve a blocked client: {error}"),
        }
        Ok(())
    }
}

/// Runs the slice's next unit. An error means that it has to run again, elsewhere or later.
fn run_unit(txn: &mut Txn, slice: &mut Slice, host: &dyn Host) -> rutile_types::Result<()> {
    let Slice { session, output, progress, units, .. } = slice;
    let (unit, start) = (&units[progress.units], (output.len(), progress.effects.len()));
    let mut runner = Runner {
        session,
        output,
        progress,
        host,
        in_exec: matches!(unit, Unit::Exec(_)),
        weight: 0,
    };
    let Err(failure) = isolated(txn, |txn| runner.run(txn, unit)) else { return Ok(()) };
    runner.output.truncate(start.0);
    runner.progress.effects.truncate(start.1);
    match failure {
        Failure::Txn(
            error @ (Error::NeedsWrite
            | Error::OverBudget
            | Error::Store(NotCached | Unavailable(_))),
        ) => Err(error),
        failure => {
            if matches!(failure, Failure::Txn(Error::Corrupt(_))) {
                tracing::error!("{failure}");
            }
            runner.fail(unit, &failure.to_string(), &mut txn.events);
            Ok(())
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Txn(Error),
    #[error("internal error: nothing was changed, and the server's log has the cause")]
    Panic,
}

/// Runs `work` so that it changes nothing unless it succeeds.
fn isolated(
    txn: &mut Txn,
    work: impl FnOnce(&mut Txn) -> rutile_types::Result<()>,
) -> Result<(), Failure> {
    txn.mark();
    let result = catch_unwind(AssertUnwindSafe(|| work(txn)));
    result
        .map_or(Err(Failure::Panic), |result| result.map_err(Failure::Txn))
        .inspect_err(|_| txn.roll_back())
}

/// Runs the planned units that need no data. With a `failure`, the others are answered with it.
pub fn run_without_data(slice: &mut Slice, host: &dyn Host, failure: Option<&str>) {
    slice.rewind();
    let Slice { session, output, progress, units, span, job, events, .. } = slice;
    job.iter_mut().for_each(|job| job.failure = failure.map(str::to_owned));
    let start = output.len();
    let mut runner = Runner { session, output, progress, host, in_exec: false, weight: 0 };
    for unit in units.range(..*span) {
        match failure.filter(|_| needs_data(unit)) {
            Some(message) => runner.fail(unit, message, events),
            None => runner.run_without_data(unit, events),
        }
        runner.progress.end_unit(runner.session);
        let is_full = failure.is_none() && runner.output.len() - start >= MAX_OUTPUT_BYTES;
        if runner.progress.closes || is_full {
            break;
        }
    }
}
