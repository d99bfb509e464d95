"""Injects each unplanned fault into each engine under load, with the hub running and with it stopped."""

import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from harness import suite
from harness.database import CORE_API_PATH
from harness.failover import MEMBER_NAME, DatabasePod, DataLossError, FailoverDatabase, Trial, stop_hub
from harness.fleet import Fleet
from harness.suite import CheckError, expect, expect_equal, wait_until
from harness.writers import EtcdConnection, RedisConnection

type Check = Callable[[Fleet], str]

SERVER_COMMANDS = {"postgresql": "postgres", "etcd": "etcd", "redis": "redis-server", "valkey": "valkey-server"}
# Redis and Valkey replicate asynchronously.
ALLOWED_LOSS_SECONDS = {"postgresql": 0, "etcd": 0, "redis": 3, "valkey": 3}
# Longer than any lease or lock of the engines and their controllers.
API_SERVER_OUTAGE_SECONDS = 35
# The value in kubeadm's CoreDNS configuration.
DNS_TTL_SECONDS = 30
# With the default of 100,000 entries, no check would write enough for a member to join from a snapshot.
FREQUENT_ETCD_SNAPSHOTS = {"export ETCD_AUTO_COMPACTION": "export ETCD_SNAPSHOT_COUNT=1000 ETCD_AUTO_COMPACTION"}
NO_EMPTY_PRIMARY_GUARD = {"is_data_lost(int(": "False and is_data_lost(int("}

current_database: FailoverDatabase | None = None


def discard_database() -> None:
    global current_database
    if database := current_database:
        current_database = None
        database.remove()


@contextmanager
def use_database(fleet: Fleet, engine: str, replacements: dict[str, str] | None = None) -> Iterator[FailoverDatabase]:
    """Yields a healthy database. The next check of `engine` reuses it, unless it has `replacements` or this raises."""
    global current_database
    if current_database and (current_database.engine != engine or replacements):
        discard_database()
    database = current_database or FailoverDatabase(fleet, engine)
    if not current_database:
        database.member.start_workers()
        database.member.run_kubectl("cordon", MEMBER_NAME)
        database.member.set_dns_ttl(DNS_TTL_SECONDS)
        # A failed check leaves its database.
        for other_engine in SERVER_COMMANDS:
            FailoverDatabase(fleet, other_engine).remove()
        database.apply_definitions(replacements or {})
        database.create()
    current_database = None
    database.wait_until_redundant()
    yield database
    current_database = database
    if replacements:
        discard_database()


def find_volume_directory(database: FailoverDatabase, pod: DatabasePod) -> Path:
    claim = database.member.get_object(f"{CORE_API_PATH}/persistentvolumeclaims/data-{pod.name}")
    return database.member.directory / "volumes" / str(claim["spec"]["volumeName"])


def drain_node(trial: Trial) -> None:
    try:
        trial.member.run_kubectl("drain", trial.node.name, "--delete-emptydir-data", "--force", "--timeout=120s")
        trial.wait_for_new_leader()
        trial.wait_for_writes()
    finally:
        trial.member.run_kubectl("uncordon", trial.node.name)


def kill_processes(trial: Trial) -> None:
    trial.database.kill_pod_processes(trial.leader)
    trial.wait_for_writes()


def kill_server(trial: Trial) -> None:
    """Kills the engine's processes, but not Patroni or a start script that supervises them."""
    trial.node.signal_processes(signal.SIGKILL, trial.node.find_processes(SERVER_COMMANDS[trial.database.engine]))
    trial.wait_for_writes()


def delete_pod(trial: Trial) -> None:
    trial.member.run_kubectl("delete", "pod", trial.leader.name)
    trial.wait_for_writes()


def lose_node(trial: Trial) -> None:
    """Writes must resume with no help. Only then is the node replaced, as an administrator would replace it."""
    volume_directory = find_volume_directory(trial.database, trial.leader)
    trial.node.kill()
    try:
        shutil.rmtree(volume_directory)
        trial.wait_for_new_leader()
        trial.wait_for_writes()
    finally:
        trial.member.run_kubectl("delete", "pvc", f"data-{trial.leader.name}", "--wait=false")
        trial.member.run_kubectl("delete", "node", trial.node.name)
        trial.member.run_kubectl("delete", "pods", f"--field-selector=spec.nodeName={trial.node.name}", "--force")
        pvcs_path = f"{CORE_API_PATH}/persistentvolumeclaims"
        wait_until("the PVC's deletion", lambda: volume_directory.name not in str(trial.member.list_objects(pvcs_path)))
        # A pod that was created before that can stay Pending until the StatefulSet's next sync.
        trial.member.run_kubectl("delete", "pod", trial.leader.name, "--ignore-not-found")
        trial.node.start()


