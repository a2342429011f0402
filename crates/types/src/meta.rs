//! The meta record: a key's type, expiry and stamp, and its whole value if that is small.

use bytes::Bytes;

use crate::catalog::Counts;
use crate::codec::{Put, Reader, flag};
use crate::layout::{Id, Keyspace, PLACEHOLDER_HINTS};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    String = 1,
    Hash = 2,
    List = 3,
    Set = 4,
    SortedSet = 5,
    Stream = 6,
}

impl Kind {
    const ALL: &[Self] =
        &[Self::String, Self::Hash, Self::List, Self::Set, Self::SortedSet, Self::Stream];

    /// The name that TYPE gives.
    pub fn name(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::Hash => "hash",
            Self::List => "list",
            Self::Set => "set",
            Self::SortedSet => "zset",
            Self::Stream => "stream",
        }
    }
}

/// The encoding that Redis would use. Clients see it in OBJECT ENCODING and, for collections, in
/// the order of members. It says nothing of how the value is stored here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Raw = 0,
    Int = 1,
    Embstr = 2,
    Listpack = 3,
    ListpackEx = 4,
    Hashtable = 5,
    Intset = 6,
    Quicklist = 7,
    Skiplist = 8,
    Stream = 9,
}

impl Encoding {
    const ALL: &[Self] = &[
        Self::Raw,
        Self::Int,
        Self::Embstr,
        Self::Listpack,
        Self::ListpackEx,
        Self::Hashtable,
        Self::Intset,
        Self::Quicklist,
        Self::Skiplist,
        Self::Stream,
    ];

    /// Of a whole new string, as SET stores it.
    pub fn of_string(value: &[u8]) -> Self {
        rutile_resp::parse_int(value).map_or_else(|| Self::of_text(value), |_| Self::Int)
    }

    /// Of a new string that is not taken for an integer.
    pub fn of_text(value: &[u8]) -> Self {
        const MAX_EMBSTR_BYTES: usize = 44;
        if value.len() <= MAX_EMBSTR_BYTES { Self::Embstr } else { Self::Raw }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Int => "int",
            Self::Embstr => "embstr",
            Self::Listpack => "listpack",
            Self::ListpackEx => "listpackex",
            Self::Hashtable => "hashtable",
            Self::Intset => "intset",
            Self::Quicklist => "quicklist",
            Self::Skiplist => "skiplist",
            Self::Stream => "stream",
        }
    }
}

/// Records of their own, under an id that hides which key they belong to.
#[derive(Clone, Copy)]
pub struct Object {
    pub id: Id,
    /// Bytes in a string, or members in a collection.
    pub len: u64,
}

impl Object {
    pub fn encode(self, out: &mut Vec<u8>) {
        self.id.encode(out);
        out.number(self.len);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self { id: Id::decode(reader)?, len: reader.count()? })
    }
}

/// What RENAME moves from one key to another.
#[derive(Clone)]
pub struct Value {
    pub kind: Kind,
    pub encoding: Encoding,
    pub expires_at: Option<u64>,
    /// No field expires before this.
    pub fields_expire_at: Option<u64>,
    pub object: Option<Object>,
    /// Up to the type: the value itself, or more about the object.
    pub body: Bytes,
}

/// A key that is watched while missing has a placeholder: a record with a stamp and no value.
pub struct Meta {
    /// New with every change to the key.
    pub stamp: Id,
    /// The time of the key's expiry hint, which is never after anything in it expires.
    pub hint_at: Option<u64>,
    /// The key's name, when the record's key holds only its digest.
    pub long_name: Option<Object>,
    pub value: Option<Value>,
}

const EXPIRES: u8 = 1;
const FIELDS_EXPIRE: u8 = 2;
/// The hint's time is not the key's expiry time.
const OTHER_HINT: u8 = 4;
const LONG_NAME: u8 = 8;
const OBJECT: u8 = 16;
/// Covers the usual header, so that encoding allocates once.
const HEADER_BYTES: usize = 24;

impl Meta {
    pub fn counts(&self) -> Counts {
        self.value.as_ref().map_or_else(Counts::default, |value| Counts {
            keys: 1,
            expiring: value.expires_at.is_some().into(),
            hinted: self.hint_at.is_some().into(),
        })
    }

    /// The queue that the hint of a key in `keyspace` is in, and its time.
    pub fn hint(&self, keyspace: Keyspace) -> Option<(Keyspace, u64)> {
        Some((if self.value.is_some() { keyspace } else { PLACEHOLDER_HINTS }, self.hint_at?))
    }

    pub fn encode(&self) -> Bytes {
        let value = self.value.as_ref();
        let body = value.map_or(&[][..], |value| &value.body);
        let expires_at = value.and_then(|value| value.expires_at);
        let fields_expire_at = value.and_then(|value| value.fields_expire_at);
        let object = value.and_then(|value| value.object);
        let other_hint = self.hint_at.filter(|_| self.hint_at != expires_at);

        let mut out = Vec::with_capacity(HEADER_BYTES + body.len());
        out.byte(value.map_or(0, |value| (value.kind as u8) << 4 | value.encoding as u8));
        out.byte(
            flag(expires_at.is_some(), EXPIRES)
                | flag(fields_expire_at.is_some(), FIELDS_EXPIRE)
                | flag(other_hint.is_some(), OTHER_HINT)
                | flag(self.long_name.is_some(), LONG_NAME)
                | flag(object.is_some(), OBJECT),
        );
        self.stamp.encode(&mut out);
        [expires_at, fields_expire_at, other_hint].into_iter().for_each(|time| out.optional(time));
        [self.long_name, object].into_iter().flatten().for_each(|object| object.encode(&mut out));
        out.raw(body);
        out.into()
    }

    pub fn decode(record: &Bytes) -> Result<Self> {
        let mut reader = Reader(record);
        let (tag, flags, stamp) = (reader.byte()?, reader.byte()?, Id::decode(&mut reader)?);
        let expires_at = reader.when(flags & EXPIRES != 0, Reader::number)?;
        let fields_expire_at = reader.when(flags & FIELDS_EXPIRE != 0, Reader::number)?;
        let hint_at = reader.when(flags & OTHER_HINT != 0, Reader::number)?.or(expires_at);
        let long_name = reader.when(flags & LONG_NAME != 0, Object::decode)?;
        let object = reader.when(flags & OBJECT != 0, Object::decode)?;
        let kind = Kind::ALL.iter().find(|kind| **kind as u8 == tag >> 4);
        let encoding = Encoding::ALL.iter().find(|encoding| **encoding as u8 == tag & 0xf);
        let value = match (kind, encoding) {
            (Some(&kind), Some(&encoding)) => {
                let body = reader.rest_of(record);
                Some(Value { kind, encoding, expires_at, fields_expire_at, object, body })
            }
            _ if tag == 0 => None,
            _ => return Err(Error::Corrupt("a key has an unknown type")),
        };
        Ok(Self { stamp, hint_at, long_name, value })
    }
}
