//! Caps and passes against clients that write at the same time.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use anyhow::{Result, ensure};

use super::{Info, Test, filling, size};
use crate::support::backend::Deployment;
use crate::support::client::words;
use crate::support::in_parallel;
use crate::support::reply::Reply;

pub const TESTS: &[Test] = &[
    ("eight_writers_never_show_a_set_over_its_cap", eight_writers),
    ("a_cap_holds_everywhere_once_it_is_acknowledged", a_cap_holds_at_once),
    ("a_pass_loses_no_concurrent_write", a_pass_loses_no_write),
];

const WRITERS: usize = 8;

fn eight_writers(database: &dyn Deployment) -> Result<()> {
    const CAP: i64 = 150;
    const EACH: i64 = 60;
    let mut client = database.connect(0)?;
    client.run(&format!("ZCAP SET feed* {CAP}"))?;
    client.call(filling("source", 2 * CAP))?;
    let (last, rounds_left) = (AtomicI64::new(0), AtomicI64::new(WRITERS as i64 * EACH));
    let look = [words("ZCARD feed"), words("ZCARD feed:copy")];
    let check = |sizes: &[Reply]| {
        sizes.iter().try_for_each(|size| {
            ensure!(size.integer()? <= CAP, "a set has {size} members");
            Ok(())
        })
    };
    let write = |n: usize| {
        let mut client = database.connect(n)?;
        for round in 0..EACH {
            let score = last.fetch_add(1, SeqCst) + 1;
            let add = match round % 2 {
                0 => format!("ZADD feed {score} e{score}"),
                _ => format!("ZINCRBY feed {score} e{score}"),
            };
            let store = match round % 3 {
                0 => "COPY source feed:copy REPLACE",
                1 => "ZUNIONSTORE feed:copy 2 feed source",
                _ => "ZRANGESTORE feed:copy source 0 -1",
            };
            check(&client.pipeline(&[words(&add), look[0].clone()])?[1..])?;
            check(&client.transaction(&[words(store), look[1].clone()])?.items()?[1..])?;
            rounds_left.fetch_sub(1, SeqCst);
        }
        anyhow::Ok(())
    };
    in_parallel(WRITERS + 2, |n| {
        if n < WRITERS {
            return write(n).inspect_err(|_| rounds_left.store(0, SeqCst));
        }
        let mut reader = database.connect(n)?;
        while rounds_left.load(SeqCst) > 0 {
            check(&reader.pipeline(&look)?)?;
        }
        Ok(())
    })?;
    let last = last.into_inner();
    let newest = (last - CAP + 1..=last).map(|score| Reply::bulk(format!("e{score}")));
    ensure!(client.run("ZRANGE feed 0 -1")? == Reply::Array(newest.collect()));
    Ok(())
}

/// The cap is lowered again and again, and each time every set is cut to it. A larger set after
/// that was committed under the old rule.
fn a_cap_holds_at_once(database: &dyn Deployment) -> Result<()> {
    const FIRST_CAP: i64 = 30;
    database.connect(0)?.run(&format!("ZCAP SET feed:* {FIRST_CAP}"))?;
    let acknowledged = AtomicI64::new(FIRST_CAP);
    let lower = || {
        for cap in (1..FIRST_CAP).rev() {
            let mut client = database.connect(cap as usize)?;
            ensure!(client.run(&format!("ZCAP SET feed:* {cap}"))?.is_status("OK"));
            acknowledged.store(cap, SeqCst);
            let cut = (0..WRITERS).map(|n| format!("ZREMRANGEBYRANK feed:{n} 0 {}", -cap - 1));
            client.transaction(&cut.map(|line| words(&line)).collect::<Vec<_>>())?;
            for n in 0..WRITERS {
                let size = size(&mut client, &format!("feed:{n}"))?;
                ensure!(size <= cap, "{size} members were committed over a cap of {cap}");
            }
        }
        Ok(())
    };
    in_parallel(WRITERS + 1, |n| {
        if n == WRITERS {
            let outcome = lower();
            acknowledged.store(0, SeqCst);
            return outcome;
        }
        let (mut client, key) = (database.connect(n)?, format!("feed:{n}"));
        while let cap @ 1.. = acknowledged.load(SeqCst) {
            client.call(filling(&key, FIRST_CAP))?.integer()?;
            let size = size(&mut client, &key)?;
            ensure!(size <= cap, "a write left {size} members after a cap of {cap} was set");
        }
        Ok(())
    })
    .map(drop)
}

/// Members only ever leave by a trim, so those left and those counted as removed must add up.
fn a_pass_loses_no_write(database: &dyn Deployment) -> Result<()> {
    const FIRST: i64 = 5000;
    let mut client = database.connect(0)?;
    client.call(filling("feed", FIRST))?;
    client.run("CONFIG SET zset-auto-del-threshold 100")?;
    client.run("ZSETAUTODEL 0 1")?;
    let last = AtomicI64::new(FIRST);
    in_parallel(WRITERS, |n| {
        let mut client = database.connect(n)?;
        while Info::read(&mut client)?.task() != "NO_TASK" {
            let score = last.fetch_add(1, SeqCst) + 1;
            client.run(&format!("ZADD feed {score} m{score}"))?;
        }
        Ok(())
    })?;
    let (last, left) = (last.into_inner(), size(&mut client, "feed")?);
    ensure!((99..last).contains(&left), "{left} of {last} members are left");
    Info::read(&mut client)?.expect_totals([1, 1, last - left])?;
    ensure!(client.run("ZRANGE feed -1 -1")?.items()? == [Reply::bulk(format!("m{last}"))]);
    Ok(())
}
