//! Checks that one snapshot's records agree with each other.
//!
//! From each key, its type says which records it uses and whether they are consistent. Then every
//! record has to be explained: by a key, by an entry in the garbage queue, or by a purge order.

mod garbage;
#[cfg(test)]
pub(crate) mod tests;

use foldhash::HashMap;
use rutile_kv::{Key, Record};
use rutile_rdb::excerpt;
use rutile_txn::{Error, Result};

use self::garbage::Garbage;
use crate::encoding::catalog::{Db, FIRST_ASIDE, FIRST_STAGED, SYSTEM_DB};
use crate::encoding::codec::Reader;
use crate::encoding::counters::{CountersRecord, Counts, KeyspaceCounts};
use crate::encoding::layout::{
    self, COUNTERS_TAG, GARBAGE_TAG, Home, Id, KEYSPACE_TAG, META_TAG, PURGE_TAG,
};
use crate::encoding::meta::{Meta, Object};
use crate::keyspace::blob::Blob;
use crate::keyspace::check::{RECORDS_PER_PAGE, UsedRecords, ensure, for_each_page};
use crate::keyspace::entry::Entry;
use crate::keyspace::txn::Txn;
use crate::keyspace::{counters, walk};
use crate::system::replication::ReplicationState;

/// Further problems are only counted.
pub const MAX_LISTED_PROBLEMS: usize = 100;

#[derive(Debug, Default)]
pub struct Report {
    /// The keys that clients can see, expired or not.
    pub keys: u64,
    pub records: u64,
    /// Those among the records that the sweeper has yet to delete.
    pub garbage: u64,
    pub problem_count: u64,
    /// The first of them, a line each.
    pub problems: Vec<String>,
}

/// Reads every record. An error means that the check itself could not go on. It keeps 24 bytes for
/// each value that has records of its own, and the garbage queue.
/// `goes_on` is told the number of keys so far, before each record.
pub fn check(txn: &mut Txn, goes_on: &mut dyn FnMut(u64) -> bool) -> Result<Report> {
    let mut audit = Audit::default();
    let mut report = |keys| goes_on(keys).then_some(()).ok_or(Error::Stopped("it was stopped"));
    audit.read_counters(txn)?;
    let add_garbage = |audit: &mut Audit, _: &mut Txn, entry: &Record| audit.garbage.add(entry);
    for_each_page(txn, (&[GARBAGE_TAG], &[GARBAGE_TAG + 1]), |txn, page| {
        audit.each(txn, page, add_garbage)
    })?;
    for_each_page(txn, (&[PURGE_TAG], &[PURGE_TAG + 1]), |txn, page| {
        audit.each(txn, page, |audit, _, order| audit.garbage.add_purge_order(order))
    })?;
    pages_in_slots(txn, GARBAGE_TAG, |txn, page| {
        report(0).and_then(|()| audit.each(txn, page, add_garbage))
    })?;
    pages_in_slots(txn, META_TAG, |txn, page| {
        audit.each(txn, page, |audit, txn, record| {
            report(audit.report.keys).and_then(|()| audit.key(txn, record))
        })
    })?;
    audit.compare_counts(txn);
    audit.sort_objects();
    for_each_page(txn, (&[1], &[u8::MAX]), |txn, mut page| {
        page.retain(|(key, _)| {
            !matches!(layout::tag_of(key), Some(GARBAGE_TAG | PURGE_TAG))
                && layout::split_meta(key).is_err()
        });
        audit.each(txn, page, |audit, txn, record| {
            report(audit.report.keys).and_then(|()| audit.explain(txn, record))
        })
    })?;
    Ok(audit.report)
}

/// Visits the records with this tag in the slots of all keyspaces, a page at a time.
fn pages_in_slots(
    txn: &mut Txn,
    tag: u8,
    mut visit: impl FnMut(&mut Txn, Vec<Record>) -> Result<()>,
) -> Result<()> {
    let mut next = Some(Key::from_slice(&[KEYSPACE_TAG]));
    while let Some(start) = next {
        let page = walk::scan_tagged(txn, tag, &start, &[KEYSPACE_TAG + 1], RECORDS_PER_PAGE)?;
        next = page.get(RECORDS_PER_PAGE - 1).map(|(last, _)| layout::after(last));
        visit(txn, page)?;
    }
    Ok(())
}

