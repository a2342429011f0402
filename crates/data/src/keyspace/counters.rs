//! How a transaction uses the counters records: for ids, for key counts, and as a fence.
//!
//! Every commit rewrites a counters record that covers each keyspace that it uses. One at the root
//! covers them all, and one in a slot covers that slot's keyspace. So:
//!
//! - A change to the catalog rewrites all that cover what it concerns, and so conflicts with every
//!   writer that has relied on that.
//! - A writer that has read a whole keyspace has all that cover it in its read set.
//! - A transaction that has locked them all runs with no other writer.

use rutile_kv::Key;
use rutile_txn::{Buffer, Result};

use crate::encoding::catalog::{Binding, Catalog, Db, MAX_SPREAD, SYSTEM_DB};
use crate::encoding::counters::{CountersRecord, Counts, KeyspaceCounts, queue_owner};
use crate::encoding::layout::{self, COUNTERS_TAG, Home, Id, Keyspace, SlotQueue};
use crate::keyspace::txn::Txn;

/// A keyspace is spread once it has this many keys. Counting it then reads a record for each slot,
/// which is about what reading its keys would cost.
pub const SPREAD_KEYS: i64 = 8192;
/// This many members of large values weigh as much as a key.
const MEMBERS_PER_KEY: i64 = 32;
/// This many keys are added to a read set in about a microsecond.
const KEYS_PER_WORK: u64 = 16;

/// The counters records that a transaction writes through.
#[derive(Default)]
pub(super) struct CountersWriter {
    /// The number of its worker's record at the root.
    pub number: u32,
    /// The slot whose record it uses in place of that.
    slot: Option<Home>,
    /// It has changed a keyspace that the slot's record does not cover.
    has_left_keyspace: bool,
    /// The record that it uses, as the transaction found it.
    stored: CountersRecord,
    last_id: Id,
}

impl CountersWriter {
    /// A transaction without a `number` only reads, and issues no id.
    pub fn begin(records: &mut Buffer, number: Option<u32>, slot: Option<Home>) -> Result<Self> {
        let Some(number) = number else { return Ok(Self::default()) };
        let (issuer, key) = match slot {
            Some(home) => (home.0, home.key(COUNTERS_TAG)),
            None => (number.into(), layout::counters(number)),
        };
        let stored = read(records, &key)?;
        let last_id = Id { issuer, serial: stored.last_serial, home: Home::ROOT };
        Ok(Self { number, slot, has_left_keyspace: false, stored, last_id })
    }

    /// Whether this transaction has issued the id.
    pub fn has_issued(&self, id: Id) -> bool {
        id.issuer == self.last_id.issuer
            && id.serial > self.stored.last_serial
            && id.serial <= self.last_id.serial
    }
}

pub(super) fn read(records: &mut Buffer, key: &[u8]) -> Result<CountersRecord> {
    CountersRecord::decode(records.get(key)?.as_deref())
}

/// The counters records that cover a keyspace, or any keyspace.
pub fn covering(catalog: &Catalog, only: Option<Keyspace>) -> Vec<Key> {
    let spread =
        catalog.spread_keyspaces().filter(|spread| only.is_none_or(|only| only == *spread));
    let in_slots = spread.flat_map(Home::all_of).map(|it| it.key(COUNTERS_TAG));
    in_slots.chain(catalog.counters.iter().copied().map(layout::counters)).collect()
}

/// Whether a keyspace of this size is worth spreading, in a store that has regions.
pub fn is_large(counts: Counts) -> bool {
    counts.keys.saturating_add(counts.members / MEMBERS_PER_KEY) >= SPREAD_KEYS
}

