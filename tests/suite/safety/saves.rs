//! Snapshots on a schedule and at a stop, and the version that RDB data states.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::site::{Site, closed, contains, logged, stop, wait_until, walk};
use super::{BOTH, EMBEDDED, Test};
use crate::migration::{await_info, expect, info};
use crate::support::client::words;

pub const TESTS: &[Test] = &[
    ("the_schedule_writes_the_file", BOTH, the_schedule_writes_the_file),
    ("a_stop_saves_when_it_is_told_to", BOTH, a_stop_saves_when_it_is_told_to),
    ("every_kind_of_change_counts", EMBEDDED, every_kind_of_change_counts),
    ("a_backup_in_the_files_place_is_kept", EMBEDDED, a_backup_in_the_files_place_is_kept),
    ("the_schedule_rests_between_saves", EMBEDDED, the_schedule_rests_between_saves),
    ("data_states_the_oldest_version", EMBEDDED, data_states_the_oldest_version),
];

const FILE: &str = "rutile-data/dump.rdb";

fn is_saved(site: &Site, text: &str) -> bool {
    site.read(FILE).is_ok_and(|file| contains(&file, text))
}

fn the_schedule_writes_the_file(site: &Site) -> Result<()> {
    site.write("rutile.conf", "save 3600 5\nsave 1 1\n")?;
    let (mut server, mut client) = site.serve("rutile.conf")?;
    expect(&mut client, "CONFIG GET save", "1) \"save\"\n2) \"3600 5 1 1\"")?;
    // Writes through any front end count.
    let other = site.cluster.as_ref().map(|_| site.start("--dir other")).transpose()?;
    let mut writer = other.as_ref().unwrap_or(&server).connect()?;
    writer.run("MSET first-key 1 second-key 2")?;
    wait_until("a save", || Ok(is_saved(site, "second-key")))?;
    writer.run("DEL first-key")?;
    wait_until("a save of the deletion", || Ok(!is_saved(site, "first-key")))?;

    // A restart does not forget what has yet to be saved.
    client.call(vec!["CONFIG".into(), "SET".into(), "save".into(), "".into()])?;
    await_info(&mut client, "rdb_bgsave_in_progress", "0")?;
    client.run("SET third-key 3")?;
    server.kill()?;
    ensure!(!is_saved(site, "third-key"));
    let _server = site.start("rutile.conf")?;
    wait_until("a save after the restart", || Ok(is_saved(site, "third-key")))
}

fn a_stop_saves_when_it_is_told_to(site: &Site) -> Result<()> {
    for (index, (options, command, saves)) in [
        ("", Some("SHUTDOWN"), false),
        ("", None, false),
        ("", Some("SHUTDOWN SAVE"), true),
        ("--save 3600 100", Some("SHUTDOWN NOSAVE"), false),
        ("--save 3600 100", Some("SHUTDOWN"), true),
        ("--save 3600 100", None, true),
        ("--save 3600 100 --shutdown-on-sigterm nosave now", None, false),
        ("--shutdown-on-sigterm save", None, true),
    ]
    .into_iter()
    .enumerate()
    {
        let ((mut server, mut client), key) = (site.serve(options)?, format!("key-{index}"));
        client.run(&format!("SET {key} 1"))?;
        if let Some(command) = command {
            client.send(&[words(command)])?;
            closed(&mut client)?;
            ensure!(is_saved(site, &key) == saves, "{options} {command}: as the client leaves");
            ensure!(server.child.wait_for_exit()?.success());
        } else {
            stop(server)?;
        }
        ensure!(is_saved(site, &key) == saves, "{options} {command:?}");
    }
    Ok(())
}

fn every_kind_of_change_counts(site: &Site) -> Result<()> {
    let mut before = Vec::new();
    for line in [
        "XGROUP CREATE jobs all 0 MKSTREAM",
        "XADD jobs 1-1 a 1",
        "XREADGROUP GROUP all ann STREAMS jobs >",
        "XACK jobs all 1-1",
        "ZCAP SET z* 5",
        "ZCAP DEL z*",
        "ACL SETUSER ann",
        "ACL DELUSER ann",
    ] {
        let (server, mut client) = site.serve("--save 3600 1")?;
        client.run(line)?;
        stop(server)?;
        ensure!(std::mem::replace(&mut before, site.read(FILE)?) != before, "{line}");
    }
    Ok(())
}

