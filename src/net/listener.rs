//! Listening sockets, and admitting connections.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, ensure};
use socket2::{Domain, SockAddr, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::Wire;
use crate::client::connection;
use crate::state::{Counted, Services, State};
use crate::{Config, folder};

/// A silent peer gets this many probes before it counts as dead.
const KEEPALIVE_PROBES: u32 = 3;
/// The pause after accepting has failed. Without a free file descriptor it would fail again at
/// once.
pub const ACCEPT_RETRY_TIME: Duration = Duration::from_millis(100);
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Refused connections that may wait for their clients to close. Further ones are closed at once,
/// so that they cannot use up the descriptors.
const MAX_LINGERING: usize = 8;
const TOO_MANY: &[u8] = b"-ERR max number of clients reached\r\n";
const OUTDATED: &[u8] = b"-ERR the users have changed, and this front end cannot read them\r\n";
const PROTECTED: &[u8] = b"-DENIED Rutile is running in protected mode: the default user has no password, \
    so only local clients may connect. Set `requirepass`, or `protected-mode no` on a network that you trust.\r\n";

pub enum ListeningSocket {
    Tcp(TcpListener),
    Tls(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Dropping it removes the file.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // The next start removes one that is left.
        let _ = fs::remove_file(&self.0);
    }
}

/// An accepted connection, before its TLS handshake if it needs one.
enum Arrival {
    Ready(Wire),
    Tls(TcpStream, TlsAcceptor, [String; 2]),
}

/// Opens the sockets for clients, and gives `config` the port that the system has picked.
pub fn bind(config: &mut Config) -> anyhow::Result<Vec<ListeningSocket>> {
    let mut listeners = Vec::new();
    // In a file of Redis's, `port 0` turns plain TCP off.
    if config.port != 0 || (config.tls.port == 0 && config.unix_socket.is_empty()) {
        let plain = bind_all(config, config.port)?;
        config.port = plain[0].local_addr()?.port();
        listeners.extend(plain.into_iter().map(ListeningSocket::Tcp));
    }
    if config.tls.port != 0 {
        listeners.extend(bind_all(config, config.tls.port)?.into_iter().map(ListeningSocket::Tls));
    }
    if let Some(path) = config.output_path(&config.unix_socket) {
        let listener = listen_at(&path, config);
        listeners.push(listener.with_context(|| format!("cannot listen on {path:?}"))?);
    }
    Ok(listeners)
}

/// At least one socket, on each address of `bind`.
pub fn bind_all(config: &Config, wanted_port: u16) -> anyhow::Result<Vec<TcpListener>> {
    let (mut listeners, mut port) = (Vec::new(), wanted_port);
    for bind in &config.bind {
        let address = SocketAddr::new(bind.ip, port);
        match listen(address, config) {
            Ok(listener) => {
                port = listener.local_addr()?.port();
                listeners.push(listener);
            }
            Err(error)
                if bind.optional && (error.kind() != ErrorKind::AddrInUse || wanted_port == 0) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot listen on {address}")),
        }
    }
    ensure!(!listeners.is_empty(), "none of the addresses in `bind` is available");
    Ok(listeners)
}

pub fn listen(address: SocketAddr, config: &Config) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(config.process.backlog)?;
    TcpListener::from_std(socket.into())
}

fn listen_at(path: &Path, config: &Config) -> io::Result<ListeningSocket> {
    // Only a socket that a dead server has left is replaced.
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.bind(&SockAddr::unix(path)?)?;
    let file = SocketFile(path.into());
    let given = Some(config.unix_socket_mode).filter(|mode| *mode != 0);
    if let Some(mode) = given.or_else(|| folder::shared_mode(0o777)) {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    socket.listen(config.process.backlog)?;
    Ok(ListeningSocket::Unix(UnixListener::from_std(socket.into())?, file))
}

/// Also has silent peers probed, so that dead ones free their connections.
pub fn tune(socket: SockRef, state: &State) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let seconds = state.config.read().process.keepalive_seconds;
    if seconds == 0 {
        return Ok(());
    }
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(seconds))
        .with_interval(Duration::from_secs((seconds / u64::from(KEEPALIVE_PROBES)).max(1)))
        .with_retries(KEEPALIVE_PROBES);
    socket.set_tcp_keepalive(&keepalive)
}

