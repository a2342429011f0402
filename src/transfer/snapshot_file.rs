//! Who wrote the file at `dbfilename`. A save replaces only the last save, or what was loaded.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use rutile_data::keyspace::ChangeReading;
use rutile_data::transfer::{Header, Result, TransferError};
use rutile_data::{Layout, SystemTable, Txn};
use rutile_kv::Store;
use sha2::{Digest, Sha256};

use crate::backend;
use crate::folder::{kept_path, receipt_path};

/// The start of an RDB file has the time at which it was made, and its end the checksum of all of it.
const SAMPLE_BYTES: u64 = 64 << 10;
const FIELD: Bytes = Bytes::from_static(b"rdb");

pub enum Owner {
    /// There is no regular file, or an empty one.
    Nobody,
    /// It is this server's last save, from this point in the database's life.
    Saved(ChangeReading),
    /// It is from this database, but someone has put it here: a backup, perhaps to restore it.
    Backup,
    /// Rutile 0.1 has written it, without saying from which database.
    Unnamed,
    Loaded,
    Other,
}

/// Tells a file from any other without reading all of it.
pub fn fingerprint(file: &File) -> io::Result<Bytes> {
    let len = file.metadata()?.len();
    let mut digest = Sha256::new_with_prefix(len.to_be_bytes());
    let mut sample = vec![0; len.min(SAMPLE_BYTES) as usize];
    for offset in [0, len - sample.len() as u64] {
        file.read_exact_at(&mut sample, offset)?;
        digest.update(&sample);
    }
    Ok(digest.finalize().to_vec().into())
}

pub fn note_as_loaded(txn: &mut Txn, fingerprint: Bytes) -> rutile_data::Result<()> {
    let mut table = SystemTable::LOADED_FILE.open(txn)?;
    table.set(txn, FIELD, fingerprint, None)?;
    table.save(txn)
}

pub fn owner(path: &Path, store: &dyn Store, layout: Layout) -> Result<Owner> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Owner::Nobody),
        Ok(found) if !found.is_file() || found.len() == 0 => return Ok(Owner::Nobody),
        _ => {}
    }
    // What cannot be read cannot be known to be ours.
    let Ok(file) = File::open(path) else { return Ok(Owner::Other) };
    let header = header(path);
    let loaded =
        backend::read(store, layout, |txn| SystemTable::LOADED_FILE.open(txn)?.get(txn, &FIELD))?;
    Ok(match header.is_of(&layout) {
        Some(true) if fs::read(receipt_path(path)).ok() == Some(receipt(&file)?) => {
            Owner::Saved(header.activity.unwrap_or_default())
        }
        _ if loaded == Some(fingerprint(&file)?) => Owner::Loaded,
        Some(true) => Owner::Backup,
        None => Owner::Unnamed,
        Some(false) => Owner::Other,
    })
}

/// What the file says of itself, or nothing if it cannot be read.
pub fn header(path: &Path) -> Header {
    let read = |file| Header::read(BufReader::new(file)).ok();
    File::open(path).ok().and_then(read).unwrap_or_default()
}

/// Tells the file that a save has written from any other, even from a copy of it.
fn receipt(file: &File) -> io::Result<Vec<u8>> {
    let about = file.metadata()?;
    Ok(format!("{} {}.{:09}\n", about.len(), about.mtime(), about.mtime_nsec()).into())
}

pub fn note_as_saved(path: &Path) -> io::Result<()> {
    fs::write(receipt_path(path), receipt(&File::open(path)?)?)
}

pub fn check_replaceable(path: &Path, store: &dyn Store, layout: Layout) -> Result<()> {
    match owner(path, store, layout)? {
        Owner::Other => Err(TransferError::Refused(not_replaced(path))),
        _ => Ok(()),
    }
}

/// Gives a file of Rutile's that is not the last save another name, under which it outlasts the next.
pub fn keep_if_backup(path: &Path, store: &dyn Store, layout: Layout) -> Result<()> {
    if matches!(owner(path, store, layout)?, Owner::Backup | Owner::Unnamed) {
        let path = fs::canonicalize(path)?;
        let digest = fingerprint(&File::open(&path)?)?;
        let suffix = data_encoding::HEXLOWER.encode(&digest[..4]);
        let kept = kept_path(&path, &suffix);
        if !kept.try_exists()? {
            fs::hard_link(&path, &kept).or_else(|_| fs::copy(&path, &kept).map(drop))?;
        }
        tracing::warn!("{path:?} is not this server's last save, and is kept as {kept:?}");
    }
    Ok(())
}

pub fn not_replaced(path: &Path) -> String {
    format!(
        "{path:?} is not replaced, as this database has neither written nor loaded it. \
         Move it away, or choose another `dbfilename`"
    )
}
