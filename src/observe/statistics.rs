//! The counts that every command adds to. Each thread has its own set, so that none waits for
//! another's cache line, and INFO adds them up.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::{Histogram, numbered_commands};
use rutile_data::{Stats, Usage};

use super::latencies::{Latencies, Pending, Runs};

/// Threads beyond this many share sets.
const SHARDS: usize = 64;
/// The most error codes that are counted apart, since a script can make codes up. Further ones
/// count only towards the total.
const MAX_ERROR_CODES: usize = 128;

#[derive(Clone, Copy)]
pub enum Count {
    Commands,
    Hits,
    Misses,
    ExpiredKeys,
    ExpiredFields,
    /// Those among the last two that the sweeper has found, and no command.
    SweptKeys,
    SweptFields,
    EvictedKeys,
    EvictedClients,
    EvictedScripts,
    CappedWrites,
    CappedMembers,
    AgedMembers,
    Errors,
    DeniedLogins,
    DeniedCommands,
    DeniedKeys,
    DeniedChannels,
    Reads,
    Writes,
    BytesRead,
    BytesWritten,
    /// From a master, and to replicas and other clients of SYNC and PSYNC.
    ReplicationBytesRead,
    ReplicationBytesWritten,
    FullSyncs,
    PartialSyncs,
    RefusedPartialSyncs,
    /// This must stay the last variant. It is the only count that a reset keeps.
    Changes,
}

const COUNTS: usize = Count::Changes as usize + 1;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct CommandCounts {
    pub calls: u64,
    pub nanoseconds: u64,
    /// Calls that were refused before they ran.
    pub rejected: u64,
    pub failed: u64,
}

impl AddAssign for CommandCounts {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.nanoseconds += other.nanoseconds;
        self.rejected += other.rejected;
        self.failed += other.failed;
    }
}

struct Commands {
    /// By the command's number.
    counts: Box<[CommandCounts]>,
    latencies: Pending,
}

#[repr(align(128))]
struct Shard {
    counts: [AtomicU64; COUNTS],
    /// Its thread locks it once for each client batch, and has to wait only for INFO or a scrape.
    commands: Mutex<Commands>,
}

pub struct Statistics {
    shards: Box<[OnceLock<Shard>]>,
    errors: Mutex<BTreeMap<Bytes, u64>>,
    latencies: Latencies,
    tracks_latency: AtomicBool,
}

impl Default for Statistics {
    fn default() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| OnceLock::new()).collect(),
            errors: Mutex::default(),
            latencies: Latencies::default(),
            tracks_latency: true.into(),
        }
    }
}

fn add(counter: &AtomicU64, amount: u64) {
    if amount > 0 {
        counter.fetch_add(amount, Relaxed);
    }
}

impl Statistics {
    fn own_shard(&self) -> &Shard {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        self.shards[INDEX.with(|index| *index)].get_or_init(|| Shard {
            counts: Default::default(),
            commands: Mutex::new(Commands {
                counts: vec![CommandCounts::default(); numbered_commands().len()].into(),
                latencies: Pending::default(),
            }),
        })
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().filter_map(OnceLock::get)
    }

    pub fn set_latency_tracking(&self, is_on: bool) {
        self.tracks_latency.store(is_on, Relaxed);
    }

    pub fn count(&self, count: Count, amount: usize) {
        add(&self.own_shard().counts[count as usize], amount as u64);
    }

    /// Counts one read from a client's socket.
    pub fn count_read(&self, bytes: usize) {
        self.count(Count::Reads, 1);
        self.count(Count::BytesRead, bytes);
    }

    pub fn count_write(&self, bytes: usize) {
        self.count(Count::Writes, (bytes > 0).into());
        self.count(Count::BytesWritten, bytes);
    }

