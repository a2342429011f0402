//! An entry's id, and the encodings that sort as what they stand for does.

use std::fmt;
use std::ops::RangeInclusive;

use rutile_kv::Key;
use rutile_txn::Result;

use crate::encoding::codec::{Put, Reader};
pub use crate::encoding::codec::{put_ordered, read_ordered};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub ms: u64,
    pub sequence: u64,
}

impl StreamId {
    /// Below every entry.
    pub const ZERO: Self = Self { ms: 0, sequence: 0 };
    pub const MAX: Self = Self { ms: u64::MAX, sequence: u64::MAX };
    pub const ALL: RangeInclusive<Self> = Self::ZERO..=Self::MAX;

    pub fn next(self) -> Option<Self> {
        u128::from(self).checked_add(1).map(Self::from)
    }

    pub fn previous(self) -> Option<Self> {
        u128::from(self).checked_sub(1).map(Self::from)
    }

    pub(super) fn encode(self, out: &mut impl Put) {
        put_ordered(out, self.ms);
        put_ordered(out, self.sequence);
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self> {
        Ok(Self { ms: read_ordered(reader)?, sequence: read_ordered(reader)? })
    }

    /// `prefix`, then this id.
    pub(super) fn key(self, prefix: &[u8]) -> Key {
        let mut key = Key::from_slice(prefix);
        self.encode(&mut key);
        key
    }
}

impl From<u128> for StreamId {
    fn from(both: u128) -> Self {
        Self { ms: (both >> 64) as u64, sequence: both as u64 }
    }
}

impl From<StreamId> for u128 {
    fn from(id: StreamId) -> Self {
        Self::from(id.ms) << 64 | Self::from(id.sequence)
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.ms, self.sequence)
    }
}

/// Each zero byte is followed by a one, and two zero bytes end the name.
pub fn put_name(out: &mut impl Put, name: &[u8]) {
    for (index, part) in name.split(|byte| *byte == 0).enumerate() {
        if index > 0 {
            out.raw(&[0, 1]);
        }
        out.raw(part);
    }
    out.raw(&[0, 0]);
}

pub fn read_name(reader: &mut Reader) -> Result<Vec<u8>> {
    let mut name = Vec::new();
    loop {
        match reader.byte()? {
            0 if reader.byte()? == 0 => return Ok(name),
            byte => name.push(byte),
        }
    }
}
