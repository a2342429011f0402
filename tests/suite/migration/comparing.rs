//! `rutile compare`.

use std::process::Command;

use anyhow::{Result, ensure};
use rutiledb::Config;

use super::contents::{populate, populate_arrays, run_all};
use super::{Place, Test};
use crate::support::backend::{Backend, Deployment};
use crate::support::child::Child;
use crate::support::client::{Client, words};
use crate::support::redis::Redis;

pub const TESTS: &[Test] = &[
    ("compare_names_each_kind_of_difference", |backend| {
        let place = Place::new(Backend::Embedded)?;
        let other = place.serve(&[])?;
        each_difference(backend, other.last()?, &other.url()?)
    }),
    ("compare_sees_through_the_encodings_of_redis", |backend| {
        let redis = Redis::start(&[])?;
        each_difference(backend, redis.connect(0)?, &format!("redis://{}", redis.addresses()[0]))
    }),
    ("compare_exits_as_diff_does", exits_as_diff_does),
];

/// How many keys were compared, and the line about each that differs.
pub fn differences(first: &str, second: &str) -> Result<(u64, Vec<String>)> {
    let mut lines = Vec::new();
    let comparison = rutiledb::compare(&Config::default(), [first, second], &mut |line| {
        lines.push(line.to_owned());
        Ok(())
    })?;
    ensure!(comparison.differing == lines.len() as u64);
    Ok((comparison.keys, lines))
}

fn each_difference(backend: Backend, mut other: Client, other_url: &str) -> Result<()> {
    let place = Place::new(backend)?;
    let running = place.serve(&[])?;
    let mut client = running.last()?;
    for side in [&mut client, &mut other] {
        populate(side)?;
        populate_arrays(side)?;
        // Its last entry has the time as its id.
        run_all(side, &["SELECT 2", "DEL stream3000"].map(words))?;
        let entries = (1..600).map(|n| words(&format!("XADD long {n}-0 a 1")));
        run_all(side, &Vec::from_iter(entries))?;
    }
    let (keys, lines) = differences(other_url, &running.url()?)?;
    ensure!(
        keys == client.run("DBSIZE")?.integer()? as u64 && lines.is_empty(),
        "{keys}: {lines:?}"
    );

    // The changes to large values are beyond their first page.
    let changes = [
        ("ARSET dense 39000 x", "dense\": the values differ"),
        (
            "HPEXPIREAT expiring3000 8000000000124 FIELDS 1 f77",
            "expiring3000\": the fields' expiry differs",
        ),
        ("SET extra 1", "extra\": only in the second"),
        ("HSET hash3000 f2999 x", "hash3000\": the values differ"),
        ("SET list1 x", "list1\": the types differ: list and string"),
        ("LSET list3000 5000 x", "list3000\": the values differ"),
        ("XDEL long 590-0", "long\": the values differ"),
        ("DEL number", "number\": only in the first"),
        ("SREM set3000 m17", "set3000\": the values differ"),
        ("SETRANGE sparse 4000000 x", "sparse\": the values differ"),
        ("XACK stream100 busy 1-5", "stream100\": the consumer groups differ"),
        ("PERSIST zset1", "zset1\": the expiry differs: 8000000000456 and none"),
        ("ZINCRBY zset3000 0.001 m2000", "zset3000\": the values differ"),
    ];
    run_all(&mut client, &changes.map(|(line, _)| words(line)))?;
    let lines = differences(other_url, &running.url()?)?.1;
    ensure!(lines == changes.map(|(_, line)| format!("db 2 \"{line}")), "{lines:#?}");
    Ok(())
}

fn exits_as_diff_does(backend: Backend) -> Result<()> {
    let place = Place::new(backend)?;
    let running = place.serve(&["--requirepass", "open/sesame"])?;
    let lines = ["AUTH open/sesame", "SET a 1", "SELECT 1", "SET a 1", "SELECT 2", "SET a 2"];
    run_all(&mut running.last()?, &lines.map(words))?;
    let url = running.url()?.replace("//", "//:open%2Fsesame@");
    let neither = differences(&format!("{url}/99"), &format!("{url}/99"));
    ensure!(neither.is_err_and(|error| error.to_string().contains("neither side")));
    let mut command = Command::new(env!("CARGO_BIN_EXE_rutile"));
    let as_user = running.url()?.replace("//", "//default@");
    command.env("REDISCLI_AUTH", "open/sesame").args(["compare", &as_user, &running.url()?]);
    ensure!(Child::spawn(&mut command)?.wait_for_exit()?.success());
    for (second, status, text) in [
        (format!("{url}/1"), 0, "compared 1 keys, and all are equal"),
        (format!("{url}/2"), 1, "db 0 \"a\": the values differ\ncompared 1 keys, and 1 differ"),
        (format!("{url}/99"), 1, "only in the first"),
        (
            format!("{}/1", url.replace("open", "shut")),
            2,
            "the password was refused with WRONGPASS",
        ),
        (format!("{}/1", running.url()?), 2, "NOAUTH"),
        (format!("{url}/x"), 2, "a URL must look like"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rutile"));
        command.env_remove("REDISCLI_AUTH").args(["compare", &format!("{url}/0"), &second]);
        let mut child = Child::spawn(&mut command)?;
        let (exit, log) = (child.wait_for_exit()?, child.log()?);
        ensure!(
            exit.code() == Some(status) && log.contains(text) && !log.contains("sesame"),
            "{log}"
        );
    }
    Ok(())
}
