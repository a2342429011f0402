//! Writes files and payloads that Redis loads, each in the oldest version that holds its data.
//!
//! Collections take the plain encodings, a count and then each member, which need no buffer. Redis
//! packs the small ones as it loads them. A file may compress each string, as Redis does.

use std::io::{Error, Result, Write};

use bytes::Bytes;

use crate::format::{CRC, Dialect, Digest, Version, opcode, prefix, tag};
use crate::lzf::Compressor;
use crate::module::{self, ModuleId};
use crate::{
    Consumer, Group, IdempotenceCounts, IdempotenceLimits, Kind, NodeCounter, Pending, Produced,
    StreamId, StreamInfo, array, stream,
};

/// Shorter strings seldom get any shorter.
const MIN_COMPRESSED_BYTES: usize = 21;
/// What a compressed string must save, to pay for its prefix and its second length.
const MIN_SAVED_BYTES: usize = 7;

/// What must be known of a value before its parts are written.
#[derive(Clone, Copy)]
pub enum Head<'a> {
    /// Nothing follows.
    WholeString(&'a [u8]),
    String {
        bytes: u64,
    },
    /// Its pieces follow through [`Writer::packed_chunk`], and [`Writer::packed_len`] has measured them.
    PackedString {
        bytes: u64,
        packed_bytes: u64,
    },
    List {
        len: u64,
    },
    Set {
        len: u64,
    },
    SortedSet {
        len: u64,
    },
    /// If any field expires, none does so before `first_expiry`.
    Hash {
        len: u64,
        first_expiry: Option<u64>,
    },
    Array {
        count: u64,
        next_index: u64,
    },
    /// The nodes are as a [`NodeCounter`] has counted them. What `version` lacks is left out.
    Stream {
        nodes: u64,
        version: Version,
    },
    /// The value of a module's type, in this version of its encoding. Its numbers and strings follow,
    /// and then [`Writer::end_module`].
    Module {
        kind: Kind,
        version: u16,
    },
}

/// The caller gives as many parts as it has announced, in the order that [`crate::Part`] describes.
pub struct Writer<W> {
    out: W,
    digest: Digest,
    is_file: bool,
    dialect: Dialect,
    /// A file states it first. A payload states it last, and so can take what its value needs.
    version: Version,
    stream_version: Version,
    first_expiry: Option<u64>,
    counter: NodeCounter,
    node: Vec<(StreamId, Vec<Bytes>)>,
    compressor: Option<Compressor>,
}

impl<W: Write> Writer<W> {
    pub fn payload(out: W) -> Self {
        Self {
            out,
            digest: CRC.digest(),
            is_file: false,
            dialect: Dialect::Redis,
            version: Version::default(),
            stream_version: Version::default(),
            first_expiry: None,
            counter: NodeCounter::default(),
            node: Vec::new(),
            compressor: None,
        }
    }

    /// A file that can hold anything.
    pub fn file(out: W) -> Result<Self> {
        Self::file_in(Version::LATEST, out)
    }

    pub fn file_in(version: Version, out: W) -> Result<Self> {
        let mut writer = Self { is_file: true, version, ..Self::payload(out) };
        writer.chunk(format!("REDIS{:04}", version as u16).as_bytes())?;
        Ok(writer)
    }

    /// A file for Valkey 9, which holds what [`Version::Redis74`] does.
    pub fn file_for_valkey(out: W) -> Result<Self> {
        let (version, dialect) = (Version::Redis74, Dialect::Valkey);
        let mut writer = Self { is_file: true, version, dialect, ..Self::payload(out) };
        writer.chunk(b"VALKEY080")?;
        Ok(writer)
    }

    /// From now on, strings are compressed where that makes them shorter.
    pub fn start_compressing(&mut self) {
        self.compressor = Some(Compressor::new());
    }

    pub fn is_compressing(&self) -> bool {
        self.compressor.is_some()
    }

