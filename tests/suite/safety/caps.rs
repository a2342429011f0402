//! Nothing is trimmed against what the operator has said, or by a user without the right to.

use anyhow::{Result, ensure};

use super::site::{Site, logged, login, option, stop};
use super::{BOTH, EMBEDDED, Test};
use crate::migration::expect;
use crate::support::client::Client;

pub const TESTS: &[Test] = &[
    ("an_exact_name_beats_any_pattern", EMBEDDED, an_exact_name_beats_any_pattern),
    ("an_import_arms_nothing_that_is_turned_off", BOTH, an_import_arms_nothing_that_is_turned_off),
    ("an_import_brings_no_eviction_policy", EMBEDDED, an_import_brings_no_eviction_policy),
    (
        "an_import_leaves_the_limit_and_the_policy",
        EMBEDDED,
        an_import_leaves_the_limit_and_the_policy,
    ),
    (
        "a_stored_policy_ignores_an_old_maxmemory",
        EMBEDDED,
        a_stored_policy_ignores_an_old_maxmemory,
    ),
    ("an_import_leaves_given_exemptions", EMBEDDED, an_import_leaves_given_exemptions),
    ("zcap_lines_apply_when_they_change", BOTH, zcap_lines_apply_when_they_change),
    ("trimming_needs_the_right_to_write", EMBEDDED, trimming_needs_the_right_to_write),
];

fn an_exact_name_beats_any_pattern(site: &Site) -> Result<()> {
    let (_server, mut client) = site.serve("")?;
    for line in ["ZCAP SET tl:[0-9]* 1", "ZCAP SET tl:1 1000", r"ZCAP SET tl:2\* 1000"] {
        client.run(line)?;
    }
    for (key, kept) in [("tl:1", 3), ("tl:2*", 3), ("tl:11", 1)] {
        client.run(&format!("ZADD {key} 1 a 2 b 3 c"))?;
        expect(&mut client, &format!("ZCARD {key}"), &format!("(integer) {kept}"))?;
    }
    Ok(())
}

fn an_import_arms_nothing_that_is_turned_off(site: &Site) -> Result<()> {
    const OFF: &str = "--zset-auto-del-threshold 0";
    let (server, mut client) = site.serve("")?;
    client.run("CONFIG SET zset-auto-del-threshold 2")?;
    stop(server)?;
    site.run("export backup.rdb")?;
    let (server, mut client) = site.serve("")?;
    client.run("CONFIG UNSET zset-auto-del-threshold")?;
    stop(server)?;
    for (importing, serving, threshold) in [(OFF, "", "0"), ("", OFF, "0"), ("", "", "2")] {
        site.run(&format!("import backup.rdb --replace {importing}"))?;
        let (server, mut client) = site.serve(serving)?;
        let found = option(&mut client, "zset-auto-del-threshold")?;
        ensure!(found == threshold, "{found} after {importing:?}, with {serving:?}");
        stop(server)?;
    }
    // CONFIG SET is the operator's own word.
    let (_server, mut client) = site.serve(OFF)?;
    expect(&mut client, "ZSETAUTODEL 0 0", "(error) ERR nothing to enforce")?;
    client.run("CONFIG SET zset-auto-del-threshold 2")?;
    expect(&mut client, "ZSETAUTODEL 0 0", "OK")
}

fn an_import_brings_no_eviction_policy(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("")?;
    client.run("CONFIG SET maxmemory-policy allkeys-lru")?;
    client.run("SET key value")?;
    stop(server)?;
    site.run("export backup.rdb")?;
    site.run("import backup.rdb --dir other")?;
    let (_server, mut client) = site.serve("--dir other --maxmemory 1")?;
    ensure!(option(&mut client, "maxmemory-policy")? == "noeviction");
    expect(&mut client, "EXISTS key", "(integer) 1")
}

fn an_import_leaves_the_limit_and_the_policy(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("")?;
    client.run("CONFIG SET max-data-size 1mb maxmemory-samples 7")?;
    stop(server)?;
    site.run("export backup.rdb")?;
    let (server, mut client) = site.serve("")?;
    client.run("CONFIG SET max-data-size 2mb maxmemory-policy noeviction maxmemory-samples 8")?;
    stop(server)?;
    site.run("import backup.rdb --replace")?;
    let (_server, mut client) = site.serve("--maxmemory-policy allkeys-lru")?;
    for (name, value) in [
        ("max-data-size", "2097152"),
        ("maxmemory-policy", "noeviction"),
        ("maxmemory-samples", "7"),
    ] {
        let found = option(&mut client, name)?;
        ensure!(found == value, "{name} is {found}");
    }
    Ok(())
}

