"""The README's rollout: the shipped policy, in front of the shipped PostgreSQL example, on real pods."""

import json
from contextlib import ExitStack

from harness import manual, suite
from harness.cluster import JsonObject
from harness.database import CORE_API_PATH, Database, ReplicaGroup
from harness.fleet import Fleet
from harness.postgresql import ServiceWriter, UpdateMonitor, expect_setting, run_query
from harness.suite import expect, expect_equal, wait_until

CANARY = "ap-1"
ROLLOUTS = "/apis/pennant.dev/v1alpha1/namespaces/default/rollouts"
KINDS = [
    f"{CORE_API_PATH}/configmaps",
    f"{CORE_API_PATH}/secrets",
    f"{CORE_API_PATH}/services",
    "/apis/apps/v1/namespaces/default/statefulsets",
    "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
]


def get_rollout_status(fleet: Fleet) -> JsonObject:
    rollouts = fleet.hub.list_objects(ROLLOUTS)
    return dict(rollouts[0].get("status", {})) if rollouts else {}


def has_reached_phase(fleet: Fleet, phase: str, previous_revision: int) -> bool:
    status = get_rollout_status(fleet)
    return status.get("phase") == phase and status["revision"] > previous_revision


def create_orders_with_rollout_policy(fleet: Fleet, deadline: str | None = None) -> Database:
    apply = "pennant apply -f policies/databases/postgresql.yaml -f policies/databases/examples/postgresql.yaml"
    manual.run_documented("README", apply)
    database = Database(fleet, "orders", "postgresql")
    database.wait_until_running()
    manual.run_documented("README", "pennant apply -f policies/rollouts/orders.yaml")
    if deadline:
        patch = json.dumps({"spec": {"progressDeadline": deadline}})
        fleet.hub.run_kubectl("patch", "rolloutpolicy", "orders", "--type", "merge", "--patch", patch)
    wait_until("the database's first revision", lambda: has_reached_phase(fleet, "Complete", 0))
    return database


def compute_write_fingerprint(group: ReplicaGroup) -> set[str]:
    """Returns a value that changes with any new pod and with any effective write by the hub, even a reverted one."""
    objects = [
        member_object
        for kind in KINDS
        for member_object in group.member.list_objects(f"{kind}?labelSelector=pennant.dev/hub")
    ]
    return {pod.uid for pod in group.list_pods()} | {
        f"{metadata['name']} {metadata['uid']} {metadata['annotations']['pennant.dev/hash']} {entry['time']}"
        for metadata in (member_object["metadata"] for member_object in objects)
        for entry in metadata["managedFields"]
        if (entry["manager"], entry["operation"]) == ("pennant", "Apply")
    }


def check_canary_then_fleet(fleet: Fleet) -> str:
    """A setting that needs a restart reaches the canary, then the rest, under load and with no write lost."""
    database = create_orders_with_rollout_policy(fleet)
    with ExitStack() as writers:
        monitors = {name: UpdateMonitor(database.get_replica_group(name), writers) for name in fleet.members}
        canary, others = monitors[CANARY], [monitor.group for name, monitor in monitors.items() if name != CANARY]
        initial_fingerprints, revision = (
            [compute_write_fingerprint(group) for group in others],
            get_rollout_status(fleet)["revision"],
        )
        expected = str(int(run_query(canary.group, "SHOW max_connections")) + 100)
        edit = "kubectl annotate db orders --overwrite postgresql.pennant.dev/max_connections=200"
        # On a new lab, this replaces nothing.
        manual.run_shell(manual.require_documented("README", edit).replace("200", expected))

        wait_until(
            "the second wave",
            lambda: [compute_write_fingerprint(group) for group in others] != initial_fingerprints,
            timeout_seconds=400,
            interval_seconds=1,
        )
        expect(
            canary.has_replaced_all_pods() and canary.has_promoted_replica(),
            "the second wave began before the canary had finished",
        )
        manual.run_documented("README", "pennant rollout status orders -w")
        expect(has_reached_phase(fleet, "Complete", revision), "the watch ended before the rollout completed")
        expect(
            all(monitor.has_replaced_all_pods() for monitor in monitors.values()),
            "the rollout completed before all pods were replaced",
        )
        for monitor in monitors.values():
            monitor.writer.wait_for_write()

    for monitor in monitors.values():
        monitor.expect_one_lossless_switchover()
        expect_setting(monitor.group, "max_connections", expected)
    write_count = sum(len(monitor.writer.acknowledged) for monitor in monitors.values())
    return f"{CANARY} first and then the rest, with none of {write_count} writes lost"


def check_bad_setting(fleet: Fleet) -> str:
    """A setting with which PostgreSQL could not start is rolled back at the canary, and reaches no other member."""
    database = create_orders_with_rollout_policy(fleet, deadline="45s")
    canary, others = (
        database.get_replica_group(CANARY),
        [database.get_replica_group(name) for name in fleet.members if name != CANARY],
    )
    initial_fingerprints, revision, pods = (
        [compute_write_fingerprint(group) for group in others],
        get_rollout_status(fleet)["revision"],
        canary.list_pods(),
    )
    leader = canary.get_leader()

    def get_canary_state() -> str:
        return str(get_rollout_status(fleet)["waves"][0]["clusters"][0]["state"])

    def read_wave_table() -> str:
        table = manual.run_documented("README", "pennant rollout status orders -w", exit_code=1).splitlines()[-3:]
        return "\n".join(table).replace(f" {revision} ", " 2 ")

    with ServiceWriter(canary) as writer:
        writer.wait_for_write()
        edit = "kubectl annotate db orders --overwrite postgresql.pennant.dev/shared_preload_libraries=no_such_library"
        manual.run_documented("README", edit)
        wait_until("the rollback", lambda: has_reached_phase(fleet, "RolledBack", revision), interval_seconds=1)
        wait_until("the canary to recover", lambda: get_canary_state() == "RolledBack", interval_seconds=1)
        writer.wait_for_write()

    message = get_rollout_status(fleet)["message"]
    expect(message.startswith(f"wave canary failed: not healthy within 45s: {CANARY}"), f"the cause is {message!r}")
    expect({pod.uid for pod in canary.list_pods()} != {pod.uid for pod in pods}, "no pod ever had the setting")
    expect_equal("the canary's primary", canary.get_leader(), leader)
    expect_setting(canary, "shared_preload_libraries", "")
    expect_equal("acknowledged writes lost", writer.find_missing_writes(canary.service), set())
    expect_equal(
        "the other members' objects", [compute_write_fingerprint(group) for group in others], initial_fingerprints
    )
    wait_until(
        "the waves that the README shows", lambda: read_wave_table() in manual.read_page("README"), interval_seconds=1
    )

    fleet.hub.run_kubectl("annotate", "db", database.name, "postgresql.pennant.dev/shared_preload_libraries-")
    wait_until("the correction to complete", lambda: has_reached_phase(fleet, "Complete", revision + 1))
    expect_equal(
        "the other members' objects after the correction",
        [compute_write_fingerprint(group) for group in others],
        initial_fingerprints,
    )
    return f"rolled back on {CANARY} with none of {len(writer.acknowledged)} writes lost, and no write elsewhere"


if __name__ == "__main__":
    with Fleet() as lab:

        def print_diagnostics() -> None:
            print(lab.run_pennant("rollout", "status"))
            lab.print_diagnostics()

        suite.run_checks([check_canary_then_fleet, check_bad_setting], lab, print_diagnostics)
