//! The format record, which is read before anything else and written once.

use bytes::Bytes;
use rutile_store::{Batch, CommitError, Key, Store};

use crate::codec::{Put, Reader};
use crate::layout::{self, Layout};

pub const FORMAT_VERSION: u64 = 1;
const MAGIC: &[u8] = b"rutile";
const HASH_NAME: &[u8] = b"siphash-1-3";
/// Front ends that start together race to create the record, and the losers read it.
const MAX_ATTEMPTS: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error(
        "the data is in format {0}, and this release reads format {FORMAT_VERSION}: use a newer release"
    )]
    UnknownVersion(u64),
    #[error("the format record is missing or damaged, or the data is not Rutile's")]
    Unrecognised,
    #[error(transparent)]
    Store(#[from] rutile_store::Error),
    #[error(transparent)]
    Commit(#[from] CommitError),
}

impl Layout {
    /// Whether any command has ever changed the store.
    pub fn is_in_use(store: &dyn Store) -> rutile_store::Result<bool> {
        Ok(store.snapshot()?.get(layout::CATALOG)?.is_some())
    }

    /// Reads the store's format record, creating it if the store is empty.
    pub fn open(store: &dyn Store) -> Result<Self, FormatError> {
        for _ in 0..MAX_ATTEMPTS {
            let transaction = store.begin(&[])?;
            if let Some(record) = transaction.get(layout::FORMAT)? {
                return decode(&record);
            }
            if transaction.get(layout::CATALOG)?.is_some() {
                return Err(FormatError::Unrecognised);
            }
            let record = encode(FORMAT_VERSION, &rand::random());
            let writes = vec![(Key::from_slice(layout::FORMAT), Some(record))];
            match transaction.commit(Batch { writes, ..Batch::default() }) {
                Ok(()) | Err(CommitError::Conflict | CommitError::Unknown(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(CommitError::Conflict.into())
    }
}

pub(crate) fn encode(version: u64, seed: &[u8; 16]) -> Bytes {
    let mut record = MAGIC.to_vec();
    record.number(version);
    record.sized(HASH_NAME);
    record.raw(seed);
    record.into()
}

fn decode(record: &[u8]) -> Result<Layout, FormatError> {
    let mut reader = Reader(record.strip_prefix(MAGIC).ok_or(FormatError::Unrecognised)?);
    match (reader.number(), reader.sized(), reader.array()) {
        (Ok(FORMAT_VERSION), Ok(HASH_NAME), Ok(seed)) => Ok(Layout::new(&seed)),
        (Ok(version), ..) if version != FORMAT_VERSION => Err(FormatError::UnknownVersion(version)),
        _ => Err(FormatError::Unrecognised),
    }
}
