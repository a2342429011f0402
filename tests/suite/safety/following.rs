//! A full sync never destroys what exists only here, and a replica that lacks data says so.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::site::{Site, contains, option, stop, wait_until, walk};
use super::{BOTH, EMBEDDED, Test};
use crate::migration::master::{Link, Master, file_of};
use crate::migration::{await_info, expect, info};
use crate::process::operations::{connect, exchange};
use crate::support::backend::Deployment;
use crate::support::child::Child;
use crate::support::client::{Client, words};
use crate::support::free_port;
use crate::support::redis::{self, Redis};

pub const TESTS: &[Test] = &[
    ("own_writes_need_replace", BOTH, own_writes_need_replace),
    (
        "a_master_that_lost_its_data_is_not_followed",
        BOTH,
        a_master_that_lost_its_data_is_not_followed,
    ),
    ("nor_is_another_that_lacks_the_data", EMBEDDED, nor_is_another_that_lacks_the_data),
    ("a_drained_database_is_still_its_own", EMBEDDED, a_drained_database_is_still_its_own),
    ("a_restored_backup_is_no_copy", EMBEDDED, a_restored_backup_is_no_copy),
    ("a_stopped_follower_is_down", EMBEDDED, a_stopped_follower_is_down),
    ("the_options_of_a_replica_work", EMBEDDED, the_options_of_a_replica_work),
    ("newer_forms_are_applied", BOTH, newer_forms_are_applied),
    ("failed_syncs_back_off", EMBEDDED, failed_syncs_back_off),
    ("the_masters_password_is_not_stored", BOTH, the_masters_password_is_not_stored),
    ("a_redis_sentinel_cannot_undo_a_cut_over", EMBEDDED, a_sentinel_cannot_undo_a_cut_over),
    ("a_redis_sentinel_promotes_it", EMBEDDED, a_sentinel_promotes_it),
];

const OTHER_HISTORY: &str = "ffffffffffffffffffffffffffffffffffffffff";
const KEYS: [(&str, Option<u64>); 3] = [("a", None), ("b", None), ("c", None)];
const REFUSAL: &str = "(error) ERR this database has writes of its own";

fn replicaof(master: &Master) -> Result<String> {
    Ok(format!("REPLICAOF 127.0.0.1 {}", master.port()?))
}

fn sync(master: &Master, keys: &[(&str, Option<u64>)]) -> Result<Link> {
    let (mut link, _) = master.accept()?;
    link.send_snapshot(&file_of(keys)?, 0)?;
    link.apply(&["SELECT 0"]).map(|()| link)
}

/// The master restarts with these keys.
fn come_back(master: &Master, keys: &[(&str, Option<u64>)]) -> Result<Link> {
    let (mut link, _) = master.accept()?;
    link.history = OTHER_HISTORY;
    link.send_snapshot(&file_of(keys)?, 0).map(|()| link)
}

fn own_writes_need_replace(site: &Site) -> Result<()> {
    let (master, (server, mut client)) = (Master::start()?, site.serve("")?);
    let follow = replicaof(&master)?;
    client.run(&follow)?;
    let _link = sync(&master, &KEYS)?;
    ensure!(follow.ends_with(&format!(" {}", option(&mut client, "replicaof")?)));
    // Until a client writes, the data is still a copy.
    client.run("REPLICAOF NO ONE")?;
    ensure!(option(&mut client, "replicaof")?.is_empty());
    client.run(&follow)?;
    let _link = sync(&master, &KEYS)?;
    client.run("REPLICAOF NO ONE")?;
    client.run("DEL a")?;
    expect(&mut client, &follow, REFUSAL)?;
    stop(server)?;

    let (_server, mut client) = site.serve("")?;
    expect(&mut client, &follow.replace("REPLICAOF", "SLAVEOF"), REFUSAL)?;
    client.run("SET order:1 paid")?;
    // With the master unreachable, the writes are still there after a change of mind.
    client.run("REPLICAOF 127.0.0.1 0 REPLACE")?;
    expect(&mut client, &follow, REFUSAL)?;
    client.run("REPLICAOF NO ONE")?;
    expect(&mut client, &follow, REFUSAL)?;
    expect(&mut client, "GET order:1", "\"paid\"")?;

    client.run(&format!("{follow} REPLACE"))?;
    let _link = sync(&master, &[])?;
    expect(&mut client, "DBSIZE", "(integer) 0")
}

