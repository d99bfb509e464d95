"""One PostgreSQL database in three members that are 40 ms apart, with writers in each."""

import json
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime

from harness import suite
from harness.cluster import Cluster
from harness.database import CORE_API_PATH, DEFINITIONS_DIRECTORY
from harness.fleet import Fleet
from harness.manual import require_documented, run_documented, run_shell
from harness.postgresql import open_connection, run_query
from harness.regions import READY_TIMEOUT_SECONDS, RegionalLoad, ReplicatedDatabase, run_replicated_database
from harness.suite import CheckError, expect, expect_equal, wait_until
from suites import backups

PAGE = "multi-region"
MAX_SWITCHOVER_GAP_SECONDS = 10
MAX_FAILOVER_GAP_SECONDS = 45
# The longest time between two writes that does not count as a gap.
MAX_WRITE_INTERVAL_SECONDS = 3


def expect_gap(description: str, seconds: float, max_seconds: float) -> str:
    expect(seconds <= max_seconds, f"{description} paused writes for {seconds:.1f} s; the bound is {max_seconds:.0f} s")
    return f"{description}: {seconds:.1f} s"


def run_for_cluster(command: str, cluster: str, exit_code: int = 0) -> str:
    """Runs a command of the manual with `cluster` in place of us-1, and returns both its outputs."""
    return run_shell(f"{require_documented(PAGE, command).replace('us-1', cluster)} 2>&1", exit_code=exit_code)


@contextmanager
def isolate_member(member: Cluster) -> Iterator[None]:
    """Partitions `member` from the hub and the other members. Its own writers still reach it."""
    with member.disconnect_from_hub(), member.disconnect_from_members():
        yield


@contextmanager
def stop_hub(fleet: Fleet) -> Iterator[None]:
    fleet.stop_hub(signal.SIGKILL)
    try:
        yield
    finally:
        fleet.start_hub()


def check_shipped_example(fleet: Fleet) -> str:
    """Runs the README's commands, with three pods in each member, and then partitions the primary's cluster."""
    database = ReplicatedDatabase(fleet)
    run_documented(
        "README", "pennant apply -f policies/databases/postgresql.yaml -f policies/databases/replication.yaml"
    )
    run_documented("README", "pennant apply -f policies/databases/examples/multi-region.yaml")
    try:
        with run_replicated_database(fleet, "Synchronous"), RegionalLoad(database) as load:
            expect("Streaming" in run_documented("README", "pennant db status orders"), "no standby is listed")
            run_documented("README", "pennant db switchover orders --to-cluster us-1")
            load.wait_for_writes(*fleet.members)
            switchover_gap = load.compute_longest_gap(*fleet.members)
            database.wait_until_ready()
            primary, standbys, start_time = fleet.members["us-1"], database.list_standbys(), time.time()
            with isolate_member(primary):
                database.wait_for_primary_change(primary.name)
                load.wait_for_writes(*standbys)
                failover_gap = load.compute_longest_gap(*standbys, since=start_time)
            database.wait_until_ready()
            load.expect_no_loss()
    finally:
        fleet.hub.run_kubectl("delete", "replicationpolicy", database.name)
        database.wipe_out()
    switchover = expect_gap("the switchover", switchover_gap, MAX_SWITCHOVER_GAP_SECONDS)
    return f"{switchover}, {expect_gap('the failover', failover_gap, MAX_FAILOVER_GAP_SECONDS)}"


