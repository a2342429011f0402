//! Sweeping under a clock that jumps.

use std::time::Duration;

use super::Sweeper;
use crate::encoding::meta::RedisEncoding;
use crate::keyspace::entry::Entry;
use crate::keyspace::watch::Watch;
use crate::keyspace::{self, staging};
use crate::tests::Bench;
use crate::types::string::Str;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const MINUTE: Duration = Duration::from_secs(60);

/// Sweeps until two looks in a row find nothing, since a rewind takes effect in the next.
fn sweep(bench: &Bench, sweeper: &mut Sweeper) {
    let mut idle_looks = 0;
    while idle_looks < 2 {
        let (step, next) = bench.run(|txn| sweeper.look(txn));
        bench.run(|txn| step.run(txn));
        idle_looks = if step.is_empty() { idle_looks + 1 } else { 0 };
        *sweeper = next;
    }
}

fn set(bench: &Bench, name: &str, life_ms: Option<u64>) {
    bench.run(|txn| {
        let mut entry = Entry::open(txn, 0, &name.to_owned().into())?;
        let expires_at = life_ms.map(|life| txn.now_ms() + life);
        Str::replace(txn, &mut entry, "v".into(), RedisEncoding::Raw, expires_at)
    });
}

#[test]
fn a_key_that_expires_behind_the_cursors_is_swept_at_once() {
    let (bench, mut sweeper) = (Bench::new(), Sweeper::default());
    set(&bench, "lasting", Some(1_000_000));
    sweep(&bench, &mut sweeper);
    bench.clock.set_back(Duration::from_secs(5));
    set(&bench, "brief", Some(10));
    bench.clock.advance(Duration::from_secs(2));
    sweep(&bench, &mut sweeper);
    assert_eq!(bench.record_tags(), "EM");
}

#[test]
fn garbage_and_placeholders_from_the_future_do_not_wait_for_it() {
    for restarts in [false, true] {
        let (bench, mut sweeper) = (Bench::new(), Sweeper::default());
        bench.clock.advance(YEAR);
        sweep(&bench, &mut sweeper);
        // More garbage than one step takes.
        for _ in 0..300 {
            set(&bench, "key", None);
            bench.run(|txn| keyspace::flush(txn, None));
        }
        let watch = bench.run(|txn| Watch::start(txn, 0, &"missing".into()));
        bench.clock.set_back(YEAR);
        if restarts {
            sweeper = Sweeper::default();
        }
        sweep(&bench, &mut sweeper);
        assert_eq!((&*bench.record_tags(), bench.run(|txn| watch.holds(txn))), ("EM", true));
        for _ in 0..=20 {
            bench.clock.advance(MINUTE);
            sweep(&bench, &mut sweeper);
        }
        assert_eq!(bench.record_tags(), "");
    }
}

#[test]
fn a_watch_survives_a_leap_and_its_placeholder_still_goes() {
    let (bench, mut sweeper) = (Bench::new(), Sweeper::default());
    let watch = bench.run(|txn| Watch::start(txn, 0, &"missing".into()));
    sweep(&bench, &mut sweeper);
    bench.clock.advance(YEAR);
    for _ in 0..=20 {
        sweep(&bench, &mut sweeper);
        assert!(bench.run(|txn| watch.holds(txn)));
        bench.clock.advance(MINUTE);
    }
    sweep(&bench, &mut sweeper);
    assert_eq!(bench.record_tags(), "");
}

#[test]
fn an_import_survives_a_jump_either_way_and_is_cleared_once_abandoned() {
    let (bench, mut sweeper) = (Bench::new(), Sweeper::default());
    let is_held = || bench.run(|txn| staging::is_held_by(txn, 7));
    bench.run(|txn| staging::ensure_staged(txn, 0).and_then(|_| staging::renew_lease(txn, 7)));
    sweep(&bench, &mut sweeper);
    bench.clock.advance(YEAR);
    sweep(&bench, &mut sweeper);
    assert!(is_held());
    bench.clock.set_back(YEAR);
    for _ in 0..=5 {
        sweep(&bench, &mut sweeper);
        assert!(is_held());
        bench.clock.advance(MINUTE);
    }
    sweep(&bench, &mut sweeper);
    assert!(!is_held());
}
