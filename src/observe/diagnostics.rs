//! What a front end remembers of slow commands, for SLOWLOG and LATENCY.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::client::ClientView;

/// An entry of the slow log keeps this many words, and this much of each.
const MAX_SLOW_WORDS: usize = 32;
const MAX_SLOW_WORD_BYTES: usize = 128;
const MAX_SPIKES: usize = 160;

pub(crate) struct SlowEntry {
    pub id: u64,
    pub at_seconds: u64,
    pub time: Duration,
    pub words: Vec<Bytes>,
    pub address: String,
    pub name: Bytes,
}

#[derive(Default)]
pub(crate) struct Spikes {
    /// The worst milliseconds of each second that had a spike, oldest first.
    pub samples: VecDeque<(u64, u64)>,
    pub worst_ms: u64,
}

/// Of all commands that have been in the slow log.
#[derive(Clone, Copy, Default)]
pub struct SlowTotals {
    pub count: u64,
    pub longest: Duration,
    pub sum: Duration,
}

#[derive(Default)]
pub struct Diagnostics {
    slow_totals: Mutex<SlowTotals>,
    /// Newest first.
    pub(crate) slow_log: Mutex<VecDeque<SlowEntry>>,
    slow_commands: AtomicU64,
    pub(crate) spikes: Mutex<BTreeMap<&'static str, Spikes>>,
}

impl Diagnostics {
    pub fn slow_totals(&self) -> SlowTotals {
        *self.slow_totals.lock()
    }

    pub fn reset_slow_totals(&self) {
        *self.slow_totals.lock() = SlowTotals::default();
    }

    pub fn add_slow(
        &self,
        words: &[Bytes],
        time: Duration,
        client: Option<&ClientView>,
        now: Duration,
        most: usize,
    ) {
        let mut totals = self.slow_totals.lock();
        *totals = SlowTotals {
            count: totals.count + 1,
            longest: totals.longest.max(time),
            sum: totals.sum + time,
        };
        drop(totals);
        let shown = if words.len() > MAX_SLOW_WORDS { MAX_SLOW_WORDS - 1 } else { words.len() };
        // Copied, since a word shares the memory of all that arrived with it.
        let shorten = |word: &Bytes| match word.split_at_checked(MAX_SLOW_WORD_BYTES) {
            Some((start, rest @ [_, ..])) => {
                [start, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
            }
            _ => word.to_vec(),
        };
        let rest =
            (shown < words.len()).then(|| format!("... ({} more arguments)", words.len() - shown));
        let words = words[..shown].iter().map(shorten).chain(rest.map(Vec::from));
        let mut log = self.slow_log.lock();
        log.push_front(SlowEntry {
            id: self.slow_commands.fetch_add(1, Relaxed),
            at_seconds: now.as_secs(),
            time,
            words: words.map(Bytes::from).collect(),
            address: client.map(|client| client.address.to_string()).unwrap_or_default(),
            name: client.map(|client| client.attributes.name.clone()).unwrap_or_default(),
        });
        log.truncate(most);
    }

    pub fn add_spike(&self, event: &'static str, time: Duration, now: Duration) {
        let (mut all, ms) = (self.spikes.lock(), time.as_millis() as u64);
        let Spikes { samples, worst_ms } = all.entry(event).or_default();
        *worst_ms = ms.max(*worst_ms);
        match samples.back_mut() {
            Some((second, worst)) if *second == now.as_secs() => *worst = ms.max(*worst),
            _ => samples.push_back((now.as_secs(), ms)),
        }
        samples.drain(..samples.len().saturating_sub(MAX_SPIKES));
    }
}
