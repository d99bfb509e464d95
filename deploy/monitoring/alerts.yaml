# Prometheus alerting rules. Standbys report the same stored figures as the leader, hence max().
groups:
- name: pennant
  rules:
  - alert: PennantHasNoLeader
    expr: max(pennant_leader) < 1 or absent(pennant_leader)
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: No hub controller is the leader. Members keep running, but get no updates or drift correction.
  - alert: PennantMemberNotReady
    expr: max by (cluster) (pennant_member_ready) < 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The member {{ $labels.cluster }} is not ready. Run `pennant doctor`.
  - alert: PennantCopiesFailing
    expr: max by (state) (pennant_copies{state=~"Failed|Conflict|Contested"}) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Some member objects are in the state {{ $labels.state }}. Run `pennant status`.
  - alert: PennantTemplatesNotPlaced
    expr: max(pennant_unscheduled_templates) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Templates that a policy claims are not scheduled. Run `pennant explain` on one.
  - alert: PennantFallingBehind
    expr: max(pennant_queued_templates) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The hub's template queue has not been empty for ten minutes.
  - alert: PennantCannotWriteToHub
    expr: rate(pennant_hub_write_failures_total[5m]) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The hub's API server rejects writes of bindings or statuses. The hub's log has the cause.
  # Scrape with honor_labels, or the target's own namespace label replaces the template's.
  - alert: PennantRolloutRolledBack
    expr: max by (namespace) (pennant_stopped_rollouts{state="RolledBack"}) > 0
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: A rollout in {{ $labels.namespace }} was rolled back. Run `pennant rollout status -n {{ $labels.namespace }}`.
  - alert: PennantRolloutHalted
    expr: max by (namespace) (pennant_stopped_rollouts{state="Halted"}) > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: A rollout in {{ $labels.namespace }} failed, and some members still run the failed revision.
  - alert: PennantRolloutAwaitsApproval
    expr: max by (namespace) (pennant_stopped_rollouts{state="AwaitingApproval"}) > 0
    for: 30m
    labels: {severity: info}
    annotations:
      summary: A wave in {{ $labels.namespace }} has waited 30 minutes for `pennant rollout approve`.
  - alert: PennantCopiesUnhealthy
    expr: max by (namespace, cluster) (pennant_unhealthy_copies) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Objects of {{ $labels.namespace }} are unhealthy on {{ $labels.cluster }}. Run `pennant status -n {{ $labels.namespace }}`.
