"""The shipped PostgreSQL definition and example, operated by the hub on real pods."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg import sql

from harness import manual, postgresql, suite
from harness.cluster import JsonObject
from harness.database import CORE_API_PATH, DEFINITIONS_DIRECTORY, Database, ReplicaGroup
from harness.fleet import Fleet
from harness.postgresql import ServiceWriter, UpdateMonitor, expect_setting, run_query
from harness.suite import CheckError, expect, expect_equal, wait_until

MAX_WRITE_PAUSE_SECONDS = 5
PROBE_INTERVAL_SECONDS = 10
OPERATIONS_PAGE = "database-operations"
POSTGRESQL_PAGE = "postgresql"
FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures/0.1.0"
# In the form that SHOW prints. The first two are below the values that initdb writes to the control file.
PRODUCTION_SETTINGS = {
    "max_connections": "30",
    "max_worker_processes": "4",
    "checkpoint_completion_target": "0.8",
    "random_page_cost": "1.1",
    "effective_io_concurrency": "200",
    "maintenance_work_mem": "32MB",
    "wal_buffers": "4MB",
    "wal_compression": "lz4",
    "wal_level": "logical",
    "hot_standby_feedback": "on",
    "shared_preload_libraries": "pg_stat_statements, auto_explain",
    "pg_stat_statements.track": "all",
    "auto_explain.log_min_duration": "250ms",
    "log_line_prefix": "%t [%p]: user=%u,db=%d,app=%a,client=%h ",
    "timezone": "Europe/Berlin",
    "datestyle": "ISO, DMY",
    "lc_messages": "en_US.UTF-8",
    "search_path": '"$user", public, extensions',
    "ssl_min_protocol_version": "TLSv1.3",
    "statement_timeout": "1min",
    "default_transaction_isolation": "serializable",
}


def ensure_orders_database(fleet: Fleet) -> Database:
    return Database.from_example(fleet, "orders", "postgresql")


def check_regional_settings(fleet: Fleet) -> str:
    """One database reaches three members, each with its region's memory and its own password."""
    database = ensure_orders_database(fleet)
    groups = {name: database.get_replica_group(name) for name in fleet.members}
    buffers = {name: run_query(group, "SHOW shared_buffers") for name, group in groups.items()}
    expect_equal("shared_buffers", buffers, {"eu-1": "512MB", "us-1": "256MB", "ap-1": "128MB"})
    streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'"
    wait_until(
        "the replicas to stream", lambda: [run_query(group, streaming) for group in groups.values()] == [2, 2, 2], 30
    )
    try:
        postgresql.open_connection(groups["eu-1"].service, groups["us-1"].password, "app", "app").close()
        raise CheckError("eu-1 accepted the password of us-1")
    except psycopg.OperationalError as error:
        expect(
            "password authentication failed" in str(error), f"eu-1 rejected the login with an unexpected error: {error}"
        )
    return "shared_buffers is " + ", ".join(f"{size} on {name}" for name, size in buffers.items())


@contextmanager
def update_under_load(fleet: Fleet) -> Iterator[dict[str, UpdateMonitor]]:
    """Starts an update that restarts every pod, yields for fault injection, and requires lossless completion."""
    database = ensure_orders_database(fleet)
    with ExitStack() as writers:
        monitors = {name: UpdateMonitor(database.get_replica_group(name), writers) for name in fleet.members}
        expected = str(int(run_query(monitors["eu-1"].group, "SHOW max_connections")) + 1)
        database.set_annotation("postgresql.pennant.dev/max_connections", expected)
        yield monitors
        wait_until(
            "every pod to be replaced",
            lambda: all(monitor.has_replaced_all_pods() for monitor in monitors.values()),
            interval_seconds=0.5,
        )
        database.wait_until_running()
        for monitor in monitors.values():
            monitor.writer.wait_for_write()

    for monitor in monitors.values():
        monitor.expect_one_lossless_switchover()
        expect_setting(monitor.group, "max_connections", expected)


def count_writes(monitors: dict[str, UpdateMonitor]) -> int:
    return sum(len(monitor.writer.acknowledged) for monitor in monitors.values())


def check_rolling_update(fleet: Fleet) -> str:
    """An update under load loses no write, switches over once on each member, and pauses writes only briefly."""
    with update_under_load(fleet) as monitors:
        pass
    pauses = {name: monitor.writer.compute_longest_pause() for name, monitor in monitors.items()}
    summary = ", ".join(f"{pause:.1f} s on {name}" for name, pause in pauses.items())
    expect(max(pauses.values()) <= MAX_WRITE_PAUSE_SECONDS, f"writes paused for {summary}")
    return f"none of {count_writes(monitors)} writes lost, one switchover on each member, longest pause {summary}"


