//! This front end's blocked clients, in a line for each key.
//!
//! A waiter ends exactly once. A group *claims* it before popping for it, and from then until the
//! group's commit has succeeded or failed, a timeout or disconnect is only noted. So an element is
//! never popped for a client that has been told that there was none.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use rutile_commands::{Invocation, Session, Wait};
use rutile_resp::Reply;
use rutile_types::{Db, KeyId};
use tokio::sync::{Notify, broadcast};
use tokio::time::Instant;

/// Buckets in which the latest wake-up of each key is remembered.
const WAKE_BUCKETS: usize = 1024;
/// Announcements kept for a slow link. Those that it misses are made up for by polling.
const MAX_UNSENT_ANNOUNCEMENTS: usize = 1024;

/// Tells whether a client has closed its connection, without waiting.
pub type Probe = Arc<dyn Fn() -> bool + Send + Sync>;

/// The encoded reply that ends a wait, or `None` to close the connection.
pub type Ending = Option<Vec<u8>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    /// Blocked by the group on this lane, which has not committed yet.
    Fresh(usize),
    Waiting,
    Claimed,
    Ended,
}

struct State {
    status: Status,
    /// Once the status is `Ended`, the ending. Before that, one that has been asked for.
    ending: Option<Ending>,
}

pub(crate) struct Waiter {
    pub session: Session,
    pub invocation: Invocation,
    pub wait: Wait,
    pub key_ids: Vec<KeyId>,
    order: u64,
    deadline: Option<Instant>,
    is_gone: Option<Probe>,
    state: Mutex<State>,
    ended: Notify,
}

impl Waiter {
    pub fn order(&self) -> u64 {
        self.order
    }

    /// Returns the status to go back to if nothing is popped after all.
    pub fn claim(&self, lane: usize) -> Option<Status> {
        // The connection's task may not have noticed yet that its client has left.
        if self.is_gone.as_ref().is_some_and(|is_gone| is_gone()) {
            return None;
        }
        let status = &mut self.state.lock().status;
        [Status::Waiting, Status::Fresh(lane)]
            .contains(status)
            .then(|| std::mem::replace(status, Status::Claimed))
    }

    pub fn encode(&self, reply: &Reply) -> Ending {
        let mut output = Vec::new();
        reply.encode(self.session.protocol, &mut output);
        Some(output)
    }

    /// Ends a wait that has been claimed and taken out of its lines.
    pub fn deliver(&self, ending: Ending) {
        *self.state.lock() = State { status: Status::Ended, ending: Some(ending) };
        self.ended.notify_one();
    }
}

/// A database and a key's name.
pub(crate) type LineName = (Db, Bytes);

#[derive(Default)]
struct Line {
    /// By order of arrival.
    waiters: BTreeMap<u64, Arc<Waiter>>,
    /// How many of them are answered if the key is missing.
    dependents: usize,
}

impl Line {
    fn insert(&mut self, waiter: &Arc<Waiter>) {
        if self.waiters.insert(waiter.order, Arc::clone(waiter)).is_none() {
            self.dependents += usize::from(waiter.wait.awaited.ends_with_its_key());
        }
    }

    /// Returns whether that leaves the line empty.
    fn remove(&mut self, waiter: &Waiter) -> bool {
        if self.waiters.remove(&waiter.order).is_some() {
            self.dependents -= usize::from(waiter.wait.awaited.ends_with_its_key());
        }
        self.waiters.is_empty()
    }
}

#[derive(Default)]
struct Registry {
    lines: HashMap<KeyId, HashMap<LineName, Line>>,
    by_client: HashMap<u64, Arc<Waiter>>,
    last_order: u64,
    /// Keys with a line that may have been given data.
    stirred: HashSet<KeyId>,
}

pub struct Waiters {
    registry: Mutex<Registry>,
    is_occupied: AtomicBool,
    /// Counts wake-ups.
    epoch: AtomicU64,
    woken_at: Vec<AtomicU64>,
    pub(crate) stirring: Notify,
    announcements: broadcast::Sender<Arc<[KeyId]>>,
}

