//! Learns a transaction's fate, and seals it if the transaction has run out of time.
//!
//! Asking is never passive: wherever a store finds no lock and reports a rollback, it first writes
//! a record that refuses any late prewrite. So an outcome, once learned, is final, and sealing a
//! live transaction is unkind but safe.
//!
//! Asking is not cheap either. From TiKV 8.5.7 on, a question that names a timestamp which is new to
//! the store blocks one of its scheduler threads for a call to PD. So nobody asks about a lock that
//! will most likely be gone in a moment, and a question names no later timestamp than it needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_tikv_proto::kvrpcpb::{
    Action, CheckSecondaryLocksRequest, CheckTxnStatusRequest, LockInfo, Op,
};
use rutile_tikv_proto::timestamp::physical_ms;

use super::{Cluster, KEY_BATCHES, Outcome};
use crate::Timestamp;
use crate::error::{Error, Failure, Result, refuse};

const MAX_CACHED_OUTCOMES: usize = 4096;

/// A transaction that began less than this long ago is taken to be alive without asking.
const YOUNG: Duration = Duration::from_millis(150);

/// As the present, it makes every lock expired. Stores know not to take it for a real timestamp.
const END_OF_TIME: Timestamp = Timestamp::MAX;

#[derive(Clone, Copy)]
pub(super) enum Status {
    Ended(Outcome),
    /// Only said of a pessimistic lock: it may be removed, whatever its transaction does next.
    Abandoned,
    /// If it commits, it does so at `min_commit_ts` or later.
    Alive {
        min_commit_ts: Timestamp,
    },
}

/// Who is asking, which decides what happens to a live transaction.
#[derive(Clone, Copy)]
pub(super) enum Asker {
    /// Pushes its commit beyond this timestamp, where the protocol allows.
    Reader(Timestamp),
    /// Leaves it alone.
    Writer,
    /// Ends it.
    Enforcer,
}

#[derive(Default)]
pub(super) struct OutcomeCache {
    /// The oldest transaction makes way, which is never the one just added.
    by_start_ts: Mutex<BTreeMap<Timestamp, Outcome>>,
}

impl OutcomeCache {
    pub fn insert(&self, start_ts: Timestamp, outcome: Outcome) {
        let mut outcomes = self.by_start_ts.lock();
        if outcomes.len() >= MAX_CACHED_OUTCOMES {
            outcomes.pop_first();
        }
        outcomes.insert(start_ts, outcome);
    }

    fn get(&self, start_ts: Timestamp) -> Option<Outcome> {
        self.by_start_ts.lock().get(&start_ts).copied()
    }
}

pub(super) fn is_pessimistic(lock: &LockInfo) -> bool {
    matches!(Op::try_from(lock.lock_type), Ok(Op::PessimisticLock | Op::SharedPessimisticLock))
}

fn is_expired(lock: &LockInfo, now: Timestamp) -> bool {
    physical_ms(lock.lock_version).saturating_add(lock.lock_ttl) < physical_ms(now)
}

impl Cluster {
    /// The status of the transaction that left `lock`.
    pub(super) async fn status(
        &self,
        lock: &LockInfo,
        asker: Asker,
        deadline: Instant,
    ) -> Result<Status> {
        if let Some(outcome) = self.outcomes.get(lock.lock_version) {
            return Ok(Status::Ended(outcome));
        }
        let is_enforcer = matches!(asker, Asker::Enforcer);
        if !is_enforcer && self.oracle.is_younger(lock.lock_version, YOUNG) {
            return Ok(Status::Alive { min_commit_ts: 0 });
        }
        let (caller_start_ts, now) = match asker {
            Asker::Reader(read_ts) => {
                // An async commit cannot be pushed.
                let push_beyond = if lock.use_async_commit { 0 } else { read_ts };
                (push_beyond, self.oracle.recent(deadline).await?.max(read_ts))
            }
            Asker::Writer => (0, self.oracle.recent(deadline).await?),
            Asker::Enforcer => (0, END_OF_TIME),
        };
        // The present matters only for ending a transaction, and this lock says that it is too soon.
        let current_ts = if is_expired(lock, now) { now } else { lock.lock_version };
        let request = CheckTxnStatusRequest {
            primary_key: lock.primary_lock.clone(),
            lock_ts: lock.lock_version,
            caller_start_ts,
            current_ts,
            // Keys are prewritten in parallel, so a missing primary may still be on its way.
            rollback_if_not_exist: is_expired(lock, current_ts),
            resolving_pessimistic_lock: is_pessimistic(lock),
            verify_is_primary: true,
            ..Default::default()
        };
        let status = Box::pin(self.ask_primary(request, deadline)).await?;
        let (start_ts, is_alive) = (lock.lock_version, matches!(status, Status::Alive { .. }));
        let age_ms = self.oracle.age_ms(start_ts);
        tracing::debug!(start_ts, age_ms, lock.lock_ttl, lock.lock_type, is_alive, "met a lock");
        // TiDB may change its primary while it takes pessimistic locks, so what such a lock points
        // to does not speak for the whole transaction.
        if let Status::Ended(outcome) = status
            && !is_pessimistic(lock)
        {
            self.outcomes.insert(lock.lock_version, outcome);
        }
        Ok(status)
    }

