# From this directory: promtool test rules database-alerts.test.yaml
rule_files: [database-alerts.yaml]
tests:
- name: a short outage of the storage raises no alert
  interval: 1m
  input_series:
  - {series: 'pennant_backup_failing{namespace="shop", database="orders"}', values: 0x10 1x2 0x17}
  - {series: 'pennant_backup_pending_wal_bytes{namespace="shop", database="orders"}', values: 0x10 1e8+1e8x2 0x17}
  - {series: 'pennant_volume_available_bytes{namespace="shop", database="orders"}', values: 5e9x30}
  - {series: 'pennant_backup_last_timestamp_seconds{namespace="shop", database="orders"}', values: 0x30}
  promql_expr_test:
  - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}
- name: a failing archive raises its alerts while the volume has most of its space
  interval: 1m
  input_series:
  - {series: 'pennant_backup_failing{namespace="shop", database="orders"}', values: 1x30}
  - {series: 'pennant_backup_pending_wal_bytes{namespace="shop", database="orders"}', values: 5e7+5e7x30}
  - {series: 'pennant_volume_available_bytes{namespace="shop", database="orders"}', values: 5e9-5e7x30}
  - {series: 'pennant_backup_last_timestamp_seconds{namespace="shop", database="orders"}', values: -2e5x30}
  promql_expr_test:
  - expr: 'count by (alertname) (ALERTS{alertstate="firing"})'
    eval_time: 15m
    exp_samples:
    - {labels: '{alertname="PennantBackupFailing"}', value: 1}
    - {labels: '{alertname="PennantArchiveFillingVolume"}', value: 1}
    - {labels: '{alertname="PennantBackupOverdue"}', value: 1}
