//! What a lane does with a group: snapshot, run, commit, run again after a conflict, release.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rutile_commands::Host;
use rutile_store::{CommitError, Key, Snapshot};
use rutile_types::{Class, Error, Layout, Txn};

use crate::Engine;
use crate::group::{self, Attempt, Budget};
use crate::queue::{Group, Queue};
use crate::serving::Server;

/// After this many conflicts a group holds its records before it reads them, so that it cannot
/// starve.
const OPTIMISTIC_ATTEMPTS: usize = 2;
/// However long a slice has waited for its keys, the store gets this share of its timeout.
const MIN_PATIENCE_SHARE: u32 = 4;

enum Failure {
    /// Nothing was applied, and the slices are to come back for a lane.
    NeedsLane,
    /// Nothing was applied.
    Refused(Error),
    /// The commit may have been applied.
    Unknown(String),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}

type Run = fn(&Engine, &mut Group) -> Result<(), Failure>;

pub fn serve_reads(engine: &Engine) {
    serve(&engine.readers, |mut group| {
        conclude(engine, &mut group, read);
        release(&*engine.host, group);
    });
}

pub fn serve_writes(engine: &Engine) {
    serve(&engine.writers, |group| run_writes(engine, group));
}

pub fn run_writes(engine: &Engine, mut group: Group) {
    let start = Instant::now();
    conclude(engine, &mut group, write);
    if !group.alone {
        engine.group_pace.record(start.elapsed());
    }
    let (host, stats) = (engine.host.clone(), engine.stats.clone());
    // Even a group that changed nothing may have read what is not durable yet.
    engine.store.when_durable(Box::new(move || {
        if let Some(time) = group.committed_from.map(|start| start.elapsed()) {
            stats.commit_micros.add(time.as_micros() as u64, 1);
            stats.total_commit_micros.fetch_add(time.as_micros() as u64, Relaxed);
            host.report_commit(time);
        }
        release(&*host, group);
    }))
}

/// Messages are sent from here and not by each connection, so that they follow the commits' order.
fn release(host: &dyn Host, mut group: Group) {
    group.slices.iter_mut().for_each(|slice| slice.report(host));
    group.release();
}

fn serve(queue: &Queue, run: impl Fn(Group)) {
    let mut finished = None;
    while let Some(group) = queue.next(finished) {
        finished = Some(group.lane);
        run(group);
    }
}

fn conclude(engine: &Engine, group: &mut Group, run: Run) {
    let result = catch_unwind(AssertUnwindSafe(|| run(engine, group)));
    match result.unwrap_or_else(|_| Err(Failure::Unknown("a lane panicked".into()))) {
        Ok(()) => group.dealings.commit(&engine.waiters, group.lane),
        Err(Failure::NeedsLane) => {
            engine.group_pace.slow_down();
            group.dealings.undo(&engine.waiters);
            group.slices.iter_mut().for_each(|slice| slice.rewind());
        }
        Err(Failure::Refused(error)) => refuse(engine, group, &error),
        Err(Failure::Unknown(cause)) => hang_up(engine, group, &cause),
    }
}

fn refuse(engine: &Engine, group: &mut Group, error: &Error) {
    tracing::warn!("a group of commands failed: {error}");
    group.dealings.undo(&engine.waiters);
    let may_pass = matches!(error, Error::Store(rutile_store::Error::Unavailable(_)));
    for slice in &mut group.slices {
        // One that has time left comes back with nothing done, and so asks for a lane again.
        if may_pass && slice.job.is_none() && slice.waited() < engine.store.timeout() {
            slice.rewind();
        } else {
            group::run_without_data(slice, &*engine.host, Some(&error.to_string()));
        }
    }
}

fn hang_up(engine: &Engine, group: &mut Group, cause: &str) {
    tracing::error!("closing the connections of a group whose outcome is unknown: {cause}");
    group.dealings.hang_up(&engine.waiters);
    for slice in &mut group.slices {
        slice.hang_up();
        slice.job.iter_mut().for_each(|job| job.failure = Some(cause.into()));
    }
}

