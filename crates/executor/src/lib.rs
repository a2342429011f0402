//! The group executor: the path of every command to the store.
//!
//! A connection hands over the units that it has read as one [`Slice`]. A *lane* takes the slices
//! that are waiting, from all connections, and runs them as one *group*: one transaction, one
//! commit. Replies are released only once that commit is durable. No timer waits for a group to
//! fill, so a lone client gets a group of one, and groups grow with the load. While such work is quick,
//! a connection does it in the lane's stead: see [`shortcut`].
//!
//! Correctness comes from the store, which fails a commit that conflicts; the group then runs
//! again. Scheduling only makes conflicts rare.

mod group;
mod lane;
mod lookout;
mod pace;
mod queue;
mod serving;
mod shortcut;
mod slice;
mod unit;
mod waiters;
mod waker;
mod warming;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::thread::JoinHandle;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::diagnostics::Histogram;
use rutile_commands::scripting::STACK_BYTES;
use rutile_commands::{Host, Session};
use rutile_store::{Key, Store};
use rutile_types::caps::Rules;
use rutile_types::{Cached, Db, Directory, KeyId, Layout, Txn};

use self::lookout::Lookout;
use self::pace::Pace;
use self::queue::Queue;
pub use self::slice::Slice;
use self::slice::{Escalation, Job, Route};
pub use self::waiters::{Blocked, Ending, Probe, Waiters};

/// Lanes that write. Each uses a slot of its own, counted from the executor's first.
pub const WRITE_LANES: u32 = 8;
/// Lanes that read, beyond those that run shared groups.
const SPARE_READ_LANES: usize = 8;
/// Reads that reach a lane mostly wait for the disk, which serves many at once.
const MIN_LOCAL_READS: usize = 16;
/// On a remote store a lane mostly waits, so several run side by side whatever the number of cores.
const REMOTE_SHARED_GROUPS: usize = 4;

#[derive(Default)]
pub struct Stats {
    pub commits: AtomicU64,
    /// The units in those commits' groups.
    pub committed_units: AtomicU64,
    pub conflicts: AtomicU64,
    pub group_units: Histogram,
    /// From the start of each commit until it is durable.
    pub commit_micros: Histogram,
    pub total_commit_micros: AtomicU64,
}

struct Engine {
    store: Arc<dyn Store>,
    host: Arc<dyn Host>,
    layout: Layout,
    directory: Mutex<Directory>,
    rules: Arc<Cached<Rules>>,
    first_slot: AtomicU32,
    readers: Queue,
    writers: Queue,
    waiters: Arc<Waiters>,
    stats: Arc<Stats>,
    /// Of a shared writing group.
    group_pace: Pace,
    /// Of a unit of work in reads that the cache could not answer.
    read_pace: Pace,
    lookout: Lookout,
}

/// Dropping it finishes the work that is waiting.
pub struct Executor {
    engine: Arc<Engine>,
    lanes: Vec<JoinHandle<()>>,
}

impl Executor {
    pub fn start(
        store: Arc<dyn Store>,
        layout: Layout,
        host: Arc<dyn Host>,
        waiters: Arc<Waiters>,
        stats: Arc<Stats>,
    ) -> std::io::Result<Self> {
        // On a local store one writing group at a time is fastest: it never conflicts.
        let (reading, writing) = match store.is_remote() {
            true => (REMOTE_SHARED_GROUPS, REMOTE_SHARED_GROUPS),
            false => (std::thread::available_parallelism()?.get().max(MIN_LOCAL_READS), 1),
        };
        let engine = Arc::new(Engine {
            store,
            host,
            layout,
            directory: Mutex::default(),
            rules: Arc::default(),
            first_slot: AtomicU32::new(0),
            readers: Queue::new(reading + SPARE_READ_LANES, reading),
            writers: Queue::new(WRITE_LANES as usize, writing),
            waiters,
            stats,
            group_pace: Pace::new(shortcut::QUICK_GROUP),
            read_pace: Pace::new(shortcut::QUICK_READ),
            lookout: Lookout::default(),
        });
        let mut executor = Self { engine, lanes: Vec::new() };
        executor.spawn("read lane", reading + SPARE_READ_LANES, lane::serve_reads)?;
        executor.spawn("write lane", WRITE_LANES as usize, lane::serve_writes)?;
        executor.spawn("lookout", 1, |engine| engine.lookout.watch())?;
        Ok(executor)
    }

