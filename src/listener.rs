//! Listening sockets, and admitting connections.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use rutile_executor::Executor;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::state::{Counted, State};
use crate::{Config, connection};

const BACKLOG: i32 = 1024;
/// Silent peers are probed after this long, so that dead ones free their connections.
const KEEPALIVE_TIME: Duration = Duration::from_secs(300);
/// Accepting fails when file descriptors run out, and would at once again.
const ACCEPT_RETRY_TIME: Duration = Duration::from_millis(100);
/// Refused connections that may wait for their clients to close. Further ones are closed at once,
/// so that they cannot use up the descriptors.
const MAX_LINGERING: usize = 8;
const REFUSAL: &[u8] = b"-ERR max number of clients reached\r\n";

pub fn bind(config: &Config, runtime: &Runtime) -> anyhow::Result<Vec<TcpListener>> {
    let _context = runtime.enter();
    let (mut listeners, mut port) = (Vec::new(), config.port);
    for bind in &config.bind {
        let address = SocketAddr::new(bind.ip, port);
        match listen(address) {
            Ok(listener) => {
                port = listener.local_addr()?.port();
                listeners.push(listener);
            }
            Err(error)
                if bind.optional && (error.kind() != ErrorKind::AddrInUse || config.port == 0) =>
            {
                continue;
            }
            Err(error) => return Err(error).with_context(|| format!("cannot listen on {address}")),
        }
        if !bind.ip.is_loopback() {
            tracing::warn!("anyone who can reach {address} has full access to the data");
        }
    }
    Ok(listeners)
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_TIME))
}

/// Serves connections until the server stops and they have all finished.
pub async fn accept(listener: TcpListener, state: Arc<State>, executor: Arc<Executor>) {
    let (mut connections, mut refusals) = (JoinSet::new(), JoinSet::new());
    loop {
        tokio::select! {
            () = state.stopping() => break,
            Some(_) = connections.join_next() => {}
            Some(_) = refusals.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => match take_seat(&state) {
                    Some(seat) => drop(connections.spawn(admit(stream, seat, state.clone(), executor.clone()))),
                    None if refusals.len() < MAX_LINGERING => drop(refusals.spawn(connection::refuse(stream, REFUSAL))),
                    None => drop(SockRef::from(&stream).send(REFUSAL)),
                },
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY_TIME).await;
                }
            },
        }
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

fn take_seat(state: &State) -> Option<Counted> {
    let seat = Counted::new(&state.counters.connected);
    let has_room = seat.others < state.config.read().max_clients;
    let outcome = if has_room { &state.counters.accepted } else { &state.counters.rejected };
    outcome.fetch_add(1, Relaxed);
    has_room.then_some(seat)
}

async fn admit(stream: TcpStream, _seat: Counted, state: Arc<State>, executor: Arc<Executor>) {
    let result = async {
        tune(&stream)?;
        connection::serve(stream, &state, &executor).await
    };
    if let Err(error) = result.await {
        tracing::debug!("a connection ended: {error}");
    }
}
