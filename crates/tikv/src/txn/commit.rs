//! Takes a transaction from its mutations to a true answer, and then removes its locks.
//!
//! A failure is reported as definite in three cases only: nothing was sent that could commit the
//! transaction, a store's reply rules a commit out for good, or the transaction was settled as
//! anyone else would settle it. Locks are rolled back only then. When even settling fails they are
//! left as they are, for whoever meets them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{BatchRollbackRequest, CommitRequest};
use tokio::sync::oneshot;

use super::mutation::normalize;
use super::prewrite::{Halt, Prewrite, Prewritten};
use super::{Cluster, CommitOptions, KEY_BATCHES, Mutation, Outcome, ReadCheck, cleanup_deadline};
use crate::Timestamp;
use crate::error::{CommitError, Error, Failure, Result, refuse};
use crate::route::Item;
use crate::tasks::Permit;

/// The primary's lock lists every key of an async commit, and recovery visits them all.
const MAX_ASYNC_KEYS: usize = 256;
const MAX_ASYNC_KEY_BYTES: usize = 32 << 10;

/// Readers cannot push past an async commit, so it must not take long to write.
const MAX_ASYNC_BYTES: usize = 4 << 20;

/// The part of a commit's time that is kept for settling it: one in this many, up to a limit.
const SETTLING_SHARE: u32 = 4;
const MAX_SETTLING_TIME: Duration = Duration::from_secs(5);

type Answer = Result<Timestamp, CommitError>;

/// A transaction that is ready to commit.
pub(super) struct Txn {
    pub start_ts: Timestamp,
    pub read_ts: Timestamp,
    /// Sorted, one for each key, and not empty.
    pub mutations: Vec<Mutation>,
    pub keys: Arc<[Bytes]>,
    pub primary: Bytes,
    /// The keys that it has only read, and validates instead of locking. Sorted, and not in `keys`.
    pub validated: Vec<Bytes>,
    pub options: CommitOptions,
    /// Whether it may use async commit.
    pub is_small: bool,
    /// Its pessimistic locks in key order, with the `for_update_ts` of each.
    held: Vec<(Bytes, Timestamp)>,
}

impl Txn {
    /// Returns `None` if there is nothing to commit.
    pub fn new(
        cluster: &Cluster,
        options: CommitOptions,
        start_ts: Timestamp,
        read_ts: Timestamp,
        mut mutations: Vec<Mutation>,
        held: Vec<(Bytes, Timestamp)>,
    ) -> Option<Self> {
        // Every held key takes part, so that a lost lock is noticed and the rest are released.
        mutations.extend(held.iter().map(|(key, _)| Mutation::Lock(key.clone())));
        let mut mutations = normalize(mutations);
        let is_brief = mutations.len() <= MAX_ASYNC_KEYS
            && mutations.iter().map(|it| it.key().len()).sum::<usize>() <= MAX_ASYNC_KEY_BYTES
            && mutations.iter().map(Item::weight).sum::<usize>() <= MAX_ASYNC_BYTES;
        let mut validated = match options.read_check {
            ReadCheck::Validate => {
                let reads = mutations.iter().filter(|it| matches!(it, Mutation::Lock(_)));
                reads.map(|read| read.key().clone()).collect()
            }
            // Readers wait for a commit that validates, so a long one must not.
            ReadCheck::Adaptive if is_brief => cluster.shared_keys.among(&mutations),
            ReadCheck::Adaptive | ReadCheck::Lock => Vec::new(),
        };
        // The primary must be prewritten. Held locks already point to theirs.
        if let Some((primary, _)) = held.first() {
            validated.retain(|key| key != primary);
        } else if validated.len() == mutations.len() {
            validated.pop();
        }
        mutations.retain(|mutation| validated.binary_search(mutation.key()).is_err());
        let keys: Arc<[Bytes]> = mutations.iter().map(|mutation| mutation.key().clone()).collect();
        let primary = held.first().map(|(key, _)| key).or(keys.first())?.clone();
        // On a key that a pessimistic transaction does not hold, a store can overlook the rollback
        // record by which recovery refuses a late prewrite. Async commit depends on that record.
        let is_small =
            is_brief && validated.is_empty() && (held.is_empty() || held.len() == keys.len());
        Some(Self {
            start_ts,
            read_ts,
            mutations,
            keys,
            primary,
            validated,
            options,
            is_small,
            held,
        })
    }

