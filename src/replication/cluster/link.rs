//! The connection to one shard's master: a snapshot if one is needed, and then the stream.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use rutile_commands::scripting::libraries::Policy;
use rutile_data::Txn;
use rutile_data::replication::{Phase, Position, ReplicationState};
use rutile_data::shards::{Shard, SlotSet};
use rutile_data::transfer::{ShardSnapshot, TransferError};

use super::command::ShardCommand;
use super::{TICK, Target, count_keys, discovery, store_libraries};
use crate::replication::apply::{self, Transaction};
use crate::replication::fence::Fence;
use crate::replication::session::{self, Master};
use crate::replication::{Halt, MAX_RETRY_PAUSE, RETRY_PAUSE, Result};

struct Link<'a> {
    fence: &'a Fence<'a>,
    target: &'a Target,
}

/// Connects again and again until it is ended. Returns the cause if the following has to stop.
pub fn follow(fence: &Fence, target: &Target) -> Option<String> {
    let (link, mut snapshot_pause) = (Link { fence, target }, RETRY_PAUSE);
    while !fence.is_ended() {
        fence.has_cost_snapshot.set(false);
        let Err(halt) = link.run();
        let is_stuck = matches!(halt, Halt::Stuck(_));
        let (Halt::Lost(cause) | Halt::Stuck(cause)) = halt;
        if fence.is_lost() || fence.is_ended() && !is_stuck {
            break;
        }
        let error = cause.clone();
        let is_news = link.write(move |_, shard| {
            shard.phase = Phase::Connecting;
            shard.needs_full_sync |= is_stuck;
            Ok(std::mem::replace(&mut shard.error, error.clone()) != error)
        });
        match is_news {
            Ok(_) if is_stuck => return Some(cause),
            Ok(true) => {
                let Target { host, port, .. } = target;
                tracing::warn!("cannot follow {host}:{port}, and will keep trying: {cause}");
            }
            Ok(false) | Err(_) => {}
        }
        let is_wasted = fence.has_cost_snapshot.get();
        let retry_at = Instant::now() + if is_wasted { snapshot_pause } else { RETRY_PAUSE };
        snapshot_pause =
            if is_wasted { (snapshot_pause * 2).min(MAX_RETRY_PAUSE) } else { RETRY_PAUSE };
        while Instant::now() < retry_at && !fence.is_ended() {
            std::thread::sleep(TICK);
        }
    }
    None
}

fn replaced() -> Halt {
    Halt::Lost("the shard has another master".into())
}

