//! The change log: every commit's effects as Redis commands, in one order, for replicas and backups.
//!
//! While the log has a reader, each commit also stores its effects (see `keyspace::effects`) in a
//! log of its writer's own, so writers do not meet. Whoever wants to read then *orders* what is new: it
//! takes a snapshot, sorts the new entries of all writers by the timestamps at which they began, and
//! stores that order as an index page. A logged commit locks its read set, so of two that conflict, the
//! later began after the earlier had committed. The order therefore agrees with every conflict.
//!
//! The index gives every byte of the commands an *offset*, which is a replica's in Redis's protocol.
//! All of it is in the store, so it outlasts a restart and holds through any front end.

mod index;
mod reading;
mod state;
#[cfg(test)]
mod tests;

use rutile_kv::{CommitError, Record, Snapshot, Store, WriteBatch};
use rutile_txn::retry::{self, Failure};
use rutile_txn::{Error, Result};

pub use self::index::Signal;
use self::index::Writes;
pub use self::reading::{Commit, Commits};
pub use self::state::{HistoryId, LogState, Position, Reader, ReplicaStatus, Retention};
use crate::encoding::change_log as records;
use crate::encoding::layout::Layout;
use crate::keyspace::txn::Txn;
pub use crate::system::logged_settings::restore_settings;

/// The counters record through which the log is turned on and off. Imports use it too.
const COUNTERS: u32 = 63;

/// The log no longer holds what follows a position. The reader has to start again from a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the change log no longer reaches back to the reader's position")]
pub struct FellOff;

/// All that was acknowledged before `time_ms` lies before `position`.
#[derive(Clone, Copy, Debug)]
pub struct Tip {
    pub position: Position,
    pub time_ms: u64,
}

/// Every method blocks on the store, and may be repeated after an error.
#[derive(Clone, Copy)]
pub struct ChangeLog<'a> {
    store: &'a dyn Store,
    layout: Layout,
}

/// An attempt at changing the log's state.
pub struct Update<'a> {
    pub state: LogState,
    snapshot: &'a dyn Snapshot,
    writes: Writes,
}

impl Update<'_> {
    pub fn now_ms(&self) -> u64 {
        self.snapshot.now_ms()
    }

    /// Gives new commits their offsets. Returns false if there are so many that some are left.
    pub fn order(&mut self) -> Result<bool> {
        index::order(self.snapshot, &mut self.state, &mut self.writes)
    }

    /// Adds a command for replicas that is no commit's.
    pub fn signal(&mut self, signal: Signal) {
        index::signal(signal, &mut self.state, &mut self.writes);
    }

    /// Forgets the readers that have lapsed, and deletes what no other needs. Returns false if there
    /// is so much of that that some is left.
    pub fn trim(&mut self) -> Result<bool> {
        let now = self.now_ms();
        self.state.readers.retain(|reader| reader.expires_at >= now);
        index::trim(self.snapshot, &mut self.state, &mut self.writes)
    }

    /// Registers a reader, or moves it. The first turns the log on.
    pub fn register(
        &mut self,
        name: &str,
        offset: u64,
        retention: Retention,
    ) -> Result<&mut Reader> {
        let now = self.now_ms();
        self.state.register(name, offset, retention, now)
    }

    /// What to commit, if anything differs from the state that it began with.
    fn finish(mut self, layout: Layout, before: &LogState) -> Result<Option<WriteBatch>> {
        if self.state == *before {
            return Ok(None);
        }
        self.writes.put(records::STATE.into(), self.state.encode());
        if self.state.is_on() == before.is_on() {
            return Ok(Some(self.writes.into_batch()));
        }
        // A change to the catalog conflicts with every writer, so none commits unaware of it.
        let mut txn = Txn::new(self.snapshot, layout, Some(COUNTERS))?;
        txn.edit_catalog()?.is_logged = self.state.is_on();
        for (key, value) in self.writes.into_batch().writes {
            match value {
                Some(value) => txn.records.put(key, value)?,
                None => txn.records.delete(key, 0)?,
            }
        }
        txn.finish()
    }
}

impl<'a> ChangeLog<'a> {
    pub fn new(store: &'a dyn Store, layout: Layout) -> Self {
        Self { store, layout }
    }

    /// Runs `change`, perhaps several times, and returns once what it has done and seen is durable.
    pub fn update<T>(&self, mut change: impl FnMut(&mut Update) -> Result<T>) -> Result<T> {
        let outcome = retry::transact(self.store, |snapshot| {
            let before = LogState::read(snapshot)?;
            let mut update = Update { state: before.clone(), snapshot, writes: Writes::default() };
            let value = change(&mut update)?;
            Ok::<_, Error>((update.finish(self.layout, &before)?, value))
        });
        self.store.wait_until_durable();
        outcome.map_err(Failure::into_error)
    }

    /// The log's state, and the time of that reading.
    pub fn state(&self) -> Result<(LogState, u64)> {
        let snapshot = self.store.snapshot()?;
        Ok((LogState::read(&*snapshot)?, snapshot.now_ms()))
    }

