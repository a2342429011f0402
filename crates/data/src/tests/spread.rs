//! Keyspaces that have their counters records and queues in their slots.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rutile_kv::{CommitError, Key, Store};

use super::{Bench, set};
use crate::encoding::layout::{self, Home};
use crate::keyspace::ChangeReading;
use crate::sweep::{Duty, Sweeper};
use crate::*;

type Commit<'b> = Box<dyn FnOnce() -> std::result::Result<(), CommitError> + 'b>;

/// What a front end keeps between transactions.
struct FrontEnd<'b> {
    bench: &'b Bench,
    node_id: u32,
    caches: Arc<Caches>,
    sweeper: Sweeper,
}

impl<'b> FrontEnd<'b> {
    /// It has cached the catalog, and has found no queue in its first search.
    fn new(bench: &'b Bench, node_id: u32) -> Self {
        let mut new = Self { bench, node_id, caches: Arc::default(), sweeper: Sweeper::default() };
        new.sweep(false, &[]);
        new
    }

    /// Runs a request whose first key is `first`. Returns the records that its commit depends on.
    fn prepare(
        &self,
        first: &'static str,
        work: impl FnOnce(&mut Txn) -> Result<()>,
    ) -> (Vec<Key>, Commit<'b>) {
        let transaction = self.bench.store.begin(&[]).unwrap();
        let (counters, first) = (Some(counters_number(self.node_id, 0)), Bytes::from(first));
        let expected = [(0, &first)].into_iter().filter(|_| !first.is_empty());
        let mut txn =
            Txn::with_caches(&*transaction, self.bench.layout, counters, &self.caches, expected)
                .unwrap();
        work(&mut txn).unwrap();
        let (footprint, batch) = (txn.take_footprint(), txn.finish().unwrap());
        let records = batch.iter().flat_map(|batch| batch.conflict_keys()).cloned().collect();
        let caches = Arc::clone(&self.caches);
        let commit = move || {
            let outcome = batch.map_or(Ok(()), |batch| transaction.commit(batch));
            match outcome {
                Ok(()) => caches.note_commit(footprint),
                Err(_) => caches.note_conflict(&footprint),
            }
            outcome
        };
        (records, Box::new(commit))
    }

    fn run(&self, first: &'static str, work: impl FnOnce(&mut Txn) -> Result<()>) -> Vec<Key> {
        let (records, commit) = self.prepare(first, work);
        commit().unwrap();
        records
    }

    fn sweep(&mut self, runs_jobs: bool, others: &[u32]) {
        loop {
            let duty = Duty { node_id: self.node_id, runs_jobs, others: others.into() };
            self.sweeper.update(self.caches.take_queued(), duty);
            let (step, next) = self.bench.run(|txn| self.sweeper.look(txn));
            self.run("", |txn| step.run(txn));
            self.sweeper = next;
            if step.is_empty() && !step.is_searching {
                return;
            }
        }
    }
}

pub fn spread() -> Bench {
    let bench = Bench::with_regions();
    bench.run(|txn| set(txn, "old", None).and(txn.spread(1)));
    bench
}

fn homes(records: &[Key]) -> BTreeSet<Home> {
    records.iter().map(|record| layout::split_home(record).unwrap().0).collect()
}

fn tags(records: &[Key]) -> String {
    records.iter().map(|record| char::from(layout::tag_of(record).unwrap())).collect()
}

pub fn large_hash(txn: &mut Txn, db: Db, name: &'static str) -> Result<()> {
    let mut hash = Hash::open(txn, db, &name.into())?;
    hash.set(txn, "field".into(), vec![0; 2000].into(), None)?;
    hash.save(txn)
}

pub fn delete(txn: &mut Txn, name: &'static str) -> Result<()> {
    Entry::open(txn, 0, &name.into())?.delete(txn).map(drop)
}

pub fn assert_sound(bench: &Bench) {
    assert_eq!(bench.run(|txn| audit::check(txn, &mut |_| true)).problems, [""; 0]);
}

