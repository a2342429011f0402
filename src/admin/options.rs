//! What CONFIG does to the running server.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use rutile_commands::{Error, Result};
use rutile_data::Txn;
use rutile_kv_embedded::Fsync;

use crate::config::store_wide::StoredOptions;
use crate::net::tls::Contexts;
use crate::state::{ServerCounters, State};
use crate::{Config, ConfigError};

impl State {
    /// Whether a write is on disk by the time it is acknowledged.
    pub fn syncs_every_write(&self) -> bool {
        self.on_tikv || self.config.read().fsync == Fsync::Always
    }

    /// Writes the options in force to the config file.
    pub fn rewrite_options(&self) -> Result<()> {
        // Locked for writing, so that two rewrites take turns.
        let config = self.config.write();
        // A password that is no longer in force must not come back from the file.
        let is_in_force = self.password_in_force(&config.users.password) == config.users.password;
        config.rewrite(is_in_force).map_err(|error| Error::other(format_args!("{error:#}")))
    }

    pub fn reset_statistics(&self) {
        self.statistics.reset();
        self.diagnostics.reset_slow_totals();
        self.evictor.reset_statistics();
        let ServerCounters {
            accepted,
            rejected,
            dropped_for_input,
            dropped_for_output,
            dropped_for_gaps,
            ..
        } = &self.counters;
        for counter in [accepted, rejected, dropped_for_input, dropped_for_output, dropped_for_gaps]
        {
            counter.store(0, Ordering::Relaxed);
        }
    }

    /// Every option and its value, leaving aside what the database has stored.
    pub fn options(&self) -> Vec<(String, String)> {
        self.shown(self.config.read().clone())
    }

    /// Sets all of the options, or none. Those of the database are left to `store_options`.
    pub fn set_options(&self, changes: &[[Bytes; 2]]) -> Result<()> {
        let mut config = self.config.write();
        let (changed, contexts) = checked(&config, changes)?;
        if let Some(contexts) = contexts {
            *self.tls.write() = contexts;
        }
        self.shared.settings.store(changed.settings().into());
        self.stored_options.log_changes(&changed, changes);
        *config = changed.with(&config.store_wide);
        if let Some(store) = self.embedded.upgrade() {
            store.set_fsync(config.fsync);
            let (cache_bytes, memtable_bytes) = config.store_memory();
            store.set_memory(cache_bytes, memtable_bytes);
        }
        crate::observe::log::set_level(config.log_level());
        drop(config);
        self.announce();
        self.choose_notes();
        self.trim_tracking_table();
        Ok(())
    }

    /// Every option and the value that is in force.
    pub fn options_with_stored(&self, txn: &mut Txn) -> Result<Vec<(String, String)>> {
        let database = self.stored_options.current(txn)?;
        Ok(self.shown(self.config.read().with(&database)))
    }

    /// Checks all of the changes, and stores those to options of the database.
    pub fn store_options(&self, txn: &mut Txn, changes: &[[Bytes; 2]]) -> Result<()> {
        let (changed, _) = checked(&self.config.read(), changes)?;
        Ok(StoredOptions::store(txn, &changed, changes)?)
    }

    /// The options as CONFIG GET gives them.
    fn shown(&self, mut config: Config) -> Vec<(String, String)> {
        config.users.password = self.password_in_force(&config.users.password);
        config.values()
    }
}

/// The options after CONFIG SET's changes. If any is about TLS, the certificates are read anew.
fn checked(config: &Config, changes: &[[Bytes; 2]]) -> Result<(Config, Option<Contexts>)> {
    let changed = config.with_changes(changes).map_err(refusal)?;
    let about_tls = changes.iter().find(|[name, _]| name.to_ascii_lowercase().starts_with(b"tls-"));
    let contexts = about_tls.map(|[name, _]| {
        Contexts::load(&changed).map_err(|error| {
            refusal((
                name,
                ConfigError::Other(format!("Unable to update TLS configuration: {error:#}")),
            ))
        })
    });
    let contexts = contexts.transpose()?;
    Ok((changed, contexts))
}

/// CONFIG SET's error for the option at fault.
fn refusal((name, error): (&Bytes, ConfigError)) -> Error {
    match error {
        ConfigError::Unknown(_) => {
            Error::quoting("Unknown option or number of arguments for CONFIG SET - '", name, "'")
        }
        ConfigError::Invalid { reason, .. } | ConfigError::Other(reason) => Error::quoting(
            "CONFIG SET failed (possibly related to argument '",
            name,
            &format!("') - {reason}"),
        ),
    }
}