    /// Turns the log on, and returns a pinned snapshot with the position that matches it exactly. The
    /// reader `name` is then at that position.
    pub fn start(&self, name: &str, retention: Retention) -> Result<(Box<dyn Snapshot + 'a>, Tip)> {
        loop {
            self.update(|update| update.register(name, update.state.end, retention).map(drop))?;
            // What the snapshot holds must be ordered ahead of all that it lacks. So nobody else may
            // order from before it is taken until this has committed.
            let transaction = self.store.begin(&[records::STATE.into()])?;
            self.store.wait_until_durable();
            let snapshot = self.store.pinned_snapshot()?;
            let before = LogState::read(&*snapshot)?;
            if !before.is_on() || before != LogState::read(&*transaction)? {
                continue;
            }
            let mut update =
                Update { state: before, snapshot: &*snapshot, writes: Writes::default() };
            let is_complete = update.order()?;
            update.register(name, update.state.end, retention)?;
            let Update { state, mut writes, .. } = update;
            writes.put(records::STATE.into(), state.encode());
            match transaction.commit(writes.into_batch()) {
                Ok(()) if is_complete => {
                    self.store.wait_until_durable();
                    let tip = Tip { position: state.tip(), time_ms: snapshot.now_ms() };
                    return Ok((snapshot, tip));
                }
                Ok(()) | Err(CommitError::Conflict) => {}
                Err(CommitError::Refused(error)) => return Err(error.into()),
                Err(CommitError::Unknown(cause)) => {
                    return Err(Failure::Unknown(cause).into_error());
                }
            }
        }
    }

    /// Stores that the reader `name` needs only what follows `position`, and renews its life.
    /// Returns the same position under the log's current id.
    pub fn keep(
        &self,
        name: &str,
        position: Position,
        retention: Retention,
    ) -> Result<std::result::Result<Position, FellOff>> {
        self.update(|update| {
            if !update.state.holds(position) {
                return Ok(Err(FellOff));
            }
            update.register(name, position.offset, retention)?;
            Ok(Ok(Position { history: update.state.history, ..position }))
        })
    }

    /// Gives the log a new id from here on. A store that may have gone back in time calls it as it
    /// opens: a power cut or an earlier copy of a folder would otherwise give the same offsets to other
    /// commands than those that a reader has.
    pub fn fork(&self) -> Result<()> {
        self.update(|update| {
            if update.state.is_on() {
                update.state.fork();
            }
            Ok(())
        })
    }

    /// Forgets a reader. The last turns the log off.
    pub fn release(&self, name: &str) -> Result<()> {
        self.update(|update| {
            update.state.readers.retain(|reader| reader.name != name);
            // Only what has been ordered is ever trimmed.
            update.order().map(drop)
        })
    }

    /// Orders all that has been committed, and says where the log then ends. `None` if it is off.
    pub fn catch_up(&self) -> Result<Option<Tip>> {
        loop {
            // A transaction reads the clock after its snapshot, and a commit may fall between the two.
            let time_ms = self.store.snapshot()?.now_ms();
            let (is_complete, tip) = self.update(|update| {
                let is_complete = update.order()?;
                let tip = Tip { position: update.state.tip(), time_ms };
                Ok((is_complete, update.state.is_on().then_some(tip)))
            })?;
            if is_complete {
                return Ok(tip);
            }
        }
    }

    /// The commits after `after`, which must be where one ends: about `max_bytes` of them, and at
    /// least one if there is any.
    pub fn read(
        &self,
        after: Position,
        max_bytes: usize,
    ) -> Result<std::result::Result<Commits, FellOff>> {
        reading::commits(&*self.store.snapshot()?, after, max_bytes as u64)
    }

    /// Up to `max_bytes` of a replica's stream, from any offset on.
    pub fn read_stream(
        &self,
        after: Position,
        max_bytes: usize,
    ) -> Result<std::result::Result<Vec<u8>, FellOff>> {
        reading::stream(&*self.store.snapshot()?, after, max_bytes as u64)
    }
}

/// The log's state if it is on, and the offset at which it will end once all that has been committed is
/// ordered.
pub fn status(txn: &mut Txn) -> Result<Option<(LogState, u64)>> {
    if !txn.catalog().is_logged {
        return Ok(None);
    }
    let snapshot = txn.records.snapshot();
    let state = LogState::read(snapshot)?;
    let mut ordered = state.clone();
    index::order(snapshot, &mut ordered, &mut Writes::default())?;
    Ok(Some((state, ordered.end)))
}

/// Checks one of the log's records.
pub(crate) fn check(txn: &mut Txn, record @ (key, _): &Record) -> Result<()> {
    if key[..] == *records::STATE {
        let agrees = LogState::read(txn.records.snapshot())?.is_on() == txn.catalog().is_logged;
        return agrees
            .then_some(())
            .ok_or(Error::Corrupt("the catalog disagrees on whether it is on"));
    }
    index::check(txn, record)
}
