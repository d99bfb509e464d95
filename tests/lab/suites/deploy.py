"""Installs the chart into eu-1 with the real helm, and runs a hub there for us-1, joined as lisbon, and ap-1."""

import base64
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from harness import manual, suite
from harness.cluster import STATE_DIRECTORY, Cluster, JsonObject, run_command, start_clusters
from harness.images import import_image
from harness.suite import expect, expect_equal, wait_until

PENNANT = os.environ["PENNANT"]
EXECUTABLES_DIRECTORY = Path(os.environ["LAB"]) / "executables"
CHART = Path(__file__).parents[3] / "deploy/chart"
IMAGE, UPGRADE_IMAGE = "registry.example/pennant:0.2.0", "registry.example/pennant:0.2.1"
RELEASED_CHART = Path(__file__).parents[2] / "fixtures/0.1.0/chart"
# The chart selects flags by the image's tag, so it must be that of the lab's executables.
VERSIONS = [
    "--set=apiServer.image=registry.k8s.io/kube-apiserver:v1.34.3",
    "--set=apiServer.controllerManagerImage=registry.k8s.io/kube-controller-manager:v1.34.3",
]
SETTINGS = ["--set=controller.webhook=true", *VERSIONS, "--timeout=480s"]
TENANT = """
{apiVersion: v1, kind: ServiceAccount, metadata: {name: developer, namespace: shop}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: developer, namespace: shop}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: ServiceAccount, name: developer}]
"""
SHOP = """
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings, namespace: shop}, data: {GREETING: hello}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: busybox
          imagePullPolicy: Never
          command: [sh, -c, echo $GREETING; exec nc -ll -p 8080 -e echo $GREETING]
          envFrom: [{configMapRef: {name: settings}}]
"""


