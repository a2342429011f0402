//! Options that belong to the database, and not to one front end.
//!
//! CONFIG SET puts them in a system table, as text. A stored value outranks the command line and
//! the file until CONFIG UNSET removes it. The exception is a value that came with an import, and
//! would concern eviction, or turn on trimming that the command line or the file turns off. Every transaction
//! sees the values of its own snapshot.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use rutile_data::{Cached, EventClass, Result, SystemTable, Txn};
use tokio::sync::Notify;

use super::Config;
use super::limits::EvictionOptions;
use super::options::{self, OptionSpec};
use super::trimming::Trimming;

/// The values of the options that the table marks with `store_wide`. Those in [`Config`] are only
/// what the server was started with: ask [`StoredOptions::current`] for those in force.
#[derive(Clone, Debug, Default)]
pub struct StoreWideOptions {
    pub trimming: Trimming,
    pub eviction: EvictionOptions,
    pub keyspace_events: EventClass,
}

impl Config {
    /// The options whose own value an import must not replace: those given with a value that turns
    /// trimming or its schedule off, and the eviction policy and the limit, either of which could have
    /// a restored backup cut down.
    pub(crate) fn disarming_options(&self) -> impl Iterator<Item = &'static str> {
        let arming = ["zset-auto-del-threshold", "zset-auto-del-cron", "zset-auto-del-interval"];
        arming
            .into_iter()
            .filter(|name| self.is_given(name) && matches!(&*self.value_of(name), "" | "0"))
            .chain(["maxmemory-policy", "max-data-size"])
    }

    /// A copy with other values for the options of the database.
    pub(crate) fn with(&self, store_wide: &StoreWideOptions) -> Self {
        Self { store_wide: store_wide.clone(), ..self.clone() }
    }
}

pub struct StoredOptions {
    /// The options that the server was started with.
    given: Config,
    unchanged: Arc<StoreWideOptions>,
    /// `None` until a system table is first revised.
    cached: Cached<Option<Arc<StoreWideOptions>>>,
    /// `notify-keyspace-events` in the low bits. The other bits have the revision at which it
    /// holds.
    keyspace_events: AtomicU64,
    /// Notified when a transaction has met a new revision, in which the values may differ.
    pub revised: Notify,
}

fn store_wide_options() -> impl Iterator<Item = &'static OptionSpec> {
    options::all().filter(|option| option.is_store_wide)
}

impl StoredOptions {
    pub fn new(given: &Config) -> Self {
        let unchanged = Arc::new(given.store_wide.clone());
        Self {
            given: given.clone(),
            unchanged,
            cached: Cached::default(),
            keyspace_events: u64::from(given.store_wide.keyspace_events.bits()).into(),
            revised: Notify::new(),
        }
    }

    pub fn names() -> Vec<&'static str> {
        store_wide_options().map(|option| option.name).collect()
    }

    /// The values in force. This reads no record unless a system table has changed since the last
    /// call.
    pub fn current(&self, txn: &mut Txn) -> Result<Arc<StoreWideOptions>> {
        let loaded = self.cached.get(txn, |txn| self.load(txn).map(|all| Some(Arc::new(all))))?;
        Ok(Arc::clone(Option::as_ref(&loaded).unwrap_or(&self.unchanged)))
    }

    /// Every GET asks for this, so unlike `current` it takes no lock and writes nothing shared.
    pub fn keyspace_events(&self, txn: &mut Txn) -> Result<EventClass> {
        let (known, revision) =
            (self.keyspace_events.load(Relaxed), txn.system_revision() >> EventClass::BITS);
        if known >> EventClass::BITS == revision {
            return Ok(EventClass::from_bits_truncate(known as u32));
        }
        let classes = self.current(txn)?.keyspace_events;
        self.keyspace_events
            .store(revision << EventClass::BITS | u64::from(classes.bits()), Relaxed);
        Ok(classes)
    }

    fn load(&self, txn: &mut Txn) -> Result<StoreWideOptions> {
        self.revised.notify_one();
        let mut config = self.given.clone();
        for (name, value) in SystemTable::OPTIONS.open(txn)?.all(txn, true)? {
            // A newer version may have stored options, or values, that this one does not know.
            let Some(option) = store_wide_options().find(|option| option.name == name) else {
                continue;
            };
            if self.given.disarming_options().any(|own| own == option.name)
                && SystemTable::IMPORTED_OPTIONS.open(txn)?.get(txn, &name)?.is_some()
            {
                continue;
            }
            if let Err(error) = option.apply(&mut config, &String::from_utf8_lossy(&value)) {
                tracing::error!("cannot use a stored option: {error}");
            }
        }
        Ok(config.store_wide)
    }

    /// Stores the values that `changed` has for those of `changes` that belong to the database.
    pub fn store(txn: &mut Txn, changed: &Config, changes: &[[Bytes; 2]]) -> Result<()> {
        let mut table = SystemTable::OPTIONS.revise(txn)?;
        for option in named_in(changes) {
            table.set(txn, option.name.into(), (option.get)(changed).into(), None)?;
            unmark_as_imported(txn, option.name)?;
        }
        table.save(txn)
    }

    /// Returns how many of the options had a stored value.
    pub fn forget(txn: &mut Txn, names: &[&str]) -> Result<u64> {
        let (mut table, mut forgotten) = (SystemTable::OPTIONS.revise(txn)?, 0);
        for name in names {
            forgotten += u64::from(table.remove(txn, name.as_bytes())?);
            unmark_as_imported(txn, name)?;
        }
        table.save(txn).map(|()| forgotten)
    }

    /// Logs each value in force that is not the one that the server was started with.
    pub fn log_differences(&self, current: &StoreWideOptions) {
        let current = self.given.with(current);
        store_wide_options().for_each(|option| self.log_difference(option, &current));
    }

    /// The same for the options that CONFIG SET has just stored.
    pub fn log_changes(&self, changed: &Config, changes: &[[Bytes; 2]]) {
        named_in(changes).for_each(|option| self.log_difference(option, changed));
    }

    fn log_difference(&self, option: &OptionSpec, current: &Config) {
        let (name, stored, given) = (option.name, (option.get)(current), (option.get)(&self.given));
        if stored != given {
            tracing::warn!(
                "`{name}` is {stored:?}, as stored by CONFIG SET, and not this server's {given:?}; \
                 CONFIG UNSET {name} goes back to that"
            );
        }
    }
}

fn unmark_as_imported(txn: &mut Txn, name: &str) -> Result<()> {
    let mut imported = SystemTable::IMPORTED_OPTIONS.open(txn)?;
    imported.remove(txn, name.as_bytes())?;
    imported.save(txn)
}

fn named_in(changes: &[[Bytes; 2]]) -> impl Iterator<Item = &'static OptionSpec> {
    store_wide_options().filter(|option| {
        changes.iter().any(|[name, _]| name.eq_ignore_ascii_case(option.name.as_bytes()))
    })
}
