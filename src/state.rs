//! What all connections share, which is also the server as commands see it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_commands::{Error, Host, InfoSection};
use rutile_store::embedded::Embedded;
use rutile_store::{Clock, Store};
use tokio::sync::watch;

use crate::{Config, ConfigError, info};

#[derive(Default)]
pub struct Counters {
    pub connected: AtomicU64,
    pub accepted: AtomicU64,
    pub rejected: AtomicU64,
    pub commands: AtomicU64,
}

pub struct State {
    pub config: RwLock<Config>,
    pub clock: Clock,
    pub started: Instant,
    /// Tells this run of the server from any other.
    pub run_id: [u8; 20],
    pub counters: Counters,
    pub executor: Arc<rutile_executor::Stats>,
    /// Weak, so that the store closes with the executor.
    embedded: Weak<Embedded>,
    stopping: watch::Sender<bool>,
}

impl State {
    pub fn new(config: Config, clock: Clock, embedded: Arc<Embedded>) -> Self {
        Self {
            config: RwLock::new(config),
            clock,
            started: Instant::now(),
            run_id: rand::random(),
            counters: Counters::default(),
            executor: Arc::default(),
            embedded: Arc::downgrade(&embedded),
            stopping: watch::Sender::new(false),
        }
    }

    pub fn stop(&self) {
        self.stopping.send_replace(true);
    }

    /// Completes once the server is stopping.
    pub async fn stopping(&self) {
        // The sender is ours, so this cannot fail.
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

pub fn read(counter: &AtomicU64) -> u64 {
    counter.load(Ordering::Relaxed)
}

impl Host for State {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn databases(&self) -> u32 {
        self.config.read().databases
    }

    fn rolls_back(&self) -> bool {
        self.config.read().transaction_rollback
    }

    fn is_full(&self) -> bool {
        self.embedded.upgrade().is_some_and(|store| store.is_full())
    }

    fn info(&self) -> Vec<InfoSection> {
        info::sections(self)
    }

    fn options(&self) -> Vec<(&'static str, String)> {
        self.config.read().values()
    }

    fn set_options(&self, changes: &[[Bytes; 2]]) -> rutile_commands::Result<()> {
        let mut config = self.config.write();
        *config = config.changed(changes).map_err(|(name, error)| match error {
            ConfigError::Unknown(_) => Error::quoting(
                "Unknown option or number of arguments for CONFIG SET - '",
                name,
                "'",
            ),
            ConfigError::Invalid { reason, .. } | ConfigError::Other(reason) => Error::quoting(
                "CONFIG SET failed (possibly related to argument '",
                name,
                &format!("') - {reason}"),
            ),
        })?;
        if let Some(store) = self.embedded.upgrade() {
            store.set_fsync(config.fsync);
        }
        Ok(())
    }

    fn shut_down(&self) {
        self.stop();
    }
}
