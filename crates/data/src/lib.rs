//! Redis's data types over a transaction of records. This is the only crate that knows the stored
//! layout, which `docs/format.md` gives byte by byte.
//!
//! Each layer imports only from those listed before it, and a test holds them to that:
//!
//! | layer | job |
//! |---|---|
//! | `encoding` | the bytes of records and of their keys |
//! | `keyspace` | transactions, keys of any type, expiry, garbage and events |
//! | `types` | a folder for each data type, and the table and tree that they share |
//! | `system` | what is stored beside the keys: system tables, caps, replication, membership |
//! | `registry` | the lists of data types and triggers, which every transaction is given |
//! | `change_log` | the order of all commits' effects, for replicas and backups |
//! | `transfer` | DUMP, RESTORE and RDB files |
//! | `audit` | the consistency check |
//! | `migration` | the conversion of data in an earlier format, which nothing else knows |
//!
//! Two rules turn the store's snapshot isolation into serializability:
//!
//! - Every change to a key rewrites its meta record, and the meta record of every key that a writer
//!   looks up is in its read set. So a key's other records need no check for conflicts.
//! - Every writer rewrites a counters record. One that reads a whole database has all that cover it
//!   in its read set, and one that changes the catalog rewrites all that the change concerns.

pub mod audit;
pub mod change_log;
mod encoding;
pub mod keyspace;
pub mod migration;
mod registry;
mod system;
#[cfg(test)]
mod tests;
pub mod transfer;
mod types;

pub use encoding::catalog::{Db, MAX_DATABASES, Origin};
pub use encoding::counters::{Counts, counters_number};
pub use encoding::format::{FORMAT_VERSION, FormatError};
pub use encoding::glob;
pub use encoding::layout::{Layout, NameHash};
pub use encoding::meta::{Kind, RedisEncoding};
pub use encoding::slot::{SLOTS, Slot, slot_of};
pub use keyspace::accesses::KeyAccess;
pub use keyspace::caches::{Cached, Caches, Footprint, Queued};
pub use keyspace::counters::SPREAD_KEYS;
pub use keyspace::entry::Entry;
pub use keyspace::events::{EventClass, Events, Message};
pub use keyspace::stats::{KeyStats, Note, Noted, Stats, Usage};
pub use keyspace::sweep;
pub use keyspace::touches::{KeyId, Touch, WantedTouches};
pub use keyspace::txn::{ReadyKeys, Txn};
pub use keyspace::watch::Watch;
pub use rutile_txn::{
    Error, MAX_TRANSACTION_BYTES, MemoryAccounts, MemoryLimits, Result, TOO_MUCH_MEMORY,
};
pub use system::backup;
pub use system::table::SystemTable;
pub use system::{caps, membership, replication, shards, trimming};
pub use types::array;
pub use types::bloom;
pub use types::hash::{FieldExpiry, Hash};
pub use types::json;
pub use types::list::{End, List};
pub use types::murmur::murmur_64a;
pub use types::sample::Picks;
pub use types::set::{Combination, Set, SetOperation};
pub use types::sorted_set::{Aggregate, LexEdge, Operand, ScoreEdge, Scored, SortedSet};
pub use types::stream;
pub use types::string::Str;
pub use types::tree::Direction;