class HubInstallation:
    def __init__(self) -> None:
        (self.host,) = start_clusters("eu-1")
        self.address = f"10.96.{self.host.index}.200"
        self.kubeconfig = STATE_DIRECTORY / "installed.kubeconfig"
        shutil.copy(self.host.kubeconfig, manual.WORKING_DIRECTORY / "host.yaml")
        executables = EXECUTABLES_DIRECTORY / "bin"
        import_image(self.host.first_node, [IMAGE, UPGRADE_IMAGE], Path(PENNANT), "pennant", executables / "helm")
        for name in ("kube-apiserver", "kube-controller-manager"):
            # An upgrade from 0.1.0 selects the second tag.
            names = [f"registry.k8s.io/{name}:{tag}" for tag in ("v1.34.3", "v1.35.12")]
            import_image(self.host.first_node, names, executables / name, name)
        values = "".join((chart / "values.yaml").read_text() for chart in (CHART, RELEASED_CHART))
        names = re.findall(r"etcdImage: (\S+)", values)
        import_image(self.host.first_node, names, executables / "etcd", "etcd", executables / "etcdctl")

    @cached_property
    def members(self) -> list[Cluster]:
        return start_clusters("us-1", "ap-1")

    def run_on_host(self, executable: str, *arguments: str | Path) -> str:
        return run_command(executable, "--kubeconfig", self.host.kubeconfig, "--namespace", "pennant", *arguments)

    def run_pennant(self, *arguments: str | Path, stdin: str = "") -> str:
        return run_command(PENNANT, "--kubeconfig", self.kubeconfig, *arguments, stdin=stdin)

    def run_with_port_forward(self, page: str, forward: str, action: Callable[[], str]) -> str:
        """Runs `action` during a port-forward, with retries: kubectl exits when any connection is reset."""

        def try_port_forward() -> str | None:
            with manual.start_documented(page, forward, self.host.kubeconfig) as output:
                try:
                    return action() if output.readline().startswith("Forwarding") else None
                except suite.CheckError as error:
                    print(error)
                    return None

        return wait_until(f"a command to get through `{forward}`", try_port_forward, interval_seconds=2)

    def expose_api(self) -> None:
        """Simulates a load balancer, at an address that is not in the certificate."""
        selector = {"app.kubernetes.io/component": "api"}
        spec = {"clusterIP": self.address, "selector": selector, "ports": [{"port": 6443}]}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "external-api"}, "spec": spec}
        self.host.run_kubectl("apply", "--namespace=pennant", "--filename=-", stdin=json.dumps(service))
        wait_until("the hub's API", self.is_api_reachable, interval_seconds=2)

    def run_kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return run_command("kubectl", "--kubeconfig", self.kubeconfig, *arguments, stdin=stdin)

    def save_kubeconfig(self) -> None:
        """Writes the administrator's kubeconfig of a hub that `init` did not install."""
        encoded = self.host.get_object("/api/v1/namespaces/pennant/secrets/pennant-admin")["data"]["kubeconfig"]
        text = base64.b64decode(encoded).decode()
        self.kubeconfig.write_text(text.replace("https://pennant-api.pennant.svc", f"https://{self.address}"))

    def list_hub_pods(self) -> list[JsonObject]:
        """Omits the pods of Jobs."""
        selector = "app.kubernetes.io/component+in+(api,controller)"
        return self.host.list_objects(f"/api/v1/namespaces/pennant/pods?labelSelector={selector}")

    def list_snapshots(self) -> list[Path]:
        claim = self.host.get_object("/api/v1/namespaces/pennant/persistentvolumeclaims/pennant-snapshots")
        return list((self.host.directory / "volumes" / claim["metadata"]["uid"]).glob("hub-*.db"))

    def wait_for_rollouts(self) -> None:
        for workload in ("statefulset/pennant-api", "deployment/pennant-controller"):
            self.run_on_host("kubectl", "rollout", "status", workload, "--timeout=8m")

    def purge_hub(self) -> None:
        self.run_on_host(PENNANT, "deinit", "--purge")
        wait_until(
            "the hub's PVCs to be deleted",
            lambda: not self.host.list_objects("/api/v1/namespaces/pennant/persistentvolumeclaims"),
        )

    def is_api_reachable(self) -> bool:
        try:
            return bool(run_command("kubectl", "--kubeconfig", self.kubeconfig, "--request-timeout=3s", "get", "crd"))
        except suite.CheckError:
            return False

    def is_healthy(self) -> bool:
        try:
            output = self.run_pennant("doctor")
        except suite.CheckError as error:
            output = str(error)
        print(output)
        return "errors: 0, warnings: 0" in output

    def count_member_writes(self) -> list[int]:
        """Each member's count of requests that wrote one of the propagated kinds."""
        kinds = 'resource="(?:deployments|configmaps|namespaces)"'
        line = rf'^apiserver_request_total{{.*,{kinds}.*subresource="",verb="(?:POST|PUT|PATCH|APPLY|DELETE)".* (\d+)$'
        metrics = [member.run_kubectl("get", "--raw", "/metrics") for member in self.members]
        return [sum(map(int, re.findall(line, text, re.MULTILINE))) for text in metrics]

    def list_pods(self) -> list[tuple[str, bool]]:
        pods = [pod for member in self.members for pod in member.list_objects("/api/v1/namespaces/shop/pods")]
        return [(pod["metadata"]["uid"], pod["status"]["phase"] == "Running") for pod in pods]

    def propagate_edit(self, marker: str) -> None:
        self.run_pennant("patch", "configmap", "settings", "-n", "shop", "-p", json.dumps({"data": {"MARK": marker}}))
        path = "/api/v1/namespaces/shop/configmaps/settings"
        wait_until(
            "the edit to reach every member",
            lambda: all(member.get_object(path)["data"].get("MARK") == marker for member in self.members),
        )

    def expect_one_write_since(self, before: list[int]) -> None:
        # A server counts a request only after it has responded.
        wait_until(
            "the edit to be counted",
            lambda: all(map(int.__gt__, self.count_member_writes(), before)),
            interval_seconds=1,
        )
        expect_equal("writes, with that one edit", self.count_member_writes(), [count + 1 for count in before])

    def print_diagnostics(self) -> None:
        print(self.run_on_host("kubectl", "get", "pods,events"))
        print(self.run_on_host("kubectl", "describe", "pods"))
        selector = "--selector=app.kubernetes.io/name=pennant"
        print(self.run_on_host("kubectl", "logs", selector, "--all-containers", "--prefix", "--ignore-errors"))


