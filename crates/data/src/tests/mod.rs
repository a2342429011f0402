//! What clients cannot see: that every record is accounted for, and swept in the end.

mod features;
mod hooks;
mod layers;
mod purge;
mod spread;
mod transactions;

use std::time::Duration;

use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_kv::memory::Memory;
use rutile_kv::{Clock, CommitError, Store};

use crate::encoding::layout;
use crate::keyspace::hooks::HookRegistry;
use crate::keyspace::positions::{self, Named};
use crate::keyspace::purge::PurgeOrder;
use crate::keyspace::sweep::Sweeper;
use crate::*;

pub struct Bench {
    pub store: Memory,
    pub layout: Layout,
    pub clock: Clock,
}

impl Bench {
    pub fn new() -> Self {
        Self::on(|store| store)
    }

    /// On a store that, like TiKV, has regions and round trips.
    pub fn with_regions() -> Self {
        Self::on(|store| store.partitioned().with_round_trip_micros(1))
    }

    fn on(shape: fn(Memory) -> Memory) -> Self {
        let clock = Clock::manual(1_000_000);
        let store = shape(Memory::new(clock.clone()));
        Self { layout: Layout::open_or_initialize(&store).unwrap(), store, clock }
    }

    /// Runs and commits one transaction.
    pub fn run<T>(&self, work: impl FnOnce(&mut Txn) -> Result<T>) -> T {
        let (value, commit) = self.prepare(0, work);
        commit().unwrap();
        value
    }

    /// The same in a release that has other data types or triggers.
    fn run_with<T>(
        &self,
        registry: &'static HookRegistry,
        work: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> T {
        self.run(|txn| {
            txn.registry = registry;
            work(txn)
        })
    }

    /// Runs a transaction, and returns its result and a way to commit it.
    pub fn prepare<T, F: FnOnce(&mut Txn) -> Result<T>>(
        &self,
        counters: u32,
        work: F,
    ) -> (T, impl FnOnce() -> std::result::Result<(), CommitError>) {
        let transaction = self.store.begin(&[]).unwrap();
        let mut txn = Txn::new(&*transaction, self.layout, Some(counters)).unwrap();
        let (value, batch) = (work(&mut txn).unwrap(), txn.finish().unwrap());
        (value, move || batch.map_or(Ok(()), |batch| transaction.commit(batch)))
    }

    pub fn sweep(&self) {
        let mut sweeper = Sweeper::default();
        loop {
            let (step, next) = self.run(|txn| sweeper.look(txn));
            if step.is_empty() && !step.is_searching {
                return;
            }
            self.run(|txn| step.run(txn));
            sweeper = next;
        }
    }

    pub fn purge(&self) {
        let orders = self.run(|txn| PurgeOrder::page(txn, None));
        for order in PurgeOrder::ripe(&orders, &self.store).unwrap() {
            order.carry_out(&self.store).unwrap();
            self.run(|txn| order.close(txn));
        }
    }

    /// The tags, sorted, of all records but the format, catalog, counters and marks.
    pub fn record_tags(&self) -> String {
        let records = self.store.begin(&[]).unwrap().scan(b"A", b"Z", usize::MAX).unwrap();
        let tags = records.iter().map(|(key, _)| char::from(layout::tag_of(key).unwrap()));
        let mut tags: Vec<_> = tags.filter(|tag| !"FCSX".contains(*tag)).collect();
        tags.sort_unstable();
        tags.into_iter().collect()
    }
}

fn set(txn: &mut Txn, name: &'static str, expires_at: Option<u64>) -> Result<()> {
    let mut entry = Entry::open(txn, 0, &name.into())?;
    Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, expires_at)
}

