//! LZF within RDB files, and gzip and Zstandard around files that are imported.

use std::io::Read;

use anyhow::{Result, ensure};
use flate2::read::GzEncoder;

use super::{EMBEDDED, Rig, Test, read};
use crate::migration::{contents, expect};
use crate::safety::site::stop;
use crate::support::backend::Deployment;
use crate::support::client::{encode, words};
use crate::support::redis::Redis;

pub const TESTS: &[Test] = &[
    ("compressed_files_are_imported_unless_they_are_cut", EMBEDDED, importing),
    ("redis_loads_compressed_strings", EMBEDDED, loading),
];

/// Writes `packed.rdb` and `plain.rdb`.
fn export(rig: &Rig) -> Result<contents::Contents> {
    let (server, mut client) = rig.site.serve("")?;
    contents::populate(&mut client)?;
    let expected = read(&mut client)?;
    stop(server)?;
    rig.site.run("export packed.rdb")?;
    rig.site.run("export plain.rdb --rdbcompression no")?;
    let (packed, plain) = (rig.site.read("packed.rdb")?.len(), rig.site.read("plain.rdb")?.len());
    ensure!(packed * 10 < plain, "compression has made {packed} bytes of {plain}");
    Ok(expected)
}

fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut packed = Vec::new();
    GzEncoder::new(bytes, flate2::Compression::fast()).read_to_end(&mut packed)?;
    Ok(packed)
}

fn importing(rig: &Rig) -> Result<()> {
    let (site, expected) = (&rig.site, export(rig)?);
    let file = site.read("packed.rdb")?;
    let (first, second) = file.split_at(file.len() / 2);
    for (name, packed) in [
        ("dump.rdb.gz", [gzip(first)?, gzip(second)?].concat()),
        ("dump.rdb.zst", [zstd::encode_all(first, 1)?, zstd::encode_all(second, 1)?].concat()),
    ] {
        site.write(name, &packed[..packed.len() - 2])?;
        site.refused(&format!("import {name} --dir {name}.data"), &["cannot decompress it"])?;
        site.write(name, packed)?;
        site.run(&format!("import {name} --dir {name}.data"))?;
        let (_server, mut client) = site.serve(&format!("--dir {name}.data"))?;
        contents::compare(&expected, &read(&mut client)?)?;
    }
    site.write("appendonly.aof.gz", gzip(&encode(&["SET n 1", "INCR n"].map(words)))?)?;
    site.run("import appendonly.aof.gz --dir commands")?;
    let (_server, mut client) = site.serve("--dir commands")?;
    expect(&mut client, "GET n", "\"2\"")
}

fn loading(rig: &Rig) -> Result<()> {
    let (expected, folder) = (export(rig)?, rig.site.path(".").display().to_string());
    let redis = Redis::start(&["--dir", &folder, "--dbfilename", "packed.rdb"].map(String::from))?;
    contents::compare(&expected, &read(&mut redis.connect(0)?)?)
}
