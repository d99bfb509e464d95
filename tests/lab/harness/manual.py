"""Runs the manual's command lines in a shell."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from harness.cluster import STATE_DIRECTORY
from harness.fleet import PENNANT, PROJECT_DIRECTORY
from harness.suite import expect

WORKING_DIRECTORY = Path(tempfile.mkdtemp(prefix="reader-", dir=STATE_DIRECTORY))
(WORKING_DIRECTORY / "pennant").symlink_to(PENNANT)
(WORKING_DIRECTORY / "policies").symlink_to(PROJECT_DIRECTORY / "policies")
ENVIRONMENT = os.environ | {"PATH": f"{WORKING_DIRECTORY}:{os.environ['PATH']}"}


def read_page(page: str) -> str:
    return (PROJECT_DIRECTORY / ("README.md" if page == "README" else f"docs/{page}.md")).read_text()


def require_documented(page: str, command: str) -> str:
    """Returns `command`, and fails the check unless `page` contains it."""
    lines = [line.split(" # ")[0].strip().removeprefix("$ ") for line in read_page(page).splitlines()]
    expect(command in lines, f"page {page} does not contain `{command}`")
    return command


def run_shell(command: str, stdin: str = "", exit_code: int = 0, kubeconfig: Path | None = None) -> str:
    """Runs `command` in `WORKING_DIRECTORY` and returns its standard output. It must exit with `exit_code`."""
    environment = ENVIRONMENT | ({"KUBECONFIG": str(kubeconfig)} if kubeconfig else {})
    process = subprocess.run(
        command,
        shell=True,
        cwd=WORKING_DIRECTORY,
        env=environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    expect(process.returncode == exit_code, f"{command} exited {process.returncode}: {process.stdout}{process.stderr}")
    return process.stdout


def run_documented(page: str, command: str, stdin: str = "", exit_code: int = 0, kubeconfig: Path | None = None) -> str:
    return run_shell(require_documented(page, command), stdin, exit_code, kubeconfig)


@contextmanager
def start_documented(page: str, command: str, kubeconfig: Path) -> Iterator[IO[str]]:
    """Runs a non-terminating `command` until the block ends, and yields its standard output."""
    script = "exec " + require_documented(page, command).removesuffix(" &")
    environment = ENVIRONMENT | {"KUBECONFIG": str(kubeconfig)}
    with subprocess.Popen(
        script, shell=True, cwd=WORKING_DIRECTORY, env=environment, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            assert process.stdout
            yield process.stdout
        finally:
            os.killpg(process.pid, signal.SIGKILL)
