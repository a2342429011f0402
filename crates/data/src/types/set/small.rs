//! A set that lives in its meta record. It is searched and edited in its stored form, since a
//! command needs one member of up to a few hundred.

use std::ops::Range;

use bytes::Bytes;
use rutile_resp::parse_int;
use rutile_txn::Result;

use crate::encoding::codec::{Put, Reader};

/// Every change rewrites the whole record, so it is kept to about this size.
const MAX_BYTES: usize = 1024;

#[derive(Default)]
pub struct Small {
    pub body: Bytes,
    pub len: u64,
}

impl Small {
    pub fn decode(body: &Bytes) -> Result<Self> {
        let (mut reader, mut len) = (Reader(body), 0);
        while !reader.is_empty() {
            reader.sized()?;
            len += 1;
        }
        Ok(Self { body: body.clone(), len })
    }

    pub fn has_room_for(&self, member: &[u8]) -> bool {
        self.body.len() + member.len() < MAX_BYTES
    }

    pub fn contains(&self, member: &[u8]) -> bool {
        self.find(|other| other == member).is_some()
    }

    pub fn all(&self) -> Vec<Bytes> {
        self.members().map(|(_, member)| self.body.slice_ref(member)).collect()
    }

    /// Adds a new member at the end, or with `by_value` before the first greater integer.
    pub fn insert(&mut self, member: &[u8], by_value: bool) {
        let value = parse_int(member).filter(|_| by_value);
        let greater = value.and_then(|_| self.find(|other| parse_int(other) > value));
        let (before, after) = self.body.split_at(greater.map_or(self.body.len(), |at| at.start));
        let mut body = Vec::with_capacity(self.body.len() + member.len() + 2);
        body.raw(before);
        body.sized(member);
        body.raw(after);
        (self.body, self.len) = (body.into(), self.len + 1);
    }

    pub fn remove(&mut self, member: &[u8]) -> bool {
        let Some(at) = self.find(|other| other == member) else { return false };
        self.body = [&self.body[..at.start], &self.body[at.end..]].concat().into();
        self.len -= 1;
        true
    }

    fn find(&self, accept: impl Fn(&[u8]) -> bool) -> Option<Range<usize>> {
        self.members().find(|(_, member)| accept(member)).map(|(at, _)| at)
    }

    /// Each member, and the part of the body that holds it with its length.
    fn members(&self) -> impl Iterator<Item = (Range<usize>, &[u8])> {
        let mut reader = Reader(&self.body);
        std::iter::from_fn(move || {
            let start = self.body.len() - reader.0.len();
            let member = reader.sized().ok()?;
            Some((start..self.body.len() - reader.0.len(), member))
        })
    }
}
