//! Where each shard's keys are, and the steps that delete or move the keys of whole slots.
//!
//! That work can be too much for one transaction, so it is noted in the shard and done in steps. A
//! shard's stream must wait while it [has steps](Shard::has_steps), and other shards need not.
//!
//! Scans are not checked for conflicts. They need not be here, since every transaction that writes a
//! key while following also rewrites the replication state.

use std::ops::RangeInclusive;

use bytes::Bytes;
use rutile_txn::Result;

use super::{Cluster, Shard, SlotSet};
use crate::encoding::catalog::{Db, FIRST_ASIDE};
use crate::encoding::slot::Slot;
use crate::keyspace::entry::Entry;
use crate::keyspace::share::{first_cursor, names_to_move, slot_at, stored_names};
use crate::keyspace::txn::Txn;
use crate::system::replication::Phase;

/// The only database of a Redis Cluster.
const SHOWN: Db = 0;
/// One step deletes or moves about this many keys, in at most this many runs of slots.
const KEYS_PER_STEP: usize = 1000;
const RANGES_PER_STEP: usize = 64;
const KEYS_PER_COUNT: usize = 10_000;

impl Shard {
    fn aside_db(&self) -> Db {
        FIRST_ASIDE + 2 * self.id
    }

    /// Where a snapshot is loaded while the shard's earlier keys are still shown.
    fn incoming_db(&self) -> Db {
        self.aside_db() + 1
    }

    /// The database in which a command of this shard finds the keys of `slot`.
    pub fn place(&mut self, txn: &mut Txn, slot: Slot) -> Result<Db> {
        if self.held.contains(slot) && !self.flushed.contains(slot) && !self.aside.contains(slot) {
            return Ok(SHOWN);
        }
        // The same transaction has trimmed the slot, and the steps must not delete what it writes now.
        while self.trimmed.contains(slot) {
            self.step(txn)?;
        }
        self.aside.insert(slot);
        open_hidden(txn, self.aside_db())
    }

    /// Deletes all its keys.
    pub fn flush(&mut self, txn: &mut Txn) -> Result<()> {
        self.forget_keys();
        discard_hidden(txn, self.aside_db())
    }

    /// [`Self::flush`], less discarding the hidden database.
    pub(super) fn forget_keys(&mut self) {
        self.flushed.clone_from(&self.held);
        self.aside.clear();
        self.trimmed.clear();
        self.cursor = 0;
    }

    /// Deletes its keys in some slots.
    pub fn trim(&mut self, slots: &SlotSet) {
        self.flushed |= slots & &self.held;
        self.trimmed |= slots & &self.aside;
        self.cursor = 0;
    }

    /// An empty database for a snapshot that is to replace its keys.
    pub fn open_incoming(&self, txn: &mut Txn) -> Result<Db> {
        discard_hidden(txn, self.incoming_db())?;
        open_hidden(txn, self.incoming_db())
    }

    /// Replaces its keys with those of that snapshot, which are in `slots`.
    pub fn switch_to_incoming(&mut self, txn: &mut Txn, slots: &SlotSet) -> Result<()> {
        self.flush(txn)?;
        // With the empty slots in between, a step can move a whole run of slots.
        self.aside = slots | &self.held;
        let catalog = txn.edit_catalog()?;
        let keyspace = catalog.binding(self.incoming_db()).keyspace;
        catalog.unbind(self.incoming_db());
        catalog.bind(self.aside_db(), keyspace);
        Ok(())
    }

    pub fn has_steps(&self) -> bool {
        !(self.trimmed.is_empty() && self.flushed.is_empty() && self.aside.is_disjoint(&self.held))
    }

