//! The whole way in and out, with a real Redis at both ends.

use std::path::Path;
use std::process;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};

use super::contents::{
    self, LAYOUT, LOCAL, compare, populate, populate_arrays, populate_newer, run_all,
};
use super::{Place, Running, Test, await_info, expect, info};
use crate::differential::{self, random_commands};
use crate::support::backend::{Backend, Deployment};
use crate::support::child::Child;
use crate::support::client::{Client, Command, words};
use crate::support::redis::{self, Redis};
use crate::support::{scaled, seeds, wait_for};

pub const TESTS: &[Test] = &[
    ("redis_is_followed_cut_over_and_given_its_data_back", |backend| {
        seeds(1)?
            .try_for_each(|seed| round_trip(backend, seed).with_context(|| format!("SEED={seed}")))
    }),
    ("payloads_go_to_redis_and_come_back", payloads),
    ("redis_is_followed_under_each_newer_write", newer_writes),
];

const LIBRARY: &str =
    "#!lua name=shop\nredis.register_function('answer', function() return 42 end)";
/// Between two disturbances.
const BATCHES_PER_STAGE: usize = 40;

fn redis(options: &[&str]) -> Result<Redis> {
    Redis::start(&Vec::from_iter(options.iter().map(|option| option.to_string())))
}

fn login(redis: &Redis) -> Result<Client> {
    let mut client = redis.connect(0)?;
    client.run("AUTH sesame").map(|_| client)
}

#[derive(Default)]
struct Load {
    batches: AtomicUsize,
    /// How far the writer may get, so that the backlog does not depend on the machine's speed.
    allowed: AtomicUsize,
    /// Not before both replicas have their snapshots, so that they miss the same.
    has_streams: AtomicBool,
    stop: AtomicBool,
}

/// Sends batches of random commands, every third as a transaction.
fn write_randomly(mut client: Client, seed: u64, load: &Load) -> Result<()> {
    let Load { batches, allowed, has_streams, stop } = load;
    let mut commands = random_commands(seed)?.filter(|command: &Command| {
        let name = command[0].to_ascii_lowercase();
        // A flush would leave little to compare.
        !name.starts_with(b"flush")
            && (!name.starts_with(b"x") || has_streams.load(Ordering::SeqCst))
    });
    while !stop.load(Ordering::SeqCst) {
        thread::sleep(std::time::Duration::from_millis(10));
        if batches.load(Ordering::SeqCst) >= allowed.load(Ordering::SeqCst) {
            continue;
        }
        let mut batch: Vec<_> = commands.by_ref().take(20).collect();
        // Applied twice or not at all, these would show.
        batch.extend(["INCR batches", "RPUSH batch-log x"].map(words));
        match batches.fetch_add(1, Ordering::SeqCst) % 3 {
            0 => drop(client.transaction(&batch)?),
            _ => drop(client.pipeline(&batch)?),
        }
    }
    Ok(())
}

fn round_trip(backend: Backend, seed: u64) -> Result<()> {
    // With both stores, one seed covers both kinds of full sync.
    let diskless = if seed.is_multiple_of(2) == (backend == Backend::Tikv) { "yes" } else { "no" };
    let source = redis(&[
        "--requirepass",
        "sesame",
        "--repl-backlog-size",
        "256mb",
        "--repl-diskless-sync",
        diskless,
        "--repl-diskless-sync-delay",
        "0",
    ])?;
    let (mut master, place) = (login(&source)?, Place::new(backend)?);
    populate(&mut master)?;
    populate_newer(&mut master)?;
    populate_arrays(&mut master)?;
    run_all(&mut master, &[vec!["FUNCTION".into(), "LOAD".into(), LIBRARY.into()]])?;

    let port = source.addresses()[0].port().to_string();
    let witness = redis(&["--masterauth", "sesame", "--replicaof", "127.0.0.1", &port])?;
    await_info(&mut witness.connect(0)?, "master_link_status", "up")?;

    let load = Load::default();
    let running = thread::scope(|scope| {
        let writer = scope.spawn(|| write_randomly(login(&source)?, seed, &load));
        let running = follow_through_trouble(&place, &source, &load);
        load.stop.store(true, Ordering::SeqCst);
        writer.join().map_err(|_| anyhow!("the writer panicked"))?.and(running)
    })?;
    let mut client = running.last()?;
    master.run("SET last write")?;
    let acknowledged = master.run("WAIT 2 50000")?.integer()? == 2;
    ensure!(acknowledged, "it has not caught up: {}", info(&mut client, "master_link_error")?);
    ensure!(info(&mut master, "sync_full")? == "2", "it did not go on from its offset");
    expect(&mut client, "SET mine 1", "(error) READONLY")?;
    client.run("REPLICAOF NO ONE")?;
    // Redis keeps some changes to consumer groups from its replicas, so for streams one of those is
    // the reference.
    let mut expected = contents::read(&mut master, LOCAL)?;
    let replicated = contents::read(&mut witness.connect(0)?, LOCAL)?.into_iter();
    expected.extend(replicated.filter(|(_, value)| value[0].is_status("stream")));
    compare(&expected, &contents::read(&mut client, LOCAL)?)?;
    await_info(&mut master, "connected_slaves", "1")?;

    running.first()?.run("SET mine 1")?;
    client.run("ZCAP SET feed:* 10")?;
    let expected = contents::read(&mut client, LAYOUT)?;
    fetch_with_redis_cli(&running, &place.file("copy.rdb"))?;
    let folder = place.folder.path().to_str().context("not UTF-8")?;
    let target =
        redis(&["--dir", folder, "--dbfilename", "copy.rdb", "--sanitize-dump-payload", "yes"])?;
    compare(&expected, &contents::read(&mut target.connect(0)?, LAYOUT)?)
        .context("in Redis again")?;
    expect(&mut target.connect(0)?, "FCALL answer 0", "(integer) 42")?;

    let other =
        Place::new(if backend == Backend::Tikv { Backend::Embedded } else { Backend::Tikv })?;
    other.import(&place.file("copy.rdb"), false)?;
    let moved = other.serve(&[])?;
    compare(&expected, &contents::read(&mut moved.last()?, LAYOUT)?)
        .context("on the other store")?;
    ensure!(moved.last()?.run("ZCAP LIST")? == client.run("ZCAP LIST")?, "the rules differ");
    expect(&mut moved.last()?, "FCALL answer 0", "(integer) 42")
}

