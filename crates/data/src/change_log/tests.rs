use bytes::{Bytes, BytesMut};

use super::*;
use crate::system::caps::{self, Rule, Side};
use crate::tests::Bench;
use crate::{Entry, List, RedisEncoding, Str};

const ALL: Retention = Retention { max_bytes: u64::MAX, life_ms: 1000 };

fn log(bench: &Bench) -> ChangeLog<'_> {
    ChangeLog::new(&bench.store, bench.layout)
}

fn start(bench: &Bench, retention: Retention) -> Position {
    log(bench).start("test", retention).unwrap().1.position
}

fn set(txn: &mut Txn, key: &'static str, value: impl Into<Bytes>) -> Result<()> {
    let mut entry = Entry::open(txn, 0, &key.into())?;
    Str::replace(txn, &mut entry, value.into(), RedisEncoding::Raw, None)
}

/// The commands after a position, each cut to its first two words.
fn commands(bench: &Bench, after: Position) -> Vec<String> {
    log(bench).catch_up().unwrap();
    let stream = log(bench).read_stream(after, 1 << 30).unwrap().unwrap();
    let (mut input, mut parser) = (BytesMut::from(&stream[..]), rutile_resp::Parser::default());
    let all = std::iter::from_fn(|| parser.next(&mut input).unwrap());
    all.map(|words| String::from_utf8(words[..words.len().min(2)].join(&b' ')).unwrap()).collect()
}

fn log_records(bench: &Bench) -> usize {
    bench.store.snapshot().unwrap().scan(b"J", records::STATE, usize::MAX).unwrap().len()
}

#[test]
fn nothing_is_stored_without_a_reader_and_no_write_slips_past_the_first() {
    let bench = Bench::new();
    bench.run(|txn| set(txn, "before", "1"));
    assert_eq!(log_records(&bench), 0);
    let ((), unlogged) = bench.prepare(0, |txn| set(txn, "during", "1"));
    let position = start(&bench, ALL);
    assert!(matches!(unlogged(), Err(CommitError::Conflict)));
    bench.run(|txn| set(txn, "after", "1"));
    assert_eq!(commands(&bench, position), ["SELECT 0", "SET after"]);
}

#[test]
fn undescribed_changes_are_logged_whole_and_undone_ones_not_at_all() {
    let bench = Bench::new();
    let position = start(&bench, ALL);
    bench.run(|txn| {
        set(txn, "undone", "1")?;
        txn.log_changed_keys()?;
        txn.roll_back();
        set(txn, "string", "1")?;
        txn.log_changed_keys()?;
        let mut list = List::open(txn, 3, &"list".into())?;
        list.push(txn, crate::End::Left, &["a".into()])?;
        list.save(txn)
    });
    let expected = ["SELECT 0", "MULTI", "SET string", "SELECT 3", "RESTORE list", "EXEC"];
    assert_eq!(commands(&bench, position), expected);
}

#[test]
fn a_commit_that_began_early_and_ends_late_follows_a_snapshot_that_lacks_it() {
    let bench = Bench::new();
    let first = start(&bench, ALL);
    (1..=2).for_each(|writer| bench.prepare(writer, |txn| set(txn, "warm", "1")).1().unwrap());
    let ((), slow) = bench.prepare(1, |txn| set(txn, "slow", "1"));
    bench.prepare(2, |txn| set(txn, "quick", "1")).1().unwrap();
    let second = log(&bench).start("other", ALL).unwrap().1.position;
    slow().unwrap();
    assert_eq!(commands(&bench, second), ["SELECT 0", "SET slow"]);
    assert_eq!(commands(&bench, first)[5..], ["SET quick", "SELECT 0", "SET slow"]);
}

