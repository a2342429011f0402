//! Saves snapshots to `dbfilename`: on request, on the schedule of `save`, and at a stop.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rutile_commands::{Error, Result};
use rutile_data::keyspace::ChangeReading;
use rutile_data::transfer::{self, Progress};

use super::Shutdown;
use super::export::Export;
use super::snapshot_file::{self, Owner};
use crate::client::MAX_WAIT_TIME;
use crate::observe::InfoSection;
use crate::observe::metrics::Page;
use crate::observe::statistics::Count;
use crate::state::Services;
use crate::{backend, folder};

const SCHEDULE_INTERVAL: Duration = Duration::from_millis(250);
/// The schedule rests this many times as long as the last save took, so that saving takes no more
/// than a fifth of the time, however large the database is.
const REST_FACTOR: u32 = 4;
/// It rests this many times as long as it took to learn that no save is due.
const POLL_REST_FACTOR: u32 = 20;
/// It rests at least this long after a failure.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Saves {
    /// When the last good save ended, in Unix seconds.
    pub last_end: u64,
    /// Whether the stop is to save. `None` leaves it to the option `save`.
    pub at_stop: Option<bool>,
    running: Option<(Instant, Progress)>,
    /// The running save is to give way to that of a stop.
    is_cancelled: bool,
    last_seconds: Option<u64>,
    /// Why the last save failed, if it did.
    failure: Option<String>,
    count: u64,
    failures_in_a_row: u64,
    saved_changes: u64,
    /// The state of the database that the file holds, and since when.
    saved: ChangeReading,
    saved_at: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Saves {
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn add_metrics(&self, page: &mut Page) {
        page.gauge(
            "last_save_timestamp_seconds",
            "When this front end last saved a snapshot, or else started.",
            self.last_end,
        );
        page.gauge(
            "last_save_failed",
            "1 if this front end's latest snapshot was not written.",
            self.has_failed(),
        );
    }

    /// `changes` counts all that this front end has made.
    pub fn section(&self, changes: u64) -> InfoSection {
        let seconds = |seconds: Option<u64>| seconds.map_or("-1".into(), |n| n.to_string());
        let (started, progress) = self.running.unzip();
        let Progress { keys, total_keys } = progress.unwrap_or_default();
        let fields = [
            ("loading", "0".into()),
            ("async_loading", "0".into()),
            ("rdb_changes_since_last_save", changes.saturating_sub(self.saved_changes).to_string()),
            ("current_save_keys_processed", keys.to_string()),
            ("current_save_keys_total", total_keys.to_string()),
            ("rdb_bgsave_in_progress", u8::from(started.is_some()).to_string()),
            ("rdb_last_save_time", self.last_end.to_string()),
            ("rdb_last_bgsave_status", if self.has_failed() { "err" } else { "ok" }.into()),
            ("rdb_last_bgsave_time_sec", seconds(self.last_seconds)),
            ("rdb_current_bgsave_time_sec", seconds(started.map(|at| at.elapsed().as_secs()))),
            ("rdb_saves", self.count.to_string()),
            ("rdb_saves_consecutive_failures", self.failures_in_a_row.to_string()),
            ("current_fork_perc", format!("{:.2}", 100.0 * keys as f64 / total_keys.max(1) as f64)),
        ];
        InfoSection {
            title: "Persistence",
            fields: fields.map(|(name, n)| (name.into(), n)).into(),
        }
    }
}

/// Learns how far behind the database the file is, which a restart must not forget.
pub fn start(Services { state, store, layout, .. }: &Services) -> transfer::Result<()> {
    let path = state.config.read().snapshot_path();
    let saved = match snapshot_file::owner(&path, &**store, *layout)? {
        Owner::Saved(activity) => activity,
        Owner::Nobody => ChangeReading::default(),
        Owner::Backup | Owner::Unnamed => {
            tracing::warn!(
                "not loading {path:?}, as the store has data of its own. \
                 `rutile import --replace` restores a backup"
            );
            ChangeReading::default()
        }
        // Redis's file stays as it is until there is something new to save.
        Owner::Loaded => backend::read(&**store, *layout, ChangeReading::read)?,
        Owner::Other => {
            tracing::warn!("saves will fail: {}", snapshot_file::not_replaced(&path));
            ChangeReading::default()
        }
    };
    let mut saves = state.transfers.saves.lock();
    (saves.saved, saves.saved_at) = (saved, Some(Instant::now()));
    saves.last_end = state.clock.now().as_secs();
    Ok(())
}

/// SAVE and BGSAVE.
pub fn save(services: Services, in_background: bool) -> Result<()> {
    let running = Running::begin(services, false);
    let running = running.ok_or(Error::other("Background save already in progress"))?;
    // The client waits for the first of two messages: the snapshot is taken, or the save has ended.
    let (tell, told) = mpsc::channel();
    tokio::task::spawn_blocking(move || {
        let saved = running.finish(|| drop(in_background.then(|| tell.send(Ok(())))));
        let _ = tell.send(saved);
    });
    let told = told.recv().map_err(|_| Error::HangUp)?;
    told.map_err(|error| Error::other(format_args!("cannot save: {error}")))
}

