//! The keys of all records.
//!
//! A record is at the *root*, or in one slot of one keyspace. That place is its [`Home`], and leads
//! its key: nothing for the root, and `K keyspace slot` for a slot. Then comes a tag:
//!
//! ```text
//! at the root                    in a slot
//! F                                                       format
//! C                                                       catalog
//! S number                       S                        counters
//! R node-id                                               front end
//! Y                                                       backup state
//! L                                                       replication state
//! I                                                       import
//! J ...                                                   the change log
//!                                M name                   meta
//! O object ...                   O object ...             the records of an object
//! E keyspace shard time meta     E owner time meta        expiry index entry
//! G time prefix                  G owner time prefix      garbage
//! P prefix                                                purge order
//! X keyspace                                              mark of foreign objects
//! ```
//!
//! An object has fields (`F name`), pages (`P tree page`), chunks (`C blob index`) and field expiries
//! (`X time name`).
//!
//! A *name* is a 4-byte position, then the key's or field's bytes or their digest. The position is
//! a seeded hash.

use rutile_kv::Key;
use rutile_txn::{Error, Result};
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;

use crate::encoding::catalog::{Catalog, Db};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::slot::{SLOT_BITS, SLOTS, Slot, slot_of};

pub const FORMAT: &[u8] = b"F";
pub const CATALOG: &[u8] = b"C";
pub const BACKUP: &[u8] = b"Y";
pub const FRONT_ENDS: &[u8] = b"R";
pub const REPLICATION: &[u8] = b"L";
pub const IMPORT: &[u8] = b"I";
pub const KEYSPACE_TAG: u8 = b'K';
pub const META_TAG: u8 = b'M';
pub const OBJECT_TAG: u8 = b'O';
pub const COUNTERS_TAG: u8 = b'S';
pub const EXPIRY_TAG: u8 = b'E';
pub const GARBAGE_TAG: u8 = b'G';
pub const PURGE_TAG: u8 = b'P';
pub const FOREIGN_OBJECTS_TAG: u8 = b'X';
/// Follows an object's id in the keys of its chunks.
pub const CHUNK_PART: u8 = b'C';
const FIELD_PART: u8 = b'F';

/// Longer names are replaced by their digest, which keeps every record's key within the store's
/// limit.
const MAX_PLAIN_NAME_BYTES: usize = 512;
pub const POSITION_BYTES: usize = 4;
pub const TIME_BYTES: usize = 8;
/// An expiry index is written in order of time. At the root, shards keep those writes from all
/// landing on one region of a cluster.
pub const EXPIRY_SHARDS: u8 = 4;
/// Placeholders have an expiry index of their own, as they outlive a flush of their keyspace.
pub const PLACEHOLDER_INDEX: Keyspace = 0;

/// What a database number points to. Flushing a database gives it a new one.
pub type Keyspace = u64;

/// A hash of a key's name, by which work is scheduled. Different names can have the same one.
pub type NameHash = u32;

/// Where a record lives: in one slot of one keyspace, or at the root. The records of a home are next
/// to each other, and so nearly always in one region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Home(pub u64);

impl Home {
    /// No database is on keyspace 0.
    pub const ROOT: Self = Self(0);

    pub fn new(keyspace: Keyspace, slot: Slot) -> Self {
        Self(keyspace << SLOT_BITS | u64::from(slot))
    }

    pub fn all_of(keyspace: Keyspace) -> impl Iterator<Item = Self> + Clone {
        (0..SLOTS).map(move |slot| Self::new(keyspace, slot))
    }

    pub fn keyspace(self) -> Keyspace {
        self.0 >> SLOT_BITS
    }

    pub fn slot(self) -> Slot {
        self.0 as Slot % SLOTS
    }

    /// What the keys of its records with this tag start with.
    pub fn key(self, tag: u8) -> Key {
        let mut key = Key::new();
        self.put_prefix(tag, &mut key);
        key
    }

    fn put_prefix(self, tag: u8, key: &mut Key) {
        if self != Self::ROOT {
            key.byte(KEYSPACE_TAG);
            key.number(self.keyspace());
            self.slot().to_be_bytes().into_iter().for_each(|byte| key.byte(byte));
        }
        key.byte(tag);
    }
}