    /// Ends a transaction now, one way or the other.
    pub(super) async fn settle(
        &self,
        primary: Bytes,
        start_ts: Timestamp,
        deadline: Instant,
    ) -> Result<Outcome> {
        let lock = LockInfo { primary_lock: primary, lock_version: start_ts, ..Default::default() };
        match self.status(&lock, Asker::Enforcer, deadline).await? {
            Status::Ended(outcome) => Ok(outcome),
            _ => Err(Error::Rejected(format!("the store would not end transaction {start_ts}"))),
        }
    }

    async fn ask_primary(
        &self,
        mut request: CheckTxnStatusRequest,
        deadline: Instant,
    ) -> Result<Status> {
        loop {
            self.counters.status_checks.add(1);
            let reply = self.router.call(&request.primary_key, &request, deadline).await?;
            if let Some(error) = reply.error {
                let mismatch = error.primary_mismatch.as_ref();
                // A store does not look for the outcome while others share a lock on the primary.
                let is_hidden = (mismatch.and_then(|mismatch| mismatch.lock_info.as_ref()))
                    .is_some_and(|lock| !lock.shared_lock_infos.is_empty());
                return if mismatch.is_some() && request.resolving_pessimistic_lock {
                    Ok(Status::Abandoned)
                } else if error.txn_not_found.is_some() || is_hidden {
                    Ok(Status::Alive { min_commit_ts: 0 })
                } else {
                    Err(error.into())
                };
            }
            if reply.commit_version != 0 {
                return Ok(Status::Ended(Outcome::Committed(reply.commit_version)));
            }
            let Some(primary) = reply.lock_info else {
                return status_without_lock(reply.action, reply.lock_ttl);
            };
            // A store never expires an async-commit lock: the transaction may be acknowledged.
            let needs_recovery = primary.use_async_commit
                && !request.force_sync_commit
                && is_expired(&primary, request.current_ts);
            if !needs_recovery {
                return Ok(Status::Alive { min_commit_ts: primary.min_commit_ts });
            }
            match self.ask_secondaries(primary, deadline).await? {
                Some(outcome) => return Ok(Status::Ended(outcome)),
                None => request.force_sync_commit = true,
            }
        }
    }

    /// Works out an async commit's outcome as its client would have. Returns `None` if it fell
    /// back to two phases, in which case the primary alone decides.
    async fn ask_secondaries(
        &self,
        primary: LockInfo,
        deadline: Instant,
    ) -> Result<Option<Outcome>> {
        let (start_version, mut keys) = (primary.lock_version, primary.secondaries);
        keys.sort();
        keys.dedup();
        let keys = &keys;
        let check = |route, batch: Range<usize>| async move {
            let count = batch.len();
            let keys = keys[batch].to_vec();
            let request = CheckSecondaryLocksRequest { context: None, keys, start_version };
            self.counters.status_checks.add(1);
            let reply = self.router.send(&route, request).await?;
            refuse(reply.error)?;
            Ok::<_, Failure>(match reply.commit_ts {
                0 if reply.locks.len() == count => (None, reply.locks),
                0 => (Some(Outcome::RolledBack), Vec::new()),
                commit_ts => (Some(Outcome::Committed(commit_ts)), Vec::new()),
            })
        };
        let replies = self.router.scatter(keys, KEY_BATCHES, deadline, check).await?;

        let mut outcomes = replies.iter().filter_map(|(outcome, _)| *outcome);
        if let Some(outcome) = outcomes.next() {
            return match outcomes.all(|other| other == outcome) {
                true => Ok(Some(outcome)),
                false => Err(Error::Rejected(format!("keys disagree on {start_version}'s fate"))),
            };
        }
        let commit_ts = (replies.iter().flat_map(|(_, locks)| locks))
            .try_fold(primary.min_commit_ts, |latest, lock| {
                lock.use_async_commit.then_some(latest.max(lock.min_commit_ts))
            });
        Ok(commit_ts.map(Outcome::Committed))
    }
}

fn status_without_lock(action: i32, lock_ttl: u64) -> Result<Status> {
    match Action::try_from(action) {
        _ if lock_ttl != 0 => Ok(Status::Alive { min_commit_ts: 0 }),
        Ok(Action::NoAction | Action::TtlExpireRollback | Action::LockNotExistRollback) => {
            Ok(Status::Ended(Outcome::RolledBack))
        }
        Ok(Action::TtlExpirePessimisticRollback | Action::LockNotExistDoNothing) => {
            Ok(Status::Abandoned)
        }
        _ => Err(Error::Rejected(format!("a transaction status with unknown action {action}"))),
    }
}
