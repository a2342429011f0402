//! Real replicas, under random writes through every front end.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use super::Master;
use crate::differential::{random_commands, random_module_commands};
use crate::migration::contents::{
    self, LOCAL, compare, populate, populate_arrays, populate_newer, run_all,
};
use crate::migration::{await_info, expect, info};
use crate::safety::site::{Site, stop, wait_until};
use crate::support::backend::{Backend, Deployment};
use crate::support::client::{Client, Command, words};
use crate::support::redis::{self, Redis};
use crate::support::{scaled, seeds};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Rutile,
    Redis,
    RedisWithModules,
    /// Redis 7.4 and Valkey, which lack arrays and the newer state of streams.
    Peers,
}

/// Without this a Redis only logs a command of its master's that fails.
const STRICT: [&str; 2] = ["--propagation-error-behavior", "panic"];
const NEWER_WORDS: [&str; 5] = ["xnack", "xcfgset", "xidmprecord", "idmp", "idmpauto"];
/// The fields of XINFO that the peers lack, or compute in another way.
const NEWER_FIELDS: &str =
    "idmp-duration idmp-maxsize pids-tracked iids-tracked iids-added nacked-count lag";

const CHANCE: &str = "redis.call('SET',KEYS[1],redis.call('TIME')[2]..math.random(1000)) \
    redis.call('SADD',KEYS[2],unpack(redis.call('TIME'))) redis.call('SPOP',KEYS[2]) \
    redis.call('SELECT',1) redis.call('RPUSH','chance',redis.call('RANDOMKEY') or '')";
const LIBRARY: &str =
    "#!lua name=shop\nredis.register_function('answer', function() return {} end)";

fn library(answer: usize) -> Command {
    [words("FUNCTION LOAD REPLACE"), vec![LIBRARY.replace("{}", &answer.to_string()).into()]]
        .concat()
}

/// What the differential test's commands lack: short lives, caps, chance, and dependence on the order
/// of two front ends' commits.
fn extras(writer: usize, n: usize) -> Vec<Command> {
    let (life, key) = (1 + n % 20, n % 3);
    let lines = [
        format!("SET brief{key} {n} PX {life}"),
        format!("APPEND brief{key} x"),
        format!("HSET fields{key} f{} {n} kept 1", n % 7),
        format!("HPEXPIRE fields{key} {life} FIELDS 1 f{}", n % 7),
        format!("HINCRBY fields{key} f{} 1", n % 5),
        format!("ZADD feed:{key} {} m{n} {} w{writer}", n % 11, n % 13),
        format!("ZUNIONSTORE feed:all 2 feed:0 feed:{key}"),
        format!("RPUSH order {writer}"),
        format!("APPEND source{writer} {}", n % 10),
        format!("COPY source{} copy{writer}:{} REPLACE", 1 - writer, n % 50),
        format!("LPUSH jobs {writer}:{n}"),
        format!("SET filler{writer}:{n} {}", "v".repeat(2000)),
    ];
    let script = [vec!["EVAL".into(), CHANCE.into()], words("2 time picks")].concat();
    lines.iter().map(|line| words(line)).chain([script]).collect()
}

/// Sends batches of commands, every third as a transaction, and connects again after a kill.
fn write(
    address: SocketAddr,
    (writer, batches): (usize, usize),
    commands: &mut impl Iterator<Item = Command>,
    done: &AtomicUsize,
) -> Result<()> {
    let connect =
        || crate::support::wait_for("the front end", || Ok(Client::connect(address).ok()));
    let mut client = connect()?;
    for _ in 0..batches {
        let n = done.fetch_add(1, SeqCst);
        let batch = [commands.by_ref().take(25).collect(), extras(writer, n)].concat();
        let sent = match n % 3 {
            0 => client.transaction(&batch).map(drop),
            _ => client.pipeline(&batch).map(drop),
        };
        if sent.is_err() {
            client = connect()?;
        }
    }
    Ok(())
}

/// Keys go on expiring and being evicted for a moment, so a difference counts once it has been seen
/// with no write in between.
fn check_equal(master: &Master, replicas: &mut [Client], ignored: &[&str]) -> Result<()> {
    let mut client = master.client()?;
    wait_until("the writes to end", || {
        let before = contents::read(&mut client, ignored);
        master.wait_for(replicas)?;
        let copies = Vec::from_iter(replicas.iter_mut().map(|it| contents::read(it, ignored)));
        let (Ok(before), Ok(after)) = (before, contents::read(&mut client, ignored)) else {
            return Ok(false);
        };
        if before != after {
            return Ok(false);
        }
        copies.into_iter().try_for_each(|copy| compare(&after, &copy?)).map(|()| true)
    })
}

pub fn ends_up_equal(backend: Backend, kind: Kind) -> Result<()> {
    seeds(1)?
        .try_for_each(|seed| one_run(backend, kind, seed).with_context(|| format!("SEED={seed}")))
}

