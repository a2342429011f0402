//! A group's pending entries in the order in which XREADGROUP claims them: the released ones as they
//! were released, and then the others from the longest idle on.
//!
//! Released entries are always in the queue. The others join it only once the group has had such a
//! claim, so that other groups do not pay for it.

use rutile_kv::Key;
use rutile_txn::{Error, Result};

use super::groups::Part;
use super::id::{put_ordered, read_ordered};
use super::pending::StoredPending;
use super::{Group, Pending, Stream, StreamId, read_some, span};
use crate::encoding::codec::Reader;
use crate::keyspace::txn::Txn;
use crate::types::tree::Direction::Forward;

/// One command adds at most this many earlier deliveries to a queue, which bounds its transaction.
pub(super) const QUEUED_PER_STEP: u64 = 20_000;
/// A search reads at least the first and at most the second number of entries at a time.
const MIN_PAGE_LEN: u64 = 4;
const MAX_PAGE_LEN: u64 = 1024;

impl StoredPending {
    /// What its element in the queue has after the group's prefix, if it is in the queue.
    pub(super) fn place(&self, queued_through: Option<StreamId>) -> Option<Key> {
        let Self { pending, turn } = self;
        let time = match pending.is_released() {
            true => 0,
            false if Some(pending.id) <= queued_through => pending.delivered_at.saturating_add(1),
            false => return None,
        };
        let mut place = Key::new();
        [time, *turn].into_iter().for_each(|number| put_ordered(&mut place, number));
        Some(pending.id.key(&place))
    }

    fn queue_key(&self, group: &Group) -> Option<Key> {
        let place = self.place(group.queued_through)?;
        let mut key = group.part(Part::Queue);
        key.extend_from_slice(&place);
        Some(key)
    }
}

impl Group {
    /// Whether all its pending entries are in its queue.
    pub fn is_queued(&self) -> bool {
        self.queued_through == Some(StreamId::MAX)
    }
}

impl Stream {
    /// Keeps the queue in step as a pending entry comes, changes or goes.
    pub(super) fn move_in_queue(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        old: Option<StoredPending>,
        new: Option<StoredPending>,
    ) -> Result<()> {
        if let Some(key) = old.and_then(|old| old.queue_key(group)) {
            self.groups.edit(txn)?.remove_key(txn, &key)?;
        }
        if let Some(key) = new.and_then(|new| new.queue_key(group)) {
            self.groups.edit(txn)?.put_key(txn, &key, &[])?;
        }
        Ok(())
    }

    /// Adds the next of the deliveries that are not in the group's queue yet, and stores the group.
    pub fn extend_queue(&mut self, txn: &mut Txn, group: &mut Group) -> Result<()> {
        let Some(start) = group.queued_through.map_or(Some(StreamId::ZERO), StreamId::next) else {
            return Ok(());
        };
        let (all, walk) = (group.part(Part::Pending), (Forward, QUEUED_PER_STEP));
        let found = self.listed(txn, &all, start..=StreamId::MAX, walk)?;
        let last = found.get(QUEUED_PER_STEP as usize - 1);
        group.queued_through = Some(last.map_or(StreamId::MAX, |(id, _)| *id));
        for (id, value) in &found {
            self.move_in_queue(txn, group, None, Some(StoredPending::decode(*id, value)?))?;
        }
        self.put_group(txn, group)
    }

    /// The ids at `count` places of the queue from the index `first` on, as far as there are any.
    pub(super) fn queued_ids(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        first: u64,
        count: u64,
    ) -> Result<Vec<StreamId>> {
        let (prefix, tree) = (group.part(Part::Queue), self.groups.read(txn)?);
        let all = span(txn, tree, &prefix)?;
        let rest = all.start.saturating_add(first).min(all.end)..all.end;
        let id_of = |element: &bytes::Bytes| {
            let mut reader = Reader(element);
            reader.raw(prefix.len())?;
            let (_time, _turn) = (read_ordered(&mut reader)?, read_ordered(&mut reader)?);
            StreamId::decode(&mut reader)
        };
        read_some(txn, tree, rest, Forward, count)?.iter().map(id_of).collect()
    }

    /// The first `limit` in the queue that have been idle for `least_ms`, and whose entries exist.
    pub fn claimable(
        &mut self,
        txn: &mut Txn,
        group: &Group,
        least_ms: u64,
        limit: u64,
    ) -> Result<Vec<Pending>> {
        let (mut found, mut passed, mut page_len) = (Vec::new(), 0, MIN_PAGE_LEN);
        loop {
            let ids = self.queued_ids(txn, group, passed, page_len)?;
            self.prefetch_pending(txn, group, ids.iter().copied())?;
            self.prefetch(txn, ids.iter().copied())?;
            for id in &ids {
                txn.charge(1)?;
                let pending = self.find_pending(txn, group, *id)?;
                let pending = pending.ok_or(Error::Corrupt("a queued entry is not pending"))?;
                if found.len() as u64 == limit || !pending.is_idle(least_ms, txn.now_ms()) {
                    return Ok(found);
                }
                found.extend(self.contains(txn, *id)?.then_some(pending));
            }
            if (ids.len() as u64) < page_len {
                return Ok(found);
            }
            passed += page_len;
            page_len = (page_len * 4).min(MAX_PAGE_LEN);
        }
    }
}
