//! How far a group has read, and how far it lags behind.
//!
//! Both follow from counters, by Redis's rules, and are unknown where a deletion may lie in between.

use std::cmp::Ordering;

use super::{Group, Stream, StreamId};

impl Stream {
    /// Moves a group on to the entry after its last delivered one.
    pub fn advance(&self, group: &mut Group, id: StreamId) {
        let is_next = group.last_delivered >= self.first_id && !self.has_gap_ahead_of(group);
        match group.entries_read {
            Some(read) if is_next => group.entries_read = Some(read.saturating_add(1)),
            _ if self.counters.entries_added > 0 => group.entries_read = self.added_up_to(id),
            _ => {}
        }
        group.last_delivered = id;
    }

    /// How many entries a group has yet to be given. Counters set by hand can make it negative.
    pub fn lag(&self, group: &Group) -> Option<i64> {
        if self.counters.entries_added == 0 || self.is_empty() {
            return Some(0);
        }
        if group.last_delivered.max(self.counters.max_deleted_id) < self.first_id {
            return Some(self.len() as i64);
        }
        let read = group.entries_read.filter(|_| !self.has_gap_ahead_of(group));
        let read = read.or_else(|| self.added_up_to(group.last_delivered))?;
        Some(self.counters.entries_added.wrapping_sub(read) as i64)
    }

    fn has_gap_ahead_of(&self, group: &Group) -> bool {
        let deleted = self.counters.max_deleted_id;
        deleted != StreamId::ZERO && group.last_delivered <= deleted
    }

    /// How many entries were ever added up to `id`, in a stream that is not empty.
    fn added_up_to(&self, id: StreamId) -> Option<u64> {
        if id != StreamId::ZERO && id < self.counters.max_deleted_id {
            return None;
        }
        let gone = self.counters.entries_added.saturating_sub(self.len());
        let is_whole = self.counters.max_deleted_id < self.first_id;
        match (id.cmp(&self.counters.last_id), id.cmp(&self.first_id)) {
            (Ordering::Equal, _) => Some(self.counters.entries_added),
            (Ordering::Less, Ordering::Less) if is_whole => Some(gone),
            (Ordering::Less, Ordering::Equal) if is_whole => Some(gone + 1),
            _ => None,
        }
    }
}
