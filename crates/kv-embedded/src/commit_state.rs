//! What is kept in memory about commits: how far each has got, and what open transactions could
//! conflict with. One mutex guards it all, so callers hash and encode before they take it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashSet;
use rutile_kv::{Callback, LockTable};

use crate::layers::{Layers, ReadPoint};
use crate::log::Frame;
use crate::{Fsync, Sequence};

/// Written conflict keys that are remembered for open transactions, at 8 bytes each. A transaction
/// that outlives them conflicts, unless it has locked all its own conflict keys.
const MAX_HISTORY_KEYS: usize = 4 << 20;

pub struct CommitState {
    /// The last commit to pass its conflict check. Those after `last_accepted` are updating the
    /// memtable.
    pub last_numbered: Sequence,
    pub last_accepted: Sequence,
    /// The last commit that has been picked up for writing.
    pub last_taken: Sequence,
    pub last_published: Sequence,
    /// The commits after `last_taken`.
    pub unwritten: Vec<Frame>,
    /// Some thread is writing commits, or running their callbacks.
    pub is_writing: bool,
    /// A moving average of the time that writing and syncing takes.
    pub write_time: Duration,
    /// Bytes accepted since the store was opened.
    pub logged_bytes: u64,
    pub fsync: Fsync,
    pub closed: bool,
    /// A write or a sync has failed, so nothing more is published.
    pub has_failed: bool,
    /// Little has been written lately.
    pub is_quiet: bool,
    /// What the next commit goes into.
    pub layers: Arc<Layers>,
    /// Earlier layers, which views may still be using.
    pub retired_layers: Vec<Arc<Layers>>,
    /// Why the last checkpoint failed, if it did.
    pub checkpoint_error: Option<String>,
    pub checkpoint_is_wanted: bool,
    /// A checkpoint and then a full merge have been asked for.
    pub reclaim_wanted: bool,
    pub full_merge_wanted: bool,
    /// Some merge is under way.
    pub is_compacting: bool,
    pub locks: LockTable,
    /// Each with the commit that must be published before it is called.
    callbacks: VecDeque<(Sequence, Callback)>,
    /// Points that were published earlier, and that readers had then.
    read_points: Vec<(Sequence, Weak<ReadPoint>)>,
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
    /// `last` is the last commit in `layers`.
    pub fn new(last: Sequence, layers: Arc<Layers>, fsync: Fsync) -> Self {
        Self {
            last_numbered: last,
            last_accepted: last,
            last_taken: last,
            last_published: last,
            unwritten: Vec::new(),
            is_writing: false,
            write_time: Duration::ZERO,
            logged_bytes: 0,
            fsync,
            closed: false,
            has_failed: false,
            is_quiet: false,
            layers,
            retired_layers: Vec::new(),
            checkpoint_error: None,
            checkpoint_is_wanted: false,
            reclaim_wanted: false,
            full_merge_wanted: false,
            is_compacting: false,
            read_points: Vec::new(),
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
    pub fn open_transaction(&mut self, id: u64) {
        self.open.push((id, self.last_accepted));
    }

    pub fn close_transaction(&mut self, id: u64) {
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
    pub fn assign_number(&mut self, written_hashes: Vec<u64>) -> Sequence {
        self.last_numbered += 1;
        self.history_keys += written_hashes.len();
        self.history.push_back((self.last_numbered, written_hashes));
        self.last_numbered
    }

    /// Makes the next commit in the order visible to new transactions.
    pub fn accept(&mut self, frame: Frame, then: Option<Callback>) {
        debug_assert_eq!(frame.sequence, self.last_accepted + 1);
        self.last_accepted = frame.sequence;
        self.logged_bytes += frame.encoded_bytes() as u64;
        self.callbacks.extend(then.map(|then| (frame.sequence, then)));
        self.unwritten.push(frame);
        self.trim_history();
    }

    /// Queues `then` until all that is accepted now is published, and earlier callbacks have run.
    /// If that is so already it is handed back, for the caller to run.
    pub fn defer(&mut self, then: Callback) -> Option<Callback> {
        if self.has_failed {
            return None;
        }
        if self.last_published == self.last_accepted && !self.is_writing {
            return Some(then);
        }
        self.callbacks.push_back((self.last_accepted, then));
        None
    }

    /// `replaced` is the point that was published before.
    pub fn mark_published(&mut self, sequence: Sequence, replaced: &Arc<ReadPoint>) {
        self.last_published = sequence;
        self.read_points.retain(|(_, point)| point.strong_count() > 0);
        if Arc::strong_count(replaced) > 1 {
            self.read_points.push((replaced.sequence, Arc::downgrade(replaced)));
        }
    }

    /// The oldest commit as of which any view, now or later, may read the active memtable. Views
    /// from before its start see nothing in it, so a slow reader keeps no old versions in later ones.
    pub fn oldest_view(&self) -> Sequence {
        let start = self.layers.active.start;
        let readers = self.read_points.iter().map(|(sequence, _)| *sequence);
        let views = readers.chain(self.open.iter().map(|(_, seen)| *seen));
        views.filter(|seen| *seen > start).fold(self.last_published.max(start), u64::min)
    }

    /// Takes the callbacks whose commits have been published, oldest first. After a failure it drops
    /// them all uncalled, which ends the wait of whoever is waiting for one.
    pub fn take_due_callbacks(&mut self) -> Vec<Callback> {
        if self.has_failed {
            self.callbacks.clear();
        }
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
