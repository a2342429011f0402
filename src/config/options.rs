//! The table of options.

use rutile_commands::executor::MAX_WORKERS;
use rutile_data::EventClass;
use rutile_data::stream::IdempotenceLimits;
use rutile_data::trimming::SPEED_FACTORS;
use rutile_kv_embedded::Fsync;
use rutile_resp::MAX_BULK_BYTES;
use tracing::level_filters::LevelFilter;

use super::trimming::{Window, at_least, float_within};
use super::values::{
    Bind, Choices, MAX_INTEGER, Parsed, YES_NO, choice, endpoints, identifier, integer, name_of,
    path, size, yes_no,
};
use super::{Config, ConfigError};

type Getter = fn(&Config) -> String;
type Setter = fn(&mut Config, &str) -> Parsed<()>;

pub struct OptionSpec {
    pub name: &'static str,
    pub help: &'static str,
    /// CONFIG SET may change it.
    pub live: bool,
    /// CONFIG SET stores it with the data, for all front ends. Its value is in `Config::store_wide`.
    pub is_store_wide: bool,
    /// Its value may be given as several words.
    pub takes_list: bool,
    /// Each line of a file adds to its value, and an empty one clears it.
    pub adds_up: bool,
    pub get: Getter,
    set: Setter,
}

impl OptionSpec {
    pub const fn new(name: &'static str, help: &'static str, get: Getter, set: Setter) -> Self {
        Self {
            name,
            help,
            live: false,
            is_store_wide: false,
            takes_list: false,
            adds_up: false,
            get,
            set,
        }
    }

    pub const fn live(self) -> Self {
        Self { live: true, ..self }
    }

    pub const fn store_wide(self) -> Self {
        Self { is_store_wide: true, ..self.live() }
    }

    pub const fn list(self) -> Self {
        Self { takes_list: true, ..self }
    }

    pub const fn adding_up(self) -> Self {
        Self { adds_up: true, ..self.list() }
    }

    pub fn apply(&self, config: &mut Config, value: &str) -> Result<(), ConfigError> {
        (self.set)(config, value).map_err(|reason| self.invalid(reason))
    }

    pub fn invalid(&self, reason: impl Into<String>) -> ConfigError {
        ConfigError::Invalid { name: self.name, reason: reason.into() }
    }
}

/// An option whose field shows as it is written, such as a path or a number.
macro_rules! plain {
    ($name:literal, $($field:ident).+, $parse:expr, $help:literal) => {
        $crate::config::options::OptionSpec::new($name, $help, |config| config.$($field).+.to_string(), |config, text| $parse(text).map(|value| config.$($field).+ = value))
    };
}

/// An option that is `yes` or `no`.
macro_rules! switch {
    ($name:literal, $($field:ident).+, $help:literal) => {
        $crate::config::options::OptionSpec::new(
            $name,
            $help,
            |config| $crate::config::values::name_of(config.$($field).+, $crate::config::values::YES_NO),
            |config, text| $crate::config::values::yes_no(text).map(|on| config.$($field).+ = on),
        )
    };
}

pub(super) use {plain, switch};

/// An option for trimming sorted sets, whose field shows as it is written.
macro_rules! trimming {
    ($name:literal, $field:ident, $parse:expr, $help:literal) => {
        OptionSpec::new(
            $name,
            $help,
            |config| config.store_wide.trimming.$field.to_string(),
            |config, text| $parse(text).map(|value| config.store_wide.trimming.$field = value),
        )
        .store_wide()
    };
}

const DIRECTIONS: Choices<i8> = &[("0", 0), ("-1", -1), ("1", 1)];
const AUTO_YES_NO: Choices<Option<bool>> =
    &[("auto", None), ("yes", Some(true)), ("no", Some(false))];
const FSYNC: Choices<Fsync> =
    &[("everysec", Fsync::EverySecond), ("always", Fsync::Always), ("no", Fsync::No)];
