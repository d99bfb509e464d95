# Redis, with a Sentinel beside each server to replace a primary that dies. See docs/database-engines.md.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata:
  name: redis
spec:
  type: redis
  connectionCredential:
    username: default
    password: $(RANDOM_PASSWD)
    host: $(SVC_FQDN)
    port: $(SVC_PORT_redis)
  componentDefs:
  - name: redis
    characterType: redis
    workloadType: Replication
    service:
      ports:
      - {name: redis, port: 6379, targetPort: redis}
    volumeTypes:
    - {name: data, type: data}
    configSpecs:
    - {name: config, volumeName: config, templateRef: redis-config, namespace: pennant-system}
    scriptSpecs:
    - {name: scripts, volumeName: scripts, templateRef: redis-scripts, namespace: pennant-system, defaultMode: 0555}
    rsmSpec:
      roles:
      - {name: primary, accessMode: ReadWrite, isLeader: true}
      - {name: secondary, accessMode: Readonly}
      roleProbe: {builtinHandlerName: redis}
      memberUpdateStrategy: Serial
      membershipReconfiguration:
        switchoverAction: {image: "redis:7.0.15-bookworm", command: [/scripts/switchover.sh]}
        memberJoinAction: {command: [/scripts/resize.sh, join]}
        memberLeaveAction: {command: [/scripts/resize.sh, leave]}
    pennant:
      setsStaleDataAside: true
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
      - name: redis
        command: [/scripts/start.sh]
        ports:
        - {name: redis, containerPort: 6379}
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
        - {name: config, mountPath: /etc/redis}
        - {name: scripts, mountPath: /scripts}
      - name: sentinel
        command: [/scripts/sentinel.sh]
        ports:
        - {name: sentinel, containerPort: 26379}
        env: *credentials
        securityContext: *unprivileged
        readinessProbe: {tcpSocket: {port: sentinel}, periodSeconds: 1}
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: scripts, mountPath: /scripts}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterVersion
metadata:
  name: redis-7.0
spec:
  clusterDefinitionRef: redis
  componentVersions:
  - componentDefRef: redis
    versionsContext:
      containers:
      - {name: redis, image: "redis:7.0.15-bookworm"}
      - {name: sentinel, image: "redis:7.0.15-bookworm"}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: redis-config
  namespace: pennant-system
