# Deployments and StatefulSets labelled `settings: regional` learn where they run.
# Every cluster that gets one needs a `spec.region`.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterOverridePolicy
metadata:
  name: regional-environment
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
      labelSelector: &regional
        matchLabels:
          settings: regional
    - apiVersion: apps/v1
      kind: StatefulSet
      labelSelector: *regional
  overrideRules:
    - variables: true
      overriders:
        envOverrider:
          - operator: add
            value:
              - name: CLUSTER
                value: ${cluster.name}
              - name: REGION
                value: ${cluster.region}
---
# In ConfigMaps with that label, Europe gets its own values inside the file settings.yaml.
apiVersion: policy.karmada.io/v1alpha1
kind: ClusterOverridePolicy
metadata:
  name: regional-files
spec:
  resourceSelectors:
    - apiVersion: v1
      kind: ConfigMap
      labelSelector:
        matchLabels:
          settings: regional
  overrideRules:
    - targetCluster:
        fieldSelector:
          matchExpressions:
            - key: region
              operator: In
              values: [eu]
      overriders:
        fieldOverrider:
          - fieldPath: /data/settings.yaml
            yaml:
              - subPath: /locale/currency
                operator: add
                value: EUR
              - subPath: /locale/timeZone
                operator: add
                value: Europe/Berlin
