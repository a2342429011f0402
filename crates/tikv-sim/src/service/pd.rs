//! The service of one member of PD.
//!
//! Every call but `GetMembers` must go to the leader and name the cluster. Other refusals come in
//! the reply's header.

use std::time::Duration;

use rutile_tikv_proto::pdpb::pd_server::Pd;
use rutile_tikv_proto::pdpb::*;
use rutile_tikv_proto::{errorpb, metapb};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{CLUSTER_ID, client_name, gc};
use crate::cluster::{MAX_BATCH_TIMESTAMPS, Served};
use crate::config::PdVersion;
use crate::controls::Controls;
use crate::network::{Call, Method, Rpc, Transit, deliver, loss};
use crate::world::{NodeId, World};

/// The release whose behaviour the stores follow.
const STORE_VERSION: &str = "8.5.1";

/// How many messages of one timestamp stream may be under way before it stops reading.
const MAX_PIPELINED_MESSAGES: usize = 1024;

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct PdService {
    pub controls: Controls,
    pub id: u64,
}

/// A request and the function that answers it.
struct Query<Q, R>(Q, fn(&World, Q) -> R);

impl<Q: Clone, R> Clone for Query<Q, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<Q: Clone + Send + 'static, R: Send + 'static> Rpc for Query<Q, R> {
    type Reply = R;

    async fn serve(self, world: &World) -> Served<R> {
        Served { reply: self.1(world, self.0), wrote: false }
    }

    fn refusal(_: errorpb::Error) -> Option<R> {
        None
    }
}

/// A query that this member answers only if it leads.
#[derive(Clone)]
struct ToLeader<Q>(u64, Q);

impl<Q: Rpc> Rpc for ToLeader<Q> {
    type Reply = Result<Q::Reply, Status>;

    async fn serve(self, world: &World) -> Served<Self::Reply> {
        let leads = world.cluster.lock().pd_leader == self.0;
        let reply = match leads {
            true => Ok(self.1.serve(world).await.reply),
            false => Err(Status::unavailable("not leader")),
        };
        Served { reply, wrote: false }
    }

    fn refusal(_: errorpb::Error) -> Option<Self::Reply> {
        None
    }
}

fn call(method: Method, client: String) -> Call {
    Call {
        method,
        client,
        store: None,
        keys: Vec::new(),
        start_ts: 0,
        is_batched: false,
        time_limit: Duration::ZERO,
    }
}

fn check_cluster(header: Option<RequestHeader>) -> Result<(), Status> {
    match header.unwrap_or_default().cluster_id {
        CLUSTER_ID => Ok(()),
        id => Err(Status::failed_precondition(format!("mismatch cluster id: got {id}"))),
    }
}

