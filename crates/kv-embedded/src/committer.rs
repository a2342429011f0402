//! Writing accepted commits to the log, syncing them and publishing them.
//!
//! One thread does so at a time. By default a transaction that is large or long, or has others waiting
//! behind it, hands its commit to the committer thread, so that its worker can run the next one
//! meanwhile. Any other writes its own, which saves two thread switches.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rutile_kv::Callback;

use crate::commit_state::CommitState;
use crate::log::{Frame, Log};
use crate::{Fsync, Shared};

/// Handing a commit over costs more than running a shorter transaction beside its sync would save.
const MIN_OVERLAPPED_TIME: Duration = Duration::from_micros(400);
/// A commit of this size takes long to write, however quickly its transaction ran.
const MIN_OVERLAPPED_BYTES: usize = 64 << 10;

pub fn run(shared: &Shared) {
    let mut state = shared.state.lock();
    loop {
        let is_idle = |state: &CommitState| state.unwritten.is_empty() && !state.closed;
        shared.committer_wanted.wait_while(&mut state, |state| state.is_writing || is_idle(state));
        if state.unwritten.is_empty() {
            return;
        }
        write_accepted(shared, &mut state);
    }
}

/// `run_time` is how long the frame's transaction ran.
pub fn is_worth_overlapping(state: &CommitState, frame: &Frame, run_time: Duration) -> bool {
    frame.encoded_bytes() >= MIN_OVERLAPPED_BYTES
        || run_time >= MIN_OVERLAPPED_TIME.max(state.write_time / 2)
}

/// Accepts a numbered commit in its turn. Returns once it is being written, which bounds the commits
/// that wait. `overlaps` asks for the committer thread to write it.
pub fn submit(
    shared: &Shared,
    state: &mut MutexGuard<CommitState>,
    frame: Frame,
    on_durable: Option<Callback>,
    overlaps: bool,
) {
    let sequence = frame.sequence;
    shared.accepted.wait_while(state, |state| state.last_accepted + 1 < sequence);
    state.accept(frame, on_durable);
    shared.accepted.notify_all();
    let is_waiting = |state: &CommitState| state.last_taken < sequence;
    // The committer thread ends when the store closes, which a checkpoint may outlast.
    if !state.closed && shared.commit_thread.unwrap_or(overlaps) {
        shared.committer_wanted.notify_one();
        shared.progress.wait_while(state, |state| is_waiting(state));
        return;
    }
    let is_unpublished = |state: &CommitState| state.last_published < sequence;
    shared.progress.wait_while(state, |state| state.is_writing && is_unpublished(state));
    if is_waiting(state) {
        write_accepted(shared, state);
    }
}

fn write_accepted(shared: &Shared, state: &mut MutexGuard<CommitState>) {
    let (frames, sequence) = (std::mem::take(&mut state.unwritten), state.last_accepted);
    let (syncs, started) = (state.fsync == Fsync::Always, Instant::now());
    let log = shared.log.as_ref().filter(|_| !state.has_failed);
    state.last_taken = sequence;
    state.is_writing = true;
    shared.progress.notify_all();
    MutexGuard::unlocked(state, move || {
        let Some(log) = log else { return };
        match log.append(&frames, syncs) {
            Ok(()) if syncs => _ = shared.sync_log(log),
            Ok(()) => {}
            Err(error) => shared.halt(&format!("a write failed: {error}")),
        }
    });
    state.write_time = (state.write_time * 7 + started.elapsed()) / 8;
    if !state.has_failed {
        shared.publish(state, sequence);
    }
    // More callbacks may be queued while these run.
    while let due = state.take_due_callbacks()
        && !due.is_empty()
    {
        MutexGuard::unlocked(state, || due.into_iter().for_each(|then| then()));
    }
    state.is_writing = false;
    shared.progress.notify_all();
    if (!state.unwritten.is_empty() && shared.commit_thread != Some(false)) || state.closed {
        shared.committer_wanted.notify_one();
    }
}

impl Shared {
    pub fn sync_log(&self, log: &Log) -> io::Result<()> {
        log.sync().inspect_err(|error| self.halt(&format!("a sync failed: {error}")))
    }

    /// After a failed write or sync, what is on disk is unknown.
    pub fn halt(&self, cause: &str) {
        self.folder.files.halt(cause);
        self.state.lock().has_failed = true;
        self.progress.notify_all();
        self.memtable_changed.notify_all();
    }
}
