//! Loads RDB files into staged databases in bounded transactions, and then switches to them in one.
//! Until that commit, no client can tell that anything has happened. Only a merge into a database that
//! has keys takes further commits.
//!
//! These transactions go straight to the store: they share no key with any client, and each reads
//! through a Bloom filter of what the import has written.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use bytes::Bytes;
use rutile_kv::{CommitError, Key, Snapshot, Store, WriteBatch};
use rutile_rdb::{FileReader, Item, excerpt};
use rutile_txn::Error;
use rutile_txn::retry::{self, Failure, Retryable};

use super::bloom::{FilteredSnapshot, WrittenKeys};
use super::pieces::{self, Batcher, KeyPiece, MAX_HELD_BYTES};
use super::restore::{REPEATED_KEY, Restorer, Target};
use super::{Result, TransferError, merge, system_tables};
use crate::encoding::catalog::{Db, Origin};
use crate::encoding::layout::Layout;
use crate::keyspace::caches::Caches;
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::keyspace::{self, staging};
use crate::system::caps;
use crate::system::table::SystemTable;

/// Well within the lease on the staged databases.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(30);
/// The counters record of node 0's last worker, which is the least used. Sharing it costs a conflict
/// now and then.
const COUNTERS: u32 = 63;

#[derive(Clone, Copy)]
pub struct ImportOptions {
    /// A key in a database beyond these is refused.
    pub databases: u32,
    /// The file replaces what the database holds. Otherwise a database that has keys is refused.
    pub replaces: bool,
    /// Commands follow the file, from a master or an append-only file, and will say when keys expire.
    pub is_from_master: bool,
}

/// What a user may ask of an import besides. The default asks for nothing.
#[derive(Clone, Default)]
pub struct ImportChoices {
    /// The keys are added to those that the database has.
    pub merges: bool,
    /// Where the keys of a file's database go, if not to the same number.
    pub database_map: BTreeMap<u64, Db>,
    /// A key that cannot be loaded is left out.
    pub skips_bad_keys: bool,
    /// So is one whose name is taken.
    pub skips_clashes: bool,
}

impl ImportChoices {
    fn map_db(&self, db: u64) -> u64 {
        self.database_map.get(&db).map_or(db, |db| (*db).into())
    }

    /// Refuses the file for the sake of a key that cannot be loaded, unless such keys are skipped.
    fn permit_skip(&self, cause: String, terms: ImportOptions) -> Result<String> {
        const HINT: &str = "`rutile import --skip-bad-keys` leaves out such keys of an RDB file";
        match (self.skips_bad_keys, terms.is_from_master) {
            (true, _) => Ok(cause),
            (false, true) => Err(TransferError::Refused(cause)),
            (false, false) => Err(TransferError::Refused(format!("{cause}. {HINT}"))),
        }
    }
}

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

