//! Reads a file, and stores its keys in the staged databases a batch at a time.

use std::io::BufRead;

use rutile_rdb::{FileReader, Item, excerpt};
use rutile_txn::Error;

use super::stage::renew_lease;
use super::{Import, ImportChoices, ImportOptions};
use crate::encoding::catalog::Db;
use crate::keyspace::entry::Entry;
use crate::keyspace::staging;
use crate::keyspace::txn::Txn;
use crate::transfer::pieces::{self, KeyPiece, MAX_HELD_BYTES};
use crate::transfer::restore::{REPEATED_KEY, Restorer, Target};
use crate::transfer::{Result, TransferError, merge, system_tables};

/// What one piece of a key leaves for the next.
#[derive(Clone, Default)]
pub(super) struct KeyProgress {
    restorer: Restorer,
    /// The key has been left out, and so must its further pieces be.
    is_skipped: bool,
}

impl Import<'_> {
    pub(super) fn read(&mut self, mut file: FileReader<impl BufRead>) -> Result<()> {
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
            return Err(TransferError::Interrupted(rutile_kv::DISK_IS_FULL.into()));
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