fn random_change(txn: &mut Txn, rng: &mut SmallRng) -> Result<()> {
    let name = |rng: &mut SmallRng, among: u32| {
        let n = rng.random_range(0..among);
        Bytes::from(n.to_string().repeat(if n % 5 == 0 { 600 } else { 1 }))
    };
    let (db, key, other) = (rng.random_range(0..2), name(rng, 6), name(rng, 6));
    let value = Bytes::from(vec![1; [3, 70, 5_000, 300_000][rng.random_range(0..16usize) / 5]]);
    let expiry = rng.random_bool(0.3).then(|| txn.now_ms() + rng.random_range(0..3_000));
    let mut entry = Entry::open(txn, db, &key)?;
    match rng.random_range(0..40) {
        0 => keyspace::flush(txn, Some(db)),
        1 => keyspace::swap(txn, 0, 1),
        2 => entry.delete(txn).map(drop),
        3..6 => Watch::start(txn, db, &key).map(drop),
        6..9 => entry.set_expiry(txn, expiry),
        9..11 => Entry::open(txn, 1 - db, &other).and_then(|mut to| entry.move_to(txn, &mut to)),
        11..13 => Entry::open(txn, 1 - db, &other).and_then(|mut to| entry.copy_to(txn, &mut to)),
        13..15 => Str::replace(txn, &mut entry, value, RedisEncoding::Raw, expiry),
        15..18 => Str::of(entry)?.write(txn, rng.random_range(0..50_000), &value),
        choice => {
            let mut hash = Hash::open(txn, db, &key)?;
            for _ in 0..rng.random_range(1..if value.len() > 100 { 3 } else { 200 }) {
                match choice % 3 {
                    0 => drop(hash.set(txn, name(rng, 60), value.clone(), expiry)?),
                    1 => drop(hash.remove(txn, &name(rng, 60))?),
                    _ => hash.set_expiry(txn, &name(rng, 60), expiry)?,
                }
            }
            hash.save(txn)?;
            assert_eq!(hash.all(txn, false)?.len() as u64, hash.len());
            Ok(())
        }
    }
}

#[test]
fn counts_stay_exact_and_no_record_outlives_its_key() {
    for (seed, bench) in (0..).zip([Bench::new(), Bench::new(), Bench::with_regions()]) {
        let mut rng = SmallRng::seed_from_u64(seed);
        for step in 0..500 {
            if seed == 2 && step % 125 == 50 {
                bench.run(|txn| txn.spread(txn.catalog().binding(0).keyspace));
            }
            bench.clock.advance(Duration::from_millis(rng.random_range(0..100)));
            let ((), commit) = bench.prepare(step % 3, |txn| {
                for _ in 0..3 {
                    txn.savepoint();
                    let changed = random_change(txn, &mut rng);
                    assert!(
                        matches!(changed, Ok(()) | Err(Error::WrongType)),
                        "seed {seed}: {changed:?}"
                    );
                    if rng.random_bool(0.1) {
                        txn.roll_back();
                    }
                }
                Ok(())
            });
            commit().unwrap();
            if step % 25 == 0 {
                let report = bench.run(|txn| audit::check(txn, &mut |_| true));
                assert_eq!(report.problems, [""; 0], "seed {seed}, step {step}");
                bench.sweep();
                if step % 50 == 0 {
                    bench.purge();
                }
                for db in 0..2 {
                    let counts = bench.run(keyspace::counts);
                    let counted = counts.iter().find(|(n, _)| *n == db).map_or(0, |(_, c)| c.keys);
                    let (keys, _) = bench.run(|txn| keyspace::scan(txn, db, 0, 100));
                    assert_eq!(counted, keys.len() as i64, "seed {seed}, step {step}");
                }
            }
        }
        bench.run(|txn| keyspace::flush(txn, None));
        bench.clock.advance(Duration::from_secs(3600));
        bench.sweep();
        bench.purge();
        assert_eq!(bench.record_tags(), "", "seed {seed}");
    }
}

#[test]
fn a_prolonged_key_survives_its_first_index_entry() {
    let bench = Bench::new();
    bench.run(|txn| set(txn, "k", Some(txn.now_ms() + 10)));
    bench.run(|txn| set(txn, "k", Some(txn.now_ms() + 100)));
    let watch = bench.run(|txn| Watch::start(txn, 0, &"k".into()));
    for (wait_ms, tags, holds) in [(50, "EM", true), (50, "EM", true), (1, "", false)] {
        bench.clock.advance(Duration::from_millis(wait_ms));
        bench.sweep();
        assert_eq!((&*bench.record_tags(), bench.run(|txn| watch.holds(txn))), (tags, holds));
    }
}

