//! The socket to the master. While it is being read, it keeps both ends told that the other is there.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use rutile_types::following::Master;

use super::Halt;
use super::claim::Claim;
use crate::transfer::peer::{self, Peer};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How long a read waits before it looks whether the server is stopping.
const READ_TIME: Duration = Duration::from_millis(100);
const PULSE_INTERVAL: Duration = Duration::from_secs(1);

/// What is done once a second.
#[derive(Clone, Copy)]
pub enum Pulse {
    /// Only the claim is checked.
    Quiet,
    /// The progress is stored, and the master gets an empty line.
    Loading,
    /// The master is told the offset that has been applied.
    Ack(u64),
}

pub struct Wire<'a> {
    socket: Peer,
    claim: &'a Claim<'a>,
    pub pulse: Pulse,
    pub received: u64,
    pulsed_at: Instant,
}

impl<'a> Wire<'a> {
    pub fn connect(claim: &'a Claim, master: &Master) -> io::Result<Self> {
        let state = &claim.reach.state;
        let uses_tls = state.config.read().tls.for_master;
        let socket = Peer::connect(state, (&master.host, master.port), uses_tls, CONNECT_TIME)?;
        socket.set_read_timeout(READ_TIME)?;
        Ok(Self { socket, claim, pulse: Pulse::Quiet, received: 0, pulsed_at: Instant::now() })
    }

    pub fn send(&mut self, words: &[&str]) -> io::Result<()> {
        let mut request = Vec::new();
        peer::send(&mut request, &Vec::from_iter(words.iter().map(|word| word.as_bytes())))?;
        self.send_bytes(&request)
    }

    fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.write_all(bytes).and_then(|()| self.socket.flush())
    }

    pub fn acknowledge(&mut self, offset: u64) -> io::Result<()> {
        self.pulse = Pulse::Ack(offset);
        self.send(&["REPLCONF", "ACK", &offset.to_string()])
    }

    fn beat(&mut self) -> io::Result<()> {
        let received = self.received;
        let held = match self.pulse {
            Pulse::Quiet => self.claim.check(),
            Pulse::Ack(offset) => self.acknowledge(offset).map(|()| self.claim.check())?,
            Pulse::Loading => {
                self.send_bytes(b"\n")?;
                self.claim.change(move |link, now| {
                    if std::mem::replace(&mut link.read_bytes, received) != received {
                        link.heard_at = now;
                    }
                })
            }
        };
        self.pulsed_at = Instant::now();
        held.map_err(|(Halt::Lost(cause) | Halt::Stuck(cause))| io::Error::other(cause))
    }
}

impl Read for Wire<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (state, started) = (&self.claim.reach.state, Instant::now());
        while started.elapsed() < state.config.read().replication.replica.timeout {
            if state.is_stopping() {
                return Err(io::Error::other("the server that followed has stopped"));
            }
            if self.pulsed_at.elapsed() >= PULSE_INTERVAL {
                self.beat()?;
            }
            match self.socket.read(buffer) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                read => return read.inspect(|count| self.received += *count as u64),
            }
        }
        Err(io::Error::other("the master has gone silent"))
    }
}
