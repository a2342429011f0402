//! An array or an object that is too large to be inline.
//!
//! Its members are the elements of a tree, in their order. An object also has a sorted tree from each
//! name to its position. The headers of both are the container's *head*.

use std::ops::Range;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::Result;
use sha2::{Digest, Sha256};

use super::node::{Collection, DAMAGED};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Id};
use crate::keyspace::txn::Txn;
use crate::types::tree::{Direction, Shape, Tree};

/// A tree numbers its pages from 1.
const HEAD_PAGE: u64 = 0;
/// In the index, a longer name is replaced by its digest. Part of the format.
const MAX_PLAIN_NAME_BYTES: usize = 64;
/// About what a member's place in a page adds. It counts in the stored size, and so is part of the format.
const MEMBER_OVERHEAD_BYTES: usize = 3;
/// Members of up to this many bytes in all stay in the head, and so take one read.
const MAX_HEAD_LEAF_BYTES: usize = 4096;
/// A new container's elements go into its trees this many at a time, since each takes memory meanwhile.
const RUN_LEN: usize = 4096;

#[derive(Clone)]
pub struct Paged {
    /// Tells it from the document's other paged containers.
    pub number: u64,
    pub members: Tree,
    /// Only an object has one.
    pub index: Option<Tree>,
}

pub fn head_key(owner: Id, number: u64) -> Key {
    layout::page(owner, 2 * number, HEAD_PAGE)
}

fn shapes(number: u64) -> (Shape, Shape) {
    let members = Shape::SEQUENCE.wide().with_root_bytes(MAX_HEAD_LEAF_BYTES);
    (members.numbered(2 * number), Shape::SORTED.wide().numbered(2 * number + 1))
}

/// The length leads, so that no key is the start of another.
pub fn index_key(name: &[u8]) -> Key {
    let mut key = Key::new();
    key.number(name.len() as u64);
    match name.len() <= MAX_PLAIN_NAME_BYTES {
        true => key.raw(name),
        false => key.raw(&Sha256::digest(name)),
    }
    key
}

pub fn index_entry(name: &[u8], position: u64) -> Key {
    let mut entry = index_key(name);
    entry.number(position);
    entry
}

/// What a member of a paged container adds to its document's size.
pub fn member_bytes(collection: Collection, name: &[u8], value: &[u8]) -> u64 {
    let named = match collection {
        Collection::Object => 2 * (name.len() + MEMBER_OVERHEAD_BYTES),
        Collection::Array(_) => 0,
    };
    (named + value.len() + MEMBER_OVERHEAD_BYTES) as u64
}

impl Paged {
    /// `members` are encoded, and those of an object have distinct names.
    pub fn create(
        txn: &mut Txn,
        (owner, number): (Id, u64),
        collection: Collection,
        members: &[u8],
    ) -> Result<Self> {
        let (sequence, sorted) = shapes(number);
        let mut paged = Self { number, members: Tree::new(sequence, Some(owner)), index: None };
        let (mut reader, mut run, mut entries) = (Reader(members), Vec::new(), Vec::new());
        while !reader.is_empty() {
            let start = reader.0;
            let (name, _) = collection.read_member(&mut reader)?;
            run.push(&start[..start.len() - reader.0.len()]);
            if collection == Collection::Object {
                entries.push(index_entry(name, entries.len() as u64));
            }
            if run.len() == RUN_LEN || reader.is_empty() {
                paged.members.insert_at(txn, u64::MAX, run.drain(..))?;
            }
        }
        if collection == Collection::Object {
            entries.sort_unstable_by(|one, other| one[..].cmp(other));
            let index = paged.index.insert(Tree::new(sorted, Some(owner)));
            entries.chunks(RUN_LEN).try_for_each(|run| index.insert_at(txn, u64::MAX, run))?;
        }
        Ok(paged)
    }

    pub fn decode(owner: Id, number: u64, head: &Bytes) -> Result<(Collection, Self)> {
        let (mut reader, (sequence, sorted)) = (Reader(head), shapes(number));
        let collection = Collection::of_tag(reader.byte()?)?;
        let members = Tree::decode(sequence, Some(owner), head, &mut reader)?;
        let index = reader.when(collection == Collection::Object, |reader| {
            Tree::decode(sorted, Some(owner), head, reader)
        })?;
        let is_sound =
            members.len() > 0 && index.as_ref().is_none_or(|index| index.len() == members.len());
        is_sound.then_some((collection, Self { number, members, index })).ok_or(DAMAGED)
    }

    pub fn encode(&self, collection: Collection) -> Vec<u8> {
        let mut head = vec![collection.tag()];
        self.members.encode(&mut head);
        self.index.iter().for_each(|index| index.encode(&mut head));
        head
    }

    pub fn position_of(&self, txn: &mut Txn, name: &[u8]) -> Result<Option<u64>> {
        let Some(index) = &self.index else { return Ok(None) };
        index.value_of(txn, &index_key(name))?.map(|value| Reader(&value).count()).transpose()
    }

    /// Says where a name now is, or that it is gone.
    pub fn note_position(&mut self, txn: &mut Txn, name: &[u8], at: Option<u64>) -> Result<()> {
        let Some(index) = &mut self.index else { return Ok(()) };
        let key = index_key(name);
        match at {
            Some(position) => index.put_key(txn, &key, &index_entry(name, position)[key.len()..]),
            None => index.remove_key(txn, &key).map(drop),
        }
    }

    pub fn read(&self, txn: &mut Txn, positions: Range<u64>) -> Result<Vec<Bytes>> {
        self.members.cursor(positions, Direction::Forward).collect(txn)
    }

    /// Deletes the pages of its trees, but neither its head nor what its members refer to.
    pub fn delete_pages(&mut self, txn: &mut Txn) -> Result<()> {
        let mut trees = std::iter::once(&mut self.members).chain(&mut self.index);
        trees.try_for_each(|tree| tree.remove_range(txn, 0..u64::MAX))
    }
}
