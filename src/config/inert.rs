//! Options of Redis and Pika that Rutile does not have, and what is done about each.

use std::collections::BTreeMap;
use std::path::Path;

use super::values::{Parsed, size, yes_no};

/// Redis's options that have no effect here, by the reason. Each word is `name=default`, with `+` for
/// a space. Clients can read and set them.
pub const WITHOUT_EFFECT: &[(&str, &str)] = &[
    (
        "Rutile chooses how values are stored, and OBJECT ENCODING follows Redis's defaults.",
        "hash-max-listpack-entries=512 hash-max-listpack-value=64 list-max-listpack-size=-2 \
         list-compress-depth=0 set-max-intset-entries=512 set-max-listpack-entries=128 \
         set-max-listpack-value=64 zset-max-listpack-entries=128 zset-max-listpack-value=64 \
         array-slice-size=4096 array-sparse-kmax=10 array-sparse-kmin=5 hash-seed=",
    ),
    (
        "The data is on disk, and keys are evicted and freed in the background.",
        "maxmemory-eviction-tenacity=10 \
         activedefrag=no active-defrag-cycle-max=25 \
         active-defrag-cycle-min=1 active-defrag-cycle-us=500 active-defrag-ignore-bytes=104857600 \
         active-defrag-max-scan-fields=1000 active-defrag-threshold-lower=10 \
         active-defrag-threshold-upper=100 activerehashing=yes active-expire-effort=1 \
         jemalloc-bg-thread=yes disable-thp=yes lazyfree-lazy-eviction=no lazyfree-lazy-expire=no \
         lazyfree-lazy-server-del=no lazyfree-lazy-user-del=no lazyfree-lazy-user-flush=no \
         key-memory-histograms=no",
    ),
    (
        "Every write is in the store's own log, so a failed snapshot loses nothing. Files and payloads are always checked.",
        "no-appendfsync-on-rewrite=no auto-aof-rewrite-percentage=100 \
         auto-aof-rewrite-min-size=67108864 aof-use-rdb-preamble=yes aof-load-corrupt-tail-max-size=0 \
         aof-timestamp-enabled=no aof-rewrite-incremental-fsync=yes rdb-save-incremental-fsync=yes \
         rdbchecksum=yes rdb-del-sync-files=no rdb-version-check=strict \
         stop-writes-on-bgsave-error=yes sanitize-dump-payload=no",
    ),
    (
        "A master streams each snapshot at once, on the replica's own connection. A follower loads beside its data, and stops at any error.",
        "replica-lazy-flush=no replica-ignore-maxmemory=yes replica-ignore-disk-write-errors=no \
         replica-full-sync-buffer-limit=0 repl-disable-tcp-nodelay=no \
         repl-diskless-load=disabled repl-diskless-sync=yes repl-diskless-sync-delay=5 \
         repl-diskless-sync-max-replicas=0 repl-mptcp=no \
         repl-rdb-channel=yes dual-channel-replication-enabled=no propagation-error-behavior=ignore \
         shutdown-timeout=10 slot-migration-max-failover-repl-bytes=0",
    ),
    (
        "Front ends find each other through the store, fail over to no replica, and always cover all slots.",
        "cluster-config-file=nodes.conf cluster-node-timeout=15000 cluster-port=0 \
         cluster-require-full-coverage=yes cluster-allow-reads-when-down=no \
         cluster-allow-pubsubshard-when-down=yes cluster-allow-replica-migration=yes \
         cluster-migration-barrier=1 cluster-replica-no-failover=no \
         cluster-replica-validity-factor=10 cluster-link-sendbuf-limit=0 \
         cluster-announce-human-nodename=",
    ),
    (
        "Rutile stays in the foreground, uses every core, and logs to `logfile` or standard error in one form.",
        "daemonize=no always-show-logo=no set-proc-title=yes \
         proc-title-template={title}+{listen-addr}+{server-mode} syslog-enabled=no \
         syslog-ident=redis syslog-facility=local0 log-format=legacy log-timestamp-format=legacy \
         crash-log-enabled=yes crash-memcheck-enabled=yes ignore-warnings= oom-score-adj=no \
         oom-score-adj-values=0+200+800 hz=10 dynamic-hz=yes io-threads=1 io-threads-do-reads=no \
         events-per-io-thread=2 prefetch-batch-max-size=16 lookahead=16 server-cpulist= bio-cpulist= \
         aof-rewrite-cpulist= bgsave-cpulist= mptcp=no max-new-connections-per-cycle=10 \
         max-new-tls-connections-per-cycle=1",
    ),
    (
        "What is recorded and reported has fixed settings.",
        "commandlog-request-larger-than=1048576 \
         commandlog-large-request-max-len=128 commandlog-reply-larger-than=1048576 \
         commandlog-large-reply-max-len=128 availability-zone= extended-redis-compatibility=no",
    ),
    (
        "Rutile lacks what they govern, and answers its commands with an error. CONFIG SET never changes a protected option.",
        "vset-force-single-threaded-execution=no \
         cf-bucket-size=2 cf-initial-size=1024 cf-max-iterations=20 cf-expansion-factor=1 \
         cf-max-expansions=32 \
         rdma-bind= rdma-completion-vector=-1 rdma-rx-size=1048576 \
         enable-module-command=no enable-protected-configs=no",
    ),
    (
        "No cipher uses DH parameters, and a TLS session is kept until it is resumed, pushed out, or the certificates are read again.",
        "tls-dh-params-file= tls-session-cache-timeout=300",
    ),
];

