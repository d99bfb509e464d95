# An object labelled `residency: eu` never leaves Europe, whatever its propagation policy says, and not as a dependency
# either. A cluster with no region counts as outside. Selectors have no wildcards, so list each kind that holds data.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterOverridePolicy
metadata:
  name: eu-residency
spec:
  resourceSelectors:
    - apiVersion: v1
      kind: Secret
      labelSelector: &resident
        matchLabels:
          residency: eu
    - apiVersion: v1
      kind: ConfigMap
      labelSelector: *resident
    - apiVersion: apps/v1
      kind: StatefulSet
      labelSelector: *resident
  overrideRules:
    - targetCluster:
        fieldSelector:
          matchExpressions:
            - key: region
              operator: NotIn
              values: [eu]
      omit: true
