//! Loads an RDB file into staged databases in bounded transactions, and then switches to them in one.
//! Until that commit, no client can tell that anything has happened.
//!
//! These transactions go straight to the store: they share no key with any client, and each reads
//! through a Bloom filter of what the import has written.

use std::collections::BTreeSet;
use std::io::BufRead;
use std::sync::Arc;

use bytes::Bytes;
use rutile_kv::{CommitError, Key, Snapshot, Store, WriteBatch};
use rutile_rdb::{FileReader, Item, Part};
use rutile_txn::Error;
use rutile_txn::retry::{self, Failure, Retryable};

use super::bloom::{FilteredSnapshot, WrittenKeys};
use super::restore::{Restorer, Target};
use super::{Result, TransferError, system_tables};
use crate::encoding::catalog::{Db, Origin};
use crate::encoding::layout::Layout;
use crate::keyspace::caches::Caches;
use crate::keyspace::txn::Txn;
use crate::keyspace::{self, staging};
use crate::system::caps;
use crate::system::table::SystemTable;

/// The memory that the parts of one transaction take. Its records take a few times as much.
const BATCH_BYTES: usize = 8 << 20;
/// Where a commit costs no round trips, a batch is quicker if it stays in the processor's cache.
const LOCAL_BATCH_BYTES: usize = 512 << 10;
/// Functions and system tables are held until the switch.
const MAX_HELD_BYTES: usize = 256 << 20;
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

/// Some of the parts of one key.
struct ImportPiece {
    target: Target,
    is_first: bool,
    parts: Vec<Part>,
    /// Where the key's value starts in the file.
    offset: u64,
}

