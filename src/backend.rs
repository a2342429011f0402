//! Opening the store that the options choose.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, ensure};
use rutile_data::{Layout, Txn, migration};
use rutile_kv::{Clock, Store};
use rutile_kv_embedded::{Embedded, OpenMode, Options};
use rutile_kv_tikv::Tikv;

use crate::{Config, folder};

#[derive(Clone)]
pub enum Backend {
    Embedded(Arc<Embedded>),
    Tikv(Arc<Tikv>),
}

impl Backend {
    pub fn open(config: &Config, clock: &Clock) -> anyhow::Result<(Self, Layout)> {
        Self::open_unless(config, clock, &AtomicBool::new(false))
    }

    /// Data in an earlier format is migrated first. Setting `stop` breaks that off, until the next start.
    pub fn open_unless(
        config: &Config,
        clock: &Clock,
        stop: &AtomicBool,
    ) -> anyhow::Result<(Self, Layout)> {
        Self::open_for(OpenMode::ReadWrite, config, clock, stop)
    }

    fn open_for(
        mode: OpenMode,
        config: &Config,
        clock: &Clock,
        stop: &AtomicBool,
    ) -> anyhow::Result<(Self, Layout)> {
        let place = match config.pd.is_empty() {
            true => format!("{:?}", config.dir),
            false => format!(
                "namespace {:?} of the TiKV cluster at {}",
                config.namespace,
                config.pd.join(",")
            ),
        };
        let open = || {
            let backend = match config.tikv_options() {
                None => {
                    folder::create(config)?;
                    let options = Options { mode, ..config.embedded_options() };
                    Self::Embedded(Embedded::open(&options, clock.clone())?.into())
                }
                Some(options) => Self::Tikv(Tikv::connect(options, clock.clone())?.into()),
            };
            // A tool that only reads gets a temporary copy of an old folder, which it may migrate.
            let is_copy = matches!(&backend, Self::Embedded(store) if store.is_copy());
            if is_copy {
                tracing::info!("working on a temporary copy, and leaving {place} as it is");
            }
            if mode == OpenMode::ReadWrite || is_copy {
                migration::run(&*backend.store(), stop)?;
            }
            let layout = Layout::open_or_initialize(&*backend.store())?;
            anyhow::Ok((backend, layout))
        };
        let opened = open().with_context(|| format!("cannot open the data in {place}"))?;
        tracing::info!("Rutile {} keeps its data in {place}", env!("CARGO_PKG_VERSION"));
        Ok(opened)
    }

    /// For tools that only read. Opening would make an empty database, and a backup or a check of
    /// that would pass for a good one. A folder in an earlier format is read through a migrated copy,
    /// and such a namespace is refused.
    pub fn open_existing(
        config: &Config,
        mode: OpenMode,
        stop: &AtomicBool,
    ) -> anyhow::Result<(Self, Layout)> {
        let has_data = config.tikv_options().is_some() || config.dir.join(folder::STORE).is_dir();
        ensure!(has_data, "there is no database in {:?}; name its folder with `--dir`", config.dir);
        let (backend, layout) = Self::open_for(mode, config, &Clock::system(), stop)?;
        let has_data = config.tikv_options().is_none() || Layout::is_in_use(&*backend.store())?;
        ensure!(has_data, "nothing was ever written to the namespace {:?}", config.namespace);
        Ok((backend, layout))
    }

    pub fn store(&self) -> Arc<dyn Store> {
        match self {
            Self::Embedded(store) => store.clone(),
            Self::Tikv(store) => store.clone(),
        }
    }
}

/// Reads one snapshot without the executor, on a thread that may block.
pub fn read<T>(
    store: &dyn Store,
    layout: Layout,
    work: impl FnOnce(&mut Txn) -> rutile_data::Result<T>,
) -> rutile_data::Result<T> {
    let snapshot = store.snapshot()?;
    work(&mut Txn::new(&*snapshot, layout, None)?)
}
