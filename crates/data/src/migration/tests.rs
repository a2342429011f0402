//! A migration that is cut short at any step ends as one that is not.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use rutile_kv::memory::{Fault, Memory};
use rutile_kv::{Clock, CommitError, Key, Store, WriteBatch};
use rutile_txn::retry;

use super::progress::Stage;
use super::{MigrationError, format_1, keys, run, step};
use crate::encoding::catalog::Catalog;
use crate::encoding::codec::Put;
use crate::encoding::counters::CountersRecord;
use crate::encoding::format::Format;
use crate::encoding::layout;
use crate::encoding::meta::Meta;
use crate::system::trimming::{Pass, Status};
use crate::tests::Bench;
use crate::types::tree::Sizes;
use crate::*;

type Records = BTreeMap<Key, Bytes>;

const LARGE_SET_MEMBERS: u32 = 7_000;

fn records_of(store: &Memory) -> Records {
    store.snapshot().unwrap().scan(b"A", b"Z", usize::MAX).unwrap().into_iter().collect()
}

fn load(records: &Records, has_regions: bool) -> Memory {
    let store = Memory::new(Clock::manual(1_000_000));
    let writes = records.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
    store.begin(&[]).unwrap().commit(WriteBatch { writes, ..WriteBatch::default() }).unwrap();
    if has_regions { store.partitioned() } else { store }
}

/// Every kind of record, and enough keys and members to take several steps.
fn sample() -> Bench {
    let bench = Bench::new();
    bench.run(audit::tests::fill);
    bench.run(|txn| {
        for (db, name) in (0..SPREAD_KEYS).map(|n| (2, n.to_string())).chain([(3, "k".repeat(600))])
        {
            let (mut entry, expiry) = (Entry::open(txn, db, &name.clone().into())?, 2_000_000);
            let expiry = name.ends_with(['7', 'k']).then_some(expiry);
            Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, expiry)?;
        }
        for (db, members) in [(1, LARGE_SET_MEMBERS), (3, 600)] {
            let mut set = Set::open(txn, db, &"large".into())?;
            set.add(txn, &Vec::from_iter((0..members).map(|n| Bytes::from(format!("m{n}")))))?;
            set.save(txn)?;
        }
        // The old value's chunks are garbage inside an object that lives on.
        for value in [vec![1; 300_000], vec![2; 5]] {
            let mut hash = Hash::open(txn, 0, &"hash".into())?;
            hash.set(txn, "blob".into(), value.into(), None)?;
            hash.save(txn)?;
        }
        let scheduled = Some(Pass::starting(1, (2 << 32) + 99));
        Status { scheduled, ..Status::default() }.write(txn)?;
        keyspace::flush(txn, Some(3))
    });
    bench
}

/// A meta record in which a list or a stream has forgotten the sizes of its pages.
fn without_sizes(record: &Bytes) -> Bytes {
    let mut meta = Meta::decode(record).unwrap();
    if let Some(value) = &mut meta.value
        && let Some(body) = keys::edit_tree(value, |tree| tree.set_sizes(Sizes::default()))
    {
        value.body = body;
    }
    meta.encode()
}

/// The records of a store without regions, as format 1 would have them.
fn in_format_1(store: &Memory) -> Records {
    let old_meta = |record: &[u8]| {
        let (home, name) = layout::split_meta(record).unwrap();
        let mut key = Key::from_slice(b"M");
        key.number(home.keyspace());
        layout::joined(&key, name)
    };
    let convert = |(key, value): (Key, Bytes)| {
        let mut out = Vec::new();
        match key[0] {
            b'K' => return (old_meta(&key), without_sizes(&value)),
            b'E' => {
                let meta = layout::split_entry(&key).unwrap().2;
                return (layout::joined(&key[..key.len() - meta.len()], &old_meta(meta)), value);
            }
            b'G' if value[0] == b'K' => {
                let prefix = layout::joined(b"M", &value[1..]);
                return (layout::joined(&key[..9], &prefix), prefix.to_vec().into());
            }
            b'F' => out.raw(&Format { version: 1, ..Format::decode(&value).unwrap() }.encode()),
            b'C' => {
                let catalog = Catalog::decode(Some(&value)).unwrap();
                let head = [
                    catalog.keyspaces_issued,
                    catalog.revision,
                    0,
                    1,
                    0,
                    catalog.bindings.len() as u64,
                ];
                let bindings = catalog.bindings.iter();
                let bindings =
                    bindings.flat_map(|(db, it)| [u64::from(*db), it.keyspace, it.epoch]);
                head.into_iter().chain(bindings).for_each(|number| out.number(number));
            }
            b'S' => {
                let counters = CountersRecord::decode(Some(&value)).unwrap();
                out.number(counters.last_serial);
                for (keyspace, counts) in counters.key_counts.iter() {
                    out.number(keyspace);
                    [counts.keys, counts.expiring, counts.in_expiry_index]
                        .iter()
                        .for_each(|n| out.signed(*n));
                }
            }
            _ => return (key, value),
        }
        (key, out.into())
    };
    records_of(store).into_iter().map(convert).collect()
}

