//! One client's connection: reads requests, hands them to the executor, and sends the replies.
//!
//! Many clients write a whole pipeline before they read anything, so a connection whose replies
//! are not being taken goes on reading. It stops executing at one bound and closes at another.

use std::io;
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::BytesMut;
use rutile_commands::{Intake, Session, Unit};
use rutile_executor::{Executor, Probe, Slice};
use rutile_resp::{Parser, Reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::state::State;

/// The most units handed over at a time.
const MAX_SLICE_UNITS: usize = 1024;
/// No more commands run while this much output is waiting for the client.
const MAX_UNSENT_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 16 << 10;
/// An empty buffer larger than this is given back.
const MAX_IDLE_BUFFER_BYTES: usize = 64 << 10;
/// How long a closing connection waits for the client to stop sending.
const LINGER_TIME: Duration = Duration::from_secs(1);

/// Requests on their way to becoming units.
#[derive(Default)]
struct Input {
    buffer: BytesMut,
    parser: Parser,
    intake: Intake,
    /// The buffer has held a large request.
    swollen: bool,
    /// A command that may block has been taken in.
    may_block: bool,
    /// No further request is to be parsed.
    finished: bool,
}

impl Input {
    fn fill(&mut self, slice: &mut Slice, state: &State) {
        let mut requests = 0;
        while !self.finished && slice.len() < MAX_SLICE_UNITS {
            let unit = match self.parser.next(&mut self.buffer) {
                Ok(Some(words)) => self.intake.take(words, state),
                Ok(None) => break,
                Err(error) => {
                    Unit::Close(Some(Reply::Error(format!("ERR Protocol error: {error}").into())))
                }
            };
            self.may_block |= matches!(&unit, Unit::Call(call) if call.may_block());
            self.finished = matches!(unit, Unit::Close(_));
            slice.push(unit);
            requests += 1;
        }
        if requests > 0 {
            state.counters.commands.fetch_add(requests, Relaxed);
        }
    }

    /// Makes room for the next read, unless too much is waiting already.
    fn reserve(&mut self, state: &State) -> io::Result<()> {
        let held = self.buffer.len() + self.parser.held_bytes();
        if held > MAX_IDLE_BUFFER_BYTES {
            self.swollen = true;
            if held as u64 > state.config.read().query_buffer_limit {
                tracing::warn!(
                    "closing a connection whose input exceeds client-query-buffer-limit"
                );
                return Err(io::ErrorKind::OutOfMemory.into());
            }
        } else if std::mem::take(&mut self.swollen) {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 4 {
            self.buffer.reserve(READ_BYTES);
        }
        Ok(())
    }
}

pub async fn serve(
    stream: &mut TcpStream,
    id: u64,
    state: &State,
    executor: &Executor,
) -> io::Result<()> {
    let (mut reader, mut writer) = stream.split();
    let (mut input, mut slice) = (Input::default(), Slice::new(Session::new(id)));
    let mut stopping = pin!(state.stopping());
    let (mut sent, mut at_end, mut stopped) = (0, false, false);
    loop {
        input.finished |= slice.is_closed() || stopped;
        input.fill(&mut slice, state);
        if input.may_block && slice.probe.is_none() {
            slice.probe = Some(probe(reader.as_ref())?);
        }
        let can_run = |slice: &Slice| {
            !slice.is_empty()
                && slice.blocked.is_none()
                && slice.output.len() - sent < MAX_UNSENT_BYTES
        };
        let ran = can_run(&slice);
        if ran {
            slice = executor.advance(slice).await;
        }
        // The buffer may hold further requests, which only the next round can tell.
        let has_work = can_run(&slice)
            || (ran && slice.is_empty() && slice.blocked.is_none() && !input.buffer.is_empty());
        let has_output = sent < slice.output.len();
        match &slice.blocked {
            Some(blocked) if at_end || stopped => blocked.abandon(),
            None if !has_work && !has_output && (at_end || input.finished || slice.is_closed()) => {
                break;
            }
            _ => {}
        }
        if input.finished {
            input.buffer.clear();
        }
        if !has_work {
            input.reserve(state)?;
        }
        tokio::select! {
            biased;
            () = &mut stopping, if !stopped => stopped = true,
            written = writer.write(&slice.output[sent..]), if has_output => {
                sent = drop_sent(&mut slice.output, sent + written?);
            }
            Some(ending) = async { Some(slice.blocked.as_ref()?.ending().await) } => slice.unblock(ending),
            () = tokio::task::coop::consume_budget(), if has_work => {}
            read = reader.read_buf(&mut input.buffer), if !has_work && !at_end => at_end = read? == 0,
        }
    }
    if stopped && stream.try_read(&mut [0]).is_err() {
        return Ok(());
    }
    close(stream).await
}

/// A way for a lane to see that the client has left, sooner than this task would notice.
fn probe(stream: &TcpStream) -> io::Result<Probe> {
    let socket = std::net::TcpStream::from(stream.as_fd().try_clone_to_owned()?);
    Ok(Arc::new(move || match socket.peek(&mut [0]) {
        Ok(bytes) => bytes == 0,
        Err(error) => {
            !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
        }
    }))
}

/// Removes what has been sent when that is cheap, and returns how much of it remains.
fn drop_sent(output: &mut Vec<u8>, sent: usize) -> usize {
    if sent < output.len() / 2 {
        return sent;
    }
    output.drain(..sent);
    if output.is_empty() {
        output.shrink_to(MAX_IDLE_BUFFER_BYTES);
    }
    0
}

pub async fn refuse(stream: &mut TcpStream, reply: &[u8]) -> io::Result<()> {
    stream.write_all(reply).await?;
    close(stream).await
}

/// Closing with input unread resets the connection, which can destroy the last replies.
async fn close(stream: &mut TcpStream) -> io::Result<()> {
    stream.shutdown().await?;
    tokio::time::timeout(LINGER_TIME, tokio::io::copy(stream, &mut tokio::io::sink()))
        .await?
        .map(drop)
}
