use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[error("at offset {offset}: {cause}")]
pub struct Error {
    /// How many bytes had been read when the fault showed.
    pub offset: u64,
    pub cause: Cause,
}

impl Error {
    /// Whether the source failed or ended, which says nothing against the data so far.
    pub fn is_cut_short(&self) -> bool {
        matches!(self.cause, Cause::Truncated | Cause::Io(_))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("the data ends early")]
    Truncated,
    #[error("the data is damaged: {0}")]
    Damaged(&'static str),
    #[error("the checksum does not match, so the data is damaged")]
    Checksum,
    #[error("RDB version {0} is not supported")]
    Version(u32),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error(transparent)]
    Io(io::Error),
}

/// As much of a name as a message repeats, escaped.
pub fn excerpt(name: &[u8]) -> impl std::fmt::Display {
    const MAX_BYTES: usize = 128;
    name[..name.len().min(MAX_BYTES)].escape_ascii()
}
