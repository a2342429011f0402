//! Options, from the command line, a config file and CONFIG SET. All go through one table.

mod access;
pub(crate) mod backups;
mod bloom;
mod by_name;
pub(crate) mod file;
pub(crate) mod gc;
mod inert;
pub(crate) mod limits;
mod master;
mod names;
mod options;
mod output_limits;
mod process;
mod reference;
mod replication;
mod snapshots;
pub(crate) mod store_wide;
mod tls;
pub(crate) mod topology;
pub(crate) mod trimming;
mod values;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rutile_commands::BloomDefaults;
use rutile_commands::CommandSettings;
use rutile_commands::scripting::Limits;
use rutile_data::MemoryLimits;
use rutile_data::stream::{IdempotenceLimits, NodeLimits};
use rutile_kv_embedded::{self as embedded, Fsync};
use rutile_kv_tikv as tikv;
use tracing::level_filters::LevelFilter;

use self::access::UserOptions;
pub use self::access::{DiagnosticsOptions, Permission, UNKNOWN_PASSWORD};
use self::inert::Inert;
pub use self::names::{OptionInfo, OptionValues, closest_name};
use self::options::TIKV_TLS_OPTIONS;
pub use self::output_limits::OutputLimit;
use self::output_limits::OutputLimits;
use self::store_wide::StoreWideOptions;
pub use self::tls::{ClientCertificates, Tls};
use self::values::Bind;
use crate::descriptors::Descriptors;

const DEFAULT_NAMESPACE: &str = "default";

#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) port: u16,
    pub(crate) bind: Vec<Bind>,
    pub(crate) dir: PathBuf,
    pub(crate) databases: u32,
    pub(crate) store_wide: StoreWideOptions,
    /// The rules of the `zcap` lines.
    pub(crate) caps: Vec<rutile_data::caps::Rule>,
    pub(crate) fsync: Fsync,
    pub(crate) transaction_rollback: bool,
    pub(crate) hll_sparse_max_bytes: u64,
    pub(crate) bloom: BloomDefaults,
    script_time_ms: u64,
    script_memory_bytes: u64,
    script_state_check: bool,
    slow_script_ms: u64,
    pub(crate) command_memory_bytes: u64,
    pub(crate) total_command_memory_bytes: u64,
    pub(crate) max_tracked_keys: usize,
    pub(crate) workers: Option<usize>,
    pub(crate) max_clients: u64,
    pub(crate) query_buffer_limit: u64,
    pub(crate) max_bulk_bytes: u64,
    pub(crate) memory: limits::MemoryOptions,
    pub(crate) output_limits: OutputLimits,
    pub(crate) idle_seconds: u64,
    /// Not an option: what the system allows.
    pub(crate) descriptors: Descriptors,
    pub(crate) stream_nodes: NodeLimits,
    pub(crate) stream_idempotence: IdempotenceLimits,
    pub(crate) pd: Vec<String>,
    pub(crate) namespace: String,
    /// The authority's certificate, our own, and its key.
    tikv_tls: [String; 3],
    tikv_timeout_seconds: u64,
    pub(crate) tikv_gc: gc::GcOptions,
    pub(crate) link_port: u16,
    pub(crate) link_address: String,
    pub(crate) topology: topology::TopologyOptions,
    pub(crate) backups: backups::BackupOptions,
    pub(crate) snapshots: snapshots::SnapshotOptions,
    pub(crate) master: master::MasterOptions,
    pub(crate) replication: replication::Replication,
    cache_bytes: u64,
    memtable_bytes: u64,
    min_free_bytes: u64,
    /// `None` leaves it to the number of cores.
    commit_thread: Option<bool>,
    log_level: LevelFilter,
    pub(crate) process: process::ProcessOptions,
    pub(crate) users: UserOptions,
    pub(crate) is_protected: bool,
    pub(crate) debug_command: Permission,
    pub(crate) unix_socket: String,
    pub(crate) unix_socket_mode: u32,
    pub(crate) tls: Tls,
    pub(crate) metrics_port: u16,
    pub(crate) diagnostics: DiagnosticsOptions,
    pub(crate) latency_percentiles: Vec<f64>,
    inert: Inert,
    /// The names that were given, and have no effect.
    passed_over: BTreeSet<String>,
    has_passed_over_fsync: bool,
    /// The options that the file or the command line has given.
    given: BTreeSet<&'static str>,
    pub(crate) file: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    #[error("{}", names::unknown(.0, &[]))]
    Unknown(String),
    #[error("bad value for `{name}`: {reason}")]
    Invalid { name: &'static str, reason: String },
    #[error("{0}")]
    Other(String),
}

