//! Front ends take turns at a key that they all write.
//!
//! Left alone, each group would lose its optimistic attempts before it got to lock such a key. So a key
//! that has been in the conflicts of two groups becomes *contended*, and the next groups that name it
//! lock it from the start. After its turn a front end has to wait for another's anyway. It uses part of
//! that time to gather requests, so that each turn serves all of its clients.
//!
//! All of this only saves attempts: correctness never depends on it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use rutile_data::NameHash;

/// After this many turns a group tries without locks, to see whether the others are still there.
const TURNS_PER_CONFLICT: u32 = 64;
/// A key is forgotten this long after its last conflict or turn.
const MEMORY: Duration = Duration::from_secs(2);
const MAX_KEYS: usize = 4096;
/// The longest that a front end holds back after its turn.
const MAX_REST: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Turns {
    keys: Mutex<HashMap<NameHash, KeyState>>,
    /// Spares the lock while there is no conflict, which is nearly always.
    has_keys: AtomicBool,
}

struct KeyState {
    /// The end of the last conflict or turn.
    used_at: Instant,
    /// The key is contended while this is not zero.
    turns_left: u32,
    /// How long after `used_at` to hold back.
    rest: Duration,
}

/// When the next turn at some contended keys is to be asked for.
#[derive(Clone, Copy)]
pub struct NextTurn {
    /// Connections take in requests until then.
    pub gather_until: Instant,
    /// A little later, so that all their batches have reached the scheduler.
    pub lock_at: Instant,
}

impl Turns {
    pub fn is_idle(&self) -> bool {
        !self.has_keys.load(Relaxed)
    }

    /// Hears of a group's first conflict, with the keys that it both names and writes.
    pub fn note_conflict(&self, written: impl Iterator<Item = NameHash>, now: Instant) {
        let mut keys = self.keys.lock();
        keys.retain(|_, state| now < state.used_at + MEMORY);
        for key in written {
            let turns_left = if keys.contains_key(&key) { TURNS_PER_CONFLICT } else { 0 };
            if turns_left > 0 || keys.len() < MAX_KEYS {
                keys.insert(key, KeyState { used_at: now, turns_left, rest: Duration::ZERO });
            }
        }
        self.has_keys.store(!keys.is_empty(), Relaxed);
    }

    /// Hears that a group has locked contended keys, and has then taken `length` to run and commit.
    pub fn note_turn(&self, locked: &[NameHash], length: Duration, now: Instant) {
        let mut keys = self.keys.lock();
        for key in locked {
            if let Some(state) = keys.get_mut(key) {
                // The other's turn is about as long, and the locks must be asked for before it ends.
                let rest = (length / 2).min(MAX_REST);
                *state =
                    KeyState { used_at: now, turns_left: state.turns_left.saturating_sub(1), rest };
            }
        }
    }

    /// `None` unless the key is contended.
    pub fn next_turn(&self, key: NameHash, now: Instant) -> Option<NextTurn> {
        let mut keys = self.keys.lock();
        let state = keys.get(&key).filter(|state| now < state.used_at + MEMORY);
        let Some(&KeyState { used_at, turns_left, rest }) = state else {
            // One look at any entry keeps this cheap while keys are contended, and ends it afterwards.
            if keys.values().next().is_none_or(|any| now >= any.used_at + MEMORY) {
                keys.retain(|_, state| now < state.used_at + MEMORY);
                self.has_keys.store(!keys.is_empty(), Relaxed);
            }
            return None;
        };
        let turn = NextTurn { gather_until: used_at + rest * 3 / 4, lock_at: used_at + rest };
        (turns_left > 0).then_some(turn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_contended_from_its_second_conflict_until_its_turns_or_its_time_run_out() {
        let (turns, now) = (Turns::default(), Instant::now());
        let contended = |at| [1, 2, 3].map(|key| turns.next_turn(key, at).is_some());
        turns.note_conflict([1, 2].into_iter(), now);
        assert_eq!(contended(now), [false; 3]);
        turns.note_conflict([2, 3].into_iter(), now);
        for _ in 0..TURNS_PER_CONFLICT {
            assert_eq!(contended(now), [false, true, false]);
            turns.note_turn(&[2], Duration::ZERO, now);
        }
        assert_eq!(contended(now), [false; 3]);
        turns.note_conflict([2].into_iter(), now);
        assert_eq!([contended(now), contended(now + MEMORY)], [[false, true, false], [false; 3]]);
        assert!(turns.is_idle());
    }
}
