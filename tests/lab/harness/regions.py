"""A database that a ReplicationPolicy replicates between members, and a writer in each member."""

import json
import select
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, Self

import psycopg
from psycopg.pq import ExecStatus

from harness.cluster import JsonObject
from harness.database import CORE_API_PATH, DEFINITIONS_DIRECTORY, Database, ReplicaGroup
from harness.fleet import Fleet
from harness.latency import delay_links
from harness.load import BackgroundClient
from harness.postgresql import Connection, open_connection, run_query
from harness.suite import expect, expect_equal, wait_until

ROUND_TRIP_SECONDS = 0.04
READY_TIMEOUT_SECONDS = 420
POLICIES_PATH = "/apis/pennant.dev/v1alpha1/namespaces/default/replicationpolicies"


class ReplicatedDatabase(Database):
    def __init__(self, fleet: Fleet, name: str = "orders") -> None:
        super().__init__(fleet, name, "postgresql")

    def apply_example(self, kinds: tuple[str, ...] = ("ReplicationPolicy", "Cluster", "PropagationPolicy")) -> None:
        """Applies the shipped example's objects of `kinds`, under this name, with one pod in each member."""
        for name in ("postgresql", "agent", "replication"):
            self.fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY / f"{name}.yaml")
        text = (DEFINITIONS_DIRECTORY / "examples/multi-region.yaml").read_text()
        text = text.replace("orders", self.name).replace("replicas: 3", "replicas: 1")
        documents = [part for part in text.split("\n---\n") if any(f"\nkind: {kind}\n" in part for kind in kinds)]
        self.fleet.run_pennant("apply", "-f", "-", stdin="\n---\n".join(documents))

    def patch_policy(self, **fields: object) -> None:
        patch = json.dumps({"spec": fields})
        self.fleet.hub.run_kubectl("patch", "replicationpolicy", self.name, "--type=merge", "--patch", patch)

    def read_policy(self) -> JsonObject:
        return self.fleet.hub.get_object(f"{POLICIES_PATH}/{self.name}")

    def read_status(self) -> JsonObject:
        return dict(self.read_policy().get("status", {}))

    def read_topology(self) -> JsonObject:
        return dict(self.read_status().get("topology", {}))

    def get_primary(self) -> str:
        return str(self.read_topology()["primary"])

    def list_standbys(self) -> list[str]:
        primary = self.get_primary()
        return [member for member in self.fleet.members if member != primary]

    def read_record(self, member: str) -> JsonObject:
        """Returns the member's copy of the topology."""
        store = self.fleet.members[member].get_object(
            f"{CORE_API_PATH}/configmaps/{self.name}-postgresql-patroni-config"
        )
        return dict(json.loads(store["metadata"]["annotations"]["config"])["pennant"]["topology"])

    def provision_load_balancers(self) -> None:
        """Acts as each member's cloud provider. The lab routes cluster IPs between members."""
        query = f"{CORE_API_PATH}/services?fieldSelector=metadata.name={self.name}-postgresql-peer"
        for member in self.fleet.members.values():
            for service in member.list_objects(query):
                if service["spec"]["type"] == "LoadBalancer" and not service["status"]["loadBalancer"]:
                    patch = json.dumps(
                        {"status": {"loadBalancer": {"ingress": [{"ip": service["spec"]["clusterIP"]}]}}}
                    )
                    name = service["metadata"]["name"]
                    member.run_kubectl("patch", "service", name, "--subresource=status", "--type=merge", "-p", patch)

    def wait_until_ready(self) -> None:
        """Waits until every member is writable or streams, and in Synchronous mode is a voter of a proven quorum."""

        def is_ready() -> bool:
            self.provision_load_balancers()
            policy = self.read_policy()
            status = policy.get("status", {})
            quorum = status.get("topology", {}).get("quorum", {})
            return bool(
                status.get("observedGeneration") == policy["metadata"]["generation"]
                and status["conditions"][0]["status"] == "True"
                and {cluster["name"] for cluster in status["clusters"]} == set(self.fleet.members)
                and (
                    policy["spec"]["mode"] == "Asynchronous"
                    or (quorum.get("isProven") and len(quorum["voters"]) == len(self.fleet.members) - 1)
                )
            )

        wait_until(f"the policy of {self.name} to be ready", is_ready, READY_TIMEOUT_SECONDS, interval_seconds=1)
        self.wait_until_running()

    def wait_for_primary_change(self, previous: str) -> str:
        def find_new_primary() -> str | None:
            status = self.read_status()
            primary = str(status["topology"]["primary"])
            return primary if primary != previous and status["promotion"]["phase"] == "Succeeded" else None

        return wait_until(f"a primary other than {previous}", find_new_primary, interval_seconds=0.5)

    def set_member_replicas(self, member: str, replicas: int) -> None:
        """Gives `member` that many pods, and each other member one."""
        overrider = {"operator": "replace", "path": "/spec/componentSpecs/0/replicas", "value": replicas}
        self.apply_override("replicas", member, {"plaintext": [overrider]})

        def has_pods(name: str) -> bool:
            roles = [pod.role for pod in self.get_replica_group(name).list_pods()]
            return len(roles) == (replicas if name == member else 1) and all(roles)

        wait_until("the pods to be scaled", lambda: all(map(has_pods, self.fleet.members)), READY_TIMEOUT_SECONDS, 1)
        self.wait_until_ready()

    def apply_override(self, name: str, member: str, overriders: JsonObject) -> None:
        spec = {
            "resourceSelectors": [{"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster", "name": self.name}],
            "overrideRules": [{"targetCluster": {"clusterNames": [member]}, "overriders": overriders}],
        }
        policy = {"apiVersion": "policy.karmada.io/v1alpha1", "kind": "OverridePolicy", "metadata": {"name": name}}
        self.fleet.hub.run_kubectl("apply", "-f", "-", stdin=json.dumps({**policy, "spec": spec}))

    def query_pod(self, member: str, statement: str, database: str = "postgres") -> Any:
        """Runs a statement on the member's first pod, whatever its role."""
        group = self.get_replica_group(member)
        return run_query(group, statement, group.list_addresses()[0], database)

    def get_data_directory_id(self, member: str) -> tuple[int, int]:
        """Identifies the data directory of the member's pod 0. A base backup changes it."""
        group = self.get_replica_group(member)
        status = (group.get_volume_directory(f"data-{group.name}-0") / "pgdata/PG_VERSION").stat()
        return status.st_ino, status.st_mtime_ns


