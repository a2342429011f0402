//! Single requests made behind the client's back, to set scenes that also work on a real cluster.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv::Timestamp;
use rutile_tikv_proto::kvrpcpb::{self, Context};
use rutile_tikv_proto::pdpb::{self, pd_client::PdClient};
use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use rutile_tikv_proto::{errorpb, key};
use tonic::Request;
use tonic::transport::Channel;

use crate::harness::eventually;

#[derive(Clone, PartialEq, prost::Message)]
struct SplitRegionRequest {
    #[prost(message, optional, tag = "1")]
    context: Option<Context>,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    split_keys: Vec<Bytes>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct SplitRegionResponse {
    #[prost(message, optional, tag = "1")]
    region_error: Option<errorpb::Error>,
}

pub struct Raw {
    pd: PdClient<Channel>,
    header: Option<pdpb::RequestHeader>,
}

/// Sends a request to the region of a key until it is not met by a region error.
macro_rules! send {
    ($raw:expr, $key:expr, $method:ident, $request:expr) => {{
        let (mut request, deadline) = ($request, eventually());
        loop {
            let (channel, context, _) = $raw.route($key).await;
            request.context = context;
            let reply = TikvClient::new(channel).$method(request.clone()).await.unwrap();
            match &reply.get_ref().region_error {
                None => break reply.into_inner(),
                Some(error) => pause(deadline, error).await,
            }
        }
    }};
}

async fn pause(deadline: Instant, reason: impl std::fmt::Debug) {
    assert!(Instant::now() < deadline, "{reason:?}");
    tokio::time::sleep(Duration::from_millis(20)).await;
}

async fn dial(address: &str) -> Channel {
    let address = address.trim_start_matches("http://");
    Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap()
}

impl Raw {
    pub async fn connect(pd: &str) -> Self {
        let mut member = PdClient::new(dial(pd).await);
        let reply = member.get_members(pdpb::GetMembersRequest::default()).await.unwrap();
        let pdpb::GetMembersResponse { header, leader, .. } = reply.into_inner();
        Self {
            pd: PdClient::new(dial(&leader.unwrap().client_urls[0]).await),
            header: Some(pdpb::RequestHeader { cluster_id: header.unwrap().cluster_id }),
        }
    }

    /// The leader of a key's region, the context for it, and whether the key begins the region.
    async fn route(&self, key: &Bytes) -> (Channel, Option<Context>, bool) {
        let (mut pd, header, deadline) = (self.pd.clone(), self.header, eventually());
        let region_key = key::encode(key);
        loop {
            let request = pdpb::GetRegionRequest { header, region_key: region_key.clone() };
            let reply = pd.get_region(request).await.unwrap().into_inner();
            let (Some(region), Some(leader)) = (reply.region, reply.leader) else {
                pause(deadline, "no region").await;
                continue;
            };
            let request = pdpb::GetStoreRequest { header, store_id: leader.store_id };
            let store = pd.get_store(request).await.unwrap().into_inner().store.unwrap();
            let context = Context {
                region_id: region.id,
                region_epoch: region.region_epoch,
                peer: Some(leader),
                ..Default::default()
            };
            return (dial(&store.address).await, Some(context), region.start_key == region_key);
        }
    }

    /// Only a real store has this call.
    pub async fn split(&self, key: &Bytes) {
        let deadline = eventually();
        while let (channel, context, false) = self.route(key).await {
            let request =
                Request::new(SplitRegionRequest { context, split_keys: vec![key.clone()] });
            let mut grpc = tonic::client::Grpc::new(channel);
            grpc.ready().await.unwrap();
            let path = "/tikvpb.Tikv/SplitRegion".parse().unwrap();
            let codec = tonic_prost::ProstCodec::<_, SplitRegionResponse>::default();
            pause(deadline, grpc.unary(request, path, codec).await.unwrap()).await;
        }
    }

    /// Prewrites `value` on one key, with the rest taken from `template`.
    pub async fn prewrite(
        &self,
        key: &Bytes,
        value: i64,
        template: &kvrpcpb::PrewriteRequest,
    ) -> kvrpcpb::PrewriteResponse {
        let put = kvrpcpb::Mutation { op: 0, key: key.clone(), value: value.to_string().into() };
        let request = kvrpcpb::PrewriteRequest { mutations: vec![put], ..template.clone() };
        send!(self, key, kv_prewrite, request)
    }

    pub async fn commit(&self, key: &Bytes, start_version: Timestamp, commit_version: Timestamp) {
        let keys = vec![key.clone()];
        let request = kvrpcpb::CommitRequest { context: None, start_version, keys, commit_version };
        assert_eq!(send!(self, key, kv_commit, request).error, None);
    }

    /// The start of the transaction that has `key` locked.
    pub async fn holder(&self, key: &Bytes, now: Timestamp) -> Option<Timestamp> {
        let request = kvrpcpb::ScanLockRequest {
            context: None,
            max_version: now,
            start_key: key.clone(),
            end_key: [key, &b"\0"[..]].concat().into(),
            limit: 1,
        };
        let reply = send!(self, key, kv_scan_lock, request);
        assert_eq!(reply.error, None);
        reply.locks.first().map(|lock| lock.lock_version)
    }

    /// Loses the pessimistic lock on `key`, as a change of leader would.
    pub async fn lose_lock(&self, key: &Bytes, now: Timestamp) {
        let request = kvrpcpb::PessimisticRollbackRequest {
            context: None,
            start_version: self.holder(key, now).await.unwrap(),
            for_update_ts: Timestamp::MAX,
            keys: vec![key.clone()],
        };
        assert_eq!(send!(self, key, kv_pessimistic_rollback, request).errors, []);
    }

    pub async fn store_addresses(&self) -> Vec<String> {
        let request = pdpb::GetAllStoresRequest { header: self.header, ..Default::default() };
        let reply = self.pd.clone().get_all_stores(request).await.unwrap().into_inner();
        reply.stores.into_iter().map(|store| store.address).collect()
    }

    /// Holds garbage collection back, as a backup does.
    pub async fn hold_safe_point(&self, safe_point: Timestamp, seconds: i64) {
        let request = pdpb::UpdateServiceGcSafePointRequest {
            header: self.header,
            service_id: "backup".into(),
            ttl: seconds,
            safe_point,
        };
        self.pd.clone().update_service_gc_safe_point(request).await.unwrap();
    }
}

/// A prewrite for plain two-phase commit, whose locks expire at once.
pub fn two_phase(start_version: Timestamp, primary: &Bytes) -> kvrpcpb::PrewriteRequest {
    kvrpcpb::PrewriteRequest {
        primary_lock: primary.clone(),
        start_version,
        lock_ttl: 1,
        min_commit_ts: start_version + 1,
        ..Default::default()
    }
}

/// The same for async commit, with the first of `keys` as the primary.
pub fn async_commit(start_version: Timestamp, keys: &[Bytes]) -> kvrpcpb::PrewriteRequest {
    let secondaries = keys[1..].to_vec();
    let plain = two_phase(start_version, &keys[0]);
    kvrpcpb::PrewriteRequest { use_async_commit: true, secondaries, ..plain }
}
