# A Deployment labelled `sizing: by-tier` takes its size from the cluster's label `tier`.
# The resources go to the container named `app`, at any index. A cluster with no tier gets the template's size.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterOverridePolicy
metadata:
  name: sizes-by-tier
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
      labelSelector:
        matchLabels:
          sizing: by-tier
  overrideRules:
    - targetCluster:
        labelSelector:
          matchLabels:
            tier: small
      overriders:
        merge:
          spec:
            replicas: 1
            template:
              spec:
                containers:
                  - name: app
                    resources:
                      requests: {cpu: 100m, memory: 128Mi}
                      limits: {memory: 256Mi}
    - targetCluster:
        labelSelector:
          matchLabels:
            tier: large
      overriders:
        merge:
          spec:
            replicas: 6
            template:
              spec:
                containers:
                  - name: app
                    resources:
                      requests: {cpu: "1", memory: 1Gi}
                      limits: {memory: 2Gi}
