//! This front end's connections, and the limits on how long they may idle or lag.

pub mod connection;
mod handle;
mod input;
mod pause;
pub mod users;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use self::handle::{Activity, Client, Push};
pub use self::pause::{MAX_WAIT_TIME, Pause, PauseWait};
pub use self::view::{ClientView, Traffic};
use crate::net::Wire;
use crate::observe::statistics::Count;
use crate::state::State;

/// How often `timeout` and the soft limits on output are checked.
const LIMIT_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct ClientRegistry {
    clients: Mutex<BTreeMap<u64, Arc<Client>>>,
}

impl ClientRegistry {
    pub fn get(&self, id: u64) -> Option<Arc<Client>> {
        self.clients.lock().get(&id).filter(|client| !client.is_killed()).cloned()
    }

    fn all(&self) -> Vec<Arc<Client>> {
        self.clients.lock().values().filter(|client| !client.is_killed()).cloned().collect()
    }
}

/// A connection's entry in the registry. Dropping it also ends the client's subscriptions.
pub struct Registration<'a> {
    pub client: Arc<Client>,
    pub wake_up: mpsc::Receiver<()>,
    state: &'a State,
}

impl<'a> Registration<'a> {
    pub fn new(state: &'a State, wire: &Wire) -> Self {
        let id = state.counters.last_client_id.fetch_add(1, Relaxed) + 1;
        let (client, wake_up) = Client::new(id, wire, state.clock.now_ms());
        let client = Arc::new(client);
        state.clients.clients.lock().insert(id, client.clone());
        Self { client, wake_up, state }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.state.broker.forget(self.client.id);
        self.state.set_monitor(&self.client, false);
        let was_tracking = self.client.attributes.lock().tracking.is_some();
        if was_tracking {
            self.state.trackers.set_tracking(&self.client, None);
        }
        self.state.clients.clients.lock().remove(&self.client.id);
    }
}

impl State {
    /// If a pause holds back the caller's commands, returns a way to wait until it ends or changes.
    pub fn pause_wait(&self, writes: impl Fn() -> bool) -> Option<PauseWait> {
        self.pause.wait_if_paused(&writes).or_else(|| self.own_pause.wait_if_paused(&writes))
    }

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

impl State {
    /// All clients in order of id, or just the one with the id `only`.
    pub fn clients(&self, only: Option<u64>) -> Vec<ClientView> {
        let clients =
            only.map_or_else(|| self.clients.all(), |id| Vec::from_iter(self.clients.get(id)));
        let now_ms = self.clock.now_ms();
        clients.iter().map(|client| client.view(now_ms)).collect()
    }

    /// How many clients wait for data, for replicas or for the end of a pause, given the views of all.
    pub fn blocked_among(&self, clients: &[ClientView]) -> usize {
        self.waiters.count() + clients.iter().filter(|client| client.is_postponed).count()
    }

    /// Closes a connection, whatever it has yet to be sent.
    pub fn kill_client(&self, id: u64) {
        if self.clients.get(id).is_some_and(|client| client.kill()) {
            self.broker.forget(id);
        }
    }

    /// Holds back commands that write, or all commands, for at least this long.
    pub fn pause_clients(&self, time: Duration, all: bool) {
        self.pause.start(time, all);
    }

    pub fn unpause_clients(&self) {
        self.pause.end();
    }
}

/// Closes connections that have idled or lagged for too long. One task for all of them spares each
/// command a timer.
pub async fn enforce_limits(state: Arc<State>) {
    while state.sleep_unless_stopping(LIMIT_CHECK_INTERVAL).await {
        state.rates.sample(&state.statistics);
        let (limits, idle_seconds, memory_limit) = {
            let config = state.config.read();
            (config.output_limits, config.idle_seconds, config.memory.client_bytes())
        };
        if memory_limit > 0 {
            evict(&state, memory_limit);
        }
        let now_ms = state.clock.now_ms();
        for client in state.clients.all() {
            let view = client.view(now_ms);
            let (limit, mut slow_since_ms) =
                (limits.of(view.is_subscriber_or_monitor()), client.slow_since_ms.lock());
            *slow_since_ms =
                limit.is_soft_reached(view.output_bytes).then(|| slow_since_ms.unwrap_or(now_ms));
            if slow_since_ms
                .is_some_and(|since| now_ms.saturating_sub(since) / 1000 > limit.soft_seconds)
            {
                state.drop_for_output(&client);
            }
            let may_idle = idle_seconds == 0 || client.is_busy() || view.is_subscriber_or_monitor();
            if !may_idle && view.idle.as_secs() > idle_seconds {
                client.kill();
            }
        }
    }
}

/// Closes the connections with the largest buffers, until all together are within `limit`.
fn evict(state: &State, limit: u64) {
    let bytes = |client: &ClientView| client.input_bytes + client.output_bytes;
    let mut clients = state.clients(None);
    clients.retain(|client| !client.attributes.no_evict);
    clients.sort_unstable_by_key(bytes);
    let mut total: u64 = clients.iter().map(bytes).sum();
    while let Some(largest) = clients.pop().filter(|_| total > limit) {
        tracing::warn!("closing client {}, as the clients exceed maxmemory-clients", largest.id);
        state.kill_client(largest.id);
        state.statistics.count(Count::EvictedClients, 1);
        total -= bytes(&largest);
    }
}
