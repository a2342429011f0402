//! Lua 5.1 as Redis's scripts know it: the sandbox, the `redis` table and the bundled libraries.
//!
//! Each thread keeps one interpreter, the code that it has compiled, and the libraries that it has
//! loaded. Nothing that a script changes survives it, so it does not matter which thread runs one,
//! or how often it starts over. `leftovers` deals with scripts that count on the opposite.
//!
//! A script can fail in two ways. It can *raise* an error, which `pcall` catches. Or it can be
//! *halted* from outside, which nothing in Lua catches.

mod api;
mod convert;
mod interpreter;
mod leftovers;
mod libraries;
mod meter;
mod native;
mod registration;
mod source;
mod variadic;

use bytes::Bytes;
use rutile_resp::{Protocol, Reply};

pub use api::REDIS_VERSION;
pub use interpreter::Run;
pub use leftovers::Leftover;
pub use meter::{Halt, Limits, SLOW_TIME};
pub use registration::Declaration;
pub use source::{Digest, Flags, Library, Script};

/// The stack that a thread needs to run scripts. The deepest nesting that they may reach takes about
/// 3 MiB without optimization.
pub const STACK_BYTES: usize = 16 << 20;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// The text of an error reply, with its code.
    Raised(Bytes),
    Halted(Halt),
    /// The script has left something for later ones, which cannot be kept. It must be undone.
    Left(Leftover),
}

impl Error {
    fn raised(parts: &[&[u8]]) -> Self {
        Self::Raised([b"ERR ", &parts.concat()[..]].concat().into())
    }
}

/// The server cannot go on with the script, and knows why.
pub struct Abort;

/// What a script needs from the server.
pub trait Server {
    /// Runs a command. One that fails answers with [`Reply::Error`].
    fn call(&mut self, words: Vec<Bytes>, protocol: Protocol) -> std::result::Result<Reply, Abort>;

    /// Whether the caller may run a command, or `None` if there is no such command.
    fn permits(&mut self, words: Vec<Bytes>) -> Option<bool>;

    /// Accounts for work, in units of about a microsecond.
    fn charge(&mut self, work: u64) -> std::result::Result<(), Abort>;

    /// The most that [`Server::charge`] would accept now.
    fn allowance(&self) -> u64;
}
