# A Redis primary and two replicas: the fewest with which Sentinel can replace a primary.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata:
  name: sessions
  namespace: default
spec:
  clusterDefinitionRef: redis-sentinel
  clusterVersionRef: redis-8.0
  terminationPolicy: DoNotTerminate
  affinity:
    topologyKeys: [kubernetes.io/hostname]
  componentSpecs:
  - name: redis
    componentDefRef: redis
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
  name: sessions
  namespace: default
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: sessions}
  placement:
    clusterAffinity:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [us]}
