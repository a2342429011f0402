//! This front end's connections, and the limits on how long they may idle or lag.

mod client;
mod pause;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rutile_commands::{ClientView, Clients};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

pub use self::client::{Activity, Client};
pub use self::pause::{Hold, MAX_WAIT_TIME, Pause};
use crate::state::State;

/// How often `timeout` and the soft limits on output are checked.
const PATROL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Register {
    clients: Mutex<BTreeMap<u64, Arc<Client>>>,
}

impl Register {
    pub fn get(&self, id: u64) -> Option<Arc<Client>> {
        self.clients.lock().get(&id).filter(|client| !client.is_killed()).cloned()
    }

    fn all(&self) -> Vec<Arc<Client>> {
        self.clients.lock().values().filter(|client| !client.is_killed()).cloned().collect()
    }
}

/// A connection's entry in the register. Dropping it also ends the client's subscriptions.
pub struct Presence<'a> {
    pub client: Arc<Client>,
    pub bell: mpsc::Receiver<()>,
    state: &'a State,
}

impl<'a> Presence<'a> {
    pub fn new(state: &'a State, stream: &TcpStream) -> std::io::Result<Self> {
        let id = state.counters.last_client_id.fetch_add(1, Relaxed) + 1;
        let (client, bell) = Client::new(id, stream, state.clock.now_ms())?;
        let client = Arc::new(client);
        state.clients.clients.lock().insert(id, client.clone());
        Ok(Self { client, bell, state })
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.state.broker.forget(self.client.id);
        self.state.clients.clients.lock().remove(&self.client.id);
    }
}

impl State {
    pub fn drop_for_output(&self, client: &Client) {
        if client.kill() {
            tracing::warn!(
                "closing client {}, whose output exceeds client-output-buffer-limit",
                client.id
            );
            self.counters.dropped_for_output.fetch_add(1, Relaxed);
        }
    }
}

impl Clients for State {
    fn clients(&self, only: Option<u64>) -> Vec<ClientView> {
        let clients =
            only.map_or_else(|| self.clients.all(), |id| Vec::from_iter(self.clients.get(id)));
        let now_ms = self.clock.now_ms();
        clients.iter().map(|client| client.view(now_ms)).collect()
    }

    fn kill(&self, id: u64) {
        if self.clients.get(id).is_some_and(|client| client.kill()) {
            self.broker.forget(id);
        }
    }

    fn pause_clients(&self, time: Duration, all: bool) {
        self.pause.start(time, all);
    }

    fn unpause_clients(&self) {
        self.pause.end();
    }
}

/// Closes connections that have idled or lagged for too long. One task for all of them spares each
/// command a timer.
pub async fn patrol(state: Arc<State>) {
    while state.pause(PATROL_INTERVAL).await {
        let (limits, idle_seconds) = {
            let config = state.config.read();
            (config.output_limits, config.idle_seconds)
        };
        let now_ms = state.clock.now_ms();
        for client in state.clients.all() {
            let view = client.view(now_ms);
            let (limit, mut slow_since_ms) =
                (limits.of(view.is_subscribed()), client.slow_since_ms.lock());
            *slow_since_ms =
                limit.is_soft_reached(view.output_bytes).then(|| slow_since_ms.unwrap_or(now_ms));
            if slow_since_ms
                .is_some_and(|since| now_ms.saturating_sub(since) / 1000 > limit.soft_seconds)
            {
                state.drop_for_output(&client);
            }
            let may_idle = idle_seconds == 0 || client.is_busy() || view.is_subscribed();
            if !may_idle && view.idle.as_secs() > idle_seconds {
                client.kill();
            }
        }
    }
}
