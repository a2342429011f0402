//! What the executor counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::batch::ClientBatch;
use super::route::Route;
use crate::Histogram;

/// Connections count their requests in different shards, so that cores rarely share a cache line.
const SHARDS: usize = 32;

#[derive(Default)]
#[repr(align(128))]
struct Shard {
    by_route: [AtomicU64; 4],
    on_writers: AtomicU64,
}

#[derive(Clone, Default)]
pub struct CommitHistograms {
    /// The requests in each commit's group.
    pub requests: Histogram,
    /// From the start of each commit until it is durable.
    pub micros: Histogram,
}

#[derive(Default)]
pub struct ExecutorStats {
    pub commits: AtomicU64,
    /// The requests in those commits' groups.
    pub committed_requests: AtomicU64,
    pub conflicts: AtomicU64,
    pub total_commit_micros: AtomicU64,
    histograms: Mutex<CommitHistograms>,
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

    pub fn histograms(&self) -> CommitHistograms {
        self.histograms.lock().clone()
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
        self.total_commit_micros.fetch_add(time.as_micros() as u64, Relaxed);
        let mut histograms = self.histograms.lock();
        histograms.requests.record(requests, 1);
        histograms.micros.record(time.as_micros() as u64, 1);
    }
}
