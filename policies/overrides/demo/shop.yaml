apiVersion: v1
kind: Namespace
metadata:
  name: shop
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: shop
  labels:
    settings: regional
    sizing: by-tier
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      initContainers:
        - name: setup
          image: docker.io/library/busybox:1.37
      containers:
        - name: proxy
          image: docker.io/envoyproxy/envoy:v1.33.0
        - name: app
          image: docker.io/library/nginx:1.27
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  namespace: shop
  labels:
    settings: regional
data:
  settings.yaml: |
    locale:
      currency: USD
    pageSize: 20
---
apiVersion: v1
kind: Secret
metadata:
  name: customer-records
  namespace: shop
  labels:
    residency: eu
stringData:
  key: not-a-real-key
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: everywhere
  namespace: shop
spec:
  resourceSelectors:
    - apiVersion: apps/v1
      kind: Deployment
    - apiVersion: v1
      kind: ConfigMap
    - apiVersion: v1
      kind: Secret
  placement: {}
