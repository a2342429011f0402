//! The options for having replicas.

use std::time::Duration;

use super::options::{OptionSpec, plain};
use super::values::{MAX_INTEGER, integer, size};

#[derive(Clone, Copy, Debug)]
pub struct MasterOptions {
    pub backlog_bytes: u64,
    /// 0 is for ever.
    pub backlog_seconds: u64,
    pub ping_seconds: u64,
    pub min_replicas: u64,
    pub max_lag_seconds: u64,
}

impl Default for MasterOptions {
    fn default() -> Self {
        Self {
            backlog_bytes: 16 << 20,
            backlog_seconds: 3600,
            ping_seconds: 10,
            min_replicas: 0,
            max_lag_seconds: 10,
        }
    }
}

impl MasterOptions {
    pub fn ping_period(self) -> Duration {
        Duration::from_secs(self.ping_seconds)
    }

    /// How many replicas must be keeping up for a write to be taken.
    pub fn required_replicas(self) -> u64 {
        if self.max_lag_seconds == 0 { 0 } else { self.min_replicas }
    }
}

pub const OPTIONS: &[OptionSpec] = &[
    plain!("repl-backlog-size", master.backlog_bytes, |text| size(text, 1..=i64::MAX as u64), "How much of the stream is kept in the store, so that a replica that comes back needs no new snapshot.").live(),
    plain!("repl-backlog-ttl", master.backlog_seconds, |text| integer(text, 0..=MAX_INTEGER), "The backlog is given up this many seconds after the last replica has left, and writes then stop paying for it. With 0 it is kept.").live(),
    plain!("repl-ping-replica-period", master.ping_seconds, |text| integer(text, 1..=MAX_INTEGER), "Replicas are sent a PING after this many seconds without a write.").live(),
    plain!("min-replicas-to-write", master.min_replicas, |text| integer(text, 0..=MAX_INTEGER), "This front end refuses writes while fewer replicas are keeping up. Those of all front ends count.").live(),
    plain!("min-replicas-max-lag", master.max_lag_seconds, |text| integer(text, 0..=MAX_INTEGER), "A replica is keeping up if it has been heard from within this many seconds. With 0 no write is refused.").live(),
];
