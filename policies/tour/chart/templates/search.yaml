apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
stringData:
  API_KEY: {{ randAlphaNum 32 | quote }}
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
    spec:
      containers:
        - name: search
          image: registry.example/tour/search:{{ .Chart.AppVersion }}
          env:
            - {name: LANGUAGE, value: {{ .Values.language | quote }}}
          envFrom:
            - secretRef: {name: {{ .Release.Name }}}
