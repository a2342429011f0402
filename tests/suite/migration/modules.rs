//! JSON documents and Bloom filters on their way in and out. Redis has them only with its modules.

use std::fs;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};

use super::comparing::differences;
use super::contents::{self, compare, populate_modules, run_all};
use super::imports::sample;
use super::real::{QUICK_SYNC, follow_beside};
use super::{Place, Test, expect};
use crate::differential::random_module_commands;
use crate::support::backend::{Backend, Deployment};
use crate::support::client::{Client, words};
use crate::support::redis::Redis;
use crate::support::{scaled, seeds};

pub const TESTS: &[Test] = &[
    ("json_in_a_recorded_file_is_read", recorded_file),
    ("documents_and_filters_are_exported_and_imported", own_file),
    ("compare_looks_into_documents_and_filters", comparing),
    ("documents_and_filters_come_in_a_file_of_redis_modules_and_go_back", files),
    ("payloads_go_to_redis_modules_and_come_back", payloads),
    ("redis_modules_are_followed", following),
];

/// Redis 8.8 saved the file after those commands. It has an array of each type of number that
/// RedisJSON packs.
fn recorded_file(backend: Backend) -> Result<()> {
    let (direct, imported) = (Place::new(Backend::Embedded)?, Place::new(backend)?);
    imported.import(&sample("redis-8.8.0-json.rdb"), false)?;
    let (direct, imported) = (direct.serve(&[])?, imported.serve(&[])?);
    let script = fs::read_to_string(sample("json-commands.txt"))?;
    run_all(&mut direct.last()?, &Vec::from_iter(script.lines().map(words)))?;
    same(&mut direct.last()?, &mut imported.last()?)
}

fn same(expected: &mut Client, actual: &mut Client) -> Result<()> {
    compare(&contents::read(expected, &[])?, &contents::read(actual, &[])?)
}

fn export(place: &Place, name: &str) -> Result<()> {
    rutiledb::export(&place.config(&[])?, &place.file(name), &AtomicBool::new(false)).map(drop)
}

fn own_file(backend: Backend) -> Result<()> {
    let (source, target) = (Place::new(backend)?, Place::new(backend)?);
    let running = source.serve(&[])?;
    populate_modules(&mut running.last()?)?;
    let expected = contents::read(&mut running.last()?, &[])?;
    drop(running);
    export(&source, "out.rdb")?;
    target.import(&source.file("out.rdb"), false)?;
    let running = target.serve(&[])?;
    compare(&expected, &contents::read(&mut running.last()?, &[])?)?;
    drop(running);
    crate::support::backend::check(target.config(&[])?)
}

fn comparing(backend: Backend) -> Result<()> {
    let places = [Place::new(backend)?, Place::new(Backend::Embedded)?];
    let (first, second) = (places[0].serve(&[])?, places[1].serve(&[])?);
    populate_modules(&mut first.last()?)?;
    populate_modules(&mut second.last()?)?;
    let (keys, lines) = differences(&first.url()?, &second.url()?)?;
    ensure!(keys > 0 && lines.is_empty(), "of {keys} keys: {lines:?}");
    let changes = ["SELECT 2", "JSON.NUMINCRBY json3000 $.list[2999].id 1", "BF.ADD bloom3000 new"];
    run_all(&mut second.last()?, &changes.map(words))?;
    let (_, lines) = differences(&first.url()?, &second.url()?)?;
    let differs =
        |key| lines.iter().any(|it| it.contains(key) && it.ends_with("the values differ"));
    ensure!(lines.len() == 2 && differs("json3000") && differs("bloom3000"), "{lines:?}");
    Ok(())
}

fn files(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let folder = place.folder.path().to_str().context("not UTF-8")?;
    let source = Redis::with_modules(&["--dir", folder, "--dbfilename", "in.rdb"])?;
    let mut original = source.connect(0)?;
    populate_modules(&mut original)?;
    original.run("SAVE")?;
    place.import(&place.file("in.rdb"), false)?;
    let running = place.serve(&[])?;
    same(&mut original, &mut running.last()?).context("from Redis")?;
    let url = format!("redis://{}", source.addresses()[0]);
    let (_, lines) = differences(&url, &running.url()?)?;
    ensure!(lines.is_empty(), "{lines:?}");
    drop(running);
    export(&place, "out.rdb")?;
    let target = Redis::with_modules(&["--dir", folder, "--dbfilename", "out.rdb"])?;
    same(&mut original, &mut target.connect(0)?).context("in Redis again")
}

fn payloads(backend: Backend) -> Result<()> {
    let (redis, place) = (Redis::with_modules(&[])?, Place::new(backend)?);
    let running = place.serve(&[])?;
    let (mut there, mut here) = (redis.connect(0)?, running.last()?);
    populate_modules(&mut there)?;
    let original = contents::read(&mut there, &[])?;
    let move_all = |from: &mut Client, to: &mut Client| {
        from.run("SELECT 2")?;
        to.run("SELECT 2")?;
        for ((_, key), value) in &original {
            let payload = from.call(vec!["DUMP".into(), key.clone()])?.bytes()?.to_vec();
            let expiry = value[1].integer()?.max(0).to_string().into();
            run_all(to, &[vec!["RESTORE".into(), key.clone(), expiry, payload, "ABSTTL".into()]])?;
        }
        expect(from, "FLUSHALL", "OK")?;
        compare(&original, &contents::read(to, &[])?)
    };
    move_all(&mut there, &mut here).context("from Redis")?;
    move_all(&mut here, &mut there).context("back to Redis")
}

fn following(backend: Backend) -> Result<()> {
    // A longer run would in time empty a packed array, and adding to that crashes Redis.
    seeds(scaled(1, 10) as u64)?.try_for_each(|seed| {
        let commands = Vec::from_iter(random_module_commands(seed)?.take(3_000));
        let servers = (&Redis::with_modules(&QUICK_SYNC)?, &Redis::with_modules(&[])?);
        follow_beside(backend, servers, &commands, &[]).with_context(|| format!("SEED={seed}"))
    })
}
