//! What all connections share, which is also the server as commands see it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_commands::acl::Access;
use rutile_commands::diagnostics::{Buckets, Diagnostics};
use rutile_commands::scripting::{Limits, Scripting};
use rutile_commands::{Error, Host, InfoSection};
use rutile_executor::Waiters;
use rutile_resp::Reply;
use rutile_store::embedded::{Embedded, Fsync};
use rutile_store::{Clock, Store};
use rutile_types::roster::Roster;
use rutile_types::stream::NodeLimits;
use rutile_types::trimming::Threshold;
use rutile_types::{Class, Events, Txn};
use tokio::sync::{Notify, watch};

use crate::backend::Backend;
use crate::broker::Broker;
use crate::clients::{Pause, Register};
use crate::config::database::StoredOptions;
use crate::statistics::Statistics;
use crate::trimmer::Situation;
use crate::watching::Monitors;
use crate::{Config, ConfigError, info};

#[derive(Default)]
pub struct Counters {
    /// Clients' sockets that are open, which `maxclients` limits.
    pub connected: Arc<AtomicU64>,
    pub last_client_id: AtomicU64,
    pub accepted: AtomicU64,
    pub rejected: AtomicU64,
    pub dropped_for_input: AtomicU64,
    pub dropped_for_output: AtomicU64,
    /// Subscribers that may have missed a message from another front end.
    pub dropped_for_gaps: AtomicU64,
    pub incoming_links: Arc<AtomicU64>,
    /// Front ends that have been reached, or not, at the first attempt.
    pub tried_links: AtomicU64,
    pub wake_ups: AtomicU64,
    pub sweeper_backlog_ms: AtomicU64,
    pub commands_per_second: AtomicU64,
}

pub struct State {
    pub config: RwLock<Config>,
    pub stored_options: StoredOptions,
    pub clock: Clock,
    pub started: Instant,
    /// Tells this run of the server from any other.
    pub run_id: [u8; 20],
    pub counters: Counters,
    pub statistics: Statistics,
    pub clients: Register,
    pub access: Access,
    /// Of the shelves, when `access` was read from them.
    pub users_revision: tokio::sync::Mutex<Option<u64>>,
    pub diagnostics: Diagnostics,
    pub monitors: Monitors,
    pub pause: Pause,
    pub broker: Broker,
    pub waiters: Arc<Waiters>,
    pub executor: Arc<rutile_executor::Stats>,
    /// On TiKV, the live front ends, unless the last attempt to read them failed.
    pub roster: watch::Sender<Option<Roster>>,
    /// Asks for the roster to be read again now.
    pub roster_is_stale: Notify,
    pub on_tikv: bool,
    pub dock: crate::transfer::Dock,
    scripting: Scripting,
    /// Weak, so that the store closes with the executor.
    embedded: Weak<Embedded>,
    stopping: watch::Sender<bool>,
}

impl State {
    pub fn new(config: Config, clock: Clock, backend: &Backend) -> Self {
        Self {
            stored_options: StoredOptions::new(&config),
            config: RwLock::new(config),
            clock,
            started: Instant::now(),
            run_id: rand::random(),
            counters: Counters::default(),
            statistics: Statistics::default(),
            clients: Register::default(),
            access: Access::default(),
            users_revision: None.into(),
            diagnostics: Diagnostics::default(),
            monitors: Monitors::default(),
            pause: Pause::default(),
            broker: Broker::default(),
            waiters: Arc::default(),
            executor: Arc::default(),
            roster: watch::Sender::new(None),
            roster_is_stale: Notify::new(),
            on_tikv: matches!(backend, Backend::Tikv(_)),
            dock: Default::default(),
            scripting: Scripting::default(),
            embedded: match backend {
                Backend::Embedded(store) => Arc::downgrade(store),
                Backend::Tikv(_) => Weak::new(),
            },
            stopping: watch::Sender::new(false),
        }
    }

    /// Whether the database's background jobs are this server's to run.
    pub fn runs_jobs(&self) -> bool {
        !self.on_tikv || self.roster.borrow().as_ref().is_some_and(Roster::runs_jobs)
    }

    pub fn has_other_front_ends(&self) -> bool {
        self.on_tikv && self.roster.borrow().as_ref().is_none_or(|roster| !roster.others.is_empty())
    }

    /// The embedded store's bytes in tables, and those that are free on its disk.
    pub fn disk_space(&self) -> Option<(u64, u64)> {
        self.embedded.upgrade().map(|store| store.space())
    }

    /// Waits, and returns whether the server is still running.
    pub async fn pause(&self, time: Duration) -> bool {
        tokio::time::timeout(time, self.stopping()).await.is_err()
    }

