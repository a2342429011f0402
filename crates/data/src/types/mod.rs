//! The data types, each in a folder, and the structures that they share.
//!
//! To add a type, give it a folder with a `Kind` constant and a `DataType` value, as in
//! `list/registration.rs`, and add that value to the list in `registry.rs`.

pub mod array;
pub mod bloom;
pub mod hash;
pub mod json;
pub mod list;
mod listpack;
pub mod murmur;
pub mod sample;
pub mod set;
pub(crate) mod size;
pub mod sorted_set;
pub mod stream;
pub mod string;
mod table;
#[cfg(test)]
mod tests;
pub mod tree;
