"""A member's node, and the faults that a check can inject into it."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness.namespaces import RUNTIME_DIRECTORY, kill_namespace, list_descendants, run_command, run_script
from harness.suite import expect


class Node:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.name = directory.name

    def get_pid(self) -> int:
        return int((self.directory / "pid").read_text())

    def get_worker_number(self) -> str:
        _, separator, number = self.name.rpartition("-worker-")
        expect(separator, f"{self.name} runs the control plane; this operation needs a worker node")
        return number

    def start(self) -> None:
        """Starts this worker unless it is running. After `kill`, it keeps its volumes and loses its containers."""
        if not (self.directory / "pid").exists():
            run_script("start-worker.sh", self.directory.parent, self.get_worker_number())

    def kill(self) -> None:
        """Simulates a power loss of this worker: peers get no FIN or RST. The page cache survives."""
        with self.partition():
            kill_namespace(self.directory / "pid")

    @contextmanager
    def freeze(self) -> Iterator[None]:
        """Stops every process of this worker during the block. Its kernel still acknowledges TCP segments."""
        self.get_worker_number()
        stopped_pids: list[int] = []
        try:
            while running_pids := [pid for pid in list_descendants(self.get_pid()) if pid not in stopped_pids]:
                stopped_pids += running_pids
                self.signal_processes(signal.SIGSTOP, running_pids)
            yield
        finally:
            self.signal_processes(signal.SIGCONT, stopped_pids)

    @contextmanager
    def partition(self, is_reachable_by_suite: bool = False) -> Iterator[None]:
        """Drops this worker's packets during the block, while its pods keep running."""
        link = f"worker-{self.get_worker_number()}"
        rules = [f"PREROUTING -i {link}", f"POSTROUTING -o {link}"]
        if is_reachable_by_suite:
            rules = [f"{rule} -m conntrack ! --ctorigsrc 10.201.0.0/16" for rule in rules]
        with Node(self.directory.parent).drop_packets(*rules):
            yield

    @contextmanager
    def drop_packets(self, *rules: str) -> Iterator[None]:
        """Drops matching packets during the block. Each rule is a chain of the mangle table and iptables' matches."""
        with ExitStack() as stack:
            for rule in rules:
                arguments = [*rule.split(), "-j", "DROP"]
                self.run_in_network("iptables", "-t", "mangle", "-I", *arguments)
                stack.callback(self.run_in_network, "iptables", "-t", "mangle", "-D", *arguments)
            yield

    def run_in_network(self, *arguments: str) -> str:
        libraries = RUNTIME_DIRECTORY / "lib/x86_64-linux-gnu"
        path = f"PATH={RUNTIME_DIRECTORY}/sbin:/usr/sbin:/usr/bin"
        environment = [path, f"LD_LIBRARY_PATH={libraries}", f"XTABLES_LIBDIR={libraries}/xtables"]
        return run_command("nsenter", f"--target={self.get_pid()}", "--user", "--net", "env", *environment, *arguments)

    def find_processes(self, command_name: str) -> list[int]:
        """Returns the PIDs of this node's processes whose executable is named `command_name`."""
        pids = []
        for pid in list_descendants(self.get_pid()):
            with suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{pid}/comm").read_text().strip() == command_name:
                    pids.append(pid)
        expect(pids, f"{self.name} has no process named {command_name}")
        return pids

    def kill_containers(self, container_ids: list[str]) -> None:
        """Sends SIGKILL to each container's first process, with no stop signal and no preStop hook."""
        for container_id in container_ids:
            self.run_ctr("tasks", "kill", "--signal=SIGKILL", container_id.removeprefix("containerd://"))

    def run_ctr(self, *arguments: str | Path) -> str:
        socket = self.directory / "containerd.sock"
        return run_command(RUNTIME_DIRECTORY / "bin/ctr", "--address", socket, "--namespace", "k8s.io", *arguments)

    @staticmethod
    def signal_processes(signal_number: signal.Signals, pids: list[int]) -> None:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
