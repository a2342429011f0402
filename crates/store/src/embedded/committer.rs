//! The one thread that writes records to fjall, syncs them and publishes snapshots.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::ledger::Published;
use super::{Fsync, Shared, stop_process};

/// An idle store still renews its snapshot, since an old one pins memtables and table files.
pub const RENEW_INTERVAL: Duration = Duration::from_millis(200);
const LAZY_SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub fn run(shared: &Shared) {
    let mut last_sync = Instant::now();
    let mut ledger = shared.ledger.lock();
    let mut saved = ledger.tally;
    let mut synced = saved;
    loop {
        if ledger.pending.is_empty() && !ledger.closed {
            shared.accepted.wait_for(&mut ledger, RENEW_INTERVAL);
        }
        let (batches, sequence, closed) =
            (ledger.pending.clone(), ledger.last_accepted, ledger.closed);
        ledger.last_taken = sequence;
        ledger.tally.commits += u64::from(!batches.is_empty() || ledger.tally != saved);
        let (tally, started) = (ledger.tally, Instant::now());
        let sync = tally != synced
            && match ledger.fsync {
                Fsync::Always => true,
                Fsync::EverySecond => closed || started - last_sync >= LAZY_SYNC_INTERVAL,
                Fsync::No => closed,
            };
        ledger.writing_since = Some(started);
        shared.progress.notify_all();

        let snapshot = MutexGuard::unlocked(&mut ledger, || {
            let written = match (tally != saved, sync) {
                (true, _) => shared.disk.write(&batches, tally, sync),
                (false, true) => shared.disk.sync(tally),
                (false, false) => Ok(()),
            };
            written.unwrap_or_else(|error| stop_process(format!("a write failed: {error}")));
            shared.disk.snapshot()
        });
        saved = tally;
        if sync {
            (synced, last_sync) = (tally, started);
        }
        ledger.writing_since = None;
        let callbacks = ledger.publish(Published { sequence, snapshot });
        MutexGuard::unlocked(&mut ledger, || {
            callbacks.into_iter().for_each(|then| then());
            drop(batches);
        });
        if closed {
            return;
        }
    }
}
