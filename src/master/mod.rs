//! Rutile as a master in Redis's protocol.
//!
//! A replica is a reader of the [change log](rutile_data::change_log). Its [`session`] sends it what the
//! log holds, from the store and at the replica's own pace, so no write waits for a replica and none is
//! buffered for one. The [`job`] orders new commits, stores what each replica has acknowledged, and trims
//! the log. Since all that is in the store, every front end knows every replica.

pub mod job;
pub mod report;
pub mod session;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use rutile_commands::executor::Listener;
use rutile_data::Events;
use rutile_data::change_log::{LogState, Position, ReplicaStatus, Retention};
use rutile_kv::Snapshot;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use crate::client::Client;
use crate::state::{Counted, Services, State};

/// A replica whose front end has died is still listed for this long.
const REPLICA_LIFE_MS: u64 = 10_000;

/// What a front end's connections share with its job.
#[derive(Default)]
pub struct Master {
    /// Those that are connected here, and those that have left but are still in the store.
    replicas: Mutex<Vec<Arc<Replica>>>,
    has_replicas: AtomicBool,
    view: watch::Sender<View>,
    /// There is something for the job to do when it has rested.
    has_news: Notify,
    /// The job is to cut its rest short.
    is_awaited: Notify,
    /// Each WAIT takes a ticket, by which it knows a round that began after it.
    last_ticket: AtomicU64,
    waiting_clients: Arc<AtomicU64>,
}

/// The log as the job's last round has left it.
#[derive(Default)]
struct View {
    log: LogState,
    now_ms: u64,
    /// The last ticket that had been taken when that round began.
    ticket: u64,
}

impl View {
    fn replicas(&self) -> impl Iterator<Item = &ReplicaStatus> {
        self.log.replicas(self.now_ms)
    }

    fn count_at(&self, offset: u64) -> u64 {
        self.replicas().filter(|replica| replica.acknowledged >= Some(offset)).count() as u64
    }
}

/// A replica that is connected to this front end.
pub struct Replica {
    /// As a reader of the log.
    name: String,
    client: Arc<Client>,
    progress: Mutex<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    /// How far it has been sent the stream. `None` until its snapshot is taken.
    sent: Option<Position>,
    /// The job fills in the time.
    status: ReplicaStatus,
    /// It has come online or acknowledged since the job last looked.
    is_heard: bool,
    /// The job has stored it before.
    is_listed: bool,
    has_left: bool,
}

impl Progress {
    fn address(&self) -> String {
        format!("{}:{}", self.status.ip, self.status.port)
    }
}

impl Replica {
    /// Takes the snapshot from which it starts. It blocks.
    pub fn start<'s>(
        &self,
        services: &'s Services,
    ) -> rutile_data::Result<(Box<dyn Snapshot + 's>, Position)> {
        let (snapshot, tip) =
            services.change_log().start(&self.name, retention(&services.state))?;
        self.progress.lock().sent = Some(tip.position);
        services.state.master.has_news.notify_one();
        Ok((snapshot, tip.position))
    }
}

/// What is kept for a replica that is connected.
fn retention(state: &State) -> Retention {
    let config = state.config.read();
    let max_bytes = match config.output_limits.replica.hard_bytes {
        0 => u64::MAX,
        limit => limit.max(config.master.backlog_bytes),
    };
    Retention { max_bytes, life_ms: REPLICA_LIFE_MS }
}

impl Master {
    /// The replicas of all front ends, as of the job's last round.
    pub fn known_replicas(&self) -> usize {
        self.view.borrow().replicas().count()
    }

    pub fn knows_replicas(&self) -> bool {
        self.known_replicas() > 0
    }

    /// How much the slowest replica that is online has yet to acknowledge.
    pub fn lag_bytes(&self) -> u64 {
        let view = self.view.borrow();
        let slowest = view.replicas().filter_map(|replica| replica.acknowledged).min();
        slowest.map_or(0, |offset| view.log.last_commit_end.saturating_sub(offset))
    }

    /// Waits until `wanted` replicas have all that has been committed so far, and counts those that do.
    pub async fn wait_for_replicas(&self, wanted: u64, until: Instant) -> u64 {
        let _waiting = Counted::new(&self.waiting_clients);
        let (mut views, ticket) =
            (self.view.subscribe(), self.last_ticket.fetch_add(1, SeqCst) + 1);
        self.is_awaited.notify_one();
        self.has_news.notify_one();
        let (mut needed, mut count) = (None, 0);
        let enough = views.wait_for(|view| {
            view.ticket >= ticket && {
                count = view.count_at(*needed.get_or_insert(view.log.last_commit_end));
                count >= wanted
            }
        });
        // After a timeout the answer is the last count.
        let _ = timeout_at(until, enough).await;
        count
    }
}

/// Has the job order each commit, while a replica is connected here.
pub struct CommitWatcher(pub Arc<State>);

impl Listener for CommitWatcher {
    fn on_events(&self, _: &Events) {}

    fn commit_took(&self, _: Duration) {
        if self.0.master.has_replicas.load(SeqCst) {
            self.0.master.has_news.notify_one();
        }
    }
}