#[test]
fn the_stream_can_be_read_from_any_offset_and_equals_the_commits() {
    let bench = Bench::new();
    let position = start(&bench, ALL);
    for len in [1, 300_000, 7] {
        bench.run(|txn| set(txn, "key", Vec::from_iter((0..len).map(|n| (n % 251) as u8))));
    }
    let end = log(&bench).catch_up().unwrap().unwrap().position;
    let read = log(&bench).read(position, usize::MAX).unwrap().unwrap();
    assert_eq!((read.commits.len(), read.end), (3, end));
    let whole = Vec::from_iter(read.commits.into_iter().flat_map(|commit| commit.commands));
    let (mut at, mut pieces) = (position, Vec::new());
    while at != end {
        let piece = log(&bench).read_stream(at, 9973).unwrap().unwrap();
        at.offset += piece.len() as u64;
        pieces.extend(piece);
    }
    assert!(pieces == whole);
}

#[test]
fn a_reader_that_lags_falls_off_and_one_that_lapses_leaves_nothing_behind() {
    let bench = Bench::new();
    let retention = Retention { max_bytes: 100, ..ALL };
    let position = start(&bench, retention);
    let trim = || assert!(log(&bench).update(|update| update.trim()).unwrap());
    for (value, expected) in [(vec![0; 10], Ok(position)), (vec![0; 100], Err(FellOff))] {
        bench.run(|txn| set(txn, "key", value));
        log(&bench).catch_up().unwrap();
        trim();
        assert_eq!(log(&bench).keep("test", position, retention).unwrap(), expected);
    }
    bench.clock.advance(std::time::Duration::from_millis(1001));
    trim();
    bench.run(|txn| set(txn, "key", "unlogged"));
    assert!(log(&bench).catch_up().unwrap().is_none());
    assert_eq!(log_records(&bench), 0);
}

#[test]
fn a_fork_keeps_only_the_readers_that_had_not_got_further() {
    let bench = Bench::new();
    let position = start(&bench, ALL);
    (0..2).for_each(|_| log(&bench).fork().unwrap());
    bench.run(|txn| set(txn, "key", "1"));
    let tip = log(&bench).catch_up().unwrap().unwrap().position;
    assert_ne!(tip.history, position.history);
    let keep = |position| log(&bench).keep("test", position, ALL).unwrap();
    assert_eq!(keep(position), Ok(Position { history: tip.history, ..position }));
    assert_eq!(keep(Position { history: position.history, ..tip }), Err(FellOff));
}

#[test]
fn changes_to_hidden_databases_are_not_logged() {
    let bench = Bench::new();
    let position = start(&bench, ALL);
    bench.run(|txn| {
        let db = crate::keyspace::staging::ensure_staged(txn, 0)?;
        let mut entry = Entry::open(txn, db, &"hidden".into())?;
        Str::replace(txn, &mut entry, "1".into(), RedisEncoding::Raw, None)?;
        txn.log_as(db, &["SET", "hidden", "1"]);
        set(txn, "shown", "1")
    });
    assert_eq!(commands(&bench, position), ["SELECT 0", "SET shown"]);
}

#[test]
fn a_break_starts_a_new_history() {
    let bench = Bench::new();
    let position = start(&bench, ALL);
    bench.run(|txn| set(txn, "key", "1").map(|()| txn.break_log()));
    assert_ne!(log(&bench).catch_up().unwrap().unwrap().position.history, position.history);
    assert!(log(&bench).read(position, 1).unwrap().is_err());
}

#[test]
fn settings_can_be_restored_as_a_commit_left_them() {
    let (bench, restored) = (Bench::new(), Bench::new());
    let position = start(&bench, ALL);
    let rule = Rule { db: 0, pattern: "f*".into(), max: Some(5), side: Side::Head, max_age: None };
    bench.run(|txn| caps::set(txn, &rule)).unwrap();
    bench.run(|txn| caps::remove(txn, 0, b"f*"));
    log(&bench).catch_up().unwrap();
    let commits = log(&bench).read(position, usize::MAX).unwrap().unwrap().commits;
    let counts = commits.iter().map(|commit| {
        restored.run(|txn| restore_settings(txn, commit.settings.as_ref().unwrap()));
        restored.run(|txn| Ok(caps::rules(txn)?.all().len()))
    });
    assert_eq!(Vec::from_iter(counts), [1, 0]);
}
