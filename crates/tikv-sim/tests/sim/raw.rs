//! A client with no opinions: it routes a request and returns the reply as it came.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rutile_tikv_proto::kvrpcpb::*;
use rutile_tikv_proto::pdpb::pd_client::PdClient;
use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use rutile_tikv_proto::{CLIENT_NAME_HEADER, errorpb, key, pdpb};
use tikv_sim::{Config, Simulator};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

/// Together, long enough for a real cluster's first election.
const MAX_ROUTING_ATTEMPTS: usize = 300;
const ROUTING_PAUSE: Duration = Duration::from_millis(100);

pub trait Kv: Clone {
    type Reply;

    fn first_key(&self) -> &Bytes;
    fn context(&mut self) -> &mut Option<Context>;
    fn region_error(reply: &Self::Reply) -> Option<&errorpb::Error>;
    async fn call(
        store: &mut TikvClient<Channel>,
        it: Request<Self>,
    ) -> Result<Self::Reply, Status>;
}

macro_rules! calls {
    ($($call:ident($it:ident: $request:ident) -> $reply:ident, $key:expr;)+) => {$(
        impl Kv for $request {
            type Reply = $reply;

            fn first_key(&self) -> &Bytes {
                let $it = self;
                &$key
            }

            fn context(&mut self) -> &mut Option<Context> {
                &mut self.context
            }

            fn region_error(reply: &$reply) -> Option<&errorpb::Error> {
                reply.region_error.as_ref()
            }

            async fn call(store: &mut TikvClient<Channel>, it: Request<Self>) -> Result<$reply, Status> {
                Ok(store.$call(it).await?.into_inner())
            }
        }
    )+};
}

calls! {
    kv_get(it: GetRequest) -> GetResponse, it.key;
    kv_batch_get(it: BatchGetRequest) -> BatchGetResponse, it.keys[0];
    kv_scan(it: ScanRequest) -> ScanResponse, it.start_key;
    kv_prewrite(it: PrewriteRequest) -> PrewriteResponse, it.mutations[0].key;
    kv_commit(it: CommitRequest) -> CommitResponse, it.keys[0];
    kv_batch_rollback(it: BatchRollbackRequest) -> BatchRollbackResponse, it.keys[0];
    kv_pessimistic_lock(it: PessimisticLockRequest) -> PessimisticLockResponse, it.mutations[0].key;
    kv_pessimistic_rollback(it: PessimisticRollbackRequest) -> PessimisticRollbackResponse, it.keys[0];
    kv_txn_heart_beat(it: TxnHeartBeatRequest) -> TxnHeartBeatResponse, it.primary_lock;
    kv_check_txn_status(it: CheckTxnStatusRequest) -> CheckTxnStatusResponse, it.primary_key;
    kv_check_secondary_locks(it: CheckSecondaryLocksRequest) -> CheckSecondaryLocksResponse, it.keys[0];
    kv_scan_lock(it: ScanLockRequest) -> ScanLockResponse, it.start_key;
    kv_resolve_lock(it: ResolveLockRequest) -> ResolveLockResponse, it.keys[0];
}

/// Where PD said a key is, which may since have changed.
#[derive(Clone)]
pub struct Route {
    pub context: Context,
    pub store: TikvClient<Channel>,
}

pub struct Raw {
    pub pd: PdClient<Channel>,
    pub header: Option<pdpb::RequestHeader>,
    pub prefix: String,
    name: &'static str,
    stores: Mutex<HashMap<u64, Channel>>,
    _own_simulator: Option<Simulator>,
}

