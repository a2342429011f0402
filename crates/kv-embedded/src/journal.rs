//! What is done to fjall's journal files behind its back. Nothing here parses them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fjall::{Database, Error, JournalRecoveryError};
use rustix::fs::{SeekFrom, seek};

const STEP_BYTES: usize = 128 << 10;
/// A larger batch would lose more by being written twice.
const MAX_BATCH_BYTES: usize = 64 << 10;

/// The journals' names, oldest first. They change when fjall moves on to a new one.
pub fn files(store: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(store)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jnl"));
    paths.sort_unstable_by_key(|path| (path.as_os_str().len(), path.clone()));
    Ok(paths)
}

/// A power cut can keep the end of a batch that was being synced, and lose its middle. fjall refuses
/// that, though it drops a batch whose end is missing. So the last batch loses its last byte, which
/// is put back if the damage is elsewhere. The count of commits tells if the batch had been synced.
pub fn open_past_torn_batch(
    store: &Path,
    open: impl Fn() -> fjall::Result<Database>,
) -> fjall::Result<Database> {
    let is_torn = |opened: &fjall::Result<Database>| {
        matches!(opened, Err(Error::JournalRecovery(JournalRecoveryError::ChecksumMismatch)))
    };
    let opened = open();
    if !is_torn(&opened) {
        return opened;
    }
    let Some(newest) = files(store)?.pop() else { return opened };
    let (bytes, file) = (fs::read(&newest)?, File::options().write(true).open(&newest)?);
    let Some(last) = bytes.iter().rposition(|byte| *byte != 0) else { return opened };
    file.write_all_at(&[0], last as u64)?;
    let opened = open();
    match is_torn(&opened) {
        true => file.write_all_at(&bytes[last..=last], last as u64)?,
        false => tracing::warn!("the last batch in {newest:?} was not whole, and has been dropped"),
    }
    opened
}

/// Blocks written ahead. The journal is a sparse file, so a sync that reaches a new block must also
/// make the file system allocate it, which nearly doubles the time of a small one. Filling the next
/// holes with zeros pays that once for many commits.
#[derive(Default)]
pub struct Preallocation {
    /// An estimate.
    left_bytes: usize,
}

impl Preallocation {
    /// Nothing else may be writing to the journal. Since this only ever puts zeros where it has just
    /// read zeros, a wrong estimate or a failure costs no more than time.
    pub fn prepare(
        &mut self,
        batch_bytes: usize,
        is_synced: bool,
        journal: impl FnOnce() -> Option<PathBuf>,
    ) {
        if is_synced && batch_bytes <= MAX_BATCH_BYTES && self.left_bytes < batch_bytes {
            let _ = journal().map(fill_next_hole);
            self.left_bytes += STEP_BYTES;
        }
        self.left_bytes = self.left_bytes.saturating_sub(batch_bytes);
    }
}

fn fill_next_hole(journal: PathBuf) -> io::Result<()> {
    let (file, mut bytes) =
        (File::options().read(true).write(true).open(journal)?, vec![0; STEP_BYTES]);
    let hole = seek(&file, SeekFrom::Hole(0))?;
    // This fails at the end of the file, which must not grow: fjall appends to a journal that it
    // has reopened.
    file.read_exact_at(&mut bytes, hole)?;
    if bytes.iter().fold(0, |all, byte| all | byte) == 0 {
        file.write_all_at(&bytes, hole)?;
    }
    Ok(())
}