impl Link<'_> {
    fn state(&self) -> Result<(ReplicationState, Shard)> {
        let replication = self.fence.read(|_, replication| Ok(replication))?;
        let mut shards = replication.cluster.iter().flat_map(|cluster| &cluster.shards);
        let shard = shards.find(|shard| self.target.is(shard)).cloned().ok_or_else(replaced)?;
        Ok((replication, shard))
    }

    /// Commits `work` together with its changes to the shard, unless that has another master by now.
    fn write<T: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut Txn, &mut Shard) -> rutile_data::Result<T> + Send + 'static,
    ) -> Result<T> {
        let target = self.target.clone();
        let value = self.fence.write(move |txn, replication| {
            let mut shards = replication.cluster.iter_mut().flat_map(|cluster| &mut cluster.shards);
            let value = shards.find(|shard| target.is(shard)).map(|shard| work(txn, shard));
            replication.sum_up_shards();
            value.transpose()
        })?;
        value.ok_or_else(replaced)
    }

    fn run(&self) -> Result<Infallible> {
        let (fence, Target { node_id, host, port, .. }) = (self.fence, self.target);
        let (replication, shard) = self.state()?;
        let master = &mut session::connect(fence, &replication, (host, *port))?;
        // A node that has become a replica would send another shard's data.
        let view = discovery::view(master, host)?;
        if view.own_id != *node_id || !view.masters.iter().any(|it| it.id == *node_id) {
            return Err(Halt::Lost("it is no longer the shard's master".into()));
        }
        session::introduce(master, fence.services)?;
        let mut position = shard.position.clone();
        if session::psync(master, fence, &mut position, shard.needs_full_sync)? {
            self.load(master, &position, shard.has_snapshot())?;
        }
        let offset = position.offset;
        self.write(move |txn, shard| {
            shard.phase = Phase::Streaming;
            shard.position.clone_from(&position);
            shard.heard_at = txn.now_ms();
            shard.error.clear();
            Ok(())
        })?;
        tracing::info!("following the shard at {host}:{port} from offset {offset}");
        let applied = Cell::new(offset);
        session::stream(master, fence, offset, ShardCommand::admit, |batch, committed| {
            self.apply(batch, &applied, committed)
        })
    }

    /// A shard's first snapshot goes straight to its place. A later one is loaded beside the shard's
    /// keys, and replaces them only once it is whole.
    fn load(&self, master: &mut Master, position: &Position, has_snapshot: bool) -> Result<()> {
        let incoming = self.write(move |txn, shard| {
            (shard.phase, shard.heard_at, shard.read_bytes) = (Phase::Syncing, txn.now_ms(), 0);
            shard.error.clear();
            match has_snapshot {
                true => shard.open_incoming(txn).map(Some),
                // An earlier attempt may have left keys.
                false => shard.flush(txn).map(|()| None),
            }
        })?;
        while !has_snapshot
            && self.write(|txn, shard| shard.step(txn).map(|()| shard.has_steps()))?
        {}

        let is_remote = self.fence.services.state.on_tikv;
        let snapshot = session::receive_snapshot(
            master,
            |_| Ok(()),
            |file| {
                let snapshot = ShardSnapshot::load(file, is_remote, |batch| {
                    let stored = apply::check_room(self.fence).and_then(|()| {
                        self.write(move |txn, shard| {
                            batch.store(txn, |txn, slot| {
                                incoming.map_or_else(|| shard.place(txn, slot), Ok)
                            })
                        })
                    });
                    stored.map_err(|(Halt::Lost(it) | Halt::Stuck(it))| {
                        TransferError::Interrupted(it)
                    })?
                });
                Ok(snapshot?)
            },
        )?;
        if has_snapshot {
            self.check_size(position, snapshot.keys)?;
        }
        let ShardSnapshot { keys, slots, libraries } = snapshot;
        self.switch(position.clone(), has_snapshot.then_some(slots), libraries)?;
        tracing::info!("loaded {keys} keys from {}:{}", self.target.host, self.target.port);
        Ok(())
    }

    /// A master that has restarted without its data must not wipe the only copy of that.
    fn check_size(&self, position: &Position, keys: u64) -> Result<()> {
        let (replication, shard) = self.state()?;
        if replication.may_replace || shard.position.replication_id == position.replication_id {
            return Ok(());
        }
        let held = count_keys(self.fence, shard.count_shown())?;
        match keys.saturating_mul(2) < held {
            true => Err(session::keep_data(&format!(
                "it has a new history and {keys} keys, where this copy of the shard has {held}"
            ))),
            false => Ok(()),
        }
    }

    /// Stores the position of a snapshot that has been loaded. If that was beside the shard's keys,
    /// `incoming` has its slots.
    fn switch(
        &self,
        position: Position,
        incoming: Option<SlotSet>,
        libraries: Vec<bytes::Bytes>,
    ) -> Result<()> {
        let state = self.fence.services.state.clone();
        let switched = self.write(move |txn, shard| {
            if !libraries.is_empty()
                && let refusal @ Err(_) =
                    store_libraries(txn, &state, libraries.clone(), Policy::Replace)?
            {
                return Ok(refusal);
            }
            incoming.as_ref().map(|slots| shard.switch_to_incoming(txn, slots)).transpose()?;
            shard.position.clone_from(&position);
            shard.needs_full_sync = false;
            Ok(Ok(()))
        })?;
        switched.map_err(Halt::Stuck)
    }

    /// The master hears of an offset only once the steps that its commands have called for are done.
    fn apply(
        &self,
        transactions: Vec<Transaction<ShardCommand>>,
        acknowledged: &Cell<u64>,
        committed: &mut dyn FnMut(u64) -> io::Result<()>,
    ) -> Result<()> {
        let (transactions, mut done, mut has_steps) = (Arc::new(transactions), 0, false);
        while done < transactions.len() || has_steps {
            apply::check_room(self.fence)?;
            if self.fence.is_ended() {
                return Err(Halt::Lost("the connection is no longer needed".into()));
            }
            let (transactions, state) = (transactions.clone(), self.fence.services.state.clone());
            let (count, failure, offset);
            ((count, failure), offset, has_steps) = self.write(move |txn, shard| {
                let mut position = shard.position.clone();
                let outcome = match shard.has_steps() {
                    true => shard.step(txn).map(|()| (0, None))?,
                    false => state.with_context(|context| {
                        apply::run_some(txn, context, &mut position, shard, &transactions[done..])
                    })?,
                };
                (shard.position.offset, shard.heard_at) = (position.offset, txn.now_ms());
                Ok((outcome, position.offset, shard.has_steps()))
            })?;
            done += count;
            if let Some(cause) = failure {
                return Err(Halt::Stuck(format!("after offset {offset}: {cause}")));
            }
            if !has_steps {
                acknowledged.set(offset);
            }
            committed(acknowledged.get())?;
        }
        Ok(())
    }
}
