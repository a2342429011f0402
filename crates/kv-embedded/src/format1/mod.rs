//! Converts the files of format 1, which are a fjall database, to this store's.
//!
//! fjall cuts a damaged journal and deletes tables as it opens a folder, so it is given a copy, whose
//! tables are hard links. Its records are written to new tables beside the old files. Replacing the
//! version file then switches over in one step. Until then a kill leaves a folder in format 1, and the
//! next start begins again.

mod gaps;
mod journal;
mod table_lists;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fjall::{Database, Keyspace, KeyspaceCreateOptions};
use rutile_kv::Key;

use crate::files::file_numbers;
use crate::recovery::VERSION_FILE;
use crate::salvage::Losses;
use crate::tables::{self, Manifest, Part, Run, TableFolder, TableWriter};
use crate::{LAST_KEY, OpenError, Options, Sequence, TEMP_PREFIX, successor};

const KEYSPACES_FOLDER: &str = "keyspaces";
/// Each batch wrote a record under this prefix with the number of batches so far, and deleted that
/// of the batch before. So a batch that is missing leaves more than one.
const COUNT_PREFIX: &[u8] = b"\0tally";
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// fjall's first worker spins while all others compact, and a lone one can deadlock.
const WORKERS: usize = 4;
const ACCEPT_LOSS: &str = "Restore a backup, save what is sound with `rutile export --salvage`, or \
                           delete the file `commits` to accept the loss";

