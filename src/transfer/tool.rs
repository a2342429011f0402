//! `rutile import` and `rutile export`, which open the store themselves.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rutile_store::Clock;
use rutile_types::transfer::{Import, Terms};

use super::export::Export;
use super::functions;
use crate::Config;
use crate::backend::Backend;
use crate::state::State;

const READ_BYTES: usize = 1 << 20;

/// Loads an RDB file, whole or not at all, and returns a line about it. A database that has keys is
/// refused unless it `replaces` them. Setting `stop` makes it give up.
pub fn import(config: &Config, path: &Path, replaces: bool, stop: &AtomicBool) -> Result<String> {
    let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
    let (backend, layout) = Backend::open(config, &Clock::system())?;
    let (store, bar) = (backend.store(), progress_bar("{bytes}/{total_bytes}")?);
    bar.set_length(file.metadata()?.len());
    let mut source = BufReader::with_capacity(READ_BYTES, Stoppable(bar.wrap_read(file), stop));
    let terms = Terms { databases: config.databases, replaces, is_from_master: false };
    let mut load = || {
        let import = Import::load(&*store, layout, terms, &mut source)?;
        // An append-only file starts as an RDB file, and the rest of its data would be lost.
        let end = bar.position().saturating_sub(source.buffer().len() as u64);
        ensure!(
            source.fill_buf()?.is_empty(),
            "at offset {end}: more follows the end of the RDB data"
        );
        let (keys, expired) = (import.keys, import.expired_keys);
        let host = State::new(config.clone(), Clock::system(), &backend);
        functions::finish(import, &host, replaces, |_| Ok(()))?;
        Ok(format!("imported {keys} keys, and left out {expired} that had expired"))
    };
    load().with_context(|| format!("cannot import {path:?}"))
}

/// Writes an RDB file of one snapshot, and returns a line about it. Setting `stop` makes it give up.
pub fn export(config: &Config, path: &Path, stop: &AtomicBool) -> Result<String> {
    let (backend, layout) = Backend::open_existing(config)?;
    let (store, bar) = (backend.store(), progress_bar("{human_pos}/{human_len} keys")?);
    let permit = || permit(stop);
    let written = Export::begin(&*store, layout, &permit).and_then(|export| {
        export.write_file(path, &mut |progress| {
            bar.set_length(progress.total_keys);
            bar.set_position(progress.keys);
        })
    });
    Ok(format!(
        "exported {} keys",
        written.with_context(|| format!("cannot export to {path:?}"))?.keys
    ))
}

/// It is drawn only on a terminal.
pub fn progress_bar(counts: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts}, {{eta}} left"))?;
    Ok(ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear))
}

fn permit(stop: &AtomicBool) -> io::Result<()> {
    if stop.load(Ordering::Relaxed) { Err(io::Error::other("stopped by a signal")) } else { Ok(()) }
}

struct Stoppable<'a, R>(R, &'a AtomicBool);

impl<R: Read> Read for Stoppable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        permit(self.1).and_then(|()| self.0.read(buffer))
    }
}
