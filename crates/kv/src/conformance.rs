//! The store contract as checks, for every implementation's tests to run. A failure panics.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::{CommitError, Error, Key, MAX_KEY_BYTES, MAX_VALUE_BYTES, Snapshot, Store, WriteBatch};

pub type Check = fn(&dyn Store);

/// Each check needs an empty store.
pub const CHECKS: &[(&str, Check)] = &[
    ("snapshots_keep_their_view", snapshots_keep_their_view),
    ("scans_match_a_model", scans_match_a_model),
    ("the_second_writer_conflicts", the_second_writer_conflicts),
    ("read_sets_catch_any_change", read_sets_catch_any_change),
    ("locked_read_sets_keep_timestamp_order", locked_read_sets_keep_timestamp_order),
    ("sizes_are_bounded", sizes_are_bounded),
    ("lock_owners_never_lose", lock_owners_never_lose),
    ("readers_never_see_half_a_commit", readers_never_see_half_a_commit),
    ("callbacks_follow_commit_order", callbacks_follow_commit_order),
    ("lock_waits_are_bounded", lock_waits_are_bounded),
];

fn key(text: &str) -> Key {
    Key::from_slice(text.as_bytes())
}

/// An empty value stands for a deletion.
fn batch(writes: &[(&str, &str)], read_set: &[&str]) -> WriteBatch {
    let value = |text: &str| (!text.is_empty()).then(|| Bytes::from(text.to_owned()));
    let writes = writes.iter().map(|(name, text)| (key(name), value(text))).collect();
    WriteBatch {
        writes,
        read_set: read_set.iter().map(|name| key(name)).collect(),
        ..WriteBatch::default()
    }
}

fn write(store: &dyn Store, writes: &[(&str, &str)]) {
    store.begin(&[]).unwrap().commit(batch(writes, &[])).unwrap();
    store.wait_until_durable();
}

fn read(view: &dyn Snapshot, name: &str) -> String {
    String::from_utf8(view.get(name.as_bytes()).unwrap().unwrap_or_default().into()).unwrap()
}

fn snapshots_keep_their_view(store: &dyn Store) {
    write(store, &[("a", "1"), ("b", "1")]);
    let before = store.snapshot().unwrap();
    write(store, &[("a", "2"), ("b", ""), ("c", "2")]);
    let after = store.snapshot().unwrap();
    let keys = ["c", "a", "b", "a"].map(key);
    let (one, two) = (Some(Bytes::from("1")), Some(Bytes::from("2")));
    assert_eq!(before.get_many(&keys).unwrap(), [None, one.clone(), one.clone(), one]);
    assert_eq!(after.get_many(&keys).unwrap(), [two.clone(), two.clone(), None, two]);
    assert_eq!(
        before.scan(b"a", b"z", 9).unwrap(),
        [(key("a"), "1".into()), (key("b"), "1".into())]
    );
    assert!(before.now_ms() <= after.now_ms());
}

/// Transactions follow each other without waiting for durability, and must still see everything.
fn scans_match_a_model(store: &dyn Store) {
    let mut model = BTreeMap::new();
    let name = |n: usize| key(&format!("k{:03}", n % 200));
    for round in 0..60 {
        let transaction = store.begin(&[]).unwrap();
        let (start, end, limit) = (name(round * 7), name(round * 13 + 90), 1 + round * 3 % 50);
        let in_range = model.iter().filter(|(key, _)| (&start..&end).contains(key));
        let expected: Vec<(Key, Bytes)> =
            in_range.take(limit).map(|(k, v): (&Key, &Bytes)| (k.clone(), v.clone())).collect();
        assert_eq!(transaction.scan(&start, &end, limit).unwrap(), expected, "round {round}");
        assert_eq!(transaction.get(&start).unwrap().as_ref(), model.get(&start));

        let value = |n: usize| (n % 3 != round % 3).then(|| Bytes::from(round.to_string()));
        let writes: BTreeMap<_, _> =
            (0..25).map(|n| (name(round * 31 + n * 7), value(n))).collect();
        for (key, value) in &writes {
            match value {
                Some(value) => model.insert(key.clone(), value.clone()),
                None => model.remove(key),
            };
        }
        transaction
            .commit(WriteBatch { writes: writes.into_iter().collect(), ..WriteBatch::default() })
            .unwrap();
    }
}

fn the_second_writer_conflicts(store: &dyn Store) {
    let [first, second, unrelated] = [(); 3].map(|()| store.begin(&[]).unwrap());
    first.commit(batch(&[("a", "first")], &[])).unwrap();
    let lost = second.commit(batch(&[("a", "second"), ("z", "second")], &[]));
    assert!(matches!(lost, Err(CommitError::Conflict)), "{lost:?}");
    unrelated.commit(batch(&[("b", "unrelated")], &["c"])).unwrap();
    store.wait_until_durable();
    let view = store.snapshot().unwrap();
    assert_eq!(["a", "b", "c", "z"].map(|name| read(&*view, name)), ["first", "unrelated", "", ""]);
}

fn read_sets_catch_any_change(store: &dyn Store) {
    // Created, rewritten with the same value, deleted, and created and deleted again.
    for changes in [&["1"][..], &["1"], &[""], &["1", ""]] {
        let transaction = store.begin(&[]).unwrap();
        changes.iter().for_each(|value| write(store, &[("checked", value)]));
        let outcome = transaction.commit(batch(&[("other", "x")], &["checked"]));
        assert!(matches!(outcome, Err(CommitError::Conflict)), "{changes:?}: {outcome:?}");
    }
    assert_eq!(read(&*store.begin(&[]).unwrap(), "other"), "");
}

