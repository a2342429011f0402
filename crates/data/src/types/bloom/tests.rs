//! What clients cannot see of Bloom filters: their records, and the work that operations take.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rutile_rdb::payload::Payload;
use rutile_rdb::{ModulePart, Part};
use rutile_txn::Error;

use super::shape::{MAX_BYTES, MAX_LAYERS};
use super::*;
use crate::audit;
use crate::encoding::layout;
use crate::keyspace::serialization::Piece;
use crate::tests::Bench;
use crate::transfer::{self as dumps, TransferError};

fn entry(txn: &mut Txn, name: &'static str) -> Result<Entry> {
    Entry::open(txn, 0, &name.into())
}

fn open(txn: &mut Txn, name: &'static str) -> Result<Bloom> {
    let entry = entry(txn, name)?;
    Ok(Bloom::of(txn, entry)?.ok().unwrap())
}

fn parameters(capacity: u64) -> Parameters {
    Parameters { error_rate: 0.01, capacity, expansion: 2, is_scaling: true }
}

fn reserve(bench: &Bench, name: &'static str, capacity: u64) {
    bench.run(|txn| {
        let entry = entry(txn, name)?;
        Bloom::create(txn, entry, Shape::new(parameters(capacity)).unwrap())?.save(txn)
    });
}

fn add(txn: &mut Txn, name: &'static str, items: Range<u32>) -> Result<()> {
    let mut filter = open(txn, name)?;
    filter.add(txn, &Vec::from_iter(items.map(|item| Bytes::from(item.to_string()))))?;
    filter.save(txn)
}

fn contents(txn: &mut Txn, name: &'static str) -> Result<(Shape, Vec<u8>)> {
    let filter = open(txn, name)?;
    Ok((filter.shape.clone(), filter.read(txn, 0..filter.shape.bytes())?))
}

fn problems(bench: &Bench) -> Vec<String> {
    bench.run(|txn| audit::check(txn, &mut |_| true)).problems
}

fn parts_of(bench: &Bench, name: &'static str) -> Vec<Part> {
    let payload = bench.run(|txn| entry(txn, name).map(|it| dumps::dump(txn, it).unwrap()));
    let mut parts = Vec::new();
    let keep = |_, part| {
        parts.push(part);
        Ok::<_, TransferError>(())
    };
    Payload::open(&payload).unwrap().value(keep).unwrap();
    parts
}

#[test]
fn an_operation_touches_a_few_records_however_large_the_filter() {
    let bench = Bench::new();
    reserve(&bench, "huge", 1 << 30);
    assert_eq!(bench.record_tags(), "M");
    bench.run(|txn| add(txn, "huge", 0..1));
    assert_eq!(bench.record_tags(), "MOOOOOOOO", "one page for each of 8 hashes");
    let work = bench.run(|txn| add(txn, "huge", 1..2).map(|()| txn.work()));
    assert!(work < 50, "{work}");
    bench.run(|txn| entry(txn, "huge")?.delete(txn));
    bench.sweep();
    assert_eq!(bench.record_tags(), "");
}

#[test]
fn a_batch_over_many_layers_needs_one_round_trip_for_its_pages() {
    let bench = Bench::with_regions();
    reserve(&bench, "filter", 1000);
    bench.run(|txn| add(txn, "filter", 0..20_000));
    let round_trips = bench.run(|txn| {
        txn.defer_reads(true);
        let mut round_trips = 0;
        while add(txn, "filter", 19_950..20_050).is_err() || txn.has_deferred_reads() {
            txn.fetch_and_restart()?;
            txn.defer_reads(true);
            round_trips += 1;
            assert!(round_trips < 10);
        }
        txn.defer_reads(false);
        Ok(round_trips)
    });
    assert_eq!(round_trips, 2, "one for the meta record, and one for the pages");
}

#[test]
fn random_writes_match_a_model_and_store_no_page_of_zeros() {
    for (seed, bench) in [(1, Bench::new()), (2, Bench::with_regions())] {
        let mut rng = SmallRng::seed_from_u64(seed);
        reserve(&bench, "filter", 1_000_000);
        let mut model = bench.run(|txn| contents(txn, "filter")).1;
        for _ in 0..60 {
            let len = [0, 1, 248, 700, 30_000, 1_100_000][rng.random_range(0..6)];
            let offset = rng.random_range(0..=model.len() - len);
            model[offset..][..len].fill(if rng.random() { rng.random() } else { 0 });
            bench.run(|txn| {
                let mut filter = open(txn, "filter")?;
                filter.write(txn, offset as u64, &model[offset..][..len])?;
                filter.save(txn)
            });
        }
        assert!(bench.run(|txn| contents(txn, "filter")).1 == model);
        assert_eq!(problems(&bench), [""; 0]);
    }
}

