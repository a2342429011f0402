//! PD's record of how far garbage collection may go.
//!
//! Services hold collection back with safe points that expire. The collector announces its target
//! as the service `gc_worker` and learns the lowest of them all. PD 8.5 trusts it from there; later
//! versions refuse a safe point beyond that answer, and so does this one.
//!
//! PD 9 keeps that answer as the transaction safe point, and calls the services' holds barriers.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::config::PdVersion;

pub const COLLECTOR: Bytes = Bytes::from_static(b"gc_worker");

#[derive(Clone, Copy)]
pub struct Hold {
    pub safe_point: u64,
    /// Unix seconds.
    pub expires_at: i64,
}

pub struct SafePoints {
    pub version: PdVersion,
    /// Always includes the collector's, which never expires.
    holds: BTreeMap<Bytes, Hold>,
    /// The highest safe point that the collector has been allowed.
    granted: u64,
    current: u64,
}

impl SafePoints {
    pub fn new(version: PdVersion) -> Self {
        let holds = [(COLLECTOR, Hold { safe_point: 0, expires_at: i64::MAX })].into();
        Self { version, holds, granted: 0, current: 0 }
    }

    pub fn current(&self) -> u64 {
        self.current
    }

    pub fn granted(&self) -> u64 {
        self.granted
    }

    /// Moves the safe point, never backwards, and returns where it is.
    pub fn advance(&mut self, safe_point: u64) -> Result<u64, String> {
        if safe_point > self.granted {
            let granted = self.granted;
            return Err(format!("GC safe point {safe_point} exceeds txn safe point {granted}"));
        }
        self.current = self.current.max(safe_point);
        Ok(self.current)
    }

    /// Sets or withdraws a service's hold, and returns the lowest. A hold below the lowest comes
    /// too late and is ignored, which the caller can only tell from the answer.
    pub fn hold(
        &mut self,
        service: &[u8],
        safe_point: u64,
        ttl_secs: i64,
        now_secs: i64,
    ) -> Result<(Bytes, Hold), String> {
        let expires_at = now_secs.saturating_add(ttl_secs);
        let is_collector = COLLECTOR == service;
        if service.is_empty() {
            return Err("a service safe point needs a service id".into());
        }
        if is_collector && expires_at != i64::MAX {
            return Err("the safe point of gc_worker must never expire".into());
        }
        if is_collector && self.version == PdVersion::V9 && safe_point < self.granted {
            return Err("trying to update txn safe point to a smaller value".into());
        }
        self.holds.retain(|_, hold| hold.expires_at >= now_secs);
        if ttl_secs <= 0 {
            self.holds.remove(service);
        } else if safe_point >= self.lowest().1.safe_point {
            self.holds.insert(Bytes::copy_from_slice(service), Hold { safe_point, expires_at });
        }
        let lowest = self.lowest();
        if is_collector {
            self.granted = self.granted.max(lowest.1.safe_point);
            if self.version == PdVersion::V9 {
                // The collector's own point no longer runs ahead of the services'.
                self.holds.insert(COLLECTOR, Hold { safe_point: self.granted, expires_at });
            }
        }
        Ok(lowest)
    }

    fn lowest(&self) -> (Bytes, Hold) {
        let lowest = self.holds.iter().min_by_key(|(_, hold)| hold.safe_point);
        let (service, hold) = lowest.expect("the collector's hold is never removed");
        (service.clone(), *hold)
    }
}
