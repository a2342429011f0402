//! Removes other transactions' locks, once their fate is known.
//!
//! Only the keys that were met are named, so the cost follows the caller's own work rather than
//! the size of the region or of the transaction that left them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rutile_tikv_proto::kvrpcpb::{
    KeyError, LockInfo, Op, PessimisticRollbackRequest, ResolveLockRequest,
};

use super::status::{Asker, Status, is_pessimistic};
use super::{Cluster, KEY_BATCHES, Outcome};
use crate::Timestamp;
use crate::error::{Error, Failure, Result, refuse};

/// Transactions that one request looks into at once.
const MAX_PARALLEL_BLOCKERS: usize = 8;

/// Locks of one kind that one transaction has in the way.
pub(super) struct Blocker {
    /// One of them, which stands for all.
    pub lock: LockInfo,
    /// Sorted.
    pub keys: Vec<Bytes>,
}

impl Blocker {
    pub fn cause(&self) -> String {
        format!("a key is locked by transaction {}", self.lock.lock_version)
    }
}

/// The locks that a reply's errors name. Any other error fails the call.
pub(super) fn locks_in(errors: impl IntoIterator<Item = KeyError>) -> Result<Vec<LockInfo>> {
    errors.into_iter().map(|mut error| error.locked.take().ok_or_else(|| error.into())).collect()
}

/// One lock for each transaction and key: a shared lock gives way to those of its holders.
///
/// It fails on a lock that this client does not understand, since settling one by guesswork could
/// tear a transaction. A store even crashes when it is asked to resolve transaction zero.
fn expand(locks: Vec<LockInfo>) -> Result<Vec<LockInfo>> {
    let holders = |lock: LockInfo| match lock.shared_lock_infos.is_empty() {
        true => vec![lock],
        false => lock.shared_lock_infos,
    };
    let check = |lock: LockInfo| {
        let has_known_type = is_pessimistic(&lock)
            || matches!(Op::try_from(lock.lock_type), Ok(Op::Put | Op::Del | Op::Lock));
        if has_known_type && lock.lock_version != 0 {
            return Ok(lock);
        }
        Err(Error::Rejected(format!(
            "a key has a lock that this client does not understand, of type {} and transaction {}",
            lock.lock_type, lock.lock_version
        )))
    };
    locks.into_iter().flat_map(holders).map(check).collect()
}

/// Runs `handle` on the locks of each transaction, and returns what it could not get out of the way.
pub(super) async fn for_each_blocker<F>(
    locks: Vec<LockInfo>,
    handle: impl Fn(Blocker) -> F,
) -> Result<Vec<Blocker>>
where
    F: Future<Output = Result<Option<Blocker>>>,
{
    let mut locks = expand(locks)?;
    locks.sort_by(|a, b| (&a.key, a.lock_version).cmp(&(&b.key, b.lock_version)));
    locks.dedup_by(|a, b| (&a.key, a.lock_version) == (&b.key, b.lock_version));
    let mut blockers = BTreeMap::new();
    for lock in locks {
        let kind = (lock.lock_version, is_pessimistic(&lock), lock.primary_lock.clone());
        let key = lock.key.clone();
        blockers.entry(kind).or_insert(Blocker { lock, keys: Vec::new() }).keys.push(key);
    }
    let work: Vec<_> = blockers.into_values().map(|blocker| Box::pin(handle(blocker))).collect();
    let left: Vec<_> =
        stream::iter(work).buffer_unordered(MAX_PARALLEL_BLOCKERS).try_collect().await?;
    Ok(left.into_iter().flatten().collect())
}

impl Cluster {
    /// Removes the blocker's locks, or hands it back if its transaction is alive.
    pub(super) async fn clear(
        &self,
        blocker: Blocker,
        asker: Asker,
        deadline: Instant,
    ) -> Result<Option<Blocker>> {
        match self.status(&blocker.lock, asker, deadline).await? {
            Status::Alive { .. } => return Ok(Some(blocker)),
            // Such a lock holds no write, so there is nothing to commit.
            _ if is_pessimistic(&blocker.lock) => {
                self.unlock(blocker.lock.lock_version, &blocker.keys, deadline).await?;
                self.counters.resolved_locks.add(blocker.keys.len());
            }
            Status::Ended(outcome) => self.resolve(&blocker, outcome, deadline).await?,
            Status::Abandoned => {
                return Err(Error::Rejected("a prewrite was taken for a pessimistic lock".into()));
            }
        }
        Ok(None)
    }

    /// Commits or rolls back prewritten keys.
    pub(super) async fn resolve(
        &self,
        blocker: &Blocker,
        outcome: Outcome,
        deadline: Instant,
    ) -> Result<()> {
        let resolve = |route, batch: Range<usize>| async move {
            let request = ResolveLockRequest {
                start_version: blocker.lock.lock_version,
                commit_version: match outcome {
                    Outcome::Committed(commit_ts) => commit_ts,
                    Outcome::RolledBack => 0,
                },
                keys: blocker.keys[batch].to_vec(),
                ..Default::default()
            };
            Ok::<_, Failure>(refuse(self.router.send(&route, request).await?.error)?)
        };
        self.router.scatter(&blocker.keys, KEY_BATCHES, deadline, resolve).await?;
        self.counters.resolved_locks.add(blocker.keys.len());
        Ok(())
    }

    /// Removes a transaction's pessimistic locks from the sorted `keys`. Prewritten ones stay.
    pub(super) async fn unlock(
        &self,
        start_ts: Timestamp,
        keys: &[Bytes],
        deadline: Instant,
    ) -> Result<()> {
        let unlock = |route, batch: Range<usize>| async move {
            let request = PessimisticRollbackRequest {
                context: None,
                start_version: start_ts,
                for_update_ts: Timestamp::MAX,
                keys: keys[batch].to_vec(),
            };
            Ok::<_, Failure>(refuse(self.router.send(&route, request).await?.errors.pop())?)
        };
        self.router.scatter(keys, KEY_BATCHES, deadline, unlock).await.map(drop)
    }
}