def check_backup_and_restore(fleet: Fleet) -> str:
    """A backup restores into a new database with the same rows, and overwrites data only with --overwrite."""
    database = ensure_orders_database(fleet)
    source = database.get_replica_group("us-1")
    summary = "SELECT count(*) || ' rows, MD5 ' || md5(string_agg(items::text, ',' ORDER BY id)) FROM items"
    run_query(source, "CREATE ROLE clerk")
    run_query(source, "CREATE DATABASE shop OWNER clerk")
    run_query(
        source,
        "CREATE TABLE items AS SELECT id, md5(random()::text) FROM generate_series(1, 50000) id",
        database="shop",
    )
    rows = run_query(source, summary, database="shop")
    manual.run_documented(OPERATIONS_PAGE, "pennant db backup orders --name nightly --cluster us-1")
    listed = manual.run_documented(OPERATIONS_PAGE, "pennant get pvc -l pennant.dev/backup -s members")
    expect("backup.nightly.postgresql" in listed, f"the backup is not listed: {listed}")
    run_query(source, "DELETE FROM items", database="shop")

    target_database = Database(fleet, "orders-copy", "postgresql")
    target_database.create_from_spec_of(database, "us-1")
    manual.run_documented(OPERATIONS_PAGE, "pennant db restore orders-copy --backup nightly")
    restored = target_database.get_replica_group("us-1")
    expect_equal("the restored rows", run_query(restored, summary, database="shop"), rows)
    postgresql.open_connection(restored.service, restored.password, "app", "app").close()

    run_query(restored, "DELETE FROM items WHERE id > 10", database="shop")
    output = fleet.run_failing_command("db", "restore", target_database.name, "--backup", "nightly")
    expect("contains data" in output, f"a second restore failed with an unexpected error: {output}")
    expect_equal(
        "rows after the rejected restore", run_query(restored, "SELECT count(*) FROM items", database="shop"), 10
    )
    target_database.delete_and_wait()
    return f"{rows} in both databases; a second restore was rejected"


def expect_failed_restore(database: Database, cause: str, *options: str) -> None:
    """A restore of the backup that has the database's name must fail, and the marker `current` must be served again."""
    arguments = ["db", "restore", database.name, "--backup", database.name, "--overwrite", *options]
    message = database.fleet.run_failing_command(*arguments)
    expect(cause in message, f"the restore of {database.name} failed for another reason: {message}")
    expect_marker(database, "current")


def create_backup(database: Database, group: ReplicaGroup) -> Path:
    """Backs up the marker `backed-up`, replaces it with `current`, and returns the backup's directory."""
    write_marker(database, "backed-up")
    database.fleet.run_pennant("db", "backup", database.name, "--name", database.name)
    write_marker(database, "current")
    return group.get_volume_directory(f"backup.{database.name}.{database.engine}")


def check_custom_probe(fleet: Fleet) -> str:
    """A definition's own probe steps determine the roles, and a failed probe changes no label."""
    fleet.hub.run_kubectl("apply", "-f", Path(__file__).with_name("custom-probe.yaml"))
    database = Database(fleet, "custom", "main")
    database.wait_until_running()
    group = database.get_replica_group("eu-1")
    expect_equal("roles", [pod.role for pod in group.list_pods()], ["leader", "follower"])

    def run_in_probe_container(ordinal: int, script: str) -> None:
        group.member.run_kubectl("exec", f"{group.name}-{ordinal}", "--container", "action-0", "--", "sh", "-c", script)

    run_in_probe_container(0, "echo exit 1 >/tmp/role")
    wait_until(
        "the probe failure in the status",
        lambda: "does not respond" in str(database.read_object()["status"]),
        timeout_seconds=60,
    )
    expect_equal("roles after a failed probe", [pod.role for pod in group.list_pods()], ["leader", "follower"])
    run_in_probe_container(1, "echo echo lead >/tmp/role")
    wait_until(
        "the label to move", lambda: [pod.role for pod in group.list_pods()] == [None, "leader"], timeout_seconds=60
    )
    database.delete_and_wait()
    return "two steps determined the roles; the label moved on a leader report, not on a failure"


def check_interrupted_updates(fleet: Fleet) -> str:
    """Updates finish cleanly when the hub is killed, and when a member is partitioned, as a switchover starts."""
    with update_under_load(fleet) as first:
        monitor = first["eu-1"]
        wait_until("the switchover to begin", monitor.has_switchover_started, interval_seconds=0.05)
        fleet.stop_hub(signal.SIGKILL)
        try:
            wait_until("the pods to finish the switchover alone", monitor.has_promoted_replica, timeout_seconds=60)
            expect(not monitor.has_replaced_all_pods(), "the update was over before the hub was killed")
        finally:
            fleet.start_hub()

    with update_under_load(fleet) as second:
        monitor = second["eu-1"]
        wait_until("the switchover to begin", monitor.has_switchover_started, interval_seconds=0.05)
        with monitor.group.member.disconnect_from_hub():
            start_time = time.monotonic()
            wait_until("the pods to finish the switchover alone", monitor.has_promoted_replica, timeout_seconds=60)
            wait_until(
                "the other members to finish",
                lambda: second["us-1"].has_replaced_all_pods() and second["ap-1"].has_replaced_all_pods(),
            )
            # Long enough for the hub's requests to time out, and not merely to arrive late.
            time.sleep(max(0, start_time + 2 * PROBE_INTERVAL_SECONDS - time.monotonic()))
            expect(not monitor.has_replaced_all_pods(), "the update was over before the member was partitioned")
            partition_seconds = time.monotonic() - start_time
    return (
        f"never two primaries, one switchover each; none lost of {count_writes(first)} writes with the hub killed, "
        f"or of {count_writes(second)} with eu-1 partitioned for {partition_seconds:.0f} s"
    )


