//! Background work on the data, which one front end does for all.

pub mod purger;
pub mod sweeper;
pub mod trimmer;
