{{- $password := randAlphaNum 20 }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
stringData:
  password: {{ $password | quote }}
  url: postgres://web:{{ $password }}@{{ .Values.host }}/web
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  greeting: {{ .Values.greeting | quote }}
  chartVersion: {{ .Chart.Version | quote }}
  kubeVersion: {{ .Capabilities.KubeVersion.Version | quote }}
  hasWidgets: {{ .Capabilities.APIVersions.Has "example.com/v1/Widget" | quote }}
  {{- with .Values.removable }}
  removable: {{ . | quote }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        checksum/secret: {{ print $password .Values.host | sha256sum | quote }}
    spec:
      containers:
        - name: web
          image: registry.example/web:{{ .Chart.AppVersion }}
          env:
            - {name: TOKEN, value: {{ print "token-" (upper .Values.token) | quote }}}
{{- if eq .Values.greeting "fail" }}
{{- fail (print "rejected token " (upper .Values.token)) }}
{{- end }}