/// What one piece of a key leaves for the next.
#[derive(Clone, Default)]
struct KeyProgress {
    restorer: Restorer,
    /// The key has been left out, and so must its further pieces be.
    is_skipped: bool,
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
        let mut stage =
            Stage { store, layout, caches: Arc::default(), token: rand::random(), filter: None };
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
        let Stage { store, layout, token, .. } = self.stage;
        let mut stage = Stage { store, layout, caches: Arc::default(), token, filter: None };
        let (working, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // Dropping this ends the thread, also after a panic.
            let _working = working;
            scope.spawn(move || {
                while done.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    // If the lease is lost, the import's next commit says so.
                    let _ = stage.commit(false, |txn| renew_lease(txn, token));
                }
            });
            work()
        })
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

    fn read(&mut self, mut file: FileReader<impl BufRead>) -> Result<()> {
        file.skip_module_keys();
        while let Some(item) = file.item()? {
            let offset = file.offset();
            let refusal =
                |cause: &str| TransferError::Refused(format!("at offset {offset}: {cause}"));
            match item {
                Item::Aux(name, value)
                    if name == system_tables::AUX_NAME && !self.terms.is_from_master =>
                {
                    self.held_bytes += size_of::<Item>() + value.len();
                    if !self.system_tables.add(&value, |db| self.choices.map_db(db)) {
                        return Err(refusal("a setting is damaged, or from a later release"));
                    }
                }
                Item::Aux(name, value) if name == "repl-stream-db" => {
                    let db = rutile_resp::parse_int(&value).and_then(|db| Db::try_from(db).ok());
                    self.stream_db = db.unwrap_or(0);
                    if self.terms.is_from_master && self.stream_db >= self.terms.databases {
                        return Err(refusal(
                            "the master has selected a database beyond `databases`",
                        ));
                    }
                }
                Item::Aux(..) => {}
                Item::Library(source) => {
                    self.held_bytes += size_of::<Item>() + source.len();
                    self.libraries.push(source);
                }
                Item::ModuleData(module) => {
                    self.held_bytes += size_of::<Item>();
                    self.skipped_modules.push(module);
                }
                Item::ModuleKey { name, module, .. } => {
                    let name = excerpt(&name);
                    let cause = format!(
                        "at offset {offset}: the module type {module}, in key \"{name}\", is not supported"
                    );
                    (self.on_skip)(&self.choices.permit_skip(cause, self.terms)?);
                }
                Item::Key(key) if key.expires_at.is_some_and(|at| at < self.horizon) => {
                    file.value_or_flaw(|_| Result::Ok(()))?;
                    self.expired_keys += 1;
                }
                Item::Key(rutile_rdb::Key { db, name, kind, expires_at }) => {
                    let (db, databases) = (self.choices.map_db(db), self.terms.databases);
                    let Some(db) = Db::try_from(db).ok().filter(|db| *db < databases) else {
                        return Err(refusal(&format!(
                            "a key is in database {db}, but `databases` is {databases}: \"{}\"",
                            excerpt(&name)
                        )));
                    };
                    self.read_value(&mut file, &Target { db, name, kind, expires_at })?;
                }
            }
            if self.held_bytes > MAX_HELD_BYTES {
                return Err(refusal(&format!(
                    "functions and settings exceed {MAX_HELD_BYTES} bytes"
                )));
            }
        }
        // The files of a cluster's shards all have the same libraries.
        self.libraries.sort_unstable();
        self.libraries.dedup();
        self.flush()
    }

    fn read_value(&mut self, file: &mut FileReader<impl BufRead>, target: &Target) -> Result<()> {
        let (offset, mut is_first) = (file.offset(), true);
        let read = file.value_or_flaw(|part| {
            self.batcher.add(target, std::mem::take(&mut is_first), part, offset);
            if self.batcher.is_full() { self.flush() } else { Ok(()) }
        });
        let flaw = read.map_err(|fault| match fault {
            TransferError::Input(error) if !error.is_cut_short() => {
                TransferError::Refused(format!("{error}, in key \"{}\"", excerpt(&target.name)))
            }
            other => other,
        })?;
        if flaw.is_some() {
            self.batcher.piece(target, std::mem::take(&mut is_first), offset).flaw = flaw;
        }
        self.keys = self.keys.wrapping_add(u64::from(!is_first));
        if self.batcher.is_full() { self.flush() } else { Ok(()) }
    }

    /// Staging a database changes the catalog, which conflicts with every client's write. So it has a
    /// small transaction of its own, which is cheap to repeat and to lock.
    fn stage_databases(&mut self, pieces: &[KeyPiece]) -> Result<()> {
        let databases = pieces.iter().map(|piece| piece.target.db);
        let new: Vec<Db> = databases.filter(|db| self.staged.insert(*db)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let token = self.stage.token;
        self.stage.commit(false, |txn| {
            renew_lease(txn, token)?;
            Ok(new.iter().try_for_each(|db| staging::ensure_staged(txn, *db).map(drop))?)
        })
    }

    fn flush(&mut self) -> Result<()> {
        if self.stage.store.is_full() {
            return Err(TransferError::Interrupted(
                "free disk space is below `min-free-space`".into(),
            ));
        }
        let pieces = self.batcher.take();
        self.stage_databases(&pieces)?;
        let Self { stage, progress, choices, terms, .. } = self;
        let (before, token, mut skipped) = (progress.clone(), stage.token, Vec::new());
        stage.commit(true, |txn| {
            renew_lease(txn, token)?;
            progress.clone_from(&before);
            skipped = txn.verbatim(|txn| store_pieces(txn, progress, &pieces, choices, *terms))?;
            Ok(())
        })?;
        skipped.iter().for_each(|cause| (self.on_skip)(cause));
        // A key may be skipped before its value has been read to the end, and so before it is counted.
        self.keys = self.keys.wrapping_sub(skipped.len() as u64);
        // The sweeper would do it too, but none may be running.
        self.stage.commit(false, |txn| {
            let counts = txn.counts_at_root()?;
            Ok(txn.keyspace_to_spread(&counts).map_or(Ok(()), |keyspace| txn.spread(keyspace))?)
        })
    }
}

impl ImportOptions {
    /// Fails if the database is not one to load into.
    pub fn admit(self, txn: &mut Txn, merges: bool) -> Result<()> {
        let cause = if txn.follows_master() && !self.is_from_master {
            "the database follows a master; end that with REPLICAOF NO ONE"
        } else if !self.replaces && !merges && !keyspace::counts(txn)?.is_empty() {
            "the database is not empty; `--replace` discards what it holds, and `--merge` adds to it"
        } else {
            return Ok(());
        };
        Err(TransferError::Refused(cause.into()))
    }
}

fn check_holder(txn: &mut Txn, token: u64) -> Result<()> {
    match staging::is_held_by(txn, token)? {
        true => Ok(()),
        false => {
            Err(TransferError::Interrupted("another import has begun, or this one stalled".into()))
        }
    }
}

fn renew_lease(txn: &mut Txn, token: u64) -> Result<()> {
    check_holder(txn, token)?;
    Ok(staging::renew_lease(txn, token)?)
}