pub async fn keep_schedule(services: Services) {
    let Services { state, executor, .. } = &services;
    while state.sleep_unless_stopping(SCHEDULE_INTERVAL).await {
        let points = state.config.read().snapshots.save_rules.clone();
        let (saved, least_changes) = {
            let saves = state.transfers.saves.lock();
            let is_resting = saves.rests_until.is_some_and(|until| Instant::now() < until);
            let age = saves.saved_at.map_or(0, |at| at.elapsed().as_secs());
            let due = points.iter().filter(|point| !is_resting && age >= point.seconds);
            (saves.saved, due.map(|point| point.changes).min())
        };
        let Some(least_changes) = least_changes else { continue };
        let (asked_at, activity) = (Instant::now(), executor.read(ChangeReading::read).await);
        if activity.is_ok_and(|now| now.since(saved) >= least_changes)
            && let Some(running) = Running::begin(services.clone(), false)
        {
            // The outcome is logged, and shown by INFO.
            let _ = tokio::task::spawn_blocking(move || running.finish(|| {})).await;
        } else {
            // On a large database the question reads a record in every slot.
            state
                .sleep_unless_stopping((asked_at.elapsed() * POLL_REST_FACTOR).min(RETRY_PAUSE))
                .await;
        }
    }
}

/// Saves for SHUTDOWN, whose client takes the closing of its connection to mean that the file is
/// there. Writes are held back from now on. Returns whether the file is up to date.
pub fn before_shutdown(services: &Services, how: Shutdown) -> bool {
    services.state.own_pause.start(MAX_WAIT_TIME, false);
    save_finally(services, how.saves == Some(true))
}

/// Saves what has changed, if the stop calls for it. The clients have gone.
pub fn at_stop(services: &Services) {
    let state = &services.state;
    let asked = state.transfers.saves.lock().at_stop;
    if asked.unwrap_or_else(|| !state.config.read().snapshots.save_rules.is_empty()) {
        save_finally(services, false);
    }
}

fn save_finally(services: &Services, even_if_unchanged: bool) -> bool {
    let running = loop {
        if let Some(running) = Running::begin(services.clone(), true) {
            break running;
        }
        services.state.transfers.saves.lock().is_cancelled = true;
        std::thread::sleep(CANCEL_POLL_INTERVAL);
    };
    let (saved, path) =
        (services.state.transfers.saves.lock().saved, services.state.config.read().snapshot_path());
    let now = backend::read(&*services.store, services.layout, ChangeReading::read);
    let is_unchanged = path.exists() && now.is_ok_and(|now| now.since(saved) == 0);
    (is_unchanged && !even_if_unchanged) || running.finish(|| {}).is_ok()
}

/// The one save that may be under way. Dropping it lets the next begin.
struct Running {
    services: Services,
    /// This is the save that the server makes as it stops, so stopping does not cancel it.
    is_final: bool,
    started: Instant,
}

impl Running {
    fn begin(services: Services, is_final: bool) -> Option<Self> {
        let started = Instant::now();
        match &mut *services.state.transfers.saves.lock() {
            Saves { running: Some(_), .. } => return None,
            saves => {
                (saves.running, saves.is_cancelled) = (Some((started, Progress::default())), false)
            }
        }
        Some(Self { services, is_final, started })
    }

    /// Writes the file, and records the outcome. `has_begun` is called once the snapshot is taken.
    fn finish(self, has_begun: impl FnOnce()) -> transfer::Result<()> {
        let state = &self.services.state;
        let changes = state.statistics.total(Count::Changes);
        let written = self.write(has_begun);
        let (now, mut saves) = (Instant::now(), state.transfers.saves.lock());
        let (time, failure) = (now - self.started, written.as_ref().err().map(ToString::to_string));
        let least_rest = if failure.is_some() { RETRY_PAUSE } else { Duration::ZERO };
        saves.rests_until = Some(now + (time * REST_FACTOR).max(least_rest));
        saves.last_seconds = Some(time.as_secs());
        // The schedule tries again and again, which must not fill the log.
        if let Some(cause) = failure.as_ref().filter(|_| failure != saves.failure || self.is_final)
        {
            tracing::error!("cannot save: {cause}");
        }
        saves.failures_in_a_row = if failure.is_some() { saves.failures_in_a_row + 1 } else { 0 };
        saves.failure = failure;
        (saves.saved, saves.saved_at) = (written?, Some(now));
        (saves.saved_changes, saves.count) = (changes, saves.count + 1);
        saves.last_end = state.clock.now().as_secs();
        Ok(())
    }

    fn write(&self, has_begun: impl FnOnce()) -> transfer::Result<ChangeReading> {
        let Services { state, store, layout, .. } = &self.services;
        let config = state.config.read().clone();
        let path = config.snapshot_path();
        snapshot_file::check_replaceable(&path, &**store, *layout)?;
        let permit = || match self.is_final {
            true => self.services.check_room(),
            false if state.transfers.saves.lock().is_cancelled => {
                Err(io::Error::other("the server is stopping"))
            }
            false => self.services.permit_file(),
        };
        let mut export = Export::begin(&**store, *layout, &permit)?;
        export.compresses = config.snapshots.compresses;
        has_begun();
        folder::create(&config)?;
        snapshot_file::keep_if_backup(&path, &**store, *layout)?;
        let saved = export.write_file(&path, &mut |progress| {
            state
                .transfers
                .saves
                .lock()
                .running
                .iter_mut()
                .for_each(|running| running.1 = progress);
        })?;
        snapshot_file::note_as_saved(&path)?;
        tracing::info!("saved {} keys to {path:?}", saved.keys);
        export.activity()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.services.state.transfers.saves.lock().running = None;
    }
}

impl Services {
    pub(super) fn permit(&self) -> io::Result<()> {
        if self.state.is_stopping() {
            Err(io::Error::other("the server is stopping"))
        } else {
            Ok(())
        }
    }

    pub(super) fn permit_file(&self) -> io::Result<()> {
        self.check_room().and_then(|()| self.permit())
    }

    /// A file in `dir` shares its disk with the store, which a full disk would stop.
    fn check_room(&self) -> io::Result<()> {
        match self.store.is_full() {
            true => Err(io::Error::other(rutile_kv::DISK_IS_FULL)),
            false => Ok(()),
        }
    }
}
