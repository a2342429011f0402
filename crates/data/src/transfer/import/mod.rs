//! Loads RDB files into staged databases in bounded transactions, and then switches to them in one.
//! Until that commit, no client can tell that anything has happened. Only a merge into a database that
//! has keys takes further commits.

mod load;
mod options;
mod stage;

use std::collections::BTreeSet;
use std::io::BufRead;

use bytes::Bytes;
use rutile_kv::Store;
use rutile_rdb::FileReader;

use self::load::KeyProgress;
pub use self::options::{ImportChoices, ImportOptions};
use self::stage::{Stage, check_holder, renew_lease};
use crate::encoding::catalog::{Db, Origin};
use crate::encoding::layout::Layout;
use crate::keyspace::staging;
use crate::keyspace::txn::Txn;
use crate::system::caps;
use crate::system::table::SystemTable;
use crate::transfer::bloom::WrittenKeys;
use crate::transfer::pieces::Batcher;
use crate::transfer::{Result, TransferError, merge, system_tables};

/// Dropping it before [`Import::finish`] has succeeded discards what it has loaded.
pub struct Import<'s> {
    stage: Stage<'s>,
    terms: ImportOptions,
    choices: ImportChoices,
    /// It is told of each key that is left out by choice.
    on_skip: &'s dyn Fn(&str),
    /// Keys that expire before this are left out.
    horizon: u64,
    progress: KeyProgress,
    batcher: Batcher,
    /// The memory that functions and system tables take.
    held_bytes: usize,
    /// The databases that have been given a staged keyspace.
    staged: BTreeSet<Db>,
    system_tables: system_tables::Imported,
    libraries: Vec<Bytes>,
    pub keys: u64,
    pub expired_keys: u64,
    /// Modules whose own data, other than keys, was left out.
    pub skipped_modules: Vec<String>,
    /// The database that a master's stream has selected when the file ends.
    pub stream_db: Db,
}

/// The field of the system table `loaded file` that each import sets anew.
const LAST_IMPORT: Bytes = Bytes::from_static(b"import");

/// A value that changes whenever an import replaces the keys. It is empty before the first.
pub fn last_import(txn: &mut Txn) -> rutile_txn::Result<Bytes> {
    Ok(SystemTable::LOADED_FILE.open(txn)?.get(txn, &LAST_IMPORT)?.unwrap_or_default())
}

impl<'s> Import<'s> {
    /// Reads a file to its end, and leaves `source` just past that.
    pub fn load(
        store: &'s dyn Store,
        layout: Layout,
        terms: ImportOptions,
        source: impl BufRead,
    ) -> Result<Self> {
        let file = FileReader::open(source)?;
        let mut import = Self::begin(store, layout, terms, ImportChoices::default(), &|_| {})?;
        import.read(file).map(|()| import)
    }

    /// Takes the staged databases, for any number of [files](Self::add).
    pub fn begin(
        store: &'s dyn Store,
        layout: Layout,
        terms: ImportOptions,
        choices: ImportChoices,
        on_skip: &'s dyn Fn(&str),
    ) -> Result<Self> {
        let mut stage = Stage::new(store, layout, rand::random());
        let (token, mut now_ms, mut is_remote) = (stage.token, 0, false);
        stage.commit(false, |txn| {
            (now_ms, is_remote) = (txn.now_ms(), txn.records.batches_reads());
            terms.admit(txn, choices.merges)?;
            staging::clear(txn)?;
            Ok(staging::renew_lease(txn, token)?)
        })?;
        stage.filter = Some(WrittenKeys::new());
        Ok(Self {
            stage,
            terms,
            choices,
            on_skip,
            horizon: if terms.is_from_master { 0 } else { now_ms },
            progress: KeyProgress::default(),
            batcher: Batcher::new(is_remote),
            held_bytes: 0,
            staged: BTreeSet::new(),
            system_tables: system_tables::Imported::default(),
            libraries: Vec::new(),
            keys: 0,
            expired_keys: 0,
            skipped_modules: Vec::new(),
            stream_db: 0,
        })
    }

    /// Reads a file to its end, and leaves `source` just past that.
    pub fn add(&mut self, source: impl BufRead) -> Result<()> {
        self.read(FileReader::open(source)?)
    }

