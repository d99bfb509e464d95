{{/* Takes (list $ COMPONENT). */}}
{{- define "pennant.labels" -}}
app.kubernetes.io/name: pennant
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pennant.apiHost" -}}
{{ .Release.Name }}-api.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Non-empty if the chart can read the host cluster, which it cannot under `helm template`. */}}
{{- define "pennant.isOnline" -}}
{{- if not (hasKey . "pennantIsOnline") }}
  {{- $_ := set . "pennantIsOnline" (lookup "v1" "Secret" .Release.Namespace "" | empty | not) }}
{{- end }}
{{- if .pennantIsOnline }}true{{ end }}
{{- end }}

{{/*
Takes (list $ CONTAINER_INDEX IMAGE). Kubernetes supports upgrades by one minor version, so a default image that is further from the running one
is replaced by the next minor version's.
*/}}
{{- define "pennant.kubernetesImage" -}}
{{- $image := last . }}
{{- $live := lookup "apps/v1" "StatefulSet" (first .).Release.Namespace (print (first .).Release.Name "-api") }}
{{- if and $live (regexMatch `^registry\.k8s\.io/[a-z-]+:v1\.37\.4$` $image) }}
  {{- $running := regexFind `:v1\.[0-9]+` (index $live.spec.template.spec.containers (index . 1)).image }}
  {{- with get (dict ":v1.34" ":v1.35.12" ":v1.35" ":v1.36.8") $running }}
    {{- $image = replace ":v1.37.4" . $image }}
  {{- end }}
{{- end }}
{{- $image }}
{{- end }}

{{/* What all pods share. Takes (list $ VALUES). */}}
{{- define "pennant.pod" -}}
{{- $userId := (first .).Values.userId }}
{{- if eq (toString $userId) "auto" }}
  {{- $userId = (first .).Capabilities.APIVersions.Has "security.openshift.io/v1" | ternary "assigned" 65532 }}
{{- end -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
securityContext:
  runAsNonRoot: true
  {{- if ne (toString $userId) "assigned" }}
  runAsUser: {{ int64 $userId }}
  runAsGroup: {{ int64 $userId }}
  fsGroup: {{ int64 $userId }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list $ IMAGE CAPABILITY...). */}}
{{- define "pennant.container" -}}
image: {{ index . 1 | required "set `image` (with `pennant init`, --image) to one built from deploy/Dockerfile" | quote }}
imagePullPolicy: {{ (first .).Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: {{ rest . | rest | toJson }}}
{{- end }}

{{/*
The keys and tokens, in base64 and as JSON. They are made once: read back on an upgrade, and kept between templates.
Under `helm template`, a Job makes the same Secrets instead (src/cli/fleet/chart_task/keys.rs).
The authority's key is thrown away, since clients check the name in `pennant.apiHost` whatever address they dial.
*/}}
{{- define "pennant.keys" -}}
{{- if not (hasKey . "pennantKeys") }}
  {{- $keys := (lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-keys")).data }}
  {{- if not $keys }}
    {{- $host := include "pennant.apiHost" . }}
    {{- $authority := genCA "pennant hub authority" 3650 }}
    {{- $serving := genSignedCert "pennant hub" nil (list $host) 3650 $authority }}
    {{- $admin := randAlphaNum 48 }}
    {{- $controller := randAlphaNum 48 }}
    {{- $keys = dict
      "ca.crt" (b64enc $authority.Cert)
      "serving.crt" (b64enc $serving.Cert)
      "serving.key" (b64enc $serving.Key)
      "accounts.key" (genPrivateKey "ecdsa" | b64enc)
      "admin.token" (b64enc $admin)
      "controller.token" (b64enc $controller)
      "users.csv" (printf "%s,admin,admin,system:masters\n%s,pennant-hub,pennant-hub\n" $admin $controller | b64enc)
    }}
  {{- end }}
  {{- $_ := set . "pennantKeys" $keys }}
{{- end }}
{{- toJson .pennantKeys }}
{{- end }}

{{/*
The keys of etcd and of the Secrets in it, likewise. They are apart from `pennant.keys`, which can be replaced without losing data.
The key members-N records the size of the etcd cluster: members that were added to it would start an empty one.
*/}}
{{- define "pennant.storageKeys" -}}
{{- $namespace := .Release.Namespace }}
{{- $name := .Release.Name }}
{{- $keys := (lookup "v1" "Secret" $namespace (print $name "-storage")).data }}
{{- $replicas := int .Values.apiServer.replicas }}
{{- if not $keys }}
  {{- $hasData := or (lookup "v1" "Secret" $namespace (print $name "-keys")) (lookup "v1" "PersistentVolumeClaim" $namespace (printf "data-%s-api-0" $name)) }}
  {{- $hosts := list }}
  {{- range until 3 }}
    {{- $hosts = append $hosts (printf "%s-api-%d-etcd.%s.svc" $name . $namespace) }}
  {{- end }}
  {{- $authority := genCA "pennant etcd authority" 3650 }}
  {{- $certificate := genSignedCert "pennant etcd" nil $hosts 3650 $authority }}
  {{- $secretbox := dict "secretbox" (dict "keys" (list (dict "name" "key1" "secret" (randBytes 32)))) }}
  {{- $identity := dict "identity" dict }}
  {{- $keys = dict
    "ca.crt" (b64enc $authority.Cert)
    "etcd.crt" (b64enc $certificate.Cert)
    "etcd.key" (b64enc $certificate.Key)
    (printf "members-%d" (empty $hasData | ternary $replicas 1)) (b64enc "true")
  }}
  {{- range $file, $providers := dict "encrypted.json" (list $secretbox $identity) "plaintext.json" (list $identity $secretbox) }}
    {{- $resources := list (dict "resources" (list "secrets") "providers" $providers) }}
    {{- $_ := dict "apiVersion" "apiserver.config.k8s.io/v1" "kind" "EncryptionConfiguration" "resources" $resources | toJson | b64enc | set $keys $file }}
  {{- end }}
{{- end }}
{{- if not (hasKey $keys (printf "members-%d" $replicas)) }}
  {{- fail (printf "apiServer.replicas cannot change to %d: it is fixed at the first install" $replicas) }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{- define "pennant.etcdTlsVolume" -}}
- name: etcd-tls
  secret:
    secretName: {{ .Release.Name }}-storage
    items: [{key: ca.crt, path: ca.crt}, {key: etcd.crt, path: etcd.crt}, {key: etcd.key, path: etcd.key}]
{{- end }}

{{/* Takes (list $ USER). */}}
{{- define "pennant.kubeconfig" -}}
{{- $keys := include "pennant.keys" (first .) | fromJson }}
{{- $host := include "pennant.apiHost" (first .) -}}
apiVersion: v1
kind: Config
current-context: hub
clusters:
  - name: hub
    cluster:
      server: https://{{ $host }}:6443
      tls-server-name: {{ $host }}
      certificate-authority-data: {{ index $keys "ca.crt" }}
users:
  - name: hub
    user: {token: {{ print (last .) ".token" | get $keys | b64dec | quote }}}
contexts:
  - name: hub
    context: {cluster: hub, user: hub}
{{ end }}
