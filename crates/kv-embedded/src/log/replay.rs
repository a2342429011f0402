//! Reads the log into a memtable, and judges where it ends. It changes no file.
//!
//! The log ends at the first commit that is missing or fails its checksum. If anything shows that this
//! commit had been synced, the log is damaged. Otherwise a crash tore it, and no client that asked for
//! durability has heard of what follows.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::changes::{self, Change};
use super::frame::{HEADER_BYTES, Header, Seed};
use super::{EXTENSION, replay_cost, segment_path};
use crate::Sequence;
use crate::files::file_numbers;
use crate::memtable::Memtable;

const BUFFER_BYTES: usize = 1 << 20;

pub struct Replayed {
    /// The last commit that was applied.
    pub last: Sequence,
    /// The last commit that the frames behind the end say was synced, or 0.
    pub synced: Sequence,
    /// Whether there are traces of commits after `last`.
    pub has_tail: bool,
    /// The segments after the checkpoint, each by its first commit.
    pub segments: Vec<Sequence>,
}

pub fn replay(folder: &Path, salt: u64, memtable: &Memtable) -> io::Result<Replayed> {
    let mut segments = file_numbers(folder, EXTENSION)?;
    segments.retain(|first| *first > memtable.start);
    let (mut last, mut synced, mut has_tail) = (memtable.start, 0, false);
    for (index, &first) in segments.iter().enumerate() {
        let next = segments.get(index + 1).copied().unwrap_or(Sequence::MAX);
        let mut reader = Reader::new(File::open(segment_path(folder, first))?, salt, first)?;
        // A start begins a new segment, so what the one before has from there on is a torn tail.
        if first == last + 1 {
            last = reader.apply(first..next, memtable)? - 1;
        }
        if last + 1 != next {
            reader.search(|_, header| (synced, has_tail) = (synced.max(header.synced), true))?;
        }
    }
    Ok(Replayed { last, synced, has_tail, segments })
}

/// Applies the sound frames behind the end of a damaged log, and tells `note` what it cannot.
pub fn salvage(
    folder: &Path,
    salt: u64,
    memtable: &Memtable,
    Replayed { last, segments, .. }: &mut Replayed,
    note: &mut impl FnMut(String),
) -> io::Result<()> {
    for (index, &first) in segments.iter().enumerate() {
        let next = segments.get(index + 1).copied().unwrap_or(Sequence::MAX);
        let mut reader = Reader::new(File::open(segment_path(folder, first))?, salt, first)?;
        *last = reader.salvage(*last, next, memtable, note)?;
    }
    Ok(())
}

/// Reads one segment.
pub struct Reader<R> {
    input: BufReader<R>,
    seed: Seed,
    /// Just after the last frame that was applied.
    position: u64,
    len: u64,
}

impl<R: Read + Seek> Reader<R> {
    pub fn new(mut input: R, salt: u64, first: Sequence) -> io::Result<Self> {
        let len = input.seek(SeekFrom::End(0))?;
        input.rewind()?;
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        Ok(Self { input, seed: Seed::new(salt, first), position: 0, len })
    }

    /// Applies the commits in `wanted`, in order, and returns the first that it could not.
    pub fn apply(
        &mut self,
        wanted: std::ops::Range<Sequence>,
        memtable: &Memtable,
    ) -> io::Result<Sequence> {
        let mut body = Vec::new();
        for sequence in wanted.clone() {
            if !self.read(sequence, &mut body)? {
                return Ok(sequence);
            }
            // Its checksum is right, so no crash is to blame.
            let cause = || format!("commit {sequence} in the log is malformed");
            apply_body(sequence, &body, memtable, BadPatch::Fail)
                .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, cause()))?;
            self.position += (HEADER_BYTES + body.len()) as u64;
        }
        Ok(wanted.end)
    }

    /// Applies each sound frame after `last` and before `next`, and returns the last that it did.
    pub fn salvage(
        &mut self,
        mut last: Sequence,
        next: Sequence,
        memtable: &Memtable,
        note: &mut impl FnMut(String),
    ) -> io::Result<Sequence> {
        let (mut frames, mut body) = (Vec::new(), Vec::new());
        self.search(|position, header| frames.push((position, header.sequence)))?;
        for (position, sequence) in frames {
            self.position = position;
            let here = self.input.stream_position()?;
            self.input.seek_relative(position as i64 - here as i64)?;
            if sequence <= last || sequence >= next || !self.read(sequence, &mut body)? {
                continue;
            }
            if sequence > last + 1 {
                note(format!("the log has lost commits {} to {}", last + 1, sequence - 1));
            }
            if apply_body(sequence, &body, memtable, BadPatch::Delete).is_none() {
                note(format!("commit {sequence} in the log is malformed"));
            }
            last = sequence;
        }
        Ok(last)
    }

    /// Shows `found` each sound header in the rest of the segment, and its position.
    pub fn search(&mut self, mut found: impl FnMut(u64, Header)) -> io::Result<()> {
        let mut start = self.input.seek(SeekFrom::Start(self.position))?;
        let (tag, mut window) = (self.seed.tag(), Vec::new());
        while self.input.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut window)? > 0 {
            for at in memchr::memmem::find_iter(&window, &tag) {
                let header = window[at..].first_chunk();
                if let Some(header) = header.and_then(|header| Header::decode(header, self.seed)) {
                    found(start + at as u64, header);
                }
            }
            start += window.drain(..window.len().saturating_sub(HEADER_BYTES - 1)).len() as u64;
        }
        Ok(())
    }

    fn read(&mut self, sequence: Sequence, body: &mut Vec<u8>) -> io::Result<bool> {
        let Some(room) = (self.len - self.position).checked_sub(HEADER_BYTES as u64) else {
            return Ok(false);
        };
        let mut header = [0; HEADER_BYTES];
        self.input.read_exact(&mut header)?;
        let is_expected =
            |header: &Header| header.sequence == sequence && header.body_bytes <= room;
        let Some(header) = Header::decode(&header, self.seed).filter(is_expected) else {
            return Ok(false);
        };
        body.resize(header.body_bytes as usize, 0);
        self.input.read_exact(body)?;
        Ok(header.matches(body))
    }
}

/// What to do about a patch that does not fit the record as it is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BadPatch {
    Fail,
    /// Its base has been lost, so its value is unknown.
    Delete,
}

fn apply_body(
    sequence: Sequence,
    body: &[u8],
    memtable: &Memtable,
    bad_patch: BadPatch,
) -> Option<()> {
    let (freed_bytes, changes) = changes::decode(body)?;
    let (mut update, mut patched) = (memtable.begin_update(sequence, sequence), Vec::new());
    let mut cost = (HEADER_BYTES + body.len()) as u64;
    for (key, change) in changes {
        let value = match change {
            Change::Delete => None,
            Change::Put(value) => Some(value),
            Change::Patch { base, steps } => {
                let applied = memtable.read(key, sequence, |written, old| {
                    changes::apply_patch(old.filter(|_| written == base)?, steps, &mut patched)
                });
                match applied.flatten() {
                    None if bad_patch == BadPatch::Fail => return None,
                    applied => applied.map(|()| &patched[..]),
                }
            }
        };
        cost += replay_cost(value);
        update.put(key, value.map(Bytes::copy_from_slice), || false, |_, _| {});
    }
    memtable.totals.log_bytes.fetch_add(cost, Relaxed);
    memtable.totals.freed_bytes.fetch_add(freed_bytes, Relaxed);
    Some(())
}
