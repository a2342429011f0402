//! The connections between front ends, which carry published messages and wake-ups.
//!
//! Each front end dials every other in the roster. On that connection it sends its subscriptions
//! and the keys that it has given data, and gets back the messages for its subscribers. So a
//! connection that is up has lost nothing, and after one was down the dialler knows which of its
//! subscribers may have missed a message, and closes them. Blocked clients also poll.
//!
//! ```text
//! listener: 32 random bytes
//! dialler:  HMAC-SHA-256 of those, keyed with the listener's secret from the roster; 32 random bytes
//! listener: HMAC-SHA-256 of those and "listener", with the same key
//! both:     frames
//! ```

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use hmac::{Hmac, Mac};
use rutile_types::roster::{Identity, LEASE_MS, MAX_SEATS};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, interval, sleep, timeout, timeout_at};

use super::frame::Frame;
use super::outbox::Outbox;
use crate::state::{Counted, State, read};
use crate::{Config, listener};

/// One from each other front end, and as many again whose peers have died unnoticed.
const MAX_INCOMING: usize = 2 * MAX_SEATS as usize;
/// For connecting with the handshake, for confirming a subscription, and for joining.
const STEP_TIME: Duration = Duration::from_secs(5);
const RETRY_TIME: Duration = Duration::from_millis(500);
const POLL_TIME: Duration = Duration::from_millis(2);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A link that is silent this long is dead.
const SILENCE_TIME: Duration = Duration::from_millis(LEASE_MS);
/// A front end that is still in the roster this long after its link failed is alive.
const OUTAGE_TIME: Duration = Duration::from_millis(2 * LEASE_MS);
/// Keeps either side's proof from serving as the other's.
const LISTENER: &[u8] = b"listener";

type Secret = [u8; 32];

/// Starts listening, and returns what the others need to know to connect.
pub fn open(config: &Config, runtime: &Runtime) -> anyhow::Result<(TcpListener, Identity)> {
    let _context = runtime.enter();
    let address =
        SocketAddr::new(config.bind.first().context("`bind` is empty")?.ip, config.link_port);
    let listener = listener::listen(address)
        .with_context(|| format!("cannot listen for front ends on {address}"))?;
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() && config.link_address.is_empty() {
        // The others can reach PD, so they most likely reach the address from which we do.
        // Connecting a datagram socket finds it out, and sends nothing.
        let socket = UdpSocket::bind((address.ip(), 0))?;
        let routed = config.pd.iter().any(|pd| socket.connect(pd).is_ok());
        anyhow::ensure!(
            routed,
            "cannot tell at which address other front ends reach this one: set `link-address`"
        );
        address.set_ip(socket.local_addr()?.ip());
    }
    let address = Some(config.link_address.clone())
        .filter(|own| !own.is_empty())
        .unwrap_or(address.to_string());
    tracing::info!("other front ends reach this one at {address}");
    Ok((listener, Identity { secret: rand::random(), address }))
}

fn proof(secret: &Secret, challenge: &[u8]) -> io::Result<Hmac<Sha256>> {
    Ok(Hmac::new_from_slice(secret)
        .map_err(|_| io::ErrorKind::InvalidInput)
        .map(|mac: Hmac<Sha256>| mac.chain_update(challenge))?)
}

async fn prove(stream: &mut TcpStream, secret: &Secret, role: &[u8]) -> io::Result<()> {
    let mut challenge = [0; 32];
    stream.read_exact(&mut challenge).await?;
    stream.write_all(&proof(secret, &challenge)?.chain_update(role).finalize().into_bytes()).await
}

async fn verify(stream: &mut TcpStream, secret: &Secret, role: &[u8]) -> io::Result<()> {
    let (challenge, mut answer) = (rand::random::<[u8; 32]>(), [0; 32]);
    stream.write_all(&challenge).await?;
    stream.read_exact(&mut answer).await?;
    let verified = proof(secret, &challenge)?.chain_update(role).verify_slice(&answer);
    Ok(verified.map_err(|_| io::ErrorKind::PermissionDenied)?)
}

/// Waits, for a bounded time, until a front end that has just started knows the others'
/// subscriptions and can tell them of its own.
pub async fn joined(state: &State) {
    let others = state.roster.borrow().as_ref().map_or(0, |roster| roster.others.len() as u64);
    let linked = async {
        while read(&state.counters.tried_links) < others || !state.broker.has_all_mirrors() {
            sleep(POLL_TIME).await;
        }
    };
    if timeout(STEP_TIME, linked).await.is_err() {
        tracing::warn!("starting before all other front ends have linked to this one");
    }
}

pub async fn flushed(state: &State) {
    while !state.broker.is_flushed() {
        sleep(POLL_TIME).await;
    }
}

/// Completes once every linked front end knows of the changes to subscriptions so far. A link on
/// which that takes too long is cut.
pub async fn confirm_subscriptions(state: &State) {
    let deadline = Instant::now() + STEP_TIME;
    let syncs: Vec<_> =
        state.broker.followers().into_iter().map(|outbox| (outbox.sync(), outbox)).collect();
    for (number, outbox) in syncs {
        if timeout_at(deadline, outbox.synced(number)).await.is_err() {
            outbox.cut();
        }
    }
}

