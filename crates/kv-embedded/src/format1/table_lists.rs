//! fjall's lists of tables. It stores a checksum of each and never checks it, and deletes the tables
//! that a damaged list leaves out. So they are checked before it opens them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::{KEYSPACES_FOLDER, UpgradeError};

/// Names the list that is in force: its number, then its XXH3 checksum, both little-endian.
const POINTER_FILE: &str = "current";

pub fn verify(store: &Path) -> Result<(), UpgradeError> {
    let trees = match fs::read_dir(store.join(KEYSPACES_FOLDER)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        trees => trees?,
    };
    // Without its own first tree, fjall takes all others for leftovers.
    let own = store.join(KEYSPACES_FOLDER).join("0").join(POINTER_FILE);
    if !own.try_exists()? {
        return Err(UpgradeError::Damaged(own));
    }
    for tree in trees {
        let tree = tree?.path();
        // Without tables it is one whose creation was cut short, which fjall starts afresh.
        let has_tables =
            fs::read_dir(tree.join("tables")).is_ok_and(|mut all| all.next().is_some());
        if has_tables && is_sound(&tree) != Some(true) {
            return Err(UpgradeError::Damaged(tree.join(POINTER_FILE)));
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
