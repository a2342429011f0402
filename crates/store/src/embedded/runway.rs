//! Blocks written ahead in the journal.
//!
//! fjall's journal is a sparse file, so a sync that reaches a new block must also make the file
//! system allocate it, which nearly doubles the time of a small one. Filling the next holes with
//! zeros pays that once for many commits.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{SeekFrom, seek};

const STEP_BYTES: usize = 512 << 10;
/// A larger batch would lose more by being written twice.
const MAX_BATCH_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Runway {
    /// An estimate.
    left_bytes: usize,
}

impl Runway {
    /// Nothing else may be writing to the journal. Since this only ever puts zeros where it has just
    /// read zeros, a wrong estimate or a failure costs no more than time.
    pub fn prepare(
        &mut self,
        batch_bytes: usize,
        is_synced: bool,
        journal: impl FnOnce() -> Option<PathBuf>,
    ) {
        if is_synced && batch_bytes <= MAX_BATCH_BYTES && self.left_bytes < batch_bytes {
            let _ = journal().map(fill_next_hole);
            self.left_bytes += STEP_BYTES;
        }
        self.left_bytes = self.left_bytes.saturating_sub(batch_bytes);
    }
}

fn fill_next_hole(journal: PathBuf) -> io::Result<()> {
    let (file, mut bytes) =
        (File::options().read(true).write(true).open(journal)?, vec![0; STEP_BYTES]);
    let hole = seek(&file, SeekFrom::Hole(0))?;
    // This fails at the end of the file, which must not grow: fjall appends to a journal that it has reopened.
    file.read_exact_at(&mut bytes, hole)?;
    if bytes.iter().fold(0, |all, byte| all | byte) == 0 {
        file.write_all_at(&bytes, hole)?;
    }
    Ok(())
}
