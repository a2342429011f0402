//! The path of every request to the store.
//!
//! A connection hands over the requests that it has read as one [`ClientBatch`]. They take one of
//! four [`Route`]s. On a worker, the batches of many connections run as one *group*: one transaction
//! and one commit. Replies are released only once that commit is durable. A worker takes the batches
//! that are waiting and waits for no more, so a lone client gets a group of one, and groups grow with
//! the load.

mod attempt;
mod batch;
mod blocked;
mod commit;
mod lending;
mod listener;
mod pacing;
mod prefetch;
mod request;
mod route;
mod stalls;
mod stats;
mod turns;
mod waker;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_data::{Caches, Db, Events, Layout, NameHash, Queued, Txn};
use rutile_engine::Workers;
use rutile_engine::scheduler::{Limits, RegionId, Task, TaskClass};
pub use rutile_engine::wait_queue::Ending;
use rutile_kv::{Concurrency, Key, Store};
use tokio::sync::oneshot;

use self::attempt::{Attempt, Budget};
pub use self::batch::ClientBatch;
use self::batch::Job;
pub use self::blocked::{BlockedCommand, WaitQueues};
use self::commit::SubmittedBatch;
pub use self::listener::Listener;
use self::listener::{Delivery, Listeners};
pub use self::pacing::Pacing;
use self::prefetch::ReadTime;
pub use self::route::Route;
use self::stalls::{MAX_STALLED_WORKERS, Stalls};
pub use self::stats::{CommitHistograms, ExecutorStats};
use self::turns::Turns;
use crate::scripting::{STACK_BYTES, scripts};
use crate::{AnyServer, Call, Session, SharedCommandState};

/// The most that `workers` may be.
pub const MAX_WORKERS: usize = 256;
/// Slow requests that run at once, unless there are more cores. Further ones wait.
const MIN_SLOW_WORKERS: usize = 7;
const JOB_WORKERS: usize = 4;
/// Groups that wait, for a lock or for the store, without taking a quick worker's place.
const YIELDED_WORKERS: usize = 32;

/// What an executor is made of.
pub struct Parts {
    pub store: Arc<dyn Store>,
    pub layout: Layout,
    pub shared: Arc<SharedCommandState>,
    pub server: Arc<AnyServer>,
    pub waiters: Arc<WaitQueues>,
    pub stats: Arc<ExecutorStats>,
    pub listeners: Vec<Box<dyn Listener>>,
    /// Exactly this many write groups run side by side. `None` leaves it to the store and the load.
    pub workers: Option<usize>,
}

/// What the workers and the connections share.
struct Core {
    store: Arc<dyn Store>,
    layout: Layout,
    shared: Arc<SharedCommandState>,
    server: Arc<AnyServer>,
    caches: Arc<Caches>,
    waiters: Arc<WaitQueues>,
    stats: Arc<ExecutorStats>,
    listeners: Arc<Listeners>,
    deliveries: mpsc::Sender<Delivery>,
    node_id: AtomicU32,
    read_time: ReadTime,
    stalls: Stalls,
    turns: Turns,
    pacing: Pacing,
}

/// Dropping it finishes the work that is waiting.
pub struct Executor {
    readers: Workers<SubmittedBatch>,
    writers: Workers<SubmittedBatch>,
    core: Arc<Core>,
    /// Whether the store can answer reads without blocking.
    reads_in_place: bool,
}

impl Executor {
    pub fn start(parts: Parts) -> std::io::Result<Self> {
        let Parts { store, layout, shared, server, waiters, stats, listeners, workers } = parts;
        let Concurrency { eager_readers, eager_writers, max_writers, group_micros } =
            store.concurrency();
        let slow = std::thread::available_parallelism()?.get().max(MIN_SLOW_WORKERS);
        let limits = |eager, quick| Limits {
            eager,
            quick,
            slow,
            jobs: JOB_WORKERS,
            yielded: YIELDED_WORKERS + MAX_STALLED_WORKERS,
            group_cost: group_micros,
        };
        let reading = limits(eager_readers, eager_readers.max(max_writers));
        let writing = limits(workers.unwrap_or(eager_writers), workers.unwrap_or(max_writers));
        let reads_in_place = store.cached_snapshot().is_some();
        let listeners = Arc::new(Listeners(listeners));
        let core = Arc::new(Core {
            deliveries: listeners.start_thread()?,
            store,
            layout,
            shared,
            server,
            caches: Arc::default(),
            waiters,
            stats,
            listeners,
            node_id: AtomicU32::new(0),
            read_time: ReadTime::default(),
            stalls: Stalls::default(),
            turns: Turns::default(),
            pacing: Pacing::default(),
        });
        let (for_readers, for_writers) = (Arc::clone(&core), Arc::clone(&core));
        Ok(Self {
            readers: Workers::start("reader", STACK_BYTES, reading, move |worker, members| {
                commit::read(&for_readers, worker, members)
            })?,
            writers: Workers::start("writer", STACK_BYTES, writing, move |worker, members| {
                commit::write(&for_writers, worker, members)
            })?,
            core,
            reads_in_place,
        })
    }

