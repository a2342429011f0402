//! Changing a key. Every change ends in [`Entry::replace`], which keeps the key counts and the expiry
//! index in step.

use bytes::Bytes;
use rutile_kv::Key;
use rutile_resp::int_bytes;
use rutile_txn::Result;

use super::{Entry, MARKER};
use crate::encoding::catalog::SYSTEM_KEYSPACE;
use crate::encoding::counters::Counts;
use crate::encoding::layout::{self, EXPIRY_TAG, QueueOwner};
use crate::encoding::meta::{Meta, RedisEncoding, Value};
use crate::keyspace::blob::{self, Blob};
use crate::keyspace::events::EventClass;
use crate::keyspace::garbage;
use crate::keyspace::hooks::{Change, Wakes};
use crate::keyspace::touches::Touch;
use crate::keyspace::txn::Txn;

/// How long the sweeper puts off a key whose expired members only a later release can delete.
const UNKNOWN_TYPE_DELAY_MS: u64 = 10 * 60 * 1000;

impl Entry {
    /// Does nothing to a missing key.
    pub fn set_expiry(&mut self, txn: &mut Txn, expires_at: Option<u64>) -> Result<()> {
        let Some(value) = self.value().cloned() else { return Ok(()) };
        let describe = |name: &Bytes| match expires_at {
            Some(at) => vec![vec!["PEXPIREAT".into(), name.clone(), int_bytes(at)]],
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
