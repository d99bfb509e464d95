"""A member that accepts no connection from the hub's network, with its agent in a pod."""

import json
import shlex

from harness import manual, suite
from harness.cluster import Cluster, run_command
from harness.database import DEFINITIONS_DIRECTORY, Database
from harness.fleet import PENNANT, Fleet
from harness.images import PENNANT_IMAGE
from harness.suite import CheckError, expect, expect_equal, wait_until

MEMBER_NAME = "eu-1"
# Where the suite's own processes listen.
HUB_IP = "10.200.0.1"
TENANT = """
{apiVersion: v1, kind: ServiceAccount, metadata: {name: developer}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: developer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pull-mode-logs}
subjects: [{kind: ServiceAccount, name: developer}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pull-mode-logs}
rules: [{apiGroups: [""], resources: [pods, pods/log], verbs: [get, list]}]
"""
# The lab's hub may not aggregate roles, so this stands in for `edit`.
CONNECT_RULES = [
    {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create"]},
    {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]},
]


class PullFleet(Fleet):
    def start_hub(self, *extra_arguments: str) -> None:
        listen_flag = f"--gateway-listen={HUB_IP}:{18_000 + self.hub.index}"
        super().start_hub(listen_flag, f"--agent-image={PENNANT_IMAGE}", *extra_arguments)

    def join_member(self, member: Cluster) -> None:
        """Registers `member`, through the address that only the suite can reach."""
        wait_until(
            "the gateway", lambda: "pennant-gateway" in self.hub.run_kubectl("get", "cm", "-n", "pennant-system")
        )
        line = self.run_pennant("token", "create", "--cluster-name", member.name, "--print-register-command")
        kubeconfig = member.directory / "side.kubeconfig"
        self.run_pennant(*shlex.split(line)[1:], "--kubeconfig", kubeconfig, "--wait=5m")


def check_database_behind_firewall(fleet: Fleet) -> str:
    member = fleet.members[MEMBER_NAME]
    try:
        run_command("kubectl", "--kubeconfig", member.kubeconfig, "--request-timeout=1s", "get", "--raw", "/version")
    except CheckError:
        pass
    else:
        raise CheckError("the member accepts a connection from the hub's network")

    fleet.run_pennant("apply", "-f", DEFINITIONS_DIRECTORY / "sentinel.yaml")
    database = Database(fleet, "sessions", "redis")
    database.apply_example_spec(MEMBER_NAME)
    database.wait_until_running()
    group = database.get_replica_group(MEMBER_NAME)
    expect_equal("a piped command", fleet.run_pennant("db", "connect", database.name, stdin="SET mode pull\n"), "OK\n")
    old_uids = {pod.uid for pod in group.list_pods()}
    fleet.run_pennant("db", "restart", database.name)
    expect_equal("pods that were not replaced", old_uids & {pod.uid for pod in group.list_pods()}, set())
    expect_equal("the value", database.run_client("GET", "mode").strip(), "pull")

    fleet.hub.run_kubectl("apply", "--filename=-", stdin=TENANT)
    kubeconfig = json.loads(fleet.hub.run_kubectl("config", "view", "--flatten", "--minify", "-o", "json"))
    kubeconfig["users"][0]["user"] = {"token": fleet.hub.run_kubectl("create", "token", "developer").strip()}
    tenant = manual.WORKING_DIRECTORY / "pull-tenant.kubeconfig"
    tenant.write_text(json.dumps(kubeconfig))
    pod = group.get_leader().name
    log = run_command(PENNANT, "--kubeconfig", tenant, "logs", pod, "-C", MEMBER_NAME)
    expect("Ready to accept connections" in log, log)
    denial = manual.run_shell(f"pennant exec {pod} -C {MEMBER_NAME} -- true 2>&1", exit_code=1, kubeconfig=tenant)
    expect("forbidden" in denial, denial)

    fleet.hub.run_kubectl("patch", "clusterrole", "pull-mode-logs", "--patch", json.dumps({"rules": CONNECT_RULES}))
    reply = run_command(PENNANT, "--kubeconfig", tenant, "db", "connect", database.name, stdin="GET mode\n")
    expect_equal("the tenant's query", reply, "pull\n")
    database.wipe_out()
    return f"{len(old_uids)} Redis pods were replaced in turn with their data, and a tenant read a log and a key"


if __name__ == "__main__":
    lab = PullFleet([MEMBER_NAME])
    with lab.members[MEMBER_NAME].block_inbound_connections(), lab:
        suite.run_checks([check_database_behind_firewall], lab, lab.print_diagnostics)
