//! Lists and sets against plain models, with what clients cannot see: that no record is leaked, and
//! that small questions do little work.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::tests::Bench;
use crate::*;

const KEYS: [Bytes; 2] = [Bytes::from_static(b"a"), Bytes::from_static(b"b")];

fn numbers(range: std::ops::Range<u64>) -> Vec<Bytes> {
    range.map(|n| n.to_string().into()).collect()
}

/// A few elements of mixed sizes, or many short ones.
fn elements(rng: &mut SmallRng) -> Vec<Bytes> {
    if rng.random_bool(0.4) {
        return numbers(rng.random_range(0..20)..[40, 120, 400, 1500][rng.random_range(0..4usize)]);
    }
    let count = rng.random_range(1..4);
    let mut element = || {
        let repeats = [0, 1, 1, 1, 1, 60, 600, 300_000][rng.random_range(0..36usize) / 5];
        rng.random_range(0..5).to_string().repeat(repeats).into()
    };
    (0..count).map(|_| element()).collect()
}

/// Runs random changes, and deletes the keys. `change` also compares a key with its model.
fn leaves_nothing<M: Default>(
    change: fn(&mut Txn, &mut SmallRng, usize, &mut [M; 2]) -> Result<()>,
) {
    for seed in 0..2 {
        let (bench, mut rng) = (Bench::new(), SmallRng::seed_from_u64(seed));
        let mut models = Default::default();
        for step in 0..300 {
            bench.run(|txn| change(txn, &mut rng, step / 20 % 2, &mut models));
            // The sweeper must not take what is still in use.
            bench.clock.advance(Duration::from_millis(1));
            if step % 10 == 0 {
                bench.sweep();
            }
        }
        for key in KEYS {
            bench.run(|txn| Entry::open(txn, 0, &key)?.delete(txn));
        }
        bench.sweep();
        assert_eq!(bench.record_tags(), "", "seed {seed}");
    }
}

#[test]
fn sets_match_a_model_and_leak_nothing() {
    leaves_nothing::<BTreeSet<Bytes>>(|txn, rng, which, models| {
        let (key, members) = (&KEYS[which], elements(rng));
        let (mut set, [first, second]) = (Set::open(txn, 0, key)?, models.clone());
        let model = &mut models[which];
        match rng.random_range(0..10) {
            0..4 => {
                let new = members.iter().filter(|&member| model.insert(member.clone())).count();
                assert_eq!(set.add(txn, &members)?, new as u64);
            }
            4..7 => {
                let gone = members.iter().filter(|&member| model.remove(member)).count();
                assert_eq!(set.remove(txn, &members)?, gone as u64);
            }
            7..9 => {
                let popped = set.pop(txn, members.len() as u64)?;
                assert_eq!(popped.len(), members.len().min(model.len()));
                assert!(popped.iter().all(|member| model.remove(member)));
            }
            _ => {
                let operation;
                (operation, *model) = match rng.random_range(0..3) {
                    0 => (SetOperation::Union, &first | &second),
                    1 => (SetOperation::Intersection, &first & &second),
                    _ => (SetOperation::Difference, &first - &second),
                };
                let sets = KEYS.iter().map(|key| Set::open(txn, 0, key)).collect::<Result<_>>()?;
                let destination = Entry::open(txn, 0, key)?;
                Combination::new(txn, operation, sets)?.store(txn, destination)?;
            }
        }
        set.save(txn)?;
        let set = Set::open(txn, 0, key)?;
        assert_eq!(set.len(), model.len() as u64);
        assert!(BTreeSet::from_iter(set.all(txn)?) == *model);
        Ok(())
    });
}

#[test]
fn lists_match_a_model_and_leak_nothing() {
    leaves_nothing::<Vec<Bytes>>(|txn, rng, which, models| {
        let (key, model, new) = (&KEYS[which], &mut models[which], elements(rng));
        let (mut list, index) = (List::open(txn, 0, key)?, rng.random_range(0..=model.len()));
        match rng.random_range(0..16) {
            0..3 => {
                list.push(txn, End::Right, &new)?;
                model.extend(new);
            }
            3..6 => {
                list.push(txn, End::Left, &new)?;
                model.splice(..0, new.into_iter().rev());
            }
            6..8 => {
                let popped = list.pop(txn, End::Right, new.len() as u64)?;
                assert!(model.drain(model.len().saturating_sub(new.len())..).rev().eq(popped));
            }
            8..10 => {
                list.insert(txn, index as u64, &new[0])?;
                model.insert(index, new[0].clone());
            }
            10..12 => {
                assert_eq!(list.set(txn, index as u64, &new[0])?, index < model.len());
                model.iter_mut().skip(index).take(1).for_each(|old| old.clone_from(&new[0]));
            }
            12..14 => {
                let gone = model.extract_if(.., |element| *element == new[0]).take(2).count();
                assert_eq!(list.remove(txn, &new[0], End::Left, 2)?, gone as u64);
            }
            14 => {
                let end = model.len().min(index + new.len());
                list.trim(txn, index as u64..end as u64)?;
                *model = model[index..end].to_vec();
            }
            _ => {
                let entry = Entry::open(txn, 0, key)?;
                List::replace(txn, entry, &new)?;
                *model = new;
            }
        }
        list.save(txn)?;
        assert!(List::open(txn, 0, key)?.range(txn, 0..u64::MAX, End::Left)? == *model);
        Ok(())
    });
}

