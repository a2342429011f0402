//! What a lane does with a group: snapshot, run, commit, run again after a conflict, release.

use std::sync::atomic::Ordering::Relaxed;

use rutile_store::{CommitError, Key, Snapshot};
use rutile_types::{Layout, Txn};

use crate::Engine;
use crate::group::{self, Budget};
use crate::queue::{Group, Queue};

/// After this many conflicts a group holds its records before it reads them, so that it cannot
/// starve.
const OPTIMISTIC_ATTEMPTS: usize = 2;

enum Failure {
    /// Nothing was applied.
    Refused(String),
    /// The commit may have been applied.
    Unknown(String),
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Refused(error.to_string())
    }
}

pub fn serve_reads(engine: &Engine) {
    serve(engine, &engine.readers, read, Group::release);
}

pub fn serve_writes(engine: &Engine) {
    // Even a group that changed nothing may have read what is not durable yet.
    serve(engine, &engine.writers, write, |group| {
        engine.store.when_durable(Box::new(|| group.release()))
    });
}

fn serve(
    engine: &Engine,
    queue: &Queue,
    run: fn(&Engine, &mut Group) -> Result<(), Failure>,
    release: impl Fn(Group),
) {
    let mut finished = None;
    while let Some(mut group) = queue.next(finished) {
        finished = Some(group.lane);
        let result =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(engine, &mut group)));
        match result.unwrap_or_else(|_| Err(Failure::Unknown("a lane panicked".into()))) {
            Ok(()) => {}
            Err(Failure::Refused(cause)) => {
                tracing::warn!("a group of commands failed: {cause}");
                group
                    .slices
                    .iter_mut()
                    .for_each(|slice| group::run_without_data(slice, &*engine.host, Some(&cause)));
            }
            Err(Failure::Unknown(cause)) => {
                tracing::error!(
                    "closing {} connections, whose outcome is unknown: {cause}",
                    group.slices.len()
                );
                for slice in &mut group.slices {
                    slice.hang_up();
                    slice.job.iter_mut().for_each(|job| job.failure = Some(cause.clone()));
                }
            }
        }
        release(group);
    }
}

fn read(engine: &Engine, group: &mut Group) -> Result<(), Failure> {
    attempt(engine, &*engine.store.snapshot()?, None, group).map(drop)
}

fn write(engine: &Engine, group: &mut Group) -> Result<(), Failure> {
    let slot = engine.first_slot.load(Relaxed) + group.lane as u32;
    let (mut hold, mut losses) = (Vec::<Key>::new(), 0);
    loop {
        let transaction = engine.store.begin(&hold)?;
        let Some(batch) = attempt(engine, &*transaction, Some(slot), group)?.finish()? else {
            return Ok(());
        };
        let last_optimistic = losses + 1 >= OPTIMISTIC_ATTEMPTS;
        if last_optimistic {
            hold.extend(
                batch.footprint().filter(|record| Layout::is_meeting_point(record)).cloned(),
            );
        }
        match transaction.commit(batch) {
            Ok(()) => break,
            Err(CommitError::Conflict) => losses += 1,
            Err(CommitError::Refused(error)) => return Err(error.into()),
            Err(CommitError::Unknown(cause)) => return Err(Failure::Unknown(cause)),
        }
        engine.stats.conflicts.fetch_add(1, Relaxed);
        if last_optimistic {
            hold.sort_unstable();
            hold.dedup();
            let keys = hold.iter().filter_map(|record| Layout::key_id_of_record(record));
            engine.writers.hold(group.lane, keys, true);
        }
    }
    let units: usize = group.slices.iter().map(|slice| slice.progress.units).sum();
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
    let budget = if group.alone { Budget::UNLIMITED } else { Budget::SHARED };
    if !engine.store.is_remote() {
        let mut txn = Txn::new(snapshot, engine.layout, slot, None)?;
        group::run(&mut txn, &mut group.slices, &*engine.host, budget);
        return Ok(txn);
    }
    group.slices.iter_mut().for_each(|slice| slice.rewind());
    let directory = engine.directory.lock().clone();
    let keys = group.slices.iter().flat_map(|slice| slice.keys());
    let expected = keys.map(|(db, key)| directory.meta_key(&engine.layout, db, key)).collect();
    let mut txn = Txn::new(snapshot, engine.layout, slot, Some(expected))?;
    *engine.directory.lock() = txn.directory();
    group::run_batching_reads(&mut txn, &mut group.slices, &*engine.host, budget)?;
    Ok(txn)
}
