//! However pushes race with waits, timeouts and departures, each element is taken exactly once.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::{in_parallel, scaled, trial};

type Test = fn(&dyn Deployment) -> Result<()>;

const TESTS: &[(&str, Test)] = &[
    ("a_queue_delivers_each_element_once", a_queue_delivers_each_element_once),
    ("timeouts_that_race_pushes_lose_nothing", timeouts_lose_nothing),
    ("departures_that_race_pushes_lose_nothing", departures_lose_nothing),
    ("a_group_shares_a_stream_that_each_reader_sees_whole", a_stream_reaches_its_readers),
];

pub fn trials() -> Vec<Trial> {
    let on = |backend: Backend, (name, test): (&str, Test)| {
        trial(format!("blocking::{}::{name}", backend.name()), move || {
            test(&*backend.start(Time::System, &[])?)
        })
    };
    Backend::RUTILE
        .iter()
        .flat_map(|backend| TESTS.iter().map(|test| on(*backend, *test)))
        .collect()
}

fn element(reply: &Reply) -> Result<Option<i64>> {
    (*reply != Reply::NilArray).then(|| reply.items()?[1].integer()).transpose()
}

/// Checks that what was taken and what is left are the numbers below `count`, each once.
fn account(client: &mut Client, mut taken: Vec<i64>, count: usize) -> Result<()> {
    for left in client.run("LRANGE queue 0 -1")?.items()? {
        taken.push(left.integer()?);
    }
    taken.sort_unstable();
    let wrong = taken.iter().zip(0..).find(|(element, due)| *element != due);
    ensure!(
        wrong.is_none() && taken.len() == count,
        "{} of {count}; first wrong (got, due): {wrong:?}",
        taken.len()
    );
    Ok(())
}

fn a_queue_delivers_each_element_once(database: &dyn Deployment) -> Result<()> {
    const PAIRS: usize = 20;
    let each = scaled(2_000, 100_000) / PAIRS;
    let taken = in_parallel(2 * PAIRS, |n| {
        let mut client = database.connect(n)?;
        if n < PAIRS {
            return (0..each).map(|_| client.run("BLPOP queue 0")?.items()?[1].integer()).collect();
        }
        let first = (n - PAIRS) * each;
        (first..first + each)
            .try_for_each(|element| client.run(&format!("RPUSH queue {element}")).map(drop))?;
        Ok(Vec::new())
    })?;
    account(&mut database.connect(0)?, taken.concat(), PAIRS * each)
}

/// Consumers call `take` for as long as one producer is pushing.
fn race(
    database: &dyn Deployment,
    take: impl Fn(usize, &mut Client) -> Result<Option<i64>> + Sync,
) -> Result<()> {
    const COUNT: usize = 200;
    let producers = AtomicUsize::new(1);
    let taken = in_parallel(5, |n| {
        let (mut client, mut taken) = (database.connect(n)?, Vec::new());
        if n == 0 {
            let pushed = (0..COUNT)
                .try_for_each(|element| client.run(&format!("RPUSH queue {element}")).map(drop));
            producers.store(0, Ordering::SeqCst);
            pushed?;
        }
        while producers.load(Ordering::SeqCst) > 0 {
            taken.extend(take(n, &mut client)?);
        }
        Ok(taken)
    })?;
    account(&mut database.connect(0)?, taken.concat(), COUNT)
}

fn timeouts_lose_nothing(database: &dyn Deployment) -> Result<()> {
    race(database, |n, client| element(&client.run(&format!("BLPOP queue 0.00{n}"))?))
}

/// A client that closes only its sending half can still read what was popped for it.
fn departures_lose_nothing(database: &dyn Deployment) -> Result<()> {
    race(database, |n, _| {
        let mut client = database.connect(n)?;
        client.send(&[words("BLPOP queue 0")])?;
        std::thread::sleep(std::time::Duration::from_millis(n as u64));
        client.finish_sending()?;
        client.read_or_close()?.map_or(Ok(None), |reply| element(&reply))
    })
}

/// The numbers in the entries of a reply to XREAD, which are also their ids' milliseconds.
fn entry_numbers(reply: &Reply) -> Result<Vec<i64>> {
    let entries = reply.items()?[0].items()?[1].items()?;
    entries.iter().map(|entry| entry.items()?[1].items()?[1].integer()).collect()
}

/// It goes in rounds, because workers on the writer's front end are served first. The others wait
/// until those have had their share.
fn a_stream_reaches_its_readers(database: &dyn Deployment) -> Result<()> {
    const ROUND: i64 = 200;
    database.connect(0)?.run("XGROUP CREATE log workers 0 MKSTREAM")?;
    (0..scaled(1, 100) as i64).try_for_each(|n| share_entries(database, n * ROUND, ROUND))
}

fn share_entries(database: &dyn Deployment, before: i64, count: i64) -> Result<()> {
    const WORKERS: usize = 4;
    const READERS: usize = 3;
    let all: Vec<i64> = (before + 1..=before + count).collect();
    let each = all.len() / WORKERS;
    let seen = in_parallel(WORKERS + READERS + 1, |n| {
        let (mut client, mut seen) = (database.connect(n)?, Vec::new());
        if n < WORKERS {
            let take = format!("XREADGROUP GROUP workers w{n} COUNT 1 BLOCK 0 STREAMS log >");
            for _ in 0..each {
                seen.extend(entry_numbers(&client.run(&take)?)?);
            }
        } else if n < WORKERS + READERS {
            while seen.len() < all.len() {
                let read = format!("XREAD BLOCK 0 STREAMS log {}", seen.last().unwrap_or(&before));
                seen.extend(entry_numbers(&client.run(&read)?)?);
            }
        } else {
            all.iter().try_for_each(|n| client.run(&format!("XADD log {n} n {n}")).map(drop))?;
        }
        Ok(seen)
    })?;
    let mut shared = seen[..WORKERS].concat();
    shared.sort_unstable();
    ensure!(shared == all, "the group got {shared:?}");
    ensure!(seen[WORKERS..][..READERS].iter().all(|seen| *seen == all), "a reader missed entries");
    let pending = database.connect(0)?.run("XPENDING log workers")?.items()?[0].integer()?;
    ensure!(pending == before + count, "{pending} entries are pending");
    Ok(())
}
