//! Locks taken before a transaction knows what it will write.
//!
//! They stop other writers and no reader. Conflicts are judged by `for_update_ts`, which a
//! transaction may renew without starting again. Releasing one leaves no record, so a late copy of
//! the request takes the lock anew.

use std::time::Duration;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::{
    LockInfo, Op, PessimisticLockRequest, PessimisticLockResponse, PessimisticRollbackRequest,
    PessimisticRollbackResponse,
};

use super::failure::{Blocked, Failure, Result, abort, conflict_with, fatal, locked};
use super::record::{History, Lock};
use super::txn::{Txn, check_key_sizes, detach};

/// TiKV's default wait for a lock, which is also the longest it allows.
const MAX_WAIT: Duration = Duration::from_secs(1);

pub fn pessimistic_lock(
    txn: &mut Txn,
    request: &PessimisticLockRequest,
) -> Result<PessimisticLockResponse> {
    check_key_sizes(&request.mutations)?;
    let PessimisticLockRequest { start_version: start_ts, for_update_ts, .. } = *request;
    let reads = request.return_values || request.check_existence;
    if reads {
        txn.observe(for_update_ts);
    }
    let new_lock = Lock {
        primary: detach(&request.primary_lock),
        start_ts,
        ttl_ms: request.lock_ttl,
        for_update_ts,
        min_commit_ts: request.min_commit_ts,
        ..Default::default()
    };
    let mut response = PessimisticLockResponse::default();
    for mutation in &request.mutations {
        if mutation.op() == Op::SharedPessimisticLock {
            return Err(abort("SharedLocksArePlantedByTests", start_ts, &mutation.key).into());
        }
        if mutation.op() != Op::PessimisticLock {
            return Err(fatal("a pessimistic lock with this op"));
        }
        let key = &mutation.key;
        let (held, history) = (txn.lock(key)?, txn.history(key));
        if let Some(shared) = txn.shared_lock(key) {
            return Err(wait(request, shared));
        }
        match held {
            Some(lock) if lock.start_ts != start_ts => return Err(wait(request, lock.info(key))),
            Some(lock) if !lock.is_pessimistic() => {
                return Err(abort("LockTypeNotMatch", start_ts, key).into());
            }
            Some(_) => {}
            None => check_history(request, key, history)?,
        }
        if held.is_none_or(|lock| lock.for_update_ts < for_update_ts) {
            txn.put_lock(key, new_lock.clone());
        }
        let value = history.value_at(for_update_ts);
        if reads {
            response.not_founds.push(value.is_none());
        }
        if request.return_values {
            response.values.push(value.cloned().unwrap_or_default());
        }
    }
    Ok(response)
}

fn check_history(request: &PessimisticLockRequest, key: &Bytes, history: &History) -> Result<()> {
    let (start_ts, primary) = (request.start_version, &request.primary_lock);
    if let Some(newest) = history.newest_until(u64::MAX)
        && newest.commit_ts > request.for_update_ts
    {
        return Err(conflict_with(newest, Reason::PessimisticRetry, start_ts, key, primary).into());
    }
    if history.at(start_ts).is_some_and(|record| record.rolls_back(start_ts)) {
        return Err(abort("PessimisticLockRolledBack", start_ts, key).into());
    }
    Ok(())
}

fn wait(request: &PessimisticLockRequest, lock: LockInfo) -> Failure {
    let timeout = match u64::try_from(request.wait_timeout) {
        Err(_) => return locked(lock).into(),
        Ok(0) => MAX_WAIT,
        Ok(ms) => MAX_WAIT.min(Duration::from_millis(ms)),
    };
    Failure::Blocked(Box::new(Blocked {
        lock,
        start_ts: request.start_version,
        primary: request.primary_lock.clone(),
        timeout,
        holds_locks: !request.is_first_lock,
    }))
}

/// With no keys named, releases the transaction's pessimistic locks in the whole region.
pub fn pessimistic_rollback(
    txn: &mut Txn,
    request: &PessimisticRollbackRequest,
) -> Result<PessimisticRollbackResponse> {
    let releases = |lock: &Lock| {
        lock.is_pessimistic()
            && lock.start_ts == request.start_version
            && lock.for_update_ts <= request.for_update_ts
    };
    if request.keys.is_empty() {
        let (engine, span) = (txn.engine, txn.span);
        for (key, lock) in engine.all_locks(span).filter(|(_, lock)| releases(lock)) {
            txn.release(key, lock, 0);
        }
        // TiKV does this in many small Raft entries, so the limit on one does not apply.
        txn.entry_bytes = 0;
    }
    for key in &request.keys {
        if let Some(lock) = txn.own_lock(key, request.start_version)?.filter(|lock| releases(lock))
        {
            txn.release(key, lock, 0);
        }
    }
    Ok(PessimisticRollbackResponse::default())
}