def check_hub_restart(fleet: Fleet) -> str:
    """A new hub process adopts the running pods without restarting them or writing to their StatefulSets."""

    def list_pods() -> dict[str, object]:
        return {
            f"{name}/{pod['metadata']['name']}": (
                pod["metadata"]["uid"],
                pod["metadata"].get("deletionTimestamp"),
                [container["restartCount"] for container in pod["status"]["containerStatuses"]],
            )
            for name, member in fleet.members.items()
            for pod in member.list_objects(f"{CORE_API_PATH}/pods?labelSelector=statefulset.kubernetes.io/pod-name")
        }

    database = ensure_orders_database(fleet)
    groups = [database.get_replica_group(name) for name in fleet.members]

    def list_stateful_set_versions() -> list[str]:
        path = f"/apis/apps/v1/namespaces/default/statefulsets/{groups[0].name}"
        return [group.member.get_object(path)["metadata"]["resourceVersion"] for group in groups]

    before, leaders = list_pods(), [group.get_leader() for group in groups]
    initial_versions = list_stateful_set_versions()
    fleet.stop_hub(signal.SIGTERM)
    # Restored annotations prove that the new process has reconciled each member.
    annotation = "rs.apps.kubeblocks.io/primary"
    for group, leader in zip(groups, leaders, strict=True):
        group.member.run_kubectl("annotate", "pod", leader.name, f"{annotation}-")
    fleet.start_hub()
    wait_until(
        "the annotations to return",
        lambda: all(
            annotation in read_pod(group, leader.name)["metadata"]["annotations"]
            for group, leader in zip(groups, leaders, strict=True)
        ),
        timeout_seconds=60,
    )
    time.sleep(1.5 * PROBE_INTERVAL_SECONDS)
    database.wait_until_running()
    expect_equal("pods", list_pods(), before)
    expect_equal("StatefulSet resource versions", list_stateful_set_versions(), initial_versions)
    return f"none of {len(before)} pods restarted"


def write_marker(database: Database, value: str) -> None:
    """Writes a value that `expect_marker` reads, and waits until every pod has it."""
    database.run_client("-c", f"DROP TABLE IF EXISTS marker; CREATE TABLE marker AS SELECT '{value}'")
    expect_marker(database, value)


def expect_marker(database: Database, value: str) -> None:
    database.wait_until_running()
    for ordinal in range(database.read_object()["spec"]["componentSpecs"][0]["replicas"]):
        database.expect_response(value, "-c", "TABLE marker", pod=f"{database.name}-postgresql-{ordinal}")


def read_example_spec(fleet: Fleet, path: Path = DEFINITIONS_DIRECTORY / "examples/postgresql.yaml") -> JsonObject:
    document = path.read_text().split("\n---\n")[0]
    parsed = fleet.hub.run_kubectl("create", "--dry-run=client", "-o", "json", "-f", "-", stdin=document)
    return {**json.loads(parsed)["spec"], "terminationPolicy": "Halt"}


def create_database(fleet: Fleet, name: str, replicas: int) -> Database:
    """Creates the example's database on eu-1 alone."""
    fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY / "postgresql.yaml")
    spec = read_example_spec(fleet)
    spec["componentSpecs"][0]["replicas"] = replicas
    database = Database(fleet, name, "postgresql")
    database.apply_spec(spec, "eu-1")
    return database


def start_database(fleet: Fleet, name: str, replicas: int) -> tuple[Database, ReplicaGroup]:
    database = create_database(fleet, name, replicas)
    database.wait_until_running()
    return database, database.get_replica_group("eu-1")


def read_pod(group: ReplicaGroup, name: str) -> JsonObject:
    return group.member.get_object(f"{CORE_API_PATH}/pods/{name}")


def list_server_runs(group: ReplicaGroup) -> dict[str, object]:
    """Returns a value for each pod that changes when the pod, its container or its server restarts."""
    return {pod.uid: run_query(group, "SELECT pg_postmaster_start_time()", pod.address) for pod in group.list_pods()}


def set_parameter(database: Database, name: str, value: str | None) -> None:
    annotation = f"postgresql.pennant.dev/{name}" + ("-" if value is None else f"={value}")
    database.fleet.hub.run_kubectl("annotate", "--overwrite", "db", database.name, annotation)


def wait_for_setting(group: ReplicaGroup, name: str, expected: str) -> None:
    def has_setting() -> bool:
        with suppress(psycopg.OperationalError):
            return {run_query(group, f"SHOW {name}", pod.address) for pod in group.list_pods()} == {expected}
        return False

    wait_until(f"{name} to be {expected} on every pod", has_setting, timeout_seconds=300, interval_seconds=1)


def wait_for_status(database: Database, text: str) -> None:
    wait_until(f"{database.name} to report {text!r}", lambda: text in str(database.read_object().get("status")))


