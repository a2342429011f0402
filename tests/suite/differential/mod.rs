//! The differential test: the same random commands go to Rutile and to real Redis, and the
//! replies must agree.
//!
//! `families` says which commands to make, `check` how to judge a reply that Redis leaves partly
//! open, `pair` talks to both servers, and `run` decides who sends what when. A seed fixes every
//! command, and no expiry time is near the present, so a failure repeats.

mod check;
mod dice;
mod events;
mod families;
mod grammar;
mod history;
mod pair;
mod run;
mod self_test;
pub mod valkey;

use anyhow::Result;
use libtest_mimic::Trial;

use crate::support::backend::Backend;
use crate::support::client::Command;
use crate::support::{redis, seeds, trial};
use families::{FAMILIES, Family, MODULES};
use pair::Pair;

const DEFAULT_SEEDS: u64 = 4;

pub fn trials() -> Result<Vec<Trial>> {
    let mut trials = self_test::trials();
    for &backend in Backend::RUTILE {
        for seed in seeds(if backend == Backend::Tikv { DEFAULT_SEEDS / 2 } else { DEFAULT_SEEDS })?
        {
            let name = format!("differential::{}_against_redis::seed_{seed}", backend.name());
            trials.push(redis::required_by(trial(name, move || {
                run::run(&mut Pair::start(backend, &[])?, seed)
            })));
        }
    }
    for seed in seeds(DEFAULT_SEEDS / 2)? {
        let name = format!("differential::events_against_redis::seed_{seed}");
        trials.push(redis::required_by(trial(name, move || {
            run::run(&mut Pair::start(Backend::Embedded, &[])?.with_events()?, seed)
        })));
    }
    for &(module, families) in MODULES {
        for seed in seeds(DEFAULT_SEEDS / 2)? {
            let name = |kind| format!("differential::{module}::{kind}_against_redis::seed_{seed}");
            let start = move |backend| Pair::with_modules(backend, families);
            let plain = Backend::RUTILE.iter().map(|&backend| {
                trial(name(backend.name()), move || run::run(&mut start(backend)?, seed))
            });
            let events = trial(name("events"), move || {
                run::run(&mut start(Backend::Embedded)?.with_events()?, seed)
            });
            trials.extend(plain.chain([events]).map(redis::modules_required_by));
        }
    }
    for seed in seeds(1)? {
        let name = format!("differential::valkey_beyond_redis::seed_{seed}");
        trials.push(redis::valkey_required_by(trial(name, move || valkey::run(seed))));
    }
    Ok(trials)
}

/// Endless commands of all families, for other tests that need a Redis to be written to.
pub fn random_commands(seed: u64) -> Result<impl Iterator<Item = Command>> {
    commands_of(FAMILIES, seed)
}

/// The same for the types of the modules, for a Rutile or a Redis that has them.
pub fn random_module_commands(seed: u64) -> Result<impl Iterator<Item = Command>> {
    let sources = MODULES.iter().map(|(_, families)| commands_of(families, seed));
    let mut sources = sources.collect::<Result<Vec<_>>>()?;
    let one_of_each = move || Vec::from_iter(sources.iter_mut().filter_map(Iterator::next));
    Ok(std::iter::repeat_with(one_of_each).flatten())
}

fn commands_of(families: &'static [Family], seed: u64) -> Result<impl Iterator<Item = Command>> {
    let (forms, mut dice) = (run::forms(families)?, dice::Dice::among(families, seed));
    let menu = forms.iter().enumerate().flat_map(|(index, (form, _))| [index].repeat(form.weight));
    let menu: Vec<usize> = menu.collect();
    let draw = move || {
        let (form, template) = &forms[*dice.choose(&menu)];
        let command = template.generate(&mut dice);
        // The escort keeps a command from a case whose result Redis leaves open.
        let families::Kind::Call(check) = form.kind else { return vec![command] };
        pair::Call::escorted(command, check).into_iter().map(|call| call.command).collect()
    };
    Ok(std::iter::repeat_with(draw).flatten())
}
