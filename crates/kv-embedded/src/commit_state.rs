//! What is kept in memory about commits: how far each has got, and what open transactions could
//! conflict with. One mutex guards it all, so callers hash and encode before they take it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foldhash::HashSet;
use rutile_kv::{Callback, Key, LockTable};

use crate::Fsync;
use crate::committer::Progress;
use crate::disk::{CommitCount, Encoded};

/// Written conflict keys that are remembered for open transactions, at 8 bytes each. A transaction
/// that outlives them conflicts, unless it has locked all its own conflict keys.
const MAX_HISTORY_KEYS: usize = 4 << 20;

/// Numbers the commits since the store was opened.
pub type Sequence = u64;
/// In key order. `None` deletes.
pub type Writes = Vec<(Key, Option<Bytes>)>;

/// A commit that new transactions see, though it may not be on disk yet.
pub struct Accepted {
    pub sequence: Sequence,
    pub writes: Writes,
}

/// The durable snapshot that readers use, and the last commit in it.
pub struct Published {
    pub sequence: Sequence,
    pub snapshot: fjall::Snapshot,
}

pub struct CommitState {
    /// The last commit to pass its conflict check. Those after `last_accepted` are updating the
    /// cache.
    pub last_numbered: Sequence,
    pub last_accepted: Sequence,
    /// The last commit that has been picked up for writing.
    pub last_taken: Sequence,
    pub last_published: Sequence,
    /// Accepted and not yet published, oldest first.
    pub pending: Vec<Arc<Accepted>>,
    /// The commits after `last_taken`, ready for fjall.
    pub unwritten: Vec<Encoded>,
    /// Some thread is writing commits, or running their callbacks.
    pub is_writing: bool,
    /// When that thread called fjall, until the call returns.
    pub writing_since: Option<Instant>,
    pub progress: Progress,
    pub count: CommitCount,
    /// Bytes accepted since the store was opened.
    pub written_bytes: u64,
    pub fsync: Fsync,
    pub closed: bool,
    pub locks: LockTable,
    /// Each with the commit that must be published before it is called.
    callbacks: VecDeque<(Sequence, Callback)>,
    /// The id of each open transaction, and the last commit that it sees.
    open: Vec<(u64, Sequence)>,
    last_id: u64,
    /// Hashes of the conflict keys written by commits that some transaction does not see.
    history: VecDeque<(Sequence, Vec<u64>)>,
    history_keys: usize,
    /// The last commit that has left the history.
    forgotten: Sequence,
}

impl CommitState {
    pub fn new(count: CommitCount, fsync: Fsync) -> Self {
        Self {
            last_numbered: 0,
            last_accepted: 0,
            last_taken: 0,
            last_published: 0,
            pending: Vec::new(),
            unwritten: Vec::new(),
            is_writing: false,
            writing_since: None,
            progress: Progress::new(count),
            count,
            written_bytes: 0,
            fsync,
            closed: false,
            locks: LockTable::default(),
            callbacks: VecDeque::new(),
            open: Vec::new(),
            last_id: 0,
            history: VecDeque::new(),
            history_keys: 0,
            forgotten: 0,
        }
    }

    pub fn new_transaction_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Keeps the history from now on, for the conflict check of transaction `id`.
    pub fn open(&mut self, id: u64) {
        self.open.push((id, self.last_accepted));
    }

    pub fn close(&mut self, id: u64) {
        self.open.retain(|(other, _)| *other != id);
        self.trim_history();
    }

    /// Whether a commit that transaction `id` does not see has written a key with one of `hashes`.
    pub fn has_changed(&self, id: u64, hashes: &HashSet<u64>) -> bool {
        let Some(&(_, seen)) = self.open.iter().find(|(other, _)| *other == id) else {
            return true;
        };
        let unseen = self.history.iter().rev().take_while(|(sequence, _)| *sequence > seen);
        !hashes.is_empty()
            && (seen < self.forgotten
                || unseen.flat_map(|(_, written)| written).any(|hash| hashes.contains(hash)))
    }

    /// Gives a commit its place in the order. From now on others conflict with it.
    pub fn number(&mut self, written_hashes: Vec<u64>) -> Sequence {
        self.last_numbered += 1;
        self.history_keys += written_hashes.len();
        self.history.push_back((self.last_numbered, written_hashes));
        self.last_numbered
    }

    /// Makes the next commit in the order visible to new transactions.
    pub fn accept(&mut self, accepted: Arc<Accepted>, encoded: Encoded, then: Option<Callback>) {
        debug_assert_eq!(accepted.sequence, self.last_accepted + 1);
        self.last_accepted = accepted.sequence;
        self.written_bytes += encoded.data_bytes() as u64;
        self.callbacks.extend(then.map(|then| (accepted.sequence, then)));
        self.pending.push(accepted);
        self.unwritten.push(encoded);
        self.trim_history();
    }

    /// Queues `then` until all that is accepted now is published, and earlier callbacks have run.
    /// If that is so already it is handed back, for the caller to run.
    pub fn defer(&mut self, then: Callback) -> Option<Callback> {
        if self.pending.is_empty() && !self.is_writing {
            return Some(then);
        }
        self.callbacks.push_back((self.last_accepted, then));
        None
    }

    /// Returns the commits that are no longer pending, to be freed outside the mutex.
    pub fn mark_published(&mut self, sequence: Sequence) -> Vec<Arc<Accepted>> {
        self.last_published = sequence;
        let published = self.pending.partition_point(|accepted| accepted.sequence <= sequence);
        self.pending.drain(..published).collect()
    }

    /// Takes the callbacks whose commits have been published, oldest first.
    pub fn take_due_callbacks(&mut self) -> Vec<Callback> {
        let due = self.callbacks.partition_point(|(awaited, _)| *awaited <= self.last_published);
        self.callbacks.drain(..due).map(|(_, then)| then).collect()
    }

    fn trim_history(&mut self) {
        let seen_by_all =
            self.open.iter().map(|(_, seen)| *seen).fold(self.last_accepted, u64::min);
        while let Some((sequence, hashes)) = self.history.front()
            && (*sequence <= seen_by_all || self.history_keys > MAX_HISTORY_KEYS)
        {
            self.history_keys -= hashes.len();
            self.forgotten = *sequence;
            self.history.pop_front();
        }
    }
}
