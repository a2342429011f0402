//! Continuous backups: snapshots and the change log after them, in a folder or an S3 bucket.
//!
//! | module | job |
//! |---|---|
//! | `target` | whole files in a folder or a bucket |
//! | `piece`, `layout` | one file's compression and checksum; the files' names and contents |
//! | `survey` | what a target holds, and the moments that can be restored from that |
//! | `job`, `takeover`, `upkeep`, `snapshot`, `retention`, `status` | the server's side |
//! | `restore`, `verify` | `rutile restore` |
//!
//! Every piece is written whole and, but for a chain's head, once. Names say which part of the log a
//! piece holds, and segments may overlap. So neither a kill nor two front ends that both write for a
//! moment can spoil a backup.

mod job;
mod layout;
mod piece;
mod restore;
mod retention;
mod snapshot;
mod status;
mod survey;
mod takeover;
mod target;
mod upkeep;
mod verify;

pub use self::job::{Job, give_way};
pub use self::restore::{list_backups, parse_moment, restore};
pub use self::status::Status;
pub use self::verify::verify_backups;

/// A moment in Unix milliseconds, as `--to` takes it.
fn shown(time_ms: u64) -> String {
    let time =
        i64::try_from(time_ms).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    time.map_or_else(|| time_ms.to_string(), |time| format!("{time:.3}"))
}
