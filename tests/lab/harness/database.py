"""A database on the hub, and its replica group on each member."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.cluster import Cluster, JsonObject
from harness.fleet import PROJECT_DIRECTORY, Fleet
from harness.suite import CheckError, expect, expect_equal, wait_until

DEFINITIONS_DIRECTORY = PROJECT_DIRECTORY / "policies" / "databases"
CORE_API_PATH = "/api/v1/namespaces/default"


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    address: str | None
    role: str | None

    @property
    def is_leader(self) -> bool:
        return self.role in ("primary", "leader")


class ReplicaGroup:
    """A database's pods on one member."""

    def __init__(self, member: Cluster, database: str, component: str) -> None:
        self.member = member
        self.name = f"{database}-{component}"
        self._selector = f"labelSelector=app.kubernetes.io/instance={database}"
        self.service: str = member.get_object(f"{CORE_API_PATH}/services/{self.name}")["spec"]["clusterIP"]
        secret = member.get_object(f"{CORE_API_PATH}/secrets/{database}-conn-credential")
        self.password = base64.b64decode(secret["data"]["password"]).decode()

    def list_pods(self) -> list[Pod]:
        return [
            Pod(
                metadata["name"],
                metadata["uid"],
                pod["status"].get("podIP"),
                metadata["labels"].get("kubeblocks.io/role"),
            )
            for pod in self.member.list_objects(f"{CORE_API_PATH}/pods?{self._selector}")
            if "statefulset.kubernetes.io/pod-name" in (metadata := pod["metadata"])["labels"]
        ]

    def list_addresses(self) -> list[str]:
        return [pod.address for pod in self.list_pods() if pod.address]

    def get_leader(self) -> Pod:
        leaders = [pod for pod in self.list_pods() if pod.is_leader]
        expect_equal(f"pods labelled leader on {self.member.name}", len(leaders), 1)
        return leaders[0]

    def list_pvcs(self) -> list[JsonObject]:
        return self.member.list_objects(f"{CORE_API_PATH}/persistentvolumeclaims?{self._selector}")

    def get_volume_directory(self, pvc_name: str) -> Path:
        volume_name = self.member.get_object(f"{CORE_API_PATH}/persistentvolumeclaims/{pvc_name}")["spec"]["volumeName"]
        return Path(self.member.get_object(f"/api/v1/persistentvolumes/{volume_name}")["spec"]["local"]["path"])

    def delete_pvc(self, ordinal: int) -> None:
        """Deletes the PVC of pod `ordinal`, and the pod if it exists."""
        self.member.run_kubectl("delete", "pvc", f"data-{self.name}-{ordinal}", "--wait=false")
        self.member.run_kubectl("delete", "pod", f"{self.name}-{ordinal}", "--ignore-not-found")

    def list_switchover_job_uids(self) -> set[str]:
        """Returns the UIDs of all switchover Jobs of this group."""
        path = (
            f"/apis/batch/v1/namespaces/default/jobs?{self._selector},rsm.workloads.kubeblocks.io/job-type=switchover"
        )
        return {job["metadata"]["uid"] for job in self.member.list_objects(path)}


