//! Caps on sorted sets: rules that say how many members the keys that match a pattern may hold, and how
//! old those may be.
//!
//! A trigger applies them whenever a sorted set is stored, so no command needs to know of them. The
//! rules are in a system table and are cached by its revision, so a write reads no record for them,
//! and yet cannot commit on the strength of rules that have changed.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use rutile_txn::{Error, Result};

use crate::encoding::catalog::Db;
use crate::encoding::codec::{Put, Reader};
use crate::encoding::glob;
use crate::encoding::meta::Kind;
use crate::keyspace::entry::Entry;
use crate::keyspace::events::EventClass;
use crate::keyspace::hooks::{Change, Trigger};
use crate::keyspace::txn::Txn;
use crate::system::table::SystemTable;
use crate::types::sorted_set::{self, ScoreEdge, SortedSet};

/// Over all databases. Every front end holds them in memory, and a write may try each of them.
pub const MAX_RULES: u64 = 1024;
pub const MAX_PATTERN_BYTES: usize = 256;
/// Matching may compare each byte of the pattern with each of the name.
const COMPARISONS_PER_WORK: u64 = 1024;

/// The keyspace events of a trim to a number of members, and of one by age.
const EVENT: &str = "zremrangebyrank";
const AGE_EVENT: &str = "zremrangebyscore";

/// The end of a sorted set that members are removed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The lowest ranks.
    Head = 0,
    Tail = 1,
}

impl Side {
    /// The ranks of the `count` members at this end of a set of `len`.
    pub(crate) fn ranks(self, len: u64, count: u64) -> Range<u64> {
        match self {
            Self::Head => 0..count,
            Self::Tail => len - count..len,
        }
    }
}

/// What a score counts since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds = 0,
    Milliseconds = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaxAge {
    pub seconds: u64,
    pub unit: Unit,
}

impl MaxAge {
    /// How many members are older. They have the lowest ranks.
    pub(crate) fn aged_members(self, txn: &mut Txn, set: &SortedSet) -> Result<u64> {
        let oldest_ms = txn.now_ms() as f64 - self.seconds as f64 * 1000.0;
        let oldest = if self.unit == Unit::Seconds { oldest_ms / 1000.0 } else { oldest_ms };
        set.count_below(txn, ScoreEdge::Before(oldest))
    }
}

/// One with neither `max` nor `max_age` is an exemption: it only keeps other rules and the threshold
/// from its keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub db: Db,
    pub pattern: Bytes,
    pub max: Option<u64>,
    pub side: Side,
    pub max_age: Option<MaxAge>,
}

impl Rule {
    pub fn check(&self) -> std::result::Result<(), RuleRefusal> {
        match self.max {
            Some(0) => Err(RuleRefusal::Zero),
            _ if self.pattern.len() > MAX_PATTERN_BYTES => Err(RuleRefusal::LongPattern),
            _ => Ok(()),
        }
    }

    pub fn is_exemption(&self) -> bool {
        self.max.is_none() && self.max_age.is_none()
    }

    /// How many members a set loses for their age, and how many of the rest for their number.
    pub(crate) fn excess(&self, txn: &mut Txn, set: &SortedSet) -> Result<(u64, u64)> {
        let aged = self.max_age.map_or(Ok(0), |age| age.aged_members(txn, set))?;
        Ok((aged, self.max.map_or(0, |max| (set.len() - aged).saturating_sub(max))))
    }
}

/// Why a rule was not set. Nothing has changed.
#[derive(Debug, thiserror::Error)]
pub enum RuleRefusal {
    #[error("the cap must be at least 1")]
    Zero,
    #[error("the pattern is longer than {MAX_PATTERN_BYTES} bytes")]
    LongPattern,
    #[error("there are {MAX_RULES} rules already")]
    TooMany,
}

/// The rules of all databases: by database, and within one in order of precedence.
#[derive(Default)]
pub struct Rules(Vec<Rule>);

impl Rules {
    pub fn all(&self) -> &[Rule] {
        &self.0
    }

    pub fn of(&self, db: Db) -> &[Rule] {
        let rest = &self.0[self.0.partition_point(|rule| rule.db < db)..];
        &rest[..rest.partition_point(|rule| rule.db == db)]
    }

