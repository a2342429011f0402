//! A test double for a TiKV cluster. It speaks PD's and TiKV's gRPC on loopback, applies the
//! transaction rules of TiKV 8.5, and keeps everything in memory. It is not a way to deploy.
//!
//! Start a [`Simulator`], point a client at [`Controls::pd_address`], and then:
//!
//! - reshape or break the cluster through [`Controls`];
//! - play other programs on the cluster, with their keys, [locks](PlantedLock) and safe points;
//! - turn on seeded random [`Faults`];
//! - script single calls with [`Controls::set_hook`], a [`Verdict`] and a [`Gate`];
//! - measure with [`Counts`], a [`Trace`] and [`Contents`].
//!
//! A call passes down through these modules:
//!
//! | module | job |
//! |---|---|
//! | `service` | sockets and gRPC |
//! | `network` | latency, faults, the hook, measurement |
//! | `cluster` | regions, elections, timestamps, safe points, waiting for locks |
//! | `mvcc` | Percolator's rules and the data |
//!
//! Where TiKV has a choice, the simulator takes the one that is harder on a client: garbage goes as
//! soon as the safe point moves, and every change of leader loses pessimistic locks. A request on
//! which TiKV would assert gets an error, and fails the test when the simulator is dropped.

mod cluster;
mod config;
mod controls;
mod mvcc;
mod neighbours;
mod network;
mod service;
mod simulator;
mod world;

pub use cluster::Clock;
pub use config::{Config, Faults, MAX_PD_MEMBERS, MAX_STORES, PdVersion};
pub use controls::Controls;
pub use mvcc::Contents;
pub use neighbours::{LockKind, PlantedLock};
pub use network::{Call, Counts, Gate, Method, Trace, Traced, Verdict};
pub use simulator::Simulator;
pub use world::Health;
