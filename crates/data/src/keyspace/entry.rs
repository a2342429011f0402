//! One key, present or not. Every lookup and every change goes through here, so this is the one
//! place that applies expiry, runs triggers, and keeps stamps, key counts, the expiry index and
//! garbage in step.

use bytes::Bytes;
use rutile_kv::Key;
use rutile_txn::{Error, Result};

use crate::encoding::catalog::{Db, FIRST_STAGED, SYSTEM_DB, SYSTEM_KEYSPACE};
use crate::encoding::counters::Counts;
use crate::encoding::layout::{self, EXPIRY_TAG, Home, Id, Layout, QueueOwner};
use crate::encoding::meta::{Kind, Meta, RedisEncoding, Value};
use crate::keyspace::blob::{self, Blob};
use crate::keyspace::check::ensure;
use crate::keyspace::effects::{LoggedKey, Words, word};
use crate::keyspace::events::EventClass;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{Change, Wakes};
use crate::keyspace::touches::{KeyId, Touch};
use crate::keyspace::txn::Txn;

/// The value of an index entry. It means nothing, but a record must have one.
pub const MARKER: Bytes = Bytes::from_static(&[0]);
/// How long the sweeper puts off a key whose expired members only a later release can delete.
const UNKNOWN_TYPE_DELAY_MS: u64 = 10 * 60 * 1000;
/// Redis keeps a string as `embstr` only while it and its key's name have at most this many bytes.
const MAX_EMBEDDED_BYTES: usize = 41;

/// A handle on a key. It does not notice changes made through another handle on the same key.
pub struct Entry {
    record: Key,
    home: Home,
    /// Kept when it is too long for the record's key.
    long_name: Option<Bytes>,
    meta: Option<Meta>,
    /// `meta` leaves out what has expired and is still stored, so it must not be written back.
    is_filtered: bool,
}

impl Entry {
    /// Looks a key up. What has expired is deleted, so that no concurrent writer can revive it.
    pub fn open(txn: &mut Txn, db: Db, name: &Bytes) -> Result<Self> {
        let record = txn.meta_key(db, name)?;
        // What is read from a system table may be cached, and so must not be a guess.
        let stored = match db != SYSTEM_DB && txn.budget_left().is_some() {
            true => txn.records.get_or_guess(&record)?,
            false => txn.records.get(&record)?,
        };
        let entry = Self::apply_expiry(txn, record, stored)?;
        if let Some(kind) = entry.kind() {
            txn.data_type(kind)?;
        }
        if txn.events.touches.wanted.lookups && db != SYSTEM_DB && entry.exists() {
            entry.touch(txn, Touch::Used);
        }
        if txn.events.stats.is_reading && db != SYSTEM_DB {
            if entry.exists() {
                txn.events.stats.keys.hits += 1;
            } else {
                txn.events.stats.keys.misses += 1;
                txn.events.raise(EventClass::MISS, "keymiss", db, name);
            }
        }
        Ok(Self { long_name: layout::is_long(name).then(|| name.clone()), ..entry })
    }

    /// Looks a key up by its record. The handle cannot create a key that has a long name, and the key
    /// may be of a type that this release lacks.
    pub(crate) fn open_at(txn: &mut Txn, record: Key) -> Result<Self> {
        let stored = txn.records.get(&record)?;
        Self::apply_expiry(txn, record, stored)
    }

