//! The first phase: locks every key, and checks it for conflicts.
//!
//! Batches go out in parallel, so two transactions can each hold a key that the other wants. The
//! rule that prevents a deadlock is to wait only where it can help. A holder that began to commit
//! before this transaction read may end without a conflict, and is waited out; such waits all point
//! back in time, so they form no cycle. Any other holder dooms this transaction if it commits, and
//! gets a moment at most.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::prewrite_request::PessimisticAction;
use rutile_tikv_proto::kvrpcpb::{
    DiskFullOpt, ForUpdateTsConstraint, KeyError, LockInfo, PrewriteRequest, PrewriteResponse,
};
use rutile_tikv_proto::timestamp::compose;

use super::commit::Txn;
use super::resolve::{Blocker, for_each_blocker, locks_in};
use super::status::{Asker, is_pessimistic};
use super::{Cluster, Mutation, ReadCheck};
use crate::Timestamp;
use crate::backoff::Backoff;
use crate::error::{CommitError, Error, Failure, Reach, Result, Setback};
use crate::route::{Limits, Route};

/// A quarter of the 8 MiB that a store takes as one Raft entry.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_KEYS: usize = 4096;

/// What a lock takes besides its key, value and primary.
const LOCK_OVERHEAD_BYTES: usize = 64;

/// Stays well below the 100 MiB of pending writes at which a store turns requests away.
const FULL_BATCHES_IN_FLIGHT: usize = 8;

/// A prewrite that arrives later than this cannot commit by itself, and falls back to two phases.
const COMMIT_WINDOW_MS: u64 = 2000;

/// The moment given to a holder that would doom this transaction, in case it gives up first.
const PATIENCE: Duration = Duration::from_millis(100);

/// Where a complete prewrite leaves the transaction.
#[derive(Clone, Copy)]
pub(super) enum Prewritten {
    /// Committed, with no locks left.
    OnePhase(Timestamp),
    /// Committed, with its locks in place.
    Async(Timestamp),
    /// Locked, and not committed until the primary is.
    TwoPhase,
}

/// Why a prewrite stopped.
pub(super) enum Halt {
    /// A store found a newer record on this key, and none of this transaction's. It looks for the
    /// latter before it reports the former, and every copy of the request will meet the same
    /// record, so the transaction has not committed and never can.
    Overtaken(Bytes),
    /// This transaction gave up, but a copy of a request may have got through or may yet.
    GaveUp(CommitError),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::GaveUp(error.into())
    }
}

pub(super) struct Prewrite<'a> {
    cluster: &'a Cluster,
    txn: &'a Txn,
    /// For each key, whether it may hold a prewritten lock. Rolling back the others would leave
    /// records that are needless conflicts for older transactions.
    maybe_locked: Vec<AtomicBool>,
    /// Requests sent that could commit the transaction without another word from this client.
    decisive_requests: AtomicUsize,
    tried_one_phase: AtomicBool,
    was_split: AtomicBool,
    first_blocked: OnceLock<Instant>,
}

impl<'a> Prewrite<'a> {
    pub fn new(cluster: &'a Cluster, txn: &'a Txn) -> Self {
        Self {
            cluster,
            txn,
            maybe_locked: txn.keys.iter().map(|_| AtomicBool::new(false)).collect(),
            decisive_requests: AtomicUsize::new(0),
            tried_one_phase: AtomicBool::new(false),
            was_split: AtomicBool::new(false),
            first_blocked: OnceLock::new(),
        }
    }

    pub fn may_have_committed(&self) -> bool {
        self.decisive_requests.load(Relaxed) > 0
    }

    pub fn tried_one_phase(&self) -> bool {
        self.tried_one_phase.load(Relaxed)
    }

