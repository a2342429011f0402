//! Loads an RDB file onto the [stage](super::staging) in bounded transactions, and then switches to
//! it in one. Until that commit, no client can tell that anything has happened.
//!
//! These transactions go straight to the store: they share no key with any client, and each reads
//! through the import's [`Sieve`].

use std::io::BufRead;

use bytes::Bytes;
use rutile_rdb::{FileReader, Item, Part};
use rutile_store::{CommitError, Key, Store};

use super::fill::{Filler, Target};
use super::sieve::{Sieve, Sifted};
use super::{Fault, Result, shelves, staging};
use crate::{Db, Error, Layout, Origin, Shelf, Txn, caps, keyspace, layout};

/// The memory that the parts of one transaction take. Its records take a few times as much.
const BATCH_BYTES: usize = 8 << 20;
/// Functions and shelves are held until the switch.
const MAX_HELD_BYTES: usize = 256 << 20;
/// That of the lane that is least used. Sharing it costs a conflict now and then.
const SLOT: u32 = 7;
const MAX_ATTEMPTS: usize = 100;

#[derive(Clone, Copy)]
pub struct Terms {
    /// A key in a database beyond these is refused.
    pub databases: u32,
    /// Otherwise a database that has keys is refused.
    pub replaces: bool,
    /// Commands follow the file, from a master or an append-only file, and will say when keys expire.
    pub is_from_master: bool,
}

/// Some of the parts of one key.
struct Piece {
    target: Target,
    is_first: bool,
    parts: Vec<Part>,
    /// Where the key's value starts in the file.
    offset: u64,
}

/// Dropping it before [`Import::finish`] has succeeded discards what it has loaded.
pub struct Import<'s> {
    stage: Stage<'s>,
    terms: Terms,
    filler: Filler,
    pieces: Vec<Piece>,
    weight: usize,
    shelves: shelves::Arrived,
    libraries: Vec<Bytes>,
    pub keys: u64,
    pub expired_keys: u64,
    /// Modules whose own data, other than keys, was left out.
    pub skipped_modules: Vec<String>,
    /// The database that a master's stream has selected when the file ends.
    pub stream_db: Db,
}