def check_install(hub: HubInstallation) -> str:
    hub.host.run_kubectl("create", "namespace", "pennant")
    hub.host.run_kubectl("label", "namespace", "pennant", "pod-security.kubernetes.io/enforce=restricted")
    init = manual.require_documented(
        "install", "pennant init --kubeconfig host.yaml --image registry.example/pennant:0.2.0"
    )
    manual.run_shell(" ".join([init, *SETTINGS]))
    hub.kubeconfig.write_text(
        (manual.WORKING_DIRECTORY / "hub.kubeconfig").read_text().replace("127.0.0.1", hub.address)
    )
    hub.expose_api()
    expect_equal("pods", [pod["status"]["phase"] for pod in hub.list_hub_pods()], ["Running"] * 3)
    # Only a working controller manager finishes this deletion. One that keeps failing takes the API's Service down.
    for verb in (["create"], ["delete", "--timeout=2m"]):
        run_command("kubectl", "--kubeconfig", hub.kubeconfig, *verb, "namespace", "passing")
    return "an API server and two controllers run under the restricted Pod Security level, and deletions finish"


def check_propagate(hub: HubInstallation) -> str:
    shutil.copy(hub.members[0].kubeconfig, manual.WORKING_DIRECTORY / "lisbon.yaml")
    forward = "kubectl --kubeconfig host.yaml port-forward -n pennant service/pennant-api 6443 &"
    join = manual.require_documented(
        "install", "pennant --kubeconfig hub.kubeconfig join lisbon --cluster-kubeconfig lisbon.yaml"
    )
    hub.run_with_port_forward("install", forward, lambda: manual.run_shell(join))
    hub.run_pennant("join", "ap-1", "--cluster-kubeconfig", hub.members[1].kubeconfig, "--namespaces=shop")
    hub.run_pennant("apply", "--all-clusters", "-f", "-", stdin=SHOP)
    run_command(
        "kubectl", "--kubeconfig", hub.kubeconfig, "rollout", "status", "-n", "shop", "deploy/web", "--timeout=3m"
    )
    for member in ("lisbon", "ap-1"):
        target_arguments = ["deploy/web", "-n", "shop", "-C", member]
        # A container is ready before it has printed anything.
        expect_equal(
            "logs", wait_until("a line of the log", partial(hub.run_pennant, "logs", *target_arguments)), "hello\n"
        )
        expect_equal("exec", hub.run_pennant("exec", "-i", *target_arguments, "--", "cat", stdin="-C"), "-C")
    with manual.start_documented("commands", "pennant logs deploy/web -n shop -C lisbon -f", hub.kubeconfig) as log:
        expect_equal("the followed log", log.readline(), "hello\n")
    shell = "pennant exec -it deploy/web -n shop -C lisbon -- sh"
    expect_equal(
        "the shell", manual.run_documented("commands", shell, "echo $GREETING\n", kubeconfig=hub.kubeconfig), "hello\n"
    )
    # Bindings are written apart from the status that kubectl waited for.
    hub.run_pennant("wait", "-n", "shop", "--timeout=3m")
    wait_until("doctor to report no problem", hub.is_healthy, interval_seconds=2)
    logs = hub.run_on_host("kubectl", "logs", "--selector=app.kubernetes.io/component=controller", "--tail=-1")
    expect("forbidden" not in logs, f"the chart lacks an RBAC permission:\n{logs}")
    return "two members, one with limited permissions; logs, exec and doctor work"


def check_tenant(hub: HubInstallation) -> str:
    hub.run_kubectl("apply", "--filename=-", stdin=TENANT)
    tenant = manual.WORKING_DIRECTORY / "tenant.kubeconfig"
    token = hub.run_kubectl("create", "token", "developer", "-n", "shop").strip()
    tenant.write_text(re.sub(r"token: \S+", f"token: {token}", hub.kubeconfig.read_text()))
    gateway_ip = hub.host.get_object("/api/v1/namespaces/pennant/services/pennant-gateway")["spec"]["clusterIP"]
    export = f"export PENNANT_GATEWAY_URL=https://{gateway_ip}:8443; "

    def run_as_tenant(command: str, stdin: str = "", exit_code: int = 0) -> str:
        return manual.run_shell(export + command, stdin, exit_code, tenant)

    for member in ("lisbon", "ap-1"):
        expect_equal("logs", run_as_tenant(f"pennant logs deploy/web -n shop -C {member}"), "hello\n")
        expect_equal("exec", run_as_tenant(f"pennant exec -i deploy/web -n shop -C {member} -- cat", "in"), "in")
    # kubectl before 1.30 upgrades to SPDY, not to a WebSocket.
    spdy = "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false pennant exec deploy/web -n shop -C lisbon -- echo spdy"
    expect_equal("exec over SPDY", run_as_tenant(spdy), "spdy\n")
    denial = run_as_tenant("pennant get secrets -n karmada-cluster -C lisbon 2>&1", exit_code=1)
    expect("forbidden" in denial, denial)

    run_as_tenant(manual.require_documented("access", "pennant kubeconfig --cluster lisbon > lisbon.kubeconfig"))
    forward = "kubectl --kubeconfig lisbon.kubeconfig port-forward -n shop deploy/web 18080:8080"
    with manual.start_documented("access", forward, tenant) as output:
        expect(output.readline().startswith("Forwarding"), "port-forward did not start")
        with socket.create_connection(("127.0.0.1", 18080), timeout=30) as connection:
            expect_equal("the forwarded port", connection.recv(6), b"hello\n")

    run_as_tenant("kubectl create configmap audited -n shop")
    user = "system:serviceaccount:shop:developer"
    for component, container, action in (
        ("controller", "pennant", "create pods/portforward"),
        ("api", "kube-apiserver", '"name":"audited"'),
    ):
        selector = f"--selector=app.kubernetes.io/component={component}"
        log = hub.run_on_host("kubectl", "logs", selector, f"--container={container}", "--tail=-1")
        expect(any(user in line and action in line for line in log.splitlines()), f"{container} did not log {action}")
    return "a user with `edit` gets logs, exec and a forwarded port through the gateway, and both logs name the user"


