# A shop with something on every page of `pennant ui`.
apiVersion: v1
kind: Namespace
metadata:
  name: tour
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: storefront
  namespace: tour
spec:
  replicas: 2
  selector:
    matchLabels: {app: storefront}
  template:
    metadata:
      labels: {app: storefront}
    spec:
      containers:
        - name: storefront
          image: registry.example/tour/storefront:4.2.0
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          env:
            - {name: CURRENCY, value: USD}
---
apiVersion: v1
kind: Service
metadata:
  name: storefront
  namespace: tour
spec:
  selector: {app: storefront}
  ports:
    - {port: 80, targetPort: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: checkout
  namespace: tour
spec:
  replicas: 1
  selector:
    matchLabels: {app: checkout}
  template:
    metadata:
      labels: {app: checkout}
    spec:
      containers:
        - name: checkout
          image: registry.example/tour/checkout:1.9.3
          resources:
            requests: {cpu: 250m, memory: 256Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: recommender
  namespace: tour
spec:
  replicas: 4
  selector:
    matchLabels: {app: recommender}
  template:
    metadata:
      labels: {app: recommender}
    spec:
      containers:
        - name: recommender
          image: registry.example/tour/recommender:0.7.1
          resources:
            requests: {cpu: "4", memory: 16Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: invoices
  namespace: tour
spec:
  replicas: 1
  selector:
    matchLabels: {app: invoices}
  template:
    metadata:
      labels: {app: invoices}
    spec:
      containers:
        - name: invoices
          image: registry.example/tour/invoices:2.0.0
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: pennant.dev/v1alpha1
kind: Application
metadata:
  name: search
  namespace: tour
spec:
  source:
    bundle: {path: chart}
  values: {replicas: 1}
---
# Needs the definitions in ../databases. A local fleet runs no containers, so it stays Creating there.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata:
  name: orders
  namespace: tour
spec:
  clusterDefinitionRef: postgresql-patroni
  clusterVersionRef: postgresql-17
  terminationPolicy: WipeOut
  componentSpecs:
    - name: postgresql
      componentDefRef: postgresql
      replicas: 2
      resources:
        requests: {cpu: 50m}
        limits: {memory: 512Mi}
      volumeClaimTemplates:
        - name: data
          spec:
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 1Gi}