impl<'s> Import<'s> {
    /// Reads a file to its end, and leaves `source` just past that.
    pub fn load(
        store: &'s dyn Store,
        layout: Layout,
        terms: Terms,
        source: impl BufRead,
    ) -> Result<Self> {
        let mut file = FileReader::open(source)?;
        let mut stage = Stage { store, layout, token: rand::random(), sieve: None };
        let (token, mut now_ms) = (stage.token, 0);
        stage.commit(false, |txn| {
            now_ms = txn.now_ms();
            terms.admit(txn)?;
            staging::clear(txn)?;
            Ok(staging::lease(txn, token)?)
        })?;
        stage.sieve = Some(Sieve::new());
        let mut import = Self {
            stage,
            terms,
            filler: Filler::default(),
            pieces: Vec::new(),
            weight: 0,
            shelves: shelves::Arrived::default(),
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

    /// Drops the value that the file has for an option, and returns whether it had one.
    pub fn leave_out_option(&mut self, name: &str) -> bool {
        self.shelves.leave_out(Shelf::OPTIONS, name.as_bytes())
    }

    /// Switches to what has been loaded. `also` runs in the same transaction, perhaps more than
    /// once, and is given the source of each library of functions.
    pub fn finish(mut self, mut also: impl FnMut(&mut Txn, &[Bytes]) -> Result<()>) -> Result<()> {
        let Self { stage, terms, shelves, libraries, .. } = &mut self;
        let token = stage.token;
        stage.commit(false, |txn| {
            check_holder(txn, token)?;
            terms.admit(txn)?;
            staging::switch(txn)?;
            txn.set_origin(if terms.is_from_master { Origin::Copy } else { Origin::Own })?;
            shelves.store(txn, terms.replaces)?;
            // Rules that cannot be read would fail every write to a sorted set.
            caps::rules(txn)?;
            also(txn, libraries)
        })?;
        stage.sieve = None;
        let (durable, wait) = std::sync::mpsc::channel::<()>();
        stage.store.when_durable(Box::new(|| drop(durable)));
        let _closed = wait.recv();
        Ok(())
    }

    /// Keys that expire before `horizon` are left out.
    fn read(&mut self, file: &mut FileReader<impl BufRead>, horizon: u64) -> Result<()> {
        let mut held = 0;
        while let Some(item) = file.item()? {
            let offset = file.offset();
            let refusal = |cause: &str| Fault::Refused(format!("at offset {offset}: {cause}"));
            match item {
                Item::Aux(name, value)
                    if name == shelves::AUX_NAME && !self.terms.is_from_master =>
                {
                    held += size_of::<Item>() + value.len();
                    if !self.shelves.add(&value) {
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
                self.weight += size_of::<Piece>() + target.name.len();
                self.pieces.push(Piece {
                    target: target.clone(),
                    is_first,
                    parts: vec![part],
                    offset,
                });
            }
        }
        if self.weight >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.stage.store.is_full() {
            return Err(Fault::Interrupted("free disk space is below `min-free-space`".into()));
        }
        let (pieces, before, token) = (&self.pieces, self.filler.clone(), self.stage.token);
        self.stage.commit(true, |txn| {
            check_holder(txn, token)?;
            staging::lease(txn, token)?;
            self.filler.clone_from(&before);
            txn.verbatim(|txn| store_pieces(txn, &mut self.filler, pieces))
        })?;
        self.pieces.clear();
        self.weight = 0;
        Ok(())
    }
}

impl Terms {
    /// Fails if the database is not one to load into.
    pub fn admit(self, txn: &mut Txn) -> Result<()> {
        let cause = if txn.is_read_only() && !self.is_from_master {
            "the database follows a master; end that with REPLICAOF NO ONE"
        } else if !self.replaces && !keyspace::counts(txn)?.is_empty() {
            "the database is not empty; `--replace` discards what it holds"
        } else {
            return Ok(());
        };
        Err(Fault::Refused(cause.into()))
    }
}

fn check_holder(txn: &mut Txn, token: u64) -> Result<()> {
    match staging::is_held_by(txn, token)? {
        true => Ok(()),
        false => Err(Fault::Interrupted("another import has begun, or this one stalled".into())),
    }
}

fn store_pieces(txn: &mut Txn, filler: &mut Filler, pieces: &[Piece]) -> Result<()> {
    for run in pieces.chunk_by(|a, b| a.target.db == b.target.db) {
        let db = staging::place_of(txn, run[0].target.db)?;
        txn.prefetch(db, run.iter().map(|piece| &piece.target.name[..]))?;
        for Piece { target, is_first, parts, offset } in run {
            match filler.add(txn, &Target { db, ..target.clone() }, *is_first, parts) {
                Err(Error::Malformed(cause)) => {
                    let name = rutile_rdb::excerpt(&target.name);
                    let text = format!("at offset {offset}: key \"{name}\" is damaged: {cause}");
                    return Err(Fault::Refused(text));
                }
                added => added?,
            }
        }
    }
    Ok(())
}

struct Stage<'s> {
    store: &'s dyn Store,
    layout: Layout,
    token: u64,
    /// There while the stage is this import's to clear.
    sieve: Option<Sieve>,
}

impl Stage<'_> {
    fn commit(&mut self, sifts: bool, mut work: impl FnMut(&mut Txn) -> Result<()>) -> Result<()> {
        let mut hold = Vec::<Key>::new();
        for _ in 0..MAX_ATTEMPTS {
            let transaction = self.store.begin(&hold).map_err(Error::from)?;
            let snapshot = Sifted(&*transaction, self.sieve.as_ref().filter(|_| sifts));
            let expected = self.store.is_remote().then(|| vec![layout::STAGE.into()]);
            let mut txn = Txn::new(&snapshot, self.layout, Some(SLOT), expected)?;
            work(&mut txn)?;
            let Some(batch) = txn.finish()? else { return Ok(()) };
            self.sieve.iter_mut().for_each(|sieve| sieve.note(&batch));
            // After a conflict it holds what it shares with clients, so that they cannot starve it.
            hold.extend(batch.meeting_points().filter(|record| layout::is_global(record)).cloned());
            hold.sort_unstable();
            hold.dedup();
            match transaction.commit(batch) {
                Ok(()) => return Ok(()),
                Err(CommitError::Conflict) => {}
                Err(error) => return Err(Fault::Interrupted(error.to_string())),
            }
        }
        Err(Fault::Interrupted("other writers keep getting in first".into()))
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        let (token, Some(_)) = (self.token, self.sieve.take()) else { return };
        let clear = |txn: &mut Txn| match staging::is_held_by(txn, token)? {
            true => Ok(staging::clear(txn)?),
            false => Ok(()),
        };
        if let Err(error) = self.commit(false, clear) {
            tracing::warn!("leaving an unfinished import for the sweeper to find: {error}");
        }
    }
}
