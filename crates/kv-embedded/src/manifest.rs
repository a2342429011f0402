//! fjall's lists of tables. It stores a checksum of each and never checks it, and deletes the tables
//! that a damaged list leaves out. So they are checked before it opens them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use crate::OpenError;

/// Names the list that is in force: its number, then its XXH3 checksum, both little-endian.
const POINTER_FILE: &str = "current";

pub fn verify(store: &Path) -> Result<(), OpenError> {
    let trees = match fs::read_dir(store.join("keyspaces")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        trees => trees?,
    };
    for tree in trees {
        let tree = tree?.path();
        // Without tables it is one whose creation was cut short, which fjall starts afresh.
        let has_tables =
            fs::read_dir(tree.join("tables")).is_ok_and(|mut all| all.next().is_some());
        if has_tables && is_sound(&tree) != Some(true) {
            return Err(OpenError::DamagedManifest(tree));
        }
    }
    Ok(())
}

fn is_sound(tree: &Path) -> Option<bool> {
    let pointer = fs::read(tree.join(POINTER_FILE)).ok()?;
    let (number, rest) = pointer.split_first_chunk()?;
    let list = fs::read(tree.join(format!("v{}", u64::from_le_bytes(*number)))).ok()?;
    Some(xxhash_rust::xxh3::xxh3_128(&list) == u128::from_le_bytes(*rest.first_chunk()?))
}
