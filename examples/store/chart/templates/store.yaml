{{- $sessionKey := randAlphaNum 32 }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
stringData:
  SESSION_KEY: {{ $sessionKey | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}}
      annotations:
        checksum/secret: {{ sha256sum $sessionKey | quote }}
    spec:
      containers:
        - name: store
          image: {{ .Values.registry }}/store:{{ .Values.tag }}
          env:
            - {name: CURRENCY, value: {{ .Values.currency | quote }}}
          envFrom:
            - secretRef: {name: {{ .Release.Name }}}
