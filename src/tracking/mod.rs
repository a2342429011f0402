//! Client-side trackers: tells clients when keys that they may have cached change.
//!
//! It is a [`Listener`]. A read is entered into the [`Table`] only after it has run, so a write may
//! have been announced in between. Each read therefore carries the count of invalidations from before
//! its snapshot, and one that may have been raced is invalidated at once, after its reply.
//!
//! A front end with tracking clients asks all others for the names of the keys that they change.
//! Whenever it cannot be sure to have heard of all, it tells its clients to drop everything.

mod table;

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_commands::executor::{Executor, Listener};
use rutile_commands::tracking::{Mode, Tracking};
use rutile_data::{Events, KeyAccess, transfer};

use self::table::Table;
use crate::client::{Client, Push};
use crate::cluster::frame::Frame;
use crate::cluster::outbox::Outbox;
use crate::state::State;

/// How often the store is asked whether an import has replaced the keys, which nobody announces.
const IMPORT_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A commit that has been given up on can no longer take effect after this long.
const LATE_COMMIT_TIME: Duration = Duration::from_secs(5);

struct Tracker {
    client: Arc<Client>,
    options: Arc<Tracking>,
}

#[derive(Default)]
struct Registry {
    trackers: HashMap<u64, Tracker>,
    table: Table,
    /// The clients of each prefix, in broadcast mode.
    prefixes: BTreeMap<Bytes, Vec<u64>>,
    /// The connections on which other front ends have asked for our changes.
    listening_peers: Vec<Arc<Outbox>>,
    /// The connections on which we ask other front ends for their changes.
    dialled_peers: Vec<Arc<Outbox>>,
    /// What the store last said of imports, once it has been asked.
    last_import: Option<Bytes>,
    /// Until then, a commit of unknown outcome may change keys without a word.
    doubt_ends: Option<Instant>,
}

#[derive(Default)]
pub struct Trackers {
    registry: Mutex<Registry>,
    /// Whether anybody, here or on another front end, wants to hear of changes.
    is_active: AtomicBool,
    /// Counts invalidations. It changes only under the registry's lock.
    invalidations: AtomicU64,
}

impl Trackers {
    /// For [`rutile_commands::Session::invalidations_seen`].
    pub fn invalidations(&self) -> u64 {
        self.invalidations.load(SeqCst)
    }

    /// The clients, keys, pairs of a key and a client, and prefixes.
    pub fn counts(&self) -> [usize; 4] {
        let registry = self.registry.lock();
        let (keys, items) = registry.table.counts();
        [registry.trackers.len(), keys, items, registry.prefixes.len()]
    }

    fn next_invalidation(&self) -> u64 {
        self.invalidations.fetch_add(1, SeqCst) + 1
    }

    fn change(&self, change: impl FnOnce(&mut Registry)) {
        let registry = &mut *self.registry.lock();
        let had_trackers = !registry.trackers.is_empty();
        change(registry);
        let has_trackers = !registry.trackers.is_empty();
        if has_trackers != had_trackers {
            registry.table.clear(self.next_invalidation());
            registry.last_import = None;
            registry
                .dialled_peers
                .iter()
                .for_each(|peer| peer.push(&Frame::Tracking(has_trackers)));
        }
        self.is_active.store(has_trackers || !registry.listening_peers.is_empty(), SeqCst);
    }

    /// Starts, changes or ends a client's tracking.
    pub fn set_tracking(&self, client: &Arc<Client>, options: Option<&Arc<Tracking>>) {
        self.change(|Registry { trackers, prefixes, .. }| {
            for prefix in trackers.remove(&client.id).iter().flat_map(|old| &old.options.prefixes) {
                let clients = prefixes.entry(prefix.clone()).or_default();
                clients.retain(|id| *id != client.id);
                if clients.is_empty() {
                    prefixes.remove(prefix);
                }
            }
            let Some(options) = options else { return };
            for prefix in &options.prefixes {
                prefixes.entry(prefix.clone()).or_default().push(client.id);
            }
            trackers
                .insert(client.id, Tracker { client: client.clone(), options: options.clone() });
        });
    }

    /// Notes whether the front end that has dialled this connection wants our changes.
    pub fn set_listening(&self, peer: &Arc<Outbox>, is_listening: bool) {
        self.change(|registry| {
            registry.listening_peers.retain(|other| !Arc::ptr_eq(other, peer));
            registry.listening_peers.extend(is_listening.then(|| peer.clone()));
        });
    }

