//! The socket to the master. While it is being read, it sends heartbeats and checks the fencing
//! token.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use super::Halt;
use super::fence::Fence;
use crate::observe::statistics::Count;
use crate::transfer::peer::Peer;

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How long a read waits before it looks whether the server is stopping.
const READ_TIME: Duration = Duration::from_millis(100);
const PULSE_INTERVAL: Duration = Duration::from_secs(1);

/// What is done once a second.
#[derive(Clone, Copy)]
pub enum Heartbeat {
    /// Only the fencing token is checked.
    Quiet,
    /// The progress is stored, and the master gets an empty line.
    Loading,
    /// The master is told the offset that has been applied.
    Ack(u64),
}

pub struct Wire<'a> {
    socket: Peer,
    fence: &'a Fence<'a>,
    pub heartbeat: Heartbeat,
    pub received: u64,
    last_heartbeat: Instant,
    /// It takes the place of `repl-timeout`.
    max_silence: Option<Duration>,
}

impl<'a> Wire<'a> {
    pub fn connect(fence: &'a Fence, address: (&str, u16)) -> io::Result<Self> {
        let state = &fence.services.state;
        let uses_tls = state.config.read().tls.for_master;
        let socket = Peer::connect(state, address, uses_tls, CONNECT_TIME)?;
        socket.set_read_timeout(READ_TIME)?;
        Ok(Self {
            socket,
            fence,
            heartbeat: Heartbeat::Quiet,
            received: 0,
            last_heartbeat: Instant::now(),
            max_silence: None,
        })
    }

    /// For a server that need not be waited for as long as a master.
    pub fn give_up_after(&mut self, silence: Duration) {
        self.max_silence = Some(silence);
    }

    pub fn send(&mut self, words: &[&str]) -> io::Result<()> {
        let mut request = Vec::new();
        rutile_resp::encode_command(words, &mut request);
        self.send_bytes(&request)
    }

    fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.write_all(bytes).and_then(|()| self.socket.flush())
    }

    pub fn acknowledge(&mut self, offset: u64) -> io::Result<()> {
        self.heartbeat = Heartbeat::Ack(offset);
        self.send(&["REPLCONF", "ACK", &offset.to_string()])
    }

    fn beat(&mut self) -> io::Result<()> {
        let received = self.received;
        let held = match self.heartbeat {
            Heartbeat::Quiet => self.fence.check(),
            Heartbeat::Ack(offset) => self.acknowledge(offset).map(|()| self.fence.check())?,
            Heartbeat::Loading => {
                self.send_bytes(b"\n")?;
                self.fence.note_progress(received)
            }
        };
        self.last_heartbeat = Instant::now();
        held.map_err(|(Halt::Lost(cause) | Halt::Stuck(cause))| io::Error::other(cause))
    }
}

impl Read for Wire<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (state, started) = (&self.fence.services.state, Instant::now());
        let timeout = || state.config.read().replication.replica.timeout;
        while started.elapsed() < self.max_silence.unwrap_or_else(timeout) {
            if self.fence.is_ended() {
                return Err(io::Error::other("the server that followed has stopped"));
            }
            if self.last_heartbeat.elapsed() >= PULSE_INTERVAL {
                self.beat()?;
            }
            match self.socket.read(buffer) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                read => {
                    return read.inspect(|count| {
                        self.received += *count as u64;
                        state.statistics.count(Count::ReplicationBytesRead, *count);
                    });
                }
            }
        }
        Err(io::Error::other("the master has gone silent"))
    }
}
