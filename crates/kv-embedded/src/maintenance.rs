//! What is done by the clock: lazy syncs, sorting new keys, and noticing that the disk is full or that
//! writes are few.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::log::Log;
use crate::{Fsync, Shared};

const TICK: Duration = Duration::from_millis(250);
const TICKS_PER_SYNC: u64 = 4;
/// The store is *quiet* when less than [`QUIET_BYTES`] have been logged in this many ticks.
const QUIET_TICKS: u64 = 8;
const QUIET_BYTES: u64 = 64 << 10;
/// Room is kept for this many times `memtable-size`: two checkpoints, and the steps of a compaction.
const RESERVED_MEMTABLES: u64 = 4;

pub fn run(shared: &Shared, log: &Log, min_free_bytes: u64) {
    let (mut logged_before, mut due) = (0, Instant::now());
    for tick in 1.. {
        // The time that a tick's work takes must not add up to later syncs.
        due = Instant::now().max(due + TICK);
        let mut state = shared.state.lock();
        shared.closing.wait_while_until(&mut state, |state| !state.closed, due);
        if state.closed || state.has_failed {
            return;
        }
        let is_busy = state.logged_bytes - logged_before >= QUIET_BYTES;
        state.is_quiet &= !is_busy;
        if tick % QUIET_TICKS == 0 {
            (state.is_quiet, logged_before) = (!is_busy, state.logged_bytes);
        }
        let syncs = tick % TICKS_PER_SYNC == 0 && state.fsync != Fsync::No;
        drop(state);
        if syncs && shared.sync_log(log).is_err() {
            return;
        }
        shared.published.load().layers.active.index.sort_backlogs();
        note_room(shared, min_free_bytes);
    }
}

/// Looks at the disk, and has writes refused or taken again.
pub fn note_room(shared: &Shared, min_free_bytes: u64) {
    let full = is_full(shared, min_free_bytes);
    match (shared.full.swap(full, Relaxed), full) {
        (false, true) => tracing::warn!("the disk is nearly full: writes are refused"),
        (true, false) => tracing::info!("the disk has room again"),
        _ => {}
    }
}

/// Deleting needs room too, so other writes are refused well before there is none.
pub fn is_full(shared: &Shared, min_free_bytes: u64) -> bool {
    let reserve = shared
        .table_bytes
        .load(Relaxed)
        .min(RESERVED_MEMTABLES * shared.memtable_bytes.load(Relaxed));
    shared.free_disk_bytes().is_ok_and(|room| room < min_free_bytes.saturating_add(reserve))
}