/// Options whose loss would matter: each with the one value that is accepted, and the advice.
pub const REFUSED: &[(&str, &str, &str)] = &[
    (
        "replica-read-only",
        "yes",
        "a follower takes no writes, which the next full sync would discard",
    ),
    ("import-mode", "no", "keys always expire; `rutile import` and REPLICAOF move data in"),
    (
        "loadmodule",
        "",
        "no module can be loaded. JSON and Bloom filters are built in, so a line that loads `rejson.so` or `redisbloom.so` without arguments is passed over",
    ),
    ("rename-command", "", "deny the command with a `user` rule instead"),
    ("locale-collate", "", "SORT and scripts compare bytes, as in the locale `C`"),
    (
        "socket-mark-id",
        "0",
        "packets are not marked, so a firewall's rules for them would not hold",
    ),
    ("unixsocketgroup", "", "put the socket into a folder of that group, with the setgid bit"),
    ("rdma-port", "0", "there is no RDMA"),
    ("tls-auth-clients-user", "off", "a certificate does not log a client in; send AUTH"),
    ("tls-key-file-pass", "", "the key file must not be encrypted"),
    ("tls-client-key-file-pass", "", "the key file must not be encrypted"),
    ("tls-ca-cert-dir", "", "put the authorities into `tls-ca-cert-file`"),
    ("userpass", "", "define a `user` instead"),
    ("userblacklist", "", "define a `user` instead"),
    ("network-interface", "", "use `bind`"),
];

/// Patterns for what only a file may hold: the other options of Redis Cluster, those that Redis has retired
/// or keeps for its own tests, and Pika's own.
const PASSED_OVER: &str = "cluster-* aof-disable-auto-gc gopher-enabled key-load-delay \
    list-max-listpack-entries list-max-listpack-value loading-process-events-interval-bytes \
    lua-replicate-commands rdb-key-save-delay use-exit-on-panic watchdog-period \
    admin-* arena-block-size binlog-file-size blob-* block-cache \
    block-size cache-index-and-filter-blocks cache-lfu-decay-time cache-maxmemory* cache-model cache-num \
    cache-type compact-cron compact-interval compression* consensus-level db-instance-num \
    db-statistics-level db-sync-* default-slot-num delayed-write-rate disable-auto-compactions dump-* \
    enable-blob-* enable-db-statistics enable-partitioned-index-filters expire-logs-* instance-mode \
    internal-used-* least-free-disk-resume-size level-compaction-* level0-* log-path log-retention-time \
    manually-resume-interval master-run-id max-background-* max-bytes-for-level-multiplier max-cache-* \
    max-client-response-size max-compaction-bytes max-conn-rbuf-size max-rsync-parallel-num \
    max-subcompactions max-total-wal-size max-write-buffer-* min-blob-size min-check-resume-ratio \
    min-write-buffer-* num-shard-bits optimize-filters-for-hits pin-l0-* rate-limiter-* replication-id \
    replication-num rocksdb-* root-connection-num rsync-timeout-ms rtc-cache-read run-id \
    share-block-cache slotmigrate* slow-cmd-* slowlog-write-errorlog small-compaction-* sync-*-num \
    sync-window-size target-file-size-base thread-*-num thread-num thread-pool-size \
    throttle-bytes-per-second wash-data write-binlog write-buffer-size zset-cache-*";

