//! Transactions: taking locks, checking for conflicts, and accepting a commit.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::MutexGuard;
use rutile_kv::{
    Callback, CommitError, Error, Key, Record, Result, Snapshot, Transaction, WriteBatch,
};

use crate::commit_state::{Accepted, CommitState, Writes};
use crate::disk::Encoded;
use crate::large_commit::{self, LargeCommit};
use crate::view::View;
use crate::{Shared, committer};

pub struct Writer<'a> {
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
        state.close(self.id);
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

impl<'a> Writer<'a> {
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
        state.open(id);
        let (base, pending) = (shared.published.load(), state.pending.clone());
        drop(state);
        let view = View::with_pending(shared, base, pending);
        Ok(Self { view, registration, began: Instant::now() })
    }

    /// Gives up the snapshot, which keeps old data in memory.
    pub fn into_registration(self) -> Registration<'a> {
        self.registration
    }
}

impl Snapshot for Writer<'_> {
    fn now_ms(&self) -> u64 {
        self.view.now_ms()
    }

    fn shared_time(&self) -> Duration {
        self.view.shared_time()
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.view.get(key)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        self.view.scan(start, end, limit)
    }
}

impl Transaction for Writer<'_> {
    fn commit(self: Box<Self>, batch: WriteBatch) -> std::result::Result<(), CommitError> {
        batch.check_sizes()?;
        let run_time = self.began.elapsed();
        let mut registration = self.into_registration();
        if large_commit::is_large(&batch) {
            LargeCommit::start(registration, batch)?.finish();
            return Ok(());
        }
        let (shared, id) = (registration.shared, registration.id);
        let hashes = registration.unlocked_hashes(&batch);
        let prepared = Prepared::new(shared, batch);

        let mut state = shared.state.lock();
        let conflicts = state.has_changed(id, &hashes)
            || state.locks.is_any_locked(id, prepared.writes.iter().map(|(key, _)| key));
        registration.end(&mut state);
        if conflicts {
            return Err(CommitError::Conflict);
        }
        prepared.apply(shared, state, run_time);
        Ok(())
    }
}

/// A batch with all the work done that needs no mutex, so that writers do it side by side.
pub struct Prepared {
    writes: Writes,
    encoded: Encoded,
    /// Of the conflict keys that it writes.
    written_hashes: Vec<u64>,
    freed_bytes: u64,
    on_durable: Option<Callback>,
}

impl Prepared {
    pub fn new(shared: &Shared, batch: WriteBatch) -> Self {
        let WriteBatch { writes, covered, freed_bytes, on_durable, .. } = batch;
        let keys = writes.iter().map(|(key, _)| key).filter(|key| key.first() != covered.as_ref());
        let written_hashes = keys.map(|key| shared.hasher.hash_one(key)).collect();
        Self { encoded: Encoded::new(&writes), writes, written_hashes, freed_bytes, on_durable }
    }

    /// Commits a batch that is known not to conflict. `run_time` is how long its transaction ran.
    pub fn apply(self, shared: &Shared, mut state: MutexGuard<CommitState>, run_time: Duration) {
        let sequence = state.number(self.written_hashes);
        // Commits that are here together share no record, or one of them would have conflicted.
        // No view uses their cache entries before they are accepted.
        let accepted = MutexGuard::unlocked(&mut state, || {
            self.writes.iter().for_each(|(key, value)| shared.cache.write(key, value, sequence));
            Arc::new(Accepted { sequence, writes: self.writes })
        });
        shared.accepted.wait_while(&mut state, |state| state.last_accepted + 1 < sequence);
        state.count.freed_bytes += self.freed_bytes;
        state.accept(accepted, self.encoded, self.on_durable);
        shared.accepted.notify_all();
        committer::submit(shared, &mut state, sequence, run_time);
    }
}