fn opened(store: Memory) -> Bench {
    Bench { layout: Layout::open_or_initialize(&store).unwrap(), store, clock: Clock::manual(0) }
}

/// Every key's name, expiry and serialized value.
fn export(bench: &Bench) -> Vec<u8> {
    let mut file = Vec::new();
    bench.run(|txn| {
        for db in 0..4 {
            for (name, _) in keyspace::scan(txn, db, 0, usize::MAX)?.0 {
                let entry = Entry::open(txn, db, &name)?;
                file.sized(&name);
                file.optional(entry.expires_at());
                file.raw(&transfer::dump(txn, entry).unwrap());
            }
        }
        Ok(())
    });
    file
}

fn migrate(store: &Memory) -> std::result::Result<(), MigrationError> {
    run(store, &AtomicBool::new(false))
}

#[test]
fn every_key_comes_through_and_no_record_is_left_behind() {
    let sample = sample();
    for has_regions in [false, true] {
        let store = load(&in_format_1(&sample.store), has_regions);
        migrate(&store).unwrap();
        let (commits, bench) = (store.commits(), opened(store));
        migrate(&bench.store).unwrap();
        assert_eq!(bench.store.commits(), commits, "a second start has written");
        assert!(export(&bench) == export(&sample));
        bench.run(|txn| {
            assert_eq!(audit::check(txn, &mut |_| true)?.problems, [""; 0]);
            assert_eq!(txn.catalog().spread.len(), usize::from(has_regions));
            assert_eq!(Status::read(txn)?.scheduled.unwrap().mark.cursor, 2 << 32);
            let large = Entry::open(txn, 1, &"large".into())?;
            let home = large.value().unwrap().object.unwrap().id.home;
            assert_eq!(home == layout::split_meta(large.meta_key())?.0, has_regions);
            keyspace::flush(txn, None)?;
            SystemTable::TRIMMING.clear(txn)
        });
        bench.sweep();
        bench.purge();
        assert_eq!(bench.record_tags(), "");
    }
}

#[test]
fn a_kill_at_any_step_changes_nothing_in_the_end() {
    let old = in_format_1(&sample().store);
    for has_regions in [false, true] {
        let whole = load(&old, has_regions);
        migrate(&whole).unwrap();
        let (expected, store) = (records_of(&whole), load(&old, has_regions));
        let (mut stages, mut was_within_object) = (Vec::new(), false);
        loop {
            // The next step's commit is refused, is lost, or lands without anybody learning of it.
            let faults = [
                Fault::Refused,
                Fault::Unknown { applied: false },
                Fault::Unknown { applied: true },
            ];
            let restarted = load(&records_of(&store), has_regions);
            assert!(matches!(
                Layout::open_or_initialize(&restarted),
                Err(FormatError::Outdated(1))
            ));
            faults.into_iter().for_each(|fault| restarted.inject(fault));
            assert!(matches!(migrate(&restarted), Err(MigrationError::Interrupted(_))));
            migrate(&restarted).unwrap();
            assert!(records_of(&restarted) == expected, "after {stages:?}");

            let Some(progress) = retry::transact(&store, step).unwrap() else { break };
            stages.push(progress.stage);
            was_within_object |= !progress.object_cursor.is_empty();
        }
        assert!(stages.iter().filter(|stage| **stage == Stage::Keys).count() > 4, "{stages:?}");
        assert_eq!(was_within_object, has_regions);
    }
}

