//! Gets a request to the leader of the right region.
//!
//! [`Router::send`] makes one attempt, and corrects the caches from its failure.
//! [`Router::with_region`] and [`Router::scatter`] repeat attempts until the deadline, and build
//! the request anew each time, because the region's bounds may have moved. Every request may
//! therefore reach a store more than once, and out of order.
//!
//! | module | job |
//! |---|---|
//! | `region` | the cache of regions |
//! | `search` | finds a new leader when the last one is silent |
//! | `store`, `batch` | the connection to a store, and its stream of batches |
//! | `scatter` | spreads many keys over their regions |
//! | `destroy` | the one request that goes to every store |

mod batch;
mod destroy;
mod region;
mod rpc;
mod scatter;
mod search;
mod store;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rutile_tikv_proto::metapb::Peer;
use rutile_tikv_proto::{errorpb, key};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout_at;

use crate::backoff::Backoff;
use crate::error::{Error, Failure, Reach, Result, Strain};
use crate::pd::Pd;
use crate::stats::Counters;
use crate::transport::Transport;
use region::{Region, RegionCache};
use rpc::Rpc;
use store::Store;

pub(crate) use scatter::{Item, Limits};

/// How many regions PD is asked for at once, so that a cold cache fills in a few calls.
const REGIONS_PER_LOOKUP: i32 = 256;

/// Callers beyond these wait, and mostly find that the answers have brought their regions too.
const MAX_LOOKUPS: usize = 4;

pub(crate) struct Router {
    /// For the tasks that look for leaders.
    this: Weak<Self>,
    runtime: Handle,
    pd: Arc<Pd>,
    transport: Transport,
    counters: Arc<Counters>,
    regions: RegionCache,
    stores: Mutex<HashMap<u64, Arc<Store>>>,
    lookups: Semaphore,
    questions: Arc<Semaphore>,
}

/// Where one attempt goes, and how long it may take.
pub(crate) struct Route {
    pub region: Arc<Region>,
    timeout: Duration,
    /// How long the request asks the store to wait, which is added to `timeout`.
    wait: Duration,
    deadline: Instant,
}

impl Route {
    /// For a request that asks the store to wait.
    pub fn allowing(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }
}

impl Router {
    pub fn new(pd: Arc<Pd>, transport: Transport, counters: Arc<Counters>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            runtime: Handle::current(),
            pd,
            transport,
            counters,
            regions: RegionCache::default(),
            stores: Mutex::default(),
            lookups: Semaphore::new(MAX_LOOKUPS),
            questions: Arc::new(Semaphore::new(search::MAX_QUESTIONS)),
        })
    }

    pub fn cached_region(&self, key: &[u8]) -> Option<u64> {
        self.regions.find(key).map(|region| region.id)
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
                Ok(region) => {
                    match attempt(Route { region, timeout, wait: Duration::ZERO, deadline }).await {
                        Ok(value) => return Ok(value),
                        Err(failure) => failure,
                    }
                }
            };
            backoff.absorb(failure).await?;
        }
    }

    pub async fn send<R: Rpc>(&self, route: &Route, mut request: R) -> Result<R::Reply, Failure> {
        let region = &route.region;
        if Instant::now() >= route.deadline {
            return Err(Failure::retry(Reach::Unsent, "the deadline passed"));
        }
        region.address(request.context(), region.leader);
        let (store_id, timeout) =
            (region.leader.store_id, route.timeout.saturating_add(route.wait));
        let reply = tokio::select! {
            biased;
            reply = self.exchange(store_id, request, timeout, route.deadline) => reply,
            failure = self.watch(region, route.wait) => return Err(failure),
        };
        let mut reply = reply.inspect_err(|_| self.search(region))?;
        if let Some(error) = R::region_error(&mut reply) {
            return Err(self.learn(region, &error));
        }
        Ok(reply)
    }

    /// No region error is taken as proof that the request had no effect: some come after the
    /// write was proposed, and newer stores may have kinds that this client does not know.
    fn learn(&self, region: &Arc<Region>, error: &errorpb::Error) -> Failure {
        let detail = match error.message.is_empty() {
            true => format!("{error:?}"),
            false => error.message.clone(),
        };
        let cause = format!("store {}, region {}: {detail}", region.leader.store_id, region.id);
        if error.raft_entry_too_large.is_some() {
            return Failure::rejected(cause);
        }
        if let Some(busy) = &error.server_is_busy {
            self.counters.busy_replies.add(1);
            return Failure::strained(Strain::Busy(Duration::from_millis(busy.backoff_ms)), cause);
        }
        if error.disk_full.is_some() {
            self.counters.disk_full_replies.add(1);
            return Failure::strained(Strain::DiskFull, cause);
        }
        if let Some(news) = &error.not_leader {
            match news.leader.filter(|leader| leader.store_id != 0) {
                Some(leader) => self.regions.set_leader(region, leader),
                None => self.search(region),
            }
        } else if error.max_timestamp_not_synced.is_none() {
            self.regions.evict(region);
            self.learn_shapes(region, region.leader, error);
        }
        if error.store_not_match.is_some() {
            self.stores.lock().remove(&region.leader.store_id);
        }
        Failure::retry(Reach::Sent, cause)
    }

    /// A store learns of a split before PD does, and usually leads both halves.
    fn learn_shapes(&self, region: &Region, asked: Peer, error: &errorpb::Error) {
        for current in error.epoch_not_match.iter().flat_map(|news| &news.current_regions) {
            let here = current.peers.iter().find(|peer| peer.store_id == asked.store_id);
            if let Some(current) = Region::decode(current, here.copied())
                && current.epoch.version >= region.epoch.version
            {
                self.regions.insert(current);
            }
        }
    }

    async fn locate(&self, key: &[u8], deadline: Instant) -> Result<Arc<Region>, Failure> {
        match self.regions.find(key) {
            Some(region) => Ok(region),
            None => Box::pin(self.look_up(key, deadline)).await,
        }
    }

    /// Asks PD for the region of `key`, and for those that follow it up to the next cached one.
    async fn look_up(&self, key: &[u8], deadline: Instant) -> Result<Arc<Region>, Failure> {
        let turn = timeout_at(deadline.into(), self.lookups.acquire()).await;
        let _turn = turn.map_err(|_| self.pd.silence())?;
        if let Some(region) = self.regions.find(key) {
            return Ok(region);
        }
        let end = self.regions.next_start(key).map(|end| key::encode(&end)).unwrap_or_default();
        let found = self.pd.regions(key::encode(key), end, REGIONS_PER_LOOKUP, deadline).await?;
        let mut wanted = None;
        for region in found.iter().filter_map(Region::from_pd) {
            if region.contains(key) {
                wanted = Some(self.regions.insert(region));
            } else if self.regions.find(&region.start).is_none() {
                self.regions.insert(region);
            }
        }
        wanted.ok_or_else(|| Failure::retry(Reach::Unsent, "PD knows no region for the key"))
    }
}
