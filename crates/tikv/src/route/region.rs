//! Regions, and the cache of where they were last seen.
//!
//! Cached regions never overlap. An entry may be stale at any time: stores check the epoch that
//! each request carries, so staleness costs a retry and nothing else.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;
use rutile_tikv_proto::key::{decode_bound, first_from};
use rutile_tikv_proto::kvrpcpb::Context;
use rutile_tikv_proto::metapb::{self, Peer, PeerRole, RegionEpoch};
use rutile_tikv_proto::pdpb;

use super::search::Search;

/// Covers 16 TiB at TiKV's default region size.
const MAX_CACHED_REGIONS: usize = 65_536;

#[derive(Clone)]
pub(crate) struct Region {
    pub id: u64,
    pub epoch: RegionEpoch,
    pub start: Bytes,
    /// `None` in the last region.
    pub end: Option<Bytes>,
    /// The leader, or the best guess at it.
    pub leader: Peer,
    /// The replicas that can lead, which witnesses and learners such as TiFlash's cannot.
    pub voters: Arc<[Peer]>,
    /// Shared with the entries that take this one's place when only the leader changes.
    pub search: Arc<Search>,
    /// A bound that is no encoded key. Only keys that were stored through the raw API cause one.
    pub raw_bound: Option<Bytes>,
}

impl Region {
    /// Without a leader from PD, it guesses at a voter that is not known to be down.
    pub fn from_pd(found: &pdpb::Region) -> Option<Self> {
        let region = found.region.as_ref()?;
        let is_up = |peer: &&Peer| {
            !found.down_peers.iter().any(|down| down.peer.is_some_and(|down| down.id == peer.id))
        };
        let guess = || region.peers.iter().filter(|peer| can_lead(peer)).find(is_up).copied();
        Self::decode(region, found.leader.filter(|peer| peer.store_id != 0).or_else(guess))
    }

    /// Without a known leader any voter will do, since it can name the leader.
    pub fn decode(region: &metapb::Region, leader: Option<Peer>) -> Option<Self> {
        let voters: Arc<[Peer]> = region.peers.iter().copied().filter(can_lead).collect();
        let start = first_from(&region.start_key);
        let end = (!region.end_key.is_empty()).then(|| first_from(&region.end_key));
        let bounds = [&region.start_key, &region.end_key];
        let raw_bound = bounds.into_iter().find(|bound| decode_bound(bound).is_none()).cloned();
        let leader = leader.or(voters.first().copied())?;
        let (id, epoch, search) = (region.id, region.region_epoch?, Arc::default());
        let region = Self { id, epoch, start, end, leader, voters, search, raw_bound };
        region.contains(&region.start).then_some(region)
    }

    /// Makes a request one for this region's replica `peer`.
    pub fn address(&self, context: &mut Context, peer: Peer) {
        context.region_id = self.id;
        context.region_epoch = Some(self.epoch);
        context.peer = Some(peer);
    }

    /// Whether it has split, merged or changed its replicas since it was `other`.
    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.epoch.version, self.epoch.conf_ver) > (other.epoch.version, other.epoch.conf_ver)
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.start <= key && self.end.as_ref().is_none_or(|end| key < end)
    }
}

fn can_lead(peer: &Peer) -> bool {
    !peer.is_witness && peer.role() != PeerRole::Learner
}

#[derive(Default)]
pub(super) struct RegionCache {
    by_start: RwLock<BTreeMap<Bytes, Arc<Region>>>,
}

impl RegionCache {
    pub fn find(&self, key: &[u8]) -> Option<Arc<Region>> {
        let regions = self.by_start.read();
        let (_, region) = regions.range::<[u8], _>((Unbounded, Included(key))).next_back()?;
        region.contains(key).then(|| region.clone())
    }

    /// Where the next cached region after `key` starts.
    pub fn next_start(&self, key: &[u8]) -> Option<Bytes> {
        let regions = self.by_start.read();
        regions.range::<[u8], _>((Excluded(key), Unbounded)).next().map(|(start, _)| start.clone())
    }

    /// Changes the leader of `region`, unless the cache knows of a later shape of it.
    pub fn set_leader(&self, region: &Region, leader: Peer) {
        let mut regions = self.by_start.write();
        if let Some(cached) = regions.get_mut(&region.start)
            && cached.id == region.id
            && !cached.is_newer_than(region)
        {
            *cached = Arc::new(Region { leader, ..Region::clone(cached) });
        }
    }

    pub fn insert(&self, region: Region) -> Arc<Region> {
        let mut regions = self.by_start.write();
        let end = region.end.as_deref().map_or(Unbounded, Excluded);
        while let Some((start, old)) = regions.range::<[u8], _>((Unbounded, end)).next_back()
            && old.end.as_ref().is_none_or(|old_end| *old_end > region.start)
        {
            let start = start.clone();
            regions.remove(&start);
        }
        if regions.len() >= MAX_CACHED_REGIONS {
            regions.pop_first();
        }
        let region = Arc::new(region);
        regions.insert(region.start.clone(), region.clone());
        region
    }

    /// Leaves alone an entry that another request has already replaced.
    pub fn evict(&self, failed: &Arc<Region>) {
        let mut regions = self.by_start.write();
        if regions.get(&failed.start).is_some_and(|cached| Arc::ptr_eq(cached, failed)) {
            regions.remove(&failed.start);
        }
    }
}
