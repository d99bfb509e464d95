{{- if and (not .Values.kubeconfigSecret) .Values.gateway (include "pennant.isOnline" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-keys
  labels: {{- include "pennant.labels" (list . "api") | nindent 4 }}
  annotations:
    # It stays with the volume, so that a new install brings the same hub back.
    helm.sh/resource-policy: keep
data: {{ include "pennant.keys" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-storage
  labels: {{- include "pennant.labels" (list . "api") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data: {{ include "pennant.storageKeys" . }}
{{- range list "admin" "controller" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- include "pennant.labels" (list $ "api") | nindent 4 }}
data:
  {{- $kubeconfig := include "pennant.kubeconfig" (list $ .) }}
  kubeconfig: {{ b64enc $kubeconfig }}
  {{- if eq . "admin" }}
  # For the API server's own pod. A --master flag would also drop the name that the certificate is checked against.
  loopback: {{ regexReplaceAll "server: https://[^:]+" $kubeconfig "server: https://127.0.0.1" | b64enc }}
  {{- end }}
{{- end }}
{{- end }}
