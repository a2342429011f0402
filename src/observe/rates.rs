//! INFO's `instantaneous_` fields: how fast some counts have lately grown.

use std::collections::VecDeque;
use std::time::Instant;

use parking_lot::Mutex;

use super::statistics::{Count, Statistics};

/// Rates are averaged over this many samples.
const SAMPLES: usize = 7;
const COUNTS: [Count; 5] = [
    Count::Commands,
    Count::BytesRead,
    Count::BytesWritten,
    Count::ReplicationBytesRead,
    Count::ReplicationBytesWritten,
];

/// The latest samples, newest first.
#[derive(Default)]
pub struct Rates(Mutex<VecDeque<(Instant, [u64; COUNTS.len()])>>);

impl Rates {
    /// Call it a few times a second.
    pub fn sample(&self, statistics: &Statistics) {
        let mut samples = self.0.lock();
        samples.push_front((Instant::now(), COUNTS.map(|count| statistics.total(count))));
        samples.truncate(SAMPLES);
    }

    /// Commands, bytes read and written, and bytes read and written for replication.
    pub fn per_second(&self) -> [f64; COUNTS.len()] {
        let samples = self.0.lock();
        match samples.front().zip(samples.back()) {
            Some(((end, new), (start, old))) if end > start => std::array::from_fn(|n| {
                new[n].saturating_sub(old[n]) as f64 / (*end - *start).as_secs_f64()
            }),
            _ => Default::default(),
        }
    }
}
