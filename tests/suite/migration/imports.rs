//! Importing files: those of other releases, large ones, and bad ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rutile_data::Layout;
use rutile_data::transfer::{Import, ImportOptions};
use rutile_kv::Store;
use rutile_kv_embedded::Embedded;
use rutile_kv_tikv::Tikv;
use rutile_rdb::{FileReader, Head, Writer};

use super::contents::{self, LOCAL, compare, run_all};
use super::master::file_of;
use super::{Place, Test, expect};
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::client::words;
use crate::support::wait_for;

pub const TESTS: &[Test] = &[
    ("files_of_other_releases_are_read", files_of_other_releases_are_read),
    ("a_key_spans_transactions", a_key_spans_transactions),
    ("a_bad_file_changes_nothing", a_bad_file_changes_nothing),
    ("an_abandoned_import_is_swept", an_abandoned_import_is_swept),
    ("the_program_imports_and_exports", the_program_imports_and_exports),
];

/// Each was saved by that release after the commands in `commands.txt` that it knows.
const SAMPLES: [&str; 3] = ["redis-6.2.6.rdb", "redis-8.8.0.rdb", "valkey-9.1.0.rdb"];
/// Enough members of 300 bytes for an import to commit in the middle of a key.
const MEMBERS: u64 = 25_000;

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/rdb").join(name)
}

fn files_of_other_releases_are_read(backend: Backend) -> Result<()> {
    let script = fs::read_to_string(sample("commands.txt"))?;
    for name in SAMPLES {
        let is_old = name.contains("-6.");
        let (direct, imported) = (Place::new(Backend::Embedded)?, Place::new(backend)?);
        imported.import(&sample(name), false)?;
        let (direct, imported) = (direct.serve(&[])?, imported.serve(&[])?);
        let lines = script.lines().filter(|line| !(is_old && line.starts_with("HPEXPIREAT")));
        run_all(&mut direct.last()?, &Vec::from_iter(lines.map(words)))?;
        let since_7 = ["entries-added", "max-deleted-entry-id", "entries-read", "lag"];
        let ignored = [LOCAL, if is_old { &since_7 } else { &[] }].concat();
        let [expected, actual] =
            [&direct, &imported].map(|side| contents::read(&mut side.last()?, &ignored));
        compare(&expected?, &actual?).context(name)?;
    }
    Ok(())
}

fn member(n: u64) -> Vec<u8> {
    format!("{n:0300}").into()
}

/// A sorted set whose `n`th member in the file is `order(n)`, with that as its score.
fn large_file(order: impl Fn(u64) -> u64) -> Result<Vec<u8>> {
    let mut writer = Writer::file(Vec::new())?;
    writer.expiry(8_000_000_000_000)?;
    writer.begin(b"large", Head::SortedSet { len: MEMBERS })?;
    (0..MEMBERS).map(order).try_for_each(|n| writer.scored(&member(n), n as f64))?;
    Ok(writer.finish()?)
}

fn a_key_spans_transactions(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let orders: [fn(u64) -> u64; 3] = [|n| n, |n| MEMBERS - 1 - n, |n| n * 7919 % MEMBERS];
    for order in orders {
        fs::write(place.file("in.rdb"), large_file(order)?)?;
        place.import(&place.file("in.rdb"), true)?;
        let running = place.serve(&[])?;
        let mut client = running.last()?;
        let members = client.run("ZRANGE large 0 -1")?;
        ensure!(
            members
                .items()?
                .iter()
                .map(|m| m.bytes().unwrap_or_default())
                .eq((0..MEMBERS).map(member))
        );
        for n in (0..MEMBERS).step_by(499) {
            let rank = client.call(vec!["ZRANK".into(), "large".into(), member(n)])?;
            ensure!(rank.integer()? == n as i64, "member {n} has rank {rank}");
        }
        expect(&mut client, "PEXPIRETIME large", "(integer) 8000000000000")?;
    }
    Ok(())
}

fn a_bad_file_changes_nothing(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    place.serve(&[]).and_then(|running| running.last()?.run("SET mine 1"))?;
    let (good, small) = (large_file(|n| n)?, file_of(&[("a", None)])?);
    let (end, mut flipped) = (good.len(), good.clone());
    flipped[end - 100] ^= 1;
    let mut far = Writer::file(Vec::new())?;
    far.database(16, 1, 0).and(far.begin(b"a", Head::WholeString(b"")))?;
    let mut library = Writer::file(Vec::new())?;
    library.library(b"#!lua name=broken\nnot Lua")?;
    for (file, replaces, cause) in [
        (small.clone(), false, "the database is not empty".into()),
        (good[..end - 9].into(), true, format!("at offset {}: the data ends early", end - 9)),
        (flipped, true, format!("at offset {}: the checksum does not match", end - 8)),
        (
            large_file(|n| n % (MEMBERS - 1))?,
            true,
            "key \"large\" is damaged: a member is repeated".into(),
        ),
        (file_of(&[("a", None), ("a", None)])?, true, "the key is repeated".into()),
        (far.finish()?, true, "a key is in database 16, but `databases` is 16".into()),
        (library.finish()?, true, "a library of functions: ERR Error compiling".into()),
        (
            [&small[..], b"*1\r\n"].concat(),
            true,
            format!("at offset {}: more follows", small.len()),
        ),
        (Vec::new(), true, "at offset 0: the data ends early".into()),
    ] {
        fs::write(place.file("in.rdb"), file)?;
        let error = place.import(&place.file("in.rdb"), replaces).err().context(cause.clone())?;
        ensure!(format!("{error:#}").contains(&cause), "{error:#}");
    }
    let running = place.serve(&[])?;
    expect(&mut running.last()?, "KEYS *", "1) \"mine\"")?;
    expect(&mut running.last()?, "DBSIZE", "(integer) 1")
}

