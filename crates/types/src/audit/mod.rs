//! Checks that one snapshot's records agree with each other.
//!
//! From each key, its type says which records it reaches and whether they are consistent. Then every
//! record has to be explained: by a key, or by an entry in the garbage queue.

mod garbage;
mod object;
#[cfg(test)]
mod tests;

use foldhash::HashMap;
use rutile_rdb::excerpt;
use rutile_store::{Key, Record};

use self::garbage::Garbage;
pub(crate) use self::object::{Fingerprint, Reach};
use crate::blob::Blob;
use crate::catalog::{Census, Slot};
use crate::codec::Reader;
use crate::layout::{self, Id};
use crate::meta::{Kind, Meta, Object};
use crate::shelf::SHELVES;
use crate::stream::Stream;
use crate::transfer::staging::FIRST_STAGED;
use crate::{Db, Entry, Error, Hash, List, Result, Set, SortedSet, Txn, following};

/// Further problems are only counted.
pub const MAX_LISTED_PROBLEMS: usize = 100;
const RECORDS_PER_PAGE: usize = 512;

#[derive(Debug, Default)]
pub struct Report {
    /// The keys that clients can reach, expired or not.
    pub keys: u64,
    pub records: u64,
    /// Those among the records that the sweeper has yet to delete.
    pub garbage: u64,
    pub problem_count: u64,
    /// The first of them, a line each.
    pub problems: Vec<String>,
}

/// Reads every record. An error means that the check itself could not go on. It keeps 16 bytes for
/// each value that has records of its own, and the garbage queue.
/// `goes_on` is told the number of keys so far, before each record.
pub fn check(txn: &mut Txn, goes_on: &mut dyn FnMut(u64) -> bool) -> Result<Report> {
    let mut audit = Audit::default();
    let mut report = |keys| goes_on(keys).then_some(()).ok_or(Error::Stopped("it was stopped"));
    audit.read_slots(txn)?;
    let (garbage, metas) = (layout::GARBAGE[0], layout::META_TAG);
    audit.each(txn, (&[garbage], &[garbage + 1]), |audit, _, record| audit.garbage.add(record))?;
    audit.each(txn, (&[metas], &[metas + 1]), |audit, txn, record| {
        report(audit.report.keys).and_then(|()| audit.key(txn, record))
    })?;
    audit.compare_counts(txn);
    audit.sort_objects();
    for (first, end) in [(1, garbage), (garbage + 1, metas), (metas + 1, u8::MAX)] {
        audit.each(txn, (&[first], &[end]), |audit, txn, record| {
            report(audit.report.keys).and_then(|()| audit.explain(txn, record))
        })?;
    }
    Ok(audit.report)
}

pub(crate) fn ensure(holds: bool, problem: &'static str) -> Result<()> {
    holds.then_some(()).ok_or(Error::Corrupt(problem))
}

/// The number of a small collection's members, which must differ.
pub(crate) fn count_distinct<'a>(members: impl Iterator<Item = &'a [u8]>) -> Result<u64> {
    let mut seen = foldhash::HashSet::default();
    ensure({ members }.all(|member| seen.insert(member)), "it has a member twice")?;
    Ok(seen.len() as u64)
}

/// Visits the records from `start` up to `end`, a page at a time.
pub(crate) fn pages(
    txn: &mut Txn,
    (start, end): (&[u8], &[u8]),
    mut visit: impl FnMut(&mut Txn, Vec<Record>) -> Result<()>,
) -> Result<()> {
    let mut next = Some(Key::from_slice(start));
    while let Some(start) = next {
        let page = txn.records.scan(&start, end, RECORDS_PER_PAGE)?;
        next = page.get(RECORDS_PER_PAGE - 1).map(|(last, _)| layout::after(last));
        visit(txn, page)?;
    }
    Ok(())
}

#[derive(Default)]
struct Audit {
    report: Report,
    garbage: Garbage,
    /// The last id that each slot has issued.
    counters: HashMap<u32, u64>,
    /// What the slots say, less what has been found.
    census: Census,
    /// The objects that keys own.
    objects: Vec<Id>,
    /// The last object that was found to have no owner, which is one problem however large.
    orphan: Option<Id>,
}

