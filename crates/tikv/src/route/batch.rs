//! One stream of BatchCommands to a store.
//!
//! Requests join a queue, and whatever is in it when the connection can take more goes out as one
//! message. No timer waits for a batch to fill, so a lone request leaves at once. The store answers
//! in any order. When the stream breaks, all who wait are told, and it is never used again.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::stream;
use parking_lot::Mutex;
use rutile_tikv_proto::tikvpb::BatchCommandsRequest;
use rutile_tikv_proto::tikvpb::batch_commands_request::{self, request::Cmd as Request};
use rutile_tikv_proto::tikvpb::batch_commands_response::response::Cmd as Reply;
use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tonic::Status;
use tonic::transport::Channel;

use crate::error::{Failure, Reach};
use crate::stats::Counters;
use crate::transport::{Transport, classify};

/// Requests that may queue. Further callers wait for room.
const MAX_QUEUED_REQUESTS: usize = 1024;

const MAX_BATCH_REQUESTS: usize = 128;

/// A store puts up to 128 replies in a message, and each may hold 16 values of 256 KiB.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// A store gives an empty reply to a request that it does not know.
type Answer = Result<Option<Reply>, Failure>;

pub(super) struct BatchStream {
    queue: mpsc::Sender<(u64, Request)>,
    waiters: Arc<Mutex<Waiters>>,
    next_id: AtomicU64,
    task: AbortHandle,
}

#[derive(Default)]
struct Waiters {
    /// One entry for each call that is in progress.
    by_id: HashMap<u64, oneshot::Sender<Answer>>,
    /// What broke the stream.
    failure: Option<Failure>,
}

/// Takes a caller off the list when it stops waiting.
struct Waiting<'a>(&'a Mutex<Waiters>, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.lock().by_id.remove(&self.1);
    }
}

impl BatchStream {
    pub fn open(
        label: String,
        channel: Channel,
        transport: &Transport,
        counters: Arc<Counters>,
        runtime: &Handle,
    ) -> Self {
        let (queue, mut queued) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let waiters = Arc::<Mutex<Waiters>>::default();
        let shared = waiters.clone();
        let messages = transport.request(stream::poll_fn(move |context| {
            loop {
                let mut requests = Vec::new();
                let taken = queued.poll_recv_many(context, &mut requests, MAX_BATCH_REQUESTS);
                if std::task::ready!(taken) == 0 {
                    return None.into();
                }
                if let Some(message) = message(requests, &shared.lock()) {
                    counters.store_batches.add(1);
                    return Some(message).into();
                }
            }
        }));
        let shared = waiters.clone();
        let task = runtime.spawn(async move {
            let mut stub = TikvClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let relay = async {
                let mut replies = stub.batch_commands(messages).await?.into_inner();
                while let Some(message) = replies.message().await? {
                    let mut waiters = shared.lock();
                    for (id, reply) in message.request_ids.into_iter().zip(message.responses) {
                        if let Some(waiter) = waiters.by_id.remove(&id) {
                            waiter.send(Ok(reply.cmd)).ok();
                        }
                    }
                }
                Ok::<_, Status>(())
            };
            let failure = match relay.await {
                Ok(()) => Failure::retry(Reach::Sent, format!("{label}: the stream closed")),
                Err(status) => classify(&label, &status),
            };
            let mut waiters = shared.lock();
            for (_, waiter) in waiters.by_id.drain() {
                waiter.send(Err(failure.clone())).ok();
            }
            waiters.failure = Some(failure);
        });
        Self { queue, waiters, next_id: AtomicU64::new(1), task: task.abort_handle() }
    }

    /// What broke the stream, if anything has.
    pub fn failure(&self) -> Option<Failure> {
        self.waiters.lock().failure.clone()
    }

    /// Waits for the reply without a limit.
    pub async fn call(&self, request: Request) -> Answer {
        let id = self.next_id.fetch_add(1, Relaxed);
        let (waiter, answer) = oneshot::channel();
        {
            let mut waiters = self.waiters.lock();
            if let Some(failure) = &waiters.failure {
                return Err(failure.clone().before_sending());
            }
            waiters.by_id.insert(id, waiter);
        }
        let _waiting = Waiting(&self.waiters, id);
        // The queue closes only when the stream breaks, and the answer then says why.
        self.queue.send((id, request)).await.ok();
        answer.await.unwrap_or_else(|_| Err(Failure::retry(Reach::Sent, "the stream closed")))
    }
}

impl Drop for BatchStream {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Leaves out the requests whose callers have given up while they queued.
fn message(requests: Vec<(u64, Request)>, waiters: &Waiters) -> Option<BatchCommandsRequest> {
    let wanted = requests.into_iter().filter(|(id, _)| waiters.by_id.contains_key(id));
    let (request_ids, requests): (Vec<_>, _) =
        wanted.map(|(id, cmd)| (id, batch_commands_request::Request { cmd: Some(cmd) })).unzip();
    (!request_ids.is_empty()).then_some(BatchCommandsRequest { requests, request_ids })
}
