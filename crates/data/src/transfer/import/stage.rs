//! An import's lease on the staged databases, and its commits to them.
//!
//! These transactions go straight to the store: they share no key with any client, and each reads
//! through a Bloom filter of what the import has written.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rutile_kv::{CommitError, Key, Snapshot, Store, WriteBatch};
use rutile_txn::retry::{self, Failure, Retryable};

use crate::encoding::layout::Layout;
use crate::keyspace::caches::Caches;
use crate::keyspace::staging;
use crate::keyspace::txn::Txn;
use crate::transfer::bloom::{FilteredSnapshot, WrittenKeys};
use crate::transfer::{Result, TransferError};

/// Well within the lease on the staged databases.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(30);
/// The counters record of node 0's last worker, which is the least used. Sharing it costs a conflict
/// now and then.
const COUNTERS: u32 = 63;

/// An import's hold on the staged databases, and its way to commit to them.
pub(super) struct Stage<'s> {
    pub store: &'s dyn Store,
    layout: Layout,
    caches: Arc<Caches>,
    pub token: u64,
    /// `Some` for as long as the staged databases are this import's to clear.
    pub filter: Option<WrittenKeys>,
}

impl<'s> Stage<'s> {
    pub(super) fn new(store: &'s dyn Store, layout: Layout, token: u64) -> Self {
        Self { store, layout, caches: Arc::default(), token, filter: None }
    }

    /// Renews the lease from another thread while `work` runs.
    pub(super) fn hold_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (mut stage, token) = (Self::new(self.store, self.layout, self.token), self.token);
        let (working, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // Dropping this ends the thread, also after a panic.
            let _working = working;
            scope.spawn(move || {
                while done.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    // If the lease is lost, the import's next commit says so.
                    let _ = stage.commit(false, |txn| renew_lease(txn, token));
                }
            });
            work()
        })
    }

    /// With `filters`, reads go through the Bloom filter, so `work` may look only at staged keys.
    pub(super) fn commit(
        &mut self,
        filters: bool,
        work: impl FnMut(&mut Txn) -> Result<()>,
    ) -> Result<()> {
        let store = self.store;
        let mut commit = Commit { stage: self, filters, work, has_batch: false };
        match retry::run(store, Vec::new(), &mut commit) {
            Ok(_) => Ok(()),
            Err(Failure::Refused(fault)) if !commit.has_batch => Err(fault),
            Err(Failure::Refused(fault) | Failure::LockTimeout(fault)) => {
                Err(TransferError::Interrupted(fault.to_string()))
            }
            Err(Failure::Unknown(cause)) => {
                Err(TransferError::Interrupted(CommitError::Unknown(cause).to_string()))
            }
        }
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        let (token, Some(_)) = (self.token, self.filter.take()) else { return };
        let clear = |txn: &mut Txn| match staging::is_held_by(txn, token)? {
            true => Ok(staging::clear(txn)?),
            false => Ok(()),
        };
        if let Err(error) = self.commit(false, clear) {
            tracing::warn!("leaving an unfinished import for the sweeper to find: {error}");
        }
    }
}

/// One of an import's transactions.
struct Commit<'c, 's, F> {
    stage: &'c mut Stage<'s>,
    filters: bool,
    work: F,
    /// The latest attempt has run to its end, so a failure is the store's.
    has_batch: bool,
}

impl<F: FnMut(&mut Txn) -> Result<()>> Retryable for Commit<'_, '_, F> {
    type Error = TransferError;

    fn attempt(&mut self, snapshot: &dyn Snapshot) -> Result<Option<WriteBatch>> {
        self.has_batch = false;
        let Stage { layout, caches, filter, .. } = &mut *self.stage;
        let snapshot = FilteredSnapshot(snapshot, filter.as_ref().filter(|_| self.filters));
        let mut txn =
            Txn::with_caches(&snapshot, *layout, Some(COUNTERS), caches, std::iter::empty())?;
        (self.work)(&mut txn)?;
        let batch = txn.finish()?;
        if let (Some(filter), Some(batch)) = (filter, &batch) {
            filter.note(batch);
        }
        self.has_batch = true;
        Ok(batch)
    }

    fn locks_against_all_writers(&self) -> Vec<Key> {
        self.stage.caches.locks_against_all_writers()
    }

    fn is_conflict_exempt(&self, record: &[u8]) -> bool {
        Layout::is_conflict_exempt(record)
    }
}

pub(super) fn check_holder(txn: &mut Txn, token: u64) -> Result<()> {
    match staging::is_held_by(txn, token)? {
        true => Ok(()),
        false => {
            Err(TransferError::Interrupted("another import has begun, or this one stalled".into()))
        }
    }
}

pub(super) fn renew_lease(txn: &mut Txn, token: u64) -> Result<()> {
    check_holder(txn, token)?;
    Ok(staging::renew_lease(txn, token)?)
}
