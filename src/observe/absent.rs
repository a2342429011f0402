//! INFO's fields about what Rutile never does: fork, defragment, rehash, keep an append-only file, hold
//! a backlog in memory, run modules, or move slots. They have the values of a Redis that has done none of that.

use super::InfoSection;

/// By section. Each word is `name=value`, or a name alone for 0.
const FIELDS: &[(&str, &str)] = &[
    ("Clients", "cluster_connections"),
    (
        "Memory",
        "mem_replication_backlog mem_total_replication_buffers mem_replica_full_sync_buffer \
         mem_clients_slaves mem_cluster_slot_migration_output_buffer \
         mem_cluster_slot_migration_input_buffer mem_cluster_slot_migration_input_buffer_peak \
         mem_cluster_links mem_aof_buffer mem_overhead_db_hashtable_rehashing active_defrag_running",
    ),
    (
        "Persistence",
        "current_cow_peak current_cow_size current_cow_size_age rdb_last_cow_size aof_enabled \
         aof_rewrite_in_progress aof_rewrite_scheduled aof_last_rewrite_time_sec=-1 \
         aof_current_rewrite_time_sec=-1 aof_last_bgrewrite_status=ok aof_rewrites \
         aof_rewrites_consecutive_failures aof_last_write_status=ok aof_last_cow_size \
         module_fork_in_progress module_fork_last_cow_size",
    ),
    (
        "Stats",
        "latest_fork_usec total_forks slave_expires_tracked_keys active_defrag_hits \
         active_defrag_misses active_defrag_key_hits active_defrag_key_misses total_active_defrag_time \
         current_active_defrag_time acl_access_denied_tls_cert",
    ),
    (
        "Replication",
        "master_failover_state=no-failover master_replid2=0000000000000000000000000000000000000000 \
         second_repl_offset=-1",
    ),
    ("CPU", "used_cpu_sys_children=0.000000 used_cpu_user_children=0.000000"),
];

impl InfoSection {
    pub fn add_absent_fields(&mut self) {
        let own = FIELDS.iter().filter(|(title, _)| *title == self.title);
        for word in own.flat_map(|(_, words)| words.split_whitespace()) {
            let (name, value) = word.split_once('=').unwrap_or((word, "0"));
            self.fields.push((name.into(), value.into()));
        }
    }
}
