//! The data folder: fjall's files, and a count of commits kept beside them.
//!
//! Damage to a journal can make fjall drop batches, or apply them out of order, without an error. So
//! the batches form a chain: each writes a [`CommitCount`] under a new key, and deletes that of the
//! batch before. A missing batch leaves more than one count behind. To notice that the last batches
//! are missing, the count is also copied to a file of its own after each sync.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use fjall::compaction::Leveled;
use fjall::config::PartitioningPolicy;
use fjall::{
    CompressionType, Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode,
    Readable, Slice,
};
use parking_lot::Mutex;

use crate::Options;
use crate::commit_state::Writes;
use crate::journal::{self, Preallocation};
use crate::large_commit::{MARKER_PREFIX, PIECE_RECORDS};
use rutile_kv::{Error, Key, Record};

const STORE_FOLDER: &str = "store";
const COMMITS_FILE: &str = "commits";
const COUNT_PREFIX: &[u8] = b"\0tally";
/// Counts cycle through this many keys, which bounds the tombstones that opening has to step over.
const COUNT_KEYS: u64 = 1 << 20;
/// About the most that one of fjall's ordinary compactions writes before it deletes anything.
const MAX_COMPACTION_BYTES: u64 = 2 << 30;
/// What the journal takes for a batch with its counts, and for each record beyond its bytes.
const BATCH_FRAME_BYTES: usize = 104;
const RECORD_FRAME_BYTES: usize = 21;
const PADDING_KEY: &[u8] = b"\0padding";
/// fjall's background threads, on any number of cores. It needs several:
/// its first worker spins for as long as all others are compacting,
/// and a lone one can deadlock on its own queue.
const WORKERS: usize = 4;
/// Flushed tables that are merged at once. Keys are in hash order, so each merge rewrites the whole
/// next level.
const FRESH_TABLES: u8 = 8;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the folder is in use by another server")]
    InUse,
    #[error(
        "the store holds {found} commits, but {expected} were synced: its journal is damaged or \
         files are missing. Restore a backup, or delete the file `{COMMITS_FILE}` to accept the loss"
    )]
    LostCommits { found: u64, expected: u64 },
    #[error(
        "commits after number {0} are missing or out of order: a journal or table is damaged. \
         Restore a backup, or delete the file `{COMMITS_FILE}` to accept that"
    )]
    BrokenChain(u64),
    #[error("the list of tables in {0:?} is missing or damaged. Restore a backup")]
    DamagedManifest(PathBuf),
    #[error(
        "the file `{COMMITS_FILE}` is damaged. Delete it to start without checking for lost commits"
    )]
    DamagedCount,
    #[error("a journal (`{STORE_FOLDER}/*.jnl`) is damaged: {0:?}")]
    DamagedJournal(fjall::JournalRecoveryError),
    #[error("the files in `{STORE_FOLDER}` cannot be read: {0}")]
    Unreadable(fjall::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<fjall::Error> for OpenError {
    fn from(error: fjall::Error) -> Self {
        match error {
            fjall::Error::Locked => Self::InUse,
            fjall::Error::Io(error) => Self::Io(error),
            fjall::Error::JournalRecovery(error) => Self::DamagedJournal(error),
            other => Self::Unreadable(other),
        }
    }
}

/// The store's own record, written with every batch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct CommitCount {
    pub commits: u64,
    /// Deleted data that compaction may not have removed yet.
    pub freed_bytes: u64,
}

/// A commit's writes in fjall's own types, which saves the one thread that writes from copying them.
pub struct Encoded {
    writes: Vec<(Slice, Option<Slice>)>,
    data_bytes: usize,
}

impl Encoded {
    pub fn new(writes: &Writes) -> Self {
        let mut data_bytes = 0;
        let writes = Vec::from_iter(writes.iter().map(|(key, value)| {
            data_bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
            (Slice::from(&key[..]), value.as_deref().map(Slice::from))
        }));
        Self { writes, data_bytes }
    }

    /// The length of its keys and values together.
    pub fn data_bytes(&self) -> usize {
        self.data_bytes
    }
}

pub struct Disk {
    records: Keyspace,
    database: Database,
    commits_file: File,
    /// Held for every write to the journal.
    preallocation: Mutex<Preallocation>,
    dir: PathBuf,
}

