//! What a rule would remove, found without changing anything.

use std::cmp::Reverse;

use bytes::Bytes;
use rutile_txn::Result;

use crate::encoding::glob;
use crate::encoding::meta::Kind;
use crate::keyspace::databases::Live;
use crate::keyspace::entry::Entry;
use crate::keyspace::positions;
use crate::keyspace::txn::Txn;
use crate::keyspace::walk::MetaRecords;
use crate::system::caps::{self, Rule, Rules};
use crate::types::sorted_set::SortedSet;

/// The walk reads this many keys at a time, so that its memory does not follow the database.
const PAGE_KEYS: u64 = 1000;
const LISTED_SETS: usize = 10;

#[derive(Default)]
pub struct Preview {
    /// The sorted sets that the rule would govern.
    pub sets: u64,
    pub trimmed_sets: u64,
    pub emptied_sets: u64,
    pub removed_members: u64,
    /// Those among them that are too old.
    pub aged_members: u64,
    /// The sets that would lose most, and how many members each.
    pub largest: Vec<(Bytes, u64)>,
    /// Where to go on, or 0 after the last key.
    pub cursor: u64,
}

/// Looks at about `count` keys of the rule's database, from a SCAN cursor on.
pub fn preview(txn: &mut Txn, rule: &Rule, cursor: u64, mut count: u64) -> Result<Preview> {
    let (rules, mut preview) = (caps::rules(txn)?.with(rule), Preview::default());
    let keyspace = txn.resolve_binding(rule.db)?.keyspace;
    if let (name, []) = glob::split_literal(&rule.pattern) {
        let record = txn.layout.meta_key_in(keyspace, &name);
        txn.records.add_to_read_set(&record);
        let stored = txn.records.get(&record)?;
        stored.map(|stored| preview.add(txn, &rules, rule, (record, stored))).transpose()?;
        return Ok(preview);
    }
    txn.depend_on(Some(keyspace))?;
    preview.cursor = cursor;
    loop {
        let (keys, page_keys) = (MetaRecords::of(keyspace), count.min(PAGE_KEYS));
        let (records, next) = positions::page(txn, &keys, preview.cursor, page_keys as usize)?;
        records.into_iter().try_for_each(|record| preview.add(txn, &rules, rule, record))?;
        (preview.cursor, count) = (next, count - page_keys);
        if next == 0 || count == 0 {
            return Ok(preview);
        }
    }
}

impl Preview {
    fn add(
        &mut self,
        txn: &mut Txn,
        rules: &Rules,
        rule: &Rule,
        record: rutile_kv::Record,
    ) -> Result<()> {
        let key = Live::of(record, txn.now_ms())?;
        let Some(key) = key.filter(|key| key.value.kind == Kind::SORTED_SET) else { return Ok(()) };
        let name = key.name(txn)?;
        if rules.governing(txn, rule.db, &name)? != Some(rule) {
            return Ok(());
        }
        let set = SortedSet::of(Entry::detached(&key.value))?;
        let (aged, surplus) = rule.excess(txn, &set)?;
        self.sets += 1;
        if let removed @ 1.. = aged + surplus {
            self.trimmed_sets += 1;
            self.emptied_sets += u64::from(removed == set.len());
            self.removed_members += removed;
            self.aged_members += aged;
            self.largest.push((name, removed));
            self.largest.sort_by_key(|(name, removed)| (Reverse(*removed), name.clone()));
            self.largest.truncate(LISTED_SETS);
        }
        Ok(())
    }
}