#[test]
fn a_prolonged_field_does_not_disturb_a_watch() {
    let bench = Bench::new();
    bench.run(|txn| {
        let (mut hash, soon) = (Hash::open(txn, 0, &"h".into())?, txn.now_ms() + 10);
        hash.set(txn, "f".into(), vec![0; 2000].into(), Some(soon))?;
        hash.set_expiry(txn, b"f", Some(soon + 1000))?;
        hash.save(txn)
    });
    let watch = bench.run(|txn| Watch::start(txn, 0, &"h".into()));
    for (wait_ms, holds) in [(50, true), (1000, false)] {
        bench.clock.advance(Duration::from_millis(wait_ms));
        bench.sweep();
        assert_eq!(bench.run(|txn| watch.holds(txn)), holds);
    }
}

#[test]
fn a_damaged_key_does_not_stop_the_sweeping_of_others() {
    let bench = Bench::new();
    bench.run(|txn| {
        set(txn, "damaged", Some(txn.now_ms()))?;
        set(txn, "whole", Some(txn.now_ms()))?;
        let record = Entry::open(txn, 0, &"damaged".into())?.meta_key().clone();
        txn.records.put(record, vec![0xff; 3])
    });
    bench.clock.advance(Duration::from_millis(1));
    bench.sweep();
    assert_eq!(bench.record_tags(), "M");
}

#[test]
fn anomalies_of_snapshot_isolation_conflict() {
    type Work = fn(&mut Txn) -> Result<()>;
    fn read(txn: &mut Txn, name: &'static str) -> Result<()> {
        Entry::open(txn, 0, &name.into()).map(drop)
    }
    let cases: [(&str, Work, Work); 5] = [
        (
            "write skew",
            |t| read(t, "a").and(set(t, "b", None)),
            |t| read(t, "b").and(set(t, "a", None)),
        ),
        ("counting", |t| set(t, "a", None), |t| keyspace::counts(t).and(set(t, "b", None))),
        ("flush", |t| keyspace::flush(t, None), |t| set(t, "a", None)),
        ("swap", |t| keyspace::swap(t, 0, 1), |t| set(t, "a", None)),
        (
            "revival",
            |t| read(t, "brief"),
            |t| Entry::open(t, 0, &"brief".into())?.set_expiry(t, None),
        ),
    ];
    for (name, winner, loser) in cases {
        // The loser's counters record is new, or has been used before.
        for counters in [1, 2] {
            let bench = Bench::new();
            bench.run(|txn| set(txn, "brief", Some(txn.now_ms())));
            bench.prepare(1, |txn| set(txn, "other", None)).1().unwrap();
            let ((), commit) = bench.prepare(counters, loser);
            bench.clock.advance(Duration::from_millis(1));
            bench.run(winner);
            assert!(matches!(commit(), Err(CommitError::Conflict)), "{name}, counters {counters}");
        }
    }
}

#[test]
fn names_that_share_a_position_share_a_page() {
    Bench::new().run(|txn| {
        for (position, name) in
            [(2, "a"), (4, "a"), (4, "b"), (4, "c"), (u32::MAX, "a"), (u32::MAX, "b")]
        {
            let key = [b"X", &position.to_be_bytes()[..], name.as_bytes()].concat();
            txn.records.put(key.into(), "v")?;
        }
        let mut page = |cursor| {
            positions::page(txn, &Named(b"X"), cursor, 1).map(|(found, next)| (found.len(), next))
        };
        assert_eq!(
            [page(0)?, page(4)?, page(5)?, page(1 << 40)?],
            [(1, 4), (3, 5), (2, 0), (0, 0)]
        );
        Ok(())
    });
}

#[test]
fn a_transaction_may_write_up_to_its_limit() {
    let (bench, value) = (Bench::new(), Bytes::from(vec![0; rutile_kv::MAX_VALUE_BYTES]));
    bench.run(|txn| {
        let mut put = |n: usize| txn.records.put(n.to_be_bytes()[..].into(), value.clone());
        let (refused, error) = (0..).find_map(|n| Some((n, put(n).err()?))).unwrap();
        assert!(matches!(error, Error::TooLarge));
        // Each record counts for about 100 bytes more than its value.
        assert_eq!(MAX_TRANSACTION_BYTES / value.len() - refused, 4);
        txn.roll_back();
        Ok(())
    });
    assert_eq!(bench.record_tags(), "");
}
