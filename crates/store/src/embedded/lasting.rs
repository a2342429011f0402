//! A snapshot that can be kept for hours.
//!
//! While one of fjall's snapshots lives, every memtable that is written afterwards stays in memory.
//! This one holds only the tables and memtables that its own moment consists of. It also leaves the
//! record cache alone, which a pass over all data would empty of what clients use.

use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use lsm_tree::{AbstractTree, InternalValue, Tree};

use super::Shared;
use super::disk::read_failed;
use crate::{Key, Record, Result, Snapshot};

type Values = Box<dyn Iterator<Item = lsm_tree::Result<InternalValue>>>;
type Range<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

pub struct Lasting {
    /// A closure, because the type of what it holds has no public name.
    read: Box<dyn Fn(Range) -> Values>,
    now_ms: u64,
}

impl Lasting {
    pub fn new(shared: &Shared) -> Self {
        // The published snapshot keeps its version in the history until that has been taken.
        let published = Arc::clone(&shared.ledger.lock().published);
        let seqno = published.snapshot.seqno();
        let version = shared.disk.tree().get_version_history_lock().get_version_for_snapshot(seqno);
        let read = move |range: Range| -> Values {
            Box::new(Tree::create_internal_range::<&[u8], _>(version.clone(), &range, seqno, None))
        };
        Self { read: Box::new(read), now_ms: shared.clock.now_ms() }
    }

    fn records(&self, range: Range) -> impl Iterator<Item = Result<Record>> {
        (self.read)(range).map(|value| {
            let InternalValue { key, value } = value.map_err(|error| read_failed(error.into()))?;
            Ok((Key::from_slice(&key.user_key), Bytes::copy_from_slice(&value)))
        })
    }
}

impl Snapshot for Lasting {
    fn now_ms(&self) -> u64 {
        self.now_ms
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
