"""A database of three pods on three worker nodes, and the measurement of one fault in it."""

import base64
import json
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from harness.cluster import JsonObject
from harness.database import CORE_API_PATH, DEFINITIONS_DIRECTORY, Database
from harness.fleet import Fleet
from harness.nodes import Node
from harness.suite import CheckError, expect_equal, wait_until
from harness.writers import (
    CLIENT_ERRORS,
    CLIENT_TIMEOUT_SECONDS,
    Connection,
    EtcdConnection,
    PostgresqlConnection,
    RedisConnection,
    StreamWriter,
)

MEMBER_NAME = "eu-1"
POD_COUNT = 3
CONNECTION_TYPES: dict[str, type[Connection]] = {
    "postgresql": PostgresqlConnection,
    "etcd": EtcdConnection,
    "redis": RedisConnection,
    "valkey": RedisConnection,
}


class DataLossError(CheckError):
    """The database lost more acknowledged writes than its engine may."""


@dataclass(frozen=True)
class DatabasePod:
    name: str
    uid: str
    address: str
    node_name: str
    is_leader: bool
    is_ready: bool
    container_ids: list[str]
    restart_count: int

    @classmethod
    def from_object(cls, pod: JsonObject) -> "DatabasePod":
        metadata, containers = pod["metadata"], pod["status"].get("containerStatuses", [])
        conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            address=pod["status"].get("podIP", ""),
            node_name=pod["spec"].get("nodeName", ""),
            is_leader=metadata["labels"].get("kubeblocks.io/role") in ("primary", "leader"),
            is_ready=conditions.get("Ready") == "True" and "deletionTimestamp" not in metadata,
            container_ids=[container["containerID"] for container in containers if "running" in container["state"]],
            restart_count=sum(container["restartCount"] for container in containers),
        )


class FailoverDatabase(Database):
    """The example of `engine`, with each pod on a worker node of its own. Only `create` needs the hub."""

    def __init__(self, fleet: Fleet, engine: str) -> None:
        super().__init__(fleet, f"failover-{engine}", engine)
        self.member = fleet.members[MEMBER_NAME]
        self.group_name = f"{self.name}-{engine}"
        self.service_address = self.password = ""

    def apply_definitions(self, replacements: dict[str, str]) -> None:
        """Applies the shipped definitions, with each key of `replacements` replaced in their text."""
        text = "\n---\n".join(path.read_text() for path in sorted(DEFINITIONS_DIRECTORY.glob("*.yaml")))
        for old, new in replacements.items():
            expect_equal(f"occurrences of {old!r} in the definitions", text.count(old), 1)
            text = text.replace(old, new)
        self.fleet.run_pennant("apply", "--filename=-", stdin=text)

    def build_spec(self) -> JsonObject:
        example = (DEFINITIONS_DIRECTORY / "examples" / f"{self.engine}.yaml").read_text().split("\n---\n")[0]
        parsed = self.fleet.hub.run_kubectl("create", "--dry-run=client", "-o", "json", "-f", "-", stdin=example)
        spec: JsonObject = json.loads(parsed)["spec"]
        spec["terminationPolicy"] = "Halt"
        spec["affinity"] = {"podAntiAffinity": "Required", "topologyKeys": ["kubernetes.io/hostname"]}
        spec["componentSpecs"][0]["replicas"] = POD_COUNT
        return spec

    def create(self) -> None:
        self.apply_spec(self.build_spec(), MEMBER_NAME)
        self.wait_until_running()
        self.load_connection_settings()
        if self.engine == "postgresql":
            self.wait_until_redundant()
            wait_until("the table to be created", lambda: self.try_client(self.create_table))

    def remove(self) -> None:
        if self.fleet.hub.run_kubectl("get", "db", self.name, "--ignore-not-found"):
            self.wipe_out()
        # A check that failed while the database was halted leaves its PVCs.
        self.member.run_kubectl("delete", "pvc", f"--selector=app.kubernetes.io/instance={self.name}")

    def load_connection_settings(self) -> None:
        service = self.member.get_object(f"{CORE_API_PATH}/services/{self.group_name}")
        self.service_address, self.password = service["spec"]["clusterIP"], self.read_password("conn")

    def read_password(self, login: str) -> str:
        secret = self.member.get_object(f"{CORE_API_PATH}/secrets/{self.name}-{login}-credential")
        return base64.b64decode(secret["data"]["password"]).decode()

    def create_table(self) -> bool:
        with closing(PostgresqlConnection(self.service_address, self.password, 10)) as connection:
            connection.run_query("CREATE TABLE IF NOT EXISTS writes (stream text, number int)")
        return True

    @staticmethod
    def try_client[T](action: Callable[[], T]) -> T | None:
        try:
            return action()
        except CLIENT_ERRORS:
            return None

    def list_pods(self) -> list[DatabasePod]:
        selector = f"app.kubernetes.io/instance={self.name},statefulset.kubernetes.io/pod-name"
        pods = self.member.list_objects(f"{CORE_API_PATH}/pods?labelSelector={selector}")
        return [DatabasePod.from_object(pod) for pod in pods]

    def get_leader(self) -> DatabasePod:
        leaders = [pod for pod in self.list_pods() if pod.is_leader]
        expect_equal("pods labelled leader", len(leaders), 1)
        return leaders[0]

    def get_node(self, pod: DatabasePod) -> Node:
        return self.member.get_node(pod.node_name)

    def kill_pod_processes(self, pod: DatabasePod) -> None:
        self.get_node(pod).kill_containers(pod.container_ids)

    def can_survive_fault(self) -> bool:
        """Whether all pods are ready, and the engine itself counts each as able to replace the leader."""
        pods = self.list_pods()
        leaders = [pod for pod in pods if pod.is_leader]
        if sum(pod.is_ready for pod in pods) != POD_COUNT or len(leaders) != 1:
            return False
        if self.engine == "postgresql":
            query = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = 'quorum'"
            password = self.read_password("superuser")
            with closing(PostgresqlConnection(leaders[0].address, password, 5, "postgres")) as primary:
                return len(primary.run_query(query)) == POD_COUNT - 1
        if self.engine == "etcd":
            with closing(EtcdConnection(leaders[0].address, self.password, 5)) as leader:
                members = leader.call_api("cluster/member/list")["members"]
            return sum("name" in member and not member.get("isLearner") for member in members) == POD_COUNT
        return all(self.is_sentinel_ready(pod) for pod in pods)

    def is_sentinel_ready(self, pod: DatabasePod) -> bool:
        with closing(RedisConnection(pod.address, self.password, 5, port=26379)) as sentinel:
            peers = [
                dict(zip(fields[::2], fields[1::2], strict=True))
                for kind in ("REPLICAS", "SENTINELS")
                for fields in sentinel.send_command("SENTINEL", kind, self.group_name)
            ]
        states = [(peer["flags"], peer.get("master-link-status")) for peer in peers]
        return states == [("slave", "ok")] * (POD_COUNT - 1) + [("sentinel", None)] * (POD_COUNT - 1)

    def wait_until_redundant(self) -> None:
        wait_until("every pod to replicate", lambda: self.try_client(self.can_survive_fault), 240, interval_seconds=1)

    def find_lost_numbers(self, writer: StreamWriter, address: str) -> set[int]:
        with closing(CONNECTION_TYPES[self.engine](address, self.password, 10)) as connection:
            return set(writer.acknowledged) - connection.read_numbers(writer.stream)

    def start_writer(self, stack: ExitStack, address: str, timeout_seconds: float) -> StreamWriter:
        stream = uuid.uuid4().hex
        writer = StreamWriter(CONNECTION_TYPES[self.engine], address, self.password, timeout_seconds, stream)
        return stack.enter_context(writer)


