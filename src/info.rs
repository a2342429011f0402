//! INFO's sections about the server.

use rutile_commands::{InfoSection, REDIS_VERSION};

use crate::state::{State, read};

macro_rules! section {
    ($title:literal, $($name:literal: $value:expr),* $(,)?) => {
        InfoSection { title: $title, fields: vec![$(($name.to_owned(), $value.to_string())),*] }
    };
}

pub fn sections(state: &State) -> Vec<InfoSection> {
    let (config, counters) = (state.config.read(), &state.counters);
    let uptime = state.started.elapsed().as_secs();
    let resident = memory_stats::memory_stats().map_or(0, |memory| memory.physical_mem);
    let others = state.roster.borrow().as_ref().map_or(0, |roster| roster.others.len());
    vec![
        section!("Server",
            "redis_version": REDIS_VERSION,
            "rutile_version": env!("CARGO_PKG_VERSION"),
            "redis_mode": "standalone",
            "os": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "arch_bits": usize::BITS,
            "process_id": std::process::id(),
            "run_id": state.run_id.map(|byte| format!("{byte:02x}")).concat(),
            "tcp_port": config.port,
            "server_time_usec": state.clock.now().as_micros(),
            "uptime_in_seconds": uptime,
            "uptime_in_days": uptime / 86_400,
        ),
        section!("Clients",
            "connected_clients": read(&counters.connected),
            "blocked_clients": state.waiters.count(),
            "total_blocking_keys": state.waiters.key_counts().0,
            "total_blocking_keys_on_nokey": state.waiters.key_counts().1,
            "maxclients": config.max_clients,
        ),
        section!("Memory",
            "used_memory": resident,
            "used_memory_human": format!("{:.2}M", resident as f64 / f64::from(1 << 20)),
            "used_memory_rss": resident,
            "maxmemory": 0,
            "maxmemory_policy": "noeviction",
        ),
        section!("Persistence", "loading": 0, "async_loading": 0),
        section!("Stats",
            "total_connections_received": read(&counters.accepted),
            "total_commands_processed": read(&counters.commands),
            "rejected_connections": read(&counters.rejected),
            "evicted_keys": 0,
        ),
        section!("Replication", "role": "master", "connected_slaves": 0),
        section!("Cluster", "cluster_enabled": 0),
        section!("Storage",
            "storage_backend": if state.on_tikv { "tikv" } else { "embedded" },
            "front_ends": 1 + others,
            "runs_background_jobs": u8::from(state.runs_jobs()),
            "incoming_links": read(&counters.incoming_links),
            "total_wake_ups_received": read(&counters.wake_ups),
            "total_commits": read(&state.executor.commits),
            "total_committed_units": read(&state.executor.committed_units),
            "total_commit_conflicts": read(&state.executor.conflicts),
        ),
    ]
}