    fn apply_expiry(txn: &mut Txn, record: Key, stored: Option<Bytes>) -> Result<Self> {
        txn.records.add_to_read_set(&record);
        let mut entry = Self::as_stored(record, stored.as_ref())?;
        txn.home = entry.home;
        let now = txn.expiry_horizon();
        let is_past = |time: Option<u64>| time.is_some_and(|time| time < now);
        let Some(value) = entry.value() else { return Ok(entry) };
        let (key_expired, fields_expired) =
            (is_past(value.expires_at), is_past(value.fields_expire_at));
        if !key_expired && !fields_expired {
            return Ok(entry);
        }
        let members = match txn.data_type_if_known(value.kind)? {
            _ if key_expired => None,
            Some(data_type) => {
                let expire = data_type.member_expiry.as_ref();
                Some(expire.ok_or(Error::Corrupt("a key's type has no members that can expire"))?)
            }
            None => return Ok(entry),
        };
        if txn.follows_master() {
            let value = members.map_or(Ok(None), |members| (members.hide)(txn, value))?;
            let meta = entry.meta.map(|meta| Meta { value, ..meta });
            return Ok(Self { meta, is_filtered: true, ..entry });
        }
        txn.records.require_writable()?;
        txn.expired.push(entry.record.clone());
        txn.as_expiry(|txn| {
            if let Some(members) = members {
                return (members.delete)(txn, entry);
            }
            txn.events.stats.keys.expired_keys += 1;
            entry.raise(txn, EventClass::EXPIRED, "expired")?;
            let deletion = |name: &Bytes| vec![vec!["DEL".into(), name.clone()]];
            entry.logged_as(txn, deletion, Self::delete)?;
            Ok(entry)
        })
    }

    /// A handle on a record that has been read, whatever has expired in it.
    pub(crate) fn as_stored(record: Key, stored: Option<&Bytes>) -> Result<Self> {
        let (home, meta) = (layout::split_meta(&record)?.0, stored.map(Meta::decode).transpose()?);
        Ok(Self { record, home, long_name: None, meta, is_filtered: false })
    }

    /// A handle that belongs to no key, through which a value's type can decode it.
    pub(crate) fn detached(value: &Value) -> Self {
        let meta = Meta {
            stamp: Id::default(),
            sweep_due_at: None,
            expiry_queue_owner: None,
            long_name: None,
            value: Some(value.clone()),
        };
        Self {
            record: Key::new(),
            home: Home::ROOT,
            long_name: None,
            meta: Some(meta),
            is_filtered: true,
        }
    }

    pub fn id(&self) -> KeyId {
        KeyId::of(&self.record)
    }

    /// Notes a use of the key, if the eviction policy wants to hear of any.
    pub fn touch(&self, txn: &mut Txn, touch: Touch) {
        if txn.events.touches.wanted.creations {
            txn.events.touches.note(self.id(), touch);
        }
    }

    pub fn exists(&self) -> bool {
        self.value().is_some()
    }

    pub fn kind(&self) -> Option<Kind> {
        self.value().map(|value| value.kind)
    }

    pub fn encoding(&self) -> Option<RedisEncoding> {
        self.value().map(|value| self.encoding_of(value))
    }

    /// The stored encoding, unless a string is too long to be `embstr` under this key's name.
    fn encoding_of(&self, value: &Value) -> RedisEncoding {
        let name = || layout::plain_name(layout::split_meta(&self.record).ok()?.1).ok()?;
        let fits = |name: &[u8]| name.len() + value.body.len() <= MAX_EMBEDDED_BYTES;
        match value.encoding {
            RedisEncoding::Embstr if !name().is_some_and(fits) => RedisEncoding::Raw,
            stored => stored,
        }
    }

    /// The last millisecond of the key's life.
    pub fn expires_at(&self) -> Option<u64> {
        self.value()?.expires_at
    }

    /// About the bytes of the key's own record, and the length of what it keeps in other records.
    pub fn meta_bytes_and_object_len(&self) -> Option<(u64, u64)> {
        let (meta, value) = (self.meta.as_ref()?, self.value()?);
        let name = meta.long_name.map_or(0, |name| name.len);
        let bytes = (self.record.len() + meta.encode().len()) as u64 + name;
        Some((bytes, value.object.map_or(0, |object| object.len)))
    }

    /// Estimates the bytes that the key takes in the store, before compression, from about `samples`
    /// of its members. `None` for a missing key.
    pub fn stored_bytes(self, txn: &mut Txn, samples: u64) -> Result<Option<u64>> {
        let Some(((own_bytes, len), kind)) = self.meta_bytes_and_object_len().zip(self.kind())
        else {
            return Ok(None);
        };
        let object_bytes = match len {
            0 => 0,
            _ => (txn.data_type(kind)?.size)(txn, self, samples.clamp(1, len))?,
        };
        Ok(Some(own_bytes.saturating_add(object_bytes)))
    }