    fn require(&mut self, version: Version) -> Result<()> {
        if self.is_file && version > self.version {
            return Err(Error::other("a value needs a later version than the file states"));
        }
        self.version = self.version.max(version);
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        match self.is_file {
            true => self.chunk(&[opcode::END])?,
            false => self.chunk(&(self.version as u16).to_le_bytes())?,
        }
        self.out.write_all(&self.digest.finalize().to_le_bytes())?;
        Ok(self.out)
    }

    pub fn aux(&mut self, name: &[u8], value: &[u8]) -> Result<()> {
        self.chunk(&[opcode::AUX])?;
        self.member(name)?;
        self.member(value)
    }

    pub fn library(&mut self, source: &[u8]) -> Result<()> {
        self.require(Version::Redis7)?;
        self.chunk(&[opcode::FUNCTION])?;
        self.member(source)
    }

    /// Starts a database. The counts only let Redis size its tables.
    pub fn database(&mut self, db: u64, keys: u64, expiring: u64) -> Result<()> {
        self.chunk(&[opcode::SELECT])?;
        self.count(db)?;
        self.chunk(&[opcode::RESIZE])?;
        self.count(keys)?;
        self.count(expiring)
    }

    /// The expiry of a file's next key.
    pub fn expiry(&mut self, at: u64) -> Result<()> {
        self.chunk(&[opcode::EXPIRY_MS])?;
        self.chunk(&at.to_le_bytes())
    }

    /// Starts a value. A payload leaves the key's name out.
    pub fn begin(&mut self, name: &[u8], head: Head) -> Result<()> {
        let (tag, count) = match head {
            Head::WholeString(_) => (tag::STRING, 0),
            Head::String { bytes } | Head::PackedString { bytes, .. } => (tag::STRING, bytes),
            Head::List { len } => (tag::LIST, len),
            Head::Set { len } => (tag::SET, len),
            Head::SortedSet { len } => (tag::ZSET, len),
            Head::Array { count, .. } => (tag::ARRAY, count),
            Head::Hash { len, first_expiry: None } => (tag::HASH, len),
            Head::Hash { len, .. } if self.dialect == Dialect::Valkey => {
                (tag::VALKEY_EXPIRING_HASH, len)
            }
            Head::Hash { len, .. } => (tag::EXPIRING_HASH, len),
            Head::Stream { nodes, version: Version::Redis5 } => (tag::STREAM_1, nodes),
            Head::Stream { nodes, version: Version::Redis7 } => (tag::STREAM_2, nodes),
            Head::Stream { nodes, version: Version::Redis86 } => (tag::STREAM_4, nodes),
            Head::Stream { nodes, version: Version::Redis88 } => (tag::STREAM_5, nodes),
            Head::Stream { nodes, .. } => (tag::STREAM_3, nodes),
            Head::Module { kind, version } => match ModuleId::of(kind, version) {
                Some(id) => (tag::MODULE, id.0),
                None => return Err(Error::other("the value's type is not a module's")),
            },
        };
        self.chunk(&[tag])?;
        if self.is_file {
            self.member(name)?;
        }
        match head {
            Head::WholeString(string) => return self.member(string),
            Head::PackedString { packed_bytes, .. } => {
                self.chunk(&[prefix::LZF])?;
                self.count(packed_bytes)?;
            }
            Head::Array { next_index, .. } => {
                self.require(Version::Redis88)?;
                self.count(count)?;
                let last_inserted = next_index.checked_sub(1);
                self.count(last_inserted.is_some().into())?;
                return last_inserted.map_or(Ok(()), |index| self.count(index));
            }
            Head::Hash { first_expiry, .. } => {
                self.first_expiry = first_expiry;
                if let Some(time) = first_expiry.filter(|_| self.dialect == Dialect::Redis) {
                    self.require(Version::Redis74)?;
                    self.chunk(&time.to_le_bytes())?;
                }
            }
            Head::Stream { version, .. } => {
                self.stream_version = version;
                self.require(version)?;
            }
            _ => {}
        }
        self.count(count)
    }

    pub fn chunk(&mut self, bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        self.out.write_all(bytes)
    }

