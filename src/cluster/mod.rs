//! What a front end does because it shares TiKV with others. It keeps a lease on its membership,
//! and a connection to each peer. The oldest member also has the cluster drop old versions.

pub mod frame;
pub mod gc;
mod handshake;
pub mod outbox;
pub mod peers;
pub mod requests;

use std::sync::Arc;
use std::time::Duration;

use rutile_commands::executor::Executor;
use rutile_data::membership::{Identity, LEASE_MS, Membership};
use rutile_kv_tikv::Tikv;
use tokio::task::spawn_blocking;

use crate::state::State;

const RENEW_INTERVAL: Duration = Duration::from_millis(LEASE_MS / 4);

/// A front end's place in the membership.
#[derive(Clone)]
pub struct Lease {
    pub store: Arc<Tikv>,
    pub identity: Identity,
    pub state: Arc<State>,
    pub executor: Arc<Executor>,
}

impl Lease {
    /// Joins, or renews the lease. It blocks.
    pub fn renew(&self) -> rutile_data::Result<()> {
        let (store, endpoint) = (self.store.using_reserve(), self.state.endpoint());
        let membership = (self.state.topology.take_dead().iter())
            .try_for_each(|peer| Membership::withdraw_endpoint(&store, peer))
            .and_then(|()| Membership::renew(&store, &self.identity, endpoint.as_ref()))
            .inspect_err(|_| {
                // By now the others may have given the jobs to someone else.
                self.state.membership.send_replace(None);
            })?;
        self.state.follow_membership(&membership);
        self.executor.set_node_id(membership.own.node_id);
        let (node_id, runs_jobs) = (membership.own.node_id, membership.runs_jobs());
        let before = self.state.membership.send_replace(Some(membership));
        if before
            .is_none_or(|before| (before.own.node_id, before.runs_jobs()) != (node_id, runs_jobs))
        {
            let role = if runs_jobs { "runs" } else { "does not run" };
            tracing::info!("this is front end {node_id}, which {role} the background jobs");
        }
        Ok(())
    }

    /// Keeps the lease until the server stops, and then gives it up.
    pub async fn keep(self) {
        loop {
            tokio::select! {
                running = self.state.sleep_unless_stopping(RENEW_INTERVAL) => if !running { break },
                () = self.state.membership_is_stale.notified() => {}
            }
            let this = self.clone();
            if let Ok(Err(error)) = spawn_blocking(move || this.renew()).await {
                tracing::warn!("cannot renew this front end's lease: {error}");
            }
        }
        if let Ok(Err(error)) =
            spawn_blocking(move || Membership::leave(&self.store.using_reserve(), &self.identity))
                .await
        {
            tracing::warn!("leaving this front end's lease to expire: {error}");
        }
    }
}
