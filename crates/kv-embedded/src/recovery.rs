//! Opening a folder. All that could refuse the start is read first, and only then is anything written.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use crate::file_lock::FileLock;
use crate::files::{Files, adopt_draft, file_numbers, write_draft};
use crate::log::replay::{self, Replayed};
use crate::log::{self, Log, mark};
use crate::memtable::Memtable;
use crate::salvage::Losses;
use crate::tables::{self, Manifest, TableFolder, manifest};
use crate::{OpenError, OpenMode, Options, STORE_FOLDER, TEMP_PREFIX, format1};

pub const VERSION_FILE: &str = "version";
/// The release of format 1 keeps another text under the same name, and refuses this one.
const VERSION: &[u8] = b"Rutile store 2\n";

pub struct Recovered {
    pub folder: Arc<TableFolder>,
    pub manifest: Manifest,
    pub memtable: Memtable,
    pub replayed: Replayed,
    /// `None` if the folder is not to be changed.
    pub log: Option<Log>,
    /// `None` unless the store is being salvaged.
    pub losses: Option<Losses>,
}

/// Also returns the locks that keep other processes out.
pub fn recover(
    options: &Options,
    files: &Arc<dyn Files>,
) -> Result<(Recovered, Vec<FileLock>), OpenError> {
    let path = options.dir.join(STORE_FOLDER);
    let (mark_path, version_path) = (options.dir.join(mark::FILE), path.join(VERSION_FILE));
    let writes = options.mode == OpenMode::ReadWrite;
    let mark_lock = FileLock::take(&mark_path, writes)?;
    let mut losses = (options.mode == OpenMode::Salvage).then(Losses::default);
    let marked = match mark_lock.as_ref().map(FileLock::file).map(mark::read).transpose() {
        Err(OpenError::DamagedMark) if losses.is_some() => None,
        marked => marked?,
    };
    let mut locks = Vec::from_iter(mark_lock);
    let cache_bytes = options.cache_bytes / 2;
    let folder = TableFolder::new(path, Arc::clone(files), cache_bytes, options.open_tables);
    let folder = Arc::new(folder);

    let version = read_if_present(&version_path)?;
    if version.as_deref() != Some(VERSION) {
        let is_format_1 = format1::is_in(&folder.path);
        if !is_format_1 && (version.is_some() || marked > Some(0) || holds_data(&folder.path)) {
            return Err(OpenError::UnknownVersion(version_path));
        }
        if !writes {
            return Err(OpenError::NoStore);
        }
        // Without a mark there is nothing to lock yet, and another process may be doing the same.
        fs::create_dir_all(&folder.path)?;
        let first_lock = FileLock::take(&folder.path, false)?;
        if read_if_present(&version_path)? != version {
            return Err(OpenError::InUse);
        }
        let manifest = match is_format_1 {
            true => format1::convert(&options.dir, &folder, options, marked, None)?,
            false => Manifest::new(0),
        };
        establish(&folder, &manifest)?;
        locks.extend(first_lock);
    }
    // The mark is the usual lock, but an operator may have deleted it.
    locks.extend(FileLock::take(&version_path, writes)?);

    let manifest = read_manifest(&folder, losses.as_mut())?;
    let memtable = Memtable::new(manifest.sequence);
    let mut replayed = replay::replay(&folder.path, manifest.salt, &memtable)?;
    let (found, synced) = (replayed.last, replayed.synced.max(marked.unwrap_or(0)));
    let accepts_loss = marked.is_none() && writes;
    if let Some(losses) = losses.as_mut().filter(|_| synced > found) {
        let mut note = |what: String| losses.note_lost_changes(&what);
        replay::salvage(&folder.path, manifest.salt, &memtable, &mut replayed, &mut note)?;
        if replayed.last < synced {
            note(format!("the log has lost commits {} to {synced}", replayed.last + 1));
        }
    } else if synced > found && !accepts_loss {
        let holder = replayed.segments.iter().rfind(|first| **first <= found + 1);
        let file = log::segment_path(&folder.path, holder.copied().unwrap_or(found + 1));
        return Err(OpenError::DamagedLog { file, found, synced });
    }

    let mut log = None;
    if writes {
        if synced > found {
            keep_damaged_segments(&folder.path, &replayed)?;
        } else if replayed.has_tail {
            tracing::warn!("the log is torn after commit {found}: what follows was never synced");
        }
        let mark = files.open(&mark_path)?;
        if marked.is_none() {
            locks.extend(FileLock::take(&mark_path, true)?);
        }
        tidy(&folder, &manifest, &replayed)?;
        log = Some(Log::start(Arc::clone(files), folder.path.clone(), manifest.salt, found, mark)?);
        // The names of a new folder's files must be as durable as their contents.
        files.sync_folder(&options.dir)?;
        files.sync_folder(&options.dir.join("..")).ok();
    }
    Ok((Recovered { folder, manifest, memtable, replayed, log, losses }, locks))
}

