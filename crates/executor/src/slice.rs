//! A connection's waiting units, its session and its output, which travel to a lane and back.
//!
//! A connection has one slice, so its pipeline stays in order. What an attempt does to a slice is
//! provisional until the slice comes back and is settled.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_commands::{Command, Error, Handler, Host, Invocation, Session, Unit, Wait};
use rutile_resp::Reply;
use rutile_types::{Db, Events, KeyId, Layout, Txn};

use crate::waiters::{Blocked, Ending, Probe, Waiter, Waiters};

/// What an earlier attempt has shown the next unit to need.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Escalation {
    pub write: bool,
    /// It is slow, so it gets a lane to itself.
    pub alone: bool,
}

pub enum Route {
    /// On the connection's own task, with no data.
    Here,
    Read,
    Write,
}

/// What the current attempt has done.
#[derive(Default)]
pub struct Progress {
    pub units: usize,
    /// What the unit after those needs.
    pub escalation: Escalation,
    /// Commands to run after the commit, and where in the output their replies go.
    pub effects: Vec<(usize, Invocation)>,
    pub closes: bool,
    /// The last unit's reply, if it is still to come, is not to be sent.
    is_muted: bool,
    /// The last unit found nothing to pop, and is to wait.
    pub blocks: Option<(Invocation, Wait)>,
    /// Its place in line.
    pub(crate) waiter: Option<Arc<Waiter>>,
}

impl Progress {
    pub fn end_unit(&mut self, session: &mut Session) {
        self.units += 1;
        self.is_muted = session.is_muted();
        session.end_unit();
    }
}

pub type JobFn = Box<dyn FnMut(&mut Txn) -> rutile_types::Result<()> + Send>;

/// Background work, which takes the place of units.
pub struct Job {
    pub run: JobFn,
    /// Keys whose blocked clients are to be served afterwards.
    pub serves: Vec<KeyId>,
    /// Records that no other writer may change from before it starts.
    pub holds: Vec<rutile_store::Key>,
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct Slice {
    /// Encoded replies. The connection takes them off between calls to the executor.
    pub output: Vec<u8>,
    /// Asked before anything is popped for this client while it is blocked.
    pub probe: Option<Probe>,
    /// While this is set the client is waiting for data, and nothing more of its may run.
    pub blocked: Option<Blocked>,
    pub session: Session,
    /// Its thread serves only connections that mostly write, so it may run groups.
    pub may_wait_for_disk: bool,
    /// What the attempt has to report. It is lent to the transaction while the slice runs.
    pub(crate) events: Events,
    pub(crate) units: VecDeque<Unit>,
    pub(crate) job: Option<Job>,
    /// How many units the planned route may run.
    pub(crate) span: usize,
    pub(crate) escalation: Escalation,
    pub(crate) progress: Progress,
    /// The session and the length of the output before the attempt.
    start: (Session, usize),
    /// When the next unit first asked for a lane.
    pub(crate) waiting_since: Option<Instant>,
    /// The reply that ends the wait is not to be sent.
    is_muted: bool,
    closed: bool,
}

pub fn needs_data(unit: &Unit) -> bool {
    match unit {
        Unit::Call(call) => matches!(call.command.handler, Handler::Read(_) | Handler::Write(_)),
        other => matches!(other, Unit::Exec(_)),
    }
}

impl Slice {
    pub fn new(session: Session) -> Box<Self> {
        Box::new(Self { session, ..Self::default() })
    }

    pub fn push(&mut self, unit: Unit) {
        self.units.push_back(unit);
    }

    /// The units that have yet to run.
    pub fn len(&self) -> usize {
        self.units.len()
    }

    pub fn is_empty(&self) -> bool {
        self.units.is_empty()
    }

    /// The memory that the units hold.
    pub fn bytes(&self) -> usize {
        self.units.iter().map(Unit::bytes).sum()
    }

    /// Whether any of the units writes or publishes.
    pub fn has_writes(&self) -> bool {
        let mut calls = self.units.iter().flat_map(Unit::invocations);
        calls.any(|Invocation { command, .. }| {
            matches!(command.handler, Handler::Write(_) | Handler::Publish(_)) || command.commits()
        })
    }

    /// Whether any of the units is a command that changes data.
    pub fn changes_data(&self) -> bool {
        let mut calls = self.units.iter().flat_map(Unit::invocations);
        calls.any(|call| matches!(call.command.handler, Handler::Write(_)))
    }

