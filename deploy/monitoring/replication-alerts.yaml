# Alerts on the hub's metrics of ReplicationPolicies. Scrape with honor_labels, so that `namespace` is the policy's.
groups:
- name: pennant-replication
  rules:
  - alert: PennantPrimaryClusterDown
    expr: max by (namespace, policy) (pennant_replication_cluster_up{role="Primary"}) == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: The hub finds no writable primary for {{ $labels.namespace }}/{{ $labels.policy }}. Run `pennant db status`.
  - alert: PennantStandbyClusterMissing
    expr: max by (namespace, policy, cluster) (pennant_replication_cluster_up{role="Standby"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The standby of {{ $labels.namespace }}/{{ $labels.policy }} on {{ $labels.cluster }} does not stream.
  - alert: PennantStandbyClusterLagging
    expr: max by (namespace, policy, cluster) (pennant_replication_lag_bytes) > 16 * 1024 * 1024
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.cluster }} is too far behind for a switchover of {{ $labels.namespace }}/{{ $labels.policy }}."
  - alert: PennantFailoverNotReady
    expr: max by (namespace, policy) (pennant_replication_failover_ready) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The hub would not fail over {{ $labels.namespace }}/{{ $labels.policy }} by itself. See its condition FailoverReady.
