use std::time::Duration;

use rutile_kv::memory::{Fault, Memory};
use rutile_kv::{Clock, Key, Snapshot, Store, WriteBatch};

use crate::Error;
use crate::retry::{Failure, Retryable, run};

/// A record that every writer in these tests but [`Job`] writes.
const COUNTER: &str = "counter";

fn key(name: &str) -> Key {
    Key::from_slice(name.as_bytes())
}

fn batch(names: &[&str]) -> WriteBatch {
    let writes = names.iter().map(|name| (key(name), Some("v".into()))).collect();
    WriteBatch { writes, ..WriteBatch::default() }
}

/// Writes one record in each attempt.
struct Job<'a> {
    /// The record's name, given the number of the attempt.
    record: fn(usize) -> String,
    /// If set, another writer tries to commit the same record during each attempt.
    rival: Option<&'a Memory>,
    attempts: usize,
    /// What was locked after each conflict.
    locks: Vec<Vec<Key>>,
}

impl Job<'_> {
    fn new() -> Self {
        Self { record: |_| "record".into(), rival: None, attempts: 0, locks: Vec::new() }
    }
}

impl Retryable for Job<'_> {
    type Error = Error;

    fn attempt(&mut self, _: &dyn Snapshot) -> Result<Option<WriteBatch>, Error> {
        self.attempts += 1;
        let record = (self.record)(self.attempts);
        if let Some(store) = self.rival {
            // It conflicts once the job has locked either record.
            let _ = store.begin(&[])?.commit(batch(&[COUNTER, &record]));
        }
        Ok(Some(batch(&[&record])))
    }

    fn locks_against_all_writers(&self) -> Vec<Key> {
        vec![key(COUNTER)]
    }

    fn conflicted(&mut self, conflicts: usize, locks: &[Key]) {
        self.locks.push(locks.to_vec());
        assert_eq!(conflicts, self.locks.len());
    }

    fn timeouts(&self, store: &dyn Store) -> (Duration, Duration) {
        (Duration::from_millis(1), store.timeout())
    }
}

#[test]
fn locks_are_taken_after_two_conflicts() {
    let store = Memory::new(Clock::manual(0));
    let mut job = Job { rival: Some(&store), ..Job::new() };
    assert!(run(&store, Vec::new(), &mut job).unwrap());
    assert_eq!(job.locks, [vec![], vec![key("record")]]);
    assert_eq!(job.attempts, 3);
}

#[test]
fn work_on_another_contended_record_each_time_ends_by_shutting_others_out() {
    let store = Memory::new(Clock::manual(0));
    let mut job = Job { record: |n| format!("record {n}"), rival: Some(&store), ..Job::new() };
    assert!(run(&store, Vec::new(), &mut job).unwrap());
    let was_exclusive = Vec::from_iter(job.locks.iter().map(|locks| locks.contains(&key(COUNTER))));
    assert_eq!(was_exclusive, [false, false, false, true]);
    assert!(store.snapshot().unwrap().get(b"record 5").unwrap().is_some());
}

#[test]
fn work_on_very_many_records_takes_locks_after_one_conflict() {
    struct Wide(Vec<usize>);

    impl Retryable for Wide {
        type Error = Error;

        fn attempt(&mut self, _: &dyn Snapshot) -> Result<Option<WriteBatch>, Error> {
            let read_set = (1..1 << 14).map(|n| key(&n.to_string())).collect();
            Ok(Some(WriteBatch { read_set, ..batch(&["record"]) }))
        }

        fn conflicted(&mut self, _: usize, locks: &[Key]) {
            self.0.push(locks.len());
        }
    }

    let (store, mut work) = (Memory::new(Clock::manual(0)), Wide(Vec::new()));
    store.inject(Fault::Conflict);
    assert!(run(&store, Vec::new(), &mut work).unwrap());
    assert_eq!(work.0, [1 << 14]);
}

#[test]
fn an_unknown_outcome_is_not_repeated() {
    for applied in [false, true] {
        let (store, mut job) = (Memory::new(Clock::manual(0)), Job::new());
        store.inject(Fault::Unknown { applied });
        assert!(matches!(run(&store, Vec::new(), &mut job), Err(Failure::Unknown(_))));
        assert_eq!((job.attempts, store.commits()), (1, u64::from(applied)));
    }
}

#[test]
fn a_conflict_is_retried_and_a_refusal_is_not() {
    let (store, mut job) = (Memory::new(Clock::manual(0)), Job::new());
    store.inject(Fault::Conflict);
    store.inject(Fault::Refused);
    assert!(matches!(run(&store, Vec::new(), &mut job), Err(Failure::Refused(_))));
    assert_eq!((job.attempts, store.commits()), (2, 0));
}

#[test]
fn an_unavailable_store_refuses_the_work() {
    let (store, mut job) = (Memory::new(Clock::manual(0)), Job::new());
    store.set_unavailable(true);
    assert!(matches!(run(&store, Vec::new(), &mut job), Err(Failure::Refused(_))));
    assert_eq!(job.attempts, 0);
}

#[test]
fn locks_that_take_too_long_fail_as_locked() {
    let (store, mut job) = (Memory::new(Clock::manual(0)), Job::new());
    let owner = store.begin(&[key("record")]).unwrap();
    assert!(matches!(run(&store, Vec::new(), &mut job), Err(Failure::LockTimeout(_))));
    assert_eq!((job.attempts, store.commits()), (2, 0));
    drop(owner);
    assert!(run(&store, vec![key("record")], &mut job).unwrap());
}
