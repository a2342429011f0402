//! The records that a value reaches, against those that its object has.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::garbage::Garbage;
use super::{ensure, pages};
use crate::blob::{Blob, CHUNK_BYTES};
use crate::codec::Reader;
use crate::layout::{self, Id};
use crate::meta::Object;
use crate::{Error, Result, Txn};

/// Stands for a collection in any order, so that two large ones can be compared without holding either.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn add(&mut self, item: impl Hash) {
        self.0 = self.0.wrapping_add(FixedState::default().hash_one(item));
    }
}

struct Extent {
    len: u64,
    /// The bytes still to be found, unless chunks may be left out.
    missing: Option<u64>,
}

#[derive(Default)]
pub struct Reach {
    /// The keys of all records but chunks.
    records: Fingerprint,
    blobs: HashMap<Id, Extent>,
}

impl Reach {
    pub fn record(&mut self, key: &[u8]) {
        self.records.add(key);
    }

    /// One that was written whole.
    pub fn blob(&mut self, blob: Blob) -> Result<()> {
        let before = self.blobs.insert(blob.id, Extent { len: blob.len, missing: Some(blob.len) });
        ensure(before.is_none(), "two of its members share their chunks")
    }

    pub fn sparse_blob(&mut self, string: Object) {
        self.blobs.insert(Id::default(), Extent { len: string.len, missing: None });
    }

    pub(super) fn compare(mut self, txn: &mut Txn, object: Id, garbage: &Garbage) -> Result<()> {
        let (prefix, mut stored) = (layout::object(object), Fingerprint::default());
        pages(txn, (&prefix, &layout::end_of(&prefix)), |_, page| {
            page.iter().try_for_each(|(key, value)| {
                let is_garbage = garbage.covers(key);
                match &key[prefix.len()..] {
                    [layout::CHUNK_PART, rest @ ..] => {
                        let mut reader = Reader(rest);
                        let Some(extent) = self.blobs.get_mut(&Id::decode(&mut reader)?) else {
                            return ensure(is_garbage, "it has chunks that no member owns");
                        };
                        extent.fill(u32::from_be_bytes(reader.array()?), value.len() as u64)?;
                    }
                    _ => stored.add(&key[..]),
                }
                ensure(!is_garbage, "the sweeper is about to delete part of it")
            })
        })?;
        ensure(stored == self.records, "it lacks records, or has some that it does not use")?;
        let is_whole = |extent: &Extent| extent.missing.is_none_or(|missing| missing == 0);
        ensure(self.blobs.values().all(is_whole), "part of a long member is missing")
    }
}

impl Extent {
    fn fill(&mut self, index: u32, bytes: u64) -> Result<()> {
        let room = self.len.saturating_sub(u64::from(index) * CHUNK_BYTES as u64);
        if bytes > room.min(CHUNK_BYTES as u64) {
            return Err(Error::Corrupt("a chunk goes beyond its value's length"));
        }
        self.missing = self.missing.map(|missing| missing.saturating_sub(bytes));
        Ok(())
    }
}
