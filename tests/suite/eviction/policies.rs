//! Which keys each policy evicts, and that the size holds under load.

use std::time::Duration;

use anyhow::{Result, ensure};
use rutiledb::Clock;

use super::{Test, configure, count, fill, for_each, is_refused, size, wait_until_within};
use crate::support::backend::Deployment;
use crate::support::client::{Client, words};
use crate::support::tikv::Cluster;
use crate::support::{in_parallel, wait_for};

pub const TESTS: &[Test] = &[
    ("lru_keeps_what_was_read_last", |database| keeps(database, "allkeys-lru", "read")),
    ("lfu_keeps_what_was_read_most", |database| keeps(database, "allkeys-lfu", "popular")),
    ("lrm_keeps_what_was_written_last", |database| keeps(database, "allkeys-lrm", "written")),
    ("volatile_lru_keeps_what_was_read_last", |database| keeps(database, "volatile-lru", "read")),
    ("volatile_lfu_keeps_what_was_read_most", |database| {
        keeps(database, "volatile-lfu", "popular")
    }),
    ("volatile_lrm_keeps_what_was_written_last", |database| {
        keeps(database, "volatile-lrm", "written")
    }),
    ("ttl_keeps_what_expires_last", |database| keeps(database, "volatile-ttl", "lasting")),
    ("a_volatile_policy_finds_the_few_keys_that_expire_and_then_refuses", few_volatile_keys),
    ("the_size_holds_under_writers_on_all_front_ends", under_load),
    ("an_eviction_is_announced_counted_and_fails_a_watch", announced),
    ("a_read_commits_nothing", reads_commit_nothing),
];

const GROUP_KEYS: usize = 100;

/// Of five groups of keys, which differ in their use, more than half must go. `kept` must stay.
fn keeps(database: &mut dyn Deployment, policy: &str, kept: &str) -> Result<()> {
    configure(database, &format!("maxmemory-policy {policy}"))?;
    // On TiKV the keys are used through one front end, and both evict.
    let (mut admin, mut user) = (database.connect(0)?, database.connect(1)?);
    let pass_time = || database.advance_clock(Duration::from_secs(2));
    fill(&mut user, "lasting", GROUP_KEYS, "EX 9000")?;
    for group in ["popular", "written", "read", "unused"] {
        fill(&mut user, group, GROUP_KEYS, "EX 1000")?;
    }
    pass_time();
    // With a factor of 0 each use counts.
    configure(database, "lfu-log-factor 0")?;
    (0..4).try_for_each(|_| for_each(&mut user, "GET popular:{}", 0..GROUP_KEYS).map(drop))?;
    pass_time();
    for_each(&mut user, "SETRANGE written:{} 0 w", 0..GROUP_KEYS)?;
    pass_time();
    for_each(&mut user, "GET read:{}", 0..GROUP_KEYS)?;
    pass_time();
    for_each(&mut user, "TTL unused:{}", 0..GROUP_KEYS)?;

    let limit = size(&mut admin)? * 45 / 100;
    admin.run(&format!("CONFIG SET max-data-size {limit}"))?;
    let left = wait_until_within(&mut admin, limit)?;
    ensure!(left > limit * 3 / 4, "only {left} of {limit} bytes are left");
    let survivors = count(&mut admin, kept, GROUP_KEYS)?;
    ensure!(survivors == GROUP_KEYS, "{survivors} keys of the group `{kept}` are left");
    Ok(())
}

fn few_volatile_keys(database: &mut dyn Deployment) -> Result<()> {
    let mut client = database.connect(0)?;
    fill(&mut client, "lasting", 600, "")?;
    let limit = size(&mut client)? + 500;
    client.run("SELECT 2")?;
    fill(&mut client, "other", 3, "EX 1000")?;
    client.run("SELECT 0")?;
    fill(&mut client, "volatile", 10, "EX 1000")?;
    client.run(&format!("CONFIG SET max-data-size {limit} maxmemory-policy volatile-random"))?;
    wait_until_within(&mut client, limit)?;
    ensure!(count(&mut client, "volatile", 10)? == 0);

    fill(&mut client, "beyond", 1, "")?;
    wait_for("a refusal", || Ok(is_refused(&mut client)?.then_some(())))?;
    ensure!(count(&mut client, "lasting", 600)? == 600);
    client.run("EXPIRE beyond:0 1000")?;
    client.run("EXPIRE lasting:0 1000")?;
    wait_for("a write to succeed", || Ok((!is_refused(&mut client)?).then_some(())))
}

