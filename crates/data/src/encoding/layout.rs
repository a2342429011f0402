//! The keys of all records.
//!
//! ```text
//! F                                   format
//! C                                   catalog
//! S number                            counters
//! R node-id                           front end
//! L                                   replication state
//! I                                   import
//! M keyspace name                     meta
//! O object F name                     field
//! O object P tree page                page
//! O object C blob index               chunk
//! O object X time name                field expiry
//! E keyspace shard time meta-key      expiry index entry (keyspace 0 for placeholders)
//! G time prefix                       garbage
//! ```
//!
//! A *name* is a 4-byte position, then the key's or field's bytes or their digest. The position is
//! a seeded hash, and is what a SCAN cursor holds.

use rutile_kv::Key;
use rutile_txn::{Error, Result};
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;

use crate::encoding::catalog::{Catalog, Db};
use crate::encoding::codec::{Put, Reader};

pub const FORMAT: &[u8] = b"F";
pub const CATALOG: &[u8] = b"C";
pub const MEMBERS: &[u8] = b"R";
pub const REPLICATION: &[u8] = b"L";
pub const IMPORT: &[u8] = b"I";
pub const META_TAG: u8 = b'M';
pub const OBJECT_TAG: u8 = b'O';
pub const COUNTERS_TAG: u8 = b'S';
pub const EXPIRY_TAG: u8 = b'E';
/// Follows an object's id in the keys of its chunks.
pub const CHUNK_PART: u8 = b'C';

/// Longer names are replaced by their digest, which keeps every record's key within the store's
/// limit.
const MAX_PLAIN_NAME_BYTES: usize = 512;
pub const POSITION_BYTES: usize = 4;
pub const TIME_BYTES: usize = 8;
/// The expiry index is written in order of time. Shards keep those writes from all landing on one
/// region of a cluster.
pub const EXPIRY_SHARDS: u8 = 4;
/// Placeholders have an expiry index of their own, as they outlive a flush of their keyspace.
pub const PLACEHOLDER_INDEX: Keyspace = 0;

/// What a database number points to. Flushing a database gives it a new one.
pub type Keyspace = u64;

/// A hash of a key's name, by which work is scheduled. Different names can have the same one.
pub type KeyId = u32;

/// A number that is never issued twice: the number of a counters record, and a serial number from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub issuer: u32,
    pub serial: u64,
}

impl Id {
    pub fn encode(self, out: &mut impl Put) {
        out.number(self.issuer.into());
        out.number(self.serial);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self { issuer: reader.small_number()?, serial: reader.number()? })
    }
}

/// What is needed to name a database's records: the seed of its hash.
#[derive(Clone, Copy)]
pub struct Layout {
    hasher: SipHasher13,
}

impl Layout {
    pub fn new(seed: &[u8; 16]) -> Self {
        Self { hasher: SipHasher13::new_with_key(seed) }
    }

    /// Tells one database from another, and gives nothing of the seed away.
    pub fn database_id(&self) -> u64 {
        self.hasher.hash(b"the database")
    }

    /// A name's position. Its lowest bit says whether the name is stored as a digest.
    pub fn key_id(&self, name: &[u8]) -> KeyId {
        self.hasher.hash(name) as u32 & !1 | u32::from(is_long(name))
    }

    /// The id of the key that a record is the meta record of, if it is one.
    pub fn key_id_of_record(record: &[u8]) -> Option<KeyId> {
        split_meta(record).and_then(|(_, name)| position(name)).ok()
    }

    pub(crate) fn meta_key(&self, catalog: &Catalog, db: Db, name: &[u8]) -> Key {
        self.named(metas(catalog.binding(db).keyspace), name)
    }

    pub(crate) fn named(&self, mut prefix: Key, name: &[u8]) -> Key {
        prefix.raw(&self.key_id(name).to_be_bytes());
        match is_long(name) {
            true => prefix.raw(&Sha256::digest(name)),
            false => prefix.raw(name),
        }
        prefix
    }
}

