# etcd, which grows by learners and shrinks one member at a time. See docs/database-engines.md.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata:
  name: etcd-raft
spec:
  type: etcd
  connectionCredential:
    username: root
    password: $(RANDOM_PASSWD)
    host: $(SVC_FQDN)
    port: $(SVC_PORT_client)
  componentDefs:
  - name: etcd
    characterType: etcd
    workloadType: Consensus
    service:
      ports:
      - {name: client, port: 2379, targetPort: client}
    volumeTypes:
    - {name: data, type: data}
    scriptSpecs:
    - {name: scripts, volumeName: scripts, templateRef: etcd-raft-scripts, namespace: pennant-system, defaultMode: 0555}
    monitor:
      exporterConfig: {scrapePort: metrics}
    rsmSpec:
      roles:
      - {name: leader, accessMode: ReadWrite, isLeader: true}
      - {name: follower, accessMode: ReadWrite}
      - {name: learner, accessMode: None, canVote: false}
      roleProbe: {builtinHandlerName: etcd}
      memberUpdateStrategy: Serial
      membershipReconfiguration:
        switchoverAction: {image: "pennant-etcd:3.5", command: [/scripts/member.sh, lead]}
        memberJoinAction: {command: [/scripts/member.sh, join]}
        promoteAction: {command: [/scripts/member.sh, promote]}
        memberLeaveAction: {command: [/scripts/member.sh, leave]}
    pennant:
      replaces: [etcd]
      controller: {}
      agent: snapshot
      peerPorts: [peer]
      publishNotReadyAddresses: true
      inheritResources: true
      immutableTls: true
      peerCertificate: true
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
      - name: etcd
        command: [/scripts/start.sh]
        ports:
        - {name: client, containerPort: 2379}
        - {name: peer, containerPort: 2380}
        - {name: metrics, containerPort: 2381}
        env:
        - name: ROOT_USER
          valueFrom: {secretKeyRef: {name: $(CONN_CREDENTIAL_SECRET_NAME), key: username}}
        - name: ROOT_PASSWORD
          valueFrom: {secretKeyRef: {name: $(CONN_CREDENTIAL_SECRET_NAME), key: password}}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        startupProbe: {exec: {command: [/scripts/ready.sh]}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 1000000}
        readinessProbe: {exec: {command: [/scripts/ready.sh]}, periodSeconds: 5, timeoutSeconds: 10}
        volumeMounts:
        - {name: data, mountPath: /data}
        - {name: scripts, mountPath: /scripts}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterVersion
metadata:
  name: etcd-3.5
  annotations:
    pennant.dev/major-version: "3.5"
spec:
  clusterDefinitionRef: etcd-raft
  componentVersions:
  - componentDefRef: etcd
    versionsContext:
      containers:
      - {name: etcd, image: "pennant-etcd:3.5"}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: etcd-raft-scripts
  namespace: pennant-system
