//! Following a master that lags, breaks off, or sends what cannot be applied.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::contents::run_all;
use super::master::{HISTORY, Link, Master, file_of};
use super::{Place, Running, Test, await_info, expect, info};
use crate::support::backend::Backend;
use crate::support::client::words;
use crate::support::wait_for;

pub const TESTS: &[Test] = &[
    ("only_the_master_ends_a_life", only_the_master_ends_a_life),
    ("no_command_is_applied_twice_or_in_part", no_command_is_applied_twice_or_in_part),
    ("a_command_that_fails_stops_the_following", a_command_that_fails_stops_the_following),
    ("a_broken_snapshot_changes_nothing", a_broken_snapshot_changes_nothing),
    ("clients_only_read_until_the_cut_over", clients_only_read_until_the_cut_over),
];

fn follow(running: &Running, master: &Master, keys: &[(&str, Option<u64>)]) -> Result<Link> {
    expect(&mut running.last()?, &format!("REPLICAOF 127.0.0.1 {}", master.port()?), "OK")?;
    let (mut link, request) = master.accept()?;
    ensure!(request == "PSYNC ? -1", "{request}");
    link.send_snapshot(&file_of(keys)?, 0)?;
    link.apply(&["SELECT 0"]).map(|()| link)
}

/// Gives the sweeper some garbage, and waits until it has removed that with all else that it finds due.
fn let_the_sweeper_work(place: &Place, running: &Running, link: &mut Link) -> Result<()> {
    let mut client = running.first()?;
    // While it is paused it reports the garbage, and leaves it.
    client.run("DEBUG SET-ACTIVE-EXPIRE 0")?;
    link.apply(&[&format!("RPUSH garbage {}", "x".repeat(2000))])?;
    link.apply(&["DEL garbage"])?;
    place.clock.advance(Duration::from_secs(2));
    wait_for("a backlog", || Ok((client.info("sweeper_backlog_seconds")? > 0).then_some(())))?;
    client.run("DEBUG SET-ACTIVE-EXPIRE 1")?;
    await_info(&mut client, "sweeper_backlog_seconds", "0")
}

fn only_the_master_ends_a_life(backend: Backend) -> Result<()> {
    let (place, master) = (Place::with_manual_clock(backend)?, Master::start()?);
    let (running, past) =
        (place.serve(&["--enable-debug-command", "yes"])?, place.clock.now_ms() - 5000);
    let mut link = follow(&running, &master, &[("loaded", Some(past)), ("doomed", Some(past))])?;
    let big = format!("HSET big old 1 new 2 filler {}", "x".repeat(2000));
    link.apply(&[
        "SET counter 1",
        &format!("PEXPIREAT counter {past}"),
        "HSET small old 1 new 2",
        &big,
    ])?;
    link.apply(
        &["small", "big"]
            .map(|key| format!("HPEXPIREAT {key} {past} FIELDS 1 old"))
            .each_ref()
            .map(|line| &**line),
    )?;

    let mut client = running.last()?;
    expect(&mut client, "EXISTS loaded counter doomed", "(integer) 0")?;
    for key in ["small", "big"] {
        expect(&mut client, &format!("HMGET {key} old new"), "1) (nil)\n2) \"2\"")?;
    }
    // Neither a command that writes as it reads nor the sweeper may take them.
    run_all(
        &mut client,
        &["WATCH loaded counter small", "UNWATCH", "HRANDFIELD big 5"].map(words),
    )?;
    let_the_sweeper_work(&place, &running, &mut link)?;
    link.apply(&["PERSIST loaded", "INCR counter", "PEXPIREAT counter 8000000000000"])?;
    link.apply(&["HPERSIST small FIELDS 1 old", "HPERSIST big FIELDS 1 old"])?;
    expect(&mut client, "MGET loaded counter", "1) \"loaded\"\n2) \"2\"")?;
    expect(&mut client, "HGET small old", "\"1\"")?;
    expect(&mut client, "HGET big old", "\"1\"")?;
    expect(&mut client, "DBSIZE", "(integer) 5")?;

    client.run("REPLICAOF NO ONE")?;
    wait_for("the sweeper", || Ok((client.run("DBSIZE")?.integer()? == 4).then_some(())))
}

fn no_command_is_applied_twice_or_in_part(backend: Backend) -> Result<()> {
    let (place, master) = (Place::new(backend)?, Master::start()?);
    let mut running = place.serve(&[])?;
    let mut link = follow(&running, &master, &[])?;
    link.apply(&["SELECT 3", "INCR n", "PING"])?;
    let offset = link.offset;
    link.send(&["MULTI", "INCR n", "SELECT 4"])?;
    ensure!(link.request()? == format!("REPLCONF ACK {offset}"), "half a transaction was taken");

    // The front end that follows stops, and another or a new one goes on.
    running.0.remove(0);
    if running.0.is_empty() {
        running = place.serve(&[])?;
    }
    let (mut link, request) = master.accept()?;
    ensure!(request == format!("PSYNC {HISTORY} {}", offset + 1), "{request}");
    link.offset = offset;
    link.send_raw(format!("+CONTINUE {}\r\n", "f".repeat(40)).as_bytes())?;
    link.apply(&["MULTI", "INCR n", "SELECT 4", "INCR n", "EXEC", "REPLCONF GETACK *"])?;
    let mut client = running.last()?;
    for (db, value) in [(3, "\"2\""), (4, "\"1\"")] {
        client.run(&format!("SELECT {db}"))?;
        expect(&mut client, "GET n", value)?;
    }
    ensure!(info(&mut client, "slave_repl_offset")? == link.offset.to_string());
    ensure!(info(&mut client, "master_replid")? == "f".repeat(40));
    Ok(())
}

