//! Starting and stopping: puts the store, the executor, the sockets and the jobs together.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, ensure};
use rutile_commands::executor::{Executor, Parts as ExecutorParts};
use rutile_commands::scripting::STACK_BYTES;
use rutile_data::keyspace;
use rutile_kv::{Clock, Store};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::backend::{self, Backend};
use crate::client::{self, users};
use crate::cluster::{self, Lease, peers};
use crate::descriptors::Descriptors;
use crate::jobs::{evictor, purger, sweeper, trimmer};
use crate::net::listener::{self, ListeningSocket};
use crate::net::tls::{self, Contexts};
use crate::observe::{Observer, metrics, resident_bytes};
use crate::process::Supervision;
use crate::pubsub::Publisher;
use crate::state::{Services, State};
use crate::tracking::{self, Invalidator};
use crate::transfer::{first_load, saving};
use crate::{Config, backup, folder, master, replication};

/// How long a stop waits for clients to take their last replies.
const DRAIN_TIME: Duration = Duration::from_secs(10);
/// How long it then waits for running commands and the store, which can hang after a fault.
const CLOSE_TIME: Duration = Duration::from_secs(30);

/// A running server, with threads of its own. Dropping it finishes the commands under way, sends
/// their replies and closes the store; so drop it outside any async runtime.
pub struct Server {
    address: SocketAddr,
    state: Arc<State>,
    parts: Option<Parts>,
    supervision: Supervision,
}

/// A signal that the process has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    HangUp,
    Interrupt,
    Terminate,
}

/// The fields are in the order in which they must be dropped.
struct Parts {
    backups: Option<backup::Job>,
    tasks: JoinSet<()>,
    runtime: Runtime,
    services: Services,
}

impl Server {
    /// Opens the data and starts listening. Expiry follows `clock`.
    pub fn start(config: Config, clock: Clock) -> anyhow::Result<Self> {
        Self::start_unless(config, clock, &AtomicBool::new(false))
    }

    /// The same, but setting `stop` makes it give up loading Redis's files.
    pub fn start_unless(config: Config, clock: Clock, stop: &AtomicBool) -> anyhow::Result<Self> {
        Self::assemble(config, clock, stop, |store| store)
    }

    /// Commands reach the store through what `wrap` makes of it, which lets tests plant faults.
    #[doc(hidden)]
    pub fn start_through(
        config: Config,
        clock: Clock,
        wrap: impl FnOnce(Arc<dyn Store>) -> Arc<dyn Store>,
    ) -> anyhow::Result<Self> {
        Self::assemble(config, clock, &AtomicBool::new(false), wrap)
    }

