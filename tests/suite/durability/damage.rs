//! What a user sees of damaged files. The store's own tests flip bits in every file.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::process::{self, Rutile};
use crate::support::client::words;
use crate::support::reply::Reply;
use crate::support::trial;

const KEYS: usize = 600;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("durability::a_damaged_table_gives_errors_and_fails_the_check", damaged_table),
        trial("durability::a_damaged_log_stops_the_start", damaged_log),
        trial("durability::salvage_saves_all_that_is_sound", salvage),
    ]
}

fn value(n: usize) -> String {
    format!("<{n:0500}>")
}

/// The last of the keys are only in the log.
fn filled_folder() -> Result<TempDir> {
    let folder = TempDir::new()?;
    let mut server = Rutile::start(folder.path(), &["--memtable-size", "256kb"])?;
    let mut client = server.connect()?;
    (0..KEYS).try_for_each(|n| client.run(&format!("SET key:{n} {}", value(n))).map(drop))?;
    server.child.signal(rustix::process::Signal::TERM)?;
    server.child.wait_for_exit()?;
    process::check(folder.path(), &[])?;
    Ok(folder)
}

/// Changes a byte of key `n`'s value in each file of `folder` that has it. A reused log segment may
/// still hold a copy that no longer counts.
fn damage(folder: &Path, n: usize) -> Result<()> {
    let (value, mut holders) = (value(n).into_bytes(), 0);
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let mut bytes = fs::read(&path)?;
        if let Some(at) = bytes.windows(value.len()).position(|part| part == value) {
            bytes[at + 100] = b'7';
            fs::write(path, bytes)?;
            holders += 1;
        }
    }
    ensure!(holders > 0, "no file holds the value");
    Ok(())
}

fn damaged_table() -> Result<()> {
    let folder = filled_folder()?;
    damage(&folder.path().join("store"), 7)?;
    let said = process::check(folder.path(), &[]).err().context("the check passed")?.to_string();
    ensure!(said.contains(".table` cannot be read from the record"), "{said}");
    let server = Rutile::start(folder.path(), &[])?;
    let gets: Vec<_> = (0..KEYS).map(|n| words(&format!("GET key:{n}"))).collect();
    let replies = server.connect()?.pipeline(&gets)?;
    for (n, reply) in replies.iter().enumerate() {
        let is_reported = reply.to_string().contains("ERR the store cannot be read");
        ensure!(is_reported || (n != 7 && *reply == Reply::bulk(value(n))), "key {n} gave {reply}");
    }
    ensure!(replies.iter().filter(|reply| reply.is_error()).count() < 20, "the damage has spread");
    ensure!(server.connect()?.info("disk_damaged_tables")? == 1);
    ensure!(server.child.log()?.matches("cannot be read (it is damaged)").count() == 1);
    Ok(())
}

fn damaged_log() -> Result<()> {
    let folder = filled_folder()?;
    damage(&folder.path().join("store"), KEYS - 10)?;
    let mut server = process::spawn(folder.path(), &[])?;
    let (status, log) = (server.wait_for_exit()?, server.log()?);
    ensure!(
        !status.success() && log.contains(".log\" is damaged"),
        "it ended with {status}:\n{log}"
    );
    Ok(())
}

/// A large hash loses a block in a table, so do some strings, and one write is lost from the log.
fn salvage() -> Result<()> {
    let (folder, restored) = (TempDir::new()?, TempDir::new()?);
    let mut server = Rutile::start(folder.path(), &["--memtable-size", "256kb"])?;
    let mut client = server.connect()?;
    (KEYS..KEYS + 99)
        .try_for_each(|n| client.run(&format!("HSET hash {n} {}", value(n))).map(drop))?;
    (0..KEYS).try_for_each(|n| client.run(&format!("SET key:{n} {}", value(n))).map(drop))?;
    server.child.signal(rustix::process::Signal::TERM)?;
    server.child.wait_for_exit()?;
    let store = folder.path().join("store");
    [KEYS + 50, 7, KEYS - 10].into_iter().try_for_each(|n| damage(&store, n))?;

    let files = || -> Result<Vec<_>> {
        let paths = fs::read_dir(&store)?.flatten().map(|entry| entry.path());
        paths.map(|path| Ok((fs::read(&path)?, path))).collect()
    };
    let (before, file) = (files()?, restored.path().join("dump.rdb"));
    let mut tool = Command::new(env!("CARGO_BIN_EXE_rutile"));
    let output =
        tool.args(["export", "--salvage"]).arg(file).arg("--dir").arg(folder.path()).output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    for part in
        ["left out \"hash\" of database 0", "the log has lost commits", ".table` cannot be read"]
    {
        ensure!(said.contains(part), "{said}");
    }
    ensure!(!output.status.success() && files()? == before);

    let server = Rutile::start(restored.path(), &[])?;
    let gets: Vec<_> = (0..KEYS).map(|n| words(&format!("GET key:{n}"))).collect();
    let replies = server.connect()?.pipeline(&gets)?;
    let lost = Vec::from_iter((0..KEYS).filter(|n| replies[*n] != Reply::bulk(value(*n))));
    ensure!(lost.contains(&7) && lost.contains(&(KEYS - 10)) && lost.len() < 30, "{lost:?}");
    ensure!(server.connect()?.run("DBSIZE")? == Reply::Integer((KEYS - lost.len()) as i64));
    Ok(())
}
