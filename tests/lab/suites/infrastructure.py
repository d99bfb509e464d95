"""Checks the lab itself: a fault that has no effect would let the other suites pass without testing anything."""

import json
import subprocess
from collections.abc import Callable

from harness import suite
from harness.cluster import Cluster, JsonObject, start_clusters
from harness.s3 import S3Server
from harness.suite import expect, expect_equal, wait_until

PODS_PATH = "/api/v1/namespaces/default/pods"
HTTP_SERVER = "echo ok >/tmp/index.html; exec busybox httpd -f -p 8080 -h /tmp"
IMAGE_COMMANDS = {
    "pennant-postgresql:17": "postgres -V; patroni --version; pgbackrest version; pgbouncer -V; locale -a | grep en_US",
    "pennant-redis:8.0": "redis-server -v; redis-sentinel -v; prometheus-redis-exporter -version",
    "pennant-valkey:8.1": "valkey-server -v; valkey-sentinel -v; prometheus-redis-exporter -version",
    "pennant-etcd:3.5": "etcd --version; etcdctl version",
}


class ServerPod:
    """An HTTP server with a Service and a volume."""

    def __init__(self, member: Cluster, name: str, node_name: str, image: str = "pennant-etcd:3.5") -> None:
        self.member, self.name = member, name
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
        mounts = [{"name": "data", "mountPath": "/data"}]
        pod = {
            "nodeSelector": {"kubernetes.io/hostname": node_name},
            "terminationGracePeriodSeconds": 1,
            "containers": [
                {"name": "server", "image": image, "command": ["sh", "-c", HTTP_SERVER], "volumeMounts": mounts}
            ],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}],
        }
        service = {"selector": {"server": name}, "ports": [{"port": 8080}]}
        metadata = {"name": name, "labels": {"server": name}}
        for kind, spec in (("PersistentVolumeClaim", claim), ("Pod", pod), ("Service", service)):
            manifest = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
            member.run_kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
        wait_until(f"pod {name} to run", lambda: self.read_status()["phase"] == "Running")
        self.address: str = self.read_status()["podIP"]

    def read_status(self) -> JsonObject:
        return dict(self.member.get_object(f"{PODS_PATH}/{self.name}")["status"])

    def run_shell(self, script: str, stdin: str = "") -> str:
        return self.member.run_kubectl("exec", "-i", self.name, "--", "sh", "-ec", script, stdin=stdin)

    def can_reach(self, host: str) -> bool:
        return self.run_shell(f"curl --silent --max-time 2 {host}:8080 || true") == "ok\n"


def can_suite_reach(url: str) -> bool:
    arguments = ["curl", "--silent", "--insecure", "--max-time", "2", url]
    return subprocess.run(arguments, capture_output=True, check=False).returncode == 0


def wait_for_recovery(predicate: Callable[[], bool]) -> None:
    wait_until("traffic to pass", predicate, timeout_seconds=60)


def check_images(member: Cluster) -> str:
    s3 = S3Server()
    s3.create_bucket("infrastructure")
    for number, (image, commands) in enumerate(IMAGE_COMMANDS.items()):
        pod = ServerPod(member, f"image-{number}", member.name, image)
        pod.run_shell(commands)
        remote = f"--s3-endpoint {s3.endpoint} --s3-access-key-id {s3.access_key} --s3-provider Other"
        remote += f" --s3-secret-access-key {s3.secret_key} --ca-cert /data/ca.crt :s3:infrastructure/{number}"
        pod.run_shell(f"cat >/data/ca.crt; echo {image} | rclone rcat {remote}", s3.ca_file.read_text())
        expect_equal("the uploaded object", s3.read_object("infrastructure", str(number)), f"{image}\n".encode())
        member.run_kubectl("delete", "pod", pod.name, "--wait=false")
    return "each image runs its programs and uploads to S3 over TLS"


def check_node_faults(member: Cluster) -> str:
    first_worker, worker, _ = member.start_workers()
    client = ServerPod(member, "client", first_worker.name)
    neighbor = ServerPod(member, "neighbor", worker.name)
    server = ServerPod(member, "server", worker.name)
    url = f"{server.address}:8080"
    for pod in (client, neighbor, server):
        wait_for_recovery(lambda pod=pod: pod.can_reach("server"))  # type: ignore[misc]

    for pod in (client, neighbor):
        with member.partition_pods([pod.address], [server.address]):
            expect(not pod.can_reach(server.address) and can_suite_reach(url), "partition_pods had no effect")
    with worker.partition():
        expect(not client.can_reach(server.address) and not can_suite_reach(url), "partition had no effect")
    with worker.partition(is_reachable_by_suite=True):
        expect(not client.can_reach(server.address) and can_suite_reach(url), "the partition must spare the suite")
    with worker.freeze():
        expect(not can_suite_reach(url), "freeze had no effect")
    with member.stop_api_server():
        expect(not can_suite_reach(f"https://10.200.0.{member.index}:6443"), "the API server still responds")
        expect(can_suite_reach(url), "the pod stopped with the API server")

    worker.kill_containers([server.read_status()["containerStatuses"][0]["containerID"]])
    last_state = wait_until("a restart", lambda: server.read_status()["containerStatuses"][0]["lastState"])
    expect_equal("exit code", last_state["terminated"]["exitCode"], 137)

    wait_for_recovery(lambda: client.can_reach("server"))
    server.run_shell("touch /data/marker")
    worker.kill()
    expect(not client.can_reach("server"), "kill had no effect")
    worker.start()
    wait_for_recovery(lambda: client.can_reach("server"))
    server.run_shell("test -e /data/marker")
    member.run_kubectl("delete", "pod", "client", "neighbor", "server")
    member.stop_workers()
    return "partitions, a freeze, SIGKILL, a node loss and a stopped API server each take effect and end"


def check_cluster_links(member: Cluster) -> str:
    hub, other_member = start_clusters("hub", "us-1")
    client, server = ServerPod(member, "local", member.name), ServerPod(other_member, "remote", other_member.name)
    wait_for_recovery(lambda: client.can_reach(server.address))
    with other_member.disconnect_from_members():
        expect(not client.can_reach(server.address), "disconnect_from_members had no effect")
    server.run_shell("head -c 100000 /dev/zero >/tmp/large")
    with other_member.limit_bandwidth_to_members(400):
        seconds = float(client.run_shell(f"curl -s -o /dev/null -w '%{{time_total}}' {server.address}:8080/large"))
    expect(seconds > 1.5, f"100 kB took {seconds} s at 400 kbit/s")
    with member.block_inbound_connections():
        expect(not can_suite_reach(f"https://10.200.0.{member.index}:6443"), "an inbound connection succeeded")
        client.run_shell(f"curl --silent --insecure --max-time 10 https://10.200.0.{hub.index}:6443")
    return "pods reach other members on a link that can be cut and slowed; inbound connections can be blocked"


if __name__ == "__main__":
    (cluster,) = start_clusters("eu-1")
    suite.run_checks(
        [check_images, check_node_faults, check_cluster_links],
        cluster,
        lambda: print(cluster.run_kubectl("get", "pods,pvc,events", "-o", "wide")),
    )
