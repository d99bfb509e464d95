# What the controller may do on the hub's API server. It needs no permissions in the cluster that hosts its pods.
apiVersion: v1
kind: Namespace
metadata:
  name: pennant-system
---
apiVersion: v1
kind: Namespace
metadata:
  name: karmada-cluster
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: pennant-hub
rules:
  # Any kind can be a template. The hub writes its status.
  - apiGroups: ["*"]
    resources: ["*"]
    verbs: [get, list, watch]
  - apiGroups: ["*"]
    resources: ["*/status"]
    verbs: [patch, update]
  - apiGroups: [work.karmada.io, pennant.dev]
    resources: ["*"]
    verbs: [create, patch, update, delete]
  # Members' taints, and databases' finalizers.
  - apiGroups: [cluster.karmada.io, apps.kubeblocks.io]
    resources: [clusters]
    verbs: [patch, update]
  # The gateway registers pull members, and checks its callers.
  - apiGroups: [cluster.karmada.io]
    resources: [clusters]
    verbs: [create, delete]
  - apiGroups: [authentication.k8s.io, authorization.k8s.io]
    resources: [tokenreviews, subjectaccessreviews]
    verbs: [create]
  # Autoscalers, and the expiry of WorkloadRebalancers.
  - apiGroups: ["*"]
    resources: ["*/scale"]
    verbs: [patch]
  - apiGroups: [autoscaling.karmada.io]
    resources: [federatedhpas]
    verbs: [patch]
  - apiGroups: [apps.karmada.io]
    resources: [workloadrebalancers]
    verbs: [delete]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [clusterprofiles]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # The hub installs its own API.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create, patch, update]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings, validatingwebhookconfigurations]
    verbs: [create, patch, update, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [pennant-view, pennant-edit]
    verbs: [create, patch, escalate]
  # It disables the templates that would act on this server.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    verbs: [create, patch]
  - apiGroups: [admissionregistration.k8s.io, apiregistration.k8s.io, flowcontrol.apiserver.k8s.io]
    resources: [mutatingwebhookconfigurations, apiservices, flowschemas]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: pennant-hub
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pennant-hub}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: pennant-hub}
---
# Its id, its Lease, generated Secrets and revisions.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pennant-hub
  namespace: pennant-system
rules:
  - apiGroups: ["", coordination.k8s.io]
    resources: [secrets, configmaps, leases]
    verbs: [create, patch, update, delete, deletecollection]
  # It lets every user read the gateway's address.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    resourceNames: [pennant-gateway-discovery]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pennant-hub
  namespace: pennant-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pennant-hub}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: pennant-hub}
---
# Renewed tokens, and those of members that change to pull mode.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pennant-hub
  namespace: karmada-cluster
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pennant-hub
  namespace: karmada-cluster
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pennant-hub}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: pennant-hub}
