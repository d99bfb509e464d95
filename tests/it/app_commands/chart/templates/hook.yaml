{{- if .Values.hasHook }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-hook
  annotations: {helm.sh/hook: "pre-install,pre-upgrade"}
data:
  greeting: {{ .Values.greeting | quote }}
{{- end }}
