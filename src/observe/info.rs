//! INFO's sections about the server.

use std::time::Duration;

use bytes::Bytes;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rutile_commands::executor::Route;
use rutile_commands::executor::{Buckets, cumulative};
use rutile_commands::{REDIS_VERSION, Topic, modules};

use super::{InfoSection, resident_bytes};
use crate::Config;
use crate::client::ClientView;
use crate::observe::diagnostics::SlowTotals;
use crate::observe::statistics::{CommandCounts, Count};
use crate::state::{State, read};

/// A client that has sent a command within this time counts as active, as in Redis.
const ACTIVE_TIME: Duration = Duration::from_millis(512);

macro_rules! section {
    ($title:literal, $($name:literal: $value:expr),* $(,)?) => {
        InfoSection { title: $title, fields: vec![$(($name.to_owned(), $value.to_string())),*] }
    };
}

fn milliseconds(time: Duration) -> String {
    format!("{:.2}", time.as_secs_f64() * 1000.0)
}

fn command_field(
    (name, [calls, nanoseconds, rejected, failed]): &(&str, CommandCounts),
    slow: Option<&SlowTotals>,
) -> (String, String) {
    let (usec, each) = (nanoseconds / 1000, *nanoseconds as f64 / 1000.0 / (*calls).max(1) as f64);
    let value = format!(
        "calls={calls},usec={usec},usec_per_call={each:.2},rejected_calls={rejected},failed_calls={failed}"
    );
    let slow = slow.map(|SlowTotals { count, longest, sum }| {
        let [sum, longest] = [*sum, *longest].map(milliseconds);
        format!(",slowlog_count={count},slowlog_time_ms_sum={sum},slowlog_time_ms_max={longest}")
    });
    (format!("cmdstat_{name}"), value + &slow.unwrap_or_default())
}

fn module_field(name: &str) -> (String, String) {
    let version = modules::VERSION;
    let value = format!("name={name},ver={version},api=1,filters=0,usedby=[],using=[],options=[]");
    ("module".into(), value)
}

fn error_field((code, count): (&Bytes, &u64)) -> (String, String) {
    // A script chooses the code, which must not break INFO's lines.
    let code = String::from_utf8_lossy(code).replace(['#', ':', '\r', '\n'], "_");
    (format!("errorstat_{code}"), format!("count={count}"))
}

/// Each percentile is given as the upper bound of the bucket in which it lies.
fn latency_field((name, buckets): &(&str, Buckets), percents: &[f64]) -> (String, String) {
    let calls = buckets.iter().sum::<u64>() as f64;
    let percentiles = percents.iter().map(|percent| {
        let bound = cumulative(buckets)
            .find(|(_, count)| *count > 0 && *count as f64 * 100.0 >= calls * percent);
        format!("p{percent}={}.000", bound.unwrap_or_default().0)
    });
    (format!("latency_percentiles_usec_{name}"), Vec::from_iter(percentiles).join(","))
}

fn human(bytes: u64) -> String {
    match bytes.checked_ilog2().unwrap_or(0) as usize / 10 {
        power @ 1..=5 => {
            format!(
                "{:.2}{}",
                bytes as f64 / (1_u64 << (10 * power)) as f64,
                &" KMGTP"[power..=power]
            )
        }
        _ => format!("{bytes}B"),
    }
}

#[cfg(target_os = "linux")]
fn system_memory() -> Option<u64> {
    nix::sys::sysinfo::sysinfo().ok().map(|system| system.ram_total())
}

#[cfg(not(target_os = "linux"))]
fn system_memory() -> Option<u64> {
    None
}

/// One field for each kind of socket that clients can connect to, numbered as in Redis.
fn listeners(config: &Config) -> Vec<(String, String)> {
    let binds: String = config.bind.iter().map(|bind| format!(",bind={bind}")).collect();
    let all = [
        (config.port != 0).then(|| format!("name=tcp{binds},port={}", config.port)),
        (!config.unix_socket.is_empty()).then(|| format!("name=unix,bind={}", config.unix_socket)),
        (config.tls.port != 0).then(|| format!("name=tls{binds},port={}", config.tls.port)),
    ];
    all.into_iter().zip(0..).filter_map(|(text, n)| Some((format!("listener{n}"), text?))).collect()
}