/// Starts to follow, then has the connection cut, and then restarts, all under writes.
fn follow_through_trouble(place: &Place, source: &Redis, load: &Load) -> Result<Running> {
    let batches = &load.batches;
    let settle = |running: &Running| {
        await_info(&mut running.last()?, "master_link_status", "up")?;
        load.has_streams.store(true, Ordering::SeqCst);
        let goal = batches.load(Ordering::SeqCst) + BATCHES_PER_STAGE;
        // The rest overlaps with the next disturbance.
        load.allowed.store(goal + BATCHES_PER_STAGE, Ordering::SeqCst);
        wait_for("more writes", || Ok((batches.load(Ordering::SeqCst) >= goal).then_some(())))?;
        let error = info(&mut running.last()?, "master_link_error")?;
        ensure!(error.is_empty(), "{error}");
        Ok(())
    };
    let (running, mut master) = (place.serve(&[])?, login(source)?);
    let follow = format!("REPLICAOF 127.0.0.1 {} REPLACE", source.addresses()[0].port());
    let setup = ["SET replaced 1", "CONFIG SET masterauth sesame", &follow];
    load.allowed.store(2 * BATCHES_PER_STAGE, Ordering::SeqCst);
    run_all(&mut running.last()?, &setup.map(words))?;
    settle(&running)?;
    master.run("CLIENT KILL TYPE replica")?;
    await_info(&mut master, "sync_partial_ok", "2")?;
    settle(&running)?;
    drop(running);
    let running = place.serve(&[])?;
    settle(&running).map(|()| running)
}

/// Whether a command is one of those that Redis 7.4 lacks, or has one of its newer options.
fn is_newer(command: &Command) -> bool {
    const WORDS: &str = "msetex delex increx ifeq ifne ifdeq ifdne hsetex hgetex hgetdel diff diff1 \
        andor one aggregate xdelex xackdel xnack xcfgset idmp idmpauto keepref delref acked claim";
    command.iter().any(|word| WORDS.split(' ').any(|new| word.eq_ignore_ascii_case(new.as_bytes())))
}

/// Follows `source` from a snapshot that it takes in the middle of `commands`, and compares with
/// `witness`, a replica of its own kind. Masters keep some changes to consumer groups to themselves.
pub fn follow_beside(
    backend: Backend,
    (source, witness): (&Redis, &Redis),
    commands: &[Command],
    ignored: &[&str],
) -> Result<()> {
    let (mut master, place) = (source.connect(0)?, Place::new(backend)?);
    let running = place.serve(&[])?;
    let (before, after) = commands.split_at(commands.len() / 3);
    before.chunks(100).try_for_each(|batch| master.pipeline(batch).map(drop))?;
    let mut replicas = [witness.connect(0)?, running.last()?];
    for replica in &mut replicas {
        replica.run(&format!("REPLICAOF 127.0.0.1 {}", source.addresses()[0].port()))?;
        await_info(replica, "master_link_status", "up")?;
    }
    let [mut witness, mut client] = replicas;
    // Flushes and deletions would hide a difference that is not looked for in time.
    for stage in after.chunks(after.len().div_ceil(8)) {
        stage.chunks(100).try_for_each(|batch| master.pipeline(batch).map(drop))?;
        master.run("INCR stages")?;
        let acknowledged = master.run("WAIT 2 50000")?.integer()? == 2;
        ensure!(acknowledged, "it has not caught up: {}", info(&mut client, "master_link_error")?);
        compare(&contents::read(&mut witness, ignored)?, &contents::read(&mut client, ignored)?)?;
    }
    Ok(())
}

