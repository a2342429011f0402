//! A short, seeded run of each fuzz target, and the inputs that once made one fail.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use libtest_mimic::Trial;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rutile_fuzz::{TARGETS, Target};

use crate::support::{scaled, seeds, trial};

pub fn trials() -> Vec<Trial> {
    let test = |target: &'static Target| {
        trial(format!("fuzzing::{}", target.name), move || {
            let thread =
                std::thread::Builder::new().stack_size(rutile_commands::scripting::STACK_BYTES);
            thread.spawn(move || run(target))?.join().map_err(|_| anyhow!("it panicked"))?
        })
    };
    TARGETS.iter().map(test).collect()
}

fn run(target: &Target) -> Result<()> {
    let (good, mut rng) = ((target.seeds)(), SmallRng::seed_from_u64(seeds(1)?.start));
    let mut inputs = good.clone();
    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings").join(target.name);
    for finding in fs::read_dir(findings).into_iter().flatten() {
        inputs.push(fs::read(finding?.path())?);
    }
    for _ in 0..scaled(300, 20_000) {
        let mut input = good.choose(&mut rng).context("there are no seeds")?.clone();
        for _ in 0..rng.random_range(1..4) {
            let (at, byte) = (rng.random_range(0..input.len()), rng.random());
            if rng.random_bool(0.8) { input[at] = byte } else { input.insert(at, byte) }
        }
        inputs.push(input);
    }
    inputs.iter().try_for_each(|input| {
        std::panic::catch_unwind(|| (target.run)(input))
            .map_err(|_| anyhow!("the input was {}", input.escape_ascii()))
    })
}
