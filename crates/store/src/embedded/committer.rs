//! Writing accepted commits to fjall, syncing them and publishing snapshots.
//!
//! One thread does so at a time. A transaction that ran for long hands its batch to the committer,
//! so that the next can run meanwhile. Any other writes itself: that saves two hand-offs, and a
//! larger group gathers behind it.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::disk::Tally;
use super::ledger::{Ledger, Published, Sequence};
use super::{Fsync, Shared, stop_process};

/// An idle store still renews its snapshot, since an old one pins memtables and table files.
pub const RENEW_INTERVAL: Duration = Duration::from_millis(200);
const LAZY_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// How far writing has got.
pub struct Progress {
    saved: Tally,
    synced: Tally,
    last_sync: Instant,
    /// A running average.
    write_time: Duration,
}

impl Progress {
    pub fn new(tally: Tally) -> Self {
        let (last_sync, write_time) = (Instant::now(), Duration::ZERO);
        Self { saved: tally, synced: tally, last_sync, write_time }
    }
}

pub fn run(shared: &Shared) {
    let mut ledger = shared.ledger.lock();
    loop {
        if ledger.has_writer || (ledger.pending.is_empty() && !ledger.closed) {
            shared.accepted.wait_for(&mut ledger, RENEW_INTERVAL);
        }
        if !ledger.has_writer {
            let closed = ledger.closed;
            write_pending(shared, &mut ledger);
            if closed {
                return;
            }
        }
    }
}

/// Returns once a commit that has just been accepted is being written, which bounds what is pending.
pub fn submit(
    shared: &Shared,
    ledger: &mut MutexGuard<Ledger>,
    sequence: Sequence,
    run_time: Duration,
) {
    if shared.hands_off && run_time >= ledger.progress.write_time / 2 {
        shared.accepted.notify_one();
        shared.progress.wait_while(ledger, |ledger| ledger.last_taken < sequence);
        return;
    }
    let is_unpublished = |ledger: &Ledger| ledger.published.sequence < sequence;
    shared.progress.wait_while(ledger, |ledger| ledger.has_writer && is_unpublished(ledger));
    if is_unpublished(ledger) {
        write_pending(shared, ledger);
    }
}

fn write_pending(shared: &Shared, ledger: &mut MutexGuard<Ledger>) {
    let (batches, sequence) = (ledger.pending.clone(), ledger.last_accepted);
    let Progress { saved, synced, last_sync, write_time } = ledger.progress;
    ledger.last_taken = sequence;
    ledger.tally.commits += u64::from(!batches.is_empty() || ledger.tally != saved);
    let (tally, started) = (ledger.tally, Instant::now());
    let sync = tally != synced
        && match ledger.fsync {
            Fsync::Always => true,
            Fsync::EverySecond => ledger.closed || started - last_sync >= LAZY_SYNC_INTERVAL,
            Fsync::No => ledger.closed,
        };
    (ledger.has_writer, ledger.writing_since) = (true, Some(started));
    shared.progress.notify_all();

    let snapshot = MutexGuard::unlocked(ledger, || {
        let written = match (tally != saved, sync) {
            (true, _) => shared.disk.write(&batches, tally, sync),
            (false, true) => shared.disk.sync(tally),
            (false, false) => Ok(()),
        };
        written.unwrap_or_else(|error| stop_process(format!("a write failed: {error}")));
        shared.disk.snapshot()
    });
    (ledger.progress.saved, ledger.writing_since) = (tally, None);
    if sync {
        (ledger.progress.synced, ledger.progress.last_sync) = (tally, started);
    }
    if !batches.is_empty() {
        ledger.progress.write_time = (write_time * 7 + started.elapsed()) / 8;
    }
    ledger.publish(Published { sequence, snapshot });
    while let Some(then) = ledger.next_callback() {
        MutexGuard::unlocked(ledger, then);
    }
    ledger.has_writer = false;
    shared.progress.notify_all();
    if !ledger.pending.is_empty() || ledger.closed {
        shared.accepted.notify_one();
    }
    if !batches.is_empty() {
        MutexGuard::unlocked(ledger, || drop(batches));
    }
}
