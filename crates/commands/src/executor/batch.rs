//! A connection's waiting requests, its session and its output, which travel to a worker and back.
//!
//! A connection has one batch, so its pipeline stays in order. What an attempt does to a batch is
//! provisional until the batch comes back and is settled.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_data::{Db, Events, NameHash, Txn};
use rutile_engine::wait_queue::{Blocked, DisconnectCheck, Ending, Waiter};
use rutile_resp::Reply;

use super::blocked::{BlockedCommand, WaitQueues};
use super::listener::Listeners;
use crate::{Command, Context, Error, Handler, Invocation, Request, Session, Wait};

/// What an earlier attempt has shown the next request to need.
#[derive(Clone, Copy, Default)]
pub struct Escalation {
    pub write: bool,
    /// It reads too much to stay in a writing group.
    pub leaves_writers: bool,
    /// It is slow, so it gets a worker to itself.
    pub alone: bool,
    /// Its group had to wait for a lock or a region, which this batch may not need.
    pub separate: bool,
    /// The store has kept this very batch waiting.
    pub has_stalled: bool,
    has_stored_script: bool,
}

/// The results of the current attempt, which are provisional until it commits.
#[derive(Default)]
pub struct Progress {
    pub requests: usize,
    /// What the first request that has not finished needs in order to run.
    pub escalation: Escalation,
    /// Commands to run after the commit, and where in the output their replies go.
    pub effects: Vec<(usize, Invocation)>,
    pub closes: bool,
    /// The work of the reads since the last write, in a writing group.
    pub read_work: u64,
    /// The last request's reply, if it is still to come, is not to be sent.
    is_muted: bool,
    /// The last request found nothing to pop, and is to wait.
    pub blocks: Option<(Invocation, Wait)>,
    /// Its place in the wait queues.
    pub(super) waiter: Option<Arc<Waiter<BlockedCommand>>>,
}

impl Progress {
    pub fn end_request(&mut self, session: &mut Session, request: &Request) {
        self.requests += 1;
        session.has_caching_exception &= request.keeps_caching_exception();
        self.is_muted = session.is_muted();
        session.end_request();
    }
}

pub type JobFn = Box<dyn FnMut(&mut Txn) -> rutile_data::Result<()> + Send>;

/// Background work, which takes the place of requests.
pub struct Job {
    pub run: JobFn,
    /// Keys whose blocked clients are to be served afterwards.
    pub serves: Vec<NameHash>,
    /// Records that no other writer may change from before it starts.
    pub locks: Vec<rutile_kv::Key>,
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct ClientBatch {
    /// Encoded replies. The connection takes them off between calls to the executor.
    pub output: Vec<u8>,
    /// Asked before anything is popped for this client while it is blocked.
    pub disconnect_check: Option<DisconnectCheck>,
    /// While this is set the client is waiting for data, and nothing more of its may run.
    pub blocked: Option<Blocked<BlockedCommand>>,
    pub session: Session,
    /// What the attempt has to report. It is lent to the transaction while the batch runs.
    pub(super) events: Events,
    pub(super) requests: VecDeque<Request>,
    pub(super) job: Option<Job>,
    /// How many requests the planned route may run.
    pub(super) span: usize,
    pub(super) escalation: Escalation,
    pub(super) progress: Progress,
    /// The session and the length of the output before the attempt.
    start: (Session, usize),
    /// When the next request first asked for a worker.
    pub(super) waiting_since: Option<Instant>,
    /// The reply that ends the wait is not to be sent.
    is_muted: bool,
    closed: bool,
}

impl ClientBatch {
    pub fn new(session: Session) -> Box<Self> {
        Box::new(Self { session, ..Self::default() })
    }

    pub fn push(&mut self, request: Request) {
        self.requests.push_back(request);
    }

    /// The requests that have yet to run.
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The memory that the requests hold.
    pub fn bytes(&self) -> usize {
        self.requests.iter().map(Request::bytes).sum()
    }

    /// Whether any of the requests writes or publishes.
    pub fn writes_or_publishes(&self) -> bool {
        let mut calls = self.requests.iter().flat_map(Request::invocations);
        calls.any(|Invocation { command, .. }| {
            matches!(command.handler, Handler::Write(_) | Handler::Publish(_))
                || command.has_own_transaction()
                // It stores its estimate.
                || command.name == "pfcount"
        })
    }

    /// Whether any of the requests is a command that changes data.
    pub fn changes_data(&self) -> bool {
        let mut calls = self.requests.iter().flat_map(Request::invocations);
        calls.any(|call| matches!(call.command.handler, Handler::Write(_)))
    }

