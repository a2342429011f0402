//! The log: every commit since the last checkpoint, as numbered frames.
//!
//! It is a row of *segments*, each named after its first commit. A checkpoint ends a segment, and so
//! does a start, so nothing is ever written behind a torn tail. A segment that a checkpoint has made
//! needless is kept as a spare and written over, since a sync is quickest when the file system has
//! nothing to allocate.

pub mod changes;
mod frame;
pub mod fuzzing;
pub mod mark;
pub mod replay;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

pub use self::frame::Frame;
use self::frame::Seed;
use crate::Sequence;
use crate::files::{Files, WritableFile, file_numbers};

pub const EXTENSION: &str = "log";
pub const SPARE: &str = "spare";
const PAGE_BYTES: u64 = 4 << 10;
/// A new file is filled with zeros ahead of small commits, by as much as it holds within this range.
const PREALLOCATED_BYTES: (u64, u64) = (64 << 10, 1 << 20);
/// A larger write would lose more by being written twice.
const MAX_SMALL_WRITE_BYTES: usize = 64 << 10;
/// A buffer that a large commit has grown past this is given back.
const MAX_KEPT_BUFFER_BYTES: usize = 2 << 20;

pub fn segment_path(folder: &Path, first: Sequence) -> PathBuf {
    folder.join(format!("{first}.{EXTENSION}"))
}

/// What replaying a change costs beyond reading it, as a number of bytes that cost the same.
pub fn replay_cost(value: Option<&[u8]>) -> u64 {
    32 + value.map_or(0, <[u8]>::len) as u64 / 16
}

pub struct Log {
    files: Arc<dyn Files>,
    folder: PathBuf,
    salt: u64,
    tail: Mutex<Tail>,
    unsynced: Mutex<Unsynced>,
    /// Held for the whole of a sync.
    mark: Mutex<Option<Arc<dyn WritableFile>>>,
    synced: AtomicU64,
    /// The spare's length, if there is one.
    spare_bytes: Mutex<Option<u64>>,
}

struct Tail {
    /// `None` if the next frame starts one.
    segment: Option<Segment>,
    buffer: Vec<u8>,
}

struct Segment {
    file: Arc<dyn WritableFile>,
    seed: Seed,
    position: u64,
    file_bytes: u64,
}

#[derive(Default)]
struct Unsynced {
    /// The last commit that has been written.
    last: Sequence,
    segments: Vec<Arc<dyn WritableFile>>,
    has_new_name: bool,
}

impl Log {
    /// Goes on after commit `last`, which is synced, in an empty segment.
    pub fn start(
        files: Arc<dyn Files>,
        folder: PathBuf,
        salt: u64,
        last: Sequence,
        mark: Arc<dyn WritableFile>,
    ) -> io::Result<Self> {
        let file = files.open(&segment_path(&folder, last + 1))?;
        file.clear()?;
        file.sync()?;
        files.sync_folder(&folder)?;
        let segment = Segment { file, seed: Seed::new(salt, last + 1), position: 0, file_bytes: 0 };
        Ok(Self {
            files,
            folder,
            salt,
            tail: Mutex::new(Tail { segment: Some(segment), buffer: Vec::new() }),
            unsynced: Mutex::default(),
            mark: Mutex::new(Some(mark)),
            synced: last.into(),
            spare_bytes: Mutex::default(),
        })
    }

    /// Hands `frames` to the operating system. `will_sync` says that a sync comes next.
    pub fn append(&self, frames: &[Frame], will_sync: bool) -> io::Result<()> {
        let Tail { segment: open, buffer } = &mut *self.tail.lock();
        for frames in frames.split_inclusive(|frame| frame.ends_segment) {
            let (first, last) = (&frames[0], &frames[frames.len() - 1]);
            let mut segment = match open.take() {
                Some(segment) => segment,
                None => self.new_segment(first.sequence)?,
            };
            buffer.clear();
            buffer.reserve(frames.iter().map(Frame::encoded_bytes).sum());
            let synced = self.synced.load(Relaxed);
            frames.iter().for_each(|frame| frame.encode(buffer, segment.seed, synced));
            segment.write(buffer, will_sync)?;
            buffer.clear();
            buffer.shrink_to(MAX_KEPT_BUFFER_BYTES);

            let mut unsynced = self.unsynced.lock();
            unsynced.last = last.sequence;
            if !unsynced.segments.last().is_some_and(|file| Arc::ptr_eq(file, &segment.file)) {
                unsynced.segments.push(Arc::clone(&segment.file));
            }
            *open = Some(segment).filter(|_| !last.ends_segment);
        }
        Ok(())
    }

