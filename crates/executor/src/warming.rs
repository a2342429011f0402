//! Reading a slice's keys into the embedded store's cache before it joins a group.
//!
//! Every write looks its key up first, and one lane runs all shared groups. Left to that lane, the
//! reads of cold keys would take turns on one core, and wait for the disk one at a time.

use std::sync::Arc;
use std::time::Instant;

use rutile_store::Key;
use rutile_types::Txn;

use crate::Engine;
use crate::slice::Slice;

/// More would risk pushing the first keys out of the cache again. The lane reads the rest.
const MAX_KEYS: usize = 4096;
/// More would keep a socket's thread from its other connections for too long.
const MAX_KEYS_HERE: usize = 64;
/// With fewer, a thread that serves all the writers' sockets is busier than the lane.
const MIN_KEYS_AT_DESK: usize = 4;

impl Engine {
    /// Returns whether it has read anything. A read that fails is left for the group to report.
    pub(crate) async fn warm(self: &Arc<Self>, slice: &mut Slice) -> bool {
        let is_quick = self.read_pace.is_quick();
        let least = if is_quick && slice.may_wait_for_disk { MIN_KEYS_AT_DESK } else { 1 };
        let Some(keys) = self.cold_keys(slice, least) else { return false };
        if keys.len() > MAX_KEYS_HERE || !is_quick {
            let engine = Arc::clone(self);
            let _ = tokio::task::spawn_blocking(move || engine.read_all(&keys)).await;
        } else {
            self.block_briefly(slice.may_wait_for_disk, || self.read_all(&keys));
        }
        true
    }

    /// The meta records of the slice's keys that the cache lacks, unless they are fewer than `least`.
    fn cold_keys(&self, slice: &Slice, least: usize) -> Option<Vec<Key>> {
        slice.keys().nth(least - 1)?;
        let cached = self.store.has_outgrown_cache().then(|| self.store.cached_snapshot())??;
        let directory = Txn::new(&*cached, self.layout, None, None).ok()?.directory();
        let metas = slice.keys().map(|(db, name)| directory.meta_key(&self.layout, db, name));
        let cold = Vec::from_iter(metas.take(MAX_KEYS).filter(|key| cached.get(key).is_err()));
        (cold.len() >= least).then_some(cold)
    }

    fn read_all(&self, keys: &[Key]) {
        let Ok(snapshot) = self.store.snapshot() else { return };
        let start = Instant::now();
        keys.iter().for_each(|key| drop(snapshot.get(key)));
        self.note_read(start, keys.len() as u64);
    }
}
