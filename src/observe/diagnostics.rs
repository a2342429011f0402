//! What a front end remembers of slow commands, for SLOWLOG and LATENCY.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::client::ClientView;
use crate::config::DiagnosticsOptions;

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

/// Of commands that have been in the slow log.
#[derive(Clone, Copy, Default)]
pub struct SlowTotals {
    pub count: u64,
    pub longest: Duration,
    pub sum: Duration,
}

impl SlowTotals {
    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            longest: self.longest.max(other.longest),
            sum: self.sum + other.sum,
        }
    }
}

#[derive(Default)]
pub struct Diagnostics {
    /// By the command's name.
    slow_totals: Mutex<BTreeMap<&'static str, SlowTotals>>,
    /// Newest first.
    pub(crate) slow_log: Mutex<VecDeque<SlowEntry>>,
    slow_commands: AtomicU64,
    pub(crate) spikes: Mutex<BTreeMap<&'static str, Spikes>>,
}

impl Diagnostics {
    pub fn slow_totals(&self) -> BTreeMap<&'static str, SlowTotals> {
        self.slow_totals.lock().clone()
    }

    pub fn reset_slow_totals(&self) {
        self.slow_totals.lock().clear();
    }

    pub fn add_slow(
        &self,
        command: &'static str,
        words: &[Bytes],
        time: Duration,
        client: Option<&ClientView>,
        now: Duration,
        options: DiagnosticsOptions,
    ) {
        if options.slow_kept == 0 {
            return self.slow_log.lock().clear();
        }
        let own = SlowTotals { count: 1, longest: time, sum: time };
        self.slow_totals.lock().entry(command).and_modify(|it| *it = it.plus(own)).or_insert(own);
        let shown =
            if words.len() > options.slow_words { options.slow_words - 1 } else { words.len() };
        // Copied, since a word shares the memory of all that arrived with it.
        let shorten = |word: &Bytes| match word.split_at_checked(options.slow_word_bytes) {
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
        log.truncate(options.slow_kept);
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
