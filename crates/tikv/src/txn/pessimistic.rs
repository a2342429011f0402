//! Transactions that lock before they read, so that contention cannot starve them.
//!
//! All keys are asked for at once, without waiting, and a request takes all its keys or none. The
//! lowest key that is contested is then requested alone, in the mode in which the store hands it to a
//! waiter on release; otherwise the next optimistic writer would get there first. Before it waits for
//! another transaction of this kind, a transaction gives up its higher keys, so no cycle lasts. Other
//! holders are in their commits, and do not wait for long.
//!
//! The locks only improve the odds: stores keep them in memory and may lose them, and the commit checks
//! for that.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{
    self, KeyError, Op, PessimisticLockRequest, PessimisticLockResponse, PessimisticLockWakeUpMode,
};
use tokio::task::AbortHandle;

use super::commit::{Txn, commit};
use super::resolve::for_each_blocker;
use super::status::{Asker, is_pessimistic};
use super::{Cluster, CommitOptions, KEY_BATCHES, Mutation, Snapshot, cleanup_deadline};
use crate::Timestamp;
use crate::backoff::Backoff;
use crate::error::{CommitError, Error, Failure, Result};
use crate::route::{Limits, Route};
use crate::tasks::Permit;

/// How long a request queues in the store before this client checks that the holder is alive.
/// Waiters are served oldest transaction first, so queueing again does not lose the place.
const QUEUE_TIME: Duration = Duration::from_millis(250);

/// The same while higher keys are held. The key may be handed to a transaction that wants those.
const QUEUE_TIME_OUT_OF_ORDER: Duration = Duration::from_millis(20);

/// The `wait_timeout` of a request that must not queue.
const NO_WAIT: i64 = -1;

/// A transaction that holds locks. Dropping it frees them in the background.
pub struct PessimisticTxn {
    locks: Locks,
    /// For each key, the `for_update_ts` that its lock carries.
    locked_at: Vec<Timestamp>,
    read_ts: Timestamp,
}

/// Keeps locks alive, and frees them on drop unless someone else has taken that on.
struct Locks {
    cluster: Arc<Cluster>,
    start_ts: Timestamp,
    /// Sorted. The first is the primary.
    keys: Vec<Bytes>,
    heartbeat: Option<AbortHandle>,
    /// Goes to whoever removes the locks.
    permit: Option<Permit>,
}

impl PessimisticTxn {
    pub(crate) async fn begin(
        cluster: Arc<Cluster>,
        mut keys: Vec<Bytes>,
        deadline: Instant,
    ) -> Result<Self> {
        keys.sort_unstable();
        keys.dedup();
        let permit = Some(cluster.tasks.admit_transaction(deadline).await?);
        cluster.own.await_cleanup(&keys, deadline).await;
        let start_ts = cluster.oracle.fresh(deadline).await?;
        let heartbeat = keys.first().cloned().map(|primary| {
            let shared = cluster.clone();
            let beat = async move { shared.keep_alive(&primary, start_ts).await };
            cluster.tasks.runtime.spawn(beat).abort_handle()
        });
        let locks = Locks { cluster, start_ts, keys, heartbeat, permit };
        let locked_at = Acquisition::new(&locks, deadline).run().await?;
        let read_ts = match locks.keys.is_empty() {
            true => start_ts,
            false => locks.cluster.oracle.fresh(deadline).await?,
        };
        Ok(Self { locks, locked_at, read_ts })
    }

    /// A snapshot at the read timestamp, which was taken once all the locks were held.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.locks.cluster.clone(), self.read_ts)
    }

    /// As [`Client::commit`](crate::Client::commit) at the read timestamp. The mutations may name
    /// any keys; a held key that they leave out counts as a [`Mutation::Lock`]. With no mutations,
    /// the locks are freed and the result is the read timestamp.
    pub async fn commit(
        self,
        mutations: Vec<Mutation>,
        deadline: Instant,
    ) -> Result<Timestamp, CommitError> {
        self.commit_with(mutations, CommitOptions::default(), deadline).await
    }

    /// The same with options.
    pub async fn commit_with(
        self,
        mutations: Vec<Mutation>,
        options: CommitOptions,
        deadline: Instant,
    ) -> Result<Timestamp, CommitError> {
        let Self { mut locks, locked_at, read_ts } = self;
        let held = locks.keys.iter().cloned().zip(locked_at).collect();
        if !mutations.is_empty()
            && let Some(txn) =
                Txn::new(&locks.cluster, options, locks.start_ts, read_ts, mutations, held)
            && let Some(permit) = locks.permit.take()
        {
            return commit(&locks.cluster, txn, permit, deadline).await;
        }
        Ok(read_ts)
    }

    /// Frees the locks, and waits until that is done. After a failure it goes on in the background.
    pub async fn release(mut self, deadline: Instant) -> Result<()> {
        let locks = &mut self.locks;
        locks.cluster.unlock(locks.start_ts, &locks.keys, deadline).await?;
        locks.permit = None;
        Ok(())
    }
}

