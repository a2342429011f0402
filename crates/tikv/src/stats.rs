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
    ($($name:ident: $meaning:literal,)*) => {
        /// What a client and its clones have done since connecting.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $(#[doc = $meaning] pub $name: u64,)*
        }

        impl Stats {
            /// Each counter's name, meaning and value.
            pub fn counters(&self) -> Vec<(&'static str, &'static str, u64)> {
                vec![$((stringify!($name), $meaning, self.$name),)*]
            }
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
    store_requests: "Requests to stores.",
    store_batches: "Messages that carried one or more of those requests to a store.",
    pd_requests: "Requests to PD, other than for timestamps.",
    timestamp_requests: "Requests for timestamps, each of which serves all who were waiting.",
    retries: "Attempts that failed for want of a server, or with a region error.",
    busy_replies: "Requests that a store turned away because it was busy.",
    disk_full_replies: "Requests that a store turned away because a disk was full.",
    leader_searches: "Times that a region's followers were asked whether one of them leads.",
    lock_waits: "Pauses for another transaction's lock.",
    status_checks: "Questions about a transaction's fate.",
    resolved_locks: "Locks that this client met and removed.",
    validated_keys: "Keys that a commit had only read, and checked without locking them.",
    one_phase_commits: "Transactions committed in one phase.",
    async_commits: "Transactions committed by async commit.",
    two_phase_commits: "Transactions committed in two phases, or found committed after a doubt.",
}
