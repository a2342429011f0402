//! Failures, sorted by what the caller does next.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::KeyError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The deadline passed; the text is the last obstacle. The same call may work later.
    #[error("TiKV is unavailable: {0}")]
    Unavailable(String),
    /// The request was refused, or its reply made no sense. Repeating it will not help.
    #[error("TiKV request failed: {0}")]
    Rejected(String),
    /// A setting must be corrected.
    #[error("invalid TiKV settings: {0}")]
    Config(String),
    /// A TLS file must be corrected.
    #[error("cannot use {}: {cause}", path.display())]
    TlsFile {
        /// The file at fault.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
}

/// Why a commit was not acknowledged.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CommitError {
    /// Another transaction got in the way. Nothing was applied: read again and retry.
    #[error("write conflict")]
    Conflict {
        /// The contested key, if known.
        key: Option<Bytes>,
    },
    /// Nothing was applied, and nothing ever will be.
    #[error("not committed: {0}")]
    NotApplied(#[from] Error),
    /// All of it or none of it is applied, and the cluster could not be asked which.
    /// Running it again may apply it twice.
    #[error("the outcome of the commit is unknown: {0}")]
    Unknown(#[source] Error),
}

impl Error {
    /// Says where it happened, for work that goes over all regions.
    pub(crate) fn in_region(self, id: u64) -> Self {
        match self {
            Self::Unavailable(cause) => Self::Unavailable(format!("in region {id}: {cause}")),
            Self::Rejected(cause) => Self::Rejected(format!("in region {id}: {cause}")),
            other => other,
        }
    }
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        // These errors have no fields of their own in the protocol.
        let names = ["InvalidKeyMode", "InvalidKeyRangeMode", "ApiVersionNotMatched"];
        if names.iter().any(|name| error.abort.contains(name)) {
            return Self::Config(
                "the cluster uses API version 2 or `storage.enable-ttl`, and Rutile needs plain \
                 API version 1 (`storage.api-version = 1`)"
                    .into(),
            );
        }
        Self::Rejected(if error.abort.is_empty() { format!("{error:?}") } else { error.abort })
    }
}

/// Why one attempt failed.
#[derive(Clone)]
pub(crate) enum Failure<E = Error> {
    Retry(Setback),
    Stop(E),
}

/// An obstacle that may be gone by the next attempt.
#[derive(Clone)]
pub(crate) struct Setback {
    pub cause: String,
    pub reach: Reach,
    pub strain: Option<Strain>,
}

/// What a server that is up and in charge is short of. Trying again at once would make it worse.
#[derive(Clone, Copy)]
pub(crate) enum Strain {
    /// It has too much to do, and may have suggested a pause.
    Busy(Duration),
    DiskFull,
}

/// How far a failed request got.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// It never left this process.
    Unsent,
    /// It may have been carried out.
    Sent,
    /// It may yet be carried out: the server said nothing in time.
    Unanswered,
}

impl Failure {
    pub fn retry(reach: Reach, cause: impl Into<String>) -> Self {
        Self::Retry(Setback { cause: cause.into(), reach, strain: None })
    }

    pub fn strained(strain: Strain, cause: String) -> Self {
        Self::Retry(Setback { cause, reach: Reach::Sent, strain: Some(strain) })
    }

    /// The same failure, as it concerns a request that had not been sent yet.
    pub fn before_sending(self) -> Self {
        match self {
            Self::Retry(setback) => Self::Retry(Setback { reach: Reach::Unsent, ..setback }),
            stop => stop,
        }
    }

    pub fn is_unanswered(&self) -> bool {
        matches!(self, Self::Retry(Setback { reach: Reach::Unanswered, .. }))
    }

    pub fn is_strain(&self) -> bool {
        matches!(self, Self::Retry(Setback { strain: Some(_), .. }))
    }

    pub fn rejected(cause: impl Into<String>) -> Self {
        Self::Stop(Error::Rejected(cause.into()))
    }

    pub fn widen<E: From<Error>>(self) -> Failure<E> {
        match self {
            Self::Retry(setback) => Failure::Retry(setback),
            Self::Stop(error) => Failure::Stop(error.into()),
        }
    }
}

impl<E: From<Error>> From<Error> for Failure<E> {
    fn from(error: Error) -> Self {
        Self::Stop(error.into())
    }
}

/// Fails with a reply's error, where the caller expects none.
pub(crate) fn refuse(error: Option<KeyError>) -> Result<()> {
    error.map_or(Ok(()), |error| Err(error.into()))
}
