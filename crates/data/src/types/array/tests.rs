//! What clients cannot see of arrays: their records, and the work that operations take.

use std::collections::BTreeMap;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::audit;
use crate::tests::Bench;

fn open(txn: &mut Txn) -> Result<Array> {
    Array::open(txn, 0, &"array".into())
}

fn change<T>(txn: &mut Txn, action: impl FnOnce(&mut Txn, &mut Array) -> Result<T>) -> Result<T> {
    let mut array = open(txn)?;
    let result = action(txn, &mut array)?;
    array.save(txn).map(|()| result)
}

fn contents(txn: &mut Txn) -> Result<BTreeMap<u64, Bytes>> {
    let mut elements = open(txn)?.all_elements();
    std::iter::from_fn(|| elements.next(txn).transpose()).collect()
}

fn assert_sound(bench: &Bench) {
    assert_eq!(bench.run(|txn| audit::check(txn, &mut |_| true)).problems, [""; 0]);
}

#[test]
fn random_changes_match_a_model_and_leave_no_record_behind() {
    for (seed, bench) in [(1, Bench::new()), (2, Bench::with_regions())] {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut model = BTreeMap::new();
        for _ in 0..150 {
            let step = [1, 1, 1500, 1 << 22][rng.random_range(0..4)];
            let count = [1, 1, 30, 5000][rng.random_range(0..4)];
            let first = rng.random_range(0..3000) * step;
            let last = first + (count - 1) * step;
            if rng.random_bool(0.6) {
                let long = if count < 100 { 600 } else { 0 };
                let mut value = || vec![rng.random(); [0, 7, long][rng.random_range(0..3)]].into();
                let elements: Vec<(u64, Bytes)> =
                    (0..count).map(|n| (first + n * step, value())).collect();
                let added = bench.run(|txn| change(txn, |txn, array| array.set(txn, &elements)));
                let before = model.len();
                model.extend(elements);
                assert_eq!(added as usize, model.len() - before);
            } else {
                let indexes =
                    [first..=last, 0..=last, first..=MAX_INDEX][rng.random_range(0..3)].clone();
                let expected = model.extract_if(indexes.clone(), |_, _| true).count();
                let removed = bench.run(|txn| change(txn, |txn, array| array.remove(txn, indexes)));
                assert_eq!(removed as usize, expected);
            }
            assert!(bench.run(contents) == model, "seed {seed}");
            assert_sound(&bench);
        }
        bench.run(|txn| change(txn, |txn, array| array.remove(txn, 0..=MAX_INDEX)));
        bench.sweep();
        assert_eq!(bench.record_tags(), "");
    }
}

#[test]
fn work_depends_on_neither_the_size_nor_the_gaps() {
    const COUNT: u64 = 100_000;
    /// Reading the whole array takes over 10,000.
    const MOST_WORK: u64 = 100;
    type Action = fn(&mut Txn, &mut Array, u64) -> Result<()>;
    let actions: [Action; 9] = [
        |txn, array, middle| array.get(txn, middle).map(drop),
        |txn, array, middle| array.values(txn, middle..=middle + 9).map(drop),
        |txn, array, middle| array.count_in(txn, 1..=middle).map(drop),
        |txn, array, middle| {
            array.elements(txn, 0..=middle, Direction::Backward, 5)?.next(txn).map(drop)
        },
        |txn, array, _| array.latest(txn, 5).map(drop),
        |txn, array, middle| array.set(txn, &[(middle + 1, "new".into())]).map(drop),
        |txn, array, middle| array.remove(txn, middle..=middle).map(drop),
        |txn, array, _| array.insert_in_ring(txn, array.len(), &["new".into()]),
        |txn, array, _| array.remove(txn, 1..=MAX_INDEX).map(drop),
    ];
    for step in [1, MAX_INDEX / COUNT] {
        let bench = Bench::new();
        let elements: Vec<_> = (0..COUNT).map(|n| (n * step, Bytes::from("element"))).collect();
        bench.run(|txn| change(txn, |txn, array| array.set(txn, &elements)));
        for (number, action) in actions.iter().enumerate() {
            let work = bench.run(|txn| {
                change(txn, |txn, array| action(txn, array, COUNT / 2 * step))?;
                Ok(txn.work())
            });
            assert!(work <= MOST_WORK, "action {number} takes {work} with steps of {step}");
        }
        assert_sound(&bench);
    }
}

#[test]
fn a_resized_ring_keeps_its_newest_elements_and_frees_the_old_records() {
    let bench = Bench::new();
    let values = |numbers: Range<u64>| Vec::from_iter(numbers.map(|n| Bytes::from(n.to_string())));
    for (size, inserted, kept) in [
        (20_000, 0..25_000, 5000..25_000),
        (30_000, 25_000..25_001, 5000..25_001),
        (3, 25_001..25_002, 24_999..25_002),
    ] {
        bench.run(|txn| {
            change(txn, |txn, array| array.insert_in_ring(txn, size, &values(inserted)))
        });
        let latest = bench.run(|txn| open(txn)?.latest(txn, u64::MAX));
        assert!(latest.into_iter().eq(values(kept).into_iter().map(Some)), "size {size}");
        assert_sound(&bench);
    }
    bench.sweep();
    assert_eq!(bench.record_tags(), "M");
}
