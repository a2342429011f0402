//! Housekeeping for the embedded store: a watchdog, and giving space back.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::committer::RENEW_INTERVAL;
use crate::{Shared, stop_process};

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// A background error can leave fjall's commit stalled for good. No healthy one takes this long.
const MAX_COMMIT_TIME: Duration = Duration::from_secs(300);

const RECLAIM_INTERVAL: Duration = Duration::from_secs(2);
/// Less than this is not worth a full compaction.
const MIN_FREED_BYTES: u64 = 4 << 20;
/// A full compaction rewrites every table, so it waits until this share of them is dead.
const MIN_FREED_SHARE: u64 = 4;
/// A full compaction holds up the ordinary ones, so it waits for an interval with fewer writes.
const QUIET_BYTES: u64 = 1 << 20;
/// fjall leaves a journal only once it is this long.
const JOURNAL_BYTES: usize = 64 << 20;
const PADDING_STEP_BYTES: usize = 4 << 20;

/// Stops the process if a commit hangs, and notices when the disk fills or has room again.
pub fn watch(shared: &Shared, min_free_bytes: u64) {
    while pause(shared, WATCH_INTERVAL).is_ok() {
        let writing_since = shared.state.lock().writing_since;
        if writing_since.is_some_and(|since| since.elapsed() > MAX_COMMIT_TIME) {
            stop_process(format!("a commit has taken over {} s", MAX_COMMIT_TIME.as_secs()));
        }
        let full = shared.disk.is_full(min_free_bytes);
        match (shared.full.swap(full, Ordering::Relaxed), full) {
            (false, true) => tracing::warn!("the disk is nearly full: writes are refused"),
            (true, false) => tracing::info!("the disk has room again"),
            _ => {}
        }
    }
}

/// fjall compacts and deletes tables only as writes come in, so an idle store would keep deleted data
/// and replaced tables for ever.
pub fn reclaim(shared: &Shared) {
    let Err(stop) = reclaim_until_stopped(shared);
    if let Stop::Failed(error) = stop {
        stop_process(format!("a compaction failed: {error}"));
    }
}

fn reclaim_until_stopped(shared: &Shared) -> Result<Infallible, Stop> {
    let (mut written_before, mut untidy_intervals) = (0, 0u64);
    loop {
        pause(shared, RECLAIM_INTERVAL)?;
        let written = shared.state.lock().written_bytes;
        let quiet = written - std::mem::replace(&mut written_before, written) < QUIET_BYTES;
        compact_if_due(shared, quiet)?;
        if quiet {
            untidy_intervals =
                if shared.disk.has_spare_tables() { untidy_intervals + 1 } else { 0 };
            // Ever more rarely, since a snapshot or a compaction may be using them for hours.
            if untidy_intervals.is_power_of_two() {
                release_old_versions(shared)?;
            }
        }
    }
}

fn compact_if_due(shared: &Shared, quiet: bool) -> Result<(), Stop> {
    let freed = shared.state.lock().count.freed_bytes;
    let tables = shared.disk.table_bytes();
    let is_due = quiet && freed >= MIN_FREED_BYTES.max(tables / MIN_FREED_SHARE);
    // The old tables stay until the new ones are whole.
    let needed = tables.saturating_sub(freed) + 2 * JOURNAL_BYTES as u64;
    if (is_due || shared.reclaim_wanted.load(Ordering::Relaxed))
        && !shared.disk.has_less_room_than(needed)
    {
        shared.reclaim_wanted.store(false, Ordering::Relaxed);
        compact(shared)?;
        tracing::info!("compacted {tables} bytes of tables to {}", shared.disk.table_bytes());
        shared.state.lock().count.freed_bytes -= freed;
    }
    Ok(())
}

#[derive(Debug, thiserror::Error)]
enum Stop {
    #[error("the store is closing")]
    Closed,
    #[error(transparent)]
    Failed(#[from] fjall::Error),
}

fn compact(shared: &Shared) -> Result<(), Stop> {
    // The journal holds the deleted data too, and the only way to be rid of it is to fill it.
    let journals = || shared.disk.journals().map_err(fjall::Error::Io);
    let old = journals()?;
    for _ in 0..JOURNAL_BYTES / PADDING_STEP_BYTES {
        if journals()?.iter().any(|journal| !old.contains(journal)) {
            break;
        }
        shared.disk.pad_journal(PADDING_STEP_BYTES)?;
        flush(shared)?;
    }
    release_old_versions(shared)?;
    shared.disk.compact()?;
    release_old_versions(shared)
}

/// fjall drops old versions and files only during a flush, and only if no snapshot needs them. So
/// this flushes, waits for the published snapshot to be renewed, and flushes again.
fn release_old_versions(shared: &Shared) -> Result<(), Stop> {
    flush(shared)?;
    pause(shared, 2 * RENEW_INTERVAL)?;
    flush(shared)
}

fn flush(shared: &Shared) -> Result<(), Stop> {
    shared.disk.start_flush()?;
    while shared.disk.is_flushing() {
        pause(shared, Duration::from_millis(10))?;
    }
    Ok(())
}

fn pause(shared: &Shared, time: Duration) -> Result<(), Stop> {
    let mut state = shared.state.lock();
    shared.closing.wait_while_for(&mut state, |state| !state.closed, time);
    if state.closed { Err(Stop::Closed) } else { Ok(()) }
}
