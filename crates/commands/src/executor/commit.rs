//! What a worker does with a group: snapshot, run, commit, run again after a conflict, release.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use rutile_data::{
    Caches, Error, Events, Footprint, KeyAccess, Layout, NameHash, Txn, counters_number,
};
use rutile_engine::Worker;
use rutile_engine::wait_queue::WaiterChanges;
use rutile_kv::{Key, Snapshot, Store, WriteBatch};
use rutile_txn::retry::{self, Failure, OPTIMISTIC_ATTEMPTS, Retryable};
use tokio::sync::oneshot;

use super::Core;
use super::attempt::{self, Attempt, Budget};
use super::batch::ClientBatch;
use super::blocked::{BlockedCommand, Blocking};
use super::listener::Delivery;

/// However long a batch has waited for its keys, the store gets this share of its timeout.
const MIN_TIMEOUT_SHARE: u32 = 4;
/// A group of independent requests waits this long for its locks. Then each goes on by itself, so
/// that only those wait which need the locked keys.
const SHARED_LOCK_WAIT: Duration = Duration::from_millis(100);

/// A batch, and the way back to its connection.
pub type SubmittedBatch = (Box<ClientBatch>, oneshot::Sender<Box<ClientBatch>>);

pub struct Group {
    #[allow(clippy::vec_box, reason = "batches are boxed to cross channels cheaply")]
    pub batches: Vec<Box<ClientBatch>>,
    senders: Vec<oneshot::Sender<Box<ClientBatch>>>,
    changes: WaiterChanges<BlockedCommand>,
    /// How long a read may take before the group gives up and [breaks up](super::stalls). With `None`
    /// a read may use the whole of the store's timeout.
    first_wait: Option<Duration>,
}

impl Group {
    fn new(core: &Core, worker: &Worker<SubmittedBatch>, members: Vec<SubmittedBatch>) -> Self {
        let (batches, senders): (Vec<Box<ClientBatch>>, _) = members.into_iter().unzip();
        let has_stalled = batches.iter().any(|batch| batch.escalation.has_stalled);
        if has_stalled {
            worker.yield_place(&[]);
        }
        let is_patient = has_stalled || batches.iter().any(|batch| batch.escalation.alone);
        let requests = batches.iter().map(|batch| batch.span).sum();
        let first_wait = (!is_patient).then(|| core.stalls.first_wait(requests));
        Self { batches, senders, changes: WaiterChanges::new(worker.id), first_wait }
    }

    /// Hands the batches back to their connections, and answers the blocked clients that were served.
    pub fn release(self) {
        self.changes.deliver();
        for (batch, sender) in self.batches.into_iter().zip(self.senders) {
            // The receiver is gone only if the server is stopping.
            let _ = sender.send(batch);
        }
    }

    /// How long the store may keep the group waiting: what its oldest batch has left.
    fn timeout(&self, store: &dyn Store) -> Duration {
        let oldest = self.batches.iter().min_by_key(|batch| batch.waiting_since);
        let left = store.timeout().saturating_sub(oldest.map_or(Duration::ZERO, |it| it.waited()));
        left.max(store.timeout() / MIN_TIMEOUT_SHARE)
    }

    fn read_timeout(&self, store: &dyn Store) -> Duration {
        self.timeout(store).min(self.first_wait.unwrap_or(Duration::MAX))
    }

    /// Whether some of its batches could get on while others wait. Not if they all share a key.
    fn is_separable(&self) -> bool {
        let [first, others @ ..] = &self.batches[..] else { return false };
        let mut shared: HashSet<_> = first.keys().collect();
        for other in others {
            shared = other.keys().filter(|key| shared.contains(key)).collect();
        }
        !others.is_empty() && shared.is_empty()
    }

