//! Percolator's rules, as TiKV 8.5 applies them.
//!
//! A key has at most one lock, which several transactions may share, and a history of records. A
//! command reads both through a [`Txn`] and stages edits there, which are applied together or not at
//! all. As in TiKV, a command does not see its own edits. TiKV's quirks are kept on purpose: a client
//! must cope with them.

mod engine;
mod failure;
mod pessimistic;
mod prewrite;
mod read;
mod record;
mod settle;
mod status;
mod txn;

pub use engine::{Contents, Engine, Span};
pub use failure::{Blocked, Failure, Result, conflict};
pub use pessimistic::{pessimistic_lock, pessimistic_rollback};
pub use prewrite::prewrite;
pub use read::{batch_get, get, raw_scan, scan, scan_lock};
pub use record::{Intent, Kind, Lock, Record};
pub use settle::{batch_rollback, commit, resolve_lock};
pub use status::{check_secondary_locks, check_txn_status, heartbeat};
pub use txn::{Edit, Txn};
