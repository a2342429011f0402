//! Runs one unit and encodes its reply.

use bytes::Bytes;
use rutile_commands::{
    Call, Error, Handler, Host, Invocation, Session, Unit, count_refusal, note_control,
};
use rutile_resp::Reply;
use rutile_store::Error::NotCached;
use rutile_types::{Events, Txn};

use crate::slice::Progress;

/// Replies up to this size are within any `command-memory-limit`.
const SMALL_REPLY_BYTES: u64 = 1 << 20;

/// The parts of a slice that a unit changes.
pub struct Runner<'a> {
    pub session: &'a mut Session,
    pub output: &'a mut Vec<u8>,
    pub progress: &'a mut Progress,
    pub host: &'a dyn Host,
    /// Nothing blocks inside a transaction.
    pub in_exec: bool,
    /// Of the unit's replies so far.
    pub weight: u64,
}

impl Runner<'_> {
    /// After an error the session is as it was, and the caller undoes the rest.
    pub fn run(&mut self, txn: &mut Txn, unit: &Unit) -> rutile_types::Result<()> {
        let result = match unit {
            Unit::Call(invocation) => match self.call(txn, invocation) {
                Ok(Some(_)) if invocation.runs_script() && self.host.rolls_back() => {
                    txn.roll_back();
                    txn.keep_expiries()
                }
                result => result.map(drop),
            },
            Unit::Exec(invocations) => {
                let before = self.session.clone();
                self.exec(txn, invocations).inspect_err(|_| *self.session = before)
            }
            _ => {
                self.run_without_data(unit, &mut txn.events);
                Ok(())
            }
        };
        // WAIT does not wait inside a transaction or a script.
        self.session.delay = None;
        result
    }

    pub fn run_without_data(&mut self, unit: &Unit, events: &mut Events) {
        match unit {
            Unit::Call(invocation) if self.put_off(invocation) => {}
            Unit::Call(invocation) => {
                let result = invocation.run_without_data(self.session, self.host, events);
                if let Err(error) = self.answer(invocation, result) {
                    self.fail(unit, &error.to_string(), events);
                }
            }
            Unit::Exec(_) => self.fail(unit, "EXEC needs a transaction", events),
            Unit::Reply(reply) => self.send(reply),
            Unit::Abandon(reply) => {
                self.session.unwatch();
                self.send(reply);
            }
            Unit::Close(reply) => {
                reply.iter().for_each(|reply| self.send(reply));
                self.progress.closes = true;
            }
        }
    }

    /// Answers a unit that has changed nothing with an error.
    pub fn fail(&mut self, unit: &Unit, message: &str, events: &mut Events) {
        if matches!(unit, Unit::Exec(_)) {
            self.session.unwatch();
        }
        let text = Bytes::from(format!("ERR {message}"));
        let command = if let Unit::Call(call) = unit { Some(call.command) } else { None };
        count_refusal(&mut events.tally, command, &text);
        self.send(&Reply::Error(text));
    }

    fn send(&mut self, reply: &Reply) {
        if !self.session.is_muted() {
            reply.encode(self.session.protocol, self.output);
        }
    }

    /// Returns whether the command is one that runs after the commit.
    fn put_off(&mut self, invocation: &Invocation) -> bool {
        let is_effect = matches!(invocation.command.handler, Handler::Effect(_));
        if is_effect {
            self.progress.effects.push((self.output.len(), invocation.clone()));
        }
        is_effect
    }

    /// Returns the error that the command answered with, if it did.
    fn call(
        &mut self,
        txn: &mut Txn,
        invocation: &Invocation,
    ) -> rutile_types::Result<Option<Bytes>> {
        if self.put_off(invocation) {
            return Ok(None);
        }
        let result = invocation.run(&mut Call { txn, session: self.session, host: self.host });
        self.weight += result.as_ref().map_or(0, Reply::weight);
        if self.weight > SMALL_REPLY_BYTES && self.weight > self.host.command_memory_limit() {
            return Err(rutile_types::TOO_MUCH_MEMORY);
        }
        self.answer(invocation, result)
    }

    fn answer(
        &mut self,
        invocation: &Invocation,
        result: rutile_commands::Result<Reply>,
    ) -> rutile_types::Result<Option<Bytes>> {
        match result {
            Ok(reply) => match invocation.command.sequel {
                Some(command) => {
                    let effect = Invocation { command, ..invocation.clone() };
                    self.progress.effects.push((self.output.len(), effect));
                }
                None => self.send(&reply),
            },
            Err(Error::Reply(text)) => {
                self.send(&Reply::Error(text.clone()));
                return Ok(Some(text));
            }
            Err(Error::Block(wait)) if self.in_exec => self.send(&wait.instead),
            Err(Error::Block(wait)) => self.progress.blocks = Some((invocation.clone(), *wait)),
            Err(Error::HangUp) => self.progress.closes = true,
            Err(Error::Txn(error)) => return Err(error),
        }
        Ok(None)
    }

    fn exec(&mut self, txn: &mut Txn, invocations: &[Invocation]) -> rutile_types::Result<()> {
        let held = self.session.watches_hold(txn)?;
        self.session.unwatch();
        for invocation in invocations {
            if let Some(cause) = invocation.replica_refusal(txn, self.host)? {
                let text = [b"EXECABORT Transaction discarded because of: ", &cause[..]].concat();
                self.send(&Reply::Error(text.into()));
                return Ok(());
            }
        }
        if !held {
            self.send(&Reply::NullArray);
            return Ok(());
        }
        let start = (self.session.clone(), self.output.len(), self.progress.effects.len());
        let rolls_back = self.host.rolls_back();
        if !self.session.is_muted() {
            Reply::encode_array_header(invocations.len(), self.output);
        }
        note_control("MULTI", self.session, self.host, &mut txn.events.tally);
        for (index, invocation) in invocations.iter().enumerate() {
            txn.charge(1)?;
            match self.call(txn, invocation) {
                Ok(Some(cause)) if rolls_back => {
                    txn.roll_back();
                    txn.keep_expiries()?;
                    *self.session = start.0;
                    self.output.truncate(start.1);
                    self.progress.effects.truncate(start.2);
                    let text = [
                        b"EXECABORT Transaction rolled back because a command failed: ",
                        &cause[..],
                    ];
                    let text = text.concat();
                    count_refusal(&mut txn.events.tally, None, &text);
                    self.send(&Reply::Error(text.into()));
                    return Ok(());
                }
                Ok(_) => {}
                Err(rutile_types::Error::Store(NotCached)) if txn.is_deferring() => {
                    self.probe(txn, &invocations[index + 1..]);
                    return Err(NotCached.into());
                }
                Err(error) => return Err(error),
            }
        }
        note_control("EXEC", self.session, self.host, &mut txn.events.tally);
        Ok(())
    }

    /// Runs the rest of a transaction that will start over anyway, to learn what else it reads.
    fn probe(&mut self, txn: &mut Txn, invocations: &[Invocation]) {
        txn.roll_back();
        for invocation in invocations {
            match self.call(txn, invocation) {
                Ok(_) => txn.mark(),
                Err(rutile_types::Error::Store(NotCached)) => txn.roll_back(),
                Err(_) => return,
            }
        }
    }
}
