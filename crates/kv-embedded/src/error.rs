//! Why a folder cannot be opened.

use std::path::PathBuf;

use crate::Sequence;
use crate::log::mark;

const ACCEPT_LOSS: &str = "Restore a backup, save what is left with `rutile export --salvage`, or \
                           delete the file `commits` to start without what is lost";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the folder is in use by another server")]
    InUse,
    #[error("the folder holds no store")]
    NoStore,
    #[error("the folder was written by a later release, or {0:?} is missing or damaged")]
    UnknownVersion(PathBuf),
    #[error(
        "the log ends after commit {found}, but {synced} were synced: {file:?} is damaged, or a \
         file after it is missing. {ACCEPT_LOSS}"
    )]
    DamagedLog { file: PathBuf, found: Sequence, synced: Sequence },
    #[error("the list of tables, {0:?}, is missing or damaged. Restore a backup")]
    DamagedManifest(PathBuf),
    #[error(
        "the table {0:?} is missing or has the wrong length. Restore a backup, or save what is \
         left with `rutile export --salvage`"
    )]
    MissingTable(PathBuf),
    #[error(
        "the file `{}` is damaged. Delete it to start without checking for lost commits",
        mark::FILE
    )]
    DamagedMark,
    #[error(
        "what a crash has left of a large commit cannot be deleted: {0}. If a table is damaged, save \
         the rest with `rutile export --salvage`"
    )]
    UnfinishedCommit(rutile_kv::CommitError),
    #[error("the folder is from Rutile 0.1, and cannot be upgraded: {0}")]
    Upgrade(#[from] crate::format1::UpgradeError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
