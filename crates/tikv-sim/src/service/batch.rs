//! A store's stream of batches. Each request in it meets its own fate, and is answered when it is
//! done, together with whatever else is done by then.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use rutile_tikv_proto::tikvpb::batch_commands_response::Response;
use rutile_tikv_proto::tikvpb::{BatchCommandsRequest, BatchCommandsResponse};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::Stream;
use tonic::{Request, Status, Streaming};

use super::client_name;
use super::store::StoreService;

/// Requests of one stream that may be under way before it stops reading.
const MAX_OPEN_REQUESTS: usize = 1 << 16;

/// TiKV's limit on the responses in one message.
const MAX_BATCH_RESPONSES: usize = 128;

/// A request's id and response, or an error that ends the stream.
type Done = Result<(u64, Response), Status>;

pub struct Responses(mpsc::Receiver<Done>);

pub fn serve(store: StoreService, request: Request<Streaming<BatchCommandsRequest>>) -> Responses {
    let (done, responses) = mpsc::channel(MAX_BATCH_RESPONSES);
    tokio::spawn(admit(store, request, done));
    Responses(responses)
}

async fn admit(
    store: StoreService,
    request: Request<Streaming<BatchCommandsRequest>>,
    done: mpsc::Sender<Done>,
) {
    let client = client_name(&request);
    let (mut messages, room) = (request.into_inner(), Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)));
    while let Ok(Some(message)) = messages.message().await {
        for (id, request) in message.request_ids.into_iter().zip(message.requests) {
            let permit = room.clone().acquire_owned().await;
            let (store, client, done) = (store.clone(), client.clone(), done.clone());
            tokio::spawn(async move {
                let cmd = store.serve_batched(client, request.cmd).await;
                done.send(cmd.map(|cmd| (id, Response { cmd }))).await.ok();
                drop(permit);
            });
        }
    }
}

impl Stream for Responses {
    type Item = Result<BatchCommandsResponse, Status>;

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        let mut done = Vec::new();
        self.0.poll_recv_many(context, &mut done, MAX_BATCH_RESPONSES).map(|count| {
            let batch = done.into_iter().collect::<Result<(Vec<_>, Vec<_>), _>>();
            let message =
                |(request_ids, responses)| BatchCommandsResponse { responses, request_ids };
            (count > 0).then(|| batch.map(message))
        })
    }
}
