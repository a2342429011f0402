//! Many clients at once must see one serial order of commands and transactions.
//!
//! Each test checks an invariant that holds under every interleaving, so none depends on timing.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::{in_parallel, trial};

const CLIENTS: usize = 50;

type Test = fn(&dyn Deployment) -> Result<()>;

const TESTS: &[(&str, Test)] = &[
    ("transfers_keep_their_total", transfers_keep_their_total),
    ("hot_counter_gives_each_number_once", hot_counter_gives_each_number_once),
    ("watch_stops_write_skew", watch_stops_write_skew),
    ("watch_stops_lost_updates", watch_stops_lost_updates),
    ("acknowledged_writes_are_visible_everywhere", acknowledged_writes_are_visible_everywhere),
    ("key_count_stays_exact_across_flushes", key_count_stays_exact_across_flushes),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for &backend in Backend::RUTILE {
        for &(name, test) in TESTS {
            let name = format!("concurrency::{}::{name}", backend.name());
            trials.push(trial(name, move || test(&*backend.start(Time::System, &[])?)));
        }
    }
    trials
}

fn sum(reply: &Reply) -> Result<i64> {
    reply.items()?.iter().map(Reply::integer).sum()
}

fn transfers_keep_their_total(database: &dyn Deployment) -> Result<()> {
    const ACCOUNTS: usize = 8;
    const READERS: usize = 3;
    const TRANSFERS: usize = 40;
    let accounts: Vec<_> = (0..ACCOUNTS).map(|n| format!("account:{n}")).collect();
    let read_all = format!("MGET {}", accounts.join(" "));
    let read_each: Vec<_> = accounts.iter().map(|key| words(&format!("GET {key}"))).collect();
    database.connect(0)?.run(&format!("MSET {} 0", accounts.join(" 0 ")))?;

    let writers_left = AtomicUsize::new(CLIENTS);
    let write = |n: usize| {
        let (mut client, mut rng) = (database.connect(n)?, StdRng::seed_from_u64(n as u64));
        let mut moved = [0; ACCOUNTS];
        for _ in 0..TRANSFERS {
            let (from, to) = (rng.random_range(0..ACCOUNTS), rng.random_range(0..ACCOUNTS));
            let amount = rng.random_range(1..1000);
            let reply = client.transaction(&[
                words(&format!("DECRBY {} {amount}", accounts[from])),
                words(&format!("INCRBY {} {amount}", accounts[to])),
            ])?;
            ensure!(sum(&reply).is_ok(), "a transfer failed: {reply}");
            moved[from] -= amount;
            moved[to] += amount;
        }
        Ok(moved)
    };
    let moves = in_parallel(READERS + CLIENTS, |n| {
        if n >= READERS {
            let moved = write(n);
            writers_left.fetch_sub(1, Ordering::Relaxed);
            return moved;
        }
        let mut client = database.connect(n)?;
        while writers_left.load(Ordering::Relaxed) > 0 {
            for balances in [client.run(&read_all)?, client.transaction(&read_each)?] {
                ensure!(sum(&balances)? == 0, "a reader saw half a transfer:\n{balances}");
            }
        }
        Ok([0; ACCOUNTS])
    })?;

    // The total would also survive a transfer that was dropped or applied twice.
    let balances = database.connect(0)?.run(&read_all)?;
    for (n, balance) in balances.items()?.iter().enumerate() {
        let expected: i64 = moves.iter().map(|moved| moved[n]).sum();
        ensure!(balance.integer()? == expected, "account {n} holds {balance}, not {expected}");
    }
    Ok(())
}

fn hot_counter_gives_each_number_once(database: &dyn Deployment) -> Result<()> {
    const EACH: usize = 80;
    let numbers = in_parallel(CLIENTS, |n| {
        let mut client = database.connect(n)?;
        let pipeline = vec![words("INCR visits"); if n % 2 == 0 { 1 } else { 8 }];
        let mut numbers = Vec::new();
        while numbers.len() < EACH {
            for reply in client.pipeline(&pipeline)? {
                numbers.push(reply.integer()?);
            }
        }
        ensure!(numbers.is_sorted(), "one client's numbers went backwards: {numbers:?}");
        Ok(numbers)
    })?;
    let mut numbers = numbers.concat();
    numbers.sort_unstable();
    let wrong = numbers.iter().zip(1..).find(|(number, due)| *number != due);
    ensure!(wrong.is_none(), "a number was skipped or given twice (got, due): {wrong:?}");
    let total = database.connect(0)?.run("GET visits")?;
    ensure!(total.integer()? == (CLIENTS * EACH) as i64, "the counter ended at {total}");
    Ok(())
}

