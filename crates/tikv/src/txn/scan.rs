//! Scans, a page at a time and a region at a time, so that nothing is read beyond the limit.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::ScanRequest;

use super::snapshot::{PAGE_ROWS, Snapshot, rows};
use crate::error::{Failure, Result};
use crate::route::Route;

/// Makes a region boundary between a key and its stand-in predecessor unlikely.
const PREDECESSOR_PADDING: [u8; 16] = [0xff; 16];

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
                let rows = self.page(&route, &part, wanted, false, deadline).await?;
                Ok::<_, Failure>((rows, part.end))
            };
            let (rows, end) = self.cluster.router.with_region(&rest.start, deadline, page).await?;
            range.start = rows.get(wanted - 1).map_or(end, |(last, _)| successor(last));
            found.extend(rows);
        }
        Ok(found)
    }

    /// The last `limit` keys in `range`, descending, with their values.
    pub async fn scan_reverse(
        &self,
        mut range: Range<Bytes>,
        limit: usize,
        deadline: Instant,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        let mut found = Rows::new();
        let mut probe = just_below(&range.end);
        while found.len() < limit && !range.is_empty() {
            let (rest, wanted) = (&range, PAGE_ROWS.min(limit - found.len()));
            let page = |route: Route| async move {
                if let Some(end) = route.region.end.clone().filter(|end| *end < rest.end) {
                    return Ok::<_, Failure>(Step::LookFrom(end));
                }
                let part = overlap(rest, &route);
                let rows = self.page(&route, &part, wanted, true, deadline).await?;
                Ok(Step::Page(rows, part.start))
            };
            match self.cluster.router.with_region(&probe, deadline, page).await? {
                Step::LookFrom(key) => probe = key,
                Step::Page(rows, start) => {
                    range.end = rows.get(wanted - 1).map_or(start, |(last, _)| last.clone());
                    probe = just_below(&range.end);
                    found.extend(rows);
                }
            }
        }
        Ok(found)
    }

    /// `part` lies within the region. Fewer rows than `wanted` means that it has no more.
    async fn page(
        &self,
        route: &Route,
        part: &Range<Bytes>,
        wanted: usize,
        reverse: bool,
        deadline: Instant,
    ) -> Result<Rows, Failure> {
        // In reverse, a store takes the upper bound as the start, and still excludes it.
        let (from, to) = if reverse { (&part.end, &part.start) } else { (&part.start, &part.end) };
        let read = |context| async move {
            let request = ScanRequest {
                context,
                start_key: from.clone(),
                end_key: to.clone(),
                limit: wanted as u32,
                version: self.timestamp(),
                key_only: false,
                reverse,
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

enum Step {
    /// The region ends short of the range's end, so the one to read lies at or after this key.
    LookFrom(Bytes),
    /// Rows, and the lower bound of the part that they came from.
    Page(Rows, Bytes),
}

fn overlap(range: &Range<Bytes>, route: &Route) -> Range<Bytes> {
    let end = route.region.end.as_ref().map_or(&range.end, |end| end.min(&range.end));
    (&range.start).max(&route.region.start).clone()..end.clone()
}

pub(super) fn successor(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

/// A key a little less than `key`. Most keys have no exact predecessor.
fn just_below(key: &[u8]) -> Bytes {
    match key {
        [] => Bytes::new(),
        [head @ .., 0] => Bytes::copy_from_slice(head),
        [head @ .., last] => [head, &[last - 1], &PREDECESSOR_PADDING].concat().into(),
    }
}