impl Default for Config {
    fn default() -> Self {
        let store = embedded::Options::new("rutile-data");
        Self {
            port: 6379,
            bind: Bind::LOOPBACK.to_vec(),
            dir: store.dir,
            databases: 16,
            store_wide: StoreWideOptions::default(),
            caps: Vec::new(),
            fsync: store.fsync,
            transaction_rollback: false,
            hll_sparse_max_bytes: 3000,
            bloom: BloomDefaults::default(),
            script_time_ms: 60_000,
            script_memory_bytes: 1 << 30,
            script_state_check: true,
            slow_script_ms: 5_000,
            command_memory_bytes: 4 << 30,
            total_command_memory_bytes: 0,
            max_tracked_keys: 1_000_000,
            workers: None,
            max_clients: 10_000,
            query_buffer_limit: 1 << 30,
            max_bulk_bytes: rutile_resp::MAX_BULK_BYTES as u64,
            memory: Default::default(),
            output_limits: OutputLimits::default(),
            idle_seconds: 0,
            descriptors: Descriptors::UNLIMITED,
            stream_nodes: NodeLimits::default(),
            stream_idempotence: IdempotenceLimits::default(),
            pd: Vec::new(),
            namespace: DEFAULT_NAMESPACE.into(),
            tikv_tls: Default::default(),
            tikv_timeout_seconds: 30,
            tikv_gc: gc::GcOptions::default(),
            link_port: 0,
            link_address: String::new(),
            topology: Default::default(),
            backups: Default::default(),
            snapshots: Default::default(),
            master: Default::default(),
            replication: Default::default(),
            cache_bytes: store.cache_bytes,
            memtable_bytes: store.memtable_bytes,
            min_free_bytes: store.min_free_bytes,
            commit_thread: None,
            log_level: LevelFilter::INFO,
            process: Default::default(),
            users: UserOptions::default(),
            is_protected: true,
            debug_command: Permission::Nobody,
            unix_socket: String::new(),
            unix_socket_mode: 0,
            tls: Tls::default(),
            metrics_port: 0,
            diagnostics: DiagnosticsOptions::default(),
            latency_percentiles: vec![50.0, 99.0, 99.9],
            inert: Inert::default(),
            passed_over: BTreeSet::new(),
            has_passed_over_fsync: false,
            given: BTreeSet::new(),
            file: None,
        }
    }
}

impl Config {
    pub fn log_level(&self) -> LevelFilter {
        self.log_level
    }

    /// Where the log goes, if not to standard error.
    pub fn log_file(&self) -> Option<PathBuf> {
        self.output_path(&self.process.log_file)
    }

    /// Whether the file or the command line has the option, be it with its default value.
    pub(crate) fn is_given(&self, name: &str) -> bool {
        self.given.contains(name)
    }

    /// Where the file that an option names is read from.
    pub(crate) fn input_path(&self, path: &str) -> PathBuf {
        file::locate(&self.dir, path)
    }

    /// Where a file that an option names is created, unless the option is empty. As in Redis, a
    /// relative path starts from `dir`, or from the current folder if that is not given.
    pub(crate) fn output_path(&self, path: &str) -> Option<PathBuf> {
        let base = if self.is_given("dir") { &self.dir } else { Path::new("") };
        (!path.is_empty()).then(|| base.join(path))
    }

    pub(crate) fn snapshot_path(&self) -> PathBuf {
        self.dir.join(&self.snapshots.file_name)
    }

    /// Warns of options that have less effect than their author may expect.
    pub(crate) fn log_remarks(&self) {
        if !self.passed_over.is_empty() {
            let names = Vec::from_iter(self.passed_over.iter().map(String::as_str)).join(", ");
            tracing::info!("these options have no effect here: {names}");
        }
        if self.pd.is_empty() && self.has_passed_over_fsync && !self.is_given("appendfsync") {
            tracing::info!(
                "passing over the config file's `appendfsync`, which means nothing beside `appendonly no`: every write is synced"
            );
        }
        if self.pd.is_empty() && self.fsync != Fsync::Always {
            tracing::warn!(
                "`appendfsync` is not `always`, so a power cut can lose acknowledged writes"
            );
        }
        if !self.is_protected && self.bind.iter().any(|bind| !bind.ip.is_loopback()) {
            tracing::warn!(
                "`protected-mode` is off: unless the default user has a password, anyone who can connect has all the data"
            );
        }
    }

