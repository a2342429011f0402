//! `rutile import` and `rutile export`, which open the store themselves.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rutile_data::Layout;
use rutile_data::transfer::{ImportChoices, LostKey, Progress};
use rutile_kv::Clock;
use rutile_kv_embedded::OpenMode;

use super::export::Export;
use super::load::{Load, Loaded, permit};
use super::snapshot_file;
use super::source::Source;
use crate::Config;
use crate::backend::Backend;
use crate::state::State;

#[derive(Default)]
pub struct ImportRequest {
    pub paths: Vec<PathBuf>,
    /// The files take the place of all that the database holds.
    pub replaces: bool,
    pub choices: ImportChoices,
}

/// Loads RDB files and append-only files, and returns a line about it. `on_skip` gets a line for each
/// key that is left out by choice. Setting `stop` makes it give up.
pub fn import(
    config: &Config,
    ImportRequest { paths, replaces, choices }: &ImportRequest,
    stop: &AtomicBool,
    on_skip: &dyn Fn(&str),
) -> Result<String> {
    let failure = |paths: &[PathBuf]| {
        let names = Vec::from_iter(paths.iter().map(|path| format!("{path:?}")));
        format!("cannot import {}", names.join(", "))
    };
    let sources = paths.chunks(1).map(|one| Source::named(&one[0], config).context(failure(one)));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    for db in choices.database_map.values() {
        ensure!(
            *db < config.databases,
            "`--map-db` names database {db}, but `databases` is {}",
            config.databases
        );
    }
    let (backend, layout) = Backend::open_unless(config, &Clock::system(), stop)?;
    let (state, store) = (State::new(config.clone(), Clock::system(), &backend), backend.store());
    let bar = progress_bar("{bytes}/{total_bytes}")?;
    bar.set_length(sources.iter().map(Source::bytes).sum());
    let report = |count| bar.inc(count);
    let load = Load {
        state: &state,
        store: &*store,
        layout,
        replaces: *replaces,
        is_import: true,
        stop,
        report: &report,
    };
    let skipped = Cell::new(0u64);
    let on_skip = |cause: &str| {
        skipped.set(skipped.get() + 1);
        bar.suspend(|| on_skip(&format!("skipped: {cause}")));
    };
    let mut import = load.begin(choices.clone(), &on_skip).with_context(|| failure(paths))?;
    let mut fingerprint = None;
    for (source, path) in sources.iter().zip(paths.chunks(1)) {
        fingerprint = load.stage(&mut import, source).with_context(|| failure(path))?;
    }
    // A save must not replace a file that may have keys which the database lacks.
    let fingerprint = fingerprint.filter(|_| skipped.get() == 0 && !choices.merges);
    let Loaded { keys, expired_keys } =
        load.finish(import, fingerprint, |_| Ok(())).with_context(|| failure(paths))?;
    let skipped = match skipped.get() {
        0 => String::new(),
        count => format!(", skipped {count}"),
    };
    Ok(format!("imported {keys} keys{skipped}, and left out {expired_keys} that had expired"))
}

/// Writes an RDB file of one snapshot, and returns a line about it. Setting `stop` makes it give up.
pub fn export(config: &Config, path: &Path, stop: &AtomicBool) -> Result<String> {
    let (backend, layout) = Backend::open_existing(config, OpenMode::ReadOnly, stop)?;
    let written = write_file(config, (&backend, layout), path, stop, None)?;
    Ok(format!("exported {} keys", written.keys))
}

/// Exports all that is sound in a damaged database, and gives `report` a line for each thing that is
/// not. If there is any such, the file is written and the outcome is an error all the same.
pub fn salvage(
    config: &Config,
    path: &Path,
    stop: &AtomicBool,
    report: &dyn Fn(&str),
) -> Result<String> {
    let (backend, layout) = Backend::open_existing(config, OpenMode::Salvage, stop)?;
    let lost_keys = Cell::new(0);
    let on_loss = |LostKey { db, name, cause }| {
        let name = name.map_or("a key".into(), |name| format!("\"{}\"", name.escape_ascii()));
        report(&format!("left out {name} of database {db}: {cause}"));
        lost_keys.set(lost_keys.get() + 1);
    };
    let Progress { keys, total_keys } =
        write_file(config, (&backend, layout), path, stop, Some(&on_loss))?;
    let losses = match &backend {
        Backend::Embedded(store) => store.losses(),
        Backend::Tikv(_) => Vec::new(),
    };
    losses.iter().for_each(|loss| report(loss));
    ensure!(
        losses.is_empty() && lost_keys.get() == 0,
        "the database is damaged. {path:?} has the {keys} keys that could be read, of {total_keys} \
         that were counted"
    );
    Ok(format!("exported {keys} keys, and met no damage"))
}

fn write_file(
    config: &Config,
    (backend, layout): (&Backend, Layout),
    path: &Path,
    stop: &AtomicBool,
    on_loss: Option<&dyn Fn(LostKey)>,
) -> Result<Progress> {
    let (store, bar) = (backend.store(), progress_bar("{human_pos}/{human_len} keys")?);
    if path
        .canonicalize()
        .is_ok_and(|own| config.snapshot_path().canonicalize().is_ok_and(|other| own == other))
    {
        snapshot_file::check_replaceable(path, &*store, layout)?;
    } else {
        // A slip must not cost a config file, a file of the store, or a Redis's only snapshot.
        let has_contents = path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        ensure!(
            !has_contents || snapshot_file::header(path).is_rutiles,
            "{path:?} is not replaced, as it is not an RDB file of Rutile's. Move it away, or name another file"
        );
    }
    let permit = || permit(stop);
    let written = Export::begin(&*store, layout, &permit).and_then(|mut export| {
        export.on_loss = on_loss;
        export.compresses = config.snapshots.compresses;
        export.write_file(path, &mut |progress| {
            bar.set_length(progress.total_keys);
            bar.set_position(progress.keys);
        })
    });
    written.with_context(|| format!("cannot export to {path:?}"))
}

/// A progress bar, which is drawn only on a terminal.
pub fn progress_bar(counts: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts}, {{eta}} left"))?;
    Ok(ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear))
}