def expect_rejected_login(group: ReplicaGroup, cause: str, **options: str) -> None:
    try:
        psycopg.connect(psycopg.conninfo.make_conninfo(host=group.service, connect_timeout=5, **options)).close()
    except psycopg.OperationalError as error:
        expect(cause in str(error), f"the login of {options['user']} failed for another reason: {error}")
    else:
        raise CheckError(f"the server accepted the login of {options['user']}")


def check_logins_and_tls(fleet: Fleet) -> str:
    """The application is no superuser, every connection is encrypted, and the hub writes no role label."""
    group = ensure_orders_database(fleet).get_replica_group("eu-1")
    with postgresql.open_connection(group.service, group.password, "app", "app") as connection:
        privileges = "SELECT rolsuper, rolreplication, rolcreaterole FROM pg_roles WHERE rolname = user"
        expect_equal("the application's privileges", connection.execute(privileges).fetchone(), (False, False, False))
    application = {"password": group.password, "dbname": "postgres"}
    expect_rejected_login(group, "no encryption", user="app", sslmode="disable", **application)
    expect_rejected_login(group, "password authentication failed", user="postgres", **application)
    expect_rejected_login(group, "valid client certificate", user="replicator", **application)
    replicas = """SELECT count(*) FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)
        WHERE usename = 'replicator' AND client_dn IS NOT NULL AND sync_state = 'quorum'"""
    expect_equal("replicas in the quorum that use a certificate", run_query(group, replicas), 2)
    expect_equal("active slots", run_query(group, "SELECT count(*) FROM pg_replication_slots WHERE active"), 2)
    expect_setting(group, "max_slot_wal_keep_size", "2560MB")
    read_only = group.member.get_object(f"{CORE_API_PATH}/services/{group.name}-readonly")["spec"]["clusterIP"]
    expect(run_query(group, "SELECT pg_is_in_recovery()", read_only), "the read-only Service selects the primary")
    for pod in group.list_pods():
        entries = read_pod(group, pod.name)["metadata"]["managedFields"]
        managers = [entry["manager"] for entry in entries if "f:kubeblocks.io/role" in str(entry)]
        expect_equal(f"the writers of the role label of {pod.name}", managers, ["Patroni"])
    members = manual.run_documented(
        POSTGRESQL_PAGE,
        "kubectl exec orders-postgresql-0 -- patronictl list",
        kubeconfig=group.member.kubeconfig,
    )
    expect_equal("quorum standbys in patronictl's list", members.count("Quorum Standby"), 2)
    return "three logins were rejected; two replicas stream with a client certificate"


def check_requested_switchover(fleet: Fleet) -> str:
    """A switchover under load loses no write."""
    database = ensure_orders_database(fleet)
    group = database.get_replica_group("eu-1")
    response = manual.run_documented(OPERATIONS_PAGE, "pennant db connect orders --cluster eu-1 -- -c 'SELECT 1'")
    expect("(1 row)" in response, f"unexpected psql output: {response!r}")
    fleet.run_pennant("db", "switchover", "orders", "--cluster", "eu-1", "--candidate", "orders-postgresql-0")
    database.wait_until_running()
    with ExitStack() as writers:
        monitor = UpdateMonitor(group, writers)
        command = "pennant db switchover orders --cluster eu-1 --candidate orders-postgresql-2"
        manual.run_documented(OPERATIONS_PAGE, command)
        monitor.writer.wait_for_write()
        wait_until("a direct write to the new primary", monitor.has_promoted_replica, timeout_seconds=30)
        database.wait_until_running()
    expect_equal("the leader", group.get_leader().name, "orders-postgresql-2")
    monitor.expect_one_lossless_switchover()
    pause = monitor.writer.compute_longest_pause()
    expect(pause <= MAX_WRITE_PAUSE_SECONDS, f"writes paused for {pause:.1f} s")
    return f"none of {len(monitor.writer.acknowledged)} writes lost, longest pause {pause:.1f} s"


def check_replication_lag(fleet: Fleet) -> str:
    """A partitioned replica shows in the phase, and its lag in the status."""
    database, group = start_database(fleet, "distant", 2)

    def get_replica_lag() -> int | None:
        pods = database.read_object()["status"]["members"][0]["components"][0]["pods"]
        return next((pod["lag"] for pod in pods if "lag" in pod), None)

    replica = next(pod for pod in group.list_pods() if not pod.is_leader)
    # Patroni would undo pg_wal_replay_pause().
    process_id = run_query(group, "SELECT pid FROM pg_stat_activity WHERE backend_type = 'startup'", replica.address)
    group.member.run_kubectl("exec", replica.name, "--", "sh", "-c", f"kill -STOP {process_id}")
    run_query(group, "CREATE TABLE filler AS SELECT generate_series(1, 20000)")
    lag = wait_until("the lag to include the write", lambda: (lag := get_replica_lag() or 0) > 1_000_000 and lag)
    group.member.run_kubectl("exec", replica.name, "--", "sh", "-c", f"kill -CONT {process_id}")
    with group.member.partition_pods([group.get_leader().address or ""], [replica.address or ""]):
        wait_for_status(database, "'phase': 'NoRedundancy'")
        run_query(group, "DROP TABLE filler")
    database.wait_until_running()
    database.wipe_out()
    return f"a lag of {lag} bytes; NoRedundancy during the partition, while the primary committed alone"


