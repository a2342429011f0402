//! The store on a TiKV cluster.
//!
//! TiKV's transactions keep the contract as they are: a record in the read set is locked or
//! validated at the commit, and a transaction that begins with locks is a pessimistic one. This
//! crate adds the namespace's prefix and deadlines, and lets worker threads block on the
//! asynchronous client.

mod callback_order;
pub mod gc;
mod reserve;

use std::cell::Cell;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::try_join_all;
use rutile_tikv::{Client, CommitOptions, Mutation, PessimisticTxn};
pub use rutile_tikv::{Config as ClientConfig, ReadCheck, Stats, Tls};
use tokio::runtime::Runtime;

use self::callback_order::CallbackOrder;
use rutile_kv::{
    Clock, CommitError, Concurrency, Error, Key, Record, Result, Snapshot, Store, Transaction,
    WriteBatch,
};

/// Keeps clear of TiDB's keys, which start with `m` and `t`, and of keyspaces, at `r` and `x`.
const PREFIX: &str = "Rutile/";
const CONNECT_TIME: Duration = Duration::from_secs(10);
/// How long closing waits for the clean-up of finished commits.
const DRAIN_TIME: Duration = Duration::from_secs(5);

/// TiKV answers a read below the safe point wrongly and without an error, so a snapshot is given up
/// long before it could get there.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(300);
/// Waiting for locks counts towards a transaction's age, and must leave it time to run.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(MAX_SNAPSHOT_AGE.as_secs() / 2);
/// A typical call to a cluster on the same network.
const ROUND_TRIP_MICROS: u64 = 250;
/// A pinned snapshot keeps the safe point back this long at a time, and renews that as it reads.
const PIN_LIFE: Duration = Duration::from_secs(1800);
const PIN_RENEWAL: Duration = Duration::from_secs(60);

pub type Counters = Box<dyn Fn() -> Stats + Send + Sync>;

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
    /// Used only if it is a manual clock. Otherwise the time is the cluster's.
    clock: Clock,
    read_check: ReadCheck,
    callback_order: CallbackOrder,
    runtime: Runtime,
}

/// The store's error for one of the client's.
pub fn store_error(error: rutile_tikv::Error) -> Error {
    match error {
        rutile_tikv::Error::Unavailable(_) => Error::Unavailable(error.to_string()),
        _ => Error::Failed(error.to_string()),
    }
}

impl Tikv {
    pub fn connect(options: Options, clock: Clock) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().thread_name("tikv").enable_all().build();
        let runtime = runtime.map_err(|error| Error::Failed(error.to_string()))?;
        let deadline = Instant::now() + options.timeout.min(CONNECT_TIME);
        let client =
            runtime.block_on(Client::connect(&options.client, deadline)).map_err(store_error)?;
        if clock.manual_ms().is_none() {
            // The first reading takes a moment, which no command should have to wait for.
            runtime.block_on(client.time(options.timeout)).map_err(store_error)?;
        }
        let prefix = format!("{PREFIX}{}/", options.namespace).into_bytes();
        Ok(Self {
            client,
            namespace: options.namespace,
            prefix,
            timeout: options.timeout,
            clock,
            read_check: ReadCheck::Adaptive,
            callback_order: CallbackOrder::default(),
            runtime,
        })
    }

    /// Has commits check their read sets in this way, and not choose for each record.
    pub fn with_read_check(mut self, read_check: ReadCheck) -> Self {
        self.read_check = read_check;
        self
    }

    /// Reads the client's counters. Unlike the store, it may be used and dropped in async tasks.
    pub fn counters(&self) -> Counters {
        let client = self.client.clone();
        Box::new(move || client.stats())
    }

    /// This front end's part in dropping old versions. Its methods are for async tasks.
    pub fn collector(&self) -> gc::Collector {
        gc::Collector::new(self.client.clone(), self.namespace.clone(), self.timeout)
    }

    fn key(&self, key: &[u8]) -> Bytes {
        [&self.prefix, key].concat().into()
    }

    fn open(&self, locks: &[Key], lock_wait: Duration, timeout: Duration) -> Result<View<'_>> {
        let valid_at = (Instant::now(), SystemTime::now());
        let (snapshot, locks) = if locks.is_empty() {
            let deadline = valid_at.0 + timeout;
            (
                self.client.snapshot(
                    self.runtime.block_on(self.client.timestamp(deadline)).map_err(store_error)?,
                ),
                None,
            )
        } else {
            let deadline = valid_at.0 + lock_wait.min(MAX_LOCK_WAIT);
            let keys = locks.iter().map(|key| self.key(key)).collect();
            let locks =
                self.runtime.block_on(self.client.lock(keys, deadline)).map_err(store_error)?;
            (locks.snapshot(), Some(locks))
        };
        let now_ms = match self.clock.manual_ms() {
            Some(now_ms) => now_ms,
            None => {
                let time = self.runtime.block_on(self.client.time(timeout));
                time.map_err(store_error)?.as_millis() as u64
            }
        };
        Ok(View {
            store: self,
            snapshot,
            locks,
            timeout,
            valid_at: valid_at.into(),
            is_pinned: false,
            may_use_reserve: false,
            now_ms,
        })
    }
}

