//! The background job that keeps the change log in order and within its bounds.
//!
//! Each *round* is one update of the log's state. A front end makes rounds while it has replicas or
//! clients in WAIT, and the one that runs the jobs does so as long as the log holds anything.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rutile_data::change_log::{ReplicaStatus, Retention, Signal, Update};
use tokio::time::{Instant, sleep};

use super::{Progress, Replica, View, retention};
use crate::backup;
use crate::state::{Services, State};

/// The reader that keeps the backlog.
pub const BACKLOG: &str = "replica backlog";
/// Readers are renewed this often.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// The rest after a round, unless a client is in WAIT. Each round costs a commit, so under load this
/// trades the replicas' lag against the rate of writes.
const REST: Duration = Duration::from_millis(10);
/// How often a front end with replicas looks for the commits of other front ends.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How often a client in WAIT has it look for other front ends' acknowledgements.
const AWAITED_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// What a round is to do beyond ordering and trimming.
struct Plan {
    replicas: Vec<(Arc<Replica>, Progress)>,
    renews: bool,
    pings: bool,
    /// A client has begun to WAIT since the last round.
    asks_for_offsets: bool,
    ticket: u64,
}

pub async fn run(services: Services) {
    let (state, master) = (&services.state, &services.state.master);
    let (mut renewed_at, mut grew_at, mut has_failed) = (Instant::now(), Instant::now(), false);
    loop {
        let is_stopping = state.is_stopping();
        let (end, served) = {
            let view = master.view.borrow();
            (view.log.end, view.ticket)
        };
        let ticket = master.last_ticket.load(SeqCst);
        let plan = Plan {
            replicas: take_progress(state, is_stopping),
            renews: renewed_at.elapsed() >= RENEWAL_INTERVAL,
            pings: grew_at.elapsed() >= state.config.read().master.ping_period(),
            asks_for_offsets: ticket > served,
            ticket,
        };
        if is_stopping && plan.replicas.is_empty() {
            return;
        }
        if plan.renews {
            renewed_at = Instant::now();
        }
        let own = services.clone();
        let outcome = tokio::task::spawn_blocking(move || round(&own, &plan)).await;
        let is_behind = match outcome {
            Ok(Ok(is_complete)) => {
                has_failed = false;
                !is_complete
            }
            Ok(Err(error)) if !std::mem::replace(&mut has_failed, true) => {
                tracing::warn!("cannot update the change log, and will keep trying: {error}");
                false
            }
            // A panic has been logged where it happened.
            _ => false,
        };
        if is_stopping {
            return;
        }
        if master.view.borrow().log.end != end {
            grew_at = Instant::now();
        }
        if !is_behind {
            tokio::select! {
                () = rest(state) => {}
                () = state.stopping() => {}
            }
        }
    }
}

fn take_progress(state: &State, is_stopping: bool) -> Vec<(Arc<Replica>, Progress)> {
    let take = |replica: &Arc<Replica>| {
        let mut progress = replica.progress.lock();
        let taken = Progress { has_left: progress.has_left || is_stopping, ..progress.clone() };
        (progress.is_heard, progress.is_listed) = (false, progress.sent.is_some());
        (replica.clone(), taken)
    };
    state.master.replicas.lock().iter().map(take).collect()
}

/// Waits until there may be something for another round to do.
async fn rest(state: &State) {
    let master = &state.master;
    let is_awaited = master.waiting_clients.load(Relaxed) > 0 && master.knows_replicas();
    if !is_awaited {
        tokio::select! {
            () = sleep(REST) => {}
            () = master.is_awaited.notified() => {}
        }
    }
    let poll_interval = match state.has_other_front_ends() {
        true if is_awaited => AWAITED_POLL_INTERVAL,
        true if master.has_replicas.load(SeqCst) => POLL_INTERVAL,
        _ => RENEWAL_INTERVAL,
    };
    tokio::select! {
        () = sleep(poll_interval) => {}
        () = master.has_news.notified() => {}
    }
}