    /// Front ends that share a store avoid conflicts by counting keys in different records.
    pub fn set_node_id(&self, node_id: u32) {
        self.core.node_id.store(node_id, Relaxed);
    }

    /// Runs some of the batch's requests, in order, and adds their replies to its output. Call it
    /// until the batch is empty. `server` is for the commands that run after the commit.
    pub async fn advance(
        &self,
        mut batch: Box<ClientBatch>,
        server: &AnyServer,
    ) -> Box<ClientBatch> {
        let core = &*self.core;
        self.store_slow_script(&mut batch).await;
        let plan = batch.start_plan(&core.shared.scripting.history, self.reads_in_place);
        let route = match plan.route {
            Route::NoData => {
                core.shared.with_context(server, |context| {
                    attempt::run_without_data(&mut batch, context, None);
                });
                Route::NoData
            }
            Route::InPlace if self.read_in_place(&mut batch) => Route::InPlace,
            Route::InPlace | Route::Shared => Route::Shared,
            Route::Alone => Route::Alone,
        };
        if matches!(route, Route::Shared | Route::Alone) {
            let class = match route {
                Route::Alone => TaskClass::Slow,
                _ if batch.escalation.separate => TaskClass::Separate,
                _ => TaskClass::Shared,
            };
            let _turn = match batch.escalation.has_stalled {
                true => {
                    core.stalls
                        .wait_for_turn(core.store.timeout().saturating_sub(batch.waited()))
                        .await
                }
                false => None,
            };
            batch = if plan.writes {
                core.pacing.wait_for_credit().await;
                core.shared.limit.wait_for_room().await;
                self.prefetch(&mut batch).await;
                let keys = batch.keys().map(|(_, key)| core.layout.name_hash(key)).collect();
                let (region, cost) = (self.region_of(&batch), plan.cost);
                submit(&self.writers, Task { class, keys, region, cost, payload: batch }).await
            } else {
                let task =
                    Task { class, keys: Vec::new(), region: None, cost: plan.cost, payload: batch };
                submit(&self.readers, task).await
            };
        }
        core.stats.count_requests(&batch, route, plan.writes);
        core.shared.with_context(server, |context| {
            batch.settle(context, &core.listeners, &core.waiters);
        });
        batch
    }

    /// The region in which the batch's whole commit is likely to lie, if there is one.
    fn region_of(&self, batch: &ClientBatch) -> Option<RegionId> {
        let Core { store, caches, layout, .. } = &*self.core;
        let region =
            |(db, name): (Db, &Bytes)| store.region_of(&caches.spread_meta_key(layout, db, name)?);
        let mut regions = batch.keys().map(region);
        let first = regions.next()??;
        regions.all(|other| other == Some(first)).then_some(first)
    }

    /// Until when a batch may as well take in more requests, since its first would wait for another
    /// front end's turn at a key.
    pub fn gathers_until(&self, batch: &ClientBatch) -> Option<Instant> {
        let Core { turns, layout, .. } = &*self.core;
        let calls = batch.requests.front().filter(|_| !turns.is_idle())?.invocations();
        let (keys, now) = (calls.iter().flat_map(|call| call.keys()), Instant::now());
        let next = keys.filter_map(|key| turns.next_turn(layout.name_hash(key), now));
        next.map(|turn| turn.gather_until).max().filter(|until| *until > now)
    }

    /// Tells the listeners of what has happened outside any transaction, and clears it.
    pub fn report(&self, events: &mut Events) {
        self.core.listeners.report(events);
    }

    /// Answers from memory on the caller's thread. Returns false if a worker has to do it.
    fn read_in_place(&self, batch: &mut Box<ClientBatch>) -> bool {
        let core = &*self.core;
        let Some(snapshot) = core.store.cached_snapshot() else { return false };
        let ran = core.shared.with_context(&*core.server, |context| {
            let (layout, expected) = (core.layout, std::iter::empty());
            let mut txn = Txn::with_caches(&*snapshot, layout, None, &core.caches, expected)?;
            let wanted = core.listeners.wanted(&mut txn)?;
            let mut attempt =
                Attempt { context, budget: Budget::IN_PLACE, wanted, wait_queues: None };
            attempt.run(&mut txn, std::slice::from_mut(batch))
        });
        if ran.is_err() {
            batch.rewind();
        }
        // What is too slow for this thread may well be quick enough for a shared group.
        batch.progress.escalation.alone = false;
        batch.progress.requests > 0 || batch.progress.escalation.write
    }

