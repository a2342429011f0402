//! What the executor counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::batch::ClientBatch;
use super::route::Route;

/// Connections count their requests in different shards, so that cores rarely share a cache line.
const SHARDS: usize = 32;

#[derive(Default)]
#[repr(align(128))]
struct Shard {
    by_route: [AtomicU64; 4],
    on_writers: AtomicU64,
}

#[derive(Default)]
pub struct ExecutorStats {
    pub commits: AtomicU64,
    /// The requests in those commits' groups.
    pub committed_requests: AtomicU64,
    pub conflicts: AtomicU64,
    pub group_requests: Histogram,
    /// From the start of each commit until it is durable.
    pub commit_micros: Histogram,
    pub total_commit_micros: AtomicU64,
    shards: [Shard; SHARDS],
}

impl ExecutorStats {
    /// The requests that have finished on a route.
    pub fn requests(&self, route: Route) -> u64 {
        self.shards.iter().map(|shard| shard.by_route[route as usize].load(Relaxed)).sum()
    }

    pub fn requests_on_writers(&self) -> u64 {
        self.shards.iter().map(|shard| shard.on_writers.load(Relaxed)).sum()
    }

    pub(super) fn count_requests(&self, batch: &ClientBatch, route: Route, is_on_writer: bool) {
        let shard = &self.shards[batch.session.id as usize % SHARDS];
        let requests = batch.progress.requests as u64;
        shard.by_route[route as usize].fetch_add(requests, Relaxed);
        if is_on_writer {
            shard.on_writers.fetch_add(requests, Relaxed);
        }
    }

    pub(super) fn count_commit(&self, batches: &[Box<ClientBatch>], time: Duration) {
        let requests = batches.iter().map(|batch| batch.progress.requests as u64).sum();
        self.commits.fetch_add(1, Relaxed);
        self.committed_requests.fetch_add(requests, Relaxed);
        self.group_requests.add(requests, 1);
        self.commit_micros.add(time.as_micros() as u64, 1);
        self.total_commit_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }
}

/// Bucket `n` counts the values up to `2^n` that no lower one does. The last takes all others too.
pub type Buckets = [u64; 26];

#[derive(Default)]
pub struct Histogram {
    buckets: [AtomicU64; 26],
}

impl Histogram {
    pub fn add(&self, value: u64, times: u64) {
        let index = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.buckets[(index as usize).min(self.buckets.len() - 1)].fetch_add(times, Relaxed);
    }

    pub fn read(&self) -> Buckets {
        self.buckets.each_ref().map(|count| count.load(Relaxed))
    }

    pub fn reset(&self) {
        self.buckets.iter().for_each(|count| count.store(0, Relaxed));
    }
}

/// Each bucket's bound, and the count up to it.
pub fn cumulative(buckets: &Buckets) -> impl Iterator<Item = (u64, u64)> {
    buckets.iter().enumerate().scan(0, |total, (index, count)| {
        *total += count;
        Some((1 << index, *total))
    })
}