impl Audit {
    fn note(&mut self, place: impl std::fmt::Display, problem: &str) {
        self.report.problem_count += 1;
        if self.report.problems.len() < MAX_LISTED_PROBLEMS {
            self.report.problems.push(format!("{place}: {problem}"));
        }
    }

    /// Damage that `check` finds in a record is noted, and the walk goes on.
    fn each(
        &mut self,
        txn: &mut Txn,
        range: (&[u8], &[u8]),
        mut check: impl FnMut(&mut Self, &mut Txn, &Record) -> Result<()>,
    ) -> Result<()> {
        pages(txn, range, |txn, page| {
            txn.records.prefetch(page.iter().filter_map(counterpart))?;
            for record in &page {
                self.report.records += 1;
                match check(self, txn, record) {
                    Err(Error::Corrupt(problem)) => self.note(describe(txn, &record.0), problem),
                    other => other?,
                }
            }
            Ok(())
        })
    }

    fn read_slots(&mut self, txn: &mut Txn) -> Result<()> {
        for number in txn.catalog().slots.clone() {
            let record = txn.records.get(&layout::slot(number))?;
            match record.map(|record| Slot::decode(Some(&record))) {
                Some(Ok(slot)) => {
                    self.counters.insert(number, slot.counter);
                    self.census.add_all(&slot.census);
                }
                _ => self.note(format_args!("slot {number}"), "it is missing or damaged"),
            }
        }
        self.census.drop_flushed(txn.catalog());
        Ok(())
    }

    fn check_issued(&self, id: Id) -> Result<()> {
        let last = self.counters.get(&id.slot);
        ensure(
            last.is_some_and(|last| id.counter <= *last),
            "it uses an id that is yet to be issued",
        )
    }

    fn key(&mut self, txn: &mut Txn, record @ (key, stored): &Record) -> Result<()> {
        let (meta, (keyspace, stored_name)) = (Meta::decode(stored)?, layout::split_meta(key)?);
        let objects = [meta.long_name, meta.value.as_ref().and_then(|value| value.object)];
        self.objects.extend(objects.iter().flatten().map(|object| object.id));
        let db = txn.catalog().db_of(keyspace);
        let is_garbage = self.garbage.covers(key);
        if db.is_some() {
            self.census.add(keyspace, crate::Counts::default().plus(meta.counts(), -1));
            self.report.keys += u64::from(meta.value.is_some() && db < Some(FIRST_STAGED));
            ensure(!is_garbage, "the sweeper is about to delete it")?;
        } else if meta.value.is_some() {
            self.report.garbage += 1;
            return ensure(is_garbage, "its database was flushed, and nothing will delete it");
        }
        let ids = objects.iter().flatten().map(|object| object.id);
        ids.chain([meta.stamp]).try_for_each(|id| self.check_issued(id))?;
        if let Some(hint) = counterpart(record) {
            ensure(txn.records.get(&hint)?.is_some(), "its expiry hint is missing")?;
        }
        let (Some(value), Some(db)) = (&meta.value, db) else {
            return ensure(meta.hint_at.is_some(), "it is a placeholder that nothing will delete");
        };
        let mut due = value.expires_at.into_iter().chain(value.fields_expire_at);
        let is_hinted = due.all(|due| meta.hint_at.is_some_and(|hint| hint <= due));
        ensure(is_hinted, "it expires before its hint")?;

        let name = match (layout::plain_name(stored_name)?, meta.long_name) {
            (Some(name), None) => name.to_vec().into(),
            (None, Some(object)) => self.long_name(txn, object)?,
            _ => return Err(Error::Corrupt("its long name is missing or out of place")),
        };
        ensure(txn.layout.named(layout::metas(keyspace), &name) == *key, "a lookup would miss it")?;
        // An import may be in the middle of it.
        if is_staged(db) {
            return Ok(());
        }
        let (entry, mut reach) = (Entry::as_stored(key.clone(), Some(stored))?, Reach::default());
        match (value.kind, value.object) {
            (Kind::String, object) => object.into_iter().for_each(|it| reach.sparse_blob(it)),
            (Kind::Hash, _) => Hash::of(entry)?.audit(txn, &mut reach)?,
            (Kind::List, _) => List::of(entry)?.audit(txn, &mut reach)?,
            (Kind::Set, _) => Set::of(entry)?.audit(txn, &mut reach)?,
            (Kind::SortedSet, _) => SortedSet::of(entry)?.audit(txn, &mut reach)?,
            (Kind::Stream, _) => Stream::of(entry)?.map_or(Ok(()), |s| s.audit(txn, &mut reach))?,
        }
        value.object.map_or(Ok(()), |object| reach.compare(txn, object.id, &self.garbage))
    }

