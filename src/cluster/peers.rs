//! The connections between front ends, which carry messages, wake-ups, invalidations and requests.
//!
//! Each front end dials every other in the membership. On that connection it sends its subscriptions
//! and the keys that it has given data, and gets back the messages for its subscribers. So a
//! connection that is up has lost nothing, and after one was down the dialler knows which of its
//! subscribers may have missed a message, and closes them. Blocked clients also poll.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use rutile_commands::executor::Executor;
use rutile_data::membership::{Identity, LEASE_MS, MAX_NODES};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, interval, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::client::TlsStream;

use super::frame::Frame;
use super::handshake::{self, Secret};
use super::outbox::Outbox;
use super::requests;
use crate::Config;
use crate::net::listener;
use crate::state::{Counted, State, read};

/// The limit on incoming connections: one from each other front end, and as many again whose peers
/// have died unnoticed.
const MAX_INCOMING: usize = 2 * MAX_NODES as usize;
/// The timeout for connecting with the handshake, for confirming a subscription, and for joining.
const STEP_TIME: Duration = Duration::from_secs(5);
const RETRY_TIME: Duration = Duration::from_millis(500);
/// A process that dies closes its sockets one by one, so the first probe may come too early.
const PROBE_PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(20), RETRY_TIME];
const POLL_TIME: Duration = Duration::from_millis(2);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A peer connection that is silent this long is dead.
const SILENCE_TIME: Duration = Duration::from_millis(LEASE_MS);
/// A front end that is still in the membership this long after its connection failed is alive.
const OUTAGE_TIME: Duration = Duration::from_millis(2 * LEASE_MS);

/// The socket at which the other front ends reach this one.
pub struct PeerSocket {
    socket: TcpListener,
    acceptor: TlsAcceptor,
}

impl PeerSocket {
    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }
}

/// The address from which a socket that is bound to `wildcard` reaches PD. Whoever else reaches PD
/// most likely reaches that too. Connecting a datagram socket finds it out, and sends nothing.
pub fn ip_towards_pd(config: &Config, wildcard: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((wildcard, 0)).ok()?;
    config.pd.iter().find(|pd| socket.connect(pd).is_ok())?;
    Some(socket.local_addr().ok()?.ip())
}

/// Starts listening, and returns what the others need to know to connect.
pub fn open(config: &Config, runtime: &Runtime) -> anyhow::Result<(PeerSocket, Identity)> {
    let _context = runtime.enter();
    let address =
        SocketAddr::new(config.bind.first().context("`bind` is empty")?.ip, config.link_port);
    let listener = listener::listen(address, config)
        .with_context(|| format!("cannot listen for front ends on {address}"))?;
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() && config.link_address.is_empty() {
        address.set_ip(ip_towards_pd(config, address.ip()).context(
            "cannot tell at which address other front ends reach this one: set `link-address`",
        )?);
    }
    let address = Some(config.link_address.clone())
        .filter(|own| !own.is_empty())
        .unwrap_or(address.to_string());
    tracing::info!("other front ends reach this one at {address}");
    let secret = rand::random();
    let listener = PeerSocket { socket: listener, acceptor: handshake::acceptor(&secret)? };
    Ok((listener, Identity { secret, address }))
}

/// Waits, for a bounded time, until a front end that has just started knows the others'
/// subscriptions and can tell them of its own.
pub async fn joined(state: &State) {
    let others =
        state.membership.borrow().as_ref().map_or(0, |membership| membership.others.len() as u64);
    let connected = async {
        while read(&state.counters.peers_tried) < others || !state.broker.has_all_mirrors() {
            sleep(POLL_TIME).await;
        }
    };
    if timeout(STEP_TIME, connected).await.is_err() {
        tracing::warn!("starting before all other front ends have linked to this one");
    }
}

pub async fn flushed(state: &State) {
    while !state.broker.is_flushed() {
        sleep(POLL_TIME).await;
    }
}

/// Completes once every connected front end knows of the changes to subscriptions so far. A
/// connection on which that takes too long is cut.
pub async fn confirm_subscriptions(state: &State) {
    let deadline = Instant::now() + STEP_TIME;
    let syncs: Vec<_> =
        state.broker.peer_outboxes().into_iter().map(|outbox| (outbox.sync(), outbox)).collect();
    for (number, outbox) in syncs {
        if timeout_at(deadline, outbox.synced(number)).await.is_err() {
            outbox.cut();
        }
    }
}