#[test]
fn a_value_is_restored_wherever_its_pieces_end() {
    let bench = Bench::with_regions();
    reserve(&bench, "filter", 200);
    bench.run(|txn| add(txn, "filter", 0..2000));
    let (parts, mut carried) = (parts_of(&bench, "filter"), None);
    for part in parts.chunks(1) {
        bench.run(|txn| {
            let entry = entry(txn, "copy")?;
            let piece = Piece { parts: part, expires_at: Some(1 << 40), carried: &mut carried };
            transfer::restore(txn, entry, piece)
        });
        assert_eq!(problems(&bench), [""; 0]);
    }
    assert!(bench.run(|txn| Ok(contents(txn, "copy")? == contents(txn, "filter")?)));
    assert_eq!(bench.run(|txn| entry(txn, "copy")).expires_at(), Some(1 << 40));
}

#[test]
fn a_value_with_a_part_missing_or_extreme_is_refused_or_usable() {
    let bench = Bench::new();
    reserve(&bench, "filter", 10);
    bench.run(|txn| add(txn, "filter", 0..20));
    let parts = parts_of(&bench, "filter");
    let is_taken = |parts: &[Part]| {
        let attempt = |txn: &mut Txn| {
            let entry = entry(txn, "copy")?;
            match transfer::restore(
                txn,
                entry,
                Piece { parts, expires_at: None, carried: &mut None },
            ) {
                Err(Error::Malformed(_)) => Ok(false),
                restored => restored.and_then(|()| add(txn, "copy", 0..200)).map(|()| true),
            }
        };
        bench.prepare(0, attempt).0
    };
    let numbers = [0, 1, 63, 64, 1 << 32, 1 << 50, u64::MAX - 7].map(ModulePart::Unsigned);
    let doubles = [0.0, -1.0, 1.0, 1e-320, 1e300, f64::NAN].map(ModulePart::Double);
    let mut taken = 0;
    // The reader always gives a version first and an end last.
    for at in 1..parts.len() - 1 {
        assert!(!is_taken(&[&parts[..at], &parts[at + 1..]].concat()), "without part {at}");
        for extreme in numbers.iter().chain(&doubles) {
            let mut changed = parts.clone();
            changed[at] = Part::Module(extreme.clone());
            taken += usize::from(is_taken(&changed));
        }
    }
    assert!(taken > 0);
}

#[test]
fn a_filter_stops_growing_at_its_limits() {
    let grow_until_refused = |parameters| {
        let mut shape = Shape::new(parameters).unwrap();
        loop {
            shape.count_items(shape.capacity() - shape.items()).unwrap();
            if let Err(refusal) = shape.make_room() {
                return (shape, refusal);
            }
        }
    };
    let (shape, refusal) = grow_until_refused(parameters(100));
    assert!(refusal == Refusal::TooLarge && (MAX_BYTES / 3..=MAX_BYTES).contains(&shape.bytes()));
    let (shape, refusal) = grow_until_refused(Parameters { expansion: 1, ..parameters(1) });
    assert!(refusal == Refusal::Impossible && (1000..MAX_LAYERS).contains(&shape.layers().len()));
    assert_eq!(Shape::from_header(&shape.to_header()), Some(shape));
}

#[test]
fn the_check_finds_a_page_that_is_lost_or_cut() {
    for (page, problem) in [(None, "count of pages"), (Some(vec![1]), "do not match")] {
        let bench = Bench::new();
        reserve(&bench, "filter", 10_000);
        bench.run(|txn| add(txn, "filter", 0..1000));
        bench.run(|txn| {
            let object = entry(txn, "filter")?.value().unwrap().object.unwrap().id;
            let key = layout::joined(&layout::bit_pages(object), &[0; 4]);
            match page {
                Some(page) => txn.records.put(key, page),
                None => txn.records.delete(key, 0),
            }
        });
        assert!(problems(&bench).concat().contains(problem), "{:?}", problems(&bench));
    }
}