data:
  common.sh: |
    set -eu

    IS_PERSISTENT={{ hasKey .component "volumeClaimTemplates" }}
    HAS_MONITOR={{ .component.monitor.enable }}
    SCHEME={{ if .component.tls }}https{{ else }}http{{ end }}
    GROUP=$KB_CLUSTER_COMP_NAME
    DOMAIN=$GROUP-headless.$KB_NAMESPACE.svc.{{ .clusterDomain }}
    CLIENT_PORT=2379

    log() { echo "pennant: $*" >&2; }

    # call_etcd HOST COMMAND...
    call_etcd() (
      endpoint=$SCHEME://$1:$CLIENT_PORT
      shift
      [ "$SCHEME" = http ] || set -- --cacert "$KB_TLS_CERT_PATH/$KB_TLS_CA_FILE" "$@"
      exec etcdctl --endpoints "$endpoint" "$@"
    )
    call_as_root() { ETCDCTL_USER=root:$ROOT_PASSWORD call_etcd "$@"; }

    # read_metrics HOST. Unlike a status, metrics need no login, which a learner or a member without a quorum cannot verify.
    read_metrics() (
      url=$SCHEME://$1:$CLIENT_PORT/metrics
      set --
      [ "$SCHEME" = http ] || set -- --cacert "$KB_TLS_CERT_PATH/$KB_TLS_CA_FILE"
      curl --silent --fail --connect-timeout 1 --max-time 5 "$@" "$url"
    )
    is_leader() { read_metrics "$1" | grep -qx 'etcd_server_is_leader 1'; }
    format_peer_url() { echo "https://$1.$DOMAIN:2380"; }
    list_pods() { seq -f "$GROUP-%g" 0 $((KB_REPLICA_COUNT - 1)); }
    format_initial_cluster() { for pod in $(list_pods); do echo "$pod=$(format_peer_url "$pod")"; done | paste -sd,; }

    # find_member POD: prints its line of $members, which is "ID, started|unstarted, NAME, PEER URL, CLIENT URL, IS LEARNER".
    find_member() { echo "$members" | grep -F "://$1.$DOMAIN:2380," || true; }

    # Sets $leader and $members. Only the leader's list of members is certain to be current.
    find_leader() {
      for leader in "$GROUP" $(list_pods | sed "s/\$/.$DOMAIN/"); do
        if is_leader "$leader" && members=$(call_as_root "$leader" member list); then return; fi
      done
      return 1
    }

    # restore_snapshot FILE FLAG...
    restore_snapshot() { "$(command -v etcdutl || echo etcdctl)" snapshot restore "$@"; }

    # wait_until SECONDS COMMAND...
    wait_until() {
      deadline=$(($(date +%s) + $1))
      shift
      until "$@"; do
        [ "$(date +%s)" -lt $deadline ] || return 1
        sleep 1
      done
    }

  start.sh: |
    #!/bin/sh
    . /scripts/common.sh

    export ETCD_NAME="$KB_POD_NAME" ETCD_DATA_DIR=/data/etcd ETCD_INITIAL_CLUSTER_TOKEN="$KB_CLUSTER_UID_POSTFIX_8"
    export ETCD_LISTEN_CLIENT_URLS="$SCHEME://0.0.0.0:2379" ETCD_ADVERTISE_CLIENT_URLS="$SCHEME://$KB_POD_NAME.$DOMAIN:2379"
    export ETCD_INITIAL_ADVERTISE_PEER_URLS="https://$KB_POD_NAME.$DOMAIN:2380" ETCD_LISTEN_PEER_URLS
    export ETCD_AUTO_COMPACTION_RETENTION=1h
    if $HAS_MONITOR; then export ETCD_LISTEN_METRICS_URLS=http://0.0.0.0:2381; fi
    # The peer port takes no password, so a peer must have a certificate of the authority.
    export ETCD_PEER_CERT_FILE="$KB_TLS_CERT_PATH/$KB_TLS_CERT_FILE" ETCD_PEER_KEY_FILE="$KB_TLS_CERT_PATH/$KB_TLS_KEY_FILE"
    export ETCD_PEER_TRUSTED_CA_FILE="$KB_TLS_CERT_PATH/$KB_TLS_CA_FILE" ETCD_PEER_CLIENT_CERT_AUTH=true
    # Its address is not looked up, since a DNS cache can be stale.
    export ETCD_EXPERIMENTAL_PEER_SKIP_CLIENT_SAN_VERIFICATION=true
    if [ "$SCHEME" = https ]; then export ETCD_CERT_FILE="$ETCD_PEER_CERT_FILE" ETCD_KEY_FILE="$ETCD_PEER_KEY_FILE"; fi

    has_data() { [ -d /data/etcd/member/wal ]; }

    move_stale_data() {
      has_data || return 0
      log "this data belongs to a member that has left the group: moving it to /data/set-aside-TIME"
      mv /data/etcd "/data/set-aside-$(date -u +%Y%m%dT%H%M%SZ)"
    }

    # KB_LEADER is the last leader that the controller saw, so a group without one is new.
    prepare_without_leader() {
      export ETCD_INITIAL_CLUSTER_STATE=new ETCD_INITIAL_CLUSTER
      ETCD_INITIAL_CLUSTER=$(format_initial_cluster)
      if has_data || [ -z "${KB_LEADER:-}" ]; then return 0; fi
      [ "$KB_REPLICA_COUNT" = 1 ] || return 1
      $IS_PERSISTENT || return 0
      log "the volume is empty, but this database has had data"
      echo DataLost >/dev/termination-log
      exit 1
    }

    # Prepares the data and the settings for etcd, and fails while this pod is not a member.
    prepare_member() {
      find_leader || { prepare_without_leader; return; }
      member=$(find_member "$KB_POD_NAME")
      case $member in
        "")
          move_stale_data
          if [ -e /data/replacing ]; then
            call_as_root "$leader" member add "$KB_POD_NAME" --peer-urls "$ETCD_INITIAL_ADVERTISE_PEER_URLS"
          else
            touch /tmp/waiting-to-join
          fi
          return 1
          ;;
        *", unstarted, "*", true")
          [ "$(cat /data/joined-as 2>/dev/null)" = "${member%%,*}" ] || move_stale_data
          echo "${member%%,*}" >/data/joined-as
          ;;
        *", started, "*)
          has_data && return
          log "this member has lost its data, and with it its votes: replacing it"
          # The file outlives a restart between the removal and the addition.
          touch /data/replacing && call_as_root "$leader" member remove "${member%%,*}"
          return 1
          ;;
      esac
      export ETCD_INITIAL_CLUSTER_STATE=existing ETCD_INITIAL_CLUSTER
      ETCD_INITIAL_CLUSTER=$(echo "$members" | cut -d, -f4 | sed 's|^ \([a-z]*://\([^.]*\).*\)|\2=\1|' | paste -sd,)
    }

    # Succeeds once clients need this database's password. Any member may be the first to run it.
    enable_authentication() {
      case $(call_etcd 127.0.0.1 user list 2>&1 >/dev/null && echo open) in
        open)
          echo "$ROOT_PASSWORD" | call_etcd 127.0.0.1 user add root --interactive=false
          call_etcd 127.0.0.1 auth enable
          ;;
        *"user name is empty"*)
          [ -e /data/backup-password ] || return 0
          echo "$ROOT_PASSWORD" |
            ROOT_PASSWORD=$(cat /data/backup-password) call_as_root 127.0.0.1 user passwd root --interactive=false
          call_as_root 127.0.0.1 user list && rm /data/backup-password
          ;;
        *) return 1 ;;
      esac
    }

    # The data of the definition `etcd` lists plain peer URLs, which only a quorum can change.
    select_peer_listener() {
      if [ -e /data/peer-tls ] || ! has_data || [ "$KB_REPLICA_COUNT" = 1 ] || find_leader; then
        touch /data/peer-tls
        ETCD_LISTEN_PEER_URLS=https://0.0.0.0:2380
      else
        ETCD_LISTEN_PEER_URLS=http://0.0.0.0:2380
      fi
    }

    update_peer_url() {
      [ -e /data/peer-tls ] || return 0
      find_leader || return 1
      member=$(find_member "$KB_POD_NAME")
      case $member in
        *", http://$KB_POD_NAME.$DOMAIN:2380,"*)
          call_as_root "$leader" member update "${member%%,*}" --peer-urls "$ETCD_INITIAL_ADVERTISE_PEER_URLS"
          ;;
      esac
    }

    trap exit TERM
    while true; do
      until prepare_member; do sleep 1; done
      select_peer_listener
      rm -f /tmp/waiting-to-join /data/replacing
      etcd &
      server_pid=$!
      { until enable_authentication >/dev/null 2>&1; do sleep 1; done && touch /tmp/authentication-enabled; } &
      helper_pid=$!
      until update_peer_url >/dev/null 2>&1; do sleep 1; done &
      updater_pid=$!
      trap 'kill $server_pid; wait $server_pid; exit' TERM
      # etcd also exits when it is removed from the group. The pod then waits to be added again.
      wait $server_pid || true
      trap exit TERM
      kill $helper_pid $updater_pid 2>/dev/null || true
      find_leader && [ -z "$(find_member "$KB_POD_NAME")" ] || exit 1
    done

  ready.sh: |
    #!/bin/sh
    # A member is ready once it knows a leader and requires a password. The controller adds only a ready pod to the group.
    . /scripts/common.sh
    [ ! -e /tmp/waiting-to-join ] || exit 0
    metrics=$(read_metrics 127.0.0.1 | grep '^etcd_server_')
    echo "$metrics" | grep -qx 'etcd_server_has_leader 1'
    [ -e /tmp/authentication-enabled ] || echo "$metrics" | grep -qx 'etcd_server_is_learner 1'

  member.sh: |
    #!/bin/sh
    # member.sh join|promote|leave|lead: retries until the leader's list of members shows the result.
    . /scripts/common.sh
    action=$1
    target=${KB_RSM_TARGET_HOST%%.*}

    run_action() {
      find_leader || return 1
      member=$(find_member "$target")
      case $action/$member in
        join/?* | promote/*", false" | leave/) return ;;
        join/) call_as_root "$leader" member add "$target" --learner --peer-urls "$(format_peer_url "$target")" ;;
        # etcd rejects this until the learner has caught up.
        promote/?*) call_as_root "$leader" member promote "${member%%,*}" ;;
        leave/?*) call_as_root "$leader" member remove "${member%%,*}" ;;
        # This command reads its settings twice, and then rejects those that came from variables.
        lead/?*) is_leader "$target.$DOMAIN" || call_etcd "$leader" --user "root:$ROOT_PASSWORD" move-leader "${member%%,*}" ;;
        *) return 1 ;;
      esac
    }

    wait_until 100 run_action || { log "$target could not $action"; exit 1; }

  has-data.sh: |
    #!/bin/sh
    . /scripts/common.sh
    keys=$(call_as_root 127.0.0.1 get "" --from-key --keys-only --limit 1)
    [ -n "$keys" ] && echo true || echo false

  backup.sh: |
    #!/bin/sh
    # A snapshot includes root's password. A private copy of the server replaces it with one that belongs to the backup
    # alone, and a database that is restored from the backup replaces that with its own.
    . /scripts/common.sh
    cd "$KB_BACKUP_DIR"
    rm -rf snapshot.db copy

    call_as_root "$KB_RSM_LEADER_HOST" snapshot save taken.db
    restore_snapshot taken.db --data-dir copy
    rm taken.db
    # The copy can run in the pod of a member, whose ports are in use.
    SCHEME=http CLIENT_PORT=12379
    etcd --data-dir copy --listen-peer-urls http://127.0.0.1:12380 \
      --listen-client-urls http://127.0.0.1:12379 --advertise-client-urls http://127.0.0.1:12379 &
    server_pid=$!
    trap 'kill $server_pid; wait; rm -rf copy' EXIT
    wait_until 120 call_as_root 127.0.0.1 user list
    password=$(cat /proc/sys/kernel/random/uuid)
    echo "$password" | tee password | call_as_root 127.0.0.1 user passwd root --interactive=false
    ROOT_PASSWORD=$password call_as_root 127.0.0.1 snapshot save snapshot.db
    sync password

  restore.sh: |
    #!/bin/sh
    . /scripts/common.sh
    rm -rf /data/restored
    restore_snapshot "$KB_BACKUP_DIR/snapshot.db" --data-dir /data/restored --name "$KB_POD_NAME" \
      --initial-cluster "$(format_initial_cluster)" --initial-advertise-peer-urls "$(format_peer_url "$KB_POD_NAME")"
    cp "$KB_BACKUP_DIR/password" /data/backup-password
    touch /data/peer-tls
    rm -rf /data/etcd
    mv /data/restored /data/etcd
