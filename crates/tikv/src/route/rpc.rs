//! What every request to a store has in common, so that one function can send them all.

use rutile_tikv_proto::kvrpcpb::{KeyError, KvPair};
use rutile_tikv_proto::tikvpb::batch_commands_request::request::Cmd as BatchedRequest;
use rutile_tikv_proto::tikvpb::batch_commands_response::response::Cmd as BatchedReply;
use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use rutile_tikv_proto::{errorpb, kvrpcpb};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

/// A request that is larger than this, or that may bring more rows, gets a gRPC call of its own.
/// In the stream of batches it would hold up all the others.
const MAX_BATCHED_BYTES: usize = 64 << 10;
const MAX_BATCHED_ROWS: usize = 16;

pub(crate) trait Rpc: prost::Message + Sized {
    type Reply: Send;

    fn context(&mut self) -> &mut kvrpcpb::Context;

    fn region_error(reply: &mut Self::Reply) -> Option<errorpb::Error>;

    /// The first of the reply's key errors. A failure of the whole request is reported there too.
    fn key_error(_reply: &Self::Reply) -> Option<&KeyError> {
        None
    }

    /// Whether the store could not confirm in time that it leads. It says so only in this text.
    fn has_timed_out(reply: &Self::Reply) -> bool {
        Self::key_error(reply).is_some_and(|error| error.abort.contains("Error(Timeout("))
    }

    fn call(
        stub: TikvClient<Channel>,
        request: Request<Self>,
    ) -> impl Future<Output = Result<Response<Self::Reply>, Status>> + Send;

    /// The request as part of a batch, or else the request itself if it must go alone.
    fn batched(self) -> Result<BatchedRequest, Self> {
        Err(self)
    }

    /// Returns `None` if `reply` is of another kind.
    fn unbatched(_reply: BatchedReply) -> Option<Self::Reply> {
        None
    }
}

/// The kinds of field in which a reply has its key errors.
trait ErrorField {
    fn first_error(&self) -> Option<&KeyError>;
}

impl ErrorField for Option<KeyError> {
    fn first_error(&self) -> Option<&KeyError> {
        self.as_ref()
    }
}

impl ErrorField for Vec<KeyError> {
    fn first_error(&self) -> Option<&KeyError> {
        self.first()
    }
}

impl ErrorField for Vec<KvPair> {
    fn first_error(&self) -> Option<&KeyError> {
        self.first()?.error.as_deref()
    }
}

/// Each row gives the call, its request, its reply with the field for key errors, and its name in a
/// batch. A read also says how many rows it may bring.
macro_rules! rpcs {
    ($(
        $method:ident: $request:ident -> $reply:ident $(. $errors:ident)?
        $(, $name:ident $(, $rows:expr)?)?;
    )*) => {$(
        impl Rpc for kvrpcpb::$request {
            type Reply = kvrpcpb::$reply;

            fn context(&mut self) -> &mut kvrpcpb::Context {
                self.context.get_or_insert_default()
            }

            fn region_error(reply: &mut Self::Reply) -> Option<errorpb::Error> {
                reply.region_error.take()
            }

            $(
                fn key_error(reply: &Self::Reply) -> Option<&KeyError> {
                    reply.$errors.first_error()
                }
            )?

            async fn call(
                mut stub: TikvClient<Channel>,
                request: Request<Self>,
            ) -> Result<Response<Self::Reply>, Status> {
                // Boxed, or every future that retries a request would be kilobytes larger.
                Box::pin(stub.$method(request)).await
            }

            $(
                fn batched(self) -> Result<BatchedRequest, Self> {
                    let is_small = prost::Message::encoded_len(&self) <= MAX_BATCHED_BYTES
                        $(&& has_few_rows(&self, $rows))?;
                    if is_small { Ok(BatchedRequest::$name(self)) } else { Err(self) }
                }

                fn unbatched(reply: BatchedReply) -> Option<Self::Reply> {
                    if let BatchedReply::$name(reply) = reply { Some(reply) } else { None }
                }
            )?
        }
    )*};
}

fn has_few_rows<R>(request: &R, rows: fn(&R) -> usize) -> bool {
    rows(request) <= MAX_BATCHED_ROWS
}

rpcs! {
    kv_get: GetRequest -> GetResponse.error, Get;
    kv_batch_get: BatchGetRequest -> BatchGetResponse.error, BatchGet, |it| it.keys.len();
    kv_scan: ScanRequest -> ScanResponse.error, Scan, |it| it.limit as usize;
    kv_prewrite: PrewriteRequest -> PrewriteResponse.errors, Prewrite;
    kv_commit: CommitRequest -> CommitResponse.error, Commit;
    kv_batch_rollback: BatchRollbackRequest -> BatchRollbackResponse.error, BatchRollback;
    kv_pessimistic_lock: PessimisticLockRequest -> PessimisticLockResponse.errors,
        PessimisticLock;
    kv_pessimistic_rollback: PessimisticRollbackRequest -> PessimisticRollbackResponse.errors,
        PessimisticRollback;
    kv_txn_heart_beat: TxnHeartBeatRequest -> TxnHeartBeatResponse.error, TxnHeartBeat;
    kv_check_txn_status: CheckTxnStatusRequest -> CheckTxnStatusResponse.error,
        CheckTxnStatus;
    kv_check_secondary_locks: CheckSecondaryLocksRequest -> CheckSecondaryLocksResponse.error,
        CheckSecondaryLocks;
    kv_resolve_lock: ResolveLockRequest -> ResolveLockResponse.error, ResolveLock;
    kv_scan_lock: ScanLockRequest -> ScanLockResponse.error;
    raw_scan: RawScanRequest -> RawScanResponse.kvs;
    unsafe_destroy_range: UnsafeDestroyRangeRequest -> UnsafeDestroyRangeResponse;
}
