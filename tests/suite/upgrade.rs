//! Data stored by an earlier release opens, whole.
//!
//! `tests/formats/N` has the commands that made a database in format `N`, its data folder, and its
//! records as they were in the simulator. Each must read as a new database given the same commands does.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use libtest_mimic::Trial;
use rutile_tikv::Mutation;
use rutiledb::{Clock, Config, Server};
use tempfile::TempDir;

use crate::migration::contents::{self, Contents, compare, run_all};
use crate::support::backend::{MANUAL_CLOCK_START_MS, check};
use crate::support::client::{Client, encode, words};
use crate::support::reply::Reply;
use crate::support::tikv::Cluster;
use crate::support::{PATIENCE, is_recording, trial, wait_for, with_workers};

const FOLDER: &str = "folder.tar.gz";
const DUMP: &str = "tikv.resp";
/// Each type, with the first format that has it.
const TYPES: [(&str, &str); 9] = [
    ("string", "1"),
    ("list", "1"),
    ("set", "1"),
    ("zset", "1"),
    ("hash", "1"),
    ("stream", "1"),
    ("array", "2"),
    ("ReJSON-RL", "2"),
    ("MBbloom--", "2"),
];
/// What is stored beside the keys.
const QUESTIONS: &[&str] = &[
    "ZCAP LIST",
    "CONFIG GET zset-auto-del-threshold notify-keyspace-events",
    "ACL GETUSER reports",
    "ACL GETUSER given",
    "EVALSHA 622cc2ee8bca91f0fb5cc31e8915cc0c95a54a1e 0",
    "FUNCTION LIST WITHCODE",
    "FCALL_RO answer 0",
    "INFO zset keyspace",
];

pub fn trials() -> Vec<Trial> {
    let on_both = |format| {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{format}"));
        let copy = fixture.clone();
        [
            trial(format!("upgrade::embedded::format_{format}"), move || embedded(&copy)),
            trial(format!("upgrade::tikv::format_{format}"), move || on_tikv(&fixture)),
        ]
    };
    (1..=rutile_data::FORMAT_VERSION).flat_map(on_both).collect()
}

/// Recording never replaces a file, since a release has written it.
fn is_to_be_recorded(file: &Path) -> bool {
    is_recording() && !file.exists()
}

fn embedded(fixture: &Path) -> Result<()> {
    let (file, folder) = (fixture.join(FOLDER), TempDir::new()?);
    let tar = |flags: &[&str], folder: &Path, rest: &[&str]| {
        let status =
            Command::new("tar").args(flags).arg(&file).arg("-C").arg(folder).args(rest).status()?;
        ensure!(status.success(), "tar ended with {status}");
        Ok(())
    };
    if is_to_be_recorded(&file) {
        let new = TempDir::new()?;
        drop(fill(fixture, &in_folder(&new)?)?);
        check(Config::from_args(in_folder(&new)?)?)?;
        tar(&["--owner=0", "--group=0", "--numeric-owner", "-czf"], new.path(), &["."])?;
    }
    tar(&["-xzf"], folder.path(), &[])?;
    let (config, stop) = (Config::from_args(in_folder(&folder)?)?, AtomicBool::new(false));
    let exported = TempDir::new()?;
    rutiledb::check(&config, &stop)?;
    rutiledb::export(&config, &exported.path().join("dump.rdb"), &stop)?;
    // The tools have changed no file.
    let unpacked = TempDir::new()?;
    tar(&["-xzf"], unpacked.path(), &[])?;
    ensure!(
        Command::new("diff").arg("-r").args([folder.path(), unpacked.path()]).status()?.success()
    );
    opens_whole(fixture, &in_folder(&folder)?)
}

fn on_tikv(fixture: &Path) -> Result<()> {
    let (file, runtime): (PathBuf, _) = (fixture.join(DUMP), tokio::runtime::Runtime::new()?);
    let start = || {
        let mut cluster = Cluster::simulated(Default::default())?;
        cluster.namespace = "fixture".into();
        let config = rutile_tikv::Config::new([&cluster.pd]);
        let client =
            runtime.block_on(rutile_tikv::Client::connect(&config, Instant::now() + PATIENCE))?;
        anyhow::Ok((cluster, client))
    };
    let deadline = || Instant::now() + PATIENCE;
    if is_to_be_recorded(&file) {
        let (cluster, client) = start()?;
        drop(fill(fixture, &cluster.options())?);
        let snapshot = client.snapshot(runtime.block_on(client.timestamp(deadline()))?);
        let everything = Bytes::from_static(b"\0")..Bytes::from_static(b"\xff");
        let records = runtime.block_on(snapshot.scan(everything, 1 << 20, deadline()))?;
        fs::write(
            &file,
            encode(&[records
                .into_iter()
                .flat_map(|(key, value)| [key.to_vec(), value.to_vec()])
                .collect()]),
        )?;
    }
    let (cluster, client) = start()?;
    let put = |(key, value): (Reply, Reply)| {
        Ok(Mutation::Put(key.bytes()?.to_vec().into(), value.bytes()?.to_vec().into()))
    };
    let records = Reply::read(&mut &fs::read(&file)?[..])?
        .pairs()?
        .into_iter()
        .map(put)
        .collect::<Result<_>>()?;
    runtime.block_on(client.commit(
        runtime.block_on(client.timestamp(deadline()))?,
        records,
        deadline(),
    ))?;
    if !fixture.ends_with(rutile_data::FORMAT_VERSION.to_string()) {
        tools_leave_it_alone(&cluster.options())?;
    }
    opens_whole(fixture, &cluster.options())
}

