//! Snapshots and transactions of the embedded store.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::ledger::{Accepted, Published, Sequence};
use super::{Shared, committer};
use crate::{Batch, CommitError, Error, Key, Record, Result, Snapshot, Transaction};

/// The published snapshot, and for a transaction the accepted commits on top of it.
pub struct View<'a> {
    shared: &'a Shared,
    base: Arc<Published>,
    /// Oldest first.
    pending: Vec<Arc<Accepted>>,
    now_ms: u64,
    may_block: bool,
}

impl<'a> View<'a> {
    pub fn published(shared: &'a Shared, may_block: bool) -> Self {
        let base = Arc::clone(&shared.ledger.lock().published);
        Self { shared, base, pending: Vec::new(), now_ms: shared.clock.now_ms(), may_block }
    }

    fn sequence(&self) -> Sequence {
        self.pending.last().map_or(self.base.sequence, |accepted| accepted.sequence)
    }
}

impl Snapshot for View<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if let Some(value) = self.shared.cache.get(key, self.sequence()) {
            return Ok(value);
        }
        if !self.may_block {
            return Err(Error::NotCached);
        }
        for accepted in self.pending.iter().rev() {
            if let Ok(index) = accepted.writes.binary_search_by(|(other, _)| other[..].cmp(key)) {
                return Ok(accepted.writes[index].1.clone());
            }
        }
        let value = self.shared.disk.get(&self.base.snapshot, key)?;
        self.shared.cache.fill(key, &value, self.sequence());
        Ok(value)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        if !self.may_block {
            return Err(Error::NotCached);
        }
        let mut records: Box<dyn Iterator<Item = Result<Record>>> =
            Box::new(self.shared.disk.range(&self.base.snapshot, start, end));
        for accepted in &self.pending {
            let from = accepted.writes.partition_point(|(key, _)| key[..] < *start);
            let in_range = accepted.writes[from..].iter().take_while(|(key, _)| key[..] < *end);
            records = Box::new(crate::overlay(records, in_range.map(|(key, value)| (key, value))));
        }
        records.take(limit).collect()
    }
}

pub struct Writer<'a> {
    view: View<'a>,
    id: u64,
    began: Instant,
}

impl<'a> Writer<'a> {
    pub fn begin(shared: &'a Shared, hold: &[Key]) -> Self {
        let mut ledger = shared.ledger.lock();
        // A commit that has passed its check has not seen these holds, so it must finish first.
        shared.progress.wait_while(&mut ledger, |ledger| {
            !hold.is_empty() && (ledger.accepting || ledger.is_any_held(hold))
        });
        let (base, pending) = (Arc::clone(&ledger.published), ledger.pending.clone());
        let view = View { shared, base, pending, now_ms: shared.clock.now_ms(), may_block: true };
        Self { view, id: ledger.open(hold), began: Instant::now() }
    }
}

impl Snapshot for Writer<'_> {
    fn now_ms(&self) -> u64 {
        self.view.now_ms
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.view.get(key)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        self.view.scan(start, end, limit)
    }
}

impl Transaction for Writer<'_> {
    fn commit(self: Box<Self>, batch: Batch) -> std::result::Result<(), CommitError> {
        batch.check_sizes()?;
        let shared = self.view.shared;
        let mut ledger = shared.ledger.lock();
        shared.progress.wait_while(&mut ledger, |ledger| ledger.accepting);
        if ledger.conflicts(self.id, &batch) {
            return Err(CommitError::Conflict);
        }
        let sequence = ledger.last_accepted + 1;
        ledger.accepting = true;
        // Readers need the ledger, so they are not made to wait for a large batch.
        MutexGuard::unlocked(&mut ledger, || {
            batch.writes.iter().for_each(|(key, value)| shared.cache.write(key, value, sequence));
        });
        ledger.accepting = false;
        ledger.close(self.id);
        ledger.accept(batch);
        shared.progress.notify_all();
        committer::submit(shared, &mut ledger, sequence, self.began.elapsed());
        Ok(())
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        let shared = self.view.shared;
        if shared.ledger.lock().close(self.id) {
            shared.progress.notify_all();
        }
    }
}