def check_backup(hub: HubInstallation) -> str:
    hub.run_kubectl("create", "secret", "generic", "vault", "--from-literal=password=hunter2hunter2")
    forward = "kubectl port-forward -n pennant pod/pennant-api-0 2379 &"
    save = manual.require_documented("operations", "etcdctl snapshot save hub.db")
    hub.run_with_port_forward("operations", forward, lambda: manual.run_shell(f"{save} --command-timeout=30s"))
    manual.run_documented("operations", "etcdctl snapshot restore hub.db --data-dir restored")
    data = (manual.WORKING_DIRECTORY / "restored/member/snap/db").read_bytes()
    expect(b"/registry/deployments/shop/web" in data, "the restored data directory lacks the template")
    expect(b"/registry/secrets/default/vault" in data and b"hunter2hunter2" not in data, "a Secret is not encrypted")

    hub.run_on_host("kubectl", "create", "job", "now", "--from=cronjob/pennant-snapshots")
    hub.run_on_host("kubectl", "wait", "job/now", "--for=condition=Complete", "--timeout=3m")
    hub.run_on_host("kubectl", "delete", "job", "now")
    newest = max(hub.list_snapshots())
    expect(b"/registry/deployments/shop/web" in newest.read_bytes(), f"{newest} lacks the template")
    return "a manual and a scheduled snapshot of the hub's etcd hold its templates, and Secrets are encrypted"


def check_upgrade(hub: HubInstallation) -> str:
    def get_lease_holder() -> str:
        arguments = ["get", "lease", "-n", "pennant-system", "-o", "jsonpath={.items[0].spec.holderIdentity}"]
        return run_command("kubectl", "--kubeconfig", hub.kubeconfig, *arguments)

    writes, pods, before = hub.count_member_writes(), hub.list_pods(), get_lease_holder()
    expect(all(writes), "a member's write counter is 0")
    hub.run_on_host("helm", "upgrade", "pennant", CHART, "--reuse-values", f"--set=image={UPGRADE_IMAGE}", "--wait")
    wait_until("the old pods to terminate", lambda: len(hub.list_hub_pods()) == 3)
    wait_until("a new leader", lambda: get_lease_holder() not in ("", before), interval_seconds=1)
    hub.propagate_edit("upgraded")
    hub.expect_one_write_since(writes)
    expect_equal("pods", hub.list_pods(), pods)
    return "a new leader, and no member write"


def check_deinit_and_return(hub: HubInstallation) -> str:
    writes, pods = hub.count_member_writes(), hub.list_pods()
    hub.run_on_host(PENNANT, "deinit")
    wait_until("the hub's pods to terminate", lambda: not hub.host.list_objects("/api/v1/namespaces/pennant/pods"))
    hub.kubeconfig.unlink()
    address_flags = [f"--address=https://{hub.address}:6443", f"--write-kubeconfig={hub.kubeconfig}"]
    hub.run_on_host(PENNANT, "init", f"--image={UPGRADE_IMAGE}", *SETTINGS, *address_flags)
    hub.expose_api()
    hub.propagate_edit("returned")
    hub.purge_hub()
    hub.expect_one_write_since(writes)
    expect_equal("pods", hub.list_pods(), pods)
    return f"the hub was reinstalled with its data, and {len(pods)} pods kept running after its purge"


