"""The hub, run as a process on the lab's network, and its members."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from harness.cluster import STATE_DIRECTORY, Cluster, run_command, start_clusters, stop_cluster
from harness.images import update_pennant_image
from harness.suite import CheckError, expect, wait_until

PROJECT_DIRECTORY = Path(__file__).parents[3]
PENNANT = os.environ["PENNANT"]
HUB_LOG = STATE_DIRECTORY / "pennant-hub.log"


class Fleet:
    def __init__(self, member_names: Sequence[str] = ("eu-1", "us-1", "ap-1")) -> None:
        """Starts the clusters that are not running. `PENNANT_LAB_MEMBERS` overrides `member_names`."""
        self.hub, *members = start_clusters("hub", *(os.environ["PENNANT_LAB_MEMBERS"].split() or member_names))
        self.members = {member.name: member for member in members}
        update_pennant_image(Path(PENNANT))
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start_hub()
        wait_until(
            "the hub to create its namespaces",
            lambda: "karmada-cluster" in self.hub.run_kubectl("get", "namespaces"),
            interval_seconds=1,
        )
        for member in self.members.values():
            self.join_member(member)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_hub(signal.SIGKILL)

    def join_member(self, member: Cluster) -> None:
        if not self.hub.run_kubectl("get", "members", member.name, "--ignore-not-found"):
            region = member.name.split("-")[0]
            self.run_pennant("join", member.name, "--cluster-kubeconfig", member.kubeconfig, "--cluster-region", region)

    def add_member(self, name: str, domain: str = "cluster.local") -> Cluster:
        """Starts and joins a member, unless it is running and joined."""
        (self.members[name],) = start_clusters(name, domain=domain)
        self.join_member(self.members[name])
        return self.members[name]

    def destroy_member(self, name: str) -> None:
        """Kills the member and deletes its volumes. It stays registered on the hub."""
        del self.members[name]
        stop_cluster(name)

    def run_pennant(self, *arguments: str | Path, stdin: str = "") -> str:
        return run_command(PENNANT, *arguments, stdin=stdin)

    def run_failing_command(self, *arguments: str) -> str:
        """Runs pennant, requires exit code 1, and returns its output."""
        try:
            output = self.run_pennant(*arguments)
        except CheckError as error:
            expect("exited 1" in str(error), str(error))
            return str(error).split("exited 1", 1)[1]
        raise CheckError(f"pennant {' '.join(arguments)} succeeded: {output}")

    def start_hub(self, *extra_arguments: str) -> None:
        with HUB_LOG.open("a") as log:
            arguments: list[str | Path] = [PENNANT, "hub", "--kubeconfig", self.hub.kubeconfig, "--leader-elect=false"]
            # A suite that is killed must not leave a hub that competes with the next one.
            command = ["setpriv", "--pdeathsig=KILL", *arguments, *extra_arguments]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def stop_hub(self, stop_signal: signal.Signals) -> None:
        if process := self._process:
            self._process = None
            expect(process.poll() is None, f"the hub had already exited, with {process.returncode}")
            process.send_signal(stop_signal)
            process.wait(timeout=30)

    def print_diagnostics(self) -> None:
        """Prints database statuses, pods, Jobs and the end of the hub's log."""
        print(
            self.hub.run_kubectl(
                "get", "db", "--all-namespaces", "-o", 'jsonpath={range .items[*]}{.status}{"\\n"}{end}'
            )
        )
        for member in self.members.values():
            print(
                member.name, member.run_kubectl("get", "pods,jobs", "--label-columns", "kubeblocks.io/role"), sep="\n"
            )
        print(*HUB_LOG.read_text().splitlines()[-30:], f"All logs are in {STATE_DIRECTORY}.", sep="\n")


if __name__ == "__main__":
    with Fleet(), suppress(KeyboardInterrupt):
        print(f"The hub is running, with its log in {HUB_LOG}.")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.pause()
