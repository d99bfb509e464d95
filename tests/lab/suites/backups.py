"""Backups to object storage, restores from it, declared roles, password rotation, pooling and metrics."""

import base64
import fcntl
import http.client
import json
import re
import signal
import ssl
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import psycopg

from harness import suite
from harness.cluster import Cluster, JsonObject, run_command, start_clusters, stop_cluster
from harness.database import CORE_API_PATH, DEFINITIONS_DIRECTORY, Database, ReplicaGroup
from harness.fleet import Fleet
from harness.manual import WORKING_DIRECTORY, require_documented, run_documented, run_shell
from harness.postgresql import get_timeline, open_connection, read_superuser_password, run_query
from harness.s3 import S3Server
from harness.suite import expect, expect_equal, wait_until
from suites import engines

PAGE = "database-backups"
DOCUMENTED_TIME = "2027-01-08T12:00:00Z"
BUCKET = "backups"
PLAINTEXT = "a value that encryption must hide"
# The definition and version of each engine.
ENGINES = {
    "postgresql": ("postgresql-patroni", "postgresql-17"),
    "redis": ("redis-sentinel", "redis-8.0"),
    "valkey": ("valkey-sentinel", "valkey-8.1"),
    "etcd": ("etcd-raft", "etcd-3.5"),
}


@cache
def get_s3_server() -> S3Server:
    server = S3Server()
    server.create_bucket(BUCKET)
    return server


def apply_storage_secret(fleet: Fleet, name: str = "backup-storage", **replacements: str) -> None:
    server = get_s3_server()
    data = {
        "accessKeyId": server.access_key,
        "secretAccessKey": server.secret_key,
        "passphrase": "correct horse $(battery) 'staple'",
        "ca.crt": server.ca_file.read_text(),
    }
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data | replacements}
    fleet.hub.run_kubectl("apply", "-f", "-", stdin=json.dumps(secret))


def build_spec(engine: str, replicas: int, **backup: object) -> JsonObject:
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    component = {
        "name": engine,
        "componentDefRef": engine,
        "replicas": replicas,
        "monitor": engine == "postgresql",
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
        "volumeClaimTemplates": [{"name": "data", "spec": claim}],
    }
    storage = {
        "endpoint": get_s3_server().endpoint,
        "bucket": BUCKET,
        "prefix": f"lab/{uuid.uuid4().hex[:8]}",
        "secretName": "backup-storage",
    }
    spec: JsonObject = {
        "clusterDefinitionRef": ENGINES[engine][0],
        "clusterVersionRef": ENGINES[engine][1],
        "terminationPolicy": "Delete",
        "componentSpecs": [component],
        "backup": {"s3": storage, **backup},
    }
    return spec | ({"pooler": {"poolSize": 2}} if engine == "postgresql" else {})


def create_database(fleet: Fleet, name: str, engine: str, replicas: int, **backup: object) -> Database:
    """Creates a database on eu-1 unless it exists, and waits for its first backup."""
    database = Database(fleet, name, engine)
    if not fleet.hub.run_kubectl("get", "db", name, "--ignore-not-found"):
        fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY)
        apply_storage_secret(fleet)
        database.apply_spec(build_spec(engine, replicas, **backup), "eu-1")
    wait_for_first_backup(database)
    return database


def create_orders(fleet: Fleet) -> Database:
    return create_database(fleet, "orders", "postgresql", 2, archivePeriod="10s")


def read_component_status(database: Database) -> JsonObject:
    members = database.read_object().get("status", {}).get("members") or [{}]
    return dict((members[0].get("components") or [{}])[0])


def wait_for_status_message(database: Database, text: str) -> None:
    wait_until(
        f"{database.name} to report {text!r}",
        lambda: text in read_component_status(database).get("message", ""),
        interval_seconds=1,
    )


def wait_for_first_backup(database: Database) -> None:
    def has_backup() -> bool:
        status = read_component_status(database)
        return status.get("phase") == "Running" and "lastBackupTime" in status.get("backup", {})

    wait_until(f"{database.name} to be Running with a backup", has_backup, timeout_seconds=400, interval_seconds=1)


