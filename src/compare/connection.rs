//! A blocking connection to one server.

use std::io::{BufReader, ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use rutile_resp::Reply;
use tokio_rustls::rustls::ClientConfig;

use crate::transfer::peer::{self, Address, Peer};

const CONNECT_TIME: Duration = Duration::from_secs(5);
const ANSWER_TIME: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 64 << 10;

pub type Command = Vec<Bytes>;

pub fn word(text: impl ToString) -> Bytes {
    text.to_string().into()
}

pub struct Connection {
    socket: BufReader<Peer>,
    /// Commands that go out before the next reply is read.
    output: Vec<u8>,
}

impl Connection {
    pub fn open(
        (host, port): &Address,
        tls: Option<&Arc<ClientConfig>>,
        credentials: &[Vec<u8>],
    ) -> Result<Self> {
        let socket = peer::dial((host, *port), None, CONNECT_TIME)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(ANSWER_TIME))?;
        socket.set_write_timeout(Some(ANSWER_TIME))?;
        let peer = match tls {
            Some(context) => Peer::secure(socket, host, context.clone())?,
            None => Peer::Plain(socket),
        };
        let socket = BufReader::with_capacity(READ_BYTES, peer);
        let mut connection = Self { socket, output: Vec::new() };
        if !credentials.is_empty() {
            let login = credentials.iter().cloned().map(Bytes::from);
            let command = Vec::from_iter([word("AUTH")].into_iter().chain(login));
            // Only the code is repeated, since a server that does not know AUTH quotes its arguments.
            if let Reply::Error(text) = connection.call(&command)? {
                let code = text.split(|byte| *byte == b' ').next().unwrap_or_default();
                // One password in the environment may be meant for the other side alone.
                if !text
                    .windows(b"without any password".len())
                    .any(|it| it == b"without any password")
                {
                    bail!("the password was refused with {}", code.escape_ascii());
                }
            }
        }
        Ok(connection)
    }

    pub fn queue(&mut self, command: &[Bytes]) {
        rutile_resp::encode_command(command, &mut self.output);
    }

    pub fn queued_bytes(&self) -> usize {
        self.output.len()
    }

    pub fn reply(&mut self) -> Result<Reply> {
        if !self.output.is_empty() {
            let socket = self.socket.get_mut();
            socket.write_all(&self.output).and_then(|()| socket.flush())?;
            self.output.clear();
        }
        match peer::reply(&mut self.socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("it has not answered in {ANSWER_TIME:?}")
            }
            reply => Ok(reply?),
        }
    }

    pub fn call(&mut self, command: &[Bytes]) -> Result<Reply> {
        self.queue(command);
        self.reply()
    }

    /// Sends a command that answers with text.
    pub fn text(&mut self, line: &str) -> Result<String> {
        match self.call(&Vec::from_iter(line.split(' ').map(word)))? {
            Reply::Bulk(text) => Ok(String::from_utf8_lossy(&text).into_owned()),
            other => Err(unexpected(line, &other)),
        }
    }
}

pub fn unexpected(command: &str, reply: &Reply) -> anyhow::Error {
    match reply {
        Reply::Error(text) => {
            anyhow::anyhow!("{command} failed: {}", String::from_utf8_lossy(text))
        }
        _ => anyhow::anyhow!("the reply to {command} has an unexpected form"),
    }
}
