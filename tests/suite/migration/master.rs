//! A master that a test plays by hand, to send what a real one would only by chance.

use std::io::{BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::Result;
use rutile_rdb::{Head, Writer};

use crate::support::client::{encode, words};
use crate::support::reply::Reply;
use crate::support::{PATIENCE, wait_for};

pub const HISTORY: &str = "0123456789abcdef0123456789abcdef01234567";

pub struct Master(TcpListener);

impl Master {
    pub fn start() -> Result<Master> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        Ok(Master(listener))
    }

    pub fn port(&self) -> Result<String> {
        Ok(self.0.local_addr()?.port().to_string())
    }

    /// Agrees to all that a replica says before PSYNC, and returns that command.
    pub fn accept(&self) -> Result<(Link, String)> {
        let socket = wait_for("a follower", || match self.0.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            accepted => Ok(Some(accepted?.0)),
        })?;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut link = Link {
            socket: BufReader::new(socket),
            offset: 1000,
            history: HISTORY,
            introduction: Vec::new(),
        };
        loop {
            let request = link.request()?;
            if request.starts_with("PSYNC") {
                return Ok((link, request));
            }
            link.introduction.push(request);
            link.send_raw(b"+OK\r\n")?;
        }
    }
}

pub struct Link {
    socket: BufReader<TcpStream>,
    pub offset: usize,
    pub history: &'static str,
    /// What the replica has said before PSYNC.
    pub introduction: Vec<String>,
}

impl Link {
    pub fn send_raw(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.socket.get_mut().write_all(bytes)?)
    }

    /// Announces `file` and sends all of it but `missing` bytes.
    pub fn send_snapshot(&mut self, file: &[u8], missing: usize) -> Result<()> {
        let head =
            format!("\n+FULLRESYNC {} {}\r\n\n\n${}\r\n", self.history, self.offset, file.len());
        self.send_raw(&[head.as_bytes(), &file[..file.len() - missing]].concat())
    }

    pub fn send(&mut self, lines: &[&str]) -> Result<()> {
        let bytes = encode(&Vec::from_iter(lines.iter().map(|line| words(line))));
        self.offset += bytes.len();
        self.send_raw(&bytes)
    }

    /// Sends commands, and waits until the replica says that it has applied them.
    pub fn apply(&mut self, lines: &[&str]) -> Result<()> {
        self.send(lines)?;
        let ack = format!("REPLCONF ACK {}", self.offset);
        wait_for(&ack, || Ok((self.request()? == ack).then_some(())))
    }

    /// The replica's next command. While it loads, it sends empty lines.
    pub fn request(&mut self) -> Result<String> {
        std::io::BufRead::skip_until(&mut self.socket, b'*')?;
        let request = Reply::read(&mut std::io::Read::chain(&b"*"[..], &mut self.socket))?;
        let words = request.items()?.iter().map(|word| Ok(str::from_utf8(word.bytes()?)?));
        Ok(words.collect::<Result<Vec<_>>>()?.join(" "))
    }
}

/// A file of strings, each with its name as its value, and perhaps an expiry.
pub fn file_of(keys: &[(&str, Option<u64>)]) -> Result<Vec<u8>> {
    let mut writer = Writer::file(Vec::new())?;
    for (name, expires_at) in keys {
        expires_at.map(|at| writer.expiry(at)).transpose()?;
        writer.begin(name.as_bytes(), Head::WholeString(name.as_bytes()))?;
    }
    Ok(writer.finish()?)
}
