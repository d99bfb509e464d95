apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: regional
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: storefront}
  overrideRules:
    - variables: true
      overriders:
        imageOverrider:
          - {component: Registry, operator: replace, value: "${cluster.region}.registry.example"}
    - targetCluster:
        labelSelector:
          matchLabels: {region: eu}
      overriders:
        plaintext:
          - {path: /spec/replicas, operator: replace, value: 3}
        envOverrider:
          - containerName: storefront
            operator: replace
            value: [{name: CURRENCY, value: EUR}]
    # No member has this region, which is a lint finding.
    - targetCluster:
        labelSelector:
          matchLabels: {region: sa}
      overriders:
        plaintext:
          - {path: /spec/replicas, operator: replace, value: 1}
---
# A version skew, whose pods never become ready on a simulated node.
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: experiment
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: recommender}
  overrideRules:
    - targetCluster:
        labelSelector:
          matchLabels: {region: us}
      overriders:
        merge:
          spec:
            template:
              metadata:
                annotations: {pennant.dev/simulate-ready: "false"}
        imageOverrider:
          - {component: Tag, operator: replace, value: 0.8.0-rc1}
---
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: search-language
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: pennant.dev/v1alpha1, kind: Application, name: search}
  overrideRules:
    - targetCluster:
        labelSelector:
          matchLabels: {region: eu}
      overriders:
        merge: {spec: {values: {language: de}}}