#[test]
fn a_transaction_under_one_hash_tag_depends_on_its_slot_alone() {
    let bench = spread();
    let front_end = FrontEnd::new(&bench, 0);
    type Work = fn(&mut Txn) -> Result<()>;
    let cases: [(Work, &str); 5] = [
        (|txn| set(txn, "{t}a", None), "MS"),
        (|txn| set(txn, "{t}a", Some(txn.now_ms() + 5)), "EMS"),
        (|txn| delete(txn, "{t}a").and(large_hash(txn, 0, "{t}b")), "EMMOS"),
        (|txn| delete(txn, "{t}b"), "GMS"),
        (|txn| delete(txn, "{t}missing").and(set(txn, "{t}a", None)), "MSM"),
    ];
    for (work, expected) in cases {
        let records = front_end.run("{t}a", work);
        assert_eq!(
            (&*tags(&records), homes(&records)),
            (expected, [Home::new(1, slot_of(b"t"))].into())
        );
    }
    assert_sound(&bench);
}

#[test]
fn a_commit_of_many_slots_writes_one_counters_record_and_the_count_stays_exact() {
    let bench = spread();
    let front_end = FrontEnd::new(&bench, 0);
    let records =
        front_end.run("a", |txn| ["a", "b", "c"].iter().try_for_each(|it| set(txn, it, None)));
    assert_eq!(tags(&records).matches('S').count(), 1);
    front_end.run("c", |txn| delete(txn, "c").and(delete(txn, "old")).and(large_hash(txn, 1, "d")));
    assert_eq!([0, 1].map(|db| bench.run(|txn| keyspace::count(txn, db))), [2, 1]);
    assert_sound(&bench);
}

#[test]
fn what_concerns_a_whole_database_conflicts_with_a_write_in_any_slot() {
    type Work = fn(&mut Txn) -> Result<()>;
    let write: Work = |txn| set(txn, "a", None);
    let two_databases: Work = |txn| set(txn, "a", None).and(large_hash(txn, 1, "b"));
    let cases: [(&str, Work, Work); 8] = [
        ("DBSIZE", write, |txn| keyspace::count(txn, 0).and(set(txn, "b", None))),
        ("SCAN", write, |txn| keyspace::scan(txn, 0, 0, 9).and(set(txn, "b", None))),
        ("another's DBSIZE", two_databases, |txn| keyspace::count(txn, 1).and(set(txn, "b", None))),
        ("FLUSHDB first", |txn| keyspace::flush(txn, Some(0)), two_databases),
        ("FLUSHDB second", two_databases, |txn| keyspace::flush(txn, Some(0))),
        (
            "a flush of what was read",
            |txn| keyspace::flush(txn, Some(1)),
            |txn| Entry::open(txn, 1, &"small".into()).and(set(txn, "b", None)),
        ),
        ("SWAPDB", |txn| keyspace::swap(txn, 0, 1), write),
        ("a revision", |txn| SystemTable::USERS.revise(txn).map(drop), write),
    ];
    for (name, winner, loser) in cases {
        let bench = spread();
        let [first, second] = [1, 2].map(|node_id| FrontEnd::new(&bench, node_id));
        bench.run(|txn| large_hash(txn, 1, "small"));
        // Otherwise adding a counters record to the catalog would be a conflict by itself.
        [&first, &second].iter().for_each(|it| _ = it.run("", |txn| set(txn, "old", None)));
        let (_, commit) = second.prepare("b", loser);
        first.run("a", winner);
        assert!(matches!(commit(), Err(CommitError::Conflict)), "{name}");
        assert_sound(&bench);
    }
}

#[test]
fn a_cached_catalog_is_not_used_once_another_front_end_has_changed_it() {
    let bench = spread();
    let front_end = FrontEnd::new(&bench, 1);
    let sees_old = |expected: bool| {
        front_end.run("old", |txn| {
            assert_eq!(Entry::open(txn, 0, &"old".into())?.exists(), expected);
            Ok(())
        })
    };
    for expected in [false, true] {
        bench.run(|txn| keyspace::swap(txn, 0, 1));
        sees_old(expected);
    }
    front_end.run("a", |txn| set(txn, "a", None));
    let before = bench.run(ChangeReading::read).changes;
    bench.run(|txn| keyspace::flush(txn, None));
    sees_old(false);
    assert_eq!(bench.run(ChangeReading::read).changes, before + 1);
}

