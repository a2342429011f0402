//! The second phase: turning locks into commit or rollback records.
//!
//! Each key is settled on the caller's word alone. Nothing consults the primary, so a client that
//! rolls back part of a committed transaction does tear it.

use std::collections::HashMap;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{
    BatchRollbackRequest, BatchRollbackResponse, CommitRequest, CommitResponse, CommitTsExpired,
    KeyError, ResolveLockRequest, ResolveLockResponse,
};

use super::failure::{Result, abort, fatal, lock_not_found};
use super::record::Fate;
use super::txn::Txn;

pub fn commit(txn: &mut Txn, request: &CommitRequest) -> Result<CommitResponse> {
    for key in &request.keys {
        commit_key(txn, key, request.start_version, request.commit_version)?;
    }
    Ok(CommitResponse { commit_version: request.commit_version, ..Default::default() })
}

pub fn batch_rollback(
    txn: &mut Txn,
    request: &BatchRollbackRequest,
) -> Result<BatchRollbackResponse> {
    for key in &request.keys {
        roll_back_key(txn, key, request.start_version)?;
    }
    Ok(BatchRollbackResponse::default())
}

pub fn resolve_lock(txn: &mut Txn, request: &ResolveLockRequest) -> Result<ResolveLockResponse> {
    if request.keys.is_empty() {
        resolve_region(txn, request)?;
    } else if request.start_version == 0 {
        return Err(fatal("keys to resolve without a start timestamp"));
    }
    for key in &request.keys {
        resolve_key(txn, key, request.start_version, request.commit_version)?;
    }
    Ok(ResolveLockResponse::default())
}

fn resolve_region(txn: &mut Txn, request: &ResolveLockRequest) -> Result<()> {
    let outcomes: HashMap<u64, u64> = match request.start_version {
        0 => request.txn_infos.iter().map(|info| (info.txn, info.status)).collect(),
        start_ts => [(start_ts, request.commit_version)].into(),
    };
    let (engine, span) = (txn.engine, txn.span);
    for (key, lock) in engine.all_locks(span) {
        if let Some(&commit_ts) = outcomes.get(&lock.start_ts) {
            resolve_key(txn, key, lock.start_ts, commit_ts)?;
        }
    }
    // TiKV does this in many small Raft entries, so the limit on one does not apply.
    txn.entry_bytes = 0;
    Ok(())
}

fn resolve_key(txn: &mut Txn, key: &Bytes, start_ts: u64, commit_ts: u64) -> Result<()> {
    match commit_ts {
        0 => roll_back_key(txn, key, start_ts),
        _ => commit_key(txn, key, start_ts, commit_ts),
    }
}

fn commit_key(txn: &mut Txn, key: &Bytes, start_ts: u64, commit_ts: u64) -> Result<()> {
    if commit_ts <= start_ts {
        return Err(abort("InvalidTxnTso", start_ts, key).into());
    }
    let Some(lock) = txn.own_lock(key, start_ts)? else {
        return match txn.history(key).fate(start_ts) {
            Some(Fate::Committed(_)) => Ok(()),
            Some(Fate::RolledBack) | None => Err(lock_not_found(start_ts, key).into()),
        };
    };
    if commit_ts < lock.min_commit_ts {
        let commit_ts_expired = Some(CommitTsExpired {
            start_ts,
            attempted_commit_ts: commit_ts,
            key: key.clone(),
            min_commit_ts: lock.min_commit_ts,
        });
        return Err(KeyError { commit_ts_expired, ..Default::default() }.into());
    }
    match lock.committed(commit_ts) {
        Some(record) => {
            txn.put_record(key, record);
            txn.release(key, lock, commit_ts);
        }
        None => txn.release(key, lock, 0),
    }
    Ok(())
}

fn roll_back_key(txn: &mut Txn, key: &Bytes, start_ts: u64) -> Result<()> {
    match (txn.own_lock(key, start_ts)?, txn.history(key).fate(start_ts)) {
        (Some(_), Some(Fate::Committed(_))) => {
            return Err(fatal("rolling back a lock whose transaction committed this key"));
        }
        (Some(lock), _) => txn.roll_back_lock(key, lock),
        (None, Some(Fate::Committed(_))) => return Err(abort("Committed", start_ts, key).into()),
        (None, Some(Fate::RolledBack)) => {}
        (None, None) => {
            txn.collapse_rollback(key, start_ts);
            txn.put_rollback(key, start_ts, false);
        }
    }
    Ok(())
}