#[derive(Default)]
struct Audit {
    report: Report,
    garbage: Garbage,
    /// The last id that each counters record has issued.
    counters: HashMap<u64, u64>,
    /// What the counters records say, less what has been found.
    key_counts: KeyspaceCounts,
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
        page: Vec<Record>,
        mut check: impl FnMut(&mut Self, &mut Txn, &Record) -> Result<()>,
    ) -> Result<()> {
        txn.records.prefetch(page.iter().filter_map(counterpart))?;
        for record in &page {
            self.report.records += 1;
            match check(self, txn, record) {
                Err(Error::Corrupt(problem)) => self.note(describe(txn, &record.0), problem),
                other => other?,
            }
        }
        Ok(())
    }

    fn read_counters(&mut self, txn: &mut Txn) -> Result<()> {
        let keys = counters::covering(txn.catalog(), None);
        txn.records.prefetch(keys.iter().cloned())?;
        for key in keys {
            let record = txn.records.get(&key)?;
            let Some(Ok(counters)) = record.map(|it| CountersRecord::decode(Some(&it))) else {
                self.note(describe_counters(&key)?, "it is missing or damaged");
                continue;
            };
            let version = txn.catalog().version_of(layout::split_home(&key)?.0.keyspace());
            if version.is_some_and(|version| version != counters.catalog_version) {
                self.note(describe_counters(&key)?, "it has another version than the catalog");
            }
            self.counters.insert(issuer(&key)?, counters.last_serial);
            self.key_counts.add_all(&counters.key_counts);
        }
        self.key_counts.drop_flushed(txn.catalog());
        Ok(())
    }

    fn check_issued(&self, txn: &Txn, id: Id) -> Result<()> {
        // The counters records in the slots of a flushed keyspace are gone, and issue no more.
        let keyspace = Home(id.issuer).keyspace();
        let is_retired =
            keyspace != Home::ROOT.keyspace() && txn.catalog().db_of(keyspace).is_none();
        let last = self.counters.get(&id.issuer);
        ensure(
            is_retired || last.is_some_and(|last| id.serial <= *last),
            "it uses an id that is yet to be issued",
        )
    }

    fn key(&mut self, txn: &mut Txn, record @ (key, stored): &Record) -> Result<()> {
        let (meta, (home, stored_name)) = (Meta::decode(stored)?, layout::split_meta(key)?);
        let keyspace = home.keyspace();
        let db = txn.catalog().db_of(keyspace);
        if db.is_none() && self.garbage.is_purged(key) {
            self.report.garbage += 1;
            return Ok(());
        }
        self.objects.extend(meta.object_ids().into_iter().flatten());
        let is_garbage = self.garbage.covers(key);
        if db.is_some() {
            let counts = meta.counts(key, txn.registry.object_bytes);
            self.key_counts.add(keyspace, Counts::default().plus(counts, -1));
            self.report.keys += u64::from(meta.value.is_some() && db < Some(FIRST_STAGED));
            ensure(!is_garbage, "the sweeper is about to delete it")?;
        } else if meta.value.is_some() {
            self.report.garbage += 1;
            return ensure(is_garbage, "its database was flushed, and nothing will delete it");
        }
        for mark in txn.marks_for(keyspace, &meta) {
            let is_marked = txn.records.get(&mark)?.is_some();
            ensure(is_marked, "its object is in another keyspace, and a flush would not know")?;
        }
        let ids = meta.object_ids().into_iter().flatten();
        ids.chain([meta.stamp]).try_for_each(|id| self.check_issued(txn, id))?;
        if let Some(index_entry) = counterpart(record) {
            ensure(
                txn.records.get(&index_entry)?.is_some(),
                "its entry in the expiry index is missing",
            )?;
        }
        let (Some(value), Some(db)) = (&meta.value, db) else {
            return ensure(
                meta.sweep_due_at.is_some(),
                "it is a placeholder that nothing will delete",
            );
        };
        let is_swept = meta.expiry_queue_owner.is_none() || txn.catalog().is_spread(keyspace);
        ensure(is_swept, "its entry in the expiry index is where no sweeper looks")?;
        let mut due = value.expires_at.into_iter().chain(value.fields_expire_at);
        let is_indexed = due.all(|due| meta.sweep_due_at.is_some_and(|at| at <= due));
        ensure(is_indexed, "it expires before its entry in the expiry index")?;

        let name = match (layout::plain_name(stored_name)?, meta.long_name) {
            (Some(name), None) => name.to_vec().into(),
            (None, Some(object)) => self.long_name(txn, object)?,
            _ => return Err(Error::Corrupt("its long name is missing or out of place")),
        };
        ensure(txn.layout.meta_key_in(keyspace, &name) == *key, "a lookup would miss it")?;
        let data_type = txn.data_type(value.kind)?;
        // An import may be in the middle of it.
        if is_staged(db) {
            return Ok(());
        }
        let (entry, mut used) =
            (Entry::as_stored(key.clone(), Some(stored))?, UsedRecords::default());
        (data_type.check)(txn, entry, &mut used)?;
        value
            .object
            .map_or(Ok(()), |object| used.compare(txn, object.id, |key| self.garbage.covers(key)))
    }

    fn long_name(&self, txn: &mut Txn, object: Object) -> Result<bytes::Bytes> {
        let (blob, mut used) = (Blob::of_object(object), UsedRecords::default());
        used.add_blob(blob)?;
        used.compare(txn, object.id, |key| self.garbage.covers(key))?;
        blob.read_all(txn)
    }

    fn compare_counts(&mut self, txn: &Txn) {
        for (keyspace, excess) in std::mem::take(&mut self.key_counts).iter() {
            let mut problem = format!(
                "its counts are off by {} keys, {} that expire and {} in the expiry index",
                excess.keys, excess.expiring, excess.in_expiry_index
            );
            if excess.members != 0 {
                problem += &format!(", and by {} members", excess.members);
            }
            if excess.with_expiring_fields != 0 {
                problem +=
                    &format!(", and by {} with fields that expire", excess.with_expiring_fields);
            }
            if excess.bytes != 0 {
                problem += &format!(", and by {} bytes", excess.bytes);
            }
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
        match layout::split_home(key)?.1 {
            [layout::OBJECT_TAG, ..] => {
                let id = layout::object_of(key).ok_or(Error::Corrupt("it is malformed"))?;
                let is_owned = self.objects.binary_search(&id).is_ok();
                ensure(is_owned || self.orphan.replace(id) == Some(id), "no key owns it")
            }
            [layout::EXPIRY_TAG, ..] => {
                let meta = counterpart(record).ok_or(Error::Corrupt("it is malformed"))?;
                let stored = txn.records.get(&meta)?;
                // A placeholder may have been purged with its keyspace before it was due.
                let is_flushed =
                    txn.catalog().db_of(layout::split_meta(&meta)?.0.keyspace()).is_none();
                let is_placeholder =
                    key.starts_with(&layout::expiry_index(layout::PLACEHOLDER_INDEX));
                if is_placeholder && is_flushed && txn.can_purge() {
                    return Ok(());
                }
                let index_entry = stored.and_then(|stored| counterpart(&(meta, stored)));
                ensure(
                    index_entry.as_ref() == Some(key),
                    "it is an expiry index entry that no key has",
                )
            }
            [crate::encoding::change_log::TAG, ..] => crate::change_log::check(txn, record),
            [COUNTERS_TAG, ..] => {
                ensure(is_in_catalog(txn, key)?, "it is a counters record that the catalog lacks")
            }
            [layout::FOREIGN_OBJECTS_TAG, keyspace @ ..] => ensure(
                txn.catalog().db_of(Reader(keyspace).number()?).is_some(),
                "it marks a keyspace that is not in use",
            ),
            _ => match &key[..] {
                layout::REPLICATION => ReplicationState::last(txn).map(drop),
                layout::FORMAT | layout::CATALOG | layout::IMPORT | layout::BACKUP => Ok(()),
                _ => ensure(key.starts_with(layout::FRONT_ENDS), "it is of no known kind"),
            },
        }
    }
}