    fn assemble(
        mut config: Config,
        clock: Clock,
        stop: &AtomicBool,
        wrap: impl FnOnce(Arc<dyn Store>) -> Arc<dyn Store>,
    ) -> anyhow::Result<Self> {
        let runtime = Builder::new_multi_thread()
            // One may be lent to a group of commands, and another must be able to take over.
            .worker_threads(std::thread::available_parallelism()?.get().max(2))
            .thread_stack_size(STACK_BYTES)
            .thread_name("sockets")
            .enable_all()
            .build()?;
        config.dir = std::path::absolute(&config.dir)?;
        config.fit_to(Descriptors::raise_limit()?);
        config.log_remarks();
        let (given_users, contexts) = (config.given_users()?, Contexts::load(&config)?);
        folder::prepare(&config).with_context(|| format!("cannot create {:?}", config.dir))?;
        let context = runtime.enter();
        let sockets = listener::bind(&mut config)?;
        let for_metrics = (config.metrics_port != 0)
            .then(|| listener::bind_all(&config, config.metrics_port))
            .transpose()?;
        drop(context);
        let source = metrics::Source::default();
        for socket in for_metrics.into_iter().flatten() {
            tracing::info!("serving metrics on {}", socket.local_addr()?);
            runtime.spawn(metrics::serve(socket, source.clone()));
        }
        let address =
            sockets.iter().find_map(ListeningSocket::address).unwrap_or(([0; 4], 0).into());
        let (backend, layout) = Backend::open_unless(&config, &clock, stop)?;
        let supervision = Supervision::start(&config);
        if config.pd.is_empty()
            && let Err(error) = folder::tidy(&config)
        {
            tracing::warn!("cannot make the files in {:?} private: {error}", config.dir);
        }
        check_databases(&config, &backend, layout)?;
        let state = Arc::new(State::new(config, clock, &backend));
        *state.tls.write() = contexts;
        state.topology.start(&state.config.read(), &sockets)?;
        first_load::run(&state, &*backend.store(), layout, stop)?;
        let executor = Executor::start(ExecutorParts {
            store: wrap(backend.store()),
            layout,
            shared: state.shared.clone(),
            server: state.clone(),
            waiters: state.waiters.clone(),
            stats: state.executor_stats.clone(),
            listeners: vec![
                Box::new(Observer(state.clone())),
                Box::new(Publisher(state.clone())),
                Box::new(Invalidator(state.clone())),
                Box::new(master::CommitWatcher(state.clone())),
            ],
            workers: state.config.read().workers,
        });
        let executor = Arc::new(executor?);
        state.choose_notes();
        runtime.block_on(users::start(&state, &executor, given_users))?;
        let reader = state.clone();
        let stored = runtime.block_on(executor.read(move |txn| reader.stored_options.current(txn)));
        let stored =
            stored.map_err(anyhow::Error::msg).context("cannot read the stored options")?;
        state.stored_options.log_differences(&stored);
        runtime.block_on(trimmer::adopt_given_rules(&state, &executor))?;

        let store = backend.store();
        let services = Services { state: state.clone(), executor: executor.clone(), store, layout };
        if !state.on_tikv {
            services.change_log().fork().context("cannot open the change log")?;
        }
        saving::start(&services).context("cannot look at `dbfilename`")?;
        runtime.block_on(replication::start_as_configured(&services))?;

        let mut tasks = JoinSet::new();
        let trimmer = trimmer::run(state.clone(), executor.clone());
        if let Backend::Tikv(store) = backend {
            let (peer_listener, identity) = peers::open(&state.config.read(), &runtime)?;
            state.topology.set_link_port(peer_listener.port()?);
            runtime.spawn(peers::accept(peer_listener, state.clone(), executor.clone()));
            runtime.spawn(peers::dial_all(state.clone()));
            let executor = executor.clone();
            let membership =
                Lease { store: store.clone(), identity, state: state.clone(), executor };
            membership.renew().context("cannot register this front end")?;
            tasks.spawn_on(membership.keep(), runtime.handle());
            tasks.spawn_on(cluster::gc::run(store, state.clone()), runtime.handle());
            runtime.block_on(peers::joined(&state));
        } else {
            state.announce();
        }
        let backups = backup::Job::start(&services)?;
        let measured = runtime.block_on(evictor::measure(&state, &executor));
        measured.map_err(anyhow::Error::msg).context("cannot measure the data")?;
        tasks.spawn_on(evictor::run(state.clone(), executor.clone()), runtime.handle());
        runtime.spawn(client::enforce_limits(state.clone()));
        runtime.spawn(tls::reload_regularly(state.clone()));
        runtime.spawn(users::poll_for_changes(state.clone(), executor.clone()));
        runtime.spawn(tracking::watch_for_silent_changes(state.clone(), executor.clone()));
        if state.config.read().metrics_port != 0 {
            let stored = metrics::Stored::default();
            runtime.spawn(stored.clone().follow(state.clone(), executor.clone()));
            source.get_or_init(|| (state.clone(), stored));
        }
        tasks.spawn_on(sweeper::run(state.clone(), executor.clone()), runtime.handle());
        tasks.spawn_on(purger::run(state.clone(), executor.clone()), runtime.handle());
        tasks.spawn_on(trimmer, runtime.handle());
        tasks.spawn_on(saving::keep_schedule(services.clone()), runtime.handle());
        tasks.spawn_on(replication::run(services.clone()), runtime.handle());
        tasks.spawn_on(master::job::run(services.clone()), runtime.handle());
        runtime.spawn(executor.clone().lend_threads());
        let waker = executor.clone();
        runtime.spawn(async move { waker.wake_waiters().await });
        for socket in sockets {
            tracing::info!("listening on {}", socket.describe());
            tasks.spawn_on(listener::accept(socket, services.clone()), runtime.handle());
        }
        state.counters.startup_bytes.store(resident_bytes(), Relaxed);
        supervision.ready();
        Ok(Self {
            supervision,
            address,
            state,
            parts: Some(Parts { backups, tasks, runtime, services }),
        })
    }

    /// The first TCP address that the server listens on. Its port is 0 if there is none.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Reloads the certificates, or starts to stop.
    pub fn obey(&self, signal: Signal) {
        if signal == Signal::HangUp {
            if self.state.reload_certificates() {
                tracing::info!("SIGHUP: any certificates have been read again");
            }
            return;
        }
        let options = self.state.config.read().snapshots.clone();
        let how = if signal == Signal::Interrupt { options.on_sigint } else { options.on_sigterm };
        self.state.transfers.saves.lock().at_stop = how.saves;
        self.state.stop();
    }

    /// Completes when a client has sent SHUTDOWN, or a signal has asked for the same.
    pub async fn shutdown_requested(&self) {
        self.state.stopping().await;
    }
}

/// Keys beyond `databases` would seem to be gone.
fn check_databases(
    config: &Config,
    backend: &Backend,
    layout: rutile_data::Layout,
) -> anyhow::Result<()> {
    let counts = backend::read(&*backend.store(), layout, keyspace::counts)?;
    let Some((db, counts)) = counts.into_iter().rfind(|(_, counts)| counts.keys > 0) else {
        return Ok(());
    };
    ensure!(
        db < config.databases,
        "`databases` is {}, but database {db} has {} keys, which that would hide. Set `databases` to {} or more",
        config.databases,
        counts.keys,
        db + 1
    );
    Ok(())
}

impl Drop for Server {
    fn drop(&mut self) {
        tracing::info!("stopping");
        self.supervision.stopping();
        self.state.stop();
        let Some(mut parts) = self.parts.take() else { return };
        let drain = async {
            while parts.tasks.join_next().await.is_some() {}
            peers::flushed(&self.state).await;
        };
        if parts.runtime.block_on(async { tokio::time::timeout(DRAIN_TIME, drain).await }).is_err()
        {
            tracing::warn!("closing the connections that are still busy");
        }
        // The clients have gone, so the backup gets every write.
        drop(parts.backups.take());
        saving::at_stop(&parts.services);
        let (closed, wait) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || drop((parts, closed)));
        match wait.recv_timeout(CLOSE_TIME) {
            Err(std::sync::mpsc::RecvTimeoutError::Timeout) => {
                tracing::error!("gave up waiting for the store to close")
            }
            _ => tracing::info!("stopped"),
        }
    }
}
