//! The background job that replicates from a Redis, for as long as the stored replication state
//! says to.
//!
//! The job keeps nothing that matters in memory. Each connection stores a new fencing token, goes
//! on from the stored position, and checks its token in every transaction. So REPLICAOF through
//! another front end, or a takeover of the jobs, ends the connection without any message between
//! front ends.

mod apply;
mod cluster;
mod fence;
mod keyring;
mod session;
mod wire;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use rutile_commands::Error;
use rutile_data::replication::{Master, Password, Phase, ReplicationState, Start};
use rutile_data::transfer::TransferError;
use tokio::task::JoinHandle;

use self::fence::Fence;
pub use self::keyring::Keyring;
use crate::state::Services;
use crate::state::State;

/// How often the catalog is asked whether there is a master to follow.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REMOTE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A snapshot makes the master fork, so the pause doubles with each wasted one, up to this.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(60);

impl State {
    /// Whether the database followed a master a moment ago.
    pub fn was_replica(&self) -> bool {
        self.shared.was_replica.load(Relaxed)
    }

    /// `masteruser`, and `masterauth` in the form in which it may be stored.
    pub fn master_login(&self) -> rutile_commands::Result<(String, Password)> {
        let options = self.config.read().replication.clone();
        let password = self.keyring.seal(self, &options.password);
        Ok((options.user, password.map_err(Error::other)?))
    }
}

/// Why a connection has ended.
enum Halt {
    /// A new connection may succeed.
    Lost(String),
    /// The master has sent what cannot be applied.
    Stuck(String),
}

type Result<T> = std::result::Result<T, Halt>;

impl From<std::io::Error> for Halt {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

impl From<TransferError> for Halt {
    fn from(fault: TransferError) -> Self {
        let is_final = match &fault {
            TransferError::Input(error) => !error.is_cut_short(),
            TransferError::Txn(error) => !matches!(error, rutile_data::Error::Store(_)),
            TransferError::Refused(_) => true,
            TransferError::Output(_) | TransferError::Interrupted(_) => false,
        };
        let cause = format!("cannot load the master's snapshot: {fault}");
        if is_final { Self::Stuck(cause) } else { Self::Lost(cause) }
    }
}

/// Upgrades replication state that Rutile 0.1 has stored, and acts on the option `replicaof`.
pub async fn start_as_configured(
    Services { state, executor, .. }: &Services,
) -> anyhow::Result<()> {
    let keyring = &state.keyring;
    keyring.load(state);
    let own = state.clone();
    let updating = executor.write(Vec::new(), move |txn| {
        let Some(mut replication) = ReplicationState::current(txn)? else { return Ok(false) };
        if replication.phase == Phase::Stopped {
            tracing::warn!(
                "clients get MASTERDOWN, as the following has stopped; see INFO replication"
            );
        }
        if let Password::Clear(clear) = &replication.master.password {
            replication.master.password = own.keyring.seal(&own, clear).unwrap_or_default();
        }
        replication.save(txn).map(|()| true)
    });
    let is_replica =
        updating.await.map_err(anyhow::Error::msg).context("cannot read the link to the master")?;
    state.shared.was_replica.store(is_replica, Relaxed);

    let options = state.config.read().replication.clone();
    let Some((host, port)) = options.master else { return Ok(()) };
    // The option's `masterauth` is there at every start, but other front ends may lack it.
    let password =
        if is_replica { Password::None } else { keyring.seal(state, &options.password)? };
    let master = Master { host, port, user: options.user, password };
    let starting = executor.write(Vec::new(), move |txn| match ReplicationState::last(txn)? {
        // A stale file must not undo a cut-over, or a change of master.
        Some(replication) => Ok(replication.phase != Phase::Ended && replication.leads_to(&master)),
        None => Ok(ReplicationState::start(txn, master.clone(), false)? != Start::Refused),
    });
    if starting.await.map_err(anyhow::Error::msg).context("cannot act on `replicaof`")? {
        state.shared.was_replica.store(true, Relaxed);
    } else {
        tracing::warn!(
            "ignoring `replicaof`, as this database has keys or a master of its own, or has been cut over; REPLICAOF overrides that"
        );
    }
    Ok(())
}

/// How a connection has ended, as far as the next is concerned.
enum Ending {
    /// It was not needed any longer.
    Closed,
    Failed,
    /// The master has made a snapshot for it, and it did not last.
    WastedSnapshot,
}

pub async fn run(services: Services) {
    let Services { state, executor, .. } = &services;
    let interval = if state.on_tikv { REMOTE_POLL_INTERVAL } else { POLL_INTERVAL };
    let mut connection: Option<JoinHandle<Ending>> = None;
    let (mut retry_at, mut snapshot_pause) = (Instant::now(), RETRY_PAUSE);
    let mut pause = Duration::ZERO;
    while state.sleep_unless_stopping(std::mem::replace(&mut pause, interval)).await {
        if let Some(ended) = connection.take_if(|connection| connection.is_finished()) {
            let (pause, next) = match ended.await.unwrap_or(Ending::Failed) {
                Ending::Closed => (Duration::ZERO, RETRY_PAUSE),
                Ending::Failed => (RETRY_PAUSE, RETRY_PAUSE),
                Ending::WastedSnapshot => {
                    (snapshot_pause, (snapshot_pause * 2).min(MAX_RETRY_PAUSE))
                }
            };
            (retry_at, snapshot_pause) = (Instant::now() + pause, next);
        }
        let Ok(replication) = executor.read(ReplicationState::current).await else { continue };
        state.shared.was_replica.store(replication.is_some(), Relaxed);
        state
            .keyring
            .refresh(state, replication.as_ref().map(|replication| &replication.master.password))
            .await;
        let Some(replication) =
            replication.filter(|replication| replication.phase != Phase::Stopped)
        else {
            continue;
        };
        // REPLICAOF has just stored this state, as it has no fencing token yet. So connect at once.
        if replication.fencing_token == 0 {
            (retry_at, snapshot_pause) = (Instant::now(), RETRY_PAUSE);
        }
        if connection.is_none() && state.runs_jobs() && Instant::now() >= retry_at {
            let services = services.clone();
            connection = Some(tokio::task::spawn_blocking(move || follow(&services)));
        }
    }
    if let Some(connection) = connection {
        // A panic has been logged where it happened.
        let _ = connection.await;
    }
}

/// Replicates over one connection, until that ends.
fn follow(services: &Services) -> Ending {
    let Ok(Some((fence, replication))) = Fence::take(services) else { return Ending::Failed };
    let master = format!("{}:{}", replication.master.host, replication.master.port);
    let Err(halt) = session::run(&fence, &replication);
    let (phase, cause) = match halt {
        Halt::Lost(cause) => (Phase::Connecting, cause),
        Halt::Stuck(cause) => (Phase::Stopped, cause),
    };
    let error = cause.clone();
    let recorded = fence.change(move |replication, _| {
        (replication.phase, replication.error) = (phase, error.clone())
    });
    if fence.is_lost() || services.state.is_stopping() {
        tracing::info!("closed the connection to the master at {master}");
        return Ending::Closed;
    }
    if phase == Phase::Stopped && recorded.is_ok() {
        let is_hidden = services.state.config.read().replication.hides_user_data;
        let cause = if is_hidden { "INFO replication gives the cause" } else { &cause };
        tracing::error!("stopped following {master}, and clients get MASTERDOWN: {cause}");
    } else if cause != replication.error {
        tracing::warn!("cannot follow {master}, and will keep trying: {cause}");
    }
    if fence.has_cost_snapshot.get() { Ending::WastedSnapshot } else { Ending::Failed }
}
