//! The client, tested through its public interface.
//!
//! Tests that begin with [`harness::Cluster::any`] run on a real cluster if `PD=host:port` is set.
//! They write under a prefix of their own, split regions there, and leave their keys behind. The
//! others inject faults or count requests, and always run on the simulator.

// Helpers fail a test as an assertion does.
#![allow(clippy::unwrap_used)]

mod chaos;
mod clock;
mod commits;
mod costs;
mod crashes;
mod destroy;
mod doubts;
mod elections;
mod gc;
mod harness;
mod load;
mod orphans;
mod outages;
mod pessimistic;
mod proxy;
mod raw;
mod reads;
mod rounds;
mod shared_locks;
mod tls;
mod validation;
