//! What all connections share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rutile_commands::executor::{Executor, ExecutorStats, WaitQueues};
use rutile_commands::{AnyServer, Context, SharedCommandState};
use rutile_data::Layout;
use rutile_data::change_log::ChangeLog;
use rutile_data::keyspace::RecentCounts;
use rutile_data::membership::Membership;
use rutile_kv::{Clock, Store};
use rutile_kv_embedded::{DiskStats, Embedded};
use tokio::sync::{Notify, watch};

use crate::Config;
use crate::backend::Backend;
use crate::client::{ClientRegistry, Pause};
use crate::config::store_wide::StoredOptions;
use crate::observe::acl_log;
use crate::observe::diagnostics::Diagnostics;
use crate::observe::hot_keys::HotKeys;
use crate::observe::notes::Monitors;
use crate::observe::statistics::Statistics;
use crate::pubsub::Broker;
use crate::tracking::Trackers;

/// The running server: its state, and the ways to the data.
#[derive(Clone)]
pub struct Services {
    pub state: Arc<State>,
    pub executor: Arc<Executor>,
    pub store: Arc<dyn Store>,
    pub layout: Layout,
}

impl Services {
    pub fn change_log(&self) -> ChangeLog<'_> {
        ChangeLog::new(&*self.store, self.layout)
    }
}

/// What commands need of a server, with no sockets, workers or jobs. For fuzzing.
pub fn detached(config: Config) -> anyhow::Result<(Arc<SharedCommandState>, Box<AnyServer>)> {
    let (backend, _) = Backend::open(&config, &Clock::system())?;
    let state = State::new(config, Clock::system(), &backend);
    Ok((state.shared.clone(), Box::new(state)))
}

#[derive(Default)]
pub struct ServerCounters {
    /// Clients' sockets that are open, which `maxclients` limits.
    pub connected: Arc<AtomicU64>,
    pub last_client_id: AtomicU64,
    pub accepted: AtomicU64,
    pub rejected: AtomicU64,
    pub dropped_for_input: AtomicU64,
    pub dropped_for_output: AtomicU64,
    /// Subscribers that may have missed a message from another front end.
    pub dropped_for_gaps: AtomicU64,
    pub incoming_peer_connections: Arc<AtomicU64>,
    /// How many peers this front end has finished its first attempt to connect to, successfully or
    /// not.
    pub peers_tried: AtomicU64,
    pub wake_ups: AtomicU64,
    pub sweeper_backlog_ms: AtomicU64,
    /// The process's memory when it began to serve.
    pub startup_bytes: AtomicU64,
    /// Of the last RDB or append-only file that this front end has loaded.
    pub loaded_keys: AtomicU64,
    pub loaded_expired_keys: AtomicU64,
}

pub struct State {
    pub config: RwLock<Config>,
    pub stored_options: StoredOptions,
    pub clock: Clock,
    pub started: Instant,
    /// Tells this run of the server from any other.
    pub run_id: String,
    pub counters: ServerCounters,
    pub key_counts: RecentCounts,
    pub evictor: crate::jobs::evictor::Evictor,
    pub statistics: Statistics,
    pub rates: crate::observe::rates::Rates,
    pub clients: ClientRegistry,
    pub shared: Arc<SharedCommandState>,
    pub acl_log: acl_log::Log,
    pub trackers: Trackers,
    pub users: crate::client::users::UserCacheState,
    pub tls: RwLock<crate::net::tls::Contexts>,
    pub diagnostics: Diagnostics,
    pub monitors: Monitors,
    pub hot_keys: HotKeys,
    pub pause: Pause,
    /// A pause of this front end alone, which CLIENT UNPAUSE does not end. It holds writes back while
    /// SHUTDOWN saves, so that the snapshot has them all, and all commands during DEBUG SLEEP.
    pub own_pause: Pause,
    /// Set by DEBUG SET-ACTIVE-EXPIRE.
    pub is_sweeper_paused: AtomicBool,
    pub broker: Broker,
    pub waiters: Arc<WaitQueues>,
    pub executor_stats: Arc<ExecutorStats>,
    /// On TiKV, the live front ends, unless the last attempt to read them failed.
    pub membership: watch::Sender<Option<Membership>>,
    /// Asks for the membership to be read again now.
    pub membership_is_stale: Notify,
    pub peers: crate::cluster::requests::Peers,
    pub topology: crate::topology::Topology,
    pub keyring: crate::replication::Keyring,
    pub master: crate::master::Master,
    pub on_tikv: bool,
    pub gc: crate::cluster::gc::Collector,
    pub tikv_counters: Option<rutile_kv_tikv::Counters>,
    pub backups: crate::backup::Status,
    pub transfers: crate::transfer::Transfers,
    /// Weak, so that the store closes with the executor.
    pub embedded: Weak<Embedded>,
    stopping: watch::Sender<bool>,
}