pub async fn receive(listener: TcpListener, secret: Secret, state: Arc<State>) {
    let mut peers = JoinSet::new();
    loop {
        tokio::select! {
            Some(ended) = peers.join_next() => tracing::debug!("a link from another front end ended: {ended:?}"),
            accepted = listener.accept(), if peers.len() < MAX_INCOMING => match accepted {
                Ok((stream, _)) => drop(peers.spawn(receive_from(stream, secret, state.clone()))),
                Err(_) => sleep(RETRY_TIME).await,
            },
        }
    }
}

async fn receive_from(mut stream: TcpStream, secret: Secret, state: Arc<State>) -> io::Result<()> {
    listener::tune(&stream)?;
    timeout(STEP_TIME, verify(&mut stream, &secret, b"")).await??;
    timeout(STEP_TIME, prove(&mut stream, &secret, LISTENER)).await??;
    let (_link, outbox) = (Counted::new(&state.counters.incoming_links), Arc::<Outbox>::default());
    let ((reader, mut writer), mirror) = (stream.split(), state.broker.mirror(&outbox));
    let listen = async {
        let mut reader = BufReader::new(reader);
        loop {
            match Frame::read(&mut reader, SILENCE_TIME).await? {
                Frame::Wake(keys) => {
                    state.waiters.wake(&keys);
                    state.counters.wake_ups.fetch_add(1, Relaxed);
                }
                Frame::Hello => state.roster_is_stale.notify_one(),
                Frame::Interest { topic, count, name } => mirror.set_count(topic, name, count),
                Frame::Sync(number) => {
                    outbox.push(&Frame::Synced { number, has_published: mirror.complete() });
                }
                _ => {}
            }
        }
    };
    tokio::select! {
        failure = listen => failure,
        failure = outbox.drain(&mut writer) => failure,
    }
}

/// Keeps a connection to each other front end in the roster.
pub async fn send(state: Arc<State>) {
    let (mut roster, mut links) =
        (state.roster.subscribe(), HashMap::<Secret, JoinHandle<()>>::new());
    loop {
        links.retain(|_, link| !link.is_finished());
        for other in roster.borrow_and_update().iter().flat_map(|roster| &roster.others) {
            let start = || tokio::spawn(keep_link(other.identity.clone(), state.clone()));
            links.entry(other.identity.secret).or_insert_with(start);
        }
        if roster.changed().await.is_err() {
            return;
        }
    }
}

/// Ends when the link is down and the peer has left the roster. A lease that lapses only because
/// the store is slow thus costs no messages.
async fn keep_link(peer: Identity, state: Arc<State>) {
    let (mut is_first, mut outage_ends) = (true, Some(Instant::now() + OUTAGE_TIME));
    loop {
        match timeout(STEP_TIME, dial(&peer)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => {
                let ended = follow(stream, &state, is_first).await;
                tracing::debug!("the link to {:?} ended: {ended:?}", peer.address);
                outage_ends = Some(Instant::now() + OUTAGE_TIME);
            }
            Err(error) if is_first => {
                tracing::warn!("no link to the front end at {:?}: {error}", peer.address);
                state.counters.tried_links.fetch_add(1, Relaxed);
            }
            Err(_) => {}
        }
        is_first = false;
        sleep(RETRY_TIME).await;
        let has_left = state
            .roster
            .borrow()
            .as_ref()
            .is_some_and(|roster| roster.others.iter().all(|other| other.identity != peer));
        if has_left {
            return;
        }
        if outage_ends.take_if(|end| *end <= Instant::now()).is_some() {
            tracing::warn!("messages from the front end at {:?} do not arrive", peer.address);
            drop_subscribers(&state, state.broker.subscribed_clients());
        }
    }
}

async fn dial(peer: &Identity) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(&peer.address).await?;
    listener::tune(&stream)?;
    prove(&mut stream, &peer.secret, b"").await?;
    verify(&mut stream, &peer.secret, LISTENER).await?;
    Ok(stream)
}

/// Serves a connection that this front end has dialled, until it fails.
async fn follow(mut stream: TcpStream, state: &State, is_first: bool) -> io::Result<()> {
    let (outbox, mut announcements) = (Arc::<Outbox>::default(), state.waiters.announcements());
    outbox.push(&Frame::Hello);
    let (_attachment, mut earlier_subscribers) = state.broker.follow(&outbox);
    state.counters.tried_links.fetch_add(is_first.into(), Relaxed);
    let (reader, mut writer) = stream.split();
    let listen = async {
        let mut reader = BufReader::new(reader);
        loop {
            match Frame::read(&mut reader, SILENCE_TIME).await? {
                Frame::Message(message) => state.deliver(&[message]),
                Frame::Synced { number, has_published } => {
                    let earlier = std::mem::take(&mut earlier_subscribers);
                    if has_published {
                        drop_subscribers(state, earlier);
                    }
                    outbox.confirm(number);
                }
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
