//! Garbage collection: stores drop old versions by themselves, once PD has a safe point.
//!
//! What gets dropped includes the record on a primary that says how its transaction ended. So no
//! lock older than the safe point may remain anywhere in the cluster, whoever wrote it, by the time
//! the safe point is published. A [`Round`] remembers which ranges may still have such locks, so a
//! region that fails costs only its own range when the round is taken up again.

use std::collections::VecDeque;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use rutile_tikv_proto::kvrpcpb::ScanLockRequest;
use tokio::sync::Mutex;

use super::Cluster;
use super::resolve::for_each_blocker;
use super::status::Asker;
use crate::Timestamp;
use crate::error::{Error, Failure, Reach, Result, refuse};
use crate::route::Route;

const PAGE_LOCKS: usize = 1024;

const PARALLEL_REGIONS: usize = 16;

/// The keys from `start` up to `end`, or to the end of all keys.
#[derive(Clone, Debug, Default)]
struct Span {
    start: Bytes,
    end: Option<Bytes>,
}

impl Span {
    /// Cuts the span short at a region's end, and returns the rest if there is any.
    fn split_off(&mut self, at: Option<Bytes>) -> Option<Self> {
        let start = at.filter(|at| self.end.as_ref().is_none_or(|end| at < end))?;
        Some(Self { end: self.end.replace(start.clone()), start })
    }
}

/// A range that a walk did not finish, and the obstacle unless it merely ran out of time.
type Left = (Span, Option<Error>);

/// How one call of [`Round::advance`] goes about its work.
#[derive(Clone, Debug)]
pub struct Walk {
    /// No further region or page of locks is begun after this.
    pub until: Instant,
    /// How long one page, or one call to PD, may take before it counts as failed.
    pub patience: Duration,
    /// A lock on a key that does not start with this is left alone, and fails its region.
    pub own_prefix: Bytes,
}

impl Walk {
    fn deadline(&self) -> Instant {
        Instant::now() + self.patience
    }
}

/// A move of the safe point that PD has granted, and that is not yet published.
pub struct Round {
    cluster: Arc<Cluster>,
    safe_point: Timestamp,
    held_by: Option<String>,
    /// Where older locks may remain: at most one range for each region. Those that failed come
    /// last, so that they hold up no others.
    left: VecDeque<Span>,
}

impl Round {
    pub(crate) async fn begin(
        cluster: Arc<Cluster>,
        target: Timestamp,
        deadline: Instant,
    ) -> Result<Self> {
        // A safe point never moves back, so this mistake would cripple the cluster.
        if target > cluster.oracle.fresh(deadline).await? {
            return Err(Error::Rejected("the safe point cannot lie in the future".into()));
        }
        let (safe_point, held_by) = cluster.pd.propose(target, deadline).await?;
        let moves = safe_point > cluster.pd.safe_points(deadline).await?.published;
        let left = moves.then(Span::default).into_iter().collect();
        Ok(Self { cluster, safe_point, held_by, left })
    }

    /// The point that the round will publish.
    pub fn safe_point(&self) -> Timestamp {
        self.safe_point
    }

    /// PD's name for the service that keeps the round from reaching its target, if one does.
    pub fn held_by(&self) -> Option<&str> {
        self.held_by.as_deref()
    }

    /// The number of ranges in which locks remain to be resolved.
    pub fn ranges_left(&self) -> usize {
        self.left.len()
    }

    /// Ends the transactions that began before the safe point, by force, and publishes it once no
    /// lock of theirs remains. Returns the published point, or `None` if the time ran out first.
    ///
    /// It fails if any region did, but only after trying the others. Whether it fails, runs out of
    /// time or is dropped, it can be called again.
    pub async fn advance(&mut self, walk: &Walk) -> Result<Option<Timestamp>> {
        let waiting = Mutex::new(self.left.clone());
        let workers = (0..PARALLEL_REGIONS).map(|_| self.work(&waiting, walk));
        let unfinished = join_all(workers).await;
        self.left = waiting.into_inner();
        let mut first_error = None;
        for (span, error) in unfinished.into_iter().flatten() {
            self.left.push_back(span);
            first_error = first_error.or(error);
        }
        if let Some(error) = first_error {
            return Err(error);
        }
        if !self.left.is_empty() {
            return Ok(None);
        }
        self.cluster.pd.publish(self.safe_point, walk.deadline()).await.map(Some)
    }

    /// Takes one region after another off `waiting`, and returns those that it could not finish.
    async fn work(&self, waiting: &Mutex<VecDeque<Span>>, walk: &Walk) -> Vec<Left> {
        let mut unfinished = Vec::new();
        loop {
            // Held while PD is asked, since only its answer tells where the next region begins.
            let mut waiting = waiting.lock().await;
            let Some(mut span) =
                (Instant::now() < walk.until).then(|| waiting.pop_front()).flatten()
            else {
                return unfinished;
            };
            let bounds = |route: Route| ready(Ok((route.region.id, route.region.end.clone())));
            match self.cluster.router.with_region(&span.start, walk.deadline(), bounds).await {
                Ok((id, end)) => {
                    if let Some(rest) = span.split_off(end) {
                        waiting.push_front(rest);
                    }
                    drop(waiting);
                    if let Err((span, error)) = self.clear(span, walk).await {
                        unfinished.push((span, error.map(|error| error.in_region(id))));
                    }
                }
                Err(error) => unfinished.push((span, Some(error))),
            }
        }
    }

    async fn clear(&self, mut span: Span, walk: &Walk) -> Result<(), Left> {
        loop {
            match self.clear_page(&span, walk).await {
                Ok(Some(rest)) if Instant::now() < walk.until => span = rest,
                Ok(Some(rest)) => return Err((rest, None)),
                Ok(None) => return Ok(()),
                Err(error) => return Err((span, Some(error))),
            }
        }
    }

    /// Resolves the first page of old locks in `span`, and returns what remains of it.
    async fn clear_page(&self, span: &Span, walk: &Walk) -> Result<Option<Span>> {
        let (cluster, deadline) = (&self.cluster, walk.deadline());
        let scan = |route: Route| async move {
            let mut part = span.clone();
            let rest = part.split_off(route.region.end.clone());
            let request = ScanLockRequest {
                context: None,
                max_version: self.safe_point - 1,
                start_key: part.start,
                end_key: part.end.unwrap_or_default(),
                limit: PAGE_LOCKS as u32,
            };
            let reply = cluster.router.send(&route, request).await?;
            if reply.error.as_ref().is_some_and(|error| error.locked.is_some()) {
                return Err(Failure::retry(Reach::Sent, "an old transaction is being written"));
            }
            refuse(reply.error)?;
            Ok((reply.locks, rest))
        };
        let (locks, rest) = cluster.router.with_region(&span.start, deadline, scan).await?;
        if !locks.iter().all(|lock| lock.key.starts_with(&walk.own_prefix)) {
            return Err(Error::Rejected("another program has an old lock".into()));
        }
        // A full page may end in the middle of a shared lock's holders, so the next page begins
        // with the same key. What has been resolved by then does not show again.
        let count: usize = locks.iter().map(|lock| lock.shared_lock_infos.len().max(1)).sum();
        let rest = match locks.last() {
            Some(last) if count >= PAGE_LOCKS => {
                Some(Span { start: last.key.clone(), end: span.end.clone() })
            }
            _ => rest,
        };
        let clear = |blocker| cluster.clear(blocker, Asker::Enforcer, deadline);
        match for_each_blocker(locks, clear).await?.first() {
            None => Ok(rest),
            Some(blocker) => Err(Error::Unavailable(blocker.cause())),
        }
    }
}