    pub fn governing(&self, txn: &mut Txn, db: Db, name: &[u8]) -> Result<Option<&Rule>> {
        for rule in self.of(db) {
            // Most rules fail on the plain bytes that they start with, for next to no work.
            let mut plain =
                rule.pattern.iter().take_while(|byte| !b"*?[\\".contains(byte)).zip(name);
            if plain.any(|(wanted, byte)| wanted != byte) {
                continue;
            }
            txn.charge(rule.pattern.len() as u64 * name.len() as u64 / COMPARISONS_PER_WORK)?;
            if glob::matches(&rule.pattern, name) {
                return Ok(Some(rule));
            }
        }
        Ok(None)
    }

    fn load(txn: &mut Txn) -> Result<Self> {
        let fields = SystemTable::CAPS.open(txn)?.all(txn, true)?;
        fields.iter().map(Rule::decode).collect::<Result<_>>().map(Self::in_order)
    }

    /// The rules of one database as they would be if `rule` were set.
    pub(crate) fn with(&self, rule: &Rule) -> Self {
        let others = self.of(rule.db).iter().filter(|other| other.pattern != rule.pattern);
        Self::in_order(others.chain([rule]).cloned().collect())
    }

    fn in_order(mut rules: Vec<Rule>) -> Self {
        // An exact name comes before any pattern, and a longer pattern before a shorter one.
        rules.sort_by_cached_key(|Rule { db, pattern, .. }| {
            let has_wildcards = !glob::split_literal(pattern).1.is_empty();
            (*db, has_wildcards, Reverse(pattern.len()), pattern.clone())
        });
        Self(rules)
    }
}

pub(crate) static TRIGGER: Trigger = Trigger { on_key: enforce, on_swap: swap };

/// The rules as this transaction sees them.
pub fn rules(txn: &mut Txn) -> Result<Arc<Rules>> {
    txn.caches().of_type::<Rules>().get(txn, Rules::load)
}

/// Adds a rule, or replaces the one with the same database and pattern. It trims nothing.
pub fn set(txn: &mut Txn, rule: &Rule) -> Result<std::result::Result<(), RuleRefusal>> {
    if let Err(refusal) = rule.check() {
        return Ok(Err(refusal));
    }
    let (table, field, value) =
        (SystemTable::CAPS.open(txn)?, field(rule.db, &rule.pattern), rule.value());
    match table.get(txn, &field)? {
        None if table.len() >= MAX_RULES => return Ok(Err(RuleRefusal::TooMany)),
        // Applications set their rules at every start, which should disturb no writer.
        Some(old) if old == value => return Ok(Ok(())),
        _ => {}
    }
    let mut table = SystemTable::CAPS.revise(txn)?;
    table.set(txn, field, value, None)?;
    table.save(txn).map(Ok)
}

/// Returns whether there was such a rule.
pub fn remove(txn: &mut Txn, db: Db, pattern: &[u8]) -> Result<bool> {
    let field = field(db, pattern);
    if SystemTable::CAPS.open(txn)?.get(txn, &field)?.is_none() {
        return Ok(false);
    }
    let mut table = SystemTable::CAPS.revise(txn)?;
    table.remove(txn, &field)?;
    table.save(txn).map(|()| true)
}

/// What the operator should know of a rule after a start.
#[derive(Debug)]
pub enum Remark {
    Refused(RuleRefusal),
    /// A command has changed or removed it, and that holds.
    Differs,
    /// Earlier options gave it and these do not. It stays.
    NotGiven,
}

/// The rules that options have given, and that no command has changed since.
pub(crate) fn given_and_in_force(txn: &mut Txn) -> Result<Vec<Rule>> {
    let (given, in_force) = (SystemTable::GIVEN_CAPS.open(txn)?.all(txn, true)?, rules(txn)?);
    let mut given: Vec<_> = given.iter().map(Rule::decode).collect::<Result<_>>()?;
    given.retain(|rule| in_force.of(rule.db).contains(rule));
    Ok(given)
}

