//! Counters of a client's work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a client and its clones have done since connecting.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        #[derive(Default)]
        pub(crate) struct Counters {
            $(pub $name: Counter,)*
        }

        impl Counters {
            pub fn read(&self) -> Stats {
                Stats { $($name: self.$name.0.load(Relaxed),)* }
            }
        }
    };
}

counters! {
    /// Requests to stores.
    store_requests,
    /// Requests to PD, other than for timestamps.
    pd_requests,
    /// Requests for timestamps, each of which serves all who were waiting.
    timestamp_requests,
    /// Attempts that failed for want of a server, or with a region error.
    retries,
    /// Pauses for another transaction's lock.
    lock_waits,
    /// Questions about a transaction's fate.
    status_checks,
    /// Locks that this client met and removed.
    resolved_locks,
    /// Transactions committed in one phase.
    one_phase_commits,
    /// Transactions committed by async commit.
    async_commits,
    /// Transactions committed in two phases, or found committed after a doubt.
    two_phase_commits,
}
