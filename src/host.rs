//! The server as commands see it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use rutile_commands::diagnostics::{Buckets, Diagnostics};
use rutile_commands::scripting::{Limits, Scripting};
use rutile_commands::{Error, Host, InfoSection};
use rutile_resp::Reply;
use rutile_store::embedded::Fsync;
use rutile_store::{Clock, Store};
use rutile_types::stream::NodeLimits;
use rutile_types::trimming::Threshold;
use rutile_types::{Class, Events, Txn};

use crate::backend::Backend;
use crate::config::database::StoredOptions;
use crate::net::tls::Contexts;
use crate::state::{Counters, State};
use crate::trimmer::Situation;
use crate::{Config, ConfigError, info};

/// A host with no sockets, lanes or jobs. For fuzzing.
pub fn detached_host(config: Config) -> anyhow::Result<impl Host> {
    let (backend, _) = Backend::open(&config, &Clock::system())?;
    Ok(State::new(config, Clock::system(), &backend))
}

impl Host for State {
    fn now(&self) -> Duration {
        self.clock.now()
    }

    fn databases(&self) -> u32 {
        self.config.read().databases
    }

    fn rolls_back(&self) -> bool {
        self.config.read().transaction_rollback
    }

    fn max_string_bytes(&self) -> usize {
        self.max_bulk_bytes.load(Ordering::Relaxed)
    }

    fn hll_sparse_max_bytes(&self) -> usize {
        self.config.read().hll_sparse_max_bytes as usize
    }

    fn stream_nodes(&self) -> NodeLimits {
        self.config.read().stream_nodes
    }

    fn is_full(&self) -> bool {
        self.embedded.upgrade().is_some_and(|store| store.is_full())
    }

    fn syncs_every_write(&self) -> bool {
        self.on_tikv || self.config.read().fsync == Fsync::Always
    }

    fn resident_bytes(&self) -> u64 {
        rutile_types::resident_bytes()
    }

    fn command_memory_limit(&self) -> u64 {
        self.config.read().command_memory_bytes
    }

    fn wanted_events(&self, txn: &mut Txn) -> rutile_types::Result<Class> {
        self.stored_options.keyspace_events(txn)
    }

    fn report(&self, events: &Events) {
        self.statistics.count_tally(&events.tally);
        events.tally.notes().iter().for_each(|note| self.take_note(note));
        if !events.messages().is_empty() {
            self.publish(events.messages());
        }
    }

    fn report_commit(&self, time: Duration) {
        self.note_commit(time);
    }

    fn diagnostics(&self) -> &Diagnostics {
        &self.diagnostics
    }

    fn command_latencies(&self) -> Vec<(&'static str, Buckets)> {
        self.statistics.latencies()
    }

    fn rewrite_options(&self) -> rutile_commands::Result<()> {
        // Locked for writing, so that two rewrites take turns.
        let config = self.config.write();
        // A password that is no longer in force must not come back from the file.
        let is_in_force = self.password_in_force(&config.users.password) == config.users.password;
        config.rewrite(is_in_force).map_err(|error| Error::other(format_args!("{error:#}")))
    }

    fn reset_statistics(&self) {
        self.statistics.reset();
        let Counters {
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

    fn info(&self) -> Vec<InfoSection> {
        info::sections(self)
    }

    fn options(&self) -> Vec<(String, String)> {
        self.shown(self.config.read().clone())
    }

    fn set_options(&self, changes: &[[Bytes; 2]]) -> rutile_commands::Result<()> {
        let mut config = self.config.write();
        let (changed, contexts) = checked(&config, changes)?;
        if let Some(contexts) = contexts {
            *self.tls.write() = contexts;
        }
        self.max_bulk_bytes.store(changed.max_bulk_bytes as usize, Ordering::Relaxed);
        self.stored_options.log_changes(&changed, changes);
        *config = changed.with(&config.database);
        if let Some(store) = self.embedded.upgrade() {
            store.set_fsync(config.fsync);
        }
        drop(config);
        self.choose_notes();
        Ok(())
    }

    fn database_option_names(&self) -> Vec<&'static str> {
        StoredOptions::names()
    }

    fn options_with_stored(&self, txn: &mut Txn) -> rutile_commands::Result<Vec<(String, String)>> {
        let database = self.stored_options.current(txn)?;
        Ok(self.shown(self.config.read().with(&database)))
    }

    fn store_options(&self, txn: &mut Txn, changes: &[[Bytes; 2]]) -> rutile_commands::Result<()> {
        let (changed, _) = checked(&self.config.read(), changes)?;
        Ok(StoredOptions::store(txn, &changed, changes)?)
    }

    fn forget_options(&self, txn: &mut Txn, names: &[&str]) -> rutile_commands::Result<u64> {
        Ok(StoredOptions::forget(txn, names)?)
    }

    fn trim_threshold(&self, txn: &mut Txn) -> rutile_commands::Result<Option<Threshold>> {
        Ok(self.stored_options.current(txn)?.trimming.threshold())
    }

    fn trimming_info(&self, txn: &mut Txn) -> rutile_commands::Result<InfoSection> {
        Ok(Situation::read(self, txn)?.info())
    }

    fn unblock(&self, client: u64, reply: &Reply) -> bool {
        self.waiters.unblock(client, reply)
    }

    fn scripting(&self) -> &Scripting {
        &self.scripting
    }

    fn script_limits(&self) -> Limits {
        self.config.read().script_limits()
    }
}

impl State {
    /// The options as CONFIG GET gives them.
    fn shown(&self, mut config: Config) -> Vec<(String, String)> {
        config.users.password = self.password_in_force(&config.users.password);
        config.values()
    }
}

/// The options after CONFIG SET's changes. If any is about TLS, the certificates are read anew.
fn checked(
    config: &Config,
    changes: &[[Bytes; 2]],
) -> rutile_commands::Result<(Config, Option<Contexts>)> {
    let changed = config.changed(changes).map_err(refusal)?;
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
