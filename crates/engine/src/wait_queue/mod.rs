//! This front end's blocked clients, in a queue for each key.
//!
//! A waiter ends exactly once. A group *claims* it before popping for it, and from then until the
//! group's commit has succeeded or failed, a timeout or disconnect is only noted. So an element is
//! never popped for a client that has been told that there was none.

mod changes;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};
use tokio::time::Instant;

pub use self::changes::WaiterChanges;
use crate::NameHash;
use crate::scheduler::WorkerId;

/// Buckets in which the latest wake-up of each key is remembered.
const WAKE_BUCKETS: usize = 1024;
/// How many announcements are kept for a slow peer connection. Polling makes up for any that it
/// misses.
const MAX_UNSENT_ANNOUNCEMENTS: usize = 1024;

/// Tells whether a client has closed its connection, without waiting.
pub type DisconnectCheck = Arc<dyn Fn() -> bool + Send + Sync>;

/// The encoded reply that ends a wait, or `None` to close the connection.
pub type Ending = Option<Vec<u8>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// Blocked by the group on this worker, which has not committed yet.
    Uncommitted(WorkerId),
    Waiting,
    Claimed,
    Ended,
}

struct State {
    status: Status,
    /// Once the status is `Ended`, this is how the wait ended. Before that, it is an ending that
    /// has been asked for.
    ending: Option<Ending>,
}

/// What a client waits for.
pub struct Wait<P> {
    pub client: u64,
    pub queues: Vec<(NameHash, QueueName)>,
    /// Whether the deletion of a key ends the wait too.
    pub ends_with_its_key: bool,
    pub timeout: Option<Duration>,
    pub disconnect_check: Option<DisconnectCheck>,
    /// What the caller needs to serve the client.
    pub payload: P,
}

pub struct Waiter<P> {
    pub payload: P,
    client: u64,
    queues: Vec<(NameHash, QueueName)>,
    ends_with_its_key: bool,
    /// Waiters are numbered as they arrive.
    order: u64,
    deadline: Option<Instant>,
    disconnect_check: Option<DisconnectCheck>,
    state: Mutex<State>,
    ended: Notify,
}

impl<P> Waiter<P> {
    pub fn order(&self) -> u64 {
        self.order
    }

    /// Returns the status to go back to if nothing is popped after all.
    fn claim(&self, worker: WorkerId) -> Option<Status> {
        // The connection's task may not have noticed yet that its client has left.
        if self.disconnect_check.as_ref().is_some_and(|disconnect_check| disconnect_check()) {
            return None;
        }
        let status = &mut self.state.lock().status;
        [Status::Waiting, Status::Uncommitted(worker)]
            .contains(status)
            .then(|| std::mem::replace(status, Status::Claimed))
    }

    /// Ends a wait that has been claimed and taken out of its queues.
    fn deliver(&self, ending: Ending) {
        *self.state.lock() = State { status: Status::Ended, ending: Some(ending) };
        self.ended.notify_one();
    }
}

/// A database and a key's name.
pub type QueueName = (u32, Bytes);

struct Queue<P> {
    /// The waiters, by order of arrival.
    waiters: BTreeMap<u64, Arc<Waiter<P>>>,
    /// How many of them are answered if the key is missing.
    dependents: usize,
}

impl<P> Queue<P> {
    fn insert(&mut self, waiter: &Arc<Waiter<P>>) {
        if self.waiters.insert(waiter.order, Arc::clone(waiter)).is_none() {
            self.dependents += usize::from(waiter.ends_with_its_key);
        }
    }

    /// Returns whether that leaves the queue empty.
    fn remove(&mut self, waiter: &Waiter<P>) -> bool {
        if self.waiters.remove(&waiter.order).is_some() {
            self.dependents -= usize::from(waiter.ends_with_its_key);
        }
        self.waiters.is_empty()
    }
}

struct Registry<P> {
    queues: HashMap<NameHash, HashMap<QueueName, Queue<P>>>,
    by_client: HashMap<u64, Arc<Waiter<P>>>,
    last_order: u64,
    /// Keys with a queue that may have been given data.
    signalled: HashSet<NameHash>,
}

pub struct WaitQueues<P> {
    registry: Mutex<Registry<P>>,
    is_occupied: AtomicBool,
    /// The wake-up counter. `woken_at` has its value at the latest wake-up of each bucket of keys.
    epoch: AtomicU64,
    woken_at: Vec<AtomicU64>,
    /// Notified when a key with waiters may have been given data.
    pub signals: Notify,
    announcements: broadcast::Sender<Arc<[NameHash]>>,
}

