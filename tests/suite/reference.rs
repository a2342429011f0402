//! The pages of `docs` that are generated from tables must not be stale. `RECORD=1` rewrites them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rutiledb::Config;

use crate::support::{is_recording, trial};

pub fn trials() -> Vec<Trial> {
    vec![trial("reference::pages_match_their_tables", || {
        check("docs/commands.md", &rutile_commands::reference())?;
        check("docs/configuration.md", &Config::reference())
    })]
}

fn check(page: &str, text: &str) -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(page);
    if is_recording() {
        fs::write(&path, text).with_context(|| format!("cannot write {page}"))?;
    }
    ensure!(
        fs::read_to_string(&path).with_context(|| format!("cannot read {page}"))? == text,
        "{page} is stale; rewrite it with `RECORD=1 cargo test --test suite reference::`"
    );
    Ok(())
}
