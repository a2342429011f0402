//! The public face of the crate.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::{CommitError, Result};
use crate::txn::{self, Cluster};
use crate::{
    CommitOptions, Config, Mutation, PessimisticTxn, Round, SafePoints, Snapshot, Stats, Timestamp,
};

/// A connection to a cluster. Clones share it, and are cheap.
#[derive(Clone)]
pub struct Client {
    cluster: Arc<Cluster>,
}

impl Client {
    /// Finds PD's leader, trying until the deadline.
    ///
    /// Background work runs on the Tokio runtime of this call, which must keep running between
    /// calls: a runtime that only turns inside `block_on` would let locks expire.
    pub async fn connect(config: &Config, deadline: Instant) -> Result<Self> {
        Ok(Self { cluster: Arc::new(Cluster::connect(config, deadline).await?) })
    }

    /// A new timestamp, at which every commit acknowledged before this call is visible.
    pub async fn timestamp(&self, deadline: Instant) -> Result<Timestamp> {
        self.cluster.oracle.fresh(deadline).await
    }

    /// The time since the Unix epoch, as PD's leader has it. Unlike a timestamp's, it moves evenly,
    /// also when PD changes its leader, and it owes nothing to how this machine's clock is set.
    ///
    /// Call it just after taking a timestamp. It then answers at once, unless it has to watch PD's
    /// clock: for a tenth of a second the first time, or until that clock runs if it stands still
    /// then, and for a fifth of a second after a jump. `timeout` bounds each call to PD.
    pub async fn time(&self, timeout: Duration) -> Result<Duration> {
        self.cluster.oracle.time(timeout).await
    }

    /// The id of the region that `key` was last known to be in. It asks nobody.
    pub fn cached_region(&self, key: &[u8]) -> Option<u64> {
        self.cluster.router.cached_region(key)
    }

    /// The data as of `timestamp`, which must not lie in PD's future.
    ///
    /// TiKV does not refuse reads below the [safe point](Self::safe_point); it just may have lost
    /// the versions. A caller that holds a snapshot for long checks that after reading.
    pub fn snapshot(&self, timestamp: Timestamp) -> Snapshot {
        Snapshot::new(self.cluster.clone(), timestamp)
    }

    /// Applies all the mutations or none, and returns the timestamp from which they are visible.
    /// It is a conflict if one of their keys was written or locked after `start_ts`.
    ///
    /// `start_ts` names the transaction, so it must come from [`timestamp`](Self::timestamp) and
    /// serve one commit only. Of several writes to a key the last counts. With no mutations the
    /// result is `start_ts`.
    ///
    /// Once begun, the commit runs to its end even if this future is dropped. The last quarter of
    /// the time, or five seconds if that is less, is kept for learning what became of it.
    pub async fn commit(
        &self,
        start_ts: Timestamp,
        mutations: Vec<Mutation>,
        deadline: Instant,
    ) -> Result<Timestamp, CommitError> {
        self.commit_with(start_ts, mutations, CommitOptions::default(), deadline).await
    }

    /// The same with options.
    pub async fn commit_with(
        &self,
        start_ts: Timestamp,
        mutations: Vec<Mutation>,
        options: CommitOptions,
        deadline: Instant,
    ) -> Result<Timestamp, CommitError> {
        txn::commit_optimistic(&self.cluster, start_ts, mutations, options, deadline).await
    }

    /// Waits its turn for each of `keys`, and begins a transaction that holds them.
    pub async fn lock(&self, keys: Vec<Bytes>, deadline: Instant) -> Result<PessimisticTxn> {
        PessimisticTxn::begin(self.cluster.clone(), keys, deadline).await
    }

    /// Asks PD to let collection go up to `target`. From then on it is too late for anyone to
    /// [hold](Self::hold) what PD has granted, but nothing is dropped until the round is finished.
    ///
    /// The round ends by force the transactions that began before that point, whoever runs them.
    pub async fn begin_round(&self, target: Timestamp, deadline: Instant) -> Result<Round> {
        Round::begin(self.cluster.clone(), target, deadline).await
    }

    /// Removes every version of the keys in `range` from every store, at once and outside any
    /// transaction. Snapshots lose them too, so the range must be one that nothing at or after the
    /// safe point reads, and that is never written again. After a failure, call it again.
    pub async fn destroy_range(&self, range: Range<Bytes>, deadline: Instant) -> Result<()> {
        self.cluster.router.destroy(range, deadline).await
    }

    /// Up to eight leading bytes of some key in the cluster that does not start with `prefix`,
    /// which may be eight bytes long at most. Raw keys count, and so do keys that are only locked
    /// and deleted keys whose versions remain.
    pub async fn foreign_key(&self, prefix: &[u8], deadline: Instant) -> Result<Option<Bytes>> {
        self.cluster.foreign_key(prefix, deadline).await
    }

    /// Keeps any collector from passing `timestamp` for `life`, in the name of `service`, or with
    /// zero withdraws that name's hold. Returns false if it is too late to hold the timestamp.
    pub async fn hold(
        &self,
        service: &str,
        timestamp: Timestamp,
        life: Duration,
        deadline: Instant,
    ) -> Result<bool> {
        match life.as_secs().try_into().unwrap_or(i64::MAX) {
            0 => self.cluster.pd.release(service, deadline).await.map(|()| true),
            seconds => self.cluster.pd.hold(service, timestamp, seconds, deadline).await,
        }
    }

    /// [Holds](Self::hold) a snapshot's timestamp, under a name of its own.
    pub async fn pin(
        &self,
        timestamp: Timestamp,
        life: Duration,
        deadline: Instant,
    ) -> Result<bool> {
        // No other snapshot has the same timestamp.
        self.hold(&format!("rutile-snapshot-{timestamp}"), timestamp, life, deadline).await
    }

    /// The oldest timestamp that is still safe to read at.
    pub async fn safe_point(&self, deadline: Instant) -> Result<Timestamp> {
        Ok(self.safe_points(deadline).await?.published)
    }

    /// How far collection has come, whoever does it.
    pub async fn safe_points(&self, deadline: Instant) -> Result<SafePoints> {
        self.cluster.pd.safe_points(deadline).await
    }

    /// Waits until no commit or cleanup is running. Exiting without this loses nothing, but leaves
    /// locks that delay others for a few seconds.
    pub async fn drain(&self, deadline: Instant) -> Result<()> {
        self.cluster.tasks.drain(deadline).await
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        self.cluster.counters.read()
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Client").finish_non_exhaustive()
    }
}