/// Sets those of the options' rules that have changed since they were last given, so that a change made
/// by a command outlasts a restart.
pub fn adopt(txn: &mut Txn, given: &[Rule]) -> Result<Vec<(Rule, Remark)>> {
    let (mut last, mut remarks) = (SystemTable::GIVEN_CAPS.open(txn)?, Vec::new());
    for stored in last.all(txn, true)? {
        let old = Rule::decode(&stored)?;
        if given.iter().any(|rule| (rule.db, &rule.pattern) == (old.db, &old.pattern)) {
            continue;
        }
        match rules(txn)?.of(old.db).contains(&old) {
            true => remarks.push((old, Remark::NotGiven)),
            false => _ = last.remove(txn, &stored.0)?,
        }
    }
    for rule in given {
        let field = field(rule.db, &rule.pattern);
        if last.get(txn, &field)? == Some(rule.value()) {
            let is_in_force = rules(txn)?.of(rule.db).contains(rule);
            remarks.extend((!is_in_force).then(|| (rule.clone(), Remark::Differs)));
            continue;
        }
        match set(txn, rule)? {
            Ok(()) => _ = last.set(txn, field, rule.value(), None)?,
            Err(refusal) => remarks.push((rule.clone(), Remark::Refused(refusal))),
        }
    }
    last.save(txn).map(|()| remarks)
}

/// Rules go with their data, so that a swap puts no set over a cap.
fn swap(txn: &mut Txn, first: Db, second: Db) -> Result<()> {
    let rules = rules(txn)?;
    let moving = [rules.of(first), rules.of(second)].concat();
    if moving.is_empty() {
        return Ok(());
    }
    let mut table = SystemTable::CAPS.revise(txn)?;
    for rule in &moving {
        table.remove(txn, &field(rule.db, &rule.pattern))?;
    }
    for rule in &moving {
        let db = if rule.db == first { second } else { first };
        table.set(txn, field(db, &rule.pattern), rule.value(), None)?;
    }
    table.save(txn)
}

/// Trims the sorted set that has just been stored through `entry`, if it breaks its rule.
fn enforce(txn: &mut Txn, entry: &mut Entry, change: Change) -> Result<()> {
    let applies = entry.kind() == Some(Kind::SORTED_SET)
        && matches!(change, Change::Stored | Change::SortedSetNoOp);
    if !applies || txn.catalog().revision == 0 || txn.is_verbatim() {
        return Ok(());
    }
    let rules = rules(txn)?;
    if rules.all().is_empty() {
        return Ok(());
    }
    let (db, name) = entry.db_and_name(txn)?;
    let Some(rule) = rules.governing(txn, db, &name)? else { return Ok(()) };
    let len = entry.value().map_or(Ok(0), sorted_set::len_of)?;
    if rule.max_age.is_none() && rule.max.is_none_or(|max| len <= max) {
        return Ok(());
    }
    let set = SortedSet::open(txn, db, &name)?;
    let (aged, surplus) = rule.excess(txn, &set)?;
    if aged + surplus == 0 {
        return Ok(());
    }
    let over_cap = rule.side.ranks(set.len() - aged, surplus);
    set.trim(txn, [0..aged, over_cap])?;
    *entry = Entry::open(txn, db, &name)?;
    let stats = &mut txn.events.stats.keys;
    stats.capped_writes += 1;
    stats.aged_members += aged;
    stats.capped_members += surplus;
    for (class, event) in events(aged, surplus, !entry.exists()) {
        txn.defer_event(class, event, db, name.clone());
    }
    Ok(())
}

/// The keyspace events of a trim, which are those of the commands that would do the same.
pub(crate) fn events(
    aged: u64,
    surplus: u64,
    is_emptied: bool,
) -> impl Iterator<Item = (EventClass, &'static str)> {
    let all = [
        (aged > 0).then_some((EventClass::SORTED_SET, AGE_EVENT)),
        (surplus > 0).then_some((EventClass::SORTED_SET, EVENT)),
        is_emptied.then_some((EventClass::GENERIC, "del")),
    ];
    all.into_iter().flatten()
}

fn field(db: Db, pattern: &[u8]) -> Bytes {
    let mut out = Vec::new();
    out.number(db.into());
    out.raw(pattern);
    out.into()
}

impl Rule {
    fn value(&self) -> Bytes {
        let mut out = Vec::new();
        out.number(self.max.unwrap_or(0));
        out.byte(self.side as u8);
        if let Some(MaxAge { seconds, unit }) = self.max_age {
            out.number(seconds);
            out.byte(unit as u8);
        }
        out.into()
    }

