//! Which commits get through when the stores' disks are nearly full.
//!
//! A store then keeps its remaining space for the commits that ask for it. Making room takes such
//! commits: those that delete, and the few small ones on which deleting depends.

use std::time::Duration;

use rutile_kv::{Concurrency, Key, Result, Snapshot, Store, Transaction, WriteBatch};

use crate::{Tikv, View};

/// What a commit may store beyond what it deletes, and still count as making room. A deletion also
/// updates the key counts, and may leave an entry in the garbage queue.
const BOOKKEEPING_BYTES: u64 = 256;

/// Whether a batch mostly deletes.
pub fn makes_room(batch: &WriteBatch) -> bool {
    let (mut stored, mut deleted) = (0, 0);
    for (key, value) in &batch.writes {
        match value {
            Some(value) => stored += (key.len() + value.len()) as u64,
            None => deleted += key.len() as u64,
        }
    }
    let freed = deleted.max(batch.freed_bytes);
    let lasting = stored.saturating_sub(batch.transient_bytes);
    let is_all_transient = stored > 0 && lasting == 0;
    is_all_transient || freed > 0 && lasting <= freed.saturating_add(BOOKKEEPING_BYTES)
}

impl Tikv {
    /// The same store, all of whose commits get through on nearly full disks. It is for small
    /// records without which no room could be made, such as a front end's lease.
    pub fn using_reserve(&self) -> impl Store + '_ {
        UsingReserve(self)
    }
}

struct UsingReserve<'a>(&'a Tikv);

impl Store for UsingReserve<'_> {
    fn concurrency(&self) -> Concurrency {
        self.0.concurrency()
    }

    fn timeout(&self) -> Duration {
        self.0.timeout()
    }

    fn snapshot_within(&self, timeout: Duration) -> Result<Box<dyn Snapshot + '_>> {
        self.0.snapshot_within(timeout)
    }

    fn pinned_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        self.0.pinned_snapshot()
    }

    fn begin_within(
        &self,
        locks: &[Key],
        lock_wait: Duration,
        timeout: Duration,
    ) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(View { may_use_reserve: true, ..self.0.open(locks, lock_wait, timeout)? }))
    }
}
