//! A fencing token: the right of one connection to the master to change the data.
//!
//! It is a random number in the stored replication state, which every transaction checks.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rutile_data::Txn;
use rutile_data::replication::{Phase, ReplicationState};
use rutile_data::shards::ShardId;
use tokio::runtime::Handle;

use super::{Halt, Result};
use crate::state::Services;

pub struct Fence<'a> {
    pub services: &'a Services,
    pub fencing_token: u64,
    is_lost: Cell<bool>,
    /// The master has begun to make a snapshot for this connection, which has not paid off yet.
    pub has_cost_snapshot: Cell<bool>,
    /// The connections to a cluster's shards share a token. All their commits rewrite the replication
    /// state, so they take turns, and do not conflict.
    turn: Arc<Mutex<()>>,
    /// For a connection to a shard: which one, and a flag that ends the connection.
    shard: Option<(ShardId, Arc<AtomicBool>)>,
}

/// The replication state, if `fencing_token` is still its fencing token.
pub fn held(txn: &mut Txn, fencing_token: u64) -> rutile_data::Result<Option<ReplicationState>> {
    Ok(ReplicationState::current(txn)?
        .filter(|replication| replication.fencing_token == fencing_token))
}

impl<'a> Fence<'a> {
    /// Stores a new fencing token, which shuts out any earlier connection. Returns `None` if there
    /// is no master to follow.
    pub fn take(services: &'a Services) -> Result<Option<(Self, ReplicationState)>> {
        let fencing_token = rand::random_range(1..u64::MAX);
        let taking = services.executor.write(Vec::new(), move |txn| {
            let replication = ReplicationState::current(txn)?
                .filter(|replication| replication.phase != Phase::Stopped);
            let replication = replication.map(|replication| ReplicationState {
                fencing_token,
                phase: Phase::Connecting,
                ..replication
            });
            replication
                .as_ref()
                .map(|replication| replication.save(txn))
                .transpose()
                .map(|_| replication)
        });
        let replication = Handle::current().block_on(taking).map_err(Halt::Lost)?;
        Ok(replication.map(|replication| {
            (
                Self {
                    services,
                    fencing_token,
                    is_lost: Cell::new(false),
                    has_cost_snapshot: Cell::new(false),
                    turn: Arc::default(),
                    shard: None,
                },
                replication,
            )
        }))
    }

    /// The same token, for a connection to one shard of a cluster.
    pub fn for_shard(&self, id: ShardId, is_ended: Arc<AtomicBool>) -> Self {
        Self {
            services: self.services,
            fencing_token: self.fencing_token,
            is_lost: Cell::new(false),
            has_cost_snapshot: Cell::new(false),
            turn: self.turn.clone(),
            shard: Some((id, is_ended)),
        }
    }

    /// Whether the connection should be closed, though its token may still be good.
    pub fn is_ended(&self) -> bool {
        self.services.state.is_stopping()
            || self.shard.as_ref().is_some_and(|(_, is_ended)| is_ended.load(Relaxed))
    }

    /// Stores how much of the master's snapshot has been read.
    pub fn note_progress(&self, received: u64) -> Result<()> {
        let id = self.shard.as_ref().map(|(id, _)| *id);
        self.change(move |replication, now| {
            let mut shards = replication.cluster.iter_mut().flat_map(|it| &mut it.shards);
            let (read_bytes, heard_at) = match shards.find(|shard| Some(shard.id) == id) {
                Some(shard) => (&mut shard.read_bytes, &mut shard.heard_at),
                None => (&mut replication.read_bytes, &mut replication.heard_at),
            };
            if std::mem::replace(read_bytes, received) != received {
                *heard_at = now;
            }
            if id.is_some() {
                replication.sum_up_shards();
            }
        })
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.get()
    }

    pub fn check(&self) -> Result<()> {
        self.read(|_, _| Ok(()))
    }

    /// Runs `work` on a snapshot, with a copy of the replication state.
    pub fn read<T: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut Txn, ReplicationState) -> rutile_data::Result<T> + Send + 'static,
    ) -> Result<T> {
        let fencing_token = self.fencing_token;
        self.wait(self.services.executor.read(move |txn| {
            held(txn, fencing_token)?.map(|replication| work(txn, replication)).transpose()
        }))
    }

    /// Commits `work` together with its changes to the replication state, and returns once that is
    /// durable.
    pub fn write<T: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut Txn, &mut ReplicationState) -> rutile_data::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (fencing_token, _turn) = (self.fencing_token, self.turn.lock());
        self.wait(self.services.executor.write(Vec::new(), move |txn| {
            let Some(mut replication) = held(txn, fencing_token)? else { return Ok(None) };
            let value = work(txn, &mut replication)?;
            replication.save(txn).map(|()| Some(value))
        }))
    }

    /// `change` is also given the time.
    pub fn change(
        &self,
        change: impl Fn(&mut ReplicationState, u64) + Send + 'static,
    ) -> Result<()> {
        self.write(move |txn, replication| {
            change(replication, txn.now_ms());
            Ok(())
        })
    }

    fn wait<T>(
        &self,
        job: impl Future<Output = std::result::Result<Option<T>, String>>,
    ) -> Result<T> {
        let value = Handle::current().block_on(job).map_err(Halt::Lost)?;
        self.is_lost.set(value.is_none());
        value.ok_or_else(|| Halt::Lost("the link has changed hands".into()))
    }
}
