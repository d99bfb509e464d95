"""The Redis, Valkey and etcd definitions on real pods. `failover` injects unplanned faults into them."""

import http.client
import ipaddress
import json
import signal
import socket
import ssl
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from harness import etcd, manual, redis, suite
from harness.cluster import Cluster, JsonObject, start_clusters
from harness.database import CORE_API_PATH, DEFINITIONS_DIRECTORY, Database, ReplicaGroup
from harness.fleet import Fleet
from harness.suite import CheckError, expect, expect_equal, wait_until
from harness.writers import CLIENT_TIMEOUT_SECONDS, RedisConnection, StreamWriter

MEMBER_NAME = "us-1"
CONSTRAINED_MEMBER_NAME = "ap-1"
CONSTRAINED_DOMAIN = "corp.example"
# The kinds that docs/databases.md requires of a member with limited permissions.
DATABASE_KINDS = "sts,deploy,svc,cm,secret,pdb,netpol,sa,role,rolebinding,pod,job,event,pvc,lease"
ASSIGNED_USER_ID = "4321"
ENGINES_PAGE = "database-engines"
RELEASED_DEFINITIONS_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "0.1.0"
MAX_WRITE_PAUSE_SECONDS = 5
QUOTA_MANIFESTS = """
apiVersion: v1
kind: ResourceQuota
metadata: {name: compute}
spec: {hard: {requests.cpu: "8", requests.memory: 8Gi, limits.cpu: "64", limits.memory: 16Gi}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: minimum}
spec: {limits: [{type: Container, min: {cpu: 10m, memory: 16Mi}}]}
"""


def apply_definitions(fleet: Fleet) -> None:
    names = ("sentinel", "redis", "valkey", "etcd")
    fleet.run_pennant("apply", *(f"--filename={DEFINITIONS_DIRECTORY / name}.yaml" for name in names))


def read_example_spec(fleet: Fleet, engine: str, **component_fields: object) -> JsonObject:
    example = (DEFINITIONS_DIRECTORY / "examples" / f"{engine}.yaml").read_text().split("\n---\n")[0]
    parsed = fleet.hub.run_kubectl("create", "--dry-run=client", "-o", "json", "-f", "-", stdin=example)
    spec: JsonObject = json.loads(parsed)["spec"]
    spec["componentSpecs"][0].update(component_fields)
    return spec | {"terminationPolicy": "Halt"}


def start_database(fleet: Fleet, name: str, spec: JsonObject) -> tuple[Database, ReplicaGroup]:
    database = Database(fleet, name, spec["componentSpecs"][0]["name"])
    database.apply_spec(spec, MEMBER_NAME)
    database.wait_until_running()
    return database, database.get_replica_group(MEMBER_NAME)


def create_annotated_database(fleet: Fleet, name: str, spec: JsonObject, annotations: dict[str, str]) -> None:
    """Stores the database with no policy, so that its first pods have the annotations' settings."""
    metadata = {"name": name, "annotations": annotations}
    manifest = {"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster", "metadata": metadata, "spec": spec}
    fleet.hub.run_kubectl("create", "-f", "-", stdin=json.dumps(manifest))


def start_example(fleet: Fleet, name: str, engine: str, **component_fields: object) -> tuple[Database, ReplicaGroup]:
    apply_definitions(fleet)
    return start_database(fleet, name, read_example_spec(fleet, engine, **component_fields))


def read_component_status(database: Database) -> JsonObject:
    return dict(database.read_object()["status"]["members"][0]["components"][0])


def wait_for_phase(database: Database, phase: str) -> None:
    wait_until(f"{database.name} to be {phase}", lambda: database.read_object()["status"]["phase"] == phase)


def write_marker(database: Database, value: str) -> None:
    """Writes a value that `expect_marker` reads, and waits until every pod has it."""
    database.expect_response("OK", "put" if database.engine == "etcd" else "set", "marker", value)
    expect_marker(database, value)


def expect_marker(database: Database, value: str) -> None:
    database.wait_until_running()
    for ordinal in range(database.read_object()["spec"]["componentSpecs"][0]["replicas"]):
        database.expect_response(value, "get", "marker", pod=f"{database.name}-{database.engine}-{ordinal}")


