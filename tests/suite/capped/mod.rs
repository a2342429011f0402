//! Capped sorted sets, where a transcript cannot show it: races, hours of the day, and kills.

mod passes;
mod recovery;
mod writers;

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::{Client, Command, words};
use crate::support::reply::Reply;
use crate::support::{trial, wait_for};

type Test = (&'static str, fn(&dyn Deployment) -> Result<()>);

pub fn trials() -> Vec<Trial> {
    let mut trials = recovery::trials();
    for &backend in Backend::RUTILE {
        for (name, test) in [writers::TESTS, passes::TESTS].concat() {
            let name = format!("capped::{}::{name}", backend.name());
            trials.push(trial(name, move || test(&*backend.start(Time::Manual, &[])?)));
        }
    }
    trials
}

/// Adds the members `m1` to `m{count}`, each with its number as its score.
fn filling(key: &str, count: i64) -> Command {
    let members: Vec<_> = (1..=count).map(|n| format!("{n} m{n}")).collect();
    words(&format!("ZADD {key} {}", members.join(" ")))
}

/// Makes the sets `set:0` and so on.
fn fill_sets(client: &mut Client, sets: i64, members: i64) -> Result<()> {
    let commands: Vec<_> = (0..sets).map(|n| filling(&format!("set:{n}"), members)).collect();
    client.pipeline(&commands)?.iter().try_for_each(|reply| reply.integer().map(drop))
}

fn size(client: &mut Client, key: &str) -> Result<i64> {
    client.run(&format!("ZCARD {key}"))?.integer()
}

/// The fields of `INFO zset`.
#[derive(Debug)]
struct Info(HashMap<String, String>);

impl Info {
    fn of(reply: &Reply) -> Result<Info> {
        let fields =
            str::from_utf8(reply.bytes()?)?.lines().filter_map(|line| line.split_once(':'));
        Ok(Info(fields.map(|(name, value)| (name.into(), value.into())).collect()))
    }

    fn read(client: &mut Client) -> Result<Info> {
        Info::of(&client.run("INFO zset")?)
    }

    fn when(client: &mut Client, what: &str, holds: impl Fn(&Info) -> bool) -> Result<Info> {
        wait_for(what, || Ok(Some(Info::read(client)?).filter(&holds)))
    }

    fn when_idle(client: &mut Client) -> Result<Info> {
        Info::when(client, "the pass to end", |info| info.task() == "NO_TASK")
    }

    fn task(&self) -> &str {
        &self.0["current_task_type"]
    }

    fn number(&self, field: &str) -> i64 {
        self.0[field].parse().with_context(|| format!("{field} in {self:?}")).expect("a number")
    }

    /// Checks the sets examined, the sets trimmed and the members removed by the last pass.
    fn expect_totals(&self, totals: [i64; 3]) -> Result<()> {
        let fields = ["last_all_keys_num", "last_del_keys_num", "last_del_members_num"];
        ensure!(fields.map(|field| self.number(field)) == totals, "{self:?} is not {totals:?}");
        Ok(())
    }
}
