//! Entries that have been delivered and not acknowledged, by group and by consumer.

use std::ops::RangeInclusive;

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::groups::Part;
use super::logging::Change;
use super::{Consumer, ConsumerId, Group, Stream, StreamId, check_within, read_some, span_of_ids};
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout;
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction;

/// A consumer's pending entries are removed this many at a time, which bounds the ids in memory.
const REMOVALS_PER_PASS: u64 = 1024;

/// The entry itself may have been deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    pub id: StreamId,
    pub owner: ConsumerId,
    pub delivered_at: u64,
    pub deliveries: u64,
}

impl Pending {
    /// An entry that its consumer has given back, and that anyone may claim at once.
    pub fn released(id: StreamId, deliveries: u64) -> Self {
        Self { id, owner: ConsumerId::NOBODY, delivered_at: 0, deliveries }
    }

    pub fn is_released(&self) -> bool {
        self.owner == ConsumerId::NOBODY
    }

    /// Whether it has been released, or was last delivered at least `least_ms` ago.
    pub fn is_idle(&self, least_ms: u64, now_ms: u64) -> bool {
        self.is_released() || now_ms.saturating_sub(self.delivered_at) >= least_ms
    }
}

/// A pending entry as it is stored.
#[derive(Clone, Copy)]
pub(super) struct StoredPending {
    pub pending: Pending,
    /// Orders the deliveries of one millisecond, and the releases. Zero where that is not known.
    pub turn: u64,
}

impl StoredPending {
    pub fn decode(id: StreamId, value: &[u8]) -> Result<Self> {
        let mut reader = Reader(value);
        let owner = ConsumerId(reader.number()?);
        let (delivered_at, deliveries) = (reader.number()?, reader.number()?);
        let turn = reader.when(!reader.is_empty(), Reader::number)?.unwrap_or(0);
        Ok(Self { pending: Pending { id, owner, delivered_at, deliveries }, turn })
    }
}

fn prefix(group: &Group, owner: Option<ConsumerId>) -> Key {
    owner.map_or_else(|| group.part(Part::Pending), |owner| group.part_of(Part::Owned, owner))
}

impl Stream {
    /// How many entries are pending in a group, or for one of its consumers.
    pub fn pending_count(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        owner: Option<ConsumerId>,
    ) -> Result<u64> {
        self.count(txn, &prefix(group, owner))
    }

    /// How many entries are pending for each of these consumers.
    pub fn pending_counts(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        consumers: &[Consumer],
    ) -> Result<Vec<u64>> {
        let starts: Vec<_> = consumers.iter().map(|one| prefix(group, Some(one.id()))).collect();
        let bounds = starts.iter().flat_map(|start| [start.clone(), layout::end_of(start)]);
        self.groups.read(txn)?.prefetch_probes(txn, &bounds.collect::<Vec<_>>())?;
        starts.iter().map(|start| self.count(txn, start)).collect()
    }

    /// The first `limit` pending entries of a group, or of one of its consumers, that a walk over
    /// `ids` meets.
    pub fn pending(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        owner: Option<ConsumerId>,
        ids: RangeInclusive<StreamId>,
        (direction, limit): (Direction, u64),
    ) -> Result<Vec<Pending>> {
        let found = self.listed(txn, &prefix(group, owner), ids, (direction, limit))?;
        if owner.is_none() {
            return found
                .iter()
                .map(|(id, value)| Ok(StoredPending::decode(*id, value)?.pending))
                .collect();
        }
        self.prefetch_pending(txn, group, found.iter().map(|(id, _)| *id))?;
        let missing = || Error::Corrupt("a consumer's pending entry is missing from its group");
        found
            .iter()
            .map(|(id, _)| self.find_pending(txn, group, *id)?.ok_or_else(missing))
            .collect()
    }

    pub fn find_pending(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        id: StreamId,
    ) -> Result<Option<Pending>> {
        Ok(self.find_stored(txn, group, id)?.map(|stored| stored.pending))
    }

    fn find_stored(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        id: StreamId,
    ) -> Result<Option<StoredPending>> {
        let value = self.groups.read(txn)?.value_of(txn, &id.key(&prefix(group, None)))?;
        value.map(|value| StoredPending::decode(id, &value)).transpose()
    }

