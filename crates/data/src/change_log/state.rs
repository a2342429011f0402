//! The record that says where the change log begins and ends, and who reads it.

use std::collections::BTreeMap;
use std::fmt;

use rutile_kv::Snapshot;
use rutile_txn::Result;

use crate::encoding::change_log::STATE;
use crate::encoding::codec::{self, Put};

/// With the names that the server gives them, this many readers fit into the record.
const MAX_READERS: usize = 256;
/// A reader that stays away through more restarts than this needs a snapshot.
const MAX_FORKS: usize = 16;

/// Names an unbroken run of the log. To a replica it is the replication id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HistoryId(pub [u8; 20]);

impl HistoryId {
    pub fn parse(hex: &[u8]) -> Option<Self> {
        let (pairs, []) = hex.as_chunks::<2>() else { return None };
        let digit = |digit: u8| char::from(digit).to_digit(16);
        let bytes = pairs.iter().map(|[high, low]| Some((digit(*high)? * 16 + digit(*low)?) as u8));
        bytes.collect::<Option<Vec<_>>>()?.try_into().ok().map(Self)
    }
}

impl fmt::Display for HistoryId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub history: HistoryId,
    /// How many bytes of commands lie before it.
    pub offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// No more than this much of the log is kept for the reader.
    pub max_bytes: u64,
    /// The reader is forgotten this long after it was last registered.
    pub life_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reader {
    pub name: String,
    /// It needs what follows this.
    pub offset: u64,
    pub max_bytes: u64,
    pub expires_at: u64,
    pub replica: Option<ReplicaStatus>,
}

/// What all front ends know of a replica that is connected to one of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaStatus {
    pub ip: String,
    pub port: u16,
    /// It has its snapshot, and is being sent the stream.
    pub is_online: bool,
    /// The offset that it has last acknowledged.
    pub acknowledged: Option<u64>,
    /// When it did that, or else came online.
    pub heard_at: u64,
}

