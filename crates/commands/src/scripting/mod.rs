//! What joins Lua to the database: where scripts and functions are kept, how their commands run,
//! and how they are stopped.

pub(crate) mod bridge;
pub(crate) mod history;
pub mod libraries;
mod memo;
pub(crate) mod running;
pub(crate) mod scripts;

use bytes::Bytes;
use rutile_data::{Cached, Txn};
use rutile_script::{Digest, Halt, Script};
pub use rutile_script::{Limits, STACK_BYTES};

use self::libraries::Function;
use self::memo::Memo;
use self::running::Running;
use crate::{Error, Result};

/// What a front end's connections share.
#[derive(Default)]
pub struct Scripting {
    /// The scripts that are known to be stored and committed.
    scripts: Cached<Memo<Digest, Script>>,
    /// The functions, by name in lower case.
    functions: Cached<Memo<Bytes, Function>>,
    pub(crate) running: Running,
    pub(crate) history: history::History,
}

impl Scripting {
    /// Ends the slow functions, or the slow scripts. Returns whether there were any.
    pub fn kill(&self, functions: bool) -> bool {
        self.running.kill(functions)
    }

    /// Ends every script that is slow, now or later, so that none delays a stopping server.
    pub fn stop(&self) {
        self.running.stop();
    }
}

/// INFO's fields on what is stored.
pub fn counts(txn: &mut Txn) -> Result<[(&'static str, u64); 3]> {
    let (libraries, functions) = libraries::counts(txn)?;
    Ok([
        ("number_of_cached_scripts", scripts::count(txn)?),
        ("number_of_functions", functions),
        ("number_of_libraries", libraries),
    ])
}

impl From<rutile_script::Error> for Error {
    fn from(error: rutile_script::Error) -> Self {
        Self::Txn(rutile_data::Error::Stopped(match error {
            rutile_script::Error::Raised(text) => return Self::Reply(text),
            rutile_script::Error::Left(leftover) => {
                let text =
                    format!("{leftover}, or see 'script-state-check'. Its transaction was undone.");
                return Self::Txn(rutile_data::Error::ScriptFailed(text));
            }
            rutile_script::Error::Halted(Halt::Killed) => {
                "Script killed by user with SCRIPT KILL. Its transaction was undone."
            }
            rutile_script::Error::Halted(Halt::Time) => {
                "Script ran longer than 'script-time-limit'. Its transaction was undone."
            }
            rutile_script::Error::Halted(Halt::Memory) => {
                "Script needed more than 'script-memory-limit'. Its transaction was undone."
            }
            rutile_script::Error::Halted(Halt::Server) => {
                "Script met an internal error. Its transaction was undone."
            }
        }))
    }
}
