//! Keys that expire while clients race to look at them and to keep them.
//!
//! A lease is created once and never deleted. So if PERSIST has kept it, nobody can have seen it gone.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Result, anyhow, ensure};
use rand::Rng;
use rand::rngs::SmallRng;

use crate::support::client::{Client, words};
use crate::support::reply::Reply;

/// Lives range up to this, so that on either store some end while a PERSIST is under way.
const MAX_LIFE_MS: u64 = 60;
/// On a busy machine every lease may end before a PERSIST can. So they live longer until one is kept.
const SLOW_LIFE_FACTOR: u64 = 30;

#[derive(Default)]
pub struct Leases {
    last_number: AtomicU64,
    /// The newest whose creation has been acknowledged, or 0.
    current: AtomicU64,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    gone: HashSet<u64>,
    kept: HashSet<u64>,
}

impl Leases {
    /// Sends one command. Returns false if the connection has ended.
    pub fn step(&self, client: &mut Client, life_scale: u64, rng: &mut SmallRng) -> Result<bool> {
        let current = self.current.load(SeqCst);
        let (number, verb) = match rng.random_range(0..5) {
            choice if choice == 0 || current == 0 => {
                (self.last_number.fetch_add(1, SeqCst) + 1, "SET")
            }
            1 => (current, "PERSIST"),
            _ => (current, "EXISTS"),
        };
        let is_slow = self.seen.lock().is_ok_and(|it| it.kept.is_empty() && !it.gone.is_empty());
        let life_scale = if is_slow { life_scale * SLOW_LIFE_FACTOR } else { life_scale };
        let rest = match verb {
            "SET" => format!(" held PX {}", rng.random_range(1..=MAX_LIFE_MS * life_scale)),
            _ => String::new(),
        };
        let reply = match client.call(words(&format!("{verb} lease:{number}{rest}"))) {
            Err(error) if error.to_string().starts_with("no reply") => return Err(error),
            Err(_) => return Ok(false),
            Ok(reply) => reply,
        };
        let mut seen = self.seen.lock().map_err(|_| anyhow!("a client panicked"))?;
        match (verb, reply) {
            ("SET", reply) if reply.is_status("OK") => _ = self.current.fetch_max(number, SeqCst),
            ("PERSIST", Reply::Integer(1)) => _ = seen.kept.insert(number),
            ("EXISTS", Reply::Integer(0)) => _ = seen.gone.insert(number),
            _ => {}
        }
        Ok(true)
    }

    pub fn check(&self) -> Result<()> {
        let seen = self.seen.lock().map_err(|_| anyhow!("a client panicked"))?;
        let revived = Vec::from_iter(seen.gone.intersection(&seen.kept));
        ensure!(revived.is_empty(), "the leases {revived:?} were both kept and seen gone");
        Ok(())
    }

    /// Whether both outcomes have occurred, without which the check says nothing.
    pub fn have_raced(&self) -> bool {
        self.seen.lock().is_ok_and(|seen| !seen.gone.is_empty() && !seen.kept.is_empty())
    }
}