class Database:
    def __init__(self, fleet: Fleet, name: str, engine: str) -> None:
        self.fleet, self.name, self.engine = fleet, name, engine

    @classmethod
    def from_example(cls, fleet: Fleet, name: str, engine: str) -> "Database":
        """Applies the shipped example of `engine` unless it exists, and waits until it is Running."""
        database = cls(fleet, name, engine)
        if not fleet.hub.run_kubectl("get", "db", name, "--ignore-not-found"):
            fleet.run_pennant(
                "apply",
                "-f",
                DEFINITIONS_DIRECTORY / f"{engine}.yaml",
                "-f",
                DEFINITIONS_DIRECTORY / "examples" / f"{engine}.yaml",
            )
        database.wait_until_running()
        return database

    def read_object(self) -> JsonObject:
        return self.fleet.hub.get_object(f"/apis/apps.kubeblocks.io/v1alpha1/namespaces/default/clusters/{self.name}")

    def get_replica_group(self, member: str) -> ReplicaGroup:
        return ReplicaGroup(self.fleet.members[member], self.name, self.engine)

    def set_annotation(self, key: str, value: str) -> None:
        self.fleet.hub.run_kubectl("annotate", "--overwrite", "db", self.name, f"{key}={value}")

    def set_component_field(self, field: str, value: object) -> None:
        patch = [{"op": "replace", "path": f"/spec/componentSpecs/0/{field}", "value": value}]
        self.fleet.hub.run_kubectl("patch", "db", self.name, "--type", "json", "--patch", json.dumps(patch))

    def scale_replicas(self, replicas: int) -> None:
        self.set_component_field("replicas", replicas)

    def create_from_spec_of(self, other: "Database", member: str) -> None:
        """Creates this database on `member` with the spec of `other`."""
        self.apply_spec({**other.read_object()["spec"], "terminationPolicy": "Delete"}, member)
        self.wait_until_running()

    def apply_example_spec(self, member: str) -> None:
        """Stores the database with the spec of its engine's example, for one member."""
        self.fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY / f"{self.engine}.yaml")
        example = (DEFINITIONS_DIRECTORY / "examples" / f"{self.engine}.yaml").read_text().split("\n---\n")[0]
        parsed = self.fleet.hub.run_kubectl("create", "--dry-run=client", "-o", "json", "-f", "-", stdin=example)
        self.apply_spec(json.loads(parsed)["spec"], member)

    def apply_spec(self, spec: JsonObject, member: str) -> None:
        selector = {"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster"}
        policy = {
            "resourceSelectors": [{**selector, "name": self.name}],
            "placement": {"clusterAffinity": {"clusterNames": [member]}},
        }
        for manifest in (
            {**selector, "spec": spec},
            {"apiVersion": "policy.karmada.io/v1alpha1", "kind": "PropagationPolicy", "spec": policy},
        ):
            self.fleet.hub.run_kubectl(
                "apply", "-f", "-", stdin=json.dumps({**manifest, "metadata": {"name": self.name}})
            )

    @contextmanager
    def halt_temporarily(self, member: str) -> Iterator[None]:
        """Deletes the database under `Halt`, and applies it again after the block."""
        spec = self.read_object()["spec"]
        expect_equal("terminationPolicy", spec["terminationPolicy"], "Halt")
        self.delete_and_wait()
        yield
        self.apply_spec(spec, member)

    def wipe_out(self) -> None:
        self.fleet.hub.run_kubectl(
            "patch", "db", self.name, "--type=merge", "-p", '{"spec":{"terminationPolicy":"WipeOut"}}'
        )
        self.delete_and_wait()

    def wait_for_message(self, message: str) -> None:
        """Waits until the status has `message`. The database must not be Running meanwhile."""

        def has_message() -> bool:
            status = self.read_object().get("status", {})
            expect(status.get("phase") != "Running", f"{self.name} is Running, expected {message!r}")
            return message in str(status)

        wait_until(f"{self.name} to report {message!r}", has_message)

    def delete_and_wait(self) -> None:
        self.fleet.hub.run_kubectl("delete", "db", self.name)
        pods = f"{CORE_API_PATH}/pods?labelSelector=app.kubernetes.io/instance={self.name}"
        wait_until(
            f"the pods of {self.name} to be deleted",
            lambda: not any(member.list_objects(pods) for member in self.fleet.members.values()),
        )

    def run_client(self, *arguments: str, pod: str | None = None) -> str:
        """Runs the engine's client through `pennant db connect`."""
        return self.fleet.run_pennant("db", "connect", self.name, *(["--pod", pod] if pod else []), "--", *arguments)

    def expect_response(self, response: str, *arguments: str, pod: str | None = None) -> None:
        """Retries, because a replica rejects clients while it synchronizes with its primary."""

        def has_response() -> bool:
            with suppress(CheckError):
                return response in self.run_client(*arguments, pod=pod).split()
            return False

        wait_until(f"{response} for {arguments} from {pod or self.name}", has_response, 60, interval_seconds=1)

    def wait_until_running(self) -> None:
        def is_running() -> bool:
            database = self.read_object()
            status = database.get("status", {})
            return (status.get("phase"), status.get("observedGeneration")) == (
                "Running",
                database["metadata"]["generation"],
            )

        wait_until(f"{self.name} to be Running", is_running)
