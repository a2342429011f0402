//! Stores with a fault planted in them, to show that tests notice and that guards hold.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use rutile_data::Layout;
use rutile_kv::{CommitError, Key, Record, Snapshot, Store, Transaction, WriteBatch};
use rutiledb::{Clock, Config, Server};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    /// A key that a transaction only read may have changed by the time it commits.
    NoReadLocks,
    /// So may a database that it has counted or scanned.
    Phantoms,
    /// A commit is acknowledged, and applied a little later.
    ReplyBeforeCommit,
    /// Now and then a commit's reply is lost, and it is taken to have failed.
    BlindRetry,
    /// Readers go on using a catalog for a few reads after it has changed.
    StaleCatalog,
    /// Looking up a key whose name ends in `poison` panics.
    Panic,
    /// Outside transactions, reading a key whose name ends in `0:cold` has to pass the [`Gate`].
    SlowDisk,
    /// The commit of a key whose name ends in `stalled` has to pass the [`Gate`].
    StalledSync,
}

const STALE_READS: usize = 3;

#[derive(Default)]
pub struct Gate {
    pub lock: Mutex<()>,
    pub was_reached: AtomicBool,
    /// The name of the thread whose commit has last reached it.
    pub thread: Mutex<Option<String>>,
}

pub fn start(bug: Bug, options: &[&str]) -> Result<Server> {
    start_gated(bug, Arc::default(), options)
}

pub fn start_gated(bug: Bug, gate: Arc<Gate>, options: &[&str]) -> Result<Server> {
    let config = Config::from_args([&["--port", "0"], &super::with_workers(options)[..]].concat())?;
    Server::start_through(config, Clock::system(), |store| {
        Arc::new(Planted { store, bug, gate, unapplied: Arc::default(), catalog: Mutex::default() })
    })
}

struct Planted {
    store: Arc<dyn Store>,
    bug: Bug,
    gate: Arc<Gate>,
    /// Commits that have been acknowledged and not applied. Each worker can have one.
    unapplied: Arc<AtomicUsize>,
    /// The catalog that readers get, and how often they have got it since it went stale.
    catalog: Mutex<(Option<Bytes>, usize)>,
}

impl Store for Planted {
    fn timeout(&self) -> Duration {
        self.store.timeout()
    }

    fn snapshot_within(&self, timeout: Duration) -> rutile_kv::Result<Box<dyn Snapshot + '_>> {
        let inner = self.store.snapshot_within(timeout)?;
        let is_planted = matches!(self.bug, Bug::SlowDisk | Bug::StaleCatalog);
        Ok(if is_planted { Box::new(Reader { inner, planted: self }) } else { inner })
    }

    fn cached_snapshot(&self) -> Option<Box<dyn Snapshot + '_>> {
        let inner = self.store.cached_snapshot().filter(|_| self.bug != Bug::StaleCatalog)?;
        Some(if self.bug == Bug::SlowDisk { Box::new(LackingColdKeys(inner)) } else { inner })
    }

    fn has_outgrown_cache(&self) -> bool {
        self.store.has_outgrown_cache()
    }

    fn begin_within(
        &self,
        locks: &[Key],
        lock_wait: Duration,
        timeout: Duration,
    ) -> rutile_kv::Result<Box<dyn Transaction + '_>> {
        // Writers do wait, so that the only fault is what readers see.
        while self.unapplied.load(Ordering::SeqCst) > 0 {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(Box::new(Writer {
            planted: self,
            inner: self.store.begin_within(locks, lock_wait, timeout)?,
        }))
    }

    fn when_durable(&self, then: Box<dyn FnOnce() + Send>) {
        self.store.when_durable(then);
    }

    fn concurrency(&self) -> rutile_kv::Concurrency {
        self.store.concurrency()
    }
}

struct Writer<'a> {
    planted: &'a Planted,
    inner: Box<dyn Transaction + 'a>,
}

impl Snapshot for Writer<'_> {
    fn round_trip_micros(&self) -> u64 {
        self.inner.round_trip_micros()
    }

    fn now_ms(&self) -> u64 {
        self.inner.now_ms()
    }

    fn get(&self, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        assert!(self.planted.bug != Bug::Panic || !key.ends_with(b"poison"), "a planted panic");
        self.inner.get(key)
    }

    fn get_many(&self, keys: &[Key]) -> rutile_kv::Result<Vec<Option<Bytes>>> {
        self.inner.get_many(keys)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_kv::Result<Vec<Record>> {
        self.inner.scan(start, end, limit)
    }
}

impl Transaction for Writer<'_> {
    fn commit(self: Box<Self>, mut batch: WriteBatch) -> Result<(), CommitError> {
        let Writer { planted, inner } = *self;
        match planted.bug {
            Bug::NoReadLocks | Bug::Phantoms => {
                let is_key = |record: &Key| Layout::name_hash_of_record(record).is_some();
                batch.read_set.retain(|record| is_key(record) == (planted.bug == Bug::Phantoms));
                inner.commit(batch)
            }
            Bug::BlindRetry if rand::random_bool(0.1) => {
                inner.commit(batch).and(Err(CommitError::Conflict))
            }
            Bug::ReplyBeforeCommit => {
                let (store, unapplied) = (planted.store.clone(), planted.unapplied.clone());
                unapplied.fetch_add(1, Ordering::SeqCst);
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(10));
                    let _ = store.begin(&[]).map(|late| late.commit(batch));
                    unapplied.fetch_sub(1, Ordering::SeqCst);
                });
                Ok(())
            }
            Bug::StalledSync if batch.writes.iter().any(|(key, _)| key.ends_with(b"stalled")) => {
                if let Ok(mut name) = planted.gate.thread.lock() {
                    *name = thread::current().name().map(String::from);
                }
                drop(planted.gate.lock.lock());
                inner.commit(batch)
            }
            Bug::BlindRetry | Bug::Panic | Bug::SlowDisk | Bug::StalledSync | Bug::StaleCatalog => {
                inner.commit(batch)
            }
        }
    }
}

/// What a slow disk holds is not in the operating system's memory either.
struct LackingColdKeys<'a>(Box<dyn Snapshot + 'a>);

impl Snapshot for LackingColdKeys<'_> {
    fn now_ms(&self) -> u64 {
        self.0.now_ms()
    }

    fn get(&self, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        if key.ends_with(b":cold") { Err(rutile_kv::Error::NotCached) } else { self.0.get(key) }
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_kv::Result<Vec<Record>> {
        self.0.scan(start, end, limit)
    }
}

struct Reader<'a> {
    inner: Box<dyn Snapshot + 'a>,
    planted: &'a Planted,
}

impl Snapshot for Reader<'_> {
    fn now_ms(&self) -> u64 {
        self.inner.now_ms()
    }

    fn get(&self, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        let Planted { bug, gate, catalog, .. } = self.planted;
        if key.ends_with(b"0:cold") {
            gate.was_reached.store(true, Ordering::SeqCst);
            drop(gate.lock.lock());
        }
        let value = self.inner.get(key)?;
        let Some(mut catalog) =
            catalog.lock().ok().filter(|_| *bug == Bug::StaleCatalog && key == b"C")
        else {
            return Ok(value);
        };
        match catalog.0.is_some() && catalog.0 != value && catalog.1 < STALE_READS {
            true => catalog.1 += 1,
            false => *catalog = (value, 0),
        }
        Ok(catalog.0.clone())
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_kv::Result<Vec<Record>> {
        self.inner.scan(start, end, limit)
    }
}
