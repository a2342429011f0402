//! The data on disk, as of the last checkpoint: a stack of runs, in which a newer run's record or
//! deletion hides an older one's.

mod file;
pub mod manifest;
mod run;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use lsm_tree::Slice;

use self::file::KeyHash;
pub use self::file::{Caching, Damage, EXTENSION, Entries, Entry, TableFolder, TableWriter};
pub use self::manifest::Manifest;
pub use self::run::{Part, Run};
use crate::merge::Merge;

/// `runs` are newest first.
pub fn get(runs: &[Arc<Run>], key: &[u8]) -> Result<Option<Slice>, Box<Damage>> {
    let hash = KeyHash::of(key);
    let found = runs.iter().find_map(|run| run.get(key, hash).transpose());
    Ok(found.transpose()?.flatten())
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
