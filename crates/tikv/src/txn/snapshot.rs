//! Reads at a timestamp.
//!
//! A lock stops a read only while it is open whether its write belongs in the snapshot. Once that
//! is known, later requests tell the store to read through the lock or past it, and the reader
//! never waits for its removal.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_tikv_proto::kvrpcpb::{
    BatchGetRequest, Context, GetRequest, KeyError, KvPair, LockInfo,
};

use super::resolve::{Blocker, for_each_blocker, locks_in};
use super::status::{Asker, Status};
use super::{Cluster, Outcome, cleanup_deadline};
use crate::Timestamp;
use crate::backoff::Backoff;
use crate::error::{Failure, Result};
use crate::route::{Limits, Route};

/// Rows in one reply. A store has no limit in bytes, and allocates for the limit that it is given.
pub(super) const PAGE_ROWS: usize = 256;

pub(super) const READ_BATCHES: Limits = Limits {
    batch_items: PAGE_ROWS,
    batch_bytes: 1 << 20,
    overhead_bytes: 0,
    full_batches_in_flight: 16,
};

/// Enough for every key of a full set of batches to be locked by a different transaction.
const MAX_VERDICTS: usize = READ_BATCHES.batch_items * READ_BATCHES.full_batches_in_flight;

/// The data as of one timestamp.
pub struct Snapshot {
    pub(super) cluster: Arc<Cluster>,
    timestamp: Timestamp,
    /// Transactions whose locks were met, and whether their writes are visible.
    verdicts: Mutex<VecDeque<(Timestamp, bool)>>,
}

/// What one request for rows brought.
pub(super) enum Read<T> {
    Done(T),
    Blocked(Vec<LockInfo>),
}

impl Snapshot {
    pub(crate) fn new(cluster: Arc<Cluster>, timestamp: Timestamp) -> Self {
        Self { cluster, timestamp, verdicts: Mutex::default() }
    }

    /// The timestamp that it reads at.
    pub fn timestamp(&self) -> Timestamp {
        self.timestamp
    }

    /// The value of `key`, if it has one.
    pub async fn get(&self, key: Bytes, deadline: Instant) -> Result<Option<Bytes>> {
        let (router, key) = (&self.cluster.router, &key);
        let get = |route: Route| async move {
            let route = &route;
            let read = |context| async move {
                let request = GetRequest { context, key: key.clone(), version: self.timestamp };
                let reply = router.send(route, request).await?;
                Ok(match reply.error {
                    None => Read::Done((!reply.not_found).then_some(reply.value)),
                    error => Read::Blocked(locks_in(error)?),
                })
            };
            self.despite_locks(key, key, deadline, read).await
        };
        router.with_region(key, deadline, get).await
    }

    /// The value of each of `keys`, in their order.
    pub async fn batch_get(&self, keys: &[Bytes], deadline: Instant) -> Result<Vec<Option<Bytes>>> {
        let mut sorted = keys.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let (router, sorted) = (&self.cluster.router, &sorted);
        let get = |route: Route, batch: Range<usize>| async move {
            let (route, keys) = (&route, &sorted[batch]);
            let read = |context| async move {
                let request =
                    BatchGetRequest { context, keys: keys.to_vec(), version: self.timestamp };
                let reply = router.send(route, request).await?;
                Ok(rows(reply.pairs, reply.error)?)
            };
            self.despite_locks(&keys[0], &keys[keys.len() - 1], deadline, read).await
        };
        let mut found = router.scatter(sorted, READ_BATCHES, deadline, get).await?.concat();
        found.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let value = |key| {
            let index = found.binary_search_by(|(found, _)| found.cmp(key)).ok()?;
            Some(found[index].1.clone())
        };
        Ok(keys.iter().map(value).collect())
    }

    /// Repeats a read of keys from `first` to `last` until no lock stops it.
    pub(super) async fn despite_locks<T, F>(
        &self,
        first: &[u8],
        last: &[u8],
        deadline: Instant,
        read: impl Fn(Option<Context>) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<Read<T>, Failure>>,
    {
        let mut backoff = Backoff::for_locks(&self.cluster.counters, deadline);
        loop {
            let locks = match read(Some(self.context(first, last))).await? {
                Read::Done(rows) => return Ok(rows),
                Read::Blocked(locks) => locks,
            };
            let open = for_each_blocker(locks, |blocker| self.judge(blocker, deadline)).await?;
            if let Some(blocker) = open.first() {
                backoff.pause(&blocker.cause()).await?;
            }
        }
    }

    fn context(&self, first: &[u8], last: &[u8]) -> Context {
        let own = self.cluster.own.decided_between(first, last).into_iter();
        let own = own.map(|(start_ts, outcome)| (start_ts, outcome.is_visible_at(self.timestamp)));
        let mut context = Context::default();
        for (start_ts, is_visible) in own.chain(self.verdicts.lock().iter().copied()) {
            match is_visible {
                true => context.committed_locks.push(start_ts),
                false => context.resolved_locks.push(start_ts),
            }
        }
        context
    }

    /// Finds out whether the blocker's writes are visible, or hands it back if that is still open.
    async fn judge(&self, blocker: Blocker, deadline: Instant) -> Result<Option<Blocker>> {
        let start_ts = blocker.lock.lock_version;
        if self.cluster.own.await_decision(start_ts, deadline).await {
            return Ok(None);
        }
        let status = self.cluster.status(&blocker.lock, Asker::Reader(self.timestamp), deadline);
        let is_visible = match status.await? {
            Status::Alive { min_commit_ts } if min_commit_ts > self.timestamp => false,
            Status::Alive { .. } | Status::Abandoned => return Ok(Some(blocker)),
            Status::Ended(outcome) => {
                self.tidy(blocker, outcome);
                outcome.is_visible_at(self.timestamp)
            }
        };
        let mut verdicts = self.verdicts.lock();
        if !verdicts.contains(&(start_ts, is_visible)) {
            if verdicts.len() >= MAX_VERDICTS {
                verdicts.pop_front();
            }
            verdicts.push_back((start_ts, is_visible));
        }
        Ok(None)
    }

    /// Spares later readers the same detour.
    fn tidy(&self, blocker: Blocker, outcome: Outcome) {
        if !self.cluster.own.contains(blocker.lock.lock_version)
            && let Some(permit) = self.cluster.tasks.admit_chore()
        {
            let cluster = self.cluster.clone();
            self.cluster.tasks.spawn(permit, async move {
                let deadline = cleanup_deadline(blocker.keys.len());
                if let Err(error) = cluster.resolve(&blocker, outcome, deadline).await {
                    tracing::debug!(%error, "leaving a finished transaction's locks in place");
                }
            });
        }
    }
}

/// Locks are reported in place of rows or, if held in the store's memory, for the whole reply.
pub(super) fn rows(
    pairs: Vec<KvPair>,
    error: Option<KeyError>,
) -> Result<Read<Vec<(Bytes, Bytes)>>> {
    if error.is_none() && pairs.iter().all(|pair| pair.error.is_none()) {
        return Ok(Read::Done(pairs.into_iter().map(|pair| (pair.key, pair.value)).collect()));
    }
    let errors = pairs.into_iter().filter_map(|pair| Some(*pair.error?));
    Ok(Read::Blocked(locks_in(errors.chain(error))?))
}
