//! Adding, reading, deleting and trimming entries.

use std::ops::RangeInclusive;

use bytes::Bytes;
use rutile_txn::Result;

use super::logging::Change;
use super::{NodeLimits, Stream, StreamId, check_within, read_some, span_of_ids};
use crate::encoding::codec::{Put, Reader};
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamEntry {
    pub id: StreamId,
    /// Names and values in turn.
    pub fields: Vec<Bytes>,
}

impl StreamEntry {
    pub(super) fn decode(element: &Bytes) -> Result<Self> {
        let mut reader = Reader(element);
        Self::with_value(StreamId::decode(&mut reader)?, &reader.rest_of(element))
    }

    fn with_value(id: StreamId, value: &Bytes) -> Result<Self> {
        let mut values = Reader(value);
        let (mut names, mut fields) = (Reader(values.sized()?), Vec::new());
        while !names.is_empty() {
            fields.extend([names.sized()?, values.sized()?].map(|part| value.slice_ref(part)));
        }
        Ok(Self { id, fields })
    }
}

/// Which entries a trim is to keep.
#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    MaxLen(u64),
    MinId(StreamId),
}

#[derive(Clone, Copy, Debug)]
pub enum Trim {
    Exact,
    /// Only whole nodes go, with no more entries than this in all.
    Approximate {
        limit: u64,
    },
}

impl Trim {
    pub(super) fn limit(self) -> u64 {
        if let Self::Approximate { limit } = self { limit } else { u64::MAX }
    }
}

/// The names of an entry's fields, as they are stored.
fn joined_names(fields: &[Bytes]) -> Vec<u8> {
    let mut names = Vec::new();
    fields.as_chunks::<2>().0.iter().for_each(|[name, _]| names.sized(name));
    names
}

impl Stream {
    /// Adds an entry of names and values in turn. Returns false, and changes nothing, unless `id`
    /// is above the last id.
    pub fn append(
        &mut self,
        txn: &mut Txn,
        id: StreamId,
        fields: &[Bytes],
        limits: NodeLimits,
    ) -> Result<bool> {
        if id <= self.counters.last_id {
            return Ok(false);
        }
        let (pairs, names, mut element) =
            (fields.as_chunks::<2>().0, joined_names(fields), Vec::new());
        id.encode(&mut element);
        element.sized(&names);
        pairs.iter().for_each(|[_, value]| element.sized(value));
        self.entries.insert_at(txn, self.len(), [element])?;
        let names = txn.layout.name_hash(&names);
        self.nodes.add(txn, id, (fields, names), limits)?;
        if self.len() == 1 {
            self.first_id = id;
        }
        self.counters.entries_added = self.counters.entries_added.saturating_add(1);
        (self.counters.last_id, self.top_id) = (id, id);
        (self.entries_changed, self.wakes) = (true, true);
        self.unlogged.note(txn, || Change::Added(id, fields.to_vec()));
        Ok(true)
    }

    /// Counts, in the newest node, the room that a deleted entry above the last id takes.
    pub(super) fn append_deleted(
        &mut self,
        txn: &mut Txn,
        id: StreamId,
        fields: &[Bytes],
        limits: NodeLimits,
    ) -> Result<()> {
        if id > self.counters.last_id {
            let names = txn.layout.name_hash(&joined_names(fields));
            self.nodes.add(txn, id, (fields, names), limits)?;
            self.nodes.thin(txn, self.nodes.len() - 1, 1)?;
            self.counters_changed = true;
        }
        Ok(())
    }