pub fn header(refusal: Option<String>) -> Option<ResponseHeader> {
    let error = refusal.map(|message| Error { r#type: ErrorType::Unknown.into(), message });
    Some(ResponseHeader { cluster_id: CLUSTER_ID, error })
}

impl PdService {
    fn check_version_9(&self, header: Option<RequestHeader>) -> Result<(), Status> {
        match self.controls.world.cluster.lock().safe_points.version {
            PdVersion::V8 => Err(Status::unimplemented("unknown method for service pdpb.PD")),
            PdVersion::V9 => check_cluster(header),
        }
    }

    async fn answer<Q: Clone + Send + 'static, R: Send + 'static>(
        &self,
        method: Method,
        request: Request<Q>,
        answer: fn(&World, Q) -> R,
    ) -> Reply<R> {
        let call = call(method, client_name(&request));
        let query = Query(request.into_inner(), answer);
        if method == Method::GetMembers {
            return deliver(&self.controls, NodeId::Pd(self.id), call, query).await;
        }
        let reply = deliver(&self.controls, NodeId::Pd(self.id), call, ToLeader(self.id, query));
        reply.await?.into_inner().map(Response::new)
    }
}

#[tonic::async_trait]
impl Pd for PdService {
    type TsoStream = ReceiverStream<Result<TsoResponse, Status>>;

    async fn tso(&self, request: Request<Streaming<TsoRequest>>) -> Reply<Self::TsoStream> {
        // Messages are admitted as they come and served in order, so their latencies overlap.
        let (admitted, pending) = mpsc::channel(MAX_PIPELINED_MESSAGES);
        let (replies, stream) = mpsc::channel(MAX_PIPELINED_MESSAGES);
        tokio::spawn(admit_timestamps(self.clone(), request, admitted));
        tokio::spawn(serve_timestamps(self.clone(), pending, replies));
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn get_members(&self, request: Request<GetMembersRequest>) -> Reply<GetMembersResponse> {
        self.answer(Method::GetMembers, request, members).await
    }

    async fn get_region(&self, request: Request<GetRegionRequest>) -> Reply<GetRegionResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::GetRegion, request, region).await
    }

    async fn scan_regions(
        &self,
        request: Request<ScanRegionsRequest>,
    ) -> Reply<ScanRegionsResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::ScanRegions, request, scan_regions).await
    }

    async fn get_store(&self, request: Request<GetStoreRequest>) -> Reply<GetStoreResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::GetStore, request, store).await
    }

    async fn get_all_stores(
        &self,
        request: Request<GetAllStoresRequest>,
    ) -> Reply<GetAllStoresResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::GetAllStores, request, all_stores).await
    }

    async fn get_gc_safe_point(
        &self,
        request: Request<GetGcSafePointRequest>,
    ) -> Reply<GetGcSafePointResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::GetGcSafePoint, request, gc::safe_point).await
    }

    async fn update_gc_safe_point(
        &self,
        request: Request<UpdateGcSafePointRequest>,
    ) -> Reply<UpdateGcSafePointResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::UpdateGcSafePoint, request, gc::update_safe_point).await
    }

    async fn update_service_gc_safe_point(
        &self,
        request: Request<UpdateServiceGcSafePointRequest>,
    ) -> Reply<UpdateServiceGcSafePointResponse> {
        check_cluster(request.get_ref().header)?;
        self.answer(Method::UpdateServiceGcSafePoint, request, gc::hold_safe_point).await
    }

    async fn get_gc_state(&self, request: Request<GetGcStateRequest>) -> Reply<GetGcStateResponse> {
        self.check_version_9(request.get_ref().header)?;
        self.answer(Method::GetGcState, request, gc::state).await
    }

    async fn advance_txn_safe_point(
        &self,
        request: Request<AdvanceTxnSafePointRequest>,
    ) -> Reply<AdvanceTxnSafePointResponse> {
        self.check_version_9(request.get_ref().header)?;
        self.answer(Method::AdvanceTxnSafePoint, request, gc::advance_txn_safe_point).await
    }

    async fn advance_gc_safe_point(
        &self,
        request: Request<AdvanceGcSafePointRequest>,
    ) -> Reply<AdvanceGcSafePointResponse> {
        self.check_version_9(request.get_ref().header)?;
        self.answer(Method::AdvanceGcSafePoint, request, gc::advance_safe_point).await
    }

    async fn set_gc_barrier(
        &self,
        request: Request<SetGcBarrierRequest>,
    ) -> Reply<SetGcBarrierResponse> {
        self.check_version_9(request.get_ref().header)?;
        self.answer(Method::SetGcBarrier, request, gc::set_barrier).await
    }

    async fn delete_gc_barrier(
        &self,
        request: Request<DeleteGcBarrierRequest>,
    ) -> Reply<DeleteGcBarrierResponse> {
        self.check_version_9(request.get_ref().header)?;
        self.answer(Method::DeleteGcBarrier, request, gc::delete_barrier).await
    }
}

