//! Looks for the leader of a region whose last one does not answer.
//!
//! Waiting for PD to name a new leader is not enough. Idle regions hibernate, and their followers do
//! not notice that the leader is gone until someone asks them for something. So each follower is
//! sent a read, again and again. That wakes them, and the one that serves it is the new leader.
//!
//! A search is driven by the requests that need the region, and stops with the last of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rutile_tikv_proto::key::encode_bound;
use rutile_tikv_proto::kvrpcpb::GetRequest;
use rutile_tikv_proto::metapb::Peer;

use super::Router;
use super::region::Region;
use super::rpc::Rpc;
use crate::backoff::within;
use crate::error::{Failure, Reach, Result};

/// How long a request waits for a store before the others are asked whether it still leads.
const PATIENCE: Duration = Duration::from_millis(300);

/// However many requests wait for a region, its followers are asked at most this often.
const ROUND_INTERVAL: Duration = Duration::from_millis(250);

/// PD is needed only if the replicas have moved, and is asked in one of this many rounds.
const ROUNDS_PER_LOOKUP: u64 = 4;

/// How often a request that waits for a store looks whether the search has found another.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// Questions in flight, over all regions. Further ones are left to the next round.
pub(super) const MAX_QUESTIONS: usize = 4096;

const MAX_QUESTION_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Search {
    /// The number of rounds so far, and when the last one began.
    rounds: Mutex<(u64, Option<Instant>)>,
}

impl Search {
    /// The number of a new round, if one is due.
    fn begin_round(&self) -> Option<u64> {
        let (count, began) = &mut *self.rounds.lock();
        if began.is_some_and(|began| began.elapsed() < ROUND_INTERVAL) {
            return None;
        }
        (*count, *began) = (*count + 1, Some(Instant::now()));
        Some(*count)
    }
}

/// A read that any leader serves at once. At timestamp zero it finds no value and meets no lock.
fn probe(region: &Region) -> GetRequest {
    GetRequest { context: None, key: region.start.clone(), version: 0 }
}

impl Router {
    /// Runs beside a request to `region`'s leader, and ends if it is clear that another store leads.
    /// `wait` is how long the request has asked the store to wait.
    pub(super) async fn watch(&self, region: &Region, wait: Duration) -> Failure {
        let store = self.store(region.leader.store_id);
        let replies = store.replies();
        tokio::time::sleep(if store.is_down() { LOOK_INTERVAL } else { PATIENCE + wait }).await;
        store.suspect(replies);
        loop {
            match self.regions.find(&region.start) {
                Some(current) if current.leader.store_id == region.leader.store_id => {
                    self.search(&current);
                }
                _ => {
                    let (store, id) = (region.leader.store_id, region.id);
                    let cause = format!("store {store} is silent, and region {id} has moved on");
                    return Failure::retry(Reach::Sent, cause);
                }
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    /// Begins a round of the search, if one is due. What it finds goes into the cache.
    pub(super) fn search(&self, region: &Arc<Region>) {
        let Some(round) = region.search.begin_round() else { return };
        self.counters.leader_searches.add(1);
        let deadline = within(self.transport.request_timeout, Instant::now() + MAX_QUESTION_TIME);
        let followers = region.voters.iter().filter(|peer| peer.store_id != region.leader.store_id);
        let pd = (round % ROUNDS_PER_LOOKUP == 1).then_some(None);
        for follower in followers.copied().map(Some).chain(pd) {
            let (Ok(permit), Some(router)) =
                (self.questions.clone().try_acquire_owned(), self.this.upgrade())
            else {
                return;
            };
            let region = region.clone();
            self.runtime.spawn(async move {
                // A failure is as good as a no: the next round asks again.
                let _ = match follower {
                    Some(follower) => router.ask_follower(&region, follower, deadline).await,
                    None => router.ask_pd(&region, deadline).await,
                };
                drop(permit);
            });
        }
    }

    /// A follower's word on who leads may be out of date, so only its serving the read counts.
    async fn ask_follower(
        &self,
        region: &Arc<Region>,
        follower: Peer,
        deadline: Instant,
    ) -> Result<(), Failure> {
        let mut request = probe(region);
        region.address(request.context(), follower);
        let reply = self.exchange(follower.store_id, request, Duration::MAX, deadline).await?;
        match reply.region_error {
            None => {
                self.regions.set_leader(region, follower);
            }
            Some(error) => self.learn_shapes(region, follower, &error),
        }
        Ok(())
    }

    /// PD's word on who leads may be out of date too, so only a new shape or new replicas count.
    async fn ask_pd(&self, region: &Region, deadline: Instant) -> Result<(), Failure> {
        let found =
            self.pd.regions(encode_bound(&region.start), Default::default(), 1, deadline).await?;
        if let Some(current) = found.first().and_then(Region::from_pd)
            && self.regions.find(&region.start).is_some_and(|cached| current.is_newer_than(&cached))
        {
            self.regions.insert(current);
        }
        Ok(())
    }
}
