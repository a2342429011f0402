//! Which store leads which keys.
//!
//! Regions tile the key space, and every store has a replica of each. A region's version grows
//! whenever its bounds change, so a request that names the current version knows the bounds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;

use bytes::Bytes;
use rutile_tikv_proto::errorpb::{self, Error};
use rutile_tikv_proto::key::{encode, encode_bound, first_from};
use rutile_tikv_proto::kvrpcpb::Context;
use rutile_tikv_proto::metapb::{self, Peer, PeerRole, RegionEpoch};

use super::elections::Election;
use crate::config::MAX_STORES;
use crate::mvcc::Span;

/// A region's id is followed by those of its replicas, one for each store.
const IDS_PER_REGION: u64 = MAX_STORES + 1;

#[derive(Clone)]
pub struct Region {
    pub id: u64,
    /// The keys of transactions that it holds.
    pub span: Span,
    /// Its bounds among the keys as they are stored, which is how PD knows them.
    pub bounds: Span,
    version: u64,
    /// During an election this is the last leader, which PD goes on reporting.
    pub leader: u64,
    pub election: Option<Election>,
    /// Whether the leader knows a timestamp above all reads that its predecessors served.
    pub max_ts_synced: bool,
    /// Written since the region's size was last measured.
    pub unmeasured_bytes: usize,
}

impl Region {
    pub fn peer(&self, store_id: u64) -> Peer {
        Peer { id: self.id + store_id, store_id, ..Default::default() }
    }
}

pub struct Regions {
    stores: u64,
    /// The stores whose replicas have no vote.
    pub learners: BTreeSet<u64>,
    by_id: HashMap<u64, Region>,
    /// Keyed by the encoded start, as PD is asked with encoded keys.
    by_start: BTreeMap<Bytes, u64>,
    last_id: u64,
}

impl Regions {
    pub fn new(stores: u64) -> Self {
        let mut regions = Self {
            stores,
            learners: BTreeSet::new(),
            by_id: HashMap::new(),
            by_start: BTreeMap::new(),
            last_id: IDS_PER_REGION,
        };
        regions.insert(Region {
            id: regions.last_id,
            span: Span::default(),
            bounds: Span::default(),
            version: 1,
            leader: 1,
            election: None,
            max_ts_synced: true,
            unmeasured_bytes: 0,
        });
        regions
    }

    fn insert(&mut self, region: Region) {
        self.by_start.insert(region.bounds.start.clone(), region.id);
        self.by_id.insert(region.id, region);
    }

    /// In key order.
    pub fn ids(&self) -> Vec<u64> {
        self.by_start.values().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: u64) -> &Region {
        &self.by_id[&id]
    }

    pub fn get_mut(&mut self, id: u64) -> &mut Region {
        self.by_id.get_mut(&id).expect("region ids come from this table")
    }

    pub fn containing(&self, key: &[u8]) -> &Region {
        self.containing_encoded(&encode(key))
    }

    pub fn containing_encoded(&self, key: &[u8]) -> &Region {
        self.last_starting(Bound::Included(key)).expect("the first region starts at the empty key")
    }

