//! The little that it takes to be another server's client, on a thread that may block.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConnection, StreamOwned};

use crate::net::listener::tune;
use crate::state::State;

/// Every reply that is waited for is one short line.
const MAX_LINE_BYTES: u64 = 4 << 10;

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
        let open = |address: SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            source.map(|ip| socket.bind(&SocketAddr::new(ip, 0).into())).transpose()?;
            socket.connect_timeout(&address.into(), timeout).map(|()| TcpStream::from(socket))
        };
        let mut connected = Err(ErrorKind::AddrNotAvailable.into());
        for address in (host, port).to_socket_addrs()? {
            connected = connected.or_else(|_| open(address));
        }
        let mut socket = connected?;
        tune((&socket).into(), state)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        if !uses_tls {
            return Ok(Self::Plain(socket));
        }
        let context = state.tls.read().outgoing.clone().ok_or(ErrorKind::Unsupported)?;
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
