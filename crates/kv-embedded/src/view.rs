//! Reading a snapshot: from the cache, from commits that are not yet published, or from fjall.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use bytes::Bytes;
use rutile_kv::{Error, Record, Result, Snapshot};

use crate::Shared;
use crate::commit_state::{Accepted, Published, Sequence};

/// The published snapshot, and for a transaction the accepted commits on top of it.
pub struct View<'a> {
    shared: &'a Shared,
    base: Guard<Arc<Published>>,
    /// Oldest first. The first few may be in `base` too.
    pending: Vec<Arc<Accepted>>,
    now_ms: u64,
    may_block: bool,
}

impl<'a> View<'a> {
    pub fn published(shared: &'a Shared, may_block: bool) -> Self {
        let base = shared.published.load();
        Self { shared, base, pending: Vec::new(), now_ms: shared.clock.now_ms(), may_block }
    }

    pub fn with_pending(
        shared: &'a Shared,
        base: Guard<Arc<Published>>,
        pending: Vec<Arc<Accepted>>,
    ) -> Self {
        Self { shared, base, pending, now_ms: shared.clock.now_ms(), may_block: true }
    }

    fn sequence(&self) -> Sequence {
        self.pending.last().map_or(self.base.sequence, |accepted| accepted.sequence)
    }
}

impl Snapshot for View<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn shared_time(&self) -> Duration {
        self.shared.clock.now()
    }

    fn version(&self) -> Option<u64> {
        self.pending.is_empty().then_some(self.base.sequence)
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
            records =
                Box::new(rutile_kv::overlay(records, in_range.map(|(key, value)| (key, value))));
        }
        records.take(limit).collect()
    }
}
