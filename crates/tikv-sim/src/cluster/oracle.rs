//! PD's timestamps. They follow the clock in steps, and keep rising when it stands still or goes back.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rutile_tikv_proto::timestamp::{LOGICAL_BITS, compose, logical, physical_ms};

/// The most timestamps in one batch, which must share a millisecond.
pub const MAX_BATCH_TIMESTAMPS: u32 = (1 << LOGICAL_BITS) - 1;

/// How often PD looks at its clock.
const STEP_MS: u64 = 50;

/// A source of Unix milliseconds.
pub type Clock = Arc<dyn Fn() -> u64 + Send + Sync>;

pub struct Oracle {
    clock: Clock,
    ahead_ms: u64,
    last: u64,
}

fn system_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

impl Oracle {
    pub fn new(clock: Option<Clock>) -> Self {
        Self { clock: clock.unwrap_or_else(|| Arc::new(system_ms)), ahead_ms: 0, last: 0 }
    }

    pub fn advance(&mut self, by: Duration) {
        self.ahead_ms += by.as_millis() as u64;
    }

    pub fn jump(&mut self, by: Duration) {
        self.last = self.last.max(compose(self.now_ms() + by.as_millis() as u64, 0));
    }

    pub fn stop(&mut self) {
        let stopped_at = (self.clock)();
        self.clock = Arc::new(move || stopped_at);
    }

    pub fn now_ms(&self) -> u64 {
        ((self.clock)() / STEP_MS * STEP_MS + self.ahead_ms).max(physical_ms(self.last))
    }

    /// Hands out `count` consecutive timestamps and returns the highest.
    pub fn allocate(&mut self, count: u32) -> u64 {
        let mut before = self.last.max(compose(self.now_ms(), 0));
        if logical(before) + u64::from(count) > u64::from(MAX_BATCH_TIMESTAMPS) {
            before = compose(physical_ms(before) + 1, 0);
        }
        self.last = before + u64::from(count);
        self.last
    }
}