    /// Makes all that has been appended durable. Appending may go on meanwhile.
    pub fn sync(&self) -> io::Result<()> {
        // The mark is put back only on success. The system may drop the pages that it could not
        // write, so after one failure no later sync may be believed.
        let mut slot = self.mark.lock();
        let mark = slot.take().ok_or_else(|| io::Error::other("an earlier sync has failed"))?;
        let Unsynced { last, segments, has_new_name } = std::mem::take(&mut *self.unsynced.lock());
        segments.iter().try_for_each(|file| file.sync())?;
        if has_new_name {
            self.files.sync_folder(&self.folder)?;
        }
        if !segments.is_empty() {
            self.synced.store(last, Relaxed);
            mark::write(&*mark, last)?;
        }
        *slot = Some(mark);
        Ok(())
    }

    /// Gives up the segments that hold no commit after `checkpoint`, and keeps one as the spare.
    pub fn release(&self, checkpoint: Sequence) -> io::Result<()> {
        let segments = file_numbers(&self.folder, EXTENSION)?;
        for &first in segments.iter().rev().filter(|first| **first <= checkpoint) {
            let path = segment_path(&self.folder, first);
            if self.spare_bytes.lock().is_some() {
                self.files.remove(&path)?;
                continue;
            }
            let bytes = std::fs::metadata(&path)?.len();
            self.files.rename(&path, &self.folder.join(SPARE))?;
            *self.spare_bytes.lock() = Some(bytes);
        }
        Ok(())
    }

    pub fn spare_bytes(&self) -> u64 {
        self.spare_bytes.lock().unwrap_or(0)
    }

    /// The thread that calls [`Self::release`] may call this.
    pub fn remove_spare(&self) -> io::Result<()> {
        let spare = self.spare_bytes.lock().take();
        spare.map_or(Ok(()), |_| self.files.remove(&self.folder.join(SPARE)))
    }

    fn new_segment(&self, first: Sequence) -> io::Result<Segment> {
        let path = segment_path(&self.folder, first);
        let mut spare_bytes = self.spare_bytes.lock();
        if spare_bytes.is_some() {
            self.files.rename(&self.folder.join(SPARE), &path)?;
        }
        let (file, file_bytes) = (self.files.open(&path)?, spare_bytes.take().unwrap_or(0));
        self.unsynced.lock().has_new_name = true;
        Ok(Segment { file, seed: Seed::new(self.salt, first), position: 0, file_bytes })
    }
}

impl Segment {
    /// May add zeros to `bytes`.
    fn write(&mut self, bytes: &mut Vec<u8>, will_sync: bool) -> io::Result<()> {
        let end = self.position + bytes.len() as u64;
        let mut padded_end = end;
        if end > self.file_bytes && will_sync && bytes.len() <= MAX_SMALL_WRITE_BYTES {
            padded_end += end.clamp(PREALLOCATED_BYTES.0, PREALLOCATED_BYTES.1);
        }
        // To write a part of an old page, the system would first read it from the disk.
        if end > self.position.next_multiple_of(PAGE_BYTES) {
            padded_end = padded_end.next_multiple_of(PAGE_BYTES);
        }
        bytes.resize((padded_end - self.position) as usize, 0);
        self.file.write_at(bytes, self.position)?;
        (self.position, self.file_bytes) = (end, self.file_bytes.max(padded_end));
        Ok(())
    }
}
