//! A server under test beside a real Redis: each command goes to both, and is judged at once.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::check::{Case, Check};
use super::events::Listeners;
use super::families::{FAMILIES, Family};
use super::history::{History, shortened};
use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::{Client, Command, words};
use crate::support::reply::Reply;
use crate::support::{redis, text};

const MOST_REPLY_LINES_SHOWN: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    Alice,
    Bob,
    /// Compares all data, and so must not disturb the others' databases or transactions.
    Auditor,
}

impl Who {
    fn name(self) -> &'static str {
        ["alice", "bob", "auditor"][self as usize]
    }
}

#[derive(Clone)]
pub struct Call {
    pub command: Command,
    pub check: Check,
}

impl Call {
    pub fn exact(line: &str) -> Call {
        Call { command: words(line), check: Check::EXACT }
    }

    /// The command, between the witness and the follow-up that its check asks for.
    pub fn escorted(command: Command, check: Check) -> Vec<Call> {
        let key = command.get(1).cloned().unwrap_or_default();
        let before = check.witness.map(|make| Call { command: make(&key), check: Check::WITNESS });
        let after = check.follow_up.map(|make| Call { command: make(&key), check: Check::EXACT });
        [before, Some(Call { command, check }), after].into_iter().flatten().collect()
    }
}

/// One client's two connections.
struct Link {
    subject: Client,
    reference: Client,
    /// What EXEC's reply will answer.
    queued: Vec<Call>,
    previous_reply: Reply,
}

pub struct Pair {
    pub backend: Backend,
    pub families: &'static [Family],
    pub has_modules: bool,
    links: Vec<Link>,
    listeners: Option<Listeners>,
    pub subject: Box<dyn Deployment>,
    reference: Box<dyn Deployment>,
    pub history: History,
}

impl Pair {
    /// `options` are for the server under test alone.
    pub fn start(backend: Backend, options: &[String]) -> Result<Pair> {
        Pair::launch(backend, FAMILIES, [options, &[]])
    }

    /// For `families` that Redis has only with its modules.
    pub fn with_modules(backend: Backend, families: &'static [Family]) -> Result<Pair> {
        let modules = redis::module_options();
        let options = if backend == Backend::Redis { &modules[..] } else { &[] };
        Pair::launch(backend, families, [options, &modules])
    }

    fn launch(
        backend: Backend,
        families: &'static [Family],
        [subject_options, reference_options]: [&[String]; 2],
    ) -> Result<Pair> {
        let subject = backend.start(Time::System, subject_options)?;
        let reference = Backend::Redis.start(Time::System, reference_options)?;
        let mut pair = Pair {
            backend,
            families,
            has_modules: !reference_options.is_empty(),
            links: Vec::new(),
            listeners: None,
            subject,
            reference,
            history: History::default(),
        };
        pair.reconnect()?;
        Ok(pair)
    }

    /// Compares keyspace events as well, after each pipeline.
    pub fn with_events(mut self) -> Result<Pair> {
        self.listen().map(|()| self)
    }

    fn listen(&mut self) -> Result<()> {
        self.listeners = Some(Listeners::start([&*self.subject, &*self.reference])?);
        Ok(())
    }

    fn reconnect(&mut self) -> Result<()> {
        if self.listeners.is_some() {
            self.listen()?;
        }
        let link = |who: Who| {
            Ok(Link {
                subject: self.subject.connect(who as usize)?,
                reference: self.reference.connect(who as usize)?,
                queued: Vec::new(),
                previous_reply: Reply::Null,
            })
        };
        self.links =
            [Who::Alice, Who::Bob, Who::Auditor].into_iter().map(link).collect::<Result<_>>()?;
        Ok(())
    }

    /// Redis keeps running, so anything that the restart changes shows as a difference.
    pub fn restart_subject(&mut self) -> Result<()> {
        self.history.restarted();
        self.links.clear();
        self.subject.restart(&[])?;
        self.reconnect()
    }

