//! Reading a batch's keys into the store's cache before it joins a writing group.
//!
//! Every write looks its key up first. A disk serves many reads at once, but the few writers would
//! wait for them one at a time, and with them everyone else in their groups. What the operating system
//! has in memory is read on the connection's task, and the rest on another thread.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rutile_kv::Key;

use super::Executor;
use super::batch::ClientBatch;

/// Prefetching more keys would risk pushing the first keys out of the cache again. The writer reads the rest.
const MAX_KEYS: usize = 4096;
/// A read counts as quick below this, which lies between reading a file that the operating system has cached, and reading an SSD.
const QUICK_READ_NANOS: u64 = 70_000;
/// While reads are quick, this many are left to the writer, as another thread would cost more.
const MAX_QUICK_KEYS: usize = 64;
/// One batch in this many is prefetched all the same, to notice when reads turn slow.
const SAMPLE_INTERVAL: u64 = 32;

/// A moving average of how long it takes to read a key that the cache lacks.
#[derive(Default)]
pub struct ReadTime {
    nanos: AtomicU64,
    batches: AtomicU64,
}

impl ReadTime {
    fn decide_to_prefetch(&self, keys: usize) -> bool {
        keys > MAX_QUICK_KEYS
            || self.nanos.load(Relaxed) >= QUICK_READ_NANOS
            || self.batches.fetch_add(1, Relaxed).is_multiple_of(SAMPLE_INTERVAL)
    }

    /// One stall counts for little. A sample that races with another may be lost.
    fn record(&self, nanos: u64) {
        let nanos = nanos.min(4 * QUICK_READ_NANOS);
        self.nanos.store((self.nanos.load(Relaxed) * 7 + nanos) / 8, Relaxed);
    }
}

impl Executor {
    /// A read that fails is left for the group to report.
    pub(super) async fn prefetch(&self, batch: &mut ClientBatch) {
        let Some(keys) = self.cold_keys(batch) else { return };
        if keys.is_empty() || !self.core.read_time.decide_to_prefetch(keys.len()) {
            return;
        }
        let core = Arc::clone(&self.core);
        let reading = tokio::task::spawn_blocking(move || {
            let Ok(snapshot) = core.store.snapshot() else { return };
            let start = Instant::now();
            keys.iter().for_each(|key| drop(snapshot.get(key)));
            core.read_time.record(start.elapsed().as_nanos() as u64 / keys.len() as u64);
        });
        let _ = reading.await;
    }

    /// The meta records of the batch's keys that cannot be read without waiting.
    fn cold_keys(&self, batch: &ClientBatch) -> Option<Vec<Key>> {
        let core = &self.core;
        let cached = core.store.has_outgrown_cache().then(|| core.store.cached_snapshot())??;
        let metas = batch.keys().map(|(db, name)| core.caches.meta_key(&core.layout, db, name));
        Some(metas.take(MAX_KEYS).filter(|key| cached.get(key).is_err()).collect())
    }
}