/// Returns whether it has left nothing for the next round to do. It blocks.
fn round(services: &Services, plan: &Plan) -> rutile_data::Result<bool> {
    let (state, log) = (&services.state, services.change_log());
    if plan.replicas.is_empty() && !plan.asks_for_offsets {
        let (found, now_ms) = log.state()?;
        if found.is_idle() || !state.runs_jobs() {
            publish(state, View { log: found, now_ms, ticket: plan.ticket });
            return Ok(true);
        }
    }
    let (view, is_complete) = log.update(|update| {
        note_replicas(state, plan, update)?;
        let is_ordered = update.order()?;
        let (now_ms, written) = (update.now_ms(), update.state.last_commit_end);
        let online = || update.state.replicas(now_ms).filter(|replica| replica.is_online);
        if plan.asks_for_offsets && online().any(|replica| replica.acknowledged < Some(written)) {
            update.signal(Signal::GetAck);
        } else if plan.pings && online().next().is_some() {
            update.signal(Signal::Ping);
        }
        backup::give_way(services, &mut update.state);
        let is_trimmed = update.trim()?;
        // WAIT must not go by an end that some earlier commits lie beyond.
        let ticket = if is_ordered { plan.ticket } else { state.master.view.borrow().ticket };
        Ok((View { log: update.state.clone(), now_ms, ticket }, is_ordered && is_trimmed))
    })?;
    drop_the_lost(state, plan, &view);
    publish(state, view);
    Ok(is_complete)
}

/// Stores how far this front end's replicas have got.
fn note_replicas(state: &State, plan: &Plan, update: &mut Update) -> rutile_data::Result<()> {
    let (now_ms, retention) = (update.now_ms(), retention(state));
    let mut keeps_backlog = false;
    for (replica, Progress { sent, status, is_heard, is_listed, has_left }) in &plan.replicas {
        let Some(sent) = sent.filter(|sent| update.state.holds(*sent)) else { continue };
        let readers = &mut update.state.readers;
        let stored =
            readers.iter().find(|it| it.name == replica.name).and_then(|it| it.replica.as_ref());
        let heard_at = stored.filter(|_| !is_heard).map_or(now_ms, |stored| stored.heard_at);
        let status = ReplicaStatus { heard_at, ..status.clone() };
        keeps_backlog |= plan.renews || stored.is_none() || *has_left;
        if *has_left || !plan.renews && stored == Some(&status) {
            continue;
        }
        // It may have come from a front end that has died, and must not count twice meanwhile. If
        // the other is alive, as behind one proxy, that is stored again by its own next round.
        if !is_listed && status.port != 0 {
            let is_same =
                |other: &ReplicaStatus| (&other.ip, other.port) == (&status.ip, status.port);
            let same = readers.iter_mut().filter(|it| it.replica.as_ref().is_some_and(is_same));
            same.for_each(|earlier| earlier.replica = None);
        }
        update.register(&replica.name, sent.offset, retention)?.replica = Some(status);
    }
    if keeps_backlog {
        let options = state.config.read().master;
        let life_ms =
            if options.backlog_seconds == 0 { u64::MAX } else { options.backlog_seconds * 1000 };
        update.register(BACKLOG, 0, Retention { max_bytes: options.backlog_bytes, life_ms })?;
    }
    let has_left =
        |name: &str| plan.replicas.iter().any(|(it, own)| own.has_left && it.name == name);
    update.state.readers.retain(|reader| !has_left(&reader.name));
    Ok(())
}

/// Disconnects the replicas that the log cannot serve, and forgets those that have left.
fn drop_the_lost(state: &State, plan: &Plan, view: &View) {
    let max_bytes = retention(state).max_bytes;
    for (replica, progress) in &plan.replicas {
        match progress.sent {
            _ if progress.has_left => {
                let mut replicas = state.master.replicas.lock();
                replicas.retain(|other| !Arc::ptr_eq(other, replica));
                state.master.has_replicas.store(!replicas.is_empty(), SeqCst);
            }
            Some(sent) if sent.history != view.log.history || !view.log.is_on() => {
                tracing::info!("the replica {} needs a new snapshot", progress.address());
                replica.client.kill();
            }
            Some(sent) if !view.log.holds(sent) || view.log.end - sent.offset > max_bytes => {
                state.drop_for_output(&replica.client);
            }
            _ => {}
        }
    }
}

fn publish(state: &State, view: View) {
    let max_lag = state.config.read().master.max_lag_seconds;
    state.shared.good_replicas.store(view.log.good_replicas(view.now_ms, max_lag), Relaxed);
    state.master.view.send_replace(view);
}
