"""Assembles images from single executables, and imports them into nodes."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

from harness.namespaces import STATE_DIRECTORY, run_command
from harness.nodes import Node

PENNANT_IMAGE = "registry.example/pennant:lab"


def add_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), 0o755
    archive.addfile(entry, io.BytesIO(content))


def write_image(
    output_path: Path, names: list[str], executable: Path, command_name: str, *extra_executables: Path
) -> None:
    """Writes an image with the executables and their libraries, at the paths of deploy/Dockerfile."""
    layer, path = io.BytesIO(), f"/usr/local/bin/{command_name}"
    # It fails for etcd, which has no libraries.
    linked = subprocess.run(["ldd", executable, *extra_executables], capture_output=True, text=True, check=False).stdout
    with tarfile.open(fileobj=layer, mode="w") as files:
        add_file(files, path[1:], executable.read_bytes())
        for extra_executable in extra_executables:
            add_file(files, f"usr/local/bin/{extra_executable.name}", extra_executable.read_bytes())
        # Even Kubernetes' static executables start through the loader.
        for library in sorted({"/lib64/ld-linux-x86-64.so.2", *re.findall(r"(/\S+) \(", linked)}):
            add_file(files, library[1:], Path(library).read_bytes())
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": [path], "Env": ["PATH=/usr/local/bin"], "User": "65532:65532"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getbuffer()).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": names, "Layers": ["layer"]}]
    with tarfile.open(output_path, "w") as image:
        add_file(image, "layer", layer.getvalue())
        add_file(image, "config", json.dumps(config).encode())
        add_file(image, "manifest.json", json.dumps(manifest).encode())


def import_image(node: Node, names: list[str], executable: Path, command_name: str, *extra_executables: Path) -> None:
    write_image(archive := STATE_DIRECTORY / "image.tar", names, executable, command_name, *extra_executables)
    node.run_ctr("images", "import", archive)
    archive.unlink()


def update_pennant_image(executable: Path) -> None:
    """Makes `PENNANT_IMAGE` hold `executable`, on the fleet's running and future nodes. Running pods keep theirs."""
    archive, version_file = STATE_DIRECTORY / "images/pennant.image", STATE_DIRECTORY / "images/pennant.version"
    version = f"{executable.resolve()} {executable.stat().st_mtime_ns}"
    if version_file.exists() and version_file.read_text() == version:
        return
    archive.parent.mkdir(exist_ok=True)
    # The controllers on members use the second name.
    names = [PENNANT_IMAGE, f"docker.io/library/pennant:{run_command(executable, '--version').split()[1]}"]
    write_image(archive, names, executable, "pennant")
    for pattern in ("*/containerd.sock", "*/*-worker-*/containerd.sock"):
        for socket in STATE_DIRECTORY.glob(pattern):
            if (socket.parent / "pid").exists():
                Node(socket.parent).run_ctr("images", "import", archive)
    version_file.write_text(version)
