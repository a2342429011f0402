//! Writing accepted commits to fjall, syncing them and publishing snapshots.
//!
//! One thread does so at a time. By default a transaction that ran for long hands its batch to the
//! committer thread, so that its worker can run the next one meanwhile. A short one writes its own
//! batch, which saves two thread switches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use crate::commit_state::{CommitState, Published, Sequence};
use crate::disk::CommitCount;
use crate::{Fsync, Shared, stop_process};

/// An idle store still renews its snapshot, since an old one pins memtables and table files.
pub const RENEW_INTERVAL: Duration = Duration::from_millis(200);
const LAZY_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// How far writing has got.
pub struct Progress {
    /// The count in the last batch that was written.
    saved: CommitCount,
    /// The count in the last batch that was synced.
    synced: CommitCount,
    last_sync: Instant,
    /// A moving average of the time that writing and syncing a batch takes.
    write_time: Duration,
}

impl Progress {
    pub fn new(count: CommitCount) -> Self {
        let (last_sync, write_time) = (Instant::now(), Duration::ZERO);
        Self { saved: count, synced: count, last_sync, write_time }
    }
}

pub fn run(shared: &Shared) {
    let mut state = shared.state.lock();
    loop {
        if state.is_writing || (state.pending.is_empty() && !state.closed) {
            shared.committer_wanted.wait_for(&mut state, RENEW_INTERVAL);
        }
        if !state.is_writing {
            let closed = state.closed;
            write_pending(shared, &mut state);
            if closed {
                return;
            }
        }
    }
}

/// Returns once a commit that has just been accepted is being written, which bounds what is pending.
pub fn submit(
    shared: &Shared,
    state: &mut MutexGuard<CommitState>,
    sequence: Sequence,
    run_time: Duration,
) {
    if shared.commit_thread.unwrap_or(run_time >= state.progress.write_time / 2) {
        shared.committer_wanted.notify_one();
        shared.progress.wait_while(state, |state| state.last_taken < sequence);
        return;
    }
    let is_unpublished = |state: &CommitState| state.last_published < sequence;
    shared.progress.wait_while(state, |state| state.is_writing && is_unpublished(state));
    if is_unpublished(state) {
        write_pending(shared, state);
    }
}

fn write_pending(shared: &Shared, state: &mut MutexGuard<CommitState>) {
    let (batches, sequence) = (std::mem::take(&mut state.unwritten), state.last_accepted);
    let has_batches = !batches.is_empty();
    let Progress { saved, synced, last_sync, write_time } = state.progress;
    state.last_taken = sequence;
    state.count.commits += u64::from(has_batches || state.count != saved);
    let (count, started) = (state.count, Instant::now());
    let sync = count != synced
        && match state.fsync {
            Fsync::Always => true,
            Fsync::EverySecond => state.closed || started - last_sync >= LAZY_SYNC_INTERVAL,
            Fsync::No => state.closed,
        };
    (state.is_writing, state.writing_since) = (true, Some(started));
    shared.progress.notify_all();

    let replaced = MutexGuard::unlocked(state, || {
        let written = match (count != saved, sync) {
            (true, _) => shared.disk.write(batches, count, sync),
            (false, true) => shared.disk.sync(count),
            (false, false) => Ok(()),
        };
        written.unwrap_or_else(|error| stop_process(format!("a write failed: {error}")));
        shared.published.swap(Arc::new(Published { sequence, snapshot: shared.disk.snapshot() }))
    });
    (state.progress.saved, state.writing_since) = (count, None);
    if sync {
        (state.progress.synced, state.progress.last_sync) = (count, started);
    }
    if has_batches {
        state.progress.write_time = (write_time * 7 + started.elapsed()) / 8;
    }
    let published = state.mark_published(sequence);
    // More callbacks may be queued while these run.
    loop {
        let due = state.take_due_callbacks();
        if due.is_empty() {
            break;
        }
        MutexGuard::unlocked(state, || due.into_iter().for_each(|then| then()));
    }
    state.is_writing = false;
    shared.progress.notify_all();
    if (!state.pending.is_empty() && shared.commit_thread != Some(false)) || state.closed {
        shared.committer_wanted.notify_one();
    }
    MutexGuard::unlocked(state, || drop((published, replaced)));
}
