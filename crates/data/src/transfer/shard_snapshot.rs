//! Reads the snapshot of one shard of a Redis Cluster. Unlike an import, it has no databases to
//! itself: its caller commits each batch, and says where the keys of each slot go.

use std::io::BufRead;

use bytes::Bytes;
use rutile_rdb::{FileReader, Item};
use rutile_txn::Error;

use super::pieces::{self, Batcher, KeyPiece, MAX_HELD_BYTES};
use super::restore::{Restorer, Target};
use super::{Result, TransferError};
use crate::encoding::catalog::Db;
use crate::encoding::slot::{Slot, slot_of};
use crate::keyspace::txn::Txn;
use crate::system::shards::SlotSet;

/// What a snapshot has held.
#[derive(Default)]
pub struct ShardSnapshot {
    pub keys: u64,
    /// The slots in which it has keys.
    pub slots: SlotSet,
    /// The source of each library of functions.
    pub libraries: Vec<Bytes>,
}

/// The keys for one transaction.
pub struct ShardBatch {
    pieces: Vec<KeyPiece>,
    restorer: Restorer,
}

/// What one batch leaves for the next.
pub struct StoredBatch(Restorer);

impl ShardSnapshot {
    /// Reads a file to its end, and leaves `source` just past that.
    pub fn load(
        source: impl BufRead,
        is_remote: bool,
        mut commit: impl FnMut(ShardBatch) -> Result<StoredBatch>,
    ) -> Result<Self> {
        let (mut file, mut snapshot) = (FileReader::open(source)?, Self::default());
        let (mut batcher, mut restorer) = (Batcher::new(is_remote), Restorer::default());
        let mut flush = |batcher: &mut Batcher| {
            let batch = ShardBatch { pieces: batcher.take(), restorer: restorer.clone() };
            commit(batch).map(|stored| restorer = stored.0)
        };
        let mut held = 0;
        while let Some(item) = file.item()? {
            let offset = file.offset();
            match item {
                Item::Key(rutile_rdb::Key { db: 0, name, kind, expires_at }) => {
                    snapshot.keys += 1;
                    snapshot.slots.insert(slot_of(&name));
                    let (target, mut is_first) = (Target { db: 0, name, kind, expires_at }, true);
                    let flaw = file.value_or_flaw(|part| {
                        batcher.add(&target, std::mem::take(&mut is_first), part, offset);
                        if batcher.is_full() { flush(&mut batcher) } else { Ok(()) }
                    })?;
                    if let Some(cause) = flaw {
                        return Err(TransferError::Refused(pieces::damage(&target, offset, cause)));
                    }
                }
                Item::Key(_) => {
                    let text = "of a cluster, only database 0 can be followed";
                    return Err(TransferError::Refused(text.into()));
                }
                Item::Library(source) => {
                    held += size_of::<Item>() + source.len();
                    if held > MAX_HELD_BYTES {
                        let text = format!("functions exceed {MAX_HELD_BYTES} bytes");
                        return Err(TransferError::Refused(text));
                    }
                    snapshot.libraries.push(source);
                }
                Item::ModuleData(module) => {
                    tracing::warn!("leaving out what the module {module} keeps beside its keys");
                }
                Item::Aux(..) | Item::ModuleKey { .. } => {}
            }
        }
        flush(&mut batcher).map(|()| snapshot)
    }
}

impl ShardBatch {
    /// `place` gives the database for a slot's keys. The inner error refuses the snapshot, and
    /// nothing is stored then.
    pub fn store(
        &self,
        txn: &mut Txn,
        mut place: impl FnMut(&mut Txn, Slot) -> rutile_txn::Result<Db>,
    ) -> rutile_txn::Result<Result<StoredBatch>> {
        let mut placed = Vec::with_capacity(self.pieces.len());
        for piece in &self.pieces {
            placed.push((place(txn, slot_of(&piece.target.name))?, piece));
        }
        let mut restorer = self.restorer.clone();
        for run in placed.chunk_by(|one, next| one.0 == next.0) {
            txn.prefetch(run[0].0, run.iter().map(|(_, piece)| &piece.target.name[..]))?;
            for (db, KeyPiece { target, is_first, parts, offset, .. }) in run {
                // Each further piece would log all of the key again.
                if !is_first && *db == 0 {
                    txn.break_log();
                }
                let target = Target { db: *db, ..target.clone() };
                match txn.verbatim(|txn| restorer.add(txn, &target, *is_first, parts)) {
                    Err(Error::Malformed(cause)) => {
                        txn.fetch_and_restart()?;
                        let text = pieces::damage(&target, *offset, cause);
                        return Ok(Err(TransferError::Refused(text)));
                    }
                    added => added?,
                }
            }
        }
        Ok(Ok(StoredBatch(restorer)))
    }
}
