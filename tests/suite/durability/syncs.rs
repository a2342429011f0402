//! A kill keeps the operating system's cache, so it cannot show what a power cut would take. The
//! system calls do: nothing about a write may reach a socket until the log that holds it is synced.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::process::Rutile;
use crate::support::child::Child;
use crate::support::client::words;
use crate::support::{in_parallel, trial, wait_for, with_workers};

const WRITERS: usize = 4;
const WRITES: usize = 40;
/// Starts each value, and is followed by four digits.
const MARK: &str = "token";

pub fn trials() -> Vec<Trial> {
    let has_strace = Command::new("strace").arg("-V").output().is_ok();
    let tests = [
        trial("durability::replies_follow_the_sync", || {
            for thread in ["no", "yes"] {
                let early = sent_early(&["--commit-thread", thread])?;
                ensure!(early.is_empty(), "these were sent before they were synced: {early:?}");
            }
            Ok(())
        }),
        trial("durability::replies_without_a_sync_are_noticed", || {
            ensure!(
                !sent_early(&["--appendfsync", "no"])?.is_empty(),
                "the trace shows syncs that never were"
            );
            Ok(())
        }),
    ];
    tests.map(|test| test.with_kind("needs strace").with_ignored_flag(!has_strace)).into()
}

/// Values leave in replies to their writers, to readers, to a blocked client and to a subscriber.
fn sent_early(options: &[&str]) -> Result<HashSet<String>> {
    let (folder, mut strace) = (TempDir::new()?, Command::new("strace"));
    let log = folder.path().join("calls");
    // With -D the server is our child, so that it is what gets killed.
    strace
        .args([
            "-D",
            "-f",
            "-y",
            "-s",
            "1000000",
            "-e",
            "trace=write,pwrite64,writev,sendto,fsync,fdatasync",
            "-o",
        ])
        .arg(&log);
    strace.args([env!("CARGO_BIN_EXE_rutile"), "--port", "0", "--dir"]);
    let mut server =
        Rutile::of(Child::spawn(strace.arg(folder.path()).args(with_workers(options)))?)?;
    let mut subscriber = server.connect()?;
    subscriber.run("SUBSCRIBE news")?;
    in_parallel(WRITERS + 2, |n| {
        let mut client = server.connect()?;
        (0..WRITES).try_for_each(|round| {
            let token = format!("{MARK}{:04}", n * WRITES + round);
            // The set keeps it in a record, although its own group may overwrite and pop it.
            let heads = ["SADD all", "SET latest", "RPUSH queue", "PUBLISH news", "ECHO"];
            let write = heads.map(|head| words(&format!("{head} {token}")));
            match n.checked_sub(WRITERS) {
                None => client.transaction(&write).map(drop),
                Some(0) => (0..WRITERS).try_for_each(|_| client.run("BLPOP queue 0").map(drop)),
                Some(_) => (0..10).try_for_each(|_| client.run("GET latest").map(drop)),
            }
        })
    })?;
    (0..WRITERS * WRITES).try_for_each(|_| subscriber.read().map(drop))?;
    server.kill()?;
    let end = format!("{} +++ killed", server.child.id());
    let calls = wait_for("the end of the trace", || {
        let calls = fs::read_to_string(&log)?;
        Ok(calls
            .lines()
            .any(|line| Vec::from_iter(line.split_whitespace()).join(" ").starts_with(&end))
            .then_some(calls))
    })?;
    judge(&calls)
}

fn judge(calls: &str) -> Result<HashSet<String>> {
    let tokens = |call: &str| {
        Vec::from_iter(call.split(MARK).skip(1).filter_map(|rest| Some(rest.get(..4)?.to_owned())))
    };
    let (mut written, mut synced, mut sent, mut early) =
        (Vec::new(), HashSet::new(), HashSet::new(), HashSet::new());
    // For each thread, the call that it is in, and how much had been written when that began.
    let mut under_way = HashMap::new();
    for line in calls.lines() {
        let (thread, rest) = line.split_once(' ').context("a line without a thread")?;
        let rest = rest.trim_start();
        if !rest.starts_with("<...") {
            under_way.insert(thread, (rest, written.len()));
            if rest.contains("<socket:") || rest.contains("<TCP") {
                early.extend(tokens(rest).into_iter().filter(|token| !synced.contains(token)));
                sent.extend(tokens(rest));
            }
        }
        let ended = under_way.get(thread).filter(|_| !rest.ends_with("<unfinished ...>"));
        match ended.filter(|(call, _)| call.contains(".log>")) {
            Some((call, _)) if call.starts_with("pwrite") => written.extend(tokens(call)),
            Some((_, before)) if rest.ends_with("= 0") => {
                synced.extend(written[..*before].iter().cloned())
            }
            _ => {}
        }
    }
    ensure!(sent.len() == WRITERS * WRITES, "the trace has {} of the values", sent.len());
    Ok(early)
}
