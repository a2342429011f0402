//! The bytes of records and of their keys. Nothing here knows a transaction or a data type.

pub mod catalog;
pub mod change_log;
pub mod codec;
pub mod counters;
pub mod format;
pub mod glob;
pub mod layout;
pub mod meta;
pub mod slot;
