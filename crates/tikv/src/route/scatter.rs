//! Spreads work on many keys over their regions.
//!
//! The keys are sorted, so a batch is a range of indices and cutting costs no copies. A batch is
//! cut again if its region splits under it; batches are never joined.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::{Route, Router};
use crate::error::{Error, Failure, Result};

/// However small they are, one piece of work has no more batches in flight.
const MAX_BATCHES_IN_FLIGHT: usize = 1024;

/// Something that belongs to a key.
pub(crate) trait Item {
    fn key(&self) -> &Bytes;

    /// The bytes that it adds to a write. A key may be stored twice: with its lock and its value.
    fn weight(&self) -> usize {
        2 * self.key().len()
    }
}

impl Item for Bytes {
    fn key(&self) -> &Bytes {
        self
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub batch_items: usize,
    /// An item that is heavier than this goes alone.
    pub batch_bytes: usize,
    /// Added to the weight of each item.
    pub overhead_bytes: usize,
    /// A smaller batch counts for its share of a full one, so a few keys in each of many regions go
    /// out in one round.
    pub full_batches_in_flight: usize,
}

impl Limits {
    /// How many of the leading `items` fit one request on `route`, which leads to the first.
    pub fn fit(&self, items: &[impl Item], route: &Route) -> usize {
        let mut bytes = 0;
        let fitting = items.iter().take(self.batch_items).take_while(|item| {
            bytes += item.weight() + self.overhead_bytes;
            bytes <= self.batch_bytes && route.region.contains(item.key())
        });
        fitting.count().max(1)
    }

    /// How much of the room for batches in flight this one takes, out of [`MAX_BATCHES_IN_FLIGHT`].
    fn load(&self, items: &[impl Item]) -> usize {
        let full = MAX_BATCHES_IN_FLIGHT / self.full_batches_in_flight;
        let bytes: usize = items.iter().map(|item| item.weight() + self.overhead_bytes).sum();
        let by_items = (full * items.len()).div_ceil(self.batch_items);
        by_items.max(full.saturating_mul(bytes).div_ceil(self.batch_bytes)).min(full)
    }
}

impl Router {
    /// Has `attempt` succeed on ranges that cover the sorted `items`, and returns its results in no
    /// particular order. The first error abandons the batches in flight.
    pub async fn scatter<T, E, F>(
        &self,
        items: &[impl Item],
        limits: Limits,
        deadline: Instant,
        attempt: impl Fn(Route, Range<usize>) -> F,
    ) -> Result<Vec<T>, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, Failure<E>>>,
    {
        // Planned in full first, so that no batch sits unpolled while PD is asked about the next.
        let mut batches = Vec::new();
        let mut start = 0;
        while let Some(first) = items.get(start) {
            let fit = |route| std::future::ready(Ok(limits.fit(&items[start..], &route)));
            let end = start + self.with_region::<_, Error, _>(first.key(), deadline, fit).await?;
            batches.push(start..end);
            start = end;
        }

        let run = |batch: Range<usize>, load: usize| {
            let attempt = &attempt;
            async move {
                let rest = &items[batch.clone()];
                let head = |route| {
                    let cut = batch.start + limits.fit(rest, &route);
                    let result = attempt(route, batch.start..cut);
                    async move { Ok((result.await?, cut..batch.end, load)) }
                };
                self.with_region::<_, E, _>(rest[0].key(), deadline, head).await
            }
        };
        let (mut in_flight, mut total_load) = (FuturesUnordered::new(), 0);
        let (mut batches, mut results) = (batches.into_iter(), Vec::new());
        loop {
            while total_load < MAX_BATCHES_IN_FLIGHT
                && let Some(batch) = batches.next()
            {
                let load = limits.load(&items[batch.clone()]);
                total_load += load;
                in_flight.push(run(batch, load));
            }
            let Some(finished) = in_flight.next().await else { return Ok(results) };
            let (result, left_over, load) = finished?;
            results.push(result);
            match left_over.is_empty() {
                true => total_load -= load,
                false => in_flight.push(run(left_over, load)),
            }
        }
    }
}