    /// Sends the calls as one pipeline, and returns Redis's reply to the last.
    pub fn send(&mut self, who: Who, calls: &[Call]) -> Result<Reply> {
        let link = &mut self.links[who as usize];
        let commands: Vec<_> = calls.iter().map(|call| call.command.clone()).collect();
        link.subject.send(&commands)?;
        let replies =
            link.reference.pipeline(&commands).context("Redis has failed").inspect_err(|_| {
                commands.iter().for_each(|command| self.history.sent(who.name(), command));
            });
        for (call, expected) in calls.iter().zip(replies?) {
            if who != Who::Auditor {
                self.history.sent(who.name(), &call.command);
            }
            let actual = link.subject.read()?;
            link.judge(call, expected, &actual)?;
        }
        self.listeners.iter_mut().try_for_each(Listeners::compare)?;
        Ok(link.previous_reply.clone())
    }

    /// Walks both servers' cursors to the end, putting each cursor at `command[cursor_at]`.
    /// What they found must be the same set of entries, each `width` strings long.
    pub fn walk(
        &mut self,
        who: Who,
        command: &Command,
        cursor_at: usize,
        width: usize,
    ) -> Result<()> {
        if who != Who::Auditor {
            self.history.sent(who.name(), command);
        }
        let with_cursor = |cursor: &[u8]| {
            let mut command = command.clone();
            command[cursor_at] = cursor.to_vec();
            Ok(command)
        };
        let entries = |client: &mut Client| -> Result<Reply> {
            Ok(match client.walk(with_cursor, |_, _| Ok(()))? {
                Reply::Array(found) => {
                    let distinct: BTreeSet<_> = found.chunks(width).collect();
                    Reply::Array(distinct.into_iter().flatten().cloned().collect())
                }
                error => error,
            })
        };
        let link = &mut self.links[who as usize];
        let (expected, actual) = (entries(&mut link.reference)?, entries(&mut link.subject)?);
        let call = Call { command: command.clone(), check: Check::EXACT };
        judge(&call, &expected, &actual, &Reply::Null)
    }
}

impl Link {
    fn judge(&mut self, call: &Call, expected: Reply, actual: &Reply) -> Result<()> {
        let is = |name: &str| call.command[0].eq_ignore_ascii_case(name.as_bytes());
        match (&expected, actual) {
            (Reply::Array(all_expected), Reply::Array(all_actual))
                if is("EXEC") && all_expected.len() == all_actual.len() =>
            {
                assert_eq!(self.queued.len(), all_expected.len(), "lost track of the queue");
                let mut witness = &Reply::Null;
                for ((call, expected), actual) in
                    self.queued.iter().zip(all_expected).zip(all_actual)
                {
                    judge(call, expected, actual, witness).map_err(|e| e.context("inside EXEC"))?;
                    witness = expected;
                }
            }
            _ => judge(call, &expected, actual, &self.previous_reply)?,
        }
        if expected.is_status("QUEUED") {
            self.queued.push(call.clone());
        } else if is("MULTI") && expected.is_status("OK") {
            self.queued.clear();
        }
        self.previous_reply = expected;
        Ok(())
    }
}

fn judge(call: &Call, expected: &Reply, actual: &Reply, witness: &Reply) -> Result<()> {
    if call.check.passes(&Case { command: &call.command, expected, actual, witness }) {
        return Ok(());
    }
    let (expected, actual) = (text::lines(expected), text::lines(actual));
    let agreed = expected.iter().zip(&actual).take_while(|(a, b)| a == b).count();
    let show = |lines: &[String]| {
        let shown = lines.iter().skip(agreed.saturating_sub(2)).take(MOST_REPLY_LINES_SHOWN);
        shown.map(|line| format!("\n{line}")).collect::<String>()
    };
    bail!(
        "the replies differ\n> {}\n# Redis ({} lines):{}\n# under test ({} lines):{}",
        shortened(&text::command(&call.command)),
        expected.len(),
        show(&expected),
        actual.len(),
        show(&actual),
    )
}
