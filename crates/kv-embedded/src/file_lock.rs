//! The locks that keep a second process out of a folder.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::Path;

use crate::OpenError;

/// An exclusive lock on a file, held until this is dropped.
pub struct FileLock(File);

impl FileLock {
    /// Locks a file, if there is one.
    pub fn take(path: &Path, writes: bool) -> Result<Option<Self>, OpenError> {
        let file = match File::options().read(true).write(writes).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Err(OpenError::InUse),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for FileLock {
    /// Closing the file is not enough. The lock lasts while any copy of the descriptor is open, and a
    /// child process has a copy from the time it is forked until its program starts.
    fn drop(&mut self) {
        // If this fails, the lock ends with the last copy.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_ends_when_dropped_although_its_descriptor_has_a_copy() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lock = FileLock::take(file.path(), true).unwrap().unwrap();
        let _copy = lock.file().try_clone().unwrap();
        assert!(matches!(FileLock::take(file.path(), true), Err(OpenError::InUse)));
        drop(lock);
        assert!(matches!(FileLock::take(file.path(), true), Ok(Some(_))));
    }
}