def patch_spec(database: Database, patch: JsonObject, member: str = "eu-1") -> None:
    """Merges `patch` into the spec, and waits until the member has the agent's new settings."""
    path = f"{CORE_API_PATH}/configmaps/{database.name}-{database.engine}-agent"
    cluster = database.fleet.members[member]
    previous_data = cluster.get_object(path)["data"]
    database.fleet.hub.run_kubectl("patch", "db", database.name, "--type=merge", "-p", json.dumps({"spec": patch}))
    wait_until("the member to have the new settings", lambda: cluster.get_object(path)["data"] != previous_data)
    refresh_volumes(database.get_replica_group(member))


def refresh_volumes(group: ReplicaGroup) -> None:
    """A change to a pod makes the kubelet update its mounted files, which otherwise takes up to a minute."""
    pods = [pod.name for pod in group.list_pods()]
    group.member.run_kubectl("annotate", "--overwrite", "pods", *pods, f"lab.test/refreshed={time.time()}")


def list_keys(database: Database, pattern: str = "") -> list[str]:
    """Returns the keys under the database's prefix that match `pattern`, without the prefix."""
    prefix = database.read_object()["spec"]["backup"]["s3"]["prefix"] + "/"
    keys = get_s3_server().list_keys(BUCKET, prefix)
    return [key.removeprefix(prefix) for key in keys if re.search(pattern, key)]


