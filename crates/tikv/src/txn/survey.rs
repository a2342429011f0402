//! Finds out whether the cluster holds keys that are not ours.
//!
//! A transactional scan would miss raw keys and deleted ones, and would disturb the locks that it
//! met. So this looks at the column families as they are stored, which changes nothing.

use std::time::Instant;

use bytes::Bytes;
use rutile_tikv_proto::key::encode_bound;
use rutile_tikv_proto::kvrpcpb::{RawScanRequest, ScanLockRequest};

use super::Cluster;
use crate::Timestamp;
use crate::error::{Error, Failure, Result, refuse};
use crate::route::Route;

/// Encoding leaves this many leading bytes of a key as they are.
const PLAIN_BYTES: usize = 8;

/// The first has every committed key, and the second has raw keys and long values.
const COLUMN_FAMILIES: [&str; 2] = ["write", "default"];

impl Cluster {
    /// The first few bytes of some key that does not start with `prefix`.
    pub async fn foreign_key(&self, prefix: &[u8], deadline: Instant) -> Result<Option<Bytes>> {
        // Such a prefix marks out the same range among encoded keys as among plain ones.
        let above: Bytes = match prefix {
            [head @ .., last @ 0x01..=0xfe] if prefix.len() <= PLAIN_BYTES => {
                [head, &[last + 1]].concat().into()
            }
            _ => return Err(Error::Config("keys cannot be told apart by this prefix".into())),
        };
        let below = (Bytes::new(), Some(Bytes::copy_from_slice(prefix)));
        for (first, end) in [(above, None), below] {
            let (mut next, first, end) = (Some(first.clone()), &first, end.as_ref());
            while let Some(start) = next.filter(|start| end.is_none_or(|end| start < end)) {
                let look = |route: Route| async move {
                    let found = self.any_key(&route, first, end).await?;
                    Ok::<_, Failure>((found, route.region.end.clone()))
                };
                match self.router.with_region(&start, deadline, look).await? {
                    (Some(key), _) => return Ok(Some(key.slice(..key.len().min(PLAIN_BYTES)))),
                    (None, region_end) => next = region_end,
                }
            }
        }
        Ok(None)
    }

    /// Some key from `start` up to `end` in the route's region. Stores keep to the region's end.
    async fn any_key(
        &self,
        route: &Route,
        start: &Bytes,
        end: Option<&Bytes>,
    ) -> Result<Option<Bytes>, Failure> {
        let region = &route.region;
        if region.raw_bound.is_some() {
            return Ok(region.raw_bound.clone());
        }
        let end_key = end.cloned().unwrap_or_default();
        for family in COLUMN_FAMILIES {
            let request = RawScanRequest {
                context: None,
                start_key: encode_bound(&region.start).max(start.clone()),
                end_key: end_key.clone(),
                limit: 1,
                key_only: true,
                cf: family.into(),
            };
            if let Some(pair) = self.router.send(route, request).await?.kvs.pop() {
                refuse(pair.error.map(|error| *error))?;
                return Ok(Some(pair.key));
            }
        }
        // Pessimistic locks may live in the leader's memory, where only this call sees them.
        let request = ScanLockRequest {
            context: None,
            max_version: Timestamp::MAX,
            start_key: start.max(&region.start).clone(),
            end_key,
            limit: 1,
        };
        let mut reply = self.router.send(route, request).await?;
        let being_written = reply.error.as_mut().and_then(|error| error.locked.take());
        match being_written.or(reply.locks.pop()) {
            Some(lock) => Ok(Some(lock.key)),
            None => Ok(refuse(reply.error).map(|()| None)?),
        }
    }
}
