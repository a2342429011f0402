//! The HTTP port for Prometheus, and for checks of health and readiness.

use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::InfoSection;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rutile_commands::executor::Executor;
use rutile_commands::executor::{Buckets, cumulative};
use rutile_commands::staleness_refusal;
use rutile_data::replication::{Phase, ReplicationState};
use rutile_data::{Counts, Db};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::jobs::trimmer::TrimState;
use crate::net::listener::ACCEPT_RETRY_TIME;
use crate::observe::info;
use crate::state::{State, read};

const MAX_CONNECTIONS: usize = 32;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
/// The store is read this often, and not for each request, which thus never waits for it.
const READ_INTERVAL: Duration = Duration::from_secs(1);
const READY_TIME: Duration = Duration::from_secs(5);

/// INFO's fields that are metrics too, each with its metric's name.
const FIELDS: &[(&str, &str, &str)] = &[
    ("uptime_in_seconds", "uptime_seconds", "Time since this front end started."),
    ("connected_clients", "clients", "Open connections."),
    ("blocked_clients", "blocked_clients", "Clients that wait for data."),
    ("rejected_connections", "rejected_connections_total", "Connections that were refused."),
    ("used_memory_rss", "resident_memory_bytes", "Resident memory."),
    ("total_net_input_bytes", "received_bytes_total", "Bytes read from clients."),
    ("total_net_output_bytes", "sent_bytes_total", "Bytes written to clients."),
    ("total_error_replies", "error_replies_total", "Error replies."),
    ("keyspace_hits", "keyspace_hits_total", "Reads that found their key."),
    ("keyspace_misses", "keyspace_misses_total", "Reads that did not."),
    ("expired_keys", "expired_keys_total", "Keys deleted for having expired."),
    ("connected_slaves", "replicas", "Replicas that are connected to any front end."),
    ("replica_lag_bytes", "replica_lag_bytes", "What the slowest replica has yet to acknowledge."),
    ("front_ends", "front_ends", "Front ends with a live lease."),
    ("runs_background_jobs", "runs_background_jobs", "1 on the front end that sweeps and trims."),
    ("total_commit_conflicts", "commit_conflicts_total", "Groups that ran again after a conflict."),
    (
        "sweeper_backlog_seconds",
        "sweeper_backlog_seconds",
        "How long the oldest garbage or expired key has waited.",
    ),
    (
        "rdb_last_save_time",
        "last_save_timestamp_seconds",
        "When this front end last saved a snapshot, or else started.",
    ),
    ("max_data_size", "max_data_bytes", "The limit on the data's size, or 0."),
    ("evicted_keys", "evicted_keys_total", "Keys that this front end has evicted."),
    (
        "zcap_trimmed_writes",
        "cap_trimmed_writes_total",
        "Writes after which a rule trimmed the set.",
    ),
    ("zcap_removed_members", "cap_removed_members_total", "Members that those trims removed."),
    ("zcap_aged_members", "cap_aged_members_total", "Those of them that were too old."),
    ("disk_table_bytes", "disk_table_bytes", "The size of the embedded store's tables."),
    ("disk_free_bytes", "disk_free_bytes", "Room on the embedded store's disk."),
    ("disk_runs", "disk_runs", "The sorted runs of tables that a lookup may have to ask."),
    ("disk_damaged_tables", "disk_damaged_tables", "Tables in which damage has been met."),
    (
        "current_task_spend_time",
        "trim_pass_seconds",
        "How long the current pass over sorted sets has run.",
    ),
    ("current_del_members_num", "trim_pass_removed_members", "Members that it has removed."),
    ("last_finish_time", "trim_last_pass_timestamp_seconds", "When the last whole pass ended."),
    ("last_all_keys_num", "trim_last_pass_examined_sets", "Sorted sets that it examined."),
    ("last_del_keys_num", "trim_last_pass_trimmed_sets", "Sorted sets that it trimmed."),
    ("last_del_members_num", "trim_last_pass_removed_members", "Members that it removed."),
];

struct Reading {
    at: Instant,
    keys: Vec<(Db, Counts)>,
    trimming: InfoSection,
    replication: Option<ReplicationState>,
    is_replication_up: bool,
    /// Clients get MASTERDOWN.
    is_stale: bool,
}

/// What was last read from the store.
#[derive(Clone, Default)]
pub struct Stored(Arc<Mutex<Option<Reading>>>);

impl Stored {
    pub async fn follow(self, state: Arc<State>, executor: Arc<Executor>) {
        loop {
            let own = state.clone();
            let reading = executor.read(move |txn| {
                let trimming = TrimState::read(&own, txn)?.info();
                let (keys, replication) =
                    (own.key_counts.get(txn)?, ReplicationState::current(txn)?);
                let timeout_ms = own.shared.settings.load().replica.timeout.as_millis() as u64;
                let is_replication_up = replication
                    .as_ref()
                    .is_some_and(|replication| replication.is_up(txn.now_ms(), timeout_ms));
                let is_stale = staleness_refusal(txn, &own.shared.settings.load())?.is_some();
                Ok(Reading {
                    at: Instant::now(),
                    keys,
                    trimming,
                    replication,
                    is_replication_up,
                    is_stale,
                })
            });
            if let Ok(reading) = reading.await {
                *self.0.lock() = Some(reading);
            }
            if !state.sleep_unless_stopping(READ_INTERVAL).await {
                return *self.0.lock() = None;
            }
        }
    }

    fn is_ready(&self) -> bool {
        self.0
            .lock()
            .as_ref()
            .is_some_and(|reading| reading.at.elapsed() < READY_TIME && !reading.is_stale)
    }
}

