//! The hook that every run of a command passes through: plain, inside MULTI, or from a script.
//!
//! What it learns goes into the transaction's tally, and so counts only if the run does.

use std::time::Instant;

use bytes::Bytes;
use rutile_resp::Reply;
use rutile_types::{Tally, Usage};

use crate::command::Flags;
use crate::{Command, Error, Invocation, Result};

/// A longer first word is taken for part of the message.
const MAX_CODE_BYTES: usize = 32;

/// A command that is running.
pub struct Observation {
    started: Instant,
    /// Of the script that runs it.
    was_reading: bool,
}

impl Observation {
    pub fn start(invocation: &Invocation, tally: &mut Tally) -> Self {
        let reads = invocation.command.flags.contains(Flags::READONLY);
        (tally.has_changed, tally.last_error) = (false, None);
        let was_reading = std::mem::replace(&mut tally.is_reading, reads);
        Self { started: Instant::now(), was_reading }
    }

    pub fn end(self, invocation: &Invocation, tally: &mut Tally, result: &Result<Reply>) {
        let command = invocation.command;
        let code = match result {
            Ok(Reply::Error(text)) | Err(Error::Reply(text)) => Some(error_code(text)),
            _ => None,
        };
        let has_changed = std::mem::take(&mut tally.has_changed);
        tally.keys.changes += u64::from(has_changed && command.flags.contains(Flags::WRITE));
        tally.is_reading = self.was_reading;
        // A script that passes its last command's error on adds no error of its own.
        let inner = std::mem::replace(&mut tally.last_error, code.clone());
        let is_left_to_sequel = command.sequel.is_some() && code.is_none();
        tally.add(Usage {
            command: command.number(),
            calls: u64::from(!tally.is_resuming && !is_left_to_sequel),
            nanoseconds: self.started.elapsed().as_nanos() as u64,
            failed: code.is_some().into(),
            rejected: 0,
            error: code.filter(|code| inner.as_ref() != Some(code)),
        });
    }
}

/// Counts a request that gets the error `text` instead of running.
pub fn count_refusal(tally: &mut Tally, command: Option<&Command>, text: &[u8]) {
    let (command, error) = (command.and_then(Command::number), Some(error_code(text)));
    tally.last_error.clone_from(&error);
    tally.add(Usage { command, rejected: 1, error, ..Usage::default() });
}

/// Counts a command that has no handler to run, such as MULTI.
pub fn count_control(tally: &mut Tally, command: &Command, error: Option<&Bytes>) {
    let (failed, error) = (error.is_some().into(), error.map(|text| error_code(text)));
    tally.add(Usage { command: command.number(), calls: 1, failed, error, ..Usage::default() });
}

fn error_code(text: &[u8]) -> Bytes {
    let end = text.iter().take(MAX_CODE_BYTES).position(|byte| *byte == b' ');
    end.map_or(Bytes::from_static(b"ERR"), |end| Bytes::copy_from_slice(&text[..end]))
}
