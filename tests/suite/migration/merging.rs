//! Importing several files, into a database that has keys, and past keys that cannot be loaded.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use rutile_rdb::{Head, StreamId, StreamInfo, Version, Writer};

use super::contents::run_all;
use super::master::file_of;
use super::{Place, Test, expect};
use crate::support::backend::{self, Backend};
use crate::support::child::Child;
use crate::support::client::{encode, words};

pub const TESTS: &[Test] = &[
    ("several_files_are_imported_as_one", several_files),
    ("a_merge_adds_keys_and_refuses_clashes", merge),
    ("bad_keys_are_named_and_skipped_by_choice", bad_keys),
];

/// Runs `rutile import` in the place's folder, and checks its outcome and all that it must print.
fn import(place: &Place, line: &str, succeeds: bool, texts: &[&str]) -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rutile"));
    command.current_dir(place.folder.path()).arg("import").args(line.split(' '));
    let mut child = Child::spawn(command.args(place.args()?))?;
    let (status, log) = (child.wait_for_exit()?, child.log()?);
    ensure!(
        status.success() == succeeds && texts.iter().all(|it| log.contains(it)),
        "{line}: {log}"
    );
    Ok(())
}

fn check(place: &Place, lines: &[(&str, &str)]) -> Result<()> {
    let running = place.serve(&[])?;
    let mut client = running.last()?;
    lines.iter().try_for_each(|(line, reply)| expect(&mut client, line, reply))?;
    drop(running);
    backend::check(place.config(&[])?)
}

fn several_files(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    for name in ["one", "two"] {
        let mut file = Writer::file_in(Version::LATEST, Vec::new())?;
        file.library(
            b"#!lua name=shop\nredis.register_function('answer', function() return 42 end)",
        )?;
        file.begin(name.as_bytes(), Head::WholeString(b"1"))?;
        fs::write(place.file(name), file.finish()?)?;
    }
    fs::write(place.file("log.aof"), encode(&["SELECT 5", "SET one 5"].map(words)))?;
    fs::write(place.file("cut.rdb"), "")?;
    fs::write(place.file("rutile.conf"), "databases 8\n")?;
    let clash = "key \"one\" is in database 0 already";
    import(&place, "one two log.aof --map-db 5:0", false, &["\"log.aof\"", clash])?;
    import(&place, "one cut.rdb", false, &["\"cut.rdb\"", "ends early"])?;
    import(&place, "one two rutile.conf --map-db 0:8", false, &["`databases` is 8"])?;
    import(&place, "one --map-db 0", false, &["FROM:TO"])?;
    import(
        &place,
        "one log.aof two rutile.conf --map-db 0:5 --map-db=5:0",
        true,
        &["imported 3 keys"],
    )?;
    check(
        &place,
        &[
            ("GET one", "\"5\""),
            ("FCALL answer 0", "(integer) 42"),
            ("SELECT 5", "OK"),
            ("MGET one two", "1) \"1\"\n2) \"1\""),
        ],
    )
}

fn merge(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let running = place.serve(&[])?;
    run_all(&mut running.last()?, &["SET k2999 mine", "SET other mine"].map(words))?;
    drop(running);
    let mut file = Writer::file(Vec::new())?;
    (0..3000)
        .try_for_each(|n| file.begin(format!("k{n}").as_bytes(), Head::WholeString(b"new")))?;
    file.expiry(8_000_000_000_000)?;
    file.begin(b"large", Head::Set { len: 2000 })?;
    (0..2000).try_for_each(|n| file.member(format!("m{n}").as_bytes()))?;
    fs::write(place.file("in.rdb"), file.finish()?)?;
    fs::write(place.file("more.rdb"), file_of(&[("more", None)])?)?;

    let clash = "key \"k2999\" is in database 0 already";
    import(&place, "in.rdb", false, &["`rutile import --merge`"])?;
    import(&place, "in.rdb --merge --replace", false, &["cannot be used with"])?;
    import(&place, "in.rdb --merge", false, &[clash])?;
    check(&place, &[("DBSIZE", "(integer) 2")])?;
    import(&place, "in.rdb --merge --map-db 0:1", true, &["imported 3001 keys"])?;
    import(
        &place,
        "in.rdb --merge --skip-clashes",
        true,
        &[clash, "imported 3000 keys, skipped 1"],
    )?;
    import(&place, "more.rdb --merge", true, &["imported 1 keys"])?;
    check(
        &place,
        &[
            ("DBSIZE", "(integer) 3003"),
            ("MGET k0 k2999 other", "1) \"new\"\n2) \"mine\"\n3) \"mine\""),
            ("SISMEMBER large m1999", "(integer) 1"),
            ("PEXPIRETIME large", "(integer) 8000000000000"),
            ("SELECT 1", "OK"),
            ("DBSIZE", "(integer) 3001"),
        ],
    )
}

fn bad_keys(backend: Backend) -> Result<()> {
    // Enough for an import to commit before it meets the repeated member.
    const MEMBERS: u64 = 30_000;
    let place = Place::new(backend)?;
    let mut file = Writer::file(Vec::new())?;
    file.begin(b"before", Head::WholeString(b"1"))?;
    let id = StreamId { ms: 1, seq: 1 };
    file.begin(b"miscounted", Head::Stream { nodes: 1, version: Version::default() })?;
    file.entry(id, vec!["a".into(), "1".into()])?;
    file.info(&StreamInfo { len: 3, last_id: id, ..StreamInfo::default() }, 0)?;
    file.begin(b"repeats", Head::Set { len: MEMBERS })?;
    (0..MEMBERS).try_for_each(|n| file.member(format!("{:0300}", n % (MEMBERS - 9)).as_bytes()))?;
    file.begin(b"after", Head::WholeString(b"1"))?;
    let mut file = file.finish()?;
    fs::write(place.file("in.rdb"), &file)?;
    // A module's key with one number in it, the end, and no checksum.
    fs::write(
        place.file("module.rdb"),
        b"REDIS0009\x07\x03doc\x81\0\0\0\0\0\0\0\0\x02\x05\0\xff\0\0\0\0\0\0\0\0",
    )?;
    let flipped = file.len() - 10;
    file[flipped] ^= 1;
    fs::write(place.file("flipped.rdb"), file)?;

    import(&place, "in.rdb", false, &["key \"miscounted\" is damaged", "--skip-bad-keys"])?;
    import(&place, "module.rdb", false, &["module type AAAAAAAAA, in key \"doc\""])?;
    import(&place, "flipped.rdb --skip-bad-keys", false, &["checksum does not match"])?;
    let texts = ["\"miscounted\"", "\"repeats\"", "\"doc\"", "imported 2 keys, skipped 3"];
    import(&place, "in.rdb module.rdb --skip-bad-keys", true, &texts)?;
    check(&place, &[("DBSIZE", "(integer) 2"), ("EXISTS before after", "(integer) 2")])
}
