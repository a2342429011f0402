//! The names and contents of a target's pieces. `docs/format.md` describes them.
//!
//! ```text
//! NUMBER-DATABASE-TIME/                    a chain: one unbroken run of the change log
//!     head.zst                             how far it reaches
//!     snapshots/OFFSET-TIME-PART.rdb.zst   a part of an RDB file
//!     snapshots/OFFSET-TIME.manifest.zst   written once all the parts are there
//!     log/FROM-TO-TIME.log.zst             a segment: the commits between two offsets
//! ```
//!
//! Numbers are padded with zeros, so names sort as their numbers do.

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes};
use rutile_data::change_log::{self, HistoryId, Position};

use super::piece::{self, Fault};
use super::target::Target;

/// Chains are ordered by number, and not by time, since a clock can be set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChainId {
    pub number: u64,
    /// The identity of the database that wrote it.
    pub database: u64,
    pub started_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotId {
    /// Where the log stood when it was taken.
    pub offset: u64,
    pub time_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub from: u64,
    pub to: u64,
    /// Every write that was acknowledged up to this moment lies before `to`.
    pub time_ms: u64,
}

/// A file in a chain's folder of snapshots.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SnapshotFile {
    Part(u64),
    Manifest,
}

/// The numbers of a name or a line, if there are just `N`.
fn numbers<const N: usize>(text: &str, separator: char) -> Option<[u64; N]> {
    let numbers: Option<Vec<u64>> = text.split(separator).map(|word| word.parse().ok()).collect();
    numbers?.try_into().ok()
}

impl ChainId {
    /// The target's chains, oldest first. Other folders are ignored.
    pub fn all(target: &dyn Target) -> Result<Vec<Self>> {
        let mut chains = Vec::from_iter(target.folders()?.iter().filter_map(|name| Self::of(name)));
        chains.sort();
        Ok(chains)
    }

    fn of(name: &str) -> Option<Self> {
        let [number, database, started_ms] = name.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let chain = Self {
            number: number.parse().ok()?,
            database: u64::from_str_radix(database, 16).ok()?,
            started_ms: started_ms.parse().ok()?,
        };
        (chain.folder() == name).then_some(chain)
    }

    pub fn folder(self) -> String {
        format!("{:06}-{:016x}-{:013}", self.number, self.database, self.started_ms)
    }

    pub fn head(self) -> String {
        format!("{}/head.zst", self.folder())
    }

    pub fn snapshots_folder(self) -> String {
        format!("{}/snapshots", self.folder())
    }

    pub fn log_folder(self) -> String {
        format!("{}/log", self.folder())
    }

    pub fn snapshot_file(self, snapshot: SnapshotId, file: SnapshotFile) -> String {
        let SnapshotId { offset, time_ms } = snapshot;
        let start = format!("{}/{offset:020}-{time_ms:013}", self.snapshots_folder());
        match file {
            SnapshotFile::Part(part) => format!("{start}-{part:08}.rdb.zst"),
            SnapshotFile::Manifest => format!("{start}.manifest.zst"),
        }
    }

    pub fn parse_snapshot_file(self, name: &str) -> Option<(SnapshotId, SnapshotFile)> {
        let (_, own) = name.rsplit_once('/')?;
        let (snapshot, file) = match own.split_once('.')? {
            (stem, "rdb.zst") => {
                let [offset, time_ms, part] = numbers(stem, '-')?;
                (SnapshotId { offset, time_ms }, SnapshotFile::Part(part))
            }
            (stem, _) => {
                let [offset, time_ms] = numbers(stem, '-')?;
                (SnapshotId { offset, time_ms }, SnapshotFile::Manifest)
            }
        };
        (self.snapshot_file(snapshot, file) == name).then_some((snapshot, file))
    }

    pub fn segment(self, SegmentId { from, to, time_ms }: SegmentId) -> String {
        format!("{}/{from:020}-{to:020}-{time_ms:013}.log.zst", self.log_folder())
    }

    /// Stands for the segments that should lie between two offsets, whose names are not known.
    pub fn gap(self, from: u64, to: u64) -> String {
        format!("{}/{from:020}-* (the log up to offset {to})", self.log_folder())
    }

    pub fn parse_segment(self, name: &str) -> Option<SegmentId> {
        let [from, to, time_ms] = numbers(name.rsplit_once('/')?.1.split_once('.')?.0, '-')?;
        let segment = SegmentId { from, to, time_ms };
        (self.segment(segment) == name).then_some(segment)
    }
}

