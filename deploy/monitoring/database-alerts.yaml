# Prometheus alerting rules for each member. Scrape /metrics.txt on the port `agent-metrics` of the database's pods.
# Only the leader reports the series pennant_backup_*.
groups:
- name: pennant-databases
  rules:
  - alert: PennantBackupFailing
    expr: max by (namespace, database) (pennant_backup_failing) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Backups or WAL archiving of {{ $labels.database }} are failing. Run `pennant db status`.
  - alert: PennantArchiveFillingVolume
    # Fires when the unarchived WAL exceeds the free space, or would consume it within four hours.
    expr: >-
      max by (namespace, database) (
        pennant_backup_pending_wal_bytes > pennant_volume_available_bytes
        or (min_over_time(pennant_backup_pending_wal_bytes[10m]) > 0
          and deriv(pennant_backup_pending_wal_bytes[10m]) * 4 * 3600 > pennant_volume_available_bytes))
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Unarchived WAL is filling the volume of {{ $labels.database }}. Repair the storage, or disable backups.
  - alert: PennantBackupOverdue
    # Assumes the default schedule, which is daily.
    expr: time() - max by (namespace, database) (pennant_backup_last_timestamp_seconds) > 36 * 3600
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The last backup of {{ $labels.database }} is older than 36 hours.
