//! The thread that keeps the backup up to date.
//!
//! Each round starts from the chain's head as the target has it. So a restart, a takeover and the end
//! of an outage are all the same case: go on from the head if the store still has the log after it,
//! and otherwise start a new chain. Snapshots and pruning take long, and have a thread of their own.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::{Mutex, MutexGuard};
use rutile_data::backup::{BackupState, Progress, Writer};
use rutile_data::change_log::{self, Commits, LogState, Position, Retention};
use xxhash_rust::xxh3::xxh3_64;

use super::layout::{ChainId, Commit, Head, SegmentId, SnapshotId};
use super::piece::{self, catch_fault};
use super::status::Report;
use super::takeover::{NO_MARK, Takeover};
use super::target::{self, Target};
use super::{retention, shown, upkeep};
use crate::config::backups::BackupOptions;
use crate::state::Services;

/// The job's name among the change log's readers.
const READER: &str = "backup";
/// The log is kept for this long after the job was last heard of, as across a restart.
const READER_LIFE_MS: u64 = 3_600_000;
/// A backlog of this size is given up when the store's disk runs short.
const COSTLY_BACKLOG_BYTES: u64 = 16 << 20;
/// A clock that goes back by more than this has been set, and does not just differ between front ends.
const CLOCK_SLACK_MS: u64 = 30_000;
const SEGMENT_BYTES: usize = 8 << 20;
/// A snapshot is due early once the log after the last is this many times its size, and at least
/// `MIN_LOG_BYTES`. That bounds the time of a restore.
const LOG_TO_SNAPSHOT_RATIO: u64 = 4;
const MIN_LOG_BYTES: u64 = 1 << 30;
/// Besides around each snapshot, the target is pruned and looked over this often.
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);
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

/// Whether the job can add to a chain.
enum Resumed {
    From(Head),
    /// Another server may still be doing so.
    NotYet,
    /// It needs a new one, for this cause.
    Never(String),
}

/// A thread that prunes, and takes a snapshot if one is needed.
struct Upkeep {
    thread: JoinHandle<Result<Option<(SnapshotId, u64)>>>,
    chain: ChainId,
    started: Instant,
    is_cancelled: Arc<AtomicBool>,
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
        if let Some(upkeep) = self.upkeep.take() {
            upkeep.is_cancelled.store(true, Relaxed);
            let _ = upkeep.thread.join();
        }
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

    fn resume(&mut self, chain: ChainId) -> Result<Resumed> {
        let head = match catch_fault(Head::read(&*self.target, chain))? {
            Ok(head) => head,
            Err(fault) => {
                self.cancel_upkeep();
                return Ok(Resumed::Never(fault.to_string()));
            }
        };
        if !self.takeover.permits(head, self.interval())? {
            return Ok(Resumed::NotYet);
        }
        if head.time_ms > self.services.state.clock.now_ms().saturating_add(CLOCK_SLACK_MS) {
            return Ok(Resumed::Never(format!(
                "the clock has gone back from {}",
                shown(head.time_ms)
            )));
        }
        let kept = match self.kept == Some(head.position) {
            true => self.kept,
            false => self.keep(head.position)?,
        };
        Ok(match kept {
            Some(position) => Resumed::From(Head { position, ..head }),
            None => Resumed::Never(format!(
                "the writes after {} are not in the change log, as the backup was off or too far \
                 behind, or the data has been replaced",
                shown(head.time_ms)
            )),
        })
    }

    /// `None` while another server may still be writing the backup.
    fn open_chain(&mut self) -> Result<Option<(ChainId, Head)>> {
        if let Some(chain) = self.chain.filter(|_| !self.takeover.may_be_replaced(self.interval()))
            && let Resumed::From(head) = self.resume(chain)?
        {
            return Ok(Some((chain, head)));
        }
        let (chains, database) =
            (ChainId::all(&*self.target)?, self.services.layout.store_identity());
        // A server that starts empty by mistake must not bury, and in time delete, the real backups.
        ensure!(
            chains.iter().all(|chain| chain.database == database),
            "{:?} holds the backups of another database. Give `backup-dir` a new place",
            self.place
        );
        let newest = chains.last().copied();
        match newest.map(|chain| self.resume(chain).map(|it| (chain, it))).transpose()? {
            Some((chain, Resumed::From(head))) => return Ok(Some((chain, head))),
            Some((_, Resumed::NotYet)) => return Ok(None),
            Some((_, Resumed::Never(cause))) => {
                // Under writes that the log cannot follow, snapshots would otherwise never be finished.
                ensure!(
                    self.upkeep.is_none(),
                    "{cause}. The backup starts afresh after its snapshot"
                );
                if self.report().log_failure.is_none() {
                    tracing::warn!("starting the backup afresh: {cause}");
                }
            }
            None => self.forget_progress()?,
        }
        self.start_chain(newest).map(Some)
    }

