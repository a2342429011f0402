//! Messages arrive once and in order, whatever races with them, or their subscriber is closed.

use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::words;
use crate::support::reply::Reply;
use crate::support::{in_parallel, trial, wait_for};

type Test = fn(&dyn Deployment) -> Result<()>;

const TESTS: &[(&str, Test)] = &[
    ("each_publisher_is_heard_once_and_in_order", each_publisher_is_heard_once_and_in_order),
    ("a_subscription_holds_from_its_reply", a_subscription_holds_from_its_reply),
    ("no_message_follows_the_last_unsubscribe", no_message_follows_the_last_unsubscribe),
    ("a_deaf_subscriber_is_dropped_at_the_hard_limit", dropped_at_the_hard_limit),
    ("a_deaf_subscriber_is_dropped_after_the_soft_limit", dropped_after_the_soft_limit),
];

pub fn trials() -> Vec<Trial> {
    let on = |backend: Backend, (name, test): (&str, Test)| {
        trial(format!("pubsub::{}::{name}", backend.name()), move || {
            test(&*backend.start(Time::Manual, &[])?)
        })
    };
    Backend::RUTILE
        .iter()
        .flat_map(|backend| TESTS.iter().map(|test| on(*backend, *test)))
        .collect()
}

/// The publishers fight over one key, so on TiKV their groups conflict and run again.
fn each_publisher_is_heard_once_and_in_order(database: &dyn Deployment) -> Result<()> {
    const PUBLISHERS: usize = 4;
    const ROUNDS: i64 = 50;
    let mut subscribers = [database.connect(0)?, database.connect(1)?];
    for subscriber in &mut subscribers {
        subscriber.run("PSUBSCRIBE *")?;
    }
    in_parallel(PUBLISHERS, |n| {
        let mut client = database.connect(n)?;
        for round in 0..ROUNDS {
            let publish = |step| format!("PUBLISH {n} {}", 3 * round + step);
            let lines = [&publish(0), "MULTI", &publish(1), "INCR hot", "EXEC", &publish(2)];
            ensure!(client.pipeline(&lines.map(words))?[5] == Reply::Integer(2));
        }
        Ok(())
    })?;
    // A front end's messages arrive in order, so none can follow its marker.
    for n in 0..2 {
        database.connect(n)?.run("PUBLISH marker end")?;
    }
    let mut counted = 0;
    for (n, subscriber) in subscribers.iter_mut().enumerate() {
        let (mut next, mut markers) = ([0; PUBLISHERS], 0);
        while markers < 2 {
            let message = subscriber.read()?;
            if message.items()?[2] == Reply::bulk("marker") {
                markers += 1;
                continue;
            }
            let due = &mut next[message.items()?[2].integer()? as usize];
            ensure!(message.items()?[3].integer()? == *due, "{message} came in place of {due}");
            *due += 1;
        }
        ensure!(next == [3 * ROUNDS; PUBLISHERS], "the publishers were heard {next:?} times");
        if n < database.addresses().len() {
            let info = database.connect(n)?.run("INFO commandstats")?;
            let calls = str::from_utf8(info.bytes()?)?.split("cmdstat_incr:calls=").nth(1);
            counted += calls.and_then(|rest| rest.split(',').next()?.parse().ok()).unwrap_or(0);
        }
    }
    ensure!(counted == PUBLISHERS * ROUNDS as usize, "INCR was counted {counted} times");
    Ok(())
}

fn a_subscription_holds_from_its_reply(database: &dyn Deployment) -> Result<()> {
    let (mut subscriber, mut publisher) = (database.connect(0)?, database.connect(1)?);
    for n in 0..200 {
        subscriber.run(&format!("SUBSCRIBE c{n}"))?;
        ensure!(publisher.run(&format!("PUBLISH c{n} {n}"))? == Reply::Integer(1));
        ensure!(subscriber.read()?.items()?[2].integer()? == n);
        subscriber.run("UNSUBSCRIBE")?;
        ensure!(publisher.run(&format!("PUBLISH c{n} late"))? == Reply::Integer(0));
    }
    Ok(())
}

/// A RESP2 client would take it for the reply to its next command.
fn no_message_follows_the_last_unsubscribe(database: &dyn Deployment) -> Result<()> {
    in_parallel(2, |n| {
        let mut client = database.connect(n)?;
        if n == 0 {
            while client.run("EXISTS done")? == Reply::Integer(0) {
                client.pipeline(&vec![words("PUBLISH news x"); 20])?;
            }
            return Ok(());
        }
        let rounds = (0..200).try_for_each(|_| {
            ensure!(client.run("SUBSCRIBE news")?.items()?[0] == Reply::bulk("subscribe"));
            client.read()?;
            client.send(&[words("UNSUBSCRIBE"), words("PING")])?;
            while client.read()?.items()?[0] == Reply::bulk("message") {}
            ensure!(client.read()?.is_status("PONG"));
            Ok(())
        });
        database.connect(n)?.run("SET done 1").and(rounds)
    })
    .map(drop)
}

/// Sends far more than the kernel buffers to two subscribers, of which one reads nothing, and then
/// runs `afterwards`. Only the deaf one may be dropped.
fn flood(
    database: &dyn Deployment,
    limit: &str,
    afterwards: impl FnOnce(i64) -> Result<()>,
) -> Result<()> {
    let (mut deaf, mut reader, mut publisher) =
        (database.connect(0)?, database.connect(0)?, database.connect(1)?);
    let set = [&words("CONFIG SET client-output-buffer-limit")[..], &[limit.into()]].concat();
    ensure!(deaf.call(set)?.is_status("OK"));
    deaf.run("SUBSCRIBE news")?;
    reader.run("SUBSCRIBE news")?;
    for n in 0..48 {
        let payload = vec![n; 1 << 20];
        publisher.call(vec!["PUBLISH".into(), "news".into(), payload.clone()])?;
        ensure!(reader.read()?.items()?[2].bytes()? == payload);
    }
    let mut subscribers = || publisher.run("PUBSUB NUMSUB news")?.items()?[1].integer();
    afterwards(subscribers()?)?;
    wait_for("the deaf one to go", || {
        database.advance_clock(Duration::from_millis(20));
        Ok((subscribers()? == 1).then_some(()))
    })?;
    ensure!(reader.run("PING")?.items()?[0] == Reply::bulk("pong"));
    Ok(())
}

fn dropped_at_the_hard_limit(database: &dyn Deployment) -> Result<()> {
    flood(database, "pubsub 4mb 0 0", |_| Ok(()))
}

/// The clock stands still during the flood.
fn dropped_after_the_soft_limit(database: &dyn Deployment) -> Result<()> {
    flood(database, "pubsub 0 4mb 1", |subscribers| {
        ensure!(subscribers == 2, "a subscriber was dropped before its time");
        Ok(())
    })
}