fn a_backup_in_the_files_place_is_kept(site: &Site) -> Result<()> {
    let kept = || -> Result<Vec<Vec<u8>>> {
        let files = walk(&site.path("rutile-data"))?;
        let kept = files.iter().filter(|path| path.to_string_lossy().contains(".kept-"));
        Ok(kept.map(std::fs::read).collect::<Result<_, _>>()?)
    };
    let (server, mut client) = site.serve("")?;
    client.run("SET precious 1")?;
    client.run("SAVE")?;
    let backup = site.read(FILE)?;
    client.run("FLUSHALL")?;
    client.run("SAVE")?;
    stop(server)?;
    ensure!(kept()?.is_empty());
    site.write(FILE, &backup)?;
    let (server, mut client) = site.serve("")?;
    logged(&server.child, "rutile import --replace")?;
    client.run("SAVE")?;
    ensure!(!is_saved(site, "precious") && kept()? == [backup]);
    Ok(())
}

/// It asserts no speed: however long a save takes, the next does not follow it at once.
fn the_schedule_rests_between_saves(site: &Site) -> Result<()> {
    let (mut server, mut client) = site.serve("")?;
    for key in 0..4 {
        client.run(&format!("SETRANGE large{key} 60000000 x"))?;
    }
    client.call(vec!["CONFIG".into(), "SET".into(), "save".into(), "1 0".into()])?;
    wait_until("a save", || Ok(info(&mut client, "rdb_saves")? != "0"))?;
    // It began no later than this, and ended no earlier than it was last seen to run.
    wait_until("the next", || {
        Ok(info(&mut client, "rdb_bgsave_in_progress")? == "1"
            || info(&mut client, "rdb_saves")? != "1")
    })?;
    let (began, mut seen) = (Instant::now(), Instant::now());
    wait_until("its end", || {
        let now = Instant::now();
        let is_running = info(&mut client, "rdb_saves")? == "1";
        seen = if is_running { now } else { seen };
        Ok(!is_running)
    })?;
    wait_until("a third", || {
        Ok(info(&mut client, "rdb_bgsave_in_progress")? == "1"
            || info(&mut client, "rdb_saves")? != "2")
    })?;
    ensure!(seen.elapsed() >= 4 * (seen - began), "{:?} after {:?}", seen.elapsed(), seen - began);
    server.kill()
}

fn data_states_the_oldest_version(site: &Site) -> Result<()> {
    let (_server, mut client) = site.serve("")?;
    let large = format!("HSET k a 1 b {}", "x".repeat(2000));
    for (lines, version) in [
        (&["SET k v"][..], 9),
        (&["ZADD k 1 a"], 9),
        (&["XADD k 1-1 a 1"], 9),
        (&["XADD k 1-1 a 1", "XADD k 1-2 a 1", "XDEL k 1-2"], 10),
        (&["XADD k 1-1 a 1", "XGROUP CREATE k g 0", "XREADGROUP GROUP g c STREAMS k >"], 10),
        (&["XADD k 1-1 a 1", "XGROUP CREATE k g 0", "XGROUP CREATECONSUMER k g c"], 11),
        (&["HSET k a 1", "HEXPIRE k 1000 FIELDS 1 a"], 12),
        (&[&large, "HEXPIRE k 1000 FIELDS 1 a"], 12),
        (&[&large, "HEXPIRE k 1000 FIELDS 1 a", "HPERSIST k FIELDS 1 a"], 9),
    ] {
        client.run("FLUSHALL")?;
        lines.iter().try_for_each(|line| client.run(line).map(drop))?;
        let payload = client.run("DUMP k")?.bytes()?.to_vec();
        ensure!(payload.iter().nth_back(9).context("too short")? == &version, "{lines:?}");
        client.run("SAVE")?;
        ensure!(site.read(FILE)?.starts_with(format!("REDIS{version:04}").as_bytes()), "{lines:?}");
        // Nothing is lost by it.
        client.call(vec!["RESTORE".into(), "copy".into(), "0".into(), payload.clone()])?;
        let mut describe = |key| client.call(words(&format!("XINFO STREAM {key} FULL")));
        ensure!(describe("k")? == describe("copy")?, "{lines:?}");
    }
    Ok(())
}