pub fn is_long(name: &[u8]) -> bool {
    name.len() > MAX_PLAIN_NAME_BYTES
}

pub fn position(stored_name: &[u8]) -> Result<u32> {
    Reader(stored_name).array().map(u32::from_be_bytes)
}

/// The bytes of a stored name, unless only their digest is there.
pub fn plain_name(stored_name: &[u8]) -> Result<Option<&[u8]>> {
    Ok((position(stored_name)? & 1 == 0).then(|| &stored_name[POSITION_BYTES..]))
}

fn tagged(tag: u8, number: u64) -> Key {
    let mut key = Key::new();
    key.byte(tag);
    key.number(number);
    key
}

pub fn joined(prefix: &[u8], suffix: &[u8]) -> Key {
    let mut key = Key::from_slice(prefix);
    key.raw(suffix);
    key
}

pub fn counters(number: u32) -> Key {
    tagged(COUNTERS_TAG, number.into())
}

/// The record that a writer locks before all others. It is never written.
pub fn writer_lock(counters: u32) -> Key {
    tagged(b'B', counters.into())
}

pub fn member(node_id: u32) -> Key {
    tagged(MEMBERS[0], node_id.into())
}

pub fn metas(keyspace: Keyspace) -> Key {
    tagged(META_TAG, keyspace)
}

/// A meta record's keyspace and stored name.
pub fn split_meta(record: &[u8]) -> Result<(Keyspace, &[u8])> {
    let mut reader = Reader(record);
    if reader.byte()? != META_TAG {
        return Err(Error::Corrupt("a meta record was expected"));
    }
    Ok((reader.number()?, reader.0))
}

pub fn object(object: Id) -> Key {
    let mut key = Key::from_slice(&[OBJECT_TAG]);
    object.encode(&mut key);
    key
}

fn object_part(id: Id, part: u8) -> Key {
    let mut key = object(id);
    key.byte(part);
    key
}

pub fn fields(object: Id) -> Key {
    object_part(object, b'F')
}

pub fn field_expiries(object: Id) -> Key {
    object_part(object, b'X')
}

pub fn page(object: Id, tree: u8, page: u64) -> Key {
    let mut key = object_part(object, b'P');
    key.byte(tree);
    key.number(page);
    key
}

pub fn chunks(object: Id, blob: Id) -> Key {
    let mut key = object_part(object, CHUNK_PART);
    blob.encode(&mut key);
    key
}

pub fn expiry_index(keyspace: Keyspace) -> Key {
    tagged(EXPIRY_TAG, keyspace)
}

pub fn expiry_shard(keyspace: Keyspace, shard: u8) -> Key {
    joined(&expiry_index(keyspace), &[shard])
}

pub fn expiry_entry(keyspace: Keyspace, time: u64, meta: &[u8]) -> Result<Key> {
    let shard = (position(split_meta(meta)?.1)? >> 1) % u32::from(EXPIRY_SHARDS);
    Ok(timed(&expiry_shard(keyspace, shard as u8), time, meta))
}

pub const GARBAGE: &[u8] = b"G";

/// The key of an entry in a queue that is ordered by time.
pub fn timed(queue: &[u8], time: u64, subject: &[u8]) -> Key {
    let mut key = joined(queue, &time.to_be_bytes());
    key.raw(subject);
    key
}

/// The time and subject of an entry in `queue`.
pub fn split_timed<'a>(queue: &[u8], key: &'a [u8]) -> Result<(u64, &'a [u8])> {
    let mut reader = Reader(key);
    reader.raw(queue.len())?;
    Ok((u64::from_be_bytes(reader.array::<TIME_BYTES>()?), reader.0))
}

/// The least key after all that start with `prefix`. Every prefix starts with an ASCII tag.
pub fn end_of(prefix: &[u8]) -> Key {
    let mut end = Key::from_slice(prefix);
    while let Some(last) = end.pop() {
        if last < u8::MAX {
            end.push(last + 1);
            break;
        }
    }
    end
}

/// The least key after `key`.
pub fn after(key: &[u8]) -> Key {
    joined(key, &[0])
}
