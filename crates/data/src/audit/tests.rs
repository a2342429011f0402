//! The check must notice any one record going missing, or turning up.

use bytes::Bytes;

use super::*;
use crate::encoding::meta::RedisEncoding;
use crate::keyspace::watch::Watch;
use crate::tests::Bench;
use crate::types::hash::Hash;
use crate::types::list::{End, List};
use crate::types::set::Set;
use crate::types::sorted_set::SortedSet;
use crate::types::stream::{NodeLimits, Pending, Stream, StreamId};
use crate::types::string::Str;

/// Stores a large key of each type, a placeholder and some garbage.
pub fn fill(txn: &mut Txn) -> Result<()> {
    let mut members: Vec<Bytes> = (0..60).map(|n| format!("{n:040}").into()).collect();
    members.push(vec![b'x'; 20_000].into());
    let later = Some(txn.now_ms() + 1_000);

    let mut entry = Entry::open(txn, 0, &vec![b'k'; 600].into())?;
    Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, later)?;
    Watch::start(txn, 0, &"missing".into())?;
    let mut hash = Hash::open(txn, 0, &"hash".into())?;
    for (member, expiry) in members.iter().zip([None, later].into_iter().cycle()) {
        hash.set(txn, member.clone(), member.clone(), expiry)?;
    }
    hash.save(txn)?;
    let mut list = List::open(txn, 1, &"list".into())?;
    list.push(txn, End::Right, &members)?;
    list.save(txn)?;
    let mut set = Set::open(txn, 1, &"set".into())?;
    set.add(txn, &members)?;
    set.save(txn)?;
    for name in ["zset", "deleted"] {
        let mut zset = SortedSet::open(txn, 0, &name.into())?;
        zset.update(txn, &Vec::from_iter(members.iter().map(|m| (1.5, m))), |_, new| Some(new))?;
        zset.save(txn)?;
    }
    let entry = Entry::open(txn, 0, &"stream".into())?;
    let mut stream = Stream::create(txn, entry)?;
    let group = stream.add_group(txn, &"group".into(), StreamId::ZERO, None)?.unwrap();
    let owner = stream.add_consumer(txn, &group, &"ann".into())?.0.id();
    for (member, n) in members.iter().zip(1u128..) {
        let (id, limits) = (StreamId::from(n), NodeLimits { entries: 5, bytes: 0 });
        stream.append(txn, id, &["f".into(), member.clone()], limits)?;
        stream.put_pending(txn, &group, Pending { id, owner, delivered_at: 1, deliveries: 1 })?;
    }
    stream.save(txn)?;
    Entry::open(txn, 0, &"deleted".into())?.delete(txn).map(drop)
}

/// The problems that a change causes. It is then undone.
fn problems_after(txn: &mut Txn, change: impl FnOnce(&mut Txn) -> Result<()>) -> Result<u64> {
    txn.savepoint();
    change(txn)?;
    let report = check(txn, &mut |_| true);
    txn.roll_back();
    Ok(report?.problem_count)
}

#[test]
fn every_record_is_missed_and_every_stray_is_found() {
    [Bench::new(), Bench::with_regions()].iter().for_each(misses_and_finds);
}

fn misses_and_finds(bench: &Bench) {
    bench.run(fill);
    bench.run(|txn| {
        let report = check(txn, &mut |_| true)?;
        assert_eq!((report.keys, &report.problems[..]), (6, &[][..]));
        assert!(report.garbage > 60);
        let mut garbage = Garbage::default();
        txn.records
            .scan(b"G", b"H", usize::MAX)?
            .iter()
            .try_for_each(|entry| garbage.add(entry))?;
        let records = txn.records.scan(b"A", b"Z", usize::MAX)?;
        assert_eq!(records.len() as u64, report.records);
        for (key, value) in records {
            if garbage.covers(&key) || [layout::FORMAT, layout::CATALOG].contains(&&key[..]) {
                continue;
            }
            let name = key.escape_ascii();
            let missed = problems_after(txn, |txn| txn.records.delete(key.clone(), 0))?;
            assert_ne!(missed, 0, "{name} was not missed");
            if key[0] != layout::GARBAGE[0] {
                let mut stray = key.clone();
                *stray.last_mut().unwrap() ^= 0x40;
                let found = problems_after(txn, |txn| txn.records.put(stray, value))?;
                assert_ne!(found, 0, "a copy of {name} was not found");
            }
        }
        Ok(())
    });
}

#[test]
fn wrong_lengths_counts_and_scores_are_named() {
    let bench = Bench::new();
    bench.run(fill);
    bench.run(|txn| {
        let mut entry = Entry::open(txn, 1, &"set".into())?;
        entry.amend(txn, |mut value| {
            value.object.iter_mut().for_each(|object| object.len += 1);
            value
        })?;
        let zset = Entry::open(txn, 0, &"zset".into())?.value().unwrap().object.unwrap().id;
        let row = txn.layout.named(layout::fields(zset), format!("{:040}", 7).as_bytes());
        txn.records.put(row, 2.5f64.to_be_bytes().to_vec())?;
        txn.note_key_change(1, crate::Counts { keys: 2, ..Default::default() });
        Ok(())
    });
    let mut problems = bench.run(|txn| check(txn, &mut |_| true)).problems;
    problems.sort();
    assert_eq!(
        problems,
        [
            "database 0: its counts are off by 2 keys, 0 that expire and 0 in the expiry index",
            "key \"set\" in database 1: its length does not match its members",
            "key \"zset\" in database 0: a sorted set's order and scores disagree",
        ]
    );
}
