//! Decides what runs when, and on which thread. Nothing here knows Redis or a store.
//!
//! - [`scheduler`] puts waiting tasks into groups with disjoint keys. It is a pure state machine.
//! - [`Workers`] are the threads that it drives.
//! - [`wait_queue`] holds the clients that wait for a key to get data.
//!
//! Correctness never depends on the scheduler: the store fails a commit that conflicts. Scheduling
//! only makes conflicts rare, and waiting fair.

pub mod scheduler;
pub mod wait_queue;
mod workers;

pub use workers::{AskForThread, Worker, Workers};

/// A hash of a key's name. Names that share one are merely scheduled as if they were one key.
pub type NameHash = u32;
