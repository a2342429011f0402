//! The catalog, which describes the database as a whole: it maps database numbers to keyspaces, and
//! says which counters records exist.

use bytes::Bytes;
use rutile_txn::{Error, Result};
use smallvec::SmallVec;

use crate::encoding::codec::{Put, Reader, flag};
use crate::encoding::layout::Keyspace;

/// A database number.
pub type Db = u32;

/// Keeps the catalog and counters records within the store's limit when every database is in use.
pub const MAX_DATABASES: u32 = 10_000;
/// An import builds database `d` under this number plus `d`. No client sees a database from here on.
pub const FIRST_STAGED: Db = 1 << 31;
/// The hidden databases of the shards of a followed cluster start here, where the staged ones end.
pub const FIRST_ASIDE: Db = 3 << 30;
/// The database that holds the system tables.
pub const SYSTEM_DB: Db = Db::MAX;
/// It is never flushed, and so stays on its first keyspace.
pub const SYSTEM_KEYSPACE: Keyspace = SYSTEM_DB as Keyspace * 2 + 1;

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
const FOLLOWING_BIT: u8 = 8;
const LOGGED_BIT: u8 = 16;
/// Added to the stored version. No release of an earlier format can decode a catalog that starts so.
const VERSION_MARK: u64 = 1 << 63;
/// A new revision rewrites a record in every slot of every spread keyspace, so their number is
/// bounded. Further large keyspaces keep their counts and queues at the root.
pub const MAX_SPREAD: usize = 16;

/// Database `n` starts on keyspace `2n + 1`. Flushes hand out the even numbers from 2.
#[derive(Clone, Default)]
pub struct Catalog {
    /// Rises with every change but an addition to `counters`.
    pub version: u64,
    pub keyspaces_issued: u64,
    /// How often an import has replaced the databases.
    pub imports: u64,
    /// How many ids were issued by counters records that have been deleted.
    pub retired_ids: u64,
    /// Random, and new whenever a system table that front ends cache is changed.
    pub revision: u64,
    /// The database follows a master, so clients cannot write.
    pub is_following: bool,
    /// Replication has stopped at an error, so clients cannot read either.
    pub is_stopped: bool,
    /// The change log has a reader, so every commit also stores its effects.
    pub is_logged: bool,
    pub origin: Origin,
    /// The numbers of the counters records at the root.
    pub counters: SmallVec<[u32; 8]>,
    /// The keyspaces that have a counters record and queues in each slot, each with the version that
    /// those records hold: the last in which anything changed that concerns the keyspace.
    pub spread: SmallVec<[(Keyspace, u64); 2]>,
    /// The databases that have left their first keyspace, in order.
    pub bindings: Vec<(Db, Binding)>,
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

    pub fn is_spread(&self, keyspace: Keyspace) -> bool {
        self.version_of(keyspace).is_some()
    }

    pub fn spread_keyspaces(&self) -> impl Iterator<Item = Keyspace> + Clone {
        self.spread.iter().map(|(keyspace, _)| *keyspace)
    }

    /// The version in the counters records of a spread keyspace.
    pub fn version_of(&self, keyspace: Keyspace) -> Option<u64> {
        self.spread.iter().find(|(spread, _)| *spread == keyspace).map(|(_, version)| *version)
    }

    /// Whether a transaction that stays within `keyspace` would do the same under both catalogs.
    pub fn agrees_on(&self, other: &Self, keyspace: Keyspace) -> bool {
        let view = |it: &Self| {
            let place = it.db_of(keyspace).map(|db| (db, it.binding(db)));
            let flags = (it.is_following, it.is_stopped, it.is_logged, it.origin);
            (place, it.is_spread(keyspace), it.revision, flags)
        };
        view(self) == view(other)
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
        self.keyspaces_issued += 1;
        self.keyspaces_issued * 2
    }

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(VERSION_MARK | self.version);
        [self.keyspaces_issued, self.imports, self.retired_ids]
            .into_iter()
            .for_each(|n| out.number(n));
        out.number(self.revision);
        out.byte(
            self.origin as u8
                | flag(self.is_stopped, STOPPED_BIT)
                | flag(self.is_logged, LOGGED_BIT)
                | flag(self.is_following, FOLLOWING_BIT),
        );
        out.number(self.spread.len() as u64);
        for (keyspace, version) in &self.spread {
            [*keyspace, *version].into_iter().for_each(|n| out.number(n));
        }
        out.number(self.counters.len() as u64);
        self.counters.iter().for_each(|number| out.number((*number).into()));
        out.number(self.bindings.len() as u64);
        for (db, binding) in &self.bindings {
            [(*db).into(), binding.keyspace, binding.epoch].into_iter().for_each(|n| out.number(n));
        }
        out.into()
    }

    pub fn decode(record: Option<&[u8]>) -> Result<Self> {
        let Some(mut reader) = record.map(Reader) else { return Ok(Self::default()) };
        let version = reader.number()?.checked_sub(VERSION_MARK).filter(|it| *it < 1 << 60);
        let version = version.ok_or(Error::Corrupt("the catalog has no version"))?;
        let (keyspaces_issued, imports) = (reader.count()?, reader.count()?);
        let (retired_ids, revision, flags) = (reader.number()?, reader.number()?, reader.byte()?);
        let spread = reader.number()?;
        if spread > MAX_SPREAD as u64 {
            return Err(Error::Corrupt("the catalog has too many spread keyspaces"));
        }
        let spread =
            (0..spread).map(|_| Ok((reader.number()?, reader.number()?))).collect::<Result<_>>()?;
        let counters =
            (0..reader.number()?).map(|_| reader.small_number()).collect::<Result<_>>()?;
        let bindings = (0..reader.number()?).map(|_| {
            let db = reader.small_number()?;
            Ok((db, Binding { keyspace: reader.number()?, epoch: reader.count()? }))
        });
        let bindings = bindings.collect::<Result<_>>()?;
        let origin = match flags & ORIGIN_BITS {
            1 => Origin::Copy,
            2 => Origin::New,
            _ => Origin::Own,
        };
        Ok(Self {
            version,
            keyspaces_issued,
            imports,
            retired_ids,
            revision,
            is_following: flags & FOLLOWING_BIT != 0,
            is_stopped: flags & STOPPED_BIT != 0,
            is_logged: flags & LOGGED_BIT != 0,
            origin,
            counters,
            spread,
            bindings,
        })
    }
}