fn in_folder(folder: &TempDir) -> Result<[&str; 4]> {
    Ok(["--memtable-size", "64kb", "--dir", folder.path().to_str().context("not UTF-8")?])
}

fn serve(options: &[&str]) -> Result<Server> {
    // The commands change this user, which a start undoes unless it remembers the option.
    let common = ["--port", "0", "--user", "given on >first ~* +@read"];
    let config = Config::from_args(with_workers(&[&common, options].concat()))?;
    Server::start(config, Clock::manual(MANUAL_CLOCK_START_MS))
}

fn fill(fixture: &Path, options: &[&str]) -> Result<Server> {
    let unescape = |word: &str| word.replace(r"\x20", " ").replace(r"\x0a", "\n").into_bytes();
    let text = fs::read_to_string(fixture.join("commands.txt"))?;
    let commands: Vec<_> =
        text.lines().map(|line| line.split(' ').map(unescape).collect()).collect();
    let server = serve(options)?;
    let mut client = Client::connect(server.address())?;
    // The last three leave work for the sweeper, so the server stops soon after them.
    let (first, last) = commands.split_at(commands.len() - 3);
    run_all(&mut client, first)?;
    wait_for("the pass to end", || {
        Ok(client.run("INFO zset")?.bytes()?.windows(7).any(|it| it == b"NO_TASK").then_some(()))
    })?;
    run_all(&mut client, last).map(|()| server)
}

fn read(server: &Server) -> Result<Contents> {
    let mut client = Client::connect(server.address())?;
    let mut all = contents::read(&mut client, &[])?;
    for ((db, key), replies) in &mut all {
        client.run(&format!("SELECT {db}"))?;
        replies.push(client.call(vec!["OBJECT".into(), "ENCODING".into(), key.clone()])?);
    }
    client.run("SELECT 0")?;
    for question in QUESTIONS {
        all.insert((usize::MAX, question.as_bytes().into()), vec![client.run(question)?]);
    }
    Ok(all)
}

/// The export would succeed if the check had migrated the data, and so would the second check.
fn tools_leave_it_alone(options: &[&str]) -> Result<()> {
    let (config, folder) = (Config::from_args(options)?, TempDir::new()?);
    let (file, stop) = (folder.path().join("dump.rdb"), AtomicBool::new(false));
    let check = || rutiledb::check(&config, &stop);
    for outcome in [check(), rutiledb::export(&config, &file, &stop), check()] {
        let said = outcome.unwrap_or_else(|error| format!("{error:#}"));
        ensure!(said.contains("Start this release's server on it"), "a tool said: {said}");
    }
    Ok(())
}

/// Deletes a key, and returns what it had counted towards `max-data-size`.
fn size_of_deleted(server: &Server, key: &str) -> Result<u64> {
    let mut client = Client::connect(server.address())?;
    let before = client.info_in("memory", "used_memory_dataset")?;
    ensure!(client.run(&format!("DEL {key}"))?.integer()? == 1, "there is no {key}");
    Ok(before - client.info_in("memory", "used_memory_dataset")?)
}

fn opens_whole(fixture: &Path, options: &[&str]) -> Result<()> {
    let new_folder = TempDir::new()?;
    let (new, old) = (fill(fixture, &in_folder(&new_folder)?)?, serve(options)?);
    let contents = read(&old)?;
    compare(&read(&new)?, &contents)?;
    for (kind, _) in TYPES.iter().filter(|(_, since)| fixture >= fixture.with_file_name(since)) {
        ensure!(contents.values().any(|it| it[0].is_status(kind)), "no key has the type {kind}");
    }
    // It can be written to as well.
    let changes = [
        "LTRIM deep-list 5 90",
        "ZPOPMIN large-zset 99",
        "HSET large-hash a b",
        "SADD large-set c",
        "XADD large-stream * d e",
        "ZADD feed:1 0 z",
        "APPEND chunked f",
        "RPOP buffered-list 5",
        "ARSET large-array 7 g",
        "JSON.SET large-json $ {} NX",
        "JSON.SET large-json $.h 1",
        "BF.ADD large-bloom i",
    ];
    for server in [&new, &old] {
        run_all(&mut Client::connect(server.address())?, &changes.map(words))?;
    }
    compare(&read(&new)?, &read(&old)?)?;
    for key in ["large-list", "deep-list", "large-stream"] {
        let (expected, found) = (size_of_deleted(&new, key)?, size_of_deleted(&old, key)?);
        // A removed range is taken to be of average size, so the new database's figure is not exact.
        ensure!(found.abs_diff(expected) <= expected / 10, "{key} counts {found}, not {expected}");
    }
    drop(old);
    check(Config::from_args(options)?)
}