def create_backup(database: Database) -> None:
    """Backs up the marker `backed-up` under the database's name, and replaces it with `current`."""
    write_marker(database, "backed-up")
    database.fleet.run_pennant("db", "backup", database.name, "--name", database.name)
    write_marker(database, "current")


def restore_backup(database: Database) -> None:
    database.fleet.run_pennant("db", "restore", database.name, "--backup", database.name, "--overwrite")
    expect_marker(database, "backed-up")


def list_container_runs(member: Cluster, database: Database) -> dict[str, object]:
    selector = f"app.kubernetes.io/instance={database.name},statefulset.kubernetes.io/pod-name"
    return {
        pod["metadata"]["uid"]: [container["restartCount"] for container in pod["status"]["containerStatuses"]]
        for pod in member.list_objects(f"{CORE_API_PATH}/pods?labelSelector={selector}")
        if "deletionTimestamp" not in pod["metadata"]
    }


def check_routing_without_hub(fleet: Fleet) -> str:
    """With the hub stopped, the Service follows Sentinel, also when the active controller is deleted with the primary."""
    database, group = start_example(fleet, "routed", "redis")
    write_marker(database, "before")
    wait_until("the Sentinels to discover each other", lambda: redis.can_fail_over(group), timeout_seconds=60)
    lease = group.member.get_object(f"/apis/coordination.k8s.io/v1/namespaces/default/leases/{group.name}-controller")
    active_controller = lease["spec"]["holderIdentity"].split("_")[0]
    old_primary = group.get_leader()
    fleet.stop_hub(signal.SIGKILL)
    try:
        start_time = time.monotonic()
        group.member.run_kubectl("delete", "pod", active_controller, old_primary.name, "--wait=false")

        def is_served_by_new_primary() -> bool:
            expect(sum(pod.is_leader for pod in group.list_pods()) <= 1, "two pods have the leader label")
            return redis.get_primary_name(group, group.service) not in (None, old_primary.name)

        wait_until("the Service to select a new primary", is_served_by_new_primary)
        wait_until("a write", lambda: redis.send_command(group, group.service, "SET", "after", "yes"), 30)
        outage_seconds = time.monotonic() - start_time
    finally:
        fleet.start_hub()
    expect_marker(database, "before")

    # A new version of the hub replaces the controller's pods in the same way.
    container_runs = list_container_runs(group.member, database)
    deployment = f"deployment/{group.name}-controller"
    group.member.run_kubectl("rollout", "restart", deployment)
    group.member.run_kubectl("rollout", "status", deployment)
    write_marker(database, "after")
    expect_equal("pods and restart counts", list_container_runs(group.member, database), container_runs)
    database.wipe_out()
    return f"writes resumed after {outage_seconds:.1f} s; new controller pods restarted no database pod"


def check_degraded_status(fleet: Fleet) -> str:
    """Status reports lag, replicas that do not replicate and a missing leader. A second eviction is rejected."""
    database, group = start_example(fleet, "watched", "valkey", replicas=2)
    primary = group.get_leader()
    (replica,) = [pod for pod in group.list_pods() if not pod.is_leader]

    def get_replica_lag() -> int | None:
        return next((pod.get("lag") for pod in read_component_status(database)["pods"] if "lag" in pod), None)

    wait_until("a lag of zero", lambda: get_replica_lag() == 0)
    with group.member.partition_pods([primary.address or ""], [replica.address or ""]):
        expect_equal("a write", redis.send_command(group, group.service, "SET", "large", "x" * 100_000), "OK")
        wait_for_phase(database, "NoRedundancy")
        lag = wait_until("the lag to include the write", lambda: (lag := get_replica_lag() or 0) > 100_000 and lag)
    database.wait_until_running()
    with group.member.cordon_node():
        group.member.run_kubectl("delete", "pod", primary.name)
        wait_for_phase(database, "NoLeader")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": replica.name}}
        path = f"{CORE_API_PATH}/pods/{replica.name}/eviction"
        try:
            group.member.run_kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
        except CheckError as error:
            expect("disruption budget" in str(error), str(error))
        else:
            raise CheckError("the last pod was evicted")
    database.wait_until_running()
    database.wipe_out()
    return f"NoRedundancy with a lag of {lag} bytes, then NoLeader"


