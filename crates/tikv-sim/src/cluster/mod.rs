//! The state of PD and all stores, changed one whole command at a time.
//!
//! Raft is not run, only its effects: a region is served by one leader, needs a majority of the
//! stores, and takes entries of bounded size. A new leader lacks what the old one kept in memory,
//! which is its pessimistic locks and its highest read timestamp.

mod oracle;
mod regions;
mod safe_points;
mod waiters;

use std::collections::BTreeSet;

use bytes::Bytes;
use rutile_tikv_proto::errorpb;
use rutile_tikv_proto::kvrpcpb::{Context, KeyError};

use self::oracle::Oracle;
pub use self::oracle::{Clock, MAX_BATCH_TIMESTAMPS};
use self::regions::Regions;
pub use self::safe_points::COLLECTOR;
use self::safe_points::SafePoints;
use self::waiters::{Wait, Waiters};
use crate::config::Config;
use crate::mvcc::{self, Edit, Engine, Failure, Txn};

/// TiKV's default limit on a Raft entry, and so on what one request writes.
const MAX_ENTRY_BYTES: usize = 8 << 20;

/// Why a command has no reply of its own.
pub enum Refusal {
    Region(Box<errorpb::Error>),
    Key(Box<KeyError>),
    Wait(Wait),
}

/// A reply, and whether making it changed a store's data.
pub struct Served<R> {
    pub reply: R,
    pub wrote: bool,
}

/// The service that holds garbage collection back the most.
pub struct Lowest {
    pub service: Bytes,
    pub safe_point: u64,
    pub ttl: i64,
}

#[derive(Clone)]
struct Store {
    alive: bool,
    max_ts: u64,
}

pub struct Cluster {
    pub engine: Engine,
    pub regions: Regions,
    pub oracle: Oracle,
    pub safe_points: SafePoints,
    pub pd_reachable: bool,
    /// The kinds of request that would have crashed a real store.
    pub crashes: BTreeSet<&'static str>,
    stores: Vec<Store>,
    waiters: Waiters,
    split_bytes: usize,
}

impl Cluster {
    pub fn new(config: &Config) -> Self {
        Self {
            engine: Engine::default(),
            regions: Regions::new(config.stores),
            oracle: Oracle::new(config.clock.clone()),
            safe_points: SafePoints::new(config.pd_version),
            crashes: BTreeSet::new(),
            pd_reachable: true,
            stores: vec![Store { alive: true, max_ts: 0 }; config.stores as usize],
            waiters: Waiters::default(),
            split_bytes: config.region_split_bytes,
        }
    }

    fn store(&mut self, id: u64) -> &mut Store {
        &mut self.stores[id as usize - 1]
    }

    pub fn execute<R>(
        &mut self,
        store: u64,
        context: &Context,
        command: impl FnOnce(&mut Txn) -> mvcc::Result<R>,
    ) -> Result<Served<R>, Refusal> {
        let max_ts = self.store(store).max_ts;
        let region = self.regions.route(store, context).map_err(Refusal::Region)?;
        let region_id = region.id;
        let mut txn =
            Txn::new(&self.engine, &region.span, &region.bounds, max_ts, region.max_ts_synced);
        let result = command(&mut txn);
        let Txn { max_ts, edits, entry_bytes, .. } = txn;
        self.store(store).max_ts = max_ts;
        let reply = result.map_err(|failure| self.refuse(region_id, failure))?;
        if entry_bytes > MAX_ENTRY_BYTES {
            let entry_size = entry_bytes as u64;
            return Err(Refusal::Region(Box::new(errorpb::Error {
                message: format!("a Raft entry of {entry_size} bytes is too large"),
                raft_entry_too_large: Some(errorpb::RaftEntryTooLarge { region_id, entry_size }),
                ..Default::default()
            })));
        }
        let wrote = !edits.is_empty();
        self.regions.get_mut(region_id).unmeasured_bytes += entry_bytes;
        self.apply(region_id, edits);
        Ok(Served { reply, wrote })
    }

