//! The background job that follows a Redis, for as long as the stored link says to.
//!
//! It keeps nothing that matters. Each connection claims the link, goes on from the stored
//! position, and checks its claim in every transaction. So REPLICAOF through another front end, or
//! a takeover of the jobs, ends it without a word being passed.

mod apply;
mod claim;
mod keyring;
mod session;
mod wire;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use rutile_commands::{Error, Replica, ReplicaOptions};
use rutile_types::following::{Link, Master, Password, Phase, Start};
use rutile_types::transfer::Fault;
use tokio::task::JoinHandle;

use self::claim::Claim;
use self::keyring::Keyring;
use crate::state::State;
use crate::transfer::Reach;

/// How often the catalog is asked whether there is a master to follow.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REMOTE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A snapshot makes the master fork, so the pause doubles up to this with each one that is in vain.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(60);

/// What the rest of the server sees of the job.
#[derive(Default)]
pub struct Following {
    pub keyring: Keyring,
    was_following: AtomicBool,
}

impl Replica for State {
    fn replica_options(&self) -> ReplicaOptions {
        self.config.read().replication.replica
    }

    fn was_following(&self) -> bool {
        self.following.was_following.load(Relaxed)
    }

    fn master_login(&self) -> rutile_commands::Result<(String, Password)> {
        let options = self.config.read().replication.clone();
        let password = self.following.keyring.seal(self, &options.password);
        Ok((options.user, password.map_err(Error::other)?))
    }
}

/// Why a connection has ended.
enum Halt {
    /// Another may do better.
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

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Self {
        let is_final = match &fault {
            Fault::Input(error) => !error.is_cut_short(),
            Fault::Txn(error) => !matches!(error, rutile_types::Error::Store(_)),
            Fault::Refused(_) => true,
            Fault::Output(_) | Fault::Interrupted(_) => false,
        };
        let cause = format!("cannot load the master's snapshot: {fault}");
        if is_final { Self::Stuck(cause) } else { Self::Lost(cause) }
    }
}

/// Brings a link of Rutile 0.1 up to date, and acts on the option `replicaof`.
pub async fn start_as_configured(Reach { state, executor, .. }: &Reach) -> anyhow::Result<()> {
    let keyring = &state.following.keyring;
    keyring.load(state);
    let own = state.clone();
    let updating = executor.write(Vec::new(), move |txn| {
        let Some(mut link) = Link::current(txn)? else { return Ok(false) };
        if link.phase == Phase::Stopped {
            tracing::warn!(
                "clients get MASTERDOWN, as the following has stopped; see INFO replication"
            );
        }
        if let Password::Clear(clear) = &link.master.password {
            link.master.password = own.following.keyring.seal(&own, clear).unwrap_or_default();
        }
        link.save(txn).map(|()| true)
    });
    let is_following =
        updating.await.map_err(anyhow::Error::msg).context("cannot read the link to the master")?;
    state.following.was_following.store(is_following, Relaxed);

    let options = state.config.read().replication.clone();
    let Some((host, port)) = options.master else { return Ok(()) };
    // The option's `masterauth` is there at every start, but other front ends may lack it.
    let password =
        if is_following { Password::None } else { keyring.seal(state, &options.password)? };
    let master = Master { host, port, user: options.user, password };
    let starting = executor.write(Vec::new(), move |txn| match Link::last(txn)? {
        // A stale file must not undo a cut-over, or a change of master.
        Some(link) => Ok(link.phase != Phase::Ended && link.leads_to(&master)),
        None => Ok(Link::start(txn, master.clone(), false)? != Start::Refused),
    });
    if starting.await.map_err(anyhow::Error::msg).context("cannot act on `replicaof`")? {
        state.following.was_following.store(true, Relaxed);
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

pub async fn run(reach: Reach) {
    let Reach { state, executor, .. } = &reach;
    let interval = if state.on_tikv { REMOTE_POLL_INTERVAL } else { POLL_INTERVAL };
    let mut connection: Option<JoinHandle<Ending>> = None;
    let (mut retry_at, mut snapshot_pause) = (Instant::now(), RETRY_PAUSE);
    let mut pause = Duration::ZERO;
    while state.pause(std::mem::replace(&mut pause, interval)).await {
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
        let Ok(link) = executor.read(Link::current).await else { continue };
        state.following.was_following.store(link.is_some(), Relaxed);
        state
            .following
            .keyring
            .keep_up(state, link.as_ref().map(|link| &link.master.password))
            .await;
        let Some(link) = link.filter(|link| link.phase != Phase::Stopped) else { continue };
        // No connection has claimed a link that REPLICAOF has just made.
        if link.owner == 0 {
            (retry_at, snapshot_pause) = (Instant::now(), RETRY_PAUSE);
        }
        if connection.is_none() && state.runs_jobs() && Instant::now() >= retry_at {
            let reach = reach.clone();
            connection = Some(tokio::task::spawn_blocking(move || follow(&reach)));
        }
    }
    if let Some(connection) = connection {
        // A panic has been logged where it happened.
        let _ = connection.await;
    }
}

/// Follows over one connection.
fn follow(reach: &Reach) -> Ending {
    let Ok(Some((claim, link))) = Claim::take(reach) else { return Ending::Failed };
    let master = format!("{}:{}", link.master.host, link.master.port);
    let Err(halt) = session::run(&claim, &link);
    let (phase, cause) = match halt {
        Halt::Lost(cause) => (Phase::Connecting, cause),
        Halt::Stuck(cause) => (Phase::Stopped, cause),
    };
    let error = cause.clone();
    let recorded = claim.change(move |link, _| (link.phase, link.error) = (phase, error.clone()));
    if claim.is_lost() || reach.state.is_stopping() {
        tracing::info!("closed the connection to the master at {master}");
        return Ending::Closed;
    }
    if phase == Phase::Stopped && recorded.is_ok() {
        let is_hidden = reach.state.config.read().replication.hides_user_data;
        let cause = if is_hidden { "INFO replication gives the cause" } else { &cause };
        tracing::error!("stopped following {master}, and clients get MASTERDOWN: {cause}");
    } else if cause != link.error {
        tracing::warn!("cannot follow {master}, and will keep trying: {cause}");
    }
    if claim.has_cost_snapshot.get() { Ending::WastedSnapshot } else { Ending::Failed }
}
