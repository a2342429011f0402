//! A store in memory for tests, with faults on demand.
//!
//! It keeps every version of every record, and counts a commit as durable once it is applied.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard, ReentrantMutex};

use crate::{
    Callback, Clock, CommitError, Concurrency, Error, Key, LockTable, Record, Result, Snapshot,
    Store, Transaction, WriteBatch,
};

/// What happens to a commit in place of its usual outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Conflict,
    /// Refused as [`Error::Unavailable`].
    Refused,
    /// The outcome is reported as unknown. A commit that conflicts is not applied in any case.
    Unknown {
        applied: bool,
    },
}

pub struct Memory {
    clock: Clock,
    round_trip_micros: u64,
    is_partitioned: bool,
    state: Mutex<State>,
    unlocked: Condvar,
    /// Held from a commit's conflict check to the end of its callback, to keep callbacks in order.
    commit_order: ReentrantMutex<()>,
}

#[derive(Default)]
struct State {
    /// Each record's versions, oldest first, with the numbers of the commits that wrote them.
    records: BTreeMap<Key, Vec<(u64, Option<Bytes>)>>,
    commits: u64,
    last_id: u64,
    locks: LockTable,
    faults: VecDeque<Fault>,
    is_unavailable: bool,
}

impl Memory {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            round_trip_micros: 0,
            is_partitioned: false,
            state: Mutex::default(),
            unlocked: Condvar::new(),
            commit_order: ReentrantMutex::new(()),
        }
    }

    /// Has snapshots claim this cost for a call, as a remote store's do. No call gets slower.
    pub fn with_round_trip_micros(self, round_trip_micros: u64) -> Self {
        Self { round_trip_micros, ..self }
    }

    /// Has snapshots claim that the store is divided into regions.
    pub fn partitioned(self) -> Self {
        Self { is_partitioned: true, ..self }
    }

    /// Queues a fault. Each commit takes the oldest one.
    pub fn inject(&self, fault: Fault) {
        self.state.lock().faults.push_back(fault);
    }

    /// While it is set, snapshots, reads and commits fail as [`Error::Unavailable`].
    pub fn set_unavailable(&self, is_unavailable: bool) {
        self.state.lock().is_unavailable = is_unavailable;
    }

    /// How many commits have been applied.
    pub fn commits(&self) -> u64 {
        self.state.lock().commits
    }

    fn available_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.is_unavailable { Err(unavailable()) } else { Ok(state) }
    }

    fn view(&self, locks: &[Key], lock_wait: Duration) -> Result<View<'_>> {
        let locks: Arc<[Key]> = locks.into();
        let mut state = self.available_state()?;
        state.last_id += 1;
        let id = state.last_id;
        if !locks.is_empty() {
            state.locks.request(id, Arc::clone(&locks));
            self.unlocked.wait_while_for(&mut state, |state| !state.locks.try_grant(id), lock_wait);
            if !state.locks.try_grant(id) {
                state.locks.release(id);
                self.unlocked.notify_all();
                return Err(Error::Unavailable("another transaction has locked a record".into()));
            }
        }
        Ok(View { store: self, id, version: state.commits, now: self.clock.now() })
    }
}

fn unavailable() -> Error {
    Error::Unavailable("the store is unavailable".into())
}

impl Store for Memory {
    fn concurrency(&self) -> Concurrency {
        Concurrency { eager_readers: 4, eager_writers: 1, max_writers: 4, group_micros: 1000 }
    }

    fn snapshot_within(&self, _: Duration) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(self.view(&[], Duration::ZERO)?))
    }

    fn begin_within(
        &self,
        locks: &[Key],
        lock_wait: Duration,
        _: Duration,
    ) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(self.view(locks, lock_wait)?))
    }

    /// It takes the newest snapshot for the oldest, so a test must have no other open.
    fn are_in_oldest_snapshot(&self, keys: &[Key]) -> Result<Vec<bool>> {
        Ok(self.snapshot()?.get_many(keys)?.iter().map(Option::is_some).collect())
    }

    fn purge(&self, start: &[u8], end: &[u8]) -> Result<()> {
        self.available_state()?.records.retain(|key, _| !(start..end).contains(&&key[..]));
        Ok(())
    }

    fn when_durable(&self, then: Callback) {
        let _in_order = self.commit_order.lock();
        then();
    }
}

struct View<'a> {
    store: &'a Memory,
    id: u64,
    version: u64,
    now: Duration,
}

impl View<'_> {
    fn visible(&self, versions: &[(u64, Option<Bytes>)]) -> Option<Bytes> {
        versions.iter().rfind(|(commit, _)| *commit <= self.version)?.1.clone()
    }

    fn conflicts(&self, state: &State, batch: &WriteBatch) -> bool {
        let last_write = |key: &Key| Some(state.records.get(key)?.last()?.0);
        batch.conflict_keys().any(|key| last_write(key) > Some(self.version))
            || state.locks.is_any_locked(self.id, batch.claimed_keys())
    }
}

impl Snapshot for View<'_> {
    fn now_ms(&self) -> u64 {
        self.now.as_millis() as u64
    }

    fn shared_time(&self) -> Duration {
        self.store.clock.now()
    }

    fn version(&self) -> Option<u64> {
        Some(self.version)
    }

    fn timestamp(&self) -> Option<u64> {
        Some(self.version)
    }

    fn round_trip_micros(&self) -> u64 {
        self.store.round_trip_micros
    }

    fn is_partitioned(&self) -> bool {
        self.store.is_partitioned
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let state = self.store.available_state()?;
        Ok(state.records.get(key).and_then(|versions| self.visible(versions)))
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        let state = self.store.available_state()?;
        let range = (Bound::Included(start), Bound::Excluded(end.max(start)));
        let records = state.records.range::<[u8], _>(range);
        let present = records.filter_map(|(key, all)| Some((key.clone(), self.visible(all)?)));
        Ok(present.take(limit).collect())
    }
}

impl Transaction for View<'_> {
    fn commit(self: Box<Self>, batch: WriteBatch) -> std::result::Result<(), CommitError> {
        batch.check_sizes()?;
        let unknown = || CommitError::Unknown("the reply was lost".into());
        let _in_order = self.store.commit_order.lock();
        let mut state = self.store.available_state()?;
        let fault = state.faults.pop_front();
        match fault {
            Some(Fault::Conflict) => return Err(CommitError::Conflict),
            Some(Fault::Refused) => return Err(unavailable().into()),
            Some(Fault::Unknown { applied: false }) => return Err(unknown()),
            Some(Fault::Unknown { applied: true }) | None => {}
        }
        if self.conflicts(&state, &batch) {
            return Err(if fault.is_some() { unknown() } else { CommitError::Conflict });
        }
        state.commits += 1;
        let commit = state.commits;
        for key in batch.read_set.into_iter().filter(|_| batch.locks_read_set) {
            let versions = state.records.entry(key).or_default();
            versions.push((commit, versions.last().and_then(|(_, value)| value.clone())));
        }
        for (key, value) in batch.writes {
            state.records.entry(key).or_default().push((commit, value));
        }
        drop(state);
        if fault.is_some() {
            return Err(unknown());
        }
        if let Some(then) = batch.on_durable {
            then();
        }
        Ok(())
    }
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        if self.store.state.lock().locks.release(self.id) {
            self.store.unlocked.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_contract() {
        for (name, check) in crate::conformance::CHECKS {
            println!("{name}");
            check(&Memory::new(Clock::system()));
        }
    }
}
