# Every workload pulls from its region's mirror, init containers and CronJobs included.
# Set the hosts and the regions to yours. A cluster in any other region pulls from where the template says.
#
# Only the registry changes: `ghcr.io/org/app:1` becomes `MIRROR/org/app:1`, and `nginx` becomes `MIRROR/nginx`.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterOverridePolicy
metadata:
  name: registry-mirror
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
    - apiVersion: apps/v1
      kind: StatefulSet
    - apiVersion: apps/v1
      kind: DaemonSet
    - apiVersion: batch/v1
      kind: Job
    - apiVersion: batch/v1
      kind: CronJob
  overrideRules:
    - targetCluster:
        fieldSelector:
          matchExpressions:
            - key: region
              operator: In
              values: [eu, us]
      variables: true
      overriders:
        imageOverrider:
          - component: Registry
            operator: replace
            value: mirror.${cluster.region}.example.com
