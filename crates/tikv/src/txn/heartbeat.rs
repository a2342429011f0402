//! The lifetime of locks.
//!
//! A lock's TTL counts from its transaction's start, so it is set to the transaction's age plus a
//! margin. Only the primary's is renewed: the others' matter only while the primary is missing.
//! However large a transaction is, its locks outlive its client by at most that margin.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rutile_tikv_proto::kvrpcpb::TxnHeartBeatRequest;

use super::Cluster;
use crate::Timestamp;

const LOCK_MARGIN_MS: u64 = 3000;

/// Lets a lock survive one lost heartbeat.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

impl Cluster {
    pub(super) fn lock_ttl_ms(&self, start_ts: Timestamp) -> u64 {
        self.oracle.age_ms(start_ts) + LOCK_MARGIN_MS
    }

    /// Renews the primary's lock until dropped. Failures are ignored: the lock may not be written
    /// yet, and the commit finds out by itself if it has expired.
    pub(super) async fn keep_alive(&self, primary: &Bytes, start_ts: Timestamp) -> Infallible {
        let mut due = Instant::now() + HEARTBEAT_INTERVAL;
        loop {
            tokio::time::sleep_until(due.into()).await;
            due = Instant::now() + HEARTBEAT_INTERVAL;
            let request = TxnHeartBeatRequest {
                context: None,
                primary_lock: primary.clone(),
                start_version: start_ts,
                advise_lock_ttl: self.lock_ttl_ms(start_ts),
            };
            if let Err(error) = self.router.call(primary, &request, due).await {
                tracing::debug!(start_ts, %error, "a heartbeat failed");
            }
        }
    }
}
