//! The differential test: the same random commands go to Rutile and to real Redis, and the
//! replies must agree.
//!
//! `families` says which commands to make, `check` how to judge a reply that Redis leaves partly
//! open, `pair` talks to both servers, and `run` decides who sends what when. A seed fixes every
//! command, and no expiry time is near the present, so a failure repeats.

mod check;
mod dice;
mod families;
mod grammar;
mod history;
mod pair;
mod run;
mod self_test;

use std::env;
use std::ops::Range;

use anyhow::{Context, Result};
use libtest_mimic::Trial;

use crate::support::backend::Backend;
use crate::support::{redis, trial};
use pair::Pair;

const DEFAULT_SEEDS: u64 = 4;

pub fn trials() -> Result<Vec<Trial>> {
    let mut trials = self_test::trials();
    for &backend in Backend::RUTILE {
        for seed in seeds()? {
            let name = format!("differential::{}_against_redis::seed_{seed}", backend.name());
            trials.push(redis::required_by(trial(name, move || {
                run::run(&mut Pair::start(backend, &[])?, seed)
            })));
        }
    }
    Ok(trials)
}

/// `SEED` is the first seed and `SEEDS` how many to run.
fn seeds() -> Result<Range<u64>> {
    let variable = |name| {
        let value = env::var(name).ok().map(|text| text.parse::<u64>());
        value.transpose().with_context(|| format!("{name} must be a number"))
    };
    let (first, count) = (variable("SEED")?, variable("SEEDS")?);
    let count = count.unwrap_or(if first.is_some() { 1 } else { DEFAULT_SEEDS });
    let first = first.unwrap_or(1);
    Ok(first..first.saturating_add(count))
}
