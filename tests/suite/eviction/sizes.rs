//! What counts towards the limit, and the options that must not delete or refuse anything.

use anyhow::{Result, ensure};

use super::{Test, VALUE_BYTES, count, fill, for_each, is_refused, size};
use crate::migration::expect;
use crate::support::backend::Deployment;
use crate::support::wait_for;

pub const TESTS: &[Test] = &[
    ("the_size_follows_the_contents_of_every_type", every_type),
    ("json_documents_count_and_are_evicted", json_documents),
    ("maxmemory_without_a_policy_refuses_nothing", maxmemory_alone),
    ("noeviction_refuses_on_every_front_end_until_there_is_room", noeviction),
    ("the_caches_change_size_under_the_data", resized_caches),
];

fn every_type(database: &mut dyn Deployment) -> Result<()> {
    const MEMBERS: usize = 200;
    let mut client = database.connect(0)?;
    for member_bytes in [200, 5000] {
        let member = "m".repeat(member_bytes);
        // How to add a member, how to remove half, and how often each is stored.
        for (add, halve, copies) in [
            ("RPUSH key M", "LTRIM key 100 -1", 1),
            ("XADD key * f M", "XTRIM key MAXLEN 100", 1),
            ("HSET key {} M", "EVAL for/i=0,99/do/redis.call('hdel','key',i)/end 0", 1),
            ("SADD key {}M", "SPOP key 100", 1),
            ("ZADD key {} {}M", "ZREMRANGEBYRANK key 0 99", 2),
        ] {
            let is_near = |size: u64, members: usize| {
                let contents = (members * member_bytes * copies) as u64;
                (contents..contents * 13 / 10).contains(&size)
            };
            for_each(
                &mut client,
                &add.replace(" M", &format!(" {member}")).replace("}M", &format!("}}{member}")),
                0..MEMBERS,
            )?;
            let whole = size(&mut client)?;
            let halve = halve.split(' ').map(|word| word.replace('/', " ").into_bytes());
            ensure!(!client.call(halve.collect())?.is_error());
            let half = size(&mut client)?;
            ensure!(
                is_near(whole, MEMBERS) && is_near(half, MEMBERS / 2),
                "{add}: {whole}, then {half}"
            );
            client.run("COPY key yek DB 1")?;
            ensure!(size(&mut client)? == 2 * half);
            client.run("DEL key")?;
            ensure!(size(&mut client)? == half);
            client.run("FLUSHALL")?;
            ensure!(size(&mut client)? == 0);
        }
    }
    Ok(())
}

fn json_documents(database: &mut dyn Deployment) -> Result<()> {
    const ITEMS: usize = 200;
    let (mut client, item) = (database.connect(0)?, format!("\"{}\"", "i".repeat(VALUE_BYTES)));
    let is_near = |size: u64, items: usize| {
        (items * VALUE_BYTES..items * VALUE_BYTES * 13 / 10).contains(&(size as usize))
    };
    client.run(r#"JSON.SET doc $ {"list":[],"map":{}}"#)?;
    for_each(&mut client, &format!("JSON.ARRAPPEND doc $.list {item}"), 0..ITEMS)?;
    for_each(&mut client, &format!("JSON.SET doc $.map.f{{}} {item}"), 0..ITEMS)?;
    for (change, items) in [
        ("PING", 2 * ITEMS),
        ("JSON.ARRTRIM doc $.list 100 -1", 2 * ITEMS - 100),
        ("JSON.SET doc $.map 0", ITEMS - 100),
        ("COPY doc copy", 2 * (ITEMS - 100)),
    ] {
        client.run(change)?;
        let size = size(&mut client)?;
        ensure!(is_near(size, items), "{size} bytes after {change}");
    }

    client.run("CONFIG SET max-data-size 150kb")?;
    wait_for("the limit to be obeyed", || Ok(is_refused(&mut client)?.then_some(())))?;
    expect(&mut client, "JSON.SET doc $.map 1", "(error) OOM")?;
    expect(&mut client, "JSON.DEL doc $.map", "(integer) 1")?;
    client.run("CONFIG SET maxmemory-policy allkeys-lru")?;
    super::wait_until_within(&mut client, 150 << 10)?;
    ensure!(client.run("EXISTS doc copy")?.integer()? < 2);
    client.run("DEL doc copy small")?;
    ensure!(size(&mut client)? == 0);
    Ok(())
}

fn maxmemory_alone(database: &mut dyn Deployment) -> Result<()> {
    database
        .restart(&["--maxmemory", "100kb", "--maxmemory-policy", "noeviction"].map(String::from))?;
    let mut client = database.connect(0)?;
    fill(&mut client, "key", 500, "")?;
    ensure!(count(&mut client, "key", 500)? == 500);
    ensure!(
        (client.info_in("memory", "maxmemory")?, client.info_in("memory", "max_data_size")?)
            == (100 << 10, 0)
    );
    // A policy makes it a limit.
    client.run("CONFIG SET maxmemory-policy allkeys-lru")?;
    super::wait_until_within(&mut client, 100 << 10).map(drop)
}

fn noeviction(database: &mut dyn Deployment) -> Result<()> {
    let (mut client, mut other) = (database.connect(0)?, database.connect(1)?);
    client.run(&format!("CONFIG SET max-data-size {}", 10 * VALUE_BYTES))?;
    client.run("SETRANGE large 20000 x")?;
    for is_full in [true, false] {
        for client in [&mut client, &mut other] {
            wait_for("the limit to be obeyed", || {
                Ok((is_refused(client)? == is_full).then_some(()))
            })?;
        }
        ensure!(client.run("DEL large")?.integer()? == i64::from(is_full));
    }
    client.run("SETRANGE large 20000 x")?;
    database.restart(&[])?;
    let mut client = database.connect(0)?;
    ensure!(is_refused(&mut client)?, "the limit was forgotten");
    client.run("CONFIG UNSET max-data-size")?;
    wait_for("the limit to end", || Ok((!is_refused(&mut client)?).then_some(())))
}

fn resized_caches(database: &mut dyn Deployment) -> Result<()> {
    database.restart(&["--memtable-size", "64kb"].map(String::from))?;
    let mut client = database.connect(0)?;
    for (round, change) in
        ["cache-size 64kb", "cache-size 64mb", "maxmemory 1", "maxmemory 0"].iter().enumerate()
    {
        fill(&mut client, &round.to_string(), 300, "")?;
        client.run(&format!("CONFIG SET {change}"))?;
        for earlier in 0..=round {
            ensure!(count(&mut client, &earlier.to_string(), 300)? == 300, "after {change}");
        }
    }
    Ok(())
}