    /// Keeps the staged databases while `work` runs, however long that takes.
    pub fn hold_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.stage.hold_during(work)
    }

    /// How many libraries of functions the file has.
    pub fn libraries(&self) -> u64 {
        self.libraries.len() as u64
    }

    /// Takes a file that has no users, caps or options to say that there are none. Otherwise the
    /// database keeps its own. The default user keeps its password either way.
    pub fn take_settings_as_complete(&mut self) {
        for table in [SystemTable::USERS, SystemTable::CAPS, SystemTable::OPTIONS] {
            self.system_tables.include(table);
        }
    }

    /// Keeps the database's own value for an option, and returns whether the file had one.
    pub fn leave_out_option(&mut self, name: &str) -> bool {
        self.system_tables.leave_out_option(name.as_bytes())
    }

    /// Switches to what has been loaded, and returns how many keys that has added. `also` runs in the
    /// same transaction, perhaps more than once, and is given the source of each library of functions.
    pub fn finish(mut self, mut also: impl FnMut(&mut Txn, &[Bytes]) -> Result<()>) -> Result<u64> {
        if self.choices.merges && !self.choices.skips_clashes {
            self.refuse_clashes()?;
        }
        let Self { stage, terms, choices, system_tables, libraries, .. } = &mut self;
        let (token, mut unmerged) = (stage.token, Vec::new());
        stage.commit(false, |txn| {
            check_holder(txn, token)?;
            terms.admit(txn, choices.merges)?;
            if choices.merges {
                unmerged = staging::fill_empty_databases(txn)?;
            } else {
                staging::switch(txn)?;
            }
            announce(txn, token)?;
            txn.set_origin(if terms.is_from_master { Origin::Copy } else { Origin::Own })?;
            system_tables.store(txn, terms.replaces)?;
            // Rules that cannot be read would fail every write to a sorted set.
            caps::rules(txn)?;
            also(txn, libraries)
        })?;
        let late_clash = match self.choices.merges {
            true => self.merge(&unmerged).map_err(|cause| {
                TransferError::Interrupted(format!(
                    "{cause}. Some keys have been merged; the same import with `--skip-clashes` adds the rest"
                ))
            })?,
            false => None,
        };
        self.stage.filter = None;
        self.stage.store.wait_until_durable();
        late_clash.map_or(Ok(self.keys), |clash| {
            Err(TransferError::Refused(format!(
                "{clash}, as a client has just written it. All keys but such have been merged"
            )))
        })
    }

    /// Fails if any staged key has the name of one that the database has.
    fn refuse_clashes(&mut self) -> Result<()> {
        for db in self.staged.clone() {
            self.walk(db, false, |name| Err(merge::refusal(merge::clash(db, name))))?;
        }
        Ok(())
    }

    /// Moves the staged keys of these databases, but for those that clash. Returns the first clash
    /// that was not to be skipped.
    fn merge(&mut self, databases: &[Db]) -> Result<Option<String>> {
        let (on_skip, mut first_clash, mut clashes) = (self.on_skip, None, 0);
        for db in databases {
            self.walk(*db, true, |name| {
                let clash = merge::clash(*db, name);
                on_skip(&clash);
                first_clash.get_or_insert(clash);
                clashes += 1;
                Ok(())
            })?;
        }
        self.keys -= clashes;
        let token = self.stage.token;
        self.stage.commit(false, |txn| {
            check_holder(txn, token)?;
            staging::clear(txn)?;
            staging::note_import(txn)?;
            announce(txn, !token)
        })?;
        Ok(first_clash.filter(|_| !self.choices.skips_clashes))
    }

    fn walk(
        &mut self,
        db: Db,
        moves: bool,
        mut on_clash: impl FnMut(&Bytes) -> Result<()>,
    ) -> Result<()> {
        let (token, terms, mut next) = (self.stage.token, self.terms, Some(0));
        while let Some(cursor) = next {
            let mut clashes = Vec::new();
            self.stage.commit(false, |txn| {
                renew_lease(txn, token)?;
                terms.admit(txn, true)?;
                merge::Page { clashes, next } = merge::page(txn, db, cursor, moves)?;
                Ok(())
            })?;
            clashes.iter().try_for_each(&mut on_clash)?;
        }
        Ok(())
    }
}

/// Lets running front ends notice that keys have changed behind their backs.
fn announce(txn: &mut Txn, mark: u64) -> Result<()> {
    let mut loaded = SystemTable::LOADED_FILE.open(txn)?;
    loaded.set(txn, LAST_IMPORT, Bytes::copy_from_slice(&mark.to_be_bytes()), None)?;
    Ok(loaded.save(txn)?)
}