def check_requested_operations(fleet: Fleet) -> str:
    """Switchover, restart, status and credentials work, and an invalid candidate starts no Job."""
    database, group = start_example(fleet, "sessions", "redis")
    password = fleet.run_pennant("db", "credentials", database.name, "--key", "password")
    expect_equal("the password", password, group.password)
    expect_equal("a piped command", fleet.run_pennant("db", "connect", database.name, stdin="SET moved yes\n"), "OK\n")
    jobs = group.list_switchover_job_uids()
    follower = next(pod.name for pod in reversed(group.list_pods()) if not pod.is_leader)
    output = fleet.run_failing_command("db", "switchover", database.name, "--candidate", f"{group.name}-7")
    expect("is not one of the 3 pods" in output and group.list_switchover_job_uids() == jobs, output)
    fleet.run_pennant("db", "switchover", database.name, "--candidate", follower)
    expect_equal("the leader", group.get_leader().name, follower)

    old_uids = {pod.uid for pod in group.list_pods()}
    manual.run_documented("database-operations", "pennant db restart sessions")
    expect_equal("pods that were not replaced", old_uids & {pod.uid for pod in group.list_pods()}, set())
    expect_equal("switchover Jobs", len(group.list_switchover_job_uids() - jobs), 2)
    expect_equal("the value", database.run_client("GET", "moved").strip(), "yes")
    line = f"Running 3/3 {group.get_leader().name}=primary"
    wait_until(line, lambda: line in " ".join(fleet.run_pennant("db", "status", database.name).split()), 30)
    database.wipe_out()
    return f"moved the leader to {follower}, then restarted three pods with one more switchover"


def check_redis_parameters(fleet: Fleet) -> str:
    """An invalid parameter stops at one replica and breaks no restart. An edit to an earlier occurrence applies."""
    apply_definitions(fleet)
    spec = read_example_spec(fleet, "redis")
    create_annotated_database(fleet, "sessions", spec, {"redis.pennant.dev/save": "3600 1\n300 100"})
    database, group = start_database(fleet, "sessions", spec)
    write_marker(database, "before")

    def expect_parameter(name: str, value: str) -> None:
        for address in group.list_addresses():
            expect_equal(
                f"{name} at {address}", redis.send_command(group, address, "CONFIG", "GET", name), [name, value]
            )

    old_uids, primary = {pod.uid for pod in group.list_pods()}, group.get_leader()
    database.set_annotation("redis.pennant.dev/maxmemory-policy", "lru")
    wait_for_phase(database, "Abnormal")
    database.wait_for_message("rejected the configuration: 'maxmemory-policy lru'")
    expect_equal("replaced pods", len(old_uids - {pod.uid for pod in group.list_pods()}), 1)
    expect_equal("the primary", group.get_leader(), primary)
    wait_until("the Sentinels to discover each other", lambda: redis.can_fail_over(group))
    group.member.run_kubectl("delete", "pod", primary.name)
    wait_until("every pod to replicate", lambda: len(group.list_addresses()) == 3 and redis.can_fail_over(group))
    expect_parameter("maxmemory-policy", "noeviction")
    database.expect_response("OK", "set", "during", "rejection")

    command = "kubectl annotate db sessions --overwrite redis.pennant.dev/maxmemory-policy=allkeys-lru"
    database.set_annotation("redis.pennant.dev/save", "1800 1\n300 100")
    manual.run_documented(ENGINES_PAGE, command)
    wait_until(
        "every pod to have the new policy",
        lambda: (
            str([redis.send_command(group, pod, "INFO", "memory") for pod in group.list_addresses()]).count(
                "allkeys-lru"
            )
            == 3
        ),
        timeout_seconds=300,
        interval_seconds=1,
    )
    expect_marker(database, "before")
    expect_parameter("save", "1800 1 300 100")

    # Without the eviction policy, these 160 MB would exceed maxmemory, and the benchmark would exit at the first error.
    benchmark = 'redis-benchmark -a "$REDISCLI_AUTH" -t set -n 40000 -r 100000000 -d 4000 -c 4 -q'
    group.member.run_kubectl("exec", group.get_leader().name, "-c", "redis", "--", "sh", "-c", benchmark)
    statistics = redis.send_command(group, group.service, "INFO", "stats")
    expect("evicted_keys:0" not in statistics, "no key was evicted")
    database.wait_until_running()
    database.wipe_out()
    return "an invalid value stopped at one replica, a deleted primary restarted without it, and a full cache evicts"


