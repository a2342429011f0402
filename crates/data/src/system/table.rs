//! What a database keeps beside its keys, for all its front ends: settings, rules, functions.
//!
//! A system table is a hash in a database that no client can select, and that no flush empties.
//! What every command needs from one is `Cached`: the catalog, which each transaction has anyway,
//! says whether the copy is current.

use bytes::Bytes;
use rutile_txn::Result;

use crate::encoding::catalog::SYSTEM_DB;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::types::hash::Hash;

/// A system table, by its name, which is part of the format.
#[derive(Clone, Copy)]
pub struct SystemTable(&'static str);

impl SystemTable {
    pub const OPTIONS: Self = Self("options");
    /// The names of the options whose stored value came with an import, and not from CONFIG SET.
    pub const IMPORTED_OPTIONS: Self = Self("imported options");
    pub const CAPS: Self = Self("caps");
    /// The same for the rules that the options last gave, so that a change to them is noticed.
    pub const GIVEN_CAPS: Self = Self("given caps");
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

    /// The tables whose changes go into the change log as its settings. They are those in RDB files.
    pub(crate) const SETTINGS: [Self; 3] = [Self::USERS, Self::CAPS, Self::OPTIONS];

    /// The tables that RDB files leave out. Functions are written in Redis's own way, and the
    /// others hold nothing that a copy should inherit.
    const NOT_EXPORTED: [Self; 11] = [
        Self::LIBRARIES,
        Self::FUNCTIONS,
        Self::SCRIPTS,
        Self::EVICTABLE_SCRIPTS,
        Self::TRIMMING,
        Self::GIVEN_CAPS,
        Self::GIVEN_USERS,
        Self::USER_IDS,
        Self::RETIRED_PASSWORDS,
        Self::IMPORTED_OPTIONS,
        Self::LOADED_FILE,
    ];

    /// Whether the system table of this name goes into RDB files.
    pub(crate) fn is_exported(name: &[u8]) -> bool {
        Self::NOT_EXPORTED.iter().all(|table| table.name() != name)
    }

    pub(crate) fn name(self) -> &'static [u8] {
        self.0.as_bytes()
    }

    /// Opens it like any key. Changes made this way do not reach `Cached` copies.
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
        txn.records.is_written(&txn.layout.meta_key(txn.catalog(), SYSTEM_DB, self.name()))
    }

    fn entry(self, txn: &mut Txn) -> Result<Entry> {
        Entry::open(txn, SYSTEM_DB, &Bytes::from_static(self.name()))
    }
}

impl Txn<'_> {
    /// Random, and new whenever a system table is revised. It is 0 until then.
    pub fn system_revision(&self) -> u64 {
        self.catalog().revision
    }
}

/// Random and not counted, since a revision that was never committed may have been cached.
pub(crate) fn new_revision(txn: &mut Txn) -> Result<()> {
    let revision = rand::random_range(1..=u64::MAX);
    txn.edit_catalog()?.revision = revision;
    Ok(())
}