pub async fn accept(listener: PeerSocket, state: Arc<State>, executor: Arc<Executor>) {
    let mut peers = JoinSet::new();
    loop {
        tokio::select! {
            Some(ended) = peers.join_next() => tracing::debug!("a link from another front end ended: {ended:?}"),
            accepted = listener.socket.accept(), if peers.len() < MAX_INCOMING => match accepted {
                Ok((stream, _)) => {
                    let acceptor = listener.acceptor.clone();
                    peers.spawn(serve_accepted(stream, acceptor, state.clone(), executor.clone()));
                }
                Err(_) => sleep(RETRY_TIME).await,
            },
        }
    }
}

async fn serve_accepted(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    state: Arc<State>,
    executor: Arc<Executor>,
) -> io::Result<()> {
    listener::tune((&stream).into(), &state)?;
    let stream = timeout(STEP_TIME, acceptor.accept(stream)).await??;
    let (_counted, outbox) =
        (Counted::new(&state.counters.incoming_peer_connections), Arc::<Outbox>::default());
    let ((reader, mut writer), mirror) = (tokio::io::split(stream), state.broker.mirror(&outbox));
    let listen = async {
        let mut reader = BufReader::new(reader);
        loop {
            match Frame::read(&mut reader, SILENCE_TIME).await? {
                Frame::Wake(keys) => {
                    state.waiters.wake(&keys);
                    state.counters.wake_ups.fetch_add(1, Relaxed);
                }
                Frame::Hello(id) => {
                    mirror.set_cluster_id(id);
                    state.membership_is_stale.notify_one();
                }
                Frame::Tracking(is_on) => state.trackers.set_listening(&outbox, is_on),
                Frame::Interest { topic, count, name } => mirror.set_count(topic, name, count),
                Frame::Sync(number) => {
                    outbox.push(&Frame::Synced { number, has_published: mirror.complete() });
                }
                Frame::Request { number, words } => {
                    requests::answer(&state, &executor, &outbox, number, &words);
                }
                _ => {}
            }
        }
    };
    let failure = tokio::select! {
        failure = listen => failure,
        failure = outbox.drain(&mut writer) => failure,
    };
    state.trackers.set_listening(&outbox, false);
    failure
}

/// Keeps a connection to each other front end in the membership.
pub async fn dial_all(state: Arc<State>) {
    let (mut membership, mut connections) =
        (state.membership.subscribe(), HashMap::<Secret, JoinHandle<()>>::new());
    loop {
        connections.retain(|_, connection| !connection.is_finished());
        for other in membership.borrow_and_update().iter().flat_map(|membership| &membership.others)
        {
            let start = || tokio::spawn(stay_connected(other.identity.clone(), state.clone()));
            connections.entry(other.identity.secret).or_insert_with(start);
        }
        if membership.changed().await.is_err() {
            return;
        }
    }
}

/// Ends when the connection is down and the peer has left the membership. A lease that lapses only
/// because the store is slow thus costs no messages.
async fn stay_connected(peer: Identity, state: Arc<State>) {
    let (mut is_first, mut outage_ends) = (true, Some(Instant::now() + OUTAGE_TIME));
    loop {
        match timeout(STEP_TIME, dial(&peer, &state)).await.unwrap_or_else(|late| Err(late.into()))
        {
            Ok(stream) => {
                let ended = follow(stream, peer.secret, &state, is_first).await;
                tracing::debug!("the link to {:?} ended: {ended:?}", peer.address);
                outage_ends = Some(Instant::now() + OUTAGE_TIME);
                if state.is_announced(&peer) {
                    tokio::spawn(report_if_dead(peer.clone(), state.clone()));
                }
            }
            Err(error) if is_first => {
                tracing::warn!("no link to the front end at {:?}: {error:#}", peer.address);
                state.counters.peers_tried.fetch_add(1, Relaxed);
            }
            Err(_) => {}
        }
        is_first = false;
        // The peer's writes go unheard, and one that it began before it died may yet take effect.
        state.invalidate(None);
        sleep(RETRY_TIME).await;
        let has_left =
            state.membership.borrow().as_ref().is_some_and(|membership| {
                membership.others.iter().all(|other| other.identity != peer)
            });
        if has_left {
            state.invalidate(None);
            return;
        }
        if outage_ends.take_if(|end| *end <= Instant::now()).is_some() {
            tracing::warn!("messages from the front end at {:?} do not arrive", peer.address);
            drop_subscribers(&state, state.broker.subscribed_clients());
        }
    }
}

