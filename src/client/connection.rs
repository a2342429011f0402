//! One client's connection: reads requests, hands them to the executor, and sends the replies.
//!
//! Many clients write a whole pipeline before they read anything, so a connection whose replies
//! are not being taken goes on reading. It stops executing at one bound and closes at another.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use rutile_commands::executor::{ClientBatch, Ending};
use rutile_commands::{ClientAttributes, Request, Session};
use rutile_resp::Reply;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout_at};

use super::input::{Input, MAX_IDLE_BUFFER_BYTES};
use crate::client::users;
use crate::client::{Activity, Client, MAX_WAIT_TIME, PauseWait, Registration, Traffic};
use crate::cluster::peers;
use crate::master;
use crate::net::Wire;
use crate::state::{Services, State};
use crate::tracking;
use crate::transfer::snapshot;

/// No more commands run while this much output is waiting for the client.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// The most that unsent replies may hold before the client has logged in.
const MAX_UNAUTHENTICATED_BYTES: usize = 160 << 10;
/// As in Redis, this much output never counts as too much for a client that is not a subscriber.
const FREE_OUTPUT_BYTES: usize = 16 << 10;
/// How long a closing connection waits for the client to stop sending.
const LINGER_TIME: Duration = Duration::from_secs(1);
/// A pipeline that is still arriving is waited for this long at a time, and this long in all.
const GATHER_GAP: Duration = Duration::from_millis(2);
const GATHER_TIME: Duration = Duration::from_millis(50);
const PUSH_RETRY_TIME: Duration = Duration::from_millis(1);

type DelayedReply = Pin<Box<dyn Future<Output = Vec<u8>> + Send + Sync>>;

/// All of a connection but its socket, and its batch, which travels to the executor and back.
struct Connection<'a> {
    state: &'a State,
    client: Arc<Client>,
    input: Input,
    /// How much of the batch's output has been written.
    sent: usize,
    /// Gives a reply that is held back, when its time has come.
    delayed: Option<DelayedReply>,
    /// The attributes that other threads currently see in [`Client`].
    attributes: Arc<ClientAttributes>,
    /// Encoded pushes that wait for the reply of a blocked command.
    held_pushes: Vec<u8>,
}

pub async fn serve(mut reader: Wire, services: &Services) -> io::Result<()> {
    let state = &*services.state;
    let mut registration = Registration::new(state, &reader);
    let (mut writer, client) = (reader.clone(), registration.client.clone());
    let mut batch = ClientBatch::new(Session::new(client.id));
    // A worker can then see that the client has left, sooner than this task would notice.
    let (has_left, watched) = (reader.watcher(), client.clone());
    batch.disconnect_check = Some(Arc::new(move || watched.is_killed() || has_left()));
    let attributes = batch.session.attributes.clone();
    batch.session.reset_to_default_user(&state.shared.access);
    let mut own = Connection {
        state,
        client,
        input: Input::new(state),
        sent: 0,
        delayed: None,
        attributes,
        held_pushes: Vec::new(),
    };
    let mut stopping = pin!(state.stopping());
    let (mut has_read, mut at_end, mut stopped) = (false, false, false);
    loop {
        own.input.finished |= batch.is_closed() || stopped;
        own.input.fill_batch(&mut batch, services);
        if std::mem::take(&mut has_read) && own.can_run(&batch) {
            let until = services.executor.gathers_until(&batch).map(Instant::from_std);
            if (until.is_some() || own.input.is_cut_short()) && batch.changes_data() {
                at_end = own.gather(&mut reader, &mut batch, until, services).await?;
            }
        }
        let pause =
            (!batch.is_empty()).then(|| state.pause_wait(|| batch.writes_or_publishes())).flatten();
        let ran = pause.is_none() && own.can_run(&batch);
        if ran {
            batch = own.advance(batch, services).await;
        }
        if own.client.is_killed() {
            return Ok(());
        }
        let is_waiting = pause.is_some() || batch.blocked.is_some() || own.delayed.is_some();
        // The buffer may hold further requests, which only the next round can tell.
        let has_work = ran
            && (own.can_run(&batch)
                || (!is_waiting && batch.is_empty() && !own.input.buffer.is_empty()));
        let has_output = own.sent < batch.output.len() || writer.is_unflushed();
        let is_over = at_end || stopped || batch.is_closed() || (own.input.finished && !is_waiting);
        match &batch.blocked {
            Some(blocked) if at_end || stopped => blocked.abandon(),
            None if is_over && !has_work && !has_output => break,
            _ => {}
        }
        if own.input.finished {
            own.input.buffer.clear();
        }
        if !has_work {
            own.input.reserve(&batch, state)?;
        }
        own.publish_status(&batch, is_waiting, is_waiting);
        tokio::select! {
            biased;
            () = &mut stopping, if !stopped => stopped = true,
            written = write(&mut writer, &batch.output[own.sent..]), if has_output => {
                own.drop_sent(&mut batch.output, written?);
                if own.client.has_deferred_push() {
                    own.client.wake();
                }
            }
            Some(ending) = end_of_wait(&batch) => {
                batch.unblock(ending);
                own.take_pushes(&mut batch);
            }
            // The group that was serving the client may have let it go again.
            () = async { sleep(PUSH_RETRY_TIME).await }, if !own.held_pushes.is_empty() => {
                own.take_pushes(&mut batch);
            }
            Some(reply) = end_of(pause, &mut own.delayed), if is_waiting => batch.output.extend(reply),
            () = tokio::task::coop::consume_budget(), if has_work => {}
            read = reader.read_buf(&mut own.input.buffer), if !has_work && !at_end => {
                let read = read?;
                own.count_read(read);
                (has_read, at_end) = (read > 0, read == 0);
            }
            // Last, so that a flood of messages cannot keep UNSUBSCRIBE from being read.
            _ = registration.wake_up.recv() => own.take_pushes(&mut batch),
        }
    }
    let request = batch.session.snapshot;
    if request.is_asked_for && batch.session.attributes.is_replica {
        own.publish_status(&batch, false, true);
        master::session::serve(reader.clone(), services, &mut registration, &batch.session).await;
        return Ok(());
    } else if request.is_asked_for {
        snapshot::send(&mut writer, services, request, None).await?;
        writer.flush().await?;
    }
    drop(registration);
    if stopped && !reader.has_input() {
        return Ok(());
    }
    close(writer).await
}

