//! Transactions, and keys of any type: lookups, expiry, garbage and events.
//!
//! What differs between types is reached through the registrations in `hooks`. The public functions
//! here work on whole databases.

pub(crate) mod accesses;
pub(crate) mod blob;
pub(crate) mod caches;
pub(crate) mod check;
pub(crate) mod counters;
pub(crate) mod databases;
pub(crate) mod effects;
pub(crate) mod entry;
pub(crate) mod events;
pub mod eviction;
pub(crate) mod expiry;
pub(crate) mod garbage;
pub(crate) mod hooks;
pub(crate) mod positions;
pub mod purge;
pub(crate) mod serialization;
pub(crate) mod share;
pub(crate) mod staging;
pub(crate) mod stats;
pub mod sweep;
pub(crate) mod touches;
pub(crate) mod txn;
pub(crate) mod walk;
pub(crate) mod watch;

pub use self::databases::{
    ChangeReading, RecentCounts, count, counts, flush, random_key, scan, swap, total_keys,
};
pub use self::share::{Share, count_by_slot, count_in_slots, keys_in_slot};
