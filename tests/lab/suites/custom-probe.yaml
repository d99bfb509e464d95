# Two idle pods. Pod 0 leads, until a script in /tmp/role of a pod's first probe container says otherwise.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata: {name: custom}
spec:
  connectionCredential: {username: probe, password: $(RANDOM_PASSWD)}
  componentDefs:
  - name: main
    workloadType: Consensus
    service:
      ports: [{name: main, port: 80}]
    rsmSpec:
      roles:
      - {name: leader, isLeader: true}
      - {name: follower}
      roleProbe:
        customHandler:
        - command: ['if [ -e /tmp/role ]; then sh /tmp/role;', 'else case $KB_POD_NAME in *-0) echo lead;; *) echo follow;; esac; fi']
        - command: ['[ "$KB_RSM_USERNAME" = probe ] &&', 'echo ${KB_RSM_LAST_STDOUT}er']
    podSpec:
      terminationGracePeriodSeconds: 1
      containers:
      - {name: main, image: "busybox:latest", imagePullPolicy: IfNotPresent, command: [sleep, "3600"]}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata: {name: custom, namespace: default}
spec:
  clusterDefinitionRef: custom
  terminationPolicy: Delete
  componentSpecs:
  - {name: main, componentDefRef: main, replicas: 2}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata: {name: custom, namespace: default}
spec:
  resourceSelectors:
  - {apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster, name: custom}
  placement:
    clusterAffinity: {clusterNames: [eu-1]}
