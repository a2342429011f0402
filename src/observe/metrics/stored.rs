//! What the metrics and the check of readiness know of the store. It is read in the background, so
//! that no request waits for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rutile_commands::executor::Executor;
use rutile_commands::staleness_refusal;
use rutile_data::replication::{Phase, ReplicationState};
use rutile_data::{Counts, Db, Txn};

use super::Page;
use crate::jobs::trimmer::TrimState;
use crate::state::State;

const READ_INTERVAL: Duration = Duration::from_secs(1);
/// The server is not ready once the last reading is this old.
const READY_TIME: Duration = Duration::from_secs(5);

struct Reading {
    at: Instant,
    keys: Vec<(Db, Counts)>,
    trimming: TrimState,
    replication: Option<ReplicationState>,
    is_replication_up: bool,
    /// Clients get MASTERDOWN.
    is_stale: bool,
}

impl Reading {
    fn take(state: &State, txn: &mut Txn) -> rutile_data::Result<Self> {
        let settings = state.shared.settings.load();
        let timeout_ms = settings.replica.timeout.as_millis() as u64;
        let replication = ReplicationState::current(txn)?;
        Ok(Self {
            keys: state.key_counts.get(txn)?,
            trimming: TrimState::read(state, txn)?,
            is_replication_up: replication
                .as_ref()
                .is_some_and(|replication| replication.is_up(txn.now_ms(), timeout_ms)),
            replication,
            is_stale: staleness_refusal(txn, &settings)?.is_some(),
            at: Instant::now(),
        })
    }

    fn add_metrics(&self, page: &mut Page) {
        let mut keys = page.gauges("keys", "Keys in each database.");
        for (db, counts) in &self.keys {
            keys.add(&[("db", &db.to_string())], counts.keys);
        }
        let mut sizes =
            page.gauges("data_bytes", "The size of each database, as `max-data-size` counts it.");
        for (db, counts) in &self.keys {
            sizes.add(&[("db", &db.to_string())], counts.bytes);
        }
        let phase = self.replication.as_ref().map(|replication| &replication.phase);
        page.gauge("following", "1 while the database follows a master.", phase.is_some());
        page.gauge(
            "master_link_up",
            "1 while the master's commands are being applied.",
            self.is_replication_up,
        );
        page.gauge(
            "master_link_stopped",
            "1 once the following has stopped at an error.",
            phase == Some(&Phase::Stopped),
        );
        self.trimming.add_metrics(page);
    }
}

/// What was last read from the store.
#[derive(Clone, Default)]
pub struct Stored(Arc<Mutex<Option<Reading>>>);

impl Stored {
    pub async fn follow(self, state: Arc<State>, executor: Arc<Executor>) {
        loop {
            let own = state.clone();
            if let Ok(reading) = executor.read(move |txn| Reading::take(&own, txn)).await {
                *self.0.lock() = Some(reading);
            }
            if !state.sleep_unless_stopping(READ_INTERVAL).await {
                return *self.0.lock() = None;
            }
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.0
            .lock()
            .as_ref()
            .is_some_and(|reading| reading.at.elapsed() < READY_TIME && !reading.is_stale)
    }

    pub(super) fn add_metrics(&self, page: &mut Page) {
        page.gauge("ready", "1 while the store answers, and clients are served.", self.is_ready());
        if let Some(reading) = &*self.0.lock() {
            reading.add_metrics(page);
        }
    }
}
