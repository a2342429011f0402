//! Runs one request and encodes its reply.

use bytes::Bytes;
use rutile_data::{Events, Txn};
use rutile_kv::Error::NotCached;
use rutile_resp::Reply;

use super::batch::Progress;
use crate::admission::replica_refusal;
use crate::{
    Call, Context, Error, Handler, Invocation, Request, Session, count_refusal, note_control,
};

/// The parts of a batch that a request changes.
pub struct Runner<'a> {
    pub session: &'a mut Session,
    pub output: &'a mut Vec<u8>,
    pub progress: &'a mut Progress,
    pub context: Context<'a>,
    /// Nothing blocks inside a transaction.
    pub in_exec: bool,
    /// The size of the request's replies so far.
    pub reply_bytes: u64,
}

impl Runner<'_> {
    /// After an error the caller undoes what the request has done.
    pub fn run(&mut self, txn: &mut Txn, request: &Request) -> rutile_data::Result<()> {
        let result = match request {
            Request::Call(invocation) => match self.call(txn, invocation) {
                Ok(Some(_)) if invocation.runs_script() && self.context.settings.rolls_back => {
                    txn.roll_back();
                    txn.delete_expired_again()
                }
                result => result.map(drop),
            },
            Request::Exec(invocations) => {
                self.session.in_exec = true;
                let result = self.exec(txn, invocations);
                self.session.in_exec = false;
                result
            }
            _ => {
                self.run_without_data(request, &mut txn.events);
                Ok(())
            }
        };
        // WAIT does not wait inside a transaction or a script.
        (self.session.delay, self.session.awaited_replicas) = (None, None);
        result
    }

    pub fn run_without_data(&mut self, request: &Request, events: &mut Events) {
        match request {
            Request::Call(invocation) if self.put_off_if_effect(invocation) => {}
            Request::Call(invocation) => {
                let result = invocation.run_without_data(self.session, self.context, events);
                if let Err(error) = self.answer(invocation, result) {
                    self.fail(request, &error.to_string(), events);
                }
            }
            Request::Exec(_) => self.fail(request, "EXEC needs a transaction", events),
            Request::Reply(reply) => self.append_reply(reply),
            Request::Abandon(reply) => {
                self.session.unwatch();
                self.append_reply(reply);
            }
            Request::Close(reply) => {
                reply.iter().for_each(|reply| self.append_reply(reply));
                self.progress.closes = true;
            }
        }
    }

    /// Answers a request that has changed nothing with an error.
    pub fn fail(&mut self, request: &Request, message: &str, events: &mut Events) {
        if matches!(request, Request::Exec(_)) {
            self.session.unwatch();
        }
        let text = Bytes::from(format!("ERR {message}"));
        let command = if let Request::Call(call) = request { Some(call.command) } else { None };
        count_refusal(&mut events.stats, command, &text);
        self.append_reply(&Reply::Error(text));
    }

    fn append_reply(&mut self, reply: &Reply) {
        if !self.session.is_muted() {
            reply.encode(self.session.protocol, self.output);
        }
    }

    /// Returns whether the command is one that runs after the commit.
    fn put_off_if_effect(&mut self, invocation: &Invocation) -> bool {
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
    ) -> rutile_data::Result<Option<Bytes>> {
        if self.put_off_if_effect(invocation) {
            return Ok(None);
        }
        let result =
            invocation.run(&mut Call { txn, session: self.session, context: self.context });
        self.reply_bytes += result.as_ref().map_or(0, Reply::weight);
        if self.reply_bytes > self.context.settings.memory.each_bytes {
            return Err(rutile_data::TOO_MUCH_MEMORY);
        }
        self.answer(invocation, result)
    }

    fn answer(
        &mut self,
        invocation: &Invocation,
        result: crate::Result<Reply>,
    ) -> rutile_data::Result<Option<Bytes>> {
        match result {
            Ok(reply) => match invocation.command.sequel {
                Some(command) => {
                    let effect = Invocation { command, ..invocation.clone() };
                    self.progress.effects.push((self.output.len(), effect));
                }
                None => self.append_reply(&reply),
            },
            Err(Error::Reply(text)) => {
                self.append_reply(&Reply::Error(text.clone()));
                return Ok(Some(text));
            }
            Err(Error::Block(wait)) if self.in_exec => self.append_reply(&wait.instead),
            Err(Error::Block(wait)) => self.progress.blocks = Some((invocation.clone(), *wait)),
            Err(Error::HangUp) => self.progress.closes = true,
            Err(Error::Txn(error)) => return Err(error),
        }
        Ok(None)
    }

    fn exec(&mut self, txn: &mut Txn, invocations: &[Invocation]) -> rutile_data::Result<()> {
        let held = self.session.watches_hold(txn)?;
        self.session.unwatch();
        for invocation in invocations {
            if let Some(cause) = replica_refusal(invocation.command, txn, self.context.settings)? {
                let text = [b"EXECABORT Transaction discarded because of: ", &cause[..]].concat();
                self.append_reply(&Reply::Error(text.into()));
                return Ok(());
            }
        }
        if !held {
            self.append_reply(&Reply::NullArray);
            return Ok(());
        }
        let start = (self.session.clone(), self.output.len(), self.progress.effects.len());
        let rolls_back = self.context.settings.rolls_back;
        if !self.session.is_muted() {
            Reply::encode_array_header(invocations.len(), self.output);
        }
        note_control("MULTI", self.session, self.context, &mut txn.events.stats);
        for (index, invocation) in invocations.iter().enumerate() {
            txn.charge(1)?;
            match self.call(txn, invocation) {
                Ok(Some(cause)) if rolls_back => {
                    txn.roll_back();
                    txn.delete_expired_again()?;
                    *self.session = start.0;
                    self.output.truncate(start.1);
                    self.progress.effects.truncate(start.2);
                    let text = [
                        b"EXECABORT Transaction rolled back because a command failed: ",
                        &cause[..],
                    ];
                    let text = text.concat();
                    count_refusal(&mut txn.events.stats, None, &text);
                    self.append_reply(&Reply::Error(text.into()));
                    return Ok(());
                }
                Ok(_) => {}
                Err(rutile_data::Error::Store(NotCached)) if txn.is_deferring() => {
                    self.probe(txn, &invocations[index + 1..]);
                    return Err(NotCached.into());
                }
                Err(error) => return Err(error),
            }
        }
        note_control("EXEC", self.session, self.context, &mut txn.events.stats);
        Ok(())
    }

    /// Runs the rest of a transaction that will start over anyway, to learn what else it reads.
    fn probe(&mut self, txn: &mut Txn, invocations: &[Invocation]) {
        txn.roll_back();
        for invocation in invocations {
            match self.call(txn, invocation) {
                Ok(_) => txn.savepoint(),
                Err(rutile_data::Error::Store(NotCached)) => txn.roll_back(),
                Err(_) => return,
            }
        }
    }
}