@contextmanager
def run_replicated_database(fleet: Fleet, mode: str) -> Iterator[ReplicatedDatabase]:
    """Provides the example database in `mode`, with the members 40 ms apart."""
    database = ReplicatedDatabase(fleet)
    if not fleet.hub.run_kubectl("get", "db", database.name, "--ignore-not-found"):
        database.apply_example()
    database.patch_policy(mode=mode)
    database.wait_until_ready()
    with delay_links([member.index for member in fleet.members.values()], ROUND_TRIP_SECONDS):
        yield database


@dataclass(frozen=True)
class Write:
    """An acknowledged write. The times are those of the system clock, which the servers share."""

    key: str
    # The index of the cluster whose server committed it.
    cluster_index: int
    sent_at: float
    acknowledged_at: float


class MemberWriter(BackgroundClient):
    """Inserts rows as the application through one member's leader Service, and reconnects after any error."""

    def __init__(self, group: ReplicaGroup, table: str, timeout_seconds: float) -> None:
        super().__init__()
        self._group, self._table, self._timeout_seconds = group, table, timeout_seconds
        self.writes: list[Write] = []

    def _insert_row(self, connection: Connection, key: str) -> None:
        sent_at, session = time.time(), connection.pgconn
        session.send_query(f"INSERT INTO {self._table} VALUES ('{key}') RETURNING host(inet_server_addr())".encode())
        results = []
        while True:
            while session.is_busy():
                if self.stop_event.is_set() or time.time() - sent_at > self._timeout_seconds:
                    raise psycopg.OperationalError("no acknowledgement")
                select.select([session.socket], [], [], 0.2)
                session.consume_input()
            if not (result := session.get_result()):
                break
            results.append(result)
        if [result.status for result in results] != [ExecStatus.TUPLES_OK]:
            raise psycopg.OperationalError("the statement failed")
        cluster_index = int((results[0].get_value(0, 0) or b"").split(b".")[2])
        self.writes.append(Write(key, cluster_index, sent_at, time.time()))

    def run_loop(self) -> None:
        keys = (f"{self._group.member.name}/{id(self)}/{number}" for number in count())
        while not self.stop_event.wait(0.1):
            try:
                connection = open_connection(self._group.service, self._group.password, "app", "app")
            except psycopg.Error:
                continue
            try:
                while not self.stop_event.wait(0.05):
                    self._insert_row(connection, next(keys))
            except psycopg.Error:
                pass
            finally:
                connection.close()


class RegionalLoad:
    """Two writers in each member: one gives up on a commit after 5 s, and one waits as long as its session lasts."""

    def __init__(self, database: ReplicatedDatabase) -> None:
        self._database = database
        self._table = f"load_{uuid.uuid4().hex}"
        self._stack = ExitStack()
        groups = {member: database.get_replica_group(member) for member in database.fleet.members}
        statement = f"SET ROLE app; CREATE TABLE {self._table} (key text PRIMARY KEY)"
        run_query(groups[database.get_primary()], statement, database="app")
        self._writers = {member: MemberWriter(group, self._table, 5) for member, group in groups.items()}
        self._all_writers = [
            *self._writers.values(),
            *(MemberWriter(group, self._table, 3600) for group in groups.values()),
        ]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for writer in self._all_writers:
                stack.enter_context(writer)
            self.wait_for_writes(*self._writers)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait_for_writes(self, *members: str) -> None:
        """Waits until a write that is sent from now on succeeds in each of `members`."""
        start_time = time.time()

        def has_written(member: str) -> bool:
            return any(write.sent_at > start_time for write in self._writers[member].writes[-1:])

        wait_until(f"a write in each of {members}", lambda: all(map(has_written, members)), 120, 0.1)

    def list_writes(self) -> list[Write]:
        return [write for writer in self._all_writers for write in writer.writes]

    def compute_longest_gap(self, *members: str, since: float = 0) -> float:
        """Counts only gaps that have a write on both sides, so call `wait_for_writes` first."""
        return max(
            later.acknowledged_at - earlier.acknowledged_at
            for member in members
            for earlier, later in pairwise(self._writers[member].writes)
            if later.acknowledged_at > since
        )

    def find_lost_writes(self) -> list[Write]:
        writes = self.list_writes()
        group = self._database.get_replica_group(self._database.get_primary())
        stored = set(run_query(group, f"SELECT array_agg(key) FROM {self._table}", database="app") or [])
        return [write for write in writes if write.key not in stored]

    def expect_no_loss(self) -> None:
        expect_equal("acknowledged writes lost", len(self.find_lost_writes()), 0)

    def expect_single_writer(self, old_index: int) -> None:
        """Requires that the cluster `old_index` acknowledged no write that was sent after another cluster's first."""
        writes = self.list_writes()
        promoted_at = min(write.acknowledged_at for write in writes if write.cluster_index != old_index)
        late = [write for write in writes if write.cluster_index == old_index and write.sent_at > promoted_at]
        expect(not late, f"two clusters acknowledged writes: {late[:3]}")
