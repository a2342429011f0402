//! The background job that follows a Redis, for as long as the stored link says to.
//!
//! It keeps nothing that matters. Each connection claims the link, goes on from the stored
//! position, and checks its claim in every transaction. So REPLICAOF through another front end, or
//! a takeover of the jobs, ends it without a word being passed.

mod apply;
mod claim;
mod session;
mod wire;

use std::time::Duration;

use anyhow::Context;
use rutile_types::following::{Link, Master, Phase};
use rutile_types::transfer::Fault;

use self::claim::Claim;
use crate::transfer::Reach;

/// How often the catalog is asked whether there is a master to follow.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REMOTE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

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

/// Acts on the option `replicaof`.
pub async fn start_as_configured(Reach { state, executor, .. }: &Reach) -> anyhow::Result<()> {
    let master = {
        let config = state.config.read();
        let Some((host, port)) = config.replicaof.clone() else { return Ok(()) };
        Master {
            host,
            port,
            user: config.master_user.clone(),
            password: config.master_auth.clone(),
        }
    };
    let starting = executor.write(Vec::new(), move |txn| match Link::last(txn)? {
        // A full sync on the word of a stale file would throw away what has been written since.
        Some(link) => Ok(link.phase != Phase::Ended && link.leads_to(&master)),
        None if !rutile_types::keyspace::counts(txn)?.is_empty() => Ok(false),
        None => Link::start(txn, master.clone()).map(|_| true),
    });
    if !starting.await.map_err(anyhow::Error::msg).context("cannot act on `replicaof`")? {
        tracing::warn!(
            "ignoring `replicaof`, as this database has keys or a master of its own, or has been cut over; REPLICAOF overrides that"
        );
    }
    Ok(())
}

pub async fn run(reach: Reach) {
    let interval = if reach.state.on_tikv { REMOTE_POLL_INTERVAL } else { POLL_INTERVAL };
    let mut pause = Duration::ZERO;
    while reach.state.pause(pause).await {
        pause = interval;
        if !reach.state.runs_jobs() {
            continue;
        }
        let link = reach.executor.read(Link::current).await;
        if link.is_ok_and(|link| link.is_some_and(|link| link.phase != Phase::Stopped)) {
            let reach = reach.clone();
            if !matches!(tokio::task::spawn_blocking(move || follow(&reach)).await, Ok(false)) {
                pause = RETRY_PAUSE;
            }
        }
    }
}

/// Follows over one connection, and returns whether that failed.
fn follow(reach: &Reach) -> bool {
    let Ok(Some((claim, link))) = Claim::take(reach) else { return true };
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
        return false;
    }
    if phase == Phase::Stopped && recorded.is_ok() {
        tracing::error!("stopped following {master}, and the data is falling behind: {cause}");
    } else if cause != link.error {
        tracing::warn!("cannot follow {master}, and will keep trying: {cause}");
    }
    true
}
