//! The store on a TiKV cluster.
//!
//! TiKV's transactions keep the contract as they are: a guard is a lock mutation, and holding
//! records is a pessimistic transaction. This module adds the namespace's prefix and deadlines, and
//! lets the executor's threads block on the asynchronous client.

pub mod gc;

use std::cell::Cell;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::try_join_all;
use rutile_tikv::{Client, Mutation, PessimisticTxn, timestamp};
pub use rutile_tikv::{Config as ClientConfig, Tls};
use tokio::runtime::Runtime;

use crate::{Batch, Clock, CommitError, Error, Key, Record, Result, Snapshot, Store, Transaction};

/// Keeps clear of TiDB's keys, which start with `m` and `t`, and of keyspaces, at `r` and `x`.
const PREFIX: &str = "Rutile/";
const CONNECT_TIME: Duration = Duration::from_secs(10);
/// How long closing waits for the clean-up of finished commits.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// TiKV answers a read below the safe point wrongly and without an error, so a snapshot is given up
/// long before it could get there.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(300);
/// A lasting snapshot keeps the safe point back this long at a time, and renews that as it reads.
const PIN_LIFE: Duration = Duration::from_secs(1800);
const PIN_RENEWAL: Duration = Duration::from_secs(60);

pub struct Options {
    pub client: ClientConfig,
    /// Must not be empty or contain `/`.
    pub namespace: String,
    /// How long one operation waits for the cluster.
    pub timeout: Duration,
}

/// Its methods block, so they are not for async tasks.
pub struct Tikv {
    client: Client,
    namespace: String,
    prefix: Vec<u8>,
    timeout: Duration,
    /// Only a manual one is used. Otherwise the time is PD's, on which all front ends agree.
    clock: Clock,
    runtime: Runtime,
}

impl From<rutile_tikv::Error> for Error {
    fn from(error: rutile_tikv::Error) -> Self {
        match error {
            rutile_tikv::Error::Unavailable(_) => Self::Unavailable(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl Tikv {
    pub fn connect(options: Options, clock: Clock) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().thread_name("tikv").enable_all().build();
        let runtime = runtime.map_err(|error| Error::Failed(error.to_string()))?;
        let deadline = Instant::now() + options.timeout.min(CONNECT_TIME);
        let client = runtime.block_on(Client::connect(&options.client, deadline))?;
        let prefix = format!("{PREFIX}{}/", options.namespace).into_bytes();
        Ok(Self {
            client,
            namespace: options.namespace,
            prefix,
            timeout: options.timeout,
            clock,
            runtime,
        })
    }

    /// This front end's part in dropping old versions. Its methods are for async tasks.
    pub fn collector(&self) -> gc::Collector {
        gc::Collector::new(self.client.clone(), self.namespace.clone(), self.timeout)
    }

    fn key(&self, key: &[u8]) -> Bytes {
        [&self.prefix, key].concat().into()
    }

    fn open(&self, hold: &[Key], patience: Duration) -> Result<View<'_>> {
        let born = (Instant::now(), SystemTime::now());
        let deadline = born.0 + patience;
        let (snapshot, locks) = if hold.is_empty() {
            (self.client.snapshot(self.runtime.block_on(self.client.timestamp(deadline))?), None)
        } else {
            let keys = hold.iter().map(|key| self.key(key)).collect();
            let locks = self.runtime.block_on(self.client.lock(keys, deadline))?;
            (locks.snapshot(), Some(locks))
        };
        let now_ms = self.clock.manual_ms().unwrap_or(timestamp::physical_ms(snapshot.timestamp()));
        Ok(View {
            store: self,
            snapshot,
            locks,
            patience,
            born: born.into(),
            is_pinned: false,
            now_ms,
        })
    }
}

impl Store for Tikv {
    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn snapshot_within(&self, patience: Duration) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(self.open(&[], patience)?))
    }

    fn lasting_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        let lasting = Lasting(View { is_pinned: true, ..self.open(&[], self.timeout)? });
        lasting.0.pin(PIN_LIFE, self.timeout)?;
        Ok(Box::new(lasting))
    }

    fn begin_within(&self, hold: &[Key], patience: Duration) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(self.open(hold, patience)?))
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl Drop for Tikv {
    fn drop(&mut self) {
        let deadline = Instant::now() + self.timeout.min(DRAIN_TIME);
        if let Err(error) = self.runtime.block_on(self.client.drain(deadline)) {
            tracing::warn!("leaving locks for others to clear: {error}");
        }
    }
}

struct View<'a> {
    store: &'a Tikv,
    snapshot: rutile_tikv::Snapshot,
    locks: Option<PessimisticTxn>,
    patience: Duration,
    /// When it was last known to be above the safe point.
    born: Cell<(Instant, SystemTime)>,
    is_pinned: bool,
    now_ms: u64,
}

