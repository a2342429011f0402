//! The catalog and the slots: the records that describe the database as a whole.
//!
//! The catalog maps database numbers to keyspaces and lists the slots. A slot holds one writer's
//! share of the key counts and its counter for new ids. Writers that run side by side use
//! different slots so as not to conflict; sharing one would be slow, but still correct.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::Result;
use crate::codec::{Put, Reader};
use crate::layout::Keyspace;

/// A database number.
pub type Db = u32;

/// Keeps the catalog and slot records within the store's limit when every database is in use.
pub const MAX_DATABASES: u32 = 10_000;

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
    /// New whenever a shelf is revised.
    pub revision: u64,
    /// The database follows a master, so clients cannot write.
    pub is_following: bool,
    /// The following has stopped at an error, so clients cannot read either.
    pub is_stopped: bool,
    pub origin: Origin,
    pub slots: SmallVec<[u32; 8]>,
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
        out.number(self.slots.len() as u64);
        self.slots.iter().for_each(|slot| out.number((*slot).into()));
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
        let slots = (0..reader.number()?).map(|_| reader.small_number()).collect::<Result<_>>()?;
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
        Ok(Self { flushes, revision, is_following, is_stopped, origin, slots, bindings })
    }
}

/// Keys that have expired count until they are deleted. One slot's share can be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub keys: i64,
    /// Keys with an expiry time.
    pub expiring: i64,
    /// Keys with an expiry hint: those that expire, or have fields that do.
    pub hinted: i64,
}

impl Counts {
    pub(crate) fn plus(self, other: Self, sign: i64) -> Self {
        let add = |own: i64, other: i64| own.wrapping_add(other.wrapping_mul(sign));
        Self {
            keys: add(self.keys, other.keys),
            expiring: add(self.expiring, other.expiring),
            hinted: add(self.hinted, other.hinted),
        }
    }
}

/// Counts by keyspace, in order, without those that are all zero.
#[derive(Clone, Default)]
pub struct Census(SmallVec<[(Keyspace, Counts); 2]>);

impl Census {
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
pub struct Slot {
    /// The last id issued.
    pub counter: u64,
    pub census: Census,
}

impl Slot {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.counter);
        for (keyspace, counts) in self.census.iter() {
            out.number(keyspace);
            [counts.keys, counts.expiring, counts.hinted].into_iter().for_each(|n| out.signed(n));
        }
        out.into()
    }

    pub fn decode(record: Option<&[u8]>) -> Result<Self> {
        let Some(mut reader) = record.map(Reader) else { return Ok(Self::default()) };
        let mut slot = Self { counter: reader.count()?, census: Census::default() };
        while !reader.is_empty() {
            let (keyspace, keys) = (reader.number()?, reader.signed()?);
            slot.census.add(
                keyspace,
                Counts { keys, expiring: reader.signed()?, hinted: reader.signed()? },
            );
        }
        Ok(slot)
    }
}