/// Lets running front ends notice that keys have changed behind their backs.
fn announce(txn: &mut Txn, mark: u64) -> Result<()> {
    let mut loaded = SystemTable::LOADED_FILE.open(txn)?;
    loaded.set(txn, LAST_IMPORT, Bytes::copy_from_slice(&mark.to_be_bytes()), None)?;
    Ok(loaded.save(txn)?)
}

/// Returns a message for each key that it has left out.
fn store_pieces(
    txn: &mut Txn,
    progress: &mut KeyProgress,
    pieces: &[KeyPiece],
    choices: &ImportChoices,
    terms: ImportOptions,
) -> Result<Vec<String>> {
    let mut skipped = Vec::new();
    for run in pieces.chunk_by(|a, b| a.target.db == b.target.db) {
        let db = staging::ensure_staged(txn, run[0].target.db)?;
        txn.prefetch(db, run.iter().map(|piece| &piece.target.name[..]))?;
        for KeyPiece { target, is_first, parts, offset, flaw } in run {
            progress.is_skipped &= !is_first;
            if progress.is_skipped {
                continue;
            }
            if choices.skips_bad_keys {
                txn.savepoint();
            }
            let staged = Target { db, ..target.clone() };
            let cause = match flaw.map_or_else(
                || progress.restorer.add(txn, &staged, *is_first, parts),
                |flaw| Err(Error::Malformed(flaw)),
            ) {
                Err(Error::Malformed(cause)) => cause,
                added => {
                    added?;
                    continue;
                }
            };
            progress.is_skipped = true;
            if cause == REPEATED_KEY {
                let clash = merge::clash(target.db, &target.name);
                let clash = format!("at offset {offset}: {REPEATED_KEY}: {clash}");
                if !choices.skips_clashes {
                    return Err(merge::refusal(clash));
                }
                skipped.push(clash);
                continue;
            }
            skipped.push(choices.permit_skip(pieces::damage(target, *offset, cause), terms)?);
            txn.roll_back();
            if !is_first {
                Entry::open(txn, db, &target.name)?.delete(txn)?;
            }
        }
    }
    Ok(skipped)
}

/// An import's hold on the staged databases, and its way to commit to them.
struct Stage<'s> {
    store: &'s dyn Store,
    layout: Layout,
    caches: Arc<Caches>,
    token: u64,
    /// `Some` for as long as the staged databases are this import's to clear.
    filter: Option<WrittenKeys>,
}

impl Stage<'_> {
    /// With `filters`, reads go through the Bloom filter, so `work` may look only at staged keys.
    fn commit(&mut self, filters: bool, work: impl FnMut(&mut Txn) -> Result<()>) -> Result<()> {
        let store = self.store;
        let mut commit = Commit { stage: self, filters, work, has_batch: false };
        match retry::run(store, Vec::new(), &mut commit) {
            Ok(_) => Ok(()),
            Err(Failure::Refused(fault)) if !commit.has_batch => Err(fault),
            Err(Failure::Refused(fault) | Failure::LockTimeout(fault)) => {
                Err(TransferError::Interrupted(fault.to_string()))
            }
            Err(Failure::Unknown(cause)) => {
                Err(TransferError::Interrupted(CommitError::Unknown(cause).to_string()))
            }
        }
    }
}

/// One of an import's transactions.
struct Commit<'c, 's, F> {
    stage: &'c mut Stage<'s>,
    filters: bool,
    work: F,
    /// The latest attempt has run to its end, so a failure is the store's.
    has_batch: bool,
}

impl<F: FnMut(&mut Txn) -> Result<()>> Retryable for Commit<'_, '_, F> {
    type Error = TransferError;

    fn attempt(&mut self, snapshot: &dyn Snapshot) -> Result<Option<WriteBatch>> {
        self.has_batch = false;
        let Stage { layout, caches, filter, .. } = &mut *self.stage;
        let snapshot = FilteredSnapshot(snapshot, filter.as_ref().filter(|_| self.filters));
        let mut txn =
            Txn::with_caches(&snapshot, *layout, Some(COUNTERS), caches, std::iter::empty())?;
        (self.work)(&mut txn)?;
        let batch = txn.finish()?;
        if let (Some(filter), Some(batch)) = (filter, &batch) {
            filter.note(batch);
        }
        self.has_batch = true;
        Ok(batch)
    }

    fn locks_against_all_writers(&self) -> Vec<Key> {
        self.stage.caches.locks_against_all_writers()
    }

    fn is_conflict_exempt(&self, record: &[u8]) -> bool {
        Layout::is_conflict_exempt(record)
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        let (token, Some(_)) = (self.token, self.filter.take()) else { return };
        let clear = |txn: &mut Txn| match staging::is_held_by(txn, token)? {
            true => Ok(staging::clear(txn)?),
            false => Ok(()),
        };
        if let Err(error) = self.commit(false, clear) {
            tracing::warn!("leaving an unfinished import for the sweeper to find: {error}");
        }
    }
}
