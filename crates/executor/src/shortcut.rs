//! Doing a lane's work on a socket's thread, for as long as such work has been quick.
//!
//! Waking a lane, and being woken by it, costs more than a small group or a read of a file that the
//! operating system has cached. Where the disk is slow or the groups are large, lanes take over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_store::{Error, Record, Result, Snapshot};
use rutile_types::Txn;

use crate::group::{Attempt, Budget};
use crate::slice::Slice;
use crate::{Engine, lane};

/// Beyond this, running a group while the sockets are read gains more than the waking costs.
pub const QUICK_GROUP: Duration = Duration::from_micros(1500);
/// For each unit of work. It lies between reading a cached file and reading an SSD.
pub const QUICK_READ: Duration = Duration::from_micros(70);
/// How often a gathering connection lets the others go first, while that brings in more slices.
const GATHERING_ROUNDS: usize = 4;

/// Leaves scans to the lanes, since no budget bounds the deleted records that one steps over.
struct PointReads<'a>(&'a dyn Snapshot);

impl Snapshot for PointReads<'_> {
    fn now_ms(&self) -> u64 {
        self.0.now_ms()
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.0.get(key)
    }

    fn scan(&self, _: &[u8], _: &[u8], _: usize) -> Result<Vec<Record>> {
        Err(Error::NotCached)
    }
}

impl Engine {
    /// The first connection to arrive lets all others that are ready join, and runs the group.
    pub(crate) async fn write(self: &Arc<Self>, mut slice: Box<Slice>) -> Box<Slice> {
        let was_cold = self.warm(&mut slice).await;
        let may_gather = slice.may_wait_for_disk && !was_cold && self.group_pace.is_quick();
        let keys = slice.key_ids(&self.layout);
        let (returned, gathering) = self.writers.join(slice, keys, may_gather);
        if let Some(mut gathering) = gathering {
            let mut gathered = 1;
            for _ in 0..GATHERING_ROUNDS {
                tokio::task::yield_now().await;
                if std::mem::replace(&mut gathered, gathering.len()) == gathered {
                    break;
                }
            }
            if let Some(mut group) = gathering.take() {
                group.is_shortcut = true;
                lane::run_writes(self, group);
            }
        }
        returned.await
    }

    /// Reads on the caller's thread, and returns whether that got anywhere.
    pub(crate) fn read_here(&self, slice: &mut Box<Slice>) -> bool {
        let Some(cached) = self.store.cached_snapshot().filter(|_| slice.is_unescalated()) else {
            return false;
        };
        self.read_over(&*cached, Budget::SOCKET_THREAD, slice);
        let has_missed =
            slice.progress.units == 0 && slice.progress.escalation == Default::default();
        if has_missed
            && self.read_pace.is_quick()
            && let Ok(snapshot) = self.store.snapshot()
        {
            let start = Instant::now();
            let work = self.block_briefly(slice.may_wait_for_disk, || {
                self.read_over(&PointReads(&*snapshot), Budget::SOCKET_THREAD_COLD, slice)
            });
            self.note_read(start, work);
        }
        slice.progress.escalation.alone = false;
        slice.progress.units > 0 || slice.progress.escalation.write
    }

    /// Returns the work done.
    fn read_over(&self, snapshot: &dyn Snapshot, budget: Budget, slice: &mut Box<Slice>) -> u64 {
        let Ok(mut txn) = Txn::new(snapshot, self.layout, None, None) else { return 0 };
        if let Ok(wanted) = self.host.wanted_events(&mut txn) {
            let mut attempt = Attempt { host: &*self.host, budget, wanted, server: None };
            if attempt.run(&mut txn, std::slice::from_mut(slice)).is_err() {
                slice.rewind();
            }
        }
        txn.work()
    }

    pub(crate) fn block_briefly<T>(&self, may_wait_for_disk: bool, work: impl FnOnce() -> T) -> T {
        if may_wait_for_disk { work() } else { self.lookout.cover(work) }
    }

    pub(crate) fn note_read(&self, start: Instant, work: u64) {
        self.read_pace.record(start.elapsed() / work.clamp(1, u32::MAX.into()) as u32);
    }
}