impl Txn<'_> {
    /// Where a database is. A slot's counters record vouches only for its own database, so for any
    /// other this reads the catalog, and has the commit go through the root too.
    pub(crate) fn resolve_binding(&mut self, db: Db) -> Result<Binding> {
        let binding = self.catalog().binding(db);
        if db == SYSTEM_DB || self.vouched_by.is_none_or(|it| it.keyspace() == binding.keyspace) {
            return Ok(binding);
        }
        self.read_whole_catalog()?;
        Ok(self.catalog().binding(db))
    }

    pub(crate) fn new_id(&mut self) -> Result<Id> {
        self.records.require_writable()?;
        self.writer.last_id.serial += 1;
        Ok(self.writer.last_id)
    }

    /// The id of a new object. Where there are regions, it lives next to its key.
    pub(crate) fn new_object_id(&mut self) -> Result<Id> {
        let home = if self.records.snapshot().is_partitioned() { self.home } else { Home::ROOT };
        Ok(Id { home, ..self.new_id()? })
    }

    /// Whether this transaction has made the object, so that the store has none of its records.
    pub(crate) fn has_made(&self, object: Id) -> bool {
        self.writer.has_issued(object)
    }

    /// This front end's queue in `home`, if the keyspace has queues in its slots. The caller is about
    /// to add an entry with this time.
    pub(super) fn reserve_queue_in(&mut self, home: Home, tag: u8, time: u64) -> Option<SlotQueue> {
        let queue = SlotQueue { home, tag, owner: queue_owner(self.writer.number) };
        let is_spread = self.catalog().is_spread(home.keyspace());
        is_spread.then_some(queue).inspect(|queue| self.footprint.queued.note(*queue, time))
    }

    /// Notes a change to a key. It is called for each, even if no count changes.
    pub(crate) fn note_key_change(&mut self, keyspace: Keyspace, change: Counts) {
        self.footprint.changes_keys_or_catalog = true;
        self.writer.has_left_keyspace |=
            self.writer.slot.is_some_and(|it| it.keyspace() != keyspace);
        if change != Counts::default() {
            self.changes.key_counts.add(keyspace, change);
        }
    }

    /// Makes the commit fail if anyone else first changes a key in this keyspace, or in any.
    pub(crate) fn depend_on(&mut self, only: Option<Keyspace>) -> Result<()> {
        if self.records.require_writable().is_err() || self.dependencies.contains(&only) {
            return Ok(());
        }
        self.read_whole_catalog()?;
        self.records.add_to_read_set(layout::CATALOG);
        let keys = covering(&self.stored.catalog, only);
        keys.iter().for_each(|key| self.records.add_to_read_set(key));
        self.dependencies.push(only);
        self.records.charge(keys.len() as u64 / KEYS_PER_WORK)
    }

    /// The counts of one keyspace, or of every keyspace that is in use and holds keys.
    pub(crate) fn read_key_counts(&mut self, only: Option<Keyspace>) -> Result<KeyspaceCounts> {
        self.depend_on(only)?;
        let mut total = self.sum_counters(only)?.key_counts;
        total.add_all(&self.changes.key_counts);
        total.drop_flushed(self.catalog());
        let Some(only) = only else { return Ok(total) };
        let mut one = KeyspaceCounts::default();
        one.add(only, total.of(only));
        Ok(one)
    }

    /// The stored counts of the keyspaces that are not spread, which the root alone covers.
    pub(crate) fn counts_at_root(&mut self) -> Result<KeyspaceCounts> {
        let mut counts = self.sum_counters(Some(Home::ROOT.keyspace()))?.key_counts;
        counts.drop_flushed(self.catalog());
        self.catalog().spread_keyspaces().for_each(|spread| _ = counts.take(spread));
        Ok(counts)
    }

    /// How many ids had been issued when the transaction began. Every change to a key takes one.
    pub(crate) fn issued_ids(&mut self) -> Result<u64> {
        Ok(self.sum_counters(None)?.last_serial.wrapping_add(self.stored.catalog.retired_ids))
    }

    fn sum_counters(&mut self, only: Option<Keyspace>) -> Result<CountersRecord> {
        self.read_whole_catalog()?;
        let keys = covering(&self.stored.catalog, only);
        self.records.prefetch(keys.iter().cloned())?;
        let mut sum = CountersRecord::default();
        for key in keys {
            let one = read(&mut self.records, &key)?;
            sum.last_serial = sum.last_serial.wrapping_add(one.last_serial);
            sum.key_counts.add_all(&one.key_counts);
        }
        Ok(sum)
    }

    /// A keyspace that has grown large enough to be spread, if the store has regions.
    pub(crate) fn keyspace_to_spread(&self, counts: &KeyspaceCounts) -> Option<Keyspace> {
        let has_regions = self.records.snapshot().is_partitioned();
        let large = counts.iter().filter(|(_, counts)| has_regions && is_large(*counts));
        large.map(|(keyspace, _)| keyspace).find(|keyspace| self.can_spread(*keyspace))
    }

    fn can_spread(&self, keyspace: Keyspace) -> bool {
        let catalog = self.catalog();
        catalog.spread.len() < MAX_SPREAD
            && !catalog.is_spread(keyspace)
            && catalog.db_of(keyspace).is_some_and(|db| db != SYSTEM_DB)
    }

    /// Gives a keyspace a counters record and queues in each slot. What is at the root stays valid.
    pub(crate) fn spread(&mut self, keyspace: Keyspace) -> Result<()> {
        if self.can_spread(keyspace) {
            self.edit_catalog()?.spread.push((keyspace, 0));
        }
        Ok(())
    }

    pub(super) fn write_counters_and_catalog(&mut self) -> Result<()> {
        let is_catalog_changed = self.changes.catalog.is_some();
        let CountersWriter { number, slot, has_left_keyspace, last_id, .. } = self.writer;
        let mut counts = std::mem::take(&mut self.changes.key_counts);
        let mut counters =
            CountersRecord { last_serial: last_id.serial, ..self.writer.stored.clone() };
        if let Some(home) = slot {
            counters.key_counts.add(home.keyspace(), counts.take(home.keyspace()));
            self.records.put(home.key(COUNTERS_TAG), counters.encode())?;
            if !has_left_keyspace && self.vouched_by.is_some() {
                return Ok(());
            }
            self.records.prefetch([layout::CATALOG.into(), layout::counters(number)])?;
            self.read_whole_catalog()?;
            counters = read(&mut self.records, &layout::counters(number))?;
        }
        counters.key_counts.add_all(&counts);
        self.records.put(layout::counters(number), counters.encode())?;
        if !self.catalog().counters.contains(&number) {
            self.edit_catalog()?.counters.push(number);
        }
        let Some(mut catalog) = self.changes.catalog.as_deref().cloned() else { return Ok(()) };
        if is_catalog_changed {
            catalog.version += 1;
            self.rewrite_counters(&mut catalog)?;
        }
        self.records.put(layout::CATALOG.into(), catalog.encode())
    }

    /// Brings the counters records in line with a new catalog: all at the root, and those in the
    /// slots of each keyspace that the change concerns.
    fn rewrite_counters(&mut self, catalog: &mut Catalog) -> Result<()> {
        let before = &self.stored.catalog;
        let at_root = catalog.counters.iter().copied().map(layout::counters);
        self.records.prefetch(at_root.clone())?;
        for key in at_root {
            let mut counters = read(&mut self.records, &key)?;
            counters.key_counts.drop_flushed(catalog);
            self.records.put(key, counters.encode())?;
        }
        let added = catalog.spread_keyspaces().filter(|keyspace| !before.is_spread(*keyspace));
        let all = before.spread_keyspaces().chain(added);
        let concerned: Vec<_> =
            all.filter(|keyspace| !before.agrees_on(catalog, *keyspace)).collect();
        for keyspace in concerned {
            let keys = Home::all_of(keyspace).map(|home| home.key(COUNTERS_TAG));
            let (existed, stays) = (before.is_spread(keyspace), catalog.is_spread(keyspace));
            self.records.prefetch(keys.clone().filter(|_| existed))?;
            for key in keys {
                let old = if existed { read(&mut self.records, &key)? } else { Default::default() };
                if stays {
                    let new = CountersRecord { catalog_version: catalog.version, ..old };
                    self.records.put(key, new.encode())?;
                } else {
                    catalog.retired_ids = catalog.retired_ids.wrapping_add(old.last_serial);
                    self.records.delete(key, 0)?;
                }
            }
            let entry = catalog.spread.iter_mut().find(|(spread, _)| *spread == keyspace);
            entry.into_iter().for_each(|(_, version)| *version = catalog.version);
        }
        Ok(())
    }
}
