//! One key, present or not. Every lookup and every change goes through here, so this is the one
//! place that applies expiry and keeps stamps, counts, hints and garbage in step.

use bytes::Bytes;
use rutile_store::Key;

use crate::audit::ensure;
use crate::blob::{self, Blob};
use crate::catalog::{Counts, Db};
use crate::layout::{self, Id, Keyspace, Layout};
use crate::meta::{Encoding, Kind, Meta, Object, Value};
use crate::shelf::SHELVES;
use crate::{Class, Error, Result, Txn, caps, hash};

/// Hints need no value, but a record must have one.
pub const MARKER: Bytes = Bytes::from_static(&[0]);

/// A handle on a key. It does not notice changes made through another handle on the same key.
pub struct Entry {
    record: Key,
    keyspace: Keyspace,
    /// Kept when it is too long for the record's key.
    long_name: Option<Bytes>,
    meta: Option<Meta>,
    /// `meta` leaves out what has expired and is still stored, so it must not be written back.
    is_filtered: bool,
}

impl Entry {
    /// Looks a key up. What has expired is deleted, so that no concurrent writer can revive it.
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        let keyspace = txn.catalog().binding(db).keyspace;
        let record = txn.layout.named(layout::metas(keyspace), name);
        let entry = Self::at(txn, record)?;
        if txn.events.tally.is_reading && db != SHELVES {
            if entry.exists() {
                txn.events.tally.keys.hits += 1;
            } else {
                txn.events.tally.keys.misses += 1;
                txn.events.raise(Class::MISS, "keymiss", db, name);
            }
        }
        Ok(Self { long_name: layout::is_long(name).then(|| name.clone()), ..entry })
    }

    /// Looks a key up by its record. The handle cannot create a key that has a long name.
    pub(crate) fn at(txn: &mut Txn, record: Key) -> Result<Self> {
        let stored = txn.records.get(&record)?;
        txn.records.guard(&record);
        let mut entry = Self::as_stored(record, stored.as_ref())?;
        let now = txn.expiry_horizon();
        let is_past = |time: Option<u64>| time.is_some_and(|time| time < now);
        let Some(value) = entry.value() else { return Ok(entry) };
        let (key_expired, fields_expired) =
            (is_past(value.expires_at), is_past(value.fields_expire_at));
        if !key_expired && !fields_expired {
            return Ok(entry);
        }
        if txn.is_read_only() {
            let value = match key_expired {
                true => None,
                false => hash::without_expired_fields(txn, value)?,
            };
            let meta = entry.meta.map(|meta| Meta { value, ..meta });
            return Ok(Self { meta, is_filtered: true, ..entry });
        }
        txn.records.require_writable()?;
        txn.expired.push(entry.record.clone());
        if key_expired {
            txn.events.tally.keys.expired_keys += 1;
            entry.raise(txn, Class::EXPIRED, "expired")?;
            entry.delete(txn)?;
            return Ok(entry);
        }
        hash::drop_expired_fields(txn, entry)
    }

    /// A handle on a record that has been read, whatever has expired in it.
    pub(crate) fn as_stored(record: Key, stored: Option<&Bytes>) -> Result<Self> {
        let (keyspace, meta) =
            (layout::split_meta(&record)?.0, stored.map(Meta::decode).transpose()?);
        Ok(Self { record, keyspace, long_name: None, meta, is_filtered: false })
    }

    pub fn exists(&self) -> bool {
        self.value().is_some()
    }

    pub fn kind(&self) -> Option<Kind> {
        self.value().map(|value| value.kind)
    }

    pub fn encoding(&self) -> Option<Encoding> {
        self.value().map(|value| value.encoding)
    }

    /// The last millisecond of the key's life.
    pub fn expires_at(&self) -> Option<u64> {
        self.value()?.expires_at
    }

    /// About the bytes of the key's own record, and the length of what it keeps in other records.
    pub fn footprint(&self) -> Option<(u64, u64)> {
        let (meta, value) = (self.meta.as_ref()?, self.value()?);
        let name = meta.long_name.map_or(0, |name| name.len);
        let bytes = (self.record.len() + meta.encode().len()) as u64 + name;
        Some((bytes, value.object.map_or(0, |object| object.len)))
    }

    /// Raises a keyspace event. The key's name is worked out only if the event is wanted.
    pub(crate) fn raise(&self, txn: &mut Txn, class: Class, event: &'static str) -> Result<()> {
        let db = txn.events.wants(class).then(|| txn.catalog().db_of(self.keyspace));
        let Some(db) = db.flatten() else { return Ok(()) };
        let plain = layout::plain_name(layout::split_meta(&self.record)?.1)?;
        let stored = self.meta.as_ref().and_then(|meta| meta.long_name);
        let name = match (plain, &self.long_name, stored) {
            (Some(name), ..) => Bytes::copy_from_slice(name),
            (_, Some(name), _) => name.clone(),
            (.., Some(name)) => Blob::of_object(name).read_all(txn)?,
            _ => return Err(Error::Corrupt("a key's long name is missing")),
        };
        txn.events.raise(class, event, db, &name);
        Ok(())
    }

    /// Does nothing to a missing key.
    pub fn set_expiry(&mut self, txn: &mut Txn, expires_at: Option<u64>) -> Result<()> {
        let Some(value) = self.value().cloned() else { return Ok(()) };
        self.put(txn, Value { expires_at, ..value })
    }

    /// Returns whether the key existed. The cost does not depend on its size.
    pub fn delete(&mut self, txn: &mut Txn) -> Result<bool> {
        let value = self.take(txn)?;
        value.as_ref().map(|value| discard_object(txn, value)).transpose()?;
        Ok(value.is_some())
    }

    /// Moves the value and its expiry to a different key, replacing what that held.
    pub fn move_to(&mut self, txn: &mut Txn, target: &mut Self) -> Result<()> {
        self.take(txn)?.map_or(Ok(()), |value| target.put(txn, value))
    }

    /// Copies the value and its expiry to a different key, replacing what that held.
    pub fn copy_to(&self, txn: &mut Txn, target: &mut Self) -> Result<()> {
        let Some(mut value) = self.value().cloned() else { return Ok(()) };
        if let Some(object) = &mut value.object {
            // An object's records never mention its id, so a copy need not understand them.
            let (from, id) = (layout::object(object.id), txn.new_id()?);
            let (to, mut is_in_use) = (layout::object(id), blob::in_use());
            for (key, record) in txn.records.scan(&from, &layout::end_of(&from), usize::MAX)? {
                if is_in_use(&key[from.len()..]) {
                    txn.records.put(layout::joined(&to, &key[from.len()..]), record)?;
                }
            }
            object.id = id;
        }
        target.put(txn, value)
    }

    pub(crate) fn value(&self) -> Option<&Value> {
        self.meta.as_ref()?.value.as_ref()
    }

    /// The value, which must be of `kind` if there is one.
    pub(crate) fn value_of(&self, kind: Kind) -> Result<Option<&Value>> {
        match self.value() {
            Some(value) if value.kind != kind => Err(Error::WrongType),
            value => Ok(value),
        }
    }

    /// Checks the number of members that have been counted against the meta record's.
    pub(crate) fn audit_len(&self, counted: u64) -> Result<()> {
        let stored = self.value().and_then(|value| value.object).map_or(counted, |it| it.len);
        ensure(stored == counted, "its length does not match its members")?;
        ensure(counted > 0 || self.kind() == Some(Kind::Stream), "it is empty")
    }

    pub(crate) fn stamp(&self) -> Option<Id> {
        self.meta.as_ref().map(|meta| meta.stamp)
    }

    pub(crate) fn record(&self) -> &Key {
        &self.record
    }

    /// The key's database and name.
    pub(crate) fn place(&self, txn: &Txn) -> Result<(Db, &[u8])> {
        let name = layout::plain_name(layout::split_meta(&self.record)?.1)?;
        let place = txn.catalog().db_of(self.keyspace).zip(name.or(self.long_name.as_deref()));
        place.ok_or(Error::Corrupt("a key's database or name is unknown"))
    }

    /// Stores a value, and trims it if it is a sorted set that is over its cap.
    pub(crate) fn put(&mut self, txn: &mut Txn, value: Value) -> Result<()> {
        let is_sorted_set = value.kind == Kind::SortedSet;
        self.put_uncapped(txn, value)?;
        if is_sorted_set { caps::enforce(txn, self) } else { Ok(()) }
    }

    /// Stores a value. If the old one had an object that the new one has not, that is discarded.
    pub(crate) fn put_uncapped(&mut self, txn: &mut Txn, value: Value) -> Result<()> {
        let object_id = |value: &Value| value.object.map(|object| object.id);
        if let Some(old) = self.value().filter(|old| object_id(old) != object_id(&value)) {
            discard_object(txn, old)?;
        }
        if matches!(value.kind, Kind::List | Kind::SortedSet) && self.kind() != Some(value.kind) {
            self.wake_waiters(txn);
        }
        if !self.exists() {
            self.raise(txn, Class::NEW, "new")?;
        }
        // An early hint is left in place, so that prolonging a key writes one record, not three.
        let old_hint = self.value().and(self.meta.as_ref()).and_then(|meta| meta.hint_at);
        let hint_at = first_expiry(&value).map(|due| old_hint.map_or(due, |old| old.min(due)));
        let long_name = match (self.meta.as_ref().and_then(|meta| meta.long_name), &self.long_name)
        {
            (None, Some(name)) => Some(Blob::create_object(txn, name)?),
            (stored, _) => stored,
        };
        let stamp = txn.new_id()?;
        self.replace(txn, Some(Meta { stamp, hint_at, long_name, value: Some(value) }))
    }

    pub(crate) fn recode(&mut self, txn: &mut Txn, encoding: Encoding) -> Result<()> {
        self.amend(txn, |value| Value { encoding, ..value })
    }

    /// Changes what no watcher can see, and keeps the stamp.
    pub(crate) fn amend(
        &mut self,
        txn: &mut Txn,
        change: impl FnOnce(Value) -> Value,
    ) -> Result<()> {
        let Some(meta) = &self.meta else { return Ok(()) };
        let value = meta.value.clone().map(change);
        self.replace(txn, Some(Meta { value, ..*meta }))
    }

    /// Has the clients that are blocked on this key look at it again.
    pub(crate) fn wake_waiters(&self, txn: &mut Txn) {
        let key = Layout::key_id_of_record(&self.record);
        if txn.arrivals.keys.last() != key.as_ref() {
            txn.arrivals.keys.extend(key);
        }
    }

    /// Gives a missing key a stamp for at least `life_ms`, and at most twice that.
    pub(crate) fn hold_place(&mut self, txn: &mut Txn, life_ms: u64) -> Result<()> {
        let until = txn.now_ms() + life_ms;
        // A later hint is from before the clock was set back.
        let is_fitting = |at| (until..=until + life_ms).contains(&at);
        if self.exists() || self.meta.as_ref().and_then(|meta| meta.hint_at).is_some_and(is_fitting)
        {
            return Ok(());
        }
        let stamp = self.stamp().map_or_else(|| txn.new_id(), Ok)?;
        let hint_at = Some(until + life_ms);
        self.replace(txn, Some(Meta { stamp, hint_at, long_name: None, value: None }))
    }

    /// Acts on a hint that is due, after the lookup has deleted what had expired. Not being a
    /// change to the key, this keeps the stamp.
    pub(crate) fn renew_hint(&mut self, txn: &mut Txn) -> Result<()> {
        let due =
            self.meta.as_ref().filter(|meta| meta.hint_at.is_some_and(|at| at < txn.now_ms()));
        let Some(meta) = due else { return Ok(()) };
        let renewed = meta.value.clone().map(|value| Meta {
            hint_at: first_expiry(&value),
            value: Some(value),
            ..*meta
        });
        self.replace(txn, renewed)
    }

    /// Removes the key and hands over its value, object included.
    fn take(&mut self, txn: &mut Txn) -> Result<Option<Value>> {
        let Some(value) = self.value().cloned() else { return Ok(None) };
        if let Some(name) = self.meta.as_ref().and_then(|meta| meta.long_name) {
            Blob::of_object(name).free(txn)?;
        }
        self.replace(txn, None)?;
        Ok(Some(value))
    }

    fn replace(&mut self, txn: &mut Txn, new: Option<Meta>) -> Result<()> {
        // WATCH and the sweeper still come by, and have nothing to do until the master decides.
        if self.is_filtered {
            return Ok(());
        }
        // The ids issued are the database's count of changes, so one that needs no stamp takes one too.
        if self.exists() && new.as_ref().is_none_or(|new| Some(new.stamp) == self.stamp()) {
            txn.new_id()?;
        }
        let hint = |meta: &Option<Meta>| meta.as_ref()?.hint(self.keyspace);
        let (old_hint, new_hint) = (hint(&self.meta), hint(&new));
        if let Some((queue, time)) = old_hint.filter(|_| old_hint != new_hint) {
            txn.records.delete(layout::hint(queue, time, &self.record)?, MARKER.len())?;
        }
        if let Some((queue, time)) = new_hint.filter(|_| old_hint != new_hint) {
            txn.records.put(layout::hint(queue, time, &self.record)?, MARKER)?;
        }
        let record = Key::from_slice(&self.record);
        match &new {
            Some(meta) => txn.records.put(record, meta.encode())?,
            None => txn.records.delete(record, self.value().map_or(0, |value| value.body.len()))?,
        }
        let counts = |meta: &Option<Meta>| meta.as_ref().map_or_else(Counts::default, Meta::counts);
        txn.count(self.keyspace, counts(&new).plus(counts(&self.meta), -1));
        txn.events.tally.has_changed = true;
        // A stream that goes ends the wait of its groups' readers.
        let stream = |meta: &Option<Meta>| {
            let value = meta.as_ref()?.value.as_ref().filter(|value| value.kind == Kind::Stream)?;
            value.object.map(|object| object.id)
        };
        if stream(&self.meta) != stream(&new) {
            self.wake_waiters(txn);
        }
        self.meta = new;
        Ok(())
    }
}

fn first_expiry(value: &Value) -> Option<u64> {
    value.expires_at.into_iter().chain(value.fields_expire_at).min()
}

pub fn discard_object(txn: &mut Txn, value: &Value) -> Result<()> {
    match value.object {
        Some(object) if value.kind == Kind::String => Blob::of_object(object).free(txn),
        Some(Object { id, .. }) => txn.discard(&layout::object(id)),
        None => Ok(()),
    }
}