def freeze_node(trial: Trial) -> None:
    with trial.node.freeze():
        trial.wait_for_new_leader()
        trial.wait_for_writes()
    trial.wait_for_writes()


def partition_node(trial: Trial) -> None:
    """The writers still reach the old leader, which reaches neither its peers nor the API server."""
    with trial.node.partition(is_reachable_by_suite=True):
        trial.wait_for_new_leader()
        trial.wait_for_writes()
    trial.wait_for_writes()


def isolate_primary(trial: Trial) -> None:
    """The primary reaches the API server and the writers, but neither replica."""
    replicas = [pod.address for pod in trial.database.list_pods() if not pod.is_leader]
    with trial.member.partition_pods([trial.leader.address], replicas):
        trial.wait_for_new_leader()
        trial.wait_for_writes()
    trial.wait_for_writes()


def kill_all_pods(trial: Trial) -> None:
    with ThreadPoolExecutor() as executor:
        list(executor.map(trial.database.kill_pod_processes, trial.database.list_pods()))
    trial.wait_for_writes()


def kill_candidate(trial: Trial) -> None:
    """PostgreSQL's candidate dies after `pg_ctl promote` and before its end; another engine's once it is labelled."""
    database = trial.database
    if database.engine != "postgresql":
        with trial.node.freeze():
            database.kill_pod_processes(trial.wait_for_new_leader())
        return trial.wait_for_writes()

    replicas = {find_volume_directory(database, pod): pod for pod in database.list_pods() if not pod.is_leader}
    # The startup process carries out a promotion, so stopping it holds the candidate in the middle of one.
    startup_pids = [
        pid
        for pod in replicas.values()
        for pid in database.get_node(pod).find_processes("postgres")
        if b"startup" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    expect_equal("startup processes", len(startup_pids), len(replicas))
    trial.node.signal_processes(signal.SIGSTOP, startup_pids)
    try:
        trial.member.run_kubectl("delete", "pod", trial.leader.name, "--wait=false")
        candidate = wait_until(
            "a promotion to begin",
            lambda: next((pod for volume, pod in replicas.items() if any(volume.glob("*/promote"))), None),
            timeout_seconds=90,
        )
        database.kill_pod_processes(candidate)
    finally:
        trial.node.signal_processes(signal.SIGCONT, startup_pids)
    trial.wait_for_writes()


def stop_api_server(trial: Trial) -> None:
    with trial.member.stop_api_server():
        time.sleep(API_SERVER_OUTAGE_SECONDS)
    # The controllers and Patroni reconnect during this time.
    time.sleep(10)
    expect_equal("failed writes", trial.writer.errors, [])
    expect_equal("the leader", trial.database.get_leader().uid, trial.leader.uid)


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[Trial], None]
    # PostgreSQL's bound on the write gap. Other engines, and faults without one, must recover by themselves.
    max_gap_seconds: float | None = None


FAULTS = [
    Fault("node_drained", drain_node, 5),
    Fault("processes_killed", kill_processes, 10),
    Fault("server_killed", kill_server, 10),
    Fault("pod_deleted", delete_pod, 10),
    Fault("node_lost", lose_node, 30),
    Fault("node_frozen", freeze_node, 30),
    Fault("node_partitioned", partition_node, 30),
    Fault("api_server_stopped", stop_api_server),
    Fault("all_pods_killed", kill_all_pods),
    Fault("candidate_killed", kill_candidate),
]
POSTGRESQL_FAULTS = [*FAULTS, Fault("primary_isolated", isolate_primary, 30)]


def reset_restart_backoff(database: FailoverDatabase) -> None:
    """Replaces pods that an earlier check killed, since the kubelet would delay their next restart by 10 s or more."""
    for pod in database.list_pods():
        if pod.restart_count:
            database.member.run_kubectl("delete", "pod", pod.name)
            database.wait_until_redundant()


def run_trial(database: FailoverDatabase, inject: Callable[[Trial], None]) -> tuple[str, float]:
    """Returns a summary of the losses, and the longest write gap from before the fault until full recovery."""
    with ExitStack() as writers:
        trial = Trial(database, writers)
        inject(trial)
        database.wait_until_redundant()
        trial.writer.wait_for_write()
    return trial.verify_writes(ALLOWED_LOSS_SECONDS[database.engine]), trial.writer.compute_longest_pause()


