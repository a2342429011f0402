//! The commands in a master's stream, or in an append-only file.
//!
//! A master sends only commands that have succeeded, with chance and relative times taken out. So
//! one that fails here means that the two no longer hold the same data, and nothing after it may be
//! applied.

use bytes::Bytes;
use rutile_resp::Reply;

use crate::admission::is_replayable;
use crate::args::Word;
use crate::error::{MAX_ECHO_BYTES, excerpt};
use crate::intake::MAX_QUEUED_BYTES;
use crate::{Call, Error, Invocation, table};

/// Why a command cannot be applied. It repeats a key, but no value.
pub type Divergence = String;

/// Divides the stream into transactions: a single command, or all from MULTI to EXEC.
pub struct Replay<Command = Invocation> {
    queue: Option<Vec<Command>>,
    queued_bytes: usize,
}

impl<Command> Default for Replay<Command> {
    fn default() -> Self {
        Self { queue: None, queued_bytes: 0 }
    }
}

impl<Command> Replay<Command> {
    /// [`Replay::take`] for a stream that has commands of its own. `admit` may also drop one.
    pub fn take_with(
        &mut self,
        words: Vec<Bytes>,
        admit: impl FnOnce(Vec<Bytes>) -> Result<Option<Command>, Divergence>,
    ) -> Result<Option<Vec<Command>>, Divergence> {
        let name = Word::new(words.first().map_or(&[][..], |name| &name[..]));
        let bytes: usize = words.iter().map(|word| size_of::<Bytes>() + word.len()).sum();
        let command = match (&*name, &mut self.queue) {
            (b"multi", queue @ None) => {
                (*queue, self.queued_bytes) = (Some(Vec::new()), 0);
                return Ok(None);
            }
            (b"exec", queue @ Some(_)) => return Ok(queue.take()),
            (b"ping" | b"replconf", _) => None,
            _ => admit(words)?,
        };
        let Some(queue) = &mut self.queue else { return Ok(Some(Vec::from_iter(command))) };
        self.queued_bytes += command.as_ref().map_or(0, |_| size_of::<Command>() + bytes);
        queue.extend(command);
        match self.queued_bytes <= MAX_QUEUED_BYTES {
            true => Ok(None),
            false => Err(format!("a transaction exceeds {MAX_QUEUED_BYTES} bytes")),
        }
    }

    /// Whether a MULTI has yet to get its EXEC.
    pub fn is_in_multi(&self) -> bool {
        self.queue.is_some()
    }
}

impl Replay {
    /// Returns the transaction that `words` complete. That of a ping is empty.
    pub fn take(&mut self, words: Vec<Bytes>) -> Result<Option<Vec<Invocation>>, Divergence> {
        self.take_with(words, |words| Self::admit(words).map(Some))
    }

    pub fn admit(mut words: Vec<Bytes>) -> Result<Invocation, Divergence> {
        // The target of a MIGRATE within a cluster passes the key on under this name.
        if let Some(name) =
            words.first_mut().filter(|it| it.eq_ignore_ascii_case(b"restore-asking"))
        {
            *name = Bytes::from_static(b"restore");
        }
        let is_for_data = |command: &&crate::Command| is_replayable(command, &words);
        match table::resolve(&words).ok().filter(is_for_data) {
            Some(command) => Ok(Invocation { command, words }),
            None => {
                let name = words.first().map(|name| shown(name).to_uppercase()).unwrap_or_default();
                Err(format!("{name} is not a command that Rutile can apply"))
            }
        }
    }

    /// Runs one command, whatever has expired by this server's clock.
    pub fn run(
        call: &mut Call,
        invocation: &Invocation,
    ) -> rutile_data::Result<Result<(), Divergence>> {
        let Call { txn, session, context } = call;
        let text = match txn
            .verbatim(|txn| invocation.run(&mut Call { txn, session, context: *context }))
        {
            Ok(Reply::Error(text)) | Err(Error::Reply(text)) => text,
            Ok(_) | Err(Error::Block(_)) => return Ok(Ok(())),
            Err(Error::HangUp) => "it ends the connection".into(),
            Err(Error::Txn(error @ rutile_data::Error::Store(_))) => return Err(error),
            Err(Error::Txn(error)) => error.to_string().into(),
        };
        let key = invocation.keys().next().map(|key| format!(" \"{}\"", shown(key)));
        let name = invocation.command.name.to_uppercase().replace('|', " ");
        let text = String::from_utf8_lossy(&text);
        Ok(Err(format!("{name}{} failed: {text}", key.unwrap_or_default())))
    }
}

fn shown(text: &[u8]) -> String {
    excerpt(text, MAX_ECHO_BYTES).escape_ascii().to_string()
}