impl<P> Default for WaitQueues<P> {
    fn default() -> Self {
        Self {
            registry: Mutex::new(Registry {
                queues: HashMap::default(),
                by_client: HashMap::default(),
                last_order: 0,
                signalled: HashSet::default(),
            }),
            is_occupied: AtomicBool::new(false),
            epoch: AtomicU64::new(0),
            woken_at: std::iter::repeat_with(AtomicU64::default).take(WAKE_BUCKETS).collect(),
            signals: Notify::new(),
            announcements: broadcast::Sender::new(MAX_UNSENT_ANNOUNCEMENTS),
        }
    }
}

impl<P> WaitQueues<P> {
    /// The number of blocked clients.
    pub fn count(&self) -> usize {
        let is_blocked = |waiter: &&Arc<Waiter<P>>| {
            !matches!(waiter.state.lock().status, Status::Uncommitted(_))
        };
        self.registry.lock().by_client.values().filter(is_blocked).count()
    }

    /// The number of clients whose wait has a timeout.
    pub fn count_with_timeout(&self) -> usize {
        self.registry.lock().by_client.values().filter(|waiter| waiter.deadline.is_some()).count()
    }

    /// The number of keys that clients wait for, and of those whose deletion would end a wait.
    pub fn key_counts(&self) -> (usize, usize) {
        let registry = self.registry.lock();
        let queues = || registry.queues.values().flat_map(HashMap::values);
        (queues().count(), queues().filter(|queue| queue.dependents > 0).count())
    }

    /// Ends a client's wait with `reply`, and returns whether it was waiting.
    pub fn unblock(&self, client: u64, reply: impl FnOnce(&P) -> Ending) -> bool {
        let waiter = self.registry.lock().by_client.get(&client).cloned();
        let Some(waiter) = waiter else { return false };
        let mut state = waiter.state.lock();
        if state.status != Status::Waiting {
            return false;
        }
        *state = State { status: Status::Ended, ending: Some(reply(&waiter.payload)) };
        drop(state);
        self.dequeue(&waiter);
        waiter.ended.notify_one();
        true
    }

    /// Says that someone else's commit may have given these keys data.
    pub fn wake(&self, keys: &[NameHash]) {
        self.wake_after(keys, 0);
    }

    /// The same, where the waiters numbered up to `offered_up_to` have been offered the data already.
    fn wake_after(&self, keys: &[NameHash], offered_up_to: u64) {
        let epoch = self.epoch.fetch_add(1, SeqCst) + 1;
        for key in keys {
            self.woken_at[*key as usize / 2 % WAKE_BUCKETS].fetch_max(epoch, SeqCst);
        }
        self.signal(keys.iter().copied(), offered_up_to);
    }

    /// The keys that this front end's commits give data, for other front ends' waiters.
    pub fn subscribe_to_announcements(&self) -> broadcast::Receiver<Arc<[NameHash]>> {
        self.announcements.subscribe()
    }