fn one_run(backend: Backend, kind: Kind, seed: u64) -> Result<()> {
    let mut master = Master::start(backend, "")?;
    let site = Site::new(Backend::Embedded)?;
    let own = (kind == Kind::Rutile).then(|| site.start("")).transpose()?;
    let others = match kind {
        Kind::Rutile => Vec::new(),
        Kind::Redis => vec![Redis::start(&STRICT.map(String::from))?],
        Kind::RedisWithModules => vec![Redis::with_modules(&STRICT)?],
        Kind::Peers => {
            let start = |peer| Redis::start_program(peer, &STRICT.map(String::from));
            let mut able = Vec::new();
            for peer in redis::peers().into_iter().map(start) {
                // A Redis before 7.4 has no fields that expire, and is not promised to follow.
                let peer = peer?;
                let knows = !peer.connect(0)?.call(words("HTTL key FIELDS 1 field"))?.is_error();
                able.extend(knows.then_some(peer));
            }
            ensure!(!able.is_empty(), "no peer can follow");
            able
        }
    };
    let replicas = own.iter().map(|it| it.connect()).chain(others.iter().map(|it| it.connect(0)));
    let mut replicas = replicas.collect::<Result<Vec<_>>>()?;
    let newer = NEWER_FIELDS.split(' ').filter(|_| kind == Kind::Peers);
    let ignored = Vec::from_iter(LOCAL.iter().copied().chain(newer).chain(["iids-duplicates"]));

    let is_newer = |command: &Command| {
        let has = |new: &str| command.iter().any(|word| word.eq_ignore_ascii_case(new.as_bytes()));
        command[0].to_ascii_lowercase().starts_with(b"ar") || NEWER_WORDS.into_iter().any(has)
    };
    // The stages flush, since a flush in the middle of one would hide what it had done.
    let is_kept = |command: &Command| {
        let is_flush = command[0].to_ascii_lowercase().starts_with(b"flush");
        !(is_flush || kind == Kind::Peers && is_newer(command))
    };
    let for_modules = usize::from(matches!(kind, Kind::Rutile | Kind::RedisWithModules));
    let source = |seed| -> Result<_> {
        let mut others = random_module_commands(seed)?;
        let mix = move |command| Vec::from_iter(others.by_ref().take(for_modules).chain([command]));
        Ok(random_commands(seed)?.flat_map(mix).filter(is_kept))
    };
    let mut sources = [source(2 * seed)?, source(2 * seed + 1)?];
    let done = AtomicUsize::new(0);
    let mut client = master.client()?;
    run_all(&mut client, &[library(0), words("ZCAP SET feed:* 5")])?;

    for stage in 0..scaled(5, 40) {
        let addresses =
            [master.first().address, master.servers.last().context("no server")?.address];
        let (started, batches) = (done.load(SeqCst), 25);
        thread::scope(|scope| {
            let writers = sources.iter_mut().enumerate().map(|(writer, commands)| {
                let done = &done;
                scope.spawn(move || write(addresses[writer], (writer, batches), commands, done))
            });
            let writers = Vec::from_iter(writers);
            wait_until("some writes", || Ok(done.load(SeqCst) >= started + batches / 2))?;
            match stage % 5 {
                _ if stage == 0 => replicas.iter_mut().try_for_each(|it| master.attach(it))?,
                1 => master.replace_first()?,
                2 => {
                    let lines =
                        ["FLUSHDB", "SWAPDB 0 1", "SWAPDB 1 0", "FUNCTION FLUSH"].map(words);
                    run_all(&mut master.client()?, &[&lines[..], &[library(stage)]].concat())?;
                    // The writers' pushes serve it.
                    master.client()?.call(words("BLMOVE jobs taken RIGHT LEFT 0.2"))?;
                }
                3 => {
                    let mut client = master.client()?;
                    client.run("CONFIG SET maxmemory-policy allkeys-random max-data-size 200kb")?;
                }
                _ => run_all(&mut master.client()?, &["FLUSHALL", "SET flushed 1"].map(words))?,
            }
            writers
                .into_iter()
                .try_for_each(|it| it.join().map_err(|_| anyhow!("a writer panicked"))?)
        })?;
        if stage % 5 == 3 {
            wait_until("an eviction", || {
                master.client()?.run(&format!("APPEND ballast {}", "v".repeat(2000)))?;
                let counts =
                    master.servers.iter().map(|it| it.connect()?.info_in("stats", "evicted_keys"));
                Ok(counts.sum::<Result<u64>>()? > 0)
            })?;
            master.client()?.run("CONFIG SET max-data-size 0")?;
        }
        check_equal(&master, &mut replicas, &ignored).with_context(|| {
            format!(
                "after stage {stage} {:?}",
                Vec::from_iter(others.iter().flat_map(Redis::complaints))
            )
        })?;
    }
    let functions =
        |client: &mut Client| client.run("FUNCTION LIST WITHCODE").map(|it| it.to_string());
    for replica in &mut replicas {
        let code = |listing: String| listing.split("#!lua").nth(1).map(String::from);
        ensure!(
            code(functions(replica)?) == code(functions(&mut master.client()?)?),
            "the functions differ"
        );
    }
    let full_syncs = master.first().connect()?.info_in("stats", "sync_full")?;
    ensure!(full_syncs == 0, "a replica did not go on from its offset after the kill");
    master.servers.drain(..).try_for_each(stop)?;
    master.site.run("check").map(drop)
}

