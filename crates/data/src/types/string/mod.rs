//! Strings: in the meta record while short, and in chunks beyond that.

mod registration;

use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

pub(crate) use self::registration::TYPE;
use crate::encoding::catalog::Db;
use crate::encoding::meta::{Kind, Object, RedisEncoding, Value};
use crate::keyspace::blob::{Blob, MAX_INLINE_BYTES};
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;

/// A key that holds a string or is missing. Each change is stored at once.
pub struct Str {
    pub entry: Entry,
}

impl Str {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        entry.value_of(Kind::STRING)?;
        Ok(Self { entry })
    }

    /// Makes a key a string, whatever it held.
    pub fn replace(
        txn: &mut Txn,
        entry: &mut Entry,
        bytes: Bytes,
        encoding: RedisEncoding,
        expires_at: Option<u64>,
    ) -> Result<()> {
        let (object, body) = match bytes.len() > MAX_INLINE_BYTES {
            true => (Some(Blob::create_object(txn, &bytes)?), Bytes::new()),
            false => (None, bytes),
        };
        entry.put(txn, string(encoding, expires_at, object, body))
    }

    /// Makes a key a string of `len` bytes that does not expire. `piece` gives them range by range,
    /// each padded with zeros, and can still read what the key held.
    pub fn replace_in_pieces(
        txn: &mut Txn,
        entry: &mut Entry,
        len: usize,
        mut piece: impl FnMut(&mut Txn, Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<()> {
        if len > MAX_INLINE_BYTES {
            let object = Blob::create_object_in_pieces(txn, len, piece)?;
            return entry.put(txn, string(RedisEncoding::Raw, None, Some(object), Bytes::new()));
        }
        let mut bytes = piece(txn, 0..len)?;
        bytes.resize(len, 0);
        Self::replace(txn, entry, bytes.into(), RedisEncoding::Raw, None)
    }

    /// Fetches parts of strings that are about to be read, as far as one round trip goes.
    pub fn prefetch<'s>(
        txn: &mut Txn,
        parts: impl Iterator<Item = (&'s Self, Range<usize>)>,
    ) -> Result<()> {
        let blob = |string: &Self| string.entry.value()?.object.map(Blob::of_object);
        Blob::prefetch(txn, parts.filter_map(|(string, range)| Some((blob(string)?, range))))
    }

    /// Zero for a missing key.
    pub fn len(&self) -> usize {
        self.entry
            .value()
            .map_or(0, |value| value.object.map_or(value.body.len(), |o| o.len as usize))
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, txn: &mut Txn) -> Result<Option<Bytes>> {
        self.entry.exists().then(|| self.read(txn, 0..self.len())).transpose()
    }

    /// The part of `range` that lies within the string.
    pub fn read(&self, txn: &mut Txn, range: Range<usize>) -> Result<Bytes> {
        let end = range.end.min(self.len());
        let range = range.start.min(end)..end;
        match self.entry.value() {
            Some(Value { object: Some(object), .. }) => Blob::of_object(*object).read(txn, range),
            Some(value) => Ok(value.body.slice(range)),
            None => Ok(Bytes::new()),
        }
    }

    /// Sets the whole string and keeps the expiry.
    pub fn set(&mut self, txn: &mut Txn, bytes: Bytes, encoding: RedisEncoding) -> Result<()> {
        let expires_at = self.entry.expires_at();
        Self::replace(txn, &mut self.entry, bytes, encoding, expires_at)
    }

    /// Changes only the encoding, as Redis does when it gets ready to edit a string in place.
    pub fn make_raw(&mut self, txn: &mut Txn) -> Result<()> {
        match self.entry.encoding() {
            None | Some(RedisEncoding::Raw) => Ok(()),
            Some(_) => self.entry.recode(txn, RedisEncoding::Raw),
        }
    }

    /// Overwrites from `offset` on, padding with zeros, and touches only the chunks concerned.
    pub fn write(&mut self, txn: &mut Txn, offset: usize, bytes: &[u8]) -> Result<()> {
        let end = offset + bytes.len();
        let old = self.entry.value();
        let inline = old.map_or(&[][..], |value| &value.body);
        let object = match old.and_then(|value| value.object) {
            Some(object) => object,
            None if end > MAX_INLINE_BYTES => Blob::create_object(txn, inline)?,
            None => {
                let mut new = inline.to_vec();
                new.resize(new.len().max(end), 0);
                new[offset..end].copy_from_slice(bytes);
                return self.set(txn, new.into(), RedisEncoding::Raw);
            }
        };
        let mut blob = Blob::of_object(object);
        blob.write(txn, offset, bytes)?;
        let object = Some(Object { len: blob.len, ..object });
        self.entry
            .put(txn, string(RedisEncoding::Raw, self.entry.expires_at(), object, Bytes::new()))
    }
}

fn string(
    encoding: RedisEncoding,
    expires_at: Option<u64>,
    object: Option<Object>,
    body: Bytes,
) -> Value {
    Value { kind: Kind::STRING, encoding, expires_at, fields_expire_at: None, object, body }
}
