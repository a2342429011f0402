//! fjall's journal files. Nothing here parses them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fjall::{Database, Error, JournalRecoveryError};

/// The journals' names, oldest first.
pub fn files(store: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(store)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jnl"));
    paths.sort_unstable_by_key(|path| (path.as_os_str().len(), path.clone()));
    Ok(paths)
}

/// A power cut can keep the end of a batch that was being synced, and lose its middle. fjall refuses
/// that, though it drops a batch whose end is missing. So the last batch loses its last byte.
/// The count of batches tells if it had been synced.
pub fn open_past_torn_batch(
    store: &Path,
    open: impl Fn() -> fjall::Result<Database>,
) -> fjall::Result<Database> {
    let opened = open();
    if !matches!(opened, Err(Error::JournalRecovery(JournalRecoveryError::ChecksumMismatch))) {
        return opened;
    }
    let Some(newest) = files(store)?.pop() else { return opened };
    let (bytes, file) = (fs::read(&newest)?, File::options().write(true).open(&newest)?);
    let Some(last) = bytes.iter().rposition(|byte| *byte != 0) else { return opened };
    file.write_all_at(&[0], last as u64)?;
    open().inspect(|_| tracing::warn!("the journal's last batch was not whole, and is left out"))
}

/// For a salvage: cuts ever more off the end of the journals, until what is left opens.
pub fn open_shortened(
    store: &Path,
    open: impl Fn() -> fjall::Result<Database>,
) -> fjall::Result<Database> {
    const CUT_FRACTION: u64 = 16;
    let mut journals = files(store)?;
    loop {
        let opened = open();
        let (Err(Error::JournalRecovery(_)), Some(newest)) = (&opened, journals.last()) else {
            return opened;
        };
        let (file, len) = (File::options().write(true).open(newest)?, fs::metadata(newest)?.len());
        file.set_len(len - len.div_ceil(CUT_FRACTION))?;
        journals.pop_if(|_| len == 0);
    }
}
