//! A transaction's effects as Redis commands, which it stores with its commit while the
//! [change log](crate::change_log) is on. They are undone with its writes.
//!
//! Every change to a key is noted. Unless somebody says which commands make that change, the key's
//! whole new state is logged. So a new command or type is logged correctly, if not cheaply, without
//! any code for it. There are two ways to say so:
//!
//! - A type [describes](Txn::describing) a change as it stores it, as expiry and caps do too.
//! - A command that has changed keys is [logged as](Txn::log_as) its own words, or as others.

use bytes::Bytes;
use foldhash::HashSet;
use rutile_kv::Key;
use rutile_resp::encode_command;
use rutile_txn::{Error, Result};

use crate::encoding::catalog::{Db, FIRST_STAGED};
use crate::encoding::change_log::{self, CHUNK_BYTES, EntryId, LogEntry};
use crate::encoding::codec::Put;
use crate::encoding::layout;
use crate::keyspace::txn::Txn;

/// The most that a commit logs, which is also the longest argument that a replica takes. A larger
/// commit breaks the log, and its readers start again from a snapshot.
pub const MAX_LOGGED_BYTES: usize = rutile_resp::MAX_BULK_BYTES;
/// About what the keys and the sizes in an entry's records take.
const ENTRY_OVERHEAD_BYTES: u64 = 100;

const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
pub const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";

/// A command's name and arguments.
pub type Words = Vec<Bytes>;

/// A key that clients can see, in a transaction that is logged.
pub(crate) struct LoggedKey {
    pub record: Key,
    pub db: Db,
    pub name: Bytes,
}

/// A key that has changed in a way that has yet to be logged.
#[derive(Clone)]
struct ChangedKey {
    record: Key,
    /// Kept when it is too long for the record's key.
    long_name: Option<Bytes>,
}

/// All that a rollback puts back, but for the commands.
#[derive(Clone, Default)]
struct Progress {
    selected: Option<Db>,
    is_broken: bool,
    changed: Vec<ChangedKey>,
    /// Commands for keys that are in `changed`, which have to follow whatever describes those.
    postponed: Vec<(Db, Words)>,
}

#[derive(Default)]
pub(crate) struct Effects {
    /// In RESP.
    commands: Vec<u8>,
    progress: Progress,
    saved: Progress,
    saved_len: usize,
    /// How many commands there are since the savepoint, and where the first starts. Several of them
    /// go between MULTI and EXEC.
    count: usize,
    first_at: usize,
    /// The records of the first `indexed` changed keys. It is filled only when somebody asks.
    index: HashSet<Key>,
    indexed: usize,
    /// The key whose changes are being described, and so need not be noted.
    described: Option<Key>,
}

impl Effects {
    pub fn savepoint(&mut self) {
        if std::mem::take(&mut self.count) > 1 {
            self.commands.extend_from_slice(EXEC);
        }
        self.saved_len = self.commands.len();
        self.saved.clone_from(&self.progress);
    }

    pub fn roll_back(&mut self) {
        self.commands.truncate(self.saved_len);
        self.progress.clone_from(&self.saved);
        (self.count, self.described) = (0, None);
        self.clear_index();
    }

    pub fn note_change(&mut self, record: &Key, long_name: Option<Bytes>) {
        let last = self.progress.changed.last().map(|last| &last.record);
        if last != Some(record) && self.described.as_ref() != Some(record) {
            self.progress.changed.push(ChangedKey { record: Key::from_slice(record), long_name });
        }
    }

    fn is_changed(&mut self, record: &Key) -> bool {
        let changed = &self.progress.changed;
        self.index.extend(changed[self.indexed..].iter().map(|key| key.record.clone()));
        self.indexed = changed.len();
        self.index.contains(record)
    }

    fn clear_index(&mut self) {
        if std::mem::take(&mut self.indexed) > 0 {
            self.index = HashSet::default();
        }
    }

    fn push(&mut self, db: Db, words: &[impl AsRef<[u8]>]) {
        let bytes: usize = words.iter().map(|word| word.as_ref().len()).sum();
        self.progress.is_broken |= self.commands.len() + bytes > MAX_LOGGED_BYTES;
        if self.progress.is_broken {
            return;
        }
        if self.count == 1 {
            self.commands.splice(self.first_at..self.first_at, MULTI.iter().copied());
        }
        if self.progress.selected.replace(db) != Some(db) {
            encode_command(
                &[&b"SELECT"[..], itoa::Buffer::new().format(db).as_bytes()],
                &mut self.commands,
            );
        }
        if self.count == 0 {
            self.first_at = self.commands.len();
        }
        self.count += 1;
        encode_command(words, &mut self.commands);
    }
}