fn a_stored_policy_ignores_an_old_maxmemory(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("--maxmemory 1mb")?;
    client.run("CONFIG SET maxmemory 64mb maxmemory-policy allkeys-lru")?;
    ensure!(client.info_in("memory", "max_data_size")? == 64 << 20);
    stop(server)?;
    let (_server, mut client) = site.serve("--maxmemory 1mb")?;
    ensure!(client.info_in("memory", "max_data_size")? == 0);
    client.run("CONFIG SET maxmemory 32mb")?;
    ensure!(client.info_in("memory", "max_data_size")? == 32 << 20);
    Ok(())
}

fn an_import_leaves_given_exemptions(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("")?;
    client.run("ZCAP SET feed:* 1")?;
    stop(server)?;
    site.run("export backup.rdb")?;
    site.write("rutile.conf", "zcap feed:staff NONE\n")?;
    stop(site.serve("rutile.conf")?.0)?;
    site.run("import backup.rdb --replace")?;
    // Without the line, this start sees what a front end that had kept running would.
    let (_server, mut client) = site.serve("")?;
    for (key, kept) in [("feed:staff", 2), ("feed:1", 1)] {
        client.run(&format!("ZADD {key} 1 a 2 b"))?;
        expect(&mut client, &format!("ZCARD {key}"), &format!("(integer) {kept}"))?;
    }
    Ok(())
}

fn zcap_lines_apply_when_they_change(site: &Site) -> Result<()> {
    let cap = |client: &mut Client, key: &str| {
        client.call(vec!["ZCAP".into(), "GET".into(), key.into()])?.items()?[1].integer()
    };
    let others = "zcap \"a b*\" 7 TAIL MAXAGE 60 DB 2\n";
    site.write("rutile.conf", format!("zcap feed:* 2\n{others}"))?;
    let (server, mut client) = site.serve("rutile.conf")?;
    client.run("ZADD feed:1 1 a 2 b 3 c")?;
    expect(&mut client, "ZCARD feed:1", "(integer) 2")?;
    client.run("ZCAP SET feed:* 1000")?;
    client.run("SELECT 2")?;
    ensure!(cap(&mut client, "a bc")? == 7);
    stop(server)?;
    for (line, expected, remark) in [
        ("zcap feed:* 2", 1000, "outranks its `zcap` line"),
        ("zcap feed:* 5", 5, "listening"),
        ("", 5, "has no `zcap` line any more"),
    ] {
        site.write("rutile.conf", format!("{line}\n{others}"))?;
        let (server, mut client) = site.serve("rutile.conf")?;
        ensure!(cap(&mut client, "feed:1")? == expected, "after {line:?}");
        logged(&server.child, remark)?;
        stop(server)?;
    }
    Ok(())
}

fn trimming_needs_the_right_to_write(site: &Site) -> Result<()> {
    let users =
        "--user feeds on nopass ~feed:* %R~* +@all --user reader on nopass ~* +@all -@write";
    let server = site.start(users)?;
    let (mut feeds, mut reader) = (login(&server, "feeds any")?, login(&server, "reader any")?);
    for line in
        ["ZCAP SET feed:* 5", "ZCAP SET feed:[ab]? 5", "ZCAP SET feed:1 5", "ZCAP DEL feed:1"]
    {
        expect(&mut reader, line, "(error) NOPERM")?;
        feeds.run(line)?;
    }
    for line in [
        "ZCAP SET * 1",
        "ZCAP SET fee* 1",
        "ZCAP SET feed?x 1",
        "ZCAP DEL orders",
        "ZSETAUTODEL 0 0",
        "CONFIG SET timeout 0 ZSET-auto-del-threshold 1",
        "CONFIG UNSET zset-auto-del-threshold",
    ] {
        expect(&mut feeds, line, "(error) NOPERM")?;
        expect(&mut reader, line, "(error) NOPERM")?;
    }
    // A trial changes nothing, but shows keys' names.
    expect(&mut feeds, "ZCAP TRY * 1", "(error) NOPERM")?;
    reader.run("ZCAP TRY * 1")?;
    reader.run("CONFIG SET timeout 0").map(drop)
}