    /// The size of a piece of a long string once it is compressed.
    pub fn packed_len(piece: &[u8]) -> u64 {
        // A new compressor gives the same bytes each time, whatever has come before.
        Compressor::new().compress(piece).len() as u64
    }

    /// What [`Self::packed_chunk`] would write for a piece, for a caller that has it many times over.
    pub fn pack(piece: &[u8]) -> Vec<u8> {
        Compressor::new().compress(piece).to_vec()
    }

    /// LZF has no header, so pieces that are compressed one by one add up to a whole.
    pub fn packed_chunk(&mut self, piece: &[u8]) -> Result<()> {
        self.chunk(Compressor::new().compress(piece))
    }

    /// An element of a list, or a member of a set.
    pub fn member(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(value) = rutile_resp::parse_int(bytes).and_then(|n| i32::try_from(n).ok()) else {
            return self.string(bytes);
        };
        let [a, b, c, d] = value.to_le_bytes();
        match value {
            -0x80..0x80 => self.chunk(&[prefix::INT_8, a]),
            -0x8000..0x8000 => self.chunk(&[prefix::INT_16, a, b]),
            _ => self.chunk(&[prefix::INT_32, a, b, c, d]),
        }
    }

    fn string(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() >= MIN_COMPRESSED_BYTES
            && let Some(mut compressor) = self.compressor.take()
        {
            let packed = compressor.compress(bytes);
            let pays = packed.len() + MIN_SAVED_BYTES <= bytes.len();
            if pays {
                self.chunk(&[prefix::LZF])?;
                self.count(packed.len() as u64)?;
                self.count(bytes.len() as u64)?;
                self.chunk(packed)?;
            }
            self.compressor = Some(compressor);
            if pays {
                return Ok(());
            }
        }
        self.count(bytes.len() as u64)?;
        self.chunk(bytes)
    }

    pub fn scored(&mut self, member: &[u8], score: f64) -> Result<()> {
        self.member(member)?;
        self.chunk(&score.to_le_bytes())
    }

    /// An element of an array. Redis finds the numbers among them as it loads them.
    pub fn indexed(&mut self, index: u64, value: &[u8]) -> Result<()> {
        self.count(index)?;
        self.count(array::STRING_TAG)?;
        self.member(value)
    }

    pub fn field(&mut self, name: &[u8], value: &[u8], expires_at: Option<u64>) -> Result<()> {
        if self.first_expiry.is_some() && self.dialect == Dialect::Valkey {
            self.member(name)?;
            self.member(value)?;
            return self.chunk(&expires_at.unwrap_or(u64::MAX).to_le_bytes());
        }
        if let Some(first) = self.first_expiry {
            self.count(expires_at.map_or(0, |at| at.saturating_sub(first) + 1))?;
        }
        self.member(name)?;
        self.member(value)
    }

    /// `words` are names and values in turn.
    pub fn entry(&mut self, id: StreamId, words: Vec<Bytes>) -> Result<()> {
        if self.counter.add(&words) {
            self.close_node()?;
        }
        self.node.push((id, words));
        Ok(())
    }

    fn close_node(&mut self) -> Result<()> {
        let entries = std::mem::take(&mut self.node);
        let Some((base, _)) = entries.first() else { return Ok(()) };
        self.member(&base.to_bytes())?;
        self.member(&stream::pack(&entries))
    }

    /// Follows a stream's entries, and says how many groups come next.
    pub fn info(&mut self, info: &StreamInfo, groups: u64) -> Result<()> {
        self.close_node()?;
        self.counter = NodeCounter::default();
        self.count(info.len)?;
        self.id(info.last_id)?;
        if self.stream_version >= Version::Redis7 {
            self.id(info.first_id)?;
            self.id(info.max_deleted_id)?;
            self.count(info.entries_added)?;
        }
        self.count(groups)
    }

    /// Says how many pending entries come next. After those comes the [`count`](Self::count) of
    /// the consumers.
    pub fn group(&mut self, group: &Group, pending: u64) -> Result<()> {
        self.member(&group.name)?;
        self.id(group.last_id)?;
        if self.stream_version >= Version::Redis7 {
            self.count(group.entries_read.unwrap_or(u64::MAX))?;
        }
        self.count(pending)
    }

