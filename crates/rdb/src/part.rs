//! What values are made of, whatever their encoding.

use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    String,
    List,
    Set,
    SortedSet,
    Hash,
    Array,
    Stream,
}

/// Times are Unix milliseconds. Members are not checked for repeats, which would take memory.
///
/// A stream is its entries in order, its `Info`, and then for each `Group` that group's `Pending`
/// entries in order and its consumers. Each `Consumer` is followed by the ids that it has `Claimed`.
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
    Info(StreamInfo),
    Group(Group),
    Pending(Pending),
    Consumer(Consumer),
    Claimed(StreamId),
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
                Self::Entry(_, words) => words.iter().map(|w| size_of::<Bytes>() + w.len()).sum(),
                Self::Group(Group { name, .. }) | Self::Consumer(Consumer { name, .. }) => {
                    name.len()
                }
                Self::Info(_) | Self::Pending(_) | Self::Claimed(_) => 0,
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
