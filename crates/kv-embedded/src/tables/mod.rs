//! The data on disk, as of the last checkpoint: a stack of runs, in which a newer run's record or
//! deletion hides an older one's.

mod compression;
mod file;
pub mod manifest;
mod run;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use lsm_tree::Slice;

pub use self::file::{Caching, Damage, EXTENSION, Entries, Entry, TableFolder, TableWriter};
use self::file::{KeyHash, Table};
pub use self::manifest::Manifest;
pub use self::run::{Part, Run};
use crate::merge::Merge;

/// `runs` are newest first.
pub fn get(runs: &[Arc<Run>], key: &[u8]) -> Result<Option<Slice>, Box<Damage>> {
    let hash = KeyHash::of(key);
    let found = tables_for(runs, key).find_map(|table| table.get(key, hash).transpose());
    Ok(found.transpose()?.flatten())
}

/// The same if that needs no wait for the disk, and meets no error. Otherwise `None`.
pub fn get_at_once(runs: &[Arc<Run>], key: &[u8]) -> Option<Option<Slice>> {
    let hash = KeyHash::of(key);
    let found = tables_for(runs, key).find_map(|table| table.get_at_once(key, hash).transpose());
    Some(found.transpose().ok()?.flatten())
}

fn tables_for<'a>(runs: &'a [Arc<Run>], key: &'a [u8]) -> impl Iterator<Item = &'a Table> {
    runs.iter().filter_map(|run| run.table_for(key))
}

/// The newest entry for each key in a range, deletions included. `read` gives a part's entries.
pub fn range<'a, 'e: 'a>(
    runs: &'a [Arc<Run>],
    (start, end): (&[u8], &[u8]),
    read: impl Fn(&'a Part) -> Entries<'e> + Copy + 'a,
) -> impl Iterator<Item = Result<Entry, Box<Damage>>> + 'a {
    let parts = runs.iter().map(|run| run.overlapping(start, end));
    Merge::new(parts.filter(|parts| !parts.is_empty()).map(|parts| parts.iter().flat_map(read)))
}
