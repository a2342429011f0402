//! Timestamps, in batches over one stream.
//!
//! A caller joins a queue, and a batch is requested for exactly those who are in it. Nothing is
//! fetched ahead, so a timestamp is later than every commit acknowledged before the call. Several
//! batches may be in flight, so a caller does not wait out another's round trip.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rutile_tikv_proto::pdpb::{TsoRequest, TsoResponse};
use rutile_tikv_proto::timestamp::{LOGICAL_BITS, compose, physical_ms};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout_at;

use super::clock::Clock;
use super::{Leader, Pd, check};
use crate::Timestamp;
use crate::backoff::within;
use crate::error::{Failure, Reach, Result};
use crate::transport::classify;

/// Callers that may queue, and so the largest batch. Further callers wait for room.
const MAX_WAITERS: usize = 4096;

/// Beyond this, waiters gather into larger batches.
const MAX_BATCHES_IN_FLIGHT: usize = 8;

/// How old a timestamp may be and still stand for the present when judging a lock's age.
const RECENT: Duration = Duration::from_millis(100);

/// Ends a search for the leader however long the request timeout is.
const MAX_WAIT: Duration = Duration::from_secs(600);

/// The pause between timestamps while waiting for PD's clock to take a step.
const WATCH_PAUSE: Duration = Duration::from_millis(1);

type Waiter = oneshot::Sender<Result<Timestamp, Failure>>;

pub(crate) struct Oracle {
    pd: Arc<Pd>,
    queue: mpsc::Sender<Waiter>,
    /// The highest timestamp so far, and when it came.
    latest: Mutex<Option<(Timestamp, Instant)>>,
    clock: Arc<Mutex<Clock>>,
}

struct Batch {
    waiters: Vec<Waiter>,
    sent: Instant,
    due: Instant,
}

impl Oracle {
    /// Starts the stream's task, which ends with the oracle.
    pub fn start(pd: Arc<Pd>) -> Self {
        let (queue, waiters) = mpsc::channel(MAX_WAITERS);
        let clock = Arc::new(Mutex::new(Clock::new(Instant::now())));
        tokio::spawn(serve(pd.clone(), clock.clone(), waiters));
        Self { pd, queue, latest: Mutex::default(), clock }
    }

    pub async fn fresh(&self, deadline: Instant) -> Result<Timestamp> {
        let attempt = || async {
            let (waiter, answer) = oneshot::channel();
            let exchange = async {
                self.queue.send(waiter).await.ok()?;
                answer.await.ok()
            };
            let answer = timeout_at(deadline.into(), exchange).await;
            answer.ok().flatten().unwrap_or_else(|| Err(self.pd.silence()))
        };
        let timestamp = self.pd.persist(deadline, attempt).await?;
        let mut latest = self.latest.lock();
        *latest = (*latest).max(Some((timestamp, Instant::now())));
        Ok(timestamp)
    }

    /// A timestamp that PD has issued lately. It can only make a lock seem younger than it is.
    pub async fn recent(&self, deadline: Instant) -> Result<Timestamp> {
        let latest = *self.latest.lock();
        match latest {
            Some((timestamp, seen)) if seen.elapsed() < RECENT => Ok(timestamp),
            _ => self.fresh(deadline).await,
        }
    }

    /// The time of day. It waits for PD only while the [clock](Clock) is in doubt, and then at most
    /// `timeout` for each timestamp.
    pub async fn time(&self, timeout: Duration) -> Result<Duration> {
        let began = Instant::now();
        while began.elapsed() < self.clock.lock().doubt() {
            self.fresh(within(timeout, Instant::now() + MAX_WAIT)).await?;
            tokio::time::sleep(WATCH_PAUSE).await;
        }
        Ok(self.clock.lock().tell(Instant::now()))
    }

    /// Whether PD issued `timestamp` less than about `age` ago, in real time.
    pub fn is_younger(&self, timestamp: Timestamp, age: Duration) -> bool {
        self.clock.lock().age(physical_ms(timestamp), Instant::now()) < age
    }

    /// Estimates the milliseconds since `timestamp` on PD's clock, without asking PD.
    pub fn age_ms(&self, timestamp: Timestamp) -> u64 {
        let Some((latest, seen)) = *self.latest.lock() else { return 0 };
        let now_ms = physical_ms(latest) + seen.elapsed().as_millis() as u64;
        now_ms.saturating_sub(physical_ms(timestamp))
    }
}

