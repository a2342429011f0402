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
use rutile_tikv_proto::metapb::{self, Peer, RegionEpoch};

/// Covers 16 TiB at TiKV's default region size.
const MAX_CACHED_REGIONS: usize = 65_536;

#[derive(Clone)]
pub(crate) struct Region {
    pub id: u64,
    pub epoch: RegionEpoch,
    pub start: Bytes,
    /// `None` in the last region.
    pub end: Option<Bytes>,
    pub leader: Peer,
    /// A bound that is no encoded key. Only keys that were stored through the raw API cause one.
    pub raw_bound: Option<Bytes>,
}

impl Region {
    /// Without a known leader any replica will do, since it can name the leader.
    pub fn decode(region: &metapb::Region, leader: Option<Peer>) -> Option<Self> {
        let any_replica = || {
            let count = region.peers.len().max(1);
            region.peers.get(rand::random_range(0..count)).copied()
        };
        let start = first_from(&region.start_key);
        let end = (!region.end_key.is_empty()).then(|| first_from(&region.end_key));
        let bounds = [&region.start_key, &region.end_key];
        let raw_bound = bounds.into_iter().find(|bound| decode_bound(bound).is_none()).cloned();
        let leader = leader.filter(|peer| peer.store_id != 0).or_else(any_replica)?;
        let region =
            Self { id: region.id, epoch: region.region_epoch?, start, end, leader, raw_bound };
        region.contains(&region.start).then_some(region)
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.start <= key && self.end.as_ref().is_none_or(|end| key < end)
    }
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
