//! Transactions: taking locks, checking for conflicts, and accepting a commit.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arc_swap::Guard;
use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::MutexGuard;
use rutile_kv::{
    Callback, CommitError, Error, Key, Record, Result, Snapshot, Transaction, WriteBatch,
};

use crate::commit_state::CommitState;
use crate::large_commit::{self, LargeCommit};
use crate::layers::{Layers, ReadPoint};
use crate::log::changes::{Body, CHANGE_OVERHEAD_BYTES};
use crate::log::{Frame, replay_cost};
use crate::view::{Kind, View};
use crate::{Sequence, Shared, checkpoint, committer, compaction};

/// In key order. `None` deletes.
pub type Writes = Vec<(Key, Option<Bytes>)>;

pub struct EmbeddedTransaction<'a> {
    view: View<'a>,
    registration: Registration<'a>,
    began: Instant,
}

/// A transaction's entries in the commit state, which are removed when it is dropped.
pub struct Registration<'a> {
    pub shared: &'a Shared,
    pub id: u64,
    /// In key order.
    locks: Option<Arc<[Key]>>,
    has_ended: bool,
}

impl Registration<'_> {
    /// Hashes of the batch's conflict keys that others may have written: those that are not locked.
    pub fn unlocked_hashes(&self, batch: &WriteBatch) -> HashSet<u64> {
        let locks = self.locks.as_deref().unwrap_or_default();
        let mut hashes = HashSet::default();
        hashes.reserve(batch.conflict_keys().count());
        let unlocked = batch.conflict_keys().filter(|key| locks.binary_search(key).is_err());
        hashes.extend(unlocked.map(|key| self.shared.hasher.hash_one(key)));
        hashes
    }

    pub fn end(&mut self, state: &mut CommitState) {
        self.has_ended = true;
        state.close_transaction(self.id);
        if state.locks.release(self.id) {
            self.shared.unlocked.notify_all();
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.end(&mut self.shared.state.lock());
        }
    }
}

impl<'a> EmbeddedTransaction<'a> {
    pub fn begin(shared: &'a Shared, locks: &[Key], lock_wait: Duration) -> Result<Self> {
        let locks = (!locks.is_empty()).then(|| Arc::<[Key]>::from(locks));
        let mut state = shared.state.lock();
        let id = state.new_transaction_id();
        let mut registration = Registration { shared, id, locks, has_ended: false };
        if let Some(locks) = &registration.locks {
            state.locks.request(id, Arc::clone(locks));
            shared.unlocked.wait_while_for(&mut state, |s| !s.locks.try_grant(id), lock_wait);
            if !state.locks.try_grant(id) {
                registration.end(&mut state);
                return Err(Error::Unavailable("another transaction has locked a record".into()));
            }
            // Commits that passed their check before the grant may write the locked records, so the
            // snapshot must include them.
            let numbered = state.last_numbered;
            shared.accepted.wait_while(&mut state, |state| state.last_accepted < numbered);
        }
        state.open_transaction(id);
        let point = ReadPoint { sequence: state.last_accepted, layers: Arc::clone(&state.layers) };
        drop(state);
        let view = View::new(shared, Guard::from_inner(Arc::new(point)), Kind::Ordinary);
        Ok(Self { view, registration, began: Instant::now() })
    }

    /// Gives up the snapshot, which keeps old data in memory.
    pub fn into_registration(self) -> Registration<'a> {
        self.registration
    }
}

impl Snapshot for EmbeddedTransaction<'_> {
    fn now_ms(&self) -> u64 {
        self.view.now_ms()
    }

    fn shared_time(&self) -> Duration {
        self.view.shared_time()
    }

    fn timestamp(&self) -> Option<u64> {
        self.view.timestamp()
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.view.get(key)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        self.view.scan(start, end, limit)
    }
}

impl Transaction for EmbeddedTransaction<'_> {
    fn commit(self: Box<Self>, batch: WriteBatch) -> std::result::Result<(), CommitError> {
        batch.check_sizes()?;
        let run_time = self.began.elapsed();
        let mut registration = self.into_registration();
        let (shared, id) = (registration.shared, registration.id);
        if shared.log.is_none() {
            return Err(Error::Failed("the store is open only for reading".into()).into());
        }
        if large_commit::is_large(&batch) {
            return LargeCommit::start(registration, batch)?.finish();
        }
        let hashes = registration.unlocked_hashes(&batch);
        let prepared = Prepared::new(shared, batch);

        let mut state = shared.state.lock();
        let room = checkpoint::wait_for_room(shared, &mut state);
        let claimed = prepared.writes.iter().map(|(key, _)| key).chain(&prepared.locked_reads);
        let conflicts = state.has_changed(id, &hashes) || state.locks.is_any_locked(id, claimed);
        registration.end(&mut state);
        if conflicts {
            return Err(CommitError::Conflict);
        }
        room?;
        prepared.apply(shared, state, run_time)
    }
}

