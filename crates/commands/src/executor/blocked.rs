//! Serving blocked clients from inside a group, right after the request that gave their key data.
//!
//! The push and the pop are then one commit, and no later command can get in between.

use std::collections::VecDeque;
use std::sync::Arc;

use rutile_data::{Layout, NameHash, TOO_MUCH_MEMORY, Txn};
use rutile_engine::wait_queue::{self, Ending, QueueName, Waiter, WaiterChanges};
use rutile_kv::Error::{NotCached, Unavailable};
use rutile_resp::Reply;

use super::batch::ClientBatch;
use crate::{Awaited, Call, Command, Context, Error, Invocation, KeyState, Session, Wait};

pub type WaitQueues = wait_queue::WaitQueues<BlockedCommand>;

/// A command that has found nothing, and is to run again when there is something.
pub struct BlockedCommand {
    session: Session,
    pub(super) invocation: Invocation,
    pub(super) awaited: Awaited,
}

impl BlockedCommand {
    pub fn command(&self) -> &'static Command {
        self.invocation.command
    }

    /// Ends the wait with this reply.
    pub fn encode_ending(&self, reply: &Reply) -> Ending {
        let mut output = Vec::new();
        reply.encode(self.session.protocol, &mut output);
        Some(output)
    }

    /// Its reply, unless it has to go on waiting.
    fn run(&self, txn: &mut Txn, context: Context) -> rutile_data::Result<Ending> {
        let limits = context.settings.memory;
        let session = &mut self.session.clone();
        txn.limit_memory(&context.shared.memory, limits);
        let ran = self.invocation.run(&mut Call { txn, session, context });
        txn.set_budget(None);
        let reply = match ran {
            Ok(reply) if reply.weight() <= limits.each_bytes => reply,
            Ok(_) | Err(Error::Txn(rutile_data::Error::Stopped(_))) => {
                txn.roll_back();
                Reply::Error(format!("ERR {TOO_MUCH_MEMORY}").into())
            }
            Err(Error::Reply(text)) => Reply::Error(text),
            Err(Error::Block(_) | Error::HangUp) => return Ok(None),
            Err(Error::Txn(error)) => return Err(error),
        };
        Ok(self.encode_ending(&reply))
    }
}

/// A writing group's access to the wait queues.
pub struct Blocking<'a> {
    pub waiters: &'a WaitQueues,
    pub changes: &'a mut WaiterChanges<BlockedCommand>,
    pub context: Context<'a>,
    pub layout: &'a Layout,
}

impl Blocking<'_> {
    pub fn enqueue(
        &mut self,
        batch: &ClientBatch,
        (mut invocation, Wait { keys, awaited, timeout, .. }): (Invocation, Wait),
    ) -> Arc<Waiter<BlockedCommand>> {
        let session = batch.session.clone();
        awaited.pin(&mut invocation.words);
        let queues = keys.into_iter().map(|key| (self.layout.name_hash(&key), (session.db, key)));
        let wait = wait_queue::Wait {
            client: session.id,
            queues: queues.collect(),
            ends_with_its_key: awaited.ends_with_its_key(),
            timeout,
            disconnect_check: batch.disconnect_check.clone(),
            payload: BlockedCommand { session, invocation, awaited },
        };
        self.changes.enqueue(self.waiters, wait)
    }

    /// Serves the queues of `keys`, and of the keys that the transaction has given data since the
    /// last call. Serving can give further keys data, as BLMOVE does.
    pub fn serve(&mut self, txn: &mut Txn, keys: Vec<NameHash>) -> rutile_data::Result<()> {
        let mut to_serve: VecDeque<(NameHash, bool)> =
            keys.into_iter().map(|key| (key, false)).collect();
        loop {
            let ready_keys = txn.take_ready_keys();
            to_serve.extend(ready_keys.keys.into_iter().map(|key| (key, true)));
            if ready_keys.databases_changed {
                to_serve.extend(self.waiters.keys().into_iter().map(|key| (key, false)));
            }
            let Some((key, is_news)) = to_serve.pop_front() else { return Ok(()) };
            let queues =
                if self.waiters.is_occupied() { self.waiters.queue_names(key) } else { Vec::new() };
            // With several queues under one name hash, which of their keys got the data is not known.
            let mut is_drained = queues.len() == 1;
            for queue in &queues {
                is_drained &= match self.serve_queue(txn, key, queue) {
                    Err(error @ rutile_data::Error::Store(NotCached | Unavailable(_))) => {
                        return Err(error);
                    }
                    // The client that pushed is not to blame, nor are those who wait for other keys.
                    Err(error) => {
                        tracing::error!("cannot serve a blocked client: {error}");
                        txn.roll_back();
                        false
                    }
                    Ok(is_drained) => is_drained,
                };
            }
            if is_news && !is_drained {
                self.changes.ready_keys.push(key);
            }
        }
    }

    /// Returns whether the waiters have used the key's data up.
    fn serve_queue(
        &mut self,
        txn: &mut Txn,
        key: NameHash,
        queue: &QueueName,
    ) -> rutile_data::Result<bool> {
        txn.set_budget(None);
        txn.savepoint();
        let (mut state, mut last, mut has_popped) =
            (KeyState::of(txn, queue.0, &queue.1)?, 0, false);
        while let Some(waiter) = self.waiters.next_in_queue(key, queue, last, state.exists()) {
            last = waiter.order();
            if state.ends(txn, &waiter.payload.awaited)? {
                let pops = matches!(waiter.payload.awaited, Awaited::Elements(_));
                let run = |command: &BlockedCommand| command.run(txn, self.context);
                has_popped |= self.changes.serve(self.waiters, &waiter, run)? && pops;
                txn.savepoint();
                state = KeyState::of(txn, queue.0, &queue.1)?;
            }
        }
        Ok(has_popped && !state.exists())
    }
}