    pub fn blocked_command(&self) -> Option<&'static Command> {
        self.blocked.as_ref().map(|blocked| blocked.waiter.payload.invocation.command)
    }

    /// Whether the connection is to send the output and close.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Ends the wait of a client that is blocked.
    pub fn unblock(&mut self, ending: Ending) {
        self.blocked = None;
        match ending {
            Some(_) if self.is_muted => {}
            Some(reply) => self.output.extend(reply),
            None => self.close(),
        }
    }

    fn close(&mut self) {
        self.closed = true;
        self.requests.clear();
    }

    /// Whether the attempt has requests of this batch left to run.
    pub(super) fn can_go_on(&self) -> bool {
        self.progress.requests < self.span
            && !self.progress.closes
            && self.progress.waiter.is_none()
    }

    /// Notes what [`Self::rewind`] is to go back to.
    pub(super) fn begin_attempts(&mut self) {
        self.start = (self.session.clone(), self.output.len());
    }

    /// The text of an EVAL that is about to run alone as a write. It is given only once.
    pub(super) fn take_slow_script_to_store(&mut self) -> Option<Bytes> {
        let Escalation { write: true, alone: true, has_stored_script: false, .. } = self.escalation
        else {
            return None;
        };
        let Some(Request::Call(call)) = self.requests.front() else { return None };
        self.escalation.has_stored_script = true;
        call.words.get(1).filter(|_| matches!(call.command.name, "eval" | "eval_ro")).cloned()
    }

    /// The keys that the planned requests name or depend on. The database is a guess, as the requests
    /// may select another.
    pub(super) fn keys(&self) -> impl Iterator<Item = (Db, &Bytes)> {
        let requests = self.requests.range(..self.span);
        let has_exec = requests.clone().any(|request| matches!(request, Request::Exec(_)));
        let watched = self
            .session
            .watches()
            .take_while(move |_| has_exec)
            .map(|watch| (watch.db, &watch.name));
        let named = requests.flat_map(Request::invocations).flat_map(Invocation::keys);
        named.map(|key| (self.session.db, key)).chain(watched)
    }

    pub(super) fn waited(&self) -> Duration {
        self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn added_output(&self) -> usize {
        self.output.len() - self.start.1
    }

    /// Forgets the attempt.
    pub(super) fn rewind(&mut self) {
        if std::mem::take(&mut self.progress).requests > 0 {
            self.session.clone_from(&self.start.0);
        }
        self.output.truncate(self.start.1);
        self.events.clear();
    }

    /// The attempt may or may not have been committed, so nothing true can be said of it.
    pub(super) fn hang_up(&mut self) {
        self.rewind();
        self.progress.closes = true;
    }

    /// Makes the attempt final, and runs its effects.
    pub(super) fn settle(
        &mut self,
        context: Context,
        listeners: &Listeners,
        waiters: &Arc<WaitQueues>,
    ) {
        let Progress { requests, escalation, effects, mut closes, waiter, is_muted, .. } =
            std::mem::take(&mut self.progress);
        listeners.report(&mut self.events);
        self.requests.drain(..requests);
        self.is_muted = is_muted;
        self.blocked = waiter.map(|waiter| Blocked { waiters: Arc::clone(waiters), waiter });
        if requests > 0 {
            self.escalation = Escalation::default();
            self.waiting_since = None;
        }
        self.escalation.write |= escalation.write;
        self.escalation.alone |= escalation.alone;
        self.escalation.leaves_writers |= escalation.leaves_writers;

        let first = effects.first().map_or(self.output.len(), |(offset, _)| *offset);
        let (tail, mut copied) = (self.output.drain(first..).collect::<Vec<u8>>(), 0);
        for (offset, invocation) in effects {
            self.output
                .extend_from_slice(&tail[std::mem::replace(&mut copied, offset - first)..copied]);
            let reply =
                match invocation.run_without_data(&mut self.session, context, &mut self.events) {
                    Ok(reply) => Some(reply),
                    Err(Error::Reply(text)) => Some(Reply::Error(text)),
                    Err(Error::HangUp | Error::Block(_) | Error::Txn(_)) => None,
                };
            closes |= reply.is_none() || self.session.is_leaving;
            // A subscriber is told of its subscriptions even while replies are off.
            if let Some(reply) =
                reply.filter(|reply| !is_muted || matches!(reply, Reply::Pushes(_)))
            {
                reply.encode(self.session.protocol, &mut self.output);
            }
            listeners.report(&mut self.events);
        }
        self.output.extend_from_slice(&tail[copied..]);
        if closes {
            self.close();
        }
    }
}