data:
  redis.conf: |
    dir /data
    appendonly yes
    save ""
    repl-diskless-sync-delay 0
    {{- $bytes := getContainerMemory (index .podSpec.containers 0) }}
    {{- if gt (int $bytes) 0 }}
    maxmemory {{ div (mul $bytes 3) 4 }}
    {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: redis-scripts
  namespace: pennant-system
data:
  common.sh: |
    set -euo pipefail

    GROUP=$KB_CLUSTER_COMP_NAME # Sentinel's name for the primary.
    DOMAIN=$GROUP-headless.$KB_NAMESPACE.svc.{{ .clusterDomain }}
    SELF=$KB_POD_NAME.$DOMAIN

    log() { echo "pennant: $*" >&2; }

    # redis HOST COMMAND... and sentinel HOST SUBCOMMAND...
    redis() { timeout 3 redis-cli -e -h "$1" "${@:2}" | tr -d '\r'; }
    sentinel() { redis "$1" -p 26379 sentinel "${@:2}"; }

    # info HOST FIELD
    info() { redis "$1" info replication | sed -n "s/^$2://p"; }
    # Picks a field from an answer that lists names and values on alternate lines.
    field() { sed -n "/^$1\$/{n;p;}"; }

    # hosts COUNT
    hosts() { for ((n = 0; n < $1; n++)); do echo "$GROUP-$n.$DOMAIN"; done; }
    # What depends on the number of pods. With three, a primary that is cut off from both replicas refuses writes.
    quorum() { echo $(($1 / 2 + 1)); }
    replicas_to_write() { echo $(($1 >= 3)); }

    # within SECONDS COMMAND...
    within() {
      local deadline=$((SECONDS + $1))
      until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
      done
    }

    # Prints "EPOCH PRIMARY asked" for each Sentinel that answers.
    ask_sentinels() {
      local host epoch primary
      for host in $(hosts "$KB_REPLICA_COUNT"); do
        epoch=$(sentinel "$host" master "$GROUP" | field config-epoch) &&
          primary=$(sentinel "$host" get-master-addr-by-name "$GROUP" | sed -n 1p) &&
          echo "$epoch $primary asked" || true
      done 2>/dev/null
    }

    # Prints "EPOCH PRIMARY SOURCE": the latest of what Sentinels say and what this pod's wrote down, or else a guess.
    latest_primary() {
      {
        ask_sentinels
        [[ ! -e /data/sentinel.conf ]] || echo "$(sed -n "s/^sentinel config-epoch $GROUP //p" /data/sentinel.conf)" \
          "$(sed -n "s/^sentinel monitor $GROUP \([^ ]*\) .*/\1/p" /data/sentinel.conf) remembered"
        echo "-1 ${KB_LEADER:-$GROUP-0}.$DOMAIN guessed"
      } | sort -k1,1nr -k3,3 | sed -n 1p
    }

  start.sh: |
    #!/bin/bash
    source /scripts/common.sh

    replaceable() {
      local host
      for host in $(hosts "$KB_REPLICA_COUNT"); do
        [[ $(sentinel "$host" master "$GROUP" 2>/dev/null | field num-slaves) -gt 0 ]] && return
      done
    }

    # Sets $primary, and fails while this pod must neither lead nor follow. KB_LEADER is the last leader that the hub saw.
    choose_primary() {
      local source
      read -r _ primary source < <(latest_primary)
      if [[ $primary != "$SELF" ]]; then
        return 0
      elif [[ ! -e /data/appendonlydir && ! -e /data/appendonly.aof ]]; then
        # An empty primary would empty its replicas.
        [[ -z ${KB_LEADER:-} || $KB_REPLICA_COUNT == 1 ]]
      elif [[ $source == asked ]]; then
        # The Sentinels may be replacing this pod. Coming back in the middle of that would make two primaries.
        ((KB_REPLICA_COUNT < 3 || SECONDS > 45)) || ! replaceable
      else
        [[ ${KB_LEADER:-$KB_POD_NAME} == "$KB_POD_NAME" || $KB_REPLICA_COUNT == 1 ]]
      fi
    }

    trap exit TERM
    # A pod that was deleted by force may still be running on this volume.
    exec 9>/data/lock
    until flock --nonblock 9; do sleep 1; done
    until choose_primary; do
      # A new container sees the hub's latest word on the leader.
      ((SECONDS < 90)) || { log "this pod was the primary, but another may have newer data"; exit 1; }
      sleep 1
    done

    umask 077
    cat >/tmp/redis.conf <<END
    include /etc/redis/redis.conf
    requirepass "$REDISCLI_AUTH"
    masterauth "$REDISCLI_AUTH"
    replica-announce-ip $SELF
    min-replicas-to-write $(replicas_to_write "$KB_REPLICA_COUNT")
    END
    [[ $primary == "$SELF" ]] || echo "replicaof $primary 6379" >>/tmp/redis.conf
    exec redis-server /tmp/redis.conf

  sentinel.sh: |
    #!/bin/bash
    source /scripts/common.sh

    trap exit TERM
    until redis 127.0.0.1 ping &>/dev/null; do sleep 0.5; done
    read -r epoch primary _ < <(latest_primary)
    ((epoch >= 0)) || epoch=0

    # Written afresh, so that pods which have left the group are forgotten. The fixed id keeps this one from counting twice.
    umask 077
    cat >/data/sentinel.new <<END
    requirepass "$REDISCLI_AUTH"
    sentinel myid $(sha1sum <<<"$SELF" | cut -d' ' -f1)
    sentinel resolve-hostnames yes
    sentinel announce-hostnames yes
    sentinel announce-ip $SELF
    sentinel current-epoch $epoch
    sentinel monitor $GROUP $primary 6379 $(quorum "$KB_REPLICA_COUNT")
    sentinel config-epoch $GROUP $epoch
    sentinel auth-pass $GROUP "$REDISCLI_AUTH"
    sentinel down-after-milliseconds $GROUP 5000
    sentinel failover-timeout $GROUP 10000
    END
    mv /data/sentinel.new /data/sentinel.conf
    exec redis-server /data/sentinel.conf --sentinel

  ready.sh: |
    #!/bin/bash
    # With no primary to follow, a replica is ready too: only a ready pod has a name that its peers can ask.
    source /scripts/common.sh
    redis 127.0.0.1 ping
    state=$(redis 127.0.0.1 info replication)
    [[ $state == *role:master* || $state == *master_link_status:up* ]] ||
      ! redis "$(sed -n 's/^master_host://p' <<<"$state")" ping

  switchover.sh: |
    #!/bin/bash
    # Sentinel's own failover drops the writes that are in flight, so they are held back until it is over.
    source /scripts/common.sh
    leader=${KB_RSM_LEADER_HOST%%.*}.$DOMAIN
    target=${KB_RSM_TARGET_HOST%%.*}.$DOMAIN

    preferred() {
      [[ $(sentinel "$leader" replicas "$GROUP" | paste -sd' ' | sed 's/ name /\nname /g' |
        grep ' flags slave .* master-link-status ok .* slave-priority 1 ' | cut -d' ' -f4) == "$target" ]]
    }
    caught_up() { (($(info "$target" slave_repl_offset) >= $(info "$leader" master_repl_offset))); }
    promoted() { [[ $(info "$target" role) == master ]]; }
    announced() { [[ $(sentinel "$leader" master "$GROUP" | field ip) == "$target" ]]; }

    promoted && exit
    trap 'redis "$leader" client unpause; redis "$target" config set replica-priority 100' EXIT
    for host in $(hosts "$KB_REPLICA_COUNT"); do redis "$host" config set replica-priority 100 || true; done
    redis "$target" config set replica-priority 1
    within 60 preferred || { log "Sentinel does not see $target as a healthy replica"; exit 1; }

    redis "$leader" client pause 15000 write
    within 3 caught_up || { log "$target has not caught up"; exit 1; }
    sentinel "$leader" failover "$GROUP"
    within 10 promoted || { log "$target was not promoted"; exit 1; }
    redis "$leader" replicaof "$target" 6379
    redis "$leader" client unpause
    within 30 announced || { log "Sentinel has not finished the failover"; exit 1; }

  resize.sh: |
    #!/bin/bash
    # resize.sh join|leave: tells the pods that stay how many they now are.
    source /scripts/common.sh
    pod=${KB_RSM_TARGET_HOST%%.*}
    count=${pod##*-}

    # Resetting the next Sentinel before this one knows the group again could leave none that does.
    recovered() { (($(sentinel "$1" master "$GROUP" | field num-other-sentinels) >= count - 1)); }

    if [[ $1 == join ]]; then
      ((++count))
    else
      sentinel "$pod.$DOMAIN" remove "$GROUP" || true
    fi
    for host in $(hosts "$count"); do
      within 120 redis "$host" config set min-replicas-to-write "$(replicas_to_write "$count")"
      sentinel "$host" set "$GROUP" quorum "$(quorum "$count")"
      if [[ $1 == leave ]]; then
        sentinel "$host" reset "$GROUP"
        within 30 recovered "$host"
      fi
    done

  has-data.sh: |
    #!/bin/bash
    source /scripts/common.sh
    keyspace=$(redis 127.0.0.1 info keyspace)
    [[ $keyspace == *keys=* ]] && echo true || echo false

  backup.sh: |
    #!/bin/bash
    source /scripts/common.sh
    cd "$KB_BACKUP_DIR"
    redis-cli -h "$KB_RSM_LEADER_HOST" --rdb dump.new
    redis-check-rdb dump.new
    mv dump.new dump.rdb

  restore.sh: |
    #!/bin/bash
    source /scripts/common.sh
    redis-check-rdb "$KB_BACKUP_DIR/dump.rdb"
    # Redis takes a lone appendonly.aof, which may be a snapshot, as the start of a new log.
    cp "$KB_BACKUP_DIR/dump.rdb" /data/restored
    sync /data/restored
    rm -rf /data/appendonlydir /data/dump.rdb
    mv /data/restored /data/appendonly.aof