def check_standby_clusters(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Asynchronous") as database:
        primary, standbys = database.get_primary(), database.list_standbys()
        with RegionalLoad(database) as load:
            load.wait_for_writes(*fleet.members)
        load.expect_no_loss()
        expect_equal(
            "committing clusters", {write.cluster_index for write in load.list_writes()}, {fleet.members[primary].index}
        )
        expect_equal("passwords", len({database.get_replica_group(member).password for member in fleet.members}), 1)
        query = """SELECT count(*) FROM pg_stat_replication JOIN pg_stat_ssl USING (pid)
            WHERE application_name ~ '^cluster_' AND ssl AND client_dn IS NOT NULL AND sync_state = 'async'"""
        expect_equal("standbys with a client certificate", database.query_pod(primary, query), len(standbys))
        for member in standbys:
            group = database.get_replica_group(member)
            service = group.member.get_object(f"{CORE_API_PATH}/services/{group.name}-readonly")["spec"]["clusterIP"]
            address = run_query(group, "SELECT host(inet_server_addr())", service)
            expect(address in group.list_addresses(), f"the read-only Service of {member} led to {address}")
        output = run_documented(PAGE, "pennant db status orders")
        expect(re.search(rf"{primary} +Primary +Writable +\d+", output), output)
        expect_equal("standby rows", len(re.findall(r"Standby +Streaming +\d+ +\d+ bytes", output)), len(standbys))
        expect_equal("db connect", database.run_client("-Atc", "SELECT pg_is_in_recovery()").strip(), "f")
    return f"{len(load.list_writes())} writes from {len(fleet.members)} members reached {primary}"


def check_commit_latency(fleet: Fleet) -> str:
    def measure_median(database: ReplicatedDatabase, member: str) -> float:
        group = database.get_replica_group(member)
        durations = []
        with open_connection(group.service, group.password, "app", "app") as connection:
            connection.execute(b"CREATE TABLE IF NOT EXISTS latency (number int)")
            for _ in range(100):
                start_time = time.monotonic()
                connection.execute(b"INSERT INTO latency VALUES (1)", prepare=False)
                durations.append(time.monotonic() - start_time)
        return statistics.median(durations) * 1000

    medians = {}
    for mode in ("Asynchronous", "Synchronous"):
        with run_replicated_database(fleet, mode) as database:
            medians[mode] = [
                measure_median(database, member) for member in (database.get_primary(), database.list_standbys()[0])
            ]
    expect(medians["Asynchronous"][0] < 40 <= medians["Synchronous"][0], f"median commit times in ms: {medians}")
    return "; ".join(
        f"{mode}: {local:.1f} ms beside the primary, {remote:.1f} ms from a standby"
        for mode, (local, remote) in medians.items()
    )


def run_switchovers(fleet: Fleet, mode: str) -> str:
    with run_replicated_database(fleet, mode) as database, RegionalLoad(database) as load:
        directories = [database.get_data_directory_id(member) for member in fleet.members]
        gaps = {}
        for target in (database.list_standbys()[0], database.get_primary()):
            start_time = time.time()
            run_for_cluster("pennant db switchover orders --to-cluster us-1", target)
            load.wait_for_writes(*fleet.members)
            gaps[target] = load.compute_longest_gap(*fleet.members, since=start_time)
            database.wait_until_ready()
            expect_equal("primary", database.get_primary(), target)
        load.expect_no_loss()
        expect_equal(
            "data directories", [database.get_data_directory_id(member) for member in fleet.members], directories
        )
    return ", ".join(expect_gap(f"to {target}", gap, MAX_SWITCHOVER_GAP_SECONDS) for target, gap in gaps.items())


def check_asynchronous_switchover(fleet: Fleet) -> str:
    return run_switchovers(fleet, "Asynchronous")


def check_synchronous_switchover(fleet: Fleet) -> str:
    return run_switchovers(fleet, "Synchronous")


def interrupt_switchover(database: ReplicatedDatabase, load: RegionalLoad, step: str) -> tuple[float, float]:
    """Kills the hub once `step` is stored. Returns the write gap, and the time until the hub acted again."""
    fleet, source, target = database.fleet, database.get_primary(), database.list_standbys()[0]
    epoch, start_time = database.read_topology()["epoch"], time.time()
    read_copy: Callable[[], dict[str, object]] = {
        "decided": database.read_topology,
        "demoted": lambda: database.read_record(source),
        "selected": database.read_topology,
        "promoted": lambda: database.read_record(target),
    }[step]

    def is_stored() -> bool:
        topology = read_copy()
        return topology["epoch"] != epoch or (step in ("decided", "demoted") and "transition" in topology)

    fleet.run_pennant("db", "switchover", database.name, "--to-cluster", target, "--no-wait")
    wait_until(f"the step {step!r}", is_stored, interval_seconds=0.01)
    killed_at = time.time()
    with stop_hub(fleet):
        time.sleep(2)
    absence = time.time() - killed_at
    expect_equal("primary", database.wait_for_primary_change(source), target)
    load.wait_for_writes(*fleet.members)
    gap = load.compute_longest_gap(*fleet.members, since=start_time)
    database.wait_until_ready()
    return gap, absence


def check_interrupted_switchovers(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Asynchronous") as database, RegionalLoad(database) as load:
        results = {
            step: interrupt_switchover(database, load, step) for step in ("decided", "demoted", "selected", "promoted")
        }
        load.expect_no_loss()
    return ", ".join(
        expect_gap(step, gap, MAX_SWITCHOVER_GAP_SECONDS + absence) for step, (gap, absence) in results.items()
    )


def check_hub_stopped_and_restored(fleet: Fleet) -> str:
    """The restore puts back the objects in which the hub stores the topology, and the request that was pending."""
    with run_replicated_database(fleet, "Synchronous") as database, RegionalLoad(database) as load:
        target, old_status = database.list_standbys()[0], database.read_status()
        query = "/api/v1/namespaces/pennant-system/secrets?labelSelector=pennant.dev/replication-managed"
        old_secrets = fleet.hub.list_objects(query)
        fleet.run_pennant("db", "switchover", database.name, "--to-cluster", target)
        database.wait_until_ready()
        load.wait_for_writes(*fleet.members)
        epoch, start_time = database.read_topology()["epoch"], time.time()
        with stop_hub(fleet):
            time.sleep(15)
            patch = json.dumps([{"op": "replace", "path": "/status", "value": old_status}])
            fleet.hub.run_kubectl(
                "patch", "replicationpolicy", database.name, "--subresource=status", "--type=json", "-p", patch
            )
            for secret in old_secrets:
                patch = json.dumps({"data": secret["data"]})
                fleet.hub.run_kubectl(
                    "patch", "secret", "-n", "pennant-system", secret["metadata"]["name"], "-p", patch
                )
        wait_until("the hub to adopt the members' record", lambda: database.read_topology()["epoch"] == epoch)
        database.wait_until_ready()
        time.sleep(5)
        expect_equal("primary and epoch", (database.get_primary(), database.read_topology()["epoch"]), (target, epoch))
        load.wait_for_writes(*fleet.members)
        load.expect_no_loss()
        return expect_gap(
            "no hub", load.compute_longest_gap(*fleet.members, since=start_time), MAX_WRITE_INTERVAL_SECONDS
        )


def check_partition_from_hub(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Synchronous") as database, RegionalLoad(database) as load:
        epoch = database.read_topology()["epoch"]
        with fleet.members[database.get_primary()].disconnect_from_hub():
            wait_until(
                "the primary to be unreachable", lambda: database.read_status()["clusters"][0]["state"] == "Unreachable"
            )
            time.sleep(30)
        database.wait_until_ready()
        expect_equal("epoch", database.read_topology()["epoch"], epoch)
        load.wait_for_writes(*fleet.members)
        return expect_gap("no failover", load.compute_longest_gap(*fleet.members), MAX_WRITE_INTERVAL_SECONDS)


def expect_rejoined(database: ReplicatedDatabase, member: str) -> None:
    """Requires that the former primary `member` is a standby again, and has kept its diverged WAL."""
    revision = database.read_topology()["fences"][member]["revision"]
    database.wait_until_ready()
    expect(database.query_pod(member, "SELECT pg_is_in_recovery()"), f"{member} is still writable")
    group = database.get_replica_group(member)
    directory = group.get_volume_directory(f"data-{group.name}-0") / f"diverged-wal/{revision}"
    expect(list(directory.glob("[0-9A-F]" * 24)), f"{directory} has no WAL segment")


def check_primary_partitioned(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Synchronous") as database, RegionalLoad(database) as load:
        primary, standbys = fleet.members[database.get_primary()], database.list_standbys()
        with isolate_member(primary):
            database.wait_for_primary_change(primary.name)
            load.wait_for_writes(*standbys)
            gap = load.compute_longest_gap(*standbys)
        expect_rejoined(database, primary.name)
        load.wait_for_writes(*fleet.members)
        load.expect_no_loss()
        load.expect_single_writer(primary.index)
    return expect_gap("the failover", gap, MAX_FAILOVER_GAP_SECONDS)


@contextmanager
def reject_epoch(member: Cluster, epoch: int) -> Iterator[None]:
    """Makes `member` reject the topology of `epoch`, which holds a failover just before its promotion."""
    config = "object.metadata.?annotations.config.orValue('')"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["configmaps"]}
    validation = {"expression": f"""!{config}.contains('"epoch":{epoch},')"""}
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]},
        "ValidatingAdmissionPolicyBinding": {"policyName": "reject-epoch", "validationActions": ["Deny"]},
    }
    base = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "reject-epoch"}}
    manifests = "\n".join(json.dumps({**base, "kind": kind, "spec": spec}) for kind, spec in specs.items())
    member.run_kubectl("apply", "-f", "-", stdin=manifests)
    try:
        yield
    finally:
        member.run_kubectl("delete", "-f", "-", stdin=manifests)