/// An array that is left with only numbers is not packed, and later commands must find it so everywhere.
pub fn packing(backend: Backend) -> Result<()> {
    let (master, site) = (Master::start(backend, "")?, Site::new(Backend::Embedded)?);
    let (mut client, (_server, mut replica)) = (master.client()?, site.serve("")?);
    let before = [r#"JSON.SET doc $ [["x",1],["x",1.5],[1.5]]"#, "JSON.ARRPOP doc $[:2] 0"];
    run_all(&mut client, &before.map(words))?;
    master.attach(&mut replica)?;
    run_all(
        &mut client,
        &["JSON.CLEAR doc $[0][0]", "JSON.NUMINCRBY doc $[1:][0] 0.1"].map(words),
    )?;
    master.wait_for(std::slice::from_mut(&mut replica))?;
    expect(&mut replica, "JSON.GET doc $[*][0]", r#""[0,1.6,1.599609375]""#)
}

/// Such a trim deletes an entry from the middle of a stream, but does not count as XDEL does.
pub fn trimming_past_an_entry(backend: Backend) -> Result<()> {
    let (master, site) = (Master::start(backend, "")?, Site::new(Backend::Embedded)?);
    let (mut client, (_server, mut replica)) = (master.client()?, site.serve("")?);
    master.attach(&mut replica)?;
    let lines = [
        "XADD s 1-1 a 1",
        "XADD s 2-2 a 2",
        "XGROUP CREATE s g 0",
        "XREADGROUP GROUP g c STREAMS s >",
        "XACK s g 2-2",
    ];
    run_all(&mut client, &lines.map(words))?;
    expect(&mut client, "XTRIM s MAXLEN 0 ACKED", "(integer) 1")?;
    check_equal(&master, &mut [replica], &[LOCAL, &["iids-duplicates"]].concat())
}

/// Fails if a write is taken.
fn is_refused_with(client: &mut Client, code: &str) -> Result<bool> {
    let reply = client.call(words("SET early 1"))?;
    ensure!(reply.is_error(), "a write was taken without replicas");
    Ok(reply.to_string().contains(code))
}

/// The steps of `docs/migration.md`, there and back.
pub fn rollback(backend: Backend) -> Result<()> {
    let redis = Redis::start(&["--repl-diskless-sync-delay", "0"].map(String::from))?;
    let (master, mut old) = (Master::start(backend, "")?, redis.connect(0)?);
    let mut client = master.client()?;
    populate(&mut old)?;
    client.run(&format!("REPLICAOF 127.0.0.1 {}", redis.addresses()[0].port()))?;
    await_info(&mut client, "master_link_status", "up")?;
    old.run("CONFIG SET min-replicas-to-write 1000")?;
    wait_until("the offsets to meet", || {
        Ok(info(&mut client, "slave_repl_offset")? == info(&mut old, "master_repl_offset")?)
    })?;
    // A follower's rule holds from the moment of the cut-over.
    client.run("CONFIG SET min-replicas-to-write 1")?;
    wait_until("READONLY", || is_refused_with(&mut client, "READONLY"))?;
    client.run("REPLICAOF NO ONE")?;
    wait_until("NOREPLICAS", || is_refused_with(&mut client, "NOREPLICAS"))?;
    client.run("CONFIG SET min-replicas-to-write 0")?;
    populate_newer(&mut client)?;

    master.attach(&mut old)?;
    populate_arrays(&mut client)?;
    let done = AtomicUsize::new(0);
    let mut commands =
        random_commands(1)?.filter(|it| !it[0].to_ascii_lowercase().starts_with(b"flush"));
    write(master.first().address, (0, 20), &mut commands, &done)?;

    for server in &master.servers {
        server.connect()?.run("CONFIG SET min-replicas-to-write 1000")?;
    }
    expect(&mut client, "SET late 1", "(error) NOREPLICAS")?;
    let ignored = [LOCAL, &["iids-duplicates"]].concat();
    check_equal(&master, std::slice::from_mut(&mut old), &ignored)?;
    run_all(&mut old, &["REPLICAOF NO ONE", "CONFIG SET min-replicas-to-write 0"].map(words))?;
    expect(&mut old, "SET back 1", "OK")
}
