//! The meta record: a key's type, expiry and stamp, and its whole value if that is small.

use bytes::Bytes;
use rutile_txn::{Error, Result};

use crate::encoding::codec::{Put, Reader, flag};
use crate::encoding::counters::Counts;
use crate::encoding::layout::{ExpiryIndex, Home, Id, QueueOwner};

/// A data type's number in meta records, from 1 to 15. Each type's folder defines its constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub(crate) u8);

/// The encoding that Redis would use for the value, which OBJECT ENCODING reports. It does not choose
/// the value's records, but behaviour that Redis ties to it follows it, such as the order of fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedisEncoding {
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

impl RedisEncoding {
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

/// The records in which a large value lives. They are named by an id and not by their key, so that
/// renaming the key moves none of them.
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
    pub encoding: RedisEncoding,
    pub expires_at: Option<u64>,
    /// No field expires before this.
    pub fields_expire_at: Option<u64>,
    pub object: Option<Object>,
    /// The type's own data: the whole value if it is small, or else a description of the object.
    pub body: Bytes,
}

/// A key that is watched while missing has a placeholder: a record with a stamp and no value.
pub struct Meta {
    /// New with every change to the key.
    pub stamp: Id,
    /// The time of the key's entry in the expiry index. Nothing in the key expires before it.
    pub sweep_due_at: Option<u64>,
    /// Whose queue in the key's slot has that entry. `None` if it is at the root.
    pub expiry_queue_owner: Option<QueueOwner>,
    /// The key's name, when the record's key holds only its digest.
    pub long_name: Option<Object>,
    pub value: Option<Value>,
}

const EXPIRES: u8 = 1;
const FIELDS_EXPIRE: u8 = 2;
/// The time in the expiry index is not the key's expiry time.
const INDEX_TIME: u8 = 4;
const LONG_NAME: u8 = 8;
const OBJECT: u8 = 16;
const INDEX_IN_SLOT: u8 = 32;
const LONG_NAME_IN_SLOT: u8 = 64;
const OBJECT_IN_SLOT: u8 = 128;
/// This much of a string counts as one member.
const BYTES_PER_MEMBER: u64 = 128;
/// Covers the usual header, so that encoding allocates once. Every key's size includes it, which makes
/// it part of the format.
const HEADER_BYTES: usize = 24;
/// No key counts as larger, so that a damaged length cannot make a sum of sizes overflow.
const MAX_KEY_SIZE: u64 = 1 << 48;

impl Meta {
    /// What the key adds to its keyspace's counts. `record` is the key of its meta record, and
    /// `object_bytes` gives the size of a value's object.
    pub fn counts(&self, record: &[u8], object_bytes: fn(&Value) -> u64) -> Counts {
        self.value.as_ref().map_or_else(Counts::default, |value| Counts {
            keys: 1,
            expiring: value.expires_at.is_some().into(),
            in_expiry_index: self.sweep_due_at.is_some().into(),
            members: value.object.map_or(0, |object| match value.encoding {
                RedisEncoding::Raw => object.len / BYTES_PER_MEMBER,
                _ => object.len,
            }) as i64,
            bytes: ((record.len() + HEADER_BYTES + value.body.len()) as u64)
                .saturating_add(self.long_name.map_or(0, |name| name.len))
                .saturating_add(value.object.map_or(0, |_| object_bytes(value)))
                .min(MAX_KEY_SIZE) as i64,
            with_expiring_fields: value.fields_expire_at.is_some().into(),
        })
    }

    /// The objects of its long name and of its value.
    pub fn object_ids(&self) -> [Option<Id>; 2] {
        [self.long_name, self.value.as_ref().and_then(|value| value.object)].map(|it| Some(it?.id))
    }

    /// Which expiry index lists it, and at what time.
    pub fn index_entry(&self) -> Option<(ExpiryIndex, u64)> {
        let index = match self.value {
            Some(_) => self.expiry_queue_owner.map_or(ExpiryIndex::Keys, ExpiryIndex::Slot),
            None => ExpiryIndex::Placeholders,
        };
        Some((index, self.sweep_due_at?))
    }

    pub fn encode(&self) -> Bytes {
        let value = self.value.as_ref();
        let body = value.map_or(&[][..], |value| &value.body);
        let expires_at = value.and_then(|value| value.expires_at);
        let fields_expire_at = value.and_then(|value| value.fields_expire_at);
        let object = value.and_then(|value| value.object);
        let index_time = self.sweep_due_at.filter(|_| self.sweep_due_at != expires_at);
        let homes = [self.long_name, object]
            .map(|object| object.map(|it| it.id.home).filter(|home| *home != Home::ROOT));

        let mut out = Vec::with_capacity(HEADER_BYTES + body.len());
        out.byte(value.map_or(0, |value| value.kind.0 << 4 | value.encoding as u8));
        out.byte(
            flag(expires_at.is_some(), EXPIRES)
                | flag(fields_expire_at.is_some(), FIELDS_EXPIRE)
                | flag(index_time.is_some(), INDEX_TIME)
                | flag(self.long_name.is_some(), LONG_NAME)
                | flag(object.is_some(), OBJECT)
                | flag(self.expiry_queue_owner.is_some(), INDEX_IN_SLOT)
                | flag(homes[0].is_some(), LONG_NAME_IN_SLOT)
                | flag(homes[1].is_some(), OBJECT_IN_SLOT),
        );
        self.stamp.encode(&mut out);
        [expires_at, fields_expire_at, index_time].into_iter().for_each(|time| out.optional(time));
        [self.long_name, object].into_iter().flatten().for_each(|object| object.encode(&mut out));
        out.extend(self.expiry_queue_owner);
        homes.into_iter().flatten().for_each(|home| out.number(home.0));
        out.raw(body);
        out.into()
    }

    /// The type may be one that this release lacks.
    pub fn decode(record: &Bytes) -> Result<Self> {
        let mut reader = Reader(record);
        let (tag, flags, stamp) = (reader.byte()?, reader.byte()?, Id::decode(&mut reader)?);
        let expires_at = reader.when(flags & EXPIRES != 0, Reader::number)?;
        let fields_expire_at = reader.when(flags & FIELDS_EXPIRE != 0, Reader::number)?;
        let sweep_due_at = reader.when(flags & INDEX_TIME != 0, Reader::number)?.or(expires_at);
        let mut long_name = reader.when(flags & LONG_NAME != 0, Object::decode)?;
        let mut object = reader.when(flags & OBJECT != 0, Object::decode)?;
        let expiry_queue_owner = reader.when(flags & INDEX_IN_SLOT != 0, Reader::byte)?;
        for (object, bit) in [(&mut long_name, LONG_NAME_IN_SLOT), (&mut object, OBJECT_IN_SLOT)] {
            if let Some(object) = object.as_mut().filter(|_| flags & bit != 0) {
                object.id.home = Home(reader.number()?);
            }
        }
        let kind = Some(tag >> 4).filter(|number| *number != 0).map(Kind);
        let encoding = RedisEncoding::ALL.iter().find(|encoding| **encoding as u8 == tag & 0xf);
        let value = match (kind, encoding) {
            (Some(kind), Some(&encoding)) => {
                let body = reader.rest_of(record);
                Some(Value { kind, encoding, expires_at, fields_expire_at, object, body })
            }
            _ if tag == 0 => None,
            _ => return Err(Error::Corrupt("a key has an unknown type")),
        };
        Ok(Self { stamp, sweep_due_at, expiry_queue_owner, long_name, value })
    }
}