def check_primary_returns_during_failover(fleet: Fleet) -> str:
    """After the hub has selected the new primary, the old one reaches the other standby again for 20 s."""
    with run_replicated_database(fleet, "Synchronous") as database, RegionalLoad(database) as load:
        primary, standbys = fleet.members[database.get_primary()], database.list_standbys()
        epoch = database.read_topology()["epoch"]
        with primary.disconnect_from_hub():
            with ExitStack() as stack:
                for member in standbys:
                    stack.enter_context(reject_epoch(fleet.members[member], epoch + 1))
                with primary.disconnect_from_members():
                    wait_until("the next epoch", lambda: database.read_topology()["epoch"] > epoch)
                    stack.enter_context(fleet.members[database.get_primary()].disconnect_from_members())
                time.sleep(20)
                primary_partition = ExitStack()
                primary_partition.enter_context(primary.disconnect_from_members())
            with primary_partition:
                database.wait_for_primary_change(primary.name)
                load.wait_for_writes(*standbys)
        expect_rejoined(database, primary.name)
        load.expect_no_loss()
        load.expect_single_writer(primary.index)
    return "the old primary could not commit with the detached standby"


@contextmanager
def replace_pods(database: ReplicatedDatabase) -> Iterator[None]:
    """Waits until the change that the block makes has replaced every pod."""
    groups = [database.get_replica_group(member) for member in database.fleet.members]
    old_uids = {pod.uid for group in groups for pod in group.list_pods()}
    yield

    def are_pods_replaced() -> bool:
        pod_lists = [group.list_pods() for group in groups]
        return all(pods and all(pod.uid not in old_uids and pod.role for pod in pods) for pods in pod_lists)

    wait_until("the pods to be replaced", are_pods_replaced, READY_TIMEOUT_SECONDS, interval_seconds=1)
    database.wait_until_ready()