impl View<'_> {
    fn read<T, F>(&self, read: impl FnOnce(Instant) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, rutile_tikv::Error>>,
    {
        let value = self.store.runtime.block_on(read(Instant::now() + self.patience))?;
        self.check_age().map(|()| value)
    }

    /// The monotonic clock stands still while a machine is suspended, and the other can be set back.
    fn check_age(&self) -> Result<()> {
        let (monotonic, wall) = self.born.get();
        let age = monotonic.elapsed().max(wall.elapsed().unwrap_or_default());
        if self.is_pinned && age > PIN_RENEWAL {
            return self.pin(PIN_LIFE, self.patience);
        }
        if age <= MAX_SNAPSHOT_AGE {
            return Ok(());
        }
        Err(Error::Failed(format!(
            "the transaction has run for over {} s",
            MAX_SNAPSHOT_AGE.as_secs()
        )))
    }

    /// Keeps the safe point from passing the snapshot, and fails if it is too late for that.
    fn pin(&self, life: Duration, patience: Duration) -> Result<()> {
        let (Tikv { client, runtime, .. }, now) = (self.store, (Instant::now(), SystemTime::now()));
        match runtime.block_on(client.pin(self.snapshot.timestamp(), life, now.0 + patience))? {
            true => self.born.set(now),
            false => Err(Error::Failed("the cluster has dropped the snapshot's versions".into()))?,
        }
        Ok(())
    }
}

/// A pinned view, which lets the safe point go when it is dropped.
struct Lasting<'a>(View<'a>);

impl Snapshot for Lasting<'_> {
    fn now_ms(&self) -> u64 {
        self.0.now_ms
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.0.get(key)
    }

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        self.0.get_many(keys)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        self.0.scan(start, end, limit)
    }
}

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        // A pin that cannot be taken back runs out.
        let _ = self.0.pin(Duration::ZERO, self.0.patience.min(DRAIN_TIME));
    }
}

impl Snapshot for View<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.read(|deadline| self.snapshot.get(self.store.key(key), deadline))
    }

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        let keys: Vec<Bytes> = keys.iter().map(|key| self.store.key(key)).collect();
        self.read(|deadline| self.snapshot.batch_get(&keys, deadline))
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Record>> {
        Ok(self.scan_many(&[(start.into(), end.into())], limit)?.pop().unwrap_or_default())
    }

    fn scan_many(&self, ranges: &[(Key, Key)], limit: usize) -> Result<Vec<Vec<Record>>> {
        let pages = self.read(|deadline| {
            try_join_all(ranges.iter().map(move |(start, end)| {
                self.snapshot.scan(self.store.key(start)..self.store.key(end), limit, deadline)
            }))
        })?;
        let record = |(key, value): (Bytes, Bytes)| match key.strip_prefix(&self.store.prefix[..]) {
            Some(key) => Ok((Key::from_slice(key), value)),
            None => Err(Error::Failed("TiKV returned a key from outside the range".into())),
        };
        pages.into_iter().map(|pairs| pairs.into_iter().map(record).collect()).collect()
    }
}

impl Transaction for View<'_> {
    fn commit(self: Box<Self>, batch: Batch) -> std::result::Result<(), CommitError> {
        batch.check_sizes()?;
        self.check_age()?;
        let store = self.store;
        let bytes: usize =
            batch.writes.iter().map(|(_, value)| value.as_ref().map_or(0, Bytes::len)).sum();
        let writes = batch.writes.into_iter().map(|(key, value)| match value {
            Some(value) => Mutation::Put(store.key(&key), value),
            None => Mutation::Delete(store.key(&key)),
        });
        let mutations: Vec<_> =
            writes.chain(batch.guards.iter().map(|key| Mutation::Lock(store.key(key)))).collect();
        // The whole timeout, whatever the reads had, since giving up early can leave the outcome
        // unknown. A large commit gets a millisecond more for each record and each kibibyte.
        let allowance = Duration::from_millis((mutations.len() + bytes / 1024) as u64);
        let deadline = Instant::now() + store.timeout + allowance.min(MAX_SNAPSHOT_AGE / 2);
        let outcome = match self.locks {
            Some(locks) => store.runtime.block_on(locks.commit(mutations, deadline)),
            None => store.runtime.block_on(store.client.commit(
                self.snapshot.timestamp(),
                mutations,
                deadline,
            )),
        };
        outcome.map(drop).map_err(|error| match error {
            rutile_tikv::CommitError::Conflict { .. } => CommitError::Conflict,
            rutile_tikv::CommitError::NotApplied(error) => CommitError::Refused(error.into()),
            rutile_tikv::CommitError::Unknown(error) => CommitError::Unknown(error.to_string()),
        })
    }
}
