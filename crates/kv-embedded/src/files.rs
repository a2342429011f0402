//! The seam between the store and the disk. Every change to the folder goes through it, so that
//! tests can put a disk in its place that loses what was not synced. Reads need no seam.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

pub trait Files: Send + Sync {
    /// Opens a file for writing, and creates it if there is none.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn WritableFile>>;

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Makes the folder's names durable.
    fn sync_folder(&self, path: &Path) -> io::Result<()>;

    /// Hears of a table that has been written and synced, which lsm-tree does by itself.
    fn table_was_written(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }

    /// The free bytes on the disk that holds `path`.
    fn free_disk_bytes(&self, path: &Path) -> io::Result<u64>;

    /// Called when what is on disk has become unknown. If this returns, the store acknowledges
    /// nothing more.
    fn halt(&self, cause: &str);
}

pub trait WritableFile: Send + Sync {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    fn clear(&self) -> io::Result<()>;

    fn sync(&self) -> io::Result<()>;
}

/// Writes `bytes`, synced, to a file beside `path`, and returns its name. Renaming that and syncing
/// the folder replaces `path` whole or not at all.
pub fn write_draft(files: &dyn Files, path: &Path, bytes: &[u8]) -> io::Result<std::path::PathBuf> {
    let draft = path.with_extension("new");
    let file = files.open(&draft)?;
    file.clear()?;
    file.write_at(bytes, 0)?;
    file.sync()?;
    Ok(draft)
}

/// Gives a draft its name, durably.
pub fn adopt_draft(files: &dyn Files, draft: &Path, path: &Path) -> io::Result<()> {
    files.rename(draft, path)?;
    files.sync_folder(path.parent().unwrap_or(path))
}

/// The numbers of the files in `folder` that are named `<number>.<extension>`, in rising order.
pub fn file_numbers(folder: &Path, extension: &str) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let parts = name.to_str().and_then(|name| name.split_once('.'));
        let stem = parts.filter(|(_, other)| *other == extension).map(|(stem, _)| stem);
        numbers.extend(stem.and_then(|stem| stem.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Whether a read may wait for the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Yes,
    /// It fails unless the operating system has the bytes in memory, and can tell that it has.
    No,
}

pub fn read_at(file: &File, bytes: &mut [u8], offset: u64, wait: Wait) -> io::Result<()> {
    if wait == Wait::Yes {
        return file.read_exact_at(bytes, offset);
    }
    #[cfg(target_os = "linux")]
    {
        use rustix::io::{ReadWriteFlags, preadv2};
        let (len, parts) = (bytes.len(), &mut [io::IoSliceMut::new(bytes)]);
        if preadv2(file, parts, offset, ReadWriteFlags::NOWAIT)? == len {
            return Ok(());
        }
    }
    Err(io::ErrorKind::WouldBlock.into())
}

pub struct RealFiles;

impl Files for RealFiles {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn WritableFile>> {
        Ok(Arc::new(File::options().write(true).create(true).truncate(false).open(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn free_disk_bytes(&self, path: &Path) -> io::Result<u64> {
        fs4::available_space(path)
    }

    /// Stopping closes every connection, so no client is told an outcome, and the next start
    /// recovers from the log.
    fn halt(&self, cause: &str) {
        tracing::error!("stopping, as the store can no longer be trusted: {cause}");
        std::process::exit(1)
    }
}

impl WritableFile for File {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn clear(&self) -> io::Result<()> {
        self.set_len(0)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
