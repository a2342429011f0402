//! A store's service: a table from each call to the rule that serves it.

use std::time::Duration;

use bytes::Bytes;
use rutile_tikv_proto::errorpb;
use rutile_tikv_proto::kvrpcpb::*;
use rutile_tikv_proto::tikvpb::BatchCommandsRequest;
use rutile_tikv_proto::tikvpb::batch_commands_request::request::Cmd as BatchedRequest;
use rutile_tikv_proto::tikvpb::batch_commands_response::response::Cmd as BatchedReply;
use rutile_tikv_proto::tikvpb::tikv_server::Tikv;
use tonic::{Code, Request, Response, Status, Streaming};

use super::{CLUSTER_ID, batch, client_name};
use crate::cluster::{Refusal, Served};
use crate::controls::Controls;
use crate::mvcc::{self, Span, Txn};
use crate::network::{Call, Method, Rpc, deliver};
use crate::world::{NodeId, World};

#[derive(Clone)]
pub struct StoreService {
    pub controls: Controls,
    pub id: u64,
}

trait Command: Clone + Send + 'static {
    type Reply: Send + 'static;

    const METHOD: Method;

    fn named_keys(&self) -> Vec<Bytes>;
    fn start_ts(&self) -> u64;
    fn context(&self) -> Option<&Context>;
    fn run(&self, txn: &mut Txn) -> mvcc::Result<Self::Reply>;
    fn region_error(error: errorpb::Error) -> Self::Reply;
    fn key_error(error: KeyError) -> Self::Reply;
}

#[derive(Clone)]
struct Addressed<C> {
    store: u64,
    command: C,
}

impl<C: Command> Rpc for Addressed<C> {
    type Reply = C::Reply;

    async fn serve(self, world: &World) -> Served<C::Reply> {
        let Self { store, command } = self;
        let no_context = Context::default();
        let context = command.context().unwrap_or(&no_context);
        let result = world.current().execute(store, context, |txn| command.run(txn));
        let reply = match result {
            Ok(served) => return served,
            Err(Refusal::Region(error)) => C::region_error(*error),
            Err(Refusal::Key(error)) => C::key_error(*error),
            Err(Refusal::Wait(wait)) => C::key_error(wait.outcome().await),
        };
        Served { reply, wrote: false }
    }

    fn refusal(error: errorpb::Error) -> Option<C::Reply> {
        Some(C::region_error(error))
    }

    fn key_refusal(error: KeyError) -> Option<C::Reply> {
        Some(C::key_error(error))
    }
}

/// The one call that concerns a whole store, and no region.
#[derive(Clone)]
struct Destruction(Span);

impl Rpc for Destruction {
    type Reply = UnsafeDestroyRangeResponse;

    async fn serve(self, world: &World) -> Served<Self::Reply> {
        let error = world.cluster.lock().destroy(&self.0).err().unwrap_or_default();
        Served { reply: UnsafeDestroyRangeResponse { region_error: None, error }, wrote: false }
    }

    fn refusal(_: errorpb::Error) -> Option<Self::Reply> {
        None
    }
}

impl StoreService {
    async fn serve<C: Command>(
        &self,
        client: String,
        is_batched: bool,
        command: C,
    ) -> Result<Response<C::Reply>, Status> {
        let (cluster_id, limit_ms) =
            command.context().map_or((0, 0), |it| (it.cluster_id, it.max_execution_duration_ms));
        let own_id = CLUSTER_ID + u64::from(self.controls.world.cluster.lock().stores_are_foreign);
        if cluster_id != 0 && cluster_id != own_id {
            return Err(Status::invalid_argument(format!(
                "cluster of request={cluster_id} does not match TiKV cluster id={own_id}"
            )));
        }
        let call = Call {
            method: C::METHOD,
            client,
            store: Some(self.id),
            keys: command.named_keys(),
            start_ts: command.start_ts(),
            is_batched,
            time_limit: Duration::from_millis(limit_ms),
        };
        let rpc = Addressed { store: self.id, command };
        deliver(&self.controls, NodeId::Store(self.id), call, rpc).await
    }

    async fn destroy(
        &self,
        request: Request<UnsafeDestroyRangeRequest>,
    ) -> Result<Response<UnsafeDestroyRangeResponse>, Status> {
        let client = client_name(&request);
        let UnsafeDestroyRangeRequest { start_key: start, end_key: end, .. } = request.into_inner();
        let call = Call {
            method: Method::UnsafeDestroyRange,
            client,
            store: Some(self.id),
            keys: vec![start.clone()],
            start_ts: 0,
            is_batched: false,
            time_limit: Duration::ZERO,
        };
        deliver(&self.controls, NodeId::Store(self.id), call, Destruction(Span { start, end }))
            .await
    }
}

/// Makes [`StoreService::serve_batched`] for the requests that a batch can hold.
macro_rules! batched {
    ($($name:ident),+) => {
        impl StoreService {
            /// A lost call has no reply. An error ends the stream.
            pub async fn serve_batched(
                &self,
                client: String,
                request: Option<BatchedRequest>,
            ) -> Result<Option<BatchedReply>, Status> {
                let reply = match request {
                    None => return Ok(None),
                    $(Some(BatchedRequest::$name(command)) => {
                        let reply = self.serve(client, true, command).await;
                        reply.map(|reply| BatchedReply::$name(reply.into_inner()))
                    })+
                };
                match reply {
                    Err(status) if status.code() == Code::InvalidArgument => Err(status),
                    reply => Ok(reply.ok()),
                }
            }
        }
    };
}

