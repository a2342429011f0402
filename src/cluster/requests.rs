//! What one front end asks of all the others over its peer connections, and how they answer.
//!
//! A request is a list of words. The first is one of the names below, or that of a command
//! which acts on every front end. An empty answer means that the request was not understood.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use rutile_commands::executor::Executor;
use rutile_data::membership::LEASE_MS;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::frame::Frame;
use super::handshake::Secret;
use super::outbox::Outbox;
use crate::client::users;
use crate::jobs::evictor;
use crate::state::{Counted, State};

/// The users have changed.
pub const READ_USERS: Bytes = Bytes::from_static(b"read-users");
/// Asks for the key under which `masterauth` is sealed.
pub const SEND_MASTER_KEY: Bytes = Bytes::from_static(b"send-master-key");
/// Controls the session of HOTKEYS, and asks for its report.
pub const HOT_KEYS: Bytes = Bytes::from_static(b"hot-keys");
/// Asks when, and how often, the keys in the next word were last used.
pub const SEND_HEAT: Bytes = Bytes::from_static(b"send-heat");

/// How long to wait for answers. By then a front end that has died has left the membership.
const ANSWER_TIME: Duration = Duration::from_millis(LEASE_MS * 3 / 2);
const RETRY_TIME: Duration = Duration::from_millis(100);
/// Each client that waits for the other front ends has a thread to itself.
const MAX_WAITING_CLIENTS: u64 = 128;

/// What to do about a front end that is in the membership, and to which there is no connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfDisconnected {
    Skip,
    /// Wait until the connection is up, or the front end has left.
    Wait,
}

/// What the other front ends have made of a request.
#[derive(Clone, Copy, Default)]
pub struct Relayed {
    /// The sum of their answers.
    pub count: u64,
    /// How many of them gave none.
    pub silent: usize,
}

/// A peer connection that this front end has dialled.
pub struct Peer {
    outbox: Arc<Outbox>,
    /// The requests that it has yet to answer. Each has a client or a job waiting.
    open: Mutex<HashMap<u64, oneshot::Sender<Bytes>>>,
}

impl Peer {
    pub fn take_answer(&self, number: u64, body: Bytes) {
        if let Some(asker) = self.open.lock().remove(&number) {
            // This fails if the asker has given up.
            let _ = asker.send(body);
        }
    }

    async fn ask(&self, number: u64, words: Vec<Bytes>, deadline: Instant) -> Option<Bytes> {
        let (asker, answer) = oneshot::channel();
        self.open.lock().insert(number, asker);
        self.outbox.push(&Frame::Request { number, words });
        let answered = async {
            tokio::select! {
                biased;
                answer = answer => answer.ok(),
                () = self.outbox.ended() => None,
            }
        };
        let answer = timeout_at(deadline, answered).await;
        self.open.lock().remove(&number);
        answer.ok().flatten()
    }
}

#[derive(Default)]
pub struct Peers {
    connected: Mutex<HashMap<Secret, Arc<Peer>>>,
    last_request: AtomicU64,
    waiting_clients: Arc<AtomicU64>,
}

impl Peers {
    pub fn add(&self, secret: Secret, outbox: Arc<Outbox>) -> Arc<Peer> {
        let peer = Arc::new(Peer { outbox, open: Mutex::default() });
        self.connected.lock().insert(secret, peer.clone());
        peer
    }

    pub fn remove(&self, secret: &Secret) {
        self.connected.lock().remove(secret);
    }
}

/// The other front ends in the membership, or `None` if that cannot be read.
fn others(state: &State) -> Option<Vec<Secret>> {
    let membership = state.membership.borrow();
    Some(membership.as_ref()?.others.iter().map(|other| other.identity.secret).collect())
}

/// The answer of each other front end, or `None` for one that is alive and has given none.
pub async fn ask_all(
    state: &State,
    words: Vec<Bytes>,
    if_disconnected: IfDisconnected,
) -> Vec<Option<Bytes>> {
    if !state.has_other_front_ends() {
        return Vec::new();
    }
    let deadline = Instant::now() + ANSWER_TIME;
    let connected = || state.peers.connected.lock().keys().copied().collect();
    let (mut waiting, mut answers): (Vec<Secret>, _) =
        (others(state).unwrap_or_else(connected), Vec::new());
    loop {
        let mut asking = JoinSet::new();
        for secret in &waiting {
            let Some(peer) = state.peers.connected.lock().get(secret).cloned() else { continue };
            let (secret, words) = (*secret, words.clone());
            let number = state.peers.last_request.fetch_add(1, Relaxed) + 1;
            asking.spawn(async move { Some((secret, peer.ask(number, words, deadline).await?)) });
        }
        for (secret, answer) in asking.join_all().await.into_iter().flatten() {
            waiting.retain(|other| *other != secret);
            answers.push(Some(answer));
        }
        if let Some(alive) = others(state) {
            waiting.retain(|other| alive.contains(other));
        }
        if waiting.is_empty()
            || if_disconnected == IfDisconnected::Skip
            || Instant::now() >= deadline
        {
            answers.extend(waiting.iter().map(|_| None));
            return answers;
        }
        state.membership_is_stale.notify_one();
        sleep(RETRY_TIME).await;
    }
}

/// [`ask_all`] for a client's command. It blocks.
pub fn gather(state: &State, words: Vec<Bytes>) -> Vec<Option<Bytes>> {
    if !state.has_other_front_ends() {
        return Vec::new();
    }
    let waiting = Counted::new(&state.peers.waiting_clients);
    if waiting.others >= MAX_WAITING_CLIENTS {
        return vec![None; others(state).map_or(1, |others| others.len())];
    }
    let asking = ask_all(state, words, IfDisconnected::Wait);
    tokio::task::block_in_place(|| Handle::current().block_on(asking))
}

/// Has the other front ends run their part of a command. It blocks.
pub fn relay(state: &State, words: Vec<Bytes>) -> Relayed {
    let mut relayed = Relayed::default();
    for answer in gather(state, words) {
        match answer.and_then(|mut answer| answer.try_get_u64().ok()) {
            Some(count) => relayed.count += count,
            None => relayed.silent += 1,
        }
    }
    relayed
}

/// What a peer needs to be told when a connection to it comes up: a pause that is under way.
pub fn standing_request(state: &State) -> Option<Frame> {
    let (rest, all) = state.pause.rest()?;
    let mode = if all { "all" } else { "write" };
    let words = vec!["client|pause".into(), rest.as_millis().to_string().into(), mode.into()];
    Some(Frame::Request { number: 0, words })
}

/// Acts on another front end's request, and puts the answer into `outbox`.
pub fn answer(
    state: &Arc<State>,
    executor: &Arc<Executor>,
    outbox: &Arc<Outbox>,
    number: u64,
    words: &[Bytes],
) {
    let outbox = outbox.clone();
    let send = move |body: Vec<u8>| outbox.push(&Frame::Answer { number, body: body.into() });
    match words {
        [name] if *name == READ_USERS => {
            let catching_up = users::catch_up(state.clone(), executor.clone());
            tokio::spawn(async move {
                catching_up.await;
                send(vec![1]);
            });
        }
        [name] if *name == SEND_MASTER_KEY => send(state.keyring.key()),
        [name, action, plan] if *name == HOT_KEYS => {
            send(state.answer_about_hot_keys(action, plan.clone()))
        }
        [name, ids] if *name == SEND_HEAT => send(evictor::describe_heat(state, ids)),
        _ => {
            let count = state.with_context(|context| crate::admin::relay::obey(context, words));
            send(count.map(|count| count.to_be_bytes().into()).unwrap_or_default());
        }
    }
}