pub async fn serve(listener: TcpListener, state: Arc<State>, stored: Stored) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                let Ok((stream, _)) = accepted else {
                    tokio::time::sleep(ACCEPT_RETRY_TIME).await;
                    continue;
                };
                let (state, stored) = (state.clone(), stored.clone());
                let service = service_fn(move |request| {
                    std::future::ready(Ok::<_, Infallible>(answer(request.uri().path(), &state, &stored)))
                });
                let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
                connections.spawn(tokio::time::timeout(CONNECTION_TIME, connection));
            }
        }
    }
}

fn answer(path: &str, state: &State, stored: &Stored) -> Response<String> {
    let (status, body) = match path {
        "/metrics" => (StatusCode::OK, page(state, stored)),
        "/healthz" => (StatusCode::OK, "alive\n".into()),
        "/readyz" if stored.is_ready() => (StatusCode::OK, "ready\n".into()),
        "/readyz" => (
            StatusCode::SERVICE_UNAVAILABLE,
            "stopping, the store does not answer, or the master is down\n".into(),
        ),
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
    response
}

/// Labels hold only numbers and the names of commands, so nothing in them needs escaping.
#[derive(Default)]
struct Page {
    text: String,
    metric: &'static str,
}

impl Page {
    fn start(&mut self, metric: &'static str, kind: &str, help: &str) -> &mut Self {
        self.metric = metric;
        self.text += &format!("# HELP rutile_{metric} {help}\n# TYPE rutile_{metric} {kind}\n");
        self
    }

    fn sample(&mut self, suffix: &str, labels: &str, value: impl Display) {
        let labels = labels.trim_end_matches(',');
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "rutile_{}{suffix}{open}{labels}{close} {value}", self.metric);
    }

    /// `per_unit` of the counted values make one of the metric's unit.
    fn histogram(&mut self, labels: &str, buckets: &Buckets, sum: u64, per_unit: f64) {
        for (bound, count) in cumulative(buckets).take(buckets.len() - 1) {
            self.sample("_bucket", &format!("{labels}le=\"{}\"", bound as f64 / per_unit), count);
        }
        let count: u64 = buckets.iter().sum();
        self.sample("_bucket", &format!("{labels}le=\"+Inf\""), count);
        self.sample("_sum", labels, sum as f64 / per_unit);
        self.sample("_count", labels, count);
    }
}

fn page(state: &State, stored: &Stored) -> String {
    let mut page = Page::default();
    page.start("ready", "gauge", "1 while the store answers, and clients are served.").sample(
        "",
        "",
        u8::from(stored.is_ready()),
    );
    let (sections, reading) = (info::sections(state), stored.0.lock());
    let sections = sections.iter().chain(reading.as_ref().map(|reading| &reading.trimming));
    for (field, value) in sections.flat_map(|section| &section.fields) {
        let metrics = [
            FIELDS,
            crate::backup::METRICS,
            crate::cluster::gc::METRICS,
            rutile_kv_tikv::Stats::METRICS,
        ];
        if let Some((_, metric, help)) =
            metrics.into_iter().flatten().find(|(name, ..)| name == field)
        {
            let kind = if metric.ends_with("_total") { "counter" } else { "gauge" };
            page.start(metric, kind, help).sample("", "", value);
        }
    }
    if let Some(Reading { replication, is_replication_up, .. }) = &*reading {
        let is_stopped =
            replication.as_ref().is_some_and(|replication| replication.phase == Phase::Stopped);
        for (metric, help, is_on) in [
            ("following", "1 while the database follows a master.", replication.is_some()),
            (
                "master_link_up",
                "1 while the master's commands are being applied.",
                *is_replication_up,
            ),
            ("master_link_stopped", "1 once the following has stopped at an error.", is_stopped),
        ] {
            page.start(metric, "gauge", help).sample("", "", u8::from(is_on));
        }
    }
    let has_failed = state.transfers.saves.lock().has_failed();
    page.start(
        "last_save_failed",
        "gauge",
        "1 if this front end's latest snapshot was not written.",
    )
    .sample("", "", u8::from(has_failed));
    page.start("keys", "gauge", "Keys in each database.");
    for (db, counts) in reading.iter().flat_map(|reading| &reading.keys) {
        page.sample("", &format!("db=\"{db}\""), counts.keys);
    }
    page.start("data_bytes", "gauge", "The size of each database, as `max-data-size` counts it.");
    for (db, counts) in reading.iter().flat_map(|reading| &reading.keys) {
        page.sample("", &format!("db=\"{db}\""), counts.bytes);
    }

    let (commands, label) = (state.statistics.commands(), |name| format!("command=\"{name}\","));
    page.start("commands_total", "counter", "Commands that ran.");
    commands.iter().for_each(|(name, [calls, ..])| page.sample("", &label(*name), calls));
    page.start("command_errors_total", "counter", "Commands that failed or were refused.");
    commands.iter().for_each(|(name, [.., rejected, failed])| {
        page.sample("", &label(*name), rejected + failed)
    });
    page.start(
        "command_duration_seconds",
        "histogram",
        "The time to run a command, without its commit.",
    );
    for (name, buckets) in state.statistics.latencies() {
        let nanoseconds =
            commands.iter().find(|(own, _)| *own == name).map_or(0, |(_, counts)| counts[1]);
        page.histogram(&label(name), &buckets, nanoseconds / 1000, 1e6);
    }
    let stats = &state.executor_stats;
    page.start("group_units", "histogram", "Commands, transactions and scripts in one commit.")
        .histogram("", &stats.group_requests.read(), read(&stats.committed_requests), 1.0);
    page.start(
        "commit_duration_seconds",
        "histogram",
        "The time from starting a commit until it is durable.",
    )
    .histogram("", &stats.commit_micros.read(), read(&stats.total_commit_micros), 1e6);
    page.text
}
