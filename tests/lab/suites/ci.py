"""The short form: the most valuable checks of every suite. Each job has a fleet of its own."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness.namespaces import LAB_STATE_DIRECTORY

# Checks mostly wait, but more jobs than this would reach their timeouts on two cores.
CONCURRENT_JOB_COUNT = 2
JOB_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Job:
    name: str
    suite: str
    checks: list[str]
    # Empty for the suite's own members.
    members: str = ""
    # A job that needs both cores, or asserts a bound on a write gap, runs alone.
    is_exclusive: bool = False


# The longest come first.
JOBS = [
    Job(
        "postgresql-failover",
        "failover",
        ["postgresql_processes_killed_hub_running", "postgresql_node_drained_hub_running", "mutation_*"],
        is_exclusive=True,
    ),
    Job("backups", "backups", ["credential_rotation", "point_in_time_restore"]),
    Job("deploy", "deploy", ["install", "propagate", "tenant", "backup", "upgrade"]),
    Job(
        "databases",
        "databases",
        ["logins_and_tls", "requested_switchover", "lost_only_volume"],
        members="eu-1",
        is_exclusive=True,
    ),
    Job("etcd-failover", "failover", ["etcd_node_partitioned_hub_stopped"]),
    Job("engines", "engines", ["requested_operations"]),
    Job("pull-mode", "pull_mode", []),
    Job("services", "services", []),
]


def run_job(job: Job) -> bool:
    """Prints the job's output when it ends, and returns whether it passed. A failed job's logs are kept."""
    directory = LAB_STATE_DIRECTORY / f"{os.environ['PENNANT_LAB_FLEET']}-{job.name}"
    environment = os.environ | {
        "PENNANT_LAB_FLEET": directory.name,
        "PENNANT_LAB_MEMBERS": job.members,
        "KUBECONFIG": str(directory / "hub/kubeconfig"),
    }
    start_time = time.monotonic()
    command = ["timeout", str(JOB_TIMEOUT_SECONDS), sys.executable, "-m", f"suites.{job.suite}", *job.checks]
    process = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    print(f"== {job.name} exited {process.returncode} after {time.monotonic() - start_time:.0f} s\n{process.stdout}")
    if process.returncode:
        archive = directory.with_suffix(".tar")
        logs = [
            path for pattern in ("*.log", "*/*.log", "*/log", "*/*-worker-*/log") for path in directory.glob(pattern)
        ]
        subprocess.run(["tar", "--create", "--absolute-names", "--file", archive, *logs], check=False)
        print(f"The logs of {job.name} are in {archive}.")
    clusters = [index_file.parent.name for index_file in directory.glob("*/index")]
    subprocess.run([sys.executable, "-m", "harness.cluster", "stop", *clusters], env=environment, check=True)
    return process.returncode == 0


if __name__ == "__main__":
    if unknown_names := set(sys.argv[1:]) - {job.name for job in JOBS}:
        sys.exit(f"unknown job: {', '.join(unknown_names)}. Valid jobs: {', '.join(job.name for job in JOBS)}")
    selected_jobs = [job for job in JOBS if job.name in sys.argv[1:] or not sys.argv[1:]]
    results = [run_job(job) for job in selected_jobs if job.is_exclusive]
    with ThreadPoolExecutor(CONCURRENT_JOB_COUNT) as executor:
        results += executor.map(run_job, [job for job in selected_jobs if not job.is_exclusive])
    print(f"{results.count(True)} jobs passed, {results.count(False)} failed")
    sys.exit(0 if all(results) else 1)
