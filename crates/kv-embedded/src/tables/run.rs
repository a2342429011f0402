//! A run: parts of tables whose ranges do not overlap, in key order.

use std::sync::Arc;

use rutile_kv::Key;

use super::file::{Caching, Entries, Table, Written};

/// The records of a table from `start` up to, and not including, `end`. A compaction takes ranges out
/// of a table without rewriting the rest, and the file goes with its last part.
#[derive(Clone)]
pub struct Part {
    pub table: Arc<Table>,
    pub start: Key,
    pub end: Key,
    /// An estimate, unless it is the whole table.
    pub records: u64,
}

impl Part {
    pub fn whole((table, start, end): Written) -> Self {
        Self { records: table.info.records, table, start, end }
    }

    pub fn is_whole(&self) -> bool {
        self.records == self.table.info.records
    }

    /// Its share of one of its table's totals.
    pub fn share_of(&self, total: u64) -> u64 {
        let share = u128::from(total) * u128::from(self.records);
        (share / u128::from(self.table.info.records.max(1))) as u64
    }

    /// Its records in a range that overlaps it.
    pub fn range(&self, start: &[u8], end: &[u8], caching: Caching) -> Entries<'static> {
        self.table.range(start.max(&self.start), end.min(&self.end), caching)
    }
}

#[derive(Clone)]
pub struct Run {
    pub id: u64,
    pub parts: Vec<Part>,
}

impl Run {
    pub fn table_for(&self, key: &[u8]) -> Option<&Table> {
        let index = self.parts.partition_point(|part| part.end[..] <= *key);
        self.parts.get(index).filter(|part| part.start[..] <= *key).map(|part| &*part.table)
    }

    pub fn overlapping(&self, start: &[u8], end: &[u8]) -> &[Part] {
        &self.parts[self.positions(start, end)]
    }

    /// Takes a range out, and puts `replacement` in its place. `taken` tells how many records each
    /// part had in the range.
    pub fn replace(
        &mut self,
        (start, end): (&[u8], &[u8]),
        replacement: Option<Part>,
        taken: impl Fn(&Part) -> u64,
    ) {
        let positions = self.positions(start, end);
        let rest = |part: &Part, from: &[u8], to: &[u8]| {
            let sides = u64::from(part.start[..] < *start) + u64::from(*end < part.end[..]);
            (from < to).then(|| Part {
                table: Arc::clone(&part.table),
                start: from.into(),
                end: to.into(),
                records: part.records.saturating_sub(taken(part).max(1)) / sides,
            })
        };
        let cut = &self.parts[positions.clone()];
        let before = cut.first().and_then(|part| rest(part, &part.start, start));
        let after = cut.last().and_then(|part| rest(part, end, &part.end));
        self.parts.splice(positions, [before, replacement, after].into_iter().flatten());
    }

    fn positions(&self, start: &[u8], end: &[u8]) -> std::ops::Range<usize> {
        let first = self.parts.partition_point(|part| part.end[..] <= *start);
        let count = self.parts[first..].partition_point(|part| part.start[..] < *end);
        first..if start < end { first + count } else { first }
    }
}
