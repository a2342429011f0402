//! The connection to one store, and whether the store has been answering.
//!
//! A connection is replaced when it breaks, and when a request times out on it while nothing else is
//! answered either. The store's address is looked up again each time, since it may have moved.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use tokio::time::timeout_at;
use tonic::transport::Channel;

use super::Router;
use super::batch::BatchStream;
use super::rpc::Rpc;
use crate::backoff::within;
use crate::error::{Failure, Reach};
use crate::transport;

/// Four times a full page of 256 KiB values.
const MAX_REPLY_BYTES: usize = 256 << 20;

/// However many requests wait for a dead store, it is dialled at most this often.
const REDIAL_INTERVAL: Duration = Duration::from_millis(50);

/// A caller that gives up sooner than this has not shown that anything is wrong with the store.
const MIN_SILENCE: Duration = Duration::from_millis(200);

/// Stores remembered. Far more than a cluster has, so only retired stores can fill it.
const MAX_STORES: usize = 4096;

#[derive(Default)]
pub(super) struct Store {
    connection: Mutex<Option<Arc<Connection>>>,
    /// Held while a connection is made, so that one serves all callers.
    dialling: tokio::sync::Mutex<()>,
    replies: AtomicU64,
    is_silent: AtomicBool,
}

struct Connection {
    label: String,
    stub: TikvClient<Channel>,
    batches: BatchStream,
    opened: Instant,
}

impl Store {
    /// Whether the store has failed to answer, and has answered nothing since.
    pub fn is_down(&self) -> bool {
        let is_broken = |it: &Arc<Connection>| it.batches.failure().is_some();
        self.is_silent.load(Relaxed) || self.connection.lock().as_ref().is_some_and(is_broken)
    }

    /// The number of replies so far.
    pub fn replies(&self) -> u64 {
        self.replies.load(Relaxed)
    }

    /// Takes the store to be down if it has given no more than `replies`. Returns whether that is so.
    pub fn suspect(&self, replies: u64) -> bool {
        let is_silent = self.replies() == replies;
        self.is_silent.fetch_or(is_silent, Relaxed);
        is_silent
    }

    /// Counts a reply, and passes it on.
    fn heard<T>(&self, reply: T) -> T {
        self.replies.fetch_add(1, Relaxed);
        self.is_silent.store(false, Relaxed);
        reply
    }

    /// The connection, unless it is time for a new one.
    fn usable_connection(&self) -> Option<Arc<Connection>> {
        let is_usable = |it: &Arc<Connection>| {
            it.batches.failure().is_none() || it.opened.elapsed() < REDIAL_INTERVAL
        };
        self.connection.lock().clone().filter(is_usable)
    }
}

impl Router {
    pub(super) fn store(&self, id: u64) -> Arc<Store> {
        let mut stores = self.stores.lock();
        if stores.len() >= MAX_STORES {
            stores.clear();
        }
        stores.entry(id).or_default().clone()
    }

    /// Sends one request to a store, and waits for its reply until `timeout` or `deadline`.
    pub(super) async fn exchange<R: Rpc>(
        &self,
        store_id: u64,
        mut request: R,
        timeout: Duration,
        deadline: Instant,
    ) -> Result<R::Reply, Failure> {
        let store = self.store(store_id);
        let connection = match store.usable_connection() {
            Some(connection) => connection,
            None => {
                let dial = Box::pin(self.dial(store_id, &store, deadline));
                dial.await.map_err(Failure::before_sending)?
            }
        };
        let (label, until) = (&connection.label, within(timeout, deadline));
        let context = request.context();
        context.cluster_id = self.pd.cluster_id();
        // Once the request has been sent again, a copy that still queues in the store is only load.
        let limit = until.saturating_duration_since(Instant::now());
        context.max_execution_duration_ms = limit.as_millis() as u64 + 1;
        self.counters.store_requests.add(1);
        let replies = store.replies();
        // The store's limit is the one that we sent, so its timeout means the same as silence.
        let unless_timed_out = |reply| match R::has_timed_out(&reply) {
            true => Err(Failure::retry(Reach::Unanswered, format!("{label}: a request timed out"))),
            false => Ok(reply),
        };
        let reply = match request.batched() {
            Ok(request) => match timeout_at(until.into(), connection.batches.call(request)).await {
                Err(_) => Err(transport::silence(label)),
                Ok(Err(failure)) => Err(failure),
                Ok(Ok(reply)) => {
                    let lost = || Failure::retry(Reach::Sent, format!("{label}: an empty reply"));
                    let reply = reply.and_then(R::unbatched).ok_or_else(lost);
                    return store.heard(reply).and_then(unless_timed_out);
                }
            },
            Err(request) => {
                self.counters.store_batches.add(1);
                let call = R::call(connection.stub.clone(), self.transport.request(request));
                transport::reply(label, until, call).await
            }
        };
        match &reply {
            Ok(_) => return store.heard(reply).and_then(unless_timed_out),
            Err(failure) if failure.is_unanswered() && limit < MIN_SILENCE => {}
            Err(failure) => {
                if store.suspect(replies) && failure.is_unanswered() {
                    store.connection.lock().take_if(|it| Arc::ptr_eq(it, &connection));
                }
            }
        }
        reply
    }

    async fn dial(
        &self,
        id: u64,
        store: &Store,
        deadline: Instant,
    ) -> Result<Arc<Connection>, Failure> {
        let turn = timeout_at(deadline.into(), store.dialling.lock()).await;
        let _turn = turn.map_err(|_| self.pd.silence())?;
        if let Some(connection) = store.usable_connection() {
            return Ok(connection);
        }
        let address = self.pd.store_address(id, deadline).await?;
        let (label, channel) =
            (format!("store {id} at {address}"), self.transport.channel(&address)?);
        let stub = TikvClient::new(channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
        let counters = self.counters.clone();
        let batches =
            BatchStream::open(label.clone(), channel, &self.transport, counters, &self.runtime);
        let connection = Arc::new(Connection { label, stub, batches, opened: Instant::now() });
        Ok(store.connection.lock().insert(connection).clone())
    }
}
