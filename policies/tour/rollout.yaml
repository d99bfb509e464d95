# The first revision stops before its second wave, until you approve it.
apiVersion: pennant.dev/v1alpha1
kind: RolloutPolicy
metadata:
  name: staged
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: checkout}
  waves:
    - name: canary
      clusters:
        labelSelector:
          matchLabels: {region: eu}
    - name: americas
      clusters:
        labelSelector:
          matchLabels: {region: us}
      approval: true
      soak: 1m
    - name: rest
