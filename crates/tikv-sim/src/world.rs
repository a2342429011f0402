//! The state that the servers and a test's controls share.
//!
//! `chaos` may be held while taking `cluster`. No other two of the locks are ever held together.

use std::net::SocketAddr;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use crate::cluster::Cluster;
use crate::config::Config;
use crate::network::{Chaos, Meter, Script};

/// Whether a node answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// Its connections are closed, and new ones are closed at once.
    Down,
    /// It keeps its connections, and serves their calls only when it is up again.
    Frozen,
}

/// Ids count from one.
#[derive(Clone, Copy)]
pub enum NodeId {
    Pd(u64),
    Store(u64),
}

/// A member of PD or a store, as the network sees it.
pub struct Node {
    pub address: SocketAddr,
    health: watch::Sender<Health>,
    /// Apart from `health`, so that even the briefest crash closes connections.
    pub crashed: Notify,
}

impl Node {
    fn new(address: SocketAddr) -> Self {
        Self { address, health: watch::Sender::new(Health::Up), crashed: Notify::new() }
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    pub fn set_health(&self, health: Health) {
        self.health.send_replace(health);
        if health == Health::Down {
            self.crashed.notify_waiters();
        }
    }

    pub async fn is_up_once_thawed(&self) -> bool {
        let mut health = self.health.subscribe();
        let thawed = health.wait_for(|health| *health != Health::Frozen).await;
        thawed.is_ok_and(|health| *health == Health::Up)
    }
}

pub struct World {
    pub pd: Vec<Node>,
    pub stores: Vec<Node>,
    pub cluster: Mutex<Cluster>,
    pub script: Mutex<Script>,
    pub chaos: Mutex<Chaos>,
    pub meter: Mutex<Meter>,
    pub runtime: Handle,
}

impl World {
    pub fn new(
        config: &Config,
        pd: Vec<SocketAddr>,
        stores: Vec<SocketAddr>,
        runtime: Handle,
    ) -> Self {
        Self {
            pd: pd.into_iter().map(Node::new).collect(),
            stores: stores.into_iter().map(Node::new).collect(),
            cluster: Mutex::new(Cluster::new(config)),
            script: Mutex::new(Script { latency: config.latency, ..Default::default() }),
            chaos: Mutex::new(Chaos::new(config.seed, config.faults)),
            meter: Mutex::default(),
            runtime,
        }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        match id {
            NodeId::Pd(id) => &self.pd[id as usize - 1],
            NodeId::Store(id) => &self.stores[id as usize - 1],
        }
    }

    /// The cluster, once the elections that are due have ended.
    pub fn current(&self) -> MutexGuard<'_, Cluster> {
        let mut cluster = self.cluster.lock();
        cluster.end_due_elections();
        cluster
    }
}
