//! A start on Redis's folder, and imports of append-only files.

use std::fs;

use anyhow::{Result, ensure};
use rutile_rdb::{Head, Writer};

use super::site::{Site, logged, stop, walk};
use super::{BOTH, EMBEDDED, TIKV, Test};
use crate::migration::expect;
use crate::migration::master::{Master, file_of};
use crate::support::client::{encode, words};

pub const TESTS: &[Test] = &[
    ("a_new_store_loads_the_snapshot_once", EMBEDDED, a_new_store_loads_the_snapshot_once),
    ("a_bad_snapshot_stops_the_start", EMBEDDED, a_bad_snapshot_stops_the_start),
    ("an_unloaded_snapshot_is_never_replaced", BOTH, an_unloaded_snapshot_is_never_replaced),
    ("appendonly_chooses_the_files", EMBEDDED, appendonly_chooses_the_files),
    ("a_replicas_folder_goes_on_following", EMBEDDED, a_replicas_folder_goes_on_following),
    ("a_new_namespace_names_the_import", TIKV, a_new_namespace_names_the_import),
    ("append_only_files_are_imported_whole", BOTH, append_only_files_are_imported_whole),
    ("a_part_of_them_is_refused", EMBEDDED, a_part_of_them_is_refused),
];

const MANIFEST: &str = "appendonlydir/appendonly.aof.manifest";
const BASE: &str = "appendonlydir/appendonly.aof.2.base.rdb";
const LAST: &str = "appendonlydir/appendonly.aof.3.incr.aof";

fn commands(lines: &[&str]) -> Vec<u8> {
    encode(&Vec::from_iter(lines.iter().map(|line| words(line))))
}

/// `marker` is the AUX field that says what kind of append-only file this starts.
fn base(marker: &str) -> Result<Vec<u8>> {
    let mut writer = Writer::file(Vec::new())?;
    writer.aux(marker.as_bytes(), b"1")?;
    writer.begin(b"n", Head::WholeString(b"1"))?;
    writer.expiry(5)?;
    writer.begin(b"prolonged", Head::WholeString(b"yes"))?;
    Ok(writer.finish()?)
}

fn later() -> [Vec<u8>; 2] {
    let first =
        ["SELECT 0", "INCR n", "PERSIST prolonged", "SET gone 1 PXAT 7", "SELECT 1", "SET a 1"];
    let second = [
        "SELECT 2",
        "SET flushed 1",
        "FLUSHDB",
        "MULTI",
        "SWAPDB 1 3",
        "SELECT 0",
        "INCR n",
        "EXEC",
    ];
    [[b"#TS:1700000000\r\n".to_vec(), commands(&first)].concat(), commands(&second)]
}

fn write_append_only_files(site: &Site) -> Result<()> {
    let manifest = "file appendonly.aof.1.base.rdb seq 1 type h\r\nfile appendonly.aof.2.base.rdb seq 2 type b\n\
        file \"appendonly.aof.2.incr.aof\" seq 2 type i\nfile appendonly.aof.3.incr.aof seq 3 type i startoffset 9\n";
    site.write(MANIFEST, manifest)?;
    site.write(BASE, base("aof-base")?)?;
    site.write("appendonlydir/appendonly.aof.2.incr.aof", &later()[0])?;
    site.write(LAST, &later()[1])
}

fn has_all_writes(site: &Site, options: &str) -> Result<()> {
    let (server, mut client) = site.serve(options)?;
    expect(&mut client, "MGET n prolonged", "1) \"3\"\n2) \"yes\"")?;
    let keyspace = client.run("INFO keyspace")?;
    let expected = "# Keyspace\r\ndb0:keys=2,expires=0,avg_ttl=0,subexpiry=0\r\ndb3:keys=1,expires=0,avg_ttl=0,subexpiry=0\r\n";
    ensure!(keyspace.bytes()? == expected.as_bytes(), "{keyspace}");
    stop(server)
}

fn a_new_store_loads_the_snapshot_once(site: &Site) -> Result<()> {
    site.write("redis.conf", "dir ./\nappendonly no\nrequirepass pw\nsave 3600 1\n")?;
    // A store that has only been started is still new.
    site.start("redis.conf --save ''")?.kill()?;
    let file = file_of(&[("a", None), ("b", None), ("expired", Some(1))])?;
    site.write("dump.rdb", &file)?;
    let (server, mut client) = site.serve("redis.conf")?;
    logged(&server.child, "loaded 2 keys")?;
    client.run("AUTH pw")?;
    expect(&mut client, "MGET a b", "1) \"a\"\n2) \"b\"")?;
    stop(server)?;
    ensure!(site.read("dump.rdb")? == file, "the file has changed, with nothing new to save");

    let (mut server, mut client) = site.serve("redis.conf")?;
    client.run("AUTH pw")?;
    client.run("DEL a b")?;
    server.kill()?;
    let (_server, mut client) = site.serve("redis.conf")?;
    client.run("AUTH pw")?;
    expect(&mut client, "DBSIZE", "(integer) 0")?;
    expect(&mut client, "SAVE", "OK")
}

fn a_bad_snapshot_stops_the_start(site: &Site) -> Result<()> {
    let file = file_of(&[("a", None), ("b", None)])?;
    site.write("dump.rdb", &file[..file.len() - 12])?;
    site.refused("--dir .", &["dump.rdb", "the data ends early"])?;
    ensure!(site.read("dump.rdb")? == file[..file.len() - 12]);
    site.write("dump.rdb", &file)?;
    expect(&mut site.start("--dir .")?.connect()?, "DBSIZE", "(integer) 2")
}