    /// Fetches the pages of pending entries that are about to be looked up.
    pub fn prefetch_pending(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        ids: impl IntoIterator<Item = StreamId>,
    ) -> Result<()> {
        let prefix = prefix(group, None);
        let keys: Vec<_> = ids.into_iter().map(|id| id.key(&prefix)).collect();
        self.groups.read(txn)?.prefetch_probes(txn, &keys)
    }

    /// Adds or replaces a pending entry, which takes it from any other consumer.
    pub fn put_pending(&mut self, txn: &mut Txn, group: &Group, pending: Pending) -> Result<()> {
        self.unlogged.note(txn, || Change::Pending(group.clone(), pending));
        let turn = self.new_number()?;
        self.put_stored(txn, group, StoredPending { pending, turn })
    }

    pub(super) fn put_stored(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        new: StoredPending,
    ) -> Result<()> {
        let Pending { id, owner, delivered_at, deliveries } = new.pending;
        let old = self.find_stored(txn, group, id)?;
        self.move_in_queue(txn, group, old, Some(new))?;
        let (tree, mut value) = (self.groups.edit(txn)?, Key::new());
        [owner.0, delivered_at, deliveries, new.turn].into_iter().for_each(|n| value.number(n));
        tree.put_key(txn, &id.key(&prefix(group, None)), &value)?;
        let old_owner = old.map(|old| old.pending.owner);
        if old_owner == Some(owner) {
            return Ok(());
        }
        if old_owner.is_some() {
            tree.remove_key(txn, &id.key(&prefix(group, old_owner)))?;
        }
        tree.put_key(txn, &id.key(&prefix(group, Some(owner))), &[])
    }

    /// Returns whether the entry was pending.
    pub fn remove_pending(&mut self, txn: &mut Txn, group: &Group, id: StreamId) -> Result<bool> {
        let Some(old) = self.find_stored(txn, group, id)? else { return Ok(false) };
        self.unlogged.note(txn, || Change::Acknowledged(group.clone(), id));
        self.move_in_queue(txn, group, Some(old), None)?;
        let tree = self.groups.edit(txn)?;
        tree.remove_key(txn, &id.key(&prefix(group, Some(old.pending.owner))))?;
        tree.remove_key(txn, &id.key(&prefix(group, None)))
    }

    /// Removes all of a consumer's pending entries, and returns how many.
    pub(super) fn remove_owned(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        owner: ConsumerId,
    ) -> Result<u64> {
        let (owned, all) = (prefix(group, Some(owner)), prefix(group, None));
        let (mut start, mut removed) = (Some(StreamId::ZERO), 0);
        while let Some(from) = start {
            let walk = (Direction::Forward, REMOVALS_PER_PASS);
            let found = self.listed(txn, &owned, from..=StreamId::MAX, walk)?;
            self.prefetch_pending(txn, group, found.iter().map(|(id, _)| *id))?;
            for (id, _) in &found {
                if group.queued_through.is_some() {
                    let stored = self.find_stored(txn, group, *id)?;
                    self.move_in_queue(txn, group, stored, None)?;
                }
                removed += u64::from(self.groups.edit(txn)?.remove_key(txn, &id.key(&all))?);
            }
            start = found.last().and_then(|(id, _)| id.next());
        }
        self.remove_all(txn, &owned).map(|()| removed)
    }

    /// The ids and values of elements that start with `prefix` and then one of `ids`.
    pub(super) fn listed(
        &mut self,
        txn: &mut Txn,
        prefix: &[u8],
        ids: RangeInclusive<StreamId>,
        (direction, limit): (Direction, u64),
    ) -> Result<Vec<(StreamId, Bytes)>> {
        let tree = self.groups.read(txn)?;
        let indexes = span_of_ids(txn, tree, prefix, &ids)?;
        let split = |element: &Bytes| {
            let mut reader = Reader(element);
            reader.raw(prefix.len())?;
            let id = StreamId::decode(&mut reader)?;
            check_within(&ids, id).map(|()| (id, reader.rest_of(element)))
        };
        read_some(txn, tree, indexes, direction, limit)?.iter().map(split).collect()
    }
}
