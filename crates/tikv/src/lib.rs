//! A client for TiKV's transactional API (API v1) that tells the truth about every commit.
//!
//! A transaction takes a [timestamp](Client::timestamp), reads from a [`Snapshot`] at it, and
//! [commits](Client::commit) its mutations under it. The commit fails if a key that it writes or
//! locks changed after that timestamp, so locking what was read makes transactions serializable.
//! One that keeps losing can [lock](Client::lock) its keys before it reads.
//!
//! Every call takes a deadline and retries until then, through splits, elections and outages.
//!
//! | module | job |
//! |---|---|
//! | `txn` | reads, commits, locks and garbage collection |
//! | `route` | gets a request to the leader of the right region |
//! | `pd` | the placement driver: its leader, the cluster's map, timestamps, the time, safe points |
//! | `transport` | gRPC channels and TLS |

mod backoff;
mod client;
mod config;
mod error;
mod pd;
mod route;
mod stats;
mod tasks;
mod transport;
mod txn;

pub use client::Client;
pub use config::{Config, Tls};
pub use error::{CommitError, Error};
pub use pd::SafePoints;
pub use rutile_tikv_proto::key::MAX_RAW_BYTES as MAX_KEY_BYTES;
pub use rutile_tikv_proto::timestamp;
pub use stats::Stats;
pub use txn::{CommitOptions, Mutation, PessimisticTxn, ReadCheck, Round, Snapshot, Walk};

/// A point in the cluster's order of events. The [`timestamp`] module relates it to the clock.
pub type Timestamp = u64;
