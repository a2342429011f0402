//! Asking what became of a transaction, which often decides it.
//!
//! An answer of "rolled back" is made true before it is given, by a record that stops a late
//! prewrite. Stores have no clock for this: a lock expires by the timestamp that the caller brings.

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{
    Action, CheckSecondaryLocksRequest, CheckSecondaryLocksResponse, CheckTxnStatusRequest,
    CheckTxnStatusResponse, KeyError, PrimaryMismatch, TxnHeartBeatRequest, TxnHeartBeatResponse,
    TxnNotFound,
};

use super::failure::{Failure, Result};
use super::record::{Fate, Lock};
use super::txn::Txn;

pub fn check_txn_status(
    txn: &mut Txn,
    request: &CheckTxnStatusRequest,
) -> Result<CheckTxnStatusResponse> {
    for ts in [request.lock_ts, request.current_ts, request.caller_start_ts] {
        txn.observe_untrusted(ts);
    }
    let key = &request.primary_key;
    // A primary is never shared, so TiKV refuses to look further, even for a commit record.
    if let lock_info @ Some(_) = txn.shared_lock(key) {
        let primary_mismatch = Some(PrimaryMismatch { lock_info });
        return Err(KeyError { primary_mismatch, ..Default::default() }.into());
    }
    let Some(lock) = txn.own_lock(key, request.lock_ts)? else {
        return status_without_lock(txn, request);
    };
    if !request.verify_is_primary || lock.primary == key {
        return Ok(status_of_lock(txn, request, lock));
    }
    if lock.is_pessimistic() && !request.resolving_pessimistic_lock {
        // A leftover from before the transaction chose this key as its primary.
        txn.unlock(key, 0);
        return status_without_lock(txn, request);
    }
    let primary_mismatch = Some(PrimaryMismatch { lock_info: Some(lock.info(key)) });
    Err(KeyError { primary_mismatch, ..Default::default() }.into())
}

fn status_of_lock(
    txn: &mut Txn,
    request: &CheckTxnStatusRequest,
    lock: &Lock,
) -> CheckTxnStatusResponse {
    let (key, caller_ts) = (&request.primary_key, request.caller_start_ts);
    // An async commit may have succeeded already, which only its secondaries can tell.
    if lock.async_commit && !request.force_sync_commit {
        return still_locked(lock, Action::NoAction);
    }
    if lock.is_expired(request.current_ts) {
        if lock.is_pessimistic() && request.resolving_pessimistic_lock {
            txn.unlock(key, 0);
            return acted(Action::TtlExpirePessimisticRollback);
        }
        txn.roll_back_lock(key, lock);
        return acted(Action::TtlExpireRollback);
    }
    let mut lock = lock.clone();
    // A lock without a minimum comes from a client that would not retry a pushed commit.
    if caller_ts != u64::MAX && (1..=caller_ts).contains(&lock.min_commit_ts) {
        lock.min_commit_ts = request.current_ts.max(caller_ts + 1);
        txn.put_lock(key, lock.clone());
    }
    let may_pass = caller_ts == u64::MAX || (caller_ts != 0 && lock.min_commit_ts > caller_ts);
    still_locked(&lock, if may_pass { Action::MinCommitTsPushed } else { Action::NoAction })
}

fn status_without_lock(
    txn: &mut Txn,
    request: &CheckTxnStatusRequest,
) -> Result<CheckTxnStatusResponse> {
    let (key, start_ts) = (&request.primary_key, request.lock_ts);
    match txn.history(key).fate(start_ts) {
        Some(Fate::Committed(commit_version)) => {
            Ok(CheckTxnStatusResponse { commit_version, ..Default::default() })
        }
        Some(Fate::RolledBack) => Ok(acted(Action::NoAction)),
        None if !request.rollback_if_not_exist => Err(txn_not_found(start_ts, key)),
        None if request.resolving_pessimistic_lock => Ok(acted(Action::LockNotExistDoNothing)),
        None => {
            txn.bar(key, start_ts);
            Ok(acted(Action::LockNotExistRollback))
        }
    }
}

fn acted(action: Action) -> CheckTxnStatusResponse {
    CheckTxnStatusResponse { action: action.into(), ..Default::default() }
}

fn still_locked(lock: &Lock, action: Action) -> CheckTxnStatusResponse {
    let lock_info = Some(lock.info(&lock.primary));
    CheckTxnStatusResponse { lock_ttl: lock.ttl_ms, lock_info, ..acted(action) }
}

fn txn_not_found(start_ts: u64, primary: &Bytes) -> Failure {
    let txn_not_found = Some(TxnNotFound { start_ts, primary_key: primary.clone() });
    KeyError { txn_not_found, ..Default::default() }.into()
}

/// The first key that is not prewritten gives the answer for all.
pub fn check_secondary_locks(
    txn: &mut Txn,
    request: &CheckSecondaryLocksRequest,
) -> Result<CheckSecondaryLocksResponse> {
    let start_ts = request.start_version;
    txn.observe_untrusted(start_ts);
    let mut locks = Vec::new();
    for key in &request.keys {
        match txn.own_lock(key, start_ts)? {
            Some(lock) if lock.is_pessimistic() => txn.release(key, lock, 0),
            Some(lock) => {
                locks.push(lock.info(key));
                continue;
            }
            None => {}
        }
        let commit_ts = match txn.history(key).fate(start_ts) {
            Some(Fate::Committed(commit_ts)) => commit_ts,
            Some(Fate::RolledBack) => 0,
            None => {
                txn.bar(key, start_ts);
                txn.collapse_rollback(key, start_ts);
                0
            }
        };
        return Ok(CheckSecondaryLocksResponse { commit_ts, ..Default::default() });
    }
    Ok(CheckSecondaryLocksResponse { locks, ..Default::default() })
}

pub fn heartbeat(txn: &mut Txn, request: &TxnHeartBeatRequest) -> Result<TxnHeartBeatResponse> {
    let (key, start_ts) = (&request.primary_lock, request.start_version);
    let lock = txn.own_lock(key, start_ts)?.ok_or_else(|| txn_not_found(start_ts, key))?;
    let ttl_ms = lock.ttl_ms.max(request.advise_lock_ttl);
    if ttl_ms > lock.ttl_ms {
        txn.put_lock(key, Lock { ttl_ms, ..lock.clone() });
    }
    Ok(TxnHeartBeatResponse { lock_ttl: ttl_ms, ..Default::default() })
}