def check_valkey_scaling(fleet: Fleet) -> str:
    """Under constant writes, one pod becomes three, and one again although a removed pod is the primary."""
    database, group = start_example(fleet, "scaled", "valkey", replicas=1)

    def scale_replicas(replicas: int, min_replicas: str, quorum: str) -> None:
        database.scale_replicas(replicas)
        database.wait_until_running()
        expect_equal("pods", len(group.list_pods()), replicas)
        wait_until("the Sentinels to know exactly these pods", lambda: redis.can_fail_over(group), 60)
        for address in group.list_addresses():
            setting = redis.send_command(group, address, "CONFIG", "GET", "min-replicas-to-write")
            actual = setting[1], redis.get_sentinel_state(group, address)["quorum"]
            expect_equal(f"min-replicas-to-write and the quorum at {address}", actual, (min_replicas, quorum))
        writer.wait_for_write()

    with StreamWriter(RedisConnection, group.service, group.password, CLIENT_TIMEOUT_SECONDS, "scaling") as writer:
        writer.wait_for_write()
        scale_replicas(3, min_replicas="1", quorum="2")
        fleet.run_pennant("db", "switchover", database.name, "--candidate", f"{group.name}-2")
        scale_replicas(1, min_replicas="0", quorum="1")
    with closing(RedisConnection(group.service, group.password, 10)) as connection:
        expect_equal("lost writes", set(writer.acknowledged) - connection.read_numbers(writer.stream), set())
    database.wipe_out()
    pause = writer.compute_longest_pause()
    summary = f"1, 3 and 1 pods; none of {len(writer.acknowledged)} writes lost, longest pause {pause:.1f} s"
    expect(pause <= MAX_WRITE_PAUSE_SECONDS, summary)
    return summary


def check_etcd_membership(fleet: Fleet) -> str:
    """etcd scales to five, to three although a removed pod is the leader, and up again onto a retained PVC."""
    database, group = start_example(fleet, "locks", "etcd")

    def scale_replicas(replicas: int) -> dict[str, str]:
        database.scale_replicas(replicas)
        database.wait_until_running()
        names = [f"{group.name}-{n}" for n in range(replicas)]
        expect_equal("pods", [pod.name for pod in group.list_pods()], names)
        writer.wait_for_write()
        voters = etcd.list_voting_members(group)
        expect_equal("voting members", sorted(voters), names)
        for address in group.list_addresses():
            expect_equal(f"acknowledged writes missing at {address}", writer.find_missing_writes(address), set())
        return voters

    with etcd.ServiceWriter(group) as writer:
        writer.wait_for_write()
        initial_voters = scale_replicas(5)
        fleet.run_pennant("db", "switchover", database.name, "--candidate", f"{group.name}-4")
        expect_equal("the leader", group.get_leader().name, f"{group.name}-4")
        scale_replicas(3)
        expect_equal("claims", len(group.list_pvcs()), 5)
        rejoined_pod = f"{group.name}-3"
        rejoined_id = scale_replicas(4)[rejoined_pod]
        expect(rejoined_id != initial_voters[rejoined_pod], f"{rejoined_pod} rejoined with its old member id")
    database.wipe_out()
    pause = writer.compute_longest_pause()
    summary = f"3, 5, 3 and 4 members; none of {len(writer.acknowledged)} writes lost, longest pause {pause:.1f} s"
    expect(pause <= MAX_WRITE_PAUSE_SECONDS, summary)
    return summary


def expect_peer_port_requires_certificate(group: ReplicaGroup) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for address in group.list_addresses():
        socket.create_connection((address, 2380), 10).close()
        for connection in (
            http.client.HTTPConnection(address, 2380, timeout=10),
            http.client.HTTPSConnection(address, 2380, timeout=10, context=context),
        ):
            with closing(connection), suppress(OSError, http.client.HTTPException):
                connection.request("GET", "/members")
                expect(connection.getresponse().status != 200, f"{address}:2380 needs no client certificate")


