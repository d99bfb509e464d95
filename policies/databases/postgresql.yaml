# PostgreSQL under Patroni, which stores its leader lock in the member's Kubernetes API. See docs/postgresql.md.
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata:
  name: postgresql-patroni
spec:
  type: postgresql
  connectionCredential:
    username: app
    password: $(RANDOM_PASSWD)
    database: app
    host: $(SVC_FQDN)
    port: $(SVC_PORT_postgresql)
  componentDefs:
  - name: postgresql
    characterType: postgresql
    workloadType: Replication
    service:
      ports:
      - {name: postgresql, port: 5432, targetPort: postgresql}
    monitor:
      exporterConfig: {scrapePort: metrics, scrapePath: /metrics}
    volumeTypes:
    - {name: data, type: data}
    configSpecs:
    - name: config
      volumeName: config
      templateRef: postgresql-patroni-config
      namespace: pennant-system
      constraintRef: postgresql-patroni
      keys: [postgresql.conf]
    scriptSpecs:
    - {name: scripts, volumeName: scripts, templateRef: postgresql-patroni-scripts, namespace: pennant-system, defaultMode: 0555}
    rsmSpec:
      roles:
      - {name: primary, accessMode: ReadWrite, isLeader: true}
      - {name: secondary, accessMode: Readonly}
      roleProbe: {builtinHandlerName: patroni}
      memberUpdateStrategy: Serial
      membershipReconfiguration:
        switchoverAction: {image: "pennant-postgresql:17", command: [/scripts/instance.py, switchover]}
    pennant:
      agent: postgresql
      restoresBackupsOf: [postgresql]
      monitorContainers: [exporter]
      peerTls: true
      peerPorts: [patroni]
      inheritResources: true
      logins:
      - {name: superuser, username: postgres, rotate: true}
      - {name: patroni, username: patroni, rotate: true}
      reload:
      - {configSpec: config, command: [/scripts/instance.py, reload]}
      backup: {command: [/scripts/backup.sh]}
      restore: {command: [/scripts/restore.sh]}
      hasData: [/scripts/has-data.sh]
    podSpec:
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: postgresql
        imagePullPolicy: IfNotPresent
        command: [/scripts/start.sh]
        ports:
        - {name: postgresql, containerPort: 5432}
        - {name: patroni, containerPort: 8008}
        env:
        - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
        - {name: PATRONICTL_CONFIG_FILE, value: /run/postgresql/private/patroni.json}
        - {name: PGUSER, value: postgres}
        - {name: PGCONNECT_TIMEOUT, value: "10"}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        lifecycle:
          # Writes pause during the shutdown checkpoint, which this one shortens.
          preStop: {exec: {command: [sh, -c, "timeout 60 psql -Xqc CHECKPOINT || true"]}}
        # Copying or recovering a large database takes hours, and a restart would only begin it again.
        startupProbe: {exec: {command: [/scripts/ready.sh]}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 1000000}
        readinessProbe: {exec: {command: [/scripts/ready.sh]}, periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 6}
        # A Patroni that hangs cannot demote its server.
        livenessProbe:
          httpGet: {path: /liveness, port: patroni, scheme: HTTPS}
          periodSeconds: 10
          timeoutSeconds: 5
          terminationGracePeriodSeconds: 5
        volumeMounts:
        - {name: data, mountPath: /var/lib/postgresql/data}
        - {name: config, mountPath: /etc/postgresql}
        - {name: scripts, mountPath: /scripts}
        - {name: run, mountPath: /run/postgresql}
        - {name: shared-memory, mountPath: /dev/shm}
      - name: exporter
        imagePullPolicy: IfNotPresent
        command: [prometheus-postgres-exporter]
        ports:
        - {name: metrics, containerPort: 9187}
        env:
        - {name: DATA_SOURCE_NAME, value: "host=/run/postgresql user=postgres dbname=postgres sslmode=disable"}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: run, mountPath: /run/postgresql}
      volumes:
      - {name: run, emptyDir: {medium: Memory}}
      - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterVersion
metadata:
  name: postgresql-17
  annotations:
    pennant.dev/major-version: "17"
spec:
  clusterDefinitionRef: postgresql-patroni
  componentVersions:
  - componentDefRef: postgresql
    versionsContext:
      containers:
      - {name: postgresql, image: "pennant-postgresql:17"}
      - {name: exporter, image: "pennant-postgresql:17"}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ConfigConstraint
metadata:
  name: postgresql-patroni
spec:
  formatterConfig: {format: properties}
  dynamicParameters: ["*"]
  # SELECT name FROM pg_settings WHERE context = 'postmaster', with the extensions that need preloading.
  staticParameters: [
    autovacuum_freeze_max_age, autovacuum_max_workers, autovacuum_multixact_freeze_max_age, bonjour, bonjour_name,
    commit_timestamp_buffers, data_sync_retry, debug_io_direct, dynamic_shared_memory_type, event_source,
    huge_page_size, huge_pages, ignore_invalid_pages, jit_provider, logging_collector, max_connections,
    max_files_per_process, max_locks_per_transaction, max_logical_replication_workers, max_notify_queue_pages,
    max_pred_locks_per_transaction, max_prepared_transactions, max_replication_slots, max_wal_senders,
    max_worker_processes, min_dynamic_shared_memory, multixact_member_buffers, multixact_offset_buffers,
    notify_buffers, pg_prewarm.autoprewarm, pg_stat_statements.max, reserved_connections, serializable_buffers,
    shared_buffers, shared_memory_type, shared_preload_libraries, subtransaction_buffers,
    superuser_reserved_connections, trace_connection_negotiation, track_activity_query_size, track_commit_timestamp,
    transaction_buffers, wal_buffers, wal_decode_buffer_size, wal_level, wal_log_hints]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgresql-patroni-config
  namespace: pennant-system