/// A peer whose connection has broken, and at whose address nothing listens, has ended. Clients ask
/// for a new slot map just then, and some not again for many seconds, so this does not wait for its
/// lease.
async fn report_if_dead(peer: Identity, state: Arc<State>) {
    for pause in PROBE_PAUSES {
        sleep(pause).await;
        if let Ok(Err(error)) = timeout(STEP_TIME, TcpStream::connect(&peer.address)).await
            && error.kind() == io::ErrorKind::ConnectionRefused
        {
            return state.report_dead(peer);
        }
    }
}

async fn dial(peer: &Identity, state: &State) -> anyhow::Result<TlsStream<TcpStream>> {
    let stream = TcpStream::connect(&peer.address).await?;
    listener::tune((&stream).into(), state)?;
    handshake::connect(stream, &peer.secret).await
}

/// Serves a connection that this front end has dialled, until it fails.
async fn follow(
    stream: TlsStream<TcpStream>,
    secret: Secret,
    state: &State,
    is_first: bool,
) -> io::Result<()> {
    let (outbox, mut announcements) =
        (Arc::<Outbox>::default(), state.waiters.subscribe_to_announcements());
    let in_slot_map = state.endpoint().filter(|endpoint| endpoint.is_cluster);
    outbox.push(&Frame::Hello(in_slot_map.map(|endpoint| endpoint.id.into())));
    state.trackers.set_dialled(&outbox, true);
    let peer = state.peers.add(secret, outbox.clone());
    requests::standing_request(state).inspect(|request| outbox.push(request));
    state.hot_keys_invitation().inspect(|request| outbox.push(request));
    let (_attachment, mut earlier_subscribers) = state.broker.follow(&outbox);
    state.counters.peers_tried.fetch_add(is_first.into(), Relaxed);
    let (reader, mut writer) = tokio::io::split(stream);
    let listen = async {
        let mut reader = BufReader::new(reader);
        loop {
            match Frame::read(&mut reader, SILENCE_TIME).await? {
                Frame::Message(message) => state.deliver(&[message]),
                Frame::Invalidate(keys) => state.invalidate(keys),
                Frame::Synced { number, has_published } => {
                    // Only from its first answer on are all of its writes announced here.
                    if number == 1 {
                        state.invalidate(None);
                    }
                    let earlier = std::mem::take(&mut earlier_subscribers);
                    if has_published {
                        drop_subscribers(state, earlier);
                    }
                    outbox.confirm(number);
                }
                Frame::Answer { number, body } => peer.take_answer(number, body),
                _ => {}
            }
        }
    };
    let speak = async {
        let mut heartbeats = interval(HEARTBEAT_INTERVAL);
        loop {
            tokio::select! {
                _ = heartbeats.tick() => { outbox.sync(); }
                // Announcements that were missed are made up for by polling.
                keys = announcements.recv() => if let Ok(keys) = keys {
                    outbox.push(&Frame::Wake(keys.to_vec()));
                },
            }
        }
    };
    let failure = tokio::select! {
        failure = listen => failure,
        failure = speak => failure,
        failure = outbox.drain(&mut writer) => failure,
    };
    state.peers.remove(&secret);
    state.trackers.set_dialled(&outbox, false);
    outbox.cut();
    failure
}

/// Closes subscribers that may have missed a message, so that they know to catch up.
fn drop_subscribers(state: &State, clients: Vec<u64>) {
    let alive = clients.into_iter().filter_map(|id| state.clients.get(id));
    let count = alive.filter(|client| client.kill()).count();
    if count > 0 {
        tracing::warn!(
            "closing {count} subscribers that may have missed another front end's messages"
        );
        state.counters.dropped_for_gaps.fetch_add(count as u64, Relaxed);
    }
}
