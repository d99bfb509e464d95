"""A FederatedHPA scales real pods by their measured CPU use, beside a member's own HorizontalPodAutoscaler."""

import itertools
import json
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from harness import suite
from harness.cluster import Cluster, JsonObject
from harness.fleet import Fleet
from harness.metrics import CUSTOM_METRIC, MetricsServer
from harness.suite import expect, wait_until

DEPLOYMENT_PATH = "/apis/apps/v1/namespaces/default/deployments/web"
AUTOSCALER_PATH = "/apis/autoscaling.karmada.io/v1alpha1/namespaces/default/federatedhpas/web"
PODS_PATH = "/api/v1/namespaces/default/pods?labelSelector=app%3Dweb"
SYNC_PERIOD_FLAG = "--horizontal-pod-autoscaler-sync-period=2s"
MIN_REPLICAS, MAX_REPLICAS = 2, 10
MEMBER_MAX_REPLICAS = 5
REQUEST_CORES = 0.05
TARGET_UTILIZATION = 50
# Five pods are at the target under this load.
LOAD_CORES = 0.12
REQUESTS_PER_SECOND = 20
OBSERVATION_SECONDS = 15


def apply_object(cluster: Cluster, api_version: str, kind: str, spec: JsonObject) -> None:
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "web"}, "spec": spec}
    cluster.run_kubectl("apply", "-f", "-", stdin=json.dumps(manifest))


def build_autoscaler_spec(min_replicas: int, max_replicas: int, utilization: int) -> JsonObject:
    target = {"type": "Utilization", "averageUtilization": utilization}
    return {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
        "minReplicas": min_replicas,
        "maxReplicas": max_replicas,
        "metrics": [{"type": "Resource", "resource": {"name": "cpu", "target": target}}],
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 5}},
    }


def deploy_workload(fleet: Fleet) -> None:
    """Divides Redis servers between the members. Their requests are Lua loops, which cost only CPU."""
    container = {
        "name": "server",
        "image": "redis:7.0.15-bookworm",
        "args": ["redis-server", "--protected-mode", "no", "--save", "", "--hz", "1"],
        "resources": {"requests": {"cpu": str(REQUEST_CORES)}},
    }
    labels = {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    deployment = {"replicas": MIN_REPLICAS, "selector": {"matchLabels": labels}, "template": template}
    apply_object(fleet.hub, "apps/v1", "Deployment", deployment)
    apply_object(fleet.hub, "v1", "Service", {"selector": labels, "ports": [{"port": 6379}]})
    selectors = [{"apiVersion": "apps/v1", "kind": "Deployment"}, {"apiVersion": "v1", "kind": "Service"}]
    selectors = [{**selector, "name": "web"} for selector in selectors]
    policy = {"resourceSelectors": selectors, "placement": {"replicaScheduling": {}}}
    apply_object(fleet.hub, "policy.karmada.io/v1alpha1", "PropagationPolicy", policy)
    autoscaler = build_autoscaler_spec(MIN_REPLICAS, MAX_REPLICAS, TARGET_UTILIZATION)
    apply_object(fleet.hub, "autoscaling.karmada.io/v1alpha1", "FederatedHPA", autoscaler)


def list_pod_addresses(fleet: Fleet) -> list[str]:
    pods = [pod for member in fleet.members.values() for pod in member.list_objects(PODS_PATH)]
    return [
        pod["status"]["podIP"]
        for pod in pods
        if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    ]


def send_commands(address: str, *commands: str) -> str:
    with socket.create_connection((address, 6379), timeout=5) as connection:
        connection.sendall("".join(f"{command}\r\n" for command in (*commands, "QUIT")).encode())
        return connection.makefile().read()


def format_loop_command(iteration_count: int) -> str:
    return f'EVAL "for _ = 1, {iteration_count} do end" 0'


def measure_iterations_per_cpu_second(address: str) -> float:
    iteration_count = 30_000_000
    reply = send_commands(address, "INFO cpu", format_loop_command(iteration_count), "INFO cpu")
    before, after = (float(line.split(":")[1]) for line in reply.splitlines() if line.startswith("used_cpu_user:"))
    return iteration_count / (after - before)


@contextmanager
def generate_load(fleet: Fleet) -> Iterator[None]:
    """Spreads `LOAD_CORES` of requests over the running pods, as a global load balancer would."""
    iterations_per_second = measure_iterations_per_cpu_second(list_pod_addresses(fleet)[0])
    command = format_loop_command(round(iterations_per_second * LOAD_CORES / REQUESTS_PER_SECOND))
    stopped = threading.Event()

    def send_requests() -> None:
        start_time = time.monotonic()
        addresses: list[str] = []
        for index in itertools.count():
            if stopped.wait(start_time + index / REQUESTS_PER_SECOND - time.monotonic()):
                return
            if index % (2 * REQUESTS_PER_SECOND) == 0:
                addresses = list_pod_addresses(fleet)
            # A pod can be starting or terminating.
            with suppress(OSError):
                send_commands(addresses[index % len(addresses)], command)

    thread = threading.Thread(target=send_requests, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def assert_stays_true(description: str, predicate: Callable[[], bool]) -> None:
    deadline = time.monotonic() + OBSERVATION_SECONDS
    while time.monotonic() < deadline:
        expect(predicate(), f"expected that {description}")
        time.sleep(0.5)


def get_replicas(cluster: Cluster) -> int:
    return int(cluster.get_object(DEPLOYMENT_PATH)["spec"]["replicas"])


def get_scaling_condition(fleet: Fleet) -> JsonObject:
    conditions = fleet.hub.get_object(AUTOSCALER_PATH).get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == "ScalingActive"), {})


