# An independent PostgreSQL in each of three regions, sized for that region.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata:
  name: orders
  namespace: default
spec:
  clusterDefinitionRef: postgresql-patroni
  clusterVersionRef: postgresql-17
  terminationPolicy: DoNotTerminate
  affinity:
    topologyKeys: [kubernetes.io/hostname]
  componentSpecs:
  - name: postgresql
    componentDefRef: postgresql
    replicas: 3
    resources:
      requests: {cpu: 50m}
      limits: {memory: 512Mi}
    volumeClaimTemplates:
    - name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: orders
  namespace: default
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: orders}
  placement:
    clusterAffinity:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [eu, us, ap]}
---
# These apply before rendering, so shared_buffers follows the memory limit.
apiVersion: policy.karmada.io/v1alpha1
kind: OverridePolicy
metadata:
  name: orders
  namespace: default
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: orders}
  overrideRules:
  - targetCluster:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [eu]}
    overriders:
      plaintext:
      - {operator: replace, path: /spec/componentSpecs/0/resources/limits/memory, value: 2Gi}
  - targetCluster:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [us]}
    overriders:
      plaintext:
      - {operator: replace, path: /spec/componentSpecs/0/resources/limits/memory, value: 1Gi}
