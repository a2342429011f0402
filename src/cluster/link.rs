//! The connections between front ends, over which one tells the others of keys that it has given
//! data, so that their blocked clients wake at once.
//!
//! Each front end dials every other in the roster, and only sends on the connections that it
//! dialled. Nothing correct depends on a message arriving: blocked clients also poll.
//!
//! ```text
//! listener: 32 random bytes
//! dialler:  HMAC-SHA-256 of those, keyed with the listener's secret from the roster
//! dialler:  frames of a kind (1 byte), a length (4 bytes, big-endian) and that many bytes
//! ```
//!
//! A frame of an unknown kind is skipped, so that releases can share a cluster.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use hmac::{Hmac, Mac};
use rutile_types::KeyId;
use rutile_types::roster::{Identity, MAX_SEATS};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::broadcast::error::RecvError;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::state::{Counted, State};
use crate::{Config, listener};

/// The key ids that may have data, 4 bytes each, big-endian.
const WAKE: u8 = 1;
/// The dialler has just connected, and so may be new to the roster.
const HELLO: u8 = 2;
const MAX_FRAME_BYTES: usize = 64 << 10;
/// One from each other front end, and as many again whose peers have died unnoticed.
const MAX_INCOMING: usize = 2 * MAX_SEATS as usize;
/// For connecting, for the handshake, and for sending one frame.
const STEP_TIME: Duration = Duration::from_secs(3);
const RETRY_TIME: Duration = Duration::from_millis(500);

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

pub async fn receive(listener: TcpListener, secret: Secret, state: Arc<State>) {
    let mut peers = JoinSet::new();
    loop {
        tokio::select! {
            Some(ended) = peers.join_next() => tracing::debug!("a link from another front end ended: {ended:?}"),
            accepted = listener.accept(), if peers.len() < MAX_INCOMING => match accepted {
                Ok((stream, _)) => drop(peers.spawn(receive_from(stream, secret, state.clone()))),
                Err(_) => tokio::time::sleep(RETRY_TIME).await,
            },
        }
    }
}

async fn receive_from(mut stream: TcpStream, secret: Secret, state: Arc<State>) -> io::Result<()> {
    listener::tune(&stream)?;
    let (challenge, mut answer) = (rand::random::<[u8; 32]>(), [0; 32]);
    stream.write_all(&challenge).await?;
    timeout(STEP_TIME, stream.read_exact(&mut answer)).await??;
    proof(&secret, &challenge)?
        .verify_slice(&answer)
        .map_err(|_| io::ErrorKind::PermissionDenied)?;
    let _link = Counted::new(&state.counters.incoming_links);
    let (mut stream, mut body) = (BufReader::new(stream), Vec::new());
    loop {
        let (kind, len) = (stream.read_u8().await?, stream.read_u32().await? as usize);
        if len > MAX_FRAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        body.resize(len, 0);
        stream.read_exact(&mut body).await?;
        match kind {
            WAKE => {
                let keys = body.as_chunks().0.iter().copied().map(KeyId::from_be_bytes);
                state.waiters.wake(&keys.collect::<Vec<_>>());
                state.counters.wake_ups.fetch_add(1, Ordering::Relaxed);
            }
            HELLO => state.roster_is_stale.notify_one(),
            _ => {}
        }
    }
}

/// Keeps a connection to each other front end in the roster.
pub async fn send(state: Arc<State>) {
    let (mut roster, mut links) = (state.roster.subscribe(), HashMap::new());
    loop {
        // While the roster cannot be read, the links stay as they are.
        if let Some(roster) = &*roster.borrow_and_update() {
            let others = || roster.others.iter().map(|other| &other.identity);
            links.retain(|secret, _| others().any(|peer| peer.secret == *secret));
            for peer in others() {
                // A set of one, since dropping a set ends its tasks.
                let start = || JoinSet::from_iter([keep_link(peer.clone(), state.clone())]);
                links.entry(peer.secret).or_insert_with(start);
            }
        }
        if roster.changed().await.is_err() {
            return;
        }
    }
}

async fn keep_link(peer: Identity, state: Arc<State>) {
    for attempt in 0u64.. {
        match (send_to(&peer, &state).await, attempt) {
            (Err(error), 0) => tracing::warn!(
                "no link to the front end at {:?}, which will poll: {error}",
                peer.address
            ),
            (ended, _) => tracing::debug!("the link to {:?} ended: {ended:?}", peer.address),
        }
        tokio::time::sleep(RETRY_TIME).await;
    }
}

async fn send_to(peer: &Identity, state: &State) -> io::Result<()> {
    let mut announcements = state.waiters.announcements();
    let mut stream = timeout(STEP_TIME, TcpStream::connect(&peer.address)).await??;
    listener::tune(&stream)?;
    let mut challenge = [0; 32];
    timeout(STEP_TIME, stream.read_exact(&mut challenge)).await??;
    stream.write_all(&proof(&peer.secret, &challenge)?.finalize().into_bytes()).await?;
    send_frame(&mut stream, HELLO, &[]).await?;
    loop {
        let keys = tokio::select! {
            announced = announcements.recv() => match announced {
                Ok(keys) => keys,
                Err(RecvError::Lagged(_)) => continue,
                Err(RecvError::Closed) => return Ok(()),
            },
            // The listener sends nothing more, so this is the end of the connection.
            end = stream.read_u8() => return end.map(drop),
        };
        let body: Vec<u8> = keys.iter().flat_map(|key| key.to_be_bytes()).collect();
        for part in body.chunks(MAX_FRAME_BYTES) {
            send_frame(&mut stream, WAKE, part).await?;
        }
    }
}

async fn send_frame(stream: &mut TcpStream, kind: u8, body: &[u8]) -> io::Result<()> {
    let frame = [&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat();
    timeout(STEP_TIME, stream.write_all(&frame)).await?
}
