//! Ranges of keys in which scans keep stepping over deletions in the tables.

use rutile_kv::Key;

const MAX_RANGES: usize = 64;
/// Stepping over this many deletions costs about as much as a small compaction.
const DUE_SKIPPED: u64 = 8 << 10;

struct DeadRange {
    start: Key,
    end: Key,
    skipped: u64,
}

#[derive(Default)]
pub struct DeadRanges(Vec<DeadRange>);

impl DeadRanges {
    pub fn note(&mut self, start: &[u8], end: &[u8], skipped: u64) {
        let mut new = DeadRange { start: start.into(), end: end.into(), skipped };
        for old in self.0.extract_if(.., |old| old.start[..] <= *end && *start <= old.end[..]) {
            new.start = new.start.min(old.start);
            new.end = new.end.max(old.end);
            new.skipped += old.skipped;
        }
        // The one that was last met longest ago makes room.
        if self.0.len() == MAX_RANGES {
            self.0.remove(0);
        }
        self.0.push(new);
    }

    pub fn take_due(&mut self) -> Option<(Key, Key)> {
        let due = self.0.iter().position(|range| range.skipped >= DUE_SKIPPED)?;
        let DeadRange { start, end, .. } = self.0.remove(due);
        Some((start, end))
    }

    /// Forgets what scans have met in a range that has been compacted since.
    pub fn forget(&mut self, start: &[u8], end: &[u8]) {
        self.0.retain(|range| range.start[..] < *start || *end < range.end[..]);
    }
}
