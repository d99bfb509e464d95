# Members for offline previews. `pennant get members -o yaml` prints those of a hub.
apiVersion: cluster.karmada.io/v1alpha1
kind: Cluster
metadata:
  name: eu-1
spec:
  region: eu
---
apiVersion: cluster.karmada.io/v1alpha1
kind: Cluster
metadata:
  name: us-1
spec:
  region: us
---
apiVersion: cluster.karmada.io/v1alpha1
kind: Cluster
metadata:
  name: ap-1
spec:
  region: ap
