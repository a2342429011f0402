//! What each script did when it last ran, from which its next run is routed.
//!
//! It is only a guess: scripts can share an entry, and a wrong guess costs one attempt.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::fast::FixedState;

use crate::Invocation;

const ENTRIES: usize = 4096;
/// A script that has written starts on a writer until it has run this often without writing.
const RUNS_TO_FORGET: u32 = 7;
/// The bits of an entry that count down those runs without a write. The others hold the script's
/// work.
const COUNTDOWN_BITS: u32 = 3;

#[derive(Clone, Copy, Default)]
pub struct Forecast {
    pub writes: bool,
    pub work: u64,
}

pub struct History(Box<[AtomicU32]>);

impl Default for History {
    fn default() -> Self {
        Self((0..ENTRIES).map(|_| AtomicU32::new(0)).collect())
    }
}

impl History {
    /// Finds a script's entry by its text, its digest or the function's name.
    fn entry(&self, script: &Invocation) -> &AtomicU32 {
        &self.0[FixedState::default().hash_one(script.words.get(1)) as usize % ENTRIES]
    }

    pub fn forecast(&self, script: &Invocation) -> Forecast {
        let entry = self.entry(script).load(Relaxed);
        Forecast { writes: entry & RUNS_TO_FORGET > 0, work: (entry >> COUNTDOWN_BITS).into() }
    }

    pub fn record(&self, script: &Invocation, Forecast { writes, work }: Forecast) {
        let entry = self.entry(script);
        let before = entry.load(Relaxed);
        let countdown =
            if writes { RUNS_TO_FORGET } else { (before & RUNS_TO_FORGET).saturating_sub(1) };
        let work = work.min((u32::MAX >> COUNTDOWN_BITS).into()) as u32;
        let after = work << COUNTDOWN_BITS | countdown;
        // An entry that is only read stays in the cache of every core.
        if after != before {
            entry.store(after, Relaxed);
        }
    }
}
