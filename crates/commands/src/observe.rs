//! The hook that every run of a command passes through: plain, inside MULTI, or from a script.
//!
//! What it learns goes into the transaction's stats, and so counts only if the run does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_data::{Db, Note, Noted, Stats, Usage};
use rutile_resp::Reply;

use crate::acl::Refusal;
use crate::command::Flags;
use crate::secrets::redacted;
use crate::{Command, Context, Error, Invocation, Result, Session, table};

/// A longer first word is taken for part of the message.
const MAX_CODE_BYTES: usize = 32;

/// A command that is running.
pub struct Observation {
    started: Instant,
    /// Of the script that runs it.
    was_reading: bool,
    db: Db,
    /// The index of its note, which goes before those of the commands that it runs.
    place: usize,
}

impl Observation {
    /// Fails if the user may not run it, which can have changed since it was taken in.
    pub fn start(invocation: &Invocation, session: &Session, stats: &mut Stats) -> Result<Self> {
        if let Err(Error::Reply(text)) =
            session.check(invocation.command, &invocation.words, session.in_exec, stats)
        {
            count_refusal(stats, Some(invocation.command), &text);
            return Err(Error::Reply(text));
        }
        let reads = invocation.command.flags.contains(Flags::READONLY);
        (stats.has_changed, stats.last_error) = (false, None);
        let was_reading = std::mem::replace(&mut stats.is_reading, reads);
        Ok(Self {
            started: Instant::now(),
            was_reading,
            db: session.db,
            place: stats.notes().len(),
        })
    }

    pub fn end(
        self,
        invocation: &Invocation,
        session: &mut Session,
        context: Context,
        stats: &mut Stats,
        result: &Result<Reply>,
    ) {
        let (command, time) = (invocation.command, self.started.elapsed());
        let code = match result {
            Ok(Reply::Error(text)) | Err(Error::Reply(text)) => Some(error_code(text)),
            _ => None,
        };
        let has_changed = std::mem::take(&mut stats.has_changed);
        stats.keys.changes += u64::from(has_changed && command.flags.contains(Flags::WRITE));
        stats.is_reading = self.was_reading;
        // A script that passes its last command's error on adds no error of its own.
        let inner = std::mem::replace(&mut stats.last_error, code.clone());
        let is_left_to_sequel = command.sequel.is_some() && code.is_none();
        let is_call = !stats.is_resuming && !is_left_to_sequel;
        if let Some(user) = session.failed_login.take() {
            Refusal::Login(invocation.words[0].clone()).note(
                session,
                &user,
                command,
                session.in_exec,
                stats,
            );
        }
        if is_call && is_noted(context, time) {
            let words = redacted(command.name, &invocation.words);
            let reply_bytes = result.as_ref().map_or(0, Reply::weight);
            stats.note(self.place, run_note(command, words, session, self.db, (time, reply_bytes)));
        }
        stats.add(Usage {
            command: command.number(),
            calls: is_call.into(),
            nanoseconds: time.as_nanos() as u64,
            failed: code.is_some().into(),
            rejected: 0,
            error: code.filter(|code| inner.as_ref() != Some(code)),
        });
    }
}

fn is_noted(context: Context, time: Duration) -> bool {
    time.as_nanos() as u64 >= context.shared.noted_from_nanos.load(Relaxed)
}

fn run_note(
    command: &Command,
    words: Vec<Bytes>,
    session: &Session,
    db: Db,
    (time, reply_bytes): (Duration, u64),
) -> Note {
    let (command, in_script) = (command.number().unwrap_or_default(), session.in_script);
    Note {
        client: session.id,
        what: Noted::Run { command, words, db, in_script, time, reply_bytes },
    }
}

/// Shows monitors a command that has no handler, such as MULTI, at the place where it takes effect.
pub fn note_control(name: &'static str, session: &Session, context: Context, stats: &mut Stats) {
    if is_noted(context, Duration::ZERO)
        && let Some(node) = table::find(name.as_bytes())
    {
        let note =
            run_note(&node.command, vec![name.into()], session, session.db, (Duration::ZERO, 0));
        stats.note(stats.notes().len(), note);
    }
}

/// Counts a request that gets the error `text` instead of running.
pub fn count_refusal(stats: &mut Stats, command: Option<&Command>, text: &[u8]) {
    let (command, error) = (command.and_then(Command::number), Some(error_code(text)));
    stats.last_error.clone_from(&error);
    stats.add(Usage { command, rejected: 1, error, ..Usage::default() });
}

/// Counts the error `text` for a command whose call was counted when it blocked.
pub fn count_late_failure(stats: &mut Stats, command: &Command, text: &[u8]) {
    let (command, error) = (command.number(), Some(error_code(text)));
    stats.add(Usage { command, failed: 1, error, ..Usage::default() });
}

/// Counts a command that has no handler to run, such as MULTI.
pub fn count_control(stats: &mut Stats, command: &Command, error: Option<&Bytes>) {
    let (failed, error) = (error.is_some().into(), error.map(|text| error_code(text)));
    stats.add(Usage { command: command.number(), calls: 1, failed, error, ..Usage::default() });
}

fn error_code(text: &[u8]) -> Bytes {
    let end = text.iter().take(MAX_CODE_BYTES).position(|byte| *byte == b' ');
    end.map_or(Bytes::from_static(b"ERR"), |end| Bytes::copy_from_slice(&text[..end]))
}
