//! The state of PD and all stores, changed one whole command at a time.
//!
//! Raft is not run, only its effects: a region is served by one leader, needs a majority of the
//! stores, and takes entries of bounded size. A new leader lacks what the old one kept in memory,
//! which is its pessimistic locks and its highest read timestamp.

mod elections;
mod oracle;
mod regions;
mod safe_points;
mod waiters;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv_proto::errorpb;
use rutile_tikv_proto::kvrpcpb::{Context, DiskFullOpt, KeyError};

use self::oracle::Oracle;
pub use self::oracle::{Clock, MAX_BATCH_TIMESTAMPS};
use self::regions::Regions;
pub use self::safe_points::COLLECTOR;
use self::safe_points::SafePoints;
use self::waiters::{Wait, Waiters};
use crate::config::Config;
use crate::mvcc::{self, Edit, Engine, Failure, Span, Txn};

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
    /// The last timestamp that it has had from PD itself.
    trusted_ts: u64,
}

pub struct Cluster {
    pub engine: Engine,
    pub regions: Regions,
    pub oracle: Oracle,
    pub safe_points: SafePoints,
    pub pd_leader: u64,
    pub pd_reachable: bool,
    pub disks_are_full: bool,
    pub skips_read_checks: bool,
    pub stores_are_foreign: bool,
    /// How often a store has asked PD whether a client's timestamp is real.
    pub timestamp_checks: u64,
    /// The kinds of request that would have crashed a real store.
    pub crashes: BTreeSet<&'static str>,
    stores: Vec<Store>,
    waiters: Waiters,
    split_bytes: usize,
    api_v2: bool,
    hibernate: bool,
    election_delay: Duration,
    /// No election is due before this.
    next_election: Option<Instant>,
}

impl Cluster {
    pub fn new(config: &Config) -> Self {
        Self {
            engine: Engine::default(),
            regions: Regions::new(config.stores),
            oracle: Oracle::new(config.clock.clone()),
            safe_points: SafePoints::new(config.pd_version),
            crashes: BTreeSet::new(),
            pd_leader: 1,
            pd_reachable: true,
            disks_are_full: false,
            skips_read_checks: false,
            stores_are_foreign: false,
            timestamp_checks: 0,
            stores: vec![Store { alive: true, max_ts: 0, trusted_ts: 0 }; config.stores as usize],
            waiters: Waiters::default(),
            split_bytes: config.region_split_bytes,
            api_v2: config.api_v2,
            hibernate: config.hibernate,
            election_delay: config.election_delay.min(elections::MAX_ELECTION_DELAY),
            next_election: None,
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
        if self.api_v2 {
            let abort = "Error(InvalidKeyMode { storage_api_version: V2 })".into();
            return Err(Refusal::Key(Box::new(KeyError { abort, ..Default::default() })));
        }
        let max_ts = self.store(store).max_ts;
        let region = match self.regions.route(store, context) {
            Ok(region) => region,
            Err(error) => {
                if error.not_leader.is_some() {
                    self.wake(context.region_id, store);
                }
                return Err(Refusal::Region(error));
            }
        };
        let region_id = region.id;
        let mut txn =
            Txn::new(&self.engine, &region.span, &region.bounds, max_ts, region.max_ts_synced);
        txn.skips_read_checks = self.skips_read_checks;
        let result = command(&mut txn);
        let Txn { max_ts, untrusted_ts, needs_space, edits, entry_bytes, .. } = txn;
        self.store(store).max_ts = max_ts;
        if untrusted_ts > self.store(store).trusted_ts {
            self.timestamp_checks += 1;
            self.store(store).trusted_ts = self.oracle.allocate(1);
        }
        let reply = result.map_err(|failure| self.refuse(region_id, failure))?;
        let is_let_through = context.disk_full_opt() == DiskFullOpt::AllowedOnAlmostFull;
        if self.disks_are_full && needs_space && !is_let_through {
            let reason = "propose failed: tikv disk full".to_owned();
            return Err(Refusal::Region(Box::new(errorpb::Error {
                message: reason.clone(),
                disk_full: Some(errorpb::DiskFull { store_id: vec![store], reason }),
                ..Default::default()
            })));
        }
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
                let first_key = self.regions.containing(&key).span.start.clone();
                self.regions.split(&key);
                self.balance(self.regions.containing(&first_key).id);
            }
        }
    }

    /// Removes every lock and version in `span`. The data is held once, so the first store that is
    /// asked removes it for all.
    pub fn destroy(&mut self, span: &Span) -> Result<(), String> {
        if span.start.is_empty() || span.end.is_empty() {
            let what = "the destruction of an open range";
            self.crashes.insert(what);
            return Err(format!("a real store would crash on {what}"));
        }
        self.engine.destroy(&Span::default().narrow(&span.start, &span.end));
        Ok(())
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
}