    /// Lowers `maxclients` to what the limit on open files leaves for clients.
    pub(crate) fn fit_to(&mut self, descriptors: Descriptors) {
        let most = descriptors.for_clients();
        if self.max_clients > most {
            tracing::warn!("lowering maxclients to {most}: raise `ulimit -n` to allow more");
        }
        (self.descriptors, self.max_clients) = (descriptors, self.max_clients.min(most));
    }

    fn set_max_clients(&mut self, count: u64) -> values::Parsed<()> {
        let most = self.descriptors.for_clients();
        (count <= most).then(|| self.max_clients = count).ok_or_else(|| {
            format!("The operating system is not able to handle the specified number of clients, try with {most}")
        })
    }

    /// The options that data commands obey.
    pub(crate) fn settings(&self) -> CommandSettings {
        let each_bytes = self.command_memory_bytes;
        let total_bytes = match self.total_command_memory_bytes {
            0 => each_bytes.saturating_mul(2),
            given => given,
        };
        CommandSettings {
            databases: self.databases,
            rolls_back: self.transaction_rollback,
            max_bulk_bytes: self.max_bulk_bytes as usize,
            hll_sparse_max_bytes: self.hll_sparse_max_bytes as usize,
            bloom: self.bloom,
            stream_nodes: self.stream_nodes,
            stream_idempotence: self.stream_idempotence,
            memory: MemoryLimits { each_bytes, total_bytes },
            scripts: self.script_limits(),
            replica: self.replication.replica,
            min_replicas: self.master.required_replicas(),
            share: self.topology.share,
        }
    }

    fn script_limits(&self) -> Limits {
        let time = |ms| if ms == 0 { Duration::MAX } else { Duration::from_millis(ms) };
        Limits {
            time: time(self.script_time_ms),
            memory_bytes: self.script_memory_bytes as usize,
            warn_after: time(self.slow_script_ms),
            refuses_leftovers: self.script_state_check,
        }
    }

    pub(crate) fn embedded_options(&self) -> embedded::Options {
        let defaults = embedded::Options::new(&self.dir);
        let (cache_bytes, memtable_bytes) = self.store_memory();
        embedded::Options {
            fsync: self.fsync,
            cache_bytes,
            memtable_bytes,
            min_free_bytes: self.min_free_bytes,
            open_tables: self.descriptors.for_tables(),
            commit_thread: self.commit_thread,
            ..defaults
        }
    }

    /// `None` for the embedded store.
    pub(crate) fn tikv_options(&self) -> Option<tikv::Options> {
        let [ca, certificate, key] = self.tikv_tls.clone().map(PathBuf::from);
        let client = tikv::ClientConfig {
            tls: (!self.tikv_tls[0].is_empty()).then_some(tikv::Tls { ca, certificate, key }),
            name: Some(format!("rutile-{}", self.port)),
            ..tikv::ClientConfig::new(&self.pd)
        };
        let timeout = Duration::from_secs(self.tikv_timeout_seconds);
        (!self.pd.is_empty()).then(|| tikv::Options {
            client,
            namespace: self.namespace.clone(),
            timeout,
        })
    }

    /// The files that are given for TLS to TiKV, each with its option's name.
    pub(crate) fn tikv_tls_files(&self) -> impl Iterator<Item = (&str, &String)> {
        TIKV_TLS_OPTIONS.into_iter().zip(&self.tikv_tls).filter(|(_, path)| !path.is_empty())
    }