/// The number that stands for a counters record in the ids that it issues.
fn issuer(counters: &[u8]) -> Result<u64> {
    match layout::split_home(counters)? {
        (Home::ROOT, [_, number @ ..]) => Reader(number).number(),
        (home, _) => Ok(home.0),
    }
}

fn is_in_catalog(txn: &Txn, counters: &[u8]) -> Result<bool> {
    Ok(match layout::split_home(counters)? {
        (Home::ROOT, [_, number @ ..]) => {
            txn.catalog().counters.contains(&Reader(number).small_number()?)
        }
        (home, rest) => rest.len() == 1 && txn.catalog().is_spread(home.keyspace()),
    })
}

fn describe_counters(counters: &[u8]) -> Result<String> {
    Ok(match layout::split_home(counters)?.0 {
        Home::ROOT => format!("counters record {}", issuer(counters)?),
        home => {
            format!("the counters record of slot {} in keyspace {}", home.slot(), home.keyspace())
        }
    })
}

/// A key's entry in the expiry index, or such an entry's key.
fn counterpart((key, value): &Record) -> Option<Key> {
    if layout::tag_of(key) == Some(layout::EXPIRY_TAG) {
        let (_, _, meta) = layout::split_entry(key).ok()?;
        return layout::split_meta(meta).is_ok().then(|| meta.into());
    }
    layout::split_meta(key).ok()?;
    let (index, time) = Meta::decode(value).ok()?.index_entry()?;
    layout::expiry_entry(index, time, key).ok()
}

fn is_staged(db: Db) -> bool {
    (FIRST_STAGED..SYSTEM_DB).contains(&db)
}

fn place(db: Option<Db>) -> String {
    match db {
        None => "a flushed database".into(),
        Some(SYSTEM_DB) => "the system tables".into(),
        Some(FIRST_ASIDE..) => "a followed shard".into(),
        Some(db) if is_staged(db) => "an import".into(),
        Some(db) => format!("database {db}"),
    }
}

fn describe(txn: &Txn, record: &[u8]) -> String {
    let key = layout::split_meta(record).ok().and_then(|(home, name)| {
        let (name, db) = (layout::plain_name(name).ok()??, txn.catalog().db_of(home.keyspace()));
        Some(format!("key \"{}\" in {}", excerpt(name), place(db)))
    });
    key.unwrap_or_else(|| describe_record(record))
}

fn describe_record(record: &[u8]) -> String {
    format!("record \"{}\"", excerpt(record))
}