/// Locks that are being taken.
struct Acquisition<'a> {
    locks: &'a Locks,
    deadline: Instant,
    /// For each key, the `for_update_ts` of its lock, once that is held.
    locked_at: Vec<Option<Timestamp>>,
    /// Never lowered, so that a late copy of an earlier request cannot alter a lock.
    for_update_ts: Timestamp,
    /// The keys from this index on have never been asked for.
    asked: usize,
}

impl<'a> Acquisition<'a> {
    fn new(locks: &'a Locks, deadline: Instant) -> Self {
        let locked_at = vec![None; locks.keys.len()];
        Self { locks, deadline, locked_at, for_update_ts: locks.start_ts, asked: 0 }
    }

    /// Locks every key, and returns the `for_update_ts` of each lock.
    async fn run(mut self) -> Result<Vec<Timestamp>> {
        let Locks { cluster, keys, .. } = self.locks;
        // The key that stopped a request. Those before it go first, then it goes alone.
        let mut contested = None;
        while let Some(next) = self.locked_at.iter().position(Option::is_none) {
            let mut end = contested.map_or(keys.len(), |(index, _)| index);
            if end <= next + 1 && (end == next || contested.is_none()) {
                if contested.take().is_some_and(|(_, is_holder_waiting)| is_holder_waiting) {
                    self.release_after(next).await?;
                }
                self.queue_for(next).await?;
                continue;
            }
            // The other locks point to the primary, and are kept alive through it.
            if next == 0 {
                let fit = |route| std::future::ready(Ok(self.limits().fit(&keys[..end], &route)));
                end =
                    cluster.router.with_region::<_, Error, _>(&keys[0], self.deadline, fit).await?;
            }
            if let Some(lowest) = self.try_all(next..end).await? {
                contested = Some(lowest);
                // One new timestamp covers all the keys that have changed so far.
                self.for_update_ts = cluster.oracle.fresh(self.deadline).await?;
            }
        }
        Ok(self.locked_at.into_iter().flatten().collect())
    }

    /// Asks for the missing keys in `range` without waiting. Returns the lowest that was contested, and
    /// whether its holder may itself be waiting for locks.
    async fn try_all(&mut self, range: Range<usize>) -> Result<Option<(usize, bool)>> {
        self.asked = self.asked.max(range.end);
        let missing = Vec::from_iter(range.filter(|index| self.locked_at[*index].is_none()));
        let keys = Vec::from_iter(missing.iter().map(|index| self.locks.keys[*index].clone()));
        let (this, keys) = (&*self, &keys);
        let attempt = |route, batch: Range<usize>| async move {
            let mut reply = this.request(route, &keys[batch.clone()], None).await?;
            Ok::<_, Failure>((batch, reply.errors.pop()))
        };
        let router = &self.locks.cluster.router;
        let mut lowest = None;
        for (batch, error) in router.scatter(keys, self.limits(), self.deadline, attempt).await? {
            let Some(error) = error else {
                for index in &missing[batch] {
                    self.locked_at[*index] = Some(self.for_update_ts);
                }
                continue;
            };
            let key = match (&error.locked, &error.conflict) {
                (Some(lock), _) => &lock.key,
                (_, Some(conflict)) => &conflict.key,
                _ => return Err(error.into()),
            };
            let index = missing[keys.binary_search(key).unwrap_or(batch.start)];
            if lowest.is_none_or(|(lowest, _)| index < lowest) {
                lowest = Some((index, may_be_waiting(&error)));
            }
        }
        Ok(lowest)
    }

    /// Frees the keys after this one. A copy of a request may have taken some unnoticed, so it frees
    /// all that were ever asked for.
    async fn release_after(&mut self, index: usize) -> Result<()> {
        let Locks { cluster, start_ts, keys, .. } = self.locks;
        let higher = index + 1..self.asked.max(index + 1);
        self.locked_at[higher.clone()].fill(None);
        cluster.unlock(*start_ts, &keys[higher], self.deadline).await
    }