def check_mutation_no_detach(fleet: Fleet) -> str:
    """With standbys that stay attached during a failover, `primary_returns_during_failover` must lose writes."""
    original = (DEFINITIONS_DIRECTORY / "replication.yaml").read_text()
    naming = """            connection["application_name"] = state.record["slot"]\n"""
    reattachment = """            topology = state.record["topology"]
            if connection["host"] == "/detached" and topology["primary"] != state.record["cluster"]:
                connection["host"] += "," + topology["clusters"][topology["primary"]]["hosts"][0]\n"""
    mutated = original
    for old, new in ((naming, naming + reattachment), ("conninfo IS NULL OR ", "")):
        expect_equal(f"occurrences of {old!r}", mutated.count(old), 1)
        mutated = mutated.replace(old, new)
    with run_replicated_database(fleet, "Synchronous") as database, replace_pods(database):
        fleet.run_pennant("apply", "-f", "-", stdin=mutated)
    try:
        check_primary_returns_during_failover(fleet)
    except CheckError as error:
        expect("acknowledged writes lost" in str(error), f"the check failed for another reason: {error}")
        return str(error)
    finally:
        with replace_pods(database):
            fleet.run_pennant("apply", "-f", "-", stdin=original)
    raise CheckError("no write was lost, although the standbys were not detached")


