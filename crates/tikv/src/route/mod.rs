//! Gets a request to the leader of the right region.
//!
//! [`Router::send`] makes one attempt, and corrects the caches from its failure.
//! [`Router::with_region`] and [`Router::scatter`] repeat attempts until the deadline, and build
//! the request anew each time, because the region's bounds may have moved. Every request may
//! therefore reach a store more than once, and out of order.

mod region;
mod rpc;
mod scatter;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rutile_tikv_proto::tikvpb::tikv_client::TikvClient;
use rutile_tikv_proto::{errorpb, key};
use tonic::transport::Channel;

use crate::backoff::{Backoff, within};
use crate::error::{Error, Failure, Reach, Result, Setback};
use crate::pd::Pd;
use crate::stats::Counters;
use crate::transport::{self, Transport};
use region::{Region, RegionCache};
use rpc::Rpc;

pub(crate) use scatter::{Item, Limits};

/// Four times a full page of 256 KiB values.
const MAX_REPLY_BYTES: usize = 256 << 20;

/// Open connections to stores. Far more than a cluster has, so only retired stores can fill it.
const MAX_STORES: usize = 4096;

pub(crate) struct Router {
    pd: Arc<Pd>,
    transport: Transport,
    counters: Arc<Counters>,
    regions: RegionCache,
    stores: Mutex<HashMap<u64, Arc<Store>>>,
}

struct Store {
    label: String,
    stub: TikvClient<Channel>,
}

/// Where one attempt goes, and how long it may take.
pub(crate) struct Route {
    pub region: Arc<Region>,
    timeout: Duration,
    deadline: Instant,
}

impl Route {
    /// For a request that asks the store to wait.
    pub fn allowing(self, wait: Duration) -> Self {
        Self { timeout: self.timeout.saturating_add(wait), ..self }
    }
}

impl Router {
    pub fn new(pd: Arc<Pd>, transport: Transport, counters: Arc<Counters>) -> Self {
        Self { pd, transport, counters, regions: RegionCache::default(), stores: Mutex::default() }
    }

    /// Sends a request about one key until a store answers it.
    pub async fn call<R: Rpc + Clone>(
        &self,
        key: &[u8],
        request: &R,
        deadline: Instant,
    ) -> Result<R::Reply> {
        let attempt = |route| async move { self.send(&route, request.clone()).await };
        self.with_region(key, deadline, attempt).await
    }

    /// Repeats `attempt` on the region of `key` until it gets through.
    pub async fn with_region<T, E, F>(
        &self,
        key: &[u8],
        deadline: Instant,
        attempt: impl Fn(Route) -> F,
    ) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, Failure<E>>>,
    {
        let mut backoff = Backoff::for_faults(&self.counters, deadline);
        loop {
            let timeout = backoff.stretch(self.transport.request_timeout);
            let failure = match self.locate(key, deadline).await {
                Err(failure) => failure.widen(),
                Ok(region) => match attempt(Route { region, timeout, deadline }).await {
                    Ok(value) => return Ok(value),
                    Err(failure) => failure,
                },
            };
            backoff.absorb(failure).await?;
        }
    }

    pub async fn send<R: Rpc>(&self, route: &Route, mut request: R) -> Result<R::Reply, Failure> {
        let region = &route.region;
        if Instant::now() >= route.deadline {
            return Err(Failure::retry(Reach::Unsent, "the deadline passed"));
        }
        let store =
            self.store(region.leader.store_id, route.deadline).await.map_err(|failure| {
                self.regions.evict(region);
                match failure {
                    Failure::Retry(Setback { cause, .. }) => Failure::retry(Reach::Unsent, cause),
                    stop => stop,
                }
            })?;
        let context = request.context();
        context.region_id = region.id;
        context.region_epoch = Some(region.epoch);
        context.peer = Some(region.leader);
        self.counters.store_requests.add(1);
        let call = R::call(store.stub.clone(), self.transport.request(request));
        let until = within(route.timeout, route.deadline);
        let mut reply = transport::reply(&store.label, until, call)
            .await
            .inspect_err(|_| self.forget(region, &store))?;
        match R::region_error(&mut reply) {
            None => Ok(reply),
            Some(error) => Err(self.learn(region, &store, error)),
        }
    }

    /// No region error is taken as proof that the request had no effect: some come after the
    /// write was proposed, and newer stores may have kinds that this client does not know.
    fn learn(&self, region: &Arc<Region>, store: &Arc<Store>, error: errorpb::Error) -> Failure {
        let detail = match error.message.is_empty() {
            true => format!("{error:?}"),
            false => error.message,
        };
        let cause = format!("{}, region {}: {detail}", store.label, region.id);
        if error.raft_entry_too_large.is_some() {
            return Failure::rejected(cause);
        }
        if error.store_not_match.is_some() {
            self.forget(region, store);
        } else if error.server_is_busy.is_none() && error.max_timestamp_not_synced.is_none() {
            self.regions.evict(region);
        }
        if let Some(leader) = error.not_leader.and_then(|hint| hint.leader)
            && leader.store_id != 0
            && self.regions.find(&region.start).is_none()
        {
            self.regions.insert(Region { leader, ..Region::clone(region) });
        }
        // A store learns of a split before PD does, and usually leads both halves.
        for current in error.epoch_not_match.iter().flat_map(|news| &news.current_regions) {
            let here = current.peers.iter().find(|peer| peer.store_id == region.leader.store_id);
            if let Some(current) = Region::decode(current, here.copied())
                && current.epoch.version >= region.epoch.version
            {
                self.regions.insert(current);
            }
        }
        Failure::retry(Reach::Sent, cause)
    }

    async fn locate(&self, key: &[u8], deadline: Instant) -> Result<Arc<Region>, Failure> {
        if let Some(region) = self.regions.find(key) {
            return Ok(region);
        }
        let reply = Box::pin(self.pd.region(key::encode(key), deadline)).await?;
        match reply.region.and_then(|region| Region::decode(&region, reply.leader)) {
            Some(region) if region.contains(key) => Ok(self.regions.insert(region)),
            _ => Err(Failure::retry(Reach::Unsent, "PD knows no region for the key")),
        }
    }

    async fn store(&self, id: u64, deadline: Instant) -> Result<Arc<Store>, Failure> {
        if let Some(store) = self.stores.lock().get(&id) {
            return Ok(store.clone());
        }
        let address = Box::pin(self.pd.store_address(id, deadline)).await?;
        let stub = TikvClient::new(self.transport.channel(&address)?)
            .max_decoding_message_size(MAX_REPLY_BYTES);
        let store = Arc::new(Store { label: format!("store at {address}"), stub });
        let mut stores = self.stores.lock();
        if stores.len() >= MAX_STORES {
            stores.clear();
        }
        Ok(stores.entry(id).or_insert(store).clone())
    }

    /// The store may have died or moved, and the region may have elected another leader.
    fn forget(&self, region: &Arc<Region>, failed: &Arc<Store>) {
        self.regions.evict(region);
        let mut stores = self.stores.lock();
        if stores.get(&region.leader.store_id).is_some_and(|store| Arc::ptr_eq(store, failed)) {
            stores.remove(&region.leader.store_id);
        }
    }
}
