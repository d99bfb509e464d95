# An etcd of three members.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata:
  name: locks
  namespace: default
spec:
  clusterDefinitionRef: etcd-raft
  clusterVersionRef: etcd-3.5
  terminationPolicy: DoNotTerminate
  affinity:
    topologyKeys: [kubernetes.io/hostname]
  componentSpecs:
  - name: etcd
    componentDefRef: etcd
    replicas: 3
    resources:
      requests: {cpu: 50m}
      limits: {memory: 512Mi}
    volumeClaimTemplates:
    - name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: locks
  namespace: default
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: locks}
  placement:
    clusterAffinity:
      fieldSelector:
        matchExpressions:
        - {key: region, operator: In, values: [ap]}
