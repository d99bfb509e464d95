#!/bin/bash
# Installs the executables that run the clusters and the suites, from conda-forge, and Debian's container runtime.
set -euo pipefail
# shellcheck source=../container/common.sh
source "$(dirname "$0")/../container/common.sh"
source "$(dirname "$0")/packages.sh"

install_executables() {
  # Kubernetes 1.34 is the last release whose kubelet works with containerd 1.6 and cgroup v1.
  micromamba create --quiet --yes --root-prefix "$LAB/mamba" --prefix "$LAB/executables" \
    --override-channels --channel conda-forge \
    kubernetes-{server,node,client}=1.34.3 kubernetes-helm=4.2.0 \
    etcd=3.4.16 coredns=1.8.4 seaweedfs=4.18 python=3.12 psycopg=3.3.3 redis-py=7.4.0 >&2

  local runtime=$LAB/executables/runtime name
  select_release bookworm
  unpack_packages "$runtime" /var/lib/dpkg/status containerd runc containernetworking-plugins iptables
  for name in ip{,6}tables{,-save,-restore}; do
    ln -s xtables-nft-multi "$runtime/usr/sbin/$name"
  done
}

build_once "$LAB/executables" install_executables
