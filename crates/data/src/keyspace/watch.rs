//! WATCH, without any state outside the watcher and the store, so that it holds across front ends.
//!
//! A watch remembers the key's stamp. A missing key gets a placeholder to carry one: creating the
//! key replaces the stamp, deleting it again removes the record, and a command that changes nothing
//! leaves it alone.

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::Result;

use crate::encoding::catalog::Db;
use crate::encoding::layout::Id;
use crate::encoding::meta::Meta;
use crate::keyspace::entry::Entry;
use crate::keyspace::expiry::PLACEHOLDER_LIFE_MS;
use crate::keyspace::txn::Txn;

#[derive(Clone)]
pub struct Watch {
    pub db: Db,
    pub name: Bytes,
    record: Key,
    epoch: u64,
    stamp: Option<Id>,
    existed: bool,
}

impl Watch {
    pub fn start(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        let mut entry = Entry::open(txn, db, name)?;
        entry.hold_place(txn, PLACEHOLDER_LIFE_MS)?;
        Ok(Self {
            db,
            // A slice would pin the whole buffer that the request arrived in.
            name: Bytes::copy_from_slice(name),
            record: entry.meta_key().clone(),
            epoch: txn.catalog().binding(db).epoch,
            stamp: entry.stamp(),
            existed: entry.exists(),
        })
    }

    /// Whether the key has been neither changed nor expired since the watch started.
    pub fn holds(&self, txn: &mut Txn) -> Result<bool> {
        let entry = Entry::open(txn, self.db, &self.name)?;
        match txn.catalog().binding(self.db).epoch.wrapping_sub(self.epoch) {
            0 => Ok(entry.stamp() == self.stamp),
            // A flush or swap does not touch a key that is missing before and after. The
            // placeholder, left in the old keyspace, tells whether anything else did before it.
            1 if !self.existed && !entry.exists() => {
                let old = txn.records.get(&self.record)?.as_ref().map(Meta::decode);
                Ok(old.transpose()?.map(|meta| meta.stamp) == self.stamp)
            }
            _ => Ok(false),
        }
    }
}
