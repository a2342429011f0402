//! Gathers the parts of a file's values into batches, each for one transaction.

use rutile_rdb::Part;

use super::restore::Target;

/// The memory that the parts of one transaction take. Its records take a few times as much.
const BATCH_BYTES: usize = 8 << 20;
/// Where a commit costs no round trips, a batch is quicker if it stays in the processor's cache.
const LOCAL_BATCH_BYTES: usize = 512 << 10;
/// Functions and system tables are held until the file has ended.
pub const MAX_HELD_BYTES: usize = 256 << 20;

/// Some of the parts of one key.
pub struct KeyPiece {
    pub target: Target,
    pub is_first: bool,
    pub parts: Vec<Part>,
    /// Where the key's value starts in the file.
    pub offset: u64,
    /// Why the value cannot be loaded, if reading it has shown that. The piece is then the key's last.
    pub flaw: Option<&'static str>,
}

pub struct Batcher {
    pieces: Vec<KeyPiece>,
    weight: usize,
    max_weight: usize,
}

impl Batcher {
    pub fn new(is_remote: bool) -> Self {
        let max_weight = if is_remote { BATCH_BYTES } else { LOCAL_BATCH_BYTES };
        Self { pieces: Vec::new(), weight: 0, max_weight }
    }

    /// The piece that takes the next part of a key.
    pub fn piece(&mut self, target: &Target, is_first: bool, offset: u64) -> &mut KeyPiece {
        if is_first || self.pieces.is_empty() {
            self.weight += size_of::<KeyPiece>() + target.name.len();
            let target = target.clone();
            self.pieces.push(KeyPiece { target, is_first, parts: Vec::new(), offset, flaw: None });
        }
        let last = self.pieces.len() - 1;
        &mut self.pieces[last]
    }

    pub fn add(&mut self, target: &Target, is_first: bool, part: Part, offset: u64) {
        self.weight += part.weight();
        let parts = &mut self.piece(target, is_first, offset).parts;
        // Most keys are strings of one part.
        parts.reserve_exact(usize::from(parts.is_empty()));
        parts.push(part);
    }

    pub fn is_full(&self) -> bool {
        self.weight >= self.max_weight
    }

    pub fn take(&mut self) -> Vec<KeyPiece> {
        self.weight = 0;
        let next = Vec::with_capacity(self.pieces.len());
        std::mem::replace(&mut self.pieces, next)
    }
}

/// The message about a key whose value contradicts itself.
pub fn damage(target: &Target, offset: u64, cause: &str) -> String {
    let name = rutile_rdb::excerpt(&target.name);
    format!("at offset {offset}: key \"{name}\" is damaged: {cause}")
}
