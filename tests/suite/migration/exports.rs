//! Snapshots that are taken while clients write.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rutile_kv::{Key, Store, WriteBatch};
use rutile_kv_embedded::{Embedded, Fsync, Options};
use rutile_rdb::{FileReader, Item, Part};

use super::contents::{self, LAYOUT, compare, populate, populate_arrays, run_all};
use super::imports::open_tikv;
use super::{Place, Running, Test, await_info, expect, info};
use crate::support::backend::Backend;
use crate::support::client::words;
use crate::support::tikv::Cluster;
use crate::support::{PATIENCE, in_parallel};

pub const TESTS: &[Test] = &[
    ("a_saved_file_holds_everything", a_saved_file_holds_everything),
    ("only_an_array_needs_the_latest_version", only_an_array_needs_the_latest_version),
    ("a_snapshot_is_of_one_moment", a_snapshot_is_of_one_moment),
    ("a_failed_save_is_reported", a_failed_save_is_reported),
];

/// Several pages of an export.
const ACCOUNTS: usize = 5000;

fn a_saved_file_holds_everything(backend: Backend) -> Result<()> {
    let (place, copy) = (Place::new(backend)?, Place::new(backend)?);
    let running = place.serve(&["--dbfilename", "backup.rdb"])?;
    let mut client = running.last()?;
    populate(&mut client)?;
    populate_arrays(&mut client)?;
    let expected = contents::read(&mut client, LAYOUT)?;
    run_all(&mut client, &["BGSAVE", "FLUSHALL"].map(words))?;
    await_info(&mut client, "rdb_saves", "1")?;
    copy.import(&place.file("backup.rdb"), false)?;
    let running = copy.serve(&[])?;
    compare(&expected, &contents::read(&mut running.last()?, LAYOUT)?)
}

/// The file that PSYNC gives a client that has not asked for an end mark.
fn psync(running: &Running) -> Result<Vec<u8>> {
    let mut socket = BufReader::new(TcpStream::connect(running.0[0].address())?);
    socket.get_ref().set_read_timeout(Some(PATIENCE))?;
    socket.get_mut().write_all(b"PSYNC ? -1\r\n")?;
    let mut lines = socket.by_ref().lines().filter(|line| !matches!(line.as_deref(), Ok("")));
    let (reply, head) = (lines.next().context("closed")??, lines.next().context("closed")??);
    let mut file = Vec::new();
    socket.read_to_end(&mut file)?;
    ensure!(
        reply.starts_with("+FULLRESYNC ") && head == format!("${}", file.len()),
        "{reply} {head}"
    );
    Ok(file)
}

fn only_an_array_needs_the_latest_version(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let running = place.serve(&[])?;
    let mut client = running.last()?;
    // The array is in a later database, so the search for the version must go on past the hash.
    run_all(&mut client, &["HSET h f v", "HEXPIRE h 9999 FIELDS 1 f", "SELECT 1"].map(words))?;
    for (change, header) in [("ARSET a 0 x", "REDIS0014"), ("DEL a", "REDIS0012")] {
        client.run(change)?;
        ensure!(psync(&running)?.starts_with(header.as_bytes()), "after {change}");
    }
    Ok(())
}

fn balances(file: &[u8]) -> Result<Vec<i64>> {
    let (mut reader, mut balances) = (FileReader::open(file)?, Vec::new());
    while let Some(item) = reader.item()? {
        reader.value(|part| {
            if let (Item::Key(_), Part::Chunk(digits)) = (&item, part) {
                balances.push(str::from_utf8(&digits)?.parse()?);
            }
            anyhow::Ok(())
        })?;
    }
    Ok(balances)
}

