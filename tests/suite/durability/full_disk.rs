//! A small file system of the test's own, filled by the server and by someone else.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use tempfile::TempDir;

use crate::process::{self, Rutile};
use crate::support::child::Child;
use crate::support::client::{Client, words};
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

const DISK_MIB: usize = 600;
const OPTIONS: &[&str] = &["--min-free-space", "200mb", "--memtable-size", "4mb"];

pub fn trials() -> Vec<Trial> {
    let can_mount = Disk::mount().is_ok();
    let tests = [
        trial("durability::a_nearly_full_disk_refuses_writes_and_recovers", nearly_full),
        trial("durability::a_full_disk_stops_the_server_and_loses_nothing", quite_full),
    ];
    tests.map(|test| test.with_kind("needs unshare").with_ignored_flag(!can_mount)).into()
}

/// A tmpfs in a mount namespace of its own, which lasts as long as the process that holds it.
struct Disk {
    path: PathBuf,
    _holder: Child,
    _mount_point: TempDir,
}

impl Disk {
    fn mount() -> Result<Disk> {
        let (point, mut unshare) = (TempDir::new()?, Command::new("unshare"));
        let script = format!(
            r#"mount -t tmpfs -o size={DISK_MIB}m tmpfs "$0" && echo mounted && exec sleep 3600"#
        );
        let mut holder = Child::spawn(
            unshare.args(["--map-root-user", "--mount", "sh", "-c", &script]).arg(point.path()),
        )?;
        holder.wait_for_log("mounted")?;
        let path =
            Path::new(&format!("/proc/{}/root", holder.id())).join(point.path().strip_prefix("/")?);
        fs::metadata(&path)?;
        Ok(Disk { path, _holder: holder, _mount_point: point })
    }
}

fn value(n: usize) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 20];
    SmallRng::seed_from_u64(n as u64).fill_bytes(&mut bytes);
    bytes
}

fn set(client: &mut Client, n: usize) -> Result<Reply> {
    client.call(vec!["SET".into(), format!("key:{n}").into(), value(n)])
}

fn expect_key(client: &mut Client, n: usize) -> Result<()> {
    ensure!(client.run(&format!("GET key:{n}"))? == Reply::Bulk(value(n)), "key {n} is wrong");
    Ok(())
}

fn await_writes(client: &mut Client, are_taken: bool) -> Result<()> {
    wait_for("the server to notice the disk's room", || {
        Ok((client.call(words("SET probe 1"))?.is_error() != are_taken).then_some(()))
    })
}

fn nearly_full() -> Result<()> {
    let disk = Disk::mount()?;
    let (folder, ballast) = (disk.path.join("data"), disk.path.join("ballast"));
    let server = Rutile::start(&folder, OPTIONS)?;
    let mut client = server.connect()?;
    fs::write(&ballast, vec![0; (DISK_MIB - 100) << 20])?;
    await_writes(&mut client, false)?;
    fs::remove_file(&ballast)?;
    await_writes(&mut client, true)?;

    let mut keys = 0;
    while !set(&mut client, keys)?.is_error() {
        keys += 1;
    }
    for line in ["SET other 1", "RPUSH list 1", "EVAL return(redis.call('INCR','n')) 0"] {
        // A compaction that has just ended may have made a little room.
        let reply = wait_for("a refusal", || {
            keys += usize::from(!set(&mut client, keys)?.is_error());
            Ok(Some(client.call(words(line))?).filter(Reply::is_error))
        })?;
        ensure!(
            reply.to_string().contains("OOM command not allowed when free disk space"),
            "{reply}"
        );
    }
    expect_key(&mut client, keys - 1)?;
    (1..keys).try_for_each(|n| client.run(&format!("DEL key:{n}")).map(drop))?;
    wait_for("the space to come back", || {
        Ok((client.info("disk_free_bytes")? >> 20 > DISK_MIB as u64 - 100).then_some(()))
    })?;
    await_writes(&mut client, true)?;
    expect_key(&mut client, 0)?;
    drop(server);
    process::check(&folder, &[])
}

fn quite_full() -> Result<()> {
    let disk = Disk::mount()?;
    let (folder, ballast) = (disk.path.join("data"), disk.path.join("ballast"));
    fs::write(&ballast, vec![0; (DISK_MIB - 10) << 20])?;
    let mut server = Rutile::start(&folder, &["--min-free-space", "0"])?;
    let (mut client, mut keys) = (server.connect()?, 0);
    while let Ok(reply) = set(&mut client, keys) {
        ensure!(reply.is_status("OK"), "a write whose outcome is unknown gave {reply}");
        keys += 1;
    }
    let (status, log) = (server.child.wait_for_exit()?, server.child.log()?);
    ensure!(keys > 0 && !status.success() && log.contains("No space left"), "{status}:\n{log}");

    fs::remove_file(&ballast)?;
    process::check(&folder, &[])?;
    let server = Rutile::start(&folder, &[])?;
    let mut client = server.connect()?;
    (0..keys).try_for_each(|n| expect_key(&mut client, n))
}
