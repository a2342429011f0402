//! The keys that this client reads often, does not write, and shares with other transactions.
//!
//! A key joins when a commit that has only read it meets another transaction there. It leaves when
//! this client writes it, or has not read it for a while. Which keys are listed decides only how
//! they are checked, and so what commits cost.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::Mutation;

const MAX_KEYS: usize = 4096;

const MAX_IDLE_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct SharedKeys {
    last_read: Mutex<HashMap<Bytes, Instant>>,
}

impl SharedKeys {
    pub fn add(&self, key: &[u8]) {
        let mut keys = self.last_read.lock();
        // The keys that are still shared soon come back.
        if keys.len() >= MAX_KEYS {
            keys.clear();
        }
        keys.insert(Bytes::copy_from_slice(key), Instant::now());
    }

    /// Takes note of a commit, and returns the listed keys that it only reads, in its order.
    pub fn among(&self, mutations: &[Mutation]) -> Vec<Bytes> {
        let mut keys = self.last_read.lock();
        if keys.is_empty() {
            return Vec::new();
        }
        let (now, mut listed) = (Instant::now(), Vec::new());
        for mutation in mutations {
            match mutation {
                Mutation::Put(key, _) | Mutation::Delete(key) => drop(keys.remove(key)),
                Mutation::Lock(key) => match keys.get_mut(key) {
                    Some(last_read) if now - *last_read < MAX_IDLE_TIME => {
                        *last_read = now;
                        listed.push(key.clone());
                    }
                    _ => drop(keys.remove(key)),
                },
            }
        }
        listed
    }
}
