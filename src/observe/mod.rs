//! What the server shows of itself: INFO, metrics, the slow log, latencies, monitors, hot keys and
//! ACL LOG.

mod absent;
pub mod acl_log;
pub mod diagnostics;
pub mod hot_keys;
pub mod info;
mod latencies;
pub mod log;
pub mod metrics;
pub mod notes;
pub mod rates;
pub mod statistics;

use std::sync::Arc;
use std::time::Duration;

use rutile_commands::executor::Listener;
use rutile_data::Events;

use crate::state::State;

pub struct InfoSection {
    pub title: &'static str,
    pub fields: Vec<(String, String)>,
}

/// Counts what commands have done, and hands on their notes.
pub struct Observer(pub Arc<State>);

impl Listener for Observer {
    fn on_events(&self, events: &Events) {
        self.0.statistics.add(&events.stats);
        self.0.count_hot_keys(events.stats.notes());
        self.0.shared.limit.on_events(events, || self.0.clock.now_ms());
        events.stats.notes().iter().for_each(|note| self.0.take_note(note));
    }

    fn commit_took(&self, time: Duration) {
        self.0.note_commit(time);
    }
}

/// The process's resident memory, or 0 where that cannot be told.
pub fn resident_bytes() -> u64 {
    memory_stats::memory_stats().map_or(0, |memory| memory.physical_mem as u64)
}