#[derive(Debug, thiserror::Error)]
pub enum UpgradeError {
    #[error("that needs {needed} bytes of free space, and the disk has {free}")]
    NoRoom { needed: u64, free: u64 },
    #[error(
        "it holds {found} commits, but {expected} were synced: its journal is damaged or files \
         are missing. {ACCEPT_LOSS}"
    )]
    LostCommits { found: u64, expected: u64 },
    #[error(
        "commits after number {0} are missing or out of order: a journal or table is damaged. \
         {ACCEPT_LOSS}"
    )]
    BrokenChain(u64),
    #[error("{0:?} is missing or damaged. Restore a backup")]
    Damaged(PathBuf),
    #[error(
        "its journals or tables cannot be read: {0}. `rutile export --salvage` saves what is sound"
    )]
    Unreadable(#[from] fjall::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Whether the store's folder has any of fjall's files.
pub fn is_in(store: &Path) -> bool {
    store.join(KEYSPACES_FOLDER).exists() || journal::files(store).is_ok_and(|all| !all.is_empty())
}

/// Writes the records of the database in `source` to tables in `folder`, and lists them. `marked`
/// is the number of batches that are known to have been synced, or `None` if any loss is accepted.
/// With `losses`, damage is noted there and left out.
pub fn convert(
    source: &Path,
    folder: &Arc<TableFolder>,
    options: &Options,
    marked: Option<Sequence>,
    mut losses: Option<&mut Losses>,
) -> Result<Manifest, OpenError> {
    let scratch = options.dir.join(format!("{TEMP_PREFIX}upgrade"));
    remove_folder(&scratch)?;
    // An earlier attempt has left these. They are never listed while the old version file is there.
    for id in file_numbers(&folder.path, tables::EXTENSION)? {
        folder.files.remove(&folder.path_of(id))?;
    }
    let store = source.join(crate::STORE_FOLDER);
    let opened = open_copy(&store, &scratch, folder, losses.is_some());
    let converted = opened.and_then(|(_database, records)| {
        let batches = match (count_batches(&records, marked), &mut losses) {
            (Err(_), Some(losses)) => {
                losses.note_lost_changes("the journal may have lost commits");
                0
            }
            (batches, _) => batches?,
        };
        let mut manifest = Manifest::new(batches);
        let parts = write_tables(&records, folder, options.merged_table_bytes(), losses)?;
        let id = parts.first().map(|part| part.table.info.id);
        manifest.runs.extend(id.map(|id| Arc::new(Run { id, parts })));
        Ok(manifest)
    });
    remove_folder(&scratch)?;
    Ok(converted?)
}

/// Removes fjall's files, once the new ones are durable.
pub fn remove_from(store: &Path) -> io::Result<()> {
    let mut files = journal::files(store)?;
    files.extend(Some(store.join("lock")).filter(|lock| lock.exists()));
    files.iter().try_for_each(fs::remove_file)?;
    remove_folder(&store.join(KEYSPACES_FOLDER))
}

fn open_copy(
    store: &Path,
    scratch: &Path,
    folder: &TableFolder,
    is_salvage: bool,
) -> Result<(Database, Keyspace), UpgradeError> {
    table_lists::verify(store)?;
    let mut files = journal::files(store)?;
    for name in [VERSION_FILE, KEYSPACES_FOLDER] {
        let path = store.join(name);
        list_files(&path, &mut files).map_err(|_| UpgradeError::Damaged(path))?;
    }
    // Tables are written once more, a little larger perhaps. Journals are copied, flushed by fjall,
    // and written as tables too.
    let mut needed = 0;
    for file in &files {
        let bytes = fs::metadata(file)?.len();
        needed += if is_table(file) { bytes + bytes / 4 } else { 3 * bytes };
    }
    let free = folder.files.free_disk_bytes(&folder.path)?;
    if free < needed {
        return Err(UpgradeError::NoRoom { needed, free });
    }
    for file in &files {
        let copy = scratch.join(file.strip_prefix(store).unwrap_or(file));
        copy.parent().map(fs::create_dir_all).transpose()?;
        if !(is_table(file) && fs::hard_link(file, &copy).is_ok()) {
            fs::copy(file, copy)?;
        }
    }
    fs::File::create(scratch.join("lock"))?;
    let open = || Database::builder(scratch).worker_threads(WORKERS).open();
    let database = match journal::open_past_torn_batch(scratch, open) {
        Err(_) if is_salvage => journal::open_shortened(scratch, open)?,
        opened => opened?,
    };
    let records = database.keyspace("records", KeyspaceCreateOptions::default)?;
    Ok((database, records))
}

fn is_table(file: &Path) -> bool {
    file.parent().is_some_and(|folder| folder.ends_with("tables"))
}

fn list_files(path: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    match fs::metadata(path)?.is_dir() {
        true => fs::read_dir(path)?.try_for_each(|entry| list_files(&entry?.path(), files))?,
        false => files.push(path.into()),
    }
    Ok(())
}

fn count_batches(records: &Keyspace, marked: Option<Sequence>) -> Result<u64, UpgradeError> {
    let mut counts = Vec::new();
    for record in records.prefix(COUNT_PREFIX) {
        counts.extend(record.value()?.first_chunk().map(|count| u64::from_be_bytes(*count)));
    }
    counts.sort_unstable();
    let found = counts.pop().unwrap_or(0);
    match (marked, counts.first()) {
        (Some(expected), _) if found < expected => {
            Err(UpgradeError::LostCommits { found, expected })
        }
        (Some(_), Some(stale)) => Err(UpgradeError::BrokenChain(*stale)),
        _ => Ok(found),
    }
}

fn write_tables(
    records: &Keyspace,
    folder: &Arc<TableFolder>,
    table_bytes: u64,
    mut losses: Option<&mut Losses>,
) -> Result<Vec<Part>, UpgradeError> {
    let total = records.approximate_len();
    tracing::info!("upgrading the files of Rutile 0.1, which hold at most {total} records");
    let (mut parts, mut writer) = (Vec::new(), TableWriter::compressed(folder));
    let mut last_report = Instant::now();
    // Keys that start with a zero byte were the old store's own.
    let (mut next, mut done) = (Key::from_slice(&[1]), 0);
    let scan = |from: &[u8]| records.range(from.to_vec()..).map(fjall::Guard::into_inner);
    let mut rest = scan(&next);
    while let Some(record) = rest.next() {
        let (key, value) = match (record, &mut losses) {
            (Err(_), Some(losses)) => {
                let is_readable = |from: &[u8]| !matches!(scan(from).next(), Some(Err(_)));
                let end = gaps::end_of_gap(&next, is_readable).unwrap_or(LAST_KEY[..].into());
                losses.note_gap(std::mem::replace(&mut next, end.clone())..end);
                if next[..] == LAST_KEY {
                    break;
                }
                rest = scan(&next);
                continue;
            }
            (record, _) => record?,
        };
        (next, done) = (successor(&key), done + 1);
        writer.write((key, Some(value)))?;
        if writer.data_bytes() >= table_bytes {
            let full = std::mem::replace(&mut writer, TableWriter::compressed(folder));
            parts.extend(full.finish()?.map(Part::whole));
            if last_report.elapsed() >= REPORT_INTERVAL {
                tracing::info!("upgraded {done} records of at most {total}");
                last_report = Instant::now();
            }
        }
    }
    parts.extend(writer.finish()?.map(Part::whole));
    Ok(parts)
}

fn remove_folder(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
