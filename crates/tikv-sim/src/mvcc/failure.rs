//! The ways a command fails, in the shapes TiKV gives them.
//!
//! Several of TiKV's errors have no field of their own and arrive as text. Clients can only tell
//! those apart by the name in the text, so the names here are TiKV's.

use std::time::Duration;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::{KeyError, LockInfo, WriteConflict};

use super::record::Record;

pub type Result<T> = std::result::Result<T, Failure>;

/// A failed command applies none of its edits.
pub enum Failure {
    Key(Box<KeyError>),
    /// A real store would have stopped at an assertion.
    Fatal(&'static str),
    MaxTsNotSynced,
    Blocked(Box<Blocked>),
}

/// A pessimistic lock request that is willing to wait for another transaction's lock.
pub struct Blocked {
    pub lock: LockInfo,
    pub start_ts: u64,
    pub primary: Bytes,
    pub timeout: Duration,
    /// A transaction that holds nothing yet cannot be part of a deadlock.
    pub holds_locks: bool,
}

impl From<KeyError> for Failure {
    fn from(error: KeyError) -> Self {
        Self::Key(Box::new(error))
    }
}

pub fn locked(lock: LockInfo) -> KeyError {
    KeyError { locked: Some(lock), ..Default::default() }
}

pub fn abort(name: &str, start_ts: u64, key: &Bytes) -> KeyError {
    KeyError { abort: describe(name, start_ts, key), ..Default::default() }
}

/// For requests that would crash a real store.
pub fn fatal(what: &'static str) -> Failure {
    Failure::Fatal(what)
}

pub fn lock_not_found(start_ts: u64, key: &Bytes) -> KeyError {
    KeyError { retryable: describe("TxnLockNotFound", start_ts, key), ..Default::default() }
}

pub fn conflict(conflict: WriteConflict) -> KeyError {
    let retryable = describe("WriteConflict", conflict.start_ts, &conflict.key);
    KeyError { conflict: Some(conflict), retryable, ..Default::default() }
}

pub fn conflict_with(
    record: &Record,
    reason: Reason,
    start_ts: u64,
    key: &Bytes,
    primary: &Bytes,
) -> KeyError {
    conflict(WriteConflict {
        start_ts,
        conflict_ts: record.start_ts,
        conflict_commit_ts: record.commit_ts,
        key: key.clone(),
        primary: primary.clone(),
        reason: reason.into(),
    })
}

fn describe(name: &str, start_ts: u64, key: &Bytes) -> String {
    format!("Error({name} {{ start_ts: {start_ts}, key: {key:?} }})")
}