def check_invalid_parameters(fleet: Fleet) -> str:
    """An invalid parameter is reported, restarts no primary, and a pod that restarts meanwhile still starts."""
    database, group = start_database(fleet, "tuned", 2)
    initial_runs = list_server_runs(group)
    set_parameter(database, "work_mem", "9MB")
    wait_for_setting(group, "work_mem", "9MB")
    for name, value, cause in (
        ("work_mem", "64mb", 'invalid value for parameter "work_mem"'),
        ("max_conections", "200", 'unrecognized configuration parameter "max_conections"'),
        ("session_preload_libraries", "no_such_session_library", "no_such_session_library"),
        # The server would ignore this one at a reload, and then fail to start.
        ("ssl_ciphers", "no-such-cipher", "could not set the cipher list"),
        # With this one it would start, and end every session.
        ("local_preload_libraries", "no_such_local_library", "no_such_local_library"),
    ):
        set_parameter(database, name, value)
        wait_for_status(database, cause)
        expect_equal(f"the phase with {name}={value}", database.read_object()["status"]["phase"], "Abnormal")
        expect_equal(f"servers after {name}={value}", list_server_runs(group), initial_runs)
        set_parameter(database, name, "9MB" if name == "work_mem" else None)
        wait_for_status(database, "'phase': 'Running'")

    primary = group.get_leader()
    for name, value, cause in (
        ("max_connections", "10", "Patroni does not accept"),
        ("shared_buffers", "100GB", "exceeds the memory limit"),
        ("shared_preload_libraries", "no_such_library", "no_such_library"),
    ):
        set_parameter(database, name, value)
        wait_for_status(database, cause)
    expect_equal("the primary's server", list_server_runs(group).get(primary.uid), initial_runs[primary.uid])
    group.member.run_kubectl("delete", "pod", *(pod.name for pod in group.list_pods()))
    wait_until("a primary", lambda: any(pod.is_leader for pod in group.list_pods()))
    wait_for_setting(group, "work_mem", "9MB")
    wait_for_status(database, "rejected the configuration")
    for name in ("shared_buffers", "max_connections", "shared_preload_libraries"):
        set_parameter(database, name, None)
    wait_for_status(database, "'phase': 'Running'")
    database.wipe_out()
    return "eight invalid parameters were reported, and both pods restarted on the last valid ones"


