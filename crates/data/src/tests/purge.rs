//! Garbage that the store drops by the range.

use std::time::Duration;

use bytes::Bytes;
use rutile_kv::{Record, Store};

use super::spread::{assert_sound, delete, large_hash, spread};
use super::{Bench, set};
use crate::encoding::layout;
use crate::*;

fn records_in_slots(bench: &Bench) -> Vec<Record> {
    bench.store.snapshot().unwrap().scan(b"K", b"L", usize::MAX).unwrap()
}

/// It only claims to be huge, and has one record.
fn huge_hash(txn: &mut Txn, name: &'static str) -> Result<()> {
    large_hash(txn, 0, name)?;
    Entry::open(txn, 0, &name.into())?.amend(txn, |mut value| {
        value.object.iter_mut().for_each(|object| object.len = 1 << 17);
        value
    })
}

#[test]
fn nothing_writes_in_a_flushed_keyspace_before_it_is_purged() {
    let bench = spread();
    bench.run(|txn| {
        Watch::start(txn, 0, &"missing".into())?;
        set(txn, "brief", Some(txn.now_ms()))?;
        large_hash(txn, 0, "kept").and(large_hash(txn, 0, "deleted")).and(delete(txn, "deleted"))
    });
    // A step that was planned before the flush runs after it.
    bench.clock.advance(Duration::from_millis(1));
    let mut sweeper = sweep::Sweeper::default();
    let mut steps = Vec::new();
    for _ in 0..64 {
        let step;
        (step, sweeper) = bench.run(|txn| sweeper.look(txn));
        steps.push(step);
    }
    assert!(steps.iter().any(|step| step.expiry_count() > 0));
    bench.run(|txn| keyspace::flush(txn, None));
    let flushed = records_in_slots(&bench);
    steps.iter().for_each(|step| bench.run(|txn| step.run(txn)));
    bench.clock.advance(Duration::from_secs(3600));
    bench.sweep();
    assert_eq!(records_in_slots(&bench), flushed);
    assert_sound(&bench);

    bench.run(|txn| set(txn, "new", None));
    bench.purge();
    assert_eq!(bench.record_tags(), "M");
    assert_sound(&bench);
}

#[test]
fn a_placeholder_may_be_purged_before_it_is_due() {
    let bench = spread();
    bench.run(|txn| Watch::start(txn, 0, &"missing".into()).and(keyspace::flush(txn, None)));
    bench.purge();
    assert_sound(&bench);
    bench.clock.advance(Duration::from_secs(3600));
    bench.sweep();
    assert_eq!(bench.record_tags(), "");
}

#[test]
fn keyspaces_that_have_exchanged_an_object_are_swept_instead() {
    for (flushed, left) in [(0, "MO"), (1, "M")] {
        let bench = spread();
        bench.run(|txn| {
            txn.spread(3).and(large_hash(txn, 0, "moved"))?;
            let mut target = Entry::open(txn, 1, &"moved".into())?;
            Entry::open(txn, 0, &"moved".into())?.move_to(txn, &mut target)
        });
        bench.run(|txn| keyspace::flush(txn, Some(flushed)));
        bench.purge();
        bench.sweep();
        assert_eq!(bench.record_tags(), left, "database {flushed}");
        assert_sound(&bench);
    }
}

#[test]
fn the_check_reports_a_missing_mark() {
    let bench = spread();
    bench.run(|txn| {
        large_hash(txn, 0, "moved")?;
        let mut target = Entry::open(txn, 1, &"moved".into())?;
        Entry::open(txn, 0, &"moved".into())?.move_to(txn, &mut target)?;
        txn.records.delete(layout::foreign_objects_mark(1), 0)
    });
    assert_eq!(bench.run(|txn| audit::check(txn, &mut |_| true)).problem_count, 1);
}

#[test]
fn a_huge_value_is_purged_only_where_there_are_regions() {
    for (bench, after_sweeping) in [(Bench::with_regions(), "MOOP"), (Bench::new(), "MO")] {
        bench.run(|txn| huge_hash(txn, "{t}a").and(large_hash(txn, 0, "{t}b")));
        bench.run(|txn| {
            // Trimming a list or a sorted set to a few members queues its object like this first.
            let object = Entry::open(txn, 0, &"{t}a".into())?.value().unwrap().object.unwrap();
            txn.queue_as_garbage(&layout::object(object.id)).and(delete(txn, "{t}a"))
        });
        bench.sweep();
        assert_eq!(bench.record_tags(), after_sweeping);
        assert_sound(&bench);
        bench.purge();
        assert_eq!(bench.record_tags(), "MO");
        assert_sound(&bench);
    }
}

#[test]
fn a_sparse_string_is_swept_however_long_it_is() {
    let bench = Bench::with_regions();
    bench.run(|txn| Str::of(Entry::open(txn, 0, &"a".into())?)?.write(txn, 400 << 20, b"x"));
    bench.run(|txn| delete(txn, "a"));
    bench.sweep();
    assert_eq!(bench.record_tags(), "");
}

#[test]
fn an_import_takes_the_mark_off_a_keyspace_that_it_replaces() {
    use crate::keyspace::staging;
    let bench = Bench::with_regions();
    bench.run(|txn| {
        large_hash(txn, 0, "moved")?;
        let mut target = Entry::open(txn, 1, &"moved".into())?;
        Entry::open(txn, 0, &"moved".into())?.move_to(txn, &mut target)
    });
    bench.run(|txn| staging::ensure_staged(txn, 0).and_then(|_| staging::switch(txn)));
    assert_sound(&bench);
}

#[test]
fn an_order_for_anything_but_one_keyspace_or_object_is_reported_and_not_carried_out() {
    let prefixes: [&[u8]; 6] = [b"", b"K", b"K\x81", b"K\x01\x00", b"O", b"C"];
    for prefix in prefixes {
        let bench = spread();
        bench.run(|txn| txn.records.put(layout::purge_order(prefix), Bytes::from_static(&[0])));
        bench.purge();
        assert_eq!(bench.record_tags(), "MP", "{prefix:?}");
        assert_eq!(bench.run(|txn| audit::check(txn, &mut |_| true)).problem_count, 1);
    }
}
