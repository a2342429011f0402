//! The format record, which is read before anything else. Only a migration changes it, but
//! for the features that it gains.

use bytes::Bytes;
use rutile_kv::{CommitError, Snapshot, Store, WriteBatch};
use rutile_txn::Error;
use rutile_txn::retry::{self, Failure};

use crate::encoding::codec::{Put, Reader};
use crate::encoding::layout::{self, Layout};
use crate::encoding::meta::Kind;

pub const FORMAT_VERSION: u64 = 2;
const MAGIC: &[u8] = b"rutile";
const HASH_NAME: &[u8] = b"siphash-1-3";
/// The features without a type that this release understands. Any other refuses the start.
const STORE_WIDE_FEATURES: &[&str] = &[MIGRATING];
/// The feature that marks a migration under way.
pub const MIGRATING: &str = "migrating";

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error(
        "the data is in format {0}, and this release reads format {FORMAT_VERSION}: use a newer release"
    )]
    UnknownVersion(u64),
    #[error(
        "the data is in format {0}, or part of the way from it to format {FORMAT_VERSION}, and is left as it is. Start this release's server on it to convert it, or use the release that wrote it"
    )]
    Outdated(u64),
    #[error("the data needs the feature '{0}', which this release lacks: use a newer release")]
    UnknownFeature(String),
    #[error("the format record is missing or damaged, or the data is not Rutile's")]
    Unrecognised,
    #[error(transparent)]
    Store(#[from] rutile_kv::Error),
    #[error(transparent)]
    Commit(#[from] CommitError),
}

impl From<Error> for FormatError {
    fn from(error: Error) -> Self {
        match error {
            Error::Store(error) => Self::Store(error),
            _ => Self::Unrecognised,
        }
    }
}

/// Something that the data uses and that not every release of this format version understands.
#[derive(Debug, PartialEq, Eq)]
pub struct Feature {
    pub name: String,
    /// The data type that it adds. `None` if it concerns the whole database.
    pub kind: Option<Kind>,
}

pub struct Format {
    pub version: u64,
    pub seed: [u8; 16],
    pub features: Vec<Feature>,
}

impl Format {
    pub fn encode(&self) -> Bytes {
        let mut record = MAGIC.to_vec();
        record.number(self.version);
        record.sized(HASH_NAME);
        record.raw(&self.seed);
        for feature in &self.features {
            record.sized(feature.name.as_bytes());
            record.byte(feature.kind.map_or(0, |kind| kind.0));
        }
        record.into()
    }

    pub fn decode(record: &[u8]) -> Result<Self, FormatError> {
        let mut reader = Reader(record.strip_prefix(MAGIC).ok_or(FormatError::Unrecognised)?);
        let version = reader.number()?;
        if !(1..=FORMAT_VERSION).contains(&version) {
            return Err(FormatError::UnknownVersion(version));
        }
        if reader.sized()? != HASH_NAME {
            return Err(FormatError::Unrecognised);
        }
        let mut format = Self { version, seed: reader.array()?, features: Vec::new() };
        while !reader.is_empty() {
            let name = reader.text()?;
            let kind = Some(reader.byte()?).filter(|number| *number != 0).map(Kind);
            format.features.push(Feature { name, kind });
        }
        Ok(format)
    }

    /// Whether the data needs a migration, or the rest of one.
    pub fn is_outdated(&self) -> bool {
        self.version < FORMAT_VERSION || self.features.iter().any(|it| it.name == MIGRATING)
    }

    /// Fails if the whole database needs a feature that this release lacks.
    pub fn check_features(&self) -> Result<(), FormatError> {
        let is_unknown = |feature: &&Feature| {
            feature.kind.is_none() && !STORE_WIDE_FEATURES.contains(&feature.name.as_str())
        };
        let unknown = self.features.iter().find(is_unknown);
        unknown.map_or(Ok(()), |feature| Err(FormatError::UnknownFeature(feature.name.clone())))
    }

    /// The store's format, or `None` if the store is empty.
    pub fn read(snapshot: &dyn Snapshot) -> Result<Option<Self>, FormatError> {
        match snapshot.get(layout::FORMAT)? {
            Some(record) => Self::decode(&record).map(Some),
            None if snapshot.get(layout::CATALOG)?.is_some() => Err(FormatError::Unrecognised),
            None => Ok(None),
        }
    }

    /// Front ends that start together race to create the record, and the losers read it.
    fn read_or_create(store: &dyn Store) -> Result<Self, FormatError> {
        let mut attempt = |snapshot: &dyn Snapshot| {
            if let Some(format) = Self::read(snapshot)? {
                return Ok((None, format));
            }
            let new = Self { version: FORMAT_VERSION, seed: rand::random(), features: Vec::new() };
            let writes = vec![(layout::FORMAT.into(), Some(new.encode()))];
            Ok((Some(WriteBatch { writes, ..WriteBatch::default() }), new))
        };
        match retry::transact(store, &mut attempt) {
            // Repeating is safe: if the record was written, the next attempt finds it.
            Err(Failure::Unknown(_)) => retry::transact(store, attempt),
            outcome => outcome,
        }
        .map_err(|failure| match failure {
            Failure::Refused(error) | Failure::LockTimeout(error) => error,
            Failure::Unknown(cause) => CommitError::Unknown(cause).into(),
        })
    }
}

impl Layout {
    /// Whether any command has ever changed the store.
    pub fn is_in_use(store: &dyn Store) -> rutile_kv::Result<bool> {
        Ok(store.snapshot()?.get(layout::CATALOG)?.is_some())
    }

    /// Reads the store's format record, creating it if the store is empty.
    pub fn open_or_initialize(store: &dyn Store) -> Result<Self, FormatError> {
        let format = Format::read_or_create(store)?;
        if format.is_outdated() {
            return Err(FormatError::Outdated(FORMAT_VERSION - 1));
        }
        format.check_features().map(|()| Self::new(&format.seed))
    }
}