impl Default for Waiters {
    fn default() -> Self {
        Self {
            registry: Mutex::default(),
            is_occupied: AtomicBool::new(false),
            epoch: AtomicU64::new(0),
            woken_at: std::iter::repeat_with(AtomicU64::default).take(WAKE_BUCKETS).collect(),
            stirring: Notify::new(),
            announcements: broadcast::Sender::new(MAX_UNSENT_ANNOUNCEMENTS),
        }
    }
}

impl Waiters {
    /// The number of blocked clients.
    pub fn count(&self) -> usize {
        let is_blocked =
            |waiter: &&Arc<Waiter>| !matches!(waiter.state.lock().status, Status::Fresh(_));
        self.registry.lock().by_client.values().filter(is_blocked).count()
    }

    /// Ends a client's wait with `reply`, and returns whether it was waiting.
    pub fn unblock(&self, client: u64, reply: &Reply) -> bool {
        let waiter = self.registry.lock().by_client.get(&client).cloned();
        waiter.is_some_and(|waiter| self.leave(&waiter, waiter.encode(reply)))
    }

    /// Says that someone else's commit may have given these keys data.
    pub fn wake(&self, keys: &[KeyId]) {
        self.wake_after(keys, 0);
    }

    /// The same, where those up to the order `seen` are known to have nothing to gain.
    fn wake_after(&self, keys: &[KeyId], seen: u64) {
        let epoch = self.epoch.fetch_add(1, SeqCst) + 1;
        for key in keys {
            self.woken_at[*key as usize / 2 % WAKE_BUCKETS].fetch_max(epoch, SeqCst);
        }
        self.stir(keys.iter().copied(), seen);
    }

    /// The keys that this front end's commits give data, for other front ends' waiters.
    pub fn announcements(&self) -> broadcast::Receiver<Arc<[KeyId]>> {
        self.announcements.subscribe()
    }

