//! What a handler works with.

use bytes::Bytes;
use rutile_data::array::Array;
use rutile_data::keyspace::Share;
use rutile_data::{Db, Entry, EventClass, Hash, Kind, List, Set, SortedSet, Str, Txn};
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

    pub(crate) fn array(&mut self, key: &Bytes) -> Result<Array> {
        Ok(Array::open(self.txn, self.session.db, key)?)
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

    /// Deletes a key and raises `del`, if it exists. Returns whether it did.
    pub(crate) fn delete(&mut self, key: &Bytes, entry: &mut Entry) -> Result<bool> {
        let existed = entry.delete(self.txn)?;
        if existed {
            self.notify(EventClass::GENERIC, "del", key);
        }
        Ok(existed)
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

    /// Raises an event of a hash, with the fields that it concerns. Without fields there is no event.
    pub(crate) fn notify_fields<'f>(
        &mut self,
        event: &'static str,
        key: &Bytes,
        fields: impl IntoIterator<Item = &'f Bytes>,
    ) {
        let mut fields = fields.into_iter().peekable();
        if fields.peek().is_some() {
            self.txn.events.raise_with_subkeys(
                EventClass::HASH,
                event,
                self.session.db,
                key,
                fields,
            );
        }
    }

    /// Raises `hdel` for fields that were removed, if any were, and then `del` if none is left.
    pub(crate) fn notify_fields_removed<'f>(
        &mut self,
        key: &Bytes,
        fields: impl IntoIterator<Item = &'f Bytes>,
        is_empty: bool,
    ) {
        let mut fields = fields.into_iter().peekable();
        let took_last = is_empty && fields.peek().is_some();
        self.notify_fields("hdel", key, fields);
        if took_last {
            self.notify(EventClass::GENERIC, "del", key);
        }
    }

    /// Raises the events for a whole value that has taken the place of another, if `old` says that
    /// there was one.
    pub(crate) fn notify_overwritten(&mut self, key: &Bytes, old: Option<Kind>, new: Option<Kind>) {
        self.notify_overwritten_in(self.session.db, key, old, new);
    }

    /// The same in any database.
    pub(crate) fn notify_overwritten_in(
        &mut self,
        db: Db,
        key: &Bytes,
        old: Option<Kind>,
        new: Option<Kind>,
    ) {
        if old.is_some() {
            self.txn.events.raise(EventClass::OVERWRITTEN, "overwritten", db, key);
            if old != new {
                self.txn.events.raise(EventClass::TYPE_CHANGED, "type_changed", db, key);
            }
        }
    }

    /// Raises the events for a result of the kind `new` that has replaced a key of the kind `old`. An
    /// empty result deletes the key.
    pub(crate) fn notify_stored(
        &mut self,
        class: EventClass,
        event: &'static str,
        key: &Bytes,
        (old, new): (Option<Kind>, Kind),
        len: u64,
    ) {
        if len > 0 {
            self.notify_overwritten(key, old, Some(new));
            self.notify(class, event, key);
        } else if old.is_some() {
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
