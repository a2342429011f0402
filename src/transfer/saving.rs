//! SAVE and BGSAVE.

use std::io;
use std::sync::mpsc;
use std::time::Instant;

use rutile_commands::{Error, InfoSection, Result};
use rutile_types::transfer::{self, Progress};

use super::Reach;
use super::export::Export;
use crate::statistics::Count;

#[derive(Default)]
pub struct Saves {
    /// When the last good save ended, in Unix seconds.
    pub last_end: u64,
    running: Option<(Instant, Progress)>,
    last_seconds: Option<u64>,
    has_failed: bool,
    count: u64,
    saved_changes: u64,
}

impl Saves {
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
            ("rdb_last_bgsave_status", if self.has_failed { "err" } else { "ok" }.into()),
            ("rdb_last_bgsave_time_sec", seconds(self.last_seconds)),
            ("rdb_current_bgsave_time_sec", seconds(started.map(|at| at.elapsed().as_secs()))),
            ("rdb_saves", self.count.to_string()),
        ];
        InfoSection {
            title: "Persistence",
            fields: fields.map(|(name, n)| (name.into(), n)).into(),
        }
    }
}

pub fn save(reach: Reach, in_background: bool) -> Result<()> {
    match &mut reach.state.dock.saves.lock().running {
        Some(_) => return Err(Error::other("Background save already in progress")),
        running => *running = Some((Instant::now(), Progress::default())),
    }
    // The client waits for the first of two messages: the snapshot is taken, or the save has ended.
    let (tell, told) = mpsc::channel();
    tokio::task::spawn_blocking(move || {
        let changes = reach.state.statistics.total(Count::Changes);
        let mut running = Running { reach: &reach, changes, is_saved: false };
        let saved = write(&reach, || drop(in_background.then(|| tell.send(Ok(())))));
        running.is_saved = saved.is_ok();
        drop(running);
        let _ = tell.send(saved.inspect_err(|error| tracing::error!("cannot save: {error}")));
    });
    let told = told.recv().map_err(|_| Error::HangUp)?;
    told.map_err(|error| Error::other(format_args!("cannot save: {error}")))
}

fn write(reach: &Reach, has_begun: impl FnOnce()) -> transfer::Result<()> {
    let Reach { state, store, layout, .. } = reach;
    let permit = || reach.permit_file();
    let export = Export::begin(&**store, *layout, &permit)?;
    has_begun();
    let (folder, name) = {
        let config = state.config.read();
        (config.dir.clone(), config.dbfilename.clone())
    };
    std::fs::create_dir_all(&folder)?;
    let path = folder.join(name);
    let saved = export.write_file(&path, &mut |progress| {
        state.dock.saves.lock().running.iter_mut().for_each(|running| running.1 = progress);
    })?;
    tracing::info!("saved {} keys to {path:?}", saved.keys);
    Ok(())
}

/// Records the end of a save, however it comes.
struct Running<'a> {
    reach: &'a Reach,
    changes: u64,
    is_saved: bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut saves = self.reach.state.dock.saves.lock();
        saves.last_seconds = saves.running.take().map(|(started, _)| started.elapsed().as_secs());
        saves.has_failed = !self.is_saved;
        if self.is_saved {
            saves.saved_changes = self.changes;
            (saves.last_end, saves.count) =
                (self.reach.state.clock.now().as_secs(), saves.count + 1);
        }
    }
}

impl Reach {
    pub(super) fn permit(&self) -> io::Result<()> {
        if self.state.is_stopping() {
            Err(io::Error::other("the server is stopping"))
        } else {
            Ok(())
        }
    }

    /// A file in `dir` shares its disk with the store, which a full disk would stop.
    pub(super) fn permit_file(&self) -> io::Result<()> {
        match self.store.is_full() {
            true => Err(io::Error::other("free disk space is below `min-free-space`")),
            false => self.permit(),
        }
    }
}
