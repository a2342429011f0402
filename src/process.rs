//! What a service manager sees of the server: the pid file, and systemd's notifications.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use sd_notify::NotifyState;

use crate::{Config, folder};

/// Dropping it removes the pid file.
pub struct Supervision {
    pid_file: Option<PathBuf>,
    tells_systemd: bool,
}

impl Supervision {
    /// Writes the pid file. As in Redis, failing to is no reason to stop: stock files name a folder
    /// that only root may write to.
    pub fn start(config: &Config) -> Self {
        let pid_file = config.output_path(&config.process.pid_file).filter(|path| {
            let written = folder::open_shared(path).and_then(|mut file| {
                file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()))
            });
            written
                .inspect_err(|error| tracing::warn!("cannot write `pidfile` {path:?}: {error}"))
                .is_ok()
        });
        if config.process.tells_systemd == Some(true) && std::env::var_os("NOTIFY_SOCKET").is_none()
        {
            tracing::warn!("`supervised` is `systemd`, but NOTIFY_SOCKET is not set");
        }
        Self { pid_file, tells_systemd: config.process.tells_systemd != Some(false) }
    }

    pub fn ready(&self) {
        self.tell(NotifyState::Ready);
    }

    pub fn stopping(&self) {
        self.tell(NotifyState::Stopping);
    }

    fn tell(&self, state: NotifyState) {
        if self.tells_systemd
            && let Err(error) = sd_notify::notify(&[state])
        {
            tracing::warn!("cannot notify systemd: {error}");
        }
    }
}

impl Drop for Supervision {
    fn drop(&mut self) {
        let own = std::process::id().to_string();
        let is_ours = |path: &PathBuf| fs::read_to_string(path).is_ok_and(|id| id.trim() == own);
        if let Some(path) = self.pid_file.take().filter(is_ours) {
            // The next start replaces one that is left.
            let _ = fs::remove_file(path);
        }
    }
}
