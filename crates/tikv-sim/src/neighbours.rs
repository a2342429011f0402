//! Controls that do what other programs on the cluster would, such as TiDB or a backup.

use bytes::Bytes;

use crate::cluster::COLLECTOR;
use crate::controls::Controls;
use crate::mvcc::{Edit, Intent, Kind, Lock, Record};

/// As long as TiDB's locks live without a heartbeat.
const LOCK_TTL_MS: u64 = 20_000;

/// What a [`PlantedLock`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    /// A prewritten value.
    Put,
    Pessimistic,
    /// One holder of a shared lock, as TiKV has from 8.5.6 on, after its prewrite.
    Shared,
    /// The same before its prewrite.
    SharedPessimistic,
    /// A prewritten value that is reported with this number as its type.
    Unknown(i32),
}

/// A lock of another program's transaction.
#[derive(Clone, Copy, Debug)]
pub struct PlantedLock<'a> {
    pub kind: LockKind,
    pub key: &'a [u8],
    pub primary: &'a [u8],
    pub start_ts: u64,
}

impl Controls {
    /// Commits a value as the primary of the transaction that began at `start_ts`.
    pub fn plant_commit(&self, key: impl AsRef<[u8]>, start_ts: u64) {
        let kind = Kind::Put("planted".into());
        let record = Record { kind, start_ts, commit_ts: start_ts + 1, covers_rollback: false };
        let key = Bytes::copy_from_slice(key.as_ref());
        self.world.cluster.lock().engine.apply(Edit::Record(key, record));
    }

    /// Adds a lock. The key must be free, or else have a shared lock that this one joins.
    pub fn plant_lock(&self, PlantedLock { kind, key, primary, start_ts }: PlantedLock) {
        let lock = Lock {
            intent: match kind {
                LockKind::Put | LockKind::Unknown(_) => Intent::Put("planted".into()),
                LockKind::Shared => Intent::Lock,
                LockKind::Pessimistic | LockKind::SharedPessimistic => Intent::Pessimistic,
            },
            primary: Bytes::copy_from_slice(primary),
            start_ts,
            ttl_ms: LOCK_TTL_MS,
            for_update_ts: start_ts,
            is_shared: matches!(kind, LockKind::Shared | LockKind::SharedPessimistic),
            reported_type: if let LockKind::Unknown(number) = kind { Some(number) } else { None },
            ..Default::default()
        };
        self.world.cluster.lock().engine.apply(Edit::Lock(Bytes::copy_from_slice(key), lock));
    }

    /// Removes a lock that is not shared, as its owner would.
    pub fn remove_lock(&self, key: impl AsRef<[u8]>) {
        let key = Bytes::copy_from_slice(key.as_ref());
        self.world.cluster.lock().engine.apply(Edit::Unlock { key, commit_ts: 0 });
    }

    /// Stores a key as a client of the raw API does.
    pub fn plant_raw_key(&self, key: impl AsRef<[u8]>) {
        self.world.cluster.lock().engine.put_raw(Bytes::copy_from_slice(key.as_ref()));
    }

    /// Makes a region begin at a raw key, so that the bound is no encoded key.
    pub fn split_at_raw_key(&self, key: impl AsRef<[u8]>) {
        self.world.cluster.lock().regions.split_stored(Bytes::copy_from_slice(key.as_ref()));
    }

    /// Sets a service's safe point for `seconds`, or with zero withdraws it.
    pub fn hold_safe_point(&self, service: &str, safe_point: u64, seconds: i64) {
        let held = self.world.cluster.lock().hold(service.as_bytes(), safe_point, seconds);
        held.expect("PD takes the service's safe point");
    }

    /// Begins a round of collection as TiDB does, and returns how far the services let it go.
    pub fn propose_safe_point(&self, target: u64) -> u64 {
        let lowest = self.world.cluster.lock().hold(&COLLECTOR, target, i64::MAX);
        lowest.expect("PD takes the collector's target").safe_point.min(target)
    }

    /// Runs a round of collection, without resolving any lock.
    pub fn collect_garbage(&self, target: u64) {
        let allowed = self.propose_safe_point(target);
        self.world.cluster.lock().collect(allowed).expect("PD has just allowed this safe point");
    }
}