pub fn open_store(place: &Place) -> Result<Box<dyn Store>> {
    Ok(match &place.cluster {
        None => Box::new(Embedded::open(
            &rutile_kv_embedded::Options::new(place.folder.path()),
            place.clock.clone(),
        )?),
        Some(_) => Box::new(open_tikv(place)?),
    })
}

pub fn open_tikv(place: &Place) -> Result<Tikv> {
    let cluster = place.cluster.as_ref().context("there is no cluster")?;
    let (client, namespace) =
        (rutile_kv_tikv::ClientConfig::new([&cluster.pd]), cluster.namespace.clone());
    let options = rutile_kv_tikv::Options { client, namespace, timeout: Duration::from_secs(30) };
    Ok(Tikv::connect(options, place.clock.clone())?)
}

fn an_abandoned_import_is_swept(backend: Backend) -> Result<()> {
    let place = Place::with_manual_clock(backend)?;
    let key_records =
        || Ok::<_, anyhow::Error>(open_store(&place)?.snapshot()?.scan(b"K", b"P", 1)?.len());
    let store = open_store(&place)?;
    let terms = ImportOptions { databases: 16, replaces: false, is_from_master: false };
    let file = fs::read(sample(SAMPLES[1]))?;
    // As after a kill, nothing cleans up.
    std::mem::forget(Import::load(
        &*store,
        Layout::open_or_initialize(&*store)?,
        terms,
        &file[..],
    )?);
    drop(store);

    let running = place.serve(&[])?;
    expect(&mut running.last()?, "DBSIZE", "(integer) 0")?;
    running.last()?.run("FLUSHALL")?;
    drop(running);
    ensure!(key_records()? > 0, "a live import was cleared");
    place.clock.advance(Duration::from_secs(301));
    wait_for("the sweeper", || {
        place.serve(&[]).map(|_running| std::thread::sleep(Duration::from_secs(1)))?;
        Ok((key_records()? == 0).then_some(()))
    })
}

fn the_program_imports_and_exports(backend: Backend) -> Result<()> {
    let run = |place: &Place, args: &[&str], file: &Path, expected: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rutile"));
        let mut child =
            Child::spawn(command.arg(args[0]).arg(file).args(&args[1..]).args(place.args()?))?;
        let (status, log) = (child.wait_for_exit()?, child.log()?);
        ensure!(log.contains(expected) && status.success() != log.contains("rutile: "), "{log}");
        Ok(())
    };
    let (source, target) = (Place::new(Backend::Embedded)?, Place::new(backend)?);
    let file = source.file("out.rdb");
    run(&source, &["export"], &file, "there is no database in")?;
    let setup = [
        "SET kept 1",
        "SET lapsed 1 PX 1",
        "ZCAP SET feed 3",
        "CONFIG SET notify-keyspace-events KA",
    ];
    let running = source.serve(&["--requirepass", "sesame"])?;
    let users = ["AUTH sesame", "ACL SETUSER ann on >secret ~* +get"];
    run_all(&mut running.last()?, &Vec::from_iter(users.into_iter().chain(setup).map(words)))?;
    drop(running);
    run(&source, &["export"], source.folder.path(), "it is not a regular file")?;
    run(&source, &["export"], &file, "exported 1 keys")?;

    target.serve(&[]).and_then(|running| running.last()?.run("ZCAP SET feed 4"))?;
    run(&target, &["import"], &file, "differ on")?;
    run(&target, &["import", "--replace"], &file, "imported 1 keys")?;
    let running = target.serve(&[])?;
    let mut client = running.last()?;
    expect(&mut client, "GET kept", "(error) NOAUTH")?;
    client.run("AUTH sesame")?;
    expect(
        &mut client,
        "CONFIG GET notify-keyspace-events",
        "1) \"notify-keyspace-events\"\n2) \"AK\"",
    )?;
    client.run("ZADD feed 1 a 2 b 3 c 4 d")?;
    expect(&mut client, "ZCARD feed", "(integer) 3")?;
    client.run("AUTH ann secret")?;
    expect(&mut client, "GET kept", "\"1\"")
}

/// Every cut and a flipped bit in every byte give an error, and none a panic.
pub fn every_byte_counts() -> Result<()> {
    let is_sound = |file: &[u8]| {
        let read = FileReader::open(file).and_then(|mut reader| {
            while reader.item()?.is_some() {}
            Ok(())
        });
        read.is_ok()
    };
    for name in SAMPLES {
        let mut file = fs::read(sample(name))?;
        ensure!(is_sound(&file), "{name} is refused");
        for offset in 0..file.len() {
            ensure!(!is_sound(&file[..offset]), "{name} passes when cut at {offset}");
            file[offset] ^= 1 << (offset % 8);
            ensure!(!is_sound(&file), "{name} passes with byte {offset} changed");
            file[offset] ^= 1 << (offset % 8);
        }
    }
    Ok(())
}
