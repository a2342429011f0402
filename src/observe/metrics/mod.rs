//! The metrics for Prometheus. A part of the server that has several of its own adds them to the
//! [`Page`] itself, beside its fields of INFO.

mod http;
mod page;
mod stored;

pub use self::http::{Source, serve};
use self::page::Buckets;
pub use self::page::Page;
pub use self::stored::Stored;
use super::resident_bytes;
use super::statistics::Count;
use crate::state::{State, read};

/// The buckets of histograms end at 2 to this power: 17 seconds, in microseconds.
const LAST_POWER: u32 = 24;

fn gather(state: &State, stored: &Stored) -> Page {
    let mut page = Page::default();
    stored.add_metrics(&mut page);
    add_process(&mut page, state);
    add_clients(&mut page, state);
    add_totals(&mut page, state);
    add_commands(&mut page, state);
    add_commits(&mut page, state);
    add_store(&mut page, state);
    add_copies(&mut page, state);
    page
}

fn add_process(page: &mut Page, state: &State) {
    let store = if state.on_tikv { "tikv" } else { "embedded" };
    page.gauges("info", "Always 1. The labels give the release and the kind of store.")
        .add(&[("version", env!("CARGO_PKG_VERSION")), ("store", store)], true);
    let uptime = state.started.elapsed().as_secs();
    page.gauge("uptime_seconds", "Time since this front end started.", uptime);
    page.gauge("resident_memory_bytes", "Resident memory.", resident_bytes());
    page.gauge("front_ends", "Front ends with a live lease.", state.front_ends());
    page.gauge(
        "runs_background_jobs",
        "1 on the front end that sweeps and trims.",
        state.runs_jobs(),
    );
}

fn add_clients(page: &mut Page, state: &State) {
    let clients = state.clients(None);
    page.gauge("clients", "Open connections.", clients.len());
    page.gauge("max_clients", "The limit on them.", state.config.read().max_clients);
    page.gauge("blocked_clients", "Clients that wait for data.", state.blocked_among(&clients));
    let rejected = read(&state.counters.rejected);
    page.counter("rejected_connections_total", "Connections that were refused.", rejected);
}

fn add_totals(page: &mut Page, state: &State) {
    let total = |count| state.statistics.total(count);
    for (name, help, count) in [
        ("received_bytes_total", "Bytes read from clients.", Count::BytesRead),
        ("sent_bytes_total", "Bytes written to clients.", Count::BytesWritten),
        ("error_replies_total", "Error replies.", Count::Errors),
        ("keyspace_hits_total", "Reads that found their key.", Count::Hits),
        ("keyspace_misses_total", "Reads that did not find their key.", Count::Misses),
        ("expired_keys_total", "Keys deleted for having expired.", Count::ExpiredKeys),
        ("evicted_keys_total", "Keys that this front end has evicted.", Count::EvictedKeys),
        ("cap_trimmed_writes_total", "Writes after which a cap trimmed.", Count::CappedWrites),
        ("cap_aged_members_total", "Members that were too old for a cap.", Count::AgedMembers),
    ] {
        page.counter(name, help, total(count));
    }
    page.counter(
        "cap_removed_members_total",
        "Members that caps removed after writes, for their number or their age.",
        total(Count::CappedMembers) + total(Count::AgedMembers),
    );
}

fn add_commands(page: &mut Page, state: &State) {
    let commands = state.statistics.commands();
    let mut calls = page.counters("commands_total", "Commands that ran.");
    for (name, counts) in &commands {
        calls.add(&[("command", name)], counts.calls);
    }
    let mut errors = page.counters("command_errors_total", "Commands that failed or were refused.");
    for (name, counts) in &commands {
        errors.add(&[("command", name)], counts.rejected + counts.failed);
    }

    let bounds = Vec::from_iter(powers_of_two().map(|micros| 1000 * micros));
    let shape = Buckets { bounds: &bounds, per_unit: 1e9 };
    let mut durations = page
        .histograms("command_duration_seconds", "The time to run a command, without its commit.");
    for (name, latencies) in state.statistics.latencies() {
        let counts = commands.iter().find(|(own, _)| *own == name);
        let sum = counts.map_or(0, |(_, counts)| counts.nanoseconds);
        durations.add_histogram(&[("command", name)], &latencies, sum, shape);
    }
}

fn add_commits(page: &mut Page, state: &State) {
    let stats = &state.executor_stats;
    let conflicts = read(&stats.conflicts);
    page.counter("commit_conflicts_total", "Groups that ran again after a conflict.", conflicts);

    let histograms = stats.histograms();
    let shape = Buckets { bounds: &Vec::from_iter(powers_of_two()), per_unit: 1.0 };
    page.histograms("group_units", "Commands, transactions and scripts in one commit.")
        .add_histogram(&[], &histograms.requests, read(&stats.committed_requests), shape);

    // There is only one such histogram, so it can afford four buckets to each doubling.
    let quarters = powers_of_two().flat_map(|micros| (4..8).map(move |n| micros * n / 4));
    let mut bounds = Vec::from_iter(quarters);
    bounds.dedup();
    let shape = Buckets { bounds: &bounds, per_unit: 1e6 };
    page.histograms(
        "commit_duration_seconds",
        "The time from starting a commit until it is durable.",
    )
    .add_histogram(&[], &histograms.micros, read(&stats.total_commit_micros), shape);
}

fn powers_of_two() -> impl Iterator<Item = u64> {
    (0..=LAST_POWER).map(|power| 1 << power)
}

fn add_store(page: &mut Page, state: &State) {
    let memory = state.config.read().memory;
    let limit = state.evictor.options().limit(memory);
    page.gauge("max_data_bytes", "The limit on the data's size, or 0.", limit);
    page.gauge(
        "sweeper_backlog_seconds",
        "How long the oldest garbage or expired key has waited.",
        read(&state.counters.sweeper_backlog_ms) / 1000,
    );
    if let Some(disk) = state.disk_stats() {
        let min_free = state.config.read().embedded_options().min_free_bytes;
        for (name, help, value) in [
            ("disk_table_bytes", "The size of the embedded store's tables.", disk.table_bytes),
            ("disk_free_bytes", "Room on the embedded store's disk.", disk.free_bytes),
            ("disk_min_free_bytes", "The option `min-free-space`.", min_free),
            ("disk_runs", "The sorted runs of tables that a lookup may have to ask.", disk.runs),
            ("disk_damaged_tables", "Tables in which damage has been met.", disk.damaged_tables),
        ] {
            page.gauge(name, help, value);
        }
    }
    if let Some(read_counters) = &state.tikv_counters {
        state.gc.add_metrics(page);
        for (name, meaning, count) in read_counters().counters() {
            page.counter(&format!("tikv_{name}_total"), meaning, count);
        }
    }
}

/// Replicas, snapshots and backups.
fn add_copies(page: &mut Page, state: &State) {
    page.gauge(
        "replicas",
        "Replicas that are connected to any front end.",
        state.master.known_replicas(),
    );
    page.gauge(
        "replica_lag_bytes",
        "What the slowest replica has yet to acknowledge.",
        state.master.lag_bytes(),
    );
    state.transfers.saves.lock().add_metrics(page);
    state.backups.add_metrics(page, state.clock.now_ms());
}
