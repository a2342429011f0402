//! Redis's serialization: RDB files, and the payloads of DUMP and FUNCTION DUMP. Nothing here knows
//! the store.
//!
//! A value is read as a run of [`Part`]s and written in the same way, so memory follows the longest
//! member or packed node, and never the size of a key. It also follows the bytes that have arrived,
//! and never a length that they announce. Bad input is an [`Error`], never a panic.

mod array;
mod error;
mod file;
mod format;
mod input;
mod listpack;
mod lzf;
mod module;
mod packed;
mod part;
pub mod payload;
mod stream;
#[cfg(test)]
mod tests;
mod value;
mod writer;

pub use array::element_as_double;
pub use error::{Cause, Error, excerpt};
pub use file::{FileReader, Item, Key};
pub use format::{Dialect, Version};
pub use module::ModulePart;
pub use part::{
    Consumer, Group, IdempotenceCounts, IdempotenceLimits, Kind, Part, Pending, Produced, StreamId,
    StreamInfo,
};
pub use stream::NodeCounter;
pub use writer::{Head, Writer};
