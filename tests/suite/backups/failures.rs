//! Damaged pieces, targets that are down or full or someone else's, and retention.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{BOTH, EMBEDDED, Rig, Test, await_backup, moment, now_ms, read, word_after};
use crate::migration::{await_info, contents, expect, info};
use crate::safety::site::{stop, wait_until, walk};
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::client::Client;
use crate::support::free_port;

pub const TESTS: &[Test] = &[
    ("a_damaged_or_missing_piece_is_named_with_the_latest_whole_moment", EMBEDDED, damage),
    ("an_outage_stops_no_write_and_the_backlog_is_bounded", BOTH, outage),
    ("a_target_that_was_emptied_gets_a_new_backup", EMBEDDED, emptied),
    ("backups_give_way_before_the_disk_is_full", EMBEDDED, nearly_full),
    ("another_databases_backups_are_left_alone", EMBEDDED, foreign),
    ("a_copy_of_a_running_database_leaves_its_backups_alone", EMBEDDED, copied),
    ("an_earlier_copy_that_is_put_back_starts_afresh", EMBEDDED, put_back),
    ("old_pieces_are_deleted", EMBEDDED, retention),
    ("mistakes_on_the_command_line_are_named", EMBEDDED, mistakes),
];

fn name_of(path: &Path) -> Result<&str> {
    path.file_name().and_then(|name| name.to_str()).context("a piece has no name")
}

fn flip_a_bit(bytes: &[u8]) -> Vec<u8> {
    let mut flipped = bytes.to_vec();
    flipped[bytes.len() / 3] ^= 4;
    flipped
}

/// Has the backup take one more snapshot.
fn snapshot(client: &mut Client) -> Result<()> {
    let second = now_ms(client)? / 1000;
    wait_until("the next second", || Ok(now_ms(client)? / 1000 > second))?;
    client.run("CONFIG SET backup-snapshot-interval 10ms")?;
    wait_until("a snapshot", || {
        Ok(client.info_in("persistence", "backup_last_snapshot_time")? > second)
    })?;
    client.run("CONFIG SET backup-snapshot-interval 1d").map(drop)
}

fn damage(rig: &Rig) -> Result<()> {
    let (server, mut client) = rig.serve("")?;
    client.run("SET step 1")?;
    snapshot(&mut client)?;
    // Each command gets a segment. A segment's own last millisecond is whole only once the next has come.
    let steps = (2..=4).flat_map(|step| [format!("SET step {step}"), "INCR filler".into()]);
    for line in steps.chain(["INCR filler".into()]) {
        client.run(&line)?;
        await_backup(&mut client)?;
    }
    stop(server)?;
    let expect_step = |options: &str, step: u8| {
        let restored = &mut rig.restored(Backend::Embedded, options)?;
        expect(&mut restored.client, "GET step", &format!("\"{step}\""))
    };

    let segments = rig.pieces(".log.zst")?;
    let [.., third, _, fourth, _, last] = &segments[..] else {
        anyhow::bail!("too few segments: {segments:?}")
    };
    for (piece, step) in [(third, 2), (fourth, 3), (last, 4)] {
        let (sound, name) = (fs::read(piece)?, name_of(piece)?);
        fs::write(piece, flip_a_bit(&sound))?;
        let damaged = format!("{name} is damaged");
        rig.fails("--verify", &[&damaged])?;
        let output = rig.fails("", &[&damaged])?;
        let latest = word_after(&output, "the latest moment that is whole: --to ")?;
        expect_step(&format!("--to {latest}"), step)?;

        fs::remove_file(piece)?;
        let (from, _) = name.split_once('-').context("a segment's name has no offset")?;
        for options in ["--list", "--verify", ""] {
            rig.fails(options, &[&format!("log/{from}-*"), "is missing", latest])?;
        }
        fs::write(piece, sound)?;
    }

    // The older snapshot and its log lead to the end as well.
    for ending in [".rdb.zst", "manifest.zst"] {
        let piece = rig.pieces(ending)?.pop().context("no snapshot")?;
        let (sound, name) = (fs::read(&piece)?, name_of(&piece)?);
        fs::write(&piece, flip_a_bit(&sound))?;
        rig.fails("--verify", &[&format!("{name} is damaged")])?;
        expect_step("", 4)?;
        fs::remove_file(&piece)?;
        rig.fails("--list", &[&format!("{name} is missing")])?;
        fs::write(&piece, sound)?;
    }

    rig.succeeds("--verify")?;
    fs::remove_file(rig.pieces("head.zst")?.pop().context("no head")?)?;
    let output = rig.fails("", &["head.zst is missing"])?;
    expect_step(&format!("--to {}", word_after(&output, "that is whole: --to ")?), 4)
}

