//! Transactions that lock before they read, so that contention cannot starve them.
//!
//! Keys are locked in order, and a request takes all its keys or none, so a transaction waits only
//! while it holds lower keys and no cycle can form. A contested key is requested alone, in the mode
//! in which the store hands it to a waiter on release; otherwise the next optimistic writer would
//! get there first. The locks only improve the odds: stores keep them in memory and may lose them,
//! and the commit checks for that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::{
    self, Op, PessimisticLockRequest, PessimisticLockResponse, PessimisticLockWakeUpMode,
};
use tokio::task::AbortHandle;

use super::commit::{Txn, commit};
use super::resolve::for_each_blocker;
use super::status::Asker;
use super::{Cluster, CommitOptions, KEY_BATCHES, Mutation, Snapshot, cleanup_deadline};
use crate::Timestamp;
use crate::backoff::Backoff;
use crate::error::{CommitError, Failure, Result};
use crate::route::{Limits, Route};
use crate::tasks::Permit;

/// How long a request queues in the store before this client checks that the holder is alive.
/// Waiters are served oldest transaction first, so queueing again does not lose the place.
const QUEUE_TIME: Duration = Duration::from_millis(250);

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
        let locked_at = locks.acquire(deadline).await?;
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

impl Locks {
    /// Locks every key, and returns the `for_update_ts` of each lock.
    async fn acquire(&self, deadline: Instant) -> Result<Vec<Timestamp>> {
        let mut locked_at = Vec::with_capacity(self.keys.len());
        // Never lowered, so that a late copy of an earlier request cannot alter a lock.
        let mut for_update_ts = self.start_ts;
        // The index of a key that stopped a batch. Those before it go first, then it goes alone.
        let mut contested = self.keys.len();
        while locked_at.len() < self.keys.len() {
            let next = locked_at.len();
            let end = if contested >= next { contested } else { self.keys.len() };
            if end <= next + 1 {
                for_update_ts = self.queue_for(&self.keys[next..], for_update_ts, deadline).await?;
                locked_at.push(for_update_ts);
                continue;
            }
            let keys = &self.keys[next..end];
            let (count, mut reply) = self.request(keys, for_update_ts, false, deadline).await?;
            let Some(error) = reply.errors.pop() else {
                locked_at.resize(next + count, for_update_ts);
                continue;
            };
            let key = match (&error.locked, &error.conflict) {
                (Some(lock), _) => &lock.key,
                (_, Some(conflict)) => &conflict.key,
                _ => return Err(error.into()),
            };
            contested = next + keys.binary_search(key).unwrap_or(0);
            // One new timestamp covers all the keys that have changed so far.
            for_update_ts = self.cluster.oracle.fresh(deadline).await?;
        }
        Ok(locked_at)
    }

    /// Waits for the first of the keys that are left, and returns the `for_update_ts` of its lock.
    async fn queue_for(
        &self,
        left: &[Bytes],
        mut for_update_ts: Timestamp,
        deadline: Instant,
    ) -> Result<Timestamp> {
        let cluster = &self.cluster;
        let mut backoff = Backoff::for_locks(&cluster.counters, deadline);
        loop {
            let (keys, later) = left.split_at(1);
            let (_, mut reply) = self.request(keys, for_update_ts, true, deadline).await?;
            let Some(mut error) = reply.errors.pop() else {
                let newer = reply.results.first().map_or(0, |key| key.locked_with_conflict_ts);
                return Ok(for_update_ts.max(newer));
            };
            if let Some(lock) = error.locked.take() {
                // A shared lock has no single holder.
                let holder = lock.shared_lock_infos.is_empty().then_some(lock.lock_version);
                let clear = |blocker| cluster.clear(blocker, Asker::Writer, deadline);
                if let Some(blocker) = for_each_blocker(vec![lock], clear).await?.first() {
                    // Time outside the queue is a chance for others, so the pause does not grow.
                    Backoff::for_locks(&cluster.counters, deadline).pause(&blocker.cause()).await?;
                } else if let Some(holder) = holder.filter(|_| !later.is_empty()) {
                    self.clear_after(holder, later, deadline).await?;
                }
            } else if let Some(conflict) = error.conflict {
                // A store too old to hand locks over wakes its waiters with a conflict.
                for_update_ts = for_update_ts.max(conflict.conflict_commit_ts);
            } else if error.deadlock.is_some() {
                // The detector can be misled by waits that have already ended.
                backoff.pause("the store suspects a deadlock").await?;
            } else {
                return Err(error.into());
            }
        }
    }

    /// Removes what a dead holder has left on `keys`. Met one by one, each of its locks would cost a
    /// whole wait in the queue.
    async fn clear_after(
        &self,
        holder: Timestamp,
        keys: &[Bytes],
        deadline: Instant,
    ) -> Result<()> {
        self.cluster.unlock(holder, keys, deadline).await?;
        // A read resolves the prewritten ones.
        let now = self.cluster.oracle.fresh(deadline).await?;
        Snapshot::new(self.cluster.clone(), now).batch_get(keys, deadline).await.map(drop)
    }

    /// Asks for as many of the leading `keys` as fit one request, and returns their number.
    async fn request(
        &self,
        keys: &[Bytes],
        for_update_ts: Timestamp,
        queue: bool,
        deadline: Instant,
    ) -> Result<(usize, PessimisticLockResponse)> {
        let (router, primary) = (&self.cluster.router, &self.keys[0]);
        let overhead_bytes = KEY_BATCHES.overhead_bytes + primary.len();
        let limits = Limits { overhead_bytes, ..KEY_BATCHES };
        let lock = |key: &Bytes| kvrpcpb::Mutation {
            op: Op::PessimisticLock.into(),
            key: key.clone(),
            value: Bytes::new(),
        };
        let attempt = |route: Route| async move {
            let count = limits.fit(keys, &route);
            let mut request = PessimisticLockRequest {
                mutations: keys[..count].iter().map(lock).collect(),
                primary_lock: primary.clone(),
                start_version: self.start_ts,
                lock_ttl: self.cluster.lock_ttl_ms(self.start_ts),
                for_update_ts,
                is_first_lock: keys[0] == primary,
                wait_timeout: NO_WAIT,
                ..Default::default()
            };
            if queue {
                // A request that outlived the deadline could take a lock that nobody frees.
                let wait = QUEUE_TIME.min(deadline.saturating_duration_since(Instant::now()) / 2);
                request.wait_timeout = (wait.as_millis() as i64).max(1);
                request.wake_up_mode = PessimisticLockWakeUpMode::WakeUpModeForceLock.into();
            }
            Ok::<_, Failure>((count, router.send(&route.allowing(QUEUE_TIME), request).await?))
        };
        router.with_region(&keys[0], deadline, attempt).await
    }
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
