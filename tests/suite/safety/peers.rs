//! Several versions of Redis, and Valkey: their options, users, files and streams of commands.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::site::{Site, stop, wait_until};
use super::{EMBEDDED, Test};
use crate::differential::random_commands;
use crate::migration::contents::{self, LOCAL, compare, populate};
use crate::migration::{await_info, expect, info};
use crate::support::backend::{Backend, Deployment};
use crate::support::client::{Client, words};
use crate::support::redis::{Redis, peers, program};
use crate::support::reply::Reply;
use crate::support::{scaled, seeds};

pub const TESTS: &[Test] = &[
    ("redis_options_and_users_are_taken", EMBEDDED, |_| with_each(options_and_users_are_taken)),
    ("redis_takes_our_data_back", EMBEDDED, |_| with_each(takes_our_data_back)),
    ("redis_is_followed_and_its_files_are_loaded", EMBEDDED, |_| {
        seeds(2)?.try_for_each(|seed| {
            with_each(|site, peer| is_followed_and_loaded(site, peer, seed))
                .with_context(|| format!("SEED={seed}"))
        })
    }),
];

fn with_each(test: impl Fn(&Site, &Path) -> Result<()>) -> Result<()> {
    peers().into_iter().chain(program().map(PathBuf::from)).try_for_each(|peer| {
        test(&Site::new(Backend::Embedded)?, &peer).with_context(|| format!("{peer:?}"))
    })
}

fn start(peer: &Path, options: &str) -> Result<Redis> {
    Redis::start_program(peer, &Vec::from_iter(options.split_whitespace().map(String::from)))
}

fn text(reply: &Reply) -> Result<&str> {
    Ok(str::from_utf8(reply.bytes()?)?)
}

fn options_and_users_are_taken(site: &Site, peer: &Path) -> Result<()> {
    let redis = start(peer, "")?;
    let mut client = redis.connect(0)?;
    let mut lines = String::new();
    for (name, value) in client.run("CONFIG GET *")?.pairs()? {
        // The value of these is not one that a file can give back.
        if !matches!(text(&name)?, "dir" | "unixsocketperm" | "client-output-buffer-limit") {
            lines += &format!("{} \"{}\"\n", text(&name)?, text(&value)?);
        }
    }
    let (commands, categories) = (client.run("COMMAND LIST")?, client.run("ACL CAT")?);
    let mut rules = String::from("ACL SETUSER denied +@all");
    for (sign, names) in [("-@", categories), ("-", commands)] {
        for name in names.items()? {
            rules += &format!(" {sign}{}", text(name)?);
        }
    }
    client.run(&rules)?;
    for user in client.run("ACL LIST")?.items()? {
        lines += &format!("{}\n", text(user)?);
    }
    site.write("peer.conf", lines)?;
    stop(site.start("peer.conf")?)?;
    // conda-forge's Redis comes with its stock file.
    let stock = peer.with_file_name("../etc/redis.conf");
    if stock.exists() {
        stop(site.start(&format!("{} --dir stock --pidfile ''", stock.display()))?)?;
    }
    Ok(())
}

fn takes_our_data_back(site: &Site, peer: &Path) -> Result<()> {
    let (_server, mut client) = site.serve("--dir .")?;
    let lines = [
        "SET string x",
        "RPUSH list a",
        "SADD set a",
        "ZADD zset 1.5 a",
        "HSET hash a 1",
        "XADD log 1-1 a 1",
        "XADD queue 1-1 a 1",
        "XGROUP CREATE queue g 0",
        "XREADGROUP GROUP g c STREAMS queue >",
        "SAVE",
    ];
    lines.iter().try_for_each(|line| client.run(line).map(drop))?;
    let redis =
        start(peer, &format!("--dir {} --sanitize-dump-payload yes", site.path("").display()))?;
    let mut target = redis.connect(0)?;
    expect(&mut target, "DBSIZE", "(integer) 7")?;
    for key in client.run("KEYS *")?.items()? {
        let payload = client.run(&format!("DUMP {}", text(key)?))?.bytes()?.to_vec();
        let restore =
            vec!["RESTORE".into(), key.bytes()?.into(), "0".into(), payload, "REPLACE".into()];
        ensure!(target.call(restore)?.is_status("OK"), "{key}");
    }
    for line in ["ZSCORE zset a", "XRANGE log - +", "XPENDING queue g"] {
        ensure!(target.run(line)? == client.run(line)?, "{line}");
    }
    Ok(())
}

/// Versions lay streams out and describe them in their own ways, so of those only the entries count.
fn comparable(client: &mut Client) -> Result<contents::Contents> {
    let mut all = contents::read(client, LOCAL)?;
    for ((db, key), value) in all.iter_mut().filter(|(_, value)| value[0].is_status("stream")) {
        client.run(&format!("SELECT {db}"))?;
        *value = vec![client.call(vec!["XRANGE".into(), key.clone(), "-".into(), "+".into()])?];
    }
    Ok(all)
}

fn is_followed_and_loaded(site: &Site, peer: &Path, seed: u64) -> Result<()> {
    site.write("theirs/empty", "")?;
    let (folder, preamble) =
        (site.path("theirs"), if seed.is_multiple_of(2) { "no" } else { "yes" });
    let redis = start(
        peer,
        &format!(
            "--dir {} --appendonly yes --aof-use-rdb-preamble {preamble} --repl-diskless-sync-delay 0",
            folder.display()
        ),
    )?;
    let mut master = redis.connect(0)?;
    if master.call(words("HPERSIST k FIELDS 1 f"))?.is_error() {
        // Redis 7.0 is among the peers only for the way back.
        return Ok(());
    }
    populate(&mut master)?;
    master.run("BGREWRITEAOF")?;
    wait_until("the rewrite", || {
        Ok(info(&mut master, "aof_rewrites")? != "0"
            && info(&mut master, "aof_rewrite_in_progress")? == "0")
    })?;
    let (_server, mut client) = site.serve("")?;
    client.run(&format!("REPLICAOF 127.0.0.1 {}", redis.addresses()[0].port()))?;
    await_info(&mut client, "master_link_status", "up")?;

    let keeps_expiry = [
        "HSET purse eur 1",
        "HEXPIRE purse 9000 FIELDS 1 eur",
        "HINCRBYFLOAT purse eur 0.5",
        "HINCRBY purse eur2 1",
    ];
    master.pipeline(&keeps_expiry.map(words))?;
    let random = random_commands(seed)?
        .filter(|command| !command[0].to_ascii_lowercase().starts_with(b"flush"));
    for batch in Vec::from_iter(random.take(scaled(6_000, 60_000))).chunks(100) {
        master.pipeline(batch)?;
    }
    master.run("SET last write")?;
    wait_until("it to catch up", || {
        ensure!(
            info(&mut client, "master_link_stopped")? == "0",
            "{}",
            info(&mut client, "master_link_error")?
        );
        Ok(master.run("WAIT 1 200")?.integer()? == 1)
    })?;
    client.run("REPLICAOF NO ONE")?;
    let expected = comparable(&mut master)?;
    compare(&expected, &comparable(&mut client)?).context("after following")?;

    drop(redis);
    let (_server, mut client) = site.serve("--dir theirs --appendonly yes")?;
    compare(&expected, &comparable(&mut client)?).context("after loading its append-only files")
}