    /// Runs the group once over a snapshot, which was taken after its last batch joined. Also
    /// returns whether the changed keys were listed.
    fn attempt<'s>(
        &mut self,
        core: &Core,
        snapshot: &'s dyn Snapshot,
        writer_id: Option<u32>,
    ) -> Result<(Txn<'s>, bool), Error> {
        let Core { layout, waiters, caches, .. } = core;
        let Self { batches, changes, .. } = self;
        let began = (snapshot.round_trip_micros() > 0).then(Instant::now);
        batches.iter_mut().for_each(|batch| batch.rewind());
        let expected = batches.iter().flat_map(|batch| batch.keys());
        let mut txn = Txn::with_caches(snapshot, *layout, writer_id, caches, expected)?;
        let wanted = core.listeners.wanted(&mut txn)?;
        let is_alone = batches.iter().any(|batch| batch.escalation.alone);
        let budget = if is_alone { Budget::UNLIMITED } else { Budget::SHARED };
        core.shared.with_context(&*core.server, |context| {
            let wait_queues = writer_id.map(|_| Blocking { waiters, changes, context, layout });
            Attempt { context, budget, wanted, wait_queues }.run_batching_reads(&mut txn, batches)
        })?;
        began.filter(|_| !is_alone).inspect(|began| core.stalls.record(began.elapsed()));
        Ok((txn, wanted.changed_keys))
    }

    fn retry_or_fail(&mut self, core: &Core, failure: Failure<Error>) {
        let error = match failure {
            Failure::LockTimeout(_) if self.is_separable() => {
                self.changes.undo_attempt(&core.waiters);
                for batch in &mut self.batches {
                    batch.rewind();
                    batch.escalation.separate = true;
                }
                return;
            }
            Failure::LockTimeout(error) | Failure::Refused(error) => error,
            Failure::Unknown(cause) => return self.hang_up(core, &cause),
        };
        self.changes.undo_attempt(&core.waiters);
        let is_transient = matches!(error, Error::Store(rutile_kv::Error::Unavailable(_)));
        let was_hasty = is_transient && self.first_wait.is_some();
        if !was_hasty {
            tracing::warn!("a group of commands failed: {error}");
        }
        let is_lone_batch = self.batches.len() == 1;
        for batch in &mut self.batches {
            // A batch with time left goes back with nothing done, and so asks for a worker again.
            let has_time_left = was_hasty || batch.waited() < core.store.timeout();
            if is_transient && batch.job.is_none() && has_time_left {
                batch.rewind();
                batch.escalation.separate |= was_hasty;
                batch.escalation.has_stalled |= was_hasty && is_lone_batch;
            } else {
                core.shared.with_context(&*core.server, |context| {
                    attempt::run_without_data(batch, context, Some(&error.to_string()));
                });
            }
        }
    }

    fn hang_up(&mut self, core: &Core, cause: &str) {
        tracing::error!("closing the connections of a group whose outcome is unknown: {cause}");
        self.changes.hang_up(&core.waiters);
        core.listeners.0.iter().for_each(|listener| listener.outcome_is_unknown());
        for batch in &mut self.batches {
            batch.hang_up();
            batch.job.iter_mut().for_each(|job| job.failure = Some(cause.into()));
        }
    }
}

fn catching_panics<T>(
    work: impl FnOnce() -> Result<T, Failure<Error>>,
) -> Result<T, Failure<Error>> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Failure::Unknown("a worker panicked".into())))
}

pub fn read(core: &Core, worker: &Worker<SubmittedBatch>, members: Vec<SubmittedBatch>) {
    let mut group = Group::new(core, worker, members);
    let outcome = catching_panics(|| {
        let snapshot = core.store.snapshot_within(group.read_timeout(&*core.store));
        let snapshot = snapshot.map_err(|error| Failure::Refused(error.into()))?;
        group.attempt(core, &*snapshot, None).map(drop).map_err(Failure::Refused)
    });
    if let Err(failure) = outcome {
        group.retry_or_fail(core, failure);
    }
    group.release();
}