impl Connection<'_> {
    fn can_run(&self, batch: &ClientBatch) -> bool {
        !batch.is_empty()
            && batch.blocked.is_none()
            && self.delayed.is_none()
            && batch.output.len() - self.sent < MAX_UNSENT_BYTES
    }

    /// Takes in more of a pipeline, so that its writes share a commit: all that arrives before `until`,
    /// and more for as long as the client is in the middle of a request. Returns whether the input has
    /// ended.
    async fn gather(
        &mut self,
        reader: &mut Wire,
        batch: &mut ClientBatch,
        until: Option<Instant>,
        services: &Services,
    ) -> io::Result<bool> {
        let limit = Instant::now() + GATHER_TIME;
        while self.input.can_gather(batch, self.state) {
            let now = Instant::now();
            let rest_is_due = self.input.is_cut_short().then(|| limit.min(now + GATHER_GAP));
            let Some(deadline) = until.max(rest_is_due).filter(|at| *at > now) else { break };
            self.input.reserve(batch, self.state)?;
            match timeout_at(deadline, reader.read_buf(&mut self.input.buffer)).await {
                // The requests that have arrived whole still run.
                Ok(Ok(0) | Err(_)) => return Ok(true),
                Ok(Ok(bytes)) => self.count_read(bytes),
                Err(_silence) => break,
            }
            self.input.fill_batch(batch, services);
        }
        Ok(false)
    }

    /// Runs some of the batch's requests. One that changes subscriptions or delays its reply is a
    /// pipeline barrier, so all that is added to the output is its own.
    async fn advance(
        &mut self,
        mut batch: Box<ClientBatch>,
        services: &Services,
    ) -> Box<ClientBatch> {
        let executor = &services.executor;
        self.take_pushes(&mut batch);
        self.publish_status(&batch, false, true);
        let Session { protocol, subscriptions: before, .. } = batch.session;
        let is_tracking = batch.session.attributes.tracking.is_some();
        batch.session.invalidations_seen =
            if is_tracking { self.state.trackers.invalidations() } else { 0 };
        let start = batch.output.len();
        batch = executor.advance(batch, services).await;
        self.apply_tracking_change(&mut batch.session, services).await;

        let has_changed_users = std::mem::take(&mut batch.session.changed_users);
        if has_changed_users {
            users::propagate(self.state, executor, &mut batch.session).await;
        }
        // A subscription that is made while its channel is being revoked is caught here too.
        let has_subscribed = batch.session.subscriptions != before;
        if (has_changed_users || has_subscribed)
            && !users::may_stay(self.state, self.client.id, &batch.session.attributes)
        {
            self.state.broker.forget(self.client.id);
            self.state.set_monitor(&self.client, false);
            self.input.finished = true;
            batch.push(Request::Close(None));
        }
        if let Some(delay) = batch.session.delay.take() {
            let (due, mut reply) =
                (Instant::now() + delay.min(MAX_WAIT_TIME), batch.output.split_off(start));
            let (replicas, state) = (batch.session.awaited_replicas.take(), services.state.clone());
            self.delayed = Some(Box::pin(async move {
                let Some(wanted) = replicas else {
                    tokio::time::sleep_until(due).await;
                    return reply;
                };
                let count = state.master.wait_for_replicas(wanted, due).await;
                // A client that has turned replies off has none to replace.
                if !std::mem::take(&mut reply).is_empty() {
                    Reply::from(count).encode(protocol, &mut reply);
                }
                reply
            }));
        }
        let after = batch.session.subscriptions;
        if after != before {
            if after.is_empty() {
                self.state.broker.forget(self.client.id);
            }
            // A message must not follow the reply that says its subscription has ended.
            if after.counts.iter().zip(before.counts).any(|(after, before)| *after < before) {
                let reply = batch.output.split_off(start);
                let mut subscriber = batch.session.clone();
                (subscriber.protocol, subscriber.subscriptions) = (protocol, before);
                self.client.take_pushes(&subscriber, &mut batch.output);
                batch.output.extend(reply);
            }
            peers::confirm_subscriptions(self.state).await;
        }
        self.take_pushes(&mut batch);
        let unsent = batch.output.len() - self.sent;
        if unsent > MAX_UNAUTHENTICATED_BYTES && batch.session.needs_auth(&self.state.shared.access)
        {
            self.state.drop_for_output(&self.client);
        } else if unsent > FREE_OUTPUT_BYTES {
            let limit = self.state.config.read().output_limits.of(!after.is_empty());
            if limit.is_hard_reached(unsent as u64) {
                self.state.drop_for_output(&self.client);
            }
        }
        batch
    }

    /// Tells the server of a change to the client's tracking. The reply waits until every front end
    /// knows, so that no later read misses a write.
    async fn apply_tracking_change(&mut self, session: &mut Session, services: &Services) {
        let (before, after) = (&self.attributes.tracking, &session.attributes.tracking);
        if before.as_ref().map(Arc::as_ptr) == after.as_ref().map(Arc::as_ptr) {
            return;
        }
        let has_begun = before.is_none();
        self.state.trackers.set_tracking(&self.client, after.as_ref());
        self.publish_attributes(session);
        if has_begun {
            peers::confirm_subscriptions(self.state).await;
            tracking::check_for_import(self.state, &services.executor).await;
        }
        if std::mem::take(&mut session.has_untracked_reads) {
            self.state.invalidate_client(self.client.id);
        }
    }

    /// An invalidation must not overtake the reply of the blocked command that it is about. So pushes
    /// are held back while that reply may be on its way.
    fn take_pushes(&mut self, batch: &mut ClientBatch) {
        match &batch.blocked {
            _ if batch.is_closed() => {}
            Some(blocked) if self.attributes.tracking.is_some() => {
                self.client.take_pushes(&batch.session, &mut self.held_pushes);
                if !blocked.is_being_served() {
                    batch.output.append(&mut self.held_pushes);
                }
            }
            _ => {
                batch.output.append(&mut self.held_pushes);
                self.client.take_pushes(&batch.session, &mut batch.output);
            }
        }
    }

    fn publish_attributes(&mut self, session: &Session) {
        if !Arc::ptr_eq(&self.attributes, &session.attributes) {
            self.attributes = session.attributes.clone();
            let before =
                std::mem::replace(&mut *self.client.attributes.lock(), self.attributes.clone());
            if before.is_monitor != self.attributes.is_monitor {
                self.state.set_monitor(&self.client, self.attributes.is_monitor);
            }
        }
    }

    fn publish_status(&mut self, batch: &ClientBatch, is_blocked: bool, is_busy: bool) {
        self.publish_attributes(&batch.session);
        let unfinished =
            batch.len() + usize::from(batch.blocked.is_some() || self.delayed.is_some());
        let finished = self.input.traffic.parsed.saturating_sub(unfinished as u64);
        let activity = Activity {
            now_ms: self.state.clock.now_ms(),
            command: batch.blocked_command().or(self.input.intake.command),
            queued: self.input.intake.queued(),
            input_bytes: self.input.bytes(batch),
            output_bytes: batch.output.len() - self.sent,
            traffic: Traffic { finished, ..self.input.traffic },
            is_blocked,
            is_postponed: is_blocked && batch.blocked.is_none(),
            is_busy,
        };
        self.client.publish_status(&batch.session, &activity);
    }

    fn count_read(&mut self, bytes: usize) {
        self.state.statistics.count_read(bytes);
        self.input.traffic.reads += 1;
        self.input.traffic.bytes_read += bytes as u64;
    }

    /// Removes what has been sent from the output when that is cheap.
    fn drop_sent(&mut self, output: &mut Vec<u8>, written: usize) {
        self.state.statistics.count_write(written);
        self.input.traffic.bytes_written += written as u64;
        self.sent += written;
        if self.sent >= output.len() / 2 {
            output.drain(..std::mem::take(&mut self.sent));
            if output.is_empty() {
                output.shrink_to(MAX_IDLE_BUFFER_BYTES);
            }
        }
    }
}

/// `None` if the client is not blocked.
fn end_of_wait(batch: &ClientBatch) -> impl Future<Output = Option<Ending>> {
    let blocked = batch.blocked.as_ref();
    async move {
        Some(blocked?.wait_for_ending(|command| command.encode_ending(&Reply::NullArray)).await)
    }
}

/// Waits for a delayed reply and takes it, or else waits out a pause. `None` if there is neither.
async fn end_of(pause: Option<PauseWait>, delayed: &mut Option<DelayedReply>) -> Option<Vec<u8>> {
    let Some(pending) = delayed else {
        pause?.wait_for_change().await;
        return Some(Vec::new());
    };
    let reply = pending.await;
    *delayed = None;
    Some(reply)
}

/// With no bytes, it flushes what the stream has buffered.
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