fn a_command_that_fails_stops_the_following(backend: Backend) -> Result<()> {
    let (place, master) = (Place::new(backend)?, Master::start()?);
    let running = place.serve(&[])?;
    let mut client = running.last()?;
    for (bad, cause) in [
        ("LPUSH before x", "LPUSH \"before\" failed: WRONGTYPE"),
        ("CF.ADD filter a", "CF.ADD is not a command that Rutile can apply"),
        ("CONFIG SET maxclients 1", "CONFIG is not a command"),
        ("SELECT 16", "SELECT failed: ERR DB index is out of range"),
    ] {
        // After a stop, REPLICAOF starts afresh.
        let mut link = follow(&running, &master, &[])?;
        link.send(&["SET before 1", "MULTI", "SET inside 1", bad, "EXEC", "SET after 1"])?;
        await_info(&mut client, "master_link_stopped", "1")?;
        let error = info(&mut client, "master_link_error")?;
        ensure!(error.contains(cause), "{error}");
        ensure!(info(&mut client, "master_link_status")? == "down");
        expect(&mut client, "GET before", "(error) MASTERDOWN")?;
        expect(&mut client, "SET mine 1", "(error) READONLY")?;
        ensure!(info(&mut client, "db0")?.starts_with("keys=1,"));
    }
    client.run("REPLICAOF NO ONE")?;
    expect(&mut client, "MGET before inside after", "1) \"1\"\n2) (nil)\n3) (nil)")
}

fn a_broken_snapshot_changes_nothing(backend: Backend) -> Result<()> {
    let (place, master) = (Place::new(backend)?, Master::start()?);
    let running = place.serve(&[])?;
    let (mut client, mut file) = (running.last()?, file_of(&[("theirs", None)])?);
    client.run("SET mine 1")?;
    client.run(&format!("SLAVEOF 127.0.0.1 {} REPLACE", master.port()?))?;

    let (mut link, _) = master.accept()?;
    link.send_snapshot(&file, 3)?;
    await_info(&mut client, "master_sync_left_bytes", "3")?;
    expect(&mut client, "KEYS *", "1) \"mine\"")?;
    drop(link);

    let (mut link, _) = master.accept()?;
    file[12] ^= 1;
    link.send_snapshot(&file, 0)?;
    await_info(&mut client, "master_link_stopped", "1")?;
    ensure!(info(&mut client, "master_link_error")?.contains("at offset 25: the checksum"));
    client.run("REPLICAOF NO ONE")?;
    expect(&mut client, "KEYS *", "1) \"mine\"")?;
    expect(&mut client, "DBSIZE", "(integer) 1")
}

fn clients_only_read_until_the_cut_over(backend: Backend) -> Result<()> {
    let (place, master) = (Place::new(backend)?, Master::start()?);
    let options = ["--replicaof", "127.0.0.1", &master.port()?];
    let running = place.serve(&options)?;
    let (mut link, _) = master.accept()?;
    link.send_snapshot(&file_of(&[("theirs", None)])?, 0)?;
    running.last()?.run("ZCAP SET feed 1")?;
    running.first()?.run("CONFIG SET min-replicas-to-write 1")?;
    link.apply(&["ZADD feed 1 a", "EVAL return(redis.call('ZADD','feed',2,'b')) 0"])?;
    expect(&mut running.first()?, "ZCARD feed", "(integer) 2")?;
    running.first()?.run("CONFIG SET min-replicas-to-write 0")?;
    // The master's clock is far ahead.
    link.apply(&[
        "XADD s 1-1 a 1",
        "XGROUP CREATE s g 0",
        "XCLAIM s g c 0 1-1 TIME 8000000000000 FORCE",
    ])?;
    let stream = running.first()?.run("XINFO STREAM s FULL")?.to_string();
    ensure!(stream.contains("8000000000000"), "{stream}");
    for mut client in [running.first()?, running.last()?] {
        expect(&mut client, "ZCARD feed", "(integer) 2")?;
        expect(&mut client, "ZSETAUTODEL 0 0", "(error) ERR no set is trimmed while following")?;
        expect(&mut client, "ROLE", "1) \"slave\"\n2) \"127.0.0.1\"")?;
        for write in ["DEL theirs", "FLUSHALL", "BLPOP queue 0", "MIGRATE 127.0.0.1 0 theirs 0 1"] {
            expect(&mut client, write, "(error) READONLY")?;
        }
        let script = vec!["EVAL".into(), "return redis.call('DEL', 'theirs')".into(), "0".into()];
        ensure!(client.call(script)?.to_string().contains("READONLY"), "a script has written");
        let reply = client.transaction(&["GET theirs", "DEL theirs"].map(words))?;
        ensure!(reply.to_string().contains("EXECABORT"), "{reply}");
    }

    running.last()?.run("REPLICAOF NO ONE")?;
    running.first()?.run("SET mine 1")?;
    // What the old master still sends is not applied, and it is hung up on.
    let _ = link.send(&["DEL mine"]);
    wait_for("the follower to hang up", || Ok(link.request().err()))?;
    drop(running);
    let running = place.serve(&options)?;
    expect(&mut running.last()?, "ROLE", "1) \"master\"")?;
    expect(&mut running.last()?, "EXISTS mine theirs", "(integer) 2")
}