    /// The first `limit` entries that a walk over `ids` meets.
    pub fn range(
        &self,
        txn: &mut Txn,
        ids: RangeInclusive<StreamId>,
        direction: Direction,
        limit: u64,
    ) -> Result<Vec<StreamEntry>> {
        if *ids.start() > self.top_id || *ids.end() < self.first_id {
            return Ok(Vec::new());
        }
        let indexes = match *ids.end() >= self.top_id {
            true => self.count_below(txn, *ids.start())?..self.len(),
            false => span_of_ids(txn, &self.entries, &[], &ids)?,
        };
        let elements = read_some(txn, &self.entries, indexes, direction, limit)?;
        let checked = |entry: StreamEntry| check_within(&ids, entry.id).map(|()| entry);
        elements.iter().map(|element| StreamEntry::decode(element).and_then(checked)).collect()
    }

    pub fn get(&self, txn: &mut Txn, id: StreamId) -> Result<Option<StreamEntry>> {
        let value = self.entries.value_of(txn, &id.key(&[]))?;
        value.map(|value| StreamEntry::with_value(id, &value)).transpose()
    }

    pub fn contains(&self, txn: &mut Txn, id: StreamId) -> Result<bool> {
        self.entries.has_key(txn, &id.key(&[]))
    }

    /// Fetches the pages of entries that are about to be looked up.
    pub fn prefetch(&self, txn: &mut Txn, ids: impl IntoIterator<Item = StreamId>) -> Result<()> {
        let keys: Vec<_> = ids.into_iter().map(|id| id.key(&[])).collect();
        self.entries.prefetch_probes(txn, &keys)
    }

    /// Returns whether the entry existed.
    pub fn delete(&mut self, txn: &mut Txn, id: StreamId) -> Result<bool> {
        if !self.entries.remove_key(txn, &id.key(&[]))? {
            return Ok(false);
        }
        self.nodes.delete(txn, id)?;
        if id == self.first_id {
            self.first_id = self.id_at(txn, 0)?;
        }
        if id == self.top_id {
            self.top_id = self.id_at(txn, self.len().saturating_sub(1))?;
        }
        self.counters.max_deleted_id = self.counters.max_deleted_id.max(id);
        self.entries_changed = true;
        self.unlogged.note(txn, || Change::Deleted(id));
        Ok(true)
    }

    /// Removes the oldest entries, and returns how many.
    pub fn trim(&mut self, txn: &mut Txn, threshold: Threshold, trim: Trim) -> Result<u64> {
        let (len, node_count) = (self.len(), self.nodes.len());
        let mut removed = self.nodes.remove_while(txn, |node, before| {
            let after = before.saturating_add(node.live);
            after <= trim.limit()
                && match threshold {
                    Threshold::MaxLen(most) => {
                        let excess = len.saturating_sub(most);
                        before < excess && after <= excess
                    }
                    Threshold::MinId(least) => node.last < least,
                }
        })?;
        if matches!(trim, Trim::Exact) {
            let excess = match threshold {
                Threshold::MaxLen(most) => len.saturating_sub(most),
                Threshold::MinId(least) => self.count_below(txn, least)?,
            };
            if excess > removed {
                self.nodes.thin(txn, 0, excess - removed)?;
                removed = excess;
            }
        }
        self.counters_changed |= self.nodes.len() != node_count;
        if removed > 0 {
            self.entries.remove_range(txn, 0..removed)?;
            self.first_id = self.id_at(txn, 0)?;
            if self.is_empty() {
                self.top_id = StreamId::ZERO;
            }
            self.entries_changed = true;
            self.unlogged.note(txn, || Change::TrimmedTo(len - removed));
        }
        Ok(removed)
    }

    fn count_below(&self, txn: &mut Txn, id: StreamId) -> Result<u64> {
        if id <= self.first_id {
            return Ok(0);
        }
        Ok(self.entries.rank(txn, &id.key(&[]))?.0)
    }

    /// Zero if there is no such entry.
    pub(super) fn id_at(&self, txn: &mut Txn, index: u64) -> Result<StreamId> {
        let head = self.entries.head(txn, index)?;
        head.map_or(Ok(StreamId::ZERO), |head| StreamId::decode(&mut Reader(&head)))
    }
}
