//! One key, present or not. Every lookup and every change goes through here, so this is the one
//! place that applies expiry, runs triggers, and keeps stamps, key counts, the expiry index and
//! garbage in step.

mod change;
mod notices;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::catalog::{Db, SYSTEM_DB};
use crate::encoding::layout::{self, Home, Id};
use crate::encoding::meta::{Kind, Meta, RedisEncoding, Value};
use crate::keyspace::blob::Blob;
use crate::keyspace::check::ensure;
use crate::keyspace::events::EventClass;
use crate::keyspace::touches::{KeyId, Touch};
use crate::keyspace::txn::Txn;

/// The value of an index entry. It means nothing, but a record must have one.
pub const MARKER: Bytes = Bytes::from_static(&[0]);
/// Redis keeps a string as `embstr` only while it and its key's name have at most this many bytes.
const MAX_EMBEDDED_BYTES: usize = 41;

/// A handle on a key. It does not notice changes made through another handle on the same key.
pub struct Entry {
    record: Key,
    home: Home,
    /// Kept when it is too long for the record's key.
    long_name: Option<Bytes>,
    meta: Option<Meta>,
    /// `meta` leaves out what has expired and is still stored, so it must not be written back.
    is_filtered: bool,
}

impl Entry {
    /// Looks a key up. What has expired is deleted, so that no concurrent writer can revive it.
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        let record = txn.meta_key(db, name)?;
        // What is read from a system table may be cached, and so must not be a guess.
        let stored = match db != SYSTEM_DB && txn.budget_left().is_some() {
            true => txn.records.get_or_guess(&record)?,
            false => txn.records.get(&record)?,
        };
        let entry = Self::apply_expiry(txn, record, stored)?;
        if let Some(kind) = entry.kind() {
            txn.data_type(kind)?;
        }
        if txn.events.touches.wanted.lookups && db != SYSTEM_DB && entry.exists() {
            entry.touch(txn, Touch::Used);
        }
        if txn.events.stats.is_reading && db != SYSTEM_DB {
            if entry.exists() {
                txn.events.stats.keys.hits += 1;
            } else {
                txn.events.stats.keys.misses += 1;
                txn.events.raise(EventClass::MISS, "keymiss", db, name);
            }
        }
        Ok(Self { long_name: layout::is_long(name).then(|| name.clone()), ..entry })
    }

    /// Looks a key up by its record. The handle cannot create a key that has a long name, and the key
    /// may be of a type that this release lacks.
    pub(crate) fn open_at(txn: &mut Txn, record: Key) -> Result<Self> {
        let stored = txn.records.get(&record)?;
        Self::apply_expiry(txn, record, stored)
    }

    fn apply_expiry(txn: &mut Txn, record: Key, stored: Option<Bytes>) -> Result<Self> {
        txn.records.add_to_read_set(&record);
        let mut entry = Self::as_stored(record, stored.as_ref())?;
        txn.home = entry.home;
        let now = txn.expiry_horizon();
        let is_past = |time: Option<u64>| time.is_some_and(|time| time < now);
        let Some(value) = entry.value() else { return Ok(entry) };
        let (key_expired, fields_expired) =
            (is_past(value.expires_at), is_past(value.fields_expire_at));
        if !key_expired && !fields_expired {
            return Ok(entry);
        }
        let members = match txn.data_type_if_known(value.kind)? {
            _ if key_expired => None,
            Some(data_type) => {
                let expire = data_type.member_expiry.as_ref();
                Some(expire.ok_or(Error::Corrupt("a key's type has no members that can expire"))?)
            }
            None => return Ok(entry),
        };
        if txn.follows_master() {
            let value = members.map_or(Ok(None), |members| (members.hide)(txn, value))?;
            let meta = entry.meta.map(|meta| Meta { value, ..meta });
            return Ok(Self { meta, is_filtered: true, ..entry });
        }
        txn.records.require_writable()?;
        txn.expired.push(entry.record.clone());
        txn.as_expiry(|txn| {
            if let Some(members) = members {
                return (members.delete)(txn, entry);
            }
            txn.events.stats.keys.expired_keys += 1;
            entry.raise(txn, EventClass::EXPIRED, "expired")?;
            let deletion = |name: &Bytes| vec![vec!["DEL".into(), name.clone()]];
            entry.logged_as(txn, deletion, Self::delete)?;
            Ok(entry)
        })
    }

    /// A handle on a record that has been read, whatever has expired in it.
    pub(crate) fn as_stored(record: Key, stored: Option<&Bytes>) -> Result<Self> {
        let (home, meta) = (layout::split_meta(&record)?.0, stored.map(Meta::decode).transpose()?);
        Ok(Self { record, home, long_name: None, meta, is_filtered: false })
    }

    /// A handle that belongs to no key, through which a value's type can decode it.
    pub(crate) fn detached(value: &Value) -> Self {
        let meta = Meta {
            stamp: Id::default(),
            sweep_due_at: None,
            expiry_queue_owner: None,
            long_name: None,
            value: Some(value.clone()),
        };
        Self {
            record: Key::new(),
            home: Home::ROOT,
            long_name: None,
            meta: Some(meta),
            is_filtered: true,
        }
    }

    pub fn id(&self) -> KeyId {
        KeyId::of(&self.record)
    }

    pub fn exists(&self) -> bool {
        self.value().is_some()
    }

    pub fn kind(&self) -> Option<Kind> {
        self.value().map(|value| value.kind)
    }

    pub fn encoding(&self) -> Option<RedisEncoding> {
        self.value().map(|value| self.encoding_of(value))
    }

    /// The stored encoding, unless a string is too long to be `embstr` under this key's name.
    fn encoding_of(&self, value: &Value) -> RedisEncoding {
        let name = || layout::plain_name(layout::split_meta(&self.record).ok()?.1).ok()?;
        let fits = |name: &[u8]| name.len() + value.body.len() <= MAX_EMBEDDED_BYTES;
        match value.encoding {
            RedisEncoding::Embstr if !name().is_some_and(fits) => RedisEncoding::Raw,
            stored => stored,
        }
    }

    /// The last millisecond of the key's life.
    pub fn expires_at(&self) -> Option<u64> {
        self.value()?.expires_at
    }

    /// About the bytes of the key's own record, and the length of what it keeps in other records.
    pub fn meta_bytes_and_object_len(&self) -> Option<(u64, u64)> {
        let (meta, value) = (self.meta.as_ref()?, self.value()?);
        let name = meta.long_name.map_or(0, |name| name.len);
        let bytes = (self.record.len() + meta.encode().len()) as u64 + name;
        Some((bytes, value.object.map_or(0, |object| object.len)))
    }

    /// Estimates the bytes that the key takes in the store, before compression, from about `samples`
    /// of its members. `None` for a missing key.
    pub fn stored_bytes(self, txn: &mut Txn, samples: u64) -> Result<Option<u64>> {
        let Some(((own_bytes, len), kind)) = self.meta_bytes_and_object_len().zip(self.kind())
        else {
            return Ok(None);
        };
        let object_bytes = match len {
            0 => 0,
            _ => (txn.data_type(kind)?.size)(txn, self, samples.clamp(1, len))?,
        };
        Ok(Some(own_bytes.saturating_add(object_bytes)))
    }

    fn name(&self, txn: &mut Txn) -> Result<Bytes> {
        let plain = layout::plain_name(layout::split_meta(&self.record)?.1)?;
        let stored = self.meta.as_ref().and_then(|meta| meta.long_name);
        match (plain, &self.long_name, stored) {
            (Some(name), ..) => Ok(Bytes::copy_from_slice(name)),
            (_, Some(name), _) => Ok(name.clone()),
            (.., Some(name)) => Blob::of_object(name).read_all(txn),
            _ => Err(Error::Corrupt("a key's long name is missing")),
        }
    }

    pub(crate) fn value(&self) -> Option<&Value> {
        self.meta.as_ref()?.value.as_ref()
    }

    /// The value, which must be of `kind` if there is one.
    pub(crate) fn value_of(&self, kind: Kind) -> Result<Option<&Value>> {
        match self.value() {
            Some(value) if value.kind != kind => Err(Error::WrongType),
            value => Ok(value),
        }
    }

    /// Checks the number of members that have been counted against the meta record's, for a type
    /// whose keys are deleted with their last member.
    pub(crate) fn audit_len(&self, counted: u64) -> Result<()> {
        self.audit_stored_len(counted)?;
        ensure(counted > 0, "it is empty")
    }

    /// The same for a type whose keys may be empty.
    pub(crate) fn audit_stored_len(&self, counted: u64) -> Result<()> {
        let stored = self.value().and_then(|value| value.object).map_or(counted, |it| it.len);
        ensure(stored == counted, "its length does not match its members")
    }

    pub(crate) fn stamp(&self) -> Option<Id> {
        self.meta.as_ref().map(|meta| meta.stamp)
    }

    pub(crate) fn meta_key(&self) -> &Key {
        &self.record
    }

    /// The key's database and name.
    pub(crate) fn db_and_name(&self, txn: &mut Txn) -> Result<(Db, Bytes)> {
        let db = txn.catalog().db_of(self.home.keyspace());
        Ok((db.ok_or(Error::Corrupt("a key's database is unknown"))?, self.name(txn)?))
    }
}
