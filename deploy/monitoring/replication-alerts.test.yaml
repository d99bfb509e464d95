rule_files: [replication-alerts.yaml]
tests:
- name: lasting faults raise one alert each, and brief ones none
  interval: 1m
  input_series:
  - {series: 'pennant_replication_cluster_up{namespace="shop", policy="orders", cluster="eu", role="Primary"}', values: 0x20}
  - {series: 'pennant_replication_cluster_up{namespace="shop", policy="orders", cluster="us", role="Standby"}', values: 0x20}
  - {series: 'pennant_replication_cluster_up{namespace="shop", policy="orders", cluster="ap", role="Standby"}', values: 1x17 0x2}
  - {series: 'pennant_replication_lag_bytes{namespace="shop", policy="orders", cluster="ap"}', values: 20000000x20}
  - {series: 'pennant_replication_lag_bytes{namespace="shop", policy="orders", cluster="us"}', values: 1000x20}
  - {series: 'pennant_replication_failover_ready{namespace="shop", policy="orders"}', values: 0x20}
  promql_expr_test:
  - expr: count by (alertname, cluster) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="PennantPrimaryClusterDown"}', value: 1}
    - {labels: '{alertname="PennantStandbyClusterMissing", cluster="us"}', value: 1}
    - {labels: '{alertname="PennantStandbyClusterLagging", cluster="ap"}', value: 1}
    - {labels: '{alertname="PennantFailoverNotReady"}', value: 1}