async fn admit_timestamps(
    PdService { controls, id }: PdService,
    request: Request<Streaming<TsoRequest>>,
    admitted: mpsc::Sender<(Transit, TsoRequest)>,
) {
    let client = client_name(&request);
    let mut messages = request.into_inner();
    while let Ok(Some(message)) = messages.message().await
        && let Ok(slot) = admitted.reserve().await
    {
        slot.send((
            Transit::admit(&controls, NodeId::Pd(id), call(Method::Tso, client.clone())),
            message,
        ));
    }
}

/// A stream cannot skip a message, so the first failure or loss ends it.
async fn serve_timestamps(
    PdService { controls, id }: PdService,
    mut pending: mpsc::Receiver<(Transit, TsoRequest)>,
    replies: mpsc::Sender<Result<TsoResponse, Status>>,
) {
    while let Some((transit, message)) = pending.recv().await {
        let reply = match transit.complete(ToLeader(id, Query(message, timestamps))).await {
            Some(reply) => reply.flatten(),
            None => tokio::select! {
                status = loss(&controls) => Err(status),
                () = replies.closed() => return,
            },
        };
        let failed = reply.is_err();
        if replies.send(reply).await.is_err() || failed {
            return;
        }
    }
}

fn timestamps(world: &World, request: TsoRequest) -> Result<TsoResponse, Status> {
    check_cluster(request.header)?;
    let count = request.count;
    if !(1..=MAX_BATCH_TIMESTAMPS).contains(&count) {
        return Err(Status::unknown(format!("cannot allocate {count} timestamps at once")));
    }
    let highest = world.cluster.lock().oracle.allocate(count);
    Ok(TsoResponse { header: header(None), count, timestamp: Some(highest.into()) })
}

fn members(world: &World, _: GetMembersRequest) -> GetMembersResponse {
    let member = |id| Member {
        name: format!("tikv-sim-{id}"),
        member_id: id,
        client_urls: vec![format!("http://{}", world.node(NodeId::Pd(id)).address)],
    };
    let members = (1..=world.pd.len() as u64).map(member).collect();
    let leader = Some(member(world.cluster.lock().pd_leader));
    GetMembersResponse { header: header(None), members, leader }
}

fn region(world: &World, request: GetRegionRequest) -> GetRegionResponse {
    let regions = &world.current().regions;
    let region = regions.containing_encoded(&request.region_key);
    let leader = Some(region.peer(region.leader));
    GetRegionResponse { header: header(None), region: Some(regions.describe(region)), leader }
}

fn scan_regions(world: &World, request: ScanRegionsRequest) -> ScanRegionsResponse {
    let regions = &world.current().regions;
    let limit = usize::try_from(request.limit).ok().filter(|limit| *limit > 0);
    let found = regions.overlapping(&request.start_key, &request.end_key).map(|region| Region {
        region: Some(regions.describe(region)),
        leader: Some(region.peer(region.leader)),
        down_peers: Vec::new(),
    });
    let regions = found.take(limit.unwrap_or(usize::MAX)).collect();
    ScanRegionsResponse { header: header(None), regions }
}

/// Dead stores are listed as up: PD gives up on a store only when an operator removes it.
fn stores(world: &World) -> impl Iterator<Item = metapb::Store> {
    (1..).zip(&world.stores).map(|(id, node)| metapb::Store {
        id,
        address: node.address.to_string(),
        state: metapb::StoreState::Up.into(),
        labels: Vec::new(),
        version: STORE_VERSION.into(),
    })
}

fn store(world: &World, request: GetStoreRequest) -> GetStoreResponse {
    let id = request.store_id;
    let store = stores(world).find(|store| store.id == id);
    let refusal = store.is_none().then(|| format!("invalid store ID {id}, not found"));
    GetStoreResponse { header: header(refusal), store }
}

fn all_stores(world: &World, _: GetAllStoresRequest) -> GetAllStoresResponse {
    GetAllStoresResponse { header: header(None), stores: stores(world).collect() }
}