    pub fn stop(&self) {
        self.stopping.send_replace(true);
        self.scripting.stop();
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

/// The server as commands see it, with no sockets, lanes or jobs. For fuzzing.
pub fn detached_host(config: Config) -> anyhow::Result<impl Host> {
    let (backend, _) = Backend::open(&config, &Clock::system())?;
    Ok(State::new(config, Clock::system(), &backend))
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

impl Host for State {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn databases(&self) -> u32 {
        self.config.read().databases
    }

    fn rolls_back(&self) -> bool {
        self.config.read().transaction_rollback
    }

    fn hll_sparse_max_bytes(&self) -> usize {
        self.config.read().hll_sparse_max_bytes as usize
    }

    fn stream_nodes(&self) -> NodeLimits {
        self.config.read().stream_nodes
    }

    fn is_full(&self) -> bool {
        self.embedded.upgrade().is_some_and(|store| store.is_full())
    }

    fn syncs_every_write(&self) -> bool {
        self.on_tikv || self.config.read().fsync == Fsync::Always
    }

    fn resident_bytes(&self) -> u64 {
        rutile_types::resident_bytes()
    }

    fn command_memory_limit(&self) -> u64 {
        self.config.read().command_memory_bytes
    }

    fn wanted_events(&self, txn: &mut Txn) -> rutile_types::Result<Class> {
        self.stored_options.keyspace_events(txn)
    }

    fn report(&self, events: &Events) {
        self.statistics.count_tally(&events.tally);
        events.tally.notes().iter().for_each(|note| self.take_note(note));
        if !events.messages().is_empty() {
            self.publish(events.messages());
        }
    }

    fn report_commit(&self, time: Duration) {
        self.note_commit(time);
    }

    fn diagnostics(&self) -> &Diagnostics {
        &self.diagnostics
    }

    fn command_latencies(&self) -> Vec<(&'static str, Buckets)> {
        self.statistics.latencies()
    }

    fn rewrite_options(&self) -> rutile_commands::Result<()> {
        // Locked for writing, so that two rewrites take turns.
        self.config.write().rewrite().map_err(|error| Error::other(format_args!("{error:#}")))
    }

    fn reset_statistics(&self) {
        self.statistics.reset();
        let Counters {
            accepted,
            rejected,
            dropped_for_input,
            dropped_for_output,
            dropped_for_gaps,
            ..
        } = &self.counters;
        for counter in [accepted, rejected, dropped_for_input, dropped_for_output, dropped_for_gaps]
        {
            counter.store(0, Ordering::Relaxed);
        }
    }

    fn info(&self) -> Vec<InfoSection> {
        info::sections(self)
    }

    fn options(&self) -> Vec<(String, String)> {
        self.config.read().values()
    }

    fn set_options(&self, changes: &[[Bytes; 2]]) -> rutile_commands::Result<()> {
        let mut config = self.config.write();
        let changed = config.changed(changes).map_err(refusal)?;
        self.stored_options.log_changes(&changed, changes);
        *config = changed.with(&config.database);
        if let Some(store) = self.embedded.upgrade() {
            store.set_fsync(config.fsync);
        }
        drop(config);
        self.choose_notes();
        Ok(())
    }

    fn database_option_names(&self) -> Vec<&'static str> {
        StoredOptions::names()
    }

    fn options_with_stored(&self, txn: &mut Txn) -> rutile_commands::Result<Vec<(String, String)>> {
        let database = self.stored_options.current(txn)?;
        Ok(self.config.read().with(&database).values())
    }

    fn store_options(&self, txn: &mut Txn, changes: &[[Bytes; 2]]) -> rutile_commands::Result<()> {
        let changed = self.config.read().changed(changes).map_err(refusal)?;
        Ok(StoredOptions::store(txn, &changed, changes)?)
    }

    fn forget_options(&self, txn: &mut Txn, names: &[&str]) -> rutile_commands::Result<u64> {
        Ok(StoredOptions::forget(txn, names)?)
    }

    fn trim_threshold(&self, txn: &mut Txn) -> rutile_commands::Result<Option<Threshold>> {
        Ok(self.stored_options.current(txn)?.trimming.threshold())
    }

    fn trimming_info(&self, txn: &mut Txn) -> rutile_commands::Result<InfoSection> {
        Ok(Situation::read(self, txn)?.info())
    }

    fn unblock(&self, client: u64, reply: &Reply) -> bool {
        self.waiters.unblock(client, reply)
    }

    fn scripting(&self) -> &Scripting {
        &self.scripting
    }

    fn script_limits(&self) -> Limits {
        self.config.read().script_limits()
    }

    fn shut_down(&self) {
        self.stop();
    }
}

/// CONFIG SET's error for the option at fault.
fn refusal((name, error): (&Bytes, ConfigError)) -> Error {
    match error {
        ConfigError::Unknown(_) => {
            Error::quoting("Unknown option or number of arguments for CONFIG SET - '", name, "'")
        }
        ConfigError::Invalid { reason, .. } | ConfigError::Other(reason) => Error::quoting(
            "CONFIG SET failed (possibly related to argument '",
            name,
            &format!("') - {reason}"),
        ),
    }
}