    fn refuse(&mut self, region_id: u64, failure: Failure) -> Refusal {
        match failure {
            Failure::Key(error) => Refusal::Key(error),
            Failure::Fatal(what) => {
                let abort = format!("a real store would crash on {what}");
                eprintln!("tikv-sim: {abort}");
                self.crashes.insert(what);
                Refusal::Key(Box::new(KeyError { abort, ..Default::default() }))
            }
            Failure::Blocked(blocked) => {
                self.waiters.enqueue(blocked).map_or_else(Refusal::Key, Refusal::Wait)
            }
            Failure::MaxTsNotSynced => {
                // Syncing only now shows the error to a client after every change of leader.
                self.sync_max_ts(region_id);
                let max_timestamp_not_synced = Some(errorpb::MaxTimestampNotSynced {});
                let error = errorpb::Error { max_timestamp_not_synced, ..Default::default() };
                Refusal::Region(Box::new(error))
            }
        }
    }

    fn sync_max_ts(&mut self, region_id: u64) {
        if self.pd_reachable {
            let now = self.oracle.allocate(1);
            let region = self.regions.get_mut(region_id);
            region.max_ts_synced = true;
            let leader = region.leader;
            let store = self.store(leader);
            store.max_ts = store.max_ts.max(now);
        }
    }

    fn apply(&mut self, region_id: u64, edits: Vec<Edit>) {
        let mut added_records = false;
        for edit in edits {
            match &edit {
                Edit::Unlock { key, commit_ts } => self.waiters.release(key, *commit_ts),
                Edit::Unshare(key, _) => self.waiters.release(key, 0),
                Edit::Record(..) => added_records = true,
                Edit::Lock(..) | Edit::Forget(..) => {}
            }
            self.engine.apply(edit);
        }
        // Measuring walks the region, so it waits until half a region's worth has been written.
        let region = self.regions.get_mut(region_id);
        if added_records && region.unmeasured_bytes >= self.split_bytes / 2 {
            region.unmeasured_bytes = 0;
            for key in self.engine.split_keys(&region.span, self.split_bytes) {
                self.regions.split(&key);
            }
        }
    }

    /// Sets or withdraws a service's safe point, and returns the lowest of all with its service.
    pub fn hold(&mut self, service: &[u8], safe_point: u64, ttl: i64) -> Result<Lowest, String> {
        let now_secs = (self.oracle.now_ms() / 1000) as i64;
        let (service, hold) = self.safe_points.hold(service, safe_point, ttl, now_secs)?;
        Ok(Lowest { service, safe_point: hold.safe_point, ttl: hold.expires_at - now_secs })
    }

    /// Moves the safe point, drops what lies behind it, and returns where it is.
    pub fn collect(&mut self, safe_point: u64) -> Result<u64, String> {
        let safe_point = self.safe_points.advance(safe_point)?;
        self.engine.collect(safe_point);
        Ok(safe_point)
    }

    /// The stores that could lead, which is none without a majority.
    fn candidates(&self) -> Vec<u64> {
        let alive = (1..).zip(&self.stores).filter(|(_, store)| store.alive);
        let alive: Vec<_> = alive.map(|(id, _)| id).collect();
        if alive.len() * 2 > self.stores.len() { alive } else { Vec::new() }
    }

    /// Hands a region to the next live store in turn, and returns that store.
    pub fn move_leader(&mut self, region_id: u64) -> Option<u64> {
        let candidates = self.candidates();
        let region = self.regions.get_mut(region_id);
        let next = candidates.iter().find(|&&store| store > region.leader);
        region.leader = *next.or(candidates.first())?;
        region.electing = false;
        region.max_ts_synced = false;
        self.engine.lose_pessimistic_locks(&region.span);
        Some(region.leader)
    }

    /// Marks a store dead or alive. Regions that lose their leader by it wait for [`Self::elect`].
    pub fn set_alive(&mut self, store: u64, alive: bool) {
        self.store(store).alive = alive;
        let candidates = self.candidates();
        for id in self.regions.ids() {
            let region = self.regions.get_mut(id);
            region.electing |= !candidates.contains(&region.leader);
        }
    }

    pub fn elect(&mut self) {
        for id in self.regions.ids() {
            if self.regions.get(id).electing {
                self.move_leader(id);
            }
        }
    }
}
