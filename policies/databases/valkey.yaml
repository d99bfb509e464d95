# Valkey, with a Sentinel beside each server to replace a primary that fails. Requires sentinel.yaml. See docs/database-engines.md.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata:
  name: valkey-sentinel
spec:
  type: valkey
  connectionCredential:
    username: default
    password: $(RANDOM_PASSWD)
    host: $(SVC_FQDN)
    port: $(SVC_PORT_valkey)
  componentDefs:
  - name: valkey
    characterType: valkey
    workloadType: Replication
    service:
      ports:
      - {name: valkey, port: 6379, targetPort: valkey}
    volumeTypes:
    - {name: data, type: data}
    configSpecs:
    - {name: config, volumeName: config, templateRef: sentinel-config, namespace: pennant-system}
    scriptSpecs:
    - {name: scripts, volumeName: scripts, templateRef: sentinel-scripts, namespace: pennant-system, defaultMode: 0555}
    monitor:
      exporterConfig: {scrapePort: metrics}
    rsmSpec:
      roles:
      - {name: primary, accessMode: ReadWrite, isLeader: true}
      - {name: secondary, accessMode: Readonly}
      roleProbe: {builtinHandlerName: redis}
      memberUpdateStrategy: Serial
      membershipReconfiguration:
        switchoverAction: {image: "pennant-valkey:8.1", command: [/scripts/switchover.sh]}
        memberJoinAction: {command: [/scripts/resize.sh, join]}
        memberLeaveAction: {command: [/scripts/resize.sh, leave]}
    pennant:
      controller: {}
      agent: snapshot
      peerPorts: [sentinel]
      monitorContainers: [exporter]
      publishNotReadyAddresses: true
      inheritResources: true
      immutableTls: true
      setsStaleDataAside: true
      reload:
      - {configSpec: config, command: [/scripts/validate.sh]}
      backup: {command: [/scripts/backup.sh]}
      restore: {command: [/scripts/restore.sh]}
      restoreOffline: true
      hasData: [/scripts/has-data.sh]
    podSpec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: valkey
        command: [/scripts/start.sh]
        ports:
        - {name: valkey, containerPort: 6379}
        env: &credentials
        - name: REDISCLI_AUTH
          valueFrom: {secretKeyRef: {name: $(CONN_CREDENTIAL_SECRET_NAME), key: password}}
        securityContext: &unprivileged
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        # Loading or copying a large data set takes long, and a restart would only begin it again.
        startupProbe: {exec: {command: [/scripts/ready.sh]}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 1000000}
        readinessProbe: {exec: {command: [/scripts/ready.sh]}, periodSeconds: 10, timeoutSeconds: 10}
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: config, mountPath: /etc/database}
        - {name: scripts, mountPath: /scripts}
      - name: sentinel
        command: [/scripts/sentinel.sh]
        ports:
        - {name: sentinel, containerPort: 26379}
        env: *credentials
        securityContext: *unprivileged
        startupProbe: {tcpSocket: {port: sentinel}, periodSeconds: 1, failureThreshold: 1000000}
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: scripts, mountPath: /scripts}
      - name: exporter
        command: [/scripts/exporter.sh]
        ports:
        - {name: metrics, containerPort: 9121}
        env: *credentials
        securityContext: *unprivileged
        volumeMounts:
        - {name: scripts, mountPath: /scripts}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterVersion
metadata:
  name: valkey-8.1
  annotations:
    pennant.dev/major-version: "8"
spec:
  clusterDefinitionRef: valkey-sentinel
  componentVersions:
  - componentDefRef: valkey
    versionsContext:
      containers:
      - {name: valkey, image: "pennant-valkey:8.1"}
      - {name: sentinel, image: "pennant-valkey:8.1"}
      - {name: exporter, image: "pennant-valkey:8.1"}