/// The list grows and drains in turn, so elements pass through both buffers and the tree between.
#[test]
fn single_pushes_and_pops_match_a_model_and_seldom_touch_a_page() {
    let (bench, mut rng) = (Bench::new(), SmallRng::seed_from_u64(0));
    let (key, mut model, mut pageless) = (&KEYS[0], std::collections::VecDeque::new(), 0);
    const STEPS: usize = 6000;
    for step in 0..STEPS {
        bench.run(|txn| {
            let (mut list, end) = (List::open(txn, 0, key)?, [End::Left, End::Right][step / 7 % 2]);
            let before = txn.work();
            if rng.random_bool(if step / 1000 % 2 == 0 { 0.8 } else { 0.15 }) {
                let len = if step > 4000 && step % 97 == 0 { 600 } else { 50 };
                let new = Bytes::from(format!("{step:len$}"));
                list.push(txn, end, std::slice::from_ref(&new))?;
                if end == End::Left { model.push_front(new) } else { model.push_back(new) }
            } else {
                let expected = if end == End::Left { model.pop_front() } else { model.pop_back() };
                assert_eq!(list.pop(txn, end, 1)?, Vec::from_iter(expected));
            }
            pageless += usize::from(txn.work() == before);
            list.save(txn)?;
            let list = List::open(txn, 0, key)?;
            let (len, index) = (model.len() as u64, rng.random_range(0..=model.len()));
            assert_eq!(list.get(txn, index as u64)?.as_ref(), model.get(index));
            assert!(list.range(txn, index as u64..len, End::Left)?.iter().eq(model.range(index..)));
            assert!(
                list.range(txn, 0..index as u64, End::Right)?.iter().eq(model.range(..index).rev())
            );
            Ok(())
        });
    }
    assert!(pageless > STEPS * 8 / 10, "{pageless}");
    bench.run(|txn| {
        List::open(txn, 0, key).and_then(|mut list| {
            list.pop(txn, End::Left, u64::MAX)?;
            list.save(txn)
        })
    });
    bench.sweep();
    assert_eq!(bench.record_tags(), "");
}

#[test]
fn small_questions_about_large_collections_do_little_work() {
    const LEN: u64 = 20_000;
    let (bench, [set_key, list_key]) = (Bench::new(), KEYS);
    bench.run(|txn| {
        let mut set = Set::open(txn, 0, &set_key)?;
        set.add(txn, &numbers(0..LEN))?;
        set.save(txn)?;
        let entry = Entry::open(txn, 0, &list_key)?;
        List::replace(txn, entry, &numbers(0..LEN))
    });
    bench.run(|txn| {
        // Reading the whole of either collection costs several times this.
        txn.set_budget(Some(LEN / 40));
        let large = |txn: &mut Txn| Set::open(txn, 0, &set_key);
        let sets = vec![large(txn)?, large(txn)?];
        assert_eq!(Combination::count_common(txn, sets, 5)?, 5);
        let mut small = Set::open(txn, 0, &"small".into())?;
        small.add(txn, &numbers(LEN - 2..LEN + 2))?;
        let sets = vec![large(txn)?, small];
        assert_eq!(Combination::count_common(txn, sets, u64::MAX)?, 2);

        let mut list = List::open(txn, 0, &list_key)?;
        assert_eq!(list.find(txn, b"19990", 0..LEN, End::Right, 0..1)?, [19_990]);
        assert_eq!(list.remove(txn, b"5", End::Left, 1)?, 1);
        list.trim(txn, 100..LEN - 100)?;
        list.save(txn)
    });
}

#[test]
fn a_drained_set_moves_back_into_its_meta_record() {
    let (bench, [key, _]) = (Bench::new(), KEYS);
    let change = |edit: fn(&mut Set, &mut Txn) -> Result<()>| {
        bench.run(|txn| {
            let mut set = Set::open(txn, 0, &key)?;
            edit(&mut set, txn)?;
            set.save(txn)
        });
        bench.sweep();
        bench.record_tags()
    };
    assert_eq!(change(|set, txn| set.add(txn, &numbers(0..1000)).map(drop)).len(), 1001);
    assert_eq!(change(|set, txn| set.pop(txn, 990).map(drop)), "M");
}