impl Disk {
    pub fn open(options: &Options) -> Result<(Self, CommitCount), OpenError> {
        let dir = options.dir.clone();
        fs::create_dir_all(&dir)?;
        let accepts_loss = !dir.join(COMMITS_FILE).try_exists()?;
        let mut open = File::options();
        let mut commits_file =
            open.read(true).write(true).create(true).open(dir.join(COMMITS_FILE))?;
        commits_file.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => OpenError::InUse,
            fs::TryLockError::Error(error) => error.into(),
        })?;
        let expected = read_commit_count(&mut commits_file)?;
        crate::manifest::verify(&dir.join(STORE_FOLDER))?;

        let open = || {
            Database::builder(dir.join(STORE_FOLDER))
                .cache_size(options.cache_bytes / 2)
                .max_cached_files(Some(options.open_tables))
                .worker_threads(WORKERS)
                // Recovery checks a compressed entry by compressing it again, which ties a journal
                // to one version of the compressor.
                .journal_compression(CompressionType::None)
                .open()
        };
        let database = journal::open_past_torn_batch(&dir.join(STORE_FOLDER), open)?;
        let records = database.keyspace("records", || {
            // Unless it is in parts, a table's filter or index is read whole for each lookup that
            // finds it uncached. Those of freshly flushed tables stay in memory.
            let below_the_top = || PartitioningPolicy::new([false, true]);
            KeyspaceCreateOptions::default()
                .max_memtable_size(options.memtable_bytes)
                .compaction_strategy(Arc::new(Leveled::default().with_l0_threshold(FRESH_TABLES)))
                .filter_block_partitioning_policy(below_the_top())
                .index_block_partitioning_policy(below_the_top())
        })?;
        // The names of a new folder's files must be as durable as their contents.
        sync_folder(&dir)?;
        sync_folder(&dir.join("..")).ok();

        let mut counts = Vec::new();
        for record in records.prefix(COUNT_PREFIX) {
            let count = read_pair(&record.value()?);
            counts.extend(count.map(|(commits, freed_bytes)| CommitCount { commits, freed_bytes }));
        }
        counts.sort_unstable_by_key(|count| count.commits);
        let mut count = counts.pop().unwrap_or_default();
        if count.commits < expected {
            return Err(OpenError::LostCommits { found: count.commits, expected });
        }
        for stale in counts {
            if !accepts_loss {
                return Err(OpenError::BrokenChain(stale.commits));
            }
            records.remove(count_key(stale.commits))?;
        }
        count.freed_bytes += delete_unfinished_commits(&database, &records)?;
        // What a killed process wrote without syncing is about to be served.
        database.persist(PersistMode::SyncAll)?;
        Ok((Self { records, database, commits_file, preallocation: Mutex::default(), dir }, count))
    }

    /// Consistent only when no batch of records is being written.
    pub fn snapshot(&self) -> fjall::Snapshot {
        self.database.snapshot()
    }

    pub fn get(&self, snapshot: &fjall::Snapshot, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        let value = snapshot.get(&self.records, key).map_err(read_failed)?;
        // Copied, since a slice would pin its whole block.
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    pub fn tree(&self) -> &lsm_tree::AnyTree {
        &self.records.tree
    }

    pub fn range(
        &self,
        snapshot: &fjall::Snapshot,
        start: &[u8],
        end: &[u8],
    ) -> impl Iterator<Item = rutile_kv::Result<Record>> + use<> {
        let records = (start < end).then(|| snapshot.range(&self.records, start..end));
        records.into_iter().flatten().map(|record| {
            let (key, value) = record.into_inner().map_err(read_failed)?;
            Ok((Key::from_slice(&key), Bytes::copy_from_slice(&value)))
        })
    }

    /// Writes `batches` as one journal entry, in which the last write to a key wins.
    pub fn write(
        &self,
        batches: Vec<Encoded>,
        count: CommitCount,
        sync: bool,
    ) -> fjall::Result<()> {
        let mode = if sync { PersistMode::SyncData } else { PersistMode::Buffer };
        let records: usize = batches.iter().map(|encoded| encoded.writes.len()).sum();
        let data_bytes: usize = batches.iter().map(Encoded::data_bytes).sum();
        let mut batch = OwnedWriteBatch::with_capacity(self.database.clone(), records + 2)
            .durability(Some(mode));
        batch.remove(&self.records, count_key(count.commits - 1));
        batch.insert(
            &self.records,
            count_key(count.commits),
            pair(count.commits, count.freed_bytes),
        );
        for (key, value) in batches.into_iter().flat_map(|encoded| encoded.writes) {
            match value {
                Some(value) => batch.insert(&self.records, key, value),
                None => batch.remove(&self.records, key),
            }
        }
        let bytes = BATCH_FRAME_BYTES + records * RECORD_FRAME_BYTES + data_bytes;
        let mut preallocation = self.preallocation.lock();
        preallocation.prepare(bytes, sync, || self.journals().ok()?.pop());
        batch.commit()?;
        if sync { self.copy_count(count) } else { Ok(()) }
    }

    /// Syncs what has been written, up to and including `count`.
    pub fn sync(&self, count: CommitCount) -> fjall::Result<()> {
        self.database.persist(PersistMode::SyncData)?;
        self.copy_count(count)
    }

    /// The copy needs no sync of its own: it may lag, but can never be ahead.
    fn copy_count(&self, count: CommitCount) -> fjall::Result<()> {
        Ok(self.commits_file.write_all_at(&pair(count.commits, !count.commits), 0)?)
    }

    /// Lengthens the journal by `bytes` and stores nothing.
    pub fn pad_journal(&self, bytes: usize) -> fjall::Result<()> {
        let mut batch = self.database.batch();
        batch.insert(&self.records, PADDING_KEY, vec![0; bytes]);
        batch.remove(&self.records, PADDING_KEY);
        let _sole_writer = self.preallocation.lock();
        batch.commit()
    }

    /// Starts a memtable flush, which is also when fjall deletes the files that it no longer needs.
    pub fn start_flush(&self) -> fjall::Result<()> {
        self.pad_journal(0)?;
        self.records.rotate_memtable().map(drop)
    }

    pub fn is_flushing(&self) -> bool {
        self.records.sealed_memtable_count() > 0
    }

    pub fn compact(&self) -> fjall::Result<()> {
        self.records.major_compact()
    }

    pub fn table_bytes(&self) -> u64 {
        self.records.disk_space()
    }

    /// Whether there are files beyond the tables in use: replaced ones, or those of a compaction
    /// under way.
    pub fn has_spare_tables(&self) -> bool {
        let files = fs::read_dir(self.tables_folder());
        files.is_ok_and(|files| files.count() > self.records.table_count())
    }

    pub fn tables_folder(&self) -> PathBuf {
        self.records.path().join("tables")
    }

    pub fn journals(&self) -> std::io::Result<Vec<PathBuf>> {
        journal::files(&self.dir.join(STORE_FOLDER))
    }

    pub fn room(&self) -> std::io::Result<u64> {
        fs4::available_space(&self.dir)
    }

    /// A compaction that runs out of room would stop the server, reads and deletions included.
    pub fn is_full(&self, min_free_bytes: u64) -> bool {
        self.has_less_room_than(
            min_free_bytes.saturating_add(self.table_bytes().min(MAX_COMPACTION_BYTES)),
        )
    }

    pub fn has_less_room_than(&self, bytes: u64) -> bool {
        self.room().is_ok_and(|room| room < bytes)
    }
}