async fn serve(pd: Arc<Pd>, clock: Arc<Mutex<Clock>>, mut queue: mpsc::Receiver<Waiter>) {
    let mut gathered = Vec::new();
    while queue.recv_many(&mut gathered, MAX_WAITERS).await > 0 {
        let mut in_flight = VecDeque::new();
        let failure = match pd.leader(Instant::now() + MAX_WAIT).await {
            Err(failure) => failure,
            Ok(leader) => {
                match relay(&pd, &leader, &clock, &mut queue, &mut gathered, &mut in_flight).await {
                    Ok(()) => return,
                    Err(failure) => {
                        pd.blame(&leader, &failure);
                        failure
                    }
                }
            }
        };
        let sent = in_flight.into_iter().flat_map(|batch| batch.waiters);
        for waiter in sent.chain(gathered.drain(..)) {
            waiter.send(Err(failure.clone())).ok();
        }
    }
}

/// Runs one stream until it fails or the oracle is dropped.
async fn relay(
    pd: &Pd,
    leader: &Leader,
    clock: &Mutex<Clock>,
    queue: &mut mpsc::Receiver<Waiter>,
    gathered: &mut Vec<Waiter>,
    in_flight: &mut VecDeque<Batch>,
) -> Result<(), Failure> {
    let broken = |reach, what| Failure::retry(reach, format!("{}: {what}", leader.label));
    let (requests, mut outbox) = mpsc::channel(MAX_BATCHES_IN_FLIGHT);
    let request = pd.transport.request(stream::poll_fn(move |context| outbox.poll_recv(context)));
    // PD sends its headers with the first reply, so opening cannot be awaited ahead of the loop.
    let mut stub = leader.stub.clone();
    let open = async move { stub.tso(request).await.map(tonic::Response::into_inner) };
    let mut replies = pin!(stream::once(open).try_flatten());
    loop {
        if !gathered.is_empty() {
            let sent = Instant::now();
            let request = TsoRequest { header: leader.header, count: gathered.len() as u32 };
            requests.try_send(request).map_err(|_| broken(Reach::Unsent, "the stream closed"))?;
            pd.counters.timestamp_requests.add(1);
            let due = within(pd.transport.request_timeout, sent + MAX_WAIT);
            in_flight.push_back(Batch { waiters: std::mem::take(gathered), sent, due });
        }
        let due = in_flight.front().map(|batch| batch.due);
        let overdue = async {
            tokio::time::sleep_until(due?.into()).await;
            due
        };
        let has_room = in_flight.len() < MAX_BATCHES_IN_FLIGHT;
        tokio::select! {
            biased;
            reply = replies.next() => {
                let reply = reply.ok_or_else(|| broken(Reach::Sent, "the stream closed"))?;
                let reply = reply.map_err(|status| classify(&leader.label, &status))?;
                check(&leader.label, reply.header.as_ref())?;
                deliver(&reply, clock, in_flight)
                    .ok_or_else(|| broken(Reach::Sent, "timestamps that were not asked for"))?;
            }
            Some(_) = overdue => return Err(broken(Reach::Unanswered, "no reply in time")),
            count = queue.recv_many(gathered, MAX_WAITERS), if has_room => {
                if count == 0 {
                    return Ok(());
                }
            }
        }
    }
}

/// Shares a reply out among the oldest batch. The reply holds the last of its timestamps.
fn deliver(
    reply: &TsoResponse,
    clock: &Mutex<Clock>,
    in_flight: &mut VecDeque<Batch>,
) -> Option<()> {
    let last = reply.timestamp?;
    let physical = u64::try_from(last.physical).ok()?;
    let logical = u64::try_from(last.logical).ok()?;
    let first = logical.checked_sub(u64::from(reply.count.checked_sub(1)?))?;
    let fits = (1..physical_ms(u64::MAX)).contains(&physical) && logical >> LOGICAL_BITS == 0;
    if !fits || in_flight.front()?.waiters.len() != reply.count as usize {
        return None;
    }
    let batch = in_flight.pop_front()?;
    clock.lock().observe(physical, batch.sent, Instant::now());
    for (waiter, logical) in batch.waiters.into_iter().zip(first..) {
        waiter.send(Ok(compose(physical, logical))).ok();
    }
    Some(())
}