data:
  # The server never reads this file. It reads a copy that instance.py has validated.
  postgresql.conf: |
    {{- $mebibytes := div (getContainerMemory (index .podSpec.containers 0)) 1048576 -}}
    pennant.replicas = '{{ .component.replicas }}'
    pennant.memory_limit_mb = '{{ $mebibytes }}'
    {{- if gt $mebibytes 0 }}
    shared_buffers = '{{ div $mebibytes 4 }}MB'
    effective_cache_size = '{{ div (mul $mebibytes 3) 4 }}MB'
    {{- end }}
    {{- $volumeMebibytes := 4096 }}
    {{- if hasKey .component "volumeClaimTemplates" }}
    {{- $volumeMebibytes = div (getComponentPVCSizeByName .component "data") 1048576 }}
    {{- end }}
    max_slot_wal_keep_size = '{{ div $volumeMebibytes 4 }}MB'
    max_wal_size = '{{ max 64 (min 1024 (div $volumeMebibytes 8)) }}MB'
    huge_pages = 'off'
    log_line_prefix = '%m [%p] %q%u@%d '
    wal_retrieve_retry_interval = '1s'
    wal_receiver_timeout = '10s'
    wal_sender_timeout = '10s'
    {{- if hasKey .cluster.metadata "annotations" }}
    {{- range $key, $value := .cluster.metadata.annotations }}
    {{- if hasPrefix "postgresql.pennant.dev/" $key }}
    {{- $name := lower (trimPrefix "postgresql.pennant.dev/" $key) }}
    {{- if regexMatch "^(archive_(command|library|mode|timeout)|cluster_name|(config|external_pid|hba|ident)_file|data_directory|hot_standby|include.*|listen_addresses|pennant[.].*|port|primary_.*|recovery_(min_apply_delay|target.*)|restore_command|ssl|ssl_(ca|cert|key)_file|synchronous_standby_names|unix_socket_.*)$" $name }}
    {{- fail (printf "annotation %s: the parameter is reserved for Patroni and Pennant" $key) }}
    {{- end }}
    {{ $name }} = '{{ $value | trimAll "\n" | replace "\\" "\\\\" | replace "'" "''" | replace "\n" "\\n" }}'
    {{- end }}
    {{- end }}
    {{- end }}
  pg_hba.conf: |
    local     all                  all                     trust
    local     replication          all                     trust
    hostssl   replication,postgres replicator all          cert map=replication
    host      all                  all        127.0.0.1/32 scram-sha-256
    host      all                  all        ::1/128      scram-sha-256
    hostssl   all                  all        all          scram-sha-256
    {{- if not .component.tls }}
    hostnossl all                  all        all          scram-sha-256
    {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgresql-patroni-scripts
  namespace: pennant-system
data:
  start.sh: |
    #!/bin/bash
    set -euo pipefail
    trap exit INT TERM

    # A pod that was deleted by force may still be running on this volume.
    exec 9>"${PGDATA%/*}/lock"
    until flock --nonblock 9; do sleep 1; done

    # initdb and the server require a passwd entry, which an assigned user id lacks.
    if ! id -un &>/dev/null; then
      echo "postgres:x:$(id -u):$(id -g)::/tmp:/bin/sh" >/tmp/passwd
      echo "postgres:x:$(id -g):" >/tmp/group
      export LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD=/tmp/passwd NSS_WRAPPER_GROUP=/tmp/group
    fi

    # A database with a ReplicationPolicy has these scripts. See replication.yaml.
    # shellcheck source=/dev/null
    [[ ! -d /etc/pennant-replication ]] || source /etc/pennant-replication/start.sh

    /scripts/instance.py prepare &
    wait $!
    /scripts/maintain.sh 9>&- &
    exec patroni /run/postgresql/private/patroni.json

  maintain.sh: |
    #!/bin/bash
    # Applies changes of the mounted Secrets, and repairs a replica or a primary whose replication has stopped.
    shopt -s nullglob
    read_secrets() { stat --format %N /etc/logins/*/..data /etc/pki/tls/..data; }

    # A server does not start if its newest timeline is one that reserve_timeline skipped before a failed promotion.
    delete_skipped_timelines() {
      local files=("$PGDATA"/pg_wal/*.history) index
      for ((index = ${#files[@]} - 1; index >= 0; index--)); do
        [[ $(<"${files[index]}") == *"skipped by Pennant" ]] || return 0
        rm -f "${files[index]}" "$PGDATA/pg_wal/archive_status/${files[index]##*/}".*
      done
    }

    # Patroni writes this value when commits require a replica and none is connected.
    is_waiting_for_replica() {
      # A standby in another cluster also satisfies it, so the replicas may lack acknowledged commits.
      [[ ! -d /etc/pennant-replication ]] || return 1
      [[ -e $PGDATA/postmaster.pid && ! -e $PGDATA/standby.signal && $(<"$PGDATA/postgresql.conf") == *"'ANY 1 (*)'"* ]]
    }

    applied=$(read_secrets)
    for ((iteration = 1; ; iteration++)); do
      [[ -e $PGDATA/postmaster.pid ]] || delete_skipped_timelines
      sleep 2
      if is_waiting_for_replica; then /scripts/instance.py step-down-if-isolated; fi
      mounted=$(read_secrets)
      if [[ $mounted != "$applied" ]] && /scripts/instance.py apply-secrets; then applied=$mounted; fi
      if ((iteration % 10 == 0)) && [[ -e $PGDATA/standby.signal && $(psql -XAtc "SELECT count(*)
        FROM pg_stat_wal_receiver WHERE status = 'streaming'" 2>/dev/null) == 0 ]]; then
        /scripts/instance.py repair-replica
      fi
    done

  ready.sh: |
    #!/bin/bash
    set -e
    is_ready=$(psql -XAtc "SELECT NOT pg_is_in_recovery() OR EXISTS (SELECT FROM pg_stat_wal_receiver
      WHERE status = 'streaming' AND latest_end_lsn - pg_last_wal_replay_lsn() < 16 * 1024 * 1024)")
    # Without a leader, a replica still serves reads, and must be ready when it is promoted.
    [[ $is_ready == t ]] || curl --silent --fail --insecure --max-time 5 https://127.0.0.1:8008/patroni |
      grep --quiet -e '"cluster_unlocked": true' -e '"role": "standby_leader"'

  instance.py: |
    #!/usr/bin/python3
    """Configures Patroni, and implements its hooks and Pennant's actions. Patroni makes every election."""

    import base64
    import fcntl
    import hashlib
    import hmac
    import json
    import os
    import re
    import shutil
    import signal
    import socket
    import ssl
    import subprocess
    import sys
    import tempfile
    import time
    import urllib.error
    import urllib.parse
    import urllib.request
    from concurrent.futures import ThreadPoolExecutor
    from contextlib import suppress
    from pathlib import Path
    from typing import Any

    type JsonObject = dict[str, Any]

    POD_NAME = os.environ["KB_POD_NAME"]
    GROUP_NAME = os.environ["KB_CLUSTER_COMP_NAME"]
    SCOPE = f"{GROUP_NAME}-patroni"
    SCOPE_LABEL = "pennant.dev/patroni-scope"
    ROLE_LABEL = "kubeblocks.io/role"
    SWITCHOVER_ANNOTATION = "pennant.dev/switchover-deadline"
    TIMELINE_ANNOTATION = "pennant.dev/last-timeline"
    DATA_DIRECTORY = Path(os.environ["PGDATA"])
    PRIVATE_DIRECTORY = Path("/run/postgresql/private")
    TLS_DIRECTORY = Path("/etc/pki/tls")
    DESIRED_PARAMETERS = Path("/etc/postgresql/postgresql.conf")
    VALID_PARAMETERS = DATA_DIRECTORY.parent / ".parameters.conf"
    LOCAL_API_URL = "https://127.0.0.1:8008/patroni"
    REPLICATION_USER = "replicator"
    # A replica cannot run with a lower value of these than its primary.
    ORDERED_PARAMETERS = {
        "max_connections",
        "max_locks_per_transaction",
        "max_prepared_transactions",
        "max_wal_senders",
        "max_worker_processes",
    }
    # Patroni reads these only from its store.
    STORED_PARAMETERS = ORDERED_PARAMETERS | {
        "max_replication_slots",
        "track_commit_timestamp",
        "wal_keep_size",
        "wal_level",
        "wal_log_hints",
    }
    # Patroni would silently replace a lower value with its default.
    PATRONI_MINIMUMS = {
        "max_connections": 25,
        "max_locks_per_transaction": 32,
        "max_replication_slots": 4,
        "max_wal_senders": 3,
        "max_worker_processes": 2,
        "wal_keep_size": 16,
    }
    # Patroni, probes and backups must not inherit an application's session defaults. A replica, for one, rejects every
    # query at the isolation level `serializable`.
    ADMINISTRATIVE_SESSION_STATEMENTS = [
        f"ALTER ROLE postgres IN DATABASE postgres SET {setting};"
        for setting in (
            "default_transaction_isolation = 'read committed'",
            "default_transaction_read_only = off",
            "idle_in_transaction_session_timeout = 0",
            "idle_session_timeout = 0",
            "lock_timeout = 0",
            "statement_timeout = 0",
            "transaction_timeout = 0",
        )
    ]
    STORED_SETTINGS = {
        # 20 is Patroni's minimum, and must be at least loop_wait + 2 * retry_timeout.
        "ttl": 20,
        "loop_wait": 2,
        "retry_timeout": 6,
        "primary_start_timeout": 0,
        "failsafe_mode": True,
        "synchronous_mode": "quorum",
        "check_timeline": True,
        # The quorum proves that a candidate has every acknowledged commit, however much other WAL it lacks.
        "maximum_lag_on_failover": 2**62,
    }


    def log(message: str) -> None:
        print(f"pennant: {message}", file=sys.stderr, flush=True)


    def run_command(*arguments: str | Path, stdin: str | None = None) -> str:
        return subprocess.run(arguments, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


    def run_sql(statements: str, connection: str = "dbname=postgres") -> str:
        # These sessions must not wait for a replica, or log a password.
        options = (
            "-c synchronous_commit=local -c default_transaction_read_only=off -c statement_timeout=10s"
            " -c log_statement=none -c log_min_duration_statement=-1 -c log_min_error_statement=panic"
            " -c pg_stat_statements.track_utility=off"
        )
        return run_command("psql", "-XAtqw", "-vON_ERROR_STOP=1", f"{connection} options='{options}'", stdin=statements)


    def quote_literal(text: str) -> str:
        return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


    def quote_identifier(text: str) -> str:
        return '"' + text.replace('"', '""') + '"'


    def write_file(path: Path, text: str) -> None:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".new", delete=False) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)


    def read_login(name: str) -> JsonObject:
        return {key: Path("/etc/logins", name, key).read_text() for key in ("username", "password")}


    def format_host(address: str) -> str:
        return f"[{address}]" if ":" in address else address


    def send_request(
        url: str, headers: JsonObject, context: ssl.SSLContext, method: str, body: Any, timeout: int
    ) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with opener.open(urllib.request.Request(url, data, headers, method=method), timeout=timeout) as response:
            return bytes(response.read())


    def call_kubernetes(path: str, patch: JsonObject | None = None) -> Any:
        account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
        server = f"{format_host(os.environ['KUBERNETES_SERVICE_HOST'])}:{os.environ['KUBERNETES_SERVICE_PORT']}"
        url = f"https://{server}/api/v1/namespaces/{os.environ['KB_NAMESPACE']}/{path}"
        token = (account / "token").read_text()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(account / "ca.crt")
        return json.loads(send_request(url, headers, context, "PATCH" if patch else "GET", patch, 5))


    def call_patroni(api_url: str, endpoint: str, body: JsonObject | None = None) -> bytes:
        login = "{username}:{password}".format(**read_login("patroni"))
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(TLS_DIRECTORY / "ca.crt")
        context.check_hostname = False  # Pods are addressed by IP, so that a failover needs no DNS.
        method, timeout = ("GET", 3) if body is None else ("POST", 60)
        return send_request(api_url.removesuffix("patroni") + endpoint, headers, context, method, body, timeout)


    def read_store(key: str) -> JsonObject:
        return dict(call_kubernetes(f"configmaps/{SCOPE}-{key}")["metadata"].get("annotations", {}))


    def is_standby_cluster() -> bool:
        """Whether this group's leader streams from another cluster."""
        return "standby_cluster" in json.loads(read_store("config").get("config", "{}"))


    def list_pods() -> dict[str, JsonObject]:
        """Returns the metadata of each pod of the group, with Patroni's member data under `status`."""
        pods = [pod["metadata"] for pod in call_kubernetes(f"pods?labelSelector={SCOPE_LABEL}%3D{SCOPE}")["items"]]
        return {
            pod["name"]: {**pod, "status": json.loads(pod.get("annotations", {}).get("status", "{}"))} for pod in pods
        }


    def parse_parameters(text: str) -> dict[str, str]:
        return dict(re.findall(r"^\s*([\w.]+)\s*=\s*'?(.*?)'?\s*$", text, re.MULTILINE))


    def extract_causes(server_log: str, directory: str, levels: str) -> str:
        causes = re.findall(rf"(?:{levels}): +(.*)", server_log.replace(f"{directory}/", ""))
        return "; ".join(cause for cause in causes if "contains errors" not in cause)


    def needs_trial_start(parameters: dict[str, str]) -> bool:
        """Whether a changed value can name something, such as a file or a cipher, that only a running server uses."""
        valid = parse_parameters(VALID_PARAMETERS.read_text()) if VALID_PARAMETERS.exists() else {}
        return any(
            value != valid.get(name) and not re.fullmatch(r"off|(?!1$)-?[\d.]+ *[A-Za-z]{0,3}", value)
            for name, value in parameters.items()
            if name not in ("log_line_prefix", "pennant.replicas")
        )


    def find_start_error(text: str) -> str | None:
        """Starts an empty server with the configuration file `text`, and returns why it accepts no connection."""
        with tempfile.TemporaryDirectory() as directory:
            run_command("initdb", "--pgdata", directory, "--username=postgres", "--auth=trust", "--no-sync")
            settings = {
                "listen_addresses": "",
                "unix_socket_directories": directory,
                "shared_buffers": "16MB",
                "ssl": "on",
                "ssl_cert_file": PRIVATE_DIRECTORY / "tls.crt",
                "ssl_key_file": PRIVATE_DIRECTORY / "tls.key",
            }
            overrides = "".join(f"\n{name} = '{value}'" for name, value in settings.items())
            Path(directory, "postgresql.conf").write_text(f"{text}{overrides}\n")
            log_path = Path(directory, "start.log")
            control = ["pg_ctl", "--pgdata", directory, "--log", str(log_path)]
            try:
                for command in ([*control, "start"], ["psql", "-Xw", "--host", directory, "--command", ""]):
                    result = subprocess.run(command, capture_output=True, text=True, check=False)
                    if result.returncode:
                        output = result.stderr if command[0] == "psql" else log_path.read_text(errors="replace")
                        # Without a cause, the start timed out or the server was killed.
                        if cause := extract_causes(output, directory, "FATAL"):
                            return cause
                        result.check_returncode()
            finally:
                subprocess.run([*control, "stop", "--mode=immediate"], capture_output=True, check=False)
        return None


    def find_parameter_error(text: str) -> str | None:
        """Returns why the server would not start with the configuration file `text`."""
        parameters = parse_parameters(text)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "postgresql.conf").write_text(text)
            Path(directory, "postgresql.auto.conf").touch()
            setting = "data_directory"
            if has_data():
                # With a control file, the server also loads libraries and checks combinations of parameters.
                setting = "shared_memory_size"
                Path(directory, "global").mkdir()
                for name in ("PG_VERSION", "global/pg_control"):
                    shutil.copy(DATA_DIRECTORY / name, Path(directory, name))
            libraries = (parameters.get(f"{scope}_preload_libraries") for scope in ("shared", "session"))
            preload = "--shared_preload_libraries=" + ",".join(filter(None, libraries))
            command = ["postgres", "-C", setting, "-D", directory, preload]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode < 0:
            raise subprocess.CalledProcessError(result.returncode, command)
        if result.returncode:
            return extract_causes(result.stderr, directory, "LOG|FATAL|HINT|DETAIL") or result.stderr.strip()
        memory_limit = int(parameters.get("pennant.memory_limit_mb", 0))
        if parameters.get("wal_level", "").lower() == "minimal":
            return 'Patroni does not accept "minimal" for parameter "wal_level"'
        if setting == "shared_memory_size" and 0 < memory_limit <= int(result.stdout):
            return f"shared memory of {int(result.stdout)} MB exceeds the memory limit of {memory_limit} MB"
        for name in sorted(PATRONI_MINIMUMS.keys() & parameters.keys()):
            # The server prints the value in its base unit.
            options = ("-D", "/tmp", "--config_file=/dev/null", f"--{name}={parameters[name]}")
            value = run_command("postgres", "-C", name, *options)
            if int(value) < PATRONI_MINIMUMS[name]:
                return f'Patroni does not accept less than {PATRONI_MINIMUMS[name]} for parameter "{name}"'
        return find_start_error(text) if needs_trial_start(parameters) else None


    def write_stored_config(parameters: dict[str, str]) -> bool:
        """Merges our settings into Patroni's store. Returns false while strict mode must wait for a replica."""
        metadata = call_kubernetes(f"configmaps/{SCOPE}-config")["metadata"]
        previous = metadata.get("annotations", {}).get("config", "{}")
        config = {**json.loads(previous), **STORED_SETTINGS}
        # With two pods, strict mode would block writes whenever one is down. Without it, Patroni records that the
        # replica is behind before the primary commits alone, and does not promote that replica.
        needs_strict_mode = int(parameters.get("pennant.replicas", 0)) >= 3
        config["synchronous_mode_strict"] = needs_strict_mode and bool(
            config.get("synchronous_mode_strict") or "standby_cluster" in config or read_store("sync").get("sync_standby")
        )
        config["postgresql"] = {
            **config.get("postgresql", {}),
            "use_pg_rewind": True,
            "use_slots": True,
            "parameters": {name: parameters[name] for name in sorted(STORED_PARAMETERS & parameters.keys())},
        }
        if config != json.loads(previous):
            patch = {"resourceVersion": metadata["resourceVersion"], "annotations": {"config": json.dumps(config)}}
            call_kubernetes(f"configmaps/{SCOPE}-config", {"metadata": patch})
        return bool(config["synchronous_mode_strict"] == needs_strict_mode)


    def write_patroni_config() -> None:
        # The server and libpq reject a private key that others can read, as they can the mounted one.
        PRIVATE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
        for name in ("tls.crt", "tls.key"):
            write_file(PRIVATE_DIRECTORY / name, (TLS_DIRECTORY / name).read_text())
        authority, certificate, key = (
            f"{TLS_DIRECTORY}/ca.crt",
            f"{PRIVATE_DIRECTORY}/tls.crt",
            f"{PRIVATE_DIRECTORY}/tls.key",
        )
        subject = run_command("openssl", "x509", "-in", certificate, "-noout", "-subject", "-nameopt", "multiline,utf8")
        common_name = re.search(r"commonName += (.+)", subject)
        if not common_name:
            sys.exit("pennant: tls.crt has no common name, which replicas need to log in")
        write_file(
            PRIVATE_DIRECTORY / "pg_ident.conf", f"replication {quote_identifier(common_name[1])} {REPLICATION_USER}\n"
        )
        verification = {"sslmode": "verify-ca", "sslrootcert": authority}
        replication_login = {"username": REPLICATION_USER, "sslcert": certificate, "sslkey": key, **verification}
        address = format_host(os.environ["KB_POD_IP"])
        listen_address = "[::]" if ":" in address else "0.0.0.0"
        # The arguments are the event and the role. Starting Python for a replica would slow down a switchover.
        callback = """sh -c 'test "$1" != primary || exec /scripts/instance.py handle-role'"""
        config = {
            "scope": SCOPE,
            "name": POD_NAME,
            "log": {"traceback_level": "DEBUG"},
            "kubernetes": {
                "namespace": os.environ["KB_NAMESPACE"],
                "labels": {"app.kubernetes.io/instance": os.environ["KB_CLUSTER_NAME"]},
                "scope_label": SCOPE_LABEL,
                "role_label": ROLE_LABEL,
                "leader_label_value": "primary",
                "follower_label_value": "secondary",
                # An API server that is starting can return these, which would otherwise demote the primary.
                "retriable_http_codes": [401, 403, 429],
            },
            "restapi": {
                "listen": f"{listen_address}:8008",
                "connect_address": f"{address}:8008",
                "certfile": certificate,
                "keyfile": key,
                "authentication": read_login("patroni"),
            },
            # With a client certificate, `insecure` skips only the check of the host name.
            "ctl": {"cacert": authority, "certfile": certificate, "keyfile": key, "insecure": True},
            "watchdog": {"mode": "off"},
            "postgresql": {
                "listen": "*:5432",
                "connect_address": f"{address}:5432",
                "data_dir": str(DATA_DIRECTORY),
                "custom_conf": str(VALID_PARAMETERS),
                "pgpass": f"{PRIVATE_DIRECTORY}/pgpass",
                "use_unix_socket": True,
                "use_unix_socket_repl": True,
                "authentication": {
                    "superuser": {**read_login("superuser"), **verification},
                    "replication": replication_login,
                    "rewind": replication_login,
                },
                "callbacks": {"on_start": callback, "on_role_change": callback},
                "pre_promote": "/scripts/instance.py prepare-promotion",
                "basebackup": {"checkpoint": "fast"},
                "remove_data_directory_on_rewind_failure": True,
                "parameters": {
                    "unix_socket_directories": "/run/postgresql",
                    "hba_file": "/etc/postgresql/pg_hba.conf",
                    "ident_file": f"{PRIVATE_DIRECTORY}/pg_ident.conf",
                    "ssl": "on",
                    "ssl_ca_file": authority,
                    "ssl_cert_file": certificate,
                    "ssl_key_file": key,
                    # Always on, so that enabling backups needs no restart.
                    "archive_mode": "on",
                    "archive_timeout": 60,
                    # pgBackRest refuses to back up unless the command contains its name.
                    "archive_command": "test ! -e /etc/pennant/archive-wal || /etc/pennant/archive-wal %p # pgbackrest",
                },
            },
        }
        write_file(PRIVATE_DIRECTORY / "patroni.json", json.dumps(config))


    def has_data() -> bool:
        return (DATA_DIRECTORY / "global/pg_control").exists()


    def exit_with_reason(reason: str, message: str) -> None:
        Path("/dev/termination-log").write_text(reason)
        sys.exit(f"pennant: {message}")


    def is_data_lost(replica_count: int) -> bool:
        """The empty-primary guard: whether the group has had data that this empty pod cannot copy."""
        if read_store("sync").get("leader"):
            return replica_count == 1 and len(list_pods()) == 1
        return bool(read_store("config").get("initialize") or (os.environ.get("KB_LEADER") and replica_count > 1))


    def may_start_first() -> bool:
        """An empty store does not say which replicas are behind, so only the last primary starts without a user's order."""
        if Path("/tmp/promote").exists():
            return has_data()
        is_replica = (DATA_DIRECTORY / "standby.signal").exists() and not read_store("config").get("initialize")
        return not is_replica and (os.environ.get("KB_LEADER") or f"{GROUP_NAME}-0") == POD_NAME


    def join_group() -> bool:
        """Returns whether Patroni may start. It has no `bootstrap` section, so only this creates a database."""
        if is_standby_cluster():
            return True
        is_established = bool(read_store("sync").get("leader"))
        if not is_established and not may_start_first():
            return False
        if not has_data() and is_data_lost(int(os.environ["KB_REPLICA_COUNT"])):
            exit_with_reason("DataLost", "the volume is empty, and the database has had data")
        if not has_data() and not is_established:
            directory = DATA_DIRECTORY.with_suffix(".new")
            shutil.rmtree(directory, ignore_errors=True)
            run_command(
                "initdb",
                "--pgdata",
                directory,
                "--username=postgres",
                "--encoding=UTF8",
                "--data-checksums",
                "--auth=reject",
            )
            # Patroni needs this role before the first promotion.
            statements = [f"CREATE ROLE {REPLICATION_USER} LOGIN REPLICATION", *ADMINISTRATIVE_SESSION_STATEMENTS, ""]
            command = ("postgres", "--single", "-D", directory, "--exit_on_error=on", "postgres")
            run_command(*command, stdin="\n".join(statements))
            directory.replace(DATA_DIRECTORY)
        return True


    def release_stale_lock() -> None:
        """The caller knows that this pod's server has ended, so a failover need not wait for Patroni to start."""
        try:
            metadata = call_kubernetes(f"configmaps/{SCOPE}-leader")["metadata"]
            if metadata.get("annotations", {}).get("leader") == POD_NAME:
                patch = {"resourceVersion": metadata["resourceVersion"], "annotations": {"leader": None}}
                call_kubernetes(f"configmaps/{SCOPE}-leader", {"metadata": patch})
        except OSError as error:
            log(f"cannot release the leader lock: {error}")


    def prepare_instance() -> None:
        if has_data():
            release_stale_lock()
            data_version = (DATA_DIRECTORY / "PG_VERSION").read_text().strip()
            server_version = re.findall(r"\d+", run_command("postgres", "--version"))[0]
            if data_version != server_version:
                exit_with_reason(
                    "MajorVersionChanged", f"cannot change the major version from {data_version} to {server_version}"
                )
            DATA_DIRECTORY.chmod(0o700)  # A volume's fsGroup opens it up.
            # Its process id means nothing in a new container, and the volume's lock excludes another server.
            (DATA_DIRECTORY / "postmaster.pid").unlink(missing_ok=True)
        elif (DATA_DIRECTORY / "backup_label").exists():
            log("deleting an incomplete base backup")
            shutil.rmtree(DATA_DIRECTORY)
        Path("/run/postgresql/.s.PGSQL.5432.lock").unlink(missing_ok=True)
        write_patroni_config()
        while True:
            try:
                if join_group():
                    select_parameters()
                    return
            except OSError as error:
                log(f"cannot prepare the instance; retrying: {error}")
            time.sleep(1)


    def select_parameters() -> None:
        """Installs the desired parameters, or else the last valid ones."""
        desired = DESIRED_PARAMETERS.read_text()
        text = desired
        if error := find_parameter_error(desired):
            log(f"starting with the last valid parameters: {error}")
            text = VALID_PARAMETERS.read_text() if VALID_PARAMETERS.exists() else ""
            # Without data, the pod could not validate them completely.
            text = "" if find_parameter_error(text) else text
        write_file(VALID_PARAMETERS, text)
        if (has_data() and not error) or "config" not in read_store("config"):
            write_stored_config(parse_parameters(text))


    def restart_with_lowered_parameters() -> bool:
        """After an update, restarts one server that had to keep a higher value, the primary first."""
        pods = list_pods()
        # A standby cluster is updated before the primary's, so a restart could not lower anything yet.
        if is_standby_cluster() or len({pod["labels"]["controller-revision-hash"] for pod in pods.values()}) > 1:
            return False
        for name, pod in sorted(pods.items(), key=lambda item: item[1]["labels"].get(ROLE_LABEL) != "primary"):
            changes = pod["status"].get("pending_restart_reason", {})
            if any(
                int(changes[key]["new_value"]) < int(changes[key]["old_value"])
                for key in ORDERED_PARAMETERS & changes.keys()
            ):
                log(f"restarting {name} with lowered parameters")
                call_patroni(pod["status"]["api_url"], "restart", {"restart_pending": True, "timeout": 300})
                return True
        return False


    def reload_parameters() -> None:
        """Exits with an error, so that the operator runs it again, until the parameters are in effect."""
        text = DESIRED_PARAMETERS.read_text()
        if error := find_parameter_error(text):
            print(f"invalid configuration: {error}")
            return
        if text != VALID_PARAMETERS.read_text():
            write_file(VALID_PARAMETERS, text)
        run_command("pg_ctl", "reload")
        is_complete = write_stored_config(parse_parameters(text))
        apply_logins()
        if restart_with_lowered_parameters() or not is_complete:
            sys.exit(1)


    def compute_verifier(login: JsonObject) -> str:
        """The salt is stable, because PgBouncer reuses its clients' SCRAM keys for new server connections."""
        salt = hashlib.sha256(f"{os.environ['KB_CLUSTER_UID_POSTFIX_8']}/{login['username']}".encode()).digest()[:16]
        key = hashlib.pbkdf2_hmac("sha256", login["password"].encode(), salt, 4096)
        stored_key = hashlib.sha256(hmac.digest(key, b"Client Key", "sha256")).digest()
        fields = (salt, stored_key, hmac.digest(key, b"Server Key", "sha256"))
        return "SCRAM-SHA-256$4096:{}${}:{}".format(*(base64.b64encode(field).decode() for field in fields))


    def apply_logins() -> None:
        """On the primary, creates the logins and sets their passwords to those of the Secrets."""
        if run_sql("SELECT pg_is_in_recovery()") == "t":
            return
        application = read_login("application")
        statements = list(ADMINISTRATIVE_SESSION_STATEMENTS)
        for login in (application, read_login("superuser")):
            role, password = quote_identifier(login["username"]), quote_literal(compute_verifier(login))
            statements += [
                f"SELECT {quote_literal('CREATE ROLE ' + role)} WHERE to_regrole({quote_literal(role)}) IS NULL \\gexec",
                f"ALTER ROLE {role} LOGIN PASSWORD {password};",
            ]
        create_database = f"CREATE DATABASE app OWNER {quote_identifier(application['username'])}"
        statements += [
            # pg_rewind calls these.
            "GRANT EXECUTE ON FUNCTION pg_ls_dir(text, boolean, boolean), pg_stat_file(text, boolean),",
            f"pg_read_binary_file(text), pg_read_binary_file(text, bigint, bigint, boolean) TO {REPLICATION_USER};",
            f"SELECT {quote_literal(create_database)} WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = 'app') \\gexec",
        ]
        with (PRIVATE_DIRECTORY / "logins.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            run_sql("\n".join(statements))


    def apply_secrets() -> None:
        write_patroni_config()
        apply_logins()
        # The REST API would still expect the previous password. Process 1 forwards the signal.
        run_command("bash", "-c", "kill -HUP 1")
        run_command("pg_ctl", "reload")


    def handle_role() -> None:
        """Patroni's callback on a primary, which it terminates when the role changes again."""
        while True:
            try:
                # An unreachable former primary cannot remove its own label, and would stay in the leader Service.
                for name, pod in list_pods().items():
                    if name != POD_NAME and pod["labels"].get(ROLE_LABEL) == "primary":
                        if read_store("leader").get("leader") != POD_NAME:
                            return
                        patch = {"resourceVersion": pod["resourceVersion"], "labels": {ROLE_LABEL: None}}
                        call_kubernetes(f"pods/{name}", {"metadata": patch})
                if run_sql("SELECT pg_is_in_recovery()") == "f":
                    apply_logins()
                    return
            except (OSError, subprocess.CalledProcessError) as error:
                log(f"cannot complete the promotion; retrying: {error}")
            time.sleep(0.5)


    def verify_switchover_candidate() -> None:
        """Patroni promotes a switchover's candidate without a quorum, so it must have the old primary's last record."""
        expected = int(read_store("leader").get("optime", 0))
        received = int(run_sql("SELECT greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) - '0/0'"))
        if received < expected:
            sys.exit(
                f"pennant: refusing the promotion: the WAL ends at {received}, and the old primary's at {expected}"
            )


    def reserve_timeline(store: JsonObject) -> None:
        """Makes the promotion select a timeline id that no earlier one has, which `store` records.

        A pod that stopped right after its promotion has a timeline that the others never saw. If another promotion reused
        that id, neither Patroni nor pg_rewind would detect that the two have diverged. The server selects the first id that
        has no history file, so each used id gets a file that describes a branch which no pod can follow.
        """
        directory = DATA_DIRECTORY / "pg_wal"
        local_id = max((int(path.stem, 16) for path in directory.glob("*.history")), default=1)
        last_id = max(local_id, int(store.get("annotations", {}).get(TIMELINE_ANNOTATION, 0)))
        patch = {"resourceVersion": store["resourceVersion"], "annotations": {TIMELINE_ANNOTATION: str(last_id + 1)}}
        call_kubernetes(f"configmaps/{SCOPE}-failover", {"metadata": patch})
        for timeline_id in range(local_id + 1, last_id + 1):
            log(f"skipping timeline {timeline_id}, which an earlier promotion may have used")
            name = f"{timeline_id:08X}.history"
            write_file(directory / name, "1\t0/0\tskipped by Pennant\n")
            # A restore finds the newest timeline by the consecutive ids in the archive.
            (directory / "archive_status" / f"{name}.ready").touch()


    def prepare_promotion() -> None:
        """Patroni's pre_promote hook. After an error, Patroni releases the leader lock and holds another election."""
        store = call_kubernetes(f"configmaps/{SCOPE}-failover")["metadata"]
        if float(store.get("annotations", {}).get(SWITCHOVER_ANNOTATION, 0)) >= time.time():
            verify_switchover_candidate()
        reserve_timeline(store)


    def is_reachable(api_url: str) -> bool:
        url = urllib.parse.urlsplit(api_url)
        try:
            socket.create_connection((url.hostname, url.port), timeout=2).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return True


    def list_disconnected_replicas() -> dict[str, JsonObject]:
        """Returns the member data of all other pods if each reports that it runs and does not stream, and else none."""
        replica_count = int(parse_parameters(VALID_PARAMETERS.read_text()).get("pennant.replicas", 0))
        members = {name: pod["status"] for name, pod in list_pods().items()}
        timeline_id = members.pop(POD_NAME).get("timeline")
        is_disconnected = len(members) + 1 == replica_count and all(
            (member.get("role"), member.get("state"), member.get("timeline")) == ("replica", "running", timeline_id)
            and member.get("replication_state") != "streaming"
            and "xlog_location" in member
            for member in members.values()
        )
        return members if is_disconnected else {}


    def find_patroni_process() -> int:
        """Process 1 has the same name, and only reaps."""
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if match := re.match(r"(\d+) \(patroni\) \w 1 ", path.read_text()):
                    return int(match[1])
        sys.exit("pennant: Patroni is not running")


    def step_down_if_isolated() -> None:
        """Ends a primary that reaches the API server but no replica. Patroni would keep the lock while commits wait."""
        replicas = list_disconnected_replicas()
        with ThreadPoolExecutor() as executor:
            if not replicas or any(executor.map(is_reachable, (member["api_url"] for member in replicas.values()))):
                return
        if read_store("leader").get("leader") != POD_NAME or list_disconnected_replicas() != replicas:
            return
        # Patroni has removed the replicas from the quorum. In strict mode each acknowledged commit is on a replica, so
        # the most advanced one has them all, and can be recorded as the last leader.
        successor = max(replicas, key=lambda name: replicas[name]["xlog_location"])
        voters = sorted({POD_NAME, *replicas} - {successor})
        log(f"no replica is reachable; stepping down for {successor}")
        process_id = find_patroni_process()
        os.kill(process_id, signal.SIGSTOP)
        try:
            run_command("pg_ctl", "stop", "--mode=immediate")
            metadata = call_kubernetes(f"configmaps/{SCOPE}-sync")["metadata"]
            if metadata["annotations"]["leader"] == POD_NAME:
                quorum = {"leader": successor, "sync_standby": ",".join(voters), "quorum": str(len(voters) - 1)}
                patch = {"resourceVersion": metadata["resourceVersion"], "annotations": quorum}
                call_kubernetes(f"configmaps/{SCOPE}-sync", {"metadata": patch})
            release_stale_lock()
        finally:
            os.kill(process_id, signal.SIGKILL)


    def repair_replica() -> None:
        """Takes a new base backup if the primary has recycled WAL that this replica needs, or restarts its recovery."""
        leader = list_pods().get(read_store("leader").get("leader", ""), {}).get("status", {})
        if leader.get("role") != "primary" or leader.get("state") != "running":
            return
        position_query = "SELECT pg_last_wal_replay_lsn()"
        position = run_sql(position_query)
        login = {"user": REPLICATION_USER, "sslmode": "verify-ca", "sslrootcert": TLS_DIRECTORY / "ca.crt"}
        login |= {"sslcert": PRIVATE_DIRECTORY / "tls.crt", "sslkey": PRIVATE_DIRECTORY / "tls.key"}
        url = leader["conn_url"] + "?" + "&".join(f"{key}={value}" for key, value in login.items())
        # The last 16 digits of a segment's name are its position.
        query = f"""SELECT min(right(name, 16)) > right(pg_walfile_name({quote_literal(position)}), 16)
            FROM pg_ls_dir('pg_wal', true, false) AS name WHERE name ~ '^[0-9A-F]+$' AND length(name) = 24"""
        is_recycled = run_command("psql", "-XAtw", url, stdin=query) == "t"
        time.sleep(10)
        if run_sql(position_query + " WHERE NOT EXISTS (SELECT FROM pg_stat_wal_receiver WHERE status = 'streaming')") != position:
            return
        if is_recycled:
            log(f"the primary has recycled the WAL at {position}; taking a new base backup")
            call_patroni(LOCAL_API_URL, "reinitialize", {})
        elif (DATA_DIRECTORY / f"pg_wal/{leader.get('timeline', 0):08X}.history").exists():
            # A running server that has selected an abandoned timeline never switches to a sibling of it.
            log(f"recovery has stopped at {position}; restarting the server")
            call_patroni(LOCAL_API_URL, "restart", {"role": "replica"})


    def switch_over() -> None:
        candidate = os.environ["KB_RSM_TARGET_HOST"].partition(".")[0]
        deadline = time.monotonic() + 60

        def mark_switchover(value: str | None) -> None:
            call_kubernetes(
                f"configmaps/{SCOPE}-failover", {"metadata": {"annotations": {SWITCHOVER_ANNOTATION: value}}}
            )

        while (leader := read_store("leader").get("leader")) != candidate:
            if time.monotonic() > deadline:
                sys.exit(f"pennant: {candidate} has not caught up with the leader {leader}, or was not promoted")
            members = {name: pod["status"] for name, pod in list_pods().items()}
            source, target = members.get(leader or "", {}), members.get(candidate, {})
            # Writes pause until the candidate has replayed its backlog.
            lag = source.get("xlog_location", 0) - target.get("xlog_location", 0)
            is_voter = is_standby_cluster() or candidate in read_store("sync").get("sync_standby", "").split(",")
            if source and is_voter and target.get("replication_state") == "streaming" and lag < 16 * 2**20:
                mark_switchover(str(time.time() + 120))
                try:
                    log(
                        call_patroni(
                            source["api_url"], "switchover", {"leader": leader, "candidate": candidate}
                        ).decode()
                    )
                except urllib.error.HTTPError as error:
                    log(error.read().decode())
            time.sleep(0.5)
        while list_pods()[candidate]["status"].get("role") not in ("primary", "standby_leader"):
            if time.monotonic() > deadline + 120:
                sys.exit(f"pennant: {candidate} took the leader lock, but was not promoted")
            time.sleep(0.5)
        mark_switchover(None)


    COMMANDS = {
        "apply-secrets": apply_secrets,
        "handle-role": handle_role,
        "prepare": prepare_instance,
        "prepare-promotion": prepare_promotion,
        "reload": reload_parameters,
        "repair-replica": repair_replica,
        "step-down-if-isolated": step_down_if_isolated,
        "switchover": switch_over,
    }
    if __name__ == "__main__":
        COMMANDS[sys.argv[1]]()

  common.sh: |
    # Shared by the Jobs of a logical backup and restore.
    set -euo pipefail

    PGPASSWORD=$(</etc/logins/superuser/password)
    export PGPASSWORD PGSSLMODE=verify-ca PGSSLROOTCERT=/etc/pki/tls/ca.crt
    # A restore keeps these roles' attributes and passwords.
    MANAGED_ROLES="$PGUSER|replicator|$(</etc/logins/application/username)"

    log() { echo "pennant: $*" >&2; }

  has-data.sh: |
    #!/bin/bash
    set -euo pipefail
    databases=$(psql -XAtc "SELECT datname FROM pg_database WHERE datallowconn")
    while IFS= read -r database; do
      # Objects that users make are numbered from 16384.
      has_objects=$(PGDATABASE=$database psql -XAtc "SELECT EXISTS (SELECT FROM (SELECT oid FROM pg_class
        UNION SELECT oid FROM pg_proc UNION SELECT oid FROM pg_largeobject_metadata) AS objects WHERE oid >= 16384)")
      [[ $has_objects == f ]] || { echo true; exit; }
    done <<<"$databases"
    echo false

  backup.sh: |
    #!/bin/bash
    source /scripts/common.sh
    export PGHOST=$KB_RSM_LEADER_HOST PGCONNECT_TIMEOUT=30
    cd "$KB_BACKUP_DIR"
    rm -f roles.sql ./*.name ./*.dump
    databases=$(psql -XAtc "SELECT oid FROM pg_database WHERE datallowconn AND datname <> 'template1'
      AND datname !~ '^pennant_restore_'")
    for oid in $databases; do
      psql -XAtc "SELECT datname FROM pg_database WHERE oid = $oid" >"$oid.name"
      PGDATABASE=$(<"$oid.name") pg_dump --format custom --file "$oid.dump"
    done
    # Written last, so that it marks a whole backup.
    pg_dumpall --roles-only | sed "/^ALTER ROLE $PGUSER WITH /d" >roles.new
    sync roles.new
    mv roles.new roles.sql

  restore.sh: |
    #!/bin/bash
    # Loads each dump into a temporary database. One transaction then swaps them all in and changes the existing roles, so
    # a failure or a kill before its commit leaves the existing data as it was. It also runs with the common.sh of 0.1.0.
    source /scripts/common.sh
    export PGHOST=$KB_RSM_LEADER_HOST PGCONNECT_TIMEOUT=30 PGAPPNAME=pennant-restore
    export PGOPTIONS="-c default_transaction_read_only=off -c statement_timeout=0 -c lock_timeout=0"
    cd "$KB_BACKUP_DIR"
    created_roles=()

    run_sql() { PGCLIENTENCODING=UTF8 psql -XAtq -v ON_ERROR_STOP=1 --dbname template1 "$@"; }
    # Runs a command so that SIGTERM ends this script at once.
    run_interruptibly() { "$@" <&0 & wait $!; }

    drop_temporary_databases() {
      run_sql <<<"SELECT format('ALTER DATABASE %I IS_TEMPLATE false', datname), format('DROP DATABASE %I WITH (FORCE)', datname)
        FROM pg_database WHERE datname ~ '^pennant_restore_(new|old)_[0-9]+\$' \\gexec"
    }

    clean_up() {
      local role
      run_sql -o /dev/null -c "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = '$PGAPPNAME' AND pid <> pg_backend_pid()" || true
      drop_temporary_databases || log "cannot drop the databases named pennant_restore_*"
      for role in "${created_roles[@]}"; do run_sql -c "DROP ROLE $role" || true; done
    }

    # Prints a dump's statements about its database as a whole: CREATE DATABASE, the owner, settings and privileges.
    print_database_statements() {
      pg_restore --create --file - --use-list <(pg_restore --create --list "$1" |
        sed -En '/^[0-9]+; [0-9]+ [0-9]+ ((ACL|COMMENT|SECURITY LABEL) - )?DATABASE /p') "$1" |
        sed -E '/^\\(connect|encoding|restrict|unrestrict) /d'
    }

    grep -q 'database cluster dump complete' roles.sql || { log "roles.sql is missing or truncated"; exit 1; }
    oids=()
    for file in *.name *.dump; do
      [[ -s ${file%.*}.name && -s ${file%.*}.dump ]] || { log "${file%.*}.name or ${file%.*}.dump is missing or empty"; exit 1; }
      [[ $file == *.dump || $(<"$file") == pennant_restore_* ]] || oids+=("${file%.*}")
    done

    trap clean_up EXIT
    trap 'exit 1' INT TERM
    drop_temporary_databases

    # The dumps need their owners, and refreshing a materialized view needs its owner's privileges.
    while read -r role; do
      if run_sql -c "CREATE ROLE $role" 2>/dev/null; then created_roles+=("$role"); fi
    done < <(sed -n 's/^CREATE ROLE \(.*\);$/\1/p' roles.sql)
    for role in "${created_roles[@]}"; do
      while IFS= read -r line; do
        case $line in "ALTER ROLE $role WITH "* | "GRANT "*" TO $role"[\ \;]*) echo "$line" ;; esac
      done <roles.sql
    done | run_sql

    renames=
    properties=
    names=()
    for oid in "${oids[@]}"; do
      temporary=pennant_restore_new_$oid
      statements=$(print_database_statements "$oid.dump")
      # The shared catalogs store bytes, so the names of roles and databases are not in the encoding of this database.
      if ! LC_ALL=C.UTF-8 grep -qaxv '.*' <<<"$statements"; then
        statements=$(sed -E "s/^(SET client_encoding = )'\w+';\$/\1'UTF8';/" <<<"$statements")
      fi
      options=$(sed -n 's/^CREATE DATABASE .* \(WITH TEMPLATE = template0.*\);$/\1/p' <<<"$statements")
      run_sql -c "CREATE DATABASE $temporary ${options:?} CONNECTION LIMIT 0"
      run_interruptibly pg_restore --exit-on-error --dbname "$temporary" "$oid.dump"
      run_interruptibly psql -Xq --dbname "$temporary" -c ANALYZE
      names+=("--set=name_$oid=$(<"$oid.name")")
      # shellcheck disable=SC1078,SC1079 # The string has several lines.
      renames+="SELECT format('ALTER DATABASE %I RENAME TO pennant_restore_old_$oid', datname)
        FROM pg_database WHERE datname = :'name_$oid' \\gexec
        ALTER DATABASE $temporary CONNECTION LIMIT -1;
        ALTER DATABASE $temporary RENAME TO :\"name_$oid\";"$'\n'
      properties+=$(sed '/^CREATE DATABASE /d' <<<"$statements")$'\n'
    done

    # A rename locks new sessions out of its database, and then waits five seconds for the others to end.
    while sleep 0.2; do
      run_sql -o /dev/null -c "SELECT pg_terminate_backend(client.pid) FROM pg_stat_activity AS client
        JOIN pg_locks ON classid = 'pg_database'::regclass AND objid = client.datid AND mode = 'AccessExclusiveLock'
        JOIN pg_stat_activity AS renamer ON renamer.pid = pg_locks.pid AND renamer.application_name = '$PGAPPNAME'" || true
    done &
    terminator=$!
    # shellcheck disable=SC2016
    roles=$(sed -E -e "/^ALTER ROLE (${MANAGED_ROLES:-$PGUSER}) WITH /d" \
      -e 's/^CREATE ROLE .*;$/DO $role$ BEGIN & EXCEPTION WHEN duplicate_object THEN END $role$;/' roles.sql)
    run_interruptibly run_sql -o /dev/null --single-transaction "${names[@]}" --file - <<<"$renames$roles"$'\n'"$properties"
    created_roles=()
    kill $terminator
