//! The place where backups are kept. It holds whole files, whose names have `/` between folders.

mod folder;
mod s3;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;

use self::folder::Folder;
use self::s3::Bucket;
use crate::Config;

pub struct File {
    pub name: String,
    pub bytes: u64,
}

/// Every call blocks. An error means that the target has failed, and says nothing about any file.
pub trait Target: Send + Sync {
    /// Replaces any file of that name. A reader sees all of it or nothing, and it is durable on return.
    fn put(&self, name: &str, contents: Bytes) -> Result<()>;

    fn get(&self, name: &str) -> Result<Option<Bytes>>;

    /// The files in one folder, in any order. A folder that is missing has none.
    fn files(&self, folder: &str) -> Result<Vec<File>>;

    /// The folders at the top, in any order.
    fn folders(&self) -> Result<Vec<String>>;

    /// Files that are missing are passed over.
    fn delete(&self, names: &[String]) -> Result<()>;

    /// Makes the place itself, which no other call does.
    fn create(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the place itself is absent, as a folder is while its disk is not mounted.
    fn is_absent(&self) -> bool {
        false
    }

    /// Removes what writes that were killed have left.
    fn tidy(&self) -> Result<()> {
        Ok(())
    }
}

/// Once this returns true, calls that wait for a network give up.
pub type IsCancelled = Arc<dyn Fn() -> bool + Send + Sync>;

/// Opens an `s3://bucket/prefix`, or else the folder that `locate` makes of `place`. Nothing is read
/// or sent yet, so an error is one in the options.
pub fn open(
    place: &str,
    locate: impl FnOnce(&str) -> PathBuf,
    config: &Config,
    is_cancelled: IsCancelled,
) -> Result<Box<dyn Target>> {
    if let Some(path) = place.strip_prefix("s3://") {
        return Ok(Box::new(Bucket::open(path, &config.backups.s3, is_cancelled)?));
    }
    ensure!(!place.contains("://"), "{place:?} is neither a folder nor an s3:// URL");
    let root = std::path::absolute(locate(place))?;
    Ok(Box::new(Folder { root, min_free_bytes: config.backup_min_free_bytes() }))
}