    fn long_name(&self, txn: &mut Txn, object: Object) -> Result<bytes::Bytes> {
        let (blob, mut reach) = (Blob::of_object(object), Reach::default());
        reach.blob(blob)?;
        reach.compare(txn, object.id, &self.garbage)?;
        blob.read_all(txn)
    }

    fn compare_counts(&mut self, txn: &Txn) {
        for (keyspace, excess) in std::mem::take(&mut self.census).iter() {
            let problem = format!(
                "its counts are off by {} keys, {} that expire and {} with a hint",
                excess.keys, excess.expiring, excess.hinted
            );
            self.note(place(txn.catalog().db_of(keyspace)), &problem);
        }
    }

    fn sort_objects(&mut self) {
        let mut objects = std::mem::take(&mut self.objects);
        objects.sort_unstable();
        for same in objects.chunk_by(Id::eq).filter(|same| same.len() > 1) {
            self.note(describe_record(&layout::object(same[0])), "several keys own it");
        }
        self.objects = objects;
    }

    /// Finds the reason for a record that is neither a key's own nor in the garbage queue.
    fn explain(&mut self, txn: &mut Txn, record @ (key, _): &Record) -> Result<()> {
        if self.garbage.covers(key) {
            self.report.garbage += 1;
            return Ok(());
        }
        match &key[..] {
            [layout::OBJECT_TAG, rest @ ..] => {
                let id = Id::decode(&mut Reader(rest))?;
                let is_owned = self.objects.binary_search(&id).is_ok();
                ensure(is_owned || self.orphan.replace(id) == Some(id), "no key owns it")
            }
            [layout::HINT_TAG, ..] => {
                let meta = counterpart(record).ok_or(Error::Corrupt("it is malformed"))?;
                let stored = txn.records.get(&meta)?;
                let hint = stored.and_then(|stored| counterpart(&(meta, stored)));
                ensure(hint.as_ref() == Some(key), "it is an expiry hint that no key has")
            }
            [layout::SLOT_TAG, number @ ..] => {
                let is_listed = txn.catalog().slots.contains(&Reader(number).small_number()?);
                ensure(is_listed, "it is a slot that the catalog lacks")
            }
            layout::LINK => following::Link::last(txn).map(drop),
            layout::FORMAT | layout::CATALOG | layout::STAGE => Ok(()),
            _ => ensure(key.starts_with(layout::SEATS), "it is of no known kind"),
        }
    }
}

/// A key's expiry hint, or a hint's key.
fn counterpart((key, value): &Record) -> Option<Key> {
    if let [layout::HINT_TAG, rest @ ..] = &key[..] {
        let mut reader = Reader(rest);
        reader.number().and_then(|_| reader.raw(1 + layout::TIME_BYTES)).ok()?;
        return layout::split_meta(reader.0).is_ok().then(|| reader.0.into());
    }
    let (keyspace, _) = layout::split_meta(key).ok()?;
    let (queue, time) = Meta::decode(value).ok()?.hint(keyspace)?;
    layout::hint(queue, time, key).ok()
}

fn is_staged(db: Db) -> bool {
    (FIRST_STAGED..SHELVES).contains(&db)
}

fn place(db: Option<Db>) -> String {
    match db {
        None => "a flushed database".into(),
        Some(SHELVES) => "the shelves".into(),
        Some(db) if is_staged(db) => "an import".into(),
        Some(db) => format!("database {db}"),
    }
}

fn describe(txn: &Txn, record: &[u8]) -> String {
    let key = layout::split_meta(record).ok().and_then(|(keyspace, name)| {
        let (name, db) = (layout::plain_name(name).ok()??, txn.catalog().db_of(keyspace));
        Some(format!("key \"{}\" in {}", excerpt(name), place(db)))
    });
    key.unwrap_or_else(|| describe_record(record))
}

fn describe_record(record: &[u8]) -> String {
    format!("record \"{}\"", excerpt(record))
}