/// A batch whose keys have been hashed, which writers do side by side.
pub struct Prepared {
    writes: Writes,
    /// The read set, if that counts as written.
    locked_reads: Vec<Key>,
    /// Of the conflict keys that it writes, or has count as written.
    written_hashes: Vec<u64>,
    freed_bytes: u64,
    on_durable: Option<Callback>,
    has_more_work: bool,
}

impl Prepared {
    pub fn new(shared: &Shared, batch: WriteBatch) -> Self {
        let keys = batch.claimed_keys();
        let keys = keys.filter(|key| key.first() != batch.conflict_exempt_tag.as_ref());
        let written_hashes = keys.map(|key| shared.hasher.hash_one(key)).collect();
        let WriteBatch { writes, read_set, freed_bytes, on_durable, has_more_work, .. } = batch;
        let locked_reads = if batch.locks_read_set { read_set } else { Vec::new() };
        Self { writes, locked_reads, written_hashes, freed_bytes, on_durable, has_more_work }
    }

    /// Commits a batch that is known not to conflict. `run_time` is how long its transaction ran.
    pub fn apply(
        mut self,
        shared: &Shared,
        mut state: MutexGuard<CommitState>,
        run_time: Duration,
    ) -> std::result::Result<(), CommitError> {
        let sequence = state.assign_number(std::mem::take(&mut self.written_hashes));
        let (layers, oldest_view) = (Arc::clone(&state.layers), state.oldest_view());
        // Commits that are here together share no record, or one of them would have conflicted.
        // No view uses their versions before they are accepted.
        let frame = MutexGuard::unlocked(&mut state, || {
            self.apply_in_memory(shared, &layers, sequence, oldest_view)
        });
        drop(layers);
        let delay = compaction::delay(state.layers.runs.len(), frame.encoded_bytes());
        let overlaps =
            self.has_more_work || committer::is_worth_overlapping(&state, &frame, run_time);
        committer::submit(shared, &mut state, frame, self.on_durable, overlaps);
        if state.has_failed {
            return Err(CommitError::Unknown("the log cannot be written".into()));
        }
        drop(state);
        std::thread::sleep(delay);
        Ok(())
    }

    /// Puts the writes into the memtable, and returns them as the log has them.
    fn apply_in_memory(
        &mut self,
        shared: &Shared,
        Layers { active: memtable, frozen, .. }: &Layers,
        sequence: Sequence,
        oldest_view: Sequence,
    ) -> Frame {
        let size = |(key, value): &(Key, Option<Bytes>)| {
            CHANGE_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len)
        };
        let mut body = Body::with_capacity(self.writes.iter().map(size).sum());
        let mut update = memtable.begin_update(sequence, oldest_view);
        let (mut cost, mut deletions, mut stored_deletions) = (0, 0, 0);
        for (key, value) in self.writes.drain(..) {
            let is_absent_below = || {
                let frozen = frozen.as_ref();
                let changed = frozen.and_then(|it| it.read(&key, sequence, |_, old| old.is_none()));
                changed.unwrap_or_else(|| shared.cache.knows_absent(&key))
            };
            let is_deletion = value.is_none();
            cost += replay_cost(value.as_deref());
            let may_be_stored =
                update.put(&key, value, is_absent_below, |new, old| body.add(&key, new, old));
            deletions += u64::from(is_deletion);
            stored_deletions += u64::from(is_deletion && may_be_stored);
        }
        // What is deleted before it has reached a table frees nothing there.
        let freed_bytes = self.freed_bytes.saturating_mul(stored_deletions) / deletions.max(1);
        let frame = Frame::new(sequence, body.finish(freed_bytes));
        memtable.totals.log_bytes.fetch_add(cost + frame.encoded_bytes() as u64, Relaxed);
        memtable.totals.freed_bytes.fetch_add(freed_bytes, Relaxed);
        frame
    }
}
