//! Telling others of a key: eviction, subscribers, the change log, client-side caches and blocked clients.

use bytes::Bytes;
use rutile_txn::Result;

use super::Entry;
use crate::encoding::catalog::{FIRST_STAGED, SYSTEM_KEYSPACE};
use crate::encoding::layout::{self, Layout};
use crate::keyspace::effects::{LoggedKey, Words};
use crate::keyspace::events::EventClass;
use crate::keyspace::touches::Touch;
use crate::keyspace::txn::Txn;

impl Entry {
    /// Notes a use of the key, if the eviction policy wants to hear of any.
    pub fn touch(&self, txn: &mut Txn, touch: Touch) {
        if txn.events.touches.wanted.creations {
            txn.events.touches.note(self.id(), touch);
        }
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
    pub(super) fn note_change(&self, txn: &mut Txn) -> Result<()> {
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

    /// Has the clients that are blocked on this key look at it again.
    pub(crate) fn wake_waiters(&self, txn: &mut Txn) {
        let key = Layout::name_hash_of_record(&self.record);
        if txn.ready_keys.keys.last() != key.as_ref() {
            txn.ready_keys.keys.extend(key);
        }
    }
}
