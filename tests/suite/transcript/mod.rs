//! Transcripts: the files under `tests/transcripts`, each a conversation with a fresh server.
//!
//! Each file is one test for every Rutile back end, and one more that confirms its replies on
//! real Redis or, with `RECORD=1`, rewrites them from there. `docs/testing.md` has the syntax.

mod filter;
mod pattern;
mod player;
mod script;
mod self_test;
mod words;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use crate::support::backend::Backend;
use crate::support::{is_recording, redis, trial};
use script::Script;

/// Redis runs on real time, so a stall of the machine can expire a key early there. Rutile's
/// clock stands still, and it gets one attempt.
const ATTEMPTS_ON_REDIS: usize = 3;
const MOST_MISMATCHES_SHOWN: usize = 20;
/// The folders of the types that Redis has only with `REDIS_MODULES`.
const MODULE_FOLDERS: [&str; 2] = ["bloom", "json"];

pub fn trials() -> Result<Vec<Trial>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/transcripts");
    let mut trials = self_test::trials();
    for path in files_under(&root)? {
        let name = path.strip_prefix(&root)?.with_extension("").display().to_string();
        for &backend in Backend::RUTILE {
            let path = path.clone();
            let name = format!("transcript::{}::{name}", backend.name());
            trials.push(trial(name, move || check(&load(&path)?, backend)));
        }
        // A file that does not parse fails in its own tests, and leaves the others to run.
        let is_applicable = load(&path).map_or(true, |script| script.can_run_on_redis());
        let required_by =
            if needs_modules(&path) { redis::modules_required_by } else { redis::required_by };
        let on_redis = trial(format!("transcript::redis::{name}"), move || confirm(&path));
        trials.push(if is_applicable {
            required_by(on_redis)
        } else {
            on_redis.with_kind("not applicable").with_ignored_flag(true)
        });
    }
    Ok(trials)
}

fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_under(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "txt") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn needs_modules(path: &Path) -> bool {
    path.parent().is_some_and(|folder| MODULE_FOLDERS.iter().any(|name| folder.ends_with(name)))
}

fn load(path: &Path) -> Result<Script> {
    Ok(Script { needs_modules: needs_modules(path), ..Script::parse(&fs::read_to_string(path)?)? })
}

fn check(script: &Script, backend: Backend) -> Result<()> {
    let mut mismatches = Vec::new();
    let ending = player::play(script, backend, &mut mismatches);
    let mut report = String::new();
    for mismatch in mismatches.iter().take(MOST_MISMATCHES_SHOWN) {
        let step = &script.steps[mismatch.step];
        writeln!(report, "\nline {}: {}", step.line_number, step.text)?;
        step.expected.iter().try_for_each(|line| writeln!(report, "- {line}"))?;
        mismatch.actual.iter().try_for_each(|line| writeln!(report, "+ {line}"))?;
    }
    if let Err(error) = ending {
        writeln!(report, "\nstopped at {error:#}")?;
    }
    ensure!(
        report.is_empty(),
        "wrong replies: {} (- expected, + actual)\n{report}",
        mismatches.len()
    );
    Ok(())
}

fn confirm(path: &Path) -> Result<()> {
    let mut script = load(path)?;
    ensure!(script.can_run_on_redis(), "Redis cannot confirm this transcript");
    if is_recording() {
        let mut mismatches = Vec::new();
        player::play(&script, Backend::Redis, &mut mismatches)?;
        for mismatch in mismatches {
            script.steps[mismatch.step].expected = mismatch.actual;
        }
        fs::write(path, script.text())?;
    }
    // Also after recording, where it shows a reply that varies and needs a pattern or a filter.
    let attempt = || check(&script, Backend::Redis);
    (1..ATTEMPTS_ON_REDIS).fold(attempt(), |result, _| result.or_else(|_| attempt()))
}
