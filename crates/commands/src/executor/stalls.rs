//! Keeps a region that does not answer from holding up the requests that do not need it.
//!
//! A group first gives its reads only a few times as long as the store usually takes. If that is not
//! enough, each of its batches tries by itself. One that fails then too has *stalled*: it waits its
//! turn on its connection's task, and is then given all the time that it has left.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

/// A read is given this long, or this many times the quickest recent attempt if that is more. So a
/// store that is merely slow does not have its groups broken up.
const MIN_FIRST_WAIT: Duration = Duration::from_millis(200);
const QUICK_ATTEMPTS_PER_WAIT: u32 = 8;
/// A large group reads from many regions, so it gets as long again for this many requests, up to a
/// limit.
const REQUESTS_PER_WAIT: usize = 64;
const MAX_WAITS: usize = 10;
/// How many stalled batches may wait for the store on a worker.
pub const MAX_STALLED_WORKERS: usize = 24;

pub struct Stalls {
    /// How long the quickest of the recent attempts took.
    quickest_micros: AtomicU64,
    workers: Semaphore,
}

impl Default for Stalls {
    fn default() -> Self {
        Self { quickest_micros: 0.into(), workers: Semaphore::new(MAX_STALLED_WORKERS) }
    }
}

impl Stalls {
    /// How long a read may take before a group of this many requests gives up on it.
    pub fn first_wait(&self, requests: usize) -> Duration {
        let quickest = Duration::from_micros(self.quickest_micros.load(Relaxed));
        let waits = (1 + requests / REQUESTS_PER_WAIT).min(MAX_WAITS);
        MIN_FIRST_WAIT.max(quickest * QUICK_ATTEMPTS_PER_WAIT) * waits as u32
    }

    /// Notes how long an attempt took. The figure falls at once and rises slowly, so attempts that sat
    /// out an election do not make others wait. A sample that races with another may be lost.
    pub fn record(&self, time: Duration) {
        let micros = time.min(self.first_wait(1)).as_micros() as u64;
        let risen = (self.quickest_micros.load(Relaxed) * 15 + micros) / 16;
        self.quickest_micros.store(risen.min(micros), Relaxed);
    }

    /// Waits until a stalled batch may take a worker, or until its time has run out.
    pub async fn wait_for_turn(&self, time_left: Duration) -> Option<SemaphorePermit<'_>> {
        tokio::time::timeout(time_left, self.workers.acquire()).await.ok()?.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_follows_a_slow_store_but_not_one_outage() {
        let stalls = Stalls::default();
        stalls.record(Duration::from_secs(20));
        assert_eq!(stalls.first_wait(1), MIN_FIRST_WAIT);
        (0..100).for_each(|_| stalls.record(Duration::from_secs(1)));
        assert!((7..=8).contains(&stalls.first_wait(1).as_secs()));
        stalls.record(Duration::from_millis(1));
        assert_eq!(stalls.first_wait(1), MIN_FIRST_WAIT);
    }
}
