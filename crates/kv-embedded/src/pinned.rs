//! A snapshot that can be kept for hours.
//!
//! While one of fjall's snapshots lives, every memtable that is written afterwards stays in memory.
//! This one holds only the tables and memtables that its own moment consists of. It also leaves the
//! record cache alone, which a pass over all data would empty of what clients use.

use std::ops::Bound;
use std::time::Duration;

use bytes::Bytes;
use lsm_tree::{AbstractTree, InternalValue, Tree};

use crate::Shared;
use crate::disk::read_failed;
use rutile_kv::{Clock, Key, Record, Result, Snapshot};

type Values = Box<dyn Iterator<Item = lsm_tree::Result<InternalValue>>>;
type Range<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

pub struct Pinned {
    /// A closure, because the type of what it holds has no public name.
    read: Box<dyn Fn(Range) -> Values>,
    now_ms: u64,
    sequence: u64,
    clock: Clock,
}

impl Pinned {
    pub fn new(shared: &Shared) -> Self {
        // While `published` lives, fjall keeps the set of tables and memtables that it reads.
        let published = shared.published.load();
        let seqno = published.snapshot.seqno();
        let version = shared.disk.tree().get_version_history_lock().get_version_for_snapshot(seqno);
        let read = move |range: Range| -> Values {
            Box::new(Tree::create_internal_range::<&[u8], _>(version.clone(), &range, seqno, None))
        };
        Self {
            read: Box::new(read),
            now_ms: shared.clock.now_ms(),
            sequence: published.sequence,
            clock: shared.clock.clone(),
        }
    }

    fn records(&self, range: Range) -> impl Iterator<Item = Result<Record>> {
        (self.read)(range).map(|value| {
            let InternalValue { key, value } = value.map_err(|error| read_failed(error.into()))?;
            Ok((Key::from_slice(&key.user_key), Bytes::copy_from_slice(&value)))
        })
    }
}

impl Snapshot for Pinned {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn shared_time(&self) -> Duration {
        self.clock.now()
    }

    fn version(&self) -> Option<u64> {
        Some(self.sequence)
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let record = self.records((Bound::Included(key), Bound::Included(key))).next();
        Ok(record.transpose()?.map(|(_, value)| value))
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        if start >= end {
            return Ok(Vec::new());
        }
        self.records((Bound::Included(start), Bound::Excluded(end))).take(limit).collect()
    }
}
