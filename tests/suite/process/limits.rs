//! Limits that keep clients from exhausting the process.

use std::process::Command;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use super::Rutile;
use crate::support::child::Child;
use crate::support::client::words;
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("process::clients_leave_descriptors_for_the_store", descriptors_are_left),
        trial("process::parsed_requests_count_as_input", parsed_requests_count_as_input),
    ]
}

fn descriptors_are_left() -> Result<()> {
    let (folder, mut shell) = (TempDir::new()?, Command::new("sh"));
    shell.args(["-c", r#"ulimit -Sn 100 && ulimit -Hn 300 && exec "$@""#, "sh"]);
    shell.args([env!("CARGO_BIN_EXE_rutile"), "--port", "0", "--memtable-size", "64kb", "--dir"]);
    let server = Rutile::of(Child::spawn(shell.arg(folder.path()))?)?;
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
