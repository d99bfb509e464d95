# One PostgreSQL database in three regions. eu-1 takes the writes first, and the hub fails over if it is lost.
apiVersion: pennant.dev/v1alpha1
kind: ReplicationPolicy
metadata:
  name: orders
  namespace: default
spec:
  database: orders
  initialPrimary: eu-1
  mode: Synchronous
  expose: LoadBalancer
---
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