/// Whether EXEC ran, as opposed to being stopped by WATCH.
fn commits(client: &mut Client, line: &str) -> Result<bool> {
    match client.transaction(&[words(line)])? {
        Reply::NilArray => Ok(false),
        reply => Ok(reply.items().map(|_| true)?),
    }
}

/// Doctors leave only if all are on call. Each writes its own key, so snapshot isolation alone
/// would let them all go. Odd rounds say "on call" with a missing key, which has no record to lock.
fn watch_stops_write_skew(database: &dyn Deployment) -> Result<()> {
    const DOCTORS: usize = 4;
    let mut doctors = (0..DOCTORS).map(|n| database.connect(n)).collect::<Result<Vec<_>>>()?;
    for round in 0..60 {
        let keys: Vec<_> = (0..DOCTORS).map(|n| format!("doctor:{round}:{n}")).collect();
        if round % 2 == 0 {
            doctors[0].run(&format!("MSET {} here", keys.join(" here ")))?;
        }
        for (doctor, own_key) in doctors.iter_mut().zip(&keys) {
            doctor.run(&format!("WATCH {}", keys.join(" ")))?;
            doctor.pipeline(&[words("MULTI"), words(&format!("SET {own_key} away"))])?;
        }
        // All EXECs are on their way before any reply is read.
        doctors.iter_mut().try_for_each(|doctor| doctor.send(&[words("EXEC")]))?;
        let replies = doctors.iter_mut().map(Client::read).collect::<Result<Vec<_>>>()?;
        let stopped = replies.iter().filter(|reply| **reply == Reply::NilArray).count();
        let states = doctors[0].run(&format!("MGET {}", keys.join(" ")))?;
        let away = states.items()?.iter().filter(|state| **state == Reply::bulk("away")).count();
        ensure!((stopped, away) == (DOCTORS - 1, 1), "{stopped} were stopped, and {away} left");
    }
    Ok(())
}

fn watch_stops_lost_updates(database: &dyn Deployment) -> Result<()> {
    const RIVALS: usize = 8;
    const EACH: usize = 15;
    database.connect(0)?.run("SET counter 0")?;
    in_parallel(RIVALS, |n| {
        let mut client = database.connect(n)?;
        let (mut wins, mut losses) = (0, 0);
        while wins < EACH {
            client.run("WATCH counter")?;
            let next = client.run("GET counter")?.integer()? + 1;
            if commits(&mut client, &format!("SET counter {next}"))? {
                wins += 1;
            } else {
                losses += 1;
            }
            // Each loss needs a win by someone else.
            ensure!(losses <= (RIVALS - 1) * EACH, "EXEC fails although nothing changed");
        }
        Ok(())
    })?;
    let total = database.connect(0)?.run("GET counter")?;
    ensure!(total.integer()? == (RIVALS * EACH) as i64, "the counter ended at {total}");
    Ok(())
}

fn acknowledged_writes_are_visible_everywhere(database: &dyn Deployment) -> Result<()> {
    in_parallel(8, |n| {
        let (mut writer, mut reader) = (database.connect(n)?, database.connect(n + 1)?);
        for version in 1..=100 {
            let (write, read) = match version % 3 {
                0 => (format!("SET s:{n} {version}"), format!("GET s:{n}")),
                1 => (format!("HSET h:{n} f {version}"), format!("HGET h:{n} f")),
                _ => (format!("SETRANGE r:{n} {} x", version - 1), format!("STRLEN r:{n}")),
            };
            writer.run(&write)?;
            let seen = reader.run(&read)?;
            ensure!(seen.integer().ok() == Some(version), "after {write}, {read} gave {seen}");
            std::mem::swap(&mut writer, &mut reader);
        }
        Ok(())
    })
    .map(drop)
}

/// Keys come and go in pairs, so DBSIZE is always even, and always agrees with KEYS.
fn key_count_stays_exact_across_flushes(database: &dyn Deployment) -> Result<()> {
    const WORKERS: usize = 10;
    in_parallel(WORKERS, |n| {
        let (mut client, mut rng) = (database.connect(n)?, StdRng::seed_from_u64(n as u64));
        for _ in 0..100 {
            let k = rng.random_range(0..20);
            client.run(&match rng.random_range(0..20) {
                0 => "FLUSHDB".into(),
                1 => "SWAPDB 0 1".into(),
                2..8 => format!("DEL left:{k} right:{k}"),
                _ => format!("MSET left:{k} 1 right:{k} 1"),
            })?;
            let reply = client.transaction(&[words("DBSIZE"), words("KEYS *")])?;
            let is_exact = matches!(reply.items()?, [Reply::Integer(size), Reply::Array(keys)]
                if *size == keys.len() as i64 && size % 2 == 0);
            ensure!(is_exact, "DBSIZE and KEYS gave\n{reply}");
        }
        Ok(())
    })
    .map(drop)
}
