# Where the application goes: to every member that has a region label.
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: all-regions
  namespace: shop
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
      name: web
    - apiVersion: v1
      kind: Service
      name: web
    - apiVersion: v1
      kind: ConfigMap
      name: settings
  placement:
    clusterAffinity:
      labelSelector:
        matchExpressions:
          - key: region
            operator: Exists