    pub fn pending(&mut self, pending: &Pending) -> Result<()> {
        self.chunk(&pending.id.to_bytes())?;
        self.chunk(&pending.delivered_at.to_le_bytes())?;
        self.count(pending.deliveries)
    }

    /// Says how many claimed ids come next.
    pub fn consumer(&mut self, consumer: &Consumer, claimed: u64) -> Result<()> {
        self.member(&consumer.name)?;
        self.chunk(&consumer.seen_at.to_le_bytes())?;
        if self.stream_version >= Version::Redis72 {
            self.chunk(&consumer.active_at.unwrap_or(u64::MAX).to_le_bytes())?;
        }
        self.count(claimed)
    }

    /// An id that a consumer has claimed. From [`Version::Redis88`] on, a group ends with the
    /// [`count`](Self::count) of its released ids, which are written in the same way.
    pub fn claimed(&mut self, id: StreamId) -> Result<()> {
        self.chunk(&id.to_bytes())
    }

    /// Follows a stream's groups from [`Version::Redis86`] on, and says how many producers come next.
    pub fn idempotence_limits(&mut self, limits: IdempotenceLimits, producers: u64) -> Result<()> {
        [limits.seconds, limits.messages, producers].into_iter().try_for_each(|n| self.count(n))
    }

    pub fn producer(&mut self, name: &[u8], messages: &[Produced]) -> Result<()> {
        self.member(name)?;
        self.count(messages.len() as u64)?;
        messages.iter().try_for_each(|one| self.member(&one.name).and_then(|()| self.id(one.id)))
    }

    /// Follows the producers.
    pub fn idempotence_counts(&mut self, counts: IdempotenceCounts) -> Result<()> {
        self.count(counts.added)?;
        self.count(counts.duplicates)
    }

    /// Redis reads a module's signed numbers from these too, in two's complement.
    pub fn module_unsigned(&mut self, number: u64) -> Result<()> {
        self.count(module::opcode::UNSIGNED)?;
        self.count(number)
    }

    #[cfg(test)]
    pub fn module_float(&mut self, number: f32) -> Result<()> {
        self.count(module::opcode::FLOAT)?;
        self.chunk(&number.to_le_bytes())
    }

    pub fn module_double(&mut self, number: f64) -> Result<()> {
        self.count(module::opcode::DOUBLE)?;
        self.chunk(&number.to_le_bytes())
    }

    pub fn module_string(&mut self, bytes: &[u8]) -> Result<()> {
        self.count(module::opcode::STRING)?;
        self.member(bytes)
    }

    /// Starts a module's string that is too long to hold. Its pieces follow through [`Self::chunk`]. With
    /// `packed_bytes`, which is the sum of their [`Self::packed_len`], they go through
    /// [`Self::packed_chunk`] instead.
    pub fn begin_module_string(&mut self, bytes: u64, packed_bytes: Option<u64>) -> Result<()> {
        self.count(module::opcode::STRING)?;
        if let Some(packed_bytes) = packed_bytes {
            self.chunk(&[prefix::LZF])?;
            self.count(packed_bytes)?;
        }
        self.count(bytes)
    }

    pub fn end_module(&mut self) -> Result<()> {
        self.count(module::opcode::END)
    }

    pub fn count(&mut self, count: u64) -> Result<()> {
        let [.., a, b, c, d] = count.to_be_bytes();
        match count {
            0..0x40 => self.chunk(&[d]),
            0x40..0x4000 => self.chunk(&[0x40 | c, d]),
            0x4000..=0xffff_ffff => self.chunk(&[prefix::LENGTH_32, a, b, c, d]),
            _ => self.chunk(&[prefix::LENGTH_64]).and_then(|()| self.chunk(&count.to_be_bytes())),
        }
    }

    fn id(&mut self, id: StreamId) -> Result<()> {
        self.count(id.ms)?;
        self.count(id.seq)
    }
}
