"""PostgreSQL clients, and a monitor for rolling updates."""

import base64
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import psycopg

from harness.database import CORE_API_PATH, ReplicaGroup
from harness.load import BackgroundClient, LoadWriter
from harness.suite import expect, expect_equal, wait_until

type Connection = psycopg.Connection[tuple[Any, ...]]


def open_connection(address: str, password: str, database: str = "postgres", user: str = "postgres") -> Connection:
    return psycopg.connect(
        host=address,
        user=user,
        password=password,
        dbname=database,
        autocommit=True,
        connect_timeout=2,
        tcp_user_timeout=2000,
    )


def read_superuser_password(group: ReplicaGroup) -> str:
    """The definition of 0.1.0 has only the connection Secret, whose user is the superuser."""
    name = f"{group.name.removesuffix('-postgresql')}-superuser-credential"
    secrets = group.member.list_objects(f"{CORE_API_PATH}/secrets?fieldSelector=metadata.name={name}")
    return base64.b64decode(secrets[0]["data"]["password"]).decode() if secrets else group.password


def run_query(group: ReplicaGroup, statement: str, address: str | None = None, database: str = "postgres") -> Any:
    """Runs a statement as the superuser, by default through the leader Service, and returns its first value, if any."""
    password = read_superuser_password(group)
    deadline = time.monotonic() + 5
    while True:
        try:
            with open_connection(address or group.service, password, database) as connection:
                cursor = connection.execute(statement.encode())
                return cursor.fetchall()[0][0] if cursor.description else None
        except psycopg.OperationalError:
            # kube-proxy updates its rules shortly after a label change.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def expect_setting(group: ReplicaGroup, name: str, expected: str) -> None:
    """Requires that every pod runs with one value of a setting."""
    values = {run_query(group, f"SHOW {name}", address) for address in group.list_addresses()}
    expect_equal(f"{name} on {group.member.name}", values, {expected})


def get_timeline(group: ReplicaGroup) -> int:
    """Returns the timeline id, which each promotion increments."""
    return int(run_query(group, "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)"), 16)


class ServiceWriter(LoadWriter):
    """Inserts rows as the application through the leader Service, and reconnects after any error."""

    def __init__(self, group: ReplicaGroup) -> None:
        super().__init__()
        self._group = group
        self._connection: Connection | None = None
        self._table = f"load_{uuid.uuid4().hex}"
        statement = f"SET ROLE app; CREATE TABLE {self._table} (number int PRIMARY KEY)"
        run_query(group, statement, database="app")

    def try_write(self, sequence_number: int) -> bool:
        try:
            self._connection = self._connection or open_connection(
                self._group.service, self._group.password, "app", "app"
            )
            self._connection.execute(f"INSERT INTO {self._table} VALUES ({sequence_number})".encode())
        except psycopg.Error:
            if self._connection:
                self._connection.close()
            self._connection = None
        return self._connection is not None

    def find_missing_writes(self, address: str) -> set[int]:
        return set(self.acknowledged) - set(
            run_query(self._group, f"SELECT array_agg(number) FROM {self._table}", address, "app") or []
        )


@dataclass
class WritableInterval:
    """An interval in which `pod` was writable: from the end of a session's first write to the start of its last."""

    pod: str
    start: float
    end: float


class PodWriter(BackgroundClient):
    """Tries to write to one pod directly, regardless of its role label."""

    def __init__(self, group: ReplicaGroup, pod: str) -> None:
        super().__init__()
        self._group, self._pod = group, pod
        self.writable_intervals: list[WritableInterval] = []

    def run_loop(self) -> None:
        while not self.stop_event.wait(0.3):
            for pod in self._group.list_pods():
                if pod.name == self._pod and pod.address:
                    try:
                        with open_connection(pod.address, self._group.password, "app", "app") as connection:
                            self._write_until_stopped(connection)
                    except psycopg.OperationalError:
                        pass

    def _write_until_stopped(self, connection: Connection) -> None:
        interval = None
        while not self.stop_event.wait(0.1):
            start_time = time.monotonic()
            # Only a writable server assigns transaction ids.
            row = connection.execute("SELECT CASE WHEN NOT pg_is_in_recovery() THEN txid_current() END").fetchone()
            if row and row[0] and interval:
                interval.end = start_time
            elif row and row[0]:
                interval = WritableInterval(self._pod, time.monotonic(), time.monotonic())
                self.writable_intervals.append(interval)


class UpdateMonitor:
    """Generates write load on a group during an update, and records its promotions."""

    def __init__(self, group: ReplicaGroup, stack: ExitStack) -> None:
        self.group = group
        self._initial_pods = group.list_pods()
        self._initial_timeline = get_timeline(group)
        self._initial_job_uids = group.list_switchover_job_uids()
        self.writer = stack.enter_context(ServiceWriter(group))
        self._pod_writers = [stack.enter_context(PodWriter(group, pod.name)) for pod in self._initial_pods]
        self.writer.wait_for_write()
        wait_until("a direct write to the primary", self._list_writable_intervals, timeout_seconds=30)

    def _list_writable_intervals(self) -> list[WritableInterval]:
        return [interval for writer in self._pod_writers for interval in writer.writable_intervals]

    def has_switchover_started(self) -> bool:
        return bool(self.group.list_switchover_job_uids() - self._initial_job_uids)

    def has_promoted_replica(self) -> bool:
        return len({interval.pod for interval in self._list_writable_intervals()}) > 1

    def has_replaced_all_pods(self) -> bool:
        """Whether every pod has a new UID and a role label."""
        old_uids = {pod.uid for pod in self._initial_pods}
        return sum(pod.uid not in old_uids and bool(pod.role) for pod in self.group.list_pods()) == len(old_uids)

    def expect_one_lossless_switchover(self) -> None:
        """Call this after the writers have stopped."""
        member_name = self.group.member.name
        for first, second in combinations(self._list_writable_intervals(), 2):
            expect(
                first.end < second.start or second.end < first.start,
                f"{member_name} had two writable primaries: {first}, {second}",
            )
        expect(self.has_promoted_replica(), f"{member_name} accepted no write on a second pod")
        expect_equal(f"promotions on {member_name}", get_timeline(self.group) - self._initial_timeline, 1)
        expect_equal(
            f"switchover Jobs on {member_name}", len(self.group.list_switchover_job_uids() - self._initial_job_uids), 1
        )

        expect_equal(
            f"acknowledged writes lost on {member_name}", self.writer.find_missing_writes(self.group.service), set()
        )
        for pod in self.group.list_pods():
            expect_equal(
                f"{pod.name} on {member_name} is a replica",
                run_query(self.group, "SELECT pg_is_in_recovery()", pod.address),
                not pod.is_leader,
            )
        wait_until(
            f"the replicas on {member_name} to have every write",
            lambda: not any(self.writer.find_missing_writes(address) for address in self.group.list_addresses()),
            timeout_seconds=15,
        )
