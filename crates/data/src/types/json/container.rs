//! An array or an object that has been opened, whether it is inline or paged.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use rutile_txn::Result;

use super::node::{Collection, DAMAGED, Node};
use super::number::Packing;
use super::paged::Paged;
use crate::encoding::codec::Reader;
use crate::keyspace::txn::Txn;
use crate::types::tree::{Cursor, Direction};

/// It must not be used after its document has changed.
pub struct Container {
    pub(super) collection: Collection,
    pub(super) storage: Storage,
}

pub(super) enum Storage {
    Inline { len: u64, members: Bytes },
    Paged(Box<Paged>),
}

pub struct Member {
    /// Empty in an array.
    pub name: Bytes,
    pub value: Node,
}

impl Member {
    /// Reads the member at the start of `reader`, which reads a part of `whole`.
    pub(super) fn read(collection: Collection, whole: &Bytes, reader: &mut Reader) -> Result<Self> {
        let (name, value) = collection.read_member(reader)?;
        Ok(Self { name: whole.slice_ref(name), value: Node(whole.slice_ref(value)) })
    }

    pub(super) fn encode(&self, collection: Collection) -> Bytes {
        if collection != Collection::Object {
            return self.value.0.clone();
        }
        let mut bytes = Vec::new();
        collection.write_member(&self.name, &self.value.0, &mut bytes);
        bytes.into()
    }
}

/// A run of a container's members.
pub struct Members {
    collection: Collection,
    source: Source,
    /// Members that have been taken from the source, and come first.
    pub(super) ahead: VecDeque<Member>,
}

enum Source {
    Inline { members: Bytes, unread: Range<usize> },
    Paged(Box<Cursor>),
}

impl Members {
    pub fn next(&mut self, txn: &mut Txn) -> Result<Option<Member>> {
        if let Some(member) = self.ahead.pop_front() {
            return Ok(Some(member));
        }
        match &mut self.source {
            Source::Inline { unread, .. } if unread.start == unread.end => Ok(None),
            Source::Inline { members, unread } => {
                let mut reader = Reader(&members[unread.clone()]);
                let member = Member::read(self.collection, members, &mut reader)?;
                unread.start = unread.end - reader.0.len();
                Ok(Some(member))
            }
            Source::Paged(cursor) => {
                let read =
                    |bytes: Bytes| Member::read(self.collection, &bytes, &mut Reader(&bytes));
                cursor.next(txn)?.map(read).transpose()
            }
        }
    }
}

impl Container {
    pub fn is_object(&self) -> bool {
        self.collection == Collection::Object
    }

    pub fn packing(&self) -> Packing {
        match self.collection {
            Collection::Array(packing) => packing,
            Collection::Object => Packing::Mixed,
        }
    }

    pub fn len(&self) -> u64 {
        match &self.storage {
            Storage::Inline { len, .. } => *len,
            Storage::Paged(paged) => paged.members.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// About how many members could be stepped over in the time that it takes to look one up.
    pub fn lookup_cost(&self) -> u64 {
        const PAGED_COST: u64 = 64;
        /// A search steps over this many members in the time that it takes to hand one out.
        const SKIPS_PER_MEMBER: u64 = 8;
        match &self.storage {
            Storage::Inline { len, .. } => 1 + len / SKIPS_PER_MEMBER,
            Storage::Paged(_) => PAGED_COST,
        }
    }

    /// The members at `positions`, as far as there are any.
    pub fn members(&self, positions: Range<u64>) -> Result<Members> {
        let source = match &self.storage {
            Storage::Inline { members, .. } => {
                Source::Inline { members: members.clone(), unread: self.span(members, positions)? }
            }
            Storage::Paged(paged) => {
                Source::Paged(Box::new(paged.members.cursor(positions, Direction::Forward)))
            }
        };
        Ok(Members { collection: self.collection, source, ahead: VecDeque::new() })
    }

    pub fn get(&self, txn: &mut Txn, position: u64) -> Result<Option<Member>> {
        if position >= self.len() {
            return Ok(None);
        }
        let (bytes, start) = match &self.storage {
            Storage::Inline { members, .. } => {
                (members.clone(), self.span(members, position..u64::MAX)?.start)
            }
            Storage::Paged(paged) => (paged.members.get(txn, position)?.ok_or(DAMAGED)?, 0),
        };
        Member::read(self.collection, &bytes, &mut Reader(&bytes[start..])).map(Some)
    }

    /// The position and the value of an object's member. An array has no names.
    pub fn find(&self, txn: &mut Txn, name: &[u8]) -> Result<Option<(u64, Node)>> {
        match &self.storage {
            Storage::Inline { len, members } if self.is_object() => {
                let mut reader = Reader(members);
                for position in 0..*len {
                    let (own_name, value) = self.collection.read_member(&mut reader)?;
                    if own_name == name {
                        return Ok(Some((position, Node(members.slice_ref(value)))));
                    }
                }
                Ok(None)
            }
            Storage::Inline { .. } => Ok(None),
            Storage::Paged(paged) => {
                let Some(position) = paged.position_of(txn, name)? else { return Ok(None) };
                let member = self.get(txn, position)?.filter(|member| member.name == name);
                Ok(Some((position, member.ok_or(DAMAGED)?.value)))
            }
        }
    }

    /// Where the members at `positions` lie among the inline `members`.
    pub(super) fn span(&self, members: &[u8], positions: Range<u64>) -> Result<Range<usize>> {
        let (mut reader, mut reached) = (Reader(members), 0);
        let mut offset_of = |position: u64| -> Result<usize> {
            if position >= self.len() {
                return Ok(members.len());
            }
            while reached < position {
                self.collection.read_member(&mut reader)?;
                reached += 1;
            }
            Ok(members.len() - reader.0.len())
        };
        Ok(offset_of(positions.start)?..offset_of(positions.end.max(positions.start))?)
    }
}
