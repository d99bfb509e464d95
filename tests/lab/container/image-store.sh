#!/bin/bash
# Unpacks every image once. Each node starts from hard links to the result, which saves it that time and disk space.
set -euo pipefail
source "$(dirname "$0")/common.sh"
use_container_runtime

mount -t tmpfs tmpfs /run
cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]
END
touch started
start_server containerd --config containerd.toml
retry_command 60 test -S /run/containerd/containerd.sock
for image in "$LAB"/images/*.image; do
  ctr --namespace k8s.io images import "$image"
done
kill $!
wait $!
touch ready