    /// Whether it locks `key` without writing it.
    pub fn only_locks(&self, key: &Bytes) -> bool {
        let index = self.keys.binary_search(key);
        index.is_ok_and(|index| matches!(self.mutations[index], Mutation::Lock(_)))
    }

    pub fn is_pessimistic(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn held_at(&self, key: &Bytes) -> Option<Timestamp> {
        let index = self.held.binary_search_by(|(held, _)| held.cmp(key)).ok()?;
        Some(self.held[index].1)
    }
}

pub(crate) async fn commit_optimistic(
    cluster: &Arc<Cluster>,
    start_ts: Timestamp,
    mutations: Vec<Mutation>,
    options: CommitOptions,
    deadline: Instant,
) -> Answer {
    let Some(txn) = Txn::new(cluster, options, start_ts, start_ts, mutations, Vec::new()) else {
        return Ok(start_ts);
    };
    let permit = cluster.tasks.admit_transaction(deadline).await?;
    commit(cluster, txn, permit, deadline).await
}

/// Commits in a task of its own, which no caller can cancel.
pub(super) async fn commit(
    cluster: &Arc<Cluster>,
    txn: Txn,
    permit: Permit,
    deadline: Instant,
) -> Answer {
    let (caller, answer) = oneshot::channel();
    let shared = cluster.clone();
    cluster.tasks.spawn(permit, async move {
        let prewrite = Prewrite::new(&shared, &txn);
        Box::pin(Commit { cluster: &shared, txn: &txn, prewrite }.run(caller, deadline)).await;
    });
    let stopped = |_| CommitError::Unknown(Error::Unavailable("the runtime has stopped".into()));
    answer.await.map_err(stopped)?
}

struct Commit<'a> {
    cluster: &'a Cluster,
    txn: &'a Txn,
    prewrite: Prewrite<'a>,
}

/// What a commit came to, before its locks are removed.
enum Decision {
    /// Committed, and no lock is left.
    Complete(Timestamp),
    Committed(Timestamp),
    Failed(CommitError),
    /// It may be committed. If it turns out not to be, this is why.
    Doubtful(CommitError),
}