/// Deletes what large commits wrote ahead and never finished, and returns its size. A marker goes
/// after its records, so a crash in here is made good by the next start.
fn delete_unfinished_commits(database: &Database, records: &Keyspace) -> fjall::Result<u64> {
    let mut freed_bytes = 0;
    for marker in records.prefix(MARKER_PREFIX) {
        let marker = marker.key()?;
        let mut batch = database.batch();
        for record in records.prefix(&marker[MARKER_PREFIX.len()..]) {
            let (key, value) = record.into_inner()?;
            freed_bytes += (key.len() + value.len()) as u64;
            batch.remove(records, &key[..]);
            if batch.len() == PIECE_RECORDS {
                std::mem::replace(&mut batch, database.batch()).commit()?;
            }
        }
        batch.remove(records, marker);
        batch.commit()?;
    }
    Ok(freed_bytes)
}

pub fn read_failed(error: fjall::Error) -> Error {
    tracing::error!("a read from the store failed: {error}");
    Error::Failed(format!("the store cannot be read: {error}"))
}

fn count_key(commits: u64) -> Vec<u8> {
    [COUNT_PREFIX, &((commits % COUNT_KEYS) as u32).to_be_bytes()].concat()
}

fn sync_folder(path: &Path) -> std::io::Result<()> {
    File::open(path)?.sync_all()
}

fn read_commit_count(file: &mut File) -> Result<u64, OpenError> {
    let mut bytes = Vec::new();
    file.take(17).read_to_end(&mut bytes)?;
    match read_pair(&bytes) {
        Some((count, check)) if count == !check => Ok(count),
        // Never written, or lengthened just before a power cut.
        _ if bytes.iter().all(|byte| *byte == 0) => Ok(0),
        _ => Err(OpenError::DamagedCount),
    }
}

fn pair(first: u64, second: u64) -> [u8; 16] {
    (u128::from(first) << 64 | u128::from(second)).to_be_bytes()
}

fn read_pair(mut bytes: &[u8]) -> Option<(u64, u64)> {
    (bytes.len() == 16).then(|| (bytes.get_u64(), bytes.get_u64()))
}