fn a_master_that_lost_its_data_is_not_followed(site: &Site) -> Result<()> {
    let (master, (_server, mut client)) = (Master::start()?, site.serve("")?);
    client.run(&replicaof(&master)?)?;
    drop(sync(&master, &KEYS)?);
    // It is empty, or a client has written to it before the replica got there.
    for keys in [&[][..], &[("late", None)]] {
        let _link = come_back(&master, keys)?;
        await_info(&mut client, "master_link_stopped", "1")?;
        ensure!(info(&mut client, "master_link_error")?.contains("new history"));
        ensure!(info(&mut client, "db0")?.starts_with("keys=3,"));
        client.run(&replicaof(&master)?)?;
    }
    // One that has loaded its own snapshot is followed, and so is a flush in the same history.
    come_back(&master, &KEYS[1..])?.apply(&["PING"])?;
    expect(&mut client, "EXISTS a b c", "(integer) 2")?;
    come_back(&master, &[])?.apply(&["PING"])?;
    expect(&mut client, "DBSIZE", "(integer) 0")
}

/// As when a Sentinel promotes a replica that has followed the emptied master.
fn nor_is_another_that_lacks_the_data(site: &Site) -> Result<()> {
    let (master, other, (server, mut client)) =
        (Master::start()?, Master::start()?, site.serve("")?);
    client.run(&replicaof(&master)?)?;
    expect(&mut server.connect()?, "SYNC", "(error) NOMASTERLINK")?;
    let _link = sync(&master, &KEYS)?;
    client.run(&replicaof(&other)?)?;
    let _link = come_back(&other, &[("late", None)])?;
    await_info(&mut client, "master_link_stopped", "1")?;
    ensure!(info(&mut client, "db0")?.starts_with("keys=3,"));
    Ok(())
}

fn a_drained_database_is_still_its_own(site: &Site) -> Result<()> {
    let (master, (_server, mut client)) = (Master::start()?, site.serve("")?);
    client.run(&replicaof(&master)?)?;
    let _link = sync(&master, &KEYS)?;
    client.run("REPLICAOF NO ONE")?;
    client.run("DEL a b c")?;
    expect(&mut client, &replicaof(&master)?, REFUSAL)
}

fn a_restored_backup_is_no_copy(site: &Site) -> Result<()> {
    let master = Master::start()?;
    let option = format!("--replicaof 127.0.0.1 {}", master.port()?);
    let (_server, mut client) = site.serve(&option)?;
    let _link = sync(&master, &KEYS)?;
    client.run("SAVE")?;
    site.write("copy/dump.rdb", site.read("rutile-data/dump.rdb")?)?;
    for line in ["REPLICAOF NO ONE", "SET order paid", "SAVE"] {
        client.run(line)?;
    }
    site.write("own/dump.rdb", site.read("rutile-data/dump.rdb")?)?;
    for (folder, role) in [("own", "master"), ("copy", "slave")] {
        let (_server, mut client) = site.serve(&format!("--dir {folder} {option}"))?;
        ensure!(info(&mut client, "role")? == role, "{folder}");
    }
    Ok(())
}

