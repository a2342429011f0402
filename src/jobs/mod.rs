//! Background work on the data.

pub mod evictor;
pub mod purger;
pub mod sweeper;
pub mod trimmer;
