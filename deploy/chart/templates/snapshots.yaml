{{- define "pennant.encryptContainer" -}}
- name: encrypt
  {{- include "pennant.container" (list . .Values.image) | nindent 2 }}
  args:
    - chart-task
    - encrypt-secrets
    - --kubeconfig=/admin/kubeconfig
    - --etcd-tls-directory=/tls
    {{- range until (int .Values.apiServer.replicas) }}
    - --etcd-url=https://{{ $.Release.Name }}-api-{{ . }}-etcd.{{ $.Release.Namespace }}.svc:2381
    {{- end }}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  volumeMounts:
    - {name: admin, mountPath: /admin, readOnly: true}
    - {name: etcd-tls, mountPath: /tls, readOnly: true}
{{- end }}

{{/* Takes (list $ ENCRYPTS SAVES). The Secrets are encrypted first, so that the snapshot has none in plain text. */}}
{{- define "pennant.storageJob" -}}
{{- $encrypts := index . 1 }}
{{- $saves := last . }}
{{- with first . }}
{{- $values := .Values.apiServer -}}
backoffLimit: 10
activeDeadlineSeconds: 1800
template:
  metadata:
    labels: {{- include "pennant.labels" (list . "snapshots") | nindent 6 }}
  spec:
    automountServiceAccountToken: false
    restartPolicy: OnFailure
    {{- include "pennant.pod" (list . $values) | nindent 4 }}
    {{- if not $saves }}
    containers: {{- include "pennant.encryptContainer" . | nindent 6 }}
    {{- else }}
    initContainers:
      {{- if $encrypts }}
      {{- include "pennant.encryptContainer" . | nindent 6 }}
      {{- end }}
      - name: save
        {{- include "pennant.container" (list . $values.etcdImage) | nindent 8 }}
        command:
          - etcdctl
          - --endpoints=https://{{ .Release.Name }}-api-0-etcd.{{ .Release.Namespace }}.svc:2381
          - --cacert=/tls/ca.crt
          - --cert=/tls/etcd.crt
          - --key=/tls/etcd.key
          - --command-timeout=20m
          - snapshot
          - save
          - /snapshots/new-$(POD_NAME).db
        env:
          - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        resources:
          requests: {cpu: 50m, memory: 64Mi}
        volumeMounts:
          - {name: snapshots, mountPath: /snapshots}
          - {name: etcd-tls, mountPath: /tls, readOnly: true}
    containers:
      - name: rotate
        {{- include "pennant.container" (list . .Values.image) | nindent 8 }}
        args: [chart-task, rotate-snapshots, /snapshots/new-$(POD_NAME).db, --keep={{ int64 $values.snapshots.keep }}]
        env:
          - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        resources:
          requests: {cpu: 50m, memory: 64Mi}
        volumeMounts:
          - {name: snapshots, mountPath: /snapshots}
    {{- end }}
    volumes:
      {{- if $saves }}
      - name: snapshots
        persistentVolumeClaim: {claimName: {{ .Release.Name }}-snapshots}
      {{- end }}
      {{- if $encrypts }}
      - name: admin
        secret: {secretName: {{ .Release.Name }}-admin}
      {{- end }}
      {{- include "pennant.etcdTlsVolume" . | nindent 6 }}
{{- end }}
{{- end }}

{{- $labels := include "pennant.labels" (list . "snapshots") }}
{{- $saves := and (not .Values.kubeconfigSecret) (.Values.apiServer.snapshots).enabled }}
{{- $encrypts := and (not .Values.kubeconfigSecret) .Values.apiServer.encryptSecrets }}
{{- if $saves }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-snapshots
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.apiServer.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.apiServer.snapshots.size }}}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .Release.Name }}-snapshots
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: {{ quote .Values.apiServer.snapshots.schedule }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec: {{- include "pennant.storageJob" (list . false true) | nindent 6 }}
{{- end }}
{{- if or $saves $encrypts }}
{{- $job := include "pennant.storageJob" (list . $encrypts $saves) }}
---
# Runs after each change of image. helm waits until the PVC is bound, which most storage classes delay until a pod uses it.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-snapshot-{{ sha256sum $job | trunc 8 }}
  labels: {{- $labels | nindent 4 }}
spec: {{- $job | nindent 2 }}
{{- end }}