fn sizes_are_bounded(store: &dyn Store) {
    let commit = |key_len: usize, value_len: usize| {
        let writes = vec![(Key::from(vec![0xff; key_len]), Some(vec![0; value_len].into()))];
        store.begin(&[]).unwrap().commit(WriteBatch { writes, ..WriteBatch::default() })
    };
    commit(MAX_KEY_BYTES, MAX_VALUE_BYTES).unwrap();
    let stored = store.begin(&[]).unwrap().get(&[0xff; MAX_KEY_BYTES]).unwrap();
    assert_eq!(stored.unwrap(), vec![0; MAX_VALUE_BYTES]);
    for (key_len, value_len) in [(0, 1), (MAX_KEY_BYTES + 1, 1), (1, 0), (1, MAX_VALUE_BYTES + 1)] {
        assert!(matches!(commit(key_len, value_len), Err(CommitError::Refused(_))));
    }
}

fn increment(store: &dyn Store, locks: &[Key], names: &[&str]) -> bool {
    let transaction = store.begin(locks).unwrap();
    let next = (read(&*transaction, names[0]).parse().unwrap_or(0u64) + 1).to_string();
    let writes: Vec<_> = names.iter().map(|name| (*name, next.as_str())).collect();
    match transaction.commit(batch(&writes, &[])) {
        Err(CommitError::Conflict) => false,
        outcome => outcome.map(|()| true).unwrap(),
    }
}

fn lock_owners_never_lose(store: &dyn Store) {
    drop(store.begin(&[key("n")]).unwrap());
    let wins = std::thread::scope(|scope| {
        let run = |locks: Vec<Key>| {
            scope.spawn(move || (0..30).filter(|_| increment(store, &locks, &["n"])).count())
        };
        [vec![key("n")], vec![key("m"), key("n")], vec![], vec![]]
            .map(run)
            .map(|t| t.join().unwrap())
    });
    assert_eq!(wins[..2], [30, 30]);
    assert_eq!(read(&*store.begin(&[]).unwrap(), "n"), wins.iter().sum::<usize>().to_string());
}

fn readers_never_see_half_a_commit(store: &dyn Store) {
    let names: Vec<String> = (0..100).map(|n| format!("r{n:03}{}", "-".repeat(100))).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                let view = store.snapshot().unwrap();
                let (first, last) = (read(&*view, names[0]), read(&*view, names[99]));
                assert_eq!(first, last);
                let records = view.scan(b"r", b"s", 200).unwrap();
                assert_eq!(records.len(), if first.is_empty() { 0 } else { 100 });
                assert!(records.iter().all(|(_, value)| *value == first));
            }
        });
        let writer = scope.spawn(|| (0..100).filter(|_| increment(store, &[], &names)).count());
        let wins = writer.join();
        done.store(true, Ordering::SeqCst);
        assert_eq!(wins.unwrap(), 100);
    });
}

/// Each commit reads the one before it, so their callbacks have only one right order.
fn callbacks_follow_commit_order(store: &dyn Store) {
    let (called, calls) = channel();
    let commit = |transaction: Box<dyn crate::Transaction + '_>| {
        let next = read(&*transaction, "n").parse().unwrap_or(0u64) + 1;
        let called = called.clone();
        let mut batch = batch(&[("n", &next.to_string())], &[]);
        batch.on_durable = Some(Box::new(move || called.send(next).unwrap()));
        transaction.commit(batch)
    };
    let loser = store.begin(&[]).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope
                .spawn(|| (0..15).for_each(|_| commit(store.begin(&[key("n")]).unwrap()).unwrap()));
        }
    });
    assert!(matches!(commit(loser), Err(CommitError::Conflict)));
    store.wait_until_durable();
    assert_eq!(Vec::from_iter(calls.try_iter()), Vec::from_iter(1..=45));
}

/// Whichever of a reader and a writer of one record commits second has to begin again, later.
fn locked_read_sets_keep_timestamp_order(store: &dyn Store) {
    let locking = |writes: &[(&str, &str)], reads: &[&str]| WriteBatch {
        locks_read_set: true,
        ..batch(writes, reads)
    };
    let (writer, reader) = (store.begin(&[]).unwrap(), store.begin(&[]).unwrap());
    let read_at = reader.timestamp().unwrap();
    reader.commit(locking(&[("copy", "0")], &["source"])).unwrap();
    let overlapping = writer.commit(locking(&[("source", "1")], &[]));
    assert!(matches!(overlapping, Err(CommitError::Conflict)));
    let writer = store.begin(&[]).unwrap();
    assert!(writer.timestamp().unwrap() > read_at);
    writer.commit(locking(&[("source", "1")], &[])).unwrap();
}

fn lock_waits_are_bounded(store: &dyn Store) {
    let begin = |names: &[&str], lock_wait| {
        store.begin_within(
            &Vec::from_iter(names.iter().copied().map(key)),
            lock_wait,
            store.timeout(),
        )
    };
    let owner = begin(&["b"], Duration::MAX).unwrap();
    let (started, lock_wait) = (Instant::now(), Duration::from_millis(100));
    assert!(matches!(begin(&["a", "b"], lock_wait), Err(Error::Unavailable(_))));
    assert!(started.elapsed() >= lock_wait / 2);
    // The request that gave up must not be in the way.
    drop(begin(&["a"], Duration::from_secs(60)).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(read(&*begin(&["b"], Duration::MAX).unwrap(), "b"), "1"));
        owner.commit(batch(&[("b", "1")], &[])).unwrap();
    });
}
