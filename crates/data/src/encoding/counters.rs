//! Counters records. Each holds a share of the key counts, and the last id that it has issued.
//!
//! Every commit rewrites one. Each worker has its own at the root, and a spread keyspace has one in
//! each slot. A commit's whole change goes into the one record, so only sums over all of them count.

use bytes::Bytes;
use rutile_txn::Result;
use smallvec::SmallVec;

use crate::encoding::catalog::Catalog;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{Keyspace, QueueOwner};
use crate::encoding::slot::SLOTS;

const COUNTERS_PER_NODE: u64 = 64;
/// As the issuer of an id, a larger number stands for a slot.
const MAX_COUNTERS: u64 = SLOTS as u64;

/// The number of the counters record at the root that a front end's worker writes through.
pub fn counters_number(node_id: u32, worker: usize) -> u32 {
    ((u64::from(node_id) * COUNTERS_PER_NODE).wrapping_add(worker as u64) % MAX_COUNTERS) as u32
}

/// Whose queues the writer with this counters record adds to.
pub fn queue_owner(writer_id: u32) -> QueueOwner {
    (u64::from(writer_id) / COUNTERS_PER_NODE) as QueueOwner
}

/// Keys that have expired count until they are deleted. One record's share can be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub keys: i64,
    /// Keys with an expiry time.
    pub expiring: i64,
    /// Keys in the expiry index: those that expire, or have fields that do.
    pub in_expiry_index: i64,
    /// The members of the values that have objects. A string has one for every 128 bytes.
    pub members: i64,
    /// The size of the keys, which `max-data-size` bounds.
    pub bytes: i64,
    /// Keys that have fields with an expiry time.
    pub with_expiring_fields: i64,
}

impl Counts {
    pub(crate) fn plus(self, other: Self, sign: i64) -> Self {
        let add = |own: i64, other: i64| own.wrapping_add(other.wrapping_mul(sign));
        Self {
            keys: add(self.keys, other.keys),
            expiring: add(self.expiring, other.expiring),
            in_expiry_index: add(self.in_expiry_index, other.in_expiry_index),
            members: add(self.members, other.members),
            bytes: add(self.bytes, other.bytes),
            with_expiring_fields: add(self.with_expiring_fields, other.with_expiring_fields),
        }
    }
}

/// Counts by keyspace, in order, without those that are all zero.
#[derive(Clone, Default)]
pub struct KeyspaceCounts(SmallVec<[(Keyspace, Counts); 2]>);

impl KeyspaceCounts {
    pub fn add(&mut self, keyspace: Keyspace, counts: Counts) {
        let index = self.0.partition_point(|(other, _)| *other < keyspace);
        if self.0.get(index).is_none_or(|(other, _)| *other != keyspace) {
            self.0.insert(index, (keyspace, Counts::default()));
        }
        self.0[index].1 = self.0[index].1.plus(counts, 1);
        if self.0[index].1 == Counts::default() {
            self.0.remove(index);
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.iter().for_each(|(keyspace, counts)| self.add(keyspace, counts));
    }

    pub fn of(&self, keyspace: Keyspace) -> Counts {
        self.iter().find(|(other, _)| *other == keyspace).unwrap_or_default().1
    }

    /// Removes a keyspace's counts, and returns them.
    pub fn take(&mut self, keyspace: Keyspace) -> Counts {
        let counts = self.of(keyspace);
        self.0.retain(|(other, _)| *other != keyspace);
        counts
    }

    pub fn drop_flushed(&mut self, catalog: &Catalog) {
        self.0.retain(|(keyspace, _)| catalog.db_of(*keyspace).is_some());
    }

    pub fn iter(&self) -> impl Iterator<Item = (Keyspace, Counts)> {
        self.0.iter().copied()
    }
}

#[derive(Clone, Default)]
pub struct CountersRecord {
    /// In a slot, the version that the catalog gives for its keyspace. It tells whether a cached
    /// catalog is still right about that keyspace. 0 at the root.
    pub catalog_version: u64,
    /// The serial number of the last id issued.
    pub last_serial: u64,
    pub key_counts: KeyspaceCounts,
}

impl CountersRecord {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.catalog_version);
        out.number(self.last_serial);
        for (keyspace, counts) in self.key_counts.iter() {
            out.number(keyspace);
            let Counts { keys, expiring, in_expiry_index, members, bytes, with_expiring_fields } =
                counts;
            [keys, expiring, in_expiry_index, members, bytes, with_expiring_fields]
                .into_iter()
                .for_each(|n| out.signed(n));
        }
        out.into()
    }

    pub fn decode(record: Option<&[u8]>) -> Result<Self> {
        let Some(mut reader) = record.map(Reader) else { return Ok(Self::default()) };
        let (catalog_version, last_serial) = (reader.number()?, reader.count()?);
        let mut counters = Self { catalog_version, last_serial, ..Self::default() };
        while !reader.is_empty() {
            let (keyspace, keys) = (reader.number()?, reader.signed()?);
            counters.key_counts.add(
                keyspace,
                Counts {
                    keys,
                    expiring: reader.signed()?,
                    in_expiry_index: reader.signed()?,
                    members: reader.signed()?,
                    bytes: reader.signed()?,
                    with_expiring_fields: reader.signed()?,
                },
            );
        }
        Ok(counters)
    }
}
