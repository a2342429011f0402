//! JSON documents.
//!
//! A document is one encoded value, its *root*, in the meta record. While that is small there is nothing
//! else. Beyond that, long strings become blobs, and large arrays and objects are *paged*: kept in trees
//! in the key's object. So reading or changing one value costs the way to it, and not the document.

mod audit;
mod builder;
mod cbor;
mod container;
mod edit;
mod node;
mod number;
mod paged;
mod parse;
mod pieces;
mod registration;
#[cfg(test)]
mod tests;
mod text;
mod transfer;
mod walk;

use bytes::Bytes;
use rutile_txn::Result;

pub use self::container::{Container, Member, Members};
pub use self::edit::{Found, Step};
pub use self::node::{BYTES_PER_WORK, MAX_DEPTH, Node, Type};
use self::node::{DAMAGED, View};
pub use self::number::{Number, Packing};
pub(crate) use self::registration::TYPE;
pub use self::text::{Style, TextWriter};
pub use self::walk::{Event, PREFETCHED_MEMBERS, Wanted};
use crate::encoding::catalog::Db;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::Id;
use crate::encoding::meta::{Kind, Object, RedisEncoding, Value};
use crate::keyspace::entry::Entry;
use crate::keyspace::garbage;
use crate::keyspace::txn::Txn;
use crate::types::size::USUAL_MEMBER_BYTES;

/// A key that holds a document or is missing. One that has changed must be [saved](Document::save), or
/// else its transaction rolled back.
pub struct Document {
    entry: Entry,
    root: Option<Node>,
    /// The head of the root, if that is paged.
    root_head: Bytes,
    owner: Option<Id>,
    /// The last number given to a paged container.
    last_number: u64,
    /// The size of the long strings, and of the members of the paged containers.
    object_bytes: u64,
    is_changed: bool,
}

impl Document {
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        Self::of(Entry::open(txn, db, name)?)
    }

    pub fn of(entry: Entry) -> Result<Self> {
        let (mut root, mut root_head, mut owner) = (None, Bytes::new(), None);
        let (mut last_number, mut object_bytes) = (0, 0);
        if let Some(Value { body, object, .. }) = entry.value_of(Kind::JSON)? {
            let mut reader = Reader(body);
            if let Some(object) = object {
                owner = Some(object.id);
                (object_bytes, last_number) = (reader.count()?, reader.count()?);
                root_head = body.slice_ref(reader.sized()?);
            }
            root = Some(Node(body.slice_ref(reader.0)));
            View::read(&mut reader)?;
            if !reader.is_empty() {
                return Err(DAMAGED);
            }
        }
        Ok(Self { entry, root, root_head, owner, last_number, object_bytes, is_changed: false })
    }

    /// `None` for a missing key.
    pub fn root(&self) -> Option<&Node> {
        self.root.as_ref()
    }

    /// About the bytes that the whole document takes in the store.
    pub fn bytes(&self) -> u64 {
        self.root.as_ref().map_or(0, |root| root.0.len() as u64) + self.object_bytes
    }

    /// Deletes the key, whatever has changed.
    pub fn delete(mut self, txn: &mut Txn) -> Result<()> {
        self.discard_unsaved_object(txn)?;
        self.entry.delete(txn).map(drop)
    }

    /// Stores the changes, if there are any.
    pub fn save(self, txn: &mut Txn) -> Result<()> {
        let expires_at = self.entry.expires_at();
        self.save_expiring(txn, expires_at)
    }

    fn save_expiring(mut self, txn: &mut Txn, expires_at: Option<u64>) -> Result<()> {
        let Some(Node(mut body)) = self.root.take().filter(|_| self.is_changed) else {
            return Ok(());
        };
        // Limits count a type with a feature flag by its members, each at a fixed size.
        let len = self.object_bytes.div_ceil(USUAL_MEMBER_BYTES);
        let object = self.owner.filter(|_| len > 0).map(|id| Object { id, len });
        if object.is_some() {
            let mut described = Vec::new();
            described.number(self.object_bytes);
            described.number(self.last_number);
            described.sized(&self.root_head);
            described.raw(&body);
            body = described.into();
        } else {
            self.discard_unsaved_object(txn)?;
        }
        let (kind, encoding) = (Kind::JSON, RedisEncoding::Hashtable);
        let value = Value { kind, encoding, expires_at, fields_expire_at: None, object, body };
        self.entry.put(txn, value)
    }

    /// Starts over without an object, for a root that is about to be replaced.
    fn abandon_object(&mut self, txn: &mut Txn) -> Result<()> {
        self.discard_unsaved_object(txn)?;
        (self.owner, self.root_head) = (None, Bytes::new());
        (self.last_number, self.object_bytes) = (0, 0);
        Ok(())
    }

    /// The object that the meta record names is freed when that is rewritten. One that was made since is
    /// known only here.
    fn discard_unsaved_object(&self, txn: &mut Txn) -> Result<()> {
        let saved = self.entry.value().and_then(|value| value.object).map(|object| object.id);
        match self.owner.filter(|owner| Some(*owner) != saved) {
            Some(id) => garbage::discard_object(txn, Object { id, len: 0 }),
            None => Ok(()),
        }
    }
}
