//! The placement driver.
//!
//! Only PD's leader answers. After a failure that puts it in doubt the leader is forgotten, and the
//! next caller asks all known members at once who leads, so a frozen member delays nobody. The
//! cluster's id is fixed by the first answer: a different cluster that appears at the same address
//! is refused.

mod clock;
mod oracle;
mod safe_points;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use rutile_tikv_proto::metapb;
use rutile_tikv_proto::pdpb::pd_client::PdClient;
use rutile_tikv_proto::pdpb::{self, ErrorType, RequestHeader, ResponseHeader};
use tokio::time::{timeout, timeout_at};
use tonic::transport::Channel;

use crate::backoff::{Backoff, within};
use crate::error::{Error, Failure, Reach, Result};
use crate::stats::Counters;
use crate::transport::{self, Transport, host_port};

/// Once a member has said that there is no leader, the others get this long before all are asked again.
const STRAGGLER_TIME: Duration = Duration::from_millis(250);

pub(crate) use oracle::Oracle;
pub use safe_points::SafePoints;

/// Members remembered besides the configured ones. Clusters have three to seven.
const MAX_LEARNED_MEMBERS: usize = 16;

pub(crate) struct Pd {
    transport: Transport,
    counters: Arc<Counters>,
    configured: Vec<String>,
    learned: Mutex<Vec<String>>,
    /// By address. A channel is kept until a call on it fails.
    channels: Mutex<HashMap<String, Channel>>,
    cluster_id: OnceLock<u64>,
    leader: Mutex<Option<Arc<Leader>>>,
    /// Held during a search for the leader, so that one search serves all callers.
    search: tokio::sync::Mutex<()>,
}

struct Leader {
    address: String,
    label: String,
    stub: PdClient<Channel>,
    header: Option<RequestHeader>,
    /// Set once it has shown that it lacks the calls for collection that came after PD 8.5.
    lacks_gc_state: AtomicBool,
}

/// Makes one attempt at a unary call on the leader.
macro_rules! ask {
    ($pd:expr, $deadline:expr, $method:ident, $request:ident { $($fields:tt)* }) => {
        async {
            let leader = $pd.leader($deadline).await?;
            let mut stub = leader.stub.clone();
            let request = pdpb::$request { header: leader.header, $($fields)* };
            let call = stub.$method($pd.transport.request(request));
            $pd.counters.pd_requests.add(1);
            let until = within($pd.transport.request_timeout, $deadline);
            let reply = transport::reply(&leader.label, until, call).await;
            let reply = reply.inspect_err(|failure| $pd.blame(&leader, failure))?;
            $pd.check_reply(&leader, reply.header.as_ref()).map(|()| reply)
        }
    };
}
use ask;

impl Pd {
    pub async fn connect(
        addresses: &[String],
        transport: Transport,
        counters: Arc<Counters>,
        deadline: Instant,
    ) -> Result<Self> {
        if addresses.is_empty() {
            return Err(Error::Config("no PD address was given".into()));
        }
        for address in addresses {
            transport.channel(address)?;
        }
        let pd = Self {
            transport,
            counters,
            configured: addresses.iter().map(|address| host_port(address).into()).collect(),
            learned: Mutex::default(),
            channels: Mutex::default(),
            cluster_id: OnceLock::new(),
            leader: Mutex::default(),
            search: tokio::sync::Mutex::default(),
        };
        pd.persist(deadline, || pd.leader(deadline)).await?;
        Ok(pd)
    }

    pub fn cluster_id(&self) -> u64 {
        self.cluster_id.get().copied().unwrap_or(0)
    }

    /// One attempt to list the first regions of a range of encoded keys. An empty end is open.
    pub async fn regions(
        &self,
        start_key: Bytes,
        end_key: Bytes,
        limit: i32,
        deadline: Instant,
    ) -> Result<Vec<pdpb::Region>, Failure> {
        let scan =
            ask!(self, deadline, scan_regions, ScanRegionsRequest { start_key, end_key, limit });
        Ok(scan.await?.regions)
    }

    /// The stores that have not been removed for good.
    pub async fn stores(&self, deadline: Instant) -> Result<Vec<metapb::Store>> {
        let attempt = || {
            ask!(
                self,
                deadline,
                get_all_stores,
                GetAllStoresRequest { exclude_tombstone_stores: true }
            )
        };
        Ok(self.persist(deadline, attempt).await?.stores)
    }

    /// One attempt to find where a store listens.
    pub async fn store_address(&self, store_id: u64, deadline: Instant) -> Result<String, Failure> {
        let reply = ask!(self, deadline, get_store, GetStoreRequest { store_id }).await?;
        let unknown = || Failure::retry(Reach::Unsent, format!("PD knows no store {store_id}"));
        reply.store.map(|store| store.address).ok_or_else(unknown)
    }