/// The fields that not every server has, by section.
fn optional_fields(state: &State, title: &str) -> Vec<(String, String)> {
    match (title, system_memory()) {
        ("Server", _) => listeners(&state.config.read()),
        ("Memory", Some(bytes)) => {
            section!("", "total_system_memory": bytes, "total_system_memory_human": human(bytes))
                .fields
        }
        _ => Vec::new(),
    }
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
    let (memory, is_supervised) = {
        let config = state.config.read();
        (
            config.memory,
            config.process.tells_systemd != Some(false)
                && std::env::var_os("NOTIFY_SOCKET").is_some(),
        )
    };
    let (eviction, over_limit) = (state.evictor.options(), state.evictor.time_over_limit());
    let [commands_per_second, bytes_per_second @ ..] = state.rates.per_second();
    let kbps = bytes_per_second.map(|rate| format!("{:.2}", rate / 1024.0));
    let slow_by_command = state.diagnostics.slow_totals();
    let slow = slow_by_command.values().copied().fold(SlowTotals::default(), SlowTotals::plus);
    let percents = state.config.read().latency_percentiles.clone();
    let mut persistence = state.transfers.saves.lock().section(total(Count::Changes));
    let loaded = section!("",
        "rdb_last_load_keys_expired": read(&counters.loaded_expired_keys),
        "rdb_last_load_keys_loaded": read(&counters.loaded_keys),
    );
    persistence.fields.extend(loaded.fields);
    persistence.fields.extend(state.backups.info(state.clock.now_ms()));
    let mut sections = vec![
        section!("Server",
            "redis_version": REDIS_VERSION,
            "rutile_version": env!("CARGO_PKG_VERSION"),
            "redis_mode": state.mode(),
            "os": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "arch_bits": usize::BITS,
            "monotonic_clock": "POSIX clock_gettime",
            "multiplexing_api": if cfg!(target_os = "linux") { "epoll" } else { "kqueue" },
            "process_id": std::process::id(),
            "process_supervised": if is_supervised { "systemd" } else { "no" },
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
            "blocked_clients": state.waiters.count() + clients_that(|client| client.is_postponed),
            "total_blocking_keys": state.waiters.key_counts().0,
            "total_blocking_keys_on_nokey": state.waiters.key_counts().1,
            "maxclients": max_clients,
            "client_recent_max_input_buffer": clients.iter().map(|client| client.input_bytes).max().unwrap_or(0),
            "client_recent_max_output_buffer": clients.iter().map(|client| client.output_bytes).max().unwrap_or(0),
            "tracking_clients": trackers,
            "pubsub_clients": clients_that(ClientView::is_subscribed),
            "watching_clients": clients_that(|client| client.watches > 0),
            "clients_in_timeout_table": state.waiters.count_with_timeout(),
            "active_clients": clients_that(|client| client.idle < ACTIVE_TIME),
        ),
        section!("Memory",
            "used_memory": resident,
            "used_memory_human": human(resident),
            "used_memory_rss": resident,
            "used_memory_rss_human": human(resident),
            "used_memory_peak": peak,
            "used_memory_peak_human": human(peak),
            "used_memory_peak_perc": format!("{:.2}%", 100.0 * resident as f64 / peak.max(1) as f64),
            "used_memory_startup": read(&counters.startup_bytes),
            "maxmemory": memory.max_bytes,
            "maxmemory_human": human(memory.max_bytes),
            "max_data_size": eviction.limit(memory),
            "mem_clients_normal": clients.iter().map(|client| client.input_bytes + client.output_bytes).sum::<u64>(),
            "mem_allocator": "mimalloc",
            "maxmemory_policy": eviction.policy_name(),
        ),
        persistence,
        section!("Stats",
            "total_connections_received": read(&counters.accepted),
            "total_commands_processed": total(Count::Commands),
            "instantaneous_ops_per_sec": commands_per_second as u64,
            "total_net_input_bytes": total(Count::BytesRead),
            "total_net_output_bytes": total(Count::BytesWritten),
            "total_net_repl_input_bytes": total(Count::ReplicationBytesRead),
            "total_net_repl_output_bytes": total(Count::ReplicationBytesWritten),
            "instantaneous_input_kbps": kbps[0],
            "instantaneous_output_kbps": kbps[1],
            "instantaneous_input_repl_kbps": kbps[2],
            "instantaneous_output_repl_kbps": kbps[3],
            "rejected_connections": read(&counters.rejected),
            "sync_full": total(Count::FullSyncs),
            "sync_partial_ok": total(Count::PartialSyncs),
            "sync_partial_err": total(Count::RefusedPartialSyncs),
            "expired_subkeys": total(Count::ExpiredFields),
            "expired_keys": total(Count::ExpiredKeys),
            "expired_subkeys_active": total(Count::SweptFields),
            "expired_keys_active": total(Count::SweptKeys),
            "evicted_keys": total(Count::EvictedKeys),
            "evicted_clients": total(Count::EvictedClients),
            "evicted_scripts": total(Count::EvictedScripts),
            "total_eviction_exceeded_time": over_limit.0.as_millis(),
            "current_eviction_exceeded_time": over_limit.1.as_millis(),
            "zcap_trimmed_writes": total(Count::CappedWrites),
            "zcap_removed_members": total(Count::CappedMembers) + total(Count::AgedMembers),
            "zcap_aged_members": total(Count::AgedMembers),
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
            "total_reads_processed": total(Count::Reads),
            "total_writes_processed": total(Count::Writes),
            "slowlog_commands_count": slow.count,
            "slowlog_commands_time_ms_max": milliseconds(slow.longest),
            "slowlog_commands_time_ms_sum": milliseconds(slow.sum),
            "acl_access_denied_auth": total(Count::DeniedLogins),
            "acl_access_denied_cmd": total(Count::DeniedCommands),
            "acl_access_denied_key": total(Count::DeniedKeys),
            "acl_access_denied_channel": total(Count::DeniedChannels),
        ),
        // INFO replaces it with what the store says.
        section!("Replication", "connected_slaves": state.master.known_replicas(), "replica_lag_bytes": state.master.lag_bytes()),
        section!("CPU", "used_cpu_sys": system, "used_cpu_user": user),
        section!("Hotkeys", "hotkeys-tracking-active": u8::from(state.hot_keys.is_active())),
        InfoSection { title: "Modules", fields: modules::names().map(module_field).collect() },
        InfoSection {
            title: "Commandstats",
            fields: commands
                .iter()
                .map(|it| command_field(it, slow_by_command.get(it.0)))
                .collect(),
        },
        InfoSection {
            title: "Errorstats",
            fields: state.statistics.errors().iter().map(error_field).collect(),
        },
        InfoSection {
            title: "Latencystats",
            fields: state
                .statistics
                .latencies()
                .iter()
                .map(|it| latency_field(it, &percents))
                .collect(),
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
    for section in &mut sections {
        section.fields.extend(optional_fields(state, section.title));
    }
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
