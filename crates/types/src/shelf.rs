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

/// Its name is part of the format.
#[derive(Clone, Copy)]
pub struct Shelf(&'static str);

impl Shelf {
    pub const OPTIONS: Self = Self("options");
    /// The names of the options whose stored value came with an import, and not from CONFIG SET.
    pub const IMPORTED_OPTIONS: Self = Self("imported options");
    pub const CAPS: Self = Self("caps");
    pub const TRIMMING: Self = Self("trimming");
    /// Each user's rules, by name.
    pub const USERS: Self = Self("users");
    /// The same for what the options last gave, so that a change to them is noticed.
    pub const GIVEN_USERS: Self = Self("given users");
    /// A random number for each user, which tells it from an earlier one of the same name.
    pub const USER_IDS: Self = Self("user ids");
    /// For each user, the hashes of the latest passwords that commands have removed.
    pub const RETIRED_PASSWORDS: Self = Self("retired passwords");
    /// What identifies the RDB file that was last loaded, which a save may therefore replace.
    pub const LOADED_FILE: Self = Self("loaded file");
    /// Each library's declarations and code, by its name.
    pub const LIBRARIES: Self = Self("libraries");
    /// Each function's library, by the function's name in lower case.
    pub const FUNCTIONS: Self = Self("functions");
    pub const SCRIPTS: Self = Self("scripts");
    /// The scripts that only EVAL has stored, each with its place in line.
    pub const EVICTABLE_SCRIPTS: Self = Self("evictable scripts");

    /// Those that files leave out. Functions travel in Redis's own way, and the others hold nothing
    /// that a copy should inherit.
    const STAYING: [Self; 10] = [
        Self::LIBRARIES,
        Self::FUNCTIONS,
        Self::SCRIPTS,
        Self::EVICTABLE_SCRIPTS,
        Self::TRIMMING,
        Self::GIVEN_USERS,
        Self::USER_IDS,
        Self::RETIRED_PASSWORDS,
        Self::IMPORTED_OPTIONS,
        Self::LOADED_FILE,
    ];

    /// Whether the shelf of this name goes into RDB files.
    pub(crate) fn travels(name: &[u8]) -> bool {
        Self::STAYING.iter().all(|shelf| shelf.name() != name)
    }

    pub(crate) fn name(self) -> &'static [u8] {
        self.0.as_bytes()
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
        txn.records.is_written(&txn.layout.named(metas, self.name()))
    }

    fn entry(self, txn: &mut Txn) -> Result<Entry> {
        Entry::open(txn, SHELVES, &Bytes::from_static(self.name()))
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
