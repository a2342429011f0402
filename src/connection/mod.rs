//! One client's connection: reads requests, hands them to the executor, and sends the replies.
//!
//! Many clients write a whole pipeline before they read anything, so a connection whose replies
//! are not being taken goes on reading. It stops executing at one bound and closes at another.

mod desk;
mod input;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rutile_commands::{Labels, Session, Unit};
use rutile_executor::{Executor, Slice};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use self::desk::Habit;
use self::input::{Input, MAX_STRANGER_BYTES};
use crate::clients::{Activity, Client, Hold, MAX_WAIT_TIME, Presence};
use crate::cluster::link;
use crate::net::Wire;
use crate::state::State;
use crate::statistics::Count;
use crate::transfer::snapshot;
use crate::users;

/// No more commands run while this much output is waiting for the client.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// An empty buffer larger than this is given back.
const MAX_IDLE_BUFFER_BYTES: usize = 64 << 10;
/// As in Redis, this much output never counts as too much for a client that is not a subscriber.
const FREE_OUTPUT_BYTES: usize = 16 << 10;
/// How long a closing connection waits for the client to stop sending.
const LINGER_TIME: Duration = Duration::from_secs(1);

/// All of a connection but its socket, and its slice, which travels to the executor and back.
struct Connection<'a> {
    state: &'a State,
    client: Arc<Client>,
    input: Input,
    /// How much of the slice's output has been written.
    sent: usize,
    /// A reply that is held back, and until when.
    delayed: Option<(Instant, Vec<u8>)>,
    /// Those that the client's entry in the register has.
    labels: Arc<Labels>,
}

/// With a `desk`, the connection moves there while it mostly writes.
pub async fn serve(
    wire: Wire,
    state: Arc<State>,
    executor: Arc<Executor>,
    desk: Option<Handle>,
) -> io::Result<()> {
    let Some(desk) = desk else {
        return converse(wire, &state, &executor, &Habit::default()).await;
    };
    let moved = wire.clone();
    desk::serve_at(
        desk,
        moved,
        |habit| async move { converse(wire, &state, &executor, &habit).await },
    )
    .await
}

async fn converse(
    mut reader: Wire,
    state: &State,
    executor: &Executor,
    habit: &Habit,
) -> io::Result<()> {
    let mut presence = Presence::new(state, &reader);
    let (mut writer, client) = (reader.clone(), presence.client.clone());
    let mut slice = Slice::new(Session::new(client.id));
    // A lane can then see that the client has left, sooner than this task would notice.
    let (has_left, watched) = (reader.watcher(), client.clone());
    slice.probe = Some(Arc::new(move || watched.is_killed() || has_left()));
    let labels = slice.session.labels.clone();
    slice.session.log_out(&state.access);
    let mut own =
        Connection { state, client, input: Input::default(), sent: 0, delayed: None, labels };
    let mut stopping = pin!(state.stopping());
    let (mut at_end, mut stopped) = (false, false);
    loop {
        own.input.finished |= slice.is_closed() || stopped;
        own.input.fill(&mut slice, state);
        let hold = (!slice.is_empty()).then(|| state.hold(|| slice.has_writes())).flatten();
        let ran = hold.is_none() && own.can_run(&slice);
        habit.note_turn(ran && slice.changes_data());
        if ran {
            slice.may_wait_for_disk = habit.stays_at_desk();
            slice = own.advance(slice, executor).await;
        }
        if own.client.is_killed() {
            return Ok(());
        }
        let is_waiting = hold.is_some() || slice.blocked.is_some() || own.delayed.is_some();
        // The buffer may hold further requests, which only the next round can tell.
        let has_work = ran
            && (own.can_run(&slice)
                || (!is_waiting && slice.is_empty() && !own.input.buffer.is_empty()));
        let has_output = own.sent < slice.output.len() || writer.is_unflushed();
        let is_over = at_end || stopped || slice.is_closed() || (own.input.finished && !is_waiting);
        match &slice.blocked {
            Some(blocked) if at_end || stopped => blocked.abandon(),
            None if is_over && !has_work && !has_output => break,
            _ => {}
        }
        if own.input.finished {
            own.input.buffer.clear();
        }
        if !has_work {
            own.input.reserve(&slice, state)?;
        }
        own.show(&slice, is_waiting, is_waiting);
        let due = own.delayed.as_ref().map(|(due, _)| *due);
        tokio::select! {
            biased;
            () = &mut stopping, if !stopped => stopped = true,
            written = write(&mut writer, &slice.output[own.sent..]), if has_output => {
                own.drop_sent(&mut slice.output, written?);
            }
            Some(ending) = async { Some(slice.blocked.as_ref()?.ending().await) } => slice.unblock(ending),
            Some(()) = end_of(hold, due), if is_waiting => {
                let reply = own.delayed.take_if(|(due, _)| *due <= Instant::now());
                slice.output.extend(reply.into_iter().flat_map(|(_, reply)| reply));
            }
            () = tokio::task::coop::consume_budget(), if has_work => {}
            read = reader.read_buf(&mut own.input.buffer), if !has_work && !at_end => {
                let read = read?;
                state.statistics.count(Count::BytesRead, read);
                at_end = read == 0;
            }
            // Last, so that a flood of messages cannot keep UNSUBSCRIBE from being read.
            _ = presence.bell.recv() => own.take_mail(&mut slice),
        }
    }
    let request = slice.session.snapshot;
    if request.is_made {
        snapshot::send(&mut writer, state, request).await?;
        writer.flush().await?;
    }
    drop(presence);
    if stopped && !reader.has_input() {
        return Ok(());
    }
    close(writer).await
}

