//! Scans, a page at a time and a region at a time, so that nothing is read beyond the limit.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::ScanRequest;

use super::snapshot::{PAGE_ROWS, Snapshot, rows};
use crate::error::{Failure, Result};
use crate::route::Route;

type Rows = Vec<(Bytes, Bytes)>;

impl Snapshot {
    /// The first `limit` keys in `range`, ascending, with their values.
    pub async fn scan(
        &self,
        mut range: Range<Bytes>,
        limit: usize,
        deadline: Instant,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        let mut found = Rows::new();
        while found.len() < limit && !range.is_empty() {
            let (rest, wanted) = (&range, PAGE_ROWS.min(limit - found.len()));
            let page = |route: Route| async move {
                let part = overlap(rest, &route);
                let rows = self.page(&route, &part, wanted, deadline).await?;
                Ok::<_, Failure>((rows, part.end))
            };
            let (rows, end) = self.cluster.router.with_region(&rest.start, deadline, page).await?;
            range.start = rows.get(wanted - 1).map_or(end, |(last, _)| successor(last));
            found.extend(rows);
        }
        Ok(found)
    }

    /// `part` lies within the region. Fewer rows than `wanted` means that it has no more.
    async fn page(
        &self,
        route: &Route,
        part: &Range<Bytes>,
        wanted: usize,
        deadline: Instant,
    ) -> Result<Rows, Failure> {
        let read = |context| async move {
            let request = ScanRequest {
                context,
                start_key: part.start.clone(),
                end_key: part.end.clone(),
                limit: wanted as u32,
                version: self.timestamp(),
                key_only: false,
                reverse: false,
            };
            let reply = self.cluster.router.send(route, request).await?;
            Ok(rows(reply.pairs, reply.error)?)
        };
        let rows = self.despite_locks(&part.start, &part.end, deadline, read).await?;
        if rows.len() > wanted || !rows.iter().all(|(key, _)| part.contains(key)) {
            return Err(Failure::rejected("a scan returned rows that were not asked for"));
        }
        Ok(rows)
    }
}

fn overlap(range: &Range<Bytes>, route: &Route) -> Range<Bytes> {
    let end = route.region.end.as_ref().map_or(&range.end, |end| end.min(&range.end));
    (&range.start).max(&route.region.start).clone()..end.clone()
}

pub(super) fn successor(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}