def build_check(engine: str, fault: Fault, is_hub_running: bool) -> Check:
    def check_fault(fleet: Fleet) -> str:
        with use_database(fleet, engine) as database:
            if fault.name.endswith("killed"):
                reset_restart_backoff(database)
            with nullcontext() if is_hub_running else stop_hub(fleet):
                losses, gap_seconds = run_trial(database, fault.inject)
            database.wait_until_running()
        summary = f"{losses}, longest gap {gap_seconds:.1f} s"
        if engine == "postgresql" and fault.max_gap_seconds:
            expect(gap_seconds <= fault.max_gap_seconds, f"{summary}, expected at most {fault.max_gap_seconds} s")
        return summary

    check_fault.__name__ = f"check_{engine}_{fault.name}_hub_{'running' if is_hub_running else 'stopped'}"
    return check_fault


def check_etcd_snapshot_join(fleet: Fleet) -> str:
    """A member whose volume was replaced joins from a snapshot, then leads and serves authenticated clients."""

    def replace_volume(trial: Trial) -> None:
        database = trial.database

        def write_entries(_: int) -> None:
            with closing(EtcdConnection(database.service_address, database.password, 10)) as connection:
                for number in range(900):
                    connection.write_number("filler", number)

        # etcd keeps 5,000 entries before its last snapshot.
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(write_entries, range(8)))
        joiner = next(pod for pod in database.list_pods() if not pod.is_leader)
        trial.member.run_kubectl("delete", "pvc", f"data-{joiner.name}", "--wait=false")
        trial.member.run_kubectl("delete", "pod", joiner.name)
        database.wait_until_redundant()
        expect("applied snapshot" in trial.member.run_kubectl("logs", joiner.name), "the member got no snapshot")
        fleet.run_pennant("db", "switchover", database.name, "--candidate", joiner.name)
        expect_equal("the leader", trial.wait_for_new_leader().name, joiner.name)
        trial.wait_for_writes()

    with use_database(fleet, "etcd", FREQUENT_ETCD_SNAPSHOTS) as database:
        return run_trial(database, replace_volume)[0]


