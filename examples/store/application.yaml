apiVersion: v1
kind: Namespace
metadata:
  name: store
---
apiVersion: pennant.dev/v1alpha1
kind: Application
metadata:
  name: store
  namespace: store
spec:
  source:
    bundle: {path: chart}
  values:
    replicas: 2
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: store
  namespace: store
spec:
  resourceSelectors:
    - {apiVersion: pennant.dev/v1alpha1, kind: Application, name: store}
  placement: {}
---
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: by-region
  namespace: store
spec:
  resourceSelectors:
    - {apiVersion: pennant.dev/v1alpha1, kind: Application, name: store}
  overrideRules:
    - variables: true
      overriders:
        merge: {spec: {values: {registry: "${cluster.region}.registry.example"}}}
    - targetCluster:
        fieldSelector:
          matchExpressions:
            - {key: region, operator: In, values: [eu]}
      overriders:
        merge: {spec: {values: {currency: EUR, replicas: 5}}}