impl ReplicaStatus {
    pub fn lag_seconds(&self, now_ms: u64) -> u64 {
        now_ms.saturating_sub(self.heard_at) / 1000
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogState {
    pub history: HistoryId,
    /// The offsets that can be read. They go on from one history to the next.
    pub start: u64,
    pub end: u64,
    /// Where the last commit ends. Only signals follow it.
    pub last_commit_end: u64,
    /// The records up to this offset have been deleted.
    pub(super) trimmed: u64,
    /// Where the histories that this one continues were left, oldest first.
    pub(super) forks: Vec<Position>,
    /// For each writer, the timestamp of its last entry that has been ordered.
    pub(super) ordered: BTreeMap<u32, u64>,
    pub readers: Vec<Reader>,
}

impl LogState {
    pub fn is_on(&self) -> bool {
        !self.readers.is_empty()
    }

    /// Whether it is off, and nothing of it is left to delete.
    pub fn is_idle(&self) -> bool {
        !self.is_on() && self.trimmed == self.end
    }

    pub fn tip(&self) -> Position {
        Position { history: self.history, offset: self.end }
    }

    /// Whether a reader can go on from `position`.
    pub fn holds(&self, position: Position) -> bool {
        let reaches =
            |end: &Position| end.history == position.history && position.offset <= end.offset;
        self.is_on()
            && position.offset >= self.start
            && (reaches(&self.tip()) || self.forks.iter().any(reaches))
    }

    /// The replicas whose front ends have lately vouched for them.
    pub fn replicas(&self, now_ms: u64) -> impl Iterator<Item = &ReplicaStatus> {
        let live = self.readers.iter().filter(move |reader| reader.expires_at >= now_ms);
        live.filter_map(|reader| reader.replica.as_ref())
    }

    /// How many of them are keeping up, as `min-replicas-to-write` counts them.
    pub fn good_replicas(&self, now_ms: u64, max_lag_seconds: u64) -> u64 {
        let is_good =
            |it: &&ReplicaStatus| it.is_online && it.lag_seconds(now_ms) <= max_lag_seconds;
        self.replicas(now_ms).filter(is_good).count() as u64
    }

    /// Makes all that has been ordered unreadable.
    pub(super) fn begin_history(&mut self) {
        (self.history, self.start) = (HistoryId(rand::random()), self.end);
        self.forks.clear();
    }

    /// Goes on under a new id. A reader that has got further under the old one then falls off.
    pub(super) fn fork(&mut self) {
        self.forks.push(self.tip());
        self.forks.drain(..self.forks.len().saturating_sub(MAX_FORKS));
        self.history = HistoryId(rand::random());
    }

    /// The offset before which no reader needs anything.
    pub(super) fn needed_from(&self) -> u64 {
        let needs = |reader: &Reader| reader.offset.max(self.end.saturating_sub(reader.max_bytes));
        self.readers.iter().map(needs).min().unwrap_or(self.end).max(self.start)
    }

    pub(super) fn register(
        &mut self,
        name: &str,
        offset: u64,
        Retention { max_bytes, life_ms }: Retention,
        now_ms: u64,
    ) -> Result<&mut Reader> {
        if !self.is_on() {
            self.begin_history();
        }
        let known = self.readers.iter().position(|reader| reader.name == name);
        let index = known.unwrap_or(self.readers.len());
        if index >= MAX_READERS {
            let cause = format!("the change log has {MAX_READERS} readers already");
            return Err(rutile_kv::Error::Failed(cause).into());
        } else if known.is_none() {
            self.readers.push(Reader { name: name.into(), ..Reader::default() });
        }
        let reader = &mut self.readers[index];
        (reader.offset, reader.max_bytes) = (offset, max_bytes);
        reader.expires_at = now_ms.saturating_add(life_ms);
        Ok(reader)
    }

    pub(super) fn read(snapshot: &dyn Snapshot) -> Result<Self> {
        let Some(record) = snapshot.get(STATE)? else { return Ok(Self::default()) };
        let input = &mut codec::Reader(&record);
        let mut state = Self {
            history: HistoryId(input.array()?),
            trimmed: input.count()?,
            start: input.count()?,
            last_commit_end: input.count()?,
            end: input.count()?,
            ..Self::default()
        };
        for _ in 0..input.number()? {
            let history = HistoryId(input.array()?);
            state.forks.push(Position { history, offset: input.count()? });
        }
        for _ in 0..input.number()? {
            state.ordered.insert(input.small_number()?, input.number()?);
        }
        while !input.is_empty() {
            let (name, offset) = (input.text()?, input.number()?);
            let (max_bytes, expires_at, kind) = (input.number()?, input.number()?, input.byte()?);
            let replica = input.when(kind > 0, |input| {
                Ok(ReplicaStatus {
                    is_online: kind > 1,
                    ip: input.text()?,
                    port: u16::from_be_bytes(input.array()?),
                    acknowledged: input.number()?.checked_sub(1),
                    heard_at: input.number()?,
                })
            })?;
            state.readers.push(Reader { name, offset, max_bytes, expires_at, replica });
        }
        Ok(state)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = self.history.0.to_vec();
        for number in [self.trimmed, self.start, self.last_commit_end, self.end] {
            out.number(number);
        }
        out.number(self.forks.len() as u64);
        for fork in &self.forks {
            out.raw(&fork.history.0);
            out.number(fork.offset);
        }
        out.number(self.ordered.len() as u64);
        for (writer, timestamp) in &self.ordered {
            out.number((*writer).into());
            out.number(*timestamp);
        }
        for reader in &self.readers {
            out.sized(reader.name.as_bytes());
            [reader.offset, reader.max_bytes, reader.expires_at]
                .into_iter()
                .for_each(|n| out.number(n));
            out.byte(reader.replica.as_ref().map_or(0, |replica| 1 + u8::from(replica.is_online)));
            if let Some(replica) = &reader.replica {
                out.sized(replica.ip.as_bytes());
                out.raw(&replica.port.to_be_bytes());
                out.number(replica.acknowledged.map_or(0, |offset| offset + 1));
                out.number(replica.heard_at);
            }
        }
        out
    }
}