impl State {
    pub fn new(config: Config, clock: Clock, backend: &Backend) -> Self {
        Self {
            stored_options: StoredOptions::new(&config),
            shared: Arc::new(SharedCommandState::new(config.settings(), &backend.store())),
            config: RwLock::new(config),
            clock,
            started: Instant::now(),
            run_id: random_id(),
            counters: ServerCounters::default(),
            key_counts: RecentCounts::default(),
            evictor: Default::default(),
            statistics: Statistics::default(),
            rates: Default::default(),
            clients: ClientRegistry::default(),
            acl_log: Default::default(),
            trackers: Trackers::default(),
            users: Default::default(),
            tls: RwLock::default(),
            own_pause: Pause::default(),
            peers: Default::default(),
            topology: Default::default(),
            keyring: Default::default(),
            master: Default::default(),
            diagnostics: Diagnostics::default(),
            monitors: Monitors::default(),
            hot_keys: HotKeys::default(),
            pause: Pause::default(),
            is_sweeper_paused: AtomicBool::new(false),
            broker: Broker::default(),
            waiters: Arc::default(),
            executor_stats: Arc::default(),
            membership: watch::Sender::new(None),
            membership_is_stale: Notify::new(),
            on_tikv: matches!(backend, Backend::Tikv(_)),
            gc: Default::default(),
            tikv_counters: match backend {
                Backend::Embedded(_) => None,
                Backend::Tikv(store) => Some(store.counters()),
            },
            backups: Default::default(),
            transfers: Default::default(),
            embedded: match backend {
                Backend::Embedded(store) => Arc::downgrade(store),
                Backend::Tikv(_) => Weak::new(),
            },
            stopping: watch::Sender::new(false),
        }
    }

    /// Runs commands outside the executor.
    pub fn with_context<T>(&self, work: impl FnOnce(Context) -> T) -> T {
        self.shared.with_context(self, work)
    }

    /// Whether the database's background jobs are this server's to run.
    pub fn runs_jobs(&self) -> bool {
        !self.on_tikv || self.membership.borrow().as_ref().is_some_and(Membership::runs_jobs)
    }

    /// The live front ends, this one included.
    pub fn front_ends(&self) -> usize {
        1 + self.membership.borrow().as_ref().map_or(0, |membership| membership.others.len())
    }

    pub fn has_other_front_ends(&self) -> bool {
        self.on_tikv
            && self
                .membership
                .borrow()
                .as_ref()
                .is_none_or(|membership| !membership.others.is_empty())
    }

    /// `None` on TiKV.
    pub fn disk_stats(&self) -> Option<DiskStats> {
        self.embedded.upgrade().map(|store| store.disk_stats())
    }

    /// Starts a compaction or a GC round, whether or not one is due.
    pub fn reclaim_space(&self) {
        match self.embedded.upgrade() {
            Some(store) => store.reclaim_space(),
            None => self.gc.request_round(),
        }
    }

    /// Waits, and returns whether the server is still running.
    pub async fn sleep_unless_stopping(&self, time: Duration) -> bool {
        tokio::time::timeout(time, self.stopping()).await.is_err()
    }

    pub fn stop(&self) {
        self.stopping.send_replace(true);
        self.shared.scripting.stop();
    }

    pub fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    /// Completes once the server is stopping.
    pub async fn stopping(&self) {
        // The sender is ours, so this cannot fail.
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }
}

/// Adds one to a counter until it is dropped.
pub struct Counted {
    counter: Arc<AtomicU64>,
    /// The count before this one.
    pub others: u64,
}

impl Counted {
    pub fn new(counter: &Arc<AtomicU64>) -> Self {
        Self { counter: counter.clone(), others: counter.fetch_add(1, Ordering::Relaxed) }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.counter.fetch_sub(1, Ordering::Relaxed);
    }
}

pub fn read(counter: &AtomicU64) -> u64 {
    counter.load(Ordering::Relaxed)
}

/// 40 hexadecimal digits, as Redis has for a run or a replication stream.
pub fn random_id() -> String {
    data_encoding::HEXLOWER.encode(&rand::random::<[u8; 20]>())
}
