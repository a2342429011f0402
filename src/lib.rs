//! Rutile's server: a Redis-compatible database on disk, with ACID transactions over any keys.
//!
//! This crate holds sockets, connections, options and background jobs. `docs/architecture.md`
//! follows a request through the layers below it.

mod backend;
mod broker;
mod check;
mod clients;
mod cluster;
mod config;
mod connection;
mod descriptors;
mod folder;
mod follower;
mod host;
mod info;
mod metrics;
mod net;
mod process;
mod server;
mod state;
mod statistics;
mod sweeper;
mod transfer;
mod trimmer;
mod users;
mod watching;

pub use check::check;
pub use config::{Config, ConfigError};
pub use folder::{open_shared, prepare as prepare_folder, restrict_umask};
#[doc(hidden)]
pub use host::detached_host;
pub use rutile_store::Clock;
pub use server::{Server, Signal};
pub use transfer::tool::{export, import};
