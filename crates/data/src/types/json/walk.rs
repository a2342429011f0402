//! Reads a value from its start to its end, holding a few records at a time.

use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::Document;
use super::container::{Container, Member};
use super::node::{Collection, DAMAGED, MAX_DEPTH, Node, View};
use super::number::{Number, Packing};
use super::paged;
use crate::encoding::codec::Reader;
use crate::keyspace::blob::CHUNK_BYTES;
use crate::keyspace::txn::Txn;

/// How much of a long string is read at a time.
const STRING_PIECE_BYTES: usize = 16 * CHUNK_BYTES;
/// Where reads are round trips, what this many members refer to is fetched together.
const PREFETCHED_MEMBERS: usize = 128;

#[derive(Clone, Copy)]
pub enum Event<'a> {
    Null,
    Bool(bool),
    Number(Number),
    /// A piece of a string of so many `bytes`. An empty string has one piece.
    String {
        bytes: u64,
        offset: u64,
        piece: &'a [u8],
    },
    Array {
        len: u64,
        packing: Packing,
    },
    EndArray,
    Object {
        len: u64,
    },
    /// Comes before each value in an object.
    Name(&'a [u8]),
    EndObject,
}

impl Collection {
    fn start(self, len: u64) -> Event<'static> {
        match self {
            Self::Array(packing) => Event::Array { len, packing },
            Self::Object => Event::Object { len },
        }
    }

    fn end(self) -> Event<'static> {
        if self == Self::Object { Event::EndObject } else { Event::EndArray }
    }
}

type Outcome<E> = std::result::Result<(), E>;

impl Document {
    /// Gives each part of a value to `visit`, in order.
    pub fn walk<E: From<Error>>(
        &self,
        txn: &mut Txn,
        node: &Node,
        visit: &mut impl FnMut(Event) -> Outcome<E>,
    ) -> Outcome<E> {
        txn.charge(node.work())?;
        self.prefetch(txn, [node])?;
        self.walk_at(txn, node.view(), 0, visit)
    }

    fn walk_at<E: From<Error>>(
        &self,
        txn: &mut Txn,
        view: View,
        depth: usize,
        visit: &mut impl FnMut(Event) -> Outcome<E>,
    ) -> Outcome<E> {
        match view {
            View::Null => visit(Event::Null),
            View::Bool(truth) => visit(Event::Bool(truth)),
            View::Number(number) => visit(Event::Number(number)),
            View::String(piece) => {
                visit(Event::String { bytes: piece.len() as u64, offset: 0, piece })
            }
            View::LongString(reference) if reference.len > 0 => {
                let (blob, len) = (self.blob(reference)?, reference.len as usize);
                (0..len).step_by(STRING_PIECE_BYTES).try_for_each(|start| {
                    let piece = &blob.read(txn, start..len.min(start + STRING_PIECE_BYTES))?;
                    visit(Event::String { bytes: blob.len, offset: start as u64, piece })
                })
            }
            View::Inline { collection, len, members } if depth < MAX_DEPTH => {
                visit(collection.start(len))?;
                let mut reader = Reader(members);
                for _ in 0..len {
                    if collection == Collection::Object {
                        visit(Event::Name(reader.sized()?))?;
                    }
                    self.walk_at(txn, View::read(&mut reader)?, depth + 1, visit)?;
                }
                if reader.is_empty() { visit(collection.end()) } else { Err(DAMAGED.into()) }
            }
            View::Paged { is_object, number } if depth < MAX_DEPTH => {
                let container = self.open_paged(txn, is_object, number)?;
                visit(container.collection.start(container.len()))?;
                self.for_each_member(txn, &container, &mut |txn, Member { name, value }| {
                    if is_object {
                        visit(Event::Name(name))?;
                    }
                    txn.charge(value.work())?;
                    self.walk_at(txn, value.view(), depth + 1, visit)
                })?;
                visit(container.collection.end())
            }
            _ => Err(DAMAGED.into()),
        }
    }

    /// For a caller that goes on to read all that the members refer to.
    pub(super) fn for_each_member<E: From<Error>>(
        &self,
        txn: &mut Txn,
        container: &Container,
        visit: &mut dyn FnMut(&mut Txn, &Member) -> Outcome<E>,
    ) -> Outcome<E> {
        let batch_len = if txn.records.batches_reads() { PREFETCHED_MEMBERS } else { 1 };
        let (mut members, mut batch) = (container.members(0..u64::MAX)?, Vec::new());
        loop {
            batch.clear();
            while batch.len() < batch_len
                && let Some(member) = members.next(txn)?
            {
                batch.push(member);
            }
            self.prefetch(txn, batch.iter().map(|member| &member.value))?;
            batch.iter().try_for_each(|member| visit(txn, member))?;
            if batch.len() < batch_len {
                return Ok(());
            }
        }
    }

    /// Fetches the first record of all that these values refer to, in one round trip.
    pub fn prefetch<'n>(
        &self,
        txn: &mut Txn,
        nodes: impl IntoIterator<Item = &'n Node>,
    ) -> Result<()> {
        let Some(owner) = self.owner.filter(|_| txn.records.batches_reads()) else { return Ok(()) };
        let mut unread: Vec<&[u8]> = nodes.into_iter().map(|node| &node.0[..]).collect();
        let mut keys: Vec<Key> = Vec::new();
        while let Some(value) = unread.pop() {
            match View::read(&mut Reader(value))? {
                View::LongString(reference) => keys.push(self.blob(reference)?.first_key()),
                View::Paged { number: number @ 1.., .. } => {
                    keys.push(paged::head_key(owner, number))
                }
                View::Inline { collection, len, members } => {
                    let mut reader = Reader(members);
                    for _ in 0..len {
                        unread.push(collection.read_member(&mut reader)?.1);
                    }
                }
                _ => {}
            }
        }
        txn.records.prefetch(keys)
    }
}