    /// The keys that a rollback must visit.
    pub fn locked_keys(&self) -> Vec<Bytes> {
        let keys = self.txn.keys.iter().zip(&self.maybe_locked);
        keys.filter(|(key, locked)| locked.load(Relaxed) || self.txn.held_at(key).is_some())
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub async fn run(&self, deadline: Instant) -> Result<Prewritten, Halt> {
        let (cluster, txn) = (self.cluster, self.txn);
        let (now, (), ()) = tokio::join!(
            self.present(deadline),
            cluster.own.await_cleanup(&txn.validated, deadline),
            cluster.own.await_cleanup(&txn.keys, deadline)
        );
        let now = now?;
        if !(1..now).contains(&txn.start_ts) {
            return Err(Error::Rejected("the start timestamp is not from PD".into()).into());
        }
        let limits = Limits {
            batch_items: BATCH_KEYS,
            batch_bytes: BATCH_BYTES,
            overhead_bytes: txn.primary.len() + LOCK_OVERHEAD_BYTES,
            full_batches_in_flight: FULL_BATCHES_IN_FLIGHT,
        };
        let attempt = |route, batch| self.batch(route, batch, now + 1, deadline);
        let batches = cluster.router.scatter(&txn.mutations, limits, deadline, attempt).await?;
        let whole = batches.into_iter().reduce(|a, b| match (a, b) {
            (Prewritten::Async(a), Prewritten::Async(b)) => Prewritten::Async(a.max(b)),
            _ => Prewritten::TwoPhase,
        });
        Ok(whole.unwrap_or(Prewritten::TwoPhase))
    }

    /// A timestamp after the transaction's start, below which it must not commit.
    async fn present(&self, deadline: Instant) -> Result<Timestamp> {
        let (oracle, txn) = (&self.cluster.oracle, self.txn);
        // One that validates takes its commit timestamp from PD, later on.
        if !txn.validated.is_empty() && oracle.has_issued(txn.start_ts) {
            return Ok(txn.start_ts + 1);
        }
        // Without a fresh timestamp, a store could choose a commit timestamp inside a snapshot
        // that was taken, on other stores, before this commit began.
        oracle.fresh(deadline).await
    }

    async fn batch(
        &self,
        route: Route,
        batch: Range<usize>,
        min_commit_ts: Timestamp,
        deadline: Instant,
    ) -> Result<Prewritten, Failure<Halt>> {
        // Once any part has gone alone, it may have left locks that one phase would not remove.
        self.was_split.fetch_or(batch.len() < self.txn.keys.len(), Relaxed);
        let one_phase = !self.was_split.load(Relaxed) && self.txn.validated.is_empty();
        self.tried_one_phase.fetch_or(one_phase, Relaxed);
        let mut backoff = Backoff::for_locks(&self.cluster.counters, deadline);
        loop {
            let request = self.request(batch.clone(), one_phase, min_commit_ts);
            let reply = self.send(&route, batch.clone(), request).await.map_err(Failure::widen)?;
            if reply.errors.is_empty() {
                return Ok(match (reply.one_pc_commit_ts, reply.min_commit_ts) {
                    (commit_ts @ 1.., _) if one_phase => Prewritten::OnePhase(commit_ts),
                    (_, commit_ts @ 1..) if !one_phase && self.txn.is_small => {
                        Prewritten::Async(commit_ts)
                    }
                    _ => Prewritten::TwoPhase,
                });
            }
            self.note_shared_keys(&reply.errors);
            if let Some(halt) = reply.errors.iter().find_map(conflict) {
                return Err(Failure::Stop(halt));
            }
            let clear = |blocker: Blocker| {
                let asker = self.asker(&blocker.lock);
                self.cluster.clear(blocker, asker, deadline)
            };
            let alive = for_each_blocker(locks_in(reply.errors)?, clear).await?;
            if let Some(blocker) = alive.iter().find(|blocker| self.yields_to(&blocker.lock)) {
                let key = Some(blocker.lock.key.clone());
                return Err(Failure::Stop(Halt::GaveUp(CommitError::Conflict { key })));
            }
            if let Some(blocker) = alive.first() {
                backoff.pause(&blocker.cause()).await?;
            }
        }
    }

    /// Has later commits validate the keys on which this one, as a mere reader, has met others.
    fn note_shared_keys(&self, errors: &[KeyError]) {
        if self.txn.options.read_check != ReadCheck::Adaptive {
            return;
        }
        let keys = errors.iter().filter_map(|error| match (&error.locked, &error.conflict) {
            (Some(lock), _) => Some(&lock.key),
            (_, conflict) => Some(&conflict.as_ref()?.key),
        });
        keys.filter(|key| self.txn.only_locks(key))
            .for_each(|key| self.cluster.shared_keys.add(key));
    }

    /// Takes note before sending, since this future is dropped if another batch fails.
    async fn send(
        &self,
        route: &Route,
        batch: Range<usize>,
        request: PrewriteRequest,
    ) -> Result<PrewriteResponse, Failure> {
        let mark =
            |locked| self.maybe_locked[batch.clone()].iter().for_each(|m| m.store(locked, Relaxed));
        let decisive = usize::from(request.try_one_pc || request.use_async_commit);
        let was_marked = self.maybe_locked[batch.start].load(Relaxed);
        self.decisive_requests.fetch_add(decisive, Relaxed);
        mark(true);
        let reply = self.cluster.router.send(route, request).await;
        match &reply {
            Err(Failure::Retry(Setback { reach: Reach::Unsent, .. })) => {
                self.decisive_requests.fetch_sub(decisive, Relaxed);
                mark(was_marked);
            }
            // A batch is applied whole or not at all. If a stray copy locks it later, the lock
            // leads whoever meets it to the outcome.
            Ok(reply) if !reply.errors.is_empty() => mark(false),
            _ => {}
        }
        reply
    }

    fn request(
        &self,
        batch: Range<usize>,
        one_phase: bool,
        min_commit_ts: Timestamp,
    ) -> PrewriteRequest {
        let txn = self.txn;
        let use_async_commit = txn.is_small && !one_phase;
        let window_end = min_commit_ts.saturating_add(compose(COMMIT_WINDOW_MS, 0));
        let mut request = PrewriteRequest {
            mutations: txn.mutations[batch.clone()].iter().map(Mutation::to_wire).collect(),
            primary_lock: txn.primary.clone(),
            start_version: txn.start_ts,
            lock_ttl: self.cluster.lock_ttl_ms(txn.start_ts),
            txn_size: txn.keys.len() as u64,
            // Readers cannot push a lock that has no minimum. A push takes less time than
            // validating, so a steady stream of them would keep the transaction from committing.
            min_commit_ts: if txn.validated.is_empty() { min_commit_ts } else { 0 },
            max_commit_ts: window_end,
            try_one_pc: one_phase,
            use_async_commit,
            ..Default::default()
        };
        if txn.options.may_use_reserve {
            request
                .context
                .get_or_insert_default()
                .set_disk_full_opt(DiskFullOpt::AllowedOnAlmostFull);
        }
        let keys = &txn.keys[batch];
        if use_async_commit && keys.contains(&txn.primary) {
            request.secondaries =
                txn.keys.iter().filter(|key| **key != txn.primary).cloned().collect();
        }
        if txn.is_pessimistic() {
            self.add_pessimistic_checks(&mut request, keys);
        }
        request
    }

    /// A held key is unchanged if its lock is the very one that was taken. If the store lost the
    /// lock, it compares the key with the start timestamp, which errs towards a conflict.
    ///
    /// Other keys must be compared with the read timestamp: while this transaction waited for its
    /// locks, their holders may well have written those keys too. A store makes that comparison
    /// for an unchecked key whenever the request is marked as a retry.
    fn add_pessimistic_checks(&self, request: &mut PrewriteRequest, keys: &[Bytes]) {
        request.for_update_ts = self.txn.read_ts;
        request.context.get_or_insert_default().is_retry_request = true;
        for (index, key) in (0..).zip(keys) {
            let action = match self.txn.held_at(key) {
                None => PessimisticAction::SkipPessimisticCheck,
                Some(expected_for_update_ts) => {
                    let constraint = ForUpdateTsConstraint { index, expected_for_update_ts };
                    request.for_update_ts_constraints.push(constraint);
                    PessimisticAction::DoPessimisticCheck
                }
            };
            request.pessimistic_actions.push(action.into());
        }
    }

    /// A transaction that has queued for its locks ends an optimistic one that is in its way.
    fn asker(&self, lock: &LockInfo) -> Asker {
        match self.txn.is_pessimistic() && lock.lock_for_update_ts == 0 {
            true => Asker::Enforcer,
            false => Asker::Writer,
        }
    }

    fn yields_to(&self, lock: &LockInfo) -> bool {
        // A pessimistic holder has read later than it began, and commits later still.
        let read_ts = lock.lock_version.max(lock.lock_for_update_ts);
        let earliest_commit = lock.min_commit_ts.max(read_ts.saturating_add(1));
        if !is_pessimistic(lock) && earliest_commit <= self.txn.read_ts {
            return false;
        }
        // Of two that may be blocking each other, the younger leaves at once.
        let may_block_holder = self.was_split.load(Relaxed) && !self.txn.is_pessimistic();
        (may_block_holder && self.txn.start_ts > lock.lock_version)
            || self.first_blocked.get_or_init(Instant::now).elapsed() >= PATIENCE
    }
}

fn conflict(error: &KeyError) -> Option<Halt> {
    if let Some(conflict) = &error.conflict {
        return Some(Halt::Overtaken(conflict.key.clone()));
    }
    // This one has no field of its own in the protocol.
    let lost_lock = error.abort.contains("PessimisticLockNotFound");
    lost_lock.then_some(Halt::GaveUp(CommitError::Conflict { key: None }))
}
