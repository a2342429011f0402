//! Runs a script's commands in its caller's transaction.

use std::time::Duration;

use bytes::Bytes;
use rutile_data::Txn;
use rutile_resp::{Protocol, Reply};
use rutile_script::{Abort, Flags as ScriptFlags, Halt, Limits, Run, Server};

use crate::admission::{CommandSource, admit};
use crate::args::Args;
use crate::command::Flags;
use crate::{Call, Context, Error, Invocation, Result, Session, count_refusal, table};

/// Starting a script over to fetch a read along with others costs more than a round trip once it
/// has done this much work.
const MAX_REPEATED_WORK: u64 = 1000;

/// How a script or function is to run.
pub struct RunOptions<'a> {
    /// What it has declared, unless it is a script without a shebang.
    pub flags: Option<ScriptFlags>,
    /// It was called by one of the `_RO` commands.
    pub read_only: bool,
    /// The request, if it called a function.
    pub function_call: Option<Args<'a>>,
}

/// Runs a script or function, which can be killed meanwhile.
pub fn execute(
    call: &mut Call,
    RunOptions { flags, read_only, function_call }: RunOptions,
    work: impl FnOnce(Run) -> rutile_script::Result<Reply>,
) -> Result<Reply> {
    let has = |flag| flags.is_some_and(|flags| flags.contains(flag));
    let is_full = !has(ScriptFlags::ALLOW_OOM) && call.context.shared.is_full();
    if flags.is_some() && !has(ScriptFlags::NO_WRITES) {
        if read_only {
            return Err(Error::other(
                "Can not execute a script with write flag using *_ro command.",
            ));
        }
        if is_full {
            return Err(call.context.shared.full_error());
        }
        if lacks_replicas(call) {
            return Err(Error::NO_REPLICAS);
        }
    }
    // A script with a budget ends soon or starts over without one, where a kill cannot get lost.
    let (running, limits) = (&call.context.shared.scripting.running, call.context.settings.scripts);
    let entered = call.txn.budget_left().is_none().then(|| running.enter(function_call.as_ref()));
    let killed = entered.as_ref().map(|entered| entered.killed.clone());
    let read_only = read_only || has(ScriptFlags::NO_WRITES);
    let mut bridge = Bridge { read_only, is_full, ..Bridge::new(call) };
    let result = work(Run { server: &mut bridge, limits, killed });
    if matches!(result, Err(rutile_script::Error::Halted(Halt::Killed))) && running.is_stopping() {
        bridge.abort(rutile_data::Error::Stopped(
            "Script ended because the server is stopping. Its transaction was undone.",
        ));
    }
    bridge.finish(result)
}

/// Uses the interpreter for work in which no command runs.
pub fn prepare<T>(
    call: &mut Call,
    limits: Limits,
    work: impl FnOnce(Run) -> rutile_script::Result<T>,
) -> Result<T> {
    let mut bridge = Bridge::new(call);
    let result = work(Run { server: &mut bridge, limits, killed: None });
    bridge.finish(result)
}

struct Bridge<'a, 't> {
    txn: &'a mut Txn<'t>,
    context: Context<'a>,
    /// A copy, so that what the script selects does not outlive it.
    session: Session,
    read_only: bool,
    /// Commands that add data are refused. A script that has begun to write may finish.
    is_full: bool,
    /// It is judged once, so that no script is refused half way.
    lacks_replicas: bool,
    /// What TIME has answered.
    time: Option<Duration>,
    /// The transaction's work before the script, and whether it was deferring reads.
    start: (u64, bool),
    /// Why the script was aborted.
    failure: Option<rutile_data::Error>,
}

impl<'a, 't> Bridge<'a, 't> {
    fn new(call: &'a mut Call<'_, 't>) -> Self {
        let mut session = call.session.clone();
        session.in_script = true;
        Self {
            lacks_replicas: lacks_replicas(call),
            start: (call.txn.work(), call.txn.is_deferring()),
            txn: call.txn,
            context: call.context,
            session,
            read_only: true,
            is_full: false,
            time: None,
            failure: None,
        }
    }

    fn finish<T>(self, result: rutile_script::Result<T>) -> Result<T> {
        if self.start.1 && !self.txn.is_deferring() {
            self.txn.defer_reads(true);
        }
        match self.failure {
            Some(failure) => Err(Error::Txn(failure)),
            None => Ok(result?),
        }
    }

    fn abort(&mut self, failure: rutile_data::Error) -> Abort {
        self.failure.get_or_insert(failure);
        Abort
    }

    /// Checks that a script may run the command.
    fn admit(&mut self, words: Vec<Bytes>) -> Result<Invocation> {
        let command = table::resolve(&words)
            .map_err(|_| Error::fixed("ERR Unknown Redis command called from script"))?;
        let Self { read_only: is_read_only, is_full, lacks_replicas, .. } = *self;
        let sender = CommandSource::Script { is_read_only, is_full, lacks_replicas };
        let stats = &mut self.txn.events.stats;
        let admitted = admit(command, &words, sender, (&self.session, self.context), stats);
        if let Err(Error::Reply(text)) = &admitted {
            count_refusal(stats, Some(command), text);
        }
        admitted?;
        self.is_full &= !command.flags.contains(Flags::WRITE);
        Ok(Invocation { command, words })
    }

    /// Every command of every script and function passes through here.
    fn dispatch(&mut self, words: Vec<Bytes>) -> Result<Reply> {
        let invocation = self.admit(words)?;
        let Self { txn, context, session, .. } = self;
        if txn.work() - self.start.0 > MAX_REPEATED_WORK && !txn.has_deferred_reads() {
            txn.defer_reads(false);
        }
        txn.charge(1)?;
        // The executor fetches only the keys that the script has declared.
        if invocation.keys().nth(1).is_some() {
            txn.prefetch(session.db, invocation.keys().map(|key| &key[..]))?;
        }
        let reply = invocation.run(&mut Call { txn, session, context: *context })?;
        if invocation.command.name != "time" {
            return Ok(reply);
        }
        let now = *self.time.get_or_insert_with(|| txn.shared_time());
        Ok(Reply::array([now.as_secs().to_string(), now.subsec_micros().to_string()]))
    }
}

impl Server for Bridge<'_, '_> {
    fn call(&mut self, words: Vec<Bytes>, protocol: Protocol) -> std::result::Result<Reply, Abort> {
        self.session.protocol = protocol;
        match self.dispatch(words) {
            Ok(reply) => Ok(reply),
            Err(Error::Reply(text)) => Ok(Reply::Error(text)),
            Err(Error::Block(wait)) => Ok(wait.instead),
            Err(Error::Txn(failure)) => Err(self.abort(failure)),
            Err(Error::HangUp) => Err(Abort),
        }
    }

    fn permits(&mut self, words: Vec<Bytes>) -> Option<bool> {
        let command = table::resolve(&words).ok()?;
        Some(self.session.refusal(command, &words).is_none())
    }

    fn charge(&mut self, work: u64) -> std::result::Result<(), Abort> {
        self.txn.charge(work).map_err(|failure| self.abort(failure))
    }

    fn allowance(&self) -> u64 {
        self.txn.budget_left().unwrap_or(u64::MAX)
    }
}

/// A follower refuses writes anyway, and what a master has done is not questioned.
fn lacks_replicas(call: &Call) -> bool {
    call.context.lacks_replicas() && !call.txn.follows_master() && !call.txn.is_verbatim()
}