    async fn persist<T, F>(&self, deadline: Instant, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut backoff = Backoff::for_faults(&self.counters, deadline);
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => backoff.absorb(failure).await?,
            }
        }
    }

    async fn leader(&self, deadline: Instant) -> Result<Arc<Leader>, Failure> {
        if let Some(leader) = self.leader.lock().clone() {
            return Ok(leader);
        }
        let search = timeout_at(deadline.into(), self.search.lock()).await;
        let _search = search.map_err(|_| self.silence())?;
        if let Some(leader) = self.leader.lock().clone() {
            return Ok(leader);
        }
        let members = self.members();
        let mut answers: FuturesUnordered<_> = members
            .iter()
            .map(|member| self.ask_who_leads(member, deadline).map(move |it| (member, it)))
            .collect();
        let (mut causes, mut has_heard) = (Vec::new(), false);
        loop {
            let next = match has_heard {
                true => timeout(STRAGGLER_TIME, answers.next()).await.ok().flatten(),
                false => answers.next().await,
            };
            let Some((member, answer)) = next else { break };
            match answer {
                Ok(Some(leader)) => return Ok(self.leader.lock().insert(Arc::new(leader)).clone()),
                Ok(None) => {
                    has_heard = true;
                    causes.push(format!("PD at {member} has no leader"));
                }
                Err(Failure::Retry(setback)) => causes.push(setback.cause),
                Err(Failure::Stop(error)) => causes.push(error.to_string()),
            }
        }
        Err(Failure::retry(Reach::Unsent, causes.join("; ")))
    }

    /// `None` if the member answers, but knows of no leader.
    async fn ask_who_leads(
        &self,
        member: &str,
        deadline: Instant,
    ) -> Result<Option<Leader>, Failure> {
        let label = format!("PD at {member}");
        let mut stub = PdClient::new(self.channel(member)?);
        let call = stub.get_members(self.transport.request(pdpb::GetMembersRequest::default()));
        self.counters.pd_requests.add(1);
        let until = within(self.transport.request_timeout, deadline);
        let reply = transport::reply(&label, until, call).await;
        let reply = reply.inspect_err(|_| drop(self.channels.lock().remove(member)))?;
        let cluster_id = check(&label, reply.header.as_ref())
            .map(|()| reply.header.as_ref().map_or(0, |header| header.cluster_id))?;
        if cluster_id != *self.cluster_id.get_or_init(|| cluster_id) {
            return Err(Failure::retry(Reach::Sent, format!("{label} belongs to another cluster")));
        }
        let url = reply.leader.as_ref().and_then(|leader| leader.client_urls.first());
        let Some(address) = url.map(|url| host_port(url)) else { return Ok(None) };
        let stub = PdClient::new(self.channel(address)?);
        let urls = reply.members.iter().flat_map(|member| member.client_urls.first());
        *self.learned.lock() =
            urls.take(MAX_LEARNED_MEMBERS).map(|url| host_port(url).into()).collect();
        let header = Some(RequestHeader { cluster_id });
        let label = format!("PD at {address}");
        let (address, lacks_gc_state) = (address.into(), false.into());
        Ok(Some(Leader { address, label, stub, header, lacks_gc_state }))
    }

    fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        // Only members that have left can fill it.
        if channels.len() > self.configured.len() + MAX_LEARNED_MEMBERS {
            channels.clear();
        }
        let channel = self.transport.channel(address)?;
        Ok(channels.entry(address.into()).or_insert(channel).clone())
    }

    fn members(&self) -> Vec<String> {
        let mut members = [self.configured.as_slice(), &self.learned.lock()].concat();
        members.sort();
        members.dedup();
        members
    }

    pub fn silence(&self) -> Failure {
        let members = self.members().join(", ");
        Failure::retry(Reach::Unsent, format!("PD at {members}: no reply in time"))
    }

    /// Takes note that a call to `leader` has failed. A rate limit is no reason to look for another.
    fn blame(&self, leader: &Arc<Leader>, failure: &Failure) {
        if !failure.is_strain() && self.forget(leader) {
            self.channels.lock().remove(&leader.address);
        }
    }

    /// Returns false if another caller has done it already.
    fn forget(&self, failed: &Arc<Leader>) -> bool {
        self.leader.lock().take_if(|leader| Arc::ptr_eq(leader, failed)).is_some()
    }

    /// Most errors in a header are about the request, and say nothing against the leader.
    fn check_reply(
        &self,
        leader: &Arc<Leader>,
        header: Option<&ResponseHeader>,
    ) -> Result<(), Failure> {
        let may_have_resigned = |error: &pdpb::Error| {
            error.r#type == ErrorType::NotBootstrapped as i32 || error.message.contains("leader")
        };
        if header.is_none_or(|header| header.error.as_ref().is_some_and(may_have_resigned)) {
            self.forget(leader);
        }
        check(&leader.label, header)
    }
}

/// PD reports lost leadership under the same type as everything else, so every error is retried.
fn check(label: &str, header: Option<&ResponseHeader>) -> Result<(), Failure> {
    let cause = match header.map(|header| &header.error) {
        Some(Some(error)) if error.r#type != ErrorType::Ok as i32 => &error.message,
        Some(_) => return Ok(()),
        None => "a reply without a header",
    };
    Err(Failure::retry(Reach::Sent, format!("{label}: {cause}")))
}
