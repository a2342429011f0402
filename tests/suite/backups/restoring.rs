//! What a restore gives back.

use std::net::SocketAddr;
use std::thread;

use anyhow::{Context, Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{BOTH, EMBEDDED, Rig, TIKV, Test, await_backup, moment, now_ms, read, word_after};
use crate::migration::{await_info, contents, expect, info};
use crate::process::Rutile;
use crate::process::operations::{connect, exchange};
use crate::safety::site::{stop, wait_until};
use crate::support::backend::Backend;
use crate::support::client::{Client, Command, words};
use crate::support::free_port;
use crate::support::reply::Reply;
use crate::support::{scaled, wait_for};

pub const TESTS: &[Test] = &[
    ("a_restore_to_just_before_a_flush_is_exact_after_kills", BOTH, before_a_flush),
    ("a_stop_backs_up_the_last_writes", BOTH, last_writes),
    ("a_restore_replaces_data_and_settings_only_if_told", BOTH, replacing),
    ("a_key_that_was_prolonged_outlives_its_first_expiry", EMBEDDED, prolonged),
    ("the_front_end_that_has_the_option_writes_the_backups", TIKV, one_front_end),
];

const LIBRARY: &str =
    "#!lua name=shop\nredis.register_function('answer', function() return 42 end)";

/// Writes whose order matters, and some that depend on chance, scripts or caps.
fn random_writes(random: &mut SmallRng) -> Vec<Command> {
    const TEMPLATES: &[&str] = &[
        "INCR counter:#",
        "APPEND text:# %",
        "SET plain:# % EX 100000",
        "DEL plain:# list:#",
        "RPUSH list:# % %",
        "LPOP list:#",
        "SADD set:# % % %",
        "SPOP set:#",
        "HINCRBYFLOAT hash:# f# 0.25",
        "ZADD feed:# % m%",
        "XADD stream:# MAXLEN 20 * f %",
        r#"JSON.MERGE doc:# $ {"f%":[%,"text"],"f%":null,"n":%}"#,
        "BF.ADD seen:# %",
        "EVAL return(redis.call('rpush',KEYS[1],redis.call('incr',KEYS[2]))) 2 order counter:#",
    ];
    let line = |_| {
        let template = TEMPLATES[random.random_range(0..TEMPLATES.len())];
        let filled = template.chars().map(|letter| match letter {
            '#' => random.random_range(0..8).to_string(),
            '%' => random.random_range(0..1000).to_string(),
            _ => letter.into(),
        });
        words(&filled.collect::<String>())
    };
    (0..50).map(line).collect()
}

fn write_until_killed(address: SocketAddr, seed: u64) {
    let (Ok(mut client), mut random) = (Client::connect(address), SmallRng::seed_from_u64(seed))
    else {
        return;
    };
    while client.pipeline(&random_writes(&mut random)).is_ok() {}
}

/// The server that writes the backups, once it is taking a snapshot.
fn busy_writer(servers: &[Rutile]) -> Result<usize> {
    let mut clients = servers.iter().map(Rutile::connect).collect::<Result<Vec<_>>>()?;
    wait_for("a snapshot", || {
        for (index, client) in clients.iter_mut().enumerate() {
            // A snapshot is due only after a write.
            client.run("INCR changes")?;
            if client.info_in("persistence", "backup_snapshot_in_progress")? == 1 {
                return Ok(Some(index));
            }
        }
        Ok(None)
    })
}

fn settings(client: &mut Client) -> Result<Vec<Reply>> {
    let lines =
        ["ACL LIST", "ZCAP LIST", "FUNCTION LIST WITHCODE", "CONFIG GET notify-keyspace-events"];
    lines.iter().map(|line| client.run(line)).collect()
}

pub fn before_a_flush(rig: &Rig) -> Result<()> {
    const OPTIONS: &str = "--backup-snapshot-interval 100ms";
    let count = 1 + rig.site.cluster.iter().len();
    let mut servers = (0..count).map(|_| rig.start(OPTIONS)).collect::<Result<Vec<_>>>()?;
    let mut client = servers[0].connect()?;
    await_backup(&mut client)?;
    contents::populate(&mut client)?;
    contents::populate_modules(&mut client)?;
    client.run("ZCAP SET feed:* 10")?;
    client.run("ACL SETUSER early on >first ~* +get")?;

    // On TiKV each kill costs a lease's time, after which the other front end takes over.
    for kill in 0..if count == 1 { scaled(4, 40) } else { scaled(1, 10) } {
        let loads = servers.iter().map(|server| server.address).collect::<Vec<_>>();
        let mut client = servers[0].connect()?;
        let mut random = SmallRng::seed_from_u64(kill as u64);
        contents::run_all(&mut client, &random_writes(&mut random))?;
        let victim = busy_writer(&servers)?;
        thread::scope(|scope| {
            scope.spawn(|| write_until_killed(loads[victim], 1000 + kill as u64));
            let written = (0..3)
                .try_for_each(|_| contents::run_all(&mut client, &random_writes(&mut random)));
            let busy = busy_writer(&servers[victim..=victim]);
            servers[victim].kill().and(written).and(busy)
        })?;
        servers[victim] = rig.start(OPTIONS)?;
    }

    // All that follows is in the log alone.
    let mut clients = servers.iter().map(Rutile::connect).collect::<Result<Vec<_>>>()?;
    for client in &mut clients {
        client.run("CONFIG SET backup-snapshot-interval 1d")?;
        await_backup(client)?;
        await_info(client, "backup_snapshot_in_progress", "0")?;
    }
    let mut random = SmallRng::seed_from_u64(99);
    for round in 0..20 {
        contents::run_all(&mut clients[round % count], &random_writes(&mut random))?;
    }
    let client = clients.last_mut().context("no client")?;
    contents::populate_newer(client)?;
    contents::populate_arrays(client)?;
    client.call(vec![b"FUNCTION".into(), b"LOAD".into(), LIBRARY.into()])?;
    client.run("ACL SETUSER late on >second ~cart:* +@read")?;
    client.run("ZCAP SET top:* 5 HEAD")?;
    client.run("CONFIG SET notify-keyspace-events Kx")?;
    let (expected, expected_settings) = (read(client)?, settings(client)?);
    let before = moment(client)?;
    for line in
        ["FLUSHALL", "FUNCTION FLUSH", "ACL DELUSER early", "ZCAP SET feed:* 1", "SET after 1"]
    {
        client.run(line)?;
    }
    await_backup(client)?;

    let report = rig.succeeds("--verify")?;
    ensure!(report.matches("can restore").count() == 1, "the kills have left a gap: {report}");
    let found = word_after(&report, "Just before it: --to ")?;
    for (backend, time) in [(Backend::Embedded, &*before), (Backend::Tikv, found)] {
        let restored = &mut rig.restored(backend, &format!("--to {time}"))?;
        contents::compare(&expected, &read(&mut restored.client)?)?;
        let actual = settings(&mut restored.client)?;
        ensure!(actual == expected_settings, "{actual:?} should be {expected_settings:?}");
        expect(&mut restored.client, "FCALL answer 0", "(integer) 42")?;
    }
    let restored = &mut rig.restored(Backend::Embedded, "")?;
    ensure!(settings(&mut restored.client)? == settings(client)?, "the last settings differ");
    contents::compare(&read(client)?, &read(&mut restored.client)?)
}

fn last_writes(rig: &Rig) -> Result<()> {
    let port = free_port()?;
    let (server, mut client) = rig.serve(&format!("--metrics-port {port}"))?;
    let page = exchange(connect(port)?, "GET /metrics HTTP/1.0\r\n\r\n")?;
    word_after(&page, "\nrutile_backup_age_seconds ")?.parse::<u64>()?;
    ensure!(page.contains("\nrutile_backup_failing 0\n"), "{page}");

    client.run("CONFIG SET backup-interval 10m")?;
    contents::populate(&mut client)?;
    let expected = read(&mut client)?;
    stop(server)?;
    contents::compare(&expected, &read(&mut rig.restored(Backend::Embedded, "")?.client)?)
}

fn replacing(rig: &Rig) -> Result<()> {
    let (server, mut client) = rig.serve("")?;
    client.run("ZADD feed:1 1 a 2 b 3 c")?;
    let (expected, expected_settings) = (read(&mut client)?, settings(&mut client)?);
    let before = moment(&mut client)?;
    for line in ["ZCAP SET feed:* 1", "ZADD feed:1 4 d", "ACL SETUSER late on", "SET late 1"] {
        client.run(line)?;
    }
    let (mistaken, after) = (read(&mut client)?, moment(&mut client)?);
    stop(server)?;

    let (has_succeeded, output) = rig.tool(&rig.site, &format!("--to {before}"))?;
    ensure!(!has_succeeded && output.contains("`--replace`"), "{output}");
    rig.succeeds(&format!("--to={before} --replace"))?;
    let (_server, mut client) = rig.serve("")?;
    contents::compare(&expected, &read(&mut client)?)?;
    let actual = settings(&mut client)?;
    ensure!(actual == expected_settings, "{actual:?} should be {expected_settings:?}");

    // The backups go on, and the restore itself can be undone.
    contents::compare(&expected, &read(&mut rig.restored(Backend::Embedded, "")?.client)?)?;
    let undone = &mut rig.restored(Backend::Embedded, &format!("--to {after}"))?;
    contents::compare(&mistaken, &read(&mut undone.client)?)
}

fn prolonged(rig: &Rig) -> Result<()> {
    let (server, mut client) = rig.site.serve("")?;
    client.run("MSET kept 1 lapsed 1")?;
    stop(server)?;
    let (server, mut client) = rig.serve("--backup-snapshot-interval 10ms")?;
    let expiry = now_ms(&mut client)? + 10_000;
    client
        .transaction(&["kept", "lapsed"].map(|key| words(&format!("PEXPIREAT {key} {expiry}"))))?;
    let second = now_ms(&mut client)? / 1000;
    wait_until("a snapshot with the expiry times", || {
        client.run("INCR changes")?;
        Ok(client.info_in("persistence", "backup_last_snapshot_time")? > second)
    })?;
    client.run("CONFIG SET backup-snapshot-interval 1d")?;
    expect(&mut client, "PERSIST kept", "(integer) 1")?;
    let before = moment(&mut client)?;
    wait_until("the expiry", || Ok(now_ms(&mut client)? > expiry))?;
    stop(server)?;
    let restored = &mut rig.restored(Backend::Embedded, &format!("--to {before}"))?;
    expect(&mut restored.client, "MGET kept lapsed", "1) \"1\"\n2) (nil)")
}

fn one_front_end(rig: &Rig) -> Result<()> {
    let (_oldest, mut plain) = rig.site.serve("")?;
    let (writer, mut first) = rig.serve("")?;
    let (_standby, mut second) = rig.serve("")?;
    let statuses =
        [&mut plain, &mut first, &mut second].map(|client| info(client, "backup_status").ok());
    ensure!(statuses == ["off", "ok", "standby"].map(|it| Some(it.into())), "{statuses:?}");
    plain.run("SET before 1")?;
    stop(writer)?;
    plain.run("SET after 1")?;
    await_info(&mut second, "backup_status", "ok")?;
    await_backup(&mut second)?;
    ensure!(rig.pieces("manifest.zst")?.len() == 1, "the takeover has needed a snapshot");
    contents::compare(&read(&mut plain)?, &read(&mut rig.restored(Backend::Tikv, "")?.client)?)
}