fn channel(address: &str) -> Channel {
    Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

/// A healthy simulator and a client of it named `raw`, with no key prefix.
pub async fn simulated() -> (Simulator, Raw) {
    simulated_with(Config::default()).await
}

pub async fn simulated_with(config: Config) -> (Simulator, Raw) {
    let sim = Simulator::start(config).unwrap();
    let raw = Raw::connect(&sim.pd_address(), "raw").await;
    (sim, raw)
}

impl Raw {
    /// A client of the cluster that `PD` names, or else of a new simulator, with keys of its own.
    pub async fn any_cluster() -> Self {
        let raw = match std::env::var("PD") {
            Ok(addresses) => Self::connect(addresses.split(',').next().unwrap(), "raw").await,
            Err(_) => {
                let (sim, raw) = simulated().await;
                Self { _own_simulator: Some(sim), ..raw }
            }
        };
        Self { prefix: format!("sim-rules/{}/", raw.ts().await), ..raw }
    }

    pub async fn connect(address: &str, name: &'static str) -> Self {
        let mut pd = PdClient::new(channel(address));
        let members = pd.get_members(pdpb::GetMembersRequest::default()).await.unwrap();
        let cluster_id = members.into_inner().header.unwrap().cluster_id;
        let header = Some(pdpb::RequestHeader { cluster_id });
        let stores = Mutex::default();
        Self { pd, header, prefix: String::new(), name, stores, _own_simulator: None }
    }

    fn named<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(CLIENT_NAME_HEADER, self.name.parse().unwrap());
        request
    }

    /// Sends one message for each count on a new stream, and returns each batch's highest.
    pub async fn timestamps(&self, counts: &[u32]) -> Result<Vec<u64>, Status> {
        let header = self.header;
        let asks: Vec<_> = counts.iter().map(|&count| pdpb::TsoRequest { header, count }).collect();
        let request = self.named(tokio_stream::iter(asks));
        let mut replies = self.pd.clone().tso(request).await?.into_inner();
        let mut highest = Vec::new();
        for &count in counts {
            let reply = replies.message().await?.unwrap();
            assert_eq!(reply.count, count);
            highest.push(reply.timestamp.unwrap().into());
        }
        Ok(highest)
    }

    pub async fn ts(&self) -> u64 {
        self.timestamps(&[1]).await.unwrap()[0]
    }

    pub async fn try_route(&self, key: &[u8]) -> Option<Route> {
        let (mut pd, header) = (self.pd.clone(), self.header);
        let request = pdpb::GetRegionRequest { header, region_key: key::encode(key) };
        let found = pd.get_region(self.named(request)).await.unwrap().into_inner();
        let (region, leader) = (found.region?, found.leader?);
        let store_id = leader.store_id;
        if !self.stores.lock().contains_key(&store_id) {
            let request = self.named(pdpb::GetStoreRequest { header, store_id });
            let store = pd.get_store(request).await.unwrap().into_inner().store?;
            self.stores.lock().insert(store_id, channel(&store.address));
        }
        let store = TikvClient::new(self.stores.lock()[&store_id].clone());
        let context = Context {
            region_id: region.id,
            region_epoch: region.region_epoch,
            peer: Some(leader),
            ..Default::default()
        };
        Some(Route { context, store: store.max_decoding_message_size(usize::MAX) })
    }

    pub async fn route(&self, name: &str) -> Route {
        self.try_route(&self.key(name)).await.unwrap()
    }

    /// One attempt, along a given route.
    pub async fn send_via<K: Kv>(&self, route: &Route, mut request: K) -> Result<K::Reply, Status> {
        let context = request.context().get_or_insert_default();
        context.region_id = route.context.region_id;
        context.region_epoch = route.context.region_epoch;
        context.peer = route.context.peer;
        K::call(&mut route.store.clone(), self.named(request)).await
    }

    pub async fn send<K: Kv>(&self, request: K) -> K::Reply {
        self.send_at(&request.first_key().clone(), request).await
    }

    /// Sends to the region of `key`, until the reply is not a passing region error.
    pub async fn send_at<K: Kv>(&self, key: &[u8], request: K) -> K::Reply {
        for _ in 0..MAX_ROUTING_ATTEMPTS {
            if let Some(route) = self.try_route(key).await {
                let reply = self.send_via(&route, request.clone()).await.unwrap();
                if K::region_error(&reply).is_none_or(|it| it.raft_entry_too_large.is_some()) {
                    return reply;
                }
            }
            tokio::time::sleep(ROUTING_PAUSE).await;
        }
        panic!("no store would serve {key:?}");
    }
}
