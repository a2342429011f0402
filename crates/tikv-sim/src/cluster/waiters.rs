//! Pessimistic lock requests that wait for another transaction.
//!
//! As in TiKV, waiting never ends in the lock. A release answers with a write conflict, so that the
//! client asks again with a fresh timestamp, and a timeout answers with the lock that was in the way.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::write_conflict::Reason;
use rutile_tikv_proto::kvrpcpb::{Deadlock, KeyError, WriteConflict};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::mvcc::{Blocked, conflict};

/// How far ahead of the other waiters the oldest transaction is woken.
const HEAD_START: Duration = Duration::from_millis(20);

struct Release {
    commit_ts: u64,
    is_oldest: bool,
}

struct Waiter {
    start_ts: u64,
    holder_ts: u64,
    wake: oneshot::Sender<Release>,
}

#[derive(Default)]
pub struct Waiters {
    by_key: HashMap<Bytes, Vec<Waiter>>,
}

pub struct Wait {
    blocked: Box<Blocked>,
    released: oneshot::Receiver<Release>,
}

impl Waiters {
    /// Queues a request, unless that would close a cycle.
    pub fn enqueue(&mut self, blocked: Box<Blocked>) -> Result<Wait, Box<KeyError>> {
        self.by_key.retain(|_, waiters| {
            waiters.retain(|waiter| !waiter.wake.is_closed());
            !waiters.is_empty()
        });
        let (key, holder_ts) = (blocked.lock.key.clone(), blocked.lock.lock_version);
        if blocked.holds_locks && self.waits_for(holder_ts, blocked.start_ts) {
            let deadlock = Deadlock { lock_ts: holder_ts, lock_key: key, ..Default::default() };
            return Err(Box::new(KeyError { deadlock: Some(deadlock), ..Default::default() }));
        }
        let (wake, released) = oneshot::channel();
        let waiter = Waiter { start_ts: blocked.start_ts, holder_ts, wake };
        self.by_key.entry(key).or_default().push(waiter);
        Ok(Wait { blocked, released })
    }

    fn waits_for(&self, from_ts: u64, target_ts: u64) -> bool {
        let mut reached = HashSet::from([from_ts]);
        let mut pending = vec![from_ts];
        while let Some(ts) = pending.pop() {
            let edges = self.by_key.values().flatten().filter(|waiter| waiter.start_ts == ts);
            pending.extend(edges.map(|waiter| waiter.holder_ts).filter(|&ts| reached.insert(ts)));
        }
        reached.contains(&target_ts)
    }

    pub fn release(&mut self, key: &[u8], commit_ts: u64) {
        let Some(mut waiters) = self.by_key.remove(key) else { return };
        waiters.sort_by_key(|waiter| waiter.start_ts);
        let mut is_oldest = true;
        for waiter in waiters {
            // One that has timed out passes its head start on.
            is_oldest &= waiter.wake.send(Release { commit_ts, is_oldest }).is_err();
        }
    }
}

impl Wait {
    pub async fn outcome(self) -> KeyError {
        let Blocked { lock, start_ts, primary, timeout: limit, .. } = *self.blocked;
        let Ok(Ok(release)) = timeout(limit, self.released).await else {
            return KeyError { locked: Some(lock), ..Default::default() };
        };
        if !release.is_oldest {
            sleep(HEAD_START).await;
        }
        conflict(WriteConflict {
            start_ts,
            conflict_ts: lock.lock_version,
            conflict_commit_ts: release.commit_ts,
            key: lock.key,
            primary,
            reason: Reason::PessimisticRetry.into(),
        })
    }
}
