//! The process's log.

use std::io::Write;
use std::sync::OnceLock;

use anyhow::Context;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::{Config, folder};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Libraries log only their warnings and errors.
fn filter(level: LevelFilter) -> Targets {
    Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("rutile", level)
}

/// Sends the whole process's log where the options say. It may be called only once.
pub fn start(config: &Config) -> anyhow::Result<()> {
    let path = config.log_file();
    if let Some(path) = &path {
        folder::prepare(config)
            .and_then(|()| folder::open_shared(path))
            .with_context(|| format!("cannot open `logfile` {path:?}"))?;
    }
    // The file is opened for each line, as Redis does, so that it can be rotated by renaming.
    let writer = move || -> Box<dyn Write> {
        match path.as_deref().map(folder::open_shared) {
            Some(Ok(file)) => Box::new(file),
            _ => Box::new(std::io::stderr()),
        }
    };
    let (filter, handle) = reload::Layer::new(filter(config.log_level()));
    let format = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    tracing_subscriber::registry().with(filter).with(format).try_init()?;
    FILTER.get_or_init(|| handle);
    Ok(())
}

/// Does nothing in a program that has set up a log of its own.
pub fn set_level(level: LevelFilter) {
    // This fails only if the log is gone.
    let _ = FILTER.get().map(|handle| handle.reload(filter(level)));
}