    /// Notes whether a connection that this front end has dialled is up.
    pub fn set_dialled(&self, peer: &Arc<Outbox>, is_up: bool) {
        self.change(|registry| {
            registry.dialled_peers.retain(|other| !Arc::ptr_eq(other, peer));
            if is_up {
                peer.push(&Frame::Tracking(!registry.trackers.is_empty()));
                registry.dialled_peers.push(peer.clone());
            }
        });
    }
}

impl Listener for Invalidator {
    fn wants_changed_keys(&self) -> bool {
        self.0.trackers.is_active.load(SeqCst)
    }

    fn outcome_is_unknown(&self) {
        self.0.trackers.registry.lock().doubt_ends = Some(Instant::now() + LATE_COMMIT_TIME);
    }

    fn on_events(&self, events: &Events) {
        if events.accesses().is_empty() {
            return;
        }
        let registry = &mut *self.0.trackers.registry.lock();
        if !registry.listening_peers.is_empty()
            && let Some(frame) = Frame::invalidation(events.accesses())
        {
            registry.listening_peers.iter().for_each(|peer| peer.push(&frame));
        }
        self.0.apply_accesses(registry, events.accesses());
    }
}

pub struct Invalidator(pub Arc<State>);

impl State {
    /// Tells this front end's clients of changes that it has not made itself. `None` is all keys.
    pub fn invalidate(&self, keys: Option<Vec<Bytes>>) {
        let accesses = match keys {
            Some(keys) => {
                keys.into_iter().map(|key| KeyAccess::Changed { key, by: None }).collect()
            }
            None => vec![KeyAccess::Flushed],
        };
        self.apply_accesses(&mut self.trackers.registry.lock(), &accesses);
    }

    /// Brings the table down to `tracking-table-max-keys`.
    pub fn trim_tracking_table(&self) {
        self.evict(&mut self.trackers.registry.lock());
    }

    /// Tells one client to drop all that it has cached.
    pub fn invalidate_client(&self, client: u64) {
        if let Some(tracker) = self.trackers.registry.lock().trackers.get(&client) {
            self.send_invalidation(tracker, None);
        }
    }

    /// `accesses` are those of one batch, in order.
    fn apply_accesses(&self, registry: &mut Registry, accesses: &[KeyAccess]) {
        let Registry { trackers, table, prefixes, .. } = registry;
        if trackers.is_empty() {
            return;
        }
        // Decided first, since the batch's own writes are in order with its reads, and race none.
        let was_raced = Vec::from_iter(accesses.iter().map(|access| {
            matches!(access, KeyAccess::Read { key, since, .. } if table.has_changed(key, *since))
        }));
        let mut broadcasts = BTreeMap::<(u64, &Bytes), Vec<Bytes>>::new();
        for (access, was_raced) in accesses.iter().zip(was_raced) {
            match access {
                KeyAccess::Read { key, client, .. } => match trackers.get(client) {
                    Some(own) if was_raced => self.send_invalidation(own, Some(vec![key.clone()])),
                    Some(_) => table.add(key, *client, |other| trackers.contains_key(&other)),
                    None => {}
                },
                KeyAccess::Changed { key, by } => {
                    let told = |id: &u64| {
                        trackers
                            .get(id)
                            .filter(|it| !it.options.skips_own_writes || Some(*id) != *by)
                    };
                    let readers = table.invalidate(key, self.trackers.next_invalidation());
                    self.tell_readers(readers.iter().filter_map(told), key);
                    for (prefix, clients) in prefixes_of(prefixes, key) {
                        for tracker in clients.iter().filter_map(told).filter(|it| it.may_read(key))
                        {
                            let keys = broadcasts.entry((tracker.client.id, prefix)).or_default();
                            keys.push(key.clone());
                        }
                    }
                }
                KeyAccess::Flushed => {
                    table.clear(self.trackers.next_invalidation());
                    trackers.values().for_each(|tracker| self.send_invalidation(tracker, None));
                }
            }
        }
        for ((client, _), mut keys) in broadcasts {
            keys.sort_unstable();
            keys.dedup();
            self.send_invalidation(&trackers[&client], Some(keys));
        }
        self.evict(registry);
    }