/// The one piece that is rewritten. It comes first in a new chain, and after that names only pieces
/// that are there. So the loss of the newest segment or snapshot shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// Where the last segment ends.
    pub position: Position,
    /// Every write that was acknowledged up to this moment lies before `position`.
    pub time_ms: u64,
    /// The newest snapshot, and the size of its RDB file.
    pub snapshot: Option<(SnapshotId, u64)>,
    /// Which run of a server has written it; see [`super::takeover`].
    pub mark: u64,
}

impl Head {
    pub fn read(target: &dyn Target, chain: ChainId) -> Result<Self> {
        let name = chain.head();
        Ok(Self::decode(&piece::read(target, &name)?).ok_or(Fault::damaged(name))?)
    }

    pub fn write(&self, target: &dyn Target, chain: ChainId) -> Result<()> {
        let Position { history, offset } = self.position;
        let mut text = format!("{history}\n{offset} {} {}\n", self.time_ms, self.mark);
        if let Some((SnapshotId { offset, time_ms }, bytes)) = self.snapshot {
            text += &format!("{offset} {time_ms} {bytes}\n");
        }
        piece::write(target, &chain.head(), text.as_bytes())
    }

    fn decode(contents: &[u8]) -> Option<Self> {
        let mut lines = str::from_utf8(contents).ok()?.lines();
        let history = HistoryId::parse(lines.next()?.as_bytes())?;
        let [offset, time_ms, mark] = numbers(lines.next()?, ' ')?;
        let snapshot = match lines.next() {
            Some(line) => {
                let [offset, time_ms, bytes] = numbers(line, ' ')?;
                Some((SnapshotId { offset, time_ms }, bytes))
            }
            None => None,
        };
        Some(Self { position: Position { history, offset }, time_ms, snapshot, mark })
    }
}

/// What a finished snapshot consists of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub parts: u64,
    pub keys: u64,
    /// The size of the RDB file, before compression.
    pub bytes: u64,
}

impl Manifest {
    pub fn read(target: &dyn Target, chain: ChainId, snapshot: SnapshotId) -> Result<Self> {
        let name = chain.snapshot_file(snapshot, SnapshotFile::Manifest);
        let contents = piece::read(target, &name)?;
        let line = str::from_utf8(&contents).ok().and_then(|text| numbers(text.trim_end(), ' '));
        let [parts, keys, bytes] = line.ok_or(Fault::damaged(name))?;
        Ok(Self { parts, keys, bytes })
    }

    pub fn encode(&self) -> String {
        format!("{} {} {}\n", self.parts, self.keys, self.bytes)
    }
}

/// A commit in a segment. The fields are those of [`change_log::Commit`], but its time is no earlier
/// than that of the commit before.
pub struct Commit {
    pub end: u64,
    pub time_ms: u64,
    pub commands: Bytes,
    pub settings: Option<Bytes>,
}

impl Commit {
    pub fn encode(commit: &change_log::Commit, segment: &mut Vec<u8>) {
        segment.put_u64(commit.end.offset);
        segment.put_u64(commit.time_ms);
        segment.put_u64(commit.commands.len() as u64);
        segment.put_u64(commit.settings.as_ref().map_or(0, |settings| settings.len() as u64 + 1));
        segment.put_slice(&commit.commands);
        segment.put_slice(commit.settings.as_deref().unwrap_or_default());
    }

    /// All the commits of a segment.
    pub fn read_all(target: &dyn Target, chain: ChainId, segment: SegmentId) -> Result<Vec<Self>> {
        let name = chain.segment(segment);
        let (mut contents, mut commits) = (piece::read(target, &name)?, Vec::new());
        while !contents.is_empty() {
            commits.push(Self::decode(&mut contents).ok_or_else(|| Fault::damaged(&name))?);
        }
        Ok(commits)
    }

    fn decode(rest: &mut Bytes) -> Option<Self> {
        let mut number = || rest.try_get_u64().ok();
        let (end, time_ms) = (number()?, number()?);
        let (commands_len, settings_len) = (number()?, number()?.checked_sub(1));
        let mut take = |len| (len <= rest.len() as u64).then(|| rest.split_to(len as usize));
        let commands = take(commands_len)?;
        let settings = match settings_len {
            Some(len) => Some(take(len)?),
            None => None,
        };
        Some(Self { end, time_ms, commands, settings })
    }
}