/// How long the store may keep the group waiting: what its oldest slice has left.
fn patience(engine: &Engine, group: &Group) -> Duration {
    let oldest = group.slices.iter().min_by_key(|slice| slice.waiting_since);
    let timeout = engine.store.timeout();
    timeout
        .saturating_sub(oldest.map_or(Duration::ZERO, |slice| slice.waited()))
        .max(timeout / MIN_PATIENCE_SHARE)
}

fn read(engine: &Engine, group: &mut Group) -> Result<(), Failure> {
    let snapshot = engine.store.snapshot_within(patience(engine, group))?;
    let start = Instant::now();
    let work = attempt(engine, &*snapshot, None, group)?.work();
    // Jobs poll cached records, which says nothing of the disk.
    if group.slices.iter().all(|slice| slice.job.is_none()) {
        engine.note_read(start, work);
    }
    Ok(())
}

fn write(engine: &Engine, group: &mut Group) -> Result<(), Failure> {
    let slot = engine.first_slot.load(Relaxed) + group.lane as u32;
    let jobs = group.slices.iter().flat_map(|slice| &slice.job);
    let (mut hold, mut losses) = (Vec::<Key>::from_iter(jobs.flat_map(|job| job.holds.clone())), 0);
    loop {
        group.dealings.epoch = engine.waiters.epoch();
        let transaction = engine.store.begin_within(&hold, patience(engine, group))?;
        let Some(batch) = attempt(engine, &*transaction, Some(slot), group)?.finish()? else {
            return Ok(());
        };
        let holds_next = losses + 1 >= OPTIMISTIC_ATTEMPTS;
        if holds_next {
            hold.extend(batch.meeting_points().cloned());
        }
        let start = Instant::now();
        match transaction.commit(batch) {
            Ok(()) => break group.committed_from = Some(start),
            Err(CommitError::Conflict) => losses += 1,
            Err(CommitError::Refused(error)) => return Err(error.into()),
            Err(CommitError::Unknown(cause)) => return Err(Failure::Unknown(cause)),
        }
        engine.stats.conflicts.fetch_add(1, Relaxed);
        if holds_next && group.is_shortcut {
            return Err(Failure::NeedsLane);
        }
        if losses <= OPTIMISTIC_ATTEMPTS {
            engine.writers.top_up(group);
        }
        if holds_next {
            hold.sort_unstable();
            hold.dedup();
            engine.writers.step_aside(
                group.lane,
                hold.iter().filter_map(|record| Layout::key_id_of_record(record)),
            );
        }
    }
    let units: usize = group.slices.iter().map(|slice| slice.progress.units).sum();
    engine.stats.group_units.add(units as u64, 1);
    engine.stats.commits.fetch_add(1, Relaxed);
    engine.stats.committed_units.fetch_add(units as u64, Relaxed);
    Ok(())
}

/// Runs the group once over a snapshot, which was taken after its last slice joined.
fn attempt<'s>(
    engine: &Engine,
    snapshot: &'s dyn Snapshot,
    slot: Option<u32>,
    group: &mut Group,
) -> Result<Txn<'s>, Failure> {
    let Engine { layout, waiters, host, .. } = engine;
    let Group { slices, dealings, lane, alone, .. } = group;
    let mut attempt = Attempt {
        host: &**host,
        budget: if *alone { Budget::UNLIMITED } else { Budget::SHARED },
        wanted: Class::empty(),
        server: slot.map(|_| Server { waiters, dealings, host: &**host, layout, lane: *lane }),
    };
    if !engine.store.is_remote() {
        let mut txn = Txn::new(snapshot, *layout, slot, None)?;
        txn.share_rules(&engine.rules);
        attempt.wanted = host.wanted_events(&mut txn)?;
        attempt.run(&mut txn, slices)?;
        return Ok(txn);
    }
    slices.iter_mut().for_each(|slice| slice.rewind());
    let directory = engine.directory.lock().clone();
    let keys = slices.iter().flat_map(|slice| slice.keys());
    let expected = keys.map(|(db, key)| directory.meta_key(layout, db, key)).collect();
    let mut txn = Txn::new(snapshot, *layout, slot, Some(expected))?;
    txn.share_rules(&engine.rules);
    *engine.directory.lock() = txn.directory();
    attempt.wanted = host.wanted_events(&mut txn)?;
    attempt.run_batching_reads(&mut txn, slices)?;
    Ok(txn)
}