impl Store for Tikv {
    fn concurrency(&self) -> Concurrency {
        Concurrency { eager_readers: 4, eager_writers: 4, max_writers: 32, group_micros: 4000 }
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn snapshot_within(&self, timeout: Duration) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(self.open(&[], Duration::ZERO, timeout)?))
    }

    fn pinned_snapshot(&self) -> Result<Box<dyn Snapshot + '_>> {
        let pinned =
            Pinned(View { is_pinned: true, ..self.open(&[], Duration::ZERO, self.timeout)? });
        pinned.0.pin(PIN_LIFE, self.timeout)?;
        Ok(Box::new(pinned))
    }

    fn begin_within(
        &self,
        locks: &[Key],
        lock_wait: Duration,
        timeout: Duration,
    ) -> Result<Box<dyn Transaction + '_>> {
        Ok(Box::new(self.open(locks, lock_wait, timeout)?))
    }

    fn region_of(&self, key: &[u8]) -> Option<u64> {
        self.client.cached_region(&self.key(key))
    }

    /// The oldest snapshot is the one at the safe point, whoever moves that.
    fn are_in_oldest_snapshot(&self, keys: &[Key]) -> Result<Vec<bool>> {
        let deadline = Instant::now() + self.timeout;
        let keys: Vec<Bytes> = keys.iter().map(|key| self.key(key)).collect();
        let values = self.runtime.block_on(async {
            match self.client.safe_point(deadline).await? {
                0 => Ok(vec![None; keys.len()]),
                safe_point => self.client.snapshot(safe_point).batch_get(&keys, deadline).await,
            }
        });
        Ok(values.map_err(store_error)?.iter().map(Option::is_some).collect())
    }

    fn purge(&self, start: &[u8], end: &[u8]) -> Result<()> {
        let (range, deadline) = (self.key(start)..self.key(end), Instant::now() + self.timeout);
        self.runtime.block_on(self.client.destroy_range(range, deadline)).map_err(store_error)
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
    timeout: Duration,
    /// When it was last known to be above the safe point.
    valid_at: Cell<(Instant, SystemTime)>,
    is_pinned: bool,
    /// Whether it may commit on nearly full stores, whatever it writes.
    may_use_reserve: bool,
    now_ms: u64,
}