fn an_unloaded_snapshot_is_never_replaced(site: &Site) -> Result<()> {
    let (server, mut client) = site.serve("--dir .")?;
    client.run("SET mine 1")?;
    let file = file_of(&[("theirs", None)])?;
    site.write("dump.rdb", &file)?;
    expect(&mut client, "SAVE", "(error) ERR cannot save")?;
    expect(&mut client, "BGSAVE", "(error) ERR cannot save")?;
    expect(&mut client, "SHUTDOWN SAVE", "(error) ERR Errors trying to SHUTDOWN")?;
    client.run("SET mine 2")?;
    stop(server)?;
    let (server, mut client) = site.serve("--dir . --save 1 1")?;
    logged(&server.child, "neither written nor loaded")?;
    expect(&mut client, "KEYS *", "1) \"mine\"")?;
    stop(server)?;
    site.refused("export dump.rdb --dir .", &["neither written nor loaded"])?;
    ensure!(site.read("dump.rdb")? == file);
    Ok(())
}

fn appendonly_chooses_the_files(site: &Site) -> Result<()> {
    write_append_only_files(site)?;
    site.refused("--dir .", &["`appendonly yes`"])?;
    site.write("dump.rdb", file_of(&[("older", None)])?)?;
    // Redis has crashed within a transaction.
    site.write(
        LAST,
        [later()[1].clone(), commands(&["MULTI", "INCR n"]), b"*2\r\n$4\r\nIN".into()].concat(),
    )?;
    let theirs = || -> Result<Vec<Vec<u8>>> {
        let files =
            walk(&site.path("appendonlydir"))?.into_iter().skip(1).chain([site.path("dump.rdb")]);
        files.map(|path| Ok(fs::read(path)?)).collect()
    };
    let before = theirs()?;
    site.refused("--dir . --appendonly yes --aof-load-truncated no", &["ends early"])?;
    has_all_writes(site, "--dir . --appendonly yes --save 1 1")?;
    has_all_writes(site, "--dir . --appendonly yes")?;
    ensure!(theirs()? == before, "Redis's files have changed");

    fs::remove_dir_all(site.path("store"))?;
    fs::remove_file(site.path("commits"))?;
    expect(&mut site.start("--dir . --appendonly no")?.connect()?, "KEYS *", "1) \"older\"")
}

fn a_replicas_folder_goes_on_following(site: &Site) -> Result<()> {
    site.write("dump.rdb", file_of(&[("old", None)])?)?;
    let master = Master::start()?;
    let (_server, mut client) =
        site.serve(&format!("--dir . --slaveof 127.0.0.1 {}", master.port()?))?;
    expect(&mut client, "KEYS *", "1) \"old\"")?;
    let (mut link, _) = master.accept()?;
    link.send_snapshot(&file_of(&[("new", None)])?, 0)?;
    link.apply(&["PING"])?;
    expect(&mut client, "KEYS *", "1) \"new\"")
}

fn a_new_namespace_names_the_import(site: &Site) -> Result<()> {
    site.write("dump.rdb", file_of(&[("a", None)])?)?;
    site.refused("--dir .", &["rutile import", "dump.rdb"])?;
    site.run("import dump.rdb --dir .")?;
    let (_server, mut client) = site.serve("--dir .")?;
    expect(&mut client, "GET a", "\"a\"")?;
    expect(&mut client, "SAVE", "OK")
}

fn append_only_files_are_imported_whole(site: &Site) -> Result<()> {
    write_append_only_files(site)?;
    let [first, second] = later();
    site.write("preamble.aof", [base("aof-preamble")?, first.clone(), second.clone()].concat())?;
    site.write("plain.aof", [commands(&["MSET n 1 prolonged yes"]), first, second].concat())?;
    for source in [MANIFEST, "appendonlydir", ".", "preamble.aof", "plain.aof"] {
        let printed = site.run(&format!("import {source} --replace"))?;
        ensure!(printed.contains("imported 3 keys, and left out 1 "), "{source}: {printed}");
        has_all_writes(site, "")?;
    }
    site.refused("import appendonlydir", &["not empty"])?;
    let left = walk(&site.path("rutile-data"))?;
    ensure!(left.iter().all(|path| !path.to_string_lossy().contains("temp-")), "{left:?}");
    Ok(())
}

fn a_part_of_them_is_refused(site: &Site) -> Result<()> {
    write_append_only_files(site)?;
    site.write("renamed.rdb", site.read(BASE)?)?;
    for part in [BASE, LAST, "renamed.rdb"] {
        site.refused(&format!("import {part}"), &["only one of Redis's append-only files"])?;
    }
    let whole = site.read(LAST)?;
    for (last, cause) in [
        (whole[..whole.len() - 3].to_vec(), "ends early"),
        ([&whole[..], &[0; 50]].concat(), "damaged"),
        ([whole.clone(), commands(&["CF.ADD a 1"])].concat(), "CF.ADD"),
    ] {
        site.write(LAST, last)?;
        site.refused("import appendonlydir", &["incr.aof", "after offset", cause])?;
    }
    fs::remove_file(site.path(LAST))?;
    site.refused("import appendonlydir", &["3.incr.aof\" is missing"])?;
    expect(&mut site.start("")?.connect()?, "DBSIZE", "(integer) 0")
}
