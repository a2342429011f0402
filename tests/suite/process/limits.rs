//! Limits that keep clients from exhausting the process.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use super::Rutile;
use crate::support::child::Child;
use crate::support::client::{Client, words};
use crate::support::planted::{self, Bug};
use crate::support::reply::Reply;
use crate::support::{trial, wait_for, with_workers};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("process::clients_leave_descriptors_for_the_store", descriptors_are_left),
        trial("process::parsed_requests_count_as_input", parsed_requests_count_as_input),
        trial("process::a_command_cannot_exhaust_memory", a_command_cannot_exhaust_memory)
            .with_ignored_flag(!cfg!(target_os = "linux")),
        trial("process::a_panic_costs_one_command", a_panic_costs_one_command),
    ]
}

fn descriptors_are_left() -> Result<()> {
    let (folder, mut shell) = (TempDir::new()?, Command::new("sh"));
    shell.args(["-c", r#"ulimit -Sn 100 && ulimit -Hn 300 && exec "$@""#, "sh"]);
    shell.args([env!("CARGO_BIN_EXE_rutile"), "--port", "0", "--memtable-size", "64kb", "--dir"]);
    let server = Rutile::of(Child::spawn(shell.arg(folder.path()).args(with_workers(&[])))?)?;
    let mut writer = server.connect()?;
    ensure!(writer.run("CONFIG GET maxclients")?.items()?[1] == Reply::bulk("150"));
    ensure!(writer.call(words("CONFIG SET maxclients 151"))?.is_error());

    let mut others = Vec::new();
    for n in 1..400 {
        let mut client = server.connect()?;
        if n < 150 {
            client.send(&[words("BLPOP inbox 0")])?;
        } else {
            ensure!(client.read()?.is_error(), "client {n} was let in");
        }
        others.push(client);
    }
    wait_for("all to block", || Ok((writer.info("blocked_clients")? == 149).then_some(())))?;
    // Each of these fills a memtable, so the store keeps opening files.
    for n in 0..40 {
        writer.run(&format!("SET key{n} {}", "x".repeat(100_000)))?;
    }
    writer.run("RPUSH inbox letter").map(drop)
}

fn parsed_requests_count_as_input() -> Result<()> {
    let folder = TempDir::new()?;
    let server = Rutile::start(folder.path(), &["--client-query-buffer-limit", "1mb"])?;
    let (mut observer, set) =
        (server.connect()?, words(&format!("SET key {}", "x".repeat(100_000))));
    for first in ["BLPOP inbox 0", "MULTI"] {
        let mut client = server.connect()?;
        client.send(&[words(first)])?;
        // This fails if the server has closed the connection already.
        let _ = client.send(&vec![set.clone(); 20]);
        while let Some(reply) = client.read_or_close()? {
            ensure!(reply.is_status("OK") || reply.is_status("QUEUED"), "got {reply}");
        }
    }
    ensure!(observer.run("EXISTS key")? == Reply::Integer(0));
    Ok(())
}

fn a_command_cannot_exhaust_memory() -> Result<()> {
    let folder = TempDir::new()?;
    let server = Rutile::start(folder.path(), &["--command-memory-limit", "64mb"])?;
    let mut client = server.connect()?;
    client.run("SETRANGE large 8388000 x")?;
    client.run(&format!("SADD set {}", "x".repeat(1 << 20)))?;
    let copies = |count: usize| words(&format!("MGET{}", " large".repeat(count)));
    let is_refusal =
        |reply: &Reply| reply.is_error() && reply.to_string().contains("'command-memory-limit'");

    ensure!(client.run("SRANDMEMBER set -63")?.items()?.len() == 63);
    for command in [words("SRANDMEMBER set -64"), words("SRANDMEMBER set -1000000"), copies(1000)] {
        let reply = client.call(command)?;
        ensure!(is_refusal(&reply), "got {reply}");
    }
    let reply =
        client.transaction(&[vec![words("SET written 1")], vec![copies(1); 1000]].concat())?;
    ensure!(
        is_refusal(&reply) && client.run("EXISTS written")? == Reply::Integer(0),
        "got {reply}"
    );
    let mut blocked = server.connect()?;
    blocked.send(&[words(&format!(
        "XREAD BLOCK 0 STREAMS{}{}",
        " stream".repeat(5000),
        " 0".repeat(5000)
    ))])?;
    wait_for("it to block", || Ok((client.info("blocked_clients")? == 1).then_some(())))?;
    client.run(&format!("XADD stream * field {}", "x".repeat(1 << 20)))?;
    ensure!(is_refusal(&blocked.read()?) && client.run("XLEN stream")? == Reply::Integer(1));
    ensure!(client.call(words(&format!("COMMAND DOCS{}", " client".repeat(2001))))?.is_error());
    let peak = server.mebibytes("VmHWM")?;
    ensure!(peak < 600, "asking for terabytes took {peak} MiB");
    Ok(())
}

fn a_panic_costs_one_command() -> Result<()> {
    let folder = TempDir::new()?;
    let server =
        planted::start(Bug::Panic, &["--dir", folder.path().to_str().context("not UTF-8")?])?;
    let mut client = Client::connect(server.address())?;
    // One write of a socket makes one group.
    let commits = client.info("total_commits")?;
    let replies =
        client.pipeline(&["INCR before", "MSET half 1 poison 1", "INCR after"].map(words))?;
    let is_blamed = replies[1].to_string().contains("internal error");
    ensure!(
        is_blamed && replies[0] == Reply::Integer(1) && replies[2] == replies[0],
        "{replies:?}"
    );
    let kept = client.run("MGET before half after")?;
    ensure!(kept.items()? == [Reply::bulk("1"), Reply::Nil, Reply::bulk("1")], "{kept}");
    ensure!(client.info("total_commits")? == commits + 1, "the commands were not one group");
    Ok(())
}