    /// Raises a keyspace event. The key's name is worked out only if the event is wanted.
    pub(crate) fn raise(
        &self,
        txn: &mut Txn,
        class: EventClass,
        event: &'static str,
    ) -> Result<()> {
        self.raise_with_subkeys(txn, class, event, &[])
    }

    /// The same for an event that may name subkeys.
    pub(crate) fn raise_with_subkeys(
        &self,
        txn: &mut Txn,
        class: EventClass,
        event: &'static str,
        subkeys: &[Bytes],
    ) -> Result<()> {
        let db = txn.events.wants(class).then(|| txn.catalog().db_of(self.home.keyspace()));
        let Some(db) = db.flatten() else { return Ok(()) };
        let name = self.name(txn)?;
        match subkeys {
            [] => txn.events.raise(class, event, db, &name),
            _ => txn.events.raise_with_subkeys(class, event, db, &name, subkeys),
        }
        Ok(())
    }

    /// Runs `change`, and logs it as the commands that `describe` gives for the key's name.
    pub(crate) fn logged_as<T>(
        &mut self,
        txn: &mut Txn,
        describe: impl FnOnce(&Bytes) -> Vec<Words>,
        change: impl FnOnce(&mut Self, &mut Txn) -> Result<T>,
    ) -> Result<T> {
        match self.logged_key(txn)? {
            None => change(self, txn),
            Some(key) => {
                let commands = describe(&key.name);
                txn.describing(key, commands, |txn| change(self, txn))
            }
        }
    }

    /// `None` unless changes to the key go into the change log.
    pub(crate) fn logged_key(&self, txn: &mut Txn) -> Result<Option<LoggedKey>> {
        let is_logged = txn.is_logged() && !self.is_filtered;
        let db = is_logged.then(|| txn.visible_db(self.home.keyspace())).flatten();
        let Some(db) = db else { return Ok(None) };
        Ok(Some(LoggedKey { record: self.record.clone(), db, name: self.name(txn)? }))
    }

    /// Notes a change for the change log, which logs the key's whole state unless it is told better.
    pub(crate) fn note_for_log(&self, txn: &mut Txn) -> Result<()> {
        if !txn.is_logged() || self.is_filtered || self.home.keyspace() == SYSTEM_KEYSPACE {
            return Ok(());
        }
        let is_long = layout::plain_name(layout::split_meta(&self.record)?.1)?.is_none();
        let long_name = is_long.then(|| self.name(txn)).transpose()?;
        if let Some(effects) = &mut txn.effects {
            effects.note_change(&self.record, long_name);
        }
        Ok(())
    }

    /// Notes a change for the change log, and for client-side caching if that is wanted and clients
    /// can see the key.
    fn note_change(&self, txn: &mut Txn) -> Result<()> {
        self.note_for_log(txn)?;
        if txn.events.wants_changed_keys()
            && !self.is_filtered
            && txn.catalog().db_of(self.home.keyspace()).is_some_and(|db| db < FIRST_STAGED)
        {
            let name = self.name(txn)?;
            txn.events.note_change(name);
        }
        Ok(())
    }

    fn name(&self, txn: &mut Txn) -> Result<Bytes> {
        let plain = layout::plain_name(layout::split_meta(&self.record)?.1)?;
        let stored = self.meta.as_ref().and_then(|meta| meta.long_name);
        match (plain, &self.long_name, stored) {
            (Some(name), ..) => Ok(Bytes::copy_from_slice(name)),
            (_, Some(name), _) => Ok(name.clone()),
            (.., Some(name)) => Blob::of_object(name).read_all(txn),
            _ => Err(Error::Corrupt("a key's long name is missing")),
        }
    }

