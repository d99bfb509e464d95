# The first rule that matches applies. The level Metadata records no request or response body, and so no Secret value.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: None
    users: [system:apiserver]
  - level: Metadata
    resources: [{group: "", resources: [secrets]}]
  # Bindings and statuses, which follow from the changes that are recorded.
  - level: None
    users: [pennant-hub]
  - level: None
    verbs: [get, list, watch]
  - level: None
    namespaces: [kube-system]
    resources: [{group: coordination.k8s.io, resources: [leases]}]
  - level: Metadata