    /// Does a bounded part of the deleting or moving that is due.
    pub fn step(&mut self, txn: &mut Txn) -> Result<()> {
        let aside_db = self.aside_db();
        if !self.trimmed.is_empty() {
            let done = take_keys(txn, aside_db, None, &self.trimmed, &mut self.cursor)?;
            self.trimmed = &self.trimmed - &done;
            self.aside = &self.aside - &done;
            return Ok(());
        }
        // A slot's new keys are moved in as soon as its old ones are gone, so that clients miss few.
        if self.movable_slots().is_empty() {
            let done = take_keys(txn, SHOWN, None, &self.flushed, &mut self.cursor)?;
            self.flushed = &self.flushed - &done;
        }
        let done = take_keys(txn, aside_db, Some(SHOWN), &self.movable_slots(), &mut self.cursor)?;
        self.aside = &self.aside - &done;
        Ok(())
    }

    fn movable_slots(&self) -> SlotSet {
        (&self.aside & &self.held) - &self.flushed
    }

    /// The keys that clients see of it.
    pub fn count_shown(&self) -> KeyCount {
        KeyCount { db: SHOWN, slots: self.held.clone(), cursor: 0, total: 0 }
    }

    /// The keys that it has aside in the slots that `holder` holds.
    pub fn count_aside(&self, holder: &Self) -> KeyCount {
        KeyCount { db: self.aside_db(), slots: &self.aside & &holder.held, cursor: 0, total: 0 }
    }

    fn discard_hidden(&self, txn: &mut Txn) -> Result<()> {
        discard_hidden(txn, self.aside_db())?;
        discard_hidden(txn, self.incoming_db())
    }
}

/// A count of keys that may take several transactions.
#[derive(Clone)]
pub struct KeyCount {
    db: Db,
    /// Those that are left to count, the first from `cursor` on.
    slots: SlotSet,
    cursor: u64,
    pub total: u64,
}

impl KeyCount {
    pub fn is_done(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn step(mut self, txn: &mut Txn) -> Result<Self> {
        let Some((first, last)) = self.slots.ranges().next().map(RangeInclusive::into_inner) else {
            return Ok(self);
        };
        let start = self.cursor.max(first_cursor(first));
        let names;
        (names, self.cursor) = stored_names(txn, self.db, start, last + 1, KEYS_PER_COUNT)?;
        self.total += names.len() as u64;
        if self.cursor == 0 {
            self.slots = &self.slots - SlotSet::from_iter([first..=last]);
        }
        Ok(self)
    }
}

impl Cluster {
    pub fn has_steps(&self) -> bool {
        self.shards.iter().any(|shard| shard.has_steps() || shard.phase == Phase::Ended)
    }

    /// Does one step of one shard, or removes a shard that has left and has no keys any more.
    pub fn step(&mut self, txn: &mut Txn) -> Result<()> {
        let is_gone = |shard: &Shard| shard.phase == Phase::Ended && !shard.has_steps();
        if let Some(at) = self.shards.iter().position(is_gone) {
            return self.shards.remove(at).discard_hidden(txn);
        }
        self.shards.iter_mut().find(|shard| shard.has_steps()).map_or(Ok(()), |it| it.step(txn))
    }

    /// The slots in which a shard has keys aside, and waits for another to give way.
    pub fn contested_slots(&self) -> SlotSet {
        self.members().fold(SlotSet::new(), |all, shard| all | (&shard.aside - &shard.held))
    }

    /// Gives a slot whose holder has no keys in it to a shard that has some aside. It only reads, and
    /// returns whether anything has changed.
    pub fn hand_over(&mut self, txn: &mut Txn, slot: Slot) -> Result<bool> {
        let holder = self.shards.iter().position(|shard| shard.held.contains(slot));
        let is_busy = |shard: &Shard| {
            !shard.has_snapshot()
                || shard.flushed.contains(slot)
                || shard.trimmed.contains(slot)
                || shard.held.contains(slot) && shard.aside.contains(slot)
        };
        for at in (0..self.shards.len()).filter(|at| Some(*at) != holder) {
            let shard = &mut self.shards[at];
            if !shard.aside.contains(slot) || is_busy(shard) {
                continue;
            }
            if !has_keys(txn, shard.aside_db(), slot..=slot)? {
                return Ok(shard.aside.remove(slot));
            }
            if holder.is_some_and(|holder| is_busy(&self.shards[holder]))
                || has_keys(txn, SHOWN, slot..=slot)?
            {
                continue;
            }
            holder.map(|holder| self.shards[holder].held.remove(slot));
            return Ok(self.shards[at].held.insert(slot));
        }
        Ok(false)
    }

