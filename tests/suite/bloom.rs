//! Bloom filters beyond single commands: files, replicas, masters and limits. The replies are in the
//! transcripts, and `migration`, `replicas` and `backups` have filters among their other keys.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

use crate::migration::contents::{self, compare, run_all};
use crate::migration::master::{Master, file_of};
use crate::migration::{await_info, expect, info};
use crate::safety::site::{Site, stop, wait_until};
use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::{Client, Command, words};
use crate::support::redis::{self, Redis};
use crate::support::trial;

type Test = (&'static str, fn(Backend) -> Result<()>);

const TESTS: &[Test] = &[
    ("filters_in_a_recorded_file_answer_and_grow_as_if_made_here", recorded_file),
    ("large_filters_survive_payloads_and_files", large_filters),
    ("large_filters_go_to_redis_modules_and_come_back", large_filters_in_redis),
    ("a_replica_with_other_defaults_gets_the_same_filters", |backend| {
        let replica = Backend::Embedded.start(Time::System, &[])?;
        other_defaults(backend, replica.connect(0)?)
    }),
    ("redis_modules_with_other_defaults_get_the_same_filters", |backend| {
        let replica = Redis::with_modules(&["--propagation-error-behavior", "panic"])?;
        other_defaults(backend, replica.connect(0)?)
    }),
    ("a_follower_passes_a_full_filter_and_stops_at_one_too_large", following),
    ("a_filter_counts_by_the_pages_that_it_stores", eviction),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for &(name, test) in TESTS {
        for &backend in Backend::RUTILE {
            let trial = trial(format!("bloom::{}::{name}", backend.name()), move || test(backend));
            let needs_redis = name.contains("redis_modules");
            trials.push(if needs_redis { redis::modules_required_by(trial) } else { trial });
        }
    }
    trials
}

fn madd(key: &str, items: std::ops::Range<usize>) -> Command {
    let items = items.map(|n| format!("item{n}").into());
    words(&format!("BF.MADD {key}")).into_iter().chain(items).collect()
}

/// Compares the header and every bit of each filter.
fn same(expected: &mut Client, actual: &mut Client) -> Result<()> {
    compare(&contents::read(expected, &[])?, &contents::read(actual, &[])?)
}

/// Redis 8.8 with RedisBloom saved the file after those commands.
fn recorded_file(backend: Backend) -> Result<()> {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/rdb");
    let (site, direct) = (Site::new(backend)?, Backend::Embedded.start(Time::System, &[])?);
    site.write("in.rdb", fs::read(samples.join("redis-8.8.0-bloom.rdb"))?)?;
    site.run("import in.rdb")?;
    let ((server, mut imported), mut direct) = (site.serve("")?, direct.connect(0)?);
    let script = fs::read_to_string(samples.join("bloom-commands.txt"))?;
    run_all(&mut direct, &Vec::from_iter(script.lines().map(words)))?;
    same(&mut direct, &mut imported)?;
    let more = [madd("scaled", 0..3000)];
    ensure!(direct.pipeline(&more)? == imported.pipeline(&more)?, "the answers differ");
    same(&mut direct, &mut imported)?;
    stop(server)?;
    site.run("check").map(drop)
}

/// Filters of several pieces: one that is nearly empty, and one that does not compress.
fn add_large_filters(client: &mut Client) -> Result<()> {
    const DENSE_BYTES: usize = 2_700_000;
    let noise = std::iter::repeat_with(rand::random).take(DENSE_BYTES).collect();
    let commands = [
        words("BF.RESERVE sparse 0.01 15000000"),
        madd("sparse", 0..100),
        words("PEXPIREAT sparse 8000000000000"),
        words("BF.RESERVE dense 0.01 2000000"),
        [words(&format!("BF.LOADCHUNK dense {}", DENSE_BYTES + 1)), vec![noise]].concat(),
    ];
    run_all(client, &commands)
}

/// Returns the bytes of the sparse filter's payload.
fn copy_large_filters(from: &mut Client, to: &mut Client) -> Result<usize> {
    let mut bytes = 0;
    for (key, expiry) in [("dense", 0u64), ("sparse", 8_000_000_000_000)] {
        let payload = from.run(&format!("DUMP {key}"))?.bytes()?.to_vec();
        bytes = payload.len();
        let head = words(&format!("RESTORE {key} {expiry}"));
        run_all(to, &[[head, vec![payload], words("ABSTTL REPLACE")].concat()])?;
    }
    same(from, to).map(|()| bytes)
}

fn large_filters(backend: Backend) -> Result<()> {
    let (source, site) = (Site::new(Backend::Embedded)?, Site::new(backend)?);
    let (_server, mut original) = source.serve("--dbfilename out.rdb")?;
    add_large_filters(&mut original)?;
    original.run("SAVE")?;
    let files = crate::safety::site::walk(&source.path(""))?;
    let file = files.iter().find(|path| path.ends_with("out.rdb")).context("no file")?;
    site.run(&format!("import {}", file.display()))?;
    let (server, mut copy) = site.serve("")?;
    same(&mut original, &mut copy).context("from a file")?;
    let bytes = copy_large_filters(&mut original, &mut copy).context("from payloads")?;
    ensure!(bytes < 1 << 20, "20 MB of zeros take {bytes} bytes");
    let usage = copy.run("MEMORY USAGE sparse")?.integer()?;
    ensure!(usage < 220_000, "800 pages take {usage} bytes");
    stop(server)?;
    site.run("check").map(drop)
}

fn large_filters_in_redis(backend: Backend) -> Result<()> {
    let (mut rutile, redis) = (backend.start(Time::System, &[])?, Redis::with_modules(&[])?);
    let (mut here, mut there) = (rutile.connect(0)?, redis.connect(0)?);
    add_large_filters(&mut here)?;
    copy_large_filters(&mut here, &mut there).context("to Redis")?;
    run_all(&mut there, &[madd("sparse", 100..200), madd("dense", 0..200)])?;
    copy_large_filters(&mut there, &mut here).context("from Redis")?;
    rutile.stop_and_check()
}

fn other_defaults(backend: Backend, mut replica: Client) -> Result<()> {
    let database = backend.start(Time::System, &[])?;
    let mut master = database.connect(0)?;
    replica.run("CONFIG SET bf-error-rate 0.2 bf-initial-size 3 bf-expansion-factor 0")?;
    run_all(&mut master, &[words("BF.RESERVE large 0.01 1000000"), madd("large", 0..2000)])?;
    replica.run(&format!("REPLICAOF 127.0.0.1 {}", database.addresses()[0].port()))?;
    await_info(&mut replica, "master_link_status", "up")?;
    let lines = [
        "BF.ADD added a",
        "BF.RESERVE reserved 0.001 10 EXPANSION 3",
        "BF.INSERT inserted CAPACITY 2 ITEMS a b c",
        "BF.INSERT full CAPACITY 1 NONSCALING ITEMS a b c",
        "BF.LOADCHUNK large 9 12345678",
        "BF.ADD large new",
        "RENAME inserted renamed",
    ];
    run_all(&mut master, &lines.map(words))?;
    run_all(&mut master, &[madd("added", 0..500), madd("reserved", 0..100)])?;
    expect(&mut master, "BF.ADD full d", "(error) ERR non scaling filter is full")?;
    master.transaction(&["DEL renamed", "BF.ADD renamed z", "BF.ADD renamed z"].map(words))?;
    ensure!(master.run("WAIT 1 50000")?.integer()? == 1, "the replica has not caught up");
    same(&mut master, &mut replica)?;
    let logged: u64 = info(&mut replica, "slave_repl_offset")?.parse()?;
    ensure!(logged < 20_000, "{logged} bytes are logged, which is more than the items");
    Ok(())
}

fn following(backend: Backend) -> Result<()> {
    let (database, master) = (backend.start(Time::System, &[])?, Master::start()?);
    let mut client = database.connect(0)?;
    client.run(&format!("REPLICAOF 127.0.0.1 {}", master.port()?))?;
    let (mut link, _) = master.accept()?;
    link.send_snapshot(&file_of(&[])?, 0)?;
    // Redis passes on the inserts that a full filter has refused.
    let full = ["BF.INSERT full CAPACITY 1 NONSCALING ITEMS a b", "BF.ADD full c"];
    link.apply(&[&["SELECT 0"], &full[..]].concat())?;
    expect(&mut client, "BF.MEXISTS full a c", "1) (integer) 1\n2) (integer) 0")?;

    // The second layer would have 24 GB.
    link.apply(&["BF.RESERVE steep 1e-300 4000 EXPANSION 32768"])?;
    let items = Vec::from_iter((0..4010).map(|n| n.to_string())).join(" ");
    link.send(&[&format!("BF.MADD steep {items}")])?;
    wait_until("the follower to stop", || {
        Ok(info(&mut client, "master_link_error")?.contains("outgrow Rutile's limit"))
    })
}

fn eviction(backend: Backend) -> Result<()> {
    let mut database = backend.start(Time::System, &[])?;
    let mut client = database.connect(0)?;
    let size = |client: &mut Client| client.info_in("memory", "used_memory_dataset");
    client.run("BF.RESERVE filter 0.01 1000000000")?;
    let empty = size(&mut client)?;
    ensure!(empty < 200, "an empty filter counts as {empty} bytes");
    run_all(&mut client, &[madd("filter", 0..100)])?;
    let filled = size(&mut client)?;
    ensure!((200_000..210_000).contains(&filled), "800 pages count as {filled} bytes");

    client.run("CONFIG SET max-data-size 100kb")?;
    wait_until("the limit to be obeyed", || Ok(client.call(madd("filter", 0..1))?.is_error()))?;
    expect(&mut client, "BF.ADD filter new", "(error) OOM")?;
    expect(&mut client, "BF.EXISTS filter item0", "(integer) 1")?;
    client.run("CONFIG SET maxmemory-policy allkeys-random")?;
    wait_until("the eviction", || Ok(size(&mut client)? == 0))?;
    database.stop_and_check()
}