fn outage(rig: &Rig) -> Result<()> {
    // The target is a link, which is made to point at a file.
    let point_at = |name: &str| {
        symlink(rig.site.path(name), rig.site.path("link"))?;
        fs::rename(rig.site.path("link"), rig.folder())
    };
    rig.site.write("up/unrelated", "")?;
    rig.site.write("down", "")?;
    point_at("up")?;
    let (_server, mut client) = rig.serve("--backup-backlog-size 100kb")?;
    for (overflows, spans) in [(false, 1), (true, 2)] {
        point_at("down")?;
        await_info(&mut client, "backup_status", "err")?;
        ensure!(info(&mut client, "backup_last_error")?.contains("backups"), "no cause is given");
        client.run(&format!("SET small {spans}"))?;
        let during = moment(&mut client)?;
        let offset = client.info_in("replication", "master_repl_offset")?;
        // The store trims its log about once a second, and not the writes of the last one.
        wait_until("the backup to age", || {
            if overflows {
                client.run(&format!("SET large {}", "x".repeat(10_000)))?;
            }
            let is_trimmed =
                client.info_in("replication", "repl_backlog_first_byte_offset")? > offset + 1;
            Ok(client.info_in("persistence", "backup_age_seconds")? > 3
                && (is_trimmed || !overflows))
        })?;
        point_at("up")?;
        await_backup(&mut client)?;
        await_info(&mut client, "backup_status", "ok")?;

        let report = rig.succeeds("--verify")?;
        ensure!(report.matches("can restore").count() == spans, "expected {spans} spans: {report}");
        let mut options = format!("--to {during}");
        if overflows {
            rig.fails(&options, &["does not have the moment", "earlier moment", "later moment"])?;
            options.clear();
        }
        let restored = &mut rig.restored(Backend::Embedded, &options)?;
        contents::compare(&read(&mut client)?, &read(&mut restored.client)?)?;
    }
    Ok(())
}

fn emptied(rig: &Rig) -> Result<()> {
    let (_server, mut client) = rig.serve("")?;
    client.run("SET key 1")?;
    await_backup(&mut client)?;
    fs::rename(rig.folder(), rig.site.path("moved"))?;
    // So far it looks like a disk that is not mounted.
    wait_until("an error", || Ok(info(&mut client, "backup_last_error")?.contains("is gone")))?;
    fs::create_dir(rig.folder())?;
    wait_until("a new backup", || Ok(rig.tool(&rig.site, "--list")?.1.contains("can restore")))?;
    expect(&mut rig.restored(Backend::Embedded, "")?.client, "GET key", "\"1\"")
}

fn nearly_full(rig: &Rig) -> Result<()> {
    stop(rig.serve("")?.0)?;
    let pieces = rig.pieces(".zst")?;
    let disk = rustix::fs::statvfs(rig.site.path("."))?;
    let floor = disk.f_bavail * disk.f_frsize / 3 * 2;
    let server = rig.start(&format!("--min-free-space {floor}"))?;
    let mut client = server.connect()?;
    await_info(&mut client, "backup_status", "err")?;
    ensure!(
        info(&mut client, "backup_last_error")?.contains("min-free-space"),
        "no cause is given"
    );
    ensure!(rig.pieces(".zst")? == pieces, "the backup has taken up space");
    // That is far less than `backup-backlog-size`.
    let history = info(&mut client, "master_replid")?;
    for _ in 0..20 {
        client.run(&format!("SET key {}", "v".repeat(1 << 20)))?;
    }
    wait_until("the backlog to go", || Ok(info(&mut client, "master_replid")? != history))
}

/// Copies the data of a server that has stopped to the folder `copy`.
fn copy_data(rig: &Rig) -> Result<()> {
    let data = rig.site.path("data");
    walk(&data)?.iter().filter(|path| path.is_file()).try_for_each(|path| {
        let name = Path::new("copy").join(path.strip_prefix(&data)?);
        rig.site.write(&name.to_string_lossy(), fs::read(path)?)
    })
}

fn copied(rig: &Rig) -> Result<()> {
    stop(rig.serve("--dir data")?.0)?;
    copy_data(rig)?;
    let (_server, mut client) = rig.serve("--dir data")?;
    let copy = rig.start("--dir copy --backup-interval 2s")?;
    let mut other = copy.connect()?;
    other.run("SET key copy")?;
    wait_until("a refusal", || Ok(info(&mut other, "backup_last_error")?.contains("a copy")))?;
    client.run("SET key original")?;
    await_backup(&mut client)?;
    stop(copy)?;
    expect(&mut rig.restored(Backend::Embedded, "")?.client, "GET key", "\"original\"")
}

