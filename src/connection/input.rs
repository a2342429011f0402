//! Requests on their way to becoming units.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;
use rutile_commands::{Intake, Unit};
use rutile_executor::Slice;
use rutile_resp::{Parser, Reply};

use super::MAX_IDLE_BUFFER_BYTES;
use crate::state::State;

/// A slice takes no further unit once it has this many, or holds this much.
const MAX_SLICE_UNITS: usize = 1024;
const MAX_SLICE_BYTES: usize = 16 << 20;
/// The most that an unfinished request, or unsent replies, may hold before the client has logged in.
pub const MAX_STRANGER_BYTES: usize = 160 << 10;
const READ_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Input {
    pub buffer: BytesMut,
    pub intake: Intake,
    /// No further request is to be parsed.
    pub finished: bool,
    parser: Parser,
    /// The buffer has held a large request.
    swollen: bool,
    /// The latest unit can change how later requests are taken in, so they wait until it has run.
    waits: bool,
}

impl Input {
    pub fn fill(&mut self, slice: &mut Slice, state: &State) {
        self.waits &= !slice.is_empty();
        self.parser.max_bulk_bytes = Some(state.max_bulk_bytes.load(Relaxed));
        let mut bytes = slice.bytes();
        while !self.finished
            && !self.waits
            && slice.len() < MAX_SLICE_UNITS
            && bytes < MAX_SLICE_BYTES
        {
            let unit = match self.parser.next(&mut self.buffer) {
                Ok(Some(words)) => self.intake.take(words, &slice.session, state),
                Ok(None) if self.is_too_much_for_a_stranger(slice, state) => Unit::Close(Some(
                    Reply::Error("ERR Protocol error: unauthenticated bulk length".into()),
                )),
                Ok(None) => break,
                Err(error) => {
                    Unit::Close(Some(Reply::Error(format!("ERR Protocol error: {error}").into())))
                }
            };
            self.finished = matches!(unit, Unit::Close(_));
            self.waits = unit.stands_alone();
            bytes += unit.bytes();
            slice.push(unit);
        }
    }

    fn is_too_much_for_a_stranger(&self, slice: &Slice, state: &State) -> bool {
        self.buffer.len() + self.parser.held_bytes() > MAX_STRANGER_BYTES
            && slice.session.needs_auth(&state.access)
    }

    /// The memory in requests that have yet to run, parsed or not.
    pub fn bytes(&self, slice: &Slice) -> usize {
        self.buffer.len() + self.parser.held_bytes() + self.intake.queued_bytes() + slice.bytes()
    }

    /// Makes room for the next read, unless too much is waiting already.
    pub fn reserve(&mut self, slice: &Slice, state: &State) -> io::Result<()> {
        let held = self.bytes(slice);
        if held > MAX_IDLE_BUFFER_BYTES {
            self.swollen = true;
            if held as u64 > state.config.read().query_buffer_limit {
                tracing::warn!(
                    "closing a connection whose input exceeds client-query-buffer-limit"
                );
                state.counters.dropped_for_input.fetch_add(1, Relaxed);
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
