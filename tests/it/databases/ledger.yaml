# A fictional engine that uses most ClusterDefinition features.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata: {name: ledger}
spec:
  type: ledger
  connectionCredential:
    username: admin
    password: $(RANDOM_PASSWD)
    endpoint: $(SVC_FQDN):$(SVC_PORT_sql)
    url: sql://$(CONN_CREDENTIAL).username:$(CONN_CREDENTIAL).password@$(HEADLESS_SVC_FQDN)
  componentDefs:
  - name: server
    characterType: postgresql
    workloadType: Replication
    probes: {roleProbe: {}}
    service:
      ports: [{name: sql, port: 5432, targetPort: sql}]
    volumeTypes: [{name: data, type: data}]
    logConfigs: [{name: slow, filePathPattern: /data/slow.log}]
    configSpecs:
    - {name: config, volumeName: config, templateRef: ledger-config, constraintRef: ledger}
    - {name: keys, volumeName: keys, templateRef: ledger-keys}
    customLabelSpecs:
    - {key: ledger/scope, value: $(KB_CLUSTER_COMP_NAME)-$(KB_CLUSTER_UID_POSTFIX_8), resources: [{gvk: v1/Pod}]}
    serviceRefDeclarations:
    - {name: registry, serviceRefDeclarationSpecs: [{serviceKind: zookeeper, serviceVersion: '^3\.'}]}
    pennant:
      reload: [{configSpec: config, command: [reload]}]
    podSpec:
      containers:
      - name: server
        ports: [{name: sql, containerPort: 5432}, {containerPort: 9000}]
        env:
        - name: PASSWORD
          valueFrom: {secretKeyRef: {name: $(CONN_CREDENTIAL_SECRET_NAME), key: password}}
        - {name: LOGIN, value: "admin:$(PASSWORD)"}
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: config, mountPath: /config}
        - {name: keys, mountPath: /keys}
  - name: proxy
    workloadType: Stateless
    componentDefRef:
    - componentDefName: server
      failurePolicy: Fail
      componentRefEnv:
      - {name: HOST, valueFrom: {type: ServiceRef}}
      - {name: PORT, valueFrom: {type: FieldRef, fieldPath: '$.componentDef.service.ports[?(@.name == "sql")].port'}}
      - {name: PEERS, valueFrom: {type: HeadlessServiceRef, format: "$(POD_NAME):$(PORT)"}}
    podSpec:
      containers: [{name: proxy, image: ledger-proxy:1}]
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterVersion
metadata: {name: ledger-1}
spec:
  clusterDefinitionRef: ledger
  componentVersions:
  - componentDefRef: server
    versionsContext:
      containers: [{name: server, image: ledger:1}]
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ConfigConstraint
metadata: {name: ledger}
spec:
  formatterConfig: {format: properties}
  dynamicParameters: [timeout]
  reloadOptions:
    unixSignalTrigger: {signal: SIGHUP, processName: server}
  toolsImageSpec:
    mountPoint: /tools
    toolConfigs: [{name: install, command: [cp, /bin/tool, /tools]}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ledger-config, namespace: default}
data:
  server.conf: |
    timeout = 30
    shared_buffers = {{ div (getContainerMemory (index .podSpec.containers 0)) (mul 4 1024 1024) }}MB
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ledger-keys, namespace: default}
data:
  keyfile: "{{ randAscii 32 | b64enc }}"
  login: '{{ getEnvByName (index .podSpec.containers 0) "LOGIN" }}'
