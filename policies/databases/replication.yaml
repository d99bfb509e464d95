# The scripts that the pods of a PostgreSQL database get when a ReplicationPolicy names it. See docs/multi-region.md.
# The hub stores each member's role in Patroni's configuration, as `standby_cluster` and the record `pennant`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgresql-replication
  namespace: pennant-system
data:
  start.sh: |
    # The definition's start.sh sources this file, and then runs the `patroni` that is beside it.
    export PATH=/etc/pennant-replication:$PATH
    replication.py prepare &
    wait $!
    maintain-standby.sh 9>&- &

  maintain-standby.sh: |
    #!/bin/bash
    # Enables the WAL archive for a standby that has not streamed for 10 s, and tries to repair it every 30 s.
    failure_count=0
    while sleep 5; do
      if [[ -e $PGDATA/standby.signal && $(psql -XAtc "SELECT count(*) FROM pg_stat_wal_receiver
        WHERE status = 'streaming'" 2>/dev/null) != 1 ]]; then
        ((++failure_count < 3)) || touch /run/postgresql/private/use-archive
        ((failure_count % 6)) || replication.py repair
      else
        ((failure_count == 0)) || rm -f /run/postgresql/private/use-archive
        failure_count=0
      fi
    done

  restore-wal: |
    #!/bin/bash
    # restore_command. The server runs it before each connection attempt, so it must not delay a short interruption.
    [[ -e /run/postgresql/private/use-archive && -e /etc/pennant/archive-wal ]] || exit 1
    source /etc/pennant/common.sh
    source /etc/pennant/postgresql.sh
    configure_storage
    select_repository "$REPOSITORY"
    timeout 20 pgbackrest archive-get "$1" "$2" || exit 1

  report.sh: |
    #!/bin/bash
    # Prints this server's replication state as JSON, for the hub.
    set -euo pipefail
    revision=$(</run/postgresql/private/revision)
    volume_id=$KB_POD_NAME/$(stat --format %i/%W "$PGDATA")

    # print_report LSN: LSN is the replay position of an earlier report, or -1.
    print_report() {
      psql -XAtq -v ON_ERROR_STOP=1 -v "revision=$revision" -v "volume_id=$volume_id" -v "previous_lsn=$1" \
        "dbname=postgres replication=database" <<'SQL'
    IDENTIFY_SYSTEM \gset
    SELECT json_build_object(
      'revision', :revision,
      'volumeId', :'volume_id',
      'isInRecovery', pg_is_in_recovery(),
      'position', json_build_object('timeline', :timeline, 'lsn', lsn - '0/0'),
      'isStreaming', EXISTS (SELECT FROM pg_stat_wal_receiver WHERE status = 'streaming'),
      -- A receiver that is still connecting has no row in pg_stat_wal_receiver.
      'hasRemoteUpstream', pg_is_in_recovery() AND (current_setting('restore_command') <> '' OR EXISTS (
        SELECT FROM (SELECT current_setting('primary_conninfo') UNION SELECT (SELECT conninfo FROM pg_stat_wal_receiver)
          FROM pg_stat_activity WHERE backend_type = 'walreceiver') AS upstreams (conninfo)
        WHERE conninfo IS NULL OR (conninfo ~ 'application_name=cluster_' AND conninfo !~ 'host=/detached'))),
      -- The receive position is null until the server has replayed all WAL on its volume.
      'isFullyReplayed', coalesce(wait_event IS DISTINCT FROM 'RestoreCommand' AND (lsn >= pg_last_wal_receive_lsn()
        OR (pg_last_wal_receive_lsn() IS NOT NULL AND lsn - '0/0' = :previous_lsn
          AND wait_event IN ('RecoveryRetrieveRetryInterval', 'RecoveryWalStream'))), false),
      'lastCommitTime', pg_last_xact_replay_timestamp(),
      'synchronousSlots', ARRAY(SELECT (regexp_matches(current_setting('synchronous_standby_names'), '"(cluster_\w+)"', 'g'))[1]),
      'lagBySlot', (SELECT coalesce(json_object_agg(application_name, greatest(lsn - replay_lsn, 0)), '{}')
        FROM pg_stat_replication WHERE application_name ~ '^cluster_' AND state = 'streaming'))::jsonb
    FROM (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END,
      (SELECT wait_event FROM pg_stat_activity WHERE backend_type = 'startup')) AS state (lsn, wait_event);
    SQL
    }

    report=$(print_report -1)
    # WAL that ends inside a record is never replayed to its end. The server reads it again every second.
    if [[ $report == *'"isInRecovery": true'* && $report == *'"hasRemoteUpstream": false'* &&
      $report == *'"isFullyReplayed": false'* && $report == *'"isStreaming": false'* && $report =~ \"lsn\":\ ([0-9]+) ]]; then
      sleep 1.2
      report=$(print_report "${BASH_REMATCH[1]}")
    fi
    echo "$report"

  replication.py: |
    #!/usr/bin/python3
    """Prepares a pod's volume for its cluster's role, and repairs a standby whose upstream has recycled its WAL."""

    import json
    import os
    import re
    import shutil
    import signal
    import subprocess
    import sys
    import time

    sys.path.append("/scripts")
    import instance
    from instance import DATA_DIRECTORY, POD_NAME, PRIVATE_DIRECTORY, TLS_DIRECTORY, JsonObject, log

    # The revision of the last fence that was applied to this volume.
    FENCE_FILE = DATA_DIRECTORY.parent / ".fence"
    # While it exists, the data directory is deleted at startup.
    DISCARD_FILE = DATA_DIRECTORY.parent / ".discard"
    # While it exists, the base backup comes from the primary's cluster, since the local leader may be unusable too.
    REMOTE_COPY_FILE = DATA_DIRECTORY.parent / ".copy-remote"
    DIVERGED_WAL_DIRECTORY = DATA_DIRECTORY.parent / "diverged-wal"
    REVISION_FILE = PRIVATE_DIRECTORY / "revision"
    DETACHED_HOST = "/detached"


    def find_pending_fence(record: JsonObject) -> JsonObject | None:
        fence: JsonObject | None = record["topology"].get("fences", {}).get(record["cluster"])
        return None if not fence or (FENCE_FILE.exists() and FENCE_FILE.read_text() == str(fence["revision"])) else fence


    def save_diverged_wal(fence: JsonObject) -> None:
        """Copies the timeline histories, and the segments from the fence's position on."""
        directory = DIVERGED_WAL_DIRECTORY / str(fence["revision"])
        directory.mkdir(parents=True, exist_ok=True)
        for path in (DATA_DIRECTORY / "pg_wal").iterdir():
            if re.fullmatch("[0-9A-F]{24}", path.name):
                size = path.stat().st_size
                start_lsn = (int(path.name[8:16], 16) << 32) + int(path.name[16:], 16) * size
                with path.open("rb") as file:
                    # The page address in the header of a recycled segment is that of its previous name.
                    is_used = int.from_bytes(file.read(16)[8:], sys.byteorder) == start_lsn
                if not is_used or start_lsn + size <= fence["position"]["lsn"]:
                    continue
            elif path.suffix != ".history":
                continue
            shutil.copy(path, directory)
        instance.run_command("sync", "--file-system", directory)
        log(f"saved the WAL that the primary may lack in {directory}")


    def apply_fence(fence: JsonObject) -> None:
        if instance.has_data():
            if "position" in fence:
                save_diverged_wal(fence)
            # A later timeline may have the same id as the new primary's, and pg_rewind would not detect the divergence.
            timelines = (int(path.stem, 16) for path in DATA_DIRECTORY.glob("pg_wal/*.history"))
            if "position" not in fence or max(timelines, default=1) > fence["position"]["timeline"]:
                instance.write_file(DISCARD_FILE, "")
        instance.write_file(FENCE_FILE, str(fence["revision"]))


    def query_upstream(standby: JsonObject, query: str) -> str:
        """Runs `query` as the replication user on a server of the cluster that this one streams from."""
        login = {"user": instance.REPLICATION_USER, "sslmode": "verify-ca", "sslrootcert": TLS_DIRECTORY / "ca.crt"}
        login |= {"sslcert": PRIVATE_DIRECTORY / "tls.crt", "sslkey": PRIVATE_DIRECTORY / "tls.key"}
        login |= {"host": standby["host"], "port": standby["port"], "target_session_attrs": "primary"}
        connection = " ".join(f"{key}={value}" for key, value in login.items())
        return instance.run_command("psql", "-XAtw", f"dbname=postgres {connection}", "-c", query)


    def prepare_volume() -> bool:
        """Returns whether the pod may start."""
        store = instance.read_store("config")
        config = json.loads(store.get("config", "{}"))
        if not (record := config.get("pennant")):
            log("waiting for the hub to assign this cluster's role")
            return False
        if fence := find_pending_fence(record):
            apply_fence(fence)
        standby = config.get("standby_cluster")
        if DISCARD_FILE.exists():
            # The cluster may have been promoted since, and this pod may have its only copy.
            if standby:
                log("deleting the data directory, to take a new base backup")
                instance.write_file(REMOTE_COPY_FILE, "")
                shutil.rmtree(DATA_DIRECTORY, ignore_errors=True)
            DISCARD_FILE.unlink()
        if standby and not store.get("initialize"):
            if standby["host"] == DETACHED_HOST or not POD_NAME.endswith("-0"):
                return False
            # Patroni exits if it finds a running replica and no system identifier in its store.
            system_id = query_upstream(standby, "SELECT system_identifier FROM pg_control_system()")
            patch = {"metadata": {"annotations": {"initialize": system_id}}}
            instance.call_kubernetes(f"configmaps/{instance.SCOPE}-config", patch)
        return True


    def prepare_instance() -> None:
        instance.write_patroni_config()
        REVISION_FILE.unlink(missing_ok=True)
        (PRIVATE_DIRECTORY / "use-archive").unlink(missing_ok=True)
        while True:
            try:
                if prepare_volume():
                    return
            except (OSError, subprocess.CalledProcessError) as error:
                log(f"cannot prepare the volume; retrying: {error}")
            time.sleep(2)


    def repair_standby() -> None:
        """Restarts the container with no data, if neither the primary nor the archive has the next segment."""
        standby = json.loads(instance.read_store("config").get("config", "{}")).get("standby_cluster")
        if not standby or standby["host"] == DETACHED_HOST:
            return
        position_query = """SELECT pg_last_wal_replay_lsn()
            WHERE NOT EXISTS (SELECT FROM pg_stat_wal_receiver WHERE status = 'streaming')"""
        if not (position := instance.run_sql(position_query)):
            return
        # The last 16 digits of a segment's name are its position.
        query = f"""SELECT min(right(name, 16)) > right(pg_walfile_name({instance.quote_literal(position)}), 16)
            FROM pg_ls_dir('pg_wal', true, false) AS name WHERE name ~ '^[0-9A-F]+$' AND length(name) = 24"""
        if query_upstream(standby, query) != "t":
            return
        time.sleep(30)
        if instance.run_sql(position_query) == position and query_upstream(standby, query) == "t":
            log(f"the primary has recycled the WAL at {position}")
            instance.write_file(DISCARD_FILE, "")
            os.kill(1, signal.SIGTERM)


    if __name__ == "__main__":
        {"prepare": prepare_instance, "repair": repair_standby}[sys.argv[1]]()

  patroni: |
    #!/usr/bin/python3
    # Patroni starts each server through a new interpreter, which imports this file again while writes are paused.
    import os
    import subprocess
    import sys
    from multiprocessing.connection import Connection


    def start_server(pipe: Connection, command: list[str], environment: dict[str, str]) -> None:
        """Replaces Patroni's function, whose module takes that interpreter most of a second to import."""
        os.setsid()
        process_id = None
        try:
            process_id = subprocess.Popen(command, env=environment).pid
        finally:
            pipe.send(process_id)


    if __name__ == "__main__":
        sys.path += ["/etc/pennant-replication", "/scripts"]
        from extensions import run_patroni

        run_patroni(start_server)

  extensions.py: |
    """Extends Patroni 4.0 for replication between clusters. Patroni still makes every election.

    Patroni names a standby after its pod, which has the same name in every cluster, and its quorum has only local pods.
    """

    import os
    import subprocess
    import sys
    import time
    from collections.abc import Callable
    from contextlib import suppress
    from typing import Any

    from instance import DATA_DIRECTORY, POD_NAME, JsonObject, log, prepare_promotion, run_command, run_sql, write_file
    from patroni.__main__ import main
    from patroni.dcs import RemoteMember
    from patroni.dcs.kubernetes import k8s_client
    from patroni.ha import Ha
    from patroni.postgresql import Postgresql, postmaster
    from patroni.postgresql.config import ConfigHandler
    from patroni.postgresql.sync import parse_sync_standby_names

    import replication

    # The peer Service selects the holder of the leader lock by this label, also in a standby cluster.
    PEER_LABEL = "pennant.dev/patroni-role"
    STANDBY_NAMES = "synchronous_standby_names"
    STANDBY_START_TIMEOUT_SECONDS = 300

    type Method = Callable[..., Any]


    class State:
        def __init__(self) -> None:
            self.record: JsonObject = {}
            self.standby: JsonObject = {}
            # The slots of the clusters that keep up with this primary.
            self.responsive_slots: set[str] = set()
            self.sampled_at, self.sampled_lsn = 0.0, 0
            # Patroni's value of synchronous_standby_names for each one that was written.
            self.local_names: dict[str, str] = {}
            self.written_names = ""
            self.start_cycle: Callable[[], None] = lambda: None


    state = State()


    def wrap_method(owner: type, name: str) -> Callable[[Method], None]:
        """Replaces a method with a function that takes the original first. It fails if Patroni lacks the method."""
        original = getattr(owner, name)
        return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


    @wrap_method(Ha, "load_cluster_from_dcs")
    def load_record(original: Method, ha: Any) -> None:
        original(ha)
        config = ha.cluster.config.data if ha.cluster.config else {}
        previous, record = state.record, config.get("pennant")
        if record and record != previous:
            if replication.find_pending_fence(record):
                log("this cluster is fenced; restarting to set aside its diverged WAL")
                subprocess.run(["pg_ctl", "stop", "--mode=immediate"], check=False)
                os._exit(1)
            state.record, state.standby = record, config.get("standby_cluster", {})
            # A demoted primary must leave the leader Service before it accepts connections again.
            ha.dcs._leader_label_value = "secondary" if state.standby else "primary"
            write_file(replication.REVISION_FILE, str(record["topology"]["revision"]))
            if previous and previous["topology"]["primary"] == record["cluster"] != record["topology"]["primary"]:
                end_client_sessions()
        if ha.has_lock(False):
            remove_stale_labels(ha)


    def end_client_sessions() -> None:
        """A client that reached the demoted primary through a leader Service would keep a read-only session."""
        with suppress(subprocess.CalledProcessError):
            run_sql("""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE backend_type = 'client backend' AND client_addr IS NOT NULL""")


    def remove_stale_labels(ha: Any) -> None:
        """An unreachable former leader cannot remove its own label, and would stay in the peer Service."""
        for member in ha.cluster.members:
            if member.name != POD_NAME and (member.data.get("pod_labels") or {}).get(PEER_LABEL) == "primary":
                metadata = k8s_client.V1ObjectMeta(labels={PEER_LABEL: None})
                with suppress(k8s_client.rest.ApiException):
                    ha.dcs._api.patch_namespaced_pod(member.name, ha.dcs._namespace, k8s_client.V1Pod(metadata=metadata))


    @wrap_method(ConfigHandler, "build_recovery_params")
    def name_remote_connection(original: Method, handler: Any, member: Any) -> Any:
        """Under its pod's name, a standby leader would count as one of the primary's local replicas."""
        parameters = original(handler, member)
        if isinstance(member, RemoteMember) and (connection := parameters.get("primary_conninfo")):
            connection["application_name"] = state.record["slot"]
            if not state.record["selectsPrimary"]:
                connection.pop("target_session_attrs", None)
        return parameters


    @wrap_method(ConfigHandler, "format_dsn")
    def limit_connection_time(original: Method, handler: Any, parameters: JsonObject) -> str:
        """The WAL receiver ignores connect_timeout, and would wait minutes for an address that drops packets."""
        is_remote = parameters.get("application_name", "").startswith("cluster_")
        return f"{original(handler, parameters)}{' tcp_user_timeout=5000' if is_remote else ''}"


    def add_remote_quorum(local_names: str) -> str:
        """Extends Patroni's `ANY n (pods)`, so that each commit is on n of those pods and in another cluster."""
        voters = state.record["voterSlots"]
        if voters is None:
            return local_names
        clusters = [slot for slot in voters if slot in state.responsive_slots] or voters or ["cluster_none"]
        local = parse_sync_standby_names(local_names)
        # `*` names no pod that Patroni would promote.
        pods = [] if local.has_star else sorted(local.members)
        # A slot admits one connection, so neither group alone can supply the other's share of this count.
        count = max(len(pods) + 1, local.num + len(clusters)) if pods else 1
        names = ",".join(f'"{name}"' for name in pods + clusters)
        return f"ANY {count} ({names})"


    @wrap_method(ConfigHandler, "write_postgresql_conf")
    def write_remote_quorum(original: Method, handler: Any, configuration: Any = None) -> None:
        configuration = (configuration or handler._server_parameters).copy()
        local_names = configuration.get(STANDBY_NAMES) or ""
        if names := add_remote_quorum(local_names):
            configuration[STANDBY_NAMES] = names
        state.local_names[names] = local_names
        original(handler, configuration)
        state.written_names = names


    @wrap_method(Postgresql, STANDBY_NAMES)
    def hide_remote_quorum(original: Method, postgresql: Any) -> str:
        names: str = original(postgresql)
        return state.local_names.get(names, names)


    def refresh_remote_quorum(postgresql: Any) -> None:
        if add_remote_quorum(postgresql.config._server_parameters.get(STANDBY_NAMES) or "") != state.written_names:
            postgresql.config.write_postgresql_conf()
            postgresql.reload()


    @wrap_method(Ha, "process_sync_replication")
    def select_responsive_clusters(original: Method, ha: Any) -> None:
        """Any subset of the voters is safe. Omitting one that has stalled keeps it from delaying commits."""
        postgresql = ha.state_handler
        if postgresql.is_primary() and time.monotonic() - state.sampled_at >= 1:
            senders = postgresql.pg_stat_replication()
            state.responsive_slots = {
                sender["application_name"] for sender in senders if (sender["flush_lsn"] or 0) >= state.sampled_lsn
            }
            state.sampled_at, state.sampled_lsn = time.monotonic(), postgresql.last_operation()
        original(ha)
        refresh_remote_quorum(postgresql)


    @wrap_method(Ha, "is_quorum_commit_mode")
    def ignore_former_quorum(original: Method, ha: Any) -> bool:
        """A demoted cluster's store still has its last quorum, which would bar a newer pod from the election."""
        return not state.standby and original(ha)


    @wrap_method(Ha, "process_sync_replication_prepromote")
    def require_quorum_before_promotion(original: Method, ha: Any) -> Any:
        state.responsive_slots, state.start_cycle = set(), ha.wakeup
        result = original(ha)
        refresh_remote_quorum(ha.state_handler)
        return result


    @wrap_method(Postgresql, "_pre_promote")
    def require_start_position(_original: Method, _postgresql: Any) -> bool:
        """A standby cluster elects its leader without a quorum, so that pod may lack WAL which the hub has verified."""
        if expected := state.record["topology"].get("startPosition"):
            # The fields are the system identifier, the timeline and the end of the WAL.
            fields = run_command("psql", "-XAt", "replication=true", "-c", "IDENTIFY_SYSTEM").split("|")
            high, low = (int(part, 16) for part in fields[2].split("/"))
            if (int(fields[1]), (high << 32) + low) < (expected["timeline"], expected["lsn"]):
                log(f"refusing the promotion: the WAL ends at {fields[2]} of timeline {fields[1]}, before {expected}")
                return False
        try:
            # Patroni would start an interpreter for this hook while writes are paused.
            prepare_promotion()
        except (OSError, SystemExit, subprocess.CalledProcessError) as error:
            log(f"refusing the promotion: {error}")
            return False
        return True


    @wrap_method(Postgresql, "_wait_promote")
    def label_promoted_pod(original: Method, postgresql: Any, timeout_seconds: int) -> Any:
        """Each cycle ends by labelling the pod for the leader Service, and the first one as a primary takes seconds."""
        state.start_cycle()
        return original(postgresql, timeout_seconds)


    @wrap_method(Ha, "handle_starting_instance")
    def wait_for_recovery(original: Method, ha: Any) -> Any:
        """A demoted primary must keep the lock while it recovers, although `primary_start_timeout` is 0."""
        if state.standby:
            ha.set_start_timeout(STANDBY_START_TIMEOUT_SECONDS)
        return original(ha)


    @wrap_method(Postgresql, "can_create_replica_without_replication_connection")
    def allow_remote_copy(_original: Method, *_: Any) -> bool:
        """Whether an empty pod with no local leader takes a base backup from another cluster."""
        is_attached = state.standby.get("host", replication.DETACHED_HOST) != replication.DETACHED_HOST
        return is_attached and (POD_NAME.endswith("-0") or replication.REMOTE_COPY_FILE.exists())


    @wrap_method(Ha, "clone")
    def select_copy_source(original: Method, ha: Any, source: Any = None, description: str = "from the primary") -> Any:
        result = original(ha, None if state.standby and replication.REMOTE_COPY_FILE.exists() else source, description)
        if result:
            replication.REMOTE_COPY_FILE.unlink(missing_ok=True)
        return result


    def has_later_timeline(postgresql: Any) -> bool:
        """Whether a running standby has fetched the history of a timeline that it does not replay."""
        timelines = (int(path.stem, 16) for path in DATA_DIRECTORY.glob("pg_wal/*.history"))
        return max(timelines, default=1) > (postgresql.get_replica_timeline() or sys.maxsize)


    @wrap_method(Ha, "_handle_rewind_or_reinitialize")
    def rewind_if_diverged(original: Method, ha: Any) -> Any:
        """Patroni infers divergence from the standby leader's last restart point. It would miss a replica that a
        promotion left ahead, and block its loop on an unreachable primary while the hub waits for it to detach."""
        postgresql = ha.state_handler
        if state.standby and "transition" in state.record["topology"]:
            return None
        if state.standby and postgresql.is_running():
            if postgresql.replication_state() == "streaming" or not has_later_timeline(postgresql):
                return None
            ha._rewind.trigger_check_diverged_lsn()
        return original(ha)


    def run_patroni(start_server: Method) -> None:
        postmaster.pg_ctl_start = start_server
        os.environ["PATRONI_KUBERNETES_TMP_ROLE_LABEL"] = PEER_LABEL
        os.environ["PATRONI_KUBERNETES_STANDBY_LEADER_LABEL_VALUE"] = "secondary"
        main()
