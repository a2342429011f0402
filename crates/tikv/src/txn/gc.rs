//! Garbage collection: stores drop old versions by themselves, once PD has a safe point.
//!
//! What gets dropped includes the record on a primary that says how its transaction ended. So no
//! lock older than the safe point may remain anywhere in the cluster, whoever wrote it, by the time
//! the safe point is published.

use std::time::Instant;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::ScanLockRequest;

use super::Cluster;
use super::resolve::for_each_blocker;
use super::scan::successor;
use super::status::Asker;
use crate::Timestamp;
use crate::error::{Error, Failure, Reach, Result, refuse};
use crate::route::Route;

const PAGE_LOCKS: usize = 1024;

impl Cluster {
    pub async fn collect_garbage(&self, target: Timestamp, deadline: Instant) -> Result<Timestamp> {
        // A safe point never moves back, so this mistake would cripple the cluster.
        if target > self.oracle.fresh(deadline).await? {
            return Err(Error::Rejected("the safe point cannot lie in the future".into()));
        }
        let allowed = self.pd.propose_safe_point(target, deadline).await?.min(target);
        let current = self.pd.safe_point(deadline).await?;
        if allowed <= current {
            return Ok(current);
        }
        let mut next = Some(Bytes::new());
        while let Some(start) = next {
            next = self.resolve_page(&start, allowed - 1, deadline).await?;
        }
        self.pd.publish_safe_point(allowed, deadline).await
    }

    /// Resolves a page of locks no newer than `max_version`, and returns where the next begins.
    async fn resolve_page(
        &self,
        start: &Bytes,
        max_version: Timestamp,
        deadline: Instant,
    ) -> Result<Option<Bytes>> {
        let scan = |route: Route| async move {
            let end = route.region.end.clone();
            let request = ScanLockRequest {
                context: None,
                max_version,
                start_key: start.clone(),
                end_key: end.clone().unwrap_or_default(),
                limit: PAGE_LOCKS as u32,
            };
            let reply = self.router.send(&route, request).await?;
            if reply.error.as_ref().is_some_and(|error| error.locked.is_some()) {
                return Err(Failure::retry(Reach::Sent, "an old transaction is being written"));
            }
            refuse(reply.error)?;
            Ok((reply.locks, end))
        };
        let (locks, end) = self.router.with_region(start, deadline, scan).await?;
        let next = match locks.last() {
            Some(last) if locks.len() >= PAGE_LOCKS => Some(successor(&last.key)),
            _ => end,
        };
        let clear = |blocker| self.clear(blocker, Asker::Enforcer, deadline);
        match for_each_blocker(locks, clear).await?.first() {
            None => Ok(next),
            Some(blocker) => Err(Error::Unavailable(blocker.cause())),
        }
    }
}
