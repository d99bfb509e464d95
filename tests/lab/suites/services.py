"""A pod on one member reaches a pod on another through a MultiClusterService."""

import json
import time

from harness import suite
from harness.fleet import Fleet
from harness.suite import expect, wait_until
from suites.infrastructure import ServerPod

SLICES_PATH = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
MAX_PUBLICATION_SECONDS = 1


def check_remote_request(fleet: Fleet) -> str:
    consumer, provider = fleet.members["eu-1"], fleet.members["us-1"]
    client, server = ServerPod(consumer, "client", consumer.name), ServerPod(provider, "server", provider.name)
    sharing = {"types": ["CrossCluster"], "providerClusters": [{"name": provider.name}]}
    for api_version, kind, spec in (
        ("v1", "Service", {"selector": {"server": server.name}, "ports": [{"port": 8080}]}),
        ("networking.karmada.io/v1alpha1", "MultiClusterService", sharing),
    ):
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "shared"}, "spec": spec}
        fleet.hub.run_kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
    wait_until("a response from the other member", lambda: client.can_reach("shared"), interval_seconds=1)

    query = f"{SLICES_PATH}?labelSelector=kubernetes.io/service-name%3Dshared"
    provider.run_kubectl("label", "pod", server.name, "server-")
    start_time = time.monotonic()
    wait_until(
        "the endpoint's withdrawal",
        lambda: not any(endpoint_slice["endpoints"] for endpoint_slice in consumer.list_objects(query)),
        interval_seconds=0.05,
    )
    seconds = time.monotonic() - start_time
    expect(seconds <= MAX_PUBLICATION_SECONDS, f"the endpoint was withdrawn after {seconds:.1f} s")
    return f"a pod on eu-1 reached one on us-1; its endpoint was withdrawn {seconds:.2f} s after it left the Service"


if __name__ == "__main__":
    with Fleet(("eu-1", "us-1")) as running_fleet:
        suite.run_checks([check_remote_request], running_fleet, running_fleet.print_diagnostics)