    /// Notes that the target has no backups, unless that looks like a disk that is not mounted.
    fn forget_progress(&mut self) -> Result<()> {
        if self.report().progress == Progress::default() {
            return Ok(());
        }
        ensure!(
            !self.target.is_absent(),
            "{:?} has had backups, and is gone. Mount its disk, or create the folder to start afresh",
            self.place
        );
        tracing::warn!("starting the backup afresh: {:?} has been emptied", self.place);
        self.report().progress = Progress::default();
        BackupState::clear(&*self.services.store)?;
        Ok(())
    }

    fn start_chain(&mut self, newest: Option<ChainId>) -> Result<(ChainId, Head)> {
        self.target.create()?;
        let (_, tip) = self.services.change_log().start(READER, self.retention())?;
        let chain = ChainId {
            number: newest.map_or(1, |newest| newest.number + 1),
            database: self.services.layout.store_identity(),
            started_ms: tip.time_ms,
        };
        let mark = self.takeover.mark;
        let head = Head { position: tip.position, time_ms: 0, snapshot: None, mark };
        if let Err(error) = head.write(&*self.target, chain) {
            // The target may be full, and without a chain no upkeep would ever prune it.
            if let Some(newest) = newest.filter(|_| Instant::now() >= self.rests_until) {
                self.rests_until = Instant::now() + SNAPSHOT_RETRY_PAUSE;
                let _ = retention::prune(&*self.target, newest, self.horizon_ms());
            }
            return Err(error);
        }
        (self.kept, self.rests_until) = (Some(tip.position), Instant::now());
        Ok((chain, head))
    }

    /// Adds all that has been committed by now. With nothing new, it still moves the head's time on.
    fn add_log(&mut self, chain: ChainId, mut head: Head) -> Result<()> {
        let services = self.services.clone();
        let log = services.change_log();
        // If the log has gone, the next round finds that out, and starts afresh.
        let Some(tip) = log.catch_up()?.filter(|tip| tip.position.history == head.position.history)
        else {
            self.kept = None;
            return Ok(());
        };
        loop {
            let Ok(Commits { commits, end }) = log.read(head.position, SEGMENT_BYTES)? else {
                self.kept = None;
                return Ok(());
            };
            // A restore takes the commits up to a moment, so their times must not decrease.
            let (mut contents, mut last_ms) = (Vec::new(), head.time_ms + 1);
            for commit in commits {
                last_ms = last_ms.max(commit.time_ms);
                Commit::encode(&change_log::Commit { time_ms: last_ms, ..commit }, &mut contents);
            }
            let (from, is_at_tip) = (head.position.offset, end.offset >= tip.position.offset);
            // More commits may follow within the same millisecond.
            let open_ms = if is_at_tip { last_ms.max(tip.time_ms) } else { last_ms };
            (head.position, head.time_ms) = (end, open_ms - 1);
            if end.offset > from {
                let segment = SegmentId { from, to: end.offset, time_ms: head.time_ms };
                piece::write(&*self.target, &chain.segment(segment), &contents)?;
            }
            head.write(&*self.target, chain)?;
            self.takeover.note_write();
            if let Some((SnapshotId { time_ms: snapshot_ms, .. }, _)) = head.snapshot {
                let restorable_ms = head.time_ms.max(snapshot_ms);
                self.report().progress = Progress { restorable_ms, snapshot_ms };
            }
            if self.keep(end)?.is_none() || is_at_tip || end.offset == from {
                return Ok(());
            }
        }
    }

    fn start_upkeep(&mut self, chain: ChainId, head: Head) -> Result<()> {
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

    fn cancel_upkeep(&self) {
        self.upkeep.iter().for_each(|upkeep| upkeep.is_cancelled.store(true, Relaxed));
    }

    /// Takes the outcome of the upkeep, if that has ended.
    fn collect_upkeep(&mut self) {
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
}
