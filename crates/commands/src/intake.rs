//! Turns a connection's commands into requests. This is where MULTI's queue lives.
//!
//! Nothing here depends on data, so commands are taken in ahead of their execution, up to a request
//! that stands alone. Only such requests change the part of the session that matters here.

use bytes::Bytes;
use rutile_data::Events;
use rutile_resp::Reply;

use crate::admission::{self, CommandSource};
use crate::args::Word;
use crate::command::{Control, Flags, Handler};
use crate::observe::{count_control, count_refusal};
use crate::{Command, Context, Error, Invocation, Result, Session, table};

/// The memory that MULTI may hold in queued commands.
pub const MAX_QUEUED_BYTES: usize = 1 << 30;

/// What runs as one atomic step, and gives one reply: a command, or a whole MULTI/EXEC.
pub enum Request {
    Call(Invocation),
    Exec(Vec<Invocation>),
    /// A reply that needs no work.
    Reply(Reply),
    /// The end of a transaction that does not run. It drops the watches.
    Abandon(Reply),
    /// The connection's last request, with or without a reply.
    Close(Option<Reply>),
}

impl Request {
    pub fn invocations(&self) -> &[Invocation] {
        match self {
            Self::Call(invocation) => std::slice::from_ref(invocation),
            Self::Exec(invocations) => invocations,
            Self::Reply(_) | Self::Abandon(_) | Self::Close(_) => &[],
        }
    }

    pub fn needs_data(&self) -> bool {
        match self {
            Self::Call(call) => call.command.needs_data(),
            other => matches!(other, Self::Exec(_)),
        }
    }

    /// Whether CLIENT CACHING applies to what follows this request. It lasts over MULTI's queueing.
    pub fn keeps_caching_exception(&self) -> bool {
        match self {
            Self::Call(call) => call.command.name.starts_with("client|"),
            Self::Reply(_) => self.error().is_none(),
            _ => false,
        }
    }

    pub fn is_pipeline_barrier(&self) -> bool {
        self.invocations().iter().any(|call| call.command.is_pipeline_barrier)
    }

    /// The memory that its commands hold.
    pub fn bytes(&self) -> usize {
        self.invocations().iter().map(Invocation::bytes).sum()
    }

    fn error(&self) -> Option<&Bytes> {
        match self {
            Self::Reply(Reply::Error(text)) | Self::Abandon(Reply::Error(text)) => Some(text),
            _ => None,
        }
    }
}

#[derive(Default)]
struct Queue {
    commands: Vec<Invocation>,
    bytes: usize,
    /// A command was refused, so EXEC will be too.
    spoiled: bool,
}

#[derive(Default)]
pub struct Intake {
    queue: Option<Queue>,
    /// What the latest request named.
    pub command: Option<&'static Command>,
    /// What has been counted here, for the caller to report.
    pub events: Events,
}

impl Intake {
    pub fn take_in(&mut self, words: Vec<Bytes>, session: &Session, context: Context) -> Request {
        let request = self.make_request(words, session, context);
        // A request that is answered here runs no handler, so it has to be counted here.
        match (self.command, request.error()) {
            (Some(command), error) if matches!(command.handler, Handler::Control(_)) => {
                count_control(&mut self.events.stats, command, error);
            }
            (command, Some(text)) => count_refusal(&mut self.events.stats, command, text),
            (_, None) => return request,
        }
        request
    }

