//! The records of the change log, which are all at the root.
//!
//! ```text
//! J W writer                     head: the timestamp of the writer's last entry
//! J E writer timestamp           entry: the time and sizes of one commit
//! J D writer timestamp index     chunk: some of its commands, and then of its settings, compressed
//! J I offset                     index page: the entries and signals that end at this offset, in order
//! J S                            state: the offsets, how far each writer is indexed, the readers
//! ```

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::codec::{Put, Reader, flag};

pub const TAG: u8 = b'J';
pub const STATE: &[u8] = b"JS";
pub const HEADS: &[u8] = b"JW";
pub const ENTRIES: &[u8] = b"JE";
pub const CHUNKS: &[u8] = b"JD";
pub const PAGES: &[u8] = b"JI";

pub const CHUNK_BYTES: usize = 128 << 10;
const BREAK_BIT: u8 = 1;

fn key(parts: &[&[u8]]) -> Key {
    let mut key = Key::new();
    parts.iter().for_each(|part| key.raw(part));
    key
}

pub fn head(writer: u32) -> Key {
    key(&[HEADS, &writer.to_be_bytes()])
}

/// The writer and the timestamp in a head record.
pub fn decode_head((key, value): &(Key, Bytes)) -> Result<EntryId> {
    let writer = u32::from_be_bytes(Reader(&key[HEADS.len()..]).array()?);
    Ok(EntryId { writer, timestamp: Reader(value).number()? })
}

pub fn page(end_offset: u64) -> Key {
    key(&[PAGES, &end_offset.to_be_bytes()])
}

/// Commands repeat themselves, and every byte that is saved here is spared the log, the memtable and Raft.
pub fn pack(content: &[u8]) -> Vec<u8> {
    lz4_flex::block::compress(content)
}

/// Names a commit: the timestamp of its snapshot, and the number of its counters record at the root.
/// Commits that conflict are in the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    pub timestamp: u64,
    pub writer: u32,
}

impl EntryId {
    pub fn key(self) -> Key {
        key(&[ENTRIES, &self.writer.to_be_bytes(), &self.timestamp.to_be_bytes()])
    }

    pub fn chunk(self, index: u64) -> Key {
        let (writer, timestamp) = (self.writer.to_be_bytes(), self.timestamp.to_be_bytes());
        key(&[CHUNKS, &writer, &timestamp, &(index as u32).to_be_bytes()])
    }
}

/// What is known of a logged commit without reading its chunks.
#[derive(Clone, Copy, Debug)]
pub struct LogEntry {
    pub id: EntryId,
    pub time_ms: u64,
    pub command_bytes: u64,
    pub settings_bytes: u64,
    /// What its chunks take in the store.
    pub packed_bytes: u64,
    /// The commit has done what its commands do not say, so no reader can go past it.
    pub is_break: bool,
}

impl LogEntry {
    pub fn chunk_count(&self) -> u64 {
        (self.command_bytes + self.settings_bytes).div_ceil(CHUNK_BYTES as u64)
    }

    /// The content of one of its chunks.
    pub fn unpack(&self, index: u64, chunk: &[u8]) -> Result<Bytes> {
        let rest = self.command_bytes + self.settings_bytes - index * CHUNK_BYTES as u64;
        let len = CHUNK_BYTES.min(rest as usize);
        let content = lz4_flex::block::decompress(chunk, len).ok().filter(|it| it.len() == len);
        content.map(Bytes::from).ok_or(Error::Corrupt("a part of the change log is damaged"))
    }

    /// Leaves the id out.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.byte(flag(self.is_break, BREAK_BIT));
        [self.time_ms, self.command_bytes, self.settings_bytes, self.packed_bytes]
            .into_iter()
            .for_each(|n| out.number(n));
    }

    pub fn decode(id: EntryId, reader: &mut Reader) -> Result<Self> {
        let is_break = reader.byte()? & BREAK_BIT != 0;
        let time_ms = reader.number()?;
        let command_bytes = reader.small_number()?.into();
        let settings_bytes = reader.small_number()?.into();
        let packed_bytes = reader.small_number()?.into();
        Ok(Self { id, time_ms, command_bytes, settings_bytes, packed_bytes, is_break })
    }

    pub fn of_record((key, value): &(Key, Bytes)) -> Result<Self> {
        let mut key = Reader(&key[ENTRIES.len()..]);
        let writer = u32::from_be_bytes(key.array()?);
        let timestamp = u64::from_be_bytes(key.array()?);
        Self::decode(EntryId { writer, timestamp }, &mut Reader(value))
    }
}
