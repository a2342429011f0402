//! Rutile's server: a Redis-compatible database on disk, with ACID transactions over any keys.
//!
//! This crate holds sockets, connections, options and background jobs. `docs/architecture.md`
//! follows a request through the layers below it.

mod admin;
mod backend;
mod backup;
mod check;
mod check_config;
mod client;
mod cluster;
mod compare;
mod config;
mod descriptors;
mod folder;
mod jobs;
mod master;
mod net;
mod observe;
mod process;
mod pubsub;
mod replication;
mod server;
mod state;
mod topology;
mod tracking;
mod transfer;

pub use backup::{list_backups, parse_moment, restore, verify_backups};
pub use check::check;
pub use check_config::check_config;
pub use compare::{Comparison, compare};
pub use config::{Config, ConfigError, OptionInfo, OptionValues, closest_name};
pub use folder::restrict_umask;
pub use observe::log::start as start_log;
pub use rutile_kv::Clock;
pub use server::{Server, Signal};
#[doc(hidden)]
pub use state::detached;
pub use transfer::tool::{ImportRequest, export, import, salvage};
