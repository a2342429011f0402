//! `kill -9` under load loses nothing acknowledged and tears no transaction.
//!
//! That holds in every `appendfsync` mode, as in Redis: the modes differ in what a loss of power
//! may take, which killing a process cannot show.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::Trial;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::process::Signal;
use rutiledb::Config;
use tempfile::TempDir;

use crate::differential::{random_commands, random_module_commands};
use crate::process::ledger::Ledger;
use crate::process::{self, Rutile};
use crate::support::child::Child;
use crate::support::client::{Client, words};
use crate::support::tikv::Cluster;
use crate::support::{scaled, seeds, trial};

/// So that kills land in flushes and compactions too.
const TINY_MEMTABLE: &[&str] = &["--memtable-size", "64kb"];

pub fn trials() -> Vec<Trial> {
    let cases: [(&str, &[&str], usize); 5] = [
        ("appendfsync_always", &["--appendfsync", "always"], scaled(3, 10)),
        ("appendfsync_everysec", &["--appendfsync", "everysec"], scaled(3, 10)),
        ("appendfsync_no", &["--appendfsync", "no"], scaled(3, 10)),
        ("commit_thread", &["--commit-thread", "yes", "--memtable-size", "64kb"], scaled(4, 40)),
        ("tiny_memtable", TINY_MEMTABLE, scaled(8, 200)),
    ];
    let test = |(name, options, kills)| {
        trial(format!("durability::kill_9::{name}"), move || survives(options, kills))
    };
    let others = [
        trial("durability::kill_9::tikv", || survives(&Cluster::any()?.options(), scaled(3, 20))),
        trial("durability::kill_9::during_an_import", an_import_is_whole_or_nothing),
    ];
    cases.map(test).into_iter().chain(others).collect()
}

fn survives(options: &[&str], kills: usize) -> Result<()> {
    let (mut folder, mut ledger) = (TempDir::new()?, Ledger::default());
    let seed = seeds(1)?.start;
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut server = Rutile::start(folder.path(), options)?;
    for round in 1..=kills {
        let (commits, delay) =
            (rng.random_range(1..30), Duration::from_micros(rng.random_range(0..50_000)));
        let (noisy, noise_seed) = (server.connect()?, rng.random());
        thread::scope(|scope| {
            let noise = scope.spawn(|| make_noise(noisy, noise_seed));
            let written = ledger.write_until(&server, commits, || {
                thread::sleep(delay);
                server.child.signal(Signal::KILL)
            });
            written.and(noise.join().map_err(|_| anyhow!("a client panicked"))?)
        })?;
        server.child.wait_for_exit()?;
        if rng.random_bool(0.3) {
            let _killed_as_it_recovers = process::spawn(folder.path(), options)?;
            thread::sleep(delay);
        }
        let context = || format!("SEED={seed}, after kill {round}");
        process::check(folder.path(), options).with_context(context)?;
        server = Rutile::start(folder.path(), options)?;
        ledger.verify(&server, 1).with_context(context)?;
        // Each round reads all that has been written, so the cost would grow with the square.
        if round % 50 == 0 && !options.contains(&"--pd") {
            drop(server);
            (folder, ledger) = (TempDir::new()?, Ledger::default());
            server = Rutile::start(folder.path(), options)?;
        }
    }
    Ok(())
}

/// Changes keys of all types in another database, and keeps the sweeper and the trimmer at work,
/// until the server goes.
fn make_noise(mut client: Client, seed: u64) -> Result<()> {
    let stays_in_its_database = |command: &Vec<Vec<u8>>| {
        let name = command[0].to_ascii_lowercase();
        !matches!(&name[..], b"select" | b"swapdb" | b"flushall" | b"move")
            && !command.iter().any(|word| word.eq_ignore_ascii_case(b"db"))
    };
    let random = random_commands(seed)?.zip(random_module_commands(seed)?);
    let mut random = random.flat_map(<[_; 2]>::from).filter(stays_in_its_database);
    let members: String = (0..300).map(|n| format!(" {n} member:{n}")).collect();
    let mut batch = ["SELECT 9", "CONFIG SET zset-auto-del-threshold 100"].map(words).to_vec();
    for n in 0.. {
        let chores = [
            format!("ZADD trimmed:{}{members}", n % 20),
            "ZSETAUTODEL 0 0".into(),
            format!("HSET expiring:{n}{members}"),
            format!("PEXPIRE expiring:{n} {}", n % 50),
        ];
        batch.extend(chores.iter().map(|line| words(line)).chain(random.by_ref().take(30)));
        if client.pipeline(&std::mem::take(&mut batch)).is_err() {
            break;
        }
    }
    Ok(())
}

fn an_import_is_whole_or_nothing() -> Result<()> {
    // Enough for several of an import's transactions.
    const KEYS: i64 = 400;
    let (source, mut rng) = (TempDir::new()?, SmallRng::seed_from_u64(seeds(1)?.start));
    let members: String = (0..60).map(|n| format!(" {n:01000}")).collect();
    let server = Rutile::start(source.path(), &[])?;
    let fill =
        |n| words(&format!("{} key:{n}{members}", ["RPUSH", "SADD", "HSET"][n as usize % 3]));
    server.connect()?.pipeline(&Vec::from_iter((0..KEYS).map(fill)))?;
    drop(server);
    let file = source.path().join("all.rdb");
    let config = Config::from_args([Path::new("--dir"), source.path()])?;
    rutiledb::export(&config, &file, &AtomicBool::new(false))?;

    let (mut whole_time, mut interrupted) = (None::<Duration>, 0);
    for round in 0..=scaled(3, 30) + 10 {
        let folder = TempDir::new()?;
        Rutile::start(folder.path(), &["--memtable-size", "1mb"])?
            .connect()?
            .run("SET old data")?;
        let (mut command, started) = (Command::new(env!("CARGO_BIN_EXE_rutile")), Instant::now());
        let mut import = Child::spawn(
            command.arg("import").arg(&file).args(["--replace", "--dir"]).arg(folder.path()),
        )?;
        match whole_time {
            Some(time) => thread::sleep(time.mul_f64(rng.random_range(0.0..1.0))),
            None => ensure!(import.wait_for_exit()?.success(), "{}", import.log()?),
        }
        let was_left_alone = whole_time.is_none();
        whole_time.get_or_insert(started.elapsed());
        drop(import);
        process::check(folder.path(), &[])?;
        let server = Rutile::start(folder.path(), &[])?;
        let mut client = server.connect()?;
        let found = (client.run("EXISTS old")?.integer()?, client.run("DBSIZE")?.integer()?);
        ensure!(
            found == (0, KEYS) || (found == (1, 1) && !was_left_alone),
            "the old key and all keys: {found:?}"
        );
        interrupted += found.0;
        match round >= scaled(3, 30) {
            true if interrupted > 0 => break,
            // The first import may have been slow.
            true => whole_time = whole_time.map(|time| time / 2),
            false => {}
        }
    }
    ensure!(interrupted > 0, "every import had finished before its kill");
    Ok(())
}
