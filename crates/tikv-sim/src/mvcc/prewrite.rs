//! The first phase of a commit, which for one-phase commit is also the last.
//!
//! A request locks all its keys or none. Repeating it is harmless: it finds its own locks, or its
//! own commit record, and answers as before. When the store chooses the commit timestamp, it stays
//! above every read it has served, or else falls back to plain two-phase commit.

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::prewrite_request::PessimisticAction as Check;
use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::{
    AlreadyExist, KeyError, Mutation, Op, PrewriteRequest, PrewriteResponse,
};

use super::failure::{Failure, Result, abort, conflict_with, fatal, locked};
use super::record::{Fate, History, Intent, Lock};
use super::txn::{Txn, check_key_sizes, detach};

pub fn prewrite(txn: &mut Txn, request: &PrewriteRequest) -> Result<PrewriteResponse> {
    check_key_sizes(&request.mutations)?;
    let mut prewrite = Prewrite {
        request,
        primary: detach(&request.primary_lock),
        one_pc: request.try_one_pc,
        async_commit: request.use_async_commit,
        commit_ts: 0,
        locks: Vec::new(),
    };
    if prewrite.store_chooses_ts() && !txn.max_ts_synced {
        return Err(Failure::MaxTsNotSynced);
    }
    let mut errors = Vec::new();
    for (mutation, check) in request.mutations.iter().zip(checks(request)) {
        let error = match prewrite.stage(txn, mutation, check) {
            Ok(()) => continue,
            Err(Failure::Key(error)) => error,
            Err(other) => return Err(other),
        };
        if let Some(Fate::Committed(ts)) = txn.history(&mutation.key).fate(request.start_version) {
            prewrite.commit_ts = ts;
            return Ok(prewrite.response());
        }
        if error.locked.is_none() {
            return Err(Failure::Key(error));
        }
        // All locks in the way are reported, so that the client can resolve them together.
        errors.push(*error);
    }
    if !errors.is_empty() {
        return Ok(PrewriteResponse { errors, one_pc_commit_ts: 0, ..prewrite.response() });
    }
    if prewrite.one_pc && prewrite.commit_ts == 0 {
        return Err(fatal("a one-phase commit of nothing"));
    }
    let response = prewrite.response();
    prewrite.write(txn);
    Ok(response)
}

/// One check for each mutation. Like TiKV, this silently drops the mutations of a pessimistic
/// transaction that come without one.
fn checks(request: &PrewriteRequest) -> Vec<Check> {
    match request.for_update_ts {
        0 => vec![Check::SkipPessimisticCheck; request.mutations.len()],
        _ => request.pessimistic_actions().collect(),
    }
}

struct Prewrite<'a> {
    request: &'a PrewriteRequest,
    primary: Bytes,
    one_pc: bool,
    async_commit: bool,
    /// The lowest timestamp at which every key so far may commit.
    commit_ts: u64,
    locks: Vec<Staged<'a>>,
}

struct Staged<'a> {
    key: &'a Bytes,
    lock: Lock,
    replaces_pessimistic: bool,
}

impl<'a> Prewrite<'a> {
    fn store_chooses_ts(&self) -> bool {
        self.one_pc || self.async_commit
    }

    /// Locks staged earlier keep their async flag, as in TiKV. Recovery must notice the mixture.
    fn fall_back(&mut self) {
        (self.one_pc, self.async_commit) = (false, false);
    }

    fn stage(&mut self, txn: &mut Txn, mutation: &'a Mutation, check: Check) -> Result<()> {
        let (request, key, op) = (self.request, &mutation.key, mutation.op());
        let start_ts = request.start_version;
        let must_be_absent = matches!(op, Op::Insert | Op::CheckNotExists);
        if must_be_absent {
            txn.observe(start_ts);
        }
        let held = self.held_lock(txn, key, check)?;
        if let Some(lock) = held.filter(|lock| !lock.is_pessimistic()) {
            if lock.async_commit {
                self.commit_ts = self.commit_ts.max(lock.min_commit_ts);
            } else {
                self.fall_back();
            }
            return Ok(());
        }
        let history = txn.history(key);
        if check == Check::DoPessimisticCheck {
            // A lost pessimistic lock is forgiven if nothing has touched the key since the start.
            let touched = history.newest_until(u64::MAX).is_some_and(|it| it.commit_ts >= start_ts);
            if held.is_none() && touched {
                return Err(abort("PessimisticLockNotFound", start_ts, key).into());
            }
        } else if self.checks_history(history, check) {
            self.check_conflicts(history, key, check)?;
            if must_be_absent && history.value_at(u64::MAX).is_some() {
                let already_exist = Some(AlreadyExist { key: key.clone() });
                return Err(KeyError { already_exist, ..Default::default() }.into());
            }
        }
        let intent = match op {
            Op::Put | Op::Insert => Intent::Put(detach(&mutation.value)),
            Op::Del => Intent::Delete,
            Op::Lock => Intent::Lock,
            Op::CheckNotExists if request.for_update_ts != 0 => {
                return Err(abort("CheckNotExistsInPessimisticPrewrite", start_ts, key).into());
            }
            Op::CheckNotExists => {
                let lowest = request.min_commit_ts.max(start_ts.saturating_add(1));
                self.commit_ts = self.commit_ts.max(lowest);
                return Ok(());
            }
            Op::SharedLock => return Err(abort("PessimisticLockNotFound", start_ts, key).into()),
            Op::Rollback | Op::PessimisticLock | Op::SharedPessimisticLock => {
                return Err(fatal("a prewrite with this op"));
            }
        };
        let lock = self.new_lock(key, intent, held, txn.max_ts);
        self.locks.push(Staged { key, lock, replaces_pessimistic: held.is_some() });
        Ok(())
    }

