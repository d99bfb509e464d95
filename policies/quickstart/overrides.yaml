# Each region pulls from its own registry. With variables, one rule serves them all.
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: local-registry
  namespace: shop
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
  overrideRules:
    - variables: true
      overriders:
        imageOverrider:
          - component: Registry
            operator: replace
            value: ${cluster.labels.region}.registry.example
---
# Europe has more customers...
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: eu-capacity
  namespace: shop
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
      name: web
  overrideRules:
    - targetCluster:
        labelSelector:
          matchLabels:
            region: eu
      overriders:
        plaintext:
          - path: /spec/replicas
            operator: replace
            value: 5
---
# ...and they pay in euros.
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: eu-currency
  namespace: shop
spec:
  resourceSelectors:
    - apiVersion: v1
      kind: ConfigMap
      name: settings
  overrideRules:
    - targetCluster:
        labelSelector:
          matchLabels:
            region: eu
      overriders:
        plaintext:
          - path: /data/CURRENCY
            operator: replace
            value: EUR
