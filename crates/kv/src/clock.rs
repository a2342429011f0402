//! The source of time, which tests move by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Unix time in milliseconds. Like the system's it can jump either way. Clones share one clock.
#[derive(Clone, Debug)]
pub struct Clock {
    follows_system: bool,
    offset_ms: Arc<AtomicI64>,
}

impl Clock {
    pub fn system() -> Self {
        Self { follows_system: true, offset_ms: Arc::default() }
    }

    /// A clock that stands at `unix_ms` until it is moved. On TiKV it takes the place of PD's.
    pub fn manual(unix_ms: u64) -> Self {
        Self { follows_system: false, offset_ms: Arc::new((unix_ms as i64).into()) }
    }

    /// The time, if this is a clock that is moved by hand.
    pub fn manual_ms(&self) -> Option<u64> {
        (!self.follows_system).then(|| self.now_ms())
    }

    pub fn advance(&self, by: Duration) {
        self.offset_ms.fetch_add(by.as_millis() as i64, Ordering::SeqCst);
    }

    pub fn set_back(&self, by: Duration) {
        self.offset_ms.fetch_sub(by.as_millis() as i64, Ordering::SeqCst);
    }

    pub fn now_ms(&self) -> u64 {
        self.now().as_millis() as u64
    }

    /// Time since the Unix epoch.
    pub fn now(&self) -> Duration {
        let base = match self.follows_system {
            true => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
            false => Duration::ZERO,
        };
        let offset_ms = self.offset_ms.load(Ordering::SeqCst);
        let offset = Duration::from_millis(offset_ms.unsigned_abs());
        if offset_ms < 0 { base.saturating_sub(offset) } else { base + offset }
    }
}