    pub fn add(&self, stats: &Stats) {
        let (shard, keys) = (self.own_shard(), stats.keys);
        let count = |count: Count, amount| add(&shard.counts[count as usize], amount);
        count(Count::Hits, keys.hits);
        count(Count::Misses, keys.misses);
        count(Count::ExpiredKeys, keys.expired_keys);
        count(Count::ExpiredFields, keys.expired_fields);
        count(Count::EvictedKeys, keys.evicted_keys);
        count(Count::EvictedScripts, keys.evicted_scripts);
        count(Count::CappedWrites, keys.capped_writes);
        count(Count::CappedMembers, keys.capped_members);
        count(Count::AgedMembers, keys.aged_members);
        count(Count::Changes, keys.changes);
        count(Count::Commands, stats.usages().iter().map(|usage| usage.calls).sum());
        if stats.usages().is_empty() {
            return;
        }
        let (mut commands, tracks_latency) =
            (shard.commands.lock(), self.tracks_latency.load(Relaxed));
        for usage in stats.usages() {
            let Usage { calls, nanoseconds, rejected, failed, .. } = *usage;
            if let Some(command) = usage.command {
                commands.counts[usize::from(command)] +=
                    CommandCounts { calls, nanoseconds, rejected, failed };
                if tracks_latency && calls > 0 {
                    let runs = Runs { command, nanoseconds, count: calls };
                    self.latencies.record(&mut commands.latencies, runs);
                }
            }
            if let Some(code) = &usage.error {
                let (mut errors, amount) = (self.errors.lock(), failed + rejected);
                count(Count::Errors, amount);
                if errors.len() < MAX_ERROR_CODES || errors.contains_key(code) {
                    *errors.entry(code.clone()).or_default() += amount;
                }
            }
        }
    }

    pub fn total(&self, count: Count) -> u64 {
        self.shards().map(|shard| shard.counts[count as usize].load(Relaxed)).sum()
    }

    /// The commands that have been used.
    pub fn commands(&self) -> Vec<(&'static str, CommandCounts)> {
        let mut totals = vec![CommandCounts::default(); numbered_commands().len()];
        for shard in self.shards() {
            let commands = shard.commands.lock();
            totals.iter_mut().zip(&commands.counts).for_each(|(total, own)| *total += *own);
        }
        let all = numbered_commands().iter().map(|command| command.name).zip(totals);
        all.filter(|(_, counts)| *counts != CommandCounts::default()).collect()
    }

    /// The nanoseconds of each command that has run.
    pub fn latencies(&self) -> impl Iterator<Item = (&'static str, Histogram)> {
        self.shards().for_each(|shard| self.latencies.flush(&mut shard.commands.lock().latencies));
        let all = numbered_commands().iter().enumerate();
        all.filter_map(|(number, command)| Some((command.name, self.latencies.of(number)?)))
    }

    pub fn errors(&self) -> BTreeMap<Bytes, u64> {
        self.errors.lock().clone()
    }

    pub fn reset(&self) {
        for shard in self.shards() {
            let counts = &shard.counts[..Count::Changes as usize];
            counts.iter().for_each(|counter| counter.store(0, Relaxed));
            let mut commands = shard.commands.lock();
            commands.counts.fill(CommandCounts::default());
            commands.latencies = Pending::default();
        }
        self.latencies.clear();
        self.errors.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One request, whose runs of the first command take these times.
    fn request(nanoseconds: impl IntoIterator<Item = u64>) -> Stats {
        let mut stats = Stats::default();
        for nanoseconds in nanoseconds {
            stats.add(Usage { command: Some(0), calls: 1, nanoseconds, ..Usage::default() });
        }
        stats
    }

    fn assert_percentiles(statistics: &Statistics, count: u64, truths: &[(f64, u64)]) {
        let (_, latencies) = statistics.latencies().next().unwrap();
        assert_eq!(latencies.count(), count);
        for &(percent, truth) in truths {
            let found = latencies.percentile(percent);
            assert!(found.abs_diff(truth) <= truth / 100, "p{percent} is {found}, not {truth}");
        }
    }

    #[test]
    fn percentiles_cover_every_run_of_every_thread() {
        const THREADS: u64 = 80;
        let statistics = &Statistics::default();
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                let times = (1..=1000).map(move |n| 100 * (1000 * thread + n));
                scope.spawn(|| times.for_each(|time| statistics.add(&request([time]))));
            }
        });
        let truths = [(1.0, 80_000), (50.0, 4_000_000), (99.9, 7_992_000)];
        assert_percentiles(statistics, 1000 * THREADS, &truths);

        statistics.add(&request([1]));
        statistics.reset();
        assert_eq!(statistics.latencies().count(), 0);
    }

    #[test]
    fn a_slow_command_in_a_transaction_is_not_averaged_away() {
        let statistics = Statistics::default();
        statistics.add(&request([1_100; 99].into_iter().chain([5_000_000])));
        assert_percentiles(&statistics, 100, &[(50.0, 1_100), (100.0, 5_000_000)]);
    }

    #[test]
    fn a_long_loop_is_counted_whole_in_little_memory() {
        let (statistics, stats) =
            (Statistics::default(), request(std::iter::repeat_n(700, 50_000)));
        assert!(stats.usages().len() <= 128);
        statistics.add(&stats);
        assert_percentiles(&statistics, 50_000, &[(50.0, 700)]);
    }
}