/// Dropping it before [`Import::finish`] has succeeded discards what it has loaded.
pub struct Import<'s> {
    stage: Stage<'s>,
    terms: ImportOptions,
    restorer: Restorer,
    pieces: Vec<ImportPiece>,
    weight: usize,
    batch_bytes: usize,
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
        let mut file = FileReader::open(source)?;
        let mut stage =
            Stage { store, layout, caches: Arc::default(), token: rand::random(), filter: None };
        let (token, mut now_ms, mut is_remote) = (stage.token, 0, false);
        stage.commit(false, |txn| {
            (now_ms, is_remote) = (txn.now_ms(), txn.records.batches_reads());
            terms.admit(txn)?;
            staging::clear(txn)?;
            Ok(staging::renew_lease(txn, token)?)
        })?;
        stage.filter = Some(WrittenKeys::new());
        let mut import = Self {
            stage,
            terms,
            restorer: Restorer::default(),
            pieces: Vec::new(),
            weight: 0,
            batch_bytes: if is_remote { BATCH_BYTES } else { LOCAL_BATCH_BYTES },
            staged: BTreeSet::new(),
            system_tables: system_tables::Imported::default(),
            libraries: Vec::new(),
            keys: 0,
            expired_keys: 0,
            skipped_modules: Vec::new(),
            stream_db: 0,
        };
        import.read(&mut file, if terms.is_from_master { 0 } else { now_ms })?;
        import.flush().map(|()| import)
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

    /// Switches to what has been loaded. `also` runs in the same transaction, perhaps more than
    /// once, and is given the source of each library of functions.
    pub fn finish(mut self, mut also: impl FnMut(&mut Txn, &[Bytes]) -> Result<()>) -> Result<()> {
        let Self { stage, terms, system_tables, libraries, .. } = &mut self;
        let token = stage.token;
        stage.commit(false, |txn| {
            check_holder(txn, token)?;
            terms.admit(txn)?;
            staging::switch(txn)?;
            let mut loaded = SystemTable::LOADED_FILE.open(txn)?;
            loaded.set(txn, LAST_IMPORT, Bytes::copy_from_slice(&token.to_be_bytes()), None)?;
            loaded.save(txn)?;
            txn.set_origin(if terms.is_from_master { Origin::Copy } else { Origin::Own })?;
            system_tables.store(txn, terms.replaces)?;
            // Rules that cannot be read would fail every write to a sorted set.
            caps::rules(txn)?;
            also(txn, libraries)
        })?;
        stage.filter = None;
        stage.store.wait_until_durable();
        Ok(())
    }

    /// Keys that expire before `horizon` are left out.
    fn read(&mut self, file: &mut FileReader<impl BufRead>, horizon: u64) -> Result<()> {
        let mut held = 0;
        while let Some(item) = file.item()? {
            let offset = file.offset();
            let refusal =
                |cause: &str| TransferError::Refused(format!("at offset {offset}: {cause}"));
            match item {
                Item::Aux(name, value)
                    if name == system_tables::AUX_NAME && !self.terms.is_from_master =>
                {
                    held += size_of::<Item>() + value.len();
                    if !self.system_tables.add(&value) {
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
                    held += size_of::<Item>() + source.len();
                    self.libraries.push(source);
                }
                Item::ModuleData(module) => {
                    held += size_of::<Item>();
                    self.skipped_modules.push(module);
                }
                Item::Key(key) if key.expires_at.is_some_and(|at| at < horizon) => {
                    self.expired_keys += 1;
                }
                Item::Key(rutile_rdb::Key { db, name, kind, expires_at }) => {
                    let databases = self.terms.databases;
                    let db =
                        Db::try_from(db).ok().filter(|db| *db < databases).ok_or_else(|| {
                            refusal(&format!(
                                "a key is in database {db}, but `databases` is {databases}"
                            ))
                        })?;
                    let (target, mut is_first) = (Target { db, name, kind, expires_at }, true);
                    file.value(|part| {
                        self.add(&target, std::mem::take(&mut is_first), part, offset)
                    })?;
                    self.keys += u64::from(!is_first);
                }
            }
            if held > MAX_HELD_BYTES {
                return Err(refusal(&format!(
                    "functions and settings exceed {MAX_HELD_BYTES} bytes"
                )));
            }
        }
        Ok(())
    }

    fn add(&mut self, target: &Target, is_first: bool, part: Part, offset: u64) -> Result<()> {
        self.weight += part.weight();
        match self.pieces.last_mut().filter(|_| !is_first) {
            Some(piece) => piece.parts.push(part),
            None => {
                self.weight += size_of::<ImportPiece>() + target.name.len();
                self.pieces.push(ImportPiece {
                    target: target.clone(),
                    is_first,
                    parts: vec![part],
                    offset,
                });
            }
        }
        if self.weight >= self.batch_bytes { self.flush() } else { Ok(()) }
    }

    /// Staging a database changes the catalog, which conflicts with every client's write. So it has a
    /// small transaction of its own, which is cheap to repeat and to lock.
    fn stage_databases(&mut self) -> Result<()> {
        let databases = self.pieces.iter().map(|piece| piece.target.db);
        let new: Vec<Db> = databases.filter(|db| self.staged.insert(*db)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let token = self.stage.token;
        self.stage.commit(false, |txn| {
            check_holder(txn, token)?;
            staging::renew_lease(txn, token)?;
            Ok(new.iter().try_for_each(|db| staging::ensure_staged(txn, *db).map(drop))?)
        })
    }

    fn flush(&mut self) -> Result<()> {
        if self.stage.store.is_full() {
            return Err(TransferError::Interrupted(
                "free disk space is below `min-free-space`".into(),
            ));
        }
        self.stage_databases()?;
        let (pieces, before, token) = (&self.pieces, self.restorer.clone(), self.stage.token);
        self.stage.commit(true, |txn| {
            check_holder(txn, token)?;
            staging::renew_lease(txn, token)?;
            self.restorer.clone_from(&before);
            txn.verbatim(|txn| store_pieces(txn, &mut self.restorer, pieces))
        })?;
        self.pieces.clear();
        self.weight = 0;
        // The sweeper would do it too, but none may be running.
        self.stage.commit(false, |txn| {
            let counts = txn.counts_at_root()?;
            Ok(txn.keyspace_to_spread(&counts).map_or(Ok(()), |keyspace| txn.spread(keyspace))?)
        })
    }
}

impl ImportOptions {
    /// Fails if the database is not one to load into.
    pub fn admit(self, txn: &mut Txn) -> Result<()> {
        let cause = if txn.follows_master() && !self.is_from_master {
            "the database follows a master; end that with REPLICAOF NO ONE"
        } else if !self.replaces && !keyspace::counts(txn)?.is_empty() {
            "the database is not empty; `--replace` discards what it holds"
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

fn store_pieces(txn: &mut Txn, restorer: &mut Restorer, pieces: &[ImportPiece]) -> Result<()> {
    for run in pieces.chunk_by(|a, b| a.target.db == b.target.db) {
        let db = staging::ensure_staged(txn, run[0].target.db)?;
        txn.prefetch(db, run.iter().map(|piece| &piece.target.name[..]))?;
        for ImportPiece { target, is_first, parts, offset } in run {
            match restorer.add(txn, &Target { db, ..target.clone() }, *is_first, parts) {
                Err(Error::Malformed(cause)) => {
                    let name = rutile_rdb::excerpt(&target.name);
                    let text = format!("at offset {offset}: key \"{name}\" is damaged: {cause}");
                    return Err(TransferError::Refused(text));
                }
                added => added?,
            }
        }
    }
    Ok(())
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
