# A Valkey primary and two replicas: the fewest with which Sentinel can replace a primary.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata:
  name: carts
  namespace: default
spec:
  clusterDefinitionRef: valkey-sentinel
  clusterVersionRef: valkey-8.1
  terminationPolicy: DoNotTerminate
  affinity:
    topologyKeys: [kubernetes.io/hostname]
  componentSpecs:
  - name: valkey
    componentDefRef: valkey
    replicas: 3
    resources:
      requests: {cpu: 50m}
      limits: {memory: 256Mi}
    volumeClaimTemplates:
    - name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: carts
  namespace: default
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: carts}
  placement:
    clusterAffinity:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [us]}
