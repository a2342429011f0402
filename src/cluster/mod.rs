//! What a front end does because it shares TiKV with others: it keeps a lease and a link
//! to each of them, and when it has stood the longest it has the cluster drop old versions.

pub mod frame;
pub mod gc;
mod handshake;
pub mod link;
pub mod outbox;
pub mod requests;

use std::sync::Arc;
use std::time::Duration;

use rutile_executor::{Executor, WRITE_LANES};
use rutile_store::tikv::Tikv;
use rutile_types::roster::{Identity, LEASE_MS, Roster};
use tokio::task::spawn_blocking;

use crate::state::State;

const RENEW_INTERVAL: Duration = Duration::from_millis(LEASE_MS / 4);

/// A front end's place in the roster.
#[derive(Clone)]
pub struct Membership {
    pub store: Arc<Tikv>,
    pub identity: Identity,
    pub state: Arc<State>,
    pub executor: Arc<Executor>,
}

impl Membership {
    /// Joins, or renews the lease. It blocks.
    pub fn renew(&self) -> rutile_types::Result<()> {
        let roster = Roster::renew(&*self.store, &self.identity).inspect_err(|_| {
            // By now the others may have given the jobs to someone else.
            self.state.roster.send_replace(None);
        })?;
        self.executor.set_first_slot(roster.own.seat * WRITE_LANES);
        let (seat, runs_jobs) = (roster.own.seat, roster.runs_jobs());
        let before = self.state.roster.send_replace(Some(roster));
        if before.is_none_or(|before| (before.own.seat, before.runs_jobs()) != (seat, runs_jobs)) {
            let role = if runs_jobs { "runs" } else { "does not run" };
            tracing::info!("this is front end {seat}, which {role} the background jobs");
        }
        Ok(())
    }

    /// Keeps the lease until the server stops, and then gives it up.
    pub async fn keep(self) {
        loop {
            tokio::select! {
                running = self.state.pause(RENEW_INTERVAL) => if !running { break },
                () = self.state.roster_is_stale.notified() => {}
            }
            let this = self.clone();
            if let Ok(Err(error)) = spawn_blocking(move || this.renew()).await {
                tracing::warn!("cannot renew this front end's lease: {error}");
            }
        }
        if let Ok(Err(error)) =
            spawn_blocking(move || Roster::leave(&*self.store, &self.identity)).await
        {
            tracing::warn!("leaving this front end's lease to expire: {error}");
        }
    }
}