def check_manual_failover(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Asynchronous") as database, RegionalLoad(database) as load:
        primary, standbys = fleet.members[database.get_primary()], database.list_standbys()
        command = "pennant db failover orders --to-cluster us-1"
        expect("use a switchover" in run_for_cluster(command, standbys[0], 1), "a healthy primary was not protected")
        with isolate_member(primary):
            wait_until(
                "the primary to be unreachable", lambda: database.read_status()["clusters"][0]["state"] == "Unreachable"
            )
            rejection = run_for_cluster(command, standbys[0], 1)
            expect("--accept-data-loss" in rejection, rejection)
            report = run_for_cluster("pennant db failover orders --to-cluster us-1 --accept-data-loss", standbys[0])
            load.wait_for_writes(*standbys)
        expect_rejoined(database, primary.name)
        load.wait_for_writes(*fleet.members)
        lost = load.find_lost_writes()
        expect(lost, "the partitioned primary's own writers lost nothing, so the report was not tested")
        for output in (rejection, report):
            (bound,) = re.findall(r"after (\S+) may be lost", output)
            earlier = [write for write in lost if write.acknowledged_at < datetime.fromisoformat(bound).timestamp()]
            expect(not earlier, f"writes before {bound} were lost: {earlier[:3]}")
    return f"{len(lost)} writes were lost, all within the report: {report.strip()}"


def crash_leader(database: ReplicatedDatabase, member: str) -> None:
    """Kills the leader's pod of `member` for good, and waits until another pod holds the lock."""
    group = database.get_replica_group(member)
    store = f"{CORE_API_PATH}/configmaps/{group.name}-patroni-leader"

    def read_leader() -> str:
        return str(group.member.get_object(store)["metadata"]["annotations"].get("leader", ""))

    leader = read_leader()
    statuses = group.member.get_object(f"{CORE_API_PATH}/pods/{leader}")["status"]["containerStatuses"]
    with group.member.cordon_node():
        group.member.first_node.kill_containers([status["containerID"] for status in statuses])
        group.member.run_kubectl("delete", "pod", leader, "--wait=false")
        wait_until(f"another leader on {member}", lambda: read_leader() not in ("", leader))


def replace_member(database: ReplicatedDatabase, name: str) -> None:
    """Joins a new, empty cluster under the name of a destroyed one. It must become a standby."""
    database.fleet.run_pennant("unjoin", name, "--force")
    database.fleet.add_member(name)
    database.wait_until_ready()


def check_local_failover_then_cluster_loss(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Synchronous") as database:
        primary, standbys = fleet.members[database.get_primary()], database.list_standbys()
        database.set_member_replicas(primary.name, 3)
        with RegionalLoad(database) as load:
            with stop_hub(fleet):
                crash_leader(database, primary.name)
                load.wait_for_writes(*fleet.members)
            local_gap = load.compute_longest_gap(*fleet.members)
            load.expect_no_loss()
            database.wait_until_ready()
            start_time = time.time()
            # Peers of a lost region get no FIN or RST.
            primary.first_node.run_in_network("ip", "link", "set", "wan", "down")
            fleet.destroy_member(primary.name)
            database.wait_for_primary_change(primary.name)
            load.wait_for_writes(*standbys)
            gap = load.compute_longest_gap(*standbys, since=start_time)
            load.expect_no_loss()
            load.expect_single_writer(primary.index)
    fleet.hub.run_kubectl("delete", "overridepolicy", "replicas")
    replace_member(database, primary.name)
    gaps = {"the local failover without a hub": local_gap, "the destruction of its cluster": gap}
    return ", ".join(expect_gap(name, seconds, MAX_FAILOVER_GAP_SECONDS) for name, seconds in gaps.items())


def check_standby_local_failover(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Synchronous") as database:
        standby = database.list_standbys()[0]
        database.set_member_replicas(standby, 2)
        with RegionalLoad(database) as load, stop_hub(fleet):
            crash_leader(database, standby)
            query = (
                "SELECT count(*) FROM pg_stat_replication WHERE application_name ~ '^cluster_' AND state = 'streaming'"
            )
            time.sleep(12)
            wait_until("every standby to stream", lambda: database.query_pod(database.get_primary(), query) == 2)
            load.wait_for_writes(*fleet.members)
        database.wait_until_ready()
        database.set_member_replicas(standby, 1)
    return f"another pod on {standby} took over the stream without the hub"


def check_update_order(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Asynchronous") as database:
        primary, standbys = database.get_primary(), database.list_standbys()
        key = "postgresql.pennant.dev/max_connections"
        value = str(int(database.query_pod(primary, "SHOW max_connections")) + 10)
        database.apply_override(
            "lower", standbys[0], {"annotationsOverrider": [{"operator": "add", "value": {key: "30"}}]}
        )
        wait_until(
            "the override's rejection", lambda: "max_connections: cannot be overridden" in str(database.read_object())
        )
        fleet.hub.run_kubectl("delete", "overridepolicy", "lower")
        old_pods = database.get_replica_group(primary).list_pods()
        database.set_annotation(key, value)
        wait_until(
            "the replacement of the primary's pod",
            lambda: (
                [pod.uid for pod in database.get_replica_group(primary).list_pods()] != [pod.uid for pod in old_pods]
            ),
            READY_TIMEOUT_SECONDS,
        )
        for member in standbys:
            expect_equal(f"max_connections on {member}", database.query_pod(member, "SHOW max_connections"), value)
        database.wait_until_ready()
        expect_equal("max_connections on the primary", database.query_pod(primary, "SHOW max_connections"), value)
    return "a regional max_connections was rejected, and a common one reached the primary last"


def check_drain(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Synchronous") as database, RegionalLoad(database) as load:
        primary, standbys = database.get_primary(), database.list_standbys()
        path = "/spec/placement/clusterAffinity/exclude"

        def patch_placement(operation: dict[str, object]) -> None:
            fleet.hub.run_kubectl(
                "patch", "propagationpolicy", database.name, "--type=json", "-p", json.dumps([operation])
            )

        patch_placement({"op": "add", "path": path, "value": [primary]})
        database.wait_for_primary_change(primary)
        wait_until(f"{primary} to leave", lambda: len(database.read_status()["clusters"]) == len(standbys))
        load.wait_for_writes(*standbys)
        load.expect_no_loss()
        gap = load.compute_longest_gap(*standbys)
        patch_placement({"op": "remove", "path": path})
        database.wait_until_ready()
    return expect_gap("the switchover before the removal", gap, MAX_SWITCHOVER_GAP_SECONDS)


def check_other_exposures(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Asynchronous") as database:
        for exposure in ("NodePort", "MultiClusterService", "LoadBalancer"):
            revision = database.read_topology()["revision"]
            database.patch_policy(expose=exposure)
            time.sleep(10)
            database.wait_until_ready()
            expect(database.read_topology()["revision"] > revision, f"{exposure} changed no endpoint")
            with RegionalLoad(database) as load:
                fleet.run_pennant("db", "switchover", database.name, "--to-cluster", database.list_standbys()[0])
                load.wait_for_writes(*fleet.members)
                load.expect_no_loss()
    return "each exposure carried writes and a switchover"


def check_backups(fleet: Fleet) -> str:
    with run_replicated_database(fleet, "Asynchronous") as database:
        backups.apply_storage_secret(fleet)
        settings = backups.build_spec("postgresql", 1, archivePeriod="10s")["backup"]
        with replace_pods(database):
            fleet.hub.run_kubectl(
                "patch", "db", database.name, "--type=merge", "-p", json.dumps({"spec": {"backup": settings}})
            )
        back_up_primary(database)
        fleet.run_pennant("db", "switchover", database.name, "--to-cluster", database.list_standbys()[0])
        database.wait_until_ready()
        primary, standby = database.get_primary(), fleet.members[database.list_standbys()[0]]
        back_up_primary(database)
        keys = backups.get_s3_server().list_keys(backups.BUCKET, settings["s3"]["prefix"])
        repositories = {key.split("/pgbackrest/")[0] for key in keys if "/pgbackrest/" in key}
        expect_equal("repositories", len(repositories), 1)

        # The standby still reaches the S3 server.
        with standby.first_node.drop_packets("POSTROUTING -o wan -p tcp --dport 5432"):
            database.query_pod(primary, "CREATE TABLE archived AS SELECT 1")
            query = "SELECT to_regclass('archived') IS NOT NULL"
            wait_until("a table from the archive", lambda: database.query_pod(standby.name, query), interval_seconds=2)
        database.wait_until_ready()
        with replace_pods(database):
            fleet.hub.run_kubectl("patch", "db", database.name, "--type=merge", "-p", '{"spec": {"backup": null}}')
    return "two primaries backed up to one repository, and a disconnected standby read its WAL"


def back_up_primary(database: ReplicatedDatabase) -> None:
    def is_archiving() -> bool:
        statuses = {status["cluster"]: status for status in database.read_object()["status"]["members"]}
        return "archivedUntil" in str(statuses[database.get_primary()])

    wait_until("the primary's agent to archive", is_archiving, interval_seconds=1)
    database.fleet.run_pennant("db", "backup", database.name, "--s3")


def check_existing_data(fleet: Fleet) -> str:
    """Joins independent databases, and then deletes their policy."""
    database = ReplicatedDatabase(fleet, "billing")
    database.apply_example(("Cluster", "PropagationPolicy"))
    database.wait_until_running()
    for member in fleet.members:
        database.query_pod(member, f"CREATE TABLE origin AS SELECT '{member}' AS name")
    database.apply_example(("ReplicationPolicy",))
    primary = database.read_policy()["spec"]["initialPrimary"]
    others = [member for member in fleet.members if member != primary]
    password = database.get_replica_group(primary).password
    wait_until("the policy's rejection", lambda: "spec.replaceData" in str(database.read_status()))
    time.sleep(5)
    for member in fleet.members:
        expect_equal(f"data on {member}", database.query_pod(member, "SELECT name FROM origin"), member)

    database.patch_policy(replaceData=others)
    database.wait_until_ready()
    for member in fleet.members:
        expect_equal(f"data on {member}", database.query_pod(member, "SELECT name FROM origin"), primary)
        expect(database.get_replica_group(member).password == password, f"{member} has another password")

    pods = [database.get_replica_group(member).list_pods() for member in fleet.members]
    with RegionalLoad(database) as load:
        fleet.hub.run_kubectl("delete", "replicationpolicy", database.name)
        time.sleep(15)
        load.wait_for_writes(*fleet.members)
    expect_equal("pods", [database.get_replica_group(member).list_pods() for member in fleet.members], pods)
    stateful_set = fleet.members[primary].run_kubectl("get", "statefulset", "billing-postgresql", "-o", "json")
    expect("approved-revision" not in stateful_set, "the primary's updates still wait for an approval")
    database.wipe_out()
    return f"only {primary}'s data and password remained, and deleting the policy changed no pod"


def print_diagnostics(fleet: Fleet) -> None:
    print(fleet.hub.run_kubectl("get", "replicationpolicies", "-o", "jsonpath={.items[*].status}"))
    fleet.print_diagnostics()


CHECKS = [
    check_shipped_example,
    check_standby_clusters,
    check_commit_latency,
    check_asynchronous_switchover,
    check_synchronous_switchover,
    check_interrupted_switchovers,
    check_hub_stopped_and_restored,
    check_partition_from_hub,
    check_primary_partitioned,
    check_primary_returns_during_failover,
    check_mutation_no_detach,
    check_manual_failover,
    check_standby_local_failover,
    check_local_failover_then_cluster_loss,
    check_update_order,
    check_drain,
    check_other_exposures,
    check_backups,
    check_existing_data,
]

if __name__ == "__main__":
    with Fleet() as running_fleet:
        suite.run_checks(CHECKS, running_fleet, lambda: print_diagnostics(running_fleet))
