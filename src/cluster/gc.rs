//! The background job that has the TiKV cluster drop old versions.

use std::sync::Arc;
use std::time::Duration;

use rutile_store::tikv::{GC_INTERVAL, Tikv};
use tokio::sync::Notify;

use crate::state::State;

/// How often the front end that runs the jobs looks whether a GC round is due.
const GC_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The fields of INFO that are metrics too: the field, the metric's name and its description.
pub const METRICS: &[(&str, &str, &str)] = &[];

/// What the rest of the server sees of the job.
#[derive(Default)]
pub struct Collector {
    requested: Notify,
}

impl Collector {
    /// Asks for a round now, whether or not one is due.
    pub fn request_round(&self) {
        self.requested.notify_one();
    }

    /// Its fields of `INFO storage`.
    pub fn info(&self) -> Vec<(String, String)> {
        Vec::new()
    }
}

/// Without TiDB, nothing else on the cluster does this, and the disks would fill.
pub async fn run(store: Arc<Tikv>, state: Arc<State>) {
    let mut next_ms = 0;
    while state.pause(GC_CHECK_INTERVAL).await {
        let now_ms = state.clock.now_ms();
        let is_requested =
            tokio::time::timeout(Duration::ZERO, state.gc.requested.notified()).await.is_ok();
        let least_step = if is_requested { Duration::ZERO } else { GC_INTERVAL };
        if (now_ms < next_ms && !is_requested)
            || !state.runs_jobs()
            || !state.config.read().tikv_gc.is_on
        {
            continue;
        }
        let round = tokio::select! {
            round = store.collect_garbage(least_step) => round,
            () = state.stopping() => return,
        };
        // Another namespace's front end may have just run a round, or another service may hold
        // the safe point back.
        let pause = if matches!(round, Ok(true)) { GC_INTERVAL } else { GC_INTERVAL / 10 };
        next_ms = now_ms + pause.as_millis() as u64;
        if let Err(error) = round {
            tracing::warn!("cannot collect old versions: {error}");
        }
    }
}