impl Txn<'_> {
    /// Whether this transaction's changes go into the change log.
    pub fn is_logged(&self) -> bool {
        self.effects.is_some()
    }

    /// Whether keys have changed in a way that has yet to be logged.
    pub fn has_unlogged_changes(&self) -> bool {
        self.effects.as_ref().is_some_and(|effects| !effects.progress.changed.is_empty())
    }

    /// Logs a command that makes all the unlogged changes. It does nothing without any, or in a hidden
    /// database.
    pub fn log_as(&mut self, db: Db, words: &[impl AsRef<[u8]>]) {
        let is_due = db < FIRST_STAGED && self.has_unlogged_changes();
        let Some(effects) = self.effects.as_mut().filter(|_| is_due) else { return };
        effects.progress.changed.clear();
        effects.clear_index();
        effects.push(db, words);
        for (db, words) in std::mem::take(&mut effects.progress.postponed) {
            effects.push(db, &words);
        }
    }

    /// Logs a command, and leaves the unlogged changes as they are. Without `db` it may run in any.
    pub fn log(&mut self, db: Option<Db>, words: &[impl AsRef<[u8]>]) {
        if let Some(effects) = &mut self.effects {
            effects.push(db.or(effects.progress.selected).unwrap_or(0), words);
        }
    }

    /// Logs the whole state of each key that has unlogged changes.
    pub fn log_changed_keys(&mut self) -> Result<()> {
        let Some(effects) = self.effects.as_mut().filter(|it| !it.progress.changed.is_empty())
        else {
            return Ok(());
        };
        let mut changed = std::mem::take(&mut effects.progress.changed);
        effects.progress.postponed.clear();
        effects.clear_index();
        changed.sort_unstable_by(|one, other| one.record.cmp(&other.record));
        changed.dedup_by(|one, other| one.record == other.record);
        for ChangedKey { record, long_name } in changed {
            if self.effects.as_ref().is_some_and(|effects| effects.progress.is_broken) {
                break;
            }
            let (home, stored_name) = layout::split_meta(&record)?;
            let Some(db) = self.visible_db(home.keyspace()) else { continue };
            let name = layout::plain_name(stored_name)?.map(Bytes::copy_from_slice).or(long_name);
            let name = name.ok_or(Error::Corrupt("a key's long name is missing"))?;
            let log_key = self.registry.log_key;
            self.verbatim(|txn| log_key(txn, LoggedKey { record, db, name }))?;
        }
        Ok(())
    }

    /// Says that commands cannot tell what this transaction does. Every reader of the log then has to
    /// start again from a snapshot.
    pub fn break_log(&mut self) {
        if let Some(effects) = &mut self.effects {
            effects.progress.is_broken = true;
        }
    }

    /// Runs `change`, and logs `commands` for what it does to `key`.
    pub(crate) fn describing<T>(
        &mut self,
        LoggedKey { record, db, .. }: LoggedKey,
        commands: impl IntoIterator<Item = Words>,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(effects) = &mut self.effects else { return change(self) };
        match effects.is_changed(&record) {
            true => {
                effects.progress.postponed.extend(commands.into_iter().map(|words| (db, words)))
            }
            false => commands.into_iter().for_each(|words| effects.push(db, &words)),
        }
        let outer = effects.described.replace(record);
        let result = change(self);
        if let Some(effects) = &mut self.effects {
            effects.described = outer;
        }
        result
    }

    /// The database that a keyspace serves, if clients can select it.
    pub(crate) fn visible_db(&self, keyspace: layout::Keyspace) -> Option<Db> {
        self.catalog().db_of(keyspace).filter(|db| *db < FIRST_STAGED)
    }

    /// Adds the effects to the writer's own log, and returns about how many bytes that stores.
    ///
    /// Each entry rewrites the writer's head, so two commits of one writer conflict, and its entries
    /// are committed in the order of their timestamps.
    pub(super) fn write_log_entry(&mut self, writer: u32) -> Result<u64> {
        self.log_changed_keys()?;
        let Some(mut effects) = self.effects.take() else { return Ok(0) };
        let is_revised = self.catalog().revision != self.stored.catalog.revision;
        let settings =
            if is_revised { (self.registry.changed_settings)(self)? } else { Vec::new() };
        effects.savepoint();
        let (mut content, is_break) = (effects.commands, effects.progress.is_broken);
        if is_break {
            content.clear();
        } else if content.is_empty() && settings.is_empty() {
            return Ok(0);
        }
        // Each entry has to move the offset, or a reader could not say that it has read it.
        if content.is_empty() {
            content.extend_from_slice(PING);
        }
        let timestamp = self.records.snapshot().timestamp();
        let no_order = || rutile_kv::Error::Failed("this store cannot keep a change log".into());
        let mut entry = LogEntry {
            id: EntryId { writer, timestamp: timestamp.ok_or_else(no_order)? },
            time_ms: self.now_ms(),
            command_bytes: content.len() as u64,
            settings_bytes: settings.len() as u64,
            packed_bytes: 0,
            is_break,
        };
        content.extend(settings);
        for (index, chunk) in (0..).zip(content.chunks(CHUNK_BYTES).map(change_log::pack)) {
            entry.packed_bytes += chunk.len() as u64;
            self.records.put(entry.id.chunk(index), chunk)?;
        }
        let (mut record, mut head) = (Vec::new(), Vec::new());
        entry.encode(&mut record);
        head.number(entry.id.timestamp);
        self.records.put(entry.id.key(), record)?;
        self.records.put(change_log::head(writer), head)?;
        Ok(entry.packed_bytes + ENTRY_OVERHEAD_BYTES)
    }
}