impl View<'_> {
    fn read<T, F>(&self, read: impl FnOnce(Instant) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, rutile_tikv::Error>>,
    {
        let value = self
            .store
            .runtime
            .block_on(read(Instant::now() + self.timeout))
            .map_err(store_error)?;
        self.check_age().map(|()| value)
    }

    /// The monotonic clock stands still while a machine is suspended, and the other can be set back.
    fn check_age(&self) -> Result<()> {
        let (monotonic, wall) = self.valid_at.get();
        let age = monotonic.elapsed().max(wall.elapsed().unwrap_or_default());
        if self.is_pinned && age > PIN_RENEWAL {
            return self.pin(PIN_LIFE, self.timeout);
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
    fn pin(&self, life: Duration, timeout: Duration) -> Result<()> {
        let (Tikv { client, runtime, .. }, now) = (self.store, (Instant::now(), SystemTime::now()));
        match runtime
            .block_on(client.pin(self.snapshot.timestamp(), life, now.0 + timeout))
            .map_err(store_error)?
        {
            true => self.valid_at.set(now),
            false => Err(Error::Failed("the cluster has dropped the snapshot's versions".into()))?,
        }
        Ok(())
    }
}

/// A pinned view, which lets the safe point go when it is dropped.
struct Pinned<'a>(View<'a>);

impl Snapshot for Pinned<'_> {
    fn now_ms(&self) -> u64 {
        self.0.now_ms
    }

    fn timestamp(&self) -> Option<u64> {
        self.0.timestamp()
    }

    fn round_trip_micros(&self) -> u64 {
        ROUND_TRIP_MICROS
    }

    fn is_partitioned(&self) -> bool {
        true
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

    fn scan_many(&self, ranges: &[(Key, Key)], limit: usize) -> Result<Vec<Vec<Record>>> {
        self.0.scan_many(ranges, limit)
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // If this fails, the pin expires by itself.
        let _ = self.0.pin(Duration::ZERO, self.0.timeout.min(DRAIN_TIME));
    }
}

impl Snapshot for View<'_> {
    fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn timestamp(&self) -> Option<u64> {
        Some(self.snapshot.timestamp())
    }

    fn round_trip_micros(&self) -> u64 {
        ROUND_TRIP_MICROS
    }

    fn is_partitioned(&self) -> bool {
        true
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
    fn commit(self: Box<Self>, mut batch: WriteBatch) -> std::result::Result<(), CommitError> {
        batch.check_sizes()?;
        self.check_age()?;
        let store = self.store;
        let callback = batch.on_durable.take().map(|then| {
            (store.callback_order.join(batch.conflict_keys().cloned().collect()), then)
        });
        let bytes: usize =
            batch.writes.iter().map(|(_, value)| value.as_ref().map_or(0, Bytes::len)).sum();
        let options = CommitOptions {
            may_use_reserve: self.may_use_reserve || reserve::makes_room(&batch),
            read_check: if batch.locks_read_set { ReadCheck::Lock } else { store.read_check },
        };
        let writes = batch.writes.into_iter().map(|(key, value)| match value {
            Some(value) => Mutation::Put(store.key(&key), value),
            None => Mutation::Delete(store.key(&key)),
        });
        let mutations: Vec<_> =
            writes.chain(batch.read_set.iter().map(|key| Mutation::Lock(store.key(key)))).collect();
        // The whole timeout, whatever the reads had, since giving up early can leave the outcome
        // unknown. A large commit gets a millisecond more for each record and each kibibyte.
        let allowance = Duration::from_millis((mutations.len() + bytes / 1024) as u64);
        let deadline = Instant::now() + store.timeout + allowance.min(MAX_SNAPSHOT_AGE / 2);
        let outcome = match self.locks {
            Some(locks) => store.runtime.block_on(locks.commit_with(mutations, options, deadline)),
            None => store.runtime.block_on(store.client.commit_with(
                self.snapshot.timestamp(),
                mutations,
                options,
                deadline,
            )),
        };
        outcome.map_err(|error| match error {
            rutile_tikv::CommitError::Conflict { .. } => CommitError::Conflict,
            rutile_tikv::CommitError::NotApplied(error) => CommitError::Refused(store_error(error)),
            rutile_tikv::CommitError::Unknown(error) => CommitError::Unknown(error.to_string()),
        })?;
        if let Some((place, then)) = callback {
            place.call_in_turn(then);
        }
        Ok(())
    }
}
