//! What a data type needs to check a value: above all, a comparison of the records that the value
//! uses with those that its object has.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use rutile_kv::{Key, Record};
use rutile_txn::{Error, Result};

use crate::encoding::codec::Reader;
use crate::encoding::layout::{self, Id};
use crate::encoding::meta::Object;
use crate::keyspace::blob::{Blob, CHUNK_BYTES};
use crate::keyspace::txn::Txn;

pub const RECORDS_PER_PAGE: usize = 512;

pub fn ensure(holds: bool, problem: &'static str) -> Result<()> {
    holds.then_some(()).ok_or(Error::Corrupt(problem))
}

/// The number of a small collection's members, which must differ.
pub fn count_distinct<'a>(members: impl Iterator<Item = &'a [u8]>) -> Result<u64> {
    let mut seen = foldhash::HashSet::default();
    ensure({ members }.all(|member| seen.insert(member)), "it has a member twice")?;
    Ok(seen.len() as u64)
}

/// Visits the records from `start` up to `end`, a page at a time.
pub fn for_each_page(
    txn: &mut Txn,
    (start, end): (&[u8], &[u8]),
    mut visit: impl FnMut(&mut Txn, Vec<Record>) -> Result<()>,
) -> Result<()> {
    let mut next = Some(Key::from_slice(start));
    while let Some(start) = next {
        let page = txn.records.scan(&start, end, RECORDS_PER_PAGE)?;
        next = page.get(RECORDS_PER_PAGE - 1).map(|(last, _)| layout::after(last));
        visit(txn, page)?;
    }
    Ok(())
}

/// Stands for a collection in any order, so that two large ones can be compared without holding
/// either.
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

/// The records that a walk over a value has met.
#[derive(Default)]
pub struct UsedRecords {
    /// The keys of all records but chunks.
    records: Fingerprint,
    blobs: HashMap<Id, Extent>,
}

impl UsedRecords {
    pub fn add_record(&mut self, key: &[u8]) {
        self.records.add(key);
    }

    /// A blob that was written whole, and so has all its chunks.
    pub fn add_blob(&mut self, blob: Blob) -> Result<()> {
        let before = self.blobs.insert(blob.id, Extent { len: blob.len, missing: Some(blob.len) });
        ensure(before.is_none(), "two of its members share their chunks")
    }

    /// A string's blob, whose chunks of zeros may be left out.
    pub fn add_sparse_blob(&mut self, string: Object) {
        self.blobs.insert(Id::default(), Extent { len: string.len, missing: None });
    }

    /// Fails unless the object has just the records that were listed, apart from garbage.
    pub fn compare(
        mut self,
        txn: &mut Txn,
        object: Id,
        is_garbage: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let (prefix, mut stored) = (layout::object(object), Fingerprint::default());
        for_each_page(txn, (&prefix, &layout::end_of(&prefix)), |_, page| {
            page.iter().try_for_each(|(key, value)| {
                let is_garbage = is_garbage(key);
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