    /// Waits for one key, below which all are held.
    async fn queue_for(&mut self, index: usize) -> Result<()> {
        let (Locks { cluster, keys, .. }, deadline) = (self.locks, self.deadline);
        let (key, later) = (&keys[index..=index], &keys[index + 1..]);
        let mut backoff = Backoff::for_locks(&cluster.counters, deadline);
        loop {
            let holds_higher = self.locked_at[index..].iter().any(Option::is_some);
            let wait = if holds_higher { QUEUE_TIME_OUT_OF_ORDER } else { QUEUE_TIME };
            let attempt = |route| self.request(route, key, Some(wait));
            let mut reply = cluster.router.with_region(&key[0], deadline, attempt).await?;
            let Some(mut error) = reply.errors.pop() else {
                let newer = reply.results.first().map_or(0, |key| key.locked_with_conflict_ts);
                self.for_update_ts = self.for_update_ts.max(newer);
                self.locked_at[index] = Some(self.for_update_ts);
                return Ok(());
            };
            if may_be_waiting(&error) {
                self.release_after(index).await?;
            }
            if let Some(lock) = error.locked.take() {
                // A shared lock has no single holder.
                let holder = lock.shared_lock_infos.is_empty().then_some(lock.lock_version);
                let clear = |blocker| cluster.clear(blocker, Asker::Writer, deadline);
                if let Some(blocker) = for_each_blocker(vec![lock], clear).await?.first() {
                    // Time outside the queue is a chance for others, so the pause does not grow.
                    Backoff::for_locks(&cluster.counters, deadline).pause(&blocker.cause()).await?;
                } else if let Some(holder) = holder.filter(|_| !later.is_empty()) {
                    self.clear_after(holder, later).await?;
                }
            } else if let Some(conflict) = error.conflict {
                // A store too old to hand locks over wakes its waiters with a conflict.
                self.for_update_ts = self.for_update_ts.max(conflict.conflict_commit_ts);
            } else if error.deadlock.is_some() {
                // The detector can also be misled by waits that have already ended.
                backoff.pause("the store suspects a deadlock").await?;
            } else {
                return Err(error.into());
            }
        }
    }

    /// Removes what a dead holder has left on `keys`. Met one by one, each of its locks would cost a
    /// whole wait in the queue.
    async fn clear_after(&self, holder: Timestamp, keys: &[Bytes]) -> Result<()> {
        let (cluster, deadline) = (&self.locks.cluster, self.deadline);
        cluster.unlock(holder, keys, deadline).await?;
        // A read resolves the prewritten ones.
        let now = cluster.oracle.fresh(deadline).await?;
        Snapshot::new(cluster.clone(), now).batch_get(keys, deadline).await.map(drop)
    }

    fn limits(&self) -> Limits {
        let overhead_bytes = KEY_BATCHES.overhead_bytes + self.locks.keys[0].len();
        Limits { overhead_bytes, ..KEY_BATCHES }
    }

    async fn request(
        &self,
        route: Route,
        keys: &[Bytes],
        queue_time: Option<Duration>,
    ) -> Result<PessimisticLockResponse, Failure> {
        let Locks { cluster, start_ts, keys: all, .. } = self.locks;
        let lock = |key: &Bytes| kvrpcpb::Mutation {
            op: Op::PessimisticLock.into(),
            key: key.clone(),
            value: Bytes::new(),
        };
        let mut request = PessimisticLockRequest {
            mutations: keys.iter().map(lock).collect(),
            primary_lock: all[0].clone(),
            start_version: *start_ts,
            lock_ttl: cluster.lock_ttl_ms(*start_ts),
            for_update_ts: self.for_update_ts,
            is_first_lock: keys[0] == all[0],
            wait_timeout: NO_WAIT,
            ..Default::default()
        };
        if let Some(queue_time) = queue_time {
            // A request that outlived the deadline could take a lock that nobody frees.
            let wait = queue_time.min(self.deadline.saturating_duration_since(Instant::now()) / 2);
            request.wait_timeout = (wait.as_millis() as i64).max(1);
            request.wake_up_mode = PessimisticLockWakeUpMode::WakeUpModeForceLock.into();
        }
        cluster.router.send(&route.allowing(QUEUE_TIME), request).await
    }
}

/// Whether the holder that caused an error may itself be waiting for a lock.
fn may_be_waiting(error: &KeyError) -> bool {
    error.deadlock.is_some() || error.locked.as_ref().is_some_and(is_pessimistic)
}

impl Drop for Locks {
    fn drop(&mut self) {
        if let Some(heartbeat) = &self.heartbeat {
            heartbeat.abort();
        }
        let Some(permit) = self.permit.take() else { return };
        let (cluster, start_ts) = (self.cluster.clone(), self.start_ts);
        let keys = std::mem::take(&mut self.keys);
        self.cluster.tasks.spawn(permit, async move {
            if let Err(error) = cluster.unlock(start_ts, &keys, cleanup_deadline(keys.len())).await
            {
                tracing::warn!(start_ts, %error, "leaving pessimistic locks to expire");
            }
        });
    }
}
