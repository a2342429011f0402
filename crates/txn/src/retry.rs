//! The loop that runs a transaction until it commits.
//!
//! It gets more forceful with each conflict, so that every transaction finishes:
//!
//! 1. The first attempts are optimistic, and hold nobody up, unless a record is known to be contended.
//! 2. Later ones first lock the records on which the earlier ones depended.
//! 3. A transaction may depend on other records each time, such as keys named after the time. So in
//!    the end it also locks records that every writer needs, and runs with no other writer at all.

use std::time::Duration;

use rutile_kv::{CommitError, Key, Snapshot, Store, WriteBatch};

use crate::Error;

/// After this many conflicts a transaction locks its records before it reads them.
pub const OPTIMISTIC_ATTEMPTS: usize = 2;
/// One that depends on this many records does so after the first, as it would likely lose again.
const MANY_RECORDS: usize = 1 << 14;
/// After this many it shuts out all other writers.
const ATTEMPTS_BEFORE_EXCLUSIVE: usize = 4;
/// Only a store that keeps losing its locks can cause more conflicts than this.
const MAX_ATTEMPTS: usize = 1000;

pub trait Retryable {
    type Error: From<Error>;

    /// Runs over a new snapshot, and returns what to commit, if anything.
    fn attempt(&mut self, snapshot: &dyn Snapshot) -> Result<Option<WriteBatch>, Self::Error>;

    /// Called before each attempt. Returns records on which it would likely lose unless it locks them.
    fn expect_contention(&mut self) -> Vec<Key> {
        Vec::new()
    }

    /// A record to lock whenever any is locked.
    fn writer_lock(&self) -> Option<Key> {
        None
    }

    /// Records of which every writer writes at least one. Locking all of them shuts the others out.
    fn locks_against_all_writers(&self) -> Vec<Key> {
        Vec::new()
    }

    /// Whether a record needs no lock, since whoever writes it also writes another that is locked.
    fn is_conflict_exempt(&self, _record: &[u8]) -> bool {
        false
    }

    /// Called after each conflict, with the number of conflicts so far and the locks of the next
    /// attempt.
    fn conflicted(&mut self, _conflicts: usize, _locks: &[Key]) {}

    /// How long to wait for locks, and for each read.
    fn timeouts(&self, store: &dyn Store) -> (Duration, Duration) {
        (store.timeout(), store.timeout())
    }
}

#[derive(Debug)]
pub enum Failure<E> {
    /// Nothing was applied.
    Refused(E),
    /// Nothing was applied, as the locks could not be had in time.
    LockTimeout(E),
    /// The commit may have been applied.
    Unknown(String),
}

impl<E: From<Error>> Failure<E> {
    /// For work that may safely be repeated, and so treats all failures alike.
    pub fn into_error(self) -> E {
        match self {
            Self::Refused(error) | Self::LockTimeout(error) => error,
            Self::Unknown(cause) => {
                let cause = CommitError::Unknown(cause).to_string();
                Error::from(rutile_kv::Error::Unavailable(cause)).into()
            }
        }
    }
}

/// Returns whether anything was committed. `locks` are taken from the first attempt on.
pub fn run<W: Retryable>(
    store: &dyn Store,
    mut locks: Vec<Key>,
    work: &mut W,
) -> Result<bool, Failure<W::Error>> {
    let refused = |error: rutile_kv::Error| Failure::Refused(Error::from(error).into());
    for conflicts in 1..=MAX_ATTEMPTS {
        locks.extend(work.expect_contention());
        if !locks.is_empty() {
            locks.extend(work.writer_lock());
        }
        locks.sort_unstable();
        locks.dedup();
        let (lock_wait, timeout) = work.timeouts(store);
        let transaction = match store.begin_within(&locks, lock_wait, timeout) {
            Err(error @ rutile_kv::Error::Unavailable(_)) if !locks.is_empty() => {
                return Err(Failure::LockTimeout(Error::from(error).into()));
            }
            begun => begun.map_err(refused)?,
        };
        let Some(batch) = work.attempt(&*transaction).map_err(Failure::Refused)? else {
            return Ok(false);
        };
        if conflicts >= OPTIMISTIC_ATTEMPTS
            || batch.writes.len() + batch.read_set.len() >= MANY_RECORDS
        {
            locks
                .extend(batch.conflict_keys().filter(|key| !work.is_conflict_exempt(key)).cloned());
        }
        match transaction.commit(batch) {
            Ok(()) => return Ok(true),
            Err(CommitError::Conflict) => {}
            Err(CommitError::Refused(error)) => return Err(refused(error)),
            Err(CommitError::Unknown(cause)) => return Err(Failure::Unknown(cause)),
        }
        if conflicts >= ATTEMPTS_BEFORE_EXCLUSIVE {
            locks.extend(work.locks_against_all_writers());
        }
        work.conflicted(conflicts, &locks);
    }
    Err(refused(rutile_kv::Error::Unavailable("the store keeps losing its locks".into())))
}

/// [`run`] for plain work. It returns what the last attempt did.
pub fn transact<T, E: From<Error>>(
    store: &dyn Store,
    attempt: impl FnMut(&dyn Snapshot) -> Result<(Option<WriteBatch>, T), E>,
) -> Result<T, Failure<E>> {
    struct Plain<F, T>(F, Option<T>);

    impl<F, T, E: From<Error>> Retryable for Plain<F, T>
    where
        F: FnMut(&dyn Snapshot) -> Result<(Option<WriteBatch>, T), E>,
    {
        type Error = E;

        fn attempt(&mut self, snapshot: &dyn Snapshot) -> Result<Option<WriteBatch>, E> {
            let (batch, value) = (self.0)(snapshot)?;
            self.1 = Some(value);
            Ok(batch)
        }
    }

    let mut work = Plain(attempt, None);
    run(store, Vec::new(), &mut work)?;
    Ok(work.1.expect("a transaction that has ended well has made an attempt"))
}