/// Older spellings, and Pika's, become today's.
pub fn canonical(name: &str) -> String {
    name.to_ascii_lowercase()
        .replace('_', "-")
        .replace("ziplist", "listpack")
        .replace("slave", "replica")
}

pub fn defaults(group: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    group.split_whitespace().filter_map(|word| word.split_once('='))
}

fn all_defaults() -> impl Iterator<Item = (&'static str, &'static str)> {
    WITHOUT_EFFECT.iter().flat_map(|(_, group)| defaults(group))
}

/// The options without effect and those that are refused.
pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    all_defaults().map(|(name, _)| name).chain(REFUSED.iter().map(|(name, ..)| *name))
}

pub fn is_passed_over(name: &str) -> bool {
    let name = canonical(name);
    let matches = |pattern: &str| rutile_data::glob::matches(pattern.as_bytes(), name.as_bytes());
    PASSED_OVER.split_whitespace().any(matches)
}

/// The files of the modules whose commands Rutile has.
const BUILT_IN_MODULES: [&str; 3] = ["rejson.so", "librejson.so", "redisbloom.so"];

/// The values that have been given to options without effect.
#[derive(Clone, Debug, Default)]
pub struct Inert(BTreeMap<&'static str, String>);

impl Inert {
    /// Returns `None` for a name that is not known here. A value must be of its default's kind.
    pub fn set(&mut self, name: &str, text: &str) -> Option<(&'static str, Parsed<()>)> {
        let name = canonical(name);
        if let Some((name, only, advice)) = REFUSED.iter().find(|(own, ..)| *own == name) {
            let refusal = || format!("only {only:?} is supported: {advice}");
            let is_same = text.eq_ignore_ascii_case(only)
                || match *name {
                    "locale-collate" => matches!(text, "C" | "POSIX" | "C.UTF-8" | "C.utf8"),
                    "loadmodule" => {
                        BUILT_IN_MODULES.iter().any(|file| Path::new(text).ends_with(file))
                    }
                    _ => false,
                };
            return Some((name, is_same.then_some(()).ok_or_else(refusal)));
        }
        let (name, default) = all_defaults().find(|(own, _)| *own == name)?;
        let is_choice = matches!(name, "oom-score-adj" | "sanitize-dump-payload")
            || name.starts_with("enable-");
        let value = if yes_no(default).is_ok() && !is_choice {
            yes_no(text).map(|_| text.to_ascii_lowercase())
        } else if default.parse::<i64>().is_ok()
            && text.trim_end_matches('%').parse::<i64>().is_err()
        {
            size(text, 0..=u64::MAX).map(|bytes| bytes.to_string())
        } else {
            Ok(text.into())
        };
        Some((name, value.map(|value| drop(self.0.insert(name, value)))))
    }

    /// Those that have been given a value.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.clone().into_iter()
    }

    /// Every option that clients can read, under its older spelling too.
    pub fn values(&self) -> Vec<(String, String)> {
        let refused = REFUSED.iter().map(|(name, only, _)| (*name, *only));
        let mut values = Vec::new();
        for (name, default) in all_defaults().chain(refused.filter(|(_, only)| !only.is_empty())) {
            let value = self.0.get(name).cloned().unwrap_or_else(|| default.replace('+', " "));
            let older = name.replace("listpack", "ziplist").replace("replica", "slave");
            if older != name && !name.starts_with("set-") {
                values.push((older, value.clone()));
            }
            values.push((name.into(), value));
        }
        values
    }
}