def check_production_settings(fleet: Fleet) -> str:
    """A new database with tuned settings and unusual names serves pgbench, switches over, and restores its backup."""
    database = create_database(fleet, "production", replicas=0)
    annotations = [f"postgresql.pennant.dev/{name}={value}" for name, value in PRODUCTION_SETTINGS.items()]
    fleet.hub.run_kubectl("annotate", "db", database.name, *annotations)
    database.scale_replicas(2)
    database.wait_until_running()
    group = database.get_replica_group("eu-1")
    for name, expected in PRODUCTION_SETTINGS.items():
        if name != "statement_timeout" and not name.startswith("default_transaction"):
            wait_for_setting(group, name, expected)

    with ExitStack() as stack:
        with suppress(psycopg.OperationalError):
            for _ in range(int(PRODUCTION_SETTINGS["max_connections"])):
                connection = stack.enter_context(
                    postgresql.open_connection(group.service, group.password, "app", "app")
                )
        expect_rejected_login(group, "reserved for roles with the SUPERUSER", user="app", password=group.password)
        isolation = connection.execute("SHOW transaction_isolation").fetchone()
        expect_equal("the application's isolation level", isolation, ("serializable",))
        group.member.run_kubectl("exec", group.get_leader().name, "--", "/scripts/ready.sh")

    name, role, password = "Café=1 'x'", 'Jöhn "O\'Neil"', "p@ss'\\ $w0rd:é"
    role_statement = sql.SQL("CREATE ROLE {} LOGIN PASSWORD {}").format(sql.Identifier(role), password)
    database_statement = sql.SQL("CREATE DATABASE {} OWNER {} TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    run_query(group, role_statement.as_string())
    run_query(group, database_statement.format(sql.Identifier(name), sql.Identifier(role)).as_string())
    script = "pgbench --initialize --quiet app && pgbench --transactions=100 --client=2 --max-tries=100 app"
    group.member.run_kubectl("exec", group.get_leader().name, "--", "env", "PGUSER=app", "sh", "-c", script)
    fleet.run_pennant("db", "switchover", database.name)
    fleet.run_pennant("db", "backup", database.name, "--name", database.name)
    run_query(group, "TRUNCATE pgbench_history", database="app")
    run_query(group, sql.SQL("DROP DATABASE {}").format(sql.Identifier(name)).as_string())
    run_query(group, sql.SQL("DROP ROLE {}").format(sql.Identifier(role)).as_string())
    fleet.run_pennant("db", "restore", database.name, "--backup", database.name, "--overwrite")
    totals = "SELECT ARRAY[count(*), sum(delta) - (SELECT sum(abalance) FROM pgbench_accounts)] FROM pgbench_history"
    expect_equal("pgbench's transactions and imbalance", run_query(group, totals, database="app"), [200, 0])
    with postgresql.open_connection(group.service, password, name, role) as connection:
        expect_equal("the encoding", connection.info.parameter_status("server_encoding"), "LATIN1")
    database.wait_until_running()
    database.wipe_out()
    return f"{len(PRODUCTION_SETTINGS)} settings on both pods; pgbench's balances survived a switchover and a restore"


def check_lowered_parameter(fleet: Fleet) -> str:
    """`rollout undo` lowers max_connections on every pod, with no write lost."""
    database, group = start_database(fleet, "limited", 3)
    selector = {"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster", "name": database.name}
    policy = {"apiVersion": "pennant.dev/v1alpha1", "kind": "RolloutPolicy", "metadata": {"name": database.name}}
    spec = {"resourceSelectors": [selector], "waves": [{"name": "all"}]}
    fleet.hub.run_kubectl("apply", "-f", "-", stdin=json.dumps({**policy, "spec": spec}))

    def wait_for_rollout(phase: str, revision: int) -> None:
        path = "/apis/pennant.dev/v1alpha1/namespaces/default/rollouts"
        wait_until(
            f"revision {revision} to be {phase}",
            lambda: any(
                database.name in rollout["metadata"]["name"]
                and (rollout.get("status", {}).get("phase"), rollout.get("status", {}).get("revision"))
                == (phase, revision)
                for rollout in fleet.hub.list_objects(path)
            ),
            timeout_seconds=300,
            interval_seconds=1,
        )

    wait_for_rollout("Complete", 1)
    with ServiceWriter(group) as writer:
        writer.wait_for_write()
        set_parameter(database, "max_connections", "200")
        wait_for_rollout("Complete", 2)
        expect_setting(group, "max_connections", "200")
        fleet.run_pennant("rollout", "undo", database.name)
        wait_for_setting(group, "max_connections", "100")
        writer.wait_for_write()
    expect_equal("acknowledged writes lost", writer.find_missing_writes(group.service), set())
    fleet.hub.run_kubectl("delete", "rolloutpolicy", database.name)
    database.wipe_out()
    return f"200, then 100 on three pods; longest pause {writer.compute_longest_pause():.1f} s"


def check_scaling(fleet: Fleet) -> str:
    """Commits wait for a replica from three pods on. Scaling blocks no write, although a PVC cannot be expanded."""
    database, group = start_database(fleet, "growing", 1)

    def is_strict() -> bool:
        store = group.member.get_object(f"{CORE_API_PATH}/configmaps/{group.name}-patroni-config")
        return bool(json.loads(store["metadata"]["annotations"]["config"])["synchronous_mode_strict"])

    first_uid = group.get_leader().uid
    with ServiceWriter(group) as writer:
        writer.wait_for_write()
        database.scale_replicas(3)
        database.wait_until_running()
        expect(is_strict(), "three pods are Running without synchronous_mode_strict")
        database.set_component_field("volumeClaimTemplates/0/spec/resources/requests/storage", "20Gi")
        wait_for_status(database, "the member rejected PersistentVolumeClaim")
        fleet.run_pennant("db", "switchover", database.name, "--candidate", f"{group.name}-1")
        database.scale_replicas(1)
        wait_until(
            "the switchover and the deletion of the other pods",
            lambda: [(pod.uid, pod.is_leader) for pod in group.list_pods()] == [(first_uid, True)],
        )
        writer.wait_for_write()
    expect(not is_strict(), "one pod has synchronous_mode_strict")
    expect_equal("acknowledged writes lost", writer.find_missing_writes(group.service), set())
    wait_until("the retained PVC", lambda: f"data-{group.name}-1" in fleet.run_pennant("db", "status", database.name))
    database.wipe_out()
    return f"1, 3 and 1 pods; longest pause {writer.compute_longest_pause():.1f} s"


def check_hung_patroni(fleet: Fleet) -> str:
    """Of two pods, a primary whose Patroni is stopped acknowledges no commit once the other has been promoted."""
    database, group = start_database(fleet, "fenced", 2)
    wait_until("a synchronous replica", lambda: run_query(group, "SHOW synchronous_standby_names"))
    primary = group.get_leader()
    # Process 1 only reaps, and its child is the agent.
    stop_agent = (
        "for pid in $(cat /proc/1/task/1/children); do grep -qx patroni /proc/$pid/comm && kill -STOP $pid; done; :"
    )
    with ServiceWriter(group) as old_writer:
        old_writer.wait_for_write()
        group.member.run_kubectl("exec", primary.name, "--", "bash", "-c", stop_agent)
        wait_until(
            "the replica to have the only leader label",
            lambda: [pod.name != primary.name for pod in group.list_pods() if pod.is_leader] == [True],
            timeout_seconds=60,
        )
        wait_until(
            "the liveness probe to restart the old primary",
            lambda: read_pod(group, primary.name)["status"]["containerStatuses"][0]["restartCount"],
        )
        old_writer.wait_for_write()
    database.wait_until_running()
    expect_equal("acknowledged writes lost", old_writer.find_missing_writes(group.service), set())
    expect(
        run_query(group, "SELECT pg_is_in_recovery()", primary.address), f"{primary.name} did not return as a replica"
    )
    database.wipe_out()
    return f"none of {len(old_writer.acknowledged)} writes lost on a connection to the old primary"


def check_replica_beyond_retention(fleet: Fleet) -> str:
    """A replica whose WAL the primary has recycled takes a new base backup, in place of its old data."""
    database, group = start_database(fleet, "lagging", 2)
    for name, value in (("max_slot_wal_keep_size", "16MB"), ("wal_keep_size", "16MB")):
        set_parameter(database, name, value)
        wait_for_setting(group, name, value)
    replica = next(pod for pod in group.list_pods() if not pod.is_leader)
    with group.member.cordon_node():
        group.member.run_kubectl("delete", "pod", replica.name)
        for index in range(5):
            for statement in (f"CREATE TABLE filler_{index} ()", "SELECT pg_switch_wal()", "CHECKPOINT"):
                run_query(group, statement)
        run_query(group, "CREATE TABLE marker AS SELECT 'copied'")
        expect_equal("the slot", run_query(group, "SELECT wal_status FROM pg_replication_slots"), "lost")
    wait_until("the replica to stream", lambda: run_query(group, "SELECT count(*) FROM pg_stat_replication"))
    expect_marker(database, "copied")
    log = group.member.run_kubectl("logs", replica.name)
    expect("taking a new base backup" in log, f"{replica.name} recovered without a base backup")
    database.wipe_out()
    return f"{replica.name} streams again"


def expect_uninitialized(group: ReplicaGroup, ordinal: int) -> None:
    directory = group.get_volume_directory(f"data-{group.name}-{ordinal}")
    expect_equal(f"data directories of {group.name}-{ordinal}", list(directory.glob("pgdata/PG_VERSION")), [])


def check_halted_recovery(fleet: Fleet) -> str:
    """A halted database whose primary lost its PVC never initializes, even if Patroni's store is lost too."""
    database, group = start_database(fleet, "archive", 3)
    write_marker(database, "retained")
    expect_equal("the leader", group.get_leader().name, f"{group.name}-0")
    with database.halt_temporarily("eu-1"):
        group.delete_pvc(0)
    expect_marker(database, "retained")

    fleet.run_pennant("db", "switchover", database.name, "--candidate", f"{group.name}-1")
    write_marker(database, "switched")
    with database.halt_temporarily("eu-1"):
        group.delete_pvc(0)
        group.member.run_kubectl("delete", "configmap", "-l", f"pennant.dev/patroni-scope={group.name}-patroni")
    expect_marker(database, "switched")

    expect_equal("the leader", group.get_leader().name, f"{group.name}-1")
    with database.halt_temporarily("eu-1"):
        group.delete_pvc(1)
        group.member.run_kubectl("delete", "configmap", "-l", f"pennant.dev/patroni-scope={group.name}-patroni")
    database.wait_for_message(f"the data of {group.name}-1 is lost")
    wait_until("the pods to start", lambda: len(group.list_addresses()) == 3)
    time.sleep(20)
    expect_equal("roles", [pod.role for pod in group.list_pods()], [None] * 3)
    expect_uninitialized(group, 1)
    command = "kubectl exec archive-postgresql-2 -- touch /tmp/promote"
    manual.run_documented(POSTGRESQL_PAGE, command, kubeconfig=group.member.kubeconfig)
    expect_marker(database, "switched")
    database.wipe_out()
    return "the data survived; without the store and the primary's PVC, the replicas waited for an order"


def check_lost_only_volume(fleet: Fleet) -> str:
    """A lone pod that lost its volume stays empty and is reported. A new database of that name starts."""
    database, group = start_database(fleet, "single", 1)
    write_marker(database, "lost")
    group.delete_pvc(0)
    wait_for_status(database, f"the data of {group.name}-0 is lost")
    expect_equal("the phase", database.read_object()["status"]["phase"], "Failed")
    expect_uninitialized(group, 0)
    database.wipe_out()
    database, _ = start_database(fleet, database.name, 1)
    database.wipe_out()
    return "the pod did not initialize until the database was created again"


def check_failed_restore(fleet: Fleet) -> str:
    """A restore with --overwrite that fails leaves the existing data on every pod."""
    database, group = start_database(fleet, "ledger", 2)
    expect_atomic_restore(database, group)
    database.wipe_out()
    return "the data survived a truncated dump, and a whole one replaced it"


def expect_atomic_restore(database: Database, group: ReplicaGroup) -> None:
    name = 'shop "a" b'
    for statement in (
        "CREATE ROLE clerk CONNECTION LIMIT 1",
        'CREATE DATABASE "shop ""a"" b" OWNER clerk',
        """ALTER DATABASE "shop ""a"" b" SET work_mem = '9MB'""",
    ):
        run_query(group, statement)
    run_query(group, "CREATE TABLE items AS SELECT generate_series(1, 100000)", database=name)
    database_count = run_query(group, "SELECT count(*) FROM pg_database")
    directory = create_backup(database, group)
    run_query(group, "ALTER ROLE clerk CONNECTION LIMIT 2")
    summary = """SELECT concat_ws(' ', count(*), current_setting('work_mem'),
        (SELECT rolconnlimit FROM pg_roles WHERE rolname = 'clerk'), (SELECT count(*) FROM pg_database),
        (SELECT datdba::regrole FROM pg_database WHERE datname = current_database())) FROM items"""

    dump = max(directory.glob("*.dump"), key=lambda path: path.stat().st_size)
    content = dump.read_bytes()
    dump.write_bytes(content[: len(content) // 2])
    expect_failed_restore(database, "failed")
    expected = f"100000 9MB 2 {database_count} clerk"
    expect_equal("after a truncated dump", run_query(group, summary, database=name), expected)

    dump.write_bytes(content)
    with postgresql.open_connection(group.service, postgresql.read_superuser_password(group), name):
        database.fleet.run_pennant("db", "restore", database.name, "--backup", database.name, "--overwrite")
    expect_marker(database, "backed-up")
    expected = f"100000 9MB 1 {database_count} clerk"
    expect_equal("after a whole dump", run_query(group, summary, database=name), expected)


def check_upgrade_from_0_1_0(fleet: Fleet) -> str:
    """The new definition leaves a database of 0.1.0 alone. The documented steps move its data and password."""
    fleet.run_pennant("apply", "-f", FIXTURES_DIRECTORY / "postgresql.yaml")
    old_spec = read_example_spec(fleet, FIXTURES_DIRECTORY / "postgresql-example.yaml")
    database = Database(fleet, "billing", "postgresql")
    database.apply_spec(old_spec, "eu-1")
    database.wait_until_running()
    old_group = database.get_replica_group("eu-1")
    initial_runs = list_server_runs(old_group)
    manual.run_documented(POSTGRESQL_PAGE, "pennant apply -f policies/databases/postgresql.yaml")
    # The hub must replace the restore script of 0.1.0, which drops each database before it loads the dump.
    expect_atomic_restore(database, old_group)
    run_query(old_group, "CREATE ROLE auditor LOGIN PASSWORD 'audit'")
    expect_equal("servers under the new definition", list_server_runs(old_group), initial_runs)

    manual.run_documented(POSTGRESQL_PAGE, "pennant db backup billing --name upgrade")
    rehearsal, _ = start_database(fleet, "rehearsal", 1)
    manual.run_documented(POSTGRESQL_PAGE, "pennant db restore rehearsal --backup upgrade")
    expect_marker(rehearsal, "backed-up")
    rehearsal.wipe_out()
    patch = """kubectl patch db billing --type merge --patch '{"spec":{"terminationPolicy":"Delete"}}'"""
    manual.run_documented(POSTGRESQL_PAGE, patch)
    manual.run_documented(POSTGRESQL_PAGE, "kubectl delete db billing")
    new_spec = {**old_spec, "clusterDefinitionRef": "postgresql-patroni", "clusterVersionRef": "postgresql-17"}
    new_spec["componentSpecs"][0]["tls"] = False
    database.apply_spec(new_spec, "eu-1")
    database.wait_until_running()
    manual.run_documented(POSTGRESQL_PAGE, "pennant db restore billing --backup upgrade")
    expect_marker(database, "backed-up")

    group = database.get_replica_group("eu-1")
    expect_equal("the password in the Secret", group.password, old_group.password)
    for user, password in (("postgres", old_group.password), ("auditor", "audit")):
        with psycopg.connect(
            host=group.service, user=user, password=password, dbname='shop "a" b', sslmode="disable"
        ) as connection:
            expect_equal("the major version", connection.info.server_version // 10000, 17)
    expect_equal("rows", run_query(group, "SELECT count(*) FROM items", database='shop "a" b'), 100000)
    database.wipe_out()
    return "15 ran untouched; 17 has its rows, its roles and its password"


def check_assigned_user(fleet: Fleet) -> str:
    """Pods and Jobs run with a user id that the image lacks."""
    database = create_database(fleet, "assigned", replicas=0)
    database.set_annotation("pennant.dev/run-as-user", "4321")
    database.scale_replicas(2)
    database.wait_until_running()
    group = database.get_replica_group("eu-1")
    expect_equal("the user id", group.member.run_kubectl("exec", f"{group.name}-0", "--", "id", "-u").strip(), "4321")
    fleet.run_pennant("db", "switchover", database.name)
    create_backup(database, group)
    fleet.run_pennant("db", "restore", database.name, "--backup", database.name, "--overwrite")
    expect_marker(database, "backed-up")
    database.wipe_out()
    return "initdb, a base backup, a switchover, a backup and a restore ran as user 4321"


if __name__ == "__main__":
    with Fleet() as lab:
        checks = [
            check_regional_settings,
            check_logins_and_tls,
            check_rolling_update,
            check_interrupted_updates,
            check_requested_switchover,
            check_backup_and_restore,
            check_hub_restart,
            check_replication_lag,
            check_invalid_parameters,
            check_production_settings,
            check_lowered_parameter,
            check_scaling,
            check_hung_patroni,
            check_replica_beyond_retention,
            check_halted_recovery,
            check_lost_only_volume,
            check_failed_restore,
            check_upgrade_from_0_1_0,
            check_assigned_user,
            check_custom_probe,
        ]
        suite.run_checks(checks, lab, lab.print_diagnostics)
