#!/bin/bash
# Checks the host's prerequisites, and installs the tools that the lab runs from the host.
set -euo pipefail
# shellcheck source=../container/common.sh
source "$(dirname "$0")/../container/common.sh"

require_prerequisite() {
  "${@:2}" >/dev/null 2>&1 || exit_with_error "cannot run here: it needs $1"
}

require_prerequisite "Debian 12, whose packages become its container runtime and images" grep -x VERSION_CODENAME=bookworm /etc/os-release
require_prerequisite "an x86-64 processor" test "$(uname -m)" = x86_64
require_prerequisite "root, to map a range of user ids" test "$EUID" = 0
require_prerequisite "micromamba on PATH, to install Kubernetes" command -v micromamba
require_prerequisite "user, mount, network and process namespaces" unshare --user --mount --net --pid --uts --ipc --cgroup --fork true
require_prerequisite "8 GiB of free memory" test "$(awk '/^MemAvailable/ { print $2 }' /proc/meminfo)" -ge $((8 << 20))

if ! hash curl ip openssl pgrep sysctl 2>/dev/null; then
  apt-get update -qq
  apt-get install -qq --no-install-recommends curl iproute2 openssl procps
fi
