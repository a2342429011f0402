//! Nothing is trimmed against what the operator has said, or by a user without the right to.

use anyhow::{Result, ensure};

use super::site::{Site, login, option, stop};
use super::{BOTH, EMBEDDED, Test};
use crate::migration::expect;

pub const TESTS: &[Test] = &[
    ("an_exact_name_beats_any_pattern", EMBEDDED, an_exact_name_beats_any_pattern),
    ("an_import_arms_nothing_that_is_turned_off", BOTH, an_import_arms_nothing_that_is_turned_off),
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
    reader.run("CONFIG SET timeout 0").map(drop)
}