fn get(port: u16, path: &str) -> Result<String> {
    exchange(connect(port)?, &format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
}

fn a_stopped_follower_is_down(site: &Site) -> Result<()> {
    let (master, port) = (Master::start()?, free_port()?);
    let (mut server, mut client) =
        site.serve(&format!("--metrics-port {port} --hide-user-data-from-log yes"))?;
    client.run(&replicaof(&master)?)?;
    let mut link = sync(&master, &KEYS)?;
    link.send(&["SET private 1", "LPUSH private x"])?;
    await_info(&mut client, "master_link_stopped", "1")?;
    for line in ["GET a", "DBSIZE", "PING"] {
        expect(&mut client, line, "(error) MASTERDOWN")?;
    }
    ensure!(client.transaction(&[words("GET a")])?.to_string().contains("MASTERDOWN"));
    let script = vec!["EVAL".into(), "return redis.call('GET', 'a')".into(), "0".into()];
    ensure!(client.call(script)?.to_string().contains("MASTERDOWN"));
    ensure!(info(&mut client, "slave_priority")? == "0");
    wait_until("the metric", || {
        Ok(get(port, "/metrics")?.contains("\nrutile_master_link_stopped 1\n"))
    })?;
    ensure!(get(port, "/readyz")?.starts_with("HTTP/1.1 503"));
    server.child.wait_for_log("stopped following")?;
    ensure!(!server.child.log()?.contains("private"));

    client.run("REPLICAOF NO ONE")?;
    expect(&mut client, "PING", "PONG")?;
    expect(&mut client, "GET a", "\"a\"")?;
    wait_until("readiness", || Ok(get(port, "/readyz")?.starts_with("HTTP/1.1 200")))
}

fn the_options_of_a_replica_work(site: &Site) -> Result<()> {
    let options = "--slave-serve-stale-data no --replica-priority 7 --replica-announced no \
        --replica-announce-ip announced.example --replica-announce-port 9";
    let (master, (_server, mut client)) = (Master::start()?, site.serve(options)?);
    client.run(&replicaof(&master)?)?;
    expect(&mut client, "GET a", "(error) MASTERDOWN Link with MASTER is down and replica-serve")?;
    ensure!(info(&mut client, "slave_priority")? == "0", "it has no data to be promoted with");
    let link = sync(&master, &KEYS)?;
    for said in ["REPLCONF listening-port 9", "REPLCONF ip-address announced.example"] {
        ensure!(link.introduction.iter().any(|own| own == said), "{:?}", link.introduction);
    }
    expect(&mut client, "GET a", "\"a\"")?;
    ensure!(info(&mut client, "slave_priority")? == "7");
    ensure!(info(&mut client, "replica_announced")? == "0");

    client.run("CONFIG SET repl-timeout 1")?;
    await_info(&mut client, "master_link_error", "the master has gone silent")?;
    expect(&mut client, "GET a", "(error) MASTERDOWN")?;
    client.run("CONFIG SET replica-serve-stale-data yes")?;
    expect(&mut client, "GET a", "\"a\"")
}

fn newer_forms_are_applied(site: &Site) -> Result<()> {
    let (master, (_server, mut client)) = (Master::start()?, site.serve("")?);
    client.run(&replicaof(&master)?)?;
    let mut link = sync(&master, &[])?;
    ensure!(link.introduction.iter().any(|said| said.starts_with("REPLCONF version 9.")));
    link.apply(&[
        "HSET purse eur 1",
        "HPEXPIREAT purse 8000000000000 FIELDS 1 eur",
        "HSETEX purse KEEPTTL FIELDS 1 eur 1.5",
        "HSETEX purse PXAT 7000000000000 FIELDS 1 usd 2",
    ])?;
    expect(&mut client, "HMGET purse eur usd", "1) \"1.5\"\n2) \"2\"")?;
    let times = "1) (integer) 8000000000000\n2) (integer) 7000000000000";
    expect(&mut client, "HPEXPIRETIME purse FIELDS 2 eur usd", times)
}

fn failed_syncs_back_off(site: &Site) -> Result<()> {
    let (master, (_server, mut client)) = (Master::start()?, site.serve("")?);
    client.run(&replicaof(&master)?)?;
    let (mut link, _) = master.accept()?;
    for seconds in [1, 2, 4] {
        link.send_snapshot(&file_of(&KEYS)?, 3)?;
        let failed = Instant::now();
        drop(link);
        link = master.accept()?.0;
        ensure!(failed.elapsed() >= Duration::from_secs(seconds), "after {:?}", failed.elapsed());
    }
    Ok(())
}

fn the_masters_password_is_not_stored(site: &Site) -> Result<()> {
    const PASSWORD: &str = "masters-own-password";
    let logs_in = |link: &Link| link.introduction[0] == format!("AUTH {PASSWORD}");
    let master = Master::start()?;
    // On TiKV the front end that follows is not the one that is told the password.
    let first = site.cluster.as_ref().map(|_| site.start("--dir first")).transpose()?;
    let (server, mut client) = site.serve("")?;
    client.run(&format!("CONFIG SET masterauth {PASSWORD}"))?;
    client.run(&replicaof(&master)?)?;
    ensure!(logs_in(&sync(&master, &KEYS)?));
    first.into_iter().chain([server]).try_for_each(stop)?;
    let mut stored: Vec<Vec<u8>> =
        walk(&site.path(""))?.iter().filter_map(|path| fs::read(path).ok()).collect();
    if let Some(cluster) = &site.cluster {
        stored.push(cluster.record("L")?);
    }
    ensure!(stored.iter().any(|bytes| contains(bytes, "127.0.0.1")), "the link was not searched");
    ensure!(!stored.iter().any(|bytes| contains(bytes, PASSWORD)), "the password is in the clear");

    let (_server, mut client) = site.serve("")?;
    wait_until("the login after a restart", || {
        Ok(master.accept().is_ok_and(|(link, _)| logs_in(&link)))
    })?;
    client.run("REPLICAOF NO ONE")?;
    wait_until("the key to go", || Ok(!site.path("rutile-data/masterauth.key").exists()))
}

/// Follows a real Redis, which a Sentinel then watches.
fn watched(site: &Site, client: &mut Client) -> Result<(Redis, Child, Client)> {
    let master = Redis::start(&["--repl-diskless-sync-delay".into(), "0".into()])?;
    master.connect(0)?.run("SET theirs 1")?;
    let (master_port, port) = (master.addresses()[0].port(), free_port()?);
    client.run(&format!("REPLICAOF 127.0.0.1 {master_port}"))?;
    await_info(client, "master_link_status", "up")?;
    let options =
        format!("port {port}\nbind 127.0.0.1\nsentinel monitor shop 127.0.0.1 {master_port} 1\n");
    site.write("sentinel.conf", options)?;
    let mut command = Command::new(redis::program().context("REDIS_SERVER is not set")?);
    let mut sentinel =
        Child::spawn(command.current_dir(site.path("")).args(["sentinel.conf", "--sentinel"]))?;
    sentinel.wait_for_log("+monitor")?;
    let mut control = Client::connect(([127, 0, 0, 1], port).into())?;
    control.run("SENTINEL DEBUG INFO-PERIOD 200 PUBLISH-PERIOD 200")?;
    sentinel.wait_for_log("+slave")?;
    Ok((master, sentinel, control))
}

fn a_sentinel_cannot_undo_a_cut_over(site: &Site) -> Result<()> {
    let (mut server, mut client) = site.serve("")?;
    let (_master, sentinel, _control) = watched(site, &mut client)?;
    client.pipeline(&["REPLICAOF NO ONE", "SET order:1 paid"].map(words))?;
    // The second attempt shows that the first has had its answer.
    wait_until("two attempts", || Ok(sentinel.log()?.matches("+convert-to-slave").count() >= 2))?;
    server.child.wait_for_log("refusing to follow 127.0.0.1")?;
    // This is the same connection, which a Sentinel's transaction would have closed.
    expect(&mut client, "GET order:1", "\"paid\"")?;
    expect(&mut client, "SET order:2 paid", "OK")
}

fn a_sentinel_promotes_it(site: &Site) -> Result<()> {
    site.write("rutile.conf", "")?;
    let (server, mut client) = site.serve("rutile.conf")?;
    let (_master, mut sentinel, mut control) = watched(site, &mut client)?;
    wait_until("a good replica", || {
        Ok(!control.call(words("SENTINEL FAILOVER shop"))?.is_error())
    })?;
    let switch = sentinel.wait_for_log("+switch-master")?;
    ensure!(switch.ends_with(&server.address.port().to_string()), "{switch}");
    expect(&mut server.connect()?, "INCR theirs", "(integer) 2")
}
