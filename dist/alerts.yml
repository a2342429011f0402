# Prometheus's alert rules for Rutile. Name this file in `rule_files`, and call the scrape job `rutile`.
# A rule for a store or a feature that is not in use never fires.
#
# The rules that span a database's front ends group them by `job`. Give each database a job of its own,
# with a name that starts with `rutile`.
groups:
  - name: rutile-service
    rules:
      - alert: RutileDown
        expr: up{job=~"rutile.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
      - alert: RutileNotReady
        expr: rutile_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its store, or refuses clients because its master is down."
      - alert: RutileRestarting
        expr: resets(rutile_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted several times in half an hour. Its log has the cause."
      - alert: RutileNearMaxClients
        expr: rutile_clients > 0.9 * rutile_max_clients
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has over 90% of the connections that `maxclients` allows."
      - alert: RutileRejectingConnections
        expr: increase(rutile_rejected_connections_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused connections."
      - alert: RutileSlowCommits
        expr: histogram_quantile(0.99, rate(rutile_commit_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A hundredth of the commits of {{ $labels.instance }} take over 500 ms. Look at the disk, or at TiKV."
      - alert: RutileManyConflicts
        expr: >
          rate(rutile_commit_conflicts_total[5m]) > 1
          and rate(rutile_commit_conflicts_total[5m]) > 0.5 * rate(rutile_commit_duration_seconds_count[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a conflict for every two commits. HOTKEYS finds the busiest keys."
      - alert: RutileSweeperBehind
        expr: rutile_sweeper_backlog_seconds > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Expired or deleted data has waited for over an hour for {{ $labels.instance }} to remove it."

  - name: rutile-embedded
    rules:
      - alert: RutileDamagedTables
        expr: rutile_disk_damaged_tables > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has met damage in its files. Restore a backup, or use `rutile export --salvage`."
      - alert: RutileDiskAlmostFull
        # Writes are refused below `min-free-space` and a reserve, which is at most 256 MiB by default.
        expr: rutile_disk_free_bytes < rutile_disk_min_free_bytes + 2^30
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses commands that add data for lack of disk space, or is about to."
      - alert: RutileDiskFillingUp
        expr: predict_linear(rutile_disk_free_bytes[6h], 24 * 3600) < rutile_disk_min_free_bytes
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within a day."

  - name: rutile-tikv
    rules:
      - alert: RutileOldVersionsPileUp
        # Raise the hour if `tikv-gc-life-time` is longer than its default.
        expr: time() - max by (job) (rutile_tikv_gc_safe_point_timestamp_seconds) > 3600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Nobody collects old versions on the cluster of {{ $labels.job }}. See `tikv_gc_cause` in `INFO storage`."
      - alert: RutileTikvDiskFull
        expr: increase(rutile_tikv_disk_full_replies_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A TiKV store has refused writes of {{ $labels.instance }} because its disk is full."

  - name: rutile-copies
    rules:
      - alert: RutileBackupBehind
        # Raise the minute if `backup-interval` is longer than its default. A backup that has never worked fires too.
        expr: time() - max by (job) (rutile_backup_timestamp_seconds) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The backup of {{ $labels.job }} lacks the latest writes."
      - alert: RutileBackupFailing
        expr: rutile_backup_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails to back up. See `backup_last_error` in `INFO persistence`."
      - alert: RutileSaveFailed
        expr: rutile_last_save_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not write its latest snapshot."
      - alert: RutileFollowingStopped
        expr: max by (job) (rutile_master_link_stopped) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has stopped following its master at an error, and serves no reads."
      - alert: RutileMasterLinkDown
        expr: max by (job) (rutile_following - rutile_master_link_up - rutile_master_link_stopped) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot reach its master, or is still loading its snapshot."
      - alert: RutileReplicaBehind
        expr: max by (job) (rutile_replica_lag_bytes) > 64 * 2^20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.job }} is over 64 MiB behind."
