//! The embedded store's in-memory account of commits: which are accepted, which are published,
//! and what open transactions could conflict with.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foldhash::HashSet;

use super::Fsync;
use super::committer::Progress;
use super::disk::Tally;
use crate::{Batch, Key};

/// Written keys remembered for open transactions, at 8 bytes each. A transaction that outlives
/// them conflicts unless it holds all its meeting points.
const MAX_HISTORY_KEYS: usize = 4 << 20;

/// Counts accepted commits since the store was opened.
pub type Sequence = u64;
pub type Callback = Box<dyn FnOnce() + Send>;

pub struct Accepted {
    pub sequence: Sequence,
    /// In key order.
    pub writes: Vec<(Key, Option<Bytes>)>,
}

pub struct Published {
    pub sequence: Sequence,
    pub snapshot: fjall::Snapshot,
}

struct Open {
    id: u64,
    began_at: Sequence,
    held: HashSet<Key>,
}

pub struct Ledger {
    pub published: Arc<Published>,
    /// Accepted and not yet published, oldest first.
    pub pending: Vec<Arc<Accepted>>,
    pub last_accepted: Sequence,
    /// A commit has passed its conflict check and is updating the cache.
    pub accepting: bool,
    /// The last commit that has been picked up for writing.
    pub last_taken: Sequence,
    /// Some thread is writing commits, or releasing those who waited for them.
    pub has_writer: bool,
    /// Since when it has been inside fjall.
    pub writing_since: Option<Instant>,
    pub progress: Progress,
    pub tally: Tally,
    /// Bytes accepted since the store was opened.
    pub written_bytes: u64,
    pub fsync: Fsync,
    pub closed: bool,
    callbacks: VecDeque<(Sequence, Callback)>,
    open: Vec<Open>,
    next_id: u64,
    /// Hashes of the keys written after the oldest open transaction began.
    history: VecDeque<(Sequence, Vec<u64>)>,
    history_keys: usize,
    /// The last commit that has left the history.
    forgotten: Sequence,
    hasher: foldhash::quality::RandomState,
}

impl Ledger {
    pub fn new(snapshot: fjall::Snapshot, tally: Tally, fsync: Fsync) -> Self {
        Self {
            published: Arc::new(Published { sequence: 0, snapshot }),
            pending: Vec::new(),
            last_accepted: 0,
            accepting: false,
            last_taken: 0,
            has_writer: false,
            writing_since: None,
            progress: Progress::new(tally),
            tally,
            written_bytes: 0,
            fsync,
            closed: false,
            callbacks: VecDeque::new(),
            open: Vec::new(),
            next_id: 0,
            history: VecDeque::new(),
            history_keys: 0,
            forgotten: 0,
            hasher: Default::default(),
        }
    }

    pub fn is_any_held(&self, keys: &[Key]) -> bool {
        self.open.iter().any(|open| keys.iter().any(|key| open.held.contains(key)))
    }

    pub fn open(&mut self, hold: &[Key]) -> u64 {
        self.next_id += 1;
        let held = hold.iter().cloned().collect();
        self.open.push(Open { id: self.next_id, began_at: self.last_accepted, held });
        self.next_id
    }

    /// Returns whether the transaction held records.
    pub fn close(&mut self, id: u64) -> bool {
        let Some(index) = self.open.iter().position(|open| open.id == id) else { return false };
        let closed = self.open.swap_remove(index);
        self.trim_history();
        !closed.held.is_empty()
    }

    pub fn conflicts(&self, id: u64, batch: &Batch) -> bool {
        let Some(own) = self.open.iter().find(|open| open.id == id) else { return true };
        let mut holders = self.open.iter().filter(|open| open.id != id && !open.held.is_empty());
        if holders.any(|open| batch.writes.iter().any(|(key, _)| open.held.contains(key))) {
            return true;
        }
        if own.began_at == self.last_accepted {
            return false;
        }
        let exposed = batch.meeting_points().filter(|key| !own.held.contains(*key));
        let exposed: HashSet<u64> = exposed.map(|key| self.hasher.hash_one(key)).collect();
        let since = self.history.iter().filter(|(sequence, _)| *sequence > own.began_at);
        !exposed.is_empty()
            && (own.began_at < self.forgotten
                || since.flat_map(|(_, hashes)| hashes).any(|hash| exposed.contains(hash)))
    }

    /// Numbers a batch and makes it visible to new transactions. Its own must be closed already.
    pub fn accept(&mut self, batch: Batch) {
        self.last_accepted += 1;
        if !self.open.is_empty() {
            let hashes = batch.writes.iter().map(|(key, _)| self.hasher.hash_one(key)).collect();
            self.history.push_back((self.last_accepted, hashes));
            self.history_keys += batch.writes.len();
            self.trim_history();
        }
        self.tally.freed_bytes += batch.freed_bytes;
        let sizes = batch.writes.iter().map(|(k, v)| k.len() + v.as_ref().map_or(0, Bytes::len));
        self.written_bytes += sizes.sum::<usize>() as u64;
        self.pending
            .push(Arc::new(Accepted { sequence: self.last_accepted, writes: batch.writes }));
    }

    /// Keeps `then` until all that is accepted now is published, and those kept before it have been
    /// called. It is handed back if that is so already.
    pub fn defer(&mut self, then: Callback) -> Option<Callback> {
        if self.pending.is_empty() && !self.has_writer {
            return Some(then);
        }
        self.callbacks.push_back((self.last_accepted, then));
        None
    }

    pub fn publish(&mut self, published: Published) {
        let sequence = published.sequence;
        self.published = Arc::new(published);
        self.pending.retain(|accepted| accepted.sequence > sequence);
    }

    /// The first callback, if what it was waiting for has been published.
    pub fn next_callback(&mut self) -> Option<Callback> {
        self.callbacks.front().filter(|(awaited, _)| *awaited <= self.published.sequence)?;
        self.callbacks.pop_front().map(|(_, then)| then)
    }

    fn trim_history(&mut self) {
        let oldest = self.open.iter().map(|open| open.began_at).min().unwrap_or(Sequence::MAX);
        while let Some((sequence, hashes)) = self.history.front()
            && (*sequence <= oldest || self.history_keys > MAX_HISTORY_KEYS)
        {
            self.history_keys -= hashes.len();
            self.forgotten = *sequence;
            self.history.pop_front();
        }
    }
}
