//! The record that says which front end writes the backups, and how far they reach.
//!
//! The role is not simply the oldest member's, as other jobs are, since that one may have no
//! `backup-dir`. It falls to the first that asks, for as long as that stays in the membership.

use rutile_kv::{Snapshot, Store, WriteBatch};
use rutile_txn::Result;
use rutile_txn::retry::{self, Failure};

use super::membership::FrontEndLease;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout;

/// Unix milliseconds, or 0 for never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The latest moment that can be restored.
    pub restorable_ms: u64,
    /// When the newest snapshot was taken.
    pub snapshot_ms: u64,
}

/// One run of a front end. The embedded store's only one is the default, which is in no membership
/// and so never keeps its successor waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Writer {
    pub node_id: u32,
    pub joined_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackupState {
    pub writer: Writer,
    /// A hash of the target's name. Progress towards one target says nothing about another.
    pub target: u64,
    pub progress: Progress,
}

impl BackupState {
    /// Stores `self` unless another live front end has the role, and returns what is stored then. The
    /// progress of one target is kept if `self` has none.
    pub fn claim(self, store: &dyn Store) -> Result<Self> {
        let outcome = retry::transact(store, |snapshot| -> Result<_> {
            let (mut new, old) = (self, Self::read(snapshot)?);
            if let Some(old) = old {
                let Writer { node_id, joined_at } = old.writer;
                if old.writer != new.writer && FrontEndLease::is_live(snapshot, node_id, joined_at)?
                {
                    return Ok((None, old));
                }
                if old.target == new.target && new.progress == Progress::default() {
                    new.progress = old.progress;
                }
            }
            Ok(((old != Some(new)).then(|| batch(Some(new.encode()))), new))
        });
        outcome.map_err(Failure::into_error)
    }

    /// Deletes the record, and returns whether there was one.
    pub fn clear(store: &dyn Store) -> Result<bool> {
        if store.snapshot()?.get(layout::BACKUP)?.is_none() {
            return Ok(false);
        }
        retry::transact(store, |_| Result::Ok((Some(batch(None)), true)))
            .map_err(Failure::into_error)
    }

    fn read(snapshot: &dyn Snapshot) -> Result<Option<Self>> {
        snapshot.get(layout::BACKUP)?.map(|record| Self::decode(&record)).transpose()
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.number(self.writer.node_id.into());
        out.number(self.writer.joined_at);
        out.number(self.target);
        out.number(self.progress.restorable_ms);
        out.number(self.progress.snapshot_ms);
        out
    }

    fn decode(record: &[u8]) -> Result<Self> {
        let mut reader = Reader(record);
        Ok(Self {
            writer: Writer { node_id: reader.small_number()?, joined_at: reader.number()? },
            target: reader.number()?,
            progress: Progress { restorable_ms: reader.number()?, snapshot_ms: reader.number()? },
        })
    }
}

fn batch(record: Option<Vec<u8>>) -> WriteBatch {
    WriteBatch {
        writes: vec![(layout::BACKUP.into(), record.map(Into::into))],
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The databases in `tests/formats` have no backup.
    #[test]
    fn a_stored_state_is_read() {
        let writer = Writer { node_id: 7, joined_at: 300 };
        let progress = Progress { restorable_ms: 5, snapshot_ms: 4 };
        let expected = BackupState { writer, target: 9, progress };
        assert_eq!(BackupState::decode(b"\x07\xac\x02\x09\x05\x04").unwrap(), expected);
    }
}