    /// EVAL stores a script that is new, which is a write. A slow script has that done beforehand,
    /// so that it need not be a writer, with its keys and the table of scripts, for all of its run.
    async fn store_slow_script(&self, batch: &mut ClientBatch) {
        let Some(text) = batch.take_slow_script_to_store() else { return };
        let (shared, server) = (Arc::clone(&self.core.shared), Arc::clone(&self.core.server));
        let storing = self.write(Vec::new(), move |txn| {
            shared.with_context(&*server, |context| {
                let call = &mut Call { txn, session: &mut Session::default(), context };
                match scripts::find_or_add(call, &text) {
                    Err(crate::Error::Txn(error)) => Err(error),
                    _ => Ok(()),
                }
            })
        });
        // After a failure the script meets the same one, and reports it.
        batch.escalation.write = storing.await.is_err();
    }

    /// The keys of the slow requests that are running. Background work skips them for now, since
    /// waiting for one would hold up the rest of its work.
    pub fn slow_keys(&self) -> foldhash::HashSet<NameHash> {
        self.writers.slow_keys()
    }

    /// Runs work that blocks on the store outside any transaction, on a thread of its own.
    pub async fn with_store<T, F>(&self, work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnOnce(&dyn Store) -> rutile_data::Result<T> + Send + 'static,
    {
        let store = Arc::clone(&self.core.store);
        let outcome = tokio::task::spawn_blocking(move || work(&*store)).await;
        outcome.map_err(|panic| panic.to_string())?.map_err(|error| error.to_string())
    }

    pub fn pacing(&self) -> &Pacing {
        &self.core.pacing
    }

    /// What commits have queued for the sweeper in slots since the last call.
    pub fn take_queued(&self) -> Queued {
        self.core.caches.take_queued()
    }

    /// Runs background work in a read-only transaction of its own.
    pub async fn read<T, F>(&self, work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_data::Result<T> + Send + 'static,
    {
        self.run_job(&self.readers, JobKeys::default(), work).await
    }

    /// Runs background work in a transaction of its own, again after each conflict, and returns
    /// once it is durable. After an error it may or may not have been applied.
    pub async fn write<T, F>(&self, keys: Vec<NameHash>, work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_data::Result<T> + Send + 'static,
    {
        self.run_job(&self.writers, JobKeys { keys, ..JobKeys::default() }, work).await
    }

    /// [`Self::write`] for work that nobody else's write to `names` may overlap, on any front end.
    pub async fn write_locking<T, F>(&self, db: Db, names: &[Bytes], work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_data::Result<T> + Send + 'static,
    {
        let keys = names.iter().map(|name| self.core.layout.name_hash(name)).collect();
        let names = names.to_vec();
        let records = move |txn: &mut Txn| names.iter().map(|it| txn.meta_key(db, it)).collect();
        let locks = self.read(records).await?;
        self.run_job(&self.writers, JobKeys { keys, locks, ..JobKeys::default() }, work).await
    }

    async fn run_job<T, F>(
        &self,
        workers: &Workers<SubmittedBatch>,
        JobKeys { keys, serves, locks }: JobKeys,
        mut work: F,
    ) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_data::Result<T> + Send + 'static,
    {
        let result = Arc::new(Mutex::new(None));
        let latest = Arc::clone(&result);
        let run =
            Box::new(move |txn: &mut Txn| work(txn).map(|value| *latest.lock() = Some(value)));
        // A job that locks its keys may wait on a network, and must hold up nothing else meanwhile.
        let class = if locks.is_empty() { TaskClass::Job } else { TaskClass::Slow };
        let mut batch = ClientBatch::new(Session::default());
        batch.job = Some(Job { run, serves, locks, failure: None });
        batch.escalation.alone = true;
        let mut batch =
            submit(workers, Task { class, keys, region: None, cost: 0, payload: batch }).await;
        self.report(&mut batch.events);
        let (failure, value) = (batch.job.and_then(|job| job.failure), result.lock().take());
        failure.map_or_else(|| value.ok_or_else(|| "the job did not run".into()), Err)
    }
}

#[derive(Default)]
struct JobKeys {
    /// The keys that the job may change.
    keys: Vec<NameHash>,
    serves: Vec<NameHash>,
    locks: Vec<Key>,
}

/// Hands a batch to the workers, and waits until it comes back.
async fn submit(
    workers: &Workers<SubmittedBatch>,
    task: Task<Box<ClientBatch>>,
) -> Box<ClientBatch> {
    let Task { class, keys, region, cost, payload: mut batch } = task;
    batch.waiting_since.get_or_insert_with(Instant::now);
    let (sender, receiver) = oneshot::channel();
    workers.submit(Task { class, keys, region, cost, payload: (batch, sender) });
    receiver.await.unwrap_or_else(|_listener_panicked| {
        let mut lost = Box::<ClientBatch>::default();
        lost.hang_up();
        lost
    })
}
