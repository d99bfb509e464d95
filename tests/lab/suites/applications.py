"""An Application with a migration hook, in front of the shipped PostgreSQL example, on real pods."""

import json

from harness import suite
from harness.cluster import Cluster, JsonObject
from harness.database import CORE_API_PATH, Database
from harness.fleet import PROJECT_DIRECTORY, Fleet
from harness.postgresql import run_query
from harness.suite import expect, expect_equal, wait_until

CHART = PROJECT_DIRECTORY / "tests/lab/fixtures/shop-chart"
ROLLOUTS = "/apis/pennant.dev/v1alpha1/namespaces/default/rollouts"
PODS = f"{CORE_API_PATH}/pods?labelSelector=app=shop"


def apply_rollout_policy(fleet: Fleet, canary: str) -> None:
    policy = {
        "apiVersion": "pennant.dev/v1alpha1",
        "kind": "RolloutPolicy",
        "metadata": {"name": "shop", "namespace": "default"},
        "spec": {
            "resourceSelectors": [{"apiVersion": "pennant.dev/v1alpha1", "kind": "Application"}],
            "waves": [{"name": "canary", "clusters": {"clusterNames": [canary]}}, {"name": "fleet"}],
            # Longer than the timeout of wait_for_phase, so only the hook itself can fail a wave.
            "progressDeadline": "10m",
        },
    }
    fleet.hub.run_kubectl("apply", "-f", "-", stdin=json.dumps(policy))


def apply_shop(fleet: Fleet, table: str, column_type: str = "integer") -> None:
    values = f"table={table},type={column_type}"
    fleet.run_pennant("app", "apply", "shop", "--chart", CHART, "--set", values, "--all-clusters")


def wait_for_phase(fleet: Fleet, phase: str, previous_revision: int) -> JsonObject:
    def find_status() -> JsonObject | None:
        for rollout in fleet.hub.list_objects(f"{ROLLOUTS}?fieldSelector=metadata.name=shop-application.pennant.dev"):
            status: JsonObject = rollout.get("status", {})
            if status.get("phase") == phase and status["revision"] > previous_revision:
                return status
        return None

    return wait_until(f"the rollout to be {phase}", find_status, timeout_seconds=400, interval_seconds=1)


def compute_write_fingerprint(member: Cluster) -> list[str]:
    """Returns a value that changes with any write of the release and with any new pod."""
    deployment = member.get_object("/apis/apps/v1/namespaces/default/deployments/shop")
    record = member.get_object(f"{CORE_API_PATH}/configmaps/pennant-release-shop")
    pods = [pod["metadata"] for pod in member.list_objects(PODS)]
    return [
        str(deployment["metadata"]["generation"]),
        record["metadata"]["resourceVersion"],
        *(pod["uid"] for pod in pods if "deletionTimestamp" not in pod),
    ]


def check_migration_in_waves(fleet: Fleet) -> str:
    """Each member migrates once before its new pods start, and a failing migration stops at the canary."""
    database = Database.from_example(fleet, "orders", "postgresql")
    canary, *others = fleet.members.values()

    def has_table(member: Cluster, table: str) -> bool:
        group = database.get_replica_group(member.name)
        return bool(run_query(group, f"SELECT to_regclass('{table}') IS NOT NULL", database="app"))

    apply_rollout_policy(fleet, canary.name)
    revision = 0
    for table in ("products", "invoices"):
        apply_shop(fleet, table)
        revision = wait_for_phase(fleet, "Complete", revision)["revision"]
        for member in fleet.members.values():
            expect(has_table(member, table), f"{member.name} has no table {table}")
            restart_counts = {
                pod["status"]["containerStatuses"][0]["restartCount"] for pod in member.list_objects(PODS)
            }
            expect_equal(
                f"the restarts of pods that started before the migration on {member.name}", restart_counts, {0}
            )

    fingerprints = [compute_write_fingerprint(member) for member in others]
    canary_pods = compute_write_fingerprint(canary)[2:]
    apply_shop(fleet, "refunds", column_type="no_such_type")
    message = wait_for_phase(fleet, "RolledBack", revision)["message"]
    expect("the pre-upgrade hook Job default/shop-migration failed" in message, f"the cause is {message!r}")
    expect_equal("the canary's pods", compute_write_fingerprint(canary)[2:], canary_pods)
    expect_equal("the other members' objects", [compute_write_fingerprint(member) for member in others], fingerprints)
    return f"two migrations in waves; the third stopped at {canary.name}, with no write elsewhere"


if __name__ == "__main__":
    with Fleet() as lab:

        def print_diagnostics() -> None:
            print(lab.run_pennant("rollout", "status"))
            print(lab.hub.run_kubectl("get", "applications.pennant.dev", "-o", "jsonpath={.items[*].status}"))
            lab.print_diagnostics()

        suite.run_checks([check_migration_in_waves], lab, print_diagnostics)