fn put_back(rig: &Rig) -> Result<()> {
    stop(rig.serve("--dir data")?.0)?;
    copy_data(rig)?;
    let (server, mut client) = rig.serve("--dir data")?;
    client.run("SET lost 1")?;
    stop(server)?;
    // While its target is down, the copy's log gets past the backup's end, with commits of the same size.
    fs::rename(rig.folder(), rig.site.path("away"))?;
    let server = rig.start("--dir copy")?;
    let mut client = server.connect()?;
    client.run("SET kept 1")?;
    client.run("SET more 1")?;
    wait_until("the log to be ordered", || {
        Ok(client.info_in("replication", "repl_backlog_histlen")? > 0)
    })?;
    fs::rename(rig.site.path("away"), rig.folder())?;
    await_backup(&mut client)?;
    contents::compare(&read(&mut client)?, &read(&mut rig.restored(Backend::Embedded, "")?.client)?)
}

fn foreign(rig: &Rig) -> Result<()> {
    let (server, mut client) = rig.serve("")?;
    client.run("SET precious 1")?;
    stop(server)?;
    let before = walk(&rig.folder())?;
    let server = rig.start("--dir empty --backup-retention 10ms")?;
    let mut client = server.connect()?;
    await_info(&mut client, "backup_status", "err")?;
    ensure!(
        info(&mut client, "backup_last_error")?.contains("another database"),
        "no cause is given"
    );
    stop(server)?;
    ensure!(walk(&rig.folder())? == before, "the backups have changed");
    expect(&mut rig.restored(Backend::Embedded, "")?.client, "GET precious", "\"1\"")
}

pub fn retention(rig: &Rig) -> Result<()> {
    const OPTIONS: &str = "--backup-retention 1s --backup-snapshot-interval 200ms";
    let (server, mut client) = rig.serve(OPTIONS)?;
    client.run("SET first 1")?;
    let early = moment(&mut client)?;
    stop(server)?;
    // A run without backups ends the chain.
    stop(rig.site.start("")?)?;

    let (server, mut client) = rig.serve(OPTIONS)?;
    let start = |listing: &str| rutiledb::parse_moment(word_after(listing, "can restore from ")?);
    let begun = now_ms(&mut client)?;
    wait_until("old snapshots to go", || {
        client.run("INCR changes")?;
        let (is_whole, listing) = rig.tool(&rig.site, "--list")?;
        Ok(is_whole && start(&listing)? > begun)
    })?;
    let expected = read(&mut client)?;
    stop(server)?;
    let end = std::time::UNIX_EPOCH.elapsed()?.as_millis() as u64;

    let report = rig.succeeds("--verify")?;
    ensure!(start(&report)? <= end - 900, "moments within the retention have gone: {report}");
    rig.fails(&format!("--to {early}"), &["does not have the moment"])?;
    if rig.s3.is_none() {
        ensure!(rig.pieces("head.zst")?.len() == 1, "the old chain is still there");
        let offset = |path: &Path, field: usize| -> Result<u64> {
            Ok(name_of(path)?
                .split('-')
                .nth(field)
                .context("a name has too few numbers")?
                .parse()?)
        };
        let base = offset(rig.pieces("manifest.zst")?.first().context("no snapshot")?, 0)?;
        let needless = rig
            .pieces(".log.zst")?
            .into_iter()
            .filter(|it| offset(it, 1).is_ok_and(|to| to <= base));
        ensure!(needless.count() == 0, "segments from before the oldest snapshot are still there");
    }
    contents::compare(&expected, &read(&mut rig.restored(Backend::Embedded, "")?.client)?)
}

fn mistakes(rig: &Rig) -> Result<()> {
    rig.fails("", &["there is no backup in it"])?;
    rig.fails("--to 2027-01-15T09:30:00", &["with its zone"])?;
    rig.fails("--to", &["a value is required for '--to <TIME>'"])?;
    rig.fails("--list --replace", &["'--list' cannot be used with '--replace'"])?;
    rig.site.refused("restore --list", &["not provided:\n  <BACKUP>"])?;
    rig.site.refused("--backup-dir gs://bucket", &["neither a folder nor an s3:// URL"])?;

    // Should the refusal ever break, both addresses are this machine's.
    let nowhere = format!("http://127.0.0.1:{}", free_port()?);
    let line = format!("--backup-dir s3://bucket --backup-s3-endpoint {nowhere}");
    let mut child =
        Child::spawn(rig.command(&rig.site, &line).env("AWS_METADATA_ENDPOINT", &nowhere))?;
    child.wait_for_log("S3 needs AWS_ACCESS_KEY_ID")?;
    ensure!(!child.wait_for_exit()?.success(), "a server without keys has started");
    Ok(())
}
