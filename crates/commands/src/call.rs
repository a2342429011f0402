//! What a handler works with.

use bytes::Bytes;
use rutile_data::keyspace::Share;
use rutile_data::{Entry, EventClass, Hash, List, Set, SortedSet, Str, Txn};
use rutile_resp::MAX_BULK_BYTES;

use crate::{Context, Result, Session};

pub struct Call<'a, 't> {
    pub txn: &'a mut Txn<'t>,
    pub session: &'a mut Session,
    pub context: Context<'a>,
}

/// Lookups in the selected database. The typed ones refuse a key of another type.
impl Call<'_, '_> {
    pub(crate) fn entry(&mut self, key: &Bytes) -> Result<Entry> {
        Ok(Entry::open(self.txn, self.session.db, key)?)
    }

    pub(crate) fn string(&mut self, key: &Bytes) -> Result<Str> {
        Ok(Str::open(self.txn, self.session.db, key)?)
    }

    pub(crate) fn list(&mut self, key: &Bytes) -> Result<List> {
        Ok(List::open(self.txn, self.session.db, key)?)
    }

    pub(crate) fn set(&mut self, key: &Bytes) -> Result<Set> {
        Ok(Set::open(self.txn, self.session.db, key)?)
    }

    pub(crate) fn hash(&mut self, key: &Bytes) -> Result<Hash> {
        Ok(Hash::open(self.txn, self.session.db, key)?)
    }

    pub(crate) fn sorted_set(&mut self, key: &Bytes) -> Result<SortedSet> {
        Ok(SortedSet::open(self.txn, self.session.db, key)?)
    }

    /// Raises a keyspace event for a key of the selected database.
    pub(crate) fn notify(&mut self, class: EventClass, event: &'static str, key: &Bytes) {
        self.txn.events.raise(class, event, self.session.db, key);
    }

    /// Raises an event that took members away, and then `del` if it took the last.
    pub(crate) fn notify_removal(
        &mut self,
        class: EventClass,
        event: &'static str,
        key: &Bytes,
        is_empty: bool,
    ) {
        self.notify(class, event, key);
        if is_empty {
            self.notify(EventClass::GENERIC, "del", key);
        }
    }

    /// Raises the event for a result that has replaced a key. An empty result deletes the key.
    pub(crate) fn notify_stored(
        &mut self,
        class: EventClass,
        event: &'static str,
        key: &Bytes,
        existed: bool,
        len: u64,
    ) {
        if len > 0 {
            self.notify(class, event, key);
        } else if existed {
            self.notify(EventClass::GENERIC, "del", key);
        }
    }

    /// Says whether the lookups in `work` count as hits and misses. Otherwise those of read-only
    /// commands do, and those of others do not.
    pub(crate) fn reading<T>(&mut self, counts: bool, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.txn.events.stats.is_reading, counts);
        let result = work(self);
        self.txn.events.stats.is_reading = before;
        result
    }

    /// The longest that a command may make a string. What a master has done is not questioned.
    pub(crate) fn max_bulk_bytes(&self) -> usize {
        if self.txn.is_verbatim() { MAX_BULK_BYTES } else { self.context.settings.max_bulk_bytes }
    }

    /// The slots that a Cluster client means by a command about all keys. A master means all.
    pub fn share(&self) -> Option<Share> {
        self.context.settings.share.filter(|_| !self.txn.is_verbatim())
    }

    /// Whether the client may just have sent the same command to another front end, as Cluster
    /// clients do with those that are meant for every master.
    pub(crate) fn may_be_repeated(&self) -> bool {
        self.share().is_some_and(|share| share.count > 1)
    }

    /// The transaction's time in Unix milliseconds.
    pub(crate) fn now_ms(&self) -> i64 {
        self.txn.now_ms() as i64
    }
}
