"""A member's `metrics.k8s.io` and `custom.metrics.k8s.io` APIs, behind APIServices.

metrics-server reads cgroups, which the lab's pods lack. This server measures the CPU time of each pod's processes in
/proc instead. The member's API server proxies to it, for the hub and for kube-controller-manager alike.
"""

import json
import os
import ssl
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from harness.cluster import Cluster, JsonObject
from harness.namespaces import list_descendants

RESOURCE_API = "metrics.k8s.io/v1beta1"
CUSTOM_API = "custom.metrics.k8s.io/v1beta1"
# The CPU use of a pod, or of the pods that a Service selects.
CUSTOM_METRIC = "cpu_cores"
SAMPLE_INTERVAL_SECONDS = 2
SAMPLES_PER_WINDOW = 5


def read_cpu_seconds(member: Cluster) -> dict[str, float]:
    """Returns the CPU time of the running processes of each pod on the first node, by pod name."""
    totals: dict[str, float] = {}
    for pid in list_descendants(member.first_node.get_pid()):
        with suppress(OSError):
            # The runtime mounts this file, which has the pod's name, in each container.
            host_name = Path(f"/proc/{pid}/root/etc/hostname").read_text().strip()
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            user_ticks, system_ticks = int(fields[11]), int(fields[12])
            totals[host_name] = totals.get(host_name, 0) + (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
    return totals


def format_cores(cores: float) -> str:
    return f"{cores * 1e9:.0f}n"


class MetricsServer:
    """Reports each pod's whole CPU use as that of its first container."""

    def __init__(self, member: Cluster) -> None:
        self.member = member
        self._samples: deque[tuple[float, dict[str, float]]] = deque(maxlen=SAMPLES_PER_WINDOW + 1)
        self._stopped = threading.Event()
        self._is_available = True
        build_response = self._build_response

        class RequestHandler(BaseHTTPRequestHandler):
            def handle(self) -> None:
                # The API server closes the connection when its own client times out.
                with suppress(ConnectionError, ssl.SSLEOFError):
                    super().handle()

            def do_GET(self) -> None:
                status, document = build_response(self.path)
                body = json.dumps(document).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                pass

        self._address = f"10.201.{member.index}.1"
        self._server = ThreadingHTTPServer((self._address, 0), RequestHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(member.directory / "pki/server.crt", member.directory / "pki/server.key")
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self) -> Self:
        self._record_sample()
        for target in (self._server.serve_forever, self._record_samples):
            threading.Thread(target=target, daemon=True).start()
        self.member.run_kubectl("apply", "-f", "-", stdin=self._format_manifests())
        return self

    def __exit__(self, *_: object) -> None:
        self.member.run_kubectl("delete", "-f", "-", stdin=self._format_manifests())
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def fail_requests(self) -> Iterator[None]:
        """Responds with 503 during the block, so that the APIService also becomes unavailable."""
        self._is_available = False
        try:
            yield
        finally:
            self._is_available = True

    def _format_manifests(self) -> str:
        reference = {"namespace": "kube-system", "name": "metrics"}
        service = {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": reference,
            "spec": {"type": "ExternalName", "externalName": self._address},
        }
        items: list[JsonObject] = [service]
        for group, version in (api.split("/") for api in (RESOURCE_API, CUSTOM_API)):
            spec = {
                "group": group,
                "version": version,
                "service": {**reference, "port": self._server.server_address[1]},
                "insecureSkipTLSVerify": True,
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
            }
            metadata = {"name": f"{version}.{group}"}
            items.append(
                {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": metadata, "spec": spec}
            )
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})

    def _record_sample(self) -> None:
        self._samples.append((time.time(), read_cpu_seconds(self.member)))

    def _record_samples(self) -> None:
        while not self._stopped.wait(SAMPLE_INTERVAL_SECONDS):
            self._record_sample()

    def _build_response(self, target: str) -> tuple[HTTPStatus, JsonObject]:
        if not self._is_available:
            return HTTPStatus.SERVICE_UNAVAILABLE, {}
        url = urlsplit(target)
        selector = parse_qs(url.query).get("labelSelector", [""])[0]
        segments = unquote(url.path).split("/")[2:]
        api = "/".join(segments[:2])
        items: list[JsonObject]
        match segments[2:]:
            case [] if api in (RESOURCE_API, CUSTOM_API):
                name, kind = ("pods", "PodMetrics") if api == RESOURCE_API else (f"pods/{CUSTOM_METRIC}", "MetricValue")
                resource = {"name": name, "singularName": "", "namespaced": True, "kind": kind, "verbs": ["get"]}
                discovery = {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api}
                return HTTPStatus.OK, {**discovery, "resources": [resource]}
            case ["namespaces", namespace, "pods"] if api == RESOURCE_API:
                items = [self._build_pod_metrics(*usage) for usage in self._measure_pods(namespace, selector)]
                return HTTPStatus.OK, {"apiVersion": api, "kind": "PodMetricsList", "items": items}
            case ["namespaces", namespace, "pods", "*", metric] if (api, metric) == (CUSTOM_API, CUSTOM_METRIC):
                values = {pod["metadata"]["name"]: cores for pod, cores in self._measure_pods(namespace, selector)}
            case ["namespaces", namespace, "services", name, metric] if (api, metric) == (CUSTOM_API, CUSTOM_METRIC):
                labels = self.member.get_object(f"/api/v1/namespaces/{namespace}/services/{name}")["spec"]["selector"]
                selector = ",".join(f"{key}={value}" for key, value in labels.items())
                values = {name: sum(cores for _, cores in self._measure_pods(namespace, selector))}
            case _:
                return HTTPStatus.NOT_FOUND, {}
        items = [{"describedObject": {"name": name}, "value": format_cores(cores)} for name, cores in values.items()]
        return HTTPStatus.OK, {"apiVersion": api, "kind": "MetricValueList", "items": items}

    def _measure_pods(self, namespace: str, selector: str) -> Iterator[tuple[JsonObject, float]]:
        """Yields each selected pod that has run for a whole window, with the cores that it used."""
        (start_time, start_totals), (end_time, end_totals) = self._samples[0], self._samples[-1]
        query = urlencode({"labelSelector": selector})
        for pod in self.member.list_objects(f"/api/v1/namespaces/{namespace}/pods?{query}"):
            name = pod["metadata"]["name"]
            if start_time < end_time and name in start_totals and name in end_totals:
                yield pod, max(0, end_totals[name] - start_totals[name]) / (end_time - start_time)

    def _build_pod_metrics(self, pod: JsonObject, cores: float) -> JsonObject:
        start_time, end_time = self._samples[0][0], self._samples[-1][0]
        return {
            "metadata": {field: pod["metadata"][field] for field in ("namespace", "name")},
            "timestamp": datetime.fromtimestamp(end_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "window": f"{end_time - start_time:.3f}s",
            "containers": [{"name": pod["spec"]["containers"][0]["name"], "usage": {"cpu": format_cores(cores)}}],
        }
