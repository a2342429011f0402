//! Converts a database from format 1, in place and in bounded steps.
//!
//! Each step is one transaction, which also stores how far the work has come. So a kill at any point
//! loses one step at most, and front ends that start together share the steps. Nobody is served
//! until the last has committed.
//!
//! The first step shuts earlier releases out for good. One that starts later refuses the format
//! record. One that is running cannot decode the new catalog, which each of its transactions reads,
//! and those under way conflict on their counters records.

mod format_1;
mod keys;
mod progress;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rutile_kv::{CommitError, Snapshot, Store, WriteBatch};
use rutile_txn::retry::{self, Failure};
use rutile_txn::{Buffer, Error, Result};

use self::progress::{Progress, Stage};
use crate::encoding::format::{FORMAT_VERSION, Feature, Format, FormatError, MIGRATING};
use crate::encoding::layout::{self, Layout};
use crate::keyspace::garbage;
use crate::keyspace::txn::Txn;
use crate::system::trimming::Status;

/// The counters record that the steps write through.
const COUNTERS: u32 = 0;
/// A step ends after this much work: about as many records, or kibibytes.
const WORK_PER_STEP: u64 = 16_384;
const GARBAGE_PER_PAGE: usize = 256;
/// A step whose outcome is unknown is safe to repeat. This many in a row fail the start.
const MAX_UNKNOWN_OUTCOMES: usize = 8;
const LOG_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum MigrationError {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(
        "the migration to format {FORMAT_VERSION} has stopped, and goes on at the next start: {0}"
    )]
    Interrupted(#[from] Error),
}

/// Brings the store to the current format, if it is in an earlier one. Setting `stop` ends it early.
pub fn run(store: &dyn Store, stop: &AtomicBool) -> std::result::Result<(), MigrationError> {
    let format = Format::read(&*store.snapshot().map_err(FormatError::from)?)?;
    let Some(format) = format.filter(Format::is_outdated) else { return Ok(()) };
    format.check_features()?;
    tracing::info!("migrating to format {FORMAT_VERSION}");
    let (mut logged_at, mut unknown_outcomes) = (Instant::now(), 0);
    while !stop.load(Ordering::Relaxed) {
        let progress = match retry::transact(store, step) {
            Ok(progress) => progress,
            Err(Failure::Unknown(cause)) if unknown_outcomes < MAX_UNKNOWN_OUTCOMES => {
                tracing::warn!(
                    "repeating a step of the migration: {}",
                    CommitError::Unknown(cause)
                );
                unknown_outcomes += 1;
                continue;
            }
            Err(failure) => return Err(failure.into_error().into()),
        };
        unknown_outcomes = 0;
        // This keeps steps from piling up in memory ahead of the disk.
        store.wait_until_durable();
        let Some(Progress { keys, total_keys, .. }) = progress else {
            tracing::info!("the migration is complete");
            return Ok(());
        };
        if logged_at.elapsed() >= LOG_INTERVAL {
            tracing::info!("migrated {keys} of {total_keys} keys");
            logged_at = Instant::now();
        }
    }
    Err(Error::Stopped("the server is stopping").into())
}

/// What the next step commits, and the progress after it. `None` once nothing is left to do.
fn step(snapshot: &dyn Snapshot) -> Result<(Option<WriteBatch>, Option<Progress>)> {
    let record = snapshot.get(layout::FORMAT)?.unwrap_or_default();
    let mut format =
        Format::decode(&record).map_err(|_| Error::Corrupt("the format record is unreadable"))?;
    if !format.is_outdated() {
        return Ok((None, None));
    }
    if format.version < FORMAT_VERSION {
        return begin(snapshot, format).map(|(batch, progress)| (Some(batch), Some(progress)));
    }
    let mut txn = Txn::new(snapshot, Layout::new(&format.seed), Some(COUNTERS))?;
    let mut progress = Progress::read(&mut txn.records)?;
    match progress.stage {
        Stage::Spreading => spread(&mut txn, &mut progress)?,
        Stage::Garbage => settle_garbage(&mut txn, &mut progress)?,
        Stage::Keys => keys::convert(&mut txn, &mut progress)?,
        Stage::Finishing => {
            restart_trimming(&mut txn)?;
            format.features.retain(|feature| feature.name != MIGRATING);
            txn.records.put(layout::FORMAT.into(), format.encode())?;
            Progress::delete(&mut txn.records)?;
            return Ok((txn.finish()?, None));
        }
    }
    progress.write(&mut txn.records)?;
    Ok((txn.finish()?, Some(progress)))
}

