//! Reads a value from its start to its end, holding a few records at a time.

use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::Document;
use super::container::{Member, Members};
use super::node::{Collection, DAMAGED, MAX_DEPTH, Node, View};
use super::number::{Number, Packing};
use super::paged;
use crate::encoding::codec::Reader;
use crate::keyspace::blob::CHUNK_BYTES;
use crate::keyspace::txn::Txn;

/// How much of a long string is read at a time.
const STRING_PIECE_BYTES: usize = 16 * CHUNK_BYTES;
/// Where reads are round trips, what this many members refer to is fetched together.
pub const PREFETCHED_MEMBERS: usize = 128;

/// Which of the records that values refer to are about to be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Containers,
    Everything,
}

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
        self.prefetch(txn, [node], Wanted::Everything)?;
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
                let mut members = container.members(0..u64::MAX)?;
                while let Some(member) = self.next_member(txn, &mut members, Wanted::Everything)? {
                    if is_object {
                        visit(Event::Name(&member.name))?;
                    }
                    txn.charge(member.value.work())?;
                    self.walk_at(txn, member.value.view(), depth + 1, visit)?;
                }
                visit(container.collection.end())
            }
            _ => Err(DAMAGED.into()),
        }
    }

    /// The next of a container's members. Where reads are round trips, what the following ones refer to
    /// is fetched together.
    pub fn next_member(
        &self,
        txn: &mut Txn,
        members: &mut Members,
        wanted: Wanted,
    ) -> Result<Option<Member>> {
        if members.ahead.is_empty() && self.owner.is_some() && txn.records.batches_reads() {
            let batch = std::iter::from_fn(|| members.next(txn).transpose());
            members.ahead = batch.take(PREFETCHED_MEMBERS).collect::<Result<_>>()?;
            self.prefetch(txn, members.ahead.iter().map(|member| &member.value), wanted)?;
        }
        members.next(txn)
    }

    /// Fetches the first record of what these values refer to, in one round trip.
    pub fn prefetch<'n>(
        &self,
        txn: &mut Txn,
        nodes: impl IntoIterator<Item = &'n Node>,
        wanted: Wanted,
    ) -> Result<()> {
        let Some(owner) = self.owner.filter(|_| txn.records.batches_reads()) else { return Ok(()) };
        let mut unread: Vec<&[u8]> = nodes.into_iter().map(|node| &node.0[..]).collect();
        let mut keys: Vec<Key> = Vec::new();
        while let Some(value) = unread.pop() {
            match View::read(&mut Reader(value))? {
                View::LongString(reference) if wanted == Wanted::Everything => {
                    keys.push(self.blob(reference)?.first_key());
                }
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
