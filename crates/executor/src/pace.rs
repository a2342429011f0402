//! Whether some kind of work has lately been quick.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// So that one stall does not end the shortcuts, it counts as this many times the limit at most.
const MAX_OVERRUN: u64 = 4;

/// A running average of how long some work takes, wherever it is done.
pub struct Pace {
    average_nanos: AtomicU64,
    limit_nanos: u64,
}

impl Pace {
    pub fn new(limit: Duration) -> Self {
        Self { average_nanos: AtomicU64::new(0), limit_nanos: limit.as_nanos() as u64 }
    }

    pub fn is_quick(&self) -> bool {
        self.average_nanos.load(Relaxed) < self.limit_nanos
    }

    /// A sample that races with another may be lost.
    pub fn record(&self, time: Duration) {
        let nanos = time.as_nanos().min((self.limit_nanos * MAX_OVERRUN).into()) as u64;
        self.average_nanos.store((self.average_nanos.load(Relaxed) * 7 + nanos) / 8, Relaxed);
    }

    /// Sends the next few pieces of work to the lanes.
    pub fn slow_down(&self) {
        self.average_nanos.store(self.limit_nanos * 2, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stall_is_forgiven_and_several_are_not() {
        let pace = Pace::new(Duration::from_millis(1));
        pace.record(Duration::from_secs(60));
        assert!(pace.is_quick());
        (0..2).for_each(|_| pace.record(Duration::from_secs(60)));
        assert!(!pace.is_quick());
        (0..4).for_each(|_| pace.record(Duration::from_micros(100)));
        assert!(pace.is_quick());
    }
}
