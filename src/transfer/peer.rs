//! The little that it takes to be another server's client, on a thread that may block.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rutile_resp::{MAX_BULK_BYTES, Reply};
use socket2::{Domain, Socket, Type};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::net::listener::tune;
use crate::state::State;

/// A status, an error or a length.
const MAX_LINE_BYTES: u64 = 4 << 10;
/// No reply that is asked for nests as deeply as this.
const MAX_DEPTH: usize = 8;
/// The most memory that one reply may take: two of the longest strings, as a field and its value are.
const MAX_REPLY_BYTES: usize = 2 * MAX_BULK_BYTES + (1 << 20);

/// A host and a port.
pub type Address = (String, u16);

/// A connection to another server. What is written must be flushed.
pub enum Peer {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl Peer {
    /// `timeout` holds for connecting, and then for each read and write.
    pub fn connect(
        state: &State,
        (host, port): (&str, u16),
        uses_tls: bool,
        timeout: Duration,
    ) -> io::Result<Self> {
        let source = state.config.read().replication.source_address;
        let socket = dial((host, port), source, timeout)?;
        tune((&socket).into(), state)?;
        if !uses_tls {
            return Ok(Self::Plain(socket));
        }
        let context = state.tls.read().outgoing.clone().ok_or(ErrorKind::Unsupported)?;
        Self::secure(socket, host, context)
    }

    /// Makes the TLS handshake.
    pub fn secure(
        mut socket: TcpStream,
        host: &str,
        context: Arc<ClientConfig>,
    ) -> io::Result<Self> {
        let ip = socket.peer_addr()?.ip();
        let name = ServerName::try_from(host.to_owned()).unwrap_or(ip.into());
        let mut session = ClientConnection::new(context, name).map_err(io::Error::other)?;
        while session.is_handshaking() {
            let failed = |error| io::Error::other(format!("the TLS handshake failed: {error}"));
            session.complete_io(&mut socket).map_err(failed)?;
        }
        Ok(Self::Tls(Box::new(StreamOwned::new(session, socket))))
    }

    pub fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        match self {
            Self::Plain(socket) => socket.set_read_timeout(Some(timeout)),
            Self::Tls(stream) => stream.sock.set_read_timeout(Some(timeout)),
        }
    }
}

/// Connects to the first of a host's addresses that answers, from `source` if there is one. `timeout`
/// holds for each try, and then for each read and write.
pub fn dial(
    target: (&str, u16),
    source: Option<IpAddr>,
    timeout: Duration,
) -> io::Result<TcpStream> {
    let open = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        source.map(|ip| socket.bind(&SocketAddr::new(ip, 0).into())).transpose()?;
        socket.connect_timeout(&address.into(), timeout).map(|()| TcpStream::from(socket))
    };
    let mut connected = Err(ErrorKind::AddrNotAvailable.into());
    for address in target.to_socket_addrs()? {
        connected = connected.or_else(|_| open(address));
    }
    let socket = connected?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket)
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.read(buffer),
            Self::Tls(stream) => stream.read(buffer),
        }
    }
}

impl Write for Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.write(bytes),
            Self::Tls(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(socket) => socket.flush(),
            Self::Tls(stream) => stream.flush(),
        }
    }
}

pub fn send(out: &mut impl Write, words: &[&[u8]]) -> io::Result<()> {
    write!(out, "*{}\r\n", words.len())?;
    for word in words {
        write!(out, "${}\r\n", word.len())?;
        out.write_all(word)?;
        out.write_all(b"\r\n")?;
    }
    Ok(())
}

/// The next line, without its end.
pub fn line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    match line.last() {
        Some(b'\n') => Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned()),
        _ if line.len() as u64 == MAX_LINE_BYTES => Err(io::Error::other("a reply is too long")),
        _ => Err(io::Error::other("the connection was closed")),
    }
}

/// The next reply, in RESP2.
pub fn reply(input: &mut impl BufRead) -> io::Result<Reply> {
    nested_reply(input, MAX_DEPTH, &mut { MAX_REPLY_BYTES })
}

fn nested_reply(input: &mut impl BufRead, depth: usize, room: &mut usize) -> io::Result<Reply> {
    let line = line(input)?;
    let malformed = || io::Error::other("the server does not answer in Redis's protocol");
    let (kind, rest) = line.split_at_checked(1).ok_or_else(malformed)?;
    let len = rest.parse::<usize>().map_err(|_| malformed());
    let bytes = if kind == "$" { *len.as_ref().unwrap_or(&0) } else { rest.len() };
    let left = room.checked_sub(bytes.saturating_add(size_of::<Reply>()));
    *room = left.ok_or_else(|| io::Error::other("a reply is too long"))?;
    Ok(match (kind, rest) {
        ("+", _) => Reply::Status(rest.to_owned().into()),
        ("-", _) => Reply::Error(rest.to_owned().into()),
        // An index of an array can be too large for a signed number, and is then kept as text.
        (":", _) => {
            rest.parse().map_or_else(|_| Reply::Bulk(rest.to_owned().into()), Reply::Integer)
        }
        ("$" | "*", "-1") => Reply::Null,
        ("$", _) => {
            let (len, mut bulk) = (len?, Vec::new());
            if input.take(len as u64 + 2).read_to_end(&mut bulk)? < len + 2 {
                return Err(io::Error::other("the connection was closed"));
            }
            bulk.truncate(len);
            Reply::Bulk(bulk.into())
        }
        ("*", _) if depth > 0 => {
            let items = (0..len?).map(|_| nested_reply(input, depth - 1, room));
            Reply::Array(items.collect::<io::Result<_>>()?)
        }
        _ => return Err(malformed()),
    })
}

/// A field of INFO's text.
pub fn info_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// Whether `INFO server` is that of a node of a cluster. Valkey has another name for the field.
pub fn is_cluster_node(info: &str) -> bool {
    ["redis_mode", "server_mode"].iter().any(|name| info_field(info, name) == Some("cluster"))
}
