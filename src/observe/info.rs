//! INFO's sections about the server.

use bytes::Bytes;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rutile_commands::executor::Route;
use rutile_commands::executor::{Buckets, cumulative};
use rutile_commands::{REDIS_VERSION, Topic};

use super::{InfoSection, resident_bytes};
use crate::client::ClientView;

use crate::observe::statistics::{CommandCounts, Count};
use crate::state::{State, read};

macro_rules! section {
    ($title:literal, $($name:literal: $value:expr),* $(,)?) => {
        InfoSection { title: $title, fields: vec![$(($name.to_owned(), $value.to_string())),*] }
    };
}

fn command_field(
    (name, [calls, nanoseconds, rejected, failed]): &(&str, CommandCounts),
) -> (String, String) {
    let (usec, each) = (nanoseconds / 1000, *nanoseconds as f64 / 1000.0 / (*calls).max(1) as f64);
    let value = format!(
        "calls={calls},usec={usec},usec_per_call={each:.2},rejected_calls={rejected},failed_calls={failed}"
    );
    (format!("cmdstat_{name}"), value)
}

fn error_field((code, count): (&Bytes, &u64)) -> (String, String) {
    // A script chooses the code, which must not break INFO's lines.
    let code = String::from_utf8_lossy(code).replace(['#', ':', '\r', '\n'], "_");
    (format!("errorstat_{code}"), format!("count={count}"))
}

/// Each percentile is given as the upper bound of the bucket in which it lies.
fn latency_field((name, buckets): &(&str, Buckets)) -> (String, String) {
    let calls = buckets.iter().sum::<u64>() as f64;
    let percentiles = [50.0, 99.0, 99.9].map(|percent: f64| {
        let bound = cumulative(buckets).find(|(_, count)| *count as f64 * 100.0 >= calls * percent);
        format!("p{percent}={}.000", bound.unwrap_or_default().0)
    });
    (format!("latency_percentiles_usec_{name}"), percentiles.join(","))
}

fn human(bytes: u64) -> String {
    format!("{:.2}M", bytes as f64 / f64::from(1 << 20))
}