/// A group on its way through the retry loop.
struct Writing<'a> {
    core: &'a Core,
    worker: &'a Worker<SubmittedBatch>,
    group: Group,
    /// It has met a conflict, or expects one.
    is_contended: bool,
    /// The keys that the latest attempt has written, where another attempt costs round trips.
    written: HashSet<NameHash>,
    /// The contended keys that it locks, for its [turn](super::turns).
    turn_keys: Vec<NameHash>,
    attempt_began: Option<Instant>,
    /// Whether the latest attempt has listed the keys that it changed.
    has_listed_keys: bool,
    has_announced: bool,
    commit_began: Option<Instant>,
    /// What the latest attempt has touched.
    footprint: Footprint,
}

impl Writing<'_> {
    /// Takes in the batches that wait for the group's keys.
    fn top_up(&mut self) {
        for (batch, sender) in self.worker.top_up() {
            self.group.batches.push(batch);
            self.group.senders.push(sender);
        }
    }
}

impl Retryable for Writing<'_> {
    type Error = Error;

    fn attempt(&mut self, snapshot: &dyn Snapshot) -> Result<Option<WriteBatch>, Error> {
        self.attempt_began = (!self.turn_keys.is_empty()).then(Instant::now);
        let Self { core, group, .. } = self;
        let counters = counters_number(core.node_id.load(Relaxed), self.worker.id);
        let (mut txn, has_listed_keys) = group.attempt(core, snapshot, Some(counters))?;
        self.footprint = txn.take_footprint();
        let Some(mut writes) = txn.finish()? else { return Ok(None) };
        if snapshot.round_trip_micros() > 0 {
            let records = writes.writes.iter();
            self.written =
                records.filter_map(|(key, _)| Layout::name_hash_of_record(key)).collect();
        }
        // The store hands the events to the listeners, since only it knows the order of the commits.
        let events = group.batches.iter_mut().map(|batch| &mut batch.events);
        let events: Vec<_> =
            events.filter(|it| it.has_announcements()).map(std::mem::take).collect();
        self.has_announced = !events.is_empty();
        if self.has_announced {
            let deliveries = core.deliveries.clone();
            writes.on_durable =
                Some(Box::new(move || _ = deliveries.send(Delivery::Events(events))));
        }
        self.has_listed_keys = has_listed_keys || !self.footprint.changes_keys_or_catalog;
        writes.has_more_work = self.worker.has_large_backlog();
        self.commit_began = Some(Instant::now());
        Ok(Some(writes))
    }

    fn expect_contention(&mut self) -> Vec<Key> {
        let Core { turns, layout, caches, waiters, .. } = self.core;
        // A slow request would hold its locks for long, and may yet do without them.
        let is_slow = || self.group.batches.iter().any(|batch| batch.escalation.alone);
        if turns.is_idle() || !self.turn_keys.is_empty() || is_slow() {
            return Vec::new();
        }
        let named: HashSet<_> = self.group.batches.iter().flat_map(|batch| batch.keys()).collect();
        let (now, mut records) = (Instant::now(), Vec::new());
        let mut lock_at = now;
        for (db, name) in named {
            let key = layout.name_hash(name);
            if let Some(turn) = turns.next_turn(key, now) {
                lock_at = lock_at.max(turn.lock_at);
                self.turn_keys.push(key);
                records.push(caches.meta_key(layout, db, name));
            }
        }
        if !records.is_empty() {
            self.is_contended = true;
            self.worker.yield_place(&[]);
            std::thread::sleep(lock_at - now);
            self.top_up();
            self.group.changes.epoch = waiters.epoch();
        }
        records
    }

    fn writer_lock(&self) -> Option<Key> {
        Some(Caches::writer_lock(counters_number(self.core.node_id.load(Relaxed), self.worker.id)))
    }

    fn locks_against_all_writers(&self) -> Vec<Key> {
        self.core.caches.locks_against_all_writers()
    }

    fn is_conflict_exempt(&self, record: &[u8]) -> bool {
        Layout::is_conflict_exempt(record)
    }

    fn conflicted(&mut self, conflicts: usize, locks: &[Key]) {
        self.core.caches.note_conflict(&self.footprint);
        self.core.stats.conflicts.fetch_add(1, Relaxed);
        self.is_contended = true;
        if conflicts == 1 && !self.written.is_empty() {
            let named = self.group.batches.iter().flat_map(|batch| batch.keys());
            let named = named.map(|(_, name)| self.core.layout.name_hash(name));
            let written = named.filter(|key| self.written.remove(key));
            self.core.turns.note_conflict(written, Instant::now());
        }
        // From here on a slow read must not break the group up. Its batches would start over with no
        // count of conflicts, and might never get to take locks.
        self.group.first_wait = None;
        if conflicts <= OPTIMISTIC_ATTEMPTS {
            self.top_up();
        }
        if !locks.is_empty() {
            let keys = locks.iter().filter_map(|record| Layout::name_hash_of_record(record));
            self.worker.yield_place(&Vec::from_iter(keys));
        }
        self.group.changes.epoch = self.core.waiters.epoch();
    }

    fn timeouts(&self, store: &dyn Store) -> (Duration, Duration) {
        let timeout = self.group.timeout(store);
        let is_separable = self.is_contended && self.group.is_separable();
        (
            if is_separable { SHARED_LOCK_WAIT.min(timeout) } else { timeout },
            self.group.read_timeout(store),
        )
    }
}