fn under_load(database: &mut dyn Deployment) -> Result<()> {
    const LIMIT: u64 = 2 << 20;
    configure(database, &format!("max-data-size {LIMIT} maxmemory-policy allkeys-random"))?;
    let database = &*database;
    let largest = in_parallel(2, |n| {
        let (mut client, mut largest) = (database.connect(n)?, 0);
        client.run(&format!("SELECT {n}"))?;
        for round in 0..50 {
            fill(&mut client, &format!("key:{round}"), 100, "")?;
            largest = largest.max(size(&mut client)?);
        }
        Ok(largest)
    })?;
    ensure!(largest.iter().all(|size| *size < LIMIT * 5 / 4), "the size reached {largest:?}");
    let left = wait_until_within(&mut database.connect(0)?, LIMIT)?;
    ensure!(left > LIMIT * 3 / 4, "only {left} bytes are left");
    Ok(())
}

pub fn spread() -> Result<()> {
    const LIMIT: u64 = 1 << 20;
    let cluster = Cluster::any()?;
    let server = cluster.front_end(&Clock::system(), &["--maxmemory-policy", "allkeys-lru"])?;
    let mut client = Client::connect(server.address())?;
    cluster.spread(&mut client, &[0])?;
    client.run("DEL ballast")?;
    client.run(&format!("CONFIG SET max-data-size {LIMIT}"))?;
    fill(&mut client, "old", 2000, "")?;
    fill(&mut client, "new", 100, "")?;
    // INFO may be seconds old here, and DBSIZE is not.
    wait_for("the keys to fit", || {
        Ok((client.run("DBSIZE")?.integer()? as u64 * 1000 < LIMIT).then_some(()))
    })?;
    let (old, new) = (count(&mut client, "old", 2000)?, count(&mut client, "new", 100)?);
    ensure!(old > 700 && new > 90, "{old} old and {new} new keys are left");
    Ok(())
}

fn announced(database: &mut dyn Deployment) -> Result<()> {
    configure(database, "notify-keyspace-events Ee")?;
    let (mut client, mut subscriber) = (database.connect(0)?, database.connect(1)?);
    subscriber.run("SUBSCRIBE __keyevent@0__:evicted")?;
    let long_name = "k".repeat(600);
    client.run(&format!("RPUSH {long_name} {}", "element ".repeat(500).trim_end()))?;
    client.run(&format!("WATCH {long_name}"))?;
    database.connect(0)?.run("CONFIG SET max-data-size 100 maxmemory-policy allkeys-lfu")?;
    ensure!(subscriber.read()?.items()?[2].bytes()? == long_name.as_bytes());
    ensure!(client.transaction(&[words("PING")])?.items().is_err(), "EXEC has run");
    wait_for("the count", || {
        let each = (0..database.addresses().len())
            .map(|n| database.connect(n)?.info_in("stats", "evicted_keys"));
        Ok((each.sum::<Result<u64>>()? == 1).then_some(()))
    })
}

fn reads_commit_nothing(database: &mut dyn Deployment) -> Result<()> {
    configure(database, "max-data-size 1gb maxmemory-policy allkeys-lfu lfu-log-factor 0")?;
    let mut client = database.connect(0)?;
    fill(&mut client, "key", 1, "")?;
    let commits = client.info("total_commits")?;
    for_each(&mut client, "GET key:0", 0..50)?;
    ensure!(client.run("OBJECT FREQ key:0")?.integer()? == 55);
    ensure!(client.info("total_commits")? == commits);
    Ok(())
}