pub fn sections(state: &State) -> Vec<InfoSection> {
    let (port, max_clients, config_file) = {
        let config = state.config.read();
        (config.port, config.max_clients, config.file.clone().unwrap_or_default())
    };
    let (counters, clients, commands) =
        (&state.counters, state.clients(None), state.statistics.commands());
    let total = |count| state.statistics.total(count);
    let clients_that =
        |test: fn(&ClientView) -> bool| clients.iter().filter(|client| test(client)).count();
    let uptime = state.started.elapsed().as_secs();
    let resident = resident_bytes();
    let [trackers, tracked_keys, tracked_items, tracked_prefixes] = state.trackers.counts();
    let others = state.membership.borrow().as_ref().map_or(0, |membership| membership.others.len());
    let usage = getrusage(UsageWho::RUSAGE_SELF).ok();
    let seconds = usage.map_or([0; 2], |usage| {
        [usage.system_time(), usage.user_time()].map(|time| time.num_microseconds())
    });
    let [system, user] = seconds.map(|micros| format!("{:.6}", micros as f64 / 1e6));
    let unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
    let peak = usage.map_or(0, |usage| usage.max_rss() as u64 * unit).max(resident);
    let mut sections = vec![
        section!("Server",
            "redis_version": REDIS_VERSION,
            "rutile_version": env!("CARGO_PKG_VERSION"),
            "redis_mode": state.mode(),
            "os": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "arch_bits": usize::BITS,
            "process_id": std::process::id(),
            "run_id": state.run_id,
            "tcp_port": port,
            "server_time_usec": state.clock.now().as_micros(),
            "uptime_in_seconds": uptime,
            "uptime_in_days": uptime / 86_400,
            "executable": std::env::current_exe().unwrap_or_default().display(),
            "config_file": config_file.display(),
        ),
        section!("Clients",
            "connected_clients": clients.len(),
            "blocked_clients": state.waiters.count(),
            "total_blocking_keys": state.waiters.key_counts().0,
            "total_blocking_keys_on_nokey": state.waiters.key_counts().1,
            "maxclients": max_clients,
            "client_recent_max_input_buffer": clients.iter().map(|client| client.input_bytes).max().unwrap_or(0),
            "client_recent_max_output_buffer": clients.iter().map(|client| client.output_bytes).max().unwrap_or(0),
            "tracking_clients": trackers,
            "pubsub_clients": clients_that(ClientView::is_subscribed),
            "watching_clients": clients_that(|client| client.watches > 0),
        ),
        section!("Memory",
            "used_memory": resident,
            "used_memory_human": human(resident),
            "used_memory_rss": resident,
            "used_memory_rss_human": human(resident),
            "used_memory_peak": peak,
            "used_memory_peak_human": human(peak),
            "maxmemory": 0,
            "maxmemory_human": "0B",
            "mem_allocator": "mimalloc",
            "maxmemory_policy": "noeviction",
        ),
        state.transfers.saves.lock().section(total(Count::Changes)),
        section!("Stats",
            "total_connections_received": read(&counters.accepted),
            "total_commands_processed": total(Count::Commands),
            "instantaneous_ops_per_sec": read(&counters.commands_per_second),
            "total_net_input_bytes": total(Count::BytesRead),
            "total_net_output_bytes": total(Count::BytesWritten),
            "rejected_connections": read(&counters.rejected),
            "expired_subkeys": total(Count::ExpiredFields),
            "expired_keys": total(Count::ExpiredKeys),
            "evicted_keys": 0,
            "keyspace_hits": total(Count::Hits),
            "keyspace_misses": total(Count::Misses),
            "pubsub_channels": state.names(Topic::Channel).len(),
            "pubsub_patterns": state.names(Topic::Pattern).len(),
            "pubsubshard_channels": state.names(Topic::ShardChannel).len(),
            "migrate_cached_sockets": 0,
            "tracking_total_keys": tracked_keys,
            "tracking_total_items": tracked_items,
            "tracking_total_prefixes": tracked_prefixes,
            "total_error_replies": total(Count::Errors),
            "client_query_buffer_limit_disconnections": read(&counters.dropped_for_input),
            "client_output_buffer_limit_disconnections": read(&counters.dropped_for_output),
        ),
        section!("Replication", "role": "master", "connected_slaves": 0),
        section!("CPU", "used_cpu_sys": system, "used_cpu_user": user),
        section!("Hotkeys", "hotkeys-tracking-active": u8::from(state.hot_keys.is_active())),
        section!("Modules",),
        InfoSection { title: "Commandstats", fields: commands.iter().map(command_field).collect() },
        InfoSection {
            title: "Errorstats",
            fields: state.statistics.errors().iter().map(error_field).collect(),
        },
        InfoSection {
            title: "Latencystats",
            fields: state.statistics.latencies().iter().map(latency_field).collect(),
        },
        section!("Cluster", "cluster_enabled": u8::from(state.is_cluster())),
        section!("Storage",
            "storage_backend": if state.on_tikv { "tikv" } else { "embedded" },
            "front_ends": 1 + others,
            "runs_background_jobs": u8::from(state.runs_jobs()),
            "incoming_links": read(&counters.incoming_peer_connections),
            "total_wake_ups_received": read(&counters.wake_ups),
            "link_gap_disconnections": read(&counters.dropped_for_gaps),
            "requests_no_data": state.executor_stats.requests(Route::NoData),
            "requests_in_place": state.executor_stats.requests(Route::InPlace),
            "requests_shared": state.executor_stats.requests(Route::Shared),
            "requests_alone": state.executor_stats.requests(Route::Alone),
            "requests_on_writers": state.executor_stats.requests_on_writers(),
            "total_commits": read(&state.executor_stats.commits),
            "total_committed_units": read(&state.executor_stats.committed_requests),
            "total_commit_conflicts": read(&state.executor_stats.conflicts),
            "total_commit_usec": read(&state.executor_stats.total_commit_micros),
            "sweeper_backlog_seconds": read(&counters.sweeper_backlog_ms) / 1000,
        ),
    ];
    if let (Some(disk), Some(storage)) = (state.disk_stats(), sections.last_mut()) {
        let fields = section!("",
            "disk_table_bytes": disk.table_bytes,
            "disk_free_bytes": disk.free_bytes,
            "disk_runs": disk.runs,
            "disk_compacting": u8::from(disk.is_compacting),
            "disk_damaged_tables": disk.damaged_tables,
        );
        storage.fields.extend(fields.fields);
    }
    if let Some(storage) = sections.last_mut().filter(|_| state.on_tikv) {
        storage.fields.extend(state.gc.info());
        let counters = state.tikv_counters.iter().flat_map(|read| read().fields());
        storage.fields.extend(counters.map(|(name, count)| (name.into(), count.to_string())));
    }
    sections
}