impl ListeningSocket {
    pub fn address(&self) -> Option<SocketAddr> {
        let (Self::Tcp(socket) | Self::Tls(socket)) = self else { return None };
        socket.local_addr().ok()
    }

    pub fn describe(&self) -> String {
        let address = self.address().map(|address| address.to_string()).unwrap_or_default();
        match self {
            Self::Tcp(_) => address,
            Self::Tls(_) => format!("{address} with TLS"),
            Self::Unix(_, file) => format!("{:?}", file.0),
        }
    }

    /// Also tells whether the client is on this machine.
    async fn accept(&self, state: &State) -> io::Result<(Arrival, bool)> {
        match self {
            Self::Unix(socket, file) => {
                let addresses = [(); 2].map(|()| format!("{}:0", file.0.display()));
                Ok((Arrival::Ready(Wire::new(socket.accept().await?.0, addresses)), true))
            }
            Self::Tcp(socket) | Self::Tls(socket) => {
                let (stream, peer) = socket.accept().await?;
                // This fails only for a client that has left, which the first read shows too.
                let _ = tune((&stream).into(), state);
                let addresses = [peer, stream.local_addr()?].map(|address| address.to_string());
                let arrival = match self {
                    Self::Tls(_) => {
                        let context = state.tls.read().incoming.clone();
                        Arrival::Tls(
                            stream,
                            context.ok_or(ErrorKind::Unsupported)?.into(),
                            addresses,
                        )
                    }
                    _ => Arrival::Ready(Wire::new(stream, addresses)),
                };
                Ok((arrival, peer.ip().to_canonical().is_loopback()))
            }
        }
    }
}

impl Arrival {
    async fn open(self) -> io::Result<Wire> {
        match self {
            Self::Ready(wire) => Ok(wire),
            Self::Tls(stream, acceptor, addresses) => Ok(Wire::new(
                tokio::time::timeout(HANDSHAKE_TIME, acceptor.accept(stream)).await??,
                addresses,
            )),
        }
    }
}

/// Serves connections until the server stops and they have all finished.
pub async fn accept(listener: ListeningSocket, services: Services) {
    let state = &services.state;
    let (mut connections, mut refusals) = (JoinSet::new(), JoinSet::new());
    loop {
        tokio::select! {
            () = state.stopping() => break,
            Some(_) = connections.join_next() => {}
            Some(_) = refusals.join_next() => {}
            accepted = listener.accept(state) => match accepted {
                Ok((arrival, is_local)) => match (take_place(state, is_local), arrival) {
                    (Ok(place), arrival) => {
                        connections.spawn(admit(arrival, place, services.clone()));
                    }
                    (Err(reply), arrival) if refusals.len() < MAX_LINGERING => {
                        refusals.spawn(async move { connection::refuse(arrival.open().await?, reply).await });
                    }
                    (Err(reply), Arrival::Ready(wire)) => wire.send_at_once(reply),
                    (Err(_), Arrival::Tls(..)) => {}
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

/// The error is the reply that refuses the client.
fn take_place(state: &State, is_local: bool) -> Result<Counted, &'static [u8]> {
    let (place, config) = (Counted::new(&state.counters.connected), state.config.read());
    let place = if place.others >= config.max_clients {
        Err(TOO_MANY)
    } else if state.users.are_outdated() {
        Err(OUTDATED)
    } else if !is_local && config.is_protected && state.shared.access.needs_no_password() {
        Err(PROTECTED)
    } else {
        Ok(place)
    };
    let outcome = if place.is_ok() { &state.counters.accepted } else { &state.counters.rejected };
    outcome.fetch_add(1, Relaxed);
    place
}

async fn admit(arrival: Arrival, _place: Counted, services: Services) {
    let result = async { connection::serve(arrival.open().await?, &services).await };
    if let Err(error) = result.await {
        tracing::debug!("a connection ended: {error}");
    }
}
