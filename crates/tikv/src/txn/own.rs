//! This client's commits, from their first prewrite until their locks are gone.
//!
//! A commit is acknowledged while its locks are still in place, and the next transaction often
//! wants the same keys. It need not ask the cluster about them: a read tells the store what became
//! of those locks, and a write waits for their removal. Both are shortcuts only. The table is
//! bounded by the permits that commits hold.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout_at;

use super::Outcome;
use crate::Timestamp;
use crate::backoff::within;

/// A commit that takes longer is stuck, perhaps on a region that the waiter does not need.
const MAX_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OwnCommits {
    by_start_ts: Mutex<HashMap<Timestamp, Progress>>,
}

struct Progress {
    /// Sorted.
    keys: Arc<[Bytes]>,
    /// Whether readers must wait for its outcome, since they cannot push it past their snapshots.
    holds_up_readers: bool,
    /// Closed when the locks are gone.
    outcome: watch::Receiver<Option<Outcome>>,
    decided_at: Option<Instant>,
}

/// A commit's place in the table, given up on drop.
pub(super) struct Enrolment<'a> {
    table: &'a OwnCommits,
    start_ts: Timestamp,
    outcome: watch::Sender<Option<Outcome>>,
}

impl OwnCommits {
    /// Returns `None` if a commit with this start timestamp is in progress.
    pub fn enrol(
        &self,
        start_ts: Timestamp,
        keys: Arc<[Bytes]>,
        holds_up_readers: bool,
    ) -> Option<Enrolment<'_>> {
        let mut commits = self.by_start_ts.lock();
        let Entry::Vacant(place) = commits.entry(start_ts) else { return None };
        let (sender, outcome) = watch::channel(None);
        place.insert(Progress { keys, holds_up_readers, outcome, decided_at: None });
        Some(Enrolment { table: self, start_ts, outcome: sender })
    }

    pub fn contains(&self, start_ts: Timestamp) -> bool {
        self.by_start_ts.lock().contains_key(&start_ts)
    }

    /// The decided commits that may still have a lock from `first` to `last`.
    pub fn decided_between(&self, first: &[u8], last: &[u8]) -> Vec<(Timestamp, Outcome)> {
        let commits = self.by_start_ts.lock();
        let decided = commits.iter().filter_map(|(&start_ts, commit)| {
            let outcome = (*commit.outcome.borrow())?;
            let next = commit.keys.get(commit.keys.partition_point(|key| key < first))?;
            (next <= last).then_some((start_ts, outcome))
        });
        decided.collect()
    }

    /// If a commit of this client holds up readers, waits and returns whether it has ended.
    pub async fn await_decision(&self, start_ts: Timestamp, deadline: Instant) -> bool {
        let mut outcome = match self.by_start_ts.lock().get(&start_ts) {
            Some(commit) if commit.holds_up_readers && commit.outcome.borrow().is_none() => {
                commit.outcome.clone()
            }
            _ => return false,
        };
        let until = within(MAX_WAIT, deadline);
        timeout_at(until.into(), outcome.wait_for(Option::is_some)).await.is_ok()
    }

    /// Waits for decided commits to unlock any of the sorted `keys`. Those wait for nobody, so
    /// this cannot deadlock.
    pub async fn await_cleanup(&self, keys: &[Bytes], deadline: Instant) {
        let decided: Vec<_> = (self.by_start_ts.lock().values())
            .filter_map(|it| Some((it.keys.clone(), it.outcome.clone(), it.decided_at?)))
            .collect();
        for (locked, mut outcome, decided_at) in decided {
            // A cleanup that is stuck on one region has long freed its keys in the others.
            let until = deadline.min(decided_at + MAX_WAIT);
            if until > Instant::now() && intersect(&locked, keys) {
                let closed = async { while outcome.changed().await.is_ok() {} };
                timeout_at(until.into(), closed).await.ok();
            }
        }
    }
}

impl Enrolment<'_> {
    pub fn decide(&self, outcome: Outcome) {
        if let Some(commit) = self.table.by_start_ts.lock().get_mut(&self.start_ts) {
            commit.decided_at = Some(Instant::now());
        }
        self.outcome.send_replace(Some(outcome));
    }
}

impl Drop for Enrolment<'_> {
    fn drop(&mut self) {
        self.table.by_start_ts.lock().remove(&self.start_ts);
    }
}

fn intersect(a: &[Bytes], b: &[Bytes]) -> bool {
    let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
    few.iter().any(|key| many.binary_search(key).is_ok())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_stuck_cleanup_is_waited_for_only_once() {
        let (table, keys) = (OwnCommits::default(), [Bytes::from("a")]);
        let enrolment = table.enrol(1, keys.clone().into(), true).unwrap();
        enrolment.decide(Outcome::Committed(2));
        let wait = || table.await_cleanup(&keys, Instant::now() + 60 * MAX_WAIT);
        wait().await;
        assert!(wait().now_or_never().is_some());
    }
}