fn a_snapshot_is_of_one_moment(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let (running, is_over) = (place.serve(&[])?, AtomicBool::new(false));
    run_all(
        &mut running.last()?,
        &Vec::from_iter((0..ACCOUNTS).map(|n| words(&format!("SET a{n} 0")))),
    )?;
    let check = || {
        let mut seen = Vec::new();
        while seen.len() < 6 {
            running.first()?.run("SAVE")?;
            for file in [fs::read(place.file("dump.rdb"))?, psync(&running)?] {
                let balances = balances(&file)?;
                ensure!(
                    balances.len() == ACCOUNTS && balances.iter().sum::<i64>() == 0,
                    "money is lost"
                );
                seen.push(balances);
            }
            seen.dedup();
        }
        Ok(())
    };
    let outcomes = in_parallel(2, |role| {
        let mut client = running.last()?;
        while role == 0 && !is_over.load(Ordering::SeqCst) {
            let change = |verb| words(&format!("{verb} a{}", rand::random_range(0..ACCOUNTS)));
            client.transaction(&["INCR", "DECR"].map(change))?;
        }
        let outcome = if role == 0 { Ok(()) } else { check() };
        is_over.store(true, Ordering::SeqCst);
        outcome
    });
    outcomes.map(drop)
}

fn a_failed_save_is_reported(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    fs::create_dir(place.file("dump.rdb"))?;
    let running = place.serve(&[])?;
    let mut client = running.last()?;
    expect(&mut client, "SAVE", "(error) ERR cannot save: it is not a regular file")?;
    ensure!(info(&mut client, "rdb_last_bgsave_status")? == "err");
    // It could otherwise overwrite any file in the folder.
    expect(&mut client, "CONFIG SET dbfilename other.rdb", "(error) ERR CONFIG SET failed")?;
    fs::remove_dir(place.file("dump.rdb"))?;
    run_all(&mut client, &["SET a 1", "SAVE"].map(words))?;
    ensure!(info(&mut client, "rdb_last_bgsave_status")? == "ok");
    ensure!(balances(&fs::read(place.file("dump.rdb"))?)? == [1]);
    Ok(())
}

pub fn pinning() -> Result<()> {
    let cluster = Some(Cluster::simulated(Default::default())?);
    let place = Place { cluster, ..Place::new(Backend::Embedded)? };
    let (simulator, store) =
        (place.cluster.as_ref().context("no cluster")?.simulator()?, open_tikv(&place)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let write = |value: &'static str| {
        let writes = vec![(b"k"[..].into(), Some(value.into()))];
        store.begin(&[])?.commit(WriteBatch { writes, ..Default::default() })
    };
    write("old")?;
    let snapshot = store.pinned_snapshot()?;
    write("new")?;
    simulator.advance_clock(Duration::from_secs(1200));
    let collect = || runtime.block_on(store.collector().step(Default::default(), true, false));
    collect()?;
    ensure!(snapshot.get(b"k")?.is_some_and(|value| value == "old"), "the version is gone");
    let held_at = simulator.gc_safe_point();
    drop(snapshot);
    collect()?;
    ensure!(held_at > 0 && simulator.gc_safe_point() > held_at, "the safe point is still held");
    Ok(())
}

pub fn compaction() -> Result<()> {
    let place = Place::new(Backend::Embedded)?;
    let options =
        Options { memtable_bytes: 16 << 10, fsync: Fsync::No, ..Options::new(place.file("")) };
    let store = Embedded::open(&options, place.clock.clone())?;
    let records =
        |round: u8| (0..=255).map(move |n| (Key::from_slice(&[b'k', n]), vec![round; 200].into()));
    let write = |round| {
        let writes = records(round).map(|(key, value)| (key, Some(value))).collect();
        store.begin(&[])?.commit(WriteBatch { writes, ..Default::default() })?;
        let (durable, wait) = std::sync::mpsc::channel::<()>();
        store.when_durable(Box::new(|| drop(durable)));
        let _closed = wait.recv();
        anyhow::Ok(())
    };
    (0..=10).try_for_each(write)?;
    let snapshot = store.pinned_snapshot()?;
    (11..100).try_for_each(write)?;
    ensure!(snapshot.scan(b"k", b"l", 1000)?.into_iter().eq(records(10)), "a scan has moved on");
    for (key, value) in records(10) {
        ensure!(snapshot.get(&key)? == Some(value), "a read has moved on");
    }
    Ok(())
}