def check_upgrade_from_0_1_0(hub: HubInstallation) -> str:
    """The earlier chart runs the current image."""
    hub.run_on_host("helm", "install", "pennant", RELEASED_CHART, f"--set=image={IMAGE}", "--create-namespace")
    hub.save_kubeconfig()
    hub.wait_for_rollouts()
    hub.expose_api()
    hub.run_kubectl("create", "secret", "generic", "vault", "--from-literal=password=hunter2hunter2")
    read_secrets = partial(hub.run_kubectl, "get", "secret", "--all-namespaces", "-o", "jsonpath={.items[*].data}")
    before = read_secrets("--field-selector=metadata.name=vault"), read_secrets("--field-selector=metadata.name=hub")
    hub.run_on_host(PENNANT, "init", "--timeout=480s", f"--write-kubeconfig={manual.WORKING_DIRECTORY / 'upgraded'}")
    hub.wait_for_rollouts()
    hub.expose_api()
    after = read_secrets("--field-selector=metadata.name=vault"), read_secrets("--field-selector=metadata.name=hub")
    expect(all(before) and after == before, "a Secret changed in the upgrade")
    hub.run_on_host("kubectl", "wait", "job", "--all", "--for=condition=Complete", "--timeout=5m")
    snapshots = [path.read_bytes() for path in hub.list_snapshots()]
    expect(any(b"/registry/secrets/default/vault" in data for data in snapshots), "no snapshot has the Secret")
    expect(all(b"hunter2hunter2" not in data for data in snapshots), "a snapshot has the Secret in plain text")
    hub.purge_hub()
    return "the earlier kubeconfig still reads the hub's identity and a Secret, which no snapshot has in plain text"


def check_api_pod_loss(hub: HubInstallation) -> str:
    """Installs three API pods with `helm template`, under a user id that no image has."""
    settings = [f"--set=image={IMAGE},apiServer.replicas=3,userId=60123", *VERSIONS]
    manifests = hub.run_on_host("helm", "template", "pennant", CHART, *settings)
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "pennant"}}
    hub.host.run_kubectl("apply", "--filename=-", stdin=json.dumps(namespace))
    hub.host.run_kubectl("apply", "--namespace=pennant", "--filename=-", stdin=manifests)
    hub.wait_for_rollouts()
    hub.save_kubeconfig()
    hub.expose_api()
    (member,) = start_clusters("us-1")
    hub.run_pennant("join", "lisbon", "--cluster-kubeconfig", member.kubeconfig)

    def propagate_marker(marker: str) -> None:
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "marker"}, "data": {"is": marker}}

        def try_apply() -> str | None:
            with suppress(suite.CheckError):
                return hub.run_pennant("apply", "--all-clusters", "-f", "-", stdin=json.dumps(manifest))
            return None

        wait_until("the hub to accept the edit", try_apply, interval_seconds=1)
        path = "/api/v1/namespaces/default/configmaps?fieldSelector=metadata.name=marker"
        wait_until("the edit", lambda: [item["data"] for item in member.list_objects(path)] == [{"is": marker}])

    propagate_marker("before")
    # These create the keys and the first snapshot.
    hub.run_on_host("kubectl", "wait", "job", "--all", "--for=condition=Complete", "--timeout=5m")
    # The cordon keeps the pod from coming back.
    with hub.host.cordon_node():
        hub.run_on_host("kubectl", "delete", "pod", "pennant-api-0", "--grace-period=1")
        start_time = time.monotonic()
        propagate_marker("without one pod")
        elapsed_seconds = time.monotonic() - start_time
        pod = hub.host.get_object("/api/v1/namespaces/pennant/pods/pennant-api-0")
        expect_equal("the lost pod's phase", pod["status"]["phase"], "Pending")
    hub.wait_for_rollouts()
    propagate_marker("after")
    hub.host.run_kubectl("delete", "--namespace=pennant", "--filename=-", stdin=manifests)
    hub.purge_hub()
    return f"an edit reached the member {elapsed_seconds:.1f} s after one of three API pods was lost; the pod rejoined"


if __name__ == "__main__":
    installation = HubInstallation()
    suite.run_checks(
        [
            check_install,
            check_propagate,
            check_tenant,
            check_backup,
            check_upgrade,
            check_deinit_and_return,
            check_upgrade_from_0_1_0,
            check_api_pod_loss,
        ],
        installation,
        installation.print_diagnostics,
    )
