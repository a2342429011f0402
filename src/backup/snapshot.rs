//! A snapshot in a target: one RDB file, cut into parts.
//!
//! Each part is a piece with its own checksum. So memory stays small, a failed upload repeats only
//! one part, and a kill leaves no multipart upload behind, which a bucket would hide and charge for.

use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use rutile_data::change_log::{HistoryId, Retention};
use rutile_data::transfer::Scope;

use super::layout::{ChainId, Manifest, SnapshotFile, SnapshotId};
use super::piece;
use super::survey::{self, Snapshot};
use super::target::Target;
use crate::state::Services;
use crate::transfer::export::Export;

/// How much of the RDB file goes into a part.
const PART_BYTES: usize = 16 << 20;
/// The name under which the change log is asked for a snapshot. The log itself is kept for the job.
const READER: &str = "backup snapshot";
/// A snapshot is given up after an outage of this length, since it keeps old data alive meanwhile.
const OUTAGE_TIME: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Takes a snapshot for a chain of `history`. An error from `permit` ends it.
pub fn write(
    services: &Services,
    target: &dyn Target,
    (chain, history): (ChainId, HistoryId),
    permit: &dyn Fn() -> io::Result<()>,
) -> Result<(SnapshotId, Manifest)> {
    let log = services.change_log();
    let (snapshot, tip) = log.start(READER, Retention { max_bytes: 0, life_ms: 60_000 })?;
    log.release(READER)?;
    ensure!(tip.position.history == history, "the data has been replaced");
    let id = SnapshotId { offset: tip.position.offset, time_ms: tip.time_ms };

    let manifest = Manifest::default();
    let mut parts = PartWriter { target, chain, id, permit, buffer: Vec::new(), manifest };
    let mut export = Export::of_log(snapshot, services.layout, permit);
    // Zstandard does better alone than after LZF.
    export.compresses = false;
    parts.manifest.keys = export.write(Scope::All, &mut parts, &mut |_| {})?.keys;
    drop(export);
    parts.finish_part()?;

    // A front end that has taken over may have cleared the parts away as unfinished.
    let stored = survey::snapshot_files(target, chain)?.remove(&id).unwrap_or_default();
    ensure!(stored.parts.len() as u64 == parts.manifest.parts, "some of its parts have gone");
    parts.put(SnapshotFile::Manifest, parts.manifest.encode().as_bytes())?;
    Ok((id, parts.manifest))
}

struct PartWriter<'a> {
    target: &'a dyn Target,
    chain: ChainId,
    id: SnapshotId,
    permit: &'a dyn Fn() -> io::Result<()>,
    buffer: Vec<u8>,
    manifest: Manifest,
}

impl PartWriter<'_> {
    fn finish_part(&mut self) -> Result<()> {
        self.put(SnapshotFile::Part(self.manifest.parts), &self.buffer)?;
        self.manifest.parts += 1;
        self.manifest.bytes += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    fn put(&self, file: SnapshotFile, contents: &[u8]) -> Result<()> {
        let name = self.chain.snapshot_file(self.id, file);
        let (piece, started) = (piece::seal(&name, contents)?, Instant::now());
        loop {
            (self.permit)()?;
            match self.target.put(&name, piece.clone()) {
                Err(_) if started.elapsed() < OUTAGE_TIME => std::thread::sleep(RETRY_PAUSE),
                outcome => return outcome,
            }
        }
    }
}

impl Write for PartWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == PART_BYTES {
            self.finish_part().map_err(|error| io::Error::other(format!("{error:#}")))?;
        }
        let count = bytes.len().min(PART_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives a snapshot's RDB file to `consume`. `progress` is told of the share of each part in the
/// snapshot's stored size, and an error from it ends the reading.
pub fn read<T>(
    target: &dyn Target,
    chain: ChainId,
    snapshot: Snapshot,
    progress: &dyn Fn(u64) -> Result<()>,
    consume: impl FnOnce(&mut dyn BufRead) -> Result<T>,
) -> Result<T> {
    let Snapshot { id, manifest, stored_bytes } = snapshot;
    let mut parts = (0..manifest.parts).map(|part| {
        progress(stored_bytes / manifest.parts)?;
        piece::read(target, &chain.snapshot_file(id, SnapshotFile::Part(part)))
    });
    let mut reader = PartReader { parts: &mut parts, rest: Bytes::new(), failure: None };
    let outcome = consume(&mut reader);
    reader.failure.map_or(outcome, Err)
}

struct PartReader<'a> {
    parts: &'a mut dyn Iterator<Item = Result<Bytes>>,
    rest: Bytes,
    /// Kept aside, since a parser would reword it, and so hide which piece is at fault.
    failure: Option<anyhow::Error>,
}

impl BufRead for PartReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.rest.is_empty() && self.failure.is_none() {
            match self.parts.next() {
                Some(Ok(part)) => self.rest = part,
                Some(Err(error)) => self.failure = Some(error),
                None => break,
            }
        }
        match self.failure {
            Some(_) => Err(io::Error::other("a part cannot be read")),
            None => Ok(&self.rest),
        }
    }

    fn consume(&mut self, count: usize) {
        self.rest.advance(count);
    }
}

impl Read for PartReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
