//! The thread that keeps the backup up to date.
//!
//! Each round starts from the chain's head as the target has it. So a restart, a takeover and the end
//! of an outage are all the same case: go on from the head if the store still has the log after it,
//! and otherwise start a new chain.

mod chain;
mod schedule;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use parking_lot::{Mutex, MutexGuard};
use rutile_data::backup::{BackupState, Progress, Writer};
use rutile_data::change_log::{LogState, Position, Retention};
use xxhash_rust::xxh3::xxh3_64;

use self::schedule::Upkeep;
use crate::backup::layout::{ChainId, Head, SnapshotId};
use crate::backup::status::Report;
use crate::backup::takeover::{NO_MARK, Takeover};
use crate::backup::target::{self, Target};
use crate::config::backups::BackupOptions;
use crate::state::Services;

/// The job's name among the change log's readers.
const READER: &str = "backup";
/// The log is kept for this long after the job was last heard of, as across a restart.
const READER_LIFE_MS: u64 = 3_600_000;
/// A backlog of this size is given up when the store's disk runs short.
const COSTLY_BACKLOG_BYTES: u64 = 16 << 20;
const SNAPSHOT_RETRY_PAUSE: Duration = Duration::from_secs(10);
/// How long a stop waits for the last writes to reach the target, and then for the threads to give up.
const STOP_TIME: Duration = Duration::from_secs(5);
const CANCEL_TIME: Duration = Duration::from_secs(2);

/// Dropping it backs up what is left, and ends the job.
pub struct Job {
    stop: mpsc::Sender<()>,
    /// Its sender goes when the thread ends.
    ended: Mutex<mpsc::Receiver<()>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Job {
    /// `None` without `backup-dir`. It fails for bad options, and never for a target that is down.
    pub fn start(services: &Services) -> Result<Option<Self>> {
        let config = services.state.config.read().clone();
        let place = &config.backups.target;
        if place.is_empty() {
            // Backups have been turned off. On TiKV another front end may still have the option.
            if !services.state.on_tikv && BackupState::clear(&*services.store)? {
                services.change_log().release(READER)?;
            }
            return Ok(None);
        }
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let flag = is_cancelled.clone();
        let locate = |path: &str| config.output_path(path).unwrap_or_default();
        let target = target::open(place, locate, &config, Arc::new(move || flag.load(Relaxed)));
        let worker = Worker {
            services: services.clone(),
            target: target.context("cannot use `backup-dir`")?.into(),
            place: place.clone(),
            chain: None,
            takeover: Takeover::new(!services.state.on_tikv),
            kept: None,
            snapshot: None,
            upkeep: None,
            rests_until: Instant::now(),
            prunes_at: Instant::now(),
        };
        worker.report().is_on = true;
        let ((stop, stopping), (end, ended)) = (mpsc::channel(), mpsc::channel());
        let flag = is_cancelled.clone();
        thread::Builder::new().name("backup".into()).spawn(move || {
            worker.run(&stopping, &flag);
            drop(end);
        })?;
        Ok(Some(Self { stop, ended: Mutex::new(ended), is_cancelled }))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // This fails only if the thread has ended.
        let _ = self.stop.send(());
        if self.ended.get_mut().recv_timeout(STOP_TIME) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("leaving the last writes for the backup to take when it goes on");
            self.is_cancelled.store(true, Relaxed);
            let _ = self.ended.get_mut().recv_timeout(CANCEL_TIME);
        }
    }
}

/// Lets go of the job's backlog before that fills the store's disk. Whoever trims the log calls it,
/// since the job's own thread may hang on its target.
pub fn give_way(services: &Services, log: &mut LogState) {
    let is_short_of_space = || {
        let floor = services.state.config.read().backup_min_free_bytes();
        services.store.is_full()
            || services.state.disk_stats().is_some_and(|it| it.free_bytes < floor)
    };
    let end = log.end;
    log.readers.retain(|reader| {
        let is_costly = end.saturating_sub(reader.offset) > COSTLY_BACKLOG_BYTES;
        !(reader.name == READER && is_costly && is_short_of_space())
    });
}

struct Worker {
    services: Services,
    target: Arc<dyn Target>,
    /// The value of `backup-dir`.
    place: String,
    /// The chain that the last round added to.
    chain: Option<ChainId>,
    takeover: Takeover,
    /// From where the store keeps the log for the job.
    kept: Option<Position>,
    /// The last snapshot that this front end has finished, with its size, for the head to name.
    snapshot: Option<(ChainId, (SnapshotId, u64))>,
    upkeep: Option<Upkeep>,
    /// No upkeep starts before this.
    rests_until: Instant,
    prunes_at: Instant,
}