pub const QUICK_SYNC: [&str; 2] = ["--repl-diskless-sync-delay", "0"];

/// Most of the usual commands are left out here, so that the newer ones meet each other.
fn newer_writes(backend: Backend) -> Result<()> {
    seeds(1)?.try_for_each(|seed| {
        let is_kept = |(index, command): &(usize, Command)| {
            is_newer(command) || command[0][..1].eq_ignore_ascii_case(b"x") || index % 8 == 0
        };
        let commands = random_commands(seed)?.enumerate().filter(is_kept).map(|(_, it)| it);
        let commands = Vec::from_iter(commands.take(scaled(6_000, 60_000)));
        let servers = (&redis(&QUICK_SYNC)?, &redis(&[])?);
        let ignored = ["radix-tree-nodes", "seen-time", "active-time"];
        follow_beside(backend, servers, &commands, &ignored).with_context(|| format!("SEED={seed}"))
    })
}

pub fn valkey(backend: Backend) -> Result<()> {
    let program = redis::valkey().context("no Valkey is among the peers")?;
    let start = || Redis::start_program(&program, &QUICK_SYNC.map(String::from));
    // Valkey's XINFO lacks the newer fields, and it counts what a group has read in its own way.
    let lacking = "idmp-duration idmp-maxsize pids-tracked iids-tracked iids-added iids-duplicates \
        nacked-count entries-read lag";
    let ignored = Vec::from_iter(lacking.split(' ').chain(LOCAL.iter().copied()));
    seeds(1)?.try_for_each(|seed| {
        let own = differential::valkey::random_commands(seed)?;
        let mut shared = random_commands(seed)?;
        let commands = own.flat_map(|own| Vec::from_iter(shared.by_ref().take(5).chain([own])));
        let commands = Vec::from_iter(commands.take(scaled(6_000, 60_000)));
        follow_beside(backend, (&start()?, &start()?), &commands, &ignored)
            .with_context(|| format!("SEED={seed}"))
    })
}

fn fetch_with_redis_cli(running: &Running, file: &Path) -> Result<()> {
    let program = Path::new(&env::var("REDIS_SERVER")?).with_file_name("redis-cli");
    let port = running.0[0].address().port().to_string();
    let mut cli =
        Child::spawn(process::Command::new(program).args(["-p", &port, "--rdb"]).arg(file))?;
    ensure!(cli.wait_for_exit()?.success(), "{}", cli.log()?);
    Ok(())
}

fn payloads(backend: Backend) -> Result<()> {
    let (redis, place) = (redis(&["--sanitize-dump-payload", "yes"])?, Place::new(backend)?);
    let running = place.serve(&[])?;
    let (mut there, mut here) = (redis.connect(0)?, running.last()?);
    populate(&mut there)?;
    populate_newer(&mut there)?;
    populate_arrays(&mut there)?;
    let original = contents::read(&mut there, LAYOUT)?;
    let move_all = |from: &mut Client, port: u16, to: &mut Client| {
        let mut command = words(&format!("MIGRATE 127.0.0.1 {port}  2 60000 KEYS"));
        command.extend(original.keys().map(|(_, key)| key.clone()));
        run_all(from, &[words("SELECT 2"), command])?;
        expect(from, "DBSIZE", "(integer) 0")?;
        let mut moved = contents::read(to, LAYOUT)?;
        // MIGRATE sends the time that is left, so each move adds a little.
        for (value, original) in moved.values_mut().zip(original.values()) {
            ensure!(
                value[1].integer()?.abs_diff(original[1].integer()?) < 120_000,
                "an expiry differs"
            );
            value[1] = original[1].clone();
        }
        compare(&original, &moved)
    };
    move_all(&mut there, running.0[0].address().port(), &mut here).context("from Redis")?;
    // Redis and Rutile must make the same name of a message's contents, and keep the same order.
    let resend = "XADD orders IDMPAUTO ann * b 2 a 1";
    here.run("SELECT 2")?;
    expect(&mut here, "COPY orders orders DB 3", "(integer) 1")?;
    here.run("SELECT 3")?;
    expect(&mut here, resend, "\"9000000000000-2\"")?;
    here.run("FLUSHDB")?;
    move_all(&mut here, redis.addresses()[0].port(), &mut there).context("back to Redis")?;
    there.run("SELECT 2")?;
    let claimed = there.run("XREADGROUP GROUP busy cat COUNT 1 CLAIM 0 STREAMS stream100 >")?;
    ensure!(claimed.to_string().contains("\"3-9\""), "{claimed}");
    Ok(())
}
