//! The keys of all records.
//!
//! ```text
//! F                                   format
//! C                                   catalog
//! S slot                              slot
//! R seat                              front end
//! L                                   link to a master
//! I                                   import
//! M keyspace name                     meta
//! O object F name                     field
//! O object P tree page                page
//! O object C blob index               chunk
//! O object X time name                field expiry
//! E keyspace shard time meta-key      expiry hint (keyspace 0 for placeholders)
//! G time prefix                       garbage
//! ```
//!
//! A *name* is a 4-byte position, then the key's or field's bytes or their digest. The position is
//! a seeded hash, and is what a SCAN cursor holds.

use rutile_store::Key;
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;

use crate::Result;
use crate::codec::{Put, Reader};

pub const FORMAT: &[u8] = b"F";
pub const CATALOG: &[u8] = b"C";
pub const SEATS: &[u8] = b"R";
pub const LINK: &[u8] = b"L";
pub const STAGE: &[u8] = b"I";
pub const META_TAG: u8 = b'M';
pub const OBJECT_TAG: u8 = b'O';
pub const SLOT_TAG: u8 = b'S';
pub const HINT_TAG: u8 = b'E';
/// Follows an object's id in the keys of its chunks.
pub const CHUNK_PART: u8 = b'C';

/// Longer names are replaced by their digest, which keeps every record's key within the store's limit.
const MAX_PLAIN_NAME_BYTES: usize = 512;
pub const POSITION_BYTES: usize = 4;
pub const TIME_BYTES: usize = 8;
/// Hints are written in order of time. Shards keep them from all landing on one region of a cluster.
pub const EXPIRY_SHARDS: u8 = 4;
/// Placeholders' hints are kept apart, as they outlive a flush of their keyspace.
pub const PLACEHOLDER_HINTS: Keyspace = 0;

/// What a database number points to. Flushing a database gives it a new one.
pub type Keyspace = u64;

/// Stands for a key's name, in any database, when work is scheduled. Names can share one.
pub type KeyId = u32;

/// A number that is never issued twice: a slot, and that slot's counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub slot: u32,
    pub counter: u64,
}

impl Id {
    pub fn encode(self, out: &mut impl Put) {
        out.number(self.slot.into());
        out.number(self.counter);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self { slot: reader.small_number()?, counter: reader.number()? })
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

    pub(crate) fn named(&self, mut prefix: Key, name: &[u8]) -> Key {
        prefix.raw(&self.key_id(name).to_be_bytes());
        match is_long(name) {
            true => prefix.raw(&Sha256::digest(name)),
            false => prefix.raw(name),
        }
        prefix
    }
}

/// Whether a record is about the database as a whole.
pub fn is_global(record: &[u8]) -> bool {
    [CATALOG, LINK, STAGE].contains(&record) || record.first() == Some(&SLOT_TAG)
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

pub fn slot(slot: u32) -> Key {
    tagged(SLOT_TAG, slot.into())
}

pub fn seat(seat: u32) -> Key {
    tagged(SEATS[0], seat.into())
}

pub fn metas(keyspace: Keyspace) -> Key {
    tagged(META_TAG, keyspace)
}

/// A meta record's keyspace and stored name.
pub fn split_meta(record: &[u8]) -> Result<(Keyspace, &[u8])> {
    let mut reader = Reader(record);
    if reader.byte()? != META_TAG {
        return Err(crate::Error::Corrupt("a meta record was expected"));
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

pub fn hints(keyspace: Keyspace) -> Key {
    tagged(HINT_TAG, keyspace)
}

pub fn hint_shard(keyspace: Keyspace, shard: u8) -> Key {
    joined(&hints(keyspace), &[shard])
}

pub fn hint(keyspace: Keyspace, time: u64, meta: &[u8]) -> Result<Key> {
    let shard = (position(split_meta(meta)?.1)? >> 1) % u32::from(EXPIRY_SHARDS);
    Ok(timed(&hint_shard(keyspace, shard as u8), time, meta))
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
