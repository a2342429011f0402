//! What a database keeps beside its keys, for all its front ends: settings, rules, functions.
//!
//! A shelf is a hash in a database that no client can select, and that no flush empties. What every
//! command needs from one is [`Cached`]: the catalog, which each transaction reads anyway, says
//! whether the copy is current.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;

use crate::{Db, Entry, Hash, Result, Txn, layout};

pub(crate) const SHELVES: Db = Db::MAX;

#[derive(Clone, Copy)]
pub struct Shelf(&'static str);

impl Shelf {
    /// The name is part of the format.
    pub const fn named(name: &'static str) -> Self {
        Self(name)
    }

    /// Opens it like any key. Changes made this way do not reach [`Cached`] copies.
    pub fn open(self, txn: &mut Txn) -> Result<Hash> {
        Hash::of(self.entry(txn)?)
    }

    /// Opens it for a change that outdates all cached copies. Like a flush, that conflicts with
    /// every writer under way, so none commits on the strength of the old contents.
    pub fn revise(self, txn: &mut Txn) -> Result<Hash> {
        new_revision(txn)?;
        self.open(txn)
    }

    /// Empties it, and outdates all cached copies.
    pub fn clear(self, txn: &mut Txn) -> Result<()> {
        new_revision(txn)?;
        self.entry(txn)?.delete(txn).map(drop)
    }

    /// Whether this transaction has changed it, so that what it holds may never be committed.
    pub fn is_changed(self, txn: &Txn) -> bool {
        let metas = layout::metas(txn.catalog().binding(SHELVES).keyspace);
        txn.records.is_written(&txn.layout.named(metas, self.0.as_bytes()))
    }

    fn entry(self, txn: &mut Txn) -> Result<Entry> {
        Entry::open(txn, SHELVES, &Bytes::from_static(self.0.as_bytes()))
    }
}

impl Txn<'_> {
    /// Random, and new whenever a shelf is revised. It is 0 until then.
    pub fn shelf_revision(&self) -> u64 {
        self.catalog().revision
    }
}

/// Random and not counted, since a revision that was never committed may have been cached.
pub(crate) fn new_revision(txn: &mut Txn) -> Result<()> {
    let revision = 1 + txn.random_below(u64::MAX);
    txn.edit_catalog()?.revision = revision;
    Ok(())
}

/// Something computed from shelves, kept for as long as none of them is revised.
#[derive(Default)]
pub struct Cached<T> {
    /// A revision and its value. At revision 0 the shelves are empty, and the value is the default.
    latest: RwLock<(u64, Arc<T>)>,
}

impl<T> Cached<T> {
    /// The value as this transaction sees the shelves.
    pub fn get<E>(
        &self,
        txn: &mut Txn,
        load: impl FnOnce(&mut Txn) -> std::result::Result<T, E>,
    ) -> std::result::Result<Arc<T>, E> {
        let revision = txn.catalog().revision;
        if let (cached, value) = &*self.latest.read()
            && *cached == revision
        {
            return Ok(Arc::clone(value));
        }
        let value = Arc::new(load(txn)?);
        *self.latest.write() = (revision, Arc::clone(&value));
        Ok(value)
    }
}
