{{- if and (not .Values.kubeconfigSecret) .Values.gateway }}
{{- $values := .Values.apiServer }}
{{- $labels := include "pennant.labels" (list . "api") }}
{{- $image := include "pennant.kubernetesImage" (list . 0 $values.image) }}
{{- $replicas := int $values.replicas }}
{{- $peers := list }}
{{- range until $replicas }}
{{- $pod := printf "%s-api-%d" $.Release.Name . }}
{{- $peers = append $peers (printf "%s=https://%s-etcd.%s.svc:2380" $pod $pod $.Release.Namespace) }}
# A pod's name for its peers and for snapshots. The StatefulSet's own Service is not headless, so it gives none.
apiVersion: v1
kind: Service
metadata:
  name: {{ $pod }}-etcd
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: {{ $pod }}}
  ports:
    - {name: peer, port: 2380}
    - {name: client, port: 2381}
---
{{- end }}
{{- if gt $replicas 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
---
{{- end }}
{{- if $values.auditLog }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-audit
  labels: {{- $labels | nindent 4 }}
data:
  policy.yaml: {{ .Files.Get "files/audit-policy.yaml" | toJson }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: https, port: 6443}
---
# Each API server uses the etcd member in its pod, over loopback. etcd's other ports require a client certificate.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- $labels | nindent 4 }}
  {{- if ne $image $values.image }}
  annotations:
    pennant.dev/target-image: {{ quote $values.image }}
  {{- end }}
spec:
  replicas: {{ $replicas }}
  serviceName: {{ .Release.Name }}-api
  # Otherwise a pod that never turns ready blocks the upgrade that would fix it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        pennant.dev/audit-policy: {{ .Files.Get "files/audit-policy.yaml" | sha256sum }}
        {{- if include "pennant.isOnline" . }}
        pennant.dev/keys: {{ include "pennant.keys" . | sha256sum }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "pennant.pod" (list . $values) | nindent 6 }}
      {{- if gt $replicas 1 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
            - weight: 100
              podAffinityTerm:
                topologyKey: {{ . }}
                labelSelector:
                  matchLabels: {{- $labels | nindent 20 }}
            {{- end }}
      {{- end }}
      containers:
        - name: kube-apiserver
          # The official binary has this file capability, and does not start without it.
          {{- include "pennant.container" (list . $image "NET_BIND_SERVICE") | nindent 10 }}
          command:
            - kube-apiserver
            - --etcd-servers=http://127.0.0.1:2379
            - --advertise-address=127.0.0.1
            - --endpoint-reconciler-type=none
            - --tls-cert-file=/keys/serving.crt
            - --tls-private-key-file=/keys/serving.key
            - --token-auth-file=/keys/users.csv
            - --authorization-mode=RBAC
            - --service-account-key-file=/keys/accounts.key
            - --service-account-signing-key-file=/keys/accounts.key
            - --service-account-issuer=https://kubernetes.default.svc
            - --service-cluster-ip-range=10.96.0.0/16,fd00:10:96::/112
            {{- /* The feature is beta in 1.34 and 1.35, and always enabled from 1.36. */}}
            {{- if not (regexMatch `:v?1\.(3[0-36-9]|[4-9][0-9])\.` $image) }}
            - --feature-gates=MutatingAdmissionPolicy=true
            - --runtime-config=admissionregistration.k8s.io/v1beta1=true
            {{- end }}
            - --disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition,LimitRanger,Priority,RuntimeClass,DefaultTolerationSeconds,DefaultStorageClass,DefaultIngressClass,PersistentVolumeClaimResize
            - --encryption-provider-config=/storage/encryption.json
            {{- if $values.auditLog }}
            - --audit-policy-file=/audit/policy.yaml
            - --audit-log-path=-
            {{- end }}
            - --allow-privileged
            - --profiling=false
            - --shutdown-watch-termination-grace-period=5s
          args: {{ toJson $values.extraArgs }}
          ports:
            - {name: https, containerPort: 6443}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 5
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: encryption, mountPath: /storage, readOnly: true}
            {{- if $values.auditLog }}
            - {name: audit, mountPath: /audit, readOnly: true}
            {{- end }}
        - name: etcd
          {{- include "pennant.container" (list . $values.etcdImage) | nindent 10 }}
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://127.0.0.1:2379,https://0.0.0.0:2381
            - --advertise-client-urls=http://127.0.0.1:2379
            - --cert-file=/tls/etcd.crt
            - --key-file=/tls/etcd.key
            - --trusted-ca-file=/tls/ca.crt
            - --client-cert-auth
            {{- if gt $replicas 1 }}
            - --name=$(POD_NAME)
            - --initial-cluster={{ join "," $peers }}
            - --initial-advertise-peer-urls=https://$(POD_NAME)-etcd.{{ .Release.Namespace }}.svc:2380
            - --listen-peer-urls=https://0.0.0.0:2380
            - --peer-cert-file=/tls/etcd.crt
            - --peer-key-file=/tls/etcd.key
            - --peer-trusted-ca-file=/tls/ca.crt
            - --peer-client-cert-auth
            {{- else }}
            - --listen-peer-urls=http://127.0.0.1:2380
            {{- end }}
          args: {{ toJson $values.etcdExtraArgs }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: etcd-tls, mountPath: /tls, readOnly: true}
        # It only finishes deletions, aggregates roles and counts quota usage, so that templates never run here.
        - name: kube-controller-manager
          {{- include "pennant.container" (list . (include "pennant.kubernetesImage" (list . 2 $values.controllerManagerImage))) | nindent 10 }}
          command:
            - kube-controller-manager
            - --kubeconfig=/admin/loopback
            - --controllers=namespace,garbagecollector,ttl-after-finished,clusterrole-aggregation,resourcequota
            - --leader-elect={{ gt $replicas 1 }}
            - --secure-port=0
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          volumeMounts:
            - {name: admin, mountPath: /admin, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: {{ .Release.Name }}-keys}
        - name: admin
          secret: {secretName: {{ .Release.Name }}-admin}
        - name: encryption
          secret:
            secretName: {{ .Release.Name }}-storage
            items:
              - {key: {{ $values.encryptSecrets | ternary "encrypted.json" "plaintext.json" }}, path: encryption.json}
              # The pod does not start if the data belongs to an etcd cluster of another size.
              - {key: members-{{ $replicas }}, path: members}
        {{- include "pennant.etcdTlsVolume" . | nindent 8 }}
        {{- if $values.auditLog }}
        - name: audit
          configMap: {name: {{ .Release.Name }}-audit}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $values.storage.size }}}
{{- end }}
