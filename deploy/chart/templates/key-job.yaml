{{- if and (not .Values.kubeconfigSecret) (not (include "pennant.isOnline" .)) }}
{{- /* `helm template` cannot read keys back, so it renders none. This Job creates those that are missing. */}}
{{- $labels := include "pennant.labels" (list . "keys") }}
{{- $name := print .Release.Name "-keys" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}, {{ .Release.Name }}-storage, {{ .Release.Name }}-admin, {{ .Release.Name }}-controller]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod template is immutable, so other values give another Job. */}}
  name: {{ $name }}-{{ list .Values .Chart.Version | toJson | sha256sum | trunc 8 }}
  labels: {{- $labels | nindent 4 }}
spec:
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      {{- include "pennant.pod" (list . .Values.controller) | nindent 6 }}
      containers:
        - name: generate-keys
          {{- include "pennant.container" (list . .Values.image) | nindent 10 }}
          args:
            - chart-task
            - generate-keys
            - --namespace={{ .Release.Namespace }}
            - --release={{ .Release.Name }}
            - --etcd-members={{ .Values.apiServer.replicas }}
          resources: {{ toJson .Values.controller.resources }}
{{- end }}