    /// Does nothing to a missing key.
    pub fn set_expiry(&mut self, txn: &mut Txn, expires_at: Option<u64>) -> Result<()> {
        let Some(value) = self.value().cloned() else { return Ok(()) };
        let describe = |name: &Bytes| match expires_at {
            Some(at) => vec![vec!["PEXPIREAT".into(), name.clone(), word(at)]],
            None => vec![vec!["PERSIST".into(), name.clone()]],
        };
        self.logged_as(txn, describe, |entry, txn| entry.put(txn, Value { expires_at, ..value }))
    }

    /// Returns whether the key existed. The cost does not depend on its size.
    pub fn delete(&mut self, txn: &mut Txn) -> Result<bool> {
        let value = self.take(txn)?;
        value.as_ref().map(|value| garbage::free_object(txn, value)).transpose()?;
        Ok(value.is_some())
    }

    /// Moves the value and its expiry to a different key, replacing what that held.
    pub fn move_to(&mut self, txn: &mut Txn, target: &mut Self) -> Result<()> {
        let Some(value) = self.take(txn)? else { return Ok(()) };
        target.put(txn, Value { encoding: self.encoding_of(&value), ..value })
    }

    /// Copies the value and its expiry to a different key, replacing what that held.
    pub fn copy_to(&self, txn: &mut Txn, target: &mut Self) -> Result<()> {
        let Some(mut value) = self.value().cloned() else { return Ok(()) };
        if let Some(object) = &mut value.object {
            // An object's records never mention its id, so a copy need not understand them.
            txn.home = target.home;
            let (from, id) = (layout::object(object.id), txn.new_object_id()?);
            let (to, mut is_in_use) = (layout::object(id), blob::in_use_filter());
            for (key, record) in txn.records.scan(&from, &layout::end_of(&from), usize::MAX)? {
                if is_in_use(&key[from.len()..]) {
                    txn.records.put(layout::joined(&to, &key[from.len()..]), record)?;
                }
            }
            object.id = id;
        }
        target.put(txn, Value { encoding: self.encoding_of(&value), ..value })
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

    /// Checks the number of members that have been counted against the meta record's, for a type
    /// whose keys are deleted with their last member.
    pub(crate) fn audit_len(&self, counted: u64) -> Result<()> {
        self.audit_stored_len(counted)?;
        ensure(counted > 0, "it is empty")
    }

    /// The same for a type whose keys may be empty.
    pub(crate) fn audit_stored_len(&self, counted: u64) -> Result<()> {
        let stored = self.value().and_then(|value| value.object).map_or(counted, |it| it.len);
        ensure(stored == counted, "its length does not match its members")
    }

    pub(crate) fn stamp(&self) -> Option<Id> {
        self.meta.as_ref().map(|meta| meta.stamp)
    }

    pub(crate) fn meta_key(&self) -> &Key {
        &self.record
    }

    /// The key's database and name.
    pub(crate) fn db_and_name(&self, txn: &mut Txn) -> Result<(Db, Bytes)> {
        let db = txn.catalog().db_of(self.home.keyspace());
        Ok((db.ok_or(Error::Corrupt("a key's database is unknown"))?, self.name(txn)?))
    }

    /// Stores a value, and runs the triggers. If the old value had an object that the new one has
    /// not, that is freed.
    pub(crate) fn put(&mut self, txn: &mut Txn, value: Value) -> Result<()> {
        self.put_as(txn, value, Change::Stored)
    }

    /// [`Self::put`], with what the triggers are to be told.
    pub(crate) fn put_as(&mut self, txn: &mut Txn, value: Value, change: Change) -> Result<()> {
        txn.home = self.home;
        let object_id = |value: &Value| value.object.map(|object| object.id);
        if let Some(old) = self.value().filter(|old| object_id(old) != object_id(&value)) {
            garbage::free_object(txn, old)?;
        }
        if self.kind() != Some(value.kind) {
            let data_type = txn.data_type(value.kind)?;
            txn.record_feature(data_type)?;
            if data_type.wakes == Wakes::OnCreation {
                self.wake_waiters(txn);
            }
        }
        if !self.exists() {
            self.raise(txn, EventClass::NEW, "new")?;
            self.touch(txn, Touch::Created);
        } else if txn.events.touches.wanted.changes {
            self.touch(txn, Touch::Used);
        }
        // An earlier index entry is left in place, so that prolonging a key writes one record, not
        // three.
        let old_time = self.value().and(self.meta.as_ref()).and_then(|meta| meta.sweep_due_at);
        let sweep_due_at = first_expiry(&value).map(|due| old_time.map_or(due, |old| old.min(due)));
        let long_name = match (self.meta.as_ref().and_then(|meta| meta.long_name), &self.long_name)
        {
            (None, Some(name)) => Some(Blob::create_object(txn, name)?),
            (stored, _) => stored,
        };
        let stamp = txn.new_id()?;
        self.replace(
            txn,
            Some(Meta {
                stamp,
                sweep_due_at,
                expiry_queue_owner: None,
                long_name,
                value: Some(value),
            }),
        )?;
        self.note_change(txn)?;
        self.run_triggers(txn, change)
    }

    pub(crate) fn run_triggers(&mut self, txn: &mut Txn, change: Change) -> Result<()> {
        let triggers = txn.registry.triggers;
        triggers.iter().try_for_each(|trigger| (trigger.on_key)(txn, self, change))
    }

    pub(crate) fn recode(&mut self, txn: &mut Txn, encoding: RedisEncoding) -> Result<()> {
        self.amend_unlogged(txn, |value| Value { encoding, ..value })
    }

    /// Makes a change that Redis does not count as one. WATCH, triggers and client-side caches do
    /// not hear of it.
    pub(crate) fn amend(
        &mut self,
        txn: &mut Txn,
        change: impl FnOnce(Value) -> Value,
    ) -> Result<()> {
        self.note_for_log(txn)?;
        self.amend_unlogged(txn, change)
    }

    /// The same for a change only to how the value is stored, which no replica needs.
    pub(crate) fn amend_unlogged(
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
        let key = Layout::name_hash_of_record(&self.record);
        if txn.ready_keys.keys.last() != key.as_ref() {
            txn.ready_keys.keys.extend(key);
        }
    }

    /// Gives a missing key a placeholder, and so a stamp, for at least `life_ms`, and at most twice
    /// that.
    pub(crate) fn hold_place(&mut self, txn: &mut Txn, life_ms: u64) -> Result<()> {
        let until = txn.now_ms() + life_ms;
        // A placeholder that lasts longer still was made before the clock was set back.
        let is_fitting = |at| (until..=until + life_ms).contains(&at);
        if self.exists()
            || self.meta.as_ref().and_then(|meta| meta.sweep_due_at).is_some_and(is_fitting)
        {
            return Ok(());
        }
        let stamp = self.stamp().map_or_else(|| txn.new_id(), Ok)?;
        let sweep_due_at = Some(until + life_ms);
        self.replace(
            txn,
            Some(Meta {
                stamp,
                sweep_due_at,
                expiry_queue_owner: None,
                long_name: None,
                value: None,
            }),
        )
    }

    /// If the key's index entry is due, moves it to the key's next expiry, or deletes a placeholder.
    /// The lookup has already deleted what had expired. This keeps the stamp.
    pub(crate) fn renew_index_entry(&mut self, txn: &mut Txn) -> Result<()> {
        let due =
            self.meta.as_ref().filter(|meta| meta.sweep_due_at.is_some_and(|at| at < txn.now_ms()));
        let Some(meta) = due else { return Ok(()) };
        let Some(value) = meta.value.clone() else { return self.replace(txn, None) };
        let mut members_at = value.fields_expire_at;
        if txn.data_type_if_known(value.kind)?.is_none() {
            // Otherwise the entry would stay due, and hold up those behind it.
            members_at = members_at.map(|at| at.max(txn.now_ms() + UNKNOWN_TYPE_DELAY_MS));
        }
        let sweep_due_at = value.expires_at.into_iter().chain(members_at).min();
        self.replace(txn, Some(Meta { sweep_due_at, value: Some(value), ..*meta }))
    }

    /// Removes the key and hands over its value, object included.
    fn take(&mut self, txn: &mut Txn) -> Result<Option<Value>> {
        if self.exists() && !self.is_filtered {
            self.run_triggers(txn, Change::Removing)?;
            self.note_change(txn)?;
        }
        let Some(value) = self.value().cloned() else { return Ok(None) };
        if let Some(name) = self.meta.as_ref().and_then(|meta| meta.long_name) {
            Blob::of_object(name).free(txn)?;
        }
        self.replace(txn, None)?;
        Ok(Some(value))
    }

    /// Stores or deletes the meta record. It decides on `expiry_queue_owner` itself.
    fn replace(&mut self, txn: &mut Txn, mut new: Option<Meta>) -> Result<()> {
        // On a follower only WATCH and the sweeper get here. What has expired is the master's to
        // delete.
        if self.is_filtered {
            return Ok(());
        }
        // The number of ids issued serves as the database's count of changes. So a change that
        // needs no new stamp uses up an id all the same.
        if self.exists() && new.as_ref().is_none_or(|new| Some(new.stamp) == self.stamp()) {
            txn.new_id()?;
        }
        if let Some(new) = &mut new {
            new.expiry_queue_owner = self.choose_index_owner(txn, new);
            if self.meta.as_ref().map(Meta::object_ids) != Some(new.object_ids()) {
                txn.mark_foreign_objects(self.home.keyspace(), new)?;
            }
        }
        let index_entry = |meta: &Option<Meta>| meta.as_ref()?.index_entry();
        let (old_entry, new_entry) = (index_entry(&self.meta), index_entry(&new));
        if let Some((index, time)) = old_entry.filter(|_| old_entry != new_entry) {
            txn.records.delete(layout::expiry_entry(index, time, &self.record)?, MARKER.len())?;
        }
        if let Some((index, time)) = new_entry.filter(|_| old_entry != new_entry) {
            txn.records.put(layout::expiry_entry(index, time, &self.record)?, MARKER)?;
        }
        let record = Key::from_slice(&self.record);
        match &new {
            Some(meta) => txn.records.put(record, meta.encode())?,
            None => txn.records.delete(record, self.value().map_or(0, |value| value.body.len()))?,
        }
        let counts = |meta: &Option<Meta>| match meta {
            Some(meta) => meta.counts(&self.record, txn.registry.object_bytes),
            None => Counts::default(),
        };
        let change = counts(&new).plus(counts(&self.meta), -1);
        txn.note_key_change(self.home.keyspace(), change);
        if self.home.keyspace() != SYSTEM_KEYSPACE {
            txn.events.stats.keys.grown_bytes += change.bytes;
        }
        txn.events.stats.has_changed = true;
        // A stream that is deleted or replaced, for one, ends the wait of its groups' readers.
        let awaited_object = |meta: &Option<Meta>| {
            let value = meta.as_ref()?.value.as_ref()?;
            let id = value.object?.id;
            (txn.registry.data_type(value.kind)?.wakes == Wakes::OnReplacement).then_some(id)
        };
        if awaited_object(&self.meta) != awaited_object(&new) {
            self.wake_waiters(txn);
        }
        self.meta = new;
        Ok(())
    }

    /// Returns the owner of the queue, in the key's slot, that is to list `new`. An entry whose time stays is not moved.
    fn choose_index_owner(&self, txn: &mut Txn, new: &Meta) -> Option<QueueOwner> {
        let time = new.sweep_due_at.filter(|_| new.value.is_some())?;
        match &self.meta {
            Some(old) if old.value.is_some() && old.sweep_due_at == Some(time) => {
                old.expiry_queue_owner
            }
            _ => txn.reserve_queue_in(self.home, EXPIRY_TAG, time).map(|queue| queue.owner),
        }
    }
}

fn first_expiry(value: &Value) -> Option<u64> {
    value.expires_at.into_iter().chain(value.fields_expire_at).min()
}
