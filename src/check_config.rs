//! `rutile check-config`: what a start would refuse before it opens a socket or the data.

use std::fs::File;

use anyhow::{Context, Result};

use crate::Config;
use crate::net::tls::Contexts;

/// Reads the users' file and the certificates that the options name, logs the remarks that a start
/// would log, and returns a line about it. It creates nothing.
pub fn check_config(config: &Config) -> Result<String> {
    config.given_users()?;
    Contexts::load(config)?;
    for (option, path) in config.tikv_tls_files() {
        File::open(path).with_context(|| format!("cannot read `{option}` {path:?}"))?;
    }
    config.log_remarks();
    Ok(match &config.file {
        Some(file) => format!("no problems in {file:?}"),
        None => "no problems in the options".into(),
    })
}
