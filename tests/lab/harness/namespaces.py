"""Runs commands, and finds and kills the processes of the lab's namespaces."""

import os
import signal
import subprocess
from pathlib import Path

from harness.suite import expect, wait_until

LAB_DIRECTORY = Path(os.environ["LAB"])
LAB_STATE_DIRECTORY = LAB_DIRECTORY / "state"
RUNTIME_DIRECTORY = LAB_DIRECTORY / "executables/runtime/usr"
# Each fleet has its own hub and members, so that several suites can share a lab.
STATE_DIRECTORY = LAB_STATE_DIRECTORY / os.environ["PENNANT_LAB_FLEET"]
STATE_DIRECTORY.mkdir(exist_ok=True)
os.chown(STATE_DIRECTORY, LAB_STATE_DIRECTORY.stat().st_uid, LAB_STATE_DIRECTORY.stat().st_gid)


def run_command(*arguments: str | Path, stdin: str = "", timeout_seconds: float = 300) -> str:
    """Runs a command and returns its standard output. A non-zero exit code fails the check."""
    process = subprocess.run(
        arguments, input=stdin, capture_output=True, text=True, timeout=timeout_seconds, check=False
    )
    expect(
        process.returncode == 0,
        f"{' '.join(map(str, arguments))} exited {process.returncode}: {process.stdout}{process.stderr}",
    )
    return process.stdout


def run_script(name: str, *arguments: str | Path, target_pid: int = 1) -> None:
    """Runs a script of `container/` as the lab's root, in the namespaces of `target_pid`."""
    namespaces = ["--user", "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup"]
    environment = [f"LAB={LAB_DIRECTORY}", f"HOME={LAB_STATE_DIRECTORY}", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
    script = ["env", "-i", *environment, "setsid", "--wait", f"{LAB_STATE_DIRECTORY}/container/{name}"]
    run_command("nsenter", f"--target={target_pid}", *namespaces, *script, *arguments, timeout_seconds=900)


def list_descendants(root_pid: int) -> list[int]:
    """Returns the PIDs of all descendants of `root_pid`, parents first."""
    children: dict[int, list[int]] = {}
    for line in run_command("ps", "-e", "-o", "pid=,ppid=").splitlines():
        pid, parent_pid = map(int, line.split())
        children.setdefault(parent_pid, []).append(pid)
    pids = list(children.get(root_pid, []))
    for pid in pids:
        pids.extend(children.get(pid, []))
    return pids


def kill_namespace(pid_file: Path) -> None:
    """Kills the first process of a PID namespace, which makes the kernel kill all its other processes."""
    process = Path("/proc") / pid_file.read_text().strip()
    if process.exists():
        os.kill(int(process.name), signal.SIGKILL)
        wait_until(f"the processes of {pid_file.parent.name} to exit", lambda: not process.exists())
    pid_file.unlink()