    fn evict(&self, Registry { trackers, table, .. }: &mut Registry) {
        let max_keys = self.config.read().max_tracked_keys;
        while let Some((key, readers)) = table.evict(max_keys) {
            self.tell_readers(readers.iter().filter_map(|id| trackers.get(id)), &key);
        }
    }

    /// A client that has changed to broadcast mode since its read hears only of its prefixes.
    fn tell_readers<'a>(&self, readers: impl Iterator<Item = &'a Tracker>, key: &Bytes) {
        for reader in readers.filter(|reader| reader.options.mode != Mode::Broadcast) {
            self.send_invalidation(reader, Some(vec![key.clone()]));
        }
    }

    fn send_invalidation(&self, Tracker { client, options }: &Tracker, keys: Option<Vec<Bytes>>) {
        let push = Push::Invalidation { keys, is_redirected: options.redirect.is_some() };
        match options.redirect.map(|id| self.clients.get(id).ok_or(id)) {
            None => client.post_invalidation(push),
            Some(Ok(target)) => target.post_invalidation(push),
            Some(Err(id)) => {
                options.is_redirect_broken.store(true, SeqCst);
                client.post_invalidation(Push::BrokenRedirect(id));
            }
        }
    }
}

impl Tracker {
    /// A broadcast must not show a user the names of keys that are closed to it.
    fn may_read(&self, key: &[u8]) -> bool {
        self.client.attributes.lock().account.as_ref().is_none_or(|account| account.may_read(key))
    }
}

/// Drops all caches after changes that nobody announces: those of `rutile import`, which writes to a
/// shared store without joining the front ends, and those of a commit that takes effect late.
pub async fn watch_for_silent_changes(state: Arc<State>, executor: Arc<Executor>) {
    while state.sleep_unless_stopping(IMPORT_POLL_INTERVAL).await {
        let ended = state.trackers.registry.lock().doubt_ends.take_if(|end| *end <= Instant::now());
        if ended.is_some() {
            let mut events = Events::default();
            events.note_access(KeyAccess::Flushed);
            Invalidator(state.clone()).on_events(&events);
        }
        if state.trackers.counts()[0] > 0 {
            check_for_import(&state, &executor).await;
        }
    }
}

/// Drops all caches if an import has replaced the keys since the last call.
pub async fn check_for_import(state: &State, executor: &Executor) {
    let read = executor.read(transfer::last_import).await;
    let mut registry = state.trackers.registry.lock();
    // If the first look fails, whatever the next one finds counts as a change.
    let before = match read.clone() {
        Ok(now) => registry.last_import.replace(now),
        Err(_) => {
            registry.last_import.get_or_insert_default();
            return;
        }
    };
    if before.is_some_and(|before| Ok(before) != read) {
        state.apply_accesses(&mut registry, &[KeyAccess::Flushed]);
    }
}

/// The entries whose prefix starts `key`, found without visiting the others.
fn prefixes_of<'a, T>(
    prefixes: &'a BTreeMap<Bytes, T>,
    key: &'a [u8],
) -> impl Iterator<Item = (&'a Bytes, &'a T)> {
    let mut rest = Some(key);
    std::iter::from_fn(move || {
        loop {
            let up_to = (Bound::Unbounded, Bound::Included(rest?));
            let found @ (prefix, _) = prefixes.range::<[u8], _>(up_to).next_back()?;
            let common = prefix.iter().zip(key).take_while(|(a, b)| a == b).count();
            if common == prefix.len() {
                rest = common.checked_sub(1).map(|shorter| &key[..shorter]);
                return Some(found);
            }
            rest = Some(&key[..common]);
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_prefixes_of_a_key_are_found() {
        let all = ["", "a", "aa", "ab", "abb", "abc:", "abc:1", "abd", "b"];
        let prefixes = BTreeMap::from(all.map(|prefix| (Bytes::from(prefix), ())));
        for key in ["", "a", "abc", "abc:2", "abc:12", "c"] {
            let found = Vec::from_iter(prefixes_of(&prefixes, key.as_bytes()).map(|it| it.0));
            let expected = Vec::from_iter(all.iter().rev().filter(|it| key.starts_with(**it)));
            assert_eq!(found, expected, "{key}");
        }
    }
}