    fn announce(&self, keys: &[NameHash], offered_up_to: u64) {
        self.wake_after(keys, offered_up_to);
        // This fails only when there is no other front end.
        let _ = self.announcements.send(keys.into());
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// Repeats the wake-ups since `epoch` that may have come before the waiter was in the queue.
    fn catch_up(&self, waiter: &Waiter<P>, epoch: u64) {
        let is_woken =
            |key: &NameHash| self.woken_at[*key as usize / 2 % WAKE_BUCKETS].load(SeqCst) > epoch;
        self.signal(waiter.queues.iter().map(|(key, _)| *key).filter(is_woken), 0);
    }

    fn signal(&self, keys: impl Iterator<Item = NameHash>, offered_up_to: u64) {
        if !self.is_occupied() {
            return;
        }
        let Registry { queues, signalled, .. } = &mut *self.registry.lock();
        let has_unseen = |queue: &Queue<P>| queue.waiters.keys().next_back() > Some(&offered_up_to);
        signalled.extend(
            keys.filter(|key| queues.get(key).is_some_and(|all| all.values().any(has_unseen))),
        );
        if !signalled.is_empty() {
            self.signals.notify_one();
        }
    }

    pub fn take_signalled(&self) -> Vec<NameHash> {
        self.registry.lock().signalled.drain().collect()
    }

    pub fn is_occupied(&self) -> bool {
        self.is_occupied.load(SeqCst)
    }

    pub fn keys(&self) -> Vec<NameHash> {
        self.registry.lock().queues.keys().copied().collect()
    }

    pub fn queue_names(&self, key: NameHash) -> Vec<QueueName> {
        self.registry.lock().queues.get(&key).into_iter().flat_map(HashMap::keys).cloned().collect()
    }

    /// The order number of the latest waiter, or zero if there is none. All who come later get a
    /// higher one.
    fn last_order(&self) -> u64 {
        if self.is_occupied() { self.registry.lock().last_order } else { 0 }
    }

    /// The first waiter in a queue whose order number is above `after`. For a key that is missing
    /// there is none, unless somebody in the queue stops waiting when the key goes.
    pub fn next_in_queue(
        &self,
        key: NameHash,
        name: &QueueName,
        after: u64,
        key_exists: bool,
    ) -> Option<Arc<Waiter<P>>> {
        let registry = self.registry.lock();
        let queue = registry
            .queues
            .get(&key)?
            .get(name)
            .filter(|queue| key_exists || queue.dependents > 0)?;
        let mut later = queue.waiters.range((Bound::Excluded(after), Bound::Unbounded));
        later.next().map(|(_, waiter)| Arc::clone(waiter))
    }

    /// Puts a client at the end of its keys' queues.
    fn enqueue(&self, worker: WorkerId, wait: Wait<P>) -> Arc<Waiter<P>> {
        let Wait { client, queues, ends_with_its_key, timeout, disconnect_check, payload } = wait;
        let mut registry = self.registry.lock();
        registry.last_order += 1;
        let waiter = Arc::new(Waiter {
            order: registry.last_order,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            state: Mutex::new(State { status: Status::Uncommitted(worker), ending: None }),
            ended: Notify::new(),
            payload,
            client,
            queues,
            ends_with_its_key,
            disconnect_check,
        });
        for (key, name) in &waiter.queues {
            let queue = registry.queues.entry(*key).or_default().entry(name.clone());
            queue.or_insert(Queue { waiters: BTreeMap::new(), dependents: 0 }).insert(&waiter);
        }
        registry.by_client.insert(client, Arc::clone(&waiter));
        self.is_occupied.store(true, SeqCst);
        waiter
    }

    /// Takes a waiter out of its queues, if it is still in them.
    fn dequeue(&self, waiter: &Waiter<P>) {
        let mut registry = self.registry.lock();
        for (key, name) in &waiter.queues {
            let Some(queues) = registry.queues.get_mut(key) else { continue };
            if queues.get_mut(name).is_some_and(|queue| queue.remove(waiter)) {
                queues.remove(name);
            }
            if queues.is_empty() {
                registry.queues.remove(key);
            }
        }
        if registry.by_client.get(&waiter.client).is_some_and(|own| own.order == waiter.order) {
            registry.by_client.remove(&waiter.client);
        }
        self.is_occupied.store(!registry.queues.is_empty(), SeqCst);
    }

    /// Moves a waiter that is in the status `from` on to `to`. If that leaves it waiting, an
    /// ending that was asked for meanwhile takes effect.
    fn release(&self, waiter: &Waiter<P>, from: Status, to: Status) {
        let mut state = waiter.state.lock();
        if state.status == from {
            state.status = to;
        }
        drop(state);
        self.end_if_asked(waiter);
    }

    /// Asks for an ending, and returns whether it took effect at once.
    fn ask_to_end(&self, waiter: &Waiter<P>, ending: Ending) -> bool {
        waiter.state.lock().ending.get_or_insert(ending);
        self.end_if_asked(waiter)
    }

    fn end_if_asked(&self, waiter: &Waiter<P>) -> bool {
        let mut state = waiter.state.lock();
        if state.status != Status::Waiting || state.ending.is_none() {
            return false;
        }
        state.status = Status::Ended;
        drop(state);
        self.dequeue(waiter);
        waiter.ended.notify_one();
        true
    }
}

/// A connection's handle on its wait. Dropping it leaves the queues.
pub struct Blocked<P> {
    pub waiters: Arc<WaitQueues<P>>,
    pub waiter: Arc<Waiter<P>>,
}

impl<P> Blocked<P> {
    /// Waits for data or the timeout. It is safe to cancel and call again, until it has completed.
    pub async fn wait_for_ending(&self, on_timeout: impl FnOnce(&P) -> Ending) -> Ending {
        let waiter = &*self.waiter;
        if let Some(deadline) = waiter.deadline {
            if tokio::time::timeout_at(deadline, waiter.ended.notified()).await.is_ok() {
                return waiter.state.lock().ending.take().flatten();
            }
            self.waiters.ask_to_end(waiter, on_timeout(&waiter.payload));
        }
        waiter.ended.notified().await;
        waiter.state.lock().ending.take().flatten()
    }

    /// Whether a group is serving it, so that its reply may be on the way.
    pub fn is_being_served(&self) -> bool {
        matches!(self.waiter.state.lock().status, Status::Claimed | Status::Ended)
    }

    /// Ends the wait without a reply, unless data is already on its way.
    pub fn abandon(&self) {
        self.waiters.ask_to_end(&self.waiter, None);
    }
}

impl<P> Drop for Blocked<P> {
    fn drop(&mut self) {
        self.abandon();
    }
}