/// A store in format 1 cannot be read as it is. For those who must not change it, this converts it
/// into a temporary folder, and returns that with the lock on the original.
pub fn copy_if_format_1(
    options: &Options,
    files: &Arc<dyn Files>,
    losses: Option<&mut Losses>,
) -> Result<Option<(TempDir, Option<FileLock>)>, OpenError> {
    let store = options.dir.join(STORE_FOLDER);
    if read_if_present(&store.join(VERSION_FILE))?.as_deref() == Some(VERSION)
        || !format1::is_in(&store)
    {
        return Ok(None);
    }
    let mark_lock = FileLock::take(&options.dir.join(mark::FILE), false)?;
    let marked = mark_lock.as_ref().map(FileLock::file).map_or(Ok(0), mark::read)?;
    let copy = TempDir::with_prefix_in(TEMP_PREFIX, &options.dir)?;
    let path = copy.path().join(STORE_FOLDER);
    fs::create_dir(&path)?;
    let folder = Arc::new(TableFolder::new(path, Arc::clone(files), 0, 1));
    let in_copy = Options { dir: copy.path().into(), ..options.clone() };
    establish(&folder, &format1::convert(&options.dir, &folder, &in_copy, Some(marked), losses)?)?;
    Ok(Some((copy, mark_lock)))
}

/// Makes a folder a store of this version, with the tables that `manifest` lists.
fn establish(folder: &TableFolder, manifest: &Manifest) -> io::Result<()> {
    manifest.parts().for_each(|part| part.table.set_obsolete(false));
    replace(&*folder.files, &folder.path.join(manifest::FILE), &manifest.encode())?;
    replace(&*folder.files, &folder.path.join(VERSION_FILE), VERSION)
}

fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some),
    }
}

fn holds_data(folder: &Path) -> bool {
    let has_any = |extension| file_numbers(folder, extension).is_ok_and(|all| !all.is_empty());
    has_any(log::EXTENSION) || has_any(tables::EXTENSION)
}

fn replace(files: &dyn Files, path: &Path, bytes: &[u8]) -> io::Result<()> {
    adopt_draft(files, &write_draft(files, path, bytes)?, path)
}

/// Also makes sure that each table is there. What is in a table is checked when it is read.
fn read_manifest(
    folder: &Arc<TableFolder>,
    mut losses: Option<&mut Losses>,
) -> Result<Manifest, OpenError> {
    let path = folder.path.join(manifest::FILE);
    let manifest = read_if_present(&path)?.and_then(|bytes| Manifest::decode(&bytes, folder));
    let mut manifest = manifest.ok_or(OpenError::DamagedManifest(path))?;
    for (id, table) in manifest.clone().tables() {
        let path = folder.path_of(id);
        if !fs::metadata(&path).is_ok_and(|file| file.len() == table.info.file_bytes) {
            let Some(losses) = &mut losses else { return Err(OpenError::MissingTable(path)) };
            losses.note_lost_changes(&format!("{path:?} is missing or has the wrong length"));
            for run in &mut manifest.runs {
                Arc::make_mut(run).parts.retain(|part| part.table.info.id != id);
            }
        }
    }
    // A run has the id of its first table, which may have gone.
    let ids = manifest.runs.iter().map(|run| run.id).chain(manifest.tables().into_keys());
    folder.next_id.fetch_max(ids.max().unwrap_or(0) + 1, Relaxed);
    Ok(manifest)
}

/// Copies the segments that hold lost commits, for whoever wants to look into them.
fn keep_damaged_segments(folder: &Path, replayed: &Replayed) -> io::Result<()> {
    let damaged = replayed.segments.partition_point(|first| *first <= replayed.last + 1);
    for &first in &replayed.segments[damaged.saturating_sub(1)..] {
        let path = log::segment_path(folder, first);
        let copy = path.with_extension("damaged");
        fs::copy(path, &copy)?;
        File::open(&copy)?.sync_all()?;
        tracing::warn!("the commits after {} are lost: see {copy:?}", replayed.last);
    }
    Ok(())
}

/// Syncs what is about to be served, which a killed process may not have, and removes the rest.
fn tidy(folder: &TableFolder, manifest: &Manifest, replayed: &Replayed) -> io::Result<()> {
    let TableFolder { files, path, .. } = folder;
    // The manifest's name, too, may be only in memory, and what it makes needless is about to go.
    files.sync_folder(path)?;
    for first in file_numbers(path, log::EXTENSION)? {
        let segment = log::segment_path(path, first);
        if (manifest.sequence + 1..=replayed.last).contains(&first) {
            files.open(&segment)?.sync()?;
        } else if first != replayed.last + 1 {
            files.remove(&segment)?;
        }
    }
    // It may hold frames that were written under a name which the crash has undone.
    if path.join(log::SPARE).try_exists()? {
        files.remove(&path.join(log::SPARE))?;
    }
    let listed = manifest.tables();
    for id in
        file_numbers(path, tables::EXTENSION)?.into_iter().filter(|id| !listed.contains_key(id))
    {
        files.remove(&folder.path_of(id))?;
    }
    format1::remove_from(path)
}