/// A record's home, and the rest of its key, which starts with its tag.
pub fn split_home(record: &[u8]) -> Result<(Home, &[u8])> {
    let [KEYSPACE_TAG, rest @ ..] = record else { return Ok((Home::ROOT, record)) };
    let mut reader = Reader(rest);
    let (keyspace, slot) = (reader.number()?, Slot::from_be_bytes(reader.array()?));
    let home = Home::new(keyspace, slot);
    match keyspace != 0 && (home.keyspace(), home.slot()) == (keyspace, slot) {
        true => Ok((home, reader.0)),
        false => Err(Error::Corrupt("a record is in no slot")),
    }
}

pub fn tag_of(record: &[u8]) -> Option<u8> {
    split_home(record).ok()?.1.first().copied()
}

/// A number that is never issued twice: a counters record, and a serial number from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    /// The number of a counters record at the root, or the [`Home`] of one in a slot, which is larger.
    pub issuer: u64,
    pub serial: u64,
    /// For an object, where its records are. They stay there when its key is renamed or moved.
    pub home: Home,
}

impl Id {
    /// Leaves the home out.
    pub fn encode(self, out: &mut impl Put) {
        out.number(self.issuer);
        out.number(self.serial);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self { issuer: reader.number()?, serial: reader.number()?, home: Home::ROOT })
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
    pub fn store_identity(&self) -> u64 {
        self.hasher.hash(b"the database")
    }

    /// A name's position. Its lowest bit says whether the name is stored as a digest.
    pub fn name_hash(&self, name: &[u8]) -> NameHash {
        self.hasher.hash(name) as u32 & !1 | u32::from(is_long(name))
    }

    /// The id of the key that a record is the meta record of, if it is one.
    pub fn name_hash_of_record(record: &[u8]) -> Option<NameHash> {
        split_meta(record).and_then(|(_, name)| position(name)).ok()
    }

    /// Whether a record belongs to an object, so that whoever writes it also writes the object's
    /// meta record or its garbage entry.
    pub fn is_conflict_exempt(record: &[u8]) -> bool {
        tag_of(record) == Some(OBJECT_TAG)
    }

    pub(crate) fn meta_key(&self, catalog: &Catalog, db: Db, name: &[u8]) -> Key {
        self.meta_key_in(catalog.binding(db).keyspace, name)
    }

    pub(crate) fn meta_key_in(&self, keyspace: Keyspace, name: &[u8]) -> Key {
        let mut key = Key::new();
        Home::new(keyspace, slot_of(name)).put_prefix(META_TAG, &mut key);
        self.put_name(name, &mut key);
        key
    }

    /// The key of a row in an object's table.
    pub(crate) fn field(&self, object: Id, name: &[u8]) -> Key {
        let mut key = Key::new();
        put_object_part(object, FIELD_PART, &mut key);
        self.put_name(name, &mut key);
        key
    }

    pub(crate) fn named(&self, mut prefix: Key, name: &[u8]) -> Key {
        self.put_name(name, &mut prefix);
        prefix
    }