#[test]
fn lists_and_streams_are_measured_over_many_steps() {
    let sample = Bench::new();
    sample.run(audit::tests::fill);
    sample.run(|txn| {
        for (name, len, element_bytes) in [("long", 40_000, 450), ("one-blob", 1, 9_000)] {
            let mut list = List::open(txn, 1, &name.into())?;
            list.push(txn, End::Right, &vec![vec![b'x'; element_bytes].into(); len])?;
            list.save(txn)?;
        }
        Ok(())
    });
    let sizes = |bench: &Bench| {
        [(1, "long"), (1, "one-blob"), (1, "list"), (0, "stream")].map(|(db, name)| {
            bench.run(|txn| {
                let entry = Entry::open(txn, db, &name.into())?;
                Ok(types::size::object_bytes(entry.value().unwrap()))
            })
        })
    };
    for has_regions in [false, true] {
        let store = load(&in_format_1(&sample.store), has_regions);
        let steps = std::iter::from_fn(|| retry::transact(&store, step).unwrap());
        assert!(steps.filter(|progress| progress.object_sizes.cell_bytes > 0).count() > 0);
        let bench = opened(store);
        assert_eq!(sizes(&bench), sizes(&sample));
        assert_eq!(bench.run(|txn| audit::check(txn, &mut |_| true)).problems, [""; 0]);
    }
}

#[test]
fn front_ends_that_start_together_share_the_work() {
    let old = in_format_1(&sample().store);
    let (alone, shared) = (load(&old, true), load(&old, true));
    migrate(&alone).unwrap();
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| migrate(&shared).unwrap())));
    assert!(records_of(&shared) == records_of(&alone));
    assert_eq!(shared.commits(), alone.commits());
}

#[test]
fn the_first_step_shuts_out_a_release_that_is_running() {
    let mut never_written = in_format_1(&Bench::new().store);
    never_written.retain(|key, _| &key[..] == layout::FORMAT);
    // A writer rewrites its counters record, and adds it to the catalog if it is new.
    let cases =
        [(in_format_1(&sample().store), layout::counters(0)), (never_written, b"C"[..].into())];
    for (old, record) in cases {
        let store = load(&old, true);
        let under_way = store.begin(&[]).unwrap();
        retry::transact(&store, step).unwrap();
        let writes = vec![(record, Some(Bytes::from_static(&[1])))];
        let outcome = under_way.commit(WriteBatch { writes, ..WriteBatch::default() });
        assert!(matches!(outcome, Err(CommitError::Conflict)));
        let read = |key| store.snapshot().unwrap().get(key).unwrap().unwrap();
        assert!(read(layout::FORMAT).starts_with(b"rutile\x02"));
        assert!(format_1::catalog(Some(&read(layout::CATALOG))).is_err());
        migrate(&store).unwrap();
        assert!(format_1::catalog(Some(&read(layout::CATALOG))).is_err());
    }
}

#[test]
fn a_stop_or_a_mere_opening_changes_nothing() {
    let store = load(&in_format_1(&Bench::new().store), false);
    assert!(matches!(run(&store, &AtomicBool::new(true)), Err(MigrationError::Interrupted(_))));
    assert!(matches!(Layout::open_or_initialize(&store), Err(FormatError::Outdated(1))));
    assert_eq!(store.commits(), 1);
}

#[test]
fn a_damaged_key_is_carried_over_for_the_check_to_name() {
    let bench = Bench::new();
    bench.run(audit::tests::fill);
    let mut old = in_format_1(&bench.store);
    let (_, damaged) = old.iter_mut().find(|(key, _)| key.ends_with(b"list")).unwrap();
    *damaged = Bytes::from_static(&[0xff; 3]);
    assert!(Meta::decode(damaged).is_err());
    let store = load(&old, true);
    migrate(&store).unwrap();
    let problems = opened(store).run(|txn| audit::check(txn, &mut |_| true)).problems;
    assert!(problems[0].starts_with("key \"list\" in database 1"), "{problems:?}");
}
