//! The catalog and the counters records, which describe the database as a whole.
//!
//! The catalog maps database numbers to keyspaces and lists the counters records. Each of those
//! holds one writer's share of the key counts, and the last id that it has issued. Writers that run
//! side by side use different ones so as not to conflict; sharing would be slow, but still correct.

use bytes::Bytes;
use rutile_txn::Result;
use smallvec::SmallVec;

use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::Keyspace;

/// A database number.
pub type Db = u32;

/// Keeps the catalog and counters records within the store's limit when every database is in use.
pub const MAX_DATABASES: u32 = 10_000;
/// An import builds database `d` under this number plus `d`. No client sees a database from here on.
pub const FIRST_STAGED: Db = 1 << 31;
/// The database that holds the system tables.
pub const SYSTEM_DB: Db = Db::MAX;

const COUNTERS_PER_NODE: u64 = 64;
/// Numbers below this take two bytes at most in every id, and keep the catalog's list short.
const MAX_COUNTERS: u64 = 1 << 14;

/// The number of the counters record that a front end's worker writes through.
pub fn counters_number(node_id: u32, worker: usize) -> u32 {
    ((u64::from(node_id) * COUNTERS_PER_NODE).wrapping_add(worker as u64) % MAX_COUNTERS) as u32
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Binding {
    pub keyspace: Keyspace,
    /// How often the database has been flushed or swapped.
    pub epoch: u64,
}

/// Where the keys and functions come from, which decides what may replace them unasked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// Clients or an import have written them, so they may exist nowhere else.
    Own = 0,
    /// They are a master's, and no client has written since.
    Copy = 1,
    /// There have never been any.
    #[default]
    New = 2,
}

const ORIGIN_BITS: u8 = 3;
const STOPPED_BIT: u8 = 4;

/// Database `n` starts on keyspace `2n + 1`. Flushes hand out the even numbers from 2.
#[derive(Clone, Default)]
pub struct Catalog {
    flushes: u64,
    /// Random, and new whenever a system table that front ends cache is changed.
    pub revision: u64,
    /// The database follows a master, so clients cannot write.
    pub is_following: bool,
    /// Replication has stopped at an error, so clients cannot read either.
    pub is_stopped: bool,
    pub origin: Origin,
    /// The numbers of the counters records that exist.
    pub counters: SmallVec<[u32; 8]>,
    /// The databases that have left their first keyspace, in order.
    bindings: Vec<(Db, Binding)>,
}

impl Catalog {
    pub fn binding(&self, db: Db) -> Binding {
        match self.bindings.binary_search_by_key(&db, |(db, _)| *db) {
            Ok(index) => self.bindings[index].1,
            Err(_) => Binding { keyspace: u64::from(db) * 2 + 1, epoch: 0 },
        }
    }

    /// The database that a keyspace serves, unless it has been flushed.
    pub fn db_of(&self, keyspace: Keyspace) -> Option<Db> {
        let moved = self.bindings.iter().find(|(_, binding)| binding.keyspace == keyspace);
        let db = moved.map(|(db, _)| *db).or((keyspace / 2).try_into().ok())?;
        (self.binding(db).keyspace == keyspace).then_some(db)
    }

    pub fn bind(&mut self, db: Db, keyspace: Keyspace) {
        let binding = Binding { keyspace, epoch: self.binding(db).epoch + 1 };
        match self.bindings.binary_search_by_key(&db, |(db, _)| *db) {
            Ok(index) => self.bindings[index].1 = binding,
            Err(index) => self.bindings.insert(index, (db, binding)),
        }
    }

    /// Only for a database whose first keyspace has never been used.
    pub fn unbind(&mut self, db: Db) {
        self.bindings.retain(|(other, _)| *other != db);
    }

    /// The databases that have left their first keyspace, and where they are.
    pub fn moved(&self) -> impl Iterator<Item = (Db, Keyspace)> {
        self.bindings.iter().map(|(db, binding)| (*db, binding.keyspace))
    }

