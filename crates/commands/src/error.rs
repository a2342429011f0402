//! How a command fails. Clients match these texts, so they are Redis's to the letter.

use std::time::Duration;

use bytes::Bytes;
use rutile_resp::Reply;

use crate::Awaited;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// An error reply. The transaction goes on.
    Reply(Bytes),
    /// The command could not finish, and its whole request must be undone.
    Txn(rutile_data::Error),
    /// There is nothing to pop. The command is to run again when there is.
    Block(Box<Wait>),
    /// Close the connection without a reply.
    HangUp,
}

/// What a blocked client waits for.
#[derive(Debug)]
pub struct Wait {
    pub keys: Vec<Bytes>,
    pub awaited: Awaited,
    pub timeout: Option<Duration>,
    /// The reply where waiting is not allowed.
    pub instead: Reply,
}

/// How much of a client's text an error repeats.
pub const MAX_ECHO_BYTES: usize = 128;

pub const READ_ONLY: &str = "READONLY You can't write against a read only replica.";

impl Error {
    pub const SYNTAX: Self = Self::fixed("ERR syntax error");
    pub const WRONG_TYPE: Self =
        Self::fixed("WRONGTYPE Operation against a key holding the wrong kind of value");
    pub const NOT_INTEGER: Self = Self::fixed("ERR value is not an integer or out of range");
    pub const NOT_FLOAT: Self = Self::fixed("ERR value is not a valid float");
    pub const OUT_OF_RANGE: Self = Self::fixed("ERR value is out of range");
    pub const NOT_POSITIVE: Self = Self::fixed("ERR value is out of range, must be positive");
    pub const NO_KEYS: Self = Self::fixed("ERR numkeys should be greater than 0");
    pub const OVERFLOW: Self = Self::fixed("ERR increment or decrement would overflow");
    pub const NOT_FINITE: Self = Self::fixed("ERR increment would produce NaN or Infinity");
    pub const NO_SUCH_KEY: Self = Self::fixed("ERR no such key");
    pub const READ_ONLY: Self = Self::fixed(READ_ONLY);
    pub const NO_SUCH_DB: Self = Self::fixed("ERR DB index is out of range");
    pub const STRING_TOO_LONG: Self =
        Self::fixed("ERR string exceeds maximum allowed size (proto-max-bulk-len)");
    pub const BAD_PAYLOAD: Self = Self::fixed("ERR DUMP payload version or checksum are wrong");
    pub const NO_REPLICAS: Self = Self::fixed("NOREPLICAS Not enough good replicas to write.");
    pub const FULL: Self =
        Self::fixed("OOM command not allowed when free disk space < 'min-free-space'.");
    pub const OVER_LIMIT: Self =
        Self::fixed("OOM command not allowed when used memory > 'maxmemory'.");

    /// `text` starts with the error's code.
    pub const fn fixed(text: &'static str) -> Self {
        Self::Reply(Bytes::from_static(text.as_bytes()))
    }

    /// An error with the code `ERR`.
    pub fn other(message: impl std::fmt::Display) -> Self {
        Self::Reply(format!("ERR {message}").into())
    }

    /// An `ERR` that repeats some of the client's text between `before` and `after`.
    pub fn quoting(before: &str, text: &[u8], after: &str) -> Self {
        let text = excerpt(text, MAX_ECHO_BYTES);
        Self::Reply([b"ERR ", before.as_bytes(), text, after.as_bytes()].concat().into())
    }

    pub fn arity(command: &str) -> Self {
        Self::other(format_args!("wrong number of arguments for '{command}' command"))
    }

    /// For a subcommand with more arguments than it takes, which its arity cannot express.
    pub fn subcommand_arity(command: &str) -> Self {
        let command = command.to_uppercase();
        let (container, name) = command.split_once('|').unwrap_or_default();
        Self::subcommand_syntax(container, name.as_bytes())
    }

    /// Redis spells `name` in upper case, in lower case or as the client did, by the command.
    pub fn subcommand_syntax(container: &str, name: &[u8]) -> Self {
        let before = "unknown subcommand or wrong number of arguments for '";
        Self::quoting(before, name, &format!("'. Try {container} HELP."))
    }

    pub fn expire_time(command: &str) -> Self {
        Self::other(format_args!("invalid expire time in '{command}' command"))
    }
}

/// At most `limit` bytes of `text`, up to its first zero byte, as Redis cuts it.
pub fn excerpt(text: &[u8], limit: usize) -> &[u8] {
    &text[..text.iter().take(limit).take_while(|byte| **byte != 0).count()]
}

impl From<rutile_data::Error> for Error {
    fn from(error: rutile_data::Error) -> Self {
        match error {
            rutile_data::Error::WrongType => Self::WRONG_TYPE,
            other => Self::Txn(other),
        }
    }
}