    /// This transaction's lock on `key`. Anyone else's is an error.
    fn held_lock<'e>(&self, txn: &Txn<'e>, key: &Bytes, check: Check) -> Result<Option<&'e Lock>> {
        let start_ts = self.request.start_version;
        let optimistic = self.request.for_update_ts == 0;
        let Some(lock) = txn.lock(key)? else {
            return txn.shared_lock(key).map_or(Ok(None), |shared| Err(locked(shared).into()));
        };
        let error = if lock.start_ts == start_ts {
            if !(optimistic && lock.is_pessimistic()) {
                return Ok(Some(lock));
            }
            abort("LockTypeNotMatch", start_ts, key)
        } else if check == Check::DoPessimisticCheck {
            abort("PessimisticLockNotFound", start_ts, key)
        } else {
            let mut info = lock.info(key);
            if !optimistic {
                // TiKV's way of telling a pessimistic transaction to evict the lock without waiting.
                info.lock_ttl = 0;
            }
            locked(info)
        };
        Err(error.into())
    }

    /// A pessimistic transaction is trusted about keys it did not lock, except on a second try.
    /// TiKV spots an unmarked second try in a cache of commits; the key's history serves here.
    fn checks_history(&self, history: &History, check: Check) -> bool {
        let request = self.request;
        request.for_update_ts == 0
            || check == Check::DoConstraintCheck
            || request.context.as_ref().is_some_and(|context| context.is_retry_request)
            || matches!(history.fate(request.start_version), Some(Fate::Committed(_)))
    }

    /// Any newer record conflicts with an optimistic transaction, even one that changed nothing.
    fn check_conflicts(&self, history: &History, key: &Bytes, check: Check) -> Result<()> {
        let PrewriteRequest { start_version: start_ts, for_update_ts, .. } = *self.request;
        let mut until = u64::MAX;
        while let Some(record) = history.newest_until(until) {
            let newer = record.commit_ts > start_ts;
            let reason = if record.rolls_back(start_ts) {
                Reason::SelfRolledBack
            } else if newer && for_update_ts == 0 {
                Reason::Optimistic
            } else if newer && check == Check::DoConstraintCheck {
                Reason::LazyUniquenessCheck
            } else if !newer || record.commit_ts <= for_update_ts {
                break;
            } else if record.is_rollback() {
                until = record.commit_ts - 1;
                continue;
            } else {
                return Err(abort("PessimisticLockNotFound", start_ts, key).into());
            };
            return Err(conflict_with(record, reason, start_ts, key, &self.primary).into());
        }
        Ok(())
    }

    fn new_lock(&mut self, key: &Bytes, intent: Intent, held: Option<&Lock>, max_ts: u64) -> Lock {
        let request = self.request;
        let mut lock = Lock {
            intent,
            primary: self.primary.clone(),
            start_ts: request.start_version,
            ttl_ms: request.lock_ttl,
            for_update_ts: request.for_update_ts,
            min_commit_ts: request.min_commit_ts,
            txn_size: request.txn_size,
            ..Default::default()
        };
        if let Some(held) = held {
            lock.ttl_ms = lock.ttl_ms.max(held.ttl_ms);
            lock.for_update_ts = lock.for_update_ts.max(held.for_update_ts);
            lock.min_commit_ts = lock.min_commit_ts.max(held.min_commit_ts);
        }
        if !self.store_chooses_ts() {
            return lock;
        }
        let seen = max_ts.max(request.start_version).max(request.for_update_ts);
        let lowest = lock.min_commit_ts.max(seen.saturating_add(1));
        if request.max_commit_ts != 0 && lowest > request.max_commit_ts {
            self.fall_back();
            return lock;
        }
        self.commit_ts = self.commit_ts.max(lowest);
        lock.min_commit_ts = lowest;
        lock.async_commit = self.async_commit;
        if self.async_commit && self.primary == key {
            lock.secondaries = request.secondaries.iter().map(|key| detach(key)).collect();
        }
        lock
    }

    fn write(self, txn: &mut Txn) {
        txn.needs_space = !self.locks.is_empty();
        for Staged { key, lock, replaces_pessimistic } in self.locks {
            if let Intent::Put(value) = &lock.intent {
                txn.weigh_value(key, value);
            }
            if !self.one_pc {
                txn.put_lock(key, lock);
            } else if let Some(record) = lock.committed(self.commit_ts) {
                txn.put_record(key, record);
                if replaces_pessimistic {
                    txn.unlock(key, self.commit_ts);
                }
            }
        }
    }

    fn response(&self) -> PrewriteResponse {
        PrewriteResponse {
            min_commit_ts: if self.async_commit { self.commit_ts } else { 0 },
            one_pc_commit_ts: if self.one_pc { self.commit_ts } else { 0 },
            ..Default::default()
        }
    }
}
