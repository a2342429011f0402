//! What values are made of, whatever their encoding.

use std::ops::RangeInclusive;

use bytes::Bytes;

use crate::ModulePart;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    String,
    List,
    Set,
    SortedSet,
    Hash,
    Array,
    Stream,
    /// A document of RedisJSON. Its parts are [`Part::Module`].
    Json,
    /// A Bloom filter of RedisBloom. Its parts are [`Part::Module`].
    Bloom,
}

/// Times are Unix milliseconds. Members are not checked for repeats, which would take memory.
///
/// A stream is its entries in order, with a `Node` before each run that Redis keeps together; its
/// `Info`; its groups; and from Redis 8.6 on its `IdempotenceLimits`, each `Producer` with what it
/// has `Produced`, and its `IdempotenceCounts`. A `Group` is followed by its `Pending` entries in
/// order, each `Consumer` with the ids that it has `Claimed`, and the ids that have been `Released`.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// Some of a string's bytes. An empty string has one empty chunk.
    Chunk(Bytes),
    /// An element of a list, or a member of a set.
    Member(Bytes),
    /// The score is never NaN.
    Scored(Bytes, f64),
    Field {
        name: Bytes,
        value: Bytes,
        expires_at: Option<u64>,
    },
    /// An element of an array. Its index is below `u64::MAX`.
    Indexed(u64, Bytes),
    /// Where an array's next insertion goes, unless that is index 0. It follows the elements.
    NextIndex(u64),
    /// Names and values in turn, at least one of each.
    Entry(StreamId, Vec<Bytes>),
    /// An entry that is gone, but still takes room in its node.
    DeletedEntry(StreamId, Vec<Bytes>),
    Node,
    Info(StreamInfo),
    Group(Group),
    Pending(Pending),
    Consumer(Consumer),
    Claimed(StreamId),
    /// A pending entry with no consumer. These come in the order in which they were released.
    Released(StreamId),
    IdempotenceLimits(IdempotenceLimits),
    Producer(Bytes),
    Produced(Produced),
    IdempotenceCounts(IdempotenceCounts),
    Module(ModulePart),
}

impl Part {
    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Chunk(bytes) | Self::Member(bytes) | Self::Scored(bytes, _) => bytes.len(),
                Self::Field { name, value, .. } => name.len() + value.len(),
                Self::Indexed(_, value) => value.len(),
                Self::NextIndex(_) => 0,
                Self::Entry(_, words) | Self::DeletedEntry(_, words) => {
                    words.iter().map(|w| size_of::<Bytes>() + w.len()).sum()
                }
                Self::Group(Group { name, .. }) | Self::Consumer(Consumer { name, .. }) => {
                    name.len()
                }
                Self::Producer(name) | Self::Produced(Produced { name, .. }) => name.len(),
                Self::Info(_) | Self::Pending(_) | Self::Claimed(_) => 0,
                Self::Node | Self::Released(_) => 0,
                Self::IdempotenceLimits(_) | Self::IdempotenceCounts(_) => 0,
                Self::Module(ModulePart::Chunk(bytes)) => bytes.len(),
                Self::Module(_) => 0,
            }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub ms: u64,
    pub seq: u64,
}

impl StreamId {
    pub(crate) fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_be_bytes(bytes);
        Self { ms: (both >> 64) as u64, seq: both as u64 }
    }

    pub(crate) fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.ms) << 64 | u128::from(self.seq)).to_be_bytes()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamInfo {
    pub len: u64,
    pub last_id: StreamId,
    pub first_id: StreamId,
    pub max_deleted_id: StreamId,
    pub entries_added: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: Bytes,
    pub last_id: StreamId,
    pub entries_read: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    pub id: StreamId,
    pub delivered_at: u64,
    pub deliveries: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumer {
    pub name: Bytes,
    pub seen_at: u64,
    pub active_at: Option<u64>,
}

/// For how long a stream remembers a producer's messages, and how many of them at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdempotenceLimits {
    pub seconds: u64,
    pub messages: u64,
}

impl IdempotenceLimits {
    pub const SECONDS: RangeInclusive<u64> = 1..=86_400;
    pub const MESSAGES: RangeInclusive<u64> = 1..=10_000;
}

impl Default for IdempotenceLimits {
    fn default() -> Self {
        Self { seconds: 100, messages: 100 }
    }
}

/// How many messages of idempotent producers a stream has ever taken, and turned away as repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IdempotenceCounts {
    pub added: u64,
    pub duplicates: u64,
}

/// A message by the name that its producer gave it, and the entry that it became.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Produced {
    pub name: Bytes,
    pub id: StreamId,
}