batched! {
    Get, BatchGet, Scan, Prewrite, Commit, BatchRollback, PessimisticLock, PessimisticRollback,
    TxnHeartBeat, CheckTxnStatus, CheckSecondaryLocks, ScanLock, ResolveLock
}

/// A request's field that names keys.
trait Keys {
    fn keys(&self) -> Vec<Bytes>;
}

impl Keys for Bytes {
    fn keys(&self) -> Vec<Bytes> {
        vec![self.clone()]
    }
}

impl Keys for Vec<Bytes> {
    fn keys(&self) -> Vec<Bytes> {
        self.clone()
    }
}

impl Keys for Vec<Mutation> {
    fn keys(&self) -> Vec<Bytes> {
        self.iter().map(|mutation| mutation.key.clone()).collect()
    }
}

/// A reply's field that takes a key error.
trait ErrorField {
    fn holding(error: KeyError) -> Self;
}

impl ErrorField for Option<KeyError> {
    fn holding(error: KeyError) -> Self {
        Some(error)
    }
}

impl ErrorField for Vec<KeyError> {
    fn holding(error: KeyError) -> Self {
        vec![error]
    }
}

/// TiKV repeats a failure of the whole read as a pair, for clients that look only there.
impl ErrorField for Vec<KvPair> {
    fn holding(error: KeyError) -> Self {
        vec![KvPair { error: Some(Box::new(error)), ..Default::default() }]
    }
}

/// Each row gives the call, its method and rule, the request with its fields for keys and
/// timestamp, and the reply with its fields for an error.
macro_rules! commands {
    ($($call:ident: $method:ident, $rule:ident,
        $request:ident($keys:ident $(, $ts:ident)?) -> $reply:ident($($errors:ident),+);)+) => {
        $(impl Command for $request {
            type Reply = $reply;

            const METHOD: Method = Method::$method;

            fn named_keys(&self) -> Vec<Bytes> {
                self.$keys.keys()
            }

            fn start_ts(&self) -> u64 {
                None$(.or(Some(self.$ts)))?.unwrap_or_default()
            }

            fn context(&self) -> Option<&Context> {
                self.context.as_ref()
            }

            fn run(&self, txn: &mut Txn) -> mvcc::Result<$reply> {
                mvcc::$rule(txn, self)
            }

            fn region_error(error: errorpb::Error) -> $reply {
                $reply { region_error: Some(error), ..Default::default() }
            }

            fn key_error(error: KeyError) -> $reply {
                $reply { $($errors: ErrorField::holding(error.clone()),)+ ..Default::default() }
            }
        })+

        #[tonic::async_trait]
        impl Tikv for StoreService {
            type BatchCommandsStream = batch::Responses;

            $(async fn $call(&self, request: Request<$request>) -> Result<Response<$reply>, Status> {
                self.serve(client_name(&request), false, request.into_inner()).await
            })+

            async fn unsafe_destroy_range(
                &self,
                request: Request<UnsafeDestroyRangeRequest>,
            ) -> Result<Response<UnsafeDestroyRangeResponse>, Status> {
                self.destroy(request).await
            }

            async fn batch_commands(
                &self,
                request: Request<Streaming<BatchCommandsRequest>>,
            ) -> Result<Response<batch::Responses>, Status> {
                Ok(Response::new(batch::serve(self.clone(), request)))
            }
        }
    };
}

commands! {
    kv_get: Get, get,
        GetRequest(key, version) -> GetResponse(error);
    kv_batch_get: BatchGet, batch_get,
        BatchGetRequest(keys, version) -> BatchGetResponse(error, pairs);
    kv_scan: Scan, scan,
        ScanRequest(start_key, version) -> ScanResponse(error, pairs);
    kv_prewrite: Prewrite, prewrite,
        PrewriteRequest(mutations, start_version) -> PrewriteResponse(errors);
    kv_commit: Commit, commit,
        CommitRequest(keys, start_version) -> CommitResponse(error);
    kv_batch_rollback: BatchRollback, batch_rollback,
        BatchRollbackRequest(keys, start_version) -> BatchRollbackResponse(error);
    kv_pessimistic_lock: PessimisticLock, pessimistic_lock,
        PessimisticLockRequest(mutations, start_version) -> PessimisticLockResponse(errors);
    kv_pessimistic_rollback: PessimisticRollback, pessimistic_rollback,
        PessimisticRollbackRequest(keys, start_version) -> PessimisticRollbackResponse(errors);
    kv_txn_heart_beat: TxnHeartBeat, heartbeat,
        TxnHeartBeatRequest(primary_lock, start_version) -> TxnHeartBeatResponse(error);
    kv_check_txn_status: CheckTxnStatus, check_txn_status,
        CheckTxnStatusRequest(primary_key, lock_ts) -> CheckTxnStatusResponse(error);
    kv_check_secondary_locks: CheckSecondaryLocks, check_secondary_locks,
        CheckSecondaryLocksRequest(keys, start_version) -> CheckSecondaryLocksResponse(error);
    kv_scan_lock: ScanLock, scan_lock,
        ScanLockRequest(start_key, max_version) -> ScanLockResponse(error);
    kv_resolve_lock: ResolveLock, resolve_lock,
        ResolveLockRequest(keys, start_version) -> ResolveLockResponse(error);
    raw_scan: RawScan, raw_scan,
        RawScanRequest(start_key) -> RawScanResponse(kvs);
}
