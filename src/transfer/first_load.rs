//! What a start does about Redis's files in `dir`: a store that has never held data loads them.

use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rutile_data::{Layout, Origin};
use rutile_kv::Store;

use super::load::Load;
use super::snapshot_file::{self, Owner};
use super::source::Source;
use crate::state::State;
use crate::{Config, backend, folder};

const REPORT_INTERVAL: Duration = Duration::from_secs(2);

pub fn run(state: &State, store: &dyn Store, layout: Layout, stop: &AtomicBool) -> Result<()> {
    let config = state.config.read().clone();
    let is_new =
        |txn: &mut rutile_data::Txn| Ok(txn.origin() == Origin::New && !txn.follows_master());
    if !backend::read(store, layout, is_new)? {
        return Ok(());
    }
    if state.on_tikv && config.dir.join(folder::STORE).is_dir() {
        tracing::warn!(
            "the namespace is new, and the embedded store in {:?} is not used. \
             `rutile export` and `rutile import` move its data",
            config.dir
        );
    }
    let Some(source) = choose(&config, store, layout)? else { return Ok(()) };
    let place = match &source {
        Source::Aof { has_manifest: true, .. } => config.dir.join(&config.snapshots.aof_folder),
        _ => source.files()[0].clone(),
    };
    if state.on_tikv {
        bail!(
            "the namespace has never held data, and {place:?} does. Load that with `rutile import {place:?}` \
             and the same options, or move it away to start empty"
        );
    }

    let (total, read, reported_at) = (source.bytes(), Cell::new(0), Cell::new(Instant::now()));
    tracing::info!("loading {place:?} into the new store: {total} bytes");
    let report = |count| {
        read.set(read.get() + count);
        if reported_at.get().elapsed() >= REPORT_INTERVAL {
            reported_at.set(Instant::now());
            tracing::info!("loading {place:?}: {}% read", read.get() * 100 / total.max(1));
        }
    };
    let load =
        Load { state, store, layout, replaces: false, is_import: false, stop, report: &report };
    // A replica's files are a copy of its master's data, which must not keep it from following.
    let has_own_writes =
        matches!(&source, Source::Rdb(path) if snapshot_file::header(path).has_own_writes());
    let is_copy = config.replication.master.is_some() && !has_own_writes;
    let origin = if is_copy { Origin::Copy } else { Origin::Own };
    let loaded = load.run(&source, |txn| Ok(txn.set_origin(origin)?));
    let loaded =
        loaded.with_context(|| format!("cannot load {place:?}, and nothing has changed"))?;
    tracing::info!(
        "loaded {} keys, and left out {} that had expired",
        loaded.keys,
        loaded.expired_keys
    );
    Ok(())
}

/// What Redis would load under these options. Where it would start empty beside its data, that data.
fn choose(config: &Config, store: &dyn Store, layout: Layout) -> Result<Option<Source>> {
    let path = config.snapshot_path();
    let has_snapshot =
        matches!(snapshot_file::owner(&path, store, layout)?, Owner::Other | Owner::Unnamed);
    match (Source::append_only_files(config), config.snapshots.append_only) {
        (Some(files), Some(true)) => {
            return files.context("cannot load Redis's append-only files").map(Some);
        }
        (Some(_), None) if !has_snapshot => bail!(
            "{:?} has Redis's append-only files. Give `appendonly yes` to load them, or `appendonly no` to start empty",
            config.dir
        ),
        (Some(_), _) => tracing::warn!(
            "leaving Redis's append-only files aside, as `appendonly yes` is not given"
        ),
        (None, _) => {}
    }
    if !has_snapshot && !config.is_given("dir") && Path::new(&config.snapshots.file_name).exists() {
        tracing::warn!(
            "not loading {:?} from the current folder, as `dir` is {:?}; `--dir .` does so",
            config.snapshots.file_name,
            config.dir
        );
    }
    Ok(has_snapshot.then_some(Source::Rdb(path)))
}