    pub fn blocked_command(&self) -> Option<&'static Command> {
        self.blocked.as_ref().map(|blocked| blocked.waiter.invocation.command)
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
        self.units.clear();
    }

    /// Whether the attempt has units of this slice left to run.
    pub(crate) fn can_go_on(&self) -> bool {
        self.progress.units < self.span && !self.progress.closes && self.progress.waiter.is_none()
    }

    pub(crate) fn is_unescalated(&self) -> bool {
        self.escalation == Escalation::default()
    }

    /// Chooses how many units run next, and where.
    pub(crate) fn plan(&mut self) -> Route {
        let (mut reads, mut writes, mut walks) = (false, self.escalation.write, false);
        self.span = 0;
        for unit in &self.units {
            let is_write = |call: &Invocation| matches!(call.command.handler, Handler::Write(_));
            let (unit_writes, alone) =
                (unit.invocations().iter().any(is_write), unit.stands_alone());
            // A read of a whole keyspace would make a writing group conflict with every other.
            let unit_walks = matches!(unit, Unit::Call(call)
                if matches!(call.command.handler, Handler::Read(_)) && call.command.keys.is_empty());
            if self.span > 0 && (alone || ((walks || unit_walks) && (writes || unit_writes))) {
                break;
            }
            (reads, writes, walks) =
                (reads || needs_data(unit), writes || unit_writes, walks || unit_walks);
            self.span += 1;
            if self.escalation.alone || alone {
                break;
            }
        }
        self.start = (self.session.clone(), self.output.len());
        match (reads, writes) {
            (_, true) => Route::Write,
            (true, false) => Route::Read,
            (false, false) => Route::Here,
        }
    }

    /// The keys that the planned units name or depend on. The database is a guess, as the units
    /// may select another.
    pub(crate) fn keys(&self) -> impl Iterator<Item = (Db, &Bytes)> {
        let units = self.units.range(..self.span);
        let has_exec = units.clone().any(|unit| matches!(unit, Unit::Exec(_)));
        let watched = self
            .session
            .watches()
            .take_while(move |_| has_exec)
            .map(|watch| (watch.db, &watch.name));
        let named = units.flat_map(Unit::invocations).flat_map(Invocation::keys);
        named.map(|key| (self.session.db, key)).chain(watched)
    }

    pub(crate) fn key_ids(&self, layout: &Layout) -> Vec<KeyId> {
        self.keys().map(|(_, key)| layout.key_id(key)).collect()
    }

    pub(crate) fn waited(&self) -> Duration {
        self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn added_output(&self) -> usize {
        self.output.len() - self.start.1
    }

    /// Forgets the attempt.
    pub(crate) fn rewind(&mut self) {
        if std::mem::take(&mut self.progress).units > 0 {
            self.session.clone_from(&self.start.0);
        }
        self.output.truncate(self.start.1);
        self.events.clear();
    }

    /// Sends the attempt's messages and counts its work, once it is durable.
    pub(crate) fn report(&mut self, host: &dyn Host) {
        host.report(&self.events);
        self.events.clear();
    }

    /// The attempt may or may not have been committed, so nothing true can be said of it.
    pub(crate) fn hang_up(&mut self) {
        self.rewind();
        self.progress.closes = true;
    }

    /// Makes the attempt final, and runs its effects.
    pub(crate) fn settle(&mut self, host: &dyn Host, waiters: &Arc<Waiters>) {
        let Progress { units, escalation, effects, mut closes, waiter, is_muted, .. } =
            std::mem::take(&mut self.progress);
        self.report(host);
        self.units.drain(..units);
        self.is_muted = is_muted;
        self.blocked = waiter.map(|waiter| Blocked { waiters: Arc::clone(waiters), waiter });
        if units > 0 {
            self.escalation = Escalation::default();
            self.waiting_since = None;
        }
        self.escalation.write |= escalation.write;
        self.escalation.alone |= escalation.alone;

        let first = effects.first().map_or(self.output.len(), |(offset, _)| *offset);
        let (tail, mut copied) = (self.output.drain(first..).collect::<Vec<u8>>(), 0);
        for (offset, invocation) in effects {
            self.output
                .extend_from_slice(&tail[std::mem::replace(&mut copied, offset - first)..copied]);
            let reply = match invocation.run_without_data(&mut self.session, host, &mut self.events)
            {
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
            self.report(host);
        }
        self.output.extend_from_slice(&tail[copied..]);
        if closes {
            self.close();
        }
    }
}