    fn spawn(&mut self, name: &str, count: usize, serve: fn(&Engine)) -> std::io::Result<()> {
        for _ in 0..count {
            let engine = Arc::clone(&self.engine);
            self.lanes.push(
                std::thread::Builder::new()
                    .name(name.into())
                    .stack_size(STACK_BYTES)
                    .spawn(move || serve(&engine))?,
            );
        }
        Ok(())
    }

    /// Executors that share a store avoid conflicts by using different slots.
    pub fn set_first_slot(&self, slot: u32) {
        self.engine.first_slot.store(slot, Ordering::Relaxed);
    }

    /// Runs some of the slice's units, in order, and adds their replies to its output. Call it
    /// until the slice is empty.
    pub async fn advance(&self, mut slice: Box<Slice>) -> Box<Slice> {
        let engine = &self.engine;
        slice = match slice.plan() {
            Route::Here => {
                group::run_without_data(&mut slice, &*engine.host, None);
                slice
            }
            Route::Read if engine.read_here(&mut slice) => slice,
            Route::Read => engine.readers.submit(slice, Vec::new()).await,
            Route::Write => engine.write(slice).await,
        };
        slice.settle(&*engine.host, &engine.waiters);
        slice
    }

    /// Background work leaves these keys for later, since waiting for one would hold up the rest.
    pub fn slowly_held(&self) -> foldhash::HashSet<KeyId> {
        self.engine.writers.slowly_held()
    }

    /// Runs background work in a read-only transaction of its own.
    pub async fn read<T, F>(&self, work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_types::Result<T> + Send + 'static,
    {
        run_job(&self.engine.readers, Vec::new(), Vec::new(), work).await
    }

    /// Runs background work in a transaction of its own, again after each conflict, and returns
    /// once it is durable. After an error it may or may not have been applied.
    pub async fn write<T, F>(&self, keys: Vec<KeyId>, work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_types::Result<T> + Send + 'static,
    {
        run_job(&self.engine.writers, keys, Vec::new(), work).await
    }

    /// [`Self::write`] for work that nobody else's write to `names` may overlap, on any front end.
    pub async fn write_holding<T, F>(&self, db: Db, names: &[Bytes], work: F) -> Result<T, String>
    where
        T: Send + 'static,
        F: FnMut(&mut Txn) -> rutile_types::Result<T> + Send + 'static,
    {
        let (directory, layout) =
            (self.read(|txn| Ok(txn.directory())).await?, &self.engine.layout);
        let mut holds: Vec<_> =
            names.iter().map(|name| directory.meta_key(layout, db, name)).collect();
        holds.sort_unstable();
        holds.dedup();
        let keys = names.iter().map(|name| layout.key_id(name)).collect();
        run_job_holding(&self.engine.writers, keys, Vec::new(), holds, work).await
    }
}

async fn run_job<T, F>(
    queue: &Queue,
    keys: Vec<KeyId>,
    serves: Vec<KeyId>,
    work: F,
) -> Result<T, String>
where
    T: Send + 'static,
    F: FnMut(&mut Txn) -> rutile_types::Result<T> + Send + 'static,
{
    run_job_holding(queue, keys, serves, Vec::new(), work).await
}

async fn run_job_holding<T, F>(
    queue: &Queue,
    keys: Vec<KeyId>,
    serves: Vec<KeyId>,
    holds: Vec<Key>,
    mut work: F,
) -> Result<T, String>
where
    T: Send + 'static,
    F: FnMut(&mut Txn) -> rutile_types::Result<T> + Send + 'static,
{
    let result = Arc::new(Mutex::new(None));
    let latest = Arc::clone(&result);
    let run = Box::new(move |txn: &mut Txn| work(txn).map(|value| *latest.lock() = Some(value)));
    let mut slice = Slice::new(Session::default());
    slice.job = Some(Job { run, serves, holds, failure: None });
    slice.escalation = Escalation { alone: true, write: false };
    let failure = queue.submit(slice, keys).await.job.and_then(|job| job.failure);
    let value = result.lock().take();
    failure.map_or_else(|| value.ok_or_else(|| "the job did not run".into()), Err)
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.engine.readers.close();
        self.engine.writers.close();
        self.engine.lookout.close();
        for lane in self.lanes.drain(..) {
            // A panic has been logged where it happened.
            let _ = lane.join();
        }
    }
}
