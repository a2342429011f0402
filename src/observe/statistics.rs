//! The counts that every command adds to. Each thread has its own set, so that none waits for
//! another's cache line, and INFO adds them up.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::executor::{Buckets, Histogram};
use rutile_commands::numbered_commands;
use rutile_data::Stats;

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

/// Calls, nanoseconds, rejected calls and failed calls.
pub type CommandCounts = [u64; 4];

#[repr(align(128))]
struct Shard {
    counts: [AtomicU64; COUNTS],
    commands: Box<[[AtomicU64; 4]]>,
    microseconds: Box<[Histogram]>,
}

pub struct Statistics {
    shards: Box<[OnceLock<Shard>]>,
    errors: Mutex<BTreeMap<Bytes, u64>>,
    tracks_latency: AtomicBool,
}

impl Default for Statistics {
    fn default() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| OnceLock::new()).collect(),
            errors: Mutex::default(),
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
            commands: numbered_commands().iter().map(|_| Default::default()).collect(),
            microseconds: numbered_commands().iter().map(|_| Histogram::default()).collect(),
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
        for usage in stats.usages() {
            if let Some(id) = usage.command.map(usize::from) {
                if self.tracks_latency.load(Relaxed) {
                    // Runs that were merged count with their mean.
                    shard.microseconds[id]
                        .add(usage.nanoseconds.div_ceil(1000 * usage.calls.max(1)), usage.calls);
                }
                let counters = &shard.commands[id];
                let amounts = [usage.calls, usage.nanoseconds, usage.rejected, usage.failed];
                counters.iter().zip(amounts).for_each(|(counter, amount)| add(counter, amount));
            }
            if let Some(code) = &usage.error {
                let (mut errors, amount) = (self.errors.lock(), usage.failed + usage.rejected);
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
        let total = |id: usize, field: usize| -> u64 {
            self.shards().map(|shard| shard.commands[id][field].load(Relaxed)).sum()
        };
        let all = numbered_commands().iter().enumerate();
        let all =
            all.map(|(id, command)| (command.name, [0, 1, 2, 3].map(|field| total(id, field))));
        all.filter(|(_, counts)| *counts != [0; 4]).collect()
    }

    /// The microseconds of the commands that have run.
    pub fn latencies(&self) -> Vec<(&'static str, Buckets)> {
        let total = |id: usize| {
            let all = self.shards().map(|shard| shard.microseconds[id].read());
            all.fold(Buckets::default(), |sum, own| std::array::from_fn(|n| sum[n] + own[n]))
        };
        let all =
            numbered_commands().iter().enumerate().map(|(id, command)| (command.name, total(id)));
        all.filter(|(_, buckets)| *buckets != Buckets::default()).collect()
    }

    pub fn errors(&self) -> BTreeMap<Bytes, u64> {
        self.errors.lock().clone()
    }

    pub fn reset(&self) {
        for shard in self.shards() {
            shard.microseconds.iter().for_each(Histogram::reset);
            let counts = &shard.counts[..Count::Changes as usize];
            for counter in counts.iter().chain(shard.commands.as_flattened()) {
                counter.store(0, Relaxed);
            }
        }
        self.errors.lock().clear();
    }
}
