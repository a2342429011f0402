//! What commands know of the server that runs them.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use rutile_data::keyspace::Share;
use rutile_data::stream::{IdempotenceLimits, NodeLimits};
use rutile_data::{MemoryAccounts, MemoryLimits};
use rutile_kv::Store;

use crate::acl::Access;
use crate::limit::DataLimit;
use crate::scripting::{Limits, Scripting};
use crate::{BloomDefaults, Error};

/// The options that data commands obey.
#[derive(Clone, Copy)]
pub struct CommandSettings {
    pub databases: u32,
    /// Whether an EXEC in which a command fails is undone.
    pub rolls_back: bool,
    /// The longest that a client may make a string.
    pub max_bulk_bytes: usize,
    /// The length beyond which a sparse HyperLogLog turns dense.
    pub hll_sparse_max_bytes: usize,
    /// What a new Bloom filter gets where its command is silent.
    pub bloom: BloomDefaults,
    /// The size of the nodes in which approximate trimming removes a stream's entries.
    pub stream_nodes: NodeLimits,
    /// What a new stream remembers of idempotent producers.
    pub stream_idempotence: IdempotenceLimits,
    /// The memory that one request may hold, which also bounds the size of its reply.
    pub memory: MemoryLimits,
    pub scripts: Limits,
    pub replica: ReplicaOptions,
    /// Writes are refused while fewer replicas than this are keeping up.
    pub min_replicas: u64,
    /// With `cluster-enabled`, the slots for which this front end answers the commands that clients
    /// send to every master.
    pub share: Option<Share>,
}

/// How the database behaves while it follows a master.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaOptions {
    /// Whether clients may read while the connection to the master is down.
    pub serves_stale_data: bool,
    /// A Sentinel promotes the replica with the lowest priority, and never one with 0.
    pub priority: u32,
    /// Whether a Sentinel tells its clients of this replica.
    pub is_announced: bool,
    /// A master that is silent for this long counts as lost.
    pub timeout: Duration,
}

/// What the commands of all of a front end's connections share.
pub struct SharedCommandState {
    pub settings: ArcSwap<CommandSettings>,
    pub access: Access,
    pub scripting: Scripting,
    pub memory: Arc<MemoryAccounts>,
    pub limit: DataLimit,
    /// Only commands that take this many nanoseconds leave a note for the slow log and monitors.
    pub noted_from_nanos: AtomicU64,
    /// How many replicas are keeping up, through any front end.
    pub good_replicas: AtomicU64,
    /// Whether the database followed a master a moment ago. Only a transaction knows for certain.
    pub was_replica: AtomicBool,
    /// Weak, so that the store closes with the executor.
    store: Weak<dyn Store>,
}

/// The server, which this crate only hands on to the commands that the server itself defines.
pub type AnyServer = dyn Any + Send + Sync;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub settings: &'a CommandSettings,
    pub shared: &'a SharedCommandState,
    pub server: &'a AnyServer,
}

impl Context<'_> {
    /// Whether commands that write are to be refused under `min-replicas-to-write`.
    pub fn lacks_replicas(&self) -> bool {
        let least = self.settings.min_replicas;
        least > 0 && self.shared.good_replicas.load(Relaxed) < least
    }

    /// The error for such a command. A follower takes no writes anyway, and says that.
    pub(crate) fn lacks_replicas_error(&self) -> Error {
        if self.shared.was_replica.load(Relaxed) { Error::READ_ONLY } else { Error::NO_REPLICAS }
    }
}

impl SharedCommandState {
    pub fn new(settings: CommandSettings, store: &Arc<dyn Store>) -> Self {
        Self {
            settings: ArcSwap::from_pointee(settings),
            access: Access::default(),
            scripting: Scripting::default(),
            memory: Arc::default(),
            limit: DataLimit::default(),
            noted_from_nanos: AtomicU64::default(),
            good_replicas: AtomicU64::default(),
            was_replica: AtomicBool::default(),
            store: Arc::downgrade(store),
        }
    }

    /// Runs `work` under the settings of this moment.
    pub fn with_context<T>(&self, server: &AnyServer, work: impl FnOnce(Context) -> T) -> T {
        work(Context { settings: &self.settings.load(), shared: self, server })
    }

    /// Whether commands that add data are to be refused.
    pub fn is_full(&self) -> bool {
        self.limit.is_exceeded() || self.is_disk_full()
    }

    /// The error for a command that is refused for that reason.
    pub fn full_error(&self) -> Error {
        if self.is_disk_full() { Error::FULL } else { Error::OVER_LIMIT }
    }

    fn is_disk_full(&self) -> bool {
        self.store.upgrade().is_some_and(|store| store.is_full())
    }
}