def get_utilization(fleet: Fleet) -> int:
    metrics = fleet.hub.get_object(AUTOSCALER_PATH)["status"].get("currentMetrics")
    return int(metrics[0]["resource"]["current"]["averageUtilization"]) if metrics else 0


def is_near_target(fleet: Fleet) -> bool:
    """Whether the template has the pods that the load needs, give or take one, and all of them run."""
    replicas = get_replicas(fleet.hub)
    expected_replicas = LOAD_CORES / (REQUEST_CORES * TARGET_UTILIZATION / 100)
    return (
        abs(replicas - expected_replicas) < 1.5
        and len(list_pod_addresses(fleet)) == replicas
        and abs(get_utilization(fleet) - TARGET_UTILIZATION) <= TARGET_UTILIZATION / 5
    )


def scale_up_under_load(fleet: Fleet) -> str:
    start_time = time.monotonic()
    wait_until("the utilization to reach its target", lambda: is_near_target(fleet), interval_seconds=1)
    return (
        f"{get_replicas(fleet.hub)} replicas ran at {get_utilization(fleet)}% of their requests (target "
        f"{TARGET_UTILIZATION}%) {time.monotonic() - start_time:.0f} s after the load started"
    )


def compare_metric_types(fleet: Fleet) -> str:
    """Adds the same measurement as three other metric types, with targets that it stays far below."""
    metric, target = {"name": CUSTOM_METRIC}, {"type": "AverageValue", "averageValue": "1"}
    service = {"kind": "Service", "name": "web"}
    spec = build_autoscaler_spec(MIN_REPLICAS, MAX_REPLICAS, TARGET_UTILIZATION)
    spec["metrics"] += [
        {"type": "ContainerResource", "containerResource": {"name": "cpu", "container": "server", "target": target}},
        {"type": "Pods", "pods": {"metric": metric, "target": target}},
        {"type": "Object", "object": {"metric": metric, "describedObject": service, "target": target}},
    ]
    apply_object(fleet.hub, "autoscaling.karmada.io/v1alpha1", "FederatedHPA", spec)

    def read_agreeing_values() -> list[int] | None:
        metrics = fleet.hub.get_object(AUTOSCALER_PATH)["status"].get("currentMetrics", [])
        values = [source["current"] for metric in metrics for key, source in metric.items() if key != "type"]
        if len(values) != len(spec["metrics"]):
            return None
        expected_millicores = values[0]["averageUtilization"] * REQUEST_CORES * 10
        millicores = [int(value["averageValue"].removesuffix("m")) for value in values[1:]]
        return millicores if all(abs(value - expected_millicores) <= 3 for value in millicores) else None

    millicores = wait_until("all metric types to agree", read_agreeing_values, timeout_seconds=90, interval_seconds=1)
    return f"ContainerResource, Pods and Object metrics agreed, at {millicores} millicores"


def run_member_autoscaler(fleet: Fleet, member: Cluster) -> str:
    # With its lower target, the member's autoscaler needs more pods than the member's share.
    spec = build_autoscaler_spec(1, MEMBER_MAX_REPLICAS, TARGET_UTILIZATION // 5)
    apply_object(member, "autoscaling/v2", "HorizontalPodAutoscaler", spec)
    wait_until("the member's autoscaler to scale up", lambda: get_replicas(member) == MEMBER_MAX_REPLICAS)
    fleet.stop_hub(signal.SIGKILL)
    fleet.start_hub(SYNC_PERIOD_FLAG)
    assert_stays_true("the member's count stays", lambda: get_replicas(member) == MEMBER_MAX_REPLICAS)
    return f"{member.name}'s own autoscaler kept {MEMBER_MAX_REPLICAS} pods through a restart of the hub"


def check_measured_cpu(fleet: Fleet) -> str:
    europe, america = fleet.members["eu-1"], fleet.members["us-1"]
    fleet.stop_hub(signal.SIGTERM)
    fleet.start_hub(SYNC_PERIOD_FLAG)
    with MetricsServer(europe) as europe_metrics, MetricsServer(america), ExitStack() as load:
        deploy_workload(fleet)
        wait_until("metrics of both members", lambda: get_scaling_condition(fleet).get("reason") == "ValidMetricFound")
        load.enter_context(generate_load(fleet))
        summaries = [scale_up_under_load(fleet), compare_metric_types(fleet), run_member_autoscaler(fleet, america)]

        with europe_metrics.fail_requests():
            wait_until("a missing metric", lambda: "eu-1" in get_scaling_condition(fleet).get("message", ""))
            replicas = get_replicas(fleet.hub)
            expect(replicas > MIN_REPLICAS, "the template was scaled down under load")
            load.close()
            wait_until("the load to end", lambda: get_utilization(fleet) < TARGET_UTILIZATION / 5)
            assert_stays_true("the template is not scaled down", lambda: get_replicas(fleet.hub) >= replicas)
        summaries.append(f"{replicas} idle replicas stayed while eu-1's metrics API failed")
        wait_until("the template to scale down", lambda: get_replicas(fleet.hub) == MIN_REPLICAS)
        wait_until("both members to scale down", lambda: len(list_pod_addresses(fleet)) == MIN_REPLICAS)
    return "; ".join(summaries)


if __name__ == "__main__":
    with Fleet(("eu-1", "us-1")) as running_fleet:
        suite.run_checks([check_measured_cpu], running_fleet, running_fleet.print_diagnostics)
