{{- $values := .Values.controller }}
{{- $labels := include "pennant.labels" (list . "controller") }}
{{- $ownServer := not .Values.kubeconfigSecret }}
{{- $gateway := .Values.gateway | required "the values are those of an earlier chart: upgrade with --reset-then-reuse-values instead of --reuse-values" }}
{{- if $ownServer }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-rbac
  labels: {{- include "pennant.labels" (list . "api") | nindent 4 }}
data:
  rbac.yaml: {{ .Files.Get "files/rbac.yaml" | toJson }}
---
{{- end }}
{{- if $gateway.enabled }}
# A standby passes connections to the leader.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: gateway, port: 8443}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: 8080}
    {{- if $values.webhook }}
    - {name: webhook, port: 9443}
    {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      {{- if $ownServer }}
      annotations:
        {{- if include "pennant.isOnline" . }}
        pennant.dev/keys: {{ include "pennant.keys" . | sha256sum }}
        {{- end }}
        pennant.dev/rbac: {{ .Files.Get "files/rbac.yaml" | sha256sum }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "pennant.pod" (list . $values) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      {{- if $ownServer }}
      # Only this step has the administrator's token. It fails, and so waits, until the API server is up.
      initContainers:
        - name: grant-rights
          {{- include "pennant.container" (list . .Values.image) | nindent 10 }}
          args: [apply, --kubeconfig=/admin/kubeconfig, --filename=/rbac/rbac.yaml]
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: admin, mountPath: /admin, readOnly: true}
            - {name: rbac, mountPath: /rbac, readOnly: true}
      {{- end }}
      containers:
        - name: pennant
          {{- include "pennant.container" (list . .Values.image) | nindent 10 }}
          args:
            - hub
            - --kubeconfig=/hub/kubeconfig
            - --metrics-bind-address=0.0.0.0:8080
            {{- if $values.webhook }}
            - --webhook-listen=0.0.0.0:9443
            - --webhook-url=https://{{ .Release.Name }}-controller.{{ .Release.Namespace }}.svc:9443
            {{- end }}
            {{- if $gateway.enabled }}
            - --gateway-listen=0.0.0.0:8443
            - {{ $gateway.url | default (printf "https://%s-gateway.%s.svc:8443" .Release.Name .Release.Namespace) | print "--gateway-url=" | quote }}
            - {{ print "--agent-image=" .Values.image | quote }}
            - --gateway-peer-address=$(POD_IP):8443
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with $values.allowedChartRepositories }}
            - {name: PENNANT_ALLOWED_CHART_REPOSITORIES, value: {{ join "," . | quote }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {port: metrics, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: hub, mountPath: /hub, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: hub
          secret:
            secretName: {{ .Values.kubeconfigSecret | default (print .Release.Name "-controller") | quote }}
        {{- if $ownServer }}
        - name: admin
          secret: {secretName: {{ .Release.Name }}-admin}
        - name: rbac
          configMap: {name: {{ .Release.Name }}-rbac}
        {{- end }}