def check_etcd_authentication(fleet: Fleet) -> str:
    """The client port rejects compactions, and requests about members and leases, that have no password."""
    database, group = start_example(fleet, "guarded", "etcd", replicas=1)
    write_marker(database, "first")
    write_marker(database, "second")
    token = etcd.authenticate(group.service, group.password)
    lease_id = etcd.send_request(group.service, "lease/grant", {"TTL": 600}, token)["ID"]
    etcd.send_request(group.service, "kv/put", {"key": etcd.encode_base64("leased"), "lease": lease_id}, token)
    requests: dict[str, JsonObject] = {
        "kv/compaction": {"revision": 3},
        "cluster/member/list": {},
        "lease/leases": {},
        "lease/timetolive": {"ID": lease_id, "keys": True},
    }
    for path, request in requests.items():
        try:
            etcd.send_request(group.service, path, request)
        except etcd.EtcdError as error:
            expect("user name is empty" in str(error), f"{path} failed for another reason: {error}")
        else:
            raise CheckError(f"{path} succeeded without a password")
    database.expect_response("first", "get", "marker", "--rev=2")
    expect_peer_port_requires_certificate(group)
    database.wipe_out()
    return f"{len(requests)} requests were rejected, and the history is intact"


def expect_tls_only(group: ReplicaGroup, port: int, domain: str) -> None:
    """The Service must present a certificate for its full name, and must not respond to plain text."""
    authority = group.member.run_kubectl(
        "get", "secret", f"{group.name}-tls-certs", "-o", 'go-template={{index .data "ca.crt" | base64decode}}'
    )
    context = ssl.create_default_context(cadata=authority)
    with socket.create_connection((group.service, port), 10) as connection:
        context.wrap_socket(connection, server_hostname=f"{group.name}.default.svc.{domain}").close()
    with socket.create_connection((group.service, port), 10) as connection, suppress(ConnectionResetError):
        connection.sendall(b"GET /version HTTP/1.0\r\n\r\n")
        response = connection.recv(100)
        expect(not response.startswith((b"-", b"HTTP/1.0 200")), f"plain text got the response {response!r}")


def list_sockets(group: ReplicaGroup, pod_name: str) -> list[tuple[int, str | None]]:
    """Returns the local port and the remote address, `None` for a listener, of each TCP socket outside loopback."""

    def parse_address(text: str) -> str:
        packed = b"".join(bytes.fromhex(text[start : start + 8])[::-1] for start in range(0, len(text), 8))
        return str(ipaddress.ip_address(packed)).removeprefix("::ffff:")

    table = group.member.run_kubectl("exec", pod_name, "--", "sh", "-c", "cat /proc/net/tcp*")
    sockets: list[tuple[int, str | None]] = []
    for _, local, remote, state, *_ in (line.split() for line in table.splitlines() if ":" in line):
        (address, port), remote_address = local.split(":"), parse_address(remote.split(":")[0])
        is_established, is_listening = state == "01", state == "0A"
        if (is_established or is_listening) and not ipaddress.ip_address(parse_address(address)).is_loopback:
            sockets.append((int(port, 16), remote_address if is_established else None))
    return sockets


def expect_network_policy_matches_pods(group: ReplicaGroup, peer_port: int) -> None:
    """The lab enforces no NetworkPolicy, so this compares it with the pods' labels and sockets after a switchover."""
    path = f"/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/{group.name}"
    policy = group.member.get_object(path)["spec"]
    peer_rule, client_rule = policy["ingress"]
    pods = group.member.list_objects(f"{CORE_API_PATH}/pods")

    def select_names(selector: JsonObject) -> set[str]:
        labels = selector["matchLabels"].items()
        return {pod["metadata"]["name"] for pod in pods if labels <= pod["metadata"].get("labels", {}).items()}

    names = {pod.name for pod in group.list_pods()}
    expect_equal("the pods that the policy guards", select_names(policy["podSelector"]), names)
    job_pods = select_names({"matchLabels": {"rsm.workloads.kubeblocks.io/job-type": "switchover"}})
    job_pods = {name for name in job_pods if name.startswith(group.name)}
    expect(job_pods, "the switchover left no pod")
    expect_equal("the pods that it admits", select_names(peer_rule["from"][0]["podSelector"]), names | job_pods)
    open_ports = {port["port"] for port in client_rule["ports"]}
    for name in names:
        sockets = list_sockets(group, name)
        listening_ports = {port for port, remote_address in sockets if not remote_address}
        expect_equal(f"the closed ports of {name}", listening_ports - open_ports, {peer_port})
        expect_equal(f"open ports with no listener in {name}", open_ports - listening_ports, set())
        peers = {remote_address for port, remote_address in sockets if port == peer_port and remote_address}
        expect(peers and peers <= set(group.list_addresses()), f"port {peer_port} of {name} has the clients {peers}")