pub fn write(core: &Core, worker: &Worker<SubmittedBatch>, members: Vec<SubmittedBatch>) {
    let mut group = Group::new(core, worker, members);
    group.changes.epoch = core.waiters.epoch();
    let jobs = group.batches.iter().flat_map(|batch| &batch.job);
    let locks = jobs.flat_map(|job| job.locks.clone()).collect();
    let mut writing = Writing {
        core,
        worker,
        group,
        is_contended: false,
        written: HashSet::default(),
        turn_keys: Vec::new(),
        attempt_began: None,
        has_listed_keys: false,
        has_announced: false,
        commit_began: None,
        footprint: Footprint::default(),
    };
    let outcome = catching_panics(|| retry::run(&*core.store, locks, &mut writing));
    if let Some(began) = writing.attempt_began {
        core.turns.note_turn(&writing.turn_keys, began.elapsed(), Instant::now());
    }
    let Writing { mut group, has_listed_keys, has_announced, commit_began, footprint, .. } =
        writing;
    if matches!(outcome, Ok(true) | Err(Failure::Unknown(_))) {
        core.pacing.spend(footprint.expiry_entries_added);
        core.caches.note_commit(footprint);
    }
    let commit_began = commit_began.filter(|_| matches!(outcome, Ok(true)));
    let has_unlisted_keys = match outcome {
        Ok(has_committed) => has_committed && !has_listed_keys,
        Err(ref failure) => matches!(failure, Failure::Unknown(_)),
    };
    match outcome {
        Ok(_) => group.changes.commit(&core.waiters),
        Err(failure) => group.retry_or_fail(core, failure),
    }

    let (stats, listeners) = (Arc::clone(&core.stats), Arc::clone(&core.listeners));
    let deliveries = core.deliveries.clone();
    // Even a group that changed nothing may have read what is not durable yet.
    core.store.when_durable(Box::new(move || {
        if let Some(time) = commit_began.map(|start| start.elapsed()) {
            stats.count_commit(&group.batches, time);
            listeners.0.iter().for_each(|listener| listener.commit_took(time));
        }
        // The changed keys are not known, because a client began to cache while the group ran or the
        // outcome is unknown. So every client's cache is dropped, as after a flush.
        if has_unlisted_keys && listeners.want_changed_keys() {
            let mut events = Events::default();
            events.note_access(KeyAccess::Flushed);
            let _ = deliveries.send(Delivery::Events(vec![events]));
        }
        let has_news = has_announced
            || group.changes.has_served()
            || group.batches.iter().any(|batch| batch.events.has_announcements());
        match has_news {
            true => _ = deliveries.send(Delivery::Replies(group)),
            false => group.release(),
        }
    }));
}
