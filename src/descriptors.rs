//! Shares the process's file descriptors between clients and the store, which cannot go on once it
//! fails to open a file.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Descriptors reserved for tables, the log, peer connections and TiKV. Under a low limit they get
/// half of it.
const RESERVED: u64 = 1024;
/// The rest of the reserve is for files that the store opens outside its cache.
const CACHED_PERCENT: u64 = 60;
/// Below this the reserve would not be enough.
const LEAST_LIMIT: u64 = 256;
/// Systems that set no hard limit still refuse a soft one above a maximum of their own.
const LIMITS_TO_TRY: [u64; 2] = [1 << 20, 10_240];

#[derive(Clone, Copy, Debug)]
pub struct Descriptors {
    limit: u64,
}

impl Descriptors {
    pub const UNLIMITED: Self = Self { limit: u64::MAX };

    /// Raises the soft limit as far as the system allows.
    pub fn raise_limit() -> anyhow::Result<Self> {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let current = current.unwrap_or(u64::MAX);
        let raise = |limit: &u64| {
            *limit > current
                && setrlimit(Resource::Nofile, Rlimit { current: Some(*limit), maximum }).is_ok()
        };
        let limit = maximum.into_iter().chain(LIMITS_TO_TRY).find(raise).unwrap_or(current);
        anyhow::ensure!(
            limit >= LEAST_LIMIT,
            "the limit on open files is {limit}: raise `ulimit -n` to at least {LEAST_LIMIT}"
        );
        Ok(Self { limit })
    }

    fn reserved(self) -> u64 {
        RESERVED.min(self.limit / 2)
    }

    pub fn for_clients(self) -> u64 {
        self.limit - self.reserved()
    }

    /// How many tables the embedded store may keep open.
    pub fn for_tables(self) -> usize {
        (self.reserved() * CACHED_PERCENT / 100) as usize
    }
}
