apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: everywhere
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: storefront}
    - {apiVersion: apps/v1, kind: Deployment, name: checkout}
    - {apiVersion: v1, kind: Service, name: storefront}
    - {apiVersion: pennant.dev/v1alpha1, kind: Application, name: search}
  placement: {}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: eu-only
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: invoices}
    - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: orders}
  placement:
    clusterAffinity:
      labelSelector:
        matchLabels: {region: eu}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: by-capacity
  namespace: tour
spec:
  resourceSelectors:
    - {apiVersion: apps/v1, kind: Deployment, name: recommender}
  placement:
    replicaScheduling:
      replicaSchedulingType: Divided
      replicaDivisionPreference: Weighted
      weightPreference: {dynamicWeight: AvailableReplicas}
