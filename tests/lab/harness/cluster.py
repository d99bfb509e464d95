"""A lab cluster, reached over the observer link, which stays up when the hub's link is down."""

import http.client
import json
import re
import signal
import ssl
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from harness.namespaces import LAB_STATE_DIRECTORY, STATE_DIRECTORY, kill_namespace, run_command, run_script
from harness.nodes import Node
from harness.suite import expect

type JsonObject = dict[str, Any]

__all__ = ["STATE_DIRECTORY", "Cluster", "JsonObject", "run_command", "start_clusters", "stop_cluster"]


def start_clusters(*names: str, domain: str = "cluster.local") -> list["Cluster"]:
    """Starts those of the clusters that are not running. Every name but `hub` is a member with one node."""

    def start_cluster(name: str) -> Cluster:
        if not (STATE_DIRECTORY / name / "ready").exists():
            stop_cluster(name)
            run_script("start-cluster.sh", STATE_DIRECTORY / name, domain)
        return Cluster(name)

    with ThreadPoolExecutor(len(names)) as executor:
        return list(executor.map(start_cluster, names))


def stop_cluster(name: str) -> None:
    """Kills every process of the cluster, and deletes its data and volumes."""
    expect(re.fullmatch(r"[a-z0-9][a-z0-9-]*", name), f"cluster name {name!r} is not a DNS label")
    directory = STATE_DIRECTORY / name
    for pid_file in [*directory.glob("*-worker-*/pid"), *directory.glob("pid")]:
        kill_namespace(pid_file)
    if (directory / "index").exists():
        index = int((directory / "index").read_text())
        # The kernel frees the links of a dead namespace asynchronously, and the next cluster reuses their names.
        for link in ("hub", "wan", "side"):
            subprocess.run(["ip", "link", "delete", f"{link}-{index}"], capture_output=True, check=False)
        (LAB_STATE_DIRECTORY / "indexes" / str(index)).unlink()
    run_command("rm", "-rf", directory)


class Cluster:
    def __init__(self, name: str) -> None:
        self.name = name
        self.directory = STATE_DIRECTORY / name
        self.index = int((self.directory / "index").read_text())
        self.first_node = Node(self.directory)
        self.kubeconfig = STATE_DIRECTORY / name / "kubeconfig"
        self._observer_kubeconfig = STATE_DIRECTORY / name / "side.kubeconfig"
        (self._server,) = re.findall(r'https://([^"]+)', self._observer_kubeconfig.read_text())
        pki = STATE_DIRECTORY / name / "pki"
        self._tls = ssl.create_default_context(cafile=pki / "ca.crt")
        self._tls.load_cert_chain(pki / "admin.crt", pki / "admin.key")

    def run_kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return run_command("kubectl", "--kubeconfig", self._observer_kubeconfig, *arguments, stdin=stdin)

    def get_object(self, path: str) -> JsonObject:
        """Reads from the API server directly, because polling by kubectl would take a whole core."""
        with closing(http.client.HTTPSConnection(self._server, context=self._tls, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            body: JsonObject = json.load(response)
        expect(response.status == 200, f"{self.name}: GET {path}: {body.get('message')}")
        return body

    def list_objects(self, path: str) -> list[JsonObject]:
        return list(self.get_object(path)["items"])

    def list_nodes(self) -> list[Node]:
        """Returns the running nodes. The first one also runs the control plane."""
        return [self.first_node, *(Node(file.parent) for file in sorted(self.directory.glob("*-worker-*/pid")))]

    def get_node(self, name: str) -> Node:
        return self.first_node if name == self.name else Node(self.directory / name)

    def start_workers(self, count: int = 3) -> list[Node]:
        """Starts those of the first `count` worker nodes, at most 3, that are not running."""
        workers = [self.get_node(f"{self.name}-worker-{number}") for number in range(1, count + 1)]
        with ThreadPoolExecutor(count) as executor:
            list(executor.map(Node.start, workers))
        return workers

    def stop_workers(self) -> None:
        for worker in self.list_nodes()[1:]:
            worker.kill()
            self.run_kubectl("delete", "node", worker.name, "--ignore-not-found")

    def set_dns_ttl(self, seconds: int) -> None:
        """Sets how long the DNS server caches answers, including negative ones. It applies within 3 s."""
        corefile = self.directory / "Corefile"
        corefile.write_text(re.sub(r"\b(ttl|cache) \d+", rf"\1 {seconds}", corefile.read_text()))

    @contextmanager
    def cordon_node(self) -> Iterator[None]:
        """Cordons the first node."""
        self.run_kubectl("cordon", self.name)
        try:
            yield
        finally:
            self.run_kubectl("uncordon", self.name)

    @contextmanager
    def disconnect_from_hub(self) -> Iterator[None]:
        """Disables the hub's network link to this cluster until the block ends."""
        run_command("ip", "link", "set", f"hub-{self.index}", "down")
        try:
            yield
        finally:
            run_command("ip", "link", "set", f"hub-{self.index}", "up")

    @contextmanager
    def block_inbound_connections(self) -> Iterator[None]:
        """Drops connections from the hub's network, as a firewall would. The cluster can still connect to the hub."""
        with self.first_node.drop_packets("PREROUTING -i eth0 -m conntrack --ctdir ORIGINAL"):
            yield

    @contextmanager
    def disconnect_from_members(self) -> Iterator[None]:
        """Drops this cluster's traffic to and from other members and the S3 server."""
        with self.first_node.drop_packets("PREROUTING -i wan", "POSTROUTING -o wan"):
            yield

    @contextmanager
    def limit_bandwidth_to_members(self, kilobits_per_second: int) -> Iterator[None]:
        """Queues what this cluster sends to other members and the S3 server, for up to 2 s."""
        shaping = ["tbf", "rate", f"{kilobits_per_second}kbit", "burst", "4kb", "latency", "2s"]
        self.first_node.run_in_network("tc", "qdisc", "add", "dev", "wan", "root", *shaping)
        try:
            yield
        finally:
            self.first_node.run_in_network("tc", "qdisc", "delete", "dev", "wan", "root")

    @contextmanager
    def partition_pods(self, addresses: list[str], other_addresses: list[str]) -> Iterator[None]:
        """Drops packets between two sets of pod addresses. Both still reach the API server and the suite."""
        first, second = ",".join(addresses), ",".join(other_addresses)
        with ExitStack() as stack:
            for node in self.list_nodes():
                rules = f"FORWARD -s {first} -d {second}", f"FORWARD -s {second} -d {first}"
                stack.enter_context(node.drop_packets(*rules))
            yield

    @contextmanager
    def stop_api_server(self) -> Iterator[None]:
        """Kills the API server, and starts it again after the block."""
        self.first_node.signal_processes(signal.SIGKILL, self.first_node.find_processes("kube-apiserver"))
        try:
            yield
        finally:
            run_script("api-server.sh", self.directory, target_pid=self.first_node.get_pid())


if __name__ == "__main__":
    if sys.argv[1] == "start":
        for cluster in start_clusters(*sys.argv[2:]):
            print(cluster.name, cluster.kubeconfig)
    else:
        for cluster_name in sys.argv[2:]:
            stop_cluster(cluster_name)