    /// Why database 0 is not yet all that the streams have said, if that is so.
    pub fn obstacle(&self, txn: &mut Txn) -> Result<Option<String>> {
        if let Some(Shard { host, port, .. }) = self.members().find(|shard| !shard.has_snapshot()) {
            return Ok(Some(format!("the snapshot of {host}:{port} has not been loaded")));
        }
        for shard in &self.shards {
            let mut moving = shard.flushed.first();
            for range in shard.aside.ranges() {
                if moving.is_none() && has_keys(txn, shard.aside_db(), range.clone())? {
                    moving = Some(*range.start());
                }
            }
            if let Some(slot) = moving {
                return Ok(Some(format!(
                    "the keys of slot {slot} are still being moved or deleted"
                )));
            }
        }
        Ok(None)
    }

    /// Leaves all that is hidden to the sweeper.
    pub fn discard(&self, txn: &mut Txn) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.discard_hidden(txn))
    }
}

fn open_hidden(txn: &mut Txn, db: Db) -> Result<Db> {
    if txn.resolve_binding(db)?.epoch == 0 {
        let catalog = txn.edit_catalog()?;
        let keyspace = catalog.new_keyspace();
        catalog.bind(db, keyspace);
    }
    Ok(db)
}

fn discard_hidden(txn: &mut Txn, db: Db) -> Result<()> {
    let binding = txn.resolve_binding(db)?;
    if binding.epoch == 0 {
        return Ok(());
    }
    txn.edit_catalog()?.unbind(db);
    txn.discard_keyspace(binding.keyspace)
}

fn has_keys(txn: &mut Txn, db: Db, slots: RangeInclusive<Slot>) -> Result<bool> {
    let mut cursor = first_cursor(*slots.start());
    loop {
        let (names, next) = stored_names(txn, db, cursor, slots.end() + 1, 1)?;
        if !names.is_empty() || next == 0 {
            return Ok(!names.is_empty());
        }
        cursor = next;
    }
}

/// Moves the first keys in `slots` to `target`, or without one deletes them. Returns the slots that
/// it has emptied.
fn take_keys(
    txn: &mut Txn,
    db: Db,
    target: Option<Db>,
    slots: &SlotSet,
    cursor: &mut u64,
) -> Result<SlotSet> {
    let (mut done, mut taken) = (SlotSet::new(), 0);
    let list = if target.is_some() { names_to_move } else { stored_names };
    for range in slots.ranges().take(RANGES_PER_STEP) {
        let (first, last) = range.into_inner();
        // Starting past what has been taken spares a scan over the deletions.
        let start = if slot_at(*cursor) == first { *cursor } else { first_cursor(first) };
        let names;
        (names, *cursor) = list(txn, db, start, last + 1, KEYS_PER_STEP)?;
        txn.verbatim(|txn| take(txn, db, target, &names))?;
        taken += names.len();
        done.extend(first..if *cursor == 0 { last + 1 } else { slot_at(*cursor) });
        if *cursor != 0 || taken >= KEYS_PER_STEP {
            break;
        }
    }
    Ok(done)
}

fn take(txn: &mut Txn, db: Db, target: Option<Db>, names: &[Bytes]) -> Result<()> {
    for db in target.into_iter().chain([db]) {
        txn.prefetch(db, names.iter().map(|name| &name[..]))?;
    }
    for name in names {
        let mut entry = Entry::open(txn, db, name)?;
        match target {
            Some(target) => {
                let mut target = Entry::open(txn, target, name)?;
                entry.move_to(txn, &mut target)?;
            }
            None => drop(entry.delete(txn)?),
        }
    }
    Ok(())
}
