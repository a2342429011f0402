//! How long each command takes, for percentiles.
//!
//! A histogram for each command on each thread would be too large, and a lock on a shared one too
//! slow. So each thread lists its runs, and adds them to the shared histograms once it has many.

use parking_lot::Mutex;
use rutile_commands::Histogram;

/// A thread lists this many entries before it takes the shared lock.
const MAX_PENDING: usize = 512;

/// Runs of one command, which count with their mean time.
pub struct Runs {
    /// The command's number.
    pub command: u16,
    /// Of all together.
    pub nanoseconds: u64,
    pub count: u64,
}

/// A thread's runs that are not in the histograms yet.
#[derive(Default)]
pub struct Pending(Vec<Runs>);

/// Nanoseconds, by the command's number. A command has no histogram until it has run.
#[derive(Default)]
pub struct Latencies(Mutex<Vec<Option<Box<Histogram>>>>);

impl Latencies {
    pub fn record(&self, pending: &mut Pending, runs: Runs) {
        pending.0.push(runs);
        if pending.0.len() >= MAX_PENDING {
            self.flush(pending);
        }
    }

    pub fn flush(&self, pending: &mut Pending) {
        let mut histograms = self.0.lock();
        for of_command in pending.0.chunk_by(|a, b| a.command == b.command) {
            let index = usize::from(of_command[0].command);
            if index >= histograms.len() {
                histograms.resize(index + 1, None);
            }
            let histogram = histograms[index].get_or_insert_default();
            for &Runs { nanoseconds, count, .. } in of_command {
                // Nearly all runs come singly, and are spared the division.
                let mean = if count > 1 { nanoseconds / count } else { nanoseconds };
                histogram.record(mean, count);
            }
        }
        pending.0.clear();
    }

    /// A copy, so that no thread waits while it is read.
    pub fn of(&self, command: usize) -> Option<Histogram> {
        self.0.lock().get(command)?.as_deref().cloned()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