    pub(crate) fn announce(&self, keys: &[KeyId], seen: u64) {
        self.wake_after(keys, seen);
        // This fails only when there is no other front end.
        let _ = self.announcements.send(keys.into());
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// Repeats the wake-ups since `epoch` that may have come before the waiter was in line.
    pub(crate) fn catch_up(&self, waiter: &Waiter, epoch: u64) {
        let is_woken =
            |key: &KeyId| self.woken_at[*key as usize / 2 % WAKE_BUCKETS].load(SeqCst) > epoch;
        self.stir(waiter.key_ids.iter().copied().filter(is_woken), 0);
    }

    fn stir(&self, keys: impl Iterator<Item = KeyId>, seen: u64) {
        if !self.is_occupied() {
            return;
        }
        let Registry { lines, stirred, .. } = &mut *self.registry.lock();
        let has_unseen = |line: &Line| line.waiters.keys().next_back() > Some(&seen);
        stirred.extend(
            keys.filter(|key| lines.get(key).is_some_and(|all| all.values().any(has_unseen))),
        );
        if !stirred.is_empty() {
            self.stirring.notify_one();
        }
    }

    pub(crate) fn take_stirred(&self) -> Vec<KeyId> {
        self.registry.lock().stirred.drain().collect()
    }

    pub(crate) fn is_occupied(&self) -> bool {
        self.is_occupied.load(SeqCst)
    }

    pub(crate) fn keys(&self) -> Vec<KeyId> {
        self.registry.lock().lines.keys().copied().collect()
    }

    pub(crate) fn lines(&self, key: KeyId) -> Vec<LineName> {
        self.registry.lock().lines.get(&key).into_iter().flat_map(HashMap::keys).cloned().collect()
    }

    /// No client that is waiting has a higher order, and all that come later do. Zero if there is none.
    pub(crate) fn last_order(&self) -> u64 {
        if self.is_occupied() { self.registry.lock().last_order } else { 0 }
    }

    /// The first in a line who arrived after the one with the order `after`. For a missing key there
    /// is none unless that can end somebody's wait.
    pub(crate) fn next_in_line(
        &self,
        key: KeyId,
        name: &LineName,
        after: u64,
        key_exists: bool,
    ) -> Option<Arc<Waiter>> {
        let registry = self.registry.lock();
        let line =
            registry.lines.get(&key)?.get(name).filter(|line| key_exists || line.dependents > 0)?;
        let mut later = line.waiters.range((Bound::Excluded(after), Bound::Unbounded));
        later.next().map(|(_, waiter)| Arc::clone(waiter))
    }

    /// Puts a client at the end of its keys' lines. `key_ids` are those of `wait.keys`.
    pub(crate) fn enlist(
        &self,
        lane: usize,
        (mut invocation, wait): (Invocation, Wait),
        key_ids: Vec<KeyId>,
        session: Session,
        is_gone: Option<Probe>,
    ) -> Arc<Waiter> {
        wait.awaited.pin(&mut invocation.words);
        let mut registry = self.registry.lock();
        registry.last_order += 1;
        let waiter = Arc::new(Waiter {
            order: registry.last_order,
            deadline: wait.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            state: Mutex::new(State { status: Status::Fresh(lane), ending: None }),
            ended: Notify::new(),
            session,
            invocation,
            wait,
            key_ids,
            is_gone,
        });
        for (key, name) in waiter.key_ids.iter().zip(&waiter.wait.keys) {
            let line =
                registry.lines.entry(*key).or_default().entry((waiter.session.db, name.clone()));
            line.or_default().insert(&waiter);
        }
        registry.by_client.insert(waiter.session.id, Arc::clone(&waiter));
        self.is_occupied.store(true, SeqCst);
        waiter
    }

    /// Takes a waiter out of its lines, if it is still in them.
    pub(crate) fn strike(&self, waiter: &Waiter) {
        let mut registry = self.registry.lock();
        for (key, name) in waiter.key_ids.iter().zip(&waiter.wait.keys) {
            let Some(lines) = registry.lines.get_mut(key) else { continue };
            let name = (waiter.session.db, name.clone());
            if lines.get_mut(&name).is_some_and(|line| line.remove(waiter)) {
                lines.remove(&name);
            }
            if lines.is_empty() {
                registry.lines.remove(key);
            }
        }
        if registry.by_client.get(&waiter.session.id).is_some_and(|own| own.order == waiter.order) {
            registry.by_client.remove(&waiter.session.id);
        }
        self.is_occupied.store(!registry.lines.is_empty(), SeqCst);
    }

    /// Moves a waiter that is in the status `from` on to `to`. If that leaves it waiting, an
    /// ending that was asked for meanwhile takes effect.
    pub(crate) fn release(&self, waiter: &Waiter, from: Status, to: Status) {
        let mut state = waiter.state.lock();
        if state.status == from {
            state.status = to;
        }
        drop(state);
        self.end_if_asked(waiter);
    }

    /// Asks for an ending, and returns whether it took effect at once.
    fn leave(&self, waiter: &Waiter, ending: Ending) -> bool {
        waiter.state.lock().ending.get_or_insert(ending);
        self.end_if_asked(waiter)
    }

    fn end_if_asked(&self, waiter: &Waiter) -> bool {
        let mut state = waiter.state.lock();
        if state.status != Status::Waiting || state.ending.is_none() {
            return false;
        }
        state.status = Status::Ended;
        drop(state);
        self.strike(waiter);
        waiter.ended.notify_one();
        true
    }
}

/// A connection's hold on its wait. Dropping it leaves the lines.
pub struct Blocked {
    pub(crate) waiters: Arc<Waiters>,
    pub(crate) waiter: Arc<Waiter>,
}

impl Blocked {
    /// Waits for data or the timeout. It is safe to cancel and call again, until it has completed.
    pub async fn ending(&self) -> Ending {
        let waiter = &*self.waiter;
        if let Some(deadline) = waiter.deadline {
            if tokio::time::timeout_at(deadline, waiter.ended.notified()).await.is_ok() {
                return waiter.state.lock().ending.take().flatten();
            }
            self.waiters.leave(waiter, waiter.encode(&Reply::NullArray));
        }
        waiter.ended.notified().await;
        waiter.state.lock().ending.take().flatten()
    }

    /// Ends the wait without a reply, unless data is already on its way.
    pub fn abandon(&self) {
        self.waiters.leave(&self.waiter, None);
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        self.abandon();
    }
}