impl Commit<'_> {
    async fn run(self, caller: oneshot::Sender<Answer>, deadline: Instant) {
        let Self { cluster, txn, .. } = self;
        let holds_up_readers = txn.is_small || !txn.validated.is_empty();
        let Some(enrolment) = cluster.own.enrol(txn.start_ts, txn.keys.clone(), holds_up_readers)
        else {
            let reused = Error::Rejected("another commit has the same start timestamp".into());
            caller.send(Err(reused.into())).ok();
            return;
        };
        let left = deadline.saturating_duration_since(Instant::now());
        let give_up = deadline - MAX_SETTLING_TIME.min(left / SETTLING_SHARE);
        let decision = tokio::select! {
            decision = self.decide(give_up) => decision,
            never = cluster.keep_alive(&txn.primary, txn.start_ts) => match never {},
        };
        let answer = match decision {
            Decision::Complete(commit_ts) => {
                drop(enrolment);
                caller.send(Ok(commit_ts)).ok();
                return;
            }
            Decision::Committed(commit_ts) => Ok(commit_ts),
            Decision::Failed(error) => Err(error),
            Decision::Doubtful(error) => self.settle(error, deadline).await,
        };
        let outcome = match answer {
            Ok(commit_ts) => Outcome::Committed(commit_ts),
            Err(CommitError::Unknown(_)) => {
                caller.send(answer).ok();
                return;
            }
            Err(_) => Outcome::RolledBack,
        };
        // Published first, so that the caller's next transaction finds it.
        cluster.outcomes.insert(txn.start_ts, outcome);
        enrolment.decide(outcome);
        caller.send(answer).ok();
        let (prewritten, held) = tokio::join!(self.remove_locks(outcome), self.release_validated());
        if let Err(error) = prewritten.and(held) {
            tracing::warn!(start_ts = txn.start_ts, %error, "leaving locks for others to resolve");
        }
    }

    async fn decide(&self, deadline: Instant) -> Decision {
        let counters = &self.cluster.counters;
        match self.prewrite.run(deadline).await {
            Ok(Prewritten::OnePhase(commit_ts)) => {
                counters.one_phase_commits.add(1);
                Decision::Complete(commit_ts)
            }
            Ok(Prewritten::Async(commit_ts)) => {
                counters.async_commits.add(1);
                Decision::Committed(commit_ts)
            }
            Ok(Prewritten::TwoPhase) => self.commit_primary(deadline).await,
            Err(Halt::Overtaken(key)) => Decision::Failed(CommitError::Conflict { key: Some(key) }),
            Err(Halt::GaveUp(error)) => self.give_up(error),
        }
    }

    /// For a failure while no request to commit the primary can be under way.
    fn give_up(&self, error: CommitError) -> Decision {
        match self.prewrite.may_have_committed() {
            true => Decision::Doubtful(error),
            false => Decision::Failed(error),
        }
    }

    async fn commit_primary(&self, deadline: Instant) -> Decision {
        let Self { cluster, txn, .. } = self;
        loop {
            let commit_ts = match cluster.oracle.fresh(deadline).await {
                Ok(commit_ts) => commit_ts,
                Err(error) => return self.give_up(error.into()),
            };
            let validation = cluster.validate(&txn.validated, txn.read_ts, commit_ts, deadline);
            if let Err(error) = Box::pin(validation).await {
                return self.give_up(error);
            }
            let request = self.commit_request(vec![txn.primary.clone()], commit_ts);
            let reply = match cluster.router.call(&txn.primary, &request, deadline).await {
                Ok(reply) => reply,
                Err(error) => return Decision::Doubtful(error.into()),
            };
            return match reply.error {
                // A one-phase attempt whose reply was lost may have committed already, under
                // another timestamp. Stores accept both phases again without mentioning that.
                None if self.prewrite.tried_one_phase() => {
                    Decision::Doubtful(CommitError::Conflict { key: None })
                }
                None => {
                    cluster.counters.two_phase_commits.add(1);
                    Decision::Committed(commit_ts)
                }
                // A reader pushed past the lock. Every copy of this request fails the same way.
                Some(error) if error.commit_ts_expired.is_some() => continue,
                // The lock expired, and someone rolled it back.
                Some(error) if error.retryable.contains("TxnLockNotFound") => {
                    Decision::Failed(CommitError::Conflict { key: None })
                }
                Some(error) => Decision::Doubtful(Error::from(error).into()),
            };
        }
    }

    async fn settle(&self, failure: CommitError, deadline: Instant) -> Answer {
        match self.cluster.settle(self.txn.primary.clone(), self.txn.start_ts, deadline).await {
            Ok(Outcome::Committed(commit_ts)) => {
                self.cluster.counters.two_phase_commits.add(1);
                Ok(commit_ts)
            }
            Ok(Outcome::RolledBack) => Err(failure),
            Err(error) => Err(CommitError::Unknown(error)),
        }
    }

    async fn remove_locks(&self, outcome: Outcome) -> Result<()> {
        let router = &self.cluster.router;
        let keys = &match outcome {
            Outcome::Committed(_) => self.txn.keys.clone(),
            Outcome::RolledBack => self.prewrite.locked_keys().into(),
        };
        let remove = |route, batch: Range<usize>| async move {
            let keys = keys[batch].to_vec();
            let error = match outcome {
                Outcome::Committed(commit_ts) => {
                    router.send(&route, self.commit_request(keys, commit_ts)).await?.error
                }
                Outcome::RolledBack => {
                    let start_version = self.txn.start_ts;
                    let request = BatchRollbackRequest { context: None, start_version, keys };
                    router.send(&route, request).await?.error
                }
            };
            Ok::<_, Failure>(refuse(error)?)
        };
        router.scatter(keys, KEY_BATCHES, cleanup_deadline(keys.len()), remove).await.map(drop)
    }

    /// Frees the pessimistic locks on validated keys. Committing them would leave records, which
    /// others who validate those keys would take for changes.
    async fn release_validated(&self) -> Result<()> {
        let txn = self.txn;
        let held: Vec<_> =
            txn.validated.iter().filter(|key| txn.held_at(key).is_some()).cloned().collect();
        self.cluster.unlock(txn.start_ts, &held, cleanup_deadline(held.len())).await
    }

    fn commit_request(&self, keys: Vec<Bytes>, commit_version: Timestamp) -> CommitRequest {
        CommitRequest { context: None, start_version: self.txn.start_ts, keys, commit_version }
    }
}
