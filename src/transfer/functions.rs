//! Functions in a file. They are compiled as they are stored, which the types cannot do.

use bytes::Bytes;
use rutile_commands::scripting::libraries::{self, Policy};
use rutile_commands::{Call, Context, Error, Session};
use rutile_data::Txn;
use rutile_data::transfer::{Import, Result, TransferError};

use crate::state::State;

pub fn sources(txn: &mut Txn) -> Result<Vec<Bytes>> {
    libraries::sources(txn).map_err(fault)
}

/// Switches to an import's keys and functions, in one transaction with `also`. Returns how many keys it
/// has added.
pub fn finish(
    import: Import,
    state: &State,
    replaces: bool,
    mut also: impl FnMut(&mut Txn) -> Result<()>,
) -> Result<u64> {
    for module in &import.skipped_modules {
        tracing::warn!("leaving out what the module {module} keeps beside its keys");
    }
    import.finish(|txn, incoming| {
        let present = if replaces { Vec::new() } else { sources(txn)? };
        let incoming =
            incoming.iter().filter(|source| !present.contains(source)).cloned().collect();
        let policy = if replaces { Policy::Flush } else { Policy::Append };
        let restore = |context: Context| {
            let call = &mut Call { txn, session: &mut Session::default(), context };
            libraries::restore(call, incoming, policy)
        };
        state.with_context(restore).map_err(fault)?;
        also(txn)
    })
}

pub fn fault(error: Error) -> TransferError {
    match error {
        Error::Txn(error) => error.into(),
        Error::Reply(text) => TransferError::Refused(format!(
            "a library of functions: {}",
            String::from_utf8_lossy(&text)
        )),
        Error::Block(_) | Error::HangUp => {
            TransferError::Refused("a library of functions failed".into())
        }
    }
}
