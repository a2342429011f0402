//! What clients cannot see of sorted sets: their records, and the work that operations take.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_kv::{Key, Record, Snapshot, Store};

use super::*;
use crate::tests::Bench;
use crate::types::sample::Picks;
use crate::types::tree::Direction;

fn open(txn: &mut Txn, name: &'static str) -> Result<SortedSet> {
    SortedSet::open(txn, 0, &name.into())
}

fn member(number: u64) -> Bytes {
    format!("member:{number}").into()
}

fn add(txn: &mut Txn, name: &'static str, numbers: impl Iterator<Item = u64>) -> Result<()> {
    let members: Vec<_> = numbers.map(|number| (number as f64, member(number))).collect();
    let offers: Vec<_> = members.iter().map(|(score, member)| (*score, member)).collect();
    let mut set = open(txn, name)?;
    set.update(txn, &offers, |_, offer| Some(offer))?;
    set.save(txn)
}

fn filled(len: u64) -> Bench {
    let bench = Bench::new();
    bench.run(|txn| {
        let scored = |number| Scored { member: member(number), score: number as f64 };
        let mut set = open(txn, "large")?;
        set.fill(txn, &(0..len).map(scored).collect::<Vec<_>>())?;
        set.save(txn)
    });
    bench
}

fn trim(txn: &mut Txn, name: &'static str, ranks: Range<u64>) -> Result<()> {
    let mut set = open(txn, name)?;
    set.remove_ranks(txn, ranks)?;
    set.save(txn)
}

fn work<T>(bench: &Bench, action: impl FnOnce(&mut Txn) -> Result<T>) -> u64 {
    bench.run(|txn| action(txn).map(|_| txn.work()))
}

/// Scores are compared as bits, to tell the zeros apart.
type Model = BTreeMap<Bytes, u64>;

fn as_model(members: Vec<Scored>) -> Model {
    members.into_iter().map(|scored| (scored.member, scored.score.to_bits())).collect()
}

fn random_change(txn: &mut Txn, rng: &mut SmallRng, set: &mut SortedSet, model: &mut Model) {
    let count = [1, 5, 400][rng.random_range(0..3)];
    let mut name = || match rng.random_range(0..600) {
        number @ 0..3 => Bytes::from([vec![b'x'; 600], vec![number as u8]].concat()),
        number => member(number),
    };
    let members: Vec<_> = (0..count).map(|_| name()).collect();
    match rng.random_range(0..5) {
        0 | 1 => {
            let scores = [-0.0, 0.0, 1.5, -2.0, f64::INFINITY];
            let least = usize::from(count > 1);
            let offers: Vec<_> =
                members.iter().map(|member| (scores[rng.random_range(least..5)], member)).collect();
            set.update(txn, &offers, |_, offer| Some(offer)).unwrap();
            for (score, member) in offers {
                if model.get(member).is_none_or(|old| f64::from_bits(*old) != score) {
                    model.insert(member.clone(), score.to_bits());
                }
            }
        }
        2 => {
            let removed = members.iter().filter_map(|member| model.remove(member)).count();
            assert_eq!(set.remove(txn, &members).unwrap(), removed as u64);
        }
        _ => {
            let direction = [Direction::Forward, Direction::Backward][rng.random_range(0..2)];
            let count = set.len().saturating_sub([0, 3, 30, 300][rng.random_range(0..4)]);
            for Scored { member, score } in set.pop(txn, direction, count).unwrap() {
                assert_eq!(model.remove(&member), Some(score.to_bits()));
            }
        }
    }
}

#[test]
fn tree_and_table_agree_and_no_record_outlives_the_set() {
    let (bench, mut rng, mut model) = (Bench::new(), SmallRng::seed_from_u64(0), Model::new());
    for _ in 0..150 {
        let is_inline = bench.run(|txn| {
            let mut set = open(txn, "set")?;
            set.expect(u64::MAX, 0);
            (0..2).for_each(|_| random_change(txn, &mut rng, &mut set, &mut model));
            set.save(txn)?;
            let set = open(txn, "set")?;
            let ordered = set.range(txn, 0..u64::MAX, Direction::Forward)?;
            assert!(ordered.is_sorted_by(|a, b| (a.score, &a.member) < (b.score, &b.member)));
            assert_eq!(as_model(ordered), model);
            assert_eq!(as_model(set.scan(txn, 0, usize::MAX)?.0), model);
            Ok(set.table.is_none())
        });
        if is_inline {
            bench.sweep();
            assert_eq!(bench.record_tags(), if model.is_empty() { "" } else { "M" });
        }
    }
    bench.run(|txn| Entry::open(txn, 0, &"set".into())?.delete(txn));
    bench.sweep();
    assert_eq!(bench.record_tags(), "");
}