/// Converts the format record, the catalog and the counters records, all at once.
fn begin(snapshot: &dyn Snapshot, mut format: Format) -> Result<(WriteBatch, Progress)> {
    let mut records = Buffer::new(snapshot, true);
    let catalog = format_1::catalog(records.get(layout::CATALOG)?.as_deref())?;
    let mut total_keys = 0_i64;
    records.prefetch(catalog.counters.iter().copied().map(layout::counters))?;
    for key in catalog.counters.iter().copied().map(layout::counters) {
        let mut counters = format_1::counters(records.get(&key)?.as_deref())?;
        counters.key_counts.drop_flushed(&catalog);
        let keys = counters.key_counts.iter().map(|(_, counts)| counts.keys);
        total_keys = keys.fold(total_keys, i64::wrapping_add);
        records.put(key, counters.encode())?;
    }
    records.put(layout::CATALOG.into(), catalog.encode())?;
    format.version = FORMAT_VERSION;
    format.features.push(Feature { name: MIGRATING.into(), kind: None });
    records.put(layout::FORMAT.into(), format.encode())?;
    let progress = Progress { total_keys: total_keys.max(0) as u64, ..Progress::default() };
    progress.write(&mut records)?;
    Ok((records.into_batch(), progress))
}

/// Spreads one large keyspace. That comes first, so that its expiry index goes into its slots.
fn spread(txn: &mut Txn, progress: &mut Progress) -> Result<()> {
    let counts = txn.counts_at_root()?;
    match txn.keyspace_to_spread(&counts) {
        Some(keyspace) => txn.spread(keyspace)?,
        None => progress.enter(Stage::Garbage, layout::GARBAGE),
    }
    Ok(())
}

/// Deals with the garbage entries that would be wrong once records have moved. An entry for a whole
/// object, or for a flushed keyspace's expiry index, means the same in both formats.
fn settle_garbage(txn: &mut Txn, progress: &mut Progress) -> Result<()> {
    let end = layout::end_of(layout::GARBAGE);
    let entries = txn.records.scan(&progress.cursor, &end, GARBAGE_PER_PAGE)?;
    if entries.is_empty() {
        progress.enter(Stage::Keys, format_1::METAS);
    }
    for (entry, _) in entries {
        let prefix = layout::split_entry(&entry).map_or(&[][..], |(_, _, prefix)| prefix);
        if prefix.starts_with(format_1::METAS) {
            // The next stage meets these keys, and deletes them.
            txn.records.delete(entry.clone(), 0)?;
        } else if layout::object_of(prefix)
            .is_some_and(|id| layout::object(id).len() < prefix.len())
        {
            // A blob, whose object may be about to move.
            while garbage::delete_garbage_page(txn, &entry, GARBAGE_PER_PAGE)? == GARBAGE_PER_PAGE {
                if txn.work() >= WORK_PER_STEP {
                    return Ok(());
                }
            }
        }
        progress.cursor = layout::after(&entry);
        if txn.work() >= WORK_PER_STEP {
            break;
        }
    }
    Ok(())
}

/// The keys are in another order now, so a pass goes back to the start of the database that it is in.
fn restart_trimming(txn: &mut Txn) -> Result<()> {
    // A damaged status is for `rutile check` to report, and must not keep the data from being served.
    let mut status = match Status::read(txn) {
        Err(Error::Corrupt(_)) => return Ok(()),
        status => status?,
    };
    let passes = status.manual.iter_mut().map(|(pass, _)| pass).chain(&mut status.scheduled);
    let cursors = passes.map(|pass| &mut pass.mark.cursor).chain(&mut status.stopped_cursor);
    match cursors.map(|cursor| *cursor = format_1::start_of_database(*cursor)).count() {
        0 => Ok(()),
        _ => status.write(txn),
    }
}