const LOG_LEVELS: Choices<LevelFilter> = &[
    ("debug", LevelFilter::TRACE),
    ("verbose", LevelFilter::DEBUG),
    ("notice", LevelFilter::INFO),
    ("warning", LevelFilter::WARN),
    ("nothing", LevelFilter::OFF),
    ("info", LevelFilter::INFO),
    ("error", LevelFilter::ERROR),
];
pub const TIKV_TLS_OPTIONS: [&str; 3] = ["tikv-ca-cert-file", "tikv-cert-file", "tikv-key-file"];
pub const MAX_SIZE: u64 = i64::MAX as u64;

pub fn all() -> impl Iterator<Item = &'static OptionSpec> {
    use super::{access, gc, limits, master, process, replication, snapshots, tls, topology};
    let tables = [
        OPTIONS,
        limits::OPTIONS,
        super::bloom::OPTIONS,
        gc::OPTIONS,
        topology::OPTIONS,
        super::backups::OPTIONS,
        snapshots::OPTIONS,
        replication::OPTIONS,
        master::OPTIONS,
        access::OPTIONS,
        tls::OPTIONS,
        process::OPTIONS,
    ];
    tables.into_iter().flatten()
}

const OPTIONS: &[OptionSpec] = &[
    OptionSpec::new(
        "port",
        "The TCP port. With 0 the system picks one and the log names it, unless `tls-port` or `unixsocket` is set: then there is none.",
        |config| config.port.to_string(),
        |config, text| integer(text, 0..=65_535).map(|port| config.port = port),
    ),
    OptionSpec::new(
        "bind",
        "The IP addresses to listen on. One that starts with `-` is skipped if the machine lacks it.",
        |config| config.bind.iter().map(Bind::to_string).collect::<Vec<_>>().join(" "),
        |config, text| text.split_whitespace().map(Bind::parse).collect::<Parsed<_>>().map(|all| config.bind = all),
    )
    .list(),
    OptionSpec::new(
        "dir",
        "The folder that holds the data. It is created if need be.",
        |config| config.dir.display().to_string(),
        |config, text| (!text.is_empty()).then(|| config.dir = text.into()).ok_or("it is empty".into()),
    ),
    OptionSpec::new(
        "databases",
        "How many databases SELECT may choose from. A start is refused if there are keys beyond them.",
        |config| config.databases.to_string(),
        |config, text| integer(text, 1..=rutile_data::MAX_DATABASES.into()).map(|n| config.databases = n),
    ),
    OptionSpec::new(
        "appendfsync",
        "When the embedded store syncs: `always` before each reply, `everysec`, or `no`. With the last two a power cut can lose acknowledged writes; a killed process loses none. A file's line is passed over if the file has `appendonly no`.",
        |config| name_of(config.fsync, FSYNC),
        |config, text| choice(text, FSYNC).map(|fsync| config.fsync = fsync),
    )
    .live(),
    OptionSpec::new(
        "transaction-rollback",
        "With `yes`, an EXEC in which a command fails changes nothing and answers EXECABORT, and a script that raises an error changes nothing.",
        |config| name_of(config.transaction_rollback, YES_NO),
        |config, text| yes_no(text).map(|on| config.transaction_rollback = on),
    )
    .live(),
    OptionSpec::new(
        "hll-sparse-max-bytes",
        "A sparse HyperLogLog that would grow beyond this size turns into a dense one of 12,304 bytes.",
        |config| config.hll_sparse_max_bytes.to_string(),
        |config, text| size(text, 0..=MAX_SIZE).map(|n| config.hll_sparse_max_bytes = n),
    )
    .live(),
    OptionSpec::new(
        "script-time-limit",
        "After this many milliseconds a script or function is ended and undone. With 0 there is no limit.",
        |config| config.script_time_ms.to_string(),
        |config, text| integer(text, 0..=MAX_SIZE).map(|n| config.script_time_ms = n),
    )
    .live(),
    OptionSpec::new(
        "command-memory-limit",
        "A command or transaction is undone and refused if it holds more memory than this, or if its reply would be larger.",
        |config| config.command_memory_bytes.to_string(),
        |config, text| size(text, 16 << 20..=MAX_SIZE).map(|n| config.command_memory_bytes = n),
    )
    .live(),
    OptionSpec::new(
        "command-memory-total",
        "When all running commands together hold more than this, the largest is undone and refused. 0 is twice `command-memory-limit`.",
        |config| config.total_command_memory_bytes.to_string(),
        |config, text| size(text, 0..=MAX_SIZE).map(|n| config.total_command_memory_bytes = n),
    )
    .live(),
    OptionSpec::new(
        "tracking-table-max-keys",
        "How many keys a front end tracks for [clients' caches](client-side-caching.md). Beyond that it invalidates some. With 0 only its bound of 512 MiB holds.",
        |config| config.max_tracked_keys.to_string(),
        |config, text| integer(text, 0..=i64::MAX as u64).map(|n| config.max_tracked_keys = n),
    )
    .live(),
    OptionSpec::new(
        "workers",
        "How many groups of writes run side by side. With `auto` it is as many as the load needs: up to one for each core on the embedded store, and up to 32 on TiKV.",
        |config| config.workers.map_or("auto".into(), |workers| workers.to_string()),
        |config, text| {
            let is_auto = text.eq_ignore_ascii_case("auto");
            let workers = (!is_auto).then(|| integer(text, 1..=MAX_WORKERS as u64)).transpose();
            workers.map(|workers| config.workers = workers)
        },
    ),
    OptionSpec::new(
        "script-memory-limit",
        "A script or function that needs more memory is ended and undone.",
        |config| config.script_memory_bytes.to_string(),
        |config, text| size(text, 1 << 20..=MAX_SIZE).map(|n| config.script_memory_bytes = n),
    )
    .live(),
    OptionSpec::new(
        "script-state-check",
        "With `yes`, a script or function fails and is undone if it leaves Lua state that a later call could miss. With `no`, that state is dropped in silence.",
        |config| name_of(config.script_state_check, YES_NO),
        |config, text| yes_no(text).map(|on| config.script_state_check = on),
    )
    .live(),
    OptionSpec::new(
        "busy-reply-threshold",
        "A script that runs for this many milliseconds is logged. No client is ever told BUSY.",
        |config| config.slow_script_ms.to_string(),
        |config, text| integer(text, 0..=MAX_SIZE).map(|n| config.slow_script_ms = n),
    )
    .live(),
    OptionSpec::new(
        "lua-time-limit",
        "Another name for `busy-reply-threshold`.",
        |config| config.slow_script_ms.to_string(),
        |config, text| integer(text, 0..=MAX_SIZE).map(|n| config.slow_script_ms = n),
    )
    .live(),
    OptionSpec::new(
        "maxclients",
        "The most connections at a time. It is lowered to fit the limit on open files, of which up to 1,024 are kept for the store.",
        |config| config.max_clients.to_string(),
        |config, text| integer(text, 1..=u32::MAX.into()).and_then(|n| config.set_max_clients(n)),
    )
    .live(),
    OptionSpec::new(
        "client-query-buffer-limit",
        "A connection is closed when its input that has yet to run exceeds this size.",
        |config| config.query_buffer_limit.to_string(),
        |config, text| size(text, 1 << 20..=MAX_SIZE).map(|n| config.query_buffer_limit = n),
    )
    .live(),
    plain!("proto-max-bulk-len", max_bulk_bytes, |text| size(text, 1 << 20..=MAX_BULK_BYTES as u64), "The longest argument that a client may send, and the longest string that it may build: up to 512 MiB.").live(),
    OptionSpec::new(
        "zcap",
        "A [cap on sorted sets](capped-sorted-sets.md#rules-in-the-config-file): the arguments of ZCAP SET, and `DB n` for another database than 0. Give it once for each rule.",
        |_| String::new(),
        |config, text| config.add_cap(&Vec::from_iter(text.split_whitespace().map(String::from))),
    )
    .list(),
    trimming!("zset-auto-del-threshold", threshold, |text| at_least(text, 0), "A pass trims the sorted sets that have more members than this. 0 is off."),
    trimming!("zset-auto-del-direction", direction, |text| choice(text, DIRECTIONS), "The end that a pass removes from: 0 for the lowest ranks, -1 or 1 for the highest."),
    trimming!("zset-auto-del-num", headroom, |text| at_least(text, 1), "How far below the threshold a pass trims."),
    OptionSpec::new(
        "zset-auto-del-cron",
        "The hours in which scheduled passes run, such as `02-04` or `22-02`, in the server's time zone.",
        |config| config.store_wide.trimming.window.map(|window| window.to_string()).unwrap_or_default(),
        |config, text| Window::parse(text).map(|window| config.store_wide.trimming.window = window),
    )
    .store_wide(),
    trimming!("zset-auto-del-interval", interval_hours, |text| at_least(text, 0), "The hours from the end of one scheduled pass to the start of the next."),
    trimming!("zset-auto-del-cron-speed-factor", speed_factor, |text| float_within(text, SPEED_FACTORS), "After a trim, a scheduled pass sleeps this many times as long as it took: 0 to 1000."),
    trimming!("zset-auto-del-scan-round-num", round_keys, |text| at_least(text, 1), "The keys that a pass examines in one round, after which it stores its cursor."),
    trimming!("zset-compact-del-ratio", reclaim_ratio, |text| float_within(text, 0.0..=1.0), "Space is reclaimed after a whole pass only if it trimmed this share of the sorted sets: 0 to 1."),
    trimming!("zset-compact-del-num", reclaim_sets, |text| at_least(text, 0), "Space is reclaimed after a whole pass only if it trimmed this many sorted sets."),
    OptionSpec::new(
        "client-output-buffer-limit",
        "Groups of `class hard soft seconds`, for the classes `normal` and `pubsub`. A connection is closed when its unsent output reaches the hard size, or stays at the soft size for longer than the seconds. A size of 0 is no limit. The hard size of the class `replica` is how far one may fall behind.",
        |config| config.output_limits.to_string(),
        |config, text| config.output_limits.change(text),
    )
    .list()
    .live(),
    OptionSpec::new(
        "timeout",
        "A connection that is idle for more seconds than this is closed, unless it is blocked or subscribed. With 0 none is.",
        |config| config.idle_seconds.to_string(),
        |config, text| integer(text, 0..=MAX_INTEGER).map(|n| config.idle_seconds = n),
    )
    .live(),
    OptionSpec::new(
        "notify-keyspace-events",
        "Which [keyspace events](pubsub.md#keyspace-events) are published, in Redis's letters.",
        |config| config.store_wide.keyspace_events.to_string(),
        |config, text| EventClass::parse(text).map(|all| config.store_wide.keyspace_events = all).ok_or("Invalid event class character. Use 'Ag$lshzxeKEtmdnocaSTIV'.".into()),
    )
    .store_wide(),
    OptionSpec::new(
        "stream-idmp-duration",
        "The seconds for which a new stream remembers a message of an idempotent producer. XCFGSET changes that for one stream.",
        |config| config.stream_idempotence.seconds.to_string(),
        |config, text| integer(text, IdempotenceLimits::SECONDS).map(|n| config.stream_idempotence.seconds = n),
    )
    .live(),
    OptionSpec::new(
        "stream-idmp-maxsize",
        "The most messages that a new stream remembers of each idempotent producer.",
        |config| config.stream_idempotence.messages.to_string(),
        |config, text| integer(text, IdempotenceLimits::MESSAGES).map(|n| config.stream_idempotence.messages = n),
    )
    .live(),
    OptionSpec::new(
        "stream-node-max-entries",
        "The most entries in a stream's node, or 0 for no limit. Trimming with `~` removes whole nodes; they do not affect how entries are stored.",
        |config| config.stream_nodes.entries.to_string(),
        |config, text| integer(text, 0..=MAX_SIZE).map(|n| config.stream_nodes.entries = n),
    )
    .live(),
    OptionSpec::new(
        "stream-node-max-bytes",
        "The size at which a stream's node is full, measured as Redis would store it, or 0 for no limit.",
        |config| config.stream_nodes.bytes.to_string(),
        |config, text| size(text, 0..=MAX_SIZE).map(|n| config.stream_nodes.bytes = n),
    )
    .live(),
    OptionSpec::new(
        "cache-size",
        "The memory in which the embedded store caches records and disk blocks. A change empties the cache of blocks.",
        |config| config.cache_bytes.to_string(),
        |config, text| size(text, 64 << 10..=1 << 42).map(|n| config.cache_bytes = n),
    )
    .live(),
    OptionSpec::new(
        "memtable-size",
        "The memory that the embedded store's changed records may take before a checkpoint writes them to a table. As much again may be written meanwhile.",
        |config| config.memtable_bytes.to_string(),
        |config, text| size(text, 16 << 10..=1 << 30).map(|n| config.memtable_bytes = n),
    ),
    OptionSpec::new(
        "commit-thread",
        "Whether the embedded store syncs a group on another thread, so that its worker can go on: `yes`, `no`, or `auto` for groups that are large, ran long or have others waiting.",
        |config| name_of(config.commit_thread, AUTO_YES_NO),
        |config, text| choice(text, AUTO_YES_NO).map(|choice| config.commit_thread = choice),
    ),
    OptionSpec::new(
        "min-free-space",
        "While the embedded store's disk has less room than this, beyond what checkpoints and compactions may need, commands that add data are refused.",
        |config| config.min_free_bytes.to_string(),
        |config, text| size(text, 0..=MAX_SIZE).map(|n| config.min_free_bytes = n),
    ),
    OptionSpec::new(
        "pd",
        "The addresses of a TiKV cluster's PD, as `host:port[,host:port]`. With it the data is kept in that cluster.",
        |config| config.pd.join(","),
        |config, text| endpoints(text).map(|all| config.pd = all),
    )
    .list(),
    OptionSpec::new(
        "namespace",
        "Which of the databases on the TiKV cluster to serve. Front ends with the same one act as one server.",
        |config| config.namespace.clone(),
        |config, text| identifier(text).map(|name| config.namespace = name),
    ),
    OptionSpec::new(
        "tikv-timeout",
        "How many seconds a command waits for TiKV before it fails. Keep it longer than a leader election.",
        |config| config.tikv_timeout_seconds.to_string(),
        |config, text| integer(text, 1..=120).map(|n| config.tikv_timeout_seconds = n),
    ),
    OptionSpec::new(TIKV_TLS_OPTIONS[0], "For mutual TLS to PD and TiKV: the PEM file of the authority that signed their certificates.", |config| config.tikv_tls[0].clone(), |config, text| path(text).map(|path| config.tikv_tls[0] = path)),
    OptionSpec::new(TIKV_TLS_OPTIONS[1], "For mutual TLS to PD and TiKV: the PEM file of this front end's certificate.", |config| config.tikv_tls[1].clone(), |config, text| path(text).map(|path| config.tikv_tls[1] = path)),
    OptionSpec::new(TIKV_TLS_OPTIONS[2], "For mutual TLS to PD and TiKV: the PEM file of that certificate's key.", |config| config.tikv_tls[2].clone(), |config, text| path(text).map(|path| config.tikv_tls[2] = path)),
    OptionSpec::new(
        "link-port",
        "On TiKV, the port on the first `bind` address at which other front ends reach this one. With 0 the system picks one.",
        |config| config.link_port.to_string(),
        |config, text| integer(text, 0..=65_535).map(|port| config.link_port = port),
    ),
    OptionSpec::new(
        "link-address",
        "The `host:port` that other front ends are to dial, where address translation makes it differ from the one listened on.",
        |config| config.link_address.clone(),
        |config, text| endpoints(text).map(|mut all| config.link_address = all.pop().unwrap_or_default()),
    ),
    OptionSpec::new(
        "loglevel",
        "How much is logged: `debug`, `verbose`, `notice`, `warning` or `nothing`.",
        |config| name_of(config.log_level, LOG_LEVELS),
        |config, text| choice(text, LOG_LEVELS).map(|level| config.log_level = level),
    )
    .live(),
];