#[test]
fn a_cached_catalog_does_not_mark_a_keyspace_that_has_been_flushed() {
    let bench = spread();
    let rename = |txn: &mut Txn, (db, from): (Db, &'static str), to: &'static str| {
        let mut target = Entry::open(txn, 0, &to.into())?;
        Entry::open(txn, db, &from.into())?.move_to(txn, &mut target)
    };
    bench.run(|txn| large_hash(txn, 1, "a").and(large_hash(txn, 1, "stays")));
    bench.run(|txn| rename(txn, (1, "a"), "a"));
    let front_end = FrontEnd::new(&bench, 1);
    bench.run(|txn| keyspace::flush(txn, Some(1)));
    front_end.run("a", |txn| rename(txn, (0, "a"), "b"));
    assert_sound(&bench);
}

/// A purge can bring the deleted counters records of a flushed keyspace back for a moment.
#[test]
fn a_slot_does_not_vouch_for_a_catalog_that_is_minutes_old() {
    let bench = spread();
    let front_end = FrontEnd::new(&bench, 1);
    let counters = Home::new(1, slot_of(b"a")).key(layout::COUNTERS_TAG);
    let before = bench.run(|txn| txn.records.get(&counters)).unwrap();
    bench.run(|txn| keyspace::flush(txn, None));
    bench.clock.advance(Duration::from_secs(600));
    bench.run(|txn| txn.records.put(counters, before));
    front_end.run("a", |txn| set(txn, "a", None));
    assert!(bench.run(|txn| Entry::open(txn, 0, &"a".into())).exists());
}

#[test]
fn a_small_database_is_flushed_without_a_look_at_the_large_one() {
    let bench = spread();
    bench.run(|txn| large_hash(txn, 1, "small"));
    let [flusher, other] = [1, 2].map(|node_id| FrontEnd::new(&bench, node_id));
    let (_, commit) = other.prepare("a", |txn| set(txn, "a", None));
    let records = flusher.run("", |txn| keyspace::flush(txn, Some(1)));
    assert_eq!(homes(&records), [Home::ROOT].into());
    commit().unwrap();
    // Its cached catalog is still good for database 0, and must not be used for database 1.
    other.run("a", |txn| {
        assert!(!Entry::open(txn, 1, &"small".into())?.exists());
        Ok(())
    });
    assert_sound(&bench);
}

#[test]
fn writers_of_one_slot_step_aside_after_a_conflict() {
    let bench = spread();
    let [first, second] = [1, 2].map(|node_id| FrontEnd::new(&bench, node_id));
    let race = || {
        let (_, commit) = second.prepare("{t}b", |txn| set(txn, "{t}b", None));
        first.run("{t}a", |txn| set(txn, "{t}a", None));
        commit().is_ok()
    };
    assert_eq!([race(), race(), race()], [false, true, true]);
    let stays_in_slot = || homes(&second.run("{t}b", |txn| set(txn, "{t}b", None))).len() == 1;
    assert!((0..100).any(|_| stays_in_slot()), "it never came back to its slot");
}

#[test]
fn the_writer_locks_shut_out_a_writer_in_any_slot() {
    let bench = spread();
    let front_end = FrontEnd::new(&bench, 0);
    let _exclusive = bench.store.begin(&front_end.caches.locks_against_all_writers()).unwrap();
    let (_, commit) = front_end.prepare("a", |txn| set(txn, "a", None));
    assert!(matches!(commit(), Err(CommitError::Conflict)));
}

#[test]
fn each_front_end_sweeps_what_it_has_queued_and_one_takes_over_from_the_dead() {
    let bench = spread();
    let [mut first, mut second, third] = [0, 1, 2].map(|node_id| FrontEnd::new(&bench, node_id));
    for (front_end, name, hash) in [(&first, "a", "x"), (&second, "b", "y"), (&third, "c", "z")] {
        front_end.run(name, |txn| set(txn, name, Some(txn.now_ms() + 5)));
        front_end.run(hash, |txn| large_hash(txn, 0, hash));
        front_end.run(hash, |txn| delete(txn, hash));
    }
    first.sweep(true, &[1, 2]);
    assert_eq!(bench.record_tags(), "EEEGGMMMMOO");
    bench.clock.advance(Duration::from_millis(6));
    first.sweep(true, &[1, 2]);
    assert_eq!(bench.record_tags(), "EEGGMMMOO");
    second.sweep(false, &[0]);
    assert_eq!(bench.record_tags(), "EGMMO");
    first.sweep(true, &[1]);
    assert_eq!(bench.record_tags(), "M");
    assert_sound(&bench);
}

#[test]
fn a_flush_spares_the_object_of_a_key_that_has_moved_out_and_frees_all_others() {
    let bench = spread();
    bench.run(|txn| {
        ["moved", "deleted", "flushed"].iter().try_for_each(|name| large_hash(txn, 0, name))?;
        let mut target = Entry::open(txn, 1, &"elsewhere".into())?;
        Entry::open(txn, 0, &"moved".into())?.move_to(txn, &mut target)?;
        delete(txn, "deleted")?;
        keyspace::flush(txn, Some(0))
    });
    assert_sound(&bench);
    bench.sweep();
    assert_eq!(bench.record_tags(), "MO");
    assert_sound(&bench);
}

#[test]
fn a_keyspace_is_spread_once_it_is_large_and_only_where_there_are_regions() {
    for (bench, has_regions) in [(Bench::with_regions(), true), (Bench::new(), false)] {
        let add = |names: std::ops::Range<i64>| {
            bench.run(|txn| {
                names.into_iter().try_for_each(|n| {
                    let mut entry = Entry::open(txn, 0, &n.to_string().into())?;
                    Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, None)
                })
            });
            bench.sweep();
            bench.run(|txn| Ok(txn.catalog().is_spread(1)))
        };
        assert_eq!([add(1..SPREAD_KEYS), add(0..1)], [false, has_regions]);
        assert_eq!(bench.run(|txn| keyspace::count(txn, 0)), SPREAD_KEYS);
    }
}

