//! Which runs to merge. This only decides, so it can be tested with numbers alone.
//!
//! Keys are in hash order, so every run spans all of them. Runs of about the same size are merged
//! four or more at a time, which rewrites a record once for each factor of four by which the data
//! exceeds a memtable. All runs are merged into the oldest when that frees enough space.

use std::ops::RangeInclusive;

use super::MIN_FREED_BYTES;

const MIN_MERGED_RUNS: usize = 4;
/// Fewer deletions than this are not worth a full merge.
const MIN_DELETIONS: u64 = 16 << 10;
/// A full merge is due when this fraction of the data is dead.
const DEAD_FRACTION: u64 = 4;
/// The same, when there is little else to do or little room.
const EAGER_DEAD_FRACTION: u64 = 16;
/// A full merge leaves fewer parts than this for each table's worth of data.
const PARTS_PER_TABLE: u64 = 10;
const MIN_PARTS: u64 = 256;

#[derive(Clone, Copy, Default)]
pub struct RunSize {
    /// Higher for newer runs.
    pub id: u64,
    pub data_bytes: u64,
    pub records: u64,
    pub deletions: u64,
    pub parts: u64,
}

/// `runs` are newest first, and `table_bytes` is the size at which a merge starts a new table.
pub fn is_full_merge_due(
    runs: &[RunSize],
    freed_bytes: u64,
    table_bytes: u64,
    is_eager: bool,
) -> bool {
    let Some(oldest) = runs.last() else { return false };
    let total = |field: fn(&RunSize) -> u64| runs.iter().map(field).sum::<u64>();
    let data_bytes = total(|run| run.data_bytes);
    let fraction = if is_eager { EAGER_DEAD_FRACTION } else { DEAD_FRACTION };
    // The newer runs may all be overwrites, so this bounds the space at 1.5 times the data.
    let has_outgrown_oldest = data_bytes - oldest.data_bytes
        >= (oldest.data_bytes / 2).max(2 * MIN_MERGED_RUNS as u64 * table_bytes);
    has_outgrown_oldest
        || freed_bytes >= MIN_FREED_BYTES.max(data_bytes / fraction)
        || total(|run| run.deletions) >= MIN_DELETIONS.max(total(|run| run.records) / fraction)
        || total(|run| run.parts) >= MIN_PARTS + PARTS_PER_TABLE * data_bytes / table_bytes
}

/// The ids of the newest neighbours that are worth merging: none is much larger than the newer ones
/// among them together.
pub fn similar_runs(runs: &[RunSize], table_bytes: u64) -> Option<RangeInclusive<u64>> {
    (0..runs.len()).find_map(|first| {
        let mut sum = 0;
        let is_similar = |run: &&RunSize| {
            let fits = sum == 0 || run.data_bytes <= (sum + sum / 4).max(table_bytes);
            sum += run.data_bytes.max(1);
            fits
        };
        let count = runs[first..].iter().take_while(is_similar).count();
        (count >= MIN_MERGED_RUNS).then(|| runs[first + count - 1].id..=runs[first].id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds `count` runs of new data, merging as the policy says. Returns the most runs that there
    /// were, and how often each byte was rewritten.
    fn grow(count: u64, size: impl Fn(u64) -> u64) -> (usize, u64) {
        let (mut runs, mut most, mut added, mut rewritten) = (Vec::new(), 0, 0, 0);
        for id in 1..=count {
            runs.insert(0, RunSize { id, data_bytes: size(id), parts: 1, ..RunSize::default() });
            (most, added) = (most.max(runs.len()), added + size(id));
            let next = |runs: &[RunSize]| match is_full_merge_due(runs, 0, 16, false) {
                true => Some(0..=id),
                false => similar_runs(runs, 16),
            };
            while let Some(ids) = next(&runs) {
                let at = runs.iter().position(|run| ids.contains(&run.id)).unwrap();
                let merged = Vec::from_iter(runs.extract_if(.., |run| ids.contains(&run.id)));
                let data_bytes = merged.iter().map(|run| run.data_bytes).sum();
                runs.insert(at, RunSize { data_bytes, ..merged[merged.len() - 1] });
                rewritten += data_bytes;
            }
        }
        (most, rewritten.div_ceil(added))
    }

    #[test]
    fn runs_and_rewrites_grow_with_the_logarithm_of_the_data() {
        let sizes: [fn(u64) -> u64; 3] = [|_| 32, |id| 1 + id * 7919 % 64, |id| 1 + id % 2 * 40];
        for size in sizes {
            let (small, large) = (grow(100, size), grow(30_000, size));
            assert!(small.0 <= 12 && small.1 <= 6, "{small:?}");
            assert!(large.0 < super::super::SLOWING_RUNS && large.1 <= 11, "{large:?}");
        }
    }

    #[test]
    fn dead_data_calls_for_a_full_merge_and_sooner_when_there_is_time() {
        let run =
            RunSize { data_bytes: 1 << 30, records: 1 << 24, parts: 64, ..RunSize::default() };
        let due = |run, freed| {
            [false, true].map(|eager| is_full_merge_due(&[run], freed, 16 << 20, eager))
        };
        assert_eq!(due(run, 32 << 20), [false, false]);
        assert_eq!(due(run, 128 << 20), [false, true]);
        assert_eq!(due(run, 256 << 20), [true, true]);
        assert_eq!(due(RunSize { deletions: 1 << 22, ..run }, 0), [true, true]);
        assert_eq!(due(RunSize { parts: 1000, ..run }, 0), [true, true]);
    }
}
