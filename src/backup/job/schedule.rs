//! When snapshots are taken and the target is pruned. Both take long, and have a thread of their own.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::{SNAPSHOT_RETRY_PAUSE, Worker};
use crate::backup::layout::{ChainId, Head, SnapshotId};
use crate::backup::upkeep;

/// A snapshot is due early once the log after the last is this many times its size, and at least
/// `MIN_LOG_BYTES`. That bounds the time of a restore.
const LOG_TO_SNAPSHOT_RATIO: u64 = 4;
const MIN_LOG_BYTES: u64 = 1 << 30;
/// Besides around each snapshot, the target is pruned and looked over this often.
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

/// A thread that prunes, and takes a snapshot if one is needed.
pub(super) struct Upkeep {
    thread: JoinHandle<Result<Option<(SnapshotId, u64)>>>,
    chain: ChainId,
    started: Instant,
    is_cancelled: Arc<AtomicBool>,
}

impl Worker {
    pub(super) fn start_upkeep(&mut self, chain: ChainId, head: Head) -> Result<()> {
        let (options, now) = (self.options(), Instant::now());
        let is_due = head.snapshot.is_none_or(|(last, bytes)| {
            let log_bytes = head.position.offset.saturating_sub(last.offset);
            let is_old = head.time_ms.saturating_sub(last.time_ms) >= options.snapshot_interval.ms;
            (is_old && log_bytes > 0)
                || log_bytes > bytes.saturating_mul(LOG_TO_SNAPSHOT_RATIO).max(MIN_LOG_BYTES)
        });
        let may_start = self.upkeep.is_none() && !self.services.state.is_stopping();
        if !may_start || now < self.rests_until || !(is_due || now >= self.prunes_at) {
            return Ok(());
        }
        let horizon_ms = self.horizon_ms();
        let (services, target) = (self.services.clone(), self.target.clone());
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let flag = is_cancelled.clone();
        let thread = thread::Builder::new().name("backup upkeep".into()).spawn(move || {
            let permit = || match flag.load(Relaxed) || services.state.is_stopping() {
                true => Err(io::Error::other("it was called off")),
                false => Ok(()),
            };
            upkeep::run(&services, &*target, (chain, head), is_due, horizon_ms, &permit)
        })?;
        self.upkeep = Some(Upkeep { thread, chain, started: now, is_cancelled });
        Ok(())
    }

    pub(super) fn cancel_upkeep(&self) {
        self.upkeep.iter().for_each(|upkeep| upkeep.is_cancelled.store(true, Relaxed));
    }

    /// Takes the outcome of the upkeep, if that has ended.
    pub(super) fn collect_upkeep(&mut self) {
        let Some(upkeep) = self.upkeep.take_if(|upkeep| upkeep.thread.is_finished()) else {
            return;
        };
        let outcome = upkeep.thread.join().unwrap_or_else(|_| Err(anyhow!("it has panicked")));
        // So snapshots take at most half of the time, however large the database is.
        let (now, mut rest) = (Instant::now(), upkeep.started.elapsed());
        let mut failure = None;
        match outcome {
            Ok(snapshot) => {
                self.snapshot = snapshot.map(|new| (upkeep.chain, new)).or(self.snapshot);
                self.prunes_at = now + PRUNE_INTERVAL;
            }
            Err(_) if upkeep.is_cancelled.load(Relaxed) || self.services.state.is_stopping() => {}
            Err(error) => {
                let cause = format!("cannot take a snapshot for the backup: {error:#}");
                tracing::error!("{cause}");
                (failure, rest) = (Some(cause), rest.max(SNAPSHOT_RETRY_PAUSE));
            }
        }
        self.rests_until = now + rest;
        let mut report = self.report();
        (report.snapshot_failure, report.is_taking_snapshot) = (failure, false);
    }

    /// Cancels the upkeep, and waits for its thread.
    pub(super) fn end_upkeep(&mut self) {
        self.cancel_upkeep();
        if let Some(upkeep) = self.upkeep.take() {
            let _ = upkeep.thread.join();
        }
    }
}