impl Worker {
    fn options(&self) -> BackupOptions {
        self.services.state.config.read().backups.clone()
    }

    fn interval(&self) -> Duration {
        Duration::from_millis(self.options().interval.ms)
    }

    /// The earliest moment that has to stay.
    fn horizon_ms(&self) -> u64 {
        self.services.state.clock.now_ms().saturating_sub(self.options().retention.ms)
    }

    fn report(&self) -> MutexGuard<'_, Report> {
        self.services.state.backups.0.lock()
    }

    fn run(mut self, stopping: &mpsc::Receiver<()>, is_cancelled: &AtomicBool) {
        loop {
            let started = Instant::now();
            let outcome = self.round();
            self.note(outcome);
            let waited = stopping.recv_timeout(self.interval().saturating_sub(started.elapsed()));
            if waited != Err(mpsc::RecvTimeoutError::Timeout) {
                break;
            }
        }
        if self.chain.is_some() {
            let outcome = self.advance(NO_MARK).and_then(|()| self.claim_role().map(drop));
            self.note(outcome);
        }
        is_cancelled.store(true, Relaxed);
        self.end_upkeep();
    }

    /// Logs only the start and the end of a run of failures. INFO has the latest cause.
    fn note(&self, outcome: Result<()>) {
        let failure = outcome.err().map(|error| format!("{error:#}"));
        let before = std::mem::replace(&mut self.report().log_failure, failure.clone());
        match (before, failure) {
            (None, Some(cause)) => {
                tracing::error!("cannot back up, and will go on trying: {cause}")
            }
            (Some(_), None) => tracing::info!("backing up works again"),
            _ => {}
        }
    }

    fn round(&mut self) -> Result<()> {
        if !self.claim_role()? {
            (self.chain, self.kept) = (None, None);
            self.cancel_upkeep();
            self.collect_upkeep();
            self.report().snapshot_failure = None;
            return Ok(());
        }
        let outcome = self.advance(self.takeover.mark);
        let published = self.claim_role();
        // While the target is down, the store has to be asked to go on keeping the log.
        let kept = self.kept.filter(|_| outcome.is_err());
        let held = kept.map_or(Ok(()), |position| self.keep(position).map(drop));
        outcome.and(published).and(held)
    }

    /// Returns whether this front end writes the backups. If so, it tells the others how far those
    /// reach, and otherwise it learns that.
    fn claim_role(&mut self) -> Result<bool> {
        let Services { state, store, .. } = &self.services;
        let writer = match &*state.membership.borrow() {
            Some(it) => Writer { node_id: it.own.node_id, joined_at: it.own.joined_at },
            None if state.on_tikv => return Err(anyhow!("this front end has lost its lease")),
            None => Writer::default(),
        };
        let Report { is_writer: was_writer, progress, .. } = self.report().clone();
        let progress = if was_writer { progress } else { Progress::default() };
        let own = BackupState { writer, target: xxh3_64(self.place.as_bytes()), progress };
        let stored = own.claim(&**store)?;
        let is_writer = stored.writer == writer;
        if is_writer && !was_writer {
            tracing::info!("this front end writes the backups, to {:?}", self.place);
        }
        let mut report = self.report();
        (report.is_writer, report.progress) = (is_writer, stored.progress);
        Ok(is_writer)
    }

    fn retention(&self) -> Retention {
        Retention { max_bytes: self.options().backlog_bytes, life_ms: READER_LIFE_MS }
    }

    /// Lets go of the log before `position`. If the store has all after it, returns that position under
    /// the log's current id.
    fn keep(&mut self, position: Position) -> Result<Option<Position>> {
        self.kept = self.services.change_log().keep(READER, position, self.retention())?.ok();
        Ok(self.kept)
    }

    /// Brings the backup up to date, and leaves `mark` in its head.
    fn advance(&mut self, mark: u64) -> Result<()> {
        self.collect_upkeep();
        let Some((chain, head)) = self.open_chain()? else { return Ok(()) };
        let mut head = Head { mark, ..head };
        self.chain = Some(chain);
        if let Some((_, snapshot)) = self.snapshot.filter(|(own, _)| *own == chain) {
            head.snapshot = head.snapshot.max(Some(snapshot));
        }
        // This comes first, since a target that is full takes nothing until it has been pruned.
        self.start_upkeep(chain, head)?;
        self.add_log(chain, head)
    }
}
