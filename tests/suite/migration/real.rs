//! The whole way in and out, with a real Redis at both ends.

use std::path::Path;
use std::process;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};

use super::contents::{self, LAYOUT, LOCAL, compare, populate, populate_arrays, run_all};
use super::{Place, Running, Test, await_info, expect, info};
use crate::differential::random_commands;
use crate::support::backend::{Backend, Deployment};
use crate::support::child::Child;
use crate::support::client::{Client, Command, words};
use crate::support::redis::Redis;
use crate::support::{seeds, wait_for};

pub const TESTS: &[Test] = &[
    ("redis_is_followed_cut_over_and_given_its_data_back", |backend| {
        seeds(1)?
            .try_for_each(|seed| round_trip(backend, seed).with_context(|| format!("SEED={seed}")))
    }),
    ("payloads_go_to_redis_and_come_back", payloads),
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
    move_all(&mut here, redis.addresses()[0].port(), &mut there).context("back to Redis")
}
