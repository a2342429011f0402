//! What a simulator starts with. The default is a healthy cluster of three stores.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::Clock;

/// The most stores in a cluster. Each takes a port and a replica of every region.
pub const MAX_STORES: u64 = 99;

/// The most members of PD.
pub const MAX_PD_MEMBERS: u64 = 7;

/// The releases of PD whose calls for garbage collection differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PdVersion {
    /// Has service safe points only.
    V8,
    /// Has a transaction safe point and barriers, onto which it maps the older calls.
    V9,
}

/// How to start a [`Simulator`](crate::Simulator).
#[derive(Clone)]
pub struct Config {
    /// The port of PD's first member on loopback, or zero for a free one. All others take free ports.
    pub port: u16,
    /// The number of PD's members, whose ids count from one. The first leads at the start.
    pub pd_members: u64,
    /// Which calls for garbage collection PD has.
    pub pd_version: PdVersion,
    /// The number of stores, whose ids count from one.
    pub stores: u64,
    /// Added to every call, PD's included.
    pub latency: Duration,
    /// Fixes the sequence of random faults. Which call meets which depends on the order of arrival.
    pub seed: u64,
    /// The random faults to begin with.
    pub faults: Faults,
    /// The size above which a region splits. The new regions go to the stores that lead the fewest.
    pub region_split_bytes: usize,
    /// How long the regions of a dead or frozen store go without a leader.
    pub election_delay: Duration,
    /// Whether regions hibernate: one that loses its leader begins no election until a request
    /// reaches one of its followers.
    pub hibernate: bool,
    /// Whether the stores are set to API version 2, and so refuse all keys without a keyspace.
    pub api_v2: bool,
    /// PD's clock, if not the system's.
    pub clock: Option<Clock>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            port: 0,
            pd_members: 1,
            pd_version: PdVersion::V8,
            stores: 3,
            latency: Duration::ZERO,
            seed: 0,
            faults: Faults::default(),
            region_split_bytes: 256 << 20,
            election_delay: Duration::from_millis(100),
            hibernate: false,
            api_v2: false,
            clock: None,
        }
    }
}

impl Config {
    /// Gives PD a clock of Unix milliseconds, which must not call the simulator. Locks expire by
    /// this clock, so a dead client's locks stay for as long as it stands still.
    pub fn with_clock(self, unix_ms: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        Self { clock: Some(Arc::new(unix_ms)), ..self }
    }
}

/// The chance, from 0 to 1, that a call meets each fault. By default there are none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Faults {
    /// The region splits at one of the call's keys, or merges if there are many regions already.
    pub split: f64,
    /// The region of one of the call's keys changes leader.
    pub leader_move: f64,
    /// The store answers that it is busy, or that the request has timed out.
    pub busy: f64,
    /// The store dies for `outage`, unless another is dead.
    pub store_death: f64,
    /// PD goes down or freezes for `outage`.
    pub pd_outage: f64,
    /// The request or its reply takes up to `max_delay` longer.
    pub delay: f64,
    /// The request is served again, up to `max_delay` after the first time.
    pub duplicate: f64,
    /// The request is not served.
    pub lost_request: f64,
    /// The request is served, and the caller does not hear.
    pub lost_reply: f64,
    /// The bound on `delay` and `duplicate`.
    pub max_delay: Duration,
    /// The length of a random outage.
    pub outage: Duration,
    /// How long any lost call, scripted ones too, stays silent before it fails as unavailable.
    /// Zero is like a broken connection; [`Duration::MAX`] leaves it to the caller's deadline. In a
    /// stream of batches the failure is an empty response, so that it strikes no other call.
    pub silence: Duration,
}

impl Default for Faults {
    fn default() -> Self {
        Self::all(0.0)
    }
}

impl Faults {
    /// Every fault at `rate`, but outages at a tenth of it, as each fails many calls.
    pub fn all(rate: f64) -> Self {
        Self {
            split: rate,
            leader_move: rate,
            busy: rate,
            store_death: rate / 10.0,
            pd_outage: rate / 10.0,
            delay: rate,
            duplicate: rate,
            lost_request: rate,
            lost_reply: rate,
            max_delay: Duration::from_millis(50),
            outage: Duration::from_millis(300),
            silence: Duration::ZERO,
        }
    }
}