def run_constrained_database(fleet: Fleet, engine: str, replicas: int, ports: tuple[int, int], metric: str) -> str:
    """`ports` are those of clients and of metrics."""
    (member,) = start_clusters(CONSTRAINED_MEMBER_NAME, domain=CONSTRAINED_DOMAIN)
    fleet.members[member.name] = member
    limits = ["--namespaces", "default", "--kinds", DATABASE_KINDS]
    fleet.run_pennant("join", member.name, "--cluster-kubeconfig", member.kubeconfig, *limits)
    member.run_kubectl("apply", "-f", "-", stdin=QUOTA_MANIFESTS)
    member.run_kubectl("label", "--overwrite", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    apply_definitions(fleet)
    resources = {"requests": {"cpu": "20m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}
    spec = read_example_spec(
        fleet, engine, replicas=replicas, tls=True, issuer={"name": "KubeBlocks"}, monitor=True, resources=resources
    )
    database = Database(fleet, f"strict-{engine}", engine)
    annotations = {"pennant.dev/cluster-domain": CONSTRAINED_DOMAIN, "pennant.dev/run-as-user": ASSIGNED_USER_ID}
    create_annotated_database(fleet, database.name, spec, annotations)
    database.apply_spec(spec, member.name)
    database.wait_until_running()
    group = database.get_replica_group(member.name)
    old_leader = group.get_leader()
    expect_equal("the user id", member.run_kubectl("exec", old_leader.name, "--", "id", "-u").strip(), ASSIGNED_USER_ID)
    expect_tls_only(group, ports[0], CONSTRAINED_DOMAIN)
    with urllib.request.urlopen(f"http://{old_leader.address}:{ports[1]}/metrics", timeout=30) as response:
        expect(metric in response.read().decode().splitlines(), f"the metrics lack {metric!r}")

    fleet.run_pennant("db", "switchover", database.name)
    expect(group.get_leader().name != old_leader.name, "the leader did not change")
    expect_network_policy_matches_pods(group, 2380 if engine == "etcd" else 26379)
    create_backup(database)
    if engine != "etcd":
        query = "target=rediss://127.0.0.1:6379&check-single-keys=marker"
        with urllib.request.urlopen(f"http://{old_leader.address}:{ports[1]}/scrape?{query}", timeout=30) as response:
            metrics = response.read().decode()
        expect(metric in metrics and 'val="current"' not in metrics, "the exporter is down, or has read a key's value")
    output = fleet.run_failing_command("db", "restore", database.name, "--backup", database.name)
    expect("contains data" in output, f"{database.name} was found empty: {output}")
    restore_backup(database)
    database.wipe_out()
    return "TLS, metrics, a switchover, a backup and a restore work under limited RBAC, a quota, a user id and a domain"


def check_constrained_redis(fleet: Fleet) -> str:
    return run_constrained_database(fleet, "redis", 2, (6379, 9121), "redis_up 1")


def check_constrained_valkey(fleet: Fleet) -> str:
    return run_constrained_database(fleet, "valkey", 2, (6379, 9121), "redis_up 1")


def check_constrained_etcd(fleet: Fleet) -> str:
    return run_constrained_database(fleet, "etcd", 3, (2379, 2381), "etcd_server_has_leader 1")


def expect_uninitialized(group: ReplicaGroup, ordinal: int) -> None:
    directory = group.get_volume_directory(f"data-{group.name}-{ordinal}")
    expect_equal(f"files of {group.name}-{ordinal}", {path.name for path in directory.iterdir()} - {"lock"}, set())


def wait_for_start_script(group: ReplicaGroup, ordinal: int) -> None:
    """Waits until the pod's start script has run for several seconds."""
    name = f"{group.name}-{ordinal}"
    wait_until("the pod's address", lambda: any(pod.name == name and pod.address for pod in group.list_pods()))
    path = f"{CORE_API_PATH}/pods/{name}"
    wait_until(
        "its container", lambda: "running" in group.member.get_object(path)["status"]["containerStatuses"][0]["state"]
    )
    time.sleep(8)


def check_only_volume_lost(fleet: Fleet) -> str:
    """A single pod that has lost its volume stays empty and Failed until a backup is restored."""
    for engine in ("redis", "etcd"):
        database, group = start_example(fleet, f"single-{engine}", engine, replicas=1)
        create_backup(database)
        group.delete_pvc(0)
        wait_for_phase(database, "Failed")
        database.wait_for_message(f"the data of {group.name}-0 is lost")
        expect_uninitialized(group, 0)
        restore_backup(database)
        database.wipe_out()
    return "Redis and etcd initialized nothing, and recovered from a backup"


def move_released_database(fleet: Fleet, name: str, engine: str, version: str) -> str:
    fleet.run_pennant("apply", "-f", RELEASED_DEFINITIONS_DIRECTORY / f"{engine}.yaml")
    released_spec = read_example_spec(fleet, engine) | {"clusterDefinitionRef": engine, "clusterVersionRef": version}
    database, group = start_database(fleet, name, released_spec)
    write_marker(database, "released")
    container_runs = list_container_runs(group.member, database)
    stateful_set_path = f"/apis/apps/v1/namespaces/default/statefulsets/{group.name}"
    stateful_set_spec = group.member.get_object(stateful_set_path)["spec"]
    manual.run_documented("databases", "pennant apply -f policies/databases")
    # The switchover completes after the hub has seen the new definitions, and uses the released scripts.
    fleet.run_pennant(
        "db", "switchover", name, "--candidate", f"{group.name}-{1 + group.get_leader().name.endswith('1')}"
    )
    expect_equal("pods and restart counts", list_container_runs(group.member, database), container_runs)
    expect_equal("the StatefulSet's spec", group.member.get_object(stateful_set_path)["spec"], stateful_set_spec)

    for command in (
        """kubectl patch db sessions --type merge -p '{"spec":{"terminationPolicy":"Halt"}}'""",
        "kubectl delete db sessions",
        "pennant apply -f policies/databases/examples/redis.yaml",
    ):
        documented = manual.require_documented(ENGINES_PAGE, command)
        if "apply" in command and engine == "etcd":
            # The example of etcd is placed in another region.
            database.apply_spec(read_example_spec(fleet, engine), MEMBER_NAME)
        else:
            manual.run_shell(documented.replace("sessions", name))
    expect_marker(database, "released")
    moved_group = database.get_replica_group(MEMBER_NAME)
    expect_equal("the password", moved_group.password, group.password)
    write_marker(database, "moved")
    if engine == "etcd":
        fleet.run_pennant("db", "restart", name)
        expect_marker(database, "moved")
        expect_peer_port_requires_certificate(database.get_replica_group(MEMBER_NAME))
    image = group.member.get_object(stateful_set_path)["spec"]["template"]["spec"]["containers"][0]["image"]
    expect(image.startswith("pennant-"), f"the image is {image}")
    database.wipe_out()
    fleet.hub.run_kubectl("delete", "propagationpolicy", name)
    return f"the new definitions restarted nothing; the data and the password moved to {image}"


def check_released_redis(fleet: Fleet) -> str:
    return move_released_database(fleet, "sessions", "redis", "redis-7.0")


def check_released_etcd(fleet: Fleet) -> str:
    return move_released_database(fleet, "released", "etcd", "etcd-3.4")


def expect_failed_restore(database: Database, cause: str, *options: str) -> None:
    """A restore of the backup that has the database's name must fail, and the marker `current` must be served again."""
    arguments = ["db", "restore", database.name, "--backup", database.name, "--overwrite", *options]
    message = database.fleet.run_failing_command(*arguments)
    expect(cause in message, f"the restore of {database.name} failed for another reason: {message}")
    expect_marker(database, "current")


def check_failed_redis_restores(fleet: Fleet) -> str:
    """A restore with --overwrite that fails leaves the existing data on every pod."""
    database, group = start_example(fleet, "cache", "redis")
    create_backup(database)
    dump = group.get_volume_directory(f"backup.{database.name}.redis") / "dump.rdb"
    dump.write_bytes(dump.read_bytes()[:-12])
    expect_failed_restore(database, "failed")
    # It passes redis-check-rdb, but has a key in database 32, and the server has only 16.
    dump.write_bytes(b"REDIS0009\xfe\x20\x00\x01k\x01v\xff" + bytes(8))
    expect_failed_restore(database, "fails to start")
    staging = group.get_volume_directory(f"data-{group.name}-0") / ".pennant-restore"
    wait_until(f"{staging} to be deleted", lambda: not staging.exists(), timeout_seconds=30)
    database.wipe_out()
    return "the data survived a truncated archive and one that Redis cannot load"


def check_failed_etcd_restore(fleet: Fleet) -> str:
    """The first pod's Job succeeds, and no node accepts the second's."""
    database, group = start_example(fleet, "registry", "etcd")
    create_backup(database)
    selectors = f"labelSelector=rsm.workloads.kubeblocks.io/job-type=restore&fieldSelector=spec.nodeName={MEMBER_NAME}"
    stateful_set_path = f"/apis/apps/v1/namespaces/default/statefulsets/{group.name}"
    with ThreadPoolExecutor() as executor:
        restore = executor.submit(expect_failed_restore, database, "timed out", "--timeout", "60s")
        wait_until(
            "the first Job to be scheduled",
            lambda: group.member.list_objects(f"{CORE_API_PATH}/pods?{selectors}"),
            interval_seconds=0.05,
        )
        with group.member.cordon_node():
            wait_until(
                "the StatefulSet to scale up again",
                lambda: group.member.get_object(stateful_set_path)["spec"]["replicas"],
                90,
            )
        restore.result()
    database.wipe_out()
    return "the data survived a Job that no node accepts"


def check_halted_redis_recovery(fleet: Fleet) -> str:
    """A halted group whose primary lost its PVC waits for the documented promotion. A replica's loss needs none."""
    database, group = start_example(fleet, "sessions", "redis")
    expect_equal("the leader", group.get_leader().name, f"{group.name}-0")
    write_marker(database, "retained")
    with database.halt_temporarily(MEMBER_NAME):
        group.delete_pvc(0)
    database.wait_for_message(f"the data of {group.name}-0 is lost")
    wait_for_start_script(group, 0)
    expect_uninitialized(group, 0)
    wait_until("the replicas", lambda: [pod.role for pod in group.list_pods()] == [None, "secondary", "secondary"])
    for command in (
        "kubectl exec sessions-redis-1 -c redis -- redis-cli replicaof no one",
        r"kubectl wait pod sessions-redis-1 --for 'jsonpath={.metadata.labels.kubeblocks\.io/role}=primary'",
        "for n in 1 2; do kubectl exec sessions-redis-$n -c redis -- rm /data/sentinel.conf; done",
        "kubectl delete pod -l app.kubernetes.io/instance=sessions",
    ):
        manual.run_documented(ENGINES_PAGE, command, kubeconfig=group.member.kubeconfig)
    expect_marker(database, "retained")
    expect_equal("the leader", group.get_leader().name, f"{group.name}-1")
    with database.halt_temporarily(MEMBER_NAME):
        group.delete_pvc(0)
    expect_marker(database, "retained")
    database.wipe_out()
    return "the empty pod never led, and every pod has the data"


def check_halted_etcd_recovery(fleet: Fleet) -> str:
    """A halted group replaces one empty pod of three. Two would be a majority of a new group, so it waits."""
    database, group = start_example(fleet, "leases", "etcd")
    create_backup(database)
    with database.halt_temporarily(MEMBER_NAME):
        group.delete_pvc(0)
    expect_marker(database, "current")
    with database.halt_temporarily(MEMBER_NAME):
        group.delete_pvc(0)
        group.delete_pvc(1)
    database.wait_for_message("the pods with data are not a majority")
    wait_for_start_script(group, 0)
    expect_uninitialized(group, 0)
    restore_backup(database)
    database.wipe_out()
    return "one empty pod rejoined; two waited for a restore"


CHECKS = [
    check_routing_without_hub,
    check_degraded_status,
    check_requested_operations,
    check_redis_parameters,
    check_valkey_scaling,
    check_etcd_membership,
    check_etcd_authentication,
    check_only_volume_lost,
    check_released_redis,
    check_released_etcd,
    check_failed_redis_restores,
    check_failed_etcd_restore,
    check_halted_redis_recovery,
    check_halted_etcd_recovery,
    check_constrained_redis,
    check_constrained_valkey,
    check_constrained_etcd,
]

if __name__ == "__main__":
    with Fleet([MEMBER_NAME]) as lab:
        suite.run_checks(CHECKS, lab, lab.print_diagnostics)
