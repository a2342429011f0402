//! What the layers above plug into the keyspace: data types, and triggers.

use bytes::Bytes;
use rutile_kv::Key;
use rutile_rdb::Version;
use rutile_txn::{Error, Result};

use crate::encoding::catalog::Db;
use crate::encoding::format::{Feature, Format};
use crate::encoding::layout;
use crate::encoding::meta::{Kind, Object, Value};
use crate::keyspace::check::UsedRecords;
use crate::keyspace::effects::LoggedKey;
use crate::keyspace::entry::Entry;
use crate::keyspace::serialization::{Out, Piece, TransferResult};
use crate::keyspace::txn::Txn;

/// All that the keyspace, transfers and the consistency check need to know about a data type. Each
/// function is called only for a key of this type, except that `restore` starts with a missing key.
pub struct DataType {
    pub kind: Kind,
    /// What TYPE answers.
    pub name: &'static str,
    /// Every type after the first six has a feature flag. It is recorded with the type's first key,
    /// so that a release without the type can tell such keys from damage. For the same reason a new
    /// type must store one of the existing encodings: `Raw` if its length is in bytes, and
    /// `Hashtable` if it is in members.
    pub feature: Option<&'static str>,
    /// What OBJECT ENCODING answers, if that is not the stored encoding.
    pub encoding_name: Option<&'static str>,
    pub wakes: Wakes,
    /// Checks the value against itself, and lists the records that it uses.
    pub check: fn(&mut Txn, Entry, &mut UsedRecords) -> Result<()>,
    /// Estimates the bytes in the value's object, which is not empty, from a number of samples.
    pub size: fn(&mut Txn, Entry, u64) -> Result<u64>,
    /// Deletes the object of a value that is gone, or leaves it to the sweeper.
    pub free: fn(&mut Txn, Object) -> Result<()>,
    /// For a type whose members can expire one by one.
    pub member_expiry: Option<MemberExpiry>,
    /// The kind of value in an RDB file that `restore` takes.
    pub rdb_kind: rutile_rdb::Kind,
    /// The oldest RDB version that can hold the value. `None` if every version can.
    pub rdb_version: Option<fn(&mut Txn, Entry) -> Result<Version>>,
    /// The record that `dump` reads first, if that is worth fetching for many keys at once.
    pub first_record: Option<fn(Object) -> Key>,
    /// Writes the value in Redis's serialization, under the given name.
    pub dump: fn(&mut Txn, Entry, &[u8], &mut Out) -> TransferResult<()>,
    /// Adds a piece of a serialized value to the key, and stores the result.
    pub restore: fn(&mut Txn, Entry, Piece) -> Result<()>,
}

/// Which changes to a key wake the clients that are blocked on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakes {
    Never,
    /// The key gets this type. Clients wait only while there is nothing to pop.
    OnCreation,
    /// A value of this type comes, goes or is replaced. Clients may wait on a key that exists.
    OnReplacement,
}

/// What to do with a value whose `fields_expire_at` has passed.
pub struct MemberExpiry {
    /// Deletes expired members, and returns the key as it then is.
    pub delete: fn(&mut Txn, Entry) -> Result<Entry>,
    /// The value without them, for a follower, which may not delete. `None` if nothing is left.
    pub hide: fn(&Txn, &Value) -> Result<Option<Value>>,
}

/// Code that runs inside the transaction whenever a key changes. What it writes commits or rolls
/// back with the change. Flushes do not run it, since they touch no key.
pub struct Trigger {
    /// A trigger that changes the key through another handle must reopen the one it was given.
    pub on_key: fn(&mut Txn, &mut Entry, Change) -> Result<()>,
    /// Runs after two databases have been swapped.
    pub on_swap: fn(&mut Txn, Db, Db) -> Result<()>,
}

/// Why a trigger runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// A value has been stored.
    Stored,
    /// A value has been stored by a step of trimming, which further steps may follow.
    CapTrimStep,
    /// A write to a sorted set has turned out to change nothing.
    SortedSetNoOp,
    /// The key is about to be deleted, to expire or to be moved away. The entry still has its value.
    Removing,
}

pub struct HookRegistry {
    pub types: &'static [&'static DataType],
    /// In the order in which they run.
    pub triggers: &'static [&'static Trigger],
    /// The size of a value's object, from its meta record alone.
    pub object_bytes: fn(&Value) -> u64,
    /// Logs commands that give a key its present state, whatever it held.
    pub log_key: fn(&mut Txn, LoggedKey) -> Result<()>,
    /// All users, caps and options if the transaction has changed any, and otherwise nothing.
    pub changed_settings: fn(&mut Txn) -> Result<Vec<u8>>,
}

impl HookRegistry {
    pub fn data_type(&self, kind: Kind) -> Option<&'static DataType> {
        self.types.iter().copied().find(|data_type| data_type.kind == kind)
    }
}

impl Txn<'_> {
    /// The registration of a stored key's type. For a type that this release lacks, the error is
    /// `Unsupported` if the format record has a feature for it, and otherwise `Corrupt`.
    pub(crate) fn data_type(&mut self, kind: Kind) -> Result<&'static DataType> {
        self.registry.data_type(kind).map_or_else(|| self.refuse_type(kind), Ok)
    }

    /// Like [`Self::data_type`], for work that can do without it: a later release's type is `None`.
    pub(crate) fn data_type_if_known(&mut self, kind: Kind) -> Result<Option<&'static DataType>> {
        match self.data_type(kind) {
            Err(Error::Unsupported(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The format record is read afresh, as another front end may have added to it since the start.
    #[cold]
    fn refuse_type(&mut self, kind: Kind) -> Result<&'static DataType> {
        let format = self.format()?;
        Err(match format.features.iter().find(|feature| feature.kind == Some(kind)) {
            Some(Feature { name, .. }) => Error::Unsupported(format!(
                "a key's type needs the feature '{name}', which this release lacks: use a newer release"
            )),
            None => Error::Corrupt("a key has an unknown type"),
        })
    }

    /// Adds the type's feature to the format record, unless it has none or is there already.
    pub(crate) fn record_feature(&mut self, data_type: &DataType) -> Result<()> {
        let Some(name) = data_type.feature else { return Ok(()) };
        if self.caches().has_feature_of(data_type.kind) {
            return Ok(());
        }
        let feature = Feature { name: name.into(), kind: Some(data_type.kind) };
        let mut format = self.format()?;
        // Features are never removed, so finding it there needs no entry in the read set.
        if format.features.contains(&feature) {
            // What this transaction has added may yet be undone, and so is not cached.
            if !self.has_added_feature {
                self.caches().note_feature_of(data_type.kind);
            }
            return Ok(());
        }
        self.has_added_feature = true;
        format.features.push(feature);
        self.records.put(layout::FORMAT.into(), format.encode())
    }

    fn format(&mut self) -> Result<Format> {
        let record: Bytes = self.records.get(layout::FORMAT)?.unwrap_or_default();
        Format::decode(&record).map_err(|_| Error::Corrupt("the format record is unreadable"))
    }
}
