//! A store's service: a table from each call to the rule that serves it.

use bytes::Bytes;
use rutile_tikv_proto::errorpb;
use rutile_tikv_proto::kvrpcpb::*;
use rutile_tikv_proto::tikvpb::tikv_server::Tikv;
use tonic::{Request, Response, Status};

use super::client_name;
use crate::cluster::{Refusal, Served};
use crate::controls::Controls;
use crate::mvcc::{self, Txn};
use crate::network::{Call, Method, Rpc, deliver};
use crate::world::World;

pub struct StoreService {
    pub controls: Controls,
    pub id: u64,
}

trait Command: Clone + Send + 'static {
    type Reply: Send + 'static;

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
        let result = world.cluster.lock().execute(store, context, |txn| command.run(txn));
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
            $(async fn $call(&self, request: Request<$request>) -> Result<Response<$reply>, Status> {
                let call = Call {
                    method: Method::$method,
                    client: client_name(&request),
                    store: Some(self.id),
                    keys: request.get_ref().$keys.keys(),
                    start_ts: None$(.or(Some(request.get_ref().$ts)))?.unwrap_or_default(),
                };
                let rpc = Addressed { store: self.id, command: request.into_inner() };
                deliver(&self.controls, call, rpc).await
            })+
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
