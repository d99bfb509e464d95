# The configuration and scripts of redis.yaml and valkey.yaml. See docs/database-engines.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sentinel-config
  namespace: pennant-system
data:
  # The server never reads this file. It reads a copy that start.sh has validated.
  server.conf: |
    dir /data
    appendonly yes
    save ""
    repl-diskless-sync-delay 0
    repl-ping-replica-period 1
    repl-timeout 20
    # Replicas acknowledge every second, so an isolated primary rejects writes within 3 s.
    min-replicas-max-lag 1
    {{- $bytes := getContainerMemory (index .podSpec.containers 0) }}
    {{- if gt (int $bytes) 0 }}
    # A rewrite of the append-only file can copy every page, and the replicas share one output buffer.
    maxmemory {{ div (mul $bytes 2) 5 }}
    client-output-buffer-limit replica {{ div $bytes 10 }} 0 0
    {{- end }}
    {{- $prefix := printf "%s.pennant.dev/" .component.characterType }}
    {{- if hasKey .cluster.metadata "annotations" }}
    {{- range $key, $value := .cluster.metadata.annotations }}
    {{- if hasPrefix $prefix $key }}
    {{- $name := lower (trimPrefix $prefix $key) }}
    {{- if regexMatch "^(aclfile|append(dirname|filename|only)|bind|cluster-.*|daemonize|databases|dbfilename|dir|include|logfile|(master|primary)(auth|user)|min-(replicas|slaves)-to-write|port|rename-command|(replica|slave)(of|-announce.*|-priority|-read-only)|requirepass|sentinel|tls-(auth-clients|ca-cert-.*|cert-file|key-file.*|port|replication)|user)$" $name }}
    {{- fail (printf "annotation %s: the parameter is reserved for Sentinel and Pennant" $key) }}
    {{- end }}
    {{- range $line := splitList "\n" (trim $value) }}
    {{ $name }} {{ trim $line | default "\"\"" }}
    {{- end }}
    {{- end }}
    {{- end }}
    {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sentinel-scripts
  namespace: pennant-system
data:
  common.sh: |
    set -euo pipefail

    ENGINE={{ .component.characterType }} # The prefix of the programs' names: redis or valkey.
    IS_PERSISTENT={{ hasKey .component "volumeClaimTemplates" }}
    HAS_TLS={{ .component.tls }}
    HAS_MONITOR={{ .component.monitor.enable }}
    GROUP=$KB_CLUSTER_COMP_NAME # Sentinel's name for the primary.
    DOMAIN=$GROUP-headless.$KB_NAMESPACE.svc.{{ .clusterDomain }}
    SELF=$KB_POD_NAME.$DOMAIN

    log() { echo "pennant: $*" >&2; }

    CLIENT=("$ENGINE-cli")
    if $HAS_TLS; then CLIENT+=(--tls --cacert "$KB_TLS_CERT_PATH/$KB_TLS_CA_FILE"); fi

    # The password as a quoted string of a configuration file.
    quote_password() { sed 's/["\\]/\\&/g; s/.*/"&"/' <<<"$REDISCLI_AUTH"; }
    derive_exporter_password() { sha256sum <<<"exporter $REDISCLI_AUTH" | cut -d' ' -f1; }

    # print_listener_config PORT
    print_listener_config() {
      $HAS_TLS || { echo "port $1"; return; }
      printf '%s\n' "port 0" "tls-port $1" "tls-replication yes" "tls-auth-clients no" \
        "tls-ca-cert-file $KB_TLS_CERT_PATH/$KB_TLS_CA_FILE" \
        "tls-cert-file $KB_TLS_CERT_PATH/$KB_TLS_CERT_FILE" \
        "tls-key-file $KB_TLS_CERT_PATH/$KB_TLS_KEY_FILE"
    }

    # validate_config FILE: prints the server's error and fails if the server cannot start with FILE.
    validate_config() {
      local output
      # A server that has accepted every parameter and module exits next, for lack of a listener, before it reads any data.
      output=$(printf '%s\n' "include $1" "$(print_listener_config 0)" 'unixsocket ""' "loglevel warning" 'logfile ""' |
        "$ENGINE-server" - 2>&1) || true
      [[ $output != *"not listen anywhere"* ]] || return 0
      grep -v "Reading config from stdin" <<<"$output" | tail -n 2 |
        sed -E 's/^[0-9]+:[A-Z] [^#]*# +//; s/^>>> //; s/^Module Configuration detected.*/unknown parameter/' | paste -sd' '
      return 1
    }

    # call_server HOST COMMAND... and call_sentinel HOST SUBCOMMAND...
    call_server() { timeout 3 "${CLIENT[@]}" -e -h "$1" "${@:2}" | tr -d '\r'; }
    call_sentinel() { call_server "$1" -p 26379 sentinel "${@:2}"; }

    # get_info HOST FIELD
    get_info() { call_server "$1" info replication | sed -n "s/^$2://p"; }
    # Prints a field of a reply that lists names and values on alternate lines.
    get_field() { sed -n "/^$1\$/{n;p;}"; }

    # list_hosts COUNT
    list_hosts() { for ((n = 0; n < $1; n++)); do echo "$GROUP-$n.$DOMAIN"; done; }
    # Both take the number of pods. A primary rejects writes when enough pods to replace it are unreachable.
    compute_quorum() { echo $(($1 / 2 + 1)); }
    compute_min_replicas() { echo $((($1 - 1) / 2)); }

    # wait_until SECONDS COMMAND...
    wait_until() {
      local deadline=$((SECONDS + $1))
      until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
      done
    }

    # Prints "EPOCH PRIMARY asked" for each Sentinel that responds.
    ask_sentinels() {
      local host epoch primary
      for host in $(list_hosts "$KB_REPLICA_COUNT"); do
        epoch=$(call_sentinel "$host" master "$GROUP" | get_field config-epoch) &&
          primary=$(call_sentinel "$host" get-master-addr-by-name "$GROUP" | sed -n 1p) &&
          echo "$epoch $primary asked" || true
      done 2>/dev/null
    }

    # Prints "EPOCH PRIMARY SOURCE": the latest of what Sentinels say and what this pod's wrote down, or else a guess.
    find_latest_primary() {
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

    is_replaceable() {
      local host
      for host in $(list_hosts "$KB_REPLICA_COUNT"); do
        [[ $(call_sentinel "$host" master "$GROUP" 2>/dev/null | get_field num-slaves) -gt 0 ]] && return
      done
    }

    # Sets $primary, and fails while this pod must neither lead nor follow. KB_LEADER is the last leader that the controller saw.
    choose_primary() {
      local source
      read -r _ primary source < <(find_latest_primary)
      if [[ $primary != "$SELF" ]]; then
        return 0
      elif [[ ! -e /data/appendonlydir && ! -e /data/appendonly.aof ]]; then
        # An empty primary would empty its replicas.
        [[ -n ${KB_LEADER:-} ]] || return 0
        ((KB_REPLICA_COUNT == 1)) || return 1
        $IS_PERSISTENT || return 0
        log "the volume is empty, but this database has had data"
        echo DataLost >/dev/termination-log
        exit 1
      elif [[ $source == asked ]]; then
        # The Sentinels may be replacing this pod. Coming back in the middle of that would make two primaries.
        ((KB_REPLICA_COUNT < 3 || SECONDS > 45)) || ! is_replaceable
      else
        [[ ${KB_LEADER:-$KB_POD_NAME} == "$KB_POD_NAME" || $KB_REPLICA_COUNT == 1 ]]
      fi
    }

    trap exit TERM
    # A pod that was deleted by force may still be running on this volume.
    exec 9>/data/lock
    until flock --nonblock 9; do sleep 1; done
    until choose_primary; do
      # A new container gets the current value of KB_LEADER.
      ((SECONDS < 90)) || { log "this pod was the primary, but another may have newer data"; exit 1; }
      sleep 1
    done

    umask 077
    cat /etc/database/server.conf >/data/valid.conf.new
    if cmp -s /data/valid.conf.new /data/valid.conf; then
      rm /data/valid.conf.new
    elif error=$(validate_config /data/valid.conf.new); then
      sync /data/valid.conf.new
      mv /data/valid.conf.new /data/valid.conf
    else
      rm /data/valid.conf.new
      log "invalid configuration: $error"
      [[ -e /data/valid.conf ]] || exit 1
      log "starting with the last valid configuration"
    fi
    cat >/tmp/server.conf <<END
    include /data/valid.conf
    $(print_listener_config 6379)
    requirepass $(quote_password)
    masterauth $(quote_password)
    replica-announce-ip $SELF
    min-replicas-to-write $(compute_min_replicas "$KB_REPLICA_COUNT")
    END
    if $HAS_MONITOR; then
      # The exporter's /scrape endpoint reads any key that a request names, so its user can read none, nor the configuration.
      echo "user exporter on >$(derive_exporter_password) -@all +ping +info +client|setname +slowlog|len" \
        "+latency|latest +latency|histogram" >>/tmp/server.conf
    fi
    [[ $primary == "$SELF" ]] || echo "replicaof $primary 6379" >>/tmp/server.conf
    exec "$ENGINE-server" /tmp/server.conf

  validate.sh: |
    #!/bin/bash
    # The controller runs this in each new pod. A rejection stops the update, and appears in the status.
    source /scripts/common.sh
    cmp -s /etc/database/server.conf /data/valid.conf || error=$(validate_config /etc/database/server.conf) ||
      echo "invalid configuration: $error"

  sentinel.sh: |
    #!/bin/bash
    source /scripts/common.sh

    trap exit TERM
    until call_server 127.0.0.1 ping &>/dev/null; do sleep 0.5; done
    read -r epoch primary _ < <(find_latest_primary)
    ((epoch >= 0)) || epoch=0

    # Written afresh, so that pods which have left the group are forgotten. The fixed id keeps this one from counting twice.
    umask 077
    cat >/data/sentinel.new <<END
    $(print_listener_config 26379)
    requirepass $(quote_password)
    sentinel myid $(sha1sum <<<"$SELF" | cut -d' ' -f1)
    sentinel resolve-hostnames yes
    sentinel announce-hostnames yes
    sentinel announce-ip $SELF
    sentinel current-epoch $epoch
    sentinel monitor $GROUP $primary 6379 $(compute_quorum "$KB_REPLICA_COUNT")
    sentinel config-epoch $GROUP $epoch
    sentinel auth-pass $GROUP $(quote_password)
    sentinel down-after-milliseconds $GROUP 5000
    sentinel failover-timeout $GROUP 10000
    END
    mv /data/sentinel.new /data/sentinel.conf
    exec "$ENGINE-server" /data/sentinel.conf --sentinel

  ready.sh: |
    #!/bin/bash
    # A replica whose primary is unreachable is ready too, so that the Service can select it as soon as it is promoted.
    source /scripts/common.sh
    call_server 127.0.0.1 ping
    state=$(call_server 127.0.0.1 info replication)
    [[ $state == *role:master* || $state == *master_link_status:up* ]] ||
      ! call_server "$(sed -n 's/^master_host://p' <<<"$state")" ping

  switchover.sh: |
    #!/bin/bash
    # Sentinel's own failover drops the writes that are in flight, so they are held back until it is over.
    source /scripts/common.sh
    leader=${KB_RSM_LEADER_HOST%%.*}.$DOMAIN
    target=${KB_RSM_TARGET_HOST%%.*}.$DOMAIN

    is_preferred() {
      [[ $(call_sentinel "$leader" replicas "$GROUP" | paste -sd' ' | sed 's/ name /\nname /g' |
        grep ' flags slave .* master-link-status ok .* slave-priority 1 ' | cut -d' ' -f4) == "$target" ]]
    }
    is_caught_up() { (($(get_info "$target" slave_repl_offset) >= $(get_info "$leader" master_repl_offset))); }
    is_promoted() { [[ $(get_info "$target" role) == master ]]; }
    is_announced() { [[ $(call_sentinel "$leader" master "$GROUP" | get_field ip) == "$target" ]]; }

    is_promoted && exit
    trap 'call_server "$leader" client unpause; call_server "$target" config set replica-priority 100' EXIT
    for host in $(list_hosts "$KB_REPLICA_COUNT"); do call_server "$host" config set replica-priority 100 || true; done
    call_server "$target" config set replica-priority 1
    wait_until 60 is_preferred || { log "Sentinel does not see $target as a healthy replica"; exit 1; }

    call_server "$leader" client pause 15000 write
    wait_until 3 is_caught_up || { log "$target has not caught up"; exit 1; }
    call_sentinel "$leader" failover "$GROUP"
    wait_until 10 is_promoted || { log "$target was not promoted"; exit 1; }
    call_server "$leader" replicaof "$target" 6379
    call_server "$leader" client unpause
    wait_until 30 is_announced || { log "Sentinel has not finished the failover"; exit 1; }

  resize.sh: |
    #!/bin/bash
    # resize.sh join|leave: tells the pods that stay how many they now are.
    source /scripts/common.sh
    pod=${KB_RSM_TARGET_HOST%%.*}
    count=${pod##*-}

    # Resetting the next Sentinel before this one knows the group again could leave none that does.
    is_recovered() { (($(call_sentinel "$1" master "$GROUP" | get_field num-other-sentinels) >= count - 1)); }

    if [[ $1 == join ]]; then
      ((++count))
    else
      call_sentinel "$pod.$DOMAIN" remove "$GROUP" || true
      # The Sentinels would discover the pod again while it replicates. Unlike `replicaof no one`, this makes no second primary.
      trap '(($? == 0)) || printf %s "$REDISCLI_AUTH" | call_server "$pod.$DOMAIN" -x config set masterauth' EXIT
      call_server "$pod.$DOMAIN" config set masterauth "" && call_server "$pod.$DOMAIN" client kill type master || true
    fi
    for host in $(list_hosts "$count"); do
      wait_until 120 call_server "$host" config set min-replicas-to-write "$(compute_min_replicas "$count")"
      call_sentinel "$host" set "$GROUP" quorum "$(compute_quorum "$count")"
      if [[ $1 == leave ]]; then
        call_sentinel "$host" reset "$GROUP"
        wait_until 30 is_recovered "$host"
      fi
    done

  exporter.sh: |
    #!/bin/bash
    source /scripts/common.sh
    REDIS_PASSWORD=$(derive_exporter_password)
    export REDIS_PASSWORD REDIS_USER=exporter REDIS_ADDR=redis://127.0.0.1:6379
    if $HAS_TLS; then
      export REDIS_ADDR=rediss://127.0.0.1:6379 REDIS_EXPORTER_TLS_CA_CERT_FILE=$KB_TLS_CERT_PATH/$KB_TLS_CA_FILE
    fi
    exec prometheus-redis-exporter --web.listen-address :9121 --config-command -

  has-data.sh: |
    #!/bin/bash
    source /scripts/common.sh
    keyspace=$(call_server 127.0.0.1 info keyspace)
    [[ $keyspace == *keys=* ]] && echo true || echo false

  backup.sh: |
    #!/bin/bash
    source /scripts/common.sh
    cd "$KB_BACKUP_DIR"
    "${CLIENT[@]}" -h "$KB_RSM_LEADER_HOST" --rdb dump.new
    "$ENGINE-check-rdb" dump.new
    mv dump.new dump.rdb

  restore.sh: |
    #!/bin/bash
    source /scripts/common.sh
    "$ENGINE-check-rdb" "$KB_BACKUP_DIR/dump.rdb"
    # The server takes a lone appendonly.aof, which may be a snapshot, as the start of a new log.
    cp "$KB_BACKUP_DIR/dump.rdb" /data/restored
    sync /data/restored
    rm -rf /data/appendonlydir /data/dump.rdb
    mv /data/restored /data/appendonly.aof