    /// How often databases have been flushed or swapped.
    pub fn rebindings(&self) -> u64 {
        self.bindings.iter().fold(0, |sum, (_, binding)| sum.wrapping_add(binding.epoch))
    }

    pub fn new_keyspace(&mut self) -> Keyspace {
        self.flushes += 1;
        self.flushes * 2
    }

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.flushes);
        out.number(self.revision);
        out.byte(self.is_following.into());
        out.number(self.counters.len() as u64);
        self.counters.iter().for_each(|number| out.number((*number).into()));
        out.number(self.bindings.len() as u64);
        for (db, binding) in &self.bindings {
            [(*db).into(), binding.keyspace, binding.epoch].into_iter().for_each(|n| out.number(n));
        }
        let flags = self.origin as u8 | if self.is_stopped { STOPPED_BIT } else { 0 };
        if flags != 0 {
            out.byte(flags);
        }
        out.into()
    }

    pub fn decode(record: Option<&[u8]>) -> Result<Self> {
        let Some(mut reader) = record.map(Reader) else { return Ok(Self::default()) };
        let (flushes, revision) = (reader.count()?, reader.number()?);
        let is_following = reader.byte()? != 0;
        let counters =
            (0..reader.number()?).map(|_| reader.small_number()).collect::<Result<_>>()?;
        let bindings = (0..reader.number()?).map(|_| {
            let db = reader.small_number()?;
            Ok((db, Binding { keyspace: reader.number()?, epoch: reader.count()? }))
        });
        let bindings = bindings.collect::<Result<_>>()?;
        let flags = if reader.is_empty() { 0 } else { reader.byte()? };
        let origin = match flags & ORIGIN_BITS {
            1 => Origin::Copy,
            2 => Origin::New,
            _ => Origin::Own,
        };
        let is_stopped = flags & STOPPED_BIT != 0;
        Ok(Self { flushes, revision, is_following, is_stopped, origin, counters, bindings })
    }
}

/// Keys that have expired count until they are deleted. One writer's share can be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub keys: i64,
    /// Keys with an expiry time.
    pub expiring: i64,
    /// Keys in the expiry index: those that expire, or have fields that do.
    pub indexed: i64,
}

impl Counts {
    pub(crate) fn plus(self, other: Self, sign: i64) -> Self {
        let add = |own: i64, other: i64| own.wrapping_add(other.wrapping_mul(sign));
        Self {
            keys: add(self.keys, other.keys),
            expiring: add(self.expiring, other.expiring),
            indexed: add(self.indexed, other.indexed),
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

    pub fn drop_flushed(&mut self, catalog: &Catalog) {
        self.0.retain(|(keyspace, _)| catalog.db_of(*keyspace).is_some());
    }

    pub fn iter(&self) -> impl Iterator<Item = (Keyspace, Counts)> {
        self.0.iter().copied()
    }
}

#[derive(Default)]
pub struct CountersRecord {
    /// The serial number of the last id issued.
    pub last_serial: u64,
    pub key_counts: KeyspaceCounts,
}

impl CountersRecord {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.last_serial);
        for (keyspace, counts) in self.key_counts.iter() {
            out.number(keyspace);
            [counts.keys, counts.expiring, counts.indexed].into_iter().for_each(|n| out.signed(n));
        }
        out.into()
    }

    pub fn decode(record: Option<&[u8]>) -> Result<Self> {
        let Some(mut reader) = record.map(Reader) else { return Ok(Self::default()) };
        let mut counters =
            Self { last_serial: reader.count()?, key_counts: KeyspaceCounts::default() };
        while !reader.is_empty() {
            let (keyspace, keys) = (reader.number()?, reader.signed()?);
            counters.key_counts.add(
                keyspace,
                Counts { keys, expiring: reader.signed()?, indexed: reader.signed()? },
            );
        }
        Ok(counters)
    }
}
