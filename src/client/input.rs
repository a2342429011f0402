//! A connection's input buffer, and the parsing of it into requests.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;
use rutile_commands::executor::ClientBatch;
use rutile_commands::{Context, Intake, Request};
use rutile_resp::{Parser, Reply};

use super::Traffic;
use crate::state::{Services, State};
use crate::topology::Redirector;

/// A batch takes no further request once it has this many, or holds this much.
const MAX_BATCH_REQUESTS: usize = 1024;
const MAX_BATCH_BYTES: usize = 16 << 20;
/// An empty buffer larger than this is freed.
pub const MAX_IDLE_BUFFER_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Input {
    pub buffer: BytesMut,
    pub intake: Intake,
    /// No further request is to be parsed.
    pub finished: bool,
    pub traffic: Traffic,
    parser: Parser,
    redirector: Redirector,
    /// The buffer has held a large request.
    swollen: bool,
    /// The latest request can change how later requests are taken in, so they wait until it has run.
    pauses_parsing: bool,
}

impl Input {
    pub fn new(state: &State) -> Self {
        Self { redirector: Redirector::new(state), ..Self::default() }
    }

    pub fn fill_batch(&mut self, batch: &mut ClientBatch, services: &Services) {
        let state = &services.state;
        state.with_context(|context| self.parse(batch, state, context));
        if !self.intake.events.stats.usages().is_empty() {
            services.executor.report(&mut self.intake.events);
        }
    }

    fn parse(&mut self, batch: &mut ClientBatch, state: &State, context: Context) {
        self.pauses_parsing &= !batch.is_empty();
        self.parser.max_bulk_bytes = Some(context.settings.max_bulk_bytes);
        self.parser.is_unauthenticated = batch.session.needs_auth(&state.shared.access);
        let (mut bytes, len_before) = (batch.bytes(), batch.len());
        while !self.finished
            && !self.pauses_parsing
            && batch.len() < MAX_BATCH_REQUESTS
            && bytes < MAX_BATCH_BYTES
        {
            let request = match self.parser.next(&mut self.buffer) {
                Ok(Some(words)) => self.intake.take_in(words, &batch.session, context),
                Ok(None) => break,
                Err(error) => Request::Close(Some(Reply::Error(
                    format!("ERR Protocol error: {error}").into(),
                ))),
            };
            let request = self.redirector.check(request, state, batch.session.id);
            self.finished = matches!(request, Request::Close(_));
            self.pauses_parsing = request.is_pipeline_barrier();
            bytes += request.bytes();
            batch.push(request);
        }
        self.traffic.parsed += (batch.len() - len_before) as u64;
        self.traffic.pipelines += u64::from(batch.len() > len_before);
    }

    /// Whether the input ends inside a request.
    pub fn is_cut_short(&self) -> bool {
        !self.buffer.is_empty() || self.parser.held_bytes() > 0
    }

    /// Whether reading on could add requests to the batch. Those that merely wait for company must not
    /// bring the client near its limit.
    pub fn can_gather(&self, batch: &ClientBatch, state: &State) -> bool {
        let room = (MAX_BATCH_BYTES as u64).min(state.config.read().query_buffer_limit / 2);
        !self.finished
            && !self.pauses_parsing
            && batch.len() < MAX_BATCH_REQUESTS
            && (self.bytes(batch) as u64) < room
    }

    /// The memory in requests that have yet to run, parsed or not.
    pub fn bytes(&self, batch: &ClientBatch) -> usize {
        self.buffer.len() + self.parser.held_bytes() + self.intake.queued_bytes() + batch.bytes()
    }

    /// Makes room for the next read, unless too much is waiting already.
    pub fn reserve(&mut self, batch: &ClientBatch, state: &State) -> io::Result<()> {
        let held = self.bytes(batch);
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
        if self.buffer.is_empty() {
            // Going back to the start of the buffer keeps the next request in one piece.
            let _ = self.buffer.try_reclaim(self.buffer.capacity() + 1);
        }
        if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 4 {
            self.buffer.reserve(READ_BYTES);
        }
        Ok(())
    }
}
