//! One program for all targets, so that it is linked once. `TARGET` names the one to run.

#![no_main]

use std::sync::LazyLock;

use rutile_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap_or_default();
    let target = TARGETS.iter().find(|target| target.name == name).expect("TARGET names a target");
    if let Some(corpus) = std::env::var_os("SEED_INTO") {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            let path = std::path::Path::new(&corpus).join(format!("seed-{number}"));
            std::fs::write(path, seed).expect("SEED_INTO names a folder");
        }
    }
    target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| (TARGET.run)(input));