    /// The regions that overlap the encoded range, whose `end` is open if it is empty.
    pub fn overlapping<'a>(
        &'a self,
        start: &[u8],
        end: &'a [u8],
    ) -> impl Iterator<Item = &'a Region> {
        let first = self.containing_encoded(start).bounds.start.clone();
        let regions = self.by_start.range(first..).map(|(_, id)| self.get(*id));
        regions.take_while(move |region| end.is_empty() || region.bounds.start < end)
    }

    /// The number of regions that each store leads, if it leads any.
    pub fn leader_counts(&self) -> HashMap<u64, usize> {
        let mut counts = HashMap::new();
        for region in self.by_id.values() {
            *counts.entry(region.leader).or_default() += 1;
        }
        counts
    }

    fn before(&self, region: &Region) -> Option<&Region> {
        self.last_starting(Bound::Excluded(&region.bounds.start))
    }

    fn last_starting(&self, until: Bound<&[u8]>) -> Option<&Region> {
        let (_, id) = self.by_start.range::<[u8], _>((Bound::Unbounded, until)).next_back()?;
        Some(self.get(*id))
    }

    /// Makes `key` the start of a region. As in TiKV, the right half keeps the id.
    pub fn split(&mut self, key: &[u8]) {
        self.split_stored(encode_bound(key));
    }

    /// The same at a key as it is stored, which a client of the raw API does not encode.
    pub fn split_stored(&mut self, bound: Bytes) {
        let (mut right, key) = (self.containing_encoded(&bound).clone(), first_from(&bound));
        if right.bounds.start == bound || key.is_empty() {
            return;
        }
        right.version += 1;
        right.unmeasured_bytes /= 2;
        self.last_id += IDS_PER_REGION;
        let mut left = Region { id: self.last_id, ..right.clone() };
        (left.span.end, right.span.start) = (key.clone(), key);
        (left.bounds.end, right.bounds.start) = (bound.clone(), bound);
        self.insert(left);
        self.insert(right);
    }

    /// Dissolves the region that holds `key` into the one before it, if there is one.
    pub fn merge(&mut self, key: &[u8]) {
        let right = self.containing(key).clone();
        let Some(mut left) = self.before(&right).cloned() else { return };
        self.by_id.remove(&right.id);
        self.by_start.remove(&right.bounds.start);
        left.bounds.end = right.bounds.end;
        left.span.end = right.span.end;
        left.version = left.version.max(right.version) + 1;
        left.max_ts_synced = false;
        left.unmeasured_bytes += right.unmeasured_bytes;
        self.insert(left);
    }

    pub fn describe(&self, region: &Region) -> metapb::Region {
        let peer = |store| match self.learners.contains(&store) {
            true => Peer { role: PeerRole::Learner.into(), ..region.peer(store) },
            false => region.peer(store),
        };
        metapb::Region {
            id: region.id,
            start_key: region.bounds.start.clone(),
            end_key: region.bounds.end.clone(),
            region_epoch: Some(RegionEpoch { conf_ver: 1, version: region.version }),
            peers: (1..=self.stores).map(peer).collect(),
        }
    }

    /// The region that a request is for, if `store` may serve it.
    pub fn route(&self, store: u64, context: &Context) -> Result<&Region, Box<Error>> {
        let (region_id, peer) = (context.region_id, context.peer.unwrap_or_default());
        let mut error = Error::default();
        error.message = match self.by_id.get(&region_id) {
            _ if peer.store_id != store => {
                error.store_not_match = Some(errorpb::StoreNotMatch {
                    request_store_id: peer.store_id,
                    actual_store_id: store,
                });
                format!("this is store {store}, not {}", peer.store_id)
            }
            None => {
                error.region_not_found = Some(errorpb::RegionNotFound { region_id });
                format!("there is no region {region_id}")
            }
            Some(region) if region.election.is_some() || region.leader != store => {
                // A follower that hibernates has not noticed that its leader is gone.
                let knows_leader = matches!(region.election, None | Some(Election::Hibernating));
                let leader = knows_leader.then(|| region.peer(region.leader));
                error.not_leader = Some(errorpb::NotLeader { region_id, leader });
                format!("store {store} does not lead region {region_id}")
            }
            Some(region) if peer.id != region.peer(store).id => {
                error.mismatch_peer_id = Some(errorpb::MismatchPeerId {
                    request_peer_id: peer.id,
                    store_peer_id: region.peer(store).id,
                });
                format!("region {region_id} has no replica {} here", peer.id)
            }
            Some(region) if context.region_epoch.unwrap_or_default().version != region.version => {
                // TiKV adds one neighbour, which after several splits does not cover the old range.
                let known = [Some(region), self.before(region)].into_iter().flatten();
                let current_regions = known.map(|region| self.describe(region)).collect();
                error.epoch_not_match = Some(errorpb::EpochNotMatch { current_regions });
                format!("region {region_id} is at version {}", region.version)
            }
            Some(region) => return Ok(region),
        };
        Err(Box::new(error))
    }
}
