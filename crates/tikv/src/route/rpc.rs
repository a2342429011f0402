//! What every request to a store has in common, so that one function can send them all.

use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use rutile_tikv_proto::{errorpb, kvrpcpb};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

pub(crate) trait Rpc: Sized + Send {
    type Reply: Send;

    fn context(&mut self) -> &mut kvrpcpb::Context;

    fn region_error(reply: &mut Self::Reply) -> Option<errorpb::Error>;

    fn call(
        stub: TikvClient<Channel>,
        request: Request<Self>,
    ) -> impl Future<Output = Result<Response<Self::Reply>, Status>> + Send;
}

macro_rules! rpcs {
    ($($method:ident: $request:ident -> $reply:ident,)*) => {$(
        impl Rpc for kvrpcpb::$request {
            type Reply = kvrpcpb::$reply;

            fn context(&mut self) -> &mut kvrpcpb::Context {
                self.context.get_or_insert_default()
            }

            fn region_error(reply: &mut Self::Reply) -> Option<errorpb::Error> {
                reply.region_error.take()
            }

            async fn call(
                mut stub: TikvClient<Channel>,
                request: Request<Self>,
            ) -> Result<Response<Self::Reply>, Status> {
                // Boxed, or every future that retries a request would be kilobytes larger.
                Box::pin(stub.$method(request)).await
            }
        }
    )*};
}

rpcs! {
    kv_get: GetRequest -> GetResponse,
    kv_batch_get: BatchGetRequest -> BatchGetResponse,
    kv_scan: ScanRequest -> ScanResponse,
    kv_prewrite: PrewriteRequest -> PrewriteResponse,
    kv_commit: CommitRequest -> CommitResponse,
    kv_batch_rollback: BatchRollbackRequest -> BatchRollbackResponse,
    kv_pessimistic_lock: PessimisticLockRequest -> PessimisticLockResponse,
    kv_pessimistic_rollback: PessimisticRollbackRequest -> PessimisticRollbackResponse,
    kv_txn_heart_beat: TxnHeartBeatRequest -> TxnHeartBeatResponse,
    kv_check_txn_status: CheckTxnStatusRequest -> CheckTxnStatusResponse,
    kv_check_secondary_locks: CheckSecondaryLocksRequest -> CheckSecondaryLocksResponse,
    kv_scan_lock: ScanLockRequest -> ScanLockResponse,
    kv_resolve_lock: ResolveLockRequest -> ResolveLockResponse,
    raw_scan: RawScanRequest -> RawScanResponse,
}