#[test]
fn costs_follow_the_question_and_not_the_set() {
    const LEN: u64 = 20_000;
    let bench = filled(LEN);
    bench.run(|txn| add(txn, "small", 0..5));
    let inputs = |txn: &mut Txn, names: [&'static str; 2]| -> Result<Vec<_>> {
        names.into_iter().map(|name| Operand::open(txn, 0, &name.into())).collect()
    };
    let edges = [ScoreEdge::Before(10.0), ScoreEdge::After(15_000.0)];
    let costs = [
        work(&bench, |txn| open(txn, "large")?.rank(txn, &member(LEN - 1))),
        work(&bench, |txn| open(txn, "large")?.ranks_by_score(txn, edges)),
        work(&bench, |txn| open(txn, "large")?.range(txn, 9000..9010, Direction::Backward)),
        work(&bench, |txn| open(txn, "large")?.sample(txn, Picks::Distinct(3))),
        work(&bench, |txn| {
            let inputs = inputs(txn, ["large", "small"])?;
            Operand::intersection(txn, inputs, Aggregate::Sum)
        }),
        work(&bench, |txn| {
            let inputs = inputs(txn, ["small", "large"])?;
            Operand::difference(txn, inputs)
        }),
        work(&bench, |txn| {
            let inputs = inputs(txn, ["large", "large"])?;
            Operand::count_common(txn, inputs, 3)
        }),
        work(&bench, |txn| trim(txn, "large", 500..510)),
    ];
    assert!(costs.iter().all(|cost| *cost < 40), "{costs:?}");
    assert!(work(&bench, |txn| trim(txn, "large", 0..LEN - 110)) < 200);
}

#[test]
fn a_capped_set_does_not_age() {
    let bench = filled(300);
    let churn = |numbers: Range<u64>| {
        work(&bench, |txn| {
            numbers.into_iter().try_for_each(|number| {
                add(txn, "large", number..number + 1).and_then(|()| trim(txn, "large", 0..1))
            })
        })
    };
    let object = || bench.run(|txn| open(txn, "large")).table.unwrap().id;
    let (first, early, _) = (object(), churn(300..5300), churn(5300..10_300));
    assert!(churn(10_300..15_300) < early * 11 / 10);
    assert_ne!(object(), first, "the deleted rows that a scan steps over are left behind");
}

/// Counts the requests that a remote store would get.
struct Remote<'s>(&'s dyn Snapshot, Cell<u32>);

impl Snapshot for Remote<'_> {
    fn round_trip_micros(&self) -> u64 {
        250
    }

    fn now_ms(&self) -> u64 {
        self.0.now_ms()
    }

    fn get(&self, key: &[u8]) -> rutile_kv::Result<Option<Bytes>> {
        self.1.update(|trips| trips + 1);
        self.0.get(key)
    }

    fn get_many(&self, keys: &[Key]) -> rutile_kv::Result<Vec<Option<Bytes>>> {
        self.1.update(|trips| trips + 1);
        self.0.get_many(keys)
    }

    fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> rutile_kv::Result<Vec<Record>> {
        self.1.update(|trips| trips + 1);
        self.0.scan(start, end, limit)
    }
}

#[test]
fn reads_take_a_round_trip_for_each_level() {
    let bench = filled(20_000);
    let trips = |action: &dyn Fn(&mut Txn, SortedSet) -> Result<()>| {
        let snapshot = bench.store.begin(&[]).unwrap();
        let remote = Remote(&*snapshot, Cell::new(0));
        let mut txn = Txn::new(&remote, bench.layout, Some(0)).unwrap();
        let set = open(&mut txn, "large").unwrap();
        remote.1.set(0);
        action(&mut txn, set).unwrap();
        remote.1.get()
    };
    let edges = [ScoreEdge::Before(10.0), ScoreEdge::After(15_000.0)];
    assert_eq!(trips(&|txn, set| set.rank(txn, &member(777)).map(drop)), 3);
    assert_eq!(trips(&|txn, set| set.ranks_by_score(txn, edges).map(drop)), 2);
    assert_eq!(trips(&|txn, set| set.range(txn, 100..2000, Direction::Forward).map(drop)), 2);
    assert_eq!(trips(&|txn, set| set.sample(txn, Picks::Distinct(50)).map(drop)), 2);
    assert_eq!(trips(&|txn, mut set| set.pop(txn, Direction::Forward, 1).map(drop)), 2);
    let scattered: Vec<_> = (0..100).map(|number| member(number * 190)).collect();
    assert_eq!(trips(&|txn, mut set| set.remove(txn, &scattered).map(drop)), 3);
}