def list_backups(database: Database) -> tuple[list[list[str]], list[list[str]]]:
    """Returns the rows of both tables of `pennant db backups`."""
    backups, _, ranges = database.fleet.run_pennant("db", "backups", database.name).partition("\n\n")
    return [row.split() for row in backups.splitlines()[1:]], [row.split() for row in ranges.splitlines()[1:]]


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_metrics(group: ReplicaGroup, port: int = 9188, path: str = "/metrics.txt") -> dict[str, float]:
    """Returns the leader's metrics, with the last sample of each name."""
    with closing(http.client.HTTPConnection(str(group.get_leader().address), port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        content_type = response.getheader("Content-Type", "")
        expect(content_type.startswith("text/plain"), f"{path} has the content type {content_type!r}")
        samples = re.findall(r"^(\w+)(?:\{.*\})? (\S+)$", response.read().decode(), re.MULTILINE)
    return {name: float(value) for name, value in samples}


def wait_for_archive(group: ReplicaGroup, seconds: float) -> None:
    """Waits until the leader reports that the archive reaches the Unix time `seconds`."""
    wait_until(
        f"the archive to reach {format_time(seconds)}",
        lambda: read_metrics(group).get("pennant_backup_archived_timestamp_seconds", 0) > seconds,
        interval_seconds=1,
    )


def delete_database(database: Database) -> None:
    database.delete_and_wait()
    database.fleet.hub.run_kubectl("delete", "propagationpolicy", database.name)


def expect_restore_error(fleet: Fleet, name: str, arguments: str, expected: str) -> None:
    output = run_shell(f"pennant db restore {name} {arguments} 2>&1", exit_code=1)
    expect(expected in output, f"expected {expected!r} in {output!r}")
    delete_database(Database(fleet, name, "postgresql"))


def verify_snapshots(fleet: Fleet, engine: str, replicas: int) -> str:
    source = create_database(fleet, engine, engine, replicas)
    write, read = (["put"], ["get", "--print-value-only"]) if engine == "etcd" else (["set"], ["get"])
    source.run_client(*write, "key", PLAINTEXT)
    fleet.run_pennant("db", "backup", source.name, "--s3")
    time.sleep(1)
    target_time = format_time(time.time())
    source.run_client(*write, "key", "overwritten")
    patch_spec(source, {"backup": {"cronExpression": "* * * * *"}})
    fleet.stop_hub(signal.SIGKILL)
    try:
        # The snapshot's name must be later than the hub's exit.
        exit_name = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        wait_until(
            "a scheduled snapshot with the hub down",
            lambda: max(list_keys(source, "tar.gz")).rpartition("/")[2] > exit_name,
            interval_seconds=1,
        )
    finally:
        fleet.start_hub()
    prefix = source.read_object()["spec"]["backup"]["s3"]["prefix"]
    header = get_s3_server().read_object(BUCKET, f"{prefix}/{list_keys(source, 'tar.gz')[0]}")[:6]
    expect_equal("the header of an encrypted snapshot", header, b"RCLONE")

    copy = Database(fleet, f"{engine}-copy", engine)
    fleet.run_pennant("db", "restore", copy.name, "--from", source.name, "--to-time", target_time, "--cluster", "eu-1")
    for pod in copy.get_replica_group("eu-1").list_pods():
        expect_equal(f"the value on {pod.name}", copy.run_client(*read, "key", pod=pod.name).strip(), PLAINTEXT)
    delete_database(copy)

    oldest_name = list_backups(source)[0][0][2]
    patch_spec(source, {"backup": {"retentionPeriod": "1s"}})
    wait_until("old snapshots to expire", lambda: not list_keys(source, oldest_name))
    expect(list_backups(source)[0], "the retention deleted every snapshot")
    delete_database(source)
    return f"restored {replicas} pods to the snapshot before {target_time}"


def check_redis_snapshots(fleet: Fleet) -> str:
    return verify_snapshots(fleet, "redis", 3)


def check_valkey_snapshots(fleet: Fleet) -> str:
    return verify_snapshots(fleet, "valkey", 1)


def check_etcd_snapshots(fleet: Fleet) -> str:
    return verify_snapshots(fleet, "etcd", 3)


def check_postgresql_metrics(fleet: Fleet) -> str:
    group = create_orders(fleet).get_replica_group("eu-1")
    metrics = read_metrics(group, 9187, "/metrics")
    expect_equal("pg_up", metrics["pg_up"], 1)
    expect(metrics["pg_stat_archiver_archived_count"] > 0, "the exporter counts no archived segment")
    expect_equal("pennant_backup_failing", read_metrics(group)["pennant_backup_failing"], 0)
    return f"{len(metrics)} metrics from the exporter"


def read_password(group: ReplicaGroup, secret_name: str) -> str:
    return base64.b64decode(
        group.member.get_object(f"{CORE_API_PATH}/secrets/{secret_name}")["data"]["password"]
    ).decode()


def can_log_in(address: str, user: str, password: str, database: str) -> bool:
    try:
        open_connection(address, password, database, user).close()
    except psycopg.OperationalError:
        return False
    return True


def check_declared_roles(fleet: Fleet) -> str:
    database = create_orders(fleet)
    group = database.get_replica_group("eu-1")
    pod_uids = {pod.uid for pod in group.list_pods()}
    owner = {"name": "shop_owner", "connectionLimit": 5}
    reader = {"name": "reports", "memberOf": ["pg_read_all_data"]}
    databases = [{"name": "shop", "owner": "shop_owner", "extensions": ["pgcrypto"]}]
    patch_spec(database, {"roles": [owner, reader], "databases": databases})
    password, reader_password = (read_password(group, f"orders-role-{name}") for name in ("shop-owner", "reports"))
    wait_until("shop_owner to log in", lambda: can_log_in(group.service, "shop_owner", password, "shop"))
    wait_until("pgcrypto", lambda: run_query(group, "SELECT to_regproc('gen_random_bytes')", database="shop"))
    with open_connection(group.service, password, "shop", "shop_owner") as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS items AS SELECT 1 AS number")
    with open_connection(group.service, reader_password, "shop", "reports") as connection:
        expect_equal("the rows that reports reads", connection.execute("TABLE items").fetchall(), [(1,)])

    patch_spec(database, {"roles": [owner | {"memberOf": ["missing"]}]})
    wait_for_status_message(database, "missing")
    patch_spec(database, {"roles": [owner], "databases": []})
    wait_until("reports to be disabled", lambda: not can_log_in(group.service, "reports", reader_password, "shop"))
    expect_equal("rows after the removal", run_query(group, "SELECT count(*) FROM items", database="shop"), 1)
    expect_equal("pods", {pod.uid for pod in group.list_pods()}, pod_uids)
    database.wait_until_running()
    return "created two roles and a database, and disabled a role, with no restart"


def check_removed_roles_field(fleet: Fleet) -> str:
    database = Database(fleet, "revoked", "postgresql")
    spec = build_spec("postgresql", 1) | {"roles": [{"name": "reports"}]}
    # Either field would keep the agent.
    del spec["backup"], spec["pooler"]
    fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY)
    database.apply_spec(spec, "eu-1")
    database.wait_until_running()
    group = database.get_replica_group("eu-1")
    password = read_password(group, "revoked-role-reports")
    wait_until("reports to log in", lambda: can_log_in(group.service, "reports", password, "postgres"))
    patch_spec(database, {"roles": None})
    wait_until("reports to be disabled", lambda: not can_log_in(group.service, "reports", password, "postgres"))
    expect(can_log_in(group.service, "app", group.password, "app"), "app cannot log in either")
    delete_database(database)
    return "a role lost its login when spec.roles was removed"


def check_pooler(fleet: Fleet) -> str:
    database = create_orders(fleet)
    group = database.get_replica_group("eu-1")
    address = group.member.get_object(f"{CORE_API_PATH}/services/{group.name}-pooler")["spec"]["clusterIP"]
    connections = [open_connection(address, group.password, "app", "app") for _ in range(10)]
    backends = {connection.execute("SELECT pg_backend_pid()").fetchone() for connection in connections}
    expect(len(backends) <= 4, f"two pools of two used {len(backends)} server connections")
    for user, password in [("app", "wrong"), ("postgres", ""), ("postgres", read_superuser_password(group))]:
        for name in ("app", "pgbouncer_auth", "pgbouncer"):
            expect(not can_log_in(address, user, password, name), f"{user} logged in to {name} through the pooler")
    fleet.run_pennant("db", "switchover", database.name)
    for connection in connections:
        with connection:
            expect_equal("in recovery", connection.execute("SELECT pg_is_in_recovery()").fetchone(), (False,))
    return f"10 clients shared {len(backends)} server connections, and stayed connected through a switchover"


def expect_patroni_status(address: str, password: str, expected: int) -> None:
    """Requests a reload. Patroni applies its own configuration file up to one `loop_wait` after a change."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    headers = {"Authorization": "Basic " + base64.b64encode(f"patroni:{password}".encode()).decode()}

    def has_status() -> bool:
        with (
            suppress(OSError),
            closing(http.client.HTTPSConnection(address, 8008, timeout=5, context=context)) as client,
        ):
            client.request("POST", "/reload", headers=headers)
            return client.getresponse().status == expected
        return False

    wait_until(f"Patroni on {address} to respond with {expected}", has_status, timeout_seconds=15)


def check_credential_rotation(fleet: Fleet) -> str:
    database = create_orders(fleet)
    before = database.get_replica_group("eu-1")
    superuser_password = read_superuser_password(before)
    pod_uids = {pod.uid for pod in before.list_pods()}
    patroni_password = read_password(before, "orders-patroni-credential")
    start_time = time.time()
    run_documented("database-operations", "pennant db rotate-credentials orders")
    duration = time.time() - start_time
    group = database.get_replica_group("eu-1")
    expect(can_log_in(group.service, "app", group.password, "app"), "the new password is rejected")
    # A replica that reconnects must still log in.
    run_query(group, "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_replication")
    wait_until("replication", lambda: run_query(group, "SELECT count(*) FROM pg_stat_replication"))
    for pod in group.list_pods():
        log = group.member.run_kubectl("logs", pod.name, "-c", "postgresql", f"--since-time={format_time(start_time)}")
        expect("authentication failed" not in log, f"{pod.name} logged a failed login")
    expect(not can_log_in(group.service, "app", before.password, "app"), "the old password is accepted")
    expect(not can_log_in(group.service, "postgres", superuser_password, "app"), "the old superuser is accepted")
    new_patroni_password = read_password(group, "orders-patroni-credential")
    for address in group.list_addresses():
        expect_patroni_status(address, patroni_password, 401)
        expect_patroni_status(address, new_patroni_password, 202)
    expect_equal("pods", {pod.uid for pod in group.list_pods()}, pod_uids)
    return f"rotated in {duration:.0f} s with no restart and no failed login"


def check_archive_failure(fleet: Fleet) -> str:
    database = create_orders(fleet)
    group = database.get_replica_group("eu-1")
    apply_storage_secret(fleet, secretAccessKey="revoked")
    time.sleep(2)
    refresh_volumes(group)
    start_time = time.time()
    try:
        wait_until("the metric", lambda: read_metrics(group).get("pennant_backup_failing") == 1, interval_seconds=1)
        wait_until("the phase", lambda: read_component_status(database)["phase"] == "Abnormal", interval_seconds=1)
        delay = time.time() - start_time
        status = fleet.run_pennant("db", "status", database.name)
        expect("403" in status and "revoked" not in status, f"the status lacks the cause or has the key: {status}")
        run_query(group, "CREATE TABLE during_outage AS SELECT 1; SELECT pg_switch_wal()")
        wait_until("pending WAL", lambda: read_metrics(group)["pennant_backup_pending_wal_bytes"], interval_seconds=1)
    finally:
        apply_storage_secret(fleet)
    time.sleep(2)
    refresh_volumes(group)
    wait_for_archive(group, time.time())
    database.wait_until_running()
    expect_equal("recoverable ranges", len(list_backups(database)[1]), 1)
    run_query(group, "DROP TABLE during_outage")
    return f"Abnormal after {delay:.0f} s; the archive has no gap afterwards"


def check_storage_errors(fleet: Fleet) -> str:
    """Each wrong setting of the storage is reported. An unencrypted repository is listed with no pod running."""
    database = create_database(fleet, "plain", "postgresql", 1, encrypted=False, cronExpression="@daily")
    storage = database.read_object()["spec"]["backup"]["s3"]
    for field, value, cause in (
        ("bucket", "no-such-bucket", "no-such-bucket"),
        ("endpoint", "https://missing.lab.test", "missing.lab.test"),
    ):
        patch_spec(database, {"backup": {"s3": storage | {field: value}}})
        wait_for_status_message(database, cause)
        expect_equal(f"the phase with the {field} {value}", read_component_status(database)["phase"], "Abnormal")
    patch_spec(database, {"backup": {"s3": storage, "encrypted": True}})
    wait_for_status_message(database, "check spec.backup.encrypted")
    patch_spec(database, {"backup": {"encrypted": False}})
    group = database.get_replica_group("eu-1")
    wait_for_archive(group, time.time())
    (info_key,) = list_keys(database, r"/backup\.info$")
    header = get_s3_server().read_object(BUCKET, f"{storage['prefix']}/{info_key}")[:10]
    expect_equal("the header of an unencrypted file", header, b"[backrest]")

    start_time = time.monotonic()
    list_backups(database)
    running_seconds = time.monotonic() - start_time
    database.scale_replicas(0)
    pods_path = f"{CORE_API_PATH}/pods?labelSelector=app.kubernetes.io/instance={database.name}"
    wait_until("the pod to stop", lambda: not group.member.list_objects(pods_path))
    start_time = time.monotonic()
    backups, ranges = list_backups(database)
    stopped_seconds = time.monotonic() - start_time
    expect_equal("backups and ranges", (len(backups), len(ranges)), (1, 1))
    expect_equal("pods after the listing", group.member.list_objects(pods_path), [])
    delete_database(database)
    return (
        "reported a wrong bucket, endpoint and encryption setting; "
        f"`db backups` took {running_seconds:.1f} s, and {stopped_seconds:.1f} s for a stopped database"
    )


def check_archive_gap(fleet: Fleet) -> str:
    """A lost segment ends the recoverable range, and a backup starts another. Retention then deletes the first."""
    database = create_database(fleet, "gap", "postgresql", 1, archivePeriod="5s")
    group = database.get_replica_group("eu-1")
    for _ in range(2):
        run_query(group, "SELECT pg_current_xact_id()")
        wait_for_archive(group, time.time())
    prefix = database.read_object()["spec"]["backup"]["s3"]["prefix"]
    get_s3_server().delete_object(BUCKET, f"{prefix}/{max(list_keys(database, '/[0-9A-F]{24}-'))}")
    gap_time = format_time(time.time())
    run_query(group, "SELECT pg_current_xact_id()")
    wait_for_archive(group, time.time())
    backups, ranges = list_backups(database)
    expect(all(row[3] < gap_time for row in ranges), f"a range crosses the gap at {gap_time}: {ranges}")
    arguments = f"--from gap --to-time {gap_time} --cluster eu-1"
    expect_restore_error(fleet, "gap-copy", arguments, "is not in a recoverable range")

    patch_spec(database, {"backup": {"retentionPeriod": "1s"}})
    wait_until("a range after the gap", lambda: any(row[2] > gap_time for row in list_backups(database)[1]), 300, 5)
    for _ in range(2):
        fleet.run_pennant("db", "backup", database.name, "--s3")
    expect_equal("the objects of the first backup", list_keys(database, f"/{backups[0][2]}/"), [])
    delete_database(database)
    return "refused a time after the gap, took a new backup, and expired the first"


@contextmanager
def stop_pod(group: ReplicaGroup, name: str) -> Iterator[None]:
    """Deletes a pod, and holds the lock of its volume so that its replacement does not start during the block."""
    with (group.get_volume_directory(f"data-{name}") / "lock").open() as lock:
        group.member.run_kubectl("delete", "pod", name, "--wait=false")
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def check_abandoned_timeline(fleet: Fleet) -> str:
    """A pod stops before Patroni records its promotion, and the old primary is promoted. The two must not diverge."""
    database = create_orders(fleet)
    group = database.get_replica_group("eu-1")
    wait_until("a synchronous replica", lambda: run_query(group, "SHOW synchronous_standby_names"))
    primary, replica = sorted(group.list_pods(), key=lambda pod: not pod.is_leader)
    timeline = get_timeline(group)

    def read_annotations(name: str, keys: list[str]) -> JsonObject:
        annotations = group.member.get_object(f"{CORE_API_PATH}/configmaps/{name}")["metadata"]["annotations"]
        return {key: annotations[key] for key in keys}

    keys = {"sync": ["leader", "sync_standby", "quorum"], "config": ["history"], "leader": ["failsafe"]}
    store = {suffix: read_annotations(f"{group.name}-patroni-{suffix}", keys[suffix]) for suffix in keys}
    with ExitStack() as replica_lock:
        with stop_pod(group, primary.name):
            wait_until("a promotion", lambda: not run_query(group, "SELECT pg_is_in_recovery()", replica.address))
            run_query(group, "CREATE TABLE abandoned AS SELECT 1", replica.address)
            replica_lock.enter_context(stop_pod(group, replica.name))
            # The real window is a few seconds, so this simulates it by reverting Patroni's records.
            for suffix, annotations in store.items():
                patch = json.dumps({"metadata": {"annotations": annotations}})
                group.member.run_kubectl(
                    "patch", "configmap", f"{group.name}-patroni-{suffix}", "--type=merge", "--patch", patch
                )
        wait_until(
            f"{primary.name} to lead again",
            lambda: [pod.name for pod in group.list_pods() if pod.is_leader] == [primary.name],
        )
        wait_until("the promotion to end", lambda: not run_query(group, "SELECT pg_is_in_recovery()"))
        run_query(group, "CREATE TABLE current AS SELECT 1")
        expect_equal("the timeline", get_timeline(group), timeline + 2)
    database.wait_until_running()
    wait_until("the replica to stream", lambda: run_query(group, "SELECT count(*) FROM pg_stat_replication"))
    tables = "SELECT array_agg(tablename::text) FROM pg_tables WHERE tablename IN ('abandoned', 'current')"
    wait_until(
        "both pods to have only the primary's table",
        lambda: [run_query(group, tables, address) for address in group.list_addresses()] == [["current"]] * 2,
        timeout_seconds=30,
    )
    run_query(group, "DROP TABLE current")
    wait_for_archive(group, time.time())
    for index in (1, 2):
        expect(
            list_keys(database, f"/{timeline + index:08X}.history"), f"the archive lacks timeline {timeline + index}"
        )
    return f"{primary.name} skipped timeline {timeline + 1}, and {replica.name} was rewound"


def check_chained_restore(fleet: Fleet) -> str:
    """A restored database has its own archive, which restores in turn, also to a time when it was idle."""
    group = create_orders(fleet).get_replica_group("eu-1")
    run_query(group, "DROP TABLE IF EXISTS chain; CREATE TABLE chain AS SELECT 1 AS number")
    wait_for_archive(group, time.time())
    command = "pennant db restore orders-copy --from orders --from-cluster eu-1 --to-time latest --cluster us-1"
    run_shell(require_documented(PAGE, command).replace("us-1", "eu-1"))
    output = run_shell(command.replace("us-1", "eu-1") + " 2>&1", exit_code=1)
    expect("already runs a database" in output, f"a second restore printed {output!r}")

    copy = Database(fleet, "orders-copy", "postgresql")
    wait_for_first_backup(copy)
    group = copy.get_replica_group("eu-1")
    run_query(group, "INSERT INTO chain VALUES (2)")
    wait_for_archive(group, time.time())
    idle_time = time.time() + 1
    wait_for_archive(group, idle_time)
    run_shell(f"pennant db restore idle --from orders-copy --to-time {format_time(idle_time)} --cluster eu-1")
    second_copy = Database(fleet, "idle", "postgresql")
    expect_equal("the rows", run_query(second_copy.get_replica_group("eu-1"), "SELECT sum(number) FROM chain"), 3)
    delete_database(second_copy)
    delete_database(copy)
    return "restored the end of the archive, and then an idle time of the copy"


def create_tls_secret(member: Cluster, name: str, host: str) -> Path:
    """Stores a certificate for `host` from a new authority, under keys of a user's choice. Returns the authority."""
    authority, key, certificate = (WORKING_DIRECTORY / f"{name}.{suffix}" for suffix in ("ca", "key", "pem"))
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    run_command(*request, "-subj", "/CN=Example CA", "-keyout", f"{authority}.key", "-out", authority)
    signing = ["-CA", str(authority), "-CAkey", f"{authority}.key", "-addext", "basicConstraints=CA:FALSE"]
    names = ["-subj", "/O=Example, Inc./CN=*.Orders DB", "-addext", f"subjectAltName=DNS:{host}"]
    run_command(*request, *signing, *names, "-keyout", key, "-out", certificate)
    files = [f"--from-file={path.suffix[1:]}={path}" for path in (authority, key, certificate)]
    member.run_kubectl("create", "secret", "generic", name, *files)
    return authority


def check_constrained_postgresql(fleet: Fleet) -> str:
    """Every container and Job runs under the constraints of the `engines` suite, with a user's own certificate."""
    (member,) = start_clusters(engines.CONSTRAINED_MEMBER_NAME, domain=engines.CONSTRAINED_DOMAIN)
    fleet.members[member.name] = member
    limits = ["--namespaces", "default", "--kinds", engines.DATABASE_KINDS]
    fleet.run_pennant("join", member.name, "--cluster-kubeconfig", member.kubeconfig, *limits)
    member.run_kubectl("apply", "-f", "-", stdin=engines.QUOTA_MANIFESTS)
    member.run_kubectl("label", "--overwrite", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY)
    apply_storage_secret(fleet)
    host = "strict.example"
    authority = create_tls_secret(member, "strict-tls", host)
    spec = build_spec("postgresql", 2, archivePeriod="5s")
    issuer = {"name": "UserProvided", "secretRef": {"name": "strict-tls", "ca": "ca", "cert": "pem", "key": "key"}}
    spec["componentSpecs"][0] |= {"tls": True, "issuer": issuer}
    database = Database(fleet, "strict", "postgresql")
    annotations = {
        "pennant.dev/cluster-domain": engines.CONSTRAINED_DOMAIN,
        "pennant.dev/run-as-user": engines.ASSIGNED_USER_ID,
    }
    engines.create_annotated_database(fleet, database.name, spec, annotations)
    database.apply_spec(spec, member.name)
    wait_for_first_backup(database)
    group = database.get_replica_group(member.name)
    for service in (group.name, f"{group.name}-pooler"):
        address = member.get_object(f"{CORE_API_PATH}/services/{service}")["spec"]["clusterIP"]
        login = f"user=app password={group.password} sslmode=verify-full sslrootcert={authority}"
        psycopg.connect(login, host=host, hostaddr=address).close()

    policy = member.get_object(f"/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/{group.name}")
    open_ports = {port["port"] for port in policy["spec"]["ingress"][1]["ports"]}
    listening_ports = {port for port, remote in engines.list_sockets(group, f"{group.name}-0") if not remote}
    expect_equal("the ports that only peers may reach", listening_ports - open_ports, {8008})

    run_query(group, "CREATE TABLE marker AS SELECT 'restored'")
    fleet.run_pennant("db", "switchover", database.name)
    fleet.run_pennant("db", "backup", database.name, "--name", database.name)
    wait_for_archive(group, time.time())
    copy = Database(fleet, "strict-copy", "postgresql")
    fleet.run_pennant("db", "restore", copy.name, "--from", "strict", "--to-time", "latest", "--cluster", member.name)
    expect_equal("the restored row", run_query(copy.get_replica_group(member.name), "TABLE marker"), "restored")
    user_id = member.run_kubectl("exec", "strict-copy-postgresql-0", "--", "id", "-u").strip()
    expect_equal("the copy's user id", user_id, engines.ASSIGNED_USER_ID)
    delete_database(copy)
    delete_database(database)
    fleet.run_pennant("unjoin", member.name)
    fleet.destroy_member(member.name)
    return "a switchover, both kinds of backup and a restore work under limited RBAC, a quota, a user id and a domain"


def replace_hub(fleet: Fleet) -> None:
    """Replaces the hub with one that has no record of any member or database."""
    fleet.stop_hub(signal.SIGKILL)
    stop_cluster("hub")
    (fleet.hub,) = start_clusters("hub")
    fleet.__enter__()


def check_point_in_time_restore(fleet: Fleet) -> str:
    """Destroys eu-1 and the hub, so it runs last."""
    database = create_orders(fleet)
    group = database.get_replica_group("eu-1")
    run_query(group, "DROP TABLE IF EXISTS events; CREATE TABLE events (number int)", database="app")
    run_documented(PAGE, "pennant db backup orders --s3")
    fleet.run_pennant("db", "switchover", database.name)

    fleet.stop_hub(signal.SIGKILL)
    run_query(group, "INSERT INTO events SELECT generate_series(1, 1000)", database="app")
    # One commit is in the half second before the target, and the next in the half second after it.
    with open_connection(group.service, read_superuser_password(group), "app") as connection:
        time.sleep(1.5 - time.time() % 1)
        connection.execute("INSERT INTO events VALUES (1001)")
        target = int(time.time()) + 1
        time.sleep(max(0, target - time.time()) + 0.01)
        connection.execute("INSERT INTO events VALUES (1002)")
    wait_for_archive(group, time.time())
    fleet.start_hub()
    expect("RECOVERABLE-FROM" in run_documented(PAGE, "pennant db backups orders"), "no recoverable range is listed")
    prefix = database.read_object()["spec"]["backup"]["s3"]["prefix"]
    (info_key,) = list_keys(database, r"/backup\.info$")
    header = get_s3_server().read_object(BUCKET, f"{prefix}/{info_key}")[:8]
    expect_equal("the header of an encrypted file", header, b"Salted__")
    (WORKING_DIRECTORY / "orders.yaml").write_text(fleet.hub.run_kubectl("get", "db", "orders", "-o", "yaml"))

    fleet.destroy_member("eu-1")
    source_keys = get_s3_server().list_keys(BUCKET, f"{prefix}/default/orders/eu-1/")
    replace_hub(fleet)
    fleet.add_member("us-1")
    fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY)
    apply_storage_secret(fleet, passphrase="another")
    expect_restore_error(fleet, "early", "-f orders.yaml --to-time latest --cluster us-1", "passphrase")
    apply_storage_secret(fleet)

    command = (
        "pennant db restore orders -f orders.yaml --from-cluster eu-1 --to-time 2027-01-08T12:00:00Z --cluster us-1"
    )
    start_time = time.time()
    run_shell(require_documented(PAGE, command).replace(DOCUMENTED_TIME, format_time(target)))
    duration = time.time() - start_time
    group = database.get_replica_group("us-1")
    for address in group.list_addresses():
        rows = run_query(group, "SELECT count(*) || '/' || max(number) FROM events", address, "app")
        expect_equal(f"the row count and last row on {address}", rows, "1001/1001")
    expect(can_log_in(group.service, "app", group.password, "app"), "the new database rejects its own password")

    wait_for_first_backup(database)
    keys = get_s3_server().list_keys(BUCKET, f"{prefix}/default/orders/eu-1/")
    expect_equal("the source's objects", keys, source_keys)
    expect_equal("members with backups", {row[0] for row in list_backups(database)[0]}, {"eu-1", "us-1"})
    return f"restored two pods to {format_time(target)} on us-1 in {duration:.0f} s, without eu-1 and the first hub"


if __name__ == "__main__":
    with Fleet(["eu-1"]) as lab:
        suite.run_checks(
            [
                check_redis_snapshots,
                check_valkey_snapshots,
                check_etcd_snapshots,
                check_storage_errors,
                check_archive_gap,
                check_constrained_postgresql,
                check_postgresql_metrics,
                check_declared_roles,
                check_removed_roles_field,
                check_pooler,
                check_credential_rotation,
                check_archive_failure,
                # The restores after it cross the timeline that it skips.
                check_abandoned_timeline,
                check_chained_restore,
                check_point_in_time_restore,
            ],
            lab,
            lab.print_diagnostics,
        )
