//! Redis's data types over a transaction of records. This is the only crate that knows the
//! layout, which `docs/format.md` gives byte by byte.
//!
//! Two rules turn the store's snapshot isolation into serializability:
//!
//! - Every change to a key rewrites its meta record, and a transaction that writes guards the meta
//!   record of every key that it looked up. A key's other records need no guards of their own.
//! - Every transaction that writes rewrites its slot record. One that reads a whole keyspace guards
//!   all slots, and one that changes the catalog rewrites them all.

pub mod audit;
mod blob;
pub mod caps;
mod catalog;
mod codec;
#[cfg(test)]
mod collection_tests;
mod entry;
mod error;
mod events;
pub mod following;
mod format;
pub mod glob;
mod hash;
pub mod keyspace;
mod layout;
mod list;
mod meta;
mod meter;
mod positions;
mod records;
pub mod roster;
mod sample;
mod set;
mod shelf;
mod sorted_set;
pub mod stream;
mod string;
pub mod sweep;
mod table;
mod tally;
#[cfg(test)]
mod tests;
pub mod transfer;
mod tree;
pub mod trimming;
mod txn;
mod watch;

pub use catalog::{Counts, Db, MAX_DATABASES, Origin};
pub use entry::Entry;
pub use error::{Error, Result};
pub use events::{Class, Events, Message};
pub use format::{FORMAT_VERSION, FormatError};
pub use hash::{FieldExpiry, Hash};
pub use layout::{KeyId, Layout};
pub use list::{End, List};
pub use meta::{Encoding, Kind};
pub use meter::{TOO_MUCH_MEMORY, resident_bytes};
pub use records::MAX_TRANSACTION_BYTES;
pub use sample::Picks;
pub use set::{Combination, Set, SetOperation};
pub use shelf::{Cached, Shelf};
pub use sorted_set::{Aggregate, LexEdge, Operand, ScoreEdge, Scored, SortedSet};
pub use string::Str;
pub use tally::{KeyCounts, Note, Noted, Tally, Usage};
pub use tree::Direction;
pub use txn::{Arrivals, Directory, Txn};
pub use watch::Watch;