    fn put_name(&self, name: &[u8], key: &mut Key) {
        self.name_hash(name).to_be_bytes().into_iter().for_each(|byte| key.byte(byte));
        match is_long(name) {
            true => key.raw(&Sha256::digest(name)),
            false => key.raw(name),
        }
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

/// A writer's counters record at the root.
pub fn counters(number: u32) -> Key {
    tagged(COUNTERS_TAG, number.into())
}

/// The record that a writer locks before all others. It is never written.
pub fn writer_lock(writer_id: u32) -> Key {
    tagged(b'B', writer_id.into())
}

/// The record that leaves all records with this prefix to be purged.
pub fn purge_order(prefix: &[u8]) -> Key {
    joined(&[PURGE_TAG], prefix)
}

/// The record that says that a keyspace's keys and the objects in its slots are not all each other's.
pub fn foreign_objects_mark(keyspace: Keyspace) -> Key {
    tagged(FOREIGN_OBJECTS_TAG, keyspace)
}

pub fn front_end(node_id: u32) -> Key {
    tagged(FRONT_ENDS[0], node_id.into())
}

/// What the keys of all records in a keyspace's slots start with.
pub fn keyspace(keyspace: Keyspace) -> Key {
    tagged(KEYSPACE_TAG, keyspace)
}

/// A meta record's home and stored name.
pub fn split_meta(record: &[u8]) -> Result<(Home, &[u8])> {
    match split_home(record)? {
        (home, [META_TAG, name @ ..]) if home != Home::ROOT => Ok((home, name)),
        _ => Err(Error::Corrupt("a meta record was expected")),
    }
}

pub fn object(object: Id) -> Key {
    let mut key = object.home.key(OBJECT_TAG);
    object.encode(&mut key);
    key
}

/// The object that a record belongs to, if any.
pub fn object_of(record: &[u8]) -> Option<Id> {
    let (home, [OBJECT_TAG, rest @ ..]) = split_home(record).ok()? else { return None };
    Some(Id { home, ..Id::decode(&mut Reader(rest)).ok()? })
}

fn object_part(id: Id, part: u8) -> Key {
    let mut key = Key::new();
    put_object_part(id, part, &mut key);
    key
}

/// The keys that every command needs are built in place, since moving a key that has just been written
/// byte by byte stalls the processor.
fn put_object_part(id: Id, part: u8, key: &mut Key) {
    id.home.put_prefix(OBJECT_TAG, key);
    id.encode(key);
    key.byte(part);
}

pub fn fields(object: Id) -> Key {
    object_part(object, FIELD_PART)
}

pub fn field_expiries(object: Id) -> Key {
    object_part(object, b'X')
}

pub fn bit_pages(object: Id) -> Key {
    object_part(object, b'B')
}

pub fn page(object: Id, tree: u64, page: u64) -> Key {
    let mut key = Key::new();
    put_object_part(object, b'P', &mut key);
    key.number(tree);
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

/// Where a meta record is listed in the expiry index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpiryIndex {
    /// At the root, with the keys of its keyspace.
    Keys,
    /// At the root, with all placeholders.
    Placeholders,
    /// In its slot.
    Slot(QueueOwner),
}

pub fn expiry_entry(index: ExpiryIndex, time: u64, meta: &[u8]) -> Result<Key> {
    let (home, name) = split_meta(meta)?;
    let shard = ((position(name)? >> 1) % u32::from(EXPIRY_SHARDS)) as u8;
    let queue = match index {
        ExpiryIndex::Keys => expiry_shard(home.keyspace(), shard),
        ExpiryIndex::Placeholders => expiry_shard(PLACEHOLDER_INDEX, shard),
        ExpiryIndex::Slot(owner) => SlotQueue { home, tag: EXPIRY_TAG, owner }.prefix(),
    };
    Ok(timed(&queue, time, meta))
}

/// The garbage queue at the root.
pub const GARBAGE: &[u8] = &[GARBAGE_TAG];

/// The expiry index or the garbage queue that one front end keeps in one slot. Each front end sweeps
/// what it has queued, so sweeping grows with the writers and they never meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotQueue {
    pub home: Home,
    pub tag: u8,
    pub owner: QueueOwner,
}

/// The low byte of a front end's node id.
pub type QueueOwner = u8;

impl SlotQueue {
    pub fn prefix(self) -> Key {
        joined(&self.home.key(self.tag), &[self.owner])
    }
}

/// The time and subject of an entry in any expiry index or garbage queue, and the queue if it is in
/// a slot.
pub fn split_entry(entry: &[u8]) -> Result<(Option<SlotQueue>, u64, &[u8])> {
    let (home, rest) = split_home(entry)?;
    let mut reader = Reader(rest);
    let tag = reader.byte()?;
    let queue =
        reader.when(home != Home::ROOT, Reader::byte)?.map(|owner| SlotQueue { home, tag, owner });
    if queue.is_none() && tag == EXPIRY_TAG {
        let _keyspace_and_shard = (reader.number()?, reader.byte()?);
    }
    Ok((queue, u64::from_be_bytes(reader.array::<TIME_BYTES>()?), reader.0))
}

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
