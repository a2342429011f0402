//! Checks of the differential test itself: that it raises no false alarm, and misses no true one.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use super::check::{Case, Check};
use super::dice::Dice;
use super::families::hashes::RANDOM_FIELDS;
use super::families::{FAMILIES, MODULES};
use super::pair::{Call, Pair, Who};
use super::run;
use crate::support::backend::{Backend, Time};
use crate::support::client::words;
use crate::support::reply::Reply;
use crate::support::{redis, trial};

pub fn trials() -> Vec<Trial> {
    let with_redis = |name, test: fn() -> Result<()>| redis::required_by(trial(name, test));
    vec![
        with_redis("harness::redis_agrees_with_redis", redis_agrees_with_redis),
        redis::modules_required_by(trial(
            "harness::redis_modules_agree_with_themselves",
            modules_agree,
        )),
        with_redis("harness::redis_accepts_every_template", redis_accepts_every_template),
        with_redis("harness::redis_set_up_differently_is_noticed", different_set_up_is_noticed),
        with_redis("harness::redis_with_planted_data_is_noticed", planted_data_is_noticed),
        trial("harness::checks_forgive_only_what_is_open", checks_forgive_only_what_is_open),
    ]
}

fn redis_agrees_with_redis() -> Result<()> {
    super::seeds(super::DEFAULT_SEEDS)?
        .try_for_each(|seed| run::run(&mut Pair::start(Backend::Redis, &[])?, seed))
}

fn modules_agree() -> Result<()> {
    for (_, families) in MODULES {
        for seed in super::seeds(1)? {
            run::run(&mut Pair::with_modules(Backend::Redis, families)?, seed)?;
        }
    }
    Ok(())
}

/// A misspelt template would only ever compare two syntax errors.
fn redis_accepts_every_template() -> Result<()> {
    let redis = Backend::Redis.start(Time::System, &[])?;
    let (mut client, mut dice) = (redis.connect(0)?, Dice::new(0));
    for (form, template) in run::forms(FAMILIES)? {
        client.run("FLUSHALL")?;
        client.run("SELECT 0")?;
        client.run("MSET string:0 a string:1 b string:2 c")?;
        client.run("RPUSH list:0 1 2 3")?;
        client.run("ARSET array:0 0 a")?;
        client.run("XADD stream:0 5-1 a 1")?;
        client.run("XGROUP CREATE stream:0 g 0")?;
        let commands: Vec<_> = (0..50).map(|_| template.generate(&mut dice)).collect();
        let replies = client.pipeline(&commands)?;
        ensure!(!replies.iter().all(Reply::is_error), "{}: {}", form.template, replies[0]);
    }
    Ok(())
}

fn different_set_up_is_noticed() -> Result<()> {
    for (option, value) in [("--databases", "17"), ("--hash-max-listpack-value", "8")] {
        let result = run::run(&mut Pair::start(Backend::Redis, &[option.into(), value.into()])?, 0);
        let report = result.err().map(|error| error.to_string()).unwrap_or_default();
        ensure!(report.contains("SEED=0") && report.contains("differ"), "{option}: {report:?}");
    }
    Ok(())
}

fn planted_data_is_noticed() -> Result<()> {
    for change in [
        "SET new 1",
        "SET s test",
        "EXPIRE s 9999",
        "HSET h b 3",
        "HEXPIRE h 9999 FIELDS 1 a",
        "RPOPLPUSH l l",
        "SADD t c",
    ] {
        let mut pair = Pair::start(Backend::Redis, &[])?;
        pair.send(Who::Alice, &["SELECT 9", "SET s text", "HSET h a 1 b 2"].map(Call::exact))?;
        pair.send(Who::Alice, &["RPUSH l a b", "SADD t a b"].map(Call::exact))?;
        run::audit(&mut pair)?;
        pair.subject.connect(0)?.pipeline(&[words("SELECT 9"), words(change)])?;
        ensure!(run::audit(&mut pair).is_err(), "the audit missed {change}");
    }
    Ok(())
}

fn checks_forgive_only_what_is_open() -> Result<()> {
    let list = |line: &str| Reply::Array(line.split(' ').map(Reply::bulk).collect());
    let (hash, table, pack) =
        (list("a 1 b 2 c 3"), Reply::bulk("hashtable"), Reply::bulk("listpack"));
    let (pairs, fields) = (Check::LISTPACK_ORDER_OF_PAIRS, RANDOM_FIELDS);
    for (check, command, witness, expected, actual, should_pass) in [
        (pairs, "HGETALL h", &table, "a 1 b 2", "b 2 a 1", true),
        (pairs, "HGETALL h", &table, "a 1 b 2", "b 1 a 2", false),
        (pairs, "HGETALL h", &pack, "a 1 b 2", "b 2 a 1", false),
        (Check::UNORDERED, "KEYS *", &table, "a b", "b a a", false),
        (fields, "HRANDFIELD h 2", &hash, "a b", "c a", true),
        (fields, "HRANDFIELD h -2", &hash, "a b", "c c", true),
        (fields, "HRANDFIELD h 2", &hash, "a b", "c c", false),
        (fields, "HRANDFIELD h 2", &hash, "a b", "c 1", false),
        (fields, "HRANDFIELD h 2", &hash, "a b", "c", false),
        (fields, "HRANDFIELD h 1 WITHVALUES", &hash, "a 1", "c 3", true),
        (fields, "HRANDFIELD h 1 WITHVALUES", &hash, "a 1", "c 2", false),
    ] {
        let case = Case {
            command: &words(command),
            witness,
            expected: &list(expected),
            actual: &list(actual),
        };
        ensure!(check.passes(&case) == should_pass, "{command}: {actual} for {expected}");
    }
    Ok(())
}