def measure_memory_bytes(pids: list[int]) -> int:
    """Sums proportional set sizes, so that a page that a fork shares counts once, as it does in a cgroup."""
    kibibytes = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            kibibytes += sum(map(int, re.findall(r"\nPss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())))
    return kibibytes << 10


def check_redis_rewrite_memory(fleet: Fleet) -> str:
    """A full Redis rewrites its log while every value changes. The lab enforces no limit, so memory is measured."""
    with use_database(fleet, "redis") as database:
        leader = database.get_leader()
        node = database.get_node(leader)
        limit = database.build_spec()["componentSpecs"][0]["resources"]["limits"]["memory"]
        limit_bytes = int(limit.removesuffix("Mi")) << 20
        with closing(RedisConnection(leader.address, database.password, 60)) as connection:

            def is_rewriting() -> bool:
                return "aof_rewrite_in_progress:1" in connection.send_command("INFO", "persistence")[0]

            def write_values(first_key: int, character: str) -> None:
                script = "for key = ARGV[1], ARGV[1] + 499 do redis.call('SETRANGE', 'filler' .. key, 0, ARGV[2]) end"
                command: list[str | int] = ["EVAL", script, 0, first_key, character * 4000]
                # The primary rejects writes while its replicas lag.
                wait_until("a write", lambda: database.try_client(lambda: connection.send_command(*command)))
                connection.send_command("WAIT", 2, 10_000)

            def read_used_bytes() -> int:
                return int(re.findall(r"used_memory:(\d+)", connection.send_command("INFO", "memory")[0])[0])

            max_bytes, key_count = int(connection.send_command("CONFIG", "GET", "maxmemory")[1]), 0
            while read_used_bytes() < 0.9 * max_bytes:
                write_values(key_count, "a")
                key_count += 500
            wait_until("the automatic rewrite to end", lambda: not is_rewriting())
            # The delay for each key keeps the fork alive until the parent has changed every page.
            connection.send_command("CONFIG", "SET", "rdb-key-save-delay", 10_000)
            connection.send_command("BGREWRITEAOF")
            for first_key in range(0, key_count, 500):
                write_values(first_key, "b")
            used_bytes = measure_memory_bytes(node.find_processes("redis-server"))
            expect(is_rewriting(), "the rewrite ended before every value had changed")
    discard_database()
    summary = f"{used_bytes >> 20} MiB in use with {key_count} values copied, of a limit of {limit_bytes >> 20} MiB"
    expect(max_bytes < used_bytes <= limit_bytes, summary)
    return summary


def check_redis_restore_across_nodes(fleet: Fleet) -> str:
    """A backup on one node's volume cannot reach the other pods' volumes, so its restore must stop no pod."""
    with use_database(fleet, "redis") as database:
        uids = [pod.uid for pod in database.list_pods()]
        fleet.run_pennant("db", "backup", database.name, "--name", "local")
        output = fleet.run_failing_command("db", "restore", database.name, "--backup", "local", "--overwrite")
        expect("and backup.local.redis together, so nothing was changed" in output, output)
        expect_equal("pods", [pod.uid for pod in database.list_pods() if pod.is_ready], uids)
    return "the restore was rejected, and every pod kept running"


def restart_with_empty_primary(database: FailoverDatabase) -> str:
    """Starts all pods again without the primary's volume and Patroni's store, so only the replicas have the data."""
    with ExitStack() as writers:
        trial = Trial(database, writers)
    member, workers = database.member, [pod.node_name for pod in database.list_pods()]
    replica_volumes = [find_volume_directory(database, pod) for pod in database.list_pods() if not pod.is_leader]
    member.run_kubectl("cordon", *workers)
    try:
        # Replicas go first, so that the primary's shutdown promotes neither.
        member.run_kubectl("delete", "pod", *(pod.name for pod in database.list_pods() if not pod.is_leader))
        member.run_kubectl("delete", "pvc", f"data-{trial.leader.name}", "--wait=false")
        member.run_kubectl("delete", "pod", trial.leader.name)
        member.run_kubectl("delete", "configmap", f"--selector=pennant.dev/patroni-scope={database.group_name}-patroni")
    finally:
        member.run_kubectl("uncordon", *workers)

    def has_refused() -> bool:
        return "DataLost" in str(
            member.get_object(f"{CORE_API_PATH}/pods?fieldSelector=metadata.name={trial.leader.name}")
        )

    def is_serving() -> bool:
        return (
            database.try_client(lambda: database.find_lost_numbers(trial.writer, database.service_address)) is not None
        )

    wait_until("the empty pod to lead or to exit", lambda: has_refused() or is_serving(), interval_seconds=1)
    if is_serving():
        return trial.verify_writes(allowed_loss_seconds=0)
    expect(all(any(volume.glob("*/global/pg_control")) for volume in replica_volumes), "a replica lost its data")
    wait_until("the phase to be Failed", lambda: database.read_object()["status"]["phase"] == "Failed")
    return "the empty pod refused to lead, the replicas kept their data, and the phase is Failed"


def check_postgresql_empty_primary(fleet: Fleet) -> str:
    with use_database(fleet, "postgresql") as database:
        summary = restart_with_empty_primary(database)
    discard_database()
    return summary


def expect_data_loss(action: Callable[[], object]) -> str:
    try:
        result = action()
    except DataLossError as error:
        return f"detected: {error}"
    raise CheckError(f"the mutation was not detected: {result}")


def check_mutation_no_empty_primary_guard(fleet: Fleet) -> str:
    """`postgresql_empty_primary` must fail without the guard."""
    with use_database(fleet, "postgresql", NO_EMPTY_PRIMARY_GUARD) as database:
        return expect_data_loss(lambda: restart_with_empty_primary(database))


def check_mutation_asynchronous_commit(fleet: Fleet) -> str:
    """The partition check must fail when commits do not wait for a replica."""
    with use_database(fleet, "postgresql") as database:
        database.set_annotation("postgresql.pennant.dev/synchronous_commit", "off")
        wait_until(
            "the setting to apply",
            lambda: database.run_client("-Atc", "SHOW synchronous_commit").strip() == "off",
            interval_seconds=2,
        )
        database.wait_until_running()
        summary = expect_data_loss(lambda: run_trial(database, partition_node))
    discard_database()
    return summary


CHECKS: list[Check] = [
    *(
        build_check("postgresql", fault, is_hub_running)
        for is_hub_running in (True, False)
        for fault in POSTGRESQL_FAULTS
    ),
    check_postgresql_empty_primary,
    check_mutation_asynchronous_commit,
    check_mutation_no_empty_primary_guard,
    *(build_check("etcd", fault, is_hub_running) for is_hub_running in (True, False) for fault in FAULTS),
    check_etcd_snapshot_join,
    *(build_check("redis", fault, is_hub_running) for is_hub_running in (True, False) for fault in FAULTS),
    check_redis_restore_across_nodes,
    check_redis_rewrite_memory,
    # Valkey shares Redis's scripts.
    *(build_check("valkey", fault, False) for fault in FAULTS if fault.name in ("pod_deleted", "node_partitioned")),
]


def print_diagnostics(fleet: Fleet) -> None:
    fleet.print_diagnostics()
    selector = "--selector=statefulset.kubernetes.io/pod-name"
    with suppress(CheckError):
        print(fleet.members[MEMBER_NAME].run_kubectl("logs", selector, "--prefix", "--tail=40", "--ignore-errors"))


if __name__ == "__main__":
    with Fleet([MEMBER_NAME]) as lab:
        suite.run_checks(CHECKS, lab, lambda: print_diagnostics(lab))