class Trial:
    """Three writers, whose connections are open before the fault, and the leader that they write to."""

    def __init__(self, database: FailoverDatabase, stack: ExitStack) -> None:
        self.database, self.member = database, database.member
        self.leader = database.get_leader()
        self.node = database.get_node(self.leader)
        # The gap is this writer's: an application with a timeout, which reconnects through the leader Service.
        self.writer = database.start_writer(stack, database.service_address, CLIENT_TIMEOUT_SECONDS)
        # These two would get acknowledgements from an old leader that was not fenced.
        blocking_writer = database.start_writer(stack, database.service_address, 600)
        direct_writer = database.start_writer(stack, self.leader.address, CLIENT_TIMEOUT_SECONDS)
        self.writers = [self.writer, blocking_writer, direct_writer]
        wait_until("every writer to start", lambda: all(len(writer.acknowledged) > 20 for writer in self.writers), 60)

    def wait_for_writes(self) -> None:
        """Waits for 3 s of acknowledgements through the leader Service, all after this call."""
        time.sleep(3)
        wait_until("writes to resume", lambda: self.writer.has_written_for(3), timeout_seconds=240)

    def wait_for_new_leader(self) -> DatabasePod:
        def find_new_leader() -> DatabasePod | None:
            pods = self.database.list_pods()
            return next((pod for pod in pods if pod.is_leader and pod.name != self.leader.name), None)

        return wait_until("another pod to lead", find_new_leader, timeout_seconds=120)

    def verify_writes(self, allowed_loss_seconds: float) -> str:
        """Call this after the writers have stopped. Compares their acknowledgements with the data of every pod."""
        database = self.database

        def read_lost_numbers(address: str) -> list[set[int]] | None:
            return database.try_client(lambda: [database.find_lost_numbers(writer, address) for writer in self.writers])

        lost_numbers = wait_until("the leader to serve reads", lambda: read_lost_numbers(database.service_address))
        lost_seconds = max(map(StreamWriter.compute_lost_seconds, self.writers, lost_numbers))
        lost_count, total = sum(map(len, lost_numbers)), sum(len(writer.acknowledged) for writer in self.writers)
        summary = f"{lost_count} of {total} acknowledged writes lost" + f" ({lost_seconds:.1f} s)" * bool(lost_count)
        if lost_count and (not allowed_loss_seconds or lost_seconds > allowed_loss_seconds):
            raise DataLossError(summary)
        wait_until(
            "every pod to have the leader's data",
            lambda: all(read_lost_numbers(pod.address) == lost_numbers for pod in database.list_pods()),
            timeout_seconds=60,
            interval_seconds=1,
        )
        return summary


@contextmanager
def stop_hub(fleet: Fleet) -> Iterator[None]:
    fleet.stop_hub(signal.SIGKILL)
    try:
        yield
    finally:
        fleet.start_hub()