    /// Refuses settings that would otherwise quietly mean plain text, or another database.
    fn check_tikv(&self) -> Result<(), ConfigError> {
        let has_tls = self.tikv_tls.iter().any(|path| !path.is_empty());
        let missing = TIKV_TLS_OPTIONS.iter().zip(&self.tikv_tls).find(|(_, path)| path.is_empty());
        let problem = match missing {
            Some((name, _)) if has_tls => format!(
                "TLS to TiKV needs all of {}; `{name}` is missing",
                TIKV_TLS_OPTIONS.join(", ")
            ),
            _ if self.pd.is_empty() && has_tls => "TLS to TiKV is set up, but `pd` is not".into(),
            _ if self.pd.is_empty() && self.namespace != DEFAULT_NAMESPACE => {
                "`namespace` is for TiKV, but `pd` is not set".into()
            }
            _ => return Ok(()),
        };
        Err(ConfigError::Other(problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_file(text: &str, args: &[&str]) -> Result<Config, ConfigError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Config::from_args([file.path().to_str().unwrap()].iter().chain(args))
    }

    #[test]
    fn the_command_line_overrides_a_file_as_people_save_it() {
        let text = "\u{feff}# it's a comment\r\n\r\n  PORT\t7000 \r\ndir \"a b\"\r\nAppendFsync EVERYSEC\r\ncache-size 1GB";
        let config = from_file(text, &["--port=7001", "--bind", "::1", "-127.0.0.2"]).unwrap();
        assert_eq!(
            (config.port, config.fsync, config.cache_bytes),
            (7001, Fsync::EverySecond, 1 << 30)
        );
        assert_eq!((config.dir, config.bind.len()), ("a b".into(), 2));
    }

    #[test]
    fn one_argument_may_hold_a_name_and_its_values() {
        let args = ["--port 7001", "--requirepass 'a=b c'", "--bind ::1 127.0.0.2", "--dir=a b"];
        let config = Config::from_args(args).unwrap();
        assert_eq!((config.port, &*config.users.password), (7001, "a=b c"));
        assert_eq!((config.dir, config.bind.len()), ("a b".into(), 2));
        let message = Config::from_args(["--requirepass 'secret"]).unwrap_err().to_string();
        assert_eq!(message, "bad quotes or bytes after --requirepass");
    }

    #[test]
    fn passwords_are_read_as_they_are_written() {
        let config = from_file("requirepass :abc\nuser bob on \">correct horse\"", &[]).unwrap();
        assert_eq!(config.users.password, ":abc");
        assert!(config.given_users().unwrap().users[&b"bob"[..]].accepts(b"correct horse"));
    }

    #[test]
    fn maxmemory_shrinks_the_caches_and_bounds_the_data_only_under_a_policy() {
        let limit = |config: &Config| config.store_wide.eviction.limit(config.memory);
        let config = from_file("maxmemory 96mb\nmaxmemory-clients 50%", &[]).unwrap();
        assert_eq!((config.store_memory(), limit(&config)), ((32 << 20, 12 << 20), 0));
        assert_eq!(config.memory.access_table_bytes(), 6 << 20);
        assert_eq!(config.memory.client_bytes().div_ceil(1 << 20), 48);
        let config = from_file("maxmemory 64gb\nmaxmemory-policy allkeys-lru", &[]).unwrap();
        assert_eq!(
            (config.store_memory(), limit(&config)),
            (Config::default().store_memory(), 64 << 30)
        );
    }

    #[test]
    fn a_refusal_names_its_cause() {
        for (text, args, cause) in [
            (
                "port 1\nport 70000",
                &[][..],
                "line 2: bad value for `port`: argument must be between 0 and 65535",
            ),
            ("dbfilename ../dump.rdb", &[], "can't be a path"),
            ("dbfilename commits", &[], "Rutile uses that name"),
            ("backup-retention 7", &[], "a number and a unit"),
            ("backup-interval 1h", &[], "between 10ms and 10m"),
            ("backup-s3-endpoint http://a:b@127.0.0.1", &[], "with no user or password"),
            ("dir a b", &[], "it takes one value"),
            ("dir \"a", &[], "line 1: unbalanced quotes"),
            ("", &["--prot", "1"], "unknown option \"prot\""),
            ("pd a:1", &["--tikv-cert-file", "c"], "`tikv-ca-cert-file` is missing"),
            ("namespace shop", &[], "`pd` is not set"),
            ("pd a:1", &["--namespace", "a/b"], "letters, digits"),
            ("pd a:1,b", &[], "\"b\" is not host:port"),
            ("", &["--port"], "a value is missing"),
            ("", &["--replica-read-only", "no"], "only \"yes\""),
            ("zcap feed:* 0", &[], "line 1: bad value for `zcap`: the cap must be at least 1"),
            ("zcap feed:* 5 UNIT ms", &[], "UNIT needs MAXAGE"),
            ("zcap feed:* 5 DB 16", &[], "a `zcap` line is for database 16"),
        ] {
            let message = from_file(text, args).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn every_option_takes_its_own_value_back() {
        let mut config = Config::default();
        for (name, value) in Config::default().values().into_iter().filter(|(name, _)| name != "pd")
        {
            config.set_words(&name, &[value]).unwrap();
        }
        assert_eq!(config.values(), Config::default().values());
    }
}
