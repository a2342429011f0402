//! The simulator's tests, in one binary because each would link two gRPC stacks.
//!
//! With `PD=host:port` set, the tests in `rules` run on that cluster instead, which is how the
//! simulator is checked against TiKV. All others need the simulator's controls and always use it.

// Clippy's allowance for tests does not reach their helpers.
#![allow(clippy::unwrap_used)]

mod command_line;
mod faults;
mod garbage;
mod measuring;
mod official_client;
mod raw;
mod regions;
mod requests;

mod rules {
    mod async_commit;
    mod limits;
    mod pessimistic;
    mod reads;
    mod status;
    mod two_phase;
}