    fn decode((field, value): &(Bytes, Bytes)) -> Result<Self> {
        let (mut name, mut value) = (Reader(field), Reader(value));
        let (db, max) = (name.small_number()?, value.number()?);
        const MALFORMED: Error = Error::Corrupt("a cap is malformed");
        let side = *[Side::Head, Side::Tail].get(usize::from(value.byte()?)).ok_or(MALFORMED)?;
        let max_age = value.when(!value.is_empty(), |value| {
            let (seconds, unit) = (value.number()?, usize::from(value.byte()?));
            let unit = *[Unit::Seconds, Unit::Milliseconds].get(unit).ok_or(MALFORMED)?;
            Ok(MaxAge { seconds, unit })
        })?;
        let max = (max > 0).then_some(max);
        Ok(Self { db, pattern: name.rest_of(field), max, side, max_age })
    }
}

#[cfg(test)]
mod tests {
    use rutile_kv::{CommitError, Store};

    use super::*;
    use crate::Layout;
    use crate::system::trimming::{self, Pass, ScanPosition};
    use crate::tests::Bench;

    static FEED: Bytes = Bytes::from_static(b"feed");

    fn cap(bench: &Bench, max: u64) {
        let rule =
            Rule { db: 0, pattern: "f*".into(), max: Some(max), side: Side::Head, max_age: None };
        bench.run(|txn| set(txn, &rule)).unwrap();
    }

    fn add(txn: &mut Txn, count: u32) -> Result<()> {
        let members: Vec<Bytes> = (0..count).map(|n| n.to_string().into()).collect();
        let offers: Vec<_> = members.iter().map(|member| (1.0, member)).collect();
        let mut set = SortedSet::open(txn, 0, &FEED)?;
        set.update(txn, &offers, |_, offer| Some(offer))?;
        set.save(txn)
    }

    fn event_names(txn: &mut Txn) -> Vec<Bytes> {
        let names = txn.events.messages().iter().map(|message| message.payload.clone()).collect();
        txn.events.clear();
        names
    }

    #[test]
    fn a_write_depends_on_no_record_of_the_rules_and_still_yields_to_a_change() {
        let (bench, cache) = (Bench::new(), Arc::default());
        let begin = |counters| {
            let transaction = bench.store.begin(&[]).unwrap();
            let mut txn = Txn::with_caches(
                &*transaction,
                bench.layout,
                Some(counters),
                &cache,
                [].into_iter(),
            )
            .unwrap();
            add(&mut txn, 10).unwrap();
            let batch = txn.finish().unwrap().unwrap();
            (transaction, batch)
        };
        cap(&bench, 5);
        let (first, batch) = begin(1);
        first.commit(batch).unwrap();

        let (second, batch) = begin(1);
        let keys: Vec<_> =
            batch.conflict_keys().filter_map(|key| Layout::name_hash_of_record(key)).collect();
        assert_eq!(keys, [bench.layout.name_hash(&FEED)]);
        cap(&bench, 2);
        assert!(matches!(second.commit(batch), Err(CommitError::Conflict)));
    }

    #[test]
    fn a_trim_raises_its_event_after_that_of_the_command() {
        let bench = Bench::new();
        cap(&bench, 5);
        for (count, expected) in [(5, &["zadd"][..]), (6, &["zadd", EVENT])] {
            let names = bench.run(|txn| {
                txn.events.want(EventClass::SORTED_SET | EventClass::KEYSPACE);
                add(txn, count)?;
                txn.events.raise(EventClass::SORTED_SET, "zadd", 0, &FEED);
                txn.raise_deferred_events();
                Ok(event_names(txn))
            });
            assert_eq!(names, expected);
        }
    }

    #[test]
    fn a_pass_comes_down_to_a_cap_in_steps_and_leaves_no_records_behind() {
        let bench = Bench::new();
        bench.run(|txn| add(txn, 1200));
        cap(&bench, 5);
        let sets =
            bench.run(|txn| trimming::survey(txn, ScanPosition::default(), 10, None)).oversized;
        let mut pass = Pass::default();
        for (done, len) in [(0, 688), (0, 176), (1, 5)] {
            let outcome = bench.run(|txn| {
                txn.events.want(EventClass::SORTED_SET | EventClass::KEYSPACE);
                let done = trimming::trim(txn, &sets, None, &mut pass)?;
                Ok((done, SortedSet::open(txn, 0, &FEED)?.len(), event_names(txn)))
            });
            assert_eq!(outcome, (done, len, vec![Bytes::from(EVENT)]));
        }
        assert_eq!((pass.trimmed, pass.removed), (1, 1195));
        bench.sweep();
        assert_eq!(bench.record_tags(), "MM");
    }
}
