//! Deleting and trimming entries with regard to the groups that have yet to acknowledge them.

use std::ops::Range;

use rutile_txn::Result;

use super::logging::Change;
use super::{Group, Stream, StreamId, Threshold, Trim};
use crate::keyspace::txn::Txn;

/// What a deletion does about the groups that refer to an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum References {
    /// KEEPREF: the entry stays pending wherever it is.
    #[default]
    Keep,
    /// DELREF: it is pending no more.
    Delete,
    /// ACKED: it is deleted only if every group has read and acknowledged it.
    Respect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    Deleted,
    Missing,
    StillReferenced,
}

/// The groups that a run of deletions has to consider.
pub struct Readers {
    references: References,
    groups: Vec<Group>,
    /// Entries above this id stay, because some group has yet to read them.
    deletable_through: StreamId,
}

impl Stream {
    pub fn readers(&mut self, txn: &mut Txn, references: References) -> Result<Readers> {
        let groups = match references {
            References::Keep => Vec::new(),
            References::Delete | References::Respect => self.groups(txn, 0..u64::MAX)?,
        };
        let slowest = groups.iter().map(|group| group.last_delivered).min();
        let deletable_through =
            slowest.filter(|_| references == References::Respect).unwrap_or(StreamId::MAX);
        Ok(Readers { references, groups, deletable_through })
    }

    /// Fetches what the deletion of these entries is about to look up.
    pub fn prefetch_deletions(
        &mut self,
        txn: &mut Txn,
        readers: &Readers,
        ids: &[StreamId],
    ) -> Result<()> {
        self.prefetch(txn, ids.iter().copied())?;
        let mut groups = readers.groups.iter();
        groups.try_for_each(|group| self.prefetch_pending(txn, group, ids.iter().copied()))
    }

    pub fn delete_for(
        &mut self,
        txn: &mut Txn,
        readers: &Readers,
        id: StreamId,
    ) -> Result<Deletion> {
        if !self.settle_references(txn, readers, id)? {
            return Ok(Deletion::StillReferenced);
        }
        Ok(if self.delete(txn, id)? { Deletion::Deleted } else { Deletion::Missing })
    }

    /// Removes the references to an entry if that is asked for, and returns whether it may go.
    fn settle_references(
        &mut self,
        txn: &mut Txn,
        readers: &Readers,
        id: StreamId,
    ) -> Result<bool> {
        if id > readers.deletable_through {
            return Ok(false);
        }
        for group in &readers.groups {
            txn.charge(1)?;
            if readers.references == References::Delete {
                self.remove_pending(txn, group, id)?;
            } else if self.find_pending(txn, group, id)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Trims entry by entry, and returns how many went. As in Redis, even an approximate trim takes
    /// part of a node, and any trim ends with the first node that the threshold does not wholly
    /// cover, although entries that had to stay may leave the stream too long.
    pub fn trim_for(
        &mut self,
        txn: &mut Txn,
        references: References,
        threshold: Threshold,
        trim: Trim,
    ) -> Result<u64> {
        if references == References::Keep {
            return self.trim(txn, threshold, trim);
        }
        let is_short = |len| matches!(threshold, Threshold::MaxLen(most) if len <= most);
        if is_short(self.len()) {
            return Ok(0);
        }
        let (readers, old_len) = (self.readers(txn, references)?, self.len());
        // The index of the next node, and of its first entry.
        let (mut index, mut start) = (0, 0);
        while !is_short(self.len())
            && let Some(node) = self.nodes.get(txn, index)?
            && node.live.saturating_add(old_len - self.len()) <= trim.limit()
            && (node.live == 0 || self.id_at(txn, start)? <= readers.deletable_through)
        {
            let is_covered = match threshold {
                Threshold::MaxLen(most) => self.len().saturating_sub(node.live) >= most,
                Threshold::MinId(least) => node.last < least,
            };
            let own = start..start.saturating_add(node.live).min(self.len());
            let removed = self.trim_among(txn, &readers, own, threshold)?;
            if is_covered && removed == node.live {
                self.nodes.remove(txn, index)?;
                self.counters_changed = true;
            } else {
                self.nodes.thin(txn, index, removed)?;
                (index, start) = (index + 1, start.saturating_add(node.live - removed));
            }
            if !is_covered {
                break;
            }
        }
        if self.len() < old_len {
            self.first_id = self.id_at(txn, 0)?;
            self.top_id = self.id_at(txn, self.len().saturating_sub(1))?;
            self.entries_changed = true;
        }
        Ok(old_len - self.len())
    }

    /// Removes the entries at `indexes` that are beyond the threshold and may go, and counts them.
    fn trim_among(
        &mut self,
        txn: &mut Txn,
        readers: &Readers,
        indexes: Range<u64>,
        threshold: Threshold,
    ) -> Result<u64> {
        let (mut runs, mut count) = (Vec::<Range<u64>>::new(), 0);
        for index in indexes {
            txn.charge(1)?;
            let id = self.id_at(txn, index)?;
            let is_kept = match threshold {
                Threshold::MaxLen(most) => self.len() - count <= most,
                Threshold::MinId(least) => id >= least,
            };
            if is_kept {
                break;
            }
            if self.settle_references(txn, readers, id)? {
                // Only while nothing before it has had to stay is it the oldest.
                let (is_oldest, left) = (index == count, self.len() - count - 1);
                self.unlogged.note(txn, || match is_oldest {
                    true => Change::TrimmedTo(left),
                    false => Change::TrimmedOut(id),
                });
                count += 1;
                match runs.last_mut() {
                    Some(run) if run.end == index => run.end += 1,
                    _ => runs.push(index..index + 1),
                }
            }
        }
        runs.into_iter().rev().try_for_each(|run| self.entries.remove_range(txn, run))?;
        Ok(count)
    }
}
