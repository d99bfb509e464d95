# From this folder: promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
- name: a healthy pair of hubs raises nothing, even through a takeover and a burst of work
  interval: 1m
  input_series:
  - {series: 'pennant_leader{instance="a"}', values: 1x10 0x20}
  - {series: 'pennant_leader{instance="b"}', values: 0x11 1x19}
  - {series: 'pennant_member_ready{instance="a", cluster="eu"}', values: 1x15 0 0 1x13}
  - {series: 'pennant_copies{instance="a", state="Applied", health="Healthy"}', values: 9x30}
  - {series: 'pennant_unscheduled_templates{instance="a"}', values: 0x30}
  - {series: 'pennant_queued_templates{instance="b"}', values: 0x14 500x5 0x10}
  - {series: 'pennant_hub_write_failures_total{instance="a"}', values: 0x15 3x15}
  promql_expr_test:
  - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}
- name: lasting trouble raises each alert once
  interval: 1m
  input_series:
  - {series: 'pennant_leader{instance="a"}', values: 0x30}
  - {series: 'pennant_member_ready{instance="a", cluster="eu"}', values: 0x30}
  - {series: 'pennant_member_ready{instance="b", cluster="eu"}', values: 0x30}
  - {series: 'pennant_member_ready{instance="a", cluster="us"}', values: 1x30}
  - {series: 'pennant_copies{instance="a", state="Failed", health="Unknown"}', values: 2x30}
  - {series: 'pennant_copies{instance="b", state="Failed", health="Unknown"}', values: 2x30}
  - {series: 'pennant_unscheduled_templates{instance="a"}', values: 1x30}
  - {series: 'pennant_queued_templates{instance="a"}', values: 7x30}
  - {series: 'pennant_hub_write_failures_total{instance="a"}', values: 0+1x30}
  promql_expr_test:
  - expr: count by (alertname, cluster, state) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="PennantHasNoLeader"}', value: 1}
    - {labels: '{alertname="PennantMemberNotReady", cluster="eu"}', value: 1}
    - {labels: '{alertname="PennantCopiesFailing", state="Failed"}', value: 1}
    - {labels: '{alertname="PennantTemplatesNotPlaced"}', value: 1}
    - {labels: '{alertname="PennantFallingBehind"}', value: 1}
    - {labels: '{alertname="PennantCannotWriteToHub"}', value: 1}
- name: no hub at all is no leader
  promql_expr_test:
  - expr: count by (alertname) (ALERTS{alertstate="firing"})
    eval_time: 5m
    exp_samples: [{labels: '{alertname="PennantHasNoLeader"}', value: 1}]
- name: a new hub that is busy for its first minutes is not falling behind
  interval: 1m
  input_series:
  - {series: 'pennant_leader{instance="a"}', values: 1x30}
  - {series: 'pennant_queued_templates{instance="a"}', values: 500x3 0x27}
  promql_expr_test:
  - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}
- name: stopped rollouts and unhealthy objects raise one alert per namespace, and brief ones none
  interval: 1m
  input_series:
  - {series: 'pennant_leader{instance="a"}', values: 1x40}
  - {series: 'pennant_stopped_rollouts{instance="a", namespace="shop", state="RolledBack"}', values: 1x40}
  - {series: 'pennant_stopped_rollouts{instance="b", namespace="shop", state="RolledBack"}', values: 1x40}
  - {series: 'pennant_stopped_rollouts{instance="a", namespace="blog", state="Halted"}', values: 2x40}
  - {series: 'pennant_stopped_rollouts{instance="a", namespace="bank", state="AwaitingApproval"}', values: 1x40}
  - {series: 'pennant_stopped_rollouts{instance="a", namespace="shop", state="AwaitingApproval"}', values: _x30 1x10}
  - {series: 'pennant_unhealthy_copies{instance="a", namespace="shop", cluster="eu"}', values: 3x40}
  - {series: 'pennant_unhealthy_copies{instance="a", namespace="shop", cluster="us"}', values: _x35 1x5}
  promql_expr_test:
  - expr: count by (alertname, namespace, cluster) (ALERTS{alertstate="firing"})
    eval_time: 40m
    exp_samples:
    - {labels: '{alertname="PennantRolloutRolledBack", namespace="shop"}', value: 1}
    - {labels: '{alertname="PennantRolloutHalted", namespace="blog"}', value: 1}
    - {labels: '{alertname="PennantRolloutAwaitsApproval", namespace="bank"}', value: 1}
    - {labels: '{alertname="PennantCopiesUnhealthy", namespace="shop", cluster="eu"}', value: 1}
