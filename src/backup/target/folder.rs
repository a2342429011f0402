//! Backups in a folder, which may be on a network file system.

use std::fs::{self, DirBuilder, DirEntry};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;

use super::{File, Target};

/// What the name of a file starts with while it is being written, at the top of the folder.
const UNFINISHED_PREFIX: &str = ".unfinished-";
/// No write takes this long, so an unfinished file of this age has been abandoned.
const ABANDONED_AGE: Duration = Duration::from_secs(3600);

pub struct Folder {
    pub root: PathBuf,
    /// Nothing is written that would leave less than this on the folder's disk.
    pub min_free_bytes: u64,
}

impl Folder {
    fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let parent = path.parent().unwrap_or(&self.root);
        // The root is not made again if it goes, as it does with its disk.
        create_durably(parent, Some(&self.root))?;
        let disk = rustix::fs::statvfs(parent)?;
        let needed = self.min_free_bytes.saturating_add(contents.len() as u64);
        // Some network file systems report no size at all.
        if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < needed {
            return Err(io::Error::other("its disk has less free than twice `min-free-space`"));
        }
        let mut file =
            tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempfile_in(&self.root)?;
        file.write_all(contents)?;
        crate::folder::persist(file, path)
    }

    fn entries(&self, folder: &str) -> Result<Vec<DirEntry>> {
        let path = self.root.join(folder);
        let entries = unless_missing(fs::read_dir(&path).and_then(Iterator::collect));
        Ok(entries.with_context(|| format!("cannot list {path:?}"))?.unwrap_or_default())
    }
}

impl Target for Folder {
    fn put(&self, name: &str, contents: Bytes) -> Result<()> {
        self.write(&self.root.join(name), &contents)
            .with_context(|| format!("cannot write to {:?}", self.root))
    }

    fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let path = self.root.join(name);
        let contents = unless_missing(fs::read(&path));
        Ok(contents.with_context(|| format!("cannot read {path:?}"))?.map(Bytes::from))
    }

    fn files(&self, folder: &str) -> Result<Vec<File>> {
        let mut files = Vec::new();
        for entry in self.entries(folder)? {
            if let Some(found) = unless_missing(fs::metadata(entry.path()))?
                && found.is_file()
            {
                let name = format!("{folder}/{}", entry.file_name().display());
                files.push(File { name, bytes: found.len() });
            }
        }
        Ok(files)
    }

    fn folders(&self) -> Result<Vec<String>> {
        let folders = self.entries("")?.into_iter().filter(|entry| entry.path().is_dir());
        Ok(folders.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    fn delete(&self, names: &[String]) -> Result<()> {
        for name in names {
            let path = self.root.join(name);
            unless_missing(fs::remove_file(&path))
                .with_context(|| format!("cannot delete {path:?}"))?;
        }
        // As in a bucket, a folder goes with its last file. Removing one that has others fails.
        let folders = names.last().into_iter().flat_map(|name| Path::new(name).ancestors().skip(1));
        for folder in folders.filter(|folder| !folder.as_os_str().is_empty()) {
            let _ = fs::remove_dir(self.root.join(folder));
        }
        Ok(())
    }

    fn create(&self) -> Result<()> {
        create_durably(&self.root, None).with_context(|| format!("cannot create {:?}", self.root))
    }

    fn is_absent(&self) -> bool {
        !self.root.exists()
    }

    fn tidy(&self) -> Result<()> {
        for entry in self.entries("")? {
            let age = entry.metadata().and_then(|found| found.modified()).map(|at| at.elapsed());
            if entry.file_name().as_encoded_bytes().starts_with(UNFINISHED_PREFIX.as_bytes())
                && matches!(age, Ok(Ok(age)) if age > ABANDONED_AGE)
            {
                unless_missing(fs::remove_file(entry.path()))?;
            }
        }
        Ok(())
    }
}

/// Creates a folder and its parents below `top`, for their owner alone, so that a power cut keeps them.
fn create_durably(folder: &Path, top: Option<&Path>) -> io::Result<()> {
    let is_needed = Some(folder) != top && !folder.is_dir();
    let Some(parent) = folder.parent().filter(|_| is_needed) else { return Ok(()) };
    create_durably(parent, top)?;
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => sync(parent),
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    fs::File::open(folder)?.sync_all()
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
