# Required: an image built from deploy/Dockerfile.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# The user and group id of every pod. `assigned` leaves them to the platform; `auto` is that on OpenShift, and else 65532.
userId: auto

controller:
  # One is the leader, and the others are standbys.
  replicas: 2
  # More flags for `pennant hub`.
  extraArgs: []
  # The URLs of the Helm repositories that a tenant's Application may use.
  allowedChartRepositories: []
  # Serves the admission webhook. The hub's API server must be able to reach this release's Service.
  webhook: false
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []

# Serves pull members, and members' APIs to the hub's users.
gateway:
  enabled: true
  # The URL at which agents and users reach the Service RELEASE-gateway. Empty for its name inside the host cluster.
  url: ""
  service:
    type: ClusterIP
    annotations: {}

# A Secret whose key `kubeconfig` reaches an API server of yours. With it, nothing under `apiServer` is installed.
kubeconfigSecret: ""

apiServer:
  # 1, or 3 to survive the loss of a pod. Each pod has an API server and an etcd member. It is fixed at the first install.
  replicas: 1
  # Set both to the same version.
  image: registry.k8s.io/kube-apiserver:v1.37.4
  controllerManagerImage: registry.k8s.io/kube-controller-manager:v1.37.4
  etcdImage: registry.k8s.io/etcd:3.6.16-0
  # More flags for kube-apiserver, such as those for OIDC.
  extraArgs: []
  etcdExtraArgs: []
  # Encrypts the Secrets in etcd, including those that are already there, with the key in the Secret RELEASE-storage.
  encryptSecrets: true
  # Writes who changed an object, or read a Secret, to the standard output of kube-apiserver.
  auditLog: true
  # Snapshots of etcd, on the PVC RELEASE-snapshots.
  snapshots:
    enabled: true
    schedule: "17 */6 * * *"
    keep: 8
    size: 8Gi
  service:
    type: ClusterIP
    annotations: {}
  storage:
    size: 8Gi
    # Empty for the default class.
    className: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