#[test]
fn a_scan_meets_each_key_once_in_the_order_of_slots() {
    let bench = spread();
    let names = (0..300).map(|n| Bytes::from(format!("{{{}}}{n}", n % 40)));
    let mut expected: Vec<_> = names.collect();
    bench.run(|txn| {
        expected.iter().try_for_each(|name| {
            let mut set = Set::open(txn, 0, name)?;
            set.add(txn, &Vec::from_iter((0..30).map(|n| Bytes::from(format!("{n:050}")))))?;
            set.save(txn)?;
            Entry::open(txn, 0, name)?.set_expiry(txn, Some(u64::MAX >> 1))
        })
    });
    let (mut found, mut cursor) = (Vec::new(), 0);
    loop {
        let (keys, next) = bench.run(|txn| keyspace::scan(txn, 0, cursor, 7));
        assert!(next < 1 << 53 && (next == 0 || keys.len() == 7));
        found.extend(keys.into_iter().map(|(name, _)| name));
        cursor = next;
        if cursor == 0 {
            break;
        }
    }
    assert!(found.is_sorted_by_key(|name| slot_of(name)));
    expected.push("old".into());
    [&mut found, &mut expected].into_iter().for_each(|names| names.sort());
    assert_eq!(found, expected);
}

#[test]
fn a_random_key_can_be_any_of_many_in_one_slot() {
    Bench::new().run(|txn| {
        for n in 0..100 {
            let mut entry = Entry::open(txn, 0, &format!("{{t}}{n}").into())?;
            Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, None)?;
        }
        let picks = (0..10_000).map(|_| keyspace::random_key(txn, 0));
        assert_eq!(picks.collect::<Result<BTreeSet<_>>>()?.len(), 100);
        Ok(())
    });
}

#[test]
fn an_import_gives_up_a_spread_keyspace_that_has_no_keys_left() {
    use crate::keyspace::staging;
    let bench = spread();
    bench.run(|txn| Entry::open(txn, 0, &"old".into())?.delete(txn));
    let spread_count = || bench.run(|txn| Ok(txn.catalog().spread_keyspaces().count()));
    assert_eq!(spread_count(), 1);
    bench.run(|txn| staging::ensure_staged(txn, 0).and_then(|_| staging::switch(txn)));
    assert_eq!(spread_count(), 0);
}