impl Connection<'_> {
    fn can_run(&self, slice: &Slice) -> bool {
        !slice.is_empty()
            && slice.blocked.is_none()
            && self.delayed.is_none()
            && slice.output.len() - self.sent < MAX_UNSENT_BYTES
    }

    /// Runs some of the slice's units. One that changes subscriptions or delays its reply runs
    /// alone, so all that is added to the output is its own.
    async fn advance(&mut self, mut slice: Box<Slice>, executor: &Executor) -> Box<Slice> {
        self.take_mail(&mut slice);
        self.show(&slice, false, true);
        let Session { protocol, subscriptions: before, .. } = slice.session;
        let start = slice.output.len();
        slice = executor.advance(slice).await;

        let has_changed_users = std::mem::take(&mut slice.session.changed_users);
        if has_changed_users {
            users::spread(self.state, executor, &mut slice.session).await;
        }
        // A subscription that is made while its channel is being revoked is caught here too.
        let has_subscribed = slice.session.subscriptions != before;
        if (has_changed_users || has_subscribed)
            && !users::may_stay(self.state, self.client.id, &slice.session.labels)
        {
            self.state.broker.forget(self.client.id);
            self.state.set_monitor(&self.client, false);
            self.input.finished = true;
            slice.push(Unit::Close(None));
        }
        if let Some(delay) = slice.session.delay.take() {
            self.delayed =
                Some((Instant::now() + delay.min(MAX_WAIT_TIME), slice.output.split_off(start)));
        }
        let after = slice.session.subscriptions;
        if after != before {
            if after.is_empty() {
                self.state.broker.forget(self.client.id);
            }
            // A message must not follow the reply that says its subscription has ended.
            if after.counts.iter().zip(before.counts).any(|(after, before)| *after < before) {
                let reply = slice.output.split_off(start);
                self.client.take_mail(protocol, &mut slice.output);
                slice.output.extend(reply);
            }
            link::confirm_subscriptions(self.state).await;
        }
        self.take_mail(&mut slice);
        let unsent = slice.output.len() - self.sent;
        if unsent > MAX_STRANGER_BYTES && slice.session.needs_auth(&self.state.access) {
            self.state.drop_for_output(&self.client);
        } else if unsent > FREE_OUTPUT_BYTES {
            let limit = self.state.config.read().output_limits.of(!after.is_empty());
            if limit.is_hard_reached(unsent as u64) {
                self.state.drop_for_output(&self.client);
            }
        }
        slice
    }

    fn take_mail(&self, slice: &mut Slice) {
        if !slice.is_closed() {
            self.client.take_mail(slice.session.protocol, &mut slice.output);
        }
    }

    fn show(&mut self, slice: &Slice, is_blocked: bool, is_busy: bool) {
        if !Arc::ptr_eq(&self.labels, &slice.session.labels) {
            self.labels = slice.session.labels.clone();
            let before = std::mem::replace(&mut *self.client.labels.lock(), self.labels.clone());
            if before.is_monitor != self.labels.is_monitor {
                self.state.set_monitor(&self.client, self.labels.is_monitor);
            }
        }
        let activity = Activity {
            now_ms: self.state.clock.now_ms(),
            command: slice.blocked_command().or(self.input.intake.command),
            queued: self.input.intake.queued(),
            input_bytes: self.input.bytes(slice),
            output_bytes: slice.output.len() - self.sent,
            is_blocked,
            is_busy,
        };
        self.client.show(&slice.session, &activity);
    }

    /// Removes what has been sent from the output when that is cheap.
    fn drop_sent(&mut self, output: &mut Vec<u8>, written: usize) {
        self.state.statistics.count(Count::BytesWritten, written);
        self.sent += written;
        if self.sent >= output.len() / 2 {
            output.drain(..std::mem::take(&mut self.sent));
            if output.is_empty() {
                output.shrink_to(MAX_IDLE_BUFFER_BYTES);
            }
        }
    }
}

/// Waits out a delayed reply, or else a pause. `None` if there is neither.
async fn end_of(hold: Option<Hold>, due: Option<Instant>) -> Option<()> {
    match due {
        Some(due) => sleep_until(due).await,
        None => hold?.end().await,
    }
    Some(())
}

/// With no bytes, it sends those that the stream has kept.
async fn write(wire: &mut Wire, bytes: &[u8]) -> io::Result<usize> {
    if bytes.is_empty() { wire.flush().await.map(|()| 0) } else { wire.write(bytes).await }
}

pub async fn refuse(mut wire: Wire, reply: &[u8]) -> io::Result<()> {
    wire.write_all(reply).await?;
    close(wire).await
}

/// Closing with input unread resets the connection, which can destroy the last replies.
async fn close(mut wire: Wire) -> io::Result<()> {
    let linger = async {
        wire.shutdown().await?;
        tokio::io::copy(&mut wire, &mut tokio::io::sink()).await
    };
    tokio::time::timeout(LINGER_TIME, linger).await?.map(drop)
}