    /// How many commands MULTI has queued.
    pub fn queued(&self) -> Option<usize> {
        self.queue.as_ref().map(|queue| queue.commands.len())
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.bytes)
    }

    fn make_request(&mut self, words: Vec<Bytes>, session: &Session, context: Context) -> Request {
        let is_exec = words.first().is_some_and(|name| name.eq_ignore_ascii_case(b"exec"));
        let refusal = match self
            .admit(words, session, context)
            .and_then(|invocation| self.queue_or_pass_on(invocation))
        {
            Ok(request) => return request,
            Err(Error::Reply(text)) => text,
            Err(Error::Txn(_) | Error::Block(_) | Error::HangUp) => return Request::Close(None),
        };
        if is_exec {
            self.queue = None;
            let cause = refusal.strip_prefix(b"ERR ").unwrap_or(&refusal);
            let text = [b"EXECABORT Transaction discarded because of: ", cause].concat();
            return Request::Abandon(Reply::Error(text.into()));
        }
        if let Some(queue) = &mut self.queue {
            *queue = Queue { spoiled: true, ..Queue::default() };
        }
        Request::Reply(Reply::Error(refusal))
    }

    fn admit(
        &mut self,
        words: Vec<Bytes>,
        session: &Session,
        context: Context,
    ) -> Result<Invocation> {
        // A web page can make a browser send HTTP here, with commands in its body.
        let is_http =
            || words.first().is_some_and(|name| matches!(&*Word::new(name), b"post" | b"host:"));
        let found = table::resolve(&words);
        self.command = found.as_ref().ok().copied();
        let command = found.map_err(|error| if is_http() { Error::HangUp } else { error })?;
        let sender = CommandSource::Client { in_multi: self.queue.is_some() };
        admission::admit(command, &words, sender, (session, context), &mut self.events.stats)?;
        // The data may have passed its limit since the commands were queued.
        if matches!(command.handler, Handler::Control(Control::Exec))
            && context.shared.limit.is_exceeded()
            && self.queue.as_ref().is_some_and(Queue::adds_data)
        {
            return Err(Error::OVER_LIMIT);
        }
        if matches!(command.handler, Handler::Control(Control::Exec))
            && context.lacks_replicas()
            && self.queue.iter().flat_map(|it| &it.commands).any(|it| it.command.changes_keys())
        {
            return Err(context.lacks_replicas_error());
        }
        let command =
            command.variant.and_then(|variant| variant(&words, context)).unwrap_or(command);
        Ok(Invocation { command, words })
    }

    /// An error from here spoils the transaction. Misplaced control commands do not.
    fn queue_or_pass_on(&mut self, invocation: Invocation) -> Result<Request> {
        let error = |text: &'static str| Reply::Error(text.into());
        let command = invocation.command;
        Ok(match (command.handler, self.queue.take()) {
            (Handler::Control(Control::Quit), _) => Request::Close(Some(Reply::OK)),
            (Handler::Control(Control::Multi), queue) => {
                let reply = if queue.is_some() {
                    error("ERR MULTI calls can not be nested")
                } else {
                    Reply::OK
                };
                self.queue = Some(queue.unwrap_or_default());
                Request::Reply(reply)
            }
            (Handler::Control(Control::Exec), None) => {
                Request::Reply(error("ERR EXEC without MULTI"))
            }
            (Handler::Control(Control::Exec), Some(Queue { spoiled: true, .. })) => {
                Request::Abandon(error(
                    "EXECABORT Transaction discarded because of previous errors.",
                ))
            }
            (Handler::Control(Control::Exec), Some(queue)) => Request::Exec(queue.commands),
            (Handler::Control(Control::Discard), None) => {
                Request::Reply(error("ERR DISCARD without MULTI"))
            }
            (Handler::Control(Control::Discard), Some(_)) => Request::Abandon(Reply::OK),
            (_, None) => Request::Call(invocation),
            (_, Some(_)) if command.name == "reset" => Request::Call(invocation),
            (_, Some(queue)) if command.name == "watch" => {
                self.queue = Some(queue);
                Request::Reply(error("ERR WATCH inside MULTI is not allowed"))
            }
            (_, Some(queue)) => {
                self.queue.insert(queue).push(invocation)?;
                Request::Reply(Reply::status("QUEUED"))
            }
        })
    }
}

impl Queue {
    fn adds_data(&self) -> bool {
        self.commands.iter().any(|call| call.command.flags.contains(Flags::DENYOOM))
    }

    fn push(&mut self, invocation: Invocation) -> Result<()> {
        if self.spoiled {
            return Ok(());
        }
        self.bytes += invocation.bytes();
        if self.bytes > MAX_QUEUED_BYTES {
            return Err(Error::other(format_args!(
                "the queued commands exceed {MAX_QUEUED_BYTES} bytes"
            )));
        }
        self.commands.push(invocation);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_takes_commands_up_to_its_limit() {
        let set = |value: Bytes| {
            let words = vec!["SET".into(), "key".into(), value];
            Invocation { command: table::resolve(&words).unwrap(), words }
        };
        let mebibyte = set(vec![0; (1 << 20) - set(Bytes::new()).bytes()].into());
        let mut queue = Queue::default();
        (0..MAX_QUEUED_BYTES >> 20).for_each(|_| queue.push(mebibyte.clone()).unwrap());
        let refusal = format!("{:?}", queue.push(set(Bytes::new())).unwrap_err());
        assert!(refusal.contains("the queued commands exceed 1073741824 bytes"), "{refusal}");
    }
}
