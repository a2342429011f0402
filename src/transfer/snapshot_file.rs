//! Whose the file at `dbfilename` is. A save replaces only what this database has written or loaded.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rutile_store::Store;
use rutile_types::keyspace::Activity;
use rutile_types::transfer::{Fault, Header, Result};
use rutile_types::{Layout, Shelf, Txn};
use sha2::{Digest, Sha256};

use crate::backend;

/// The start of an RDB file has the time at which it was made, and its end the checksum of all of it.
const SAMPLE_BYTES: u64 = 64 << 10;
const FIELD: Bytes = Bytes::from_static(b"rdb");

pub enum Owner {
    /// There is no regular file, or an empty one.
    Nobody,
    /// This database has written it, at this point if it says so.
    Written(Option<Activity>),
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

pub fn note_as_loaded(txn: &mut Txn, fingerprint: Bytes) -> rutile_types::Result<()> {
    let mut shelf = Shelf::LOADED_FILE.open(txn)?;
    shelf.set(txn, FIELD, fingerprint, None)?;
    shelf.save(txn)
}

pub fn owner(path: &Path, store: &dyn Store, layout: Layout) -> Result<Owner> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Owner::Nobody),
        Ok(found) if !found.is_file() || found.len() == 0 => return Ok(Owner::Nobody),
        _ => {}
    }
    // What cannot be read cannot be known to be ours.
    let Ok(file) = File::open(path) else { return Ok(Owner::Other) };
    let header = Header::read(BufReader::new(&file)).unwrap_or_default();
    let loaded =
        backend::read(store, layout, |txn| Shelf::LOADED_FILE.open(txn)?.get(txn, &FIELD))?;
    Ok(match header.is_of(&layout) {
        Some(true) => Owner::Written(header.activity),
        _ if loaded == Some(fingerprint(&file)?) => Owner::Loaded,
        None => Owner::Unnamed,
        Some(false) => Owner::Other,
    })
}

pub fn check_replaceable(path: &Path, store: &dyn Store, layout: Layout) -> Result<()> {
    match owner(path, store, layout)? {
        Owner::Other => Err(Fault::Refused(not_replaced(path))),
        _ => Ok(()),
    }
}

pub fn not_replaced(path: &Path) -> String {
    format!(
        "{path:?} is not replaced, as this database has neither written nor loaded it. \
         Move it away, or choose another `dbfilename`"
    )
}
