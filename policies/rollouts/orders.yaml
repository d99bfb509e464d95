# Changes to the database in databases/examples/postgresql.yaml go to one region first. See docs/rollouts.md.
apiVersion: pennant.dev/v1alpha1
kind: RolloutPolicy
metadata:
  name: orders
  namespace: default
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: orders}
  waves:
  - name: canary
    clusters:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [ap]}
    soak: 15s
  - name: fleet
  progressDeadline: 5m
