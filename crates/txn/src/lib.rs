//! Transactions over any store: a write buffer with savepoints, budgets for work and memory, reads
//! that share round trips, and the loop that runs a transaction again after a conflict.

mod buffer;
mod error;
mod memory;
mod meter;
pub mod retry;
#[cfg(test)]
mod retry_tests;

pub use buffer::{Buffer, Deferred, MAX_TRANSACTION_BYTES};
pub use error::{Error, Result};
pub use memory::{MemoryAccounts, MemoryLimits, TOO_MUCH_MEMORY};
pub use meter::Meter;
